"""Exchangeable feature allocations, as binary matrices of shape (row_count, feature_count)."""

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_count
from dpjax.errors import InputError
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.special import compute_log_beta


def indian_buffet(
    key: jax.Array,
    n: int,
    alpha: Scalar,
    concentration: Scalar = 1.0,
    discount: Scalar = 0.0,
    *,
    capacity: int,
) -> tuple[jax.Array, jax.Array]:
    """Sample a feature allocation from the Indian buffet process.

    After i rows (customers), the next has a feature (dish) of m earlier rows with probability (m -
    σ) / (c + i), and Poisson(α (c + σ)_i / (c + 1)_i) new features. By default that rate is α / (i
    + 1), and the expected number of features is α H_n.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of rows.
    alpha : float
        Mass α > 0, which is the expected number of features per row.
    concentration : float
        Concentration c, greater than ``-discount``.
    discount : float
        Discount σ, at least 0 and below 1.
    capacity : int
        Number of columns of the result.

    Returns
    -------
    dishes : jax.Array of shape (n, capacity)
        Boolean features in order of first appearance. Unused columns are false.
    overflow : jax.Array of shape ()
        Whether features beyond ``capacity`` were omitted. If so, repeat the call with the same key
        and a larger ``capacity``, which only adds columns.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> import jax
    >>> from dpjax import processes
    >>> dishes, overflow = processes.indian_buffet(jax.random.key(0), 5, 1.0, capacity=20)
    >>> dishes.shape, bool(overflow)
    ((5, 20), False)
    """
    n, capacity = check_count("n", n), check_count("capacity", capacity)
    c, discount = checks.require_pitman_yor(concentration, discount, "concentration")
    arrival_key, probability_key, assignment_key = variates.split_key(key, 3)
    rates = _compute_new_feature_rates(n, alpha, c, discount)
    first_rows = jnp.searchsorted(
        jnp.cumsum(rates), variates.sample_arrival_times(arrival_key, capacity + 1)
    )
    first_rows, overflow = first_rows[:-1], first_rows[-1] < n
    # After its first row, each feature is a Pólya urn, so its probability is Beta distributed.
    log_probabilities = variates.sample_log_beta(
        probability_key, 1 - discount, c + discount + first_rows
    )[:, :1]
    has_feature = variates.create_random_source(assignment_key).uniform((capacity, n)) < jnp.exp(
        log_probabilities
    )
    row_offsets = jnp.arange(n)[None] - first_rows[:, None]
    return ((row_offsets == 0) | ((row_offsets > 0) & has_feature)).T, overflow


def indian_buffet_log_prob(
    dishes: ArrayLike, alpha: Scalar, concentration: Scalar = 1.0, discount: Scalar = 0.0
) -> jax.Array:
    """Compute the log probability of a feature allocation under `indian_buffet`.

    A feature present in m of n rows has the Poisson rate α B(m - σ, n - m + c + σ) / B(1 - σ, c +
    σ).

    Parameters
    ----------
    dishes : array_like of shape (n, K)
        Rows of zeros and ones.
    alpha : float
        Mass α > 0, which is the expected number of features per row.
    concentration : float
        Concentration c, greater than ``-discount``.
    discount : float
        Discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape ()
        Log probability of ``dishes``, ignoring column order and empty columns.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    dishes = checks.require_binary("dishes", dishes)
    c, discount = checks.require_pitman_yor(concentration, discount, "concentration")
    n, feature_counts = (
        check_count("The row count of dishes", len(dishes)),
        jnp.maximum(dishes.sum(0), 1),
    )
    total_rate = _compute_new_feature_rates(n, alpha, c, discount).sum()
    log_rates = compute_log_beta(feature_counts - discount, n - feature_counts + c + discount)
    log_rates += jnp.log(alpha) - compute_log_beta(1 - discount, c + discount)
    return compute_columns_log_prob(dishes, log_rates, total_rate)


def _compute_new_feature_rates(
    n: int, alpha: Scalar, c: jax.Array, discount: jax.Array
) -> jax.Array:
    row_indices = jnp.arange(float(n))
    log_rates = compute_log_beta(1 - discount, c + discount + row_indices)
    return checks.require_positive("alpha", alpha) * jnp.exp(log_rates - log_rates[0])


@jax.jit
def compute_columns_log_prob(
    matrix: jax.Array, log_rates: jax.Array, total_rate: jax.Array
) -> jax.Array:
    """Compute the log probability of a multiset of columns with Poisson multiplicities.

    The probability is exp(-total_rate) Π_k rate_k / Π_h K_h!, where K_h counts the copies of column
    h.

    Parameters
    ----------
    matrix : jax.Array of shape (n, K)
        The columns. Those that are all zero are ignored.
    log_rates : jax.Array of shape (K,)
        Log Poisson rate of each column.
    total_rate : jax.Array of shape ()
        Sum of the rates of all possible nonzero columns.

    Returns
    -------
    jax.Array of shape ()
        The log probability.
    """
    index = jnp.arange(matrix.shape[1])

    def count_copies_through(k: jax.Array) -> jax.Array:
        return ((matrix == matrix[:, k, None]).all(0) & (index <= k)).sum()

    if len(index) == 0:
        return -total_rate
    terms = log_rates - jnp.log(jax.lax.map(count_copies_through, index))
    return jnp.where(matrix.any(0), terms, 0).sum() - total_rate


def feature_paintbox(key: jax.Array, n: int, intervals: ArrayLike) -> jax.Array:
    """Sample a feature allocation from a feature paintbox.

    Each row draws u ~ Uniform(0, 1) and has the features whose sets contain u. The overlap of the
    sets determines the dependence between features.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of rows.
    intervals : array_like of shape (K, interval_count, 2)
        The set of feature k is the union of the intervals [start, end) in ``intervals[k]``, all
        within [0, 1]. Pad shorter lists with empty intervals.

    Returns
    -------
    jax.Array of shape (n, K)
        Boolean features.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    return _compute_membership(
        variates.create_random_source(key).uniform((check_count("n", n),)),
        _require_intervals(intervals),
    )


def feature_paintbox_log_prob(features: ArrayLike, intervals: ArrayLike) -> jax.Array:
    """Compute the log probability of a feature allocation under `feature_paintbox`.

    The probability of a row is the length of the set of points that have exactly its features.

    Parameters
    ----------
    features : array_like of shape (n, K)
        Rows of zeros and ones.
    intervals : array_like of shape (K, interval_count, 2)
        The set of feature k is the union of the intervals [start, end) in ``intervals[k]``, all
        within [0, 1]. Pad shorter lists with empty intervals.

    Returns
    -------
    jax.Array of shape ()
        Sum of the log probabilities of the rows.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    features, intervals = checks.require_binary("features", features), _require_intervals(intervals)
    if features.shape[1] != len(intervals):
        raise InputError(f"features must have {len(intervals)} columns, not {features.shape[1]}.")
    breakpoints = jnp.sort(jnp.append(intervals.ravel(), jnp.array([0.0, 1.0])))
    memberships, lengths = _compute_membership(breakpoints[:-1], intervals), jnp.diff(breakpoints)
    probabilities = jax.lax.map(
        lambda row: lengths.sum(where=(memberships == row[None]).all(1)), features > 0
    )
    return jnp.log(probabilities).sum()


def _require_intervals(intervals: ArrayLike) -> jax.Array:
    intervals = checks.require_unit_interval("intervals", intervals, 3)
    if intervals.shape[-1] != 2:
        raise InputError(f"intervals must have shape (features, pieces, 2), not {intervals.shape}.")
    checks.require_unit_interval("The length of each of the intervals", jnp.diff(intervals), 3)
    return intervals


def _compute_membership(points: jax.Array, intervals: jax.Array) -> jax.Array:
    points = points[:, None, None]
    return ((intervals[None, ..., 0] <= points) & (points < intervals[None, ..., 1])).any(-1)
