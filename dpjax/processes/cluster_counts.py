"""The prior on the number of clusters K among n rows, under the Chinese restaurant process."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from dpjax._utils.validation import check_count
from dpjax.processes import checks
from dpjax.processes.checks import Scalar

# After this many terms, the Euler–Maclaurin formula gives the tail of the mean's series to 1e-11.
MAX_SUMMED_TERMS = 256


def num_clusters_pmf(
    n: int, alpha: Scalar, discount: Scalar = 0.0, *, most: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Compute the prior distribution of the number of clusters K.

    Parameters
    ----------
    n : int
        Number of rows.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.
    most : int, optional
        Largest K to tabulate, by default ``n``. The run time is proportional to ``n * most``.

    Returns
    -------
    pmf : jax.Array of shape (most + 1,)
        P(K = k) for k from 0 to ``most``.
    tail : jax.Array of shape ()
        P(K > most).

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    n = check_count("n", n)
    most = n if most is None else check_count("most", most)
    return _compute_pmf(n, most, *checks.require_pitman_yor(alpha, discount))


@partial(jax.jit, static_argnums=(0, 1))
def _compute_pmf(
    n: int, most: int, alpha: jax.Array, discount: jax.Array
) -> tuple[jax.Array, jax.Array]:
    cluster_counts = jnp.arange(most + 2)
    # The last entry is an absorbing state for every K > most.
    new_cluster_weights = jnp.where(cluster_counts <= most, alpha + discount * cluster_counts, 0)

    def add_row(
        row_count: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        pmf, compensation = carry
        flow = pmf * jnp.minimum(new_cluster_weights / (alpha + row_count), 1)
        # Kahan's summation: late rows change an entry by less than float32 resolves.
        change = jnp.roll(flow, 1) - flow + compensation
        updated = pmf + change
        return updated, change - (updated - pmf)

    initial_pmf = (cluster_counts == 1).astype(float)
    pmf = jax.lax.fori_loop(1, n, add_row, (initial_pmf, jnp.zeros_like(initial_pmf)))[0].clip(0)
    return pmf[:-1], pmf[-1]


def expected_num_clusters(n: int, alpha: Scalar, discount: Scalar = 0.0) -> jax.Array:
    """Compute the prior mean of the number of clusters K.

    E[K] = Σ_{i<n} α / (α + i), or (α / σ) ((α + σ)_n / (α)_n - 1) with a discount.

    Parameters
    ----------
    n : int
        Number of rows.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape ()
        E[K].

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> from dpjax import processes
    >>> round(float(processes.expected_num_clusters(100, alpha=1.0)), 2)
    5.19
    """
    return _compute_mean(check_count("n", n), *checks.require_pitman_yor(alpha, discount))


@partial(jax.jit, static_argnums=0)
def _compute_mean(n: int, alpha: jax.Array, discount: jax.Array) -> jax.Array:
    # 1 + (α + σ) (Π_i (1 + σ / (α + i)) - 1) / σ, arranged to be smooth through σ = 0.
    term_count = min(n, MAX_SUMMED_TERMS)
    reciprocals = 1 / (alpha + jnp.arange(1.0, term_count))
    total = (reciprocals * _divide_by_argument(jnp.log1p, -1 / 2, discount * reciprocals)).sum()
    tail_start, tail_count = alpha + term_count + (discount - 1) / 2, float(n - term_count)
    total += jnp.log1p(tail_count / tail_start) + (1 - discount**2) / 24 * (
        (tail_start + tail_count) ** -2 - tail_start**-2
    )
    return 1 + (alpha + discount) * total * _divide_by_argument(jnp.expm1, 1 / 2, discount * total)


def _divide_by_argument(
    function: Callable[[jax.Array], jax.Array], slope: float, x: jax.Array
) -> jax.Array:
    """Compute function(x) / x, which is 1 + slope × x near 0."""
    is_near_zero = x < jnp.finfo(x.dtype).eps ** 0.5
    safe_x = jnp.where(is_near_zero, 1, x)
    return jnp.where(is_near_zero, 1 + slope * x, function(safe_x) / safe_x)


def alpha_for_num_clusters(n: int, mean: Scalar, discount: Scalar = 0.0) -> jax.Array:
    """Solve for the concentration that gives an expected number of clusters.

    Parameters
    ----------
    n : int
        Number of rows, at least 2.
    mean : float
        Expected number of clusters, strictly between 1 and ``n``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape ()
        α, which may be negative with a discount. It is NaN if ``mean`` is traced and out of range.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> from dpjax import processes
    >>> round(float(processes.alpha_for_num_clusters(100, mean=5.19)), 2)
    1.0
    """
    n = check_count("n", n, 2)
    mean = checks.require_array(
        "mean", mean, 0, f"between 1 and n = {n}", lambda x: (x > 1) & (x < n)
    )
    return _solve_for_alpha(n, mean, checks.require_fraction("discount", discount))


@partial(jax.jit, static_argnums=0)
def _solve_for_alpha(n: int, mean: jax.Array, discount: jax.Array) -> jax.Array:
    def bisect_interval(iteration: jax.Array, log_sum: jax.Array) -> jax.Array:
        is_below_target = _compute_mean(n, jnp.exp(log_sum) - discount, discount) < mean
        return log_sum + jnp.where(is_below_target, 32.0, -32.0) * 0.5**iteration

    # Bisection on log(α + σ), from ±64.
    log_sum = jax.lax.fori_loop(
        0, jnp.finfo(mean.dtype).nmant + 8, bisect_interval, jnp.zeros_like(mean)
    )
    return jnp.where((mean > 1) & (mean < n), jnp.exp(log_sum) - discount, jnp.nan)
