"""Conversion of any supported input to a validated numeric matrix with column names."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
import scipy.sparse

from dpjax._utils.text import format_names
from dpjax.data.categories import encode_categories, find_categories, is_text
from dpjax.data.files import read_file
from dpjax.data.frames import convert_arrow_column, convert_to_pandas
from dpjax.data.parsing import format_location
from dpjax.data.tensors import get_host_dtype, import_tensor
from dpjax.errors import InputError
from dpjax.numerics.backend import Array, PyTree, get_namespace

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 2**30
MAX_COLUMNS, MAX_SPARSE_COLUMNS, MAX_NONZERO_COUNT = 10_000, 1_000_000, 2**31 - 1
MAX_MAGNITUDE, MAX_COUNT = 1e100, 1e9
CHUNK_VALUE_COUNT = 1 << 20


Support = Literal["real", "binary", "count", "category"]
Categories = dict[str, tuple[Any, ...]]

# pandas and SciPy have no type information, so a type checker could not narrow these unions.
type Matrix = Any
"""A two-dimensional NumPy array, SciPy sparse matrix or ``DeviceMatrix``."""
type TableData = Any
"""A pandas DataFrame or a `Matrix`."""


@dataclass(frozen=True)
class Table:
    """A validated numeric matrix with column names.

    Attributes
    ----------
    values : numpy.ndarray or scipy.sparse.csr_array of shape (row_count, column_count)
        Numbers and category codes, with NaN for missing values. An array shares memory with the
        input where possible. A large array is wrapped in a ``DeviceMatrix``.
    names : tuple of str
        The name of each column.
    has_column_names : bool
        Whether the names come from the input, rather than from the column indices.
    categories : dict of str to tuple
        The categories of each encoded column, indexed by code.
    """

    values: Matrix
    names: tuple[str, ...]
    has_column_names: bool
    categories: Categories = field(default_factory=dict)

    @property
    def sparse(self) -> bool:
        """Whether ``values`` is a sparse matrix."""
        return is_sparse(self.values)

    def format_location(self, row: int, column: int) -> str:
        """Format the location of a value, given by its indices, for an error message."""
        return format_location(row, self.names[column])

    def select_columns(self, columns: list[int]) -> Table:
        """Return a table of the columns with these indices."""
        if columns == list(range(len(self.names))):
            return self
        names = tuple(self.names[column] for column in columns)
        return Table(self.values[:, columns], names, self.has_column_names, self.categories)


def split_row_range(row_count: int, column_count: int, multiple: int = 1) -> Iterator[slice]:
    """Split rows into chunks whose float64 temporaries use little memory.

    Parameters
    ----------
    row_count, column_count : int
        The shape of the largest array that is computed from the rows.
    multiple : int, default 1
        Every chunk except the last has a multiple of this many rows.

    Returns
    -------
    iterator of slice
        Consecutive slices that cover ``range(row_count)``.
    """
    step = max(CHUNK_VALUE_COUNT // (column_count * multiple), 1) * multiple
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def is_device_matrix(values: object) -> bool:
    """Return whether ``values`` is a ``runtime.device_matrix.DeviceMatrix``."""
    return hasattr(type(values), "map_chunks")


def map_chunks(function: Callable[..., PyTree], values: Matrix, *arguments: PyTree) -> PyTree:
    """Summarize each chunk of rows, and stack the summaries.

    Parameters
    ----------
    function : callable
        A module-level function ``function(chunk, *arguments)`` of NumPy or JAX arrays, whose
        results have the same shapes for every chunk. It must ignore NaN, because a device pads its
        last chunk with NaN.
    values : numpy.ndarray or DeviceMatrix of shape (row_count, column_count)
        The rows.
    *arguments : PyTree
        Further arrays.

    Returns
    -------
    PyTree
        NumPy arrays with a leading axis for the chunks.
    """
    if is_device_matrix(values):
        return values.map_chunks(function, *arguments)
    results = [function(values[rows], *arguments) for rows in split_row_range(*values.shape)]
    return jax.tree.map(lambda *leaves: np.array(leaves), *results)


def load_data(data: Any) -> TableData:
    """Convert any supported input to a pandas DataFrame or a matrix.

    Parameters
    ----------
    data : object
        A path, a data frame or series, an array-like, a sparse matrix, records or a mapping.

    Returns
    -------
    pandas.DataFrame, numpy.ndarray or sparse matrix
        Two-dimensional data; a DataFrame if the input has column names.
    """
    if is_device_matrix(data):
        return data
    data = (
        read_file(data)
        if isinstance(data, str | os.PathLike)
        else convert_to_pandas(import_tensor(data))
    )
    if is_frame(data) or is_sparse(data):
        return data
    if is_series(data):
        return data.to_frame()
    is_record_list = (
        isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data)
    )
    is_structured = isinstance(data, np.ndarray) and data.dtype.names
    return (
        _convert_to_frame(data)
        if isinstance(data, Mapping) or is_record_list or is_structured
        else _convert_to_matrix(data)
    )


def find_column(key: object, names: tuple[str, ...]) -> str:
    """Resolve a column's name or index to its name.

    Parameters
    ----------
    key : str or int
        A name, or else an index.
    names : tuple of str
        The table's column names.

    Returns
    -------
    str
        An element of ``names``.

    Raises
    ------
    InputError
        If there is no such column.
    """
    if str(key).strip() in names:
        return str(key).strip()
    if isinstance(key, int | np.integer) and 0 <= key < len(names):
        return names[key]
    raise InputError(f"There is no column {key!r}. The columns are: {format_names(names)}.")


def select_columns(data: TableData, columns: list[str] | None, ignore: list[str]) -> pd.DataFrame:
    """Select columns by name.

    Parameters
    ----------
    data : pandas.DataFrame or numpy.ndarray
        The table. The columns of an array are named by their indices.
    columns : list of str or None
        The columns to return, or None for all.
    ignore : list of str
        The columns to omit.

    Returns
    -------
    pandas.DataFrame
        The selected columns, in the order of ``columns``.

    Raises
    ------
    InputError
        If a name is unknown, or ``data`` is sparse.
    """
    if is_sparse(data):
        raise InputError("Columns cannot be selected from a sparse matrix; slice it beforehand.")
    if not is_frame(data):
        import pandas as pd

        data = pd.DataFrame(_convert_to_matrix(data), copy=False)
    names = get_column_names(data)
    for name in [*(columns or []), *ignore]:
        if name not in names:
            raise InputError(
                f"There is no column {name!r}. The columns are: {format_names(names)}."
            )
    return data.iloc[:, [names.index(name) for name in columns or names if name not in ignore]]


def convert_to_table(
    data: Any,
    supports: Mapping[str, Support] | None = None,
    skip: Collection[str] = (),
    categories: Categories | None = None,
    names: tuple[str, ...] | None = None,
) -> Table:
    """Validate data and convert them to a numeric matrix.

    Parameters
    ----------
    data : object
        Any input of `load_data`.
    supports : mapping of str to {"real", "binary", "count", "category"}, optional
        The values that each column may contain. The default is "real".
    skip : collection of str
        Columns that are neither converted nor validated.
    categories : dict of str to tuple, optional
        The categories of a fitted table. By default they are inferred from ``data``.
    names : tuple of str, optional
        Column names that replace those of ``data``.

    Returns
    -------
    Table
        All rows and columns of ``data``.

    Raises
    ------
    InputError
        If a value is outside its column's support.
    """
    data, supports = load_data(data), supports or {}
    has_column_names, names = is_frame(data), names or get_column_names(data)
    table_categories = dict(categories or {})
    if is_sparse(data):
        data = scipy.sparse.csr_array(data, dtype=np.float64, copy=True)
        data.sum_duplicates()
    elif has_column_names or data.dtype.kind not in "biuf" or "category" in supports.values():
        data = _encode_columns(data, names, supports, skip, table_categories, categories is None)
    elif data.dtype.kind == "b":
        data = data.view(np.uint8)
    table = Table(data, names, has_column_names, table_categories)
    _check_values(table, np.array([None if n in skip else supports.get(n, "real") for n in names]))
    return table


def is_frame(data: object) -> bool:
    """Return whether ``data`` is a pandas DataFrame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def is_series(data: object) -> bool:
    """Return whether ``data`` is a pandas Series, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.Series)


def is_sparse(data: object) -> bool:
    """Return whether ``data`` is a SciPy sparse matrix."""
    return not isinstance(data, np.ndarray) and scipy.sparse.issparse(data)


def is_numpy_numeric(dtype: object) -> bool:
    """Return whether ``dtype`` is a NumPy integer or floating-point type."""
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf"


def get_column_names(data: TableData) -> tuple[str, ...]:
    """Validate a table's shape and return its column names.

    Parameters
    ----------
    data : pandas.DataFrame, numpy.ndarray or sparse matrix
        The table. The columns of a matrix are named by their indices.

    Returns
    -------
    tuple of str
        The names, without surrounding whitespace.

    Raises
    ------
    InputError
        If the table is empty or too large, or if two columns have the same name.
    """
    if len(data.shape) != 2:
        raise InputError(f"A sparse matrix must have shape (n, d), not {data.shape}.")
    (row_count, column_count), max_column_count = (
        data.shape,
        MAX_SPARSE_COLUMNS if is_sparse(data) else MAX_COLUMNS,
    )
    if row_count == 0 or column_count == 0:
        raise InputError(f"The data have no {'rows' if row_count == 0 else 'columns'}.")
    if row_count > MAX_ROWS or column_count > max_column_count:
        raise InputError(
            f"The data have {row_count:,} rows and {column_count:,} columns; "
            f"the limits are {MAX_ROWS:,} and {max_column_count:,}."
        )
    if is_sparse(data) and data.nnz > MAX_NONZERO_COUNT:
        raise InputError(
            f"The data have {data.nnz:,} nonzero values; the limit is {MAX_NONZERO_COUNT:,}."
        )
    if not is_frame(data):
        return tuple(map(str, range(column_count)))
    names = tuple(str(name).strip() for name in data.columns)
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}; give each its own name.")
    return names


def _convert_to_frame(data: Mapping | list | np.ndarray) -> pd.DataFrame:
    """Convert records, a mapping of columns, or a mapping of one row's values."""
    import pandas as pd

    if isinstance(data, Mapping):
        data = dict(data) if any(map(pd.api.types.is_list_like, data.values())) else [dict(data)]
    try:
        return pd.DataFrame(data)
    except ValueError as error:
        raise InputError(f"The data do not make a table: {error}.") from None


def _convert_to_matrix(data: Any) -> np.ndarray:
    if np.ma.is_masked(data):
        data = data.astype(float).filled(np.nan)
    try:
        values = np.asarray(data)
        if values.dtype.kind == "U" and not isinstance(data, np.ndarray):
            values = np.asarray(data, object)  # Otherwise NumPy converts the numbers to text.
    except ValueError:
        raise InputError("The data's rows differ in length.") from None
    values = values.astype(get_host_dtype(values.dtype), copy=False)
    if values.ndim not in (1, 2):
        raise InputError(f"The data must have shape (n,) or (n, d), not {values.shape}.")
    return values[:, None] if values.ndim == 1 else values


def _encode_columns(
    data: TableData,
    names: tuple[str, ...],
    supports: Mapping[str, Support],
    skip: Collection[str],
    categories: Categories,
    infer_categories: bool,
) -> np.ndarray:
    """Convert columns to numbers. With ``infer_categories``, add entries to ``categories``."""
    import pandas as pd

    frame = data if is_frame(data) else pd.DataFrame(np.asarray(data))
    is_numeric = all(map(is_numpy_numeric, frame.dtypes.to_numpy()))
    if is_numeric and not categories and "category" not in supports.values():
        return frame.to_numpy()
    values = np.zeros(frame.shape, order="F")
    for index, (name, (_, column)) in enumerate(zip(names, frame.items(), strict=True)):
        if name in skip:
            continue
        column = mask_empty_text(column)
        is_declared = isinstance(column.dtype, pd.CategoricalDtype)
        is_textual = supports.get(name) == "binary" and (is_declared or is_text(column, name))
        if infer_categories and (is_textual or supports.get(name) == "category"):
            categories[name] = find_categories(column)
            if is_textual and len(categories[name]) != 2:
                raise InputError(
                    f"Bernoulli needs two values, but column {name!r} has "
                    f"{format_names(map(str, categories[name]), 5)}. Use Categorical."
                )
        if name in categories:
            values[:, index] = encode_categories(column, categories[name])
        elif column.dtype.kind in "mMc" or is_declared:
            raise InputError(
                f"Column {name!r} holds {column.dtype}, not real numbers; "
                "convert it or leave it out."
            )
        elif is_text(column, name):
            raise InputError(
                f"Column {name!r} holds text, such as {str(column.dropna().iloc[0])[:60]!r}, "
                "where its family needs numbers. Leave it out, or make it Categorical."
            )
        else:
            values[:, index] = pd.to_numeric(column).to_numpy(np.float64, na_value=np.nan)
    return values


def mask_empty_text(column: pd.Series) -> pd.Series:
    """Convert an Arrow-backed column, and replace empty text with missing values."""
    column = convert_arrow_column(column)
    return column.mask(column.isin([""])) if column.dtype.kind in "OU" else column


def _check_values(table: Table, supports: np.ndarray) -> None:
    """Reject the first value outside its column's support, which is None for a skipped column."""
    rules = {
        "real": f"values must be finite and below {MAX_MAGNITUDE:g}",
        "count": f"counts must be whole numbers from 0 to {MAX_COUNT:,.0f}",
        "binary": "Bernoulli values must be 0 or 1",
    }

    def reject_value(row: int, column: int) -> None:
        value, location = table.values[row, column], table.format_location(row, column)
        raise InputError(f"The value in {location} is {value:g}; {rules[supports[column]]}.")

    if table.sparse:
        values = table.values.data
        if len(
            invalid := np.flatnonzero(_detect_invalid_counts(values, MAX_COUNT) | np.isnan(values))
        ):
            row = table.values.indptr.searchsorted(invalid[0], "right") - 1
            reject_value(row, table.values.indices[invalid[0]])
        return
    is_real = supports == "real"
    pairs = zip(table.names, supports.tolist(), strict=True)
    is_discrete = np.array(
        [support in ("count", "binary") and n not in table.categories for n, support in pairs]
    )
    # Only the rules that apply are evaluated.
    max_counts = np.where(supports == "binary", 1, MAX_COUNT) if is_discrete.any() else None
    rule_arrays = is_real, is_discrete, max_counts
    if map_chunks(_has_invalid_value, table.values, *rule_arrays).any():
        for row_slice in split_row_range(*table.values.shape):
            is_invalid = _detect_invalid_values(table.values[row_slice], *rule_arrays)
            if is_invalid.any():
                reject_value(*np.argwhere(is_invalid)[0] + [row_slice.start, 0])


def _detect_invalid_counts(x: Array, max_count: float | Array) -> Array:
    return (x < 0) | (x > max_count) | (get_namespace(x).floor(x) < x)


def _detect_invalid_values(
    x: Array, is_real: Array, is_discrete: Array, max_counts: Array | None
) -> Array:
    is_too_large: Array = get_namespace(x).abs(x) >= np.float64(MAX_MAGNITUDE)
    if max_counts is None:
        return is_too_large & is_real
    return (is_too_large & is_real) | (_detect_invalid_counts(x, max_counts) & is_discrete)


def _has_invalid_value(x: Array, *rule_arrays: Any) -> Any:
    return _detect_invalid_values(x, *rule_arrays).any()
