"""Effective draws per second, from chains that are long enough and have the correct mean."""

import numpy as np

from dpjax.diagnostics.statistics import compute_convergence_statistics

MIN_AUTOCORRELATION_TIMES = 50


def compute_rate(
    trace: np.ndarray, seconds: float, mean: float | None = None, error: float = 0.0, thin: int = 1
) -> tuple[float | None, str]:
    """For a trace (chains, draws): the rate, or None if it does not count; and a remark.

    ``mean`` is the known posterior mean, and ``error`` that figure's own standard error.
    """
    ess = compute_convergence_statistics(trace).ess_bulk
    standard_error = trace.std() / np.sqrt(ess)
    remark = (
        f"mean {trace.mean():.2f} ± {standard_error:.2f}, "
        f"{thin * trace.size / ess:,.0f} sweeps per draw"
    )
    if not ess / len(trace) >= MIN_AUTOCORRELATION_TIMES:
        return None, f"{remark}: too short to count (nominally {ess / seconds:.3g} per second)"
    if mean is not None and abs(trace.mean() - mean) > 4 * np.hypot(standard_error, error):
        return None, f"{remark}: the mean is wrong"
    return ess / seconds, remark


def count_clusters(partitions: np.ndarray) -> np.ndarray:
    """(draws, n) to a one-chain trace (1, draws)."""
    return np.array([[np.count_nonzero(np.bincount(labels)) for labels in partitions]])
