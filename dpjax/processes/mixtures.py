"""Data from a Dirichlet process mixture: θ_i ~ P, x_i ~ kernel(θ_i), P ~ DP(α, base)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpjax._utils.validation import check_count
from dpjax.numerics.backend import PyTree
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.partitions import chinese_restaurant
from dpjax.processes.variates import Base
from dpjax.processes.weights import Weights, stick_breaking

type Kernel = Callable[[jax.Array, PyTree], PyTree]
"""``kernel(key, atom)`` draws one row."""


class Mixture(NamedTuple):
    """Rows sampled from a mixture, with their latent variables.

    Attributes
    ----------
    data : PyTree
        The rows, as arrays of shape (n, ...).
    labels : jax.Array of shape (n,)
        Cluster of each row.
    atoms : PyTree
        The atom of each row's cluster, as arrays of shape (n, ...).
    """

    data: PyTree
    labels: jax.Array
    atoms: PyTree


def restaurant_mixture(
    key: jax.Array, n: int, alpha: Scalar, base: Base, kernel: Kernel, discount: Scalar = 0.0
) -> Mixture:
    """Sample rows from a mixture whose partition follows `chinese_restaurant`.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of rows.
    alpha : float
        Concentration α, greater than ``-discount``.
    base : callable
        ``base(key)`` samples one atom, which is an array or a pytree of arrays.
    kernel : callable
        ``kernel(key, atom)`` samples one row.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.

    Returns
    -------
    Mixture
        The rows, their labels in order of first appearance, and their atoms.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> import jax
    >>> from dpjax import processes
    >>> def sample_row(key, mean):
    ...     return mean + 0.1 * jax.random.normal(key)
    >>> key = jax.random.key(0)
    >>> processes.restaurant_mixture(key, 5, 1.0, jax.random.normal, sample_row).data.shape
    (5,)
    """
    labels_key, rows_key = variates.split_key(key)
    return _sample_rows(rows_key, chinese_restaurant(labels_key, n, alpha, discount), base, kernel)


def stick_mixture(
    key: jax.Array,
    n: int,
    alpha: Scalar,
    base: Base,
    kernel: Kernel,
    discount: Scalar = 0.0,
    *,
    sticks: int = 100,
) -> tuple[Mixture, Weights]:
    """Sample rows from a mixture with explicit stick-breaking weights.

    The distribution is exact for every ``sticks``. The remainder is a Pitman–Yor process with
    concentration α + sticks × σ, whose Chinese restaurant process labels the rows assigned to it.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of rows.
    alpha : float
        Concentration α, greater than ``-discount``.
    base : callable
        ``base(key)`` samples one atom, which is an array or a pytree of arrays.
    kernel : callable
        ``kernel(key, atom)`` samples one row.
    discount : float
        Pitman–Yor discount σ, at least 0 and below 1.
    sticks : int
        Number of explicit weights.

    Returns
    -------
    mixture : Mixture
        The rows. A label below ``sticks`` indexes ``weights``, and higher labels are in the
        remainder.
    weights : Weights
        The first ``sticks`` weights.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    weights_key, labels_key, remainder_key, rows_key = variates.split_key(key, 4)
    weights = stick_breaking(weights_key, check_count("sticks", sticks), alpha, discount)
    labels = variates.sample_categorical(labels_key, check_count("n", n), weights.joined())
    is_in_remainder = labels == sticks
    remainder_alpha = alpha + sticks * discount
    remainder_labels = chinese_restaurant(remainder_key, n, remainder_alpha, discount)
    labels = jnp.where(
        is_in_remainder, sticks + remainder_labels[jnp.cumsum(is_in_remainder) - 1], labels
    )
    return _sample_rows(rows_key, labels, base, kernel), weights


def _sample_rows(key: jax.Array, labels: jax.Array, base: Base, kernel: Kernel) -> Mixture:
    checks.require_callable("kernel", kernel, "kernel(key, atom)")
    atoms_key, data_key = variates.split_key(key)
    atoms = variates.sample_atoms(atoms_key, labels, base)
    return Mixture(jax.vmap(kernel)(jax.random.split(data_key, len(labels)), atoms), labels, atoms)
