"""The layout of a table in a text file or a worksheet: titles, header, blank rows and totals."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dpjax.data.parsing import MISSING, is_number, is_number_or_missing

if TYPE_CHECKING:
    import pandas as pd

HEAD_RECORD_COUNT = 200
# The prefix that pandas also gives to a column without a name.
UNNAMED = "Unnamed: "
TOTAL_LABEL = re.compile(r"(grand )?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
# A total is computed from unrounded values, so it can differ from the sum of the exported ones.
TOTAL_TOLERANCE = 1e-3
# With fewer nonzero terms, a value can equal their sum by chance.
MIN_SUMMAND_COUNT = 5


@dataclass(frozen=True)
class ReadOptions:
    """The validated options of `dpjax.read_file` that text files and worksheets share."""

    decimal: str | None
    header_line: int | None
    blank_rows: str | None
    text_columns: Mapping[str, Collection[object]]  # The known categories of each.


class Record(NamedTuple):
    """A non-blank row as stripped text, with its first line number (from 1)."""

    line: int
    fields: list[str]

    @property
    def filled_width(self) -> int:
        """The number of fields up to the last non-empty one."""
        return max((count for count, field in enumerate(self.fields, 1) if field), default=0)


def find_mode(values: Iterable[int]) -> tuple[int, int]:
    """Return the most frequent value (the largest in a tie) and its count."""
    return max(Counter(values).items(), key=lambda pair: pair[::-1], default=(0, 0))


def find_numeric_columns(records: Sequence[Record]) -> list[int]:
    """Return the indices of the columns whose first 20 present values are mostly numbers."""
    width = max((len(record.fields) for record in records), default=0)
    samples = (_get_present_fields(records, index)[:20] for index in range(width))
    return [j for j, sample in enumerate(samples) if sum(map(is_number, sample)) > len(sample) / 2]


def count_titles(records: Sequence[Record], options: ReadOptions) -> int:
    """Count the records above the header, which are narrower than the table.

    Parameters
    ----------
    records : sequence of Record
        The first records, starting at ``options.header_line`` if that is specified.
    options : ReadOptions
        With a ``header_line``, there are no titles.

    Returns
    -------
    int
        The index of the table's first record.
    """
    if not records:
        line = options.header_line
        raise ValueError("it is empty" + (f" from line {line} on." if line else "."))
    if options.header_line is not None:
        return 0
    width = find_mode(record.filled_width for record in records)[0]
    if width > 1:
        return next(i for i, record in enumerate(records) if record.filled_width >= width)
    if find_mode(len(record.fields) for record in records)[0] > 1:
        # Most rows have one value, so a wider record below the first number is not the header.
        leading = takewhile(lambda record: not is_number(record.fields[0]), records)
        return next((i for i, record in enumerate(leading) if record.filled_width > 1), 0)
    # In one column, only a blank line distinguishes a title from a header above invalid text.
    title_count = 0
    for index, record in enumerate(records):
        if is_number_or_missing(record.fields[0]):
            return title_count
        if index and record.line > records[index - 1].line + 1:
            title_count = index
    return 0


def is_data_record(record: Record, body: Sequence[Record]) -> bool:
    """Return whether ``record`` resembles the records in ``body`` rather than their header."""
    columns = [_get_present_fields(body, index) for index in range(len(record.fields))]
    numeric_names = [record.fields[j] for j in find_numeric_columns(body) if j < len(columns)]
    if body and not numeric_names:
        pairs = zip(record.fields, columns, strict=True)
        return sum(name in values for name, values in pairs) >= len(columns) / 2
    # pandas names an array's columns 0, 1, …, which is not a row of a table of fractions.
    names = [name for name in record.fields if name]
    if len(names) > 1 and names == [str(index) for index in range(len(names))]:
        return all(value.isdigit() for values in columns for value in values)
    return all(map(is_number_or_missing, numeric_names or record.fields))


def check_header(records: Sequence[Record], header_index: int) -> None:
    """Raise ValueError if the record at ``header_index`` resembles the data below it."""
    header = records[header_index]
    if not is_data_record(header, records[header_index + 1 :]):
        return
    if header_index and (previous := records[header_index - 1]).line == header.line - 1:
        raise ValueError(
            f"line {header.line} has {header.filled_width} cells, but the header above it has "
            f"{previous.filled_width}. If commas are its decimal marks, add --decimal , "
            "and otherwise name every column."
        )
    raise ValueError(
        f"line {header.line} looks like data, not column names. "
        "Specify the header's line with --header-line, or 0 if there is none."
    )


def build_column_names(
    first_record: Record, column_indices: Iterable[int], options: ReadOptions
) -> list[str]:
    """Name the columns from the header, or by their indices in the file if there is no header."""
    if options.header_line == 0:
        return [str(index) for index in column_indices]
    pairs = zip(first_record.fields, column_indices, strict=True)
    names = [field or f"{UNNAMED}{index}" for field, index in pairs]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}; give each its own name.")
    return names


def compute_row_indices(
    offsets: Sequence[int] | np.ndarray, column_count: int, options: ReadOptions
) -> np.ndarray:
    """Compute the data row index of each non-blank record.

    Parameters
    ----------
    offsets : sequence of int
        The increasing position of each record below the header, counting blank records.
    column_count : int
        The number of columns in the table.
    options : ReadOptions
        Its ``blank_rows`` says whether blank records are rows.

    Returns
    -------
    numpy.ndarray of shape (record_count,)
        Increasing indices. Those that are absent belong to rows of missing values.
    """
    indices, consecutive = np.asarray(offsets, np.intp), np.arange(len(offsets))
    if options.blank_rows is None and column_count == 1 and (indices != consecutive).any():
        raise ValueError(
            f"data row {(indices != consecutive).argmax()} (counting from 0) is blank, which in a "
            "single column may be a missing value or only spacing. Specify which: "
            "--blank-rows missing or --blank-rows skip"
        )
    return indices if options.blank_rows == "missing" else consecutive


def assemble_frame(columns: dict[str, pd.Series], row_indices: np.ndarray) -> pd.DataFrame:
    """Combine parsed columns, and reject a total, a note or a repeated header among the rows.

    Parameters
    ----------
    columns : dict of str to pandas.Series
        Columns indexed by data row. Absent rows are missing values.
    row_indices : numpy.ndarray of shape (record_count,)
        The result of `compute_row_indices`.

    Returns
    -------
    pandas.DataFrame
        The table. An unnamed first column, as pandas and R write row names, is its index.
    """
    import pandas as pd

    frame = pd.DataFrame(columns, pd.RangeIndex(row_indices.max(initial=-1) + 1), copy=False)
    if frame.empty:
        return frame
    _check_last_row(frame)
    _check_repeated_header(frame)
    if frame.shape[1] < 2 or not frame.columns[0].startswith(UNNAMED):
        return frame
    row_names = frame.iloc[:, 0]
    if row_names.dtype.kind == "f" and (row_names.dropna() % 1).any():
        raise ValueError("its first column has no name. Name it, or delete it.")
    return frame.set_index(frame.columns[0]).rename_axis(None)


def _get_present_fields(records: Sequence[Record], column_index: int) -> list[str]:
    fields = (r.fields[column_index] for r in records if column_index < len(r.fields))
    return [field for field in fields if field.lower() not in MISSING]


def _check_last_row(frame: pd.DataFrame) -> None:
    last_row, location = frame.iloc[-1], f"data row {len(frame) - 1} (counting from 0)"
    if isinstance(label := last_row.iloc[0], str):
        is_note = frame.shape[1] > 2 and last_row.iloc[1:].isna().all()
        if (is_note or TOTAL_LABEL.fullmatch(label)) and (frame.iloc[:, 0] == label).sum() == 1:
            raise ValueError(
                f"{location}, {label[:60]!r}, looks like a note or a total. Delete it."
            )
    if names := _find_summed_columns(frame):
        raise ValueError(
            f"{location} looks like a total: in column {names[0]!r}, it is the sum of the rows "
            "above. Delete it or, if it is data, move it up."
        )


def _find_summed_columns(frame: pd.DataFrame) -> list[str]:
    """List the columns whose last value is their total, unless that could be a coincidence."""
    numeric = frame.select_dtypes("number")
    # One column at a time, because a copy of the table would double the peak memory.
    statistics = np.zeros((4, numeric.shape[1]))
    for index, (_, column) in enumerate(numeric.items()):
        values = column.to_numpy(float)
        values = np.where(np.isfinite(values), values, 0)
        summands = values[:-1]
        magnitude = abs(summands).max(initial=0)
        statistics[:, index] = values[-1], summands.sum(), np.count_nonzero(summands), magnitude
    last_row, sums, summand_counts, max_magnitudes = statistics
    is_filled, is_sum = last_row != 0, np.isclose(sums, last_row, TOTAL_TOLERANCE, 0)
    is_sum &= is_filled & (summand_counts > 1)
    if not is_sum.any() or is_sum.sum() < is_filled.sum() / 2:
        return []
    is_unlabeled = frame.iloc[:, 0].isna().to_numpy().nonzero()[0].tolist() == [len(frame) - 1]
    is_extreme = (abs(last_row) > max_magnitudes) & (summand_counts >= MIN_SUMMAND_COUNT)
    return list(numeric.columns[is_sum]) if is_unlabeled or (is_sum & is_extreme).any() else []


def _check_repeated_header(frame: pd.DataFrame) -> None:
    """Reject a repeated header in a table that has no numeric column to reject it."""
    if frame.shape[1] > 1 and all(dtype.kind == "O" for dtype in frame.dtypes):
        candidates = frame[frame.iloc[:, -1] == frame.columns[-1]].astype(object)
        if (is_header := candidates.eq(list(frame.columns)).all(axis=1)).any():
            raise ValueError(
                f"data row {is_header.idxmax()} (counting from 0) repeats the header. Delete it."
            )
