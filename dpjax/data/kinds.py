"""Classification of columns, for choosing each one's family or excluding it."""

from __future__ import annotations

import datetime
import re
from typing import TYPE_CHECKING

import numpy as np

from dpjax.data.categories import is_text
from dpjax.data.table import (
    TableData,
    get_column_names,
    is_frame,
    is_numpy_numeric,
    map_chunks,
    mask_empty_text,
)
from dpjax.numerics.backend import Array

if TYPE_CHECKING:
    import pandas as pd

# Text with up to SMALL_CATEGORY_COUNT distinct values is categorical even if few values repeat.
SMALL_CATEGORY_COUNT, MAX_CATEGORY_COUNT = 20, 1000
# Fewer consecutive integers can be measurements.
MIN_NUMBERED_ROWS = 20
# Most tables show in this many rows that they have no binary column.
BINARY_PROBE_ROWS = 1024
# id, ID, customer_id, Order ID, userId, uuid; and not acid or valid.
# pandas.read_csv names a saved index "Unnamed: 0".
ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid))|.*[a-z0-9](Id|ID)|Unnamed: 0")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?(\2\d\d?)?|\d\d?([-/.])\d\d?\4\d\d(\d\d)?"
    rf"|\d\d?[- ]{MONTH}[- ]\d\d(\d\d)?|{MONTH} \d\d?,? \d{{4}})([T ]\d\d?:\d\d.*)?"
    r"|\d\d?:\d\d:\d\d(\.\d+)?",
    re.IGNORECASE,
)


def classify_columns(data: TableData, names: list[str], has_other_columns: bool) -> dict[str, str]:
    """Classify columns by their types, names and values.

    Parameters
    ----------
    data : pandas.DataFrame or numpy.ndarray of shape (row_count, column_count)
        The table.
    names : list of str
        The names of the columns to classify.
    has_other_columns : bool
        Whether any other column is modeled.

    Returns
    -------
    dict of str to str
        ``"number"``, ``"binary"``, ``"category"``, or the reason for excluding the column.
    """
    column_indices = {name: index for index, name in enumerate(get_column_names(data))}
    if not is_frame(data) and data.dtype.kind in "biuf":
        is_binary = _detect_binary_columns(data)
        return {name: "binary" if is_binary[column_indices[name]] else "number" for name in names}
    import pandas as pd

    frame = data if is_frame(data) else pd.DataFrame(data, copy=False)
    columns = [column for _, column in frame.items()]
    kinds = {name: _classify_column(columns[column_indices[name]], name) for name in names}
    if not has_other_columns and not {"number", "binary", "category"} & set(kinds.values()):
        # If only numeric identifiers remain, they were intended as data.
        kinds |= {n: "number" for n in names if frame.dtypes.iloc[column_indices[n]].kind in "iuf"}
    return kinds


def _detect_binary_columns(values: np.ndarray) -> np.ndarray:
    """Return whether each column contains both 0 and 1, and no other value."""
    if not _compare_with_bits(values[:BINARY_PROBE_ROWS])[0].any():
        return np.zeros(values.shape[1], bool)
    may_be_binary, has_zero, has_one = map_chunks(_compare_with_bits, values)
    return may_be_binary.all(0) & has_zero.any(0) & has_one.any(0)


def _compare_with_bits(x: Array) -> tuple[Array, Array, Array]:
    """Return whether each column has only 0, 1 and NaN, whether it has 0, and whether it has 1."""
    is_zero, is_one = x == 0, x == 1
    return (is_zero | is_one | (x != x)).all(0), is_zero.any(0), is_one.any(0)


def _classify_column(column: pd.Series, name: str) -> str:
    import pandas as pd

    if is_numpy_numeric(column.dtype):
        values = column.to_numpy(np.float64)
        values = values[values == values]
        return _classify_numbers(values, name) if len(values) else "empty"
    column = mask_empty_text(column)
    if not len(present := column.dropna()):
        return "empty"
    time_types = (datetime.date, datetime.time, datetime.timedelta, pd.Period)
    if column.dtype.kind in "mM" or isinstance(present.iloc[0], time_types):
        return "dates or times"
    if not pd.api.types.is_scalar(present.iloc[0]) and not isinstance(present.iloc[0], pd.Interval):
        return "not single values"
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _classify_text(present, name)
    if column.dtype.kind not in "biufc":
        if ID_NAME.fullmatch(name):
            return "an identifier"
        if np.mean([bool(DATE.fullmatch(value)) for value in _sample_text(present)]) > 0.8:
            return "dates or times"
        if is_text(column, name):
            return _classify_text(present, name)
    if column.dtype.kind == "c":
        return "number"  # convert_to_table rejects it.
    return _classify_numbers(pd.to_numeric(present).to_numpy(np.float64), name)


def _classify_numbers(values: np.ndarray, name: str) -> str:
    if _detect_binary_columns(values[:, None])[0]:
        return "binary"
    return "an identifier" if _is_identifier(values, name) else "number"


def _sample_text(column: pd.Series) -> list[str]:
    return [str(value).strip() for value in column.iloc[:: len(column) // 200 + 1]]


def _classify_text(present: pd.Series, name: str) -> str:
    distinct_count = present.nunique()
    if distinct_count == 1:
        return "constant"
    repetition_limit = max(len(present) / 2, SMALL_CATEGORY_COUNT)
    if distinct_count == len(present) > 3 or distinct_count > repetition_limit:
        is_free_text = np.median([len(value.split()) for value in _sample_text(present)]) > 3
        return "free text" if is_free_text else "an identifier"
    if ID_NAME.fullmatch(name):
        return "an identifier"
    if distinct_count > MAX_CATEGORY_COUNT:
        return f"{distinct_count:,} different values"
    return "category"


def _is_identifier(values: np.ndarray, name: str) -> bool:
    """Return whether integers have an identifier's name, or are 0 to n - 1 or 1 to n."""
    if not np.isfinite(values).all() or (values[:100] % 1).any() or (values % 1).any():
        return False
    if ID_NAME.fullmatch(name):
        return True
    if len(values) < MIN_NUMBERED_ROWS or values.min() not in (0, 1):
        return False
    return np.ptp(values) == len(values) - 1 and len(np.unique(values)) == len(values)
