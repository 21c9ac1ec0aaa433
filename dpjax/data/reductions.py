"""Sums and counts of a dense matrix, in NumPy or on the device that holds it."""

from collections.abc import Callable, Iterator

import numpy as np

from dpjax.data.table import Matrix, is_device_matrix, map_chunks, split_row_range
from dpjax.numerics.backend import Array, PyTree, gammaln, get_namespace


def iterate_row_results(
    function: Callable[..., Array], values: Matrix, *arguments: PyTree
) -> Iterator[np.ndarray]:
    """Yield ``function(chunk, *arguments)``, which has one result per row, for each chunk.

    The parameters are those of ``map_chunks``.
    """
    if is_device_matrix(values):
        results = map_chunks(function, values, *arguments)
        results = results.reshape(-1, *results.shape[2:])
        return (results[rows] for rows in split_row_range(*values.shape))
    return (
        np.asarray(function(values[rows], *arguments)) for rows in split_row_range(*values.shape)
    )


def map_rows(function: Callable[..., Array], values: Matrix, *arguments: PyTree) -> np.ndarray:
    """Concatenate the results of ``iterate_row_results``."""
    return np.concatenate(list(iterate_row_results(function, values, *arguments)))


def count_missing_values(values: Matrix) -> np.ndarray:
    """Count the NaN values in each column of a dense matrix: (column_count,)."""
    if not is_device_matrix(values) and not np.isnan(values.min()):
        return np.zeros(values.shape[1], int)
    return len(values) - map_chunks(_count_present_values, values).sum(0)


def sum_present_values(values: Matrix, axis: int) -> np.ndarray:
    """Sum a dense matrix along ``axis`` in float64, ignoring NaN."""
    return map_rows(_sum_rows, values) if axis else map_chunks(_sum_columns, values).sum(0)


def sum_log_factorials(values: Matrix, weights: np.ndarray | None = None) -> float:
    """Sum log x! over a dense matrix of counts with optional row ``weights``, ignoring NaN."""
    if weights is not None and len(values):
        return float(weights @ map_rows(_sum_row_log_factorials, values))
    return float(map_chunks(_sum_log_factorials, values).sum()) if len(values) else 0.0


def _sum_log_factorials(chunk: Array) -> Array:
    return get_namespace(chunk).nansum(gammaln(chunk.astype(np.float64) + 1))


def _sum_row_log_factorials(chunk: Array) -> Array:
    return _sum_rows(gammaln(chunk.astype(np.float64) + 1))


def _count_present_values(chunk: Array) -> Array:
    return (chunk == chunk).sum(0)


def _sum_columns(chunk: Array) -> Array:
    return get_namespace(chunk).nansum(chunk, 0, np.float64)


def _sum_rows(chunk: Array) -> Array:
    return get_namespace(chunk).nansum(chunk, 1, np.float64)
