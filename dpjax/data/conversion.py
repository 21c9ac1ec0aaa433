"""Matching of new rows to the fitted columns, and decoding of rows to the input's types."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dpjax.data.files import read_file
from dpjax.data.frames import convert_to_pandas
from dpjax.data.parsing import MISSING
from dpjax.data.scaling import Scaling
from dpjax.data.table import (
    Matrix,
    Table,
    TableData,
    convert_to_table,
    find_column,
    get_column_names,
    is_device_matrix,
    is_frame,
    is_series,
    is_sparse,
    load_data,
    select_columns,
)
from dpjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def find_column_index(scaling: Scaling, column: object) -> int:
    """Find a column's index among the modeled columns.

    Parameters
    ----------
    scaling : Scaling
        The fitted columns.
    column : str or int
        The column's name, or its index in the input.

    Returns
    -------
    int
        An index into ``scaling.columns``.

    Raises
    ------
    InputError
        If the column is unknown, or was excluded from the fit.
    """
    name = find_column(column, scaling.names)
    if name in scaling.excluded_columns:
        raise InputError(
            f"Column {name!r} was left out of the fit: {scaling.excluded_columns[name]}."
        )
    return scaling.columns.index(name)


def load_rows(x: Any, scaling: Scaling) -> TableData:
    """Convert new rows to a pandas DataFrame or a matrix.

    Parameters
    ----------
    x : object
        Any input of ``fit``. A Series is a row if it is indexed by column names, and otherwise a
        column.
    scaling : Scaling
        The fitted columns.

    Returns
    -------
    pandas.DataFrame, numpy.ndarray or sparse matrix
        Two-dimensional data.
    """
    if isinstance(x, str | os.PathLike):
        # A fitted category such as NA would otherwise be parsed as a missing value.
        text_columns = {
            name: categories
            for name, categories in scaling.categories.items()
            if any(str(category).lower() in MISSING for category in categories)
        }
        x = read_file(x, text=text_columns)
    if not is_series(x := convert_to_pandas(x)):
        return load_data(x)
    if len(x) > 1 and all(isinstance(name, str) and name in scaling.names for name in x.index):
        return x.to_frame().T
    return x.to_frame(scaling.names[0]) if len(scaling.names) == 1 else x.to_frame()


def find_absent_columns(
    data: TableData, scaling: Scaling, has_column_names: bool, others: Sequence[object] = ()
) -> list[str]:
    """List the modeled columns that a DataFrame omits.

    Parameters
    ----------
    data : pandas.DataFrame, numpy.ndarray or sparse matrix
        The result of `load_rows`.
    scaling : Scaling
        The fitted columns.
    has_column_names : bool
        Whether the fitted data had column names.
    others : sequence
        Additional names that ``data`` may have.

    Returns
    -------
    list of str
        The names. It is empty if ``data`` has an unexpected name, which may be a misspelling.
    """
    names = set(get_column_names(data)) - {name for name in others if isinstance(name, str)}
    are_names_valid = has_column_names and is_frame(data) and names <= set(scaling.names)
    return [name for name in scaling.columns if name not in names] if are_names_valid else []


def find_column_positions(
    data: TableData, scaling: Scaling, has_column_names: bool, unknown: Collection[str] = ()
) -> dict[str, int]:
    """Locate the modeled columns in new rows, by name or else by the column count.

    Parameters
    ----------
    data : pandas.DataFrame, numpy.ndarray or sparse matrix
        The result of `load_rows`.
    scaling : Scaling
        The fitted columns.
    has_column_names : bool
        Whether the fitted data had column names.
    unknown : collection of str
        Modeled columns that are not required.

    Returns
    -------
    dict of str to int
        The index in ``data`` of each required column.

    Raises
    ------
    InputError
        If a required column is absent.
    """
    required_names = [name for name in scaling.columns if name not in unknown]
    names = get_column_names(data)
    if has_column_names and is_frame(data):
        select_columns(data, required_names, [])
    else:
        layouts = [scaling.names, scaling.columns, required_names]
        layouts.append([name for name in scaling.names if name not in unknown])
        if not (matching := [layout for layout in layouts if len(layout) == len(names)]):
            raise InputError(
                f"x has {len(names)} columns, but the fit had {len(scaling.names)}. "
                f"Give it shape (rows, {len(scaling.names)}), even for one row."
            )
        names = tuple(matching[0])
    indices = {name: index for index, name in enumerate(names)}
    return {name: indices[name] for name in required_names}


def convert_new_rows(
    x: Any, scaling: Scaling, has_column_names: bool, unknown: Collection[str] = ()
) -> Matrix:
    """Validate new rows and encode them like the fitted rows.

    Parameters
    ----------
    x : object
        Any input of `load_rows`, or a ``Table`` that is already encoded.
    scaling : Scaling
        The fitted columns.
    has_column_names : bool
        Whether the fitted data had column names.
    unknown : collection of str
        Modeled columns to fill with NaN.

    Returns
    -------
    numpy.ndarray or sparse matrix of shape (row_count, len(scaling.names))
        Values in the data's units.

    Raises
    ------
    InputError
        If a column is absent, or a value is outside its column's support.
    """
    if isinstance(x, Table):
        return x.values
    data = load_rows(x, scaling)
    if is_sparse(data) and (set(scaling.families) != {"Multinomial"} or unknown):
        raise InputError("Only a Multinomial fit scores sparse rows; convert them with .toarray().")
    indices = find_column_positions(data, scaling, has_column_names, unknown)
    if list(indices.values()) != list(range(data.shape[1])):
        data = (data.iloc if is_frame(data) else data)[:, list(indices.values())]
    supports = dict(zip(scaling.columns, scaling.supports, strict=True))
    values = (
        convert_to_table(data, supports, (), scaling.categories, tuple(indices)).values
        if indices
        else None
    )
    if len(indices) == len(scaling.names):
        return values
    if values is not None and is_device_matrix(values) and not unknown:
        # No pass reads an excluded column, so any column can stand in for it.
        positions = {name: index for index, name in enumerate(indices)}
        return values[:, [positions.get(name, 0) for name in scaling.names]]
    all_values = np.full((data.shape[0], len(scaling.names)), np.nan)
    all_values[:, [name not in scaling.columns for name in scaling.names]] = 0
    all_values[:, [scaling.names.index(name) for name in indices]] = values
    return all_values


def _decode_categories(codes: np.ndarray, categories: Sequence[object]) -> np.ndarray:
    return np.array(categories, object)[codes.astype(np.intp)]


def decode_rows(values: Matrix, scaling: Scaling, columns: Sequence[str]) -> TableData:
    """Replace category codes with their categories.

    Parameters
    ----------
    values : numpy.ndarray or sparse matrix of shape (row_count, len(columns))
        Encoded rows.
    scaling : Scaling
        The fitted columns.
    columns : sequence of str
        The names of the columns of ``values``.

    Returns
    -------
    pandas.DataFrame, numpy.ndarray or sparse matrix
        A DataFrame if any column has categories, and otherwise ``values``.
    """
    if not scaling.categories.keys() & set(columns):
        return values
    import pandas as pd

    frame = pd.DataFrame(values, columns=columns)
    for name in scaling.categories.keys() & set(columns):
        frame[name] = pd.Categorical.from_codes(frame[name].astype(int), scaling.categories[name])
    return frame


def fill_missing_values(
    data: TableData, indices: dict[str, int], imputed: np.ndarray, scaling: Scaling
) -> TableData:
    """Copy a table and write imputed values into it.

    Parameters
    ----------
    data : pandas.DataFrame or numpy.ndarray
        The table with missing values.
    indices : dict of str to int
        The result of `find_column_positions`.
    imputed : numpy.ndarray of shape (row_count, len(scaling.columns))
        Encoded values, with NaN wherever ``data`` is to remain unchanged.
    scaling : Scaling
        The fitted columns.

    Returns
    -------
    pandas.DataFrame or numpy.ndarray
        The copy.
    """
    filled: TableData = (
        data.copy()
        if is_frame(data)
        else np.array(data, object if data.dtype.kind in "OU" else float)
    )
    for name, values in zip(scaling.columns, imputed.T, strict=True):
        if not len(rows := np.flatnonzero(values == values)):
            continue
        values, categories = values[rows], scaling.categories.get(name)
        values = values if categories is None else _decode_categories(values, categories)
        if is_frame(data):
            filled.isetitem(
                indices[name], _replace_values(filled.iloc[:, indices[name]], rows, values)
            )
        else:
            filled[rows, indices[name]] = values
    return filled


def _replace_values(column: pd.Series, rows: np.ndarray, values: np.ndarray) -> pd.Series:
    """Set ``values`` at ``rows``, keeping the column's dtype if it can represent them."""
    import pandas as pd

    objects = column.to_numpy(object, copy=True)
    is_boolean = pd.api.types.infer_dtype(column) == "boolean"
    objects[rows] = values.astype(bool) if is_boolean else values
    inferred = pd.Series(objects, column.index).infer_objects()
    if isinstance(column.dtype, pd.CategoricalDtype):
        new_categories = [x for x in pd.unique(values) if x not in column.dtype.categories]
        return inferred.astype(column.cat.add_categories(new_categories).dtype)
    if column.dtype.kind in "iu" and inferred.dtype.kind in "iuf":
        return inferred.astype("Float64" if (inferred % 1).any() else column.dtype)
    keeps_dtype = column.dtype == object or column.dtype.kind == inferred.dtype.kind
    return inferred.astype(column.dtype) if keeps_dtype else inferred
