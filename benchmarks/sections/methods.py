"""Every method of ``fit`` on a small and a large simulated input, with its default options."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import dpjax
from benchmarks import ess
from benchmarks.measure import Result, time_call
from benchmarks.reference.synthetic import simulate_gaussian_clusters
from dpjax.fitting.methods import METHODS
from dpjax.kernels.mcmc.sweep import Sampler

HELD_OUT = 2000


def _measure_method(
    name: str, x: np.ndarray, held_out: np.ndarray, schedule: dict[str, int]
) -> Result:
    description = f"{name}, n {len(x):,}, d {x.shape[1]}"
    sampler = issubclass(METHODS[name], Sampler)
    options: dict[str, Any] = {"method": name, "chains": 2} | (schedule if sampler else {})
    try:
        # A brief run compiles the same compiled functions.
        brief_seconds = time_call(
            dpjax.fit, x, **options | ({"warmup": 1, "draws": 1} if sampler else {})
        )[0]
        seconds, posterior = time_call(dpjax.fit, x, **options)
    except dpjax.InputError as error:
        return Result(description, None, "s", quality=f"refused: {error}")
    quality = f"held-out density {posterior.log_density(held_out).mean():.4f}"
    quality += f"; {len(posterior.clusters)} clusters; a first, brief run {brief_seconds:.1f} s"
    if sampler and np.ptp(posterior.num_clusters):
        rate, remark = ess.compute_rate(posterior.num_clusters, seconds)
        quality += f"; K: {remark}" + (f", {rate:,.1f} ESS/s" if rate else "")
    return Result(description, seconds, "s", quality=quality)


def run(inputs: list[dict[str, int]], methods: list[str] | None = None) -> Iterator[Result]:
    for workload in inputs:
        x, _ = simulate_gaussian_clusters(
            workload["rows"] + HELD_OUT, workload["columns"], workload["clusters"], seed=0
        )
        schedule = {key: workload[key] for key in ("warmup", "draws")}
        for name in methods or METHODS:
            yield _measure_method(name, x[HELD_OUT:], x[:HELD_OUT], schedule)
