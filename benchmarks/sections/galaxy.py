"""Effective draws of the number of clusters a second on the galaxy data, warm-up counted."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import dpjax
from benchmarks import ess
from benchmarks.measure import Result, run_in_new_process, time_call
from benchmarks.peers import external
from dpjax.fitting.automatic import SCAN_COUNT

MODEL: dict[str, Any] = {"mean": 20.0, "kappa": 0.1, "df": 4.0, "scale_matrix": 2.0}
MEAN, MEAN_ERROR, WARMUP, THIN = 8.00, 0.01, 500, 10
SCANS = 5


def _load_velocities() -> np.ndarray:
    return np.loadtxt(dpjax.datasets.path("galaxy"), skiprows=1)


def measure_dpjax_rate(
    chains: int, draws: int, thin: int = THIN, method: str = "slice"
) -> tuple[float | None, str, float]:
    """The whole ``fit``: variational starts, warm-up, storage and diagnostics."""
    family = dpjax.families.Gaussian(**MODEL)
    options: dict[str, Any] = dict(chains=chains, warmup=WARMUP, draws=draws // thin, thin=thin)
    options = {} if method == "auto" else options | dict(method=method)
    if method == "collapsed":
        # As many scans of the rows, with the rest of a sweep only at the draws.
        kernel = dpjax.Collapsed(scans=thin, split_merge_every=0)
        options |= dict(method=kernel, warmup=WARMUP // thin, thin=1)
    first = time_call(dpjax.fit, _load_velocities(), family=family, **options)[0]
    seconds, posterior = time_call(dpjax.fit, _load_velocities(), family=family, **options)
    return *ess.compute_rate(
        posterior.num_clusters, seconds, MEAN, MEAN_ERROR, thin
    ), first - seconds


def _measure_peer_rate(name: str, draws: int) -> tuple[float | None, str]:
    options = {**MODEL, "alpha": 1.0, "warmup": WARMUP, "draws": draws, "seed": 1}
    try:
        if name == "NIMBLE":
            seconds, _, counts = external.run_nimble(_load_velocities(), **options)
            return ess.compute_rate(counts[None], seconds, MEAN, MEAN_ERROR)
        seconds, partitions = external.run_bnpmix(_load_velocities(), method="MAR", **options)
        return ess.compute_rate(ess.count_clusters(partitions), seconds, MEAN, MEAN_ERROR)
    except external.PeerMissingError as missing:
        return None, f"skipped: {missing}"


def run(
    chains: int, draws: int, peer_draws: int, collapsed_chains: int, collapsed_draws: int
) -> Iterator[Result]:
    one_core_rate, quality, compile_seconds = run_in_new_process(
        measure_dpjax_rate, chains, draws, cores=1
    )
    collapsed = run_in_new_process(
        measure_dpjax_rate, collapsed_chains, collapsed_draws, SCANS, "collapsed", cores=1
    )
    default = run_in_new_process(measure_dpjax_rate, 0, 0, SCAN_COUNT, "auto", cores=1)
    for name, length in [("BNPmix", peer_draws), ("NIMBLE", peer_draws // 4)]:
        peer, remark = run_in_new_process(_measure_peer_rate, name, length, cores=1)
        for suffix, (rate, own_remark, first) in [
            ("", (one_core_rate, quality, compile_seconds)),
            (", collapsed", collapsed),
            (", default options", default),
        ]:
            description = f"Galaxy, draws of K, one core{suffix}"
            yield Result(
                description, rate, "ESS/s", name, peer, first, f"{own_remark}; {name} {remark}"
            )
    two_core_rate, quality, compile_seconds = run_in_new_process(
        measure_dpjax_rate, 2 * chains, draws, cores=2
    )
    yield Result(
        "Galaxy, draws of K, two cores",
        two_core_rate,
        "ESS/s",
        "dpjax, one core",
        one_core_rate,
        compile_seconds,
        quality,
    )
