"""Products with indicator statistics, which are stored as the indices of each row's ones.

The products are gathers and scatters, whose cost does not grow with ``statistic_count``.
"""

from typing import cast

import jax
import jax.numpy as jnp

from dpjax.numerics.backend import Array, take_unchecked


def sum_indicator_entries(weights: Array, indices: Array) -> jax.Array:
    """Multiply a matrix by the indicator statistics of each row.

    Parameters
    ----------
    weights : Array of shape (capacity, statistic_count)
        Weight of each statistic in each component.
    indices : Array of shape (nonzero_count, width)
        Indices of each row's nonzero statistics. Negative indices are ignored.

    Returns
    -------
    jax.Array of shape (capacity, width)
        Sum of the weights at each row's indices.
    """

    def gather_entries(index: Array) -> jax.Array:
        return jnp.where(
            index[None] >= 0, take_unchecked(weights, (slice(None), jnp.maximum(index, 0))), 0
        )

    # A few terms fuse into one loop, where a reduction would first write them all out.
    if len(indices) <= 4:
        return cast(jax.Array, sum(map(gather_entries, indices)))
    return gather_entries(indices).sum(1)


def add_indicator_counts(counts: jax.Array, indices: Array, labels: jax.Array) -> jax.Array:
    """Add the indicator statistics of each row to the counts of its component.

    Parameters
    ----------
    counts : jax.Array of shape (capacity, statistic_count)
        Counts accumulated so far.
    indices : Array of shape (nonzero_count, width)
        Indices of each row's nonzero statistics. Negative indices are ignored.
    labels : jax.Array of shape (width,)
        Component index of each row. Rows with the label ``capacity`` are ignored.

    Returns
    -------
    jax.Array of shape (capacity, statistic_count)
        Updated counts.
    """
    return counts.at[labels[None], indices].add(1, mode="drop", wrap_negative_indices=False)


def add_indicator_responsibilities(
    counts: jax.Array, indices: Array, responsibilities: Array
) -> jax.Array:
    """Add the indicator statistics of each row to all components, weighted by responsibility.

    Parameters
    ----------
    counts : jax.Array of shape (capacity, statistic_count)
        Counts accumulated so far.
    indices : Array of shape (nonzero_count, width)
        Indices of each row's nonzero statistics. Negative indices are ignored.
    responsibilities : Array of shape (capacity, width)
        Probability of each component for each row.

    Returns
    -------
    jax.Array of shape (capacity, statistic_count)
        Updated counts.
    """
    return counts.at[:, indices].add(
        responsibilities[:, None], mode="drop", wrap_negative_indices=False
    )
