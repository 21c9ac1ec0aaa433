"""Operations on partitions that are stored as one integer label per item."""

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dpjax.processes import checks


def sort_into_blocks(labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the stable order that sorts ``labels``, and each sorted item's rank in its block."""
    order, index = jnp.argsort(labels, stable=True), jnp.arange(len(labels))
    is_block_start = labels[order] != jnp.roll(labels[order], 1)
    return order, index - jax.lax.cummax(jnp.where(is_block_start, index, 0))


@jax.jit
def compute_block_positions(labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return each item's rank in its block, and the index of the first item of its block."""
    order, ranks = sort_into_blocks(labels)
    first_indices = order[jnp.arange(len(labels)) - ranks]
    return jnp.zeros_like(ranks).at[order].set(ranks), jnp.zeros_like(first_indices).at[order].set(
        first_indices
    )


def label_blocks(first_indices: jax.Array) -> jax.Array:
    """Label blocks 0, 1, … in order of appearance, given the index of each block's first item."""
    return (jnp.cumsum(first_indices == jnp.arange(len(first_indices))) - 1)[first_indices]


def relabel(labels: ArrayLike) -> jax.Array:
    """Renumber the blocks of a partition in order of first appearance.

    Parameters
    ----------
    labels : array_like of shape (n,)
        A partition, as one integer label per item.

    Returns
    -------
    jax.Array of shape (n,)
        The same partition with the labels 0, 1, ….

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> from dpjax import processes
    >>> processes.relabel([7, 7, 2, 7, 5]).tolist()
    [0, 0, 1, 0, 2]
    """
    return label_blocks(compute_block_positions(checks.require_labels("labels", labels))[1])


@jax.jit
def find_roots(parents: jax.Array) -> jax.Array:
    """Find the root of each item in a forest by pointer jumping. A root is its own parent."""

    def jump_pointers(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ancestors = carry[0][carry[0]]
        return ancestors, (ancestors != carry[0]).any()

    return jax.lax.while_loop(lambda carry: carry[1], jump_pointers, (parents, jnp.array(True)))[0]
