"""Second-order Taylor expansions in B independent blocks of P parameters, and Newton steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.numerics import linalg
from dpjax.numerics.backend import Array, get_namespace


class Expansion(NamedTuple):
    """A value, gradient and Hessian. A Gaussian uses the last two for its mean and precision."""

    value: Array  # (..., B)
    vector: Array  # (..., B, P)
    matrix: Array  # (..., B, P, P)


def compute_expansion(function: Callable[[Array], Array], theta: Array) -> Expansion:
    """Expand ``function`` at ``theta``, in JAX.

    ``function`` maps (capacity, B, P) to (capacity, B), and each output depends only on its own
    block. P forward-mode passes therefore give all the Hessians.
    """

    def compute_gradient(shift: jax.Array) -> tuple[jax.Array, tuple[Array, jax.Array]]:
        value, pullback = jax.vjp(function, theta + shift)
        gradient = pullback(jnp.ones_like(value))[0]
        return gradient, (value, gradient)

    zero_shift = jnp.zeros(theta.shape[-1])
    hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(zero_shift)
    return Expansion(value, jnp.nan_to_num(gradient), jnp.nan_to_num(hessian))


def _make_positive_definite(matrix: Array, min_pivots: Array) -> Array:
    """Return L D Lᵀ by elimination, with each pivot d replaced by max(|d|, ``min_pivots``)."""
    xp, indices = get_namespace(matrix), np.arange(matrix.shape[-1])
    result = xp.zeros_like(matrix)
    for j in indices:
        pivot = xp.maximum(abs(matrix[..., j, j]), min_pivots[..., j])[..., None]
        column = xp.where(indices == j, pivot, xp.where(indices > j, matrix[..., j], 0))
        term = linalg.outer(column, column / pivot)
        result, matrix = result + term, matrix - term
    return result


def compute_newton_step(
    log_posterior: Expansion, row_counts: Array, prior_scale: Array
) -> tuple[Array, Array]:
    """Compute a Newton step within a trust region.

    The step is limited to ``prior_scale`` in each coordinate, and to about one nat per row.

    Parameters
    ----------
    log_posterior : Expansion
    row_counts : array of shape (...)
    prior_scale : array of shape (B, P)

    Returns
    -------
    step : array of shape (..., B, P)
    precision : array of shape (..., B, P, P)
        The negative Hessian, modified to be positive definite.
    """
    xp = get_namespace(row_counts)
    precision = _make_positive_definite(-log_posterior.matrix, 0.25 / prior_scale**2)
    root = linalg.invert_cholesky_factor(precision)
    whitened_gradient = linalg.matvec(root, log_posterior.vector)
    step = linalg.matvec(root.mT, whitened_gradient)
    relative_length = xp.sqrt((whitened_gradient**2).sum(-1) / (row_counts[..., None] + 4))
    relative_length = xp.maximum(relative_length, xp.abs(step / prior_scale).max(-1))
    return step / xp.maximum(relative_length, 1)[..., None], precision
