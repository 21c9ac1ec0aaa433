"""Batched linear algebra on the last two axes."""

from typing import cast, overload

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.numerics.backend import Array, get_namespace

# The largest matrix size at which elementwise code is faster than a library's product.
MAX_ELEMENTWISE_SIZE = 2
# The largest matrix size at which it is faster than a library's factorization.
MAX_INLINE_FACTOR_SIZE = 20


@overload
def matmul(a: jax.Array, b: Array) -> jax.Array: ...
@overload
def matmul(a: np.ndarray, b: jax.Array) -> jax.Array: ...
@overload
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray: ...
def matmul(a: Array, b: Array) -> Array:
    """Multiply matrices at full precision, where accelerators default to TF32 or bfloat16.

    Parameters
    ----------
    a : Array of shape (..., m, k)
        Left operand.
    b : Array of shape (..., k, n)
        Right operand.

    Returns
    -------
    Array of shape (..., m, n)
        ``a @ b``, which is a JAX array if either operand is.
    """
    if isinstance(a, jax.Array) or isinstance(b, jax.Array):
        return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)
    return a @ b


def square_matmul[A: Array](a: A, b: A) -> A:
    """Multiply square matrices, with elementwise code up to the size ``MAX_ELEMENTWISE_SIZE``.

    Parameters
    ----------
    a : Array of shape (..., n, n)
        Left operand.
    b : Array of shape (..., n, n)
        Right operand.

    Returns
    -------
    Array of shape (..., n, n)
        ``a @ b``.
    """
    if a.shape[-1] > MAX_ELEMENTWISE_SIZE:
        return cast(A, matmul(cast(Array, a), cast(Array, b)))
    products = (a[..., :, i, None] * b[..., None, i, :] for i in range(a.shape[-1]))
    return cast(A, sum(products))


def matvec[A: Array](a: A, x: A) -> A:
    """Multiply matrices by vectors.

    Parameters
    ----------
    a : Array of shape (..., m, n)
        Matrices.
    x : Array of shape (..., n)
        Vectors.

    Returns
    -------
    Array of shape (..., m)
        The products a x.
    """
    return cast(A, (a * x[..., None, :]).sum(-1))


def outer[A: Array](a: A, b: A) -> A:
    """Compute outer products of vectors.

    Parameters
    ----------
    a : Array of shape (..., m)
        Left vectors.
    b : Array of shape (..., n)
        Right vectors.

    Returns
    -------
    Array of shape (..., m, n)
        The products a bᵀ.
    """
    return cast(A, a[..., :, None] * b[..., None, :])


def get_diagonal[A: Array](a: A) -> A:
    """Extract the diagonals of square matrices.

    Parameters
    ----------
    a : Array of shape (..., n, n)
        Matrices.

    Returns
    -------
    Array of shape (..., n)
        Their diagonals.
    """
    index = np.arange(a.shape[-1])
    return cast(A, a[..., index, index])


def embed_diagonal[A: Array](values: A) -> A:
    """Build diagonal matrices.

    Parameters
    ----------
    values : Array of shape (..., n)
        Diagonal entries.

    Returns
    -------
    Array of shape (..., n, n)
        Matrices that are zero off the diagonal.
    """
    size = values.shape[-1]
    identity = np.eye(size, dtype=bool).reshape((1,) * (values.ndim - 1) + (size, size))
    return get_namespace(values).where(identity, values[..., None], 0.0)


def invert_cholesky_factor[A: Array](a: A) -> A:
    """Compute the inverse Cholesky factors of positive definite matrices.

    If a factorization fails, JAX returns NaN, and NumPy may raise ``LinAlgError`` instead.

    Parameters
    ----------
    a : Array of shape (..., n, n)
        Matrices a = L Lᵀ.

    Returns
    -------
    Array of shape (..., n, n)
        The lower triangular matrices L⁻¹.
    """
    xp = get_namespace(a)
    if a.shape[-1] == 1:
        return 1 / xp.sqrt(a)
    if a.shape[-1] == 2:
        slope = a[..., 1, 0] / a[..., 0, 0]
        first = 1 / xp.sqrt(a[..., 0, 0])
        diagonal, projection = a[..., 1, 1], slope * a[..., 1, 0]
        second = 1 / xp.sqrt(diagonal - projection)
        return xp.stack([first, xp.zeros_like(first), -slope * second, second], -1).reshape(a.shape)
    if xp is np:
        return cast(A, np.tril(np.linalg.inv(np.linalg.cholesky(a))))
    if a.shape[-1] <= MAX_INLINE_FACTOR_SIZE:
        batched = a.reshape(-1, *a.shape[-2:]).transpose(1, 2, 0)
        return cast(A, invert_cholesky_unrolled(batched).transpose(2, 0, 1).reshape(a.shape))
    # On CPU, batched LAPACK calls from as many threads as there are cores hang (jaxlib 0.10).
    return jax.lax.platform_dependent(a, cpu=_invert_sequentially, default=_invert_with_library)


def invert_cholesky_unrolled(a: Array) -> jax.Array:
    """Compute inverse Cholesky factors with the batch axes last, which vectorizes small matrices.

    The row operations that transform a into Lᵀ transform I into L⁻¹. Its entries are stored in the
    columns that the operations eliminate.

    Parameters
    ----------
    a : Array of shape (n, n, ...)
        Positive definite matrices a = L Lᵀ.

    Returns
    -------
    jax.Array of shape (n, n, ...)
        The lower triangular matrices L⁻¹.
    """
    size = len(a)
    i, j = np.indices((size, size, *[1] * (a.ndim - 2)), np.int32, sparse=True)[:2]

    def eliminate_column(pivot: jax.Array, matrix: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(matrix[pivot, pivot])[None, None]
        row = jnp.where(j == pivot, 1, matrix[pivot][None]) * scale
        below = jnp.where(j == pivot, 0, matrix) - matrix[:, pivot][:, None] * scale * row
        return jnp.where(i > pivot, below, jnp.where(i == pivot, row, matrix))

    return jnp.where(
        i >= j,
        jax.lax.fori_loop(0, size, eliminate_column, a, unroll=size <= MAX_ELEMENTWISE_SIZE),
        0,
    )


def _invert_with_library(a: jax.Array) -> jax.Array:
    lower = jax.lax.linalg.cholesky(a, symmetrize_input=False)
    identity = embed_diagonal(jnp.ones_like(lower[..., 0]))
    return jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


@jax.custom_batching.sequential_vmap
def _invert_sequentially(a: jax.Array) -> jax.Array:
    return jax.lax.map(_invert_with_library, a.reshape(-1, *a.shape[-2:])).reshape(a.shape)
