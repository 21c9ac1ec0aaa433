"""The beta process, and the Bernoulli and negative binomial rows to which it is conjugate.

BP(α, c) has weights p with Lévy density α c p⁻¹ (1 - p)^(c - 1), which sum to α on average.
The atoms' locations are independent of their weights, and the caller samples them.
"""

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_count
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.features import compute_columns_log_prob
from dpjax.processes.special import compute_log_beta, compute_log_rising_factorial
from dpjax.processes.weights import Weights


def beta_process(key: jax.Array, n: int, alpha: Scalar, concentration: Scalar = 1.0) -> Weights:
    """Sample the first n weights of a beta process BP(α, c), in roughly decreasing order.

    p_k = V_k exp(-max(Γ_k - α, 0) / (α c)), where V_k ~ Beta(1, c) and Γ_k are the points of a
    Poisson process of rate 1.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of weights.
    alpha : float
        Mass α > 0, which is the expected sum of the weights.
    concentration : float
        Concentration c > 0.

    Returns
    -------
    Weights
        The n log weights. The remainder is the *expected* sum of the other weights, which is also
        the mean number of features that truncation omits from a row.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    alpha, c = _require_parameters(alpha, concentration)
    times_key, sticks_key = variates.split_key(key)
    times = variates.sample_arrival_times(times_key, check_count("n", n))
    log_decay = -jnp.maximum(times - alpha, 0) / (alpha * c)
    log_sticks = variates.compute_log_complement(-variates.sample_exponential(sticks_key, n) / c)
    log_tail_mass = jnp.log(jnp.maximum(alpha - times[-1], 0) + alpha * c) + log_decay[-1]
    return Weights(log_sticks + log_decay, log_tail_mass - jnp.log1p(c))


def hierarchical_beta_process(
    key: jax.Array,
    n: int,
    alpha: Scalar,
    concentration: Scalar = 1.0,
    *,
    group_concentrations: ArrayLike,
) -> tuple[Weights, jax.Array]:
    """Sample shared weights b ~ BP(α, c), and weights on the same atoms for each group.

    Group j has the weights p_jk ~ Beta(c_j b_k, c_j (1 - b_k)).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of weights.
    alpha : float
        Mass α > 0, which is the expected sum of the weights.
    concentration : float
        Concentration c > 0.
    group_concentrations : array_like of shape (group_count,)
        Concentration c_j > 0 of each group.

    Returns
    -------
    shared : Weights
        The shared weights. Their remainder is also the expected sum of each group's other weights.
    group_log_weights : jax.Array of shape (group_count, n)
        log p_jk.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    c = checks.require_positive("group_concentrations", group_concentrations, 1)[:, None]
    shared_key, groups_key = variates.split_key(key)
    shared = beta_process(shared_key, n, alpha, concentration)
    log_weights = shared.log_weights[None]
    return shared, variates.sample_log_beta(
        groups_key, c * jnp.exp(log_weights), -c * jnp.expm1(log_weights)
    )[..., 0]


def bernoulli_process(key: jax.Array, n: int, log_weights: ArrayLike) -> jax.Array:
    """Sample binary rows with z_ik ~ Bernoulli(p_k).

    With weights from `beta_process`, the rows follow the Indian buffet process.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of rows.
    log_weights : array_like of shape (K,)
        Log probabilities log p_k, each at most 0.

    Returns
    -------
    jax.Array of shape (n, K)
        Boolean features.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    probabilities = jnp.exp(checks.require_log_weights("log_weights", log_weights, maximum=0))
    return (
        variates.create_random_source(key).uniform((check_count("n", n), len(probabilities)))
        < probabilities[None]
    )


def negative_binomial_process(
    key: jax.Array, n: int, log_weights: ArrayLike, failures: Scalar
) -> jax.Array:
    """Sample rows of counts with P(x_ik = x) = (r)_x p_k^x (1 - p_k)^r / x!.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of rows.
    log_weights : array_like of shape (K,)
        Log probabilities log p_k, each at most 0.
    failures : float
        Negative binomial shape r > 0.

    Returns
    -------
    jax.Array of shape (n, K)
        The counts, as floats.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    log_weights = checks.require_log_weights("log_weights", log_weights, maximum=0)
    shapes = jnp.full(
        (check_count("n", n), len(log_weights)), checks.require_positive("failures", failures)
    )
    rates_key, counts_key = variates.split_key(key)
    log_odds = log_weights - variates.compute_log_complement(log_weights)
    log_rates = variates.sample_log_gamma(rates_key, shapes) + log_odds[None]
    return variates.sample_poisson(counts_key, jnp.exp(log_rates))


def beta_bernoulli_posterior(
    key: jax.Array, n: int, features: ArrayLike, alpha: Scalar, concentration: Scalar = 1.0
) -> tuple[jax.Array, Weights]:
    """Sample the weights of a beta process given m Bernoulli rows.

    A feature present in s rows has the weight p ~ Beta(s, c + m - s), or 0 if s is 0. The weights
    of the unobserved features follow BP(α c / (c + m), c + m).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of weights of unobserved features.
    features : array_like of shape (m, K)
        Observed rows of zeros and ones.
    alpha : float
        Mass α > 0, which is the expected sum of the weights.
    concentration : float
        Concentration c > 0.

    Returns
    -------
    observed : jax.Array of shape (K,)
        Log weights of the columns of ``features``.
    unobserved : Weights
        Weights of the unobserved features, as from `beta_process`.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    features = checks.require_binary("features", features)
    totals = features.sum(0)
    return _sample_posterior(
        key, n, totals, len(features) - totals, len(features), alpha, concentration
    )


def beta_negative_binomial_posterior(
    key: jax.Array,
    n: int,
    counts: ArrayLike,
    alpha: Scalar,
    concentration: Scalar,
    failures: Scalar,
) -> tuple[jax.Array, Weights]:
    """Sample the weights of a beta process given m negative binomial rows.

    A column with the total s has the weight p ~ Beta(s, c + m r), or 0 if s is 0. The weights of
    the unobserved columns follow BP(α c / (c + m r), c + m r).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of weights of unobserved columns.
    counts : array_like of shape (m, K)
        Observed nonnegative integer counts.
    alpha : float
        Mass α > 0, which is the expected sum of the weights.
    concentration : float
        Concentration c > 0.
    failures : float
        Negative binomial shape r > 0.

    Returns
    -------
    observed : jax.Array of shape (K,)
        Log weights of the columns of ``counts``.
    unobserved : Weights
        Weights of the unobserved columns, as from `beta_process`.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    counts = checks.require_counts("counts", counts)
    exposure = len(counts) * checks.require_positive("failures", failures)
    return _sample_posterior(key, n, counts.sum(0), exposure, exposure, alpha, concentration)


def _sample_posterior(
    key: jax.Array,
    n: int,
    success_counts: jax.Array,
    failure_counts: jax.Array,
    exposure: jax.Array | int,
    alpha: Scalar,
    c: Scalar,
) -> tuple[jax.Array, Weights]:
    alpha, c = _require_parameters(alpha, c)
    observed_key, unobserved_key = variates.split_key(key)
    unobserved_weights = beta_process(unobserved_key, n, alpha * c / (c + exposure), c + exposure)
    return variates.sample_log_beta(observed_key, success_counts, c + failure_counts)[
        :, 0
    ], unobserved_weights


def beta_negative_binomial_log_prob(
    counts: ArrayLike, alpha: Scalar, concentration: Scalar, failures: Scalar
) -> jax.Array:
    """Compute the marginal log probability of counts under a beta negative binomial process.

    A column with the total s has the Poisson rate α c B(s, c + m r) Π_i (r)_{x_i} / x_i!. The rates
    of all possible columns sum to α c (ψ(c + m r) - ψ(c)).

    Parameters
    ----------
    counts : array_like of shape (m, K)
        Observed nonnegative integer counts.
    alpha : float
        Mass α > 0, which is the expected sum of the weights.
    concentration : float
        Concentration c > 0.
    failures : float
        Negative binomial shape r > 0.

    Returns
    -------
    jax.Array of shape ()
        Log probability of ``counts``, ignoring column order and empty columns.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    counts, r = (
        checks.require_counts("counts", counts),
        checks.require_positive("failures", failures),
    )
    alpha, c = _require_parameters(alpha, concentration)
    exposure = len(counts) * r
    # (r)_x / x! = 1 / ((x + r) B(x + 1, r)),
    # and the derivative of log (c)_e in c is ψ(c + e) - ψ(c).
    log_coefficients = -(compute_log_beta(counts + 1, r) + jnp.log(counts + r)).sum(0)
    log_rates = log_coefficients + compute_log_beta(jnp.maximum(counts.sum(0), 1), c + exposure)
    total_rate = alpha * c * jax.grad(compute_log_rising_factorial)(c, exposure)
    return compute_columns_log_prob(counts, jnp.log(alpha * c) + log_rates, total_rate)


def _require_parameters(alpha: Scalar, concentration: Scalar) -> tuple[jax.Array, jax.Array]:
    return checks.require_positive("alpha", alpha), checks.require_positive(
        "concentration", concentration
    )
