"""The whole process's peak memory on a large default fit, from a .npy file to labels."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import dpjax
from benchmarks.measure import Result, read_peak_memory, run_in_new_process, time_call
from benchmarks.reference.synthetic import simulate_gaussian_clusters


def _measure_fit(path: Path, options: dict[str, Any]) -> tuple[float, float, np.ndarray, bool]:
    """Seconds, peak bytes (on Linux), labels, and whether the fit converged."""
    seconds, posterior = time_call(dpjax.fit, path, **options)
    seconds += time_call(posterior.summary)[0]
    return seconds, read_peak_memory(), posterior.labels, posterior.converged


def run(rows: int, columns: int, clusters: int, fits: list[dict[str, Any]]) -> Iterator[Result]:
    from sklearn.metrics import adjusted_rand_score

    x, true_labels = simulate_gaussian_clusters(rows, columns, clusters, seed=0)
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "x.npy"), x)
        for options in fits:
            seconds, peak, labels, converged = run_in_new_process(
                _measure_fit, Path(directory, "x.npy"), options
            )
            quality = (
                f"peak {peak / 1e9:.2f} GB for {x.nbytes / 1e9:.2f} GB of input; "
                f"{labels.max() + 1} clusters; ARI {adjusted_rand_score(true_labels, labels):.4f}; "
                f"converged: {converged}"
            )
            description = f"n {rows:,}, d {columns}, {options['method']}, with compilation"
            yield Result(
                description, seconds, "s", quality=quality, failed=peak > 2 * x.nbytes + 1e9
            )
