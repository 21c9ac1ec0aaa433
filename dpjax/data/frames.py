"""Conversion of Arrow tables and other libraries' data frames to pandas, with their types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from dpjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


def is_foreign_frame(data: object) -> bool:
    """Return whether ``data`` is a data frame of a library other than pandas, eager or lazy."""
    if not _may_be_foreign(data):
        return False
    import narwhals as nw

    return isinstance(_wrap_native(data), nw.DataFrame | nw.LazyFrame)


def convert_to_pandas(data: Any) -> Any:
    """Convert a data frame or series of any library that Narwhals supports to pandas.

    Parameters
    ----------
    data : object
        For example a Polars DataFrame, LazyFrame or Series, or an Arrow table or record batch.

    Returns
    -------
    object
        A pandas DataFrame or Series with the same names and types. Any other input is returned
        unchanged.
    """
    if not _may_be_foreign(data):
        return data
    import narwhals as nw
    import pyarrow as pa

    wrapped = _wrap_native(data)
    try:
        if isinstance(wrapped, nw.Series):
            column = convert_arrow_table(wrapped.to_frame().to_arrow()).iloc[:, 0]
            return column.rename(wrapped.name or None)
        if isinstance(wrapped, nw.LazyFrame):
            wrapped = wrapped.collect()
        if isinstance(wrapped, nw.DataFrame):
            return convert_arrow_table(wrapped.to_arrow())
    except pa.ArrowException as error:
        raise InputError(f"Cannot convert the {type(data).__name__}: {error}") from None
    return data


def convert_arrow_table(table: pa.Table | pa.RecordBatch, is_chunk: bool = False) -> pd.DataFrame:
    """Convert an Arrow table to pandas, with decimals as floats and declared categoricals.

    Parameters
    ----------
    table : pyarrow.Table or pyarrow.RecordBatch
        The columns, with optional pandas metadata.
    is_chunk : bool, default False
        Whether ``table`` is part of a streamed file. The saved index and the nullable types of
        pandas are then not restored.

    Returns
    -------
    pandas.DataFrame
        The same rows.
    """
    import pyarrow as pa

    metadata = table.schema.pandas_metadata or {}
    # Parquet restores the dictionary type of text columns only.
    categorical_names = {
        column.get("field_name", column["name"])
        for column in metadata.get("columns", [])
        if column["pandas_type"] == "categorical"
    }
    frame = table.to_pandas(ignore_metadata=is_chunk, use_threads=not is_chunk)
    index_names = [] if is_chunk else metadata.get("index_columns", [])
    for index, field in enumerate(f for f in table.schema if f.name not in index_names):
        if field.name in categorical_names:
            frame.isetitem(index, frame.iloc[:, index].astype("category"))
        elif pa.types.is_decimal(field.type):
            frame.isetitem(index, frame.iloc[:, index].astype(float))
    return frame


def convert_arrow_column(column: pd.Series) -> pd.Series:
    """Give a non-numeric ``ArrowDtype`` column its default pandas type; return others as is."""
    import pandas as pd
    import pyarrow as pa

    if not isinstance(column.dtype, pd.ArrowDtype) or column.dtype.kind in "biuf":
        return column
    converted = convert_arrow_table(pa.table({"values": pa.array(column)}))["values"]
    return converted.set_axis(column.index).rename(column.name)


def _may_be_foreign(data: object) -> bool:
    """Exclude the common inputs, so that they do not pay for importing Narwhals."""
    library = type(data).__module__.partition(".")[0]
    return not isinstance(data, np.ndarray) and library not in {"builtins", "pandas", "scipy"}


def _wrap_native(data: Any) -> object:
    import narwhals as nw
    import pyarrow as pa

    if nw.dependencies.is_pandas_dataframe(data) or nw.dependencies.is_pandas_series(data):
        return data  # A subclass keeps its index.
    if isinstance(data, pa.RecordBatch):
        data = pa.table(data)
    try:
        return nw.from_native(data, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"Give each column its own name. {error}") from None
