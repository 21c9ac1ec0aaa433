"""Random weights that sum to one: in stick order (GEM) and in decreasing order."""

import bisect
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import scipy.special
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_between, check_count
from dpjax.errors import InputError
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.special import compute_log_beta, invert_exponential_integral
from dpjax.processes.sticks import create_stick, log_stick_weights


class Weights(NamedTuple):
    """The first n of infinitely many weights, and the sum of the others, in log space.

    Attributes
    ----------
    log_weights : jax.Array of shape (n,)
        Logarithms of the first n weights.
    log_remainder : jax.Array of shape ()
        Logarithm of the sum of the other weights.
    """

    log_weights: jax.Array
    log_remainder: jax.Array

    def joined(self) -> jax.Array:
        """Concatenate the log weights and the log remainder.

        Returns
        -------
        jax.Array of shape (n + 1,)
            ``log_weights`` followed by ``log_remainder``.
        """
        return jnp.concatenate([self.log_weights, self.log_remainder[..., None]], axis=-1)


def stick_breaking(
    key: jax.Array, n: int, alpha: Scalar, discount: Scalar = 0.0, *, tolerance: Scalar = 0.0
) -> Weights:
    """Sample the first n weights of the GEM distribution by stick-breaking.

    w_k = v_k Π_{j<k} (1 - v_j), where v_k ~ Beta(1 - σ, α + k σ) for k = 1, …, n.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of weights.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.
    tolerance : float
        Once the remainder is below this value, all later weights are zero. If the returned
        remainder is not below it, ``n`` was too small.

    Returns
    -------
    Weights
        Weights that sum to one together with their remainder.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> import jax
    >>> from dpjax import processes
    >>> weights = processes.stick_breaking(jax.random.key(0), 20, alpha=1.0)
    >>> round(float(jax.numpy.exp(weights.joined()).sum()), 3)
    1.0
    """
    sticks = variates.sample_log_beta(
        key, *_compute_stick_shapes(check_count("n", n), alpha, discount)
    )
    log_tolerance = jnp.log(checks.require_fraction("tolerance", tolerance))
    is_stopped = jnp.append(0.0, jnp.cumsum(sticks[:-1, 1])) < log_tolerance
    empty_stick = jnp.array([[-jnp.inf, 0.0]])
    return Weights(*log_stick_weights(jnp.where(is_stopped[:, None], empty_stick, sticks)))


def stick_breaking_log_prob(weights: Weights, alpha: Scalar, discount: Scalar = 0.0) -> jax.Array:
    """Compute the log density of the first n weights under `stick_breaking`.

    With r_k the remainder after k sticks, the density is r_n^(α + n σ) Π_k w_k^(-σ) / (r_k B(1 - σ,
    α + k σ)).

    Parameters
    ----------
    weights : Weights
        Weights that sum to one together with their remainder.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape ()
        Log density of the weights themselves, not of their logarithms. It is -inf if a weight is 0.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    log_weights, log_remainder = require_weights(weights)
    a, b = _compute_stick_shapes(len(log_weights), alpha, discount)
    all_log_weights = jnp.append(log_weights, log_remainder)
    total = jnp.exp(all_log_weights).sum()
    checks.require_array(
        "The sum of the weights and the remainder", total, 0, "1", lambda x: abs(x - 1) < 1e-3
    )
    log_remainders = jax.lax.cumlogsumexp(all_log_weights[1:], reverse=True)
    terms = (a - 1) * log_weights - log_remainders - compute_log_beta(a, b)
    return jnp.where(
        (all_log_weights == -jnp.inf).any(), -jnp.inf, terms.sum() + b[-1] * log_remainder
    )


def require_weights(weights: Weights) -> Weights:
    """Validate a pair of log weights and a log remainder, and convert it to `Weights`."""
    if not isinstance(weights, tuple) or len(weights) != 2:
        raise InputError(f"weights must be a pair (log_weights, log_remainder), not {weights!r}.")
    return Weights(
        checks.require_log_weights("log_weights", weights[0]),
        checks.require_log_weights("log_remainder", weights[1], 0),
    )


def _compute_stick_shapes(n: int, alpha: Scalar, discount: Scalar) -> tuple[jax.Array, jax.Array]:
    alpha, discount = checks.require_pitman_yor(alpha, discount)
    return 1 - discount, alpha + discount * jnp.arange(1.0, n + 1)


def poisson_dirichlet(key: jax.Array, n: int, alpha: Scalar) -> Weights:
    """Sample the n largest weights of a Dirichlet process by Ferguson's construction.

    The jumps J_k of a gamma process solve α E₁(J_k) = Γ_k, where Γ_k are the points of a Poisson
    process of rate 1. They are divided by their total, which includes the exact sum of the smaller
    jumps.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of weights.
    alpha : float
        Concentration α > 0.

    Returns
    -------
    Weights
        Weights in decreasing order, which sum to one together with their remainder.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    return _sample_ranked_jumps(key, check_count("n", n), checks.require_positive("alpha", alpha))


@partial(jax.jit, static_argnums=1)
def _sample_ranked_jumps(key: jax.Array, n: int, alpha: jax.Array) -> Weights:
    large_key, total_key, small_key = variates.split_key(key, 3)
    log_jumps = invert_exponential_integral(variates.sample_arrival_times(large_key, n) / alpha)
    # Rounding must not reorder jumps that are nearly equal.
    log_jumps = jax.lax.cummin(log_jumps)

    # The jumps below J_n are independent of those above, so take them from a second gamma
    # process, broken into sticks until its remainder is also below J_n.
    def break_more_sticks(
        carry: tuple[jax.Array, jax.Array, jax.Array],
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        iteration, log_unbroken, log_small_sum = carry
        draws = variates.sample_exponential(jax.random.fold_in(small_key, iteration), max(n, 32))
        log_pieces, log_remainder = log_stick_weights(create_stick(-draws / alpha))
        log_pieces += log_unbroken
        log_added_sum = jax.nn.logsumexp(log_pieces, where=log_pieces < log_jumps[-1])
        return (
            iteration + 1,
            log_unbroken + log_remainder,
            jnp.logaddexp(log_small_sum, log_added_sum),
        )

    initial_carry = (
        jnp.asarray(0),
        variates.sample_log_gamma(total_key, alpha),
        jnp.full_like(alpha, -jnp.inf),
    )
    _, log_unbroken, log_small_sum = jax.lax.while_loop(
        lambda carry: carry[1] > log_jumps[-1], break_more_sticks, initial_carry
    )
    log_weights = jax.nn.log_softmax(
        jnp.append(log_jumps, jnp.logaddexp(log_unbroken, log_small_sum))
    )
    return Weights(log_weights[:-1], log_weights[-1])


def size_biased_permutation(key: jax.Array, log_weights: ArrayLike) -> jax.Array:
    """Sample indices without replacement, each in proportion to its weight.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    log_weights : array_like of shape (n,)
        Log weights, which need not be normalized.

    Returns
    -------
    jax.Array of shape (n,)
        A permutation of the indices, in the order of selection.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    log_weights = checks.require_log_weights("log_weights", log_weights)
    return jnp.argsort(jnp.log(variates.sample_exponential(key, len(log_weights))) - log_weights)


def truncation_level(error: float, alpha: float, discount: float = 0.0, *, rows: int = 1) -> int:
    """Compute the smallest number of sticks K for which ``rows`` × E[remainder] ≤ ``error``.

    That product bounds the probability that any row is assigned to the remainder, and therefore the
    total variation distance between the data distributions with and without truncation. The
    expected remainder is Π_{k≤K} (α + k σ) / (α + 1 + (k - 1) σ).

    Parameters
    ----------
    error : float
        Bound on the total variation distance, strictly between 0 and 1.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.
    rows : int
        Number of rows.

    Returns
    -------
    int
        The number of sticks K.

    Raises
    ------
    InputError
        If an argument is invalid or traced, or if K would exceed 2**53.

    Examples
    --------
    >>> from dpjax import processes
    >>> processes.truncation_level(0.01, alpha=1.0, rows=100)
    14
    """
    if checks.is_traced(error, alpha, discount):
        raise InputError(
            "truncation_level returns an array size, so error, alpha and discount must not be "
            "traced. Call it outside jit and vmap."
        )
    check_between("error", error, 0, 1)
    checks.require_pitman_yor(alpha, discount)
    alpha, discount = float(alpha), float(discount)
    target = math.log(error / check_count("rows", rows))

    def is_sufficient(sticks: int) -> bool:
        if discount < 1e-8 * min(alpha, 1):
            return -sticks * math.log1p(1 / alpha) <= target
        a, b = alpha / discount + 1, 1 / discount - 1
        return scipy.special.betaln(a + sticks, b) - scipy.special.betaln(a, b) <= target

    if not is_sufficient(max_stick_count := 2**53):
        raise InputError(
            f"error={error:g} requires more than 2**53 sticks with alpha={alpha:g} and "
            f"discount={discount:g}; allow a larger error."
        )
    return bisect.bisect_left(range(max_stick_count), True, key=is_sufficient)
