"""Exchangeable partitions: the Chinese restaurant, the paintbox, fragmentation and coagulation.

A partition of n items is an integer array of shape (n,). Arguments may use any labels. Results
number the blocks 0, 1, … in order of first appearance.
"""

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_count
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.labeling import (
    compute_block_positions,
    find_roots,
    label_blocks,
    relabel,
    sort_into_blocks,
)
from dpjax.processes.weights import Weights, require_weights


def chinese_restaurant(key: jax.Array, n: int, alpha: Scalar, discount: Scalar = 0.0) -> jax.Array:
    """Sample a partition from the Chinese restaurant process.

    After i items (customers) in K blocks (tables), the next joins a block of size n_k with
    probability (n_k - σ) / (α + i), and starts a new one with probability (α + K σ) / (α + i).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of items.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape (n,)
        Labels from 0, in order of first appearance.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> import jax
    >>> from dpjax import processes
    >>> labels = processes.chinese_restaurant(jax.random.key(0), 5, alpha=1.0)
    >>> labels.shape, int(labels[0])
    ((5,), 0)
    """
    earlier_counts = jnp.arange(check_count("n", n))
    return label_blocks(
        find_roots(sample_parents(key, earlier_counts, *checks.require_pitman_yor(alpha, discount)))
    )


@jax.jit
def sample_parents(
    key: jax.Array, earlier_counts: jax.Array, alpha: jax.Array, discount: jax.Array
) -> jax.Array:
    """Sample, for each customer, an earlier customer at the same table.

    The weight n_k - σ of a table is 1 - σ for the customer who opened it (the opener) plus 1 for
    each later one (a joiner). Only the number of tables must therefore be computed sequentially.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    earlier_counts : jax.Array of shape (n,)
        Number of earlier customers in the same restaurant. A 0 starts a new restaurant.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape (n,)
        Index of each customer's parent. An opener is its own parent.
    """
    decision_key, choice_key = variates.split_key(key)
    open_uniforms, join_uniforms = variates.create_random_source(decision_key).uniform(
        (2, len(earlier_counts))
    )
    index = jnp.arange(len(earlier_counts))

    def seat_customer(
        table_counts: jax.Array, customer: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        earlier_count, uniform = customer
        table_counts = jnp.where(earlier_count == 0, 0, table_counts)
        opens_table = (earlier_count == 0) | (
            uniform * (alpha + earlier_count) < alpha + discount * table_counts
        )
        return table_counts + opens_table, (table_counts, opens_table)

    table_counts: jax.Array
    opens_table: jax.Array
    _, (table_counts, opens_table) = jax.lax.scan(
        seat_customer, jnp.zeros((), int), (earlier_counts, open_uniforms)
    )
    joiner_counts = earlier_counts - table_counts
    copies_joiner = join_uniforms * (joiner_counts + (1 - discount) * table_counts) < joiner_counts
    offsets = 1 + jax.random.randint(
        choice_key, index.shape, 0, jnp.where(copies_joiner, joiner_counts, table_counts)
    )
    # One array stores the indices of openers from its start, and those of joiners from its end.
    opener_positions = jnp.cumsum(opens_table) - opens_table
    joiner_positions = len(index) - 1 - (index - opener_positions)
    customer_indices = (
        jnp.zeros_like(index)
        .at[jnp.where(opens_table, opener_positions, joiner_positions)]
        .set(index)
    )
    return jnp.where(
        opens_table,
        index,
        customer_indices[
            jnp.where(copies_joiner, joiner_positions + offsets, opener_positions - offsets)
        ],
    )


def partition_log_prob(labels: ArrayLike, alpha: Scalar, discount: Scalar = 0.0) -> jax.Array:
    """Compute the log probability of a partition under `chinese_restaurant`.

    For K blocks of sizes n_k, the probability is Π_{0<k<K} (α + k σ) Π_k (1 - σ)_{n_k - 1} / (α +
    1)_{n - 1}, where (x)_m = x (x + 1) … (x + m - 1).

    Parameters
    ----------
    labels : array_like of shape (n,)
        A partition, as one integer label per item.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape ()
        The log probability, which does not depend on the numbering of the blocks.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> from dpjax import processes
    >>> round(float(processes.partition_log_prob([0, 1], alpha=1.0)), 3)
    -0.693
    """
    labels = checks.require_labels("labels", labels)
    alpha, discount = checks.require_pitman_yor(alpha, discount)
    table_ranks, first_indices = compute_block_positions(labels)
    return _compute_sequential_log_prob(
        jnp.arange(len(labels)), table_ranks, label_blocks(first_indices), alpha, discount
    )


def _compute_sequential_log_prob(
    earlier_counts: jax.Array,
    table_ranks: jax.Array,
    table_counts: jax.Array,
    alpha: jax.Array,
    discount: jax.Array,
) -> jax.Array:
    # A sum of conditional probabilities, because the closed form cancels badly in float32.
    weight = jnp.where(table_ranks == 0, alpha + discount * table_counts, table_ranks - discount)
    has_choice = earlier_counts > 0
    return jnp.log(
        jnp.where(has_choice, weight, 1) / jnp.where(has_choice, alpha + earlier_counts, 1)
    ).sum()


def paintbox(key: jax.Array, n: int, weights: Weights) -> jax.Array:
    """Sample a partition from Kingman's paintbox.

    Each item selects a block independently, in proportion to the weights. An item that selects the
    remainder forms a singleton block.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of items.
    weights : Weights
        Log weights of the blocks, and the log remainder.

    Returns
    -------
    jax.Array of shape (n,)
        Labels from 0, in order of first appearance.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    log_weights = require_weights(weights).joined()
    weight_indices = variates.sample_categorical(key, check_count("n", n), log_weights)
    return relabel(
        jnp.where(weight_indices == len(log_weights) - 1, -1 - jnp.arange(n), weight_indices)
    )


def fragment(key: jax.Array, labels: ArrayLike, alpha: Scalar, discount: Scalar = 0.0) -> jax.Array:
    """Split each block of a partition by an independent Chinese restaurant process (CRP).

    By Pitman's duality, fragmenting CRP(α, σ τ) with the parameters (-σ τ, σ) gives CRP(α, σ). The
    pair has the same distribution as CRP(α, σ) and its coagulation with (α / σ, τ).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    labels : array_like of shape (n,)
        A partition, as one integer label per item.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape (n,)
        Labels of the finer partition, in order of first appearance.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    order, earlier_counts = sort_into_blocks(checks.require_labels("labels", labels))
    opener_indices = find_roots(
        sample_parents(key, earlier_counts, *checks.require_pitman_yor(alpha, discount))
    )
    return label_blocks(jnp.zeros_like(order).at[order].set(order[opener_indices]))


def coagulate(
    key: jax.Array, labels: ArrayLike, alpha: Scalar, discount: Scalar = 0.0
) -> jax.Array:
    """Merge the blocks of a partition by a Chinese restaurant process on the blocks.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    labels : array_like of shape (n,)
        A partition, as one integer label per item.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape (n,)
        Labels of the coarser partition, in order of first appearance.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    blocks = relabel(labels)
    return chinese_restaurant(key, len(blocks), alpha, discount)[blocks]


def fragment_log_prob(
    fine: ArrayLike, coarse: ArrayLike, alpha: Scalar, discount: Scalar = 0.0
) -> jax.Array:
    """Compute the log probability that `fragment` turns ``coarse`` into ``fine``.

    Parameters
    ----------
    fine : array_like of shape (n,)
        Integer labels of the finer partition.
    coarse : array_like of shape (n,)
        Integer labels of the coarser partition.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape ()
        The log probability, or -inf if ``fine`` does not refine ``coarse``.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    fine = checks.require_labels("fine", fine)
    coarse = checks.require_labels("coarse", coarse, len(fine))
    (table_ranks, opener_indices), (earlier_counts, coarse_first_indices) = (
        compute_block_positions(fine),
        compute_block_positions(coarse),
    )
    table_counts, _ = compute_block_positions(jnp.where(table_ranks == 0, coarse_first_indices, -1))
    log_prob = _compute_sequential_log_prob(
        earlier_counts, table_ranks, table_counts, *checks.require_pitman_yor(alpha, discount)
    )
    return jnp.where((coarse[opener_indices] == coarse).all(), log_prob, -jnp.inf)


def coagulate_log_prob(
    coarse: ArrayLike, fine: ArrayLike, alpha: Scalar, discount: Scalar = 0.0
) -> jax.Array:
    """Compute the log probability that `coagulate` turns ``fine`` into ``coarse``.

    Parameters
    ----------
    coarse : array_like of shape (n,)
        Integer labels of the coarser partition.
    fine : array_like of shape (n,)
        Integer labels of the finer partition.
    alpha : float
        Concentration α, greater than ``-discount``.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    jax.Array of shape ()
        The log probability, or -inf if ``fine`` does not refine ``coarse``.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    fine = checks.require_labels("fine", fine)
    coarse = relabel(checks.require_labels("coarse", coarse, len(fine)))
    ranks, first_indices = compute_block_positions(fine)
    # The first item of each block represents it, and the other items contribute no term.
    earlier_counts = jnp.where(ranks == 0, label_blocks(first_indices), 0)
    table_ranks, _ = compute_block_positions(jnp.where(ranks == 0, coarse, -1))
    log_prob = _compute_sequential_log_prob(
        earlier_counts, table_ranks, coarse, *checks.require_pitman_yor(alpha, discount)
    )
    return jnp.where((coarse[first_indices] == coarse).all(), log_prob, -jnp.inf)
