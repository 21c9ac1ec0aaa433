"""Vectorization with the chains on the last axis.

``vmap`` puts the chains first, so on CPU a sum or search over the components is scalar code. With
the chains last, it takes a few vector instructions.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from dpjax.numerics.backend import PyTree, apply_optimization_barrier


def _force_row_major(x: jax.Array) -> jax.Array:
    """Copy ``x`` to a row-major layout. XLA would otherwise keep the layout of a transpose."""
    return apply_optimization_barrier(x.ravel()).reshape(x.shape)


def vectorize_chains_last(
    function: Callable[[PyTree, PyTree], PyTree], per_chain: PyTree, shared: PyTree
) -> PyTree:
    """Call ``function(per_chain, shared)`` for one chain, or under ``vmap`` for all chains at once.

    Parameters
    ----------
    function : callable
        Its first argument and its results have an additional last axis for the chains. It must not
        close over traced values.
    per_chain : PyTree
        Arrays of one chain.
    shared : PyTree
        Arrays that are common to the chains.

    Returns
    -------
    PyTree
        The results for one chain, without the chain axis.
    """

    @jax.custom_batching.custom_vmap
    def call_function(per_chain: PyTree, shared: PyTree) -> PyTree:
        return function(per_chain, shared)

    @call_function.def_vmap
    def call_batched(
        batch_size: int, is_batched: PyTree, per_chain: PyTree, shared: PyTree
    ) -> tuple[PyTree, PyTree]:
        def merge_chain_axes(leaf: jax.Array, is_leaf_batched: bool) -> jax.Array:
            leaf = leaf if is_leaf_batched else jnp.broadcast_to(leaf, (batch_size, *leaf.shape))
            return _force_row_major(jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1))

        def split_chain_axes(leaf: jax.Array) -> jax.Array:
            return jnp.moveaxis(
                _force_row_major(leaf).reshape(*leaf.shape[:-1], batch_size, -1), -2, 0
            )

        if any(jax.tree.leaves(is_batched[1])):
            axes = jax.tree.map(
                lambda is_leaf_batched: 0 if is_leaf_batched else None, tuple(is_batched)
            )
            result = jax.vmap(function, axes, axis_size=batch_size)(per_chain, shared)
        else:
            result = jax.tree.map(
                split_chain_axes,
                call_function(jax.tree.map(merge_chain_axes, per_chain, is_batched[0]), shared),
            )
        return result, jax.tree.map(lambda _: True, result)

    result = call_function(
        jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], per_chain), shared
    )
    return jax.tree.map(lambda leaf: leaf[..., 0], result)
