"""Whether default fits find 20 planted clusters, on one fresh data set after another."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

import dpjax
from benchmarks.measure import Result, time_call
from benchmarks.reference.synthetic import simulate_gaussian_clusters

CLUSTERS, FIRST_SEED = 20, 1000
# An exact posterior sometimes sets a few rows apart.
MAX_OUTLIER_FRACTION = 0.02


def run(rows: int, fits: list[dict[str, Any]]) -> Iterator[Result]:
    for fit in fits:
        yield _measure_recovery(rows, **fit)


def _measure_recovery(
    rows: int, columns: int, imbalance: int, sets: int, one_cluster: bool = False, **options: Any
) -> Result:
    """``imbalance`` is the ratio of the extreme clusters' sizes; ``options`` go to ``fit``."""
    name = [f"d {columns}", f"sizes {imbalance}:1", *(f"{k} {v}" for k, v in options.items())]
    if one_cluster:
        name.append("from one cluster")
        options["init"] = np.zeros(rows)
    times, scores, missed, outlier_counts = [], [], [], []
    for seed in range(FIRST_SEED, FIRST_SEED + sets):
        x, true_labels = simulate_gaussian_clusters(rows, columns, CLUSTERS, seed, imbalance)
        seconds, posterior = time_call(dpjax.fit, x, **options)
        table = contingency_matrix(true_labels, posterior.labels)
        # A planted cluster is found if it and one fitted cluster share 90% of each other's rows.
        found = (table >= 0.9 * table.sum(0)) & (table >= 0.9 * table.sum(1)[:, None])
        times.append(seconds)
        scores.append(adjusted_rand_score(true_labels, posterior.labels))
        missed.append(CLUSTERS - found.sum())
        outlier_counts.append(table[:, ~found.any(0)].sum())
    is_correct = (np.array(missed) == 0) & (np.array(scores) >= 0.99)
    is_correct &= np.array(outlier_counts) <= MAX_OUTLIER_FRACTION * rows
    quality = (
        f"{is_correct.sum()} of {sets} correct; worst ARI {min(scores):.4f}; "
        f"{np.count_nonzero(outlier_counts)} with other clusters, "
        f"of at most {max(outlier_counts)} rows in all"
    )
    seconds = float(np.median(times))
    return Result(", ".join(name), seconds, "s", quality=quality, failed=not is_correct.all())
