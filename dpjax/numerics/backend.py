"""Array types, and operations that accept both NumPy and JAX arrays.

Per-component computations are written once. JAX traces them inside kernels. NumPy runs them in the
move searches and summaries, whose shapes change too often to compile. A function with the type
parameter ``A`` returns the same kind of array as it receives.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax.typing import DTypeLike

from dpjax.numerics import stirling

type Array = jax.Array | np.ndarray
"""A NumPy or a JAX array."""

type PyTree = Any
"""Nested containers of arrays, whose structure depends on the model."""


def get_namespace(x: Array | float) -> ModuleType:
    """Return the array module that matches a value.

    Parameters
    ----------
    x : Array or float
        A JAX array or tracer, or a host value.

    Returns
    -------
    module
        ``jax.numpy`` for a JAX value, otherwise ``numpy``.
    """
    return jnp if isinstance(x, jax.Array) else np


def get_special_functions(x: Array | float) -> ModuleType:
    """Return the module of special functions that matches a value.

    Parameters
    ----------
    x : Array or float
        A JAX array or tracer, or a host value.

    Returns
    -------
    module
        ``jax.scipy.special`` for a JAX value, otherwise ``scipy.special``.
    """
    return jax.scipy.special if isinstance(x, jax.Array) else scipy.special


def gammaln[A: Array | float](x: A) -> A:
    """Compute the log-gamma function elementwise.

    Parameters
    ----------
    x : Array or float
        Nonnegative values.

    Returns
    -------
    Array or float
        log Γ(x), with the shape of ``x``.
    """
    return (stirling if isinstance(x, jax.Array) else scipy.special).gammaln(x)


def log_beta[A: Array](shapes: A) -> A:
    """Compute the log normalizer of Beta or Dirichlet distributions.

    Parameters
    ----------
    shapes : Array of shape (..., category_count)
        Shape parameters a.

    Returns
    -------
    Array of shape (...)
        Σ_k log Γ(a_k) - log Γ(Σ_k a_k).
    """
    return cast(A, gammaln(shapes).sum(-1) - gammaln(shapes.sum(-1)))


def digamma[A: Array | float](x: A) -> A:
    """Compute the digamma function elementwise.

    Parameters
    ----------
    x : Array or float
        Positive values.

    Returns
    -------
    Array or float
        ψ(x), the derivative of log Γ(x), with the shape of ``x``.
    """
    return (stirling if isinstance(x, jax.Array) else scipy.special).digamma(x)


def index_tree[T](tree: T, index: PyTree) -> T:
    """Apply one index expression to every leaf of a pytree.

    Parameters
    ----------
    tree : PyTree
        Arrays of any shapes.
    index : PyTree
        An integer, slice or array, or a tuple of them.

    Returns
    -------
    PyTree
        ``leaf[index]`` for each leaf of ``tree``.
    """
    return jax.tree.map(lambda leaf: leaf[index], tree)


def take_unchecked[A: Array](array: A, index: PyTree) -> A:
    """Index an array without JAX's bounds checks and wrapping of negative indices.

    Parameters
    ----------
    array : Array
        Array to index.
    index : PyTree
        An integer, slice or array, or a tuple of them. All indices must be nonnegative and in
        range.

    Returns
    -------
    Array
        ``array[index]``, which is a JAX array if either argument contains one.
    """
    if get_namespace(array) is np and not any(
        isinstance(i, jax.Array) for i in jax.tree.leaves(index)
    ):
        return cast(A, array[index])
    elements = jnp.asarray(array).at[index]
    return cast(A, elements.get(mode="promise_in_bounds", wrap_negative_indices=False))


def apply_optimization_barrier[T](tree: T) -> T:
    """Prevent XLA from recomputing values in each of their consumers.

    Parameters
    ----------
    tree : PyTree
        Arrays of any shapes.

    Returns
    -------
    PyTree
        The same values.
    """
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        return tree

    def apply_cpu_barrier(tree: T) -> T:
        # On CPU, jaxlib 0.10 drops barriers before it fuses, but it never fuses across a branch.
        zeros = jax.tree.map(jnp.zeros_like, tree)
        return jax.lax.cond(jax.lax.optimization_barrier(True), lambda: tree, lambda: zeros)

    return jax.lax.platform_dependent(
        tree, cpu=apply_cpu_barrier, default=jax.lax.optimization_barrier
    )


def select_tree[T](condition: Array | bool, on_true: T, on_false: T) -> T:
    """Select one of two pytrees by a condition that may be traced.

    Parameters
    ----------
    condition : Array of shape () or bool
        The condition.
    on_true : PyTree
        Result if ``condition`` is true.
    on_false : PyTree
        Result otherwise, with the same structure.

    Returns
    -------
    PyTree
        The selected values, as JAX arrays.
    """
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def cast_floats[T](tree: T, dtype: DTypeLike) -> T:
    """Cast the floating-point arrays of a pytree to ``dtype``, and keep its other arrays."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf, tree)


@jax.custom_batching.custom_vmap
def reduce_batch_max(value: jax.Array) -> jax.Array:
    """Compute the unbatched maximum of a value over all enclosing ``vmap`` axes.

    A loop or branch with a batched condition runs every case, and copies its whole carry in each
    iteration. A condition computed from this maximum is not batched.

    Parameters
    ----------
    value : jax.Array
        Value for one element of the batch.

    Returns
    -------
    jax.Array
        The elementwise maximum over the batch, or ``value`` outside ``vmap``.
    """
    return value


@reduce_batch_max.def_vmap
def _reduce_over_batch(
    axis_size: int, is_batched: Sequence[bool], value: jax.Array
) -> tuple[jax.Array, bool]:
    return reduce_batch_max(value.max(0) if is_batched[0] else value), False


def stack_trees[T](trees: Sequence[T]) -> T:
    """Stack pytrees on the host.

    Parameters
    ----------
    trees : sequence of PyTree
        Pytrees with equal structures and shapes.

    Returns
    -------
    PyTree
        NumPy arrays with a new leading axis of length ``len(trees)``.
    """
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def resize_axis[A: Array](x: A, size: int, axis: int) -> A:
    """Truncate one axis of an array, or pad its end with zeros.

    Parameters
    ----------
    x : Array
        Array to resize.
    size : int
        New length of the axis.
    axis : int
        Axis to resize. It may be negative.

    Returns
    -------
    Array
        An array whose length along ``axis`` is ``size``.
    """
    x = cast(A, x[(slice(None),) * (axis % x.ndim) + (slice(size),)])
    if x.shape[axis] == size:
        return x
    padding_shape = list(x.shape)
    padding_shape[axis] = size - x.shape[axis]
    xp = get_namespace(x)
    return xp.concatenate([x, xp.zeros(padding_shape, x.dtype)], axis=axis)


def round_up_size(size: int, min_multiple: int = 1) -> int:
    """Round a size up, so that similar sizes share a compiled function.

    Parameters
    ----------
    size : int
        Required size.
    min_multiple : int
        Smallest spacing of the possible results.

    Returns
    -------
    int
        A positive multiple of that spacing. From 4 up, and unless ``min_multiple`` is coarser, it
        is 4, 5, 6 or 7 times a power of two.
    """
    multiple = max(min_multiple, 1 << max(int(size).bit_length() - 3, 0))
    return -(-max(int(size), 1) // multiple) * multiple
