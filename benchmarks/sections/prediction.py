"""Scoring new rows under a variational fit, compared with scikit-learn with as many components."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn.metrics import adjusted_rand_score

import dpjax
from benchmarks.measure import Result, time_call, time_warm_and_compilation
from benchmarks.peers import scikit
from benchmarks.reference.synthetic import simulate_gaussian_clusters

FITTED_ROWS = 20_000


def run(rows: int, columns: int, clusters: int) -> Iterator[Result]:
    x, true_labels = simulate_gaussian_clusters(FITTED_ROWS + rows, columns, clusters, seed=0)
    train, new, true_labels = x[:FITTED_ROWS], x[FITTED_ROWS:], true_labels[FITTED_ROWS:]
    posterior = dpjax.fit(train, method="vi")
    peers = {
        t: scikit.fit(train.astype(t), len(posterior.clusters)) for t in (np.float32, np.float64)
    }
    peer, checked_rows = peers[np.float64], new[:FITTED_ROWS]
    expected = true_labels[:FITTED_ROWS]
    qualities = {
        "log_density": f"mean {posterior.log_density(checked_rows).mean():.3f}; "
        f"scikit-learn {scikit.compute_log_density(peer, checked_rows).mean():.3f}",
        "predict": f"ARI {adjusted_rand_score(expected, posterior.predict(checked_rows)):.4f}; "
        f"scikit-learn {adjusted_rand_score(expected, peer.predict(checked_rows)):.4f}",
    }
    for name, peer_name in [("log_density", "score_samples"), ("predict", "predict")]:
        seconds, compile_seconds, _ = time_warm_and_compilation(
            partial(getattr(posterior, name), new)
        )
        peer_values = min(
            time_call(getattr(fit, peer_name), new.astype(t))[0] for t, fit in peers.items()
        )
        description = f"{name}, n {rows:,}, d {columns}"
        yield Result(
            description,
            1e3 * seconds,
            "ms",
            "scikit-learn",
            1e3 * peer_values,
            compile_seconds,
            qualities[name],
        )
