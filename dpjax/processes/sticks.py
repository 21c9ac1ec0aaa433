"""Stick-breaking in log space: w_k = v_k Π_{j<k} (1 - v_j).

In float32 a Beta variate often rounds to 1, and ``1 - sum(w)`` is dominated by rounding error. A
stick is therefore stored as the pair (log v, log(1 - v)) on a last axis of length 2, and the
remainder is computed as a product.
"""

from typing import cast, overload

import jax

from dpjax.numerics.backend import Array, apply_optimization_barrier, digamma, get_namespace
from dpjax.numerics.random_sources import RandomSource, StreamRandomSource


def log_stick_weights[A: Array](sticks: A) -> tuple[A, A]:
    """Convert stick fractions to log weights w_k = v_k Π_{j<k} (1 - v_j).

    Parameters
    ----------
    sticks : jax.Array or numpy.ndarray of shape (..., K, 2)
        The pairs (log v_k, log(1 - v_k)).

    Returns
    -------
    log_weights : array of shape (..., K)
        log w_k, as the same kind of array as ``sticks``.
    log_remainder : array of shape (...)
        log Π_k (1 - v_k).
    """
    xp = get_namespace(sticks)
    log_remainders = xp.cumsum(sticks[..., 1], axis=-1)
    log_lengths = xp.concatenate(
        [xp.zeros_like(log_remainders[..., :1]), log_remainders[..., :-1]], axis=-1
    )
    return sticks[..., 0] + log_lengths, log_remainders[..., -1]


@overload
def sample_sticks(random_source: StreamRandomSource, shapes: Array) -> jax.Array: ...
@overload
def sample_sticks(random_source: RandomSource, shapes: Array) -> Array: ...
def sample_sticks(random_source: RandomSource, shapes: Array) -> Array:
    """Sample stick fractions v ~ Beta(a, b) from pairs of log-Gamma variates.

    Parameters
    ----------
    random_source : RandomSource
        Source of the variates.
    shapes : Array of shape (..., 2)
        Beta shapes (a, b).

    Returns
    -------
    Array of shape (..., 2)
        The pairs (log v, log(1 - v)).
    """
    draws = random_source.log_gamma(shapes)
    return draws - get_namespace(draws).logaddexp(draws[..., :1], draws[..., 1:])


def compute_expected_log_sticks[A: Array](shapes: A) -> A:
    """Compute the expected log stick fractions for v ~ Beta(a, b).

    Parameters
    ----------
    shapes : Array of shape (..., 2)
        Beta shapes (a, b).

    Returns
    -------
    Array of shape (..., 2)
        The pairs (E[log v], E[log(1 - v)]).
    """
    return cast(A, digamma(shapes) - digamma(shapes.sum(-1, keepdims=True)))


def create_stick[A: Array](log_complement: A) -> A:
    """Create sticks from the logarithms of their complements.

    Parameters
    ----------
    log_complement : Array of shape (...)
        log(1 - v).

    Returns
    -------
    Array of shape (..., 2)
        The pairs (log v, log(1 - v)).
    """
    xp = get_namespace(log_complement)
    return xp.stack(
        [apply_optimization_barrier(xp.log(-xp.expm1(log_complement))), log_complement], axis=-1
    )


def compute_tail_counts[A: Array](counts: A) -> A:
    """Count the rows in all later components.

    Parameters
    ----------
    counts : Array of shape (..., K)
        Row count n_k of each component.

    Returns
    -------
    Array of shape (..., K)
        Σ_{j>k} n_j.
    """
    xp = get_namespace(counts)
    inclusive_sums = xp.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]
    return xp.concatenate([inclusive_sums[..., 1:], xp.zeros_like(counts[..., :1])], axis=-1)
