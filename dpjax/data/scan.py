"""Sampling of a streamed file, to select its columns' families in one pass.

The sample is a uniform subsample, plus the rows that it does not represent: those with a category
that it lacks, or with a number far outside its range.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from dpjax.data.chunked import StreamedFile, prefetch_items
from dpjax.data.kinds import MAX_CATEGORY_COUNT
from dpjax.data.table import TableData, get_column_names, is_frame
from dpjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

ROW_NUMBER = re.compile(r"(?<=data row )\d+(?= \(counting from 0\))")
# Unordered distinct integers are row numbers if independent draws would have this many ties.
MIN_EXPECTED_TIE_COUNT = 10


@contextmanager
def report_file_row_numbers(row_indices: np.ndarray | range) -> Iterator[None]:
    """Translate the row indices in an ``InputError`` from a subset of rows to the file.

    Parameters
    ----------
    row_indices : numpy.ndarray of shape (row_count,)
        The index in the file of each row of the subset.
    """
    try:
        yield
    except InputError as error:
        message = ROW_NUMBER.sub(lambda row: str(row_indices[int(row[0])]), str(error))
        raise InputError(message) from None


def select_rows(rows: TableData, indices: np.ndarray | list[int]) -> TableData:
    """Select rows of a DataFrame or an array by their integer ``indices``."""
    return rows.iloc[indices] if is_frame(rows) else rows[indices]


def find_chunk_indices(row_indices: np.ndarray, start: int, count: int) -> np.ndarray:
    """Find the rows of a selection that are in one chunk.

    Parameters
    ----------
    row_indices : numpy.ndarray of shape (selected_count,)
        Sorted row indices in the file.
    start, count : int
        The index of the chunk's first row, and its row count.

    Returns
    -------
    numpy.ndarray
        Indices relative to ``start``.
    """
    return row_indices[slice(*row_indices.searchsorted([start, start + count]))] - start


def sample_row_indices(row_count: int, sample_size: int) -> np.ndarray:
    """Draw a uniform subsample with a fixed seed, so that the default prior is deterministic.

    Parameters
    ----------
    row_count : int
        The number of rows in the file.
    sample_size : int
        The maximum number of rows to draw.

    Returns
    -------
    numpy.ndarray
        Sorted, distinct row indices.
    """
    return np.sort(
        np.random.default_rng(0).choice(row_count, min(sample_size, row_count), replace=False)
    )


def scan_file(
    file: StreamedFile,
    sample_size: int,
    category_limits: Mapping[str, int],
    advance: Callable[[int], None],
) -> tuple[np.ndarray, TableData]:
    """Read a file once, and return a sample that represents its columns.

    Parameters
    ----------
    file : StreamedFile
        The file.
    sample_size : int
        The size of the uniform subsample.
    category_limits : mapping of str to int
        The maximum category count of each column that is declared categorical.
    advance : callable
        Called with the row count of each chunk.

    Returns
    -------
    numpy.ndarray of shape (sample_size,)
        Sorted row indices: the subsample, and rows with unseen categories or extreme values.
    pandas.DataFrame or numpy.ndarray
        Those rows. A DataFrame is indexed by the row indices.
    """
    row_indices, samples = sample_row_indices(file.row_count, sample_size), []
    extremes, categories = _ExtremeRowTracker(), _CategoryTracker(category_limits)
    with closing(prefetch_items(file.read_chunks(), 2)) as chunks:
        for start, chunk in chunks:
            samples.append(select_rows(chunk, find_chunk_indices(row_indices, start, len(chunk))))
            extremes.add_chunk(start, chunk)
            categories.add_chunk(start, chunk)
            advance(len(chunk))
    sample = _concatenate_rows(samples)
    extra_rows = [*extremes.find_extra_rows(sample), *categories.find_extra_rows(sample)]
    if not extra_rows:
        return row_indices, _set_row_indices(sample, row_indices)
    row_indices, first = np.unique(np.concatenate([row_indices, *(n for n, _ in extra_rows)]), True)
    sample = select_rows(_concatenate_rows([sample, *(rows for _, rows in extra_rows)]), first)
    return row_indices, _set_row_indices(sample, row_indices)


def find_row_number_columns(
    sample: pd.DataFrame, row_count: int, excluded: Collection[str]
) -> list[str]:
    """Find the columns that contain a file's row numbers, from 0 or 1 and in any order.

    Parameters
    ----------
    sample : pandas.DataFrame
        The rows from `scan_file`, indexed by their row numbers in the file.
    row_count : int
        The number of rows in the file.
    excluded : collection of str
        Columns that are not examined.

    Returns
    -------
    list of str
        The column names.
    """
    names = []
    for name, (_, column) in zip(get_column_names(sample), sample.items(), strict=True):
        if name in excluded or column.dtype.kind not in "iuf":
            continue
        values, indices = column.to_numpy(np.float64), sample.index.to_numpy()
        if not ((values >= 0) & (values <= row_count)).all() or (values % 1).any():
            continue
        if column.is_monotonic_increasing or column.is_monotonic_decreasing:
            expected = indices if column.is_monotonic_increasing else row_count - 1 - indices
            is_row_number = set(values - expected) in ({0}, {1})
        else:
            tie_count = len(values) ** 2 / (2 * np.ptp(values) + 2)
            is_row_number = column.is_unique and tie_count > MIN_EXPECTED_TIE_COUNT
        if is_row_number:
            names.append(name)
    return names


def _set_row_indices(rows: TableData, indices: np.ndarray) -> TableData:
    return rows.set_axis(indices) if is_frame(rows) else rows


def _concatenate_rows(samples: list[TableData]) -> TableData:
    import pandas as pd

    if not is_frame(samples[0]):
        return np.concatenate(samples)
    # pandas.concat drops the categorical type of a column whose categories differ among pieces.
    categorical_names = samples[0].select_dtypes("category").columns
    return pd.concat(samples, ignore_index=True).astype(
        dict.fromkeys(categorical_names, "category")
    )


def _iterate_numeric_columns(rows: TableData) -> Iterator[tuple[int, np.ndarray]]:
    if not is_frame(rows):
        yield from enumerate(np.ascontiguousarray(rows.T))
        return
    for index, (_, column) in enumerate(rows.items()):
        if column.dtype.kind in "biuf":
            yield index, column.to_numpy()


def _find_extreme_indices(values: np.ndarray) -> tuple[int, ...]:
    """Return the indices of the minimum and the maximum, or none if all values are missing."""
    indices = int(values.argmin()), int(values.argmax())
    if not np.isnan(values[indices[0]]):
        return indices
    return () if np.isnan(values).all() else (int(np.nanargmin(values)), int(np.nanargmax(values)))


class _ExtremeRowTracker:
    """Retains the rows with the minimum and the maximum of each numeric column."""

    def __init__(self) -> None:
        self.extremes: dict[tuple[int, int], tuple[float, int, TableData]] = {}

    def add_chunk(self, start: int, chunk: TableData) -> None:
        for column, values in _iterate_numeric_columns(chunk):
            for sign, index in zip((-1, 1), _find_extreme_indices(values), strict=False):
                value, known = float(values[index]), self.extremes.get((column, sign))
                if known is None or sign * value > sign * known[0]:
                    self.extremes[column, sign] = value, start + index, select_rows(chunk, [index])

    def find_extra_rows(self, sample: TableData) -> Iterator[tuple[np.ndarray, TableData]]:
        """Yield the rows that at least double the sample's range. Others would only bias it."""
        ranges = {
            j: [float(x[end]) for end in _find_extreme_indices(x)]
            for j, x in _iterate_numeric_columns(sample)
        }
        for (column, _), (value, row_index, row) in self.extremes.items():
            low, high = ranges.get(column) or (np.nan, np.nan)
            if not (low <= value <= high or 2 * low - high < value < 2 * high - low):
                yield np.array([row_index]), row


class _CategoryTracker:
    """Retains the first row with each category, until a column has too many to be modeled."""

    def __init__(self, category_limits: Mapping[str, int]) -> None:
        self.category_limits = category_limits
        self.seen: dict[int, set[object]] = {}
        self.first_rows: dict[int, list[tuple[np.ndarray, TableData]]] = {}
        self.max_counts: dict[int, int] = {}

    def add_chunk(self, start: int, chunk: TableData) -> None:
        import pandas as pd

        if not is_frame(chunk) and not self.category_limits:
            return
        frame = pd.DataFrame(chunk, copy=False)
        for index, (name, dtype) in enumerate(frame.dtypes.items()):
            if dtype.kind in "biufcmM" and str(name).strip() not in self.category_limits:
                continue
            max_count = self.max_counts.setdefault(
                index, self.category_limits.get(str(name).strip(), MAX_CATEGORY_COUNT)
            )
            if len(seen := self.seen.setdefault(index, set())) > max_count:
                continue
            try:
                codes, distinct = frame.iloc[:, index].factorize()
            except TypeError:
                self.max_counts[index] = -1  # Its values are not hashable.
                continue
            # The limit is exceeded by one more value, not counting empty text.
            unseen = [code for code, x in enumerate(distinct[: max_count + 2]) if x not in seen]
            if unseen:
                rows = np.maximum.accumulate(codes).searchsorted(unseen)
                seen.update(distinct[unseen])
                self.first_rows.setdefault(index, []).append(
                    (start + rows, select_rows(chunk, rows))
                )

    def find_extra_rows(self, sample: TableData) -> Iterator[tuple[np.ndarray, TableData]]:
        import pandas as pd

        for index, first_rows in self.first_rows.items():
            known = pd.DataFrame(sample, copy=False).iloc[:, index].dropna().unique()
            for row_indices, rows in first_rows if len(known) <= self.max_counts[index] else ():
                unseen = np.flatnonzero(~pd.DataFrame(rows).iloc[:, index].isin(known))
                if len(unseen):
                    yield row_indices[unseen], select_rows(rows, unseen)
