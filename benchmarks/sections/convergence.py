"""Default VI to convergence, labels included, on fresh simulated data, compared with bnpy."""

from collections.abc import Iterator

import numpy as np
from sklearn.metrics import adjusted_rand_score

import dpjax
from benchmarks.measure import Result, time_call
from benchmarks.peers.external import PeerMissingError, run_bnpy
from benchmarks.reference.synthetic import simulate_gaussian_clusters


def _fit_labels(x: np.ndarray) -> np.ndarray:
    return dpjax.fit(x, method="vi").labels


def run(rows: int, columns: int, clusters: int, seeds: list[int]) -> Iterator[Result]:
    datasets = [simulate_gaussian_clusters(rows, columns, clusters, seed) for seed in seeds]
    cold, *_ = (time_call(_fit_labels, x)[0] for x, _ in datasets)

    def summarize_runs(runs: list[tuple[float, np.ndarray]]) -> tuple[float, str]:
        worst = min(
            adjusted_rand_score(z, run[1]) for (_, z), run in zip(datasets, runs, strict=True)
        )
        return float(np.mean([seconds for seconds, _ in runs])), f"worst ARI {worst:.4f}"

    dpjax_value, quality = summarize_runs([time_call(_fit_labels, x) for x, _ in datasets])
    try:
        peer, peer_quality = summarize_runs([run_bnpy(x, seed=0) for x, _ in datasets])
    except PeerMissingError as missing:
        peer, peer_quality = None, f"skipped: {missing}"
    description, quality = (
        f"VI to convergence, n {rows:,}, d {columns}",
        f"{quality}; bnpy {peer_quality}",
    )
    yield Result(description, dpjax_value, "s", "bnpy", peer, cold - dpjax_value, quality)
    yield Result(f"{description}, with compilation", cold, "s", "bnpy", peer)
