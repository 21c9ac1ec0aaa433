"""Convergence diagnostics for scalar traces and for partitions.

R-hat and the effective sample sizes follow Vehtari, Gelman, Simpson, Carpenter and Bürkner
(2021). They take a (chains, draws) trace, and return NaN if it is constant, not finite,
or shorter than four draws.
"""

from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from dpjax.partitions.distances import compute_distances, select_evenly_spaced, split_into_batches

_MIN_DRAWS = 4
_TAIL_PROBABILITIES = (0.05, 0.95)

# Limits on the work of compare_chain_partitions.
_MAX_ROWS = 100_000
_MAX_EXHAUSTIVE_CHAINS = 8
_MAX_CHAIN_PAIRS = 24
_MIN_ROUNDS, _MAX_ROUNDS = 8, 32
_ROUND_BUDGET = 1_000_000  # rounds × rows

# The terms of the tolerance in do_partitions_agree.
_STANDARD_ERRORS = 5.0
_NEGLIGIBLE_NATS = 0.01
_NEGLIGIBLE_FRACTION = 0.01


class ConvergenceStatistics(NamedTuple):
    """Convergence statistics of one scalar quantity.

    Attributes
    ----------
    rhat : float
        The larger rank-normalized split R-hat of x and of |x − median|. It is infinite if the
        half-chains are constant at different values.
    ess_bulk : float
        Effective sample size of the rank-normalized half-chains.
    ess_tail : float
        The smaller effective sample size of the 5% and 95% quantiles.
    """

    rhat: float
    ess_bulk: float
    ess_tail: float


def join_superchains(x: np.ndarray, superchain_count: int | None) -> np.ndarray:
    """Interleave the chains whose indices are equal modulo ``superchain_count``, if it is given.

    R-hat of the result is the nested R-hat of Margossian et al. (2024). It tests whether the chains
    have forgotten their initializations, which does not require each chain to be long.

    Parameters
    ----------
    x : numpy.ndarray of shape (chain_count, draw_count, ...)
        Draws. The chains of a superchain must have the same initialization.
    superchain_count : int or None
        A divisor of ``chain_count``.

    Returns
    -------
    numpy.ndarray of shape (superchain_count, chain_count / superchain_count * draw_count, ...)
        The draws of each superchain in order of time.
    """
    if superchain_count is None:
        return x
    nested = x.reshape(-1, superchain_count, *x.shape[1:])
    return np.moveaxis(nested, 0, 2).reshape(superchain_count, -1, *x.shape[2:])


def compute_split_rhat(x: np.ndarray) -> float:
    """Compute split R-hat of a trace (chain_count, draw_count), without rank normalization."""
    return np.nan if _is_uninformative(x) else _compute_rhat(_split_chains(x))


def compute_convergence_statistics(
    x: np.ndarray, superchain_count: int | None = None
) -> ConvergenceStatistics:
    """Compute R-hat and the bulk and tail effective sample sizes of a trace.

    Parameters
    ----------
    x : numpy.ndarray of shape (chain_count, draw_count)
        The trace.
    superchain_count : int, optional
        If given, R-hat is nested. See ``join_superchains``.

    Returns
    -------
    ConvergenceStatistics
        All NaN if ``x`` is constant, not finite, or shorter than four draws.
    """
    if _is_uninformative(x):
        return ConvergenceStatistics(np.nan, np.nan, np.nan)
    halves = _split_chains(x)
    scores = _compute_normal_scores(halves)

    def compute_rhat(scores: np.ndarray) -> float:
        # The early and the late halves of a superchain remain separate.
        halves = [join_superchains(half, superchain_count) for half in np.split(scores, 2)]
        return _compute_rhat(np.concatenate(halves) if superchain_count else scores)

    rhat, bulk = compute_rhat(scores), _compute_ess(scores)
    del scores
    folded = np.abs(halves - np.median(halves), out=halves)
    if np.ptp(folded) > 0:
        rhat = max(rhat, compute_rhat(_compute_normal_scores(folded)))
    return ConvergenceStatistics(rhat, bulk, _compute_tail_ess(x))


def _compute_tail_ess(x: np.ndarray) -> float:
    """Compute the smaller ESS of the indicators x ≤ q, for q the 5% and 95% quantiles.

    Ties can make an indicator constant. It has no error, so it counts as independent draws.
    """
    quantiles = np.quantile(np.asarray(x, np.float64), _TAIL_PROBABILITIES)
    indicators = (_split_chains(x <= quantile) for quantile in quantiles)
    return min(_compute_ess(tail) if np.ptp(tail) else float(tail.size) for tail in indicators)


def _is_uninformative(x: np.ndarray) -> bool:
    return x.shape[1] < _MIN_DRAWS or not np.isfinite(x).all() or np.ptp(_split_chains(x)) == 0


def _split_chains(x: np.ndarray) -> np.ndarray:
    """Split each chain in half, without any middle draw: (2 × chain_count, draw_count // 2)."""
    half = x.shape[1] // 2
    return np.concatenate([x[:, :half], x[:, -half:]], dtype=np.float64)


def _compute_normal_scores(x: np.ndarray) -> np.ndarray:
    """Compute Φ⁻¹((r − 3/8) / (N + 1/4)) for the ranks r of all N values, with ties averaged."""
    order = x.argsort(axis=None)
    ordered = x.take(order)
    scores = np.empty(x.size)
    for batch in split_into_batches(x.size, 1):
        values, ties = np.unique(ordered[batch], return_counts=True)
        ranks = (ordered.searchsorted(values) + 1 + ordered.searchsorted(values, "right")) / 2
        scores[order[batch]] = np.repeat(special.ndtri((ranks - 3 / 8) / (x.size + 1 / 4)), ties)
    return scores.reshape(x.shape)


def _compute_variances(x: np.ndarray) -> tuple[float, float]:
    """W, the mean variance within chains of length N, and var⁺ = W (N − 1) / N + B / N."""
    draw_count = x.shape[1]
    # Shifted so that a constant chain has a variance of exactly zero.
    shifted: np.ndarray = x - x[:, :1]
    within = shifted.var(axis=1, ddof=1).mean()
    return within, within * (draw_count - 1) / draw_count + x.mean(axis=1).var(ddof=1)


def _compute_rhat(x: np.ndarray) -> float:
    """√(var⁺ / W)."""
    within, pooled = _compute_variances(x)
    return float(np.sqrt(pooled / within)) if within > 0 else np.inf


def _compute_autocorrelation(x: np.ndarray) -> np.ndarray:
    """ρ_t = 1 − (W − the chains' mean autocovariance at lag t) / var⁺: (draws,)."""
    chain_count, draw_count = x.shape
    fft_length = fft.next_fast_len(2 * draw_count, real=True)
    power = np.zeros(fft_length // 2 + 1)
    for batch in split_into_batches(chain_count, fft_length):
        spectrum = fft.rfft(x[batch] - x[batch].mean(axis=1, keepdims=True), fft_length)
        power += (spectrum.real**2 + spectrum.imag**2).sum(axis=0)
    within, pooled = _compute_variances(x)
    rho = 1 - (within - fft.irfft(power, fft_length)[:draw_count] / x.size) / pooled
    rho[0] = 1
    return rho


def _compute_ess(x: np.ndarray) -> float:
    """N / τ, with τ = −1 + 2 Σ_k (ρ_2k + ρ_2k+1) over Geyer's initial monotone sequence."""
    rho = _compute_autocorrelation(x)
    last = max((len(rho) - 3) // 2, 0)
    pairs = rho[: 2 * last + 2].reshape(-1, 2).sum(axis=1)
    stop = int(np.append(pairs[:last] <= 0, True).argmax())
    # Half a step more averages the sums that end on an odd and on an even lag, which stabilizes
    # the estimate for antithetic chains.
    next_even = rho[2 * stop] if pairs[stop] >= 0 else max(rho[2 * stop], 0)
    tau = -1 + 2 * np.minimum.accumulate(pairs[:stop]).sum() + next_even
    return float(x.size / max(tau, 1 / np.log10(x.size)))


class PartitionDistances(NamedTuple):
    """Mean variation of information, in nats, for the two chains that differ most.

    Attributes
    ----------
    between : float
        Distance between a draw of one chain and a draw of the other.
    within : float
        Distance between two draws of the same chain, half its length apart.
    standard_error : float
        Standard error of ``between - within``, whose mean is zero if the chains have mixed.
    """

    between: float
    within: float
    standard_error: float = 0.0


def compare_chain_partitions(draws: np.ndarray) -> PartitionDistances:
    """Compare the partitions of different chains.

    A round takes an early and a late draw from each of chains a and b, and computes

        between = [d(a_early, b_late) + d(b_early, a_late)] / 2,
        within  = [d(a_early, a_late) + d(b_early, b_late)] / 2.

    Each draw enters both, so an outlying draw largely cancels from the difference. With up to 8
    chains, all pairs are compared; with more, 24 pairs that span them. A single chain is compared
    with itself.

    Parameters
    ----------
    draws : numpy.ndarray of shape (chain_count, draw_count, row_count)
        Component index of each row.

    Returns
    -------
    PartitionDistances
        The distances for the pair of chains that differ most; NaN with fewer than four draws.
    """
    chain_count, draw_count, row_count = draws.shape
    if draw_count < _MIN_DRAWS:
        return PartitionDistances(np.nan, np.nan, np.nan)
    if row_count > _MAX_ROWS:
        draws = draws[:, :, :: -(-row_count // _MAX_ROWS)]
    round_count = int(np.clip(_ROUND_BUDGET // draws.shape[2], _MIN_ROUNDS, _MAX_ROUNDS))
    early = select_evenly_spaced(draw_count // 2, round_count)
    late = early + (draw_count + 1) // 2

    @cache
    def compute_pair_distances(first: int, second: int) -> np.ndarray:
        return compute_distances(draws[first, early], draws[second, late])

    pairs = _select_chain_pairs(chain_count)
    between = (
        np.array([compute_pair_distances(a, b) + compute_pair_distances(b, a) for a, b in pairs])
        / 2
    )
    within = (
        np.array([compute_pair_distances(a, a) + compute_pair_distances(b, b) for a, b in pairs])
        / 2
    )
    excess = between - within
    worst = excess.mean(axis=1).argmax()
    # A few rounds can agree by chance, so the variance is at least that of the average pair.
    variances = excess.var(axis=1, ddof=1)
    standard_error = np.sqrt(max(variances[worst], variances.mean()) / len(early))
    return PartitionDistances(
        float(between[worst].mean()), float(within[worst].mean()), float(standard_error)
    )


def _select_chain_pairs(chain_count: int) -> list[tuple[int, int]]:
    if chain_count <= _MAX_EXHAUSTIVE_CHAINS:
        return list(combinations(range(chain_count), 2)) or [(0, 0)]
    ring = select_evenly_spaced(chain_count, _MAX_CHAIN_PAIRS).tolist()
    return list(zip(ring, ring[1:] + ring[:1], strict=True))


def do_partitions_agree(distances: PartitionDistances) -> bool:
    """Test whether between − within ≤ 5 standard errors + 0.01 nats + 1% of within.

    For scale, merging two of 20 equal clusters moves a partition by 0.069 nats. NaN distances are
    no evidence of disagreement, so they pass.
    """
    tolerance = (
        _STANDARD_ERRORS * distances.standard_error
        + _NEGLIGIBLE_NATS
        + _NEGLIGIBLE_FRACTION * distances.within
    )
    return not distances.between - distances.within > tolerance
