"""The two label-swap moves of Papaspiliopoulos and Roberts (2008)."""

import jax
import jax.numpy as jnp

from dpjax.numerics.backend import Array, select_tree
from dpjax.numerics.random_sources import StreamRandomSource, sample_true_index
from dpjax.processes.sticks import log_stick_weights

SWAP_ROUNDS = 4


def count_used_sticks(counts: Array) -> jax.Array:
    """Count the sticks up to and including the last occupied component."""
    return jnp.where(counts > 0, jnp.arange(1, len(counts) + 1, dtype=jnp.int32), 0).max()


def swap_labels(
    random_source: StreamRandomSource, counts: Array, sticks: Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Run ``SWAP_ROUNDS`` rounds of both label-swap moves.

    Parameters
    ----------
    random_source : StreamRandomSource
        Source of the variates.
    counts : array of shape (capacity,)
        Number of rows in each component.
    sticks : array of shape (capacity, 2)
        log v_k and log(1 - v_k).

    Returns
    -------
    source : jax.Array of shape (capacity,)
        The previous index of the cluster that is now at each index.
    sticks : jax.Array of shape (capacity, 2)
        The permuted sticks.
    overflow : jax.Array of shape ()
        Whether a move needed a component beyond the capacity.
    """
    indices = jnp.arange(len(counts), dtype=jnp.int32)

    def build_transposition(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(indices == a, b, jnp.where(indices == b, a, indices))

    def run_swap_round(
        carry: tuple[jax.Array, ...], uniform: jax.Array
    ) -> tuple[tuple[jax.Array, ...], None]:
        source, sticks, overflow = carry
        # Two clusters exchange their labels, and the weights stay fixed.
        sizes, log_weight = counts[source], log_stick_weights(sticks)[0]
        a, b = sample_true_index(sizes > 0, uniform[0]), sample_true_index(sizes > 0, uniform[1])
        log_ratio = (log_weight[a] - log_weight[b]) * (sizes[b] - sizes[a])
        source = jnp.where(
            jnp.log(uniform[2]) < log_ratio, source[build_transposition(a, b)], source
        )

        # Adjacent components exchange their labels and sticks. The choice of j depends on the
        # number of used sticks, which the move can change, so that number enters the ratio.
        sizes = counts[source]
        j = sample_true_index(indices < count_used_sticks(sizes), uniform[3])
        order = build_transposition(j, j + 1)
        log_ratio = sizes[j] * sticks[j + 1, 1] - sizes[j + 1] * sticks[j, 1]
        log_ratio += jnp.log(
            count_used_sticks(sizes).astype(float) / count_used_sticks(sizes[order]).astype(float)
        )
        exceeds_capacity = j + 1 == len(counts)
        accepted = (jnp.log(uniform[4]) < log_ratio) & ~exceeds_capacity
        source, sticks = select_tree(accepted, (source[order], sticks[order]), (source, sticks))
        return (source, sticks, overflow | exceeds_capacity), None

    initial: tuple[jax.Array, ...] = (indices, jnp.asarray(sticks), jnp.array(False))
    source, sticks, overflow = jax.lax.scan(
        run_swap_round, initial, random_source.uniform((SWAP_ROUNDS, 5))
    )[0]
    return source, sticks, overflow
