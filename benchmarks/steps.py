"""The cost of one VI iteration and of one slice sweep, through ``dpjax.fit``."""

import jax
import jax.numpy as jnp
import numpy as np

import dpjax
from benchmarks.measure import time_per_step, time_warm_and_compilation
from dpjax.numerics.linalg import matmul


def time_vi_iteration(
    x: np.ndarray, clusters: int, steps: int, repeats: int = 3
) -> tuple[float, float]:
    def run_steps(count: int) -> None:
        dpjax.fit(x, method=dpjax.VI(clusters, moves=False, max_iter=count, tol=0), chains=1)

    return time_per_step(run_steps, 2, steps, repeats)


def time_slice_sweep(
    x: np.ndarray, labels: np.ndarray, steps: int, chains: int = 4, repeats: int = 3
) -> tuple[float, float, float]:
    """Seconds per sweep of one chain, moves included; compile seconds; and mean clusters."""
    occupied = []

    def run_steps(count: int) -> None:
        # As many draws are stored and checked at either length.
        posterior = dpjax.fit(
            x, method="slice", init=labels, chains=chains, warmup=0, draws=8, thin=count // 8
        )
        occupied.append(posterior.num_clusters.mean())

    seconds, compile_seconds = time_per_step(run_steps, 8, steps // 8 * 8, repeats)
    return seconds / chains, compile_seconds, occupied[-1]


def measure_product_rate(size: int = 2048) -> float:
    """The device's float32 floating-point operations per second, on one large matrix product."""
    a, product = jnp.ones((size, size)), jax.jit(matmul)
    return 2 * size**3 / time_warm_and_compilation(lambda: product(a, a).block_until_ready(), 5)[0]


def count_product_operations(rows: int, columns: int, clusters: int) -> float:
    """Count the operations that multiply K natural parameters by every row's statistics."""
    return rows * clusters * (columns + 1) * (columns + 2)
