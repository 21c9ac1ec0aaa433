"""Validation of arguments. Shapes are always checked, and values unless JAX is tracing them."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.numerics.backend import Array

type Scalar = float | np.floating | Array
"""One real number, which may be traced."""


def is_traced(*values: object) -> bool:
    """Return whether any leaf of ``values`` is a JAX tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def require_key(value: jax.Array) -> jax.Array:
    """Return ``value`` if it is one JAX key, either typed or as uint32 key data."""
    dtype = getattr(value, "dtype", np.dtype(object))
    is_typed_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (value.ndim == 0 if is_typed_key else dtype == np.uint32 and value.ndim == 1):
        raise InputError(
            f"key must be one JAX key, as from jax.random.key(0), not {type(value).__name__} "
            f"with shape {getattr(value, 'shape', ())}. Use jax.vmap for a batch of keys."
        )
    return value


def require_array(
    name: str,
    value: ArrayLike,
    ndim: int | None,
    requirement: str = "finite",
    is_valid: Callable[[np.ndarray], np.ndarray] = np.isfinite,
    dtype: type = float,
) -> jax.Array:
    """Validate an argument and convert it to a JAX array.

    Parameters
    ----------
    name : str
        Parameter name for error messages.
    value : array_like
        The argument.
    ndim : int or None
        Required number of axes, or None for any.
    requirement : str
        Description of the valid values, for error messages.
    is_valid : callable
        Elementwise test of the values. It is skipped if ``value`` is traced.
    dtype : type
        ``float`` or ``int``.

    Returns
    -------
    jax.Array
        ``value`` with the type ``dtype``.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    is_tracer = is_traced(value)
    try:
        array = jnp.asarray(value) if is_tracer else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in ("biu" if dtype is int else "biuf"):
        expected_type = "integers" if dtype is int else "real numbers"
        raise InputError(f"{name} must contain {expected_type}, not values of type {array.dtype}.")
    if ndim is not None and array.ndim != ndim:
        expected_shape = f"an array with ndim {ndim}" if ndim else "one number"
        raise InputError(
            f"{name} must be {expected_shape}, not of shape {array.shape}. "
            "Use jax.vmap for a batch."
        )
    if not is_tracer and not (valid_mask := is_valid(np.asarray(array))).all():
        raise InputError(f"{name} must be {requirement}, not {array[~valid_mask][0]}.")
    return jnp.asarray(array, dtype)


def require_positive(name: str, value: ArrayLike, ndim: int = 0) -> jax.Array:
    """Convert a nonempty array of finite, positive values."""
    array = require_array(
        name, value, ndim, "finite and above 0", lambda x: (x > 0) & (x < math.inf)
    )
    if array.size == 0:
        raise InputError(f"{name} must not be empty.")
    return array


def require_fraction(name: str, value: ArrayLike, ndim: int | None = 0) -> jax.Array:
    """Convert an array of values in [0, 1)."""
    return require_array(name, value, ndim, "at least 0 and below 1", lambda x: (x >= 0) & (x < 1))


def require_unit_interval(name: str, value: ArrayLike, ndim: int | None) -> jax.Array:
    """Convert an array of values in [0, 1]."""
    return require_array(name, value, ndim, "from 0 to 1", lambda x: (x >= 0) & (x <= 1))


def require_pitman_yor(
    alpha: ArrayLike, discount: ArrayLike, name: str = "alpha", ndim: int | None = 0
) -> tuple[jax.Array, jax.Array]:
    """Convert Pitman–Yor parameters, which must satisfy 0 ≤ discount < 1 and alpha > -discount."""
    parameters = require_array(name, alpha, ndim), require_fraction("discount", discount, ndim)
    try:
        np.broadcast_shapes(*(x.shape for x in parameters))
    except ValueError as error:
        raise InputError(
            f"The shapes of {name} and discount must broadcast, but they are "
            f"{parameters[0].shape} and {parameters[1].shape}."
        ) from error
    if not is_traced(alpha, discount) and (np.asarray(alpha) + np.asarray(discount) <= 0).any():
        limit = (
            f"-discount, where discount is {discount!s}" if np.any(np.asarray(discount)) else "0"
        )
        raise InputError(f"{name} must be above {limit}, not {alpha!s}.")
    return parameters


def require_log_weights(
    name: str, value: ArrayLike, ndim: int | None = 1, maximum: float = math.inf
) -> jax.Array:
    """Convert log weights of at most ``maximum``, where -inf represents a weight of zero."""
    requirement = (
        f"logarithms, not NaN, and {'below inf' if maximum == math.inf else f'at most {maximum:g}'}"
    )
    return require_array(name, value, ndim, requirement, lambda x: (x <= maximum) & (x < math.inf))


def require_labels(name: str, value: ArrayLike, length: int | None = None) -> jax.Array:
    """Convert a partition, given as one integer for each of ``length`` items."""
    limit = np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
    array = require_array(
        name, value, 1, f"at most {limit} in magnitude", lambda x: abs(x * 1.0) <= limit, int
    )
    if len(array) == 0 or length not in (None, len(array)):
        raise InputError(f"{name} must label {length or 'one or more'} items, not {len(array)}.")
    return array


def require_counts(name: str, value: ArrayLike) -> jax.Array:
    """Convert a matrix of nonnegative integers to floats."""
    requirement = "nonnegative integers"
    return require_array(name, value, 2, requirement, lambda x: (x >= 0) & (x == np.floor(x * 1.0)))


def require_binary(name: str, value: ArrayLike) -> jax.Array:
    """Convert a matrix of zeros and ones to floats."""
    return require_array(name, value, 2, "0 or 1", lambda x: (x == 0) | (x == 1))


def require_callable(name: str, value: object, signature: str) -> None:
    """Check that ``value`` is callable. The error message quotes ``signature``."""
    if not callable(value):
        raise InputError(f"{name} must be a function, called as {signature}, not {value!r}.")
