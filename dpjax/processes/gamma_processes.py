"""The gamma process, and the Poisson rows to which it is conjugate.

GaP(α, b) has weights w with Lévy density α w⁻¹ exp(-b w), whose sum is Gamma(α, rate b).
The atoms' locations are independent of their weights, and the caller samples them.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_count
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.features import compute_columns_log_prob
from dpjax.processes.weights import Weights, stick_breaking


def gamma_process(key: jax.Array, n: int, alpha: Scalar, rate: Scalar = 1.0) -> Weights:
    """Sample the first n weights of a gamma process GaP(α, b), in size-biased order.

    The weights are GEM(α) weights multiplied by an independent Gamma(α, b) total.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of weights.
    alpha : float
        Mass α > 0.
    rate : float
        Rate b > 0.

    Returns
    -------
    Weights
        The n log weights, and the log of the exact sum of the others.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    total_key, weights_key = variates.split_key(key)
    log_total = variates.sample_log_gamma(total_key, checks.require_positive("alpha", alpha))
    log_total -= jnp.log(checks.require_positive("rate", rate))
    return Weights(
        *(log_total + log_values for log_values in stick_breaking(weights_key, n, alpha))
    )


def poisson_process(key: jax.Array, n: int, log_weights: ArrayLike) -> jax.Array:
    """Sample rows of counts with x_ik ~ Poisson(w_k).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of rows.
    log_weights : array_like of shape (K,)
        Log rates log w_k.

    Returns
    -------
    jax.Array of shape (n, K)
        The counts, as floats.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    rates = jnp.exp(checks.require_log_weights("log_weights", log_weights))
    return variates.sample_poisson(key, jnp.broadcast_to(rates, (check_count("n", n), len(rates))))


def gamma_poisson_posterior(
    key: jax.Array, n: int, counts: ArrayLike, alpha: Scalar, rate: Scalar = 1.0
) -> tuple[jax.Array, Weights]:
    """Sample the weights of a gamma process given m Poisson rows.

    A column with the total s has the weight w ~ Gamma(s, b + m), or 0 if s is 0. The weights of the
    unobserved columns follow GaP(α, b + m).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of weights of unobserved columns.
    counts : array_like of shape (m, K)
        Observed nonnegative integer counts.
    alpha : float
        Mass α > 0.
    rate : float
        Rate b > 0.

    Returns
    -------
    observed : jax.Array of shape (K,)
        Log weights of the columns of ``counts``.
    unobserved : Weights
        Weights of the unobserved columns, as from `gamma_process`.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    counts = checks.require_counts("counts", counts)
    rate = checks.require_positive("rate", rate) + len(counts)
    observed_key, unobserved_key = variates.split_key(key)
    observed_log_weights = variates.sample_log_gamma(observed_key, counts.sum(0)) - jnp.log(rate)
    return observed_log_weights, gamma_process(unobserved_key, n, alpha, rate)


def gamma_poisson_log_prob(counts: ArrayLike, alpha: Scalar, rate: Scalar = 1.0) -> jax.Array:
    """Compute the marginal log probability of counts under a gamma Poisson process.

    A column with the total s has the Poisson rate α Γ(s) / ((b + m)^s Π_i x_i!). The rates of all
    possible columns sum to α log(1 + m / b).

    Parameters
    ----------
    counts : array_like of shape (m, K)
        Observed nonnegative integer counts.
    alpha : float
        Mass α > 0.
    rate : float
        Rate b > 0.

    Returns
    -------
    jax.Array of shape ()
        Log probability of ``counts``, ignoring column order and empty columns.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    counts = checks.require_counts("counts", counts)
    alpha, rate = checks.require_positive("alpha", alpha), checks.require_positive("rate", rate)
    totals, row_count = jnp.maximum(counts.sum(0), 1), len(counts)
    log_rates = gammaln(totals) - totals * jnp.log(rate + row_count) - gammaln(counts + 1).sum(0)
    return compute_columns_log_prob(
        counts, jnp.log(alpha) + log_rates, alpha * jnp.log1p(row_count / rate)
    )
