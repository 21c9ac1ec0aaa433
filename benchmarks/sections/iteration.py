"""One VI iteration compared with scikit-learn's, and one slice sweep compared with that."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import steps
from benchmarks.measure import Result, time_per_step
from benchmarks.peers import scikit
from benchmarks.reference.synthetic import simulate_gaussian_clusters


def run(shapes: list[list[int]], iterations: int, peer_iterations: int) -> Iterator[Result]:
    rate = steps.measure_product_rate()
    yield Result("Float32 matrix product", rate / 1e9, "GFLOP/s")
    for rows, columns, clusters in shapes:
        x, labels = simulate_gaussian_clusters(rows, columns, clusters, seed=0)
        shape = f"n {rows:,}, d {columns}, K {clusters}"
        at_peak = steps.count_product_operations(rows, columns, clusters) / rate
        vi, compile_seconds = steps.time_vi_iteration(x, clusters, iterations)
        peer = min(
            time_per_step(
                partial(scikit.run_iterations, x.astype(dtype), clusters), 1, peer_iterations, 1
            )[0]
            for dtype in (np.float32, np.float64)
        )
        remark = f"{2 * at_peak / vi:.0%} of the product rate"
        yield Result(
            f"VI iteration, {shape}",
            1e3 * vi,
            "ms",
            "scikit-learn",
            1e3 * peer,
            compile_seconds,
            remark,
        )
        sweep, compile_seconds, occupied = steps.time_slice_sweep(x, labels, iterations, repeats=2)
        remark = f"{occupied:.0f} clusters; {at_peak / sweep:.0%} of the product rate"
        yield Result(
            f"Slice sweep, {shape}",
            1e3 * sweep,
            "ms",
            "dpjax VI",
            1e3 * vi,
            compile_seconds,
            remark,
        )
