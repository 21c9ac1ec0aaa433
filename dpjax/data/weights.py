"""Validation of row weights, and their rounding to whole numbers of copies."""

from typing import Any

import numpy as np

from dpjax.data.frames import convert_to_pandas
from dpjax.data.table import TableData, find_column, get_column_names, is_frame, load_data
from dpjax.errors import InputError

MAX_WEIGHT, MIN_TOTAL_WEIGHT = 1e12, 2.0
# The cells of the k-d tree that orders the rows for rounding have at most this many rows.
MAX_CELL_ROWS = 8


def separate_row_values(data: Any, argument: Any, parameter: str) -> tuple[TableData, Any]:
    """Resolve an argument that is either one value per row or the name of a column.

    Parameters
    ----------
    data : object
        Any input of ``load_data``.
    argument : array_like of shape (row_count,) or str
        The values, or the name of the column that contains them.
    parameter : str
        The name of the argument, for error messages.

    Returns
    -------
    data : pandas.DataFrame, numpy.ndarray or sparse matrix
        The data without that column.
    values : array_like
        The column, or ``argument`` itself.

    Raises
    ------
    InputError
        If the column is absent, or is the only one.
    """
    data = load_data(data)
    if not isinstance(argument, str):
        return data, convert_to_pandas(argument)
    if not is_frame(data):
        raise InputError(
            f"{parameter}={argument!r} names a column, but the data have no column names. "
            "Pass one value for each row."
        )
    names = get_column_names(data)
    column_index = names.index(find_column(argument, names))
    if len(names) == 1:
        raise InputError(f"The data have only the column {parameter}={argument!r}; add others.")
    other_indices = [index for index in range(len(names)) if index != column_index]
    return data.iloc[:, other_indices], data.iloc[:, column_index]


def convert_weights(values: Any, row_count: int) -> np.ndarray:
    """Validate the weights of some or all rows.

    Parameters
    ----------
    values : array_like of shape (row_count,)
        The weights.
    row_count : int
        The number of rows.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        A float64 copy.

    Raises
    ------
    InputError
        If the shape is wrong, or a weight is not a number from 0 to ``MAX_WEIGHT``.
    """
    try:
        if (dtype := np.asarray(values).dtype).kind in "mMc":
            raise TypeError(f"it has the type {dtype}")
        weights = np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must contain real numbers: {error}.") from None
    if weights.shape != (row_count,):
        raise InputError(
            f"sample_weight must have one weight per row, shape ({row_count},), "
            f"not {weights.shape}."
        )
    if len(invalid := np.flatnonzero(~((weights >= 0) & (weights <= MAX_WEIGHT)))):
        raise InputError(
            f"sample_weight is {weights[invalid[0]]:g} in data row {invalid[0]} (counting from 0); "
            f"weights must be numbers from 0 to {MAX_WEIGHT:g}."
        )
    return weights


def separate_chunk_weights(
    rows: TableData, row_indices: np.ndarray, weights: str | np.ndarray | None
) -> tuple[TableData, np.ndarray]:
    """Get the weights of the rows at ``row_indices`` of a file, and remove their column if any."""
    if not isinstance(weights, str):
        return rows, np.ones(len(row_indices)) if weights is None else weights[row_indices]
    rows, column = separate_row_values(rows, weights, "sample_weight")
    return rows, convert_weights(column, len(row_indices))


def check_total_weight(total_weight: float) -> None:
    """Raise ``InputError`` if the weights sum to less than ``MIN_TOTAL_WEIGHT`` rows."""
    if total_weight == 0:
        raise InputError("sample_weight is zero in every row. Give some rows a positive weight.")
    if total_weight < MIN_TOTAL_WEIGHT:
        raise InputError(
            f"sample_weight sums to {total_weight:g}, but a weight is a number of rows, and a fit "
            f"needs at least {MIN_TOTAL_WEIGHT:g}. Divide relative weights by their mean."
        )


def round_weights(weights: np.ndarray, points: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Round each weight down or up, so that every region of the data keeps its total weight.

    The rows with fractional weights are ordered by a k-d tree, and the cumulative sums of their
    fractional parts are rounded to the nearest integer. The total weight of each stratum, and of
    each cell of the tree, therefore changes by at most 1. The result is deterministic.

    Parameters
    ----------
    weights : numpy.ndarray of shape (row_count,)
        Non-negative weights.
    points : numpy.ndarray of shape (row_count, dimension)
        Standardized coordinates, with NaN for missing values. ``dimension`` may be 0.
    strata : numpy.ndarray of shape (row_count,)
        Integer codes that form the first level of the tree.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        Integers. An integer weight is unchanged.
    """
    counts = np.floor(weights).astype(np.int64)
    if len(fractional_rows := np.flatnonzero(weights > counts)):
        order = fractional_rows[_order_by_tree(points[fractional_rows], strata[fractional_rows])]
        cumulative = np.floor(np.cumsum(weights[order] - counts[order]) + 0.5)
        counts[order] += np.diff(cumulative, prepend=0).astype(np.int64)
    return counts


def _order_by_tree(points: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Order rows by splitting each cell at the median of its column of largest variance."""
    points, row_count = np.nan_to_num(points), len(points)
    # Within a cell the order is random, or rounding would favor one side of the last split.
    random_keys = np.random.default_rng(0).permutation(row_count)
    order = np.lexsort((random_keys, strata))
    starts = np.unique(strata[order], return_index=True)[1]
    while True:
        sizes = np.diff(starts, append=row_count)
        cell_indices = np.repeat(np.arange(len(starts)), sizes)
        if sizes.max() <= MAX_CELL_ROWS or not points.shape[1]:
            return order[np.lexsort((random_keys[order], cell_indices))]
        ordered = points[order]
        sums = np.add.reduceat(ordered, starts)
        scatter = np.add.reduceat(ordered**2, starts) - sums**2 / sizes[:, None]
        split_columns = scatter.argmax(1)[cell_indices]
        order = order[np.lexsort((ordered[np.arange(row_count), split_columns], cell_indices))]
        medians = starts + sizes // 2
        starts = np.union1d(starts, medians[sizes > MAX_CELL_ROWS])
