"""Effective draws per second on thousands of rows, compared with BNPmix's exact slice sampler.

Its marginal sampler is twenty times slower a sweep here, and is not exact beyond one column.
The log-likelihood is log p(x | partition), computed from either sampler's partitions.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

import dpjax
from benchmarks import ess
from benchmarks.measure import Result, time_call
from benchmarks.peers.external import PeerMissingError, run_bnpmix
from benchmarks.reference.synthetic import simulate_gaussian_clusters
from dpjax.inference.vi.subsample import Subsample

MODEL: dict[str, Any] = {"mean": 0.0, "kappa": 0.1, "df": 4.0, "scale_matrix": 1.0}
WARMUP, STORED_DRAWS = 1000, 2000


def run(rows: int, clusters: int, draws: int, peer_draws: int) -> Iterator[Result]:
    x, _ = simulate_gaussian_clusters(rows, 2, clusters, seed=0)
    family = dpjax.families.Gaussian(**MODEL)
    model, tiled = dpjax.prepare(x, family=family)
    columns = np.concatenate(np.asarray(tiled.tiles, float), axis=1)[:, :rows]
    sample = Subsample(model.family, columns)

    def compute_rates(
        chains: np.ndarray, seconds: float, thin: int
    ) -> list[tuple[float | None, str]]:
        stats = [
            [sample.sum_statistics(np.unique(labels, return_inverse=True)[1]) for labels in chain]
            for chain in chains
        ]
        hyper = model.family.initialize_hyperparameters(stats[0][0])
        fits = [
            [model.family.compute_log_marginal(hyper, s).sum() for s in chain] for chain in stats
        ]
        counts = [[len(s) for s in chain] for chain in stats]
        return [ess.compute_rate(np.array(trace), seconds, thin=thin) for trace in (counts, fits)]

    dpjax.fit(x, family=family, chains=2, warmup=1, draws=1)
    thin = draws // STORED_DRAWS
    seconds, posterior = time_call(
        dpjax.fit, x, family=family, chains=2, warmup=WARMUP, draws=STORED_DRAWS, thin=thin
    )
    dpjax_value = compute_rates(posterior.draws.partitions, seconds, thin)
    try:
        seconds, partitions = run_bnpmix(
            x, **MODEL, alpha=1.0, method="SLI", warmup=WARMUP, draws=peer_draws, seed=1
        )
        thin = peer_draws // STORED_DRAWS
        peer_values = compute_rates(partitions[None, ::thin], seconds, thin)
    except PeerMissingError as missing:
        peer_values = [(None, f"skipped: {missing}")] * 2
    for name, (rate, remark), (peer, peer_remark) in zip(
        ("K", "the log-likelihood"), dpjax_value, peer_values, strict=True
    ):
        quality = f"{remark}; BNPmix {peer_remark}"
        yield Result(
            f"n {rows:,}, d 2, draws of {name}", rate, "ESS/s", "BNPmix", peer, None, quality
        )
