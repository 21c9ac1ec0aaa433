"""Urn schemes: each draw is either a new value or a copy of an earlier one."""

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_count
from dpjax.numerics.backend import PyTree
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.labeling import compute_block_positions, find_roots, label_blocks
from dpjax.processes.partitions import chinese_restaurant, sample_parents
from dpjax.processes.variates import Base


def polya_urn(key: jax.Array, n: int, balls: ArrayLike) -> jax.Array:
    """Sample a sequence of colors from a Pólya urn.

    Each drawn ball is returned to the urn together with another ball of its color.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of draws.
    balls : array_like of shape (K,)
        Initial weight a_k > 0 of each color. The weights need not be integers.

    Returns
    -------
    jax.Array of shape (n,)
        Color indices from 0 to K - 1.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    balls = checks.require_positive("balls", balls, 1)
    copies_key, colors_key = variates.split_key(key)
    new_colors = variates.sample_categorical(colors_key, check_count("n", n), jnp.log(balls))
    return new_colors[chinese_restaurant(copies_key, n, balls.sum())]


def polya_urn_log_prob(colours: ArrayLike, balls: ArrayLike) -> jax.Array:
    """Compute the log probability of a sequence of colors under `polya_urn`.

    With n_k draws of color k, the probability is Π_k (a_k)_{n_k} / (Σ_k a_k)_n.

    Parameters
    ----------
    colours : array_like of shape (n,)
        Color indices.
    balls : array_like of shape (K,)
        Initial weight a_k > 0 of each color. The weights need not be integers.

    Returns
    -------
    jax.Array of shape ()
        The log probability, or -inf if an index is out of range.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    colours, balls = (
        checks.require_labels("colours", colours),
        checks.require_positive("balls", balls, 1),
    )
    probabilities = (balls[colours] + compute_block_positions(colours)[0]) / (
        balls.sum() + jnp.arange(len(colours))
    )
    return jnp.where(
        (colours >= 0) & (colours < len(balls)), jnp.log(probabilities), -jnp.inf
    ).sum()


def hoppe_urn(key: jax.Array, n: int, alpha: Scalar) -> tuple[jax.Array, jax.Array]:
    """Sample from Hoppe's urn, which initially contains one black ball of weight α.

    Drawing the black ball adds a ball of a new color. Drawing any other ball adds a copy of it.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of draws.
    alpha : float
        Weight α > 0 of the black ball.

    Returns
    -------
    colors : jax.Array of shape (n,)
        Color of each added ball. The partition follows the Ewens distribution,
        `partition_log_prob`.
    parents : jax.Array of shape (n,)
        Index of the ball that each one copies. A ball of a new color is its own parent.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    parents = sample_parents(
        key, jnp.arange(check_count("n", n)), *checks.require_pitman_yor(alpha, 0.0)
    )
    return label_blocks(find_roots(parents)), parents


def blackwell_macqueen_urn(
    key: jax.Array, n: int, alpha: Scalar, base: Base, discount: Scalar = 0.0
) -> PyTree:
    """Sample values from one measure P ~ DP(α, base), with P integrated out.

    x_{i+1} | x_1, …, x_i ~ (α base + Σ_j δ(x_j)) / (α + i). A positive ``discount`` gives the
    Pitman–Yor urn.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of draws.
    alpha : float
        Concentration α, greater than ``-discount``.
    base : callable
        ``base(key)`` samples one atom, which is an array or a pytree of arrays.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    PyTree
        The values, as arrays of shape (n, ...).

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    tables_key, atoms_key = variates.split_key(key)
    return variates.sample_atoms(
        atoms_key, chinese_restaurant(tables_key, n, alpha, discount), base
    )
