"""Validation of users' hyperparameters, and their conversion to standardized units."""

import reprlib

import numpy as np
from numpy.typing import ArrayLike

from dpjax.data.scaling import Scaling
from dpjax.errors import InputError


def convert_to_finite_array(
    name: str, value: ArrayLike, allowed_shapes: list[tuple[int, ...]]
) -> np.ndarray:
    """Convert the parameter ``name`` to a finite float64 scalar or array of an allowed shape."""
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must be a number or an array of numbers, not {reprlib.repr(value)}."
        ) from None
    if array.shape not in [(), *allowed_shapes]:
        shapes = " or ".join(map(str, allowed_shapes))
        raise InputError(
            f"{name} has shape {array.shape}. Pass a number, or an array of shape {shapes}."
        )
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, not {reprlib.repr(array.tolist())}.")
    return array


def standardize_mean(value: ArrayLike | None, scaling: Scaling) -> np.ndarray:
    """Standardize a mean vector. None selects the center of the data."""
    if value is None:
        return np.zeros_like(scaling.center)
    column_count = len(scaling.names)
    mean = np.broadcast_to(convert_to_finite_array("mean", value, [(column_count,)]), column_count)
    return (mean[scaling.column_indices] - scaling.center) / scaling.scale


def standardize_covariance(name: str, value: ArrayLike, scaling: Scaling) -> np.ndarray:
    """Standardize a positive definite matrix, given as a scalar, a diagonal or a full matrix."""
    column_count, indices = len(scaling.names), scaling.column_indices
    array = convert_to_finite_array(name, value, [(column_count,), (column_count, column_count)])
    matrix = array * np.eye(column_count) if array.ndim < 2 else array
    matrix = matrix[np.ix_(indices, indices)] / np.outer(scaling.scale, scaling.scale)
    variances = np.diag(matrix)
    if (variances > 0).all():
        correlation = matrix / np.sqrt(np.outer(variances, variances))
        if np.allclose(correlation, correlation.T) and np.linalg.eigvalsh(correlation)[0] > 0:
            return matrix
    raise InputError(
        f"{name} must be positive (as a matrix: symmetric and positive definite), not "
        f"{reprlib.repr(array.tolist())}."
    )
