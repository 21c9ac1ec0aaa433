"""Pólya trees on [0, 1], which is bisected ``depth`` times into bins of uniform density.

The parameters of a tree are Beta shapes of shape (2**depth - 1, 2). Each row holds the shapes of
the left and right halves of one split, in breadth-first order. To center the tree on a distribution
with the CDF F, use F(x) as the data.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_count
from dpjax.errors import InputError
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.special import compute_log_rising_factorial

# Float32 data cannot resolve narrower bins.
MAX_DEPTH = 24


def polya_tree_prior(depth: int, alpha: Scalar, power: Scalar = 2.0) -> jax.Array:
    """Build the Beta shapes α m^power of a Pólya tree, for the levels m = 1, …, depth.

    Parameters
    ----------
    depth : int
        Number of levels, from 1 to 24.
    alpha : float
        Concentration α > 0.
    power : float
        Growth exponent. The default of 2 gives a density in the limit of infinite depth.

    Returns
    -------
    jax.Array of shape (2**depth - 1, 2)
        Shapes of the left and right halves of each split, in breadth-first order.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    levels = np.arange(1, check_count("depth", depth, maximum=MAX_DEPTH) + 1)
    growth = jnp.asarray(levels, float) ** checks.require_array("power", power, 0)
    return jnp.repeat(checks.require_positive("alpha", alpha) * growth, 2**levels).reshape(-1, 2)


def polya_tree_update(shapes: ArrayLike, data: ArrayLike) -> jax.Array:
    """Compute the Beta shapes of a Pólya tree's posterior.

    Parameters
    ----------
    shapes : array_like of shape (2**depth - 1, 2)
        Beta shapes from `polya_tree_prior` or `polya_tree_update`.
    data : array_like of shape (m,)
        Observations from 0 to 1.

    Returns
    -------
    jax.Array of shape (2**depth - 1, 2)
        ``shapes`` plus the number of observations in each half.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    shapes, depth = _require_shapes(shapes)
    return shapes + _count_observations(data, depth)


def polya_tree(key: jax.Array, shapes: ArrayLike) -> jax.Array:
    """Sample a distribution on [0, 1] from a Pólya tree.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    shapes : array_like of shape (2**depth - 1, 2)
        Beta shapes from `polya_tree_prior` or `polya_tree_update`.

    Returns
    -------
    jax.Array of shape (2**depth,)
        Log masses of the equal-width bins. The density in a bin is 2**depth times its mass.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    shapes, depth = _require_shapes(shapes)
    splits = variates.sample_log_beta(key, shapes[:, 0], shapes[:, 1])
    log_masses = jnp.zeros(1)
    for level in range(depth):
        log_masses = (log_masses[:, None] + splits[2**level - 1 : 2 ** (level + 1) - 1]).ravel()
    return log_masses


def polya_tree_log_marginal(shapes: ArrayLike, data: ArrayLike) -> jax.Array:
    """Compute the log density of observations with the Pólya tree integrated out.

    The density is 2^(m depth) Π B(a + left count, b + right count) / B(a, b), where the product is
    over the splits and (a, b) are their shapes.

    Parameters
    ----------
    shapes : array_like of shape (2**depth - 1, 2)
        Beta shapes from `polya_tree_prior` or `polya_tree_update`.
    data : array_like of shape (m,)
        Observations from 0 to 1.

    Returns
    -------
    jax.Array of shape ()
        The log marginal density.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    shapes, depth = _require_shapes(shapes)
    counts = _count_observations(data, depth)
    branch_terms = compute_log_rising_factorial(shapes, counts).sum(1) + counts.sum(1) * jnp.log(
        2.0
    )
    return (branch_terms - compute_log_rising_factorial(shapes.sum(1), counts.sum(1))).sum()


def _require_shapes(shapes: ArrayLike) -> tuple[jax.Array, int]:
    shapes = checks.require_positive("shapes", shapes, 2)
    depth = max(len(shapes).bit_length(), 1)
    if shapes.shape != (2**depth - 1, 2):
        raise InputError(f"shapes must have shape (2**depth - 1, 2), not {shapes.shape}.")
    return shapes, depth


def _count_observations(data: ArrayLike, depth: int) -> jax.Array:
    data = checks.require_unit_interval("data (after the centering CDF)", data, 1)
    bin_indices = jnp.minimum((data * 2**depth).astype(int), 2**depth - 1)
    levels = [jnp.bincount(bin_indices, length=2**depth).reshape(-1, 2)]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0].sum(1).reshape(-1, 2))
    return jnp.where(((data >= 0) & (data <= 1)).all(), jnp.concatenate(levels), jnp.nan)
