"""Reading a Parquet or .npy file in chunks.

Files are not memory-mapped, because mapped pages count toward a process's memory usage.
"""

from __future__ import annotations

import hashlib
import math
import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from dpjax._utils.validation import check_count
from dpjax.data.archives import read_array_header
from dpjax.data.files import translate_read_errors
from dpjax.data.frames import convert_arrow_table
from dpjax.data.table import MAX_ROWS, TableData, get_column_names, select_columns
from dpjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from pyarrow import parquet

STREAMED_SUFFIXES = (".parquet", ".npy")
# Variational methods stream a file with more values than this. It is fixed, as it affects results.
MAX_RETAINED_VALUES = 200_000_000
CHUNK_VALUE_COUNT, MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 1 << 21, 512, 1 << 17
PARQUET_BUFFER_BYTES = 1 << 18


def compute_chunk_row_count(column_count: int) -> int:
    """Compute the rows per chunk, a power of two, for a table of ``column_count`` columns."""
    row_count = 1 << max((CHUNK_VALUE_COUNT // column_count).bit_length() - 1, 0)
    return min(max(row_count, MIN_CHUNK_ROWS), MAX_CHUNK_ROWS)


@dataclass(frozen=True)
class StreamedFile:
    """Selected columns of a file that is read in chunks, as returned by `stream_file`.

    Attributes
    ----------
    path : str
        The absolute path.
    row_count : int
        The number of rows.
    columns, unused : tuple of str
        The names of the selected columns, and of the file's other columns.
    column_indices : tuple of int
        The index in the file of each selected column.
    signature : tuple of int
        The file's size in bytes and modification time in nanoseconds when it was opened.
    sample_rows : int or None
        The size of the initial subsample, or None for the default.
    """

    path: str
    row_count: int
    columns: tuple[str, ...]
    unused: tuple[str, ...]
    column_indices: tuple[int, ...]
    signature: tuple[int, int]
    sample_rows: int | None = None

    @cached_property
    def sha256(self) -> str:
        """The hexadecimal SHA-256 digest of the file, computed on first access."""
        with translate_read_errors(self.path), open(self.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def check_unchanged(self) -> None:
        """Raise InputError if the file was modified or deleted after it was opened."""
        if not os.path.isfile(self.path) or _read_signature(self.path) != self.signature:
            problem = "has changed" if os.path.isfile(self.path) else "is gone"
            raise InputError(
                f"{self.path} {problem} since it was opened for the fit. Fit it again, or label a "
                "file's present rows with post.label_chunks(path)."
            )

    def read_chunks(self, columns: Sequence[str] | None = None) -> Generator[tuple[int, TableData]]:
        """Read the file in consecutive chunks.

        Parameters
        ----------
        columns : sequence of str, optional
            The required columns. A chunk may omit the others.

        Yields
        ------
        int
            The index of the chunk's first row.
        pandas.DataFrame or numpy.ndarray
            The chunk's rows, with the types that ``read_file`` gives.

        Raises
        ------
        InputError
            If the file is damaged or has changed.
        """
        self.check_unchanged()
        index_by_name = dict(zip(self.columns, self.column_indices, strict=True))
        if _is_parquet(self.path):
            column_indices = [index_by_name[name] for name in columns or self.columns]
            chunks = _read_parquet_chunks(
                self.path, column_indices, compute_chunk_row_count(len(self.columns))
            )
        else:
            has_all_columns = self.column_indices == tuple(
                range(len(self.columns) + len(self.unused))
            )
            chunks = _read_npy_chunks(
                self.path, None if has_all_columns else list(self.column_indices)
            )
        start = 0
        with closing(chunks):
            while True:
                with translate_read_errors(self.path):
                    chunk = next(chunks, None)
                self.check_unchanged()
                if chunk is None:
                    return
                yield start, chunk
                start += len(chunk)


def stream_file(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str | int] | None = None,
    ignore: Sequence[str | int] = (),
    sample_rows: int | None = None,
) -> StreamedFile:
    """Open a file of any size, for ``fit`` to read in chunks with ``method="vi"`` or ``"svi"``.

    Parameters
    ----------
    path : str or path-like
        A name ending in .parquet or .npy.
    columns : sequence of str or int, optional
        The columns to read; by default all. The columns of an array are named by their indices.
    ignore : sequence of str or int
        The columns to omit.
    sample_rows : int, optional
        The size of the uniform subsample on which the search for clusters starts; at least 1024.

    Returns
    -------
    StreamedFile
        The value to pass to ``fit`` as its data. Only the file's metadata has been read.

    Raises
    ------
    InputError
        If the file is unreadable or has another format, or a column is unknown.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import dpjax
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/x.npy", np.ones((5, 3)))
    ...     dpjax.stream_file(f"{directory}/x.npy", ignore=[1]).columns
    ('0', '2')
    """
    import pandas as pd

    path = os.path.abspath(path)
    if Path(path).suffix.lower() not in STREAMED_SUFFIXES or os.path.isdir(path):
        raise InputError(
            f"Cannot stream {path}: only a single .parquet or .npy file can be. Convert it to "
            "one, or give its path to fit, which reads it whole."
        )
    if sample_rows is not None:
        sample_rows = check_count("sample_rows", sample_rows, 1024)
    with translate_read_errors(path):
        signature, (row_count, names) = _read_signature(path), _read_layout(path)
    if not 0 < row_count <= MAX_ROWS:
        raise InputError(f"{path} has {row_count:,} rows; a fit takes from 1 to {MAX_ROWS:,}.")
    index_frame = pd.DataFrame([range(len(names))], columns=names)
    selected = select_columns(
        index_frame,
        None if columns is None else _normalize_names(columns),
        _normalize_names(ignore),
    )
    selected_names = get_column_names(selected)
    unused = tuple(name for name in get_column_names(index_frame) if name not in selected_names)
    return StreamedFile(
        path,
        row_count,
        selected_names,
        unused,
        tuple(selected.iloc[0].tolist()),
        signature,
        sample_rows,
    )


def is_large_file(path: object) -> bool:
    """Return whether ``path`` is a streamable file that is too large to load whole."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return False
    if Path(path).suffix.lower() not in STREAMED_SUFFIXES:
        return False
    try:
        with translate_read_errors(path):
            row_count, names = _read_layout(os.fspath(path))
    except InputError:
        return False  # `read_file` either reads it or reports the cause.
    return row_count * len(names) > MAX_RETAINED_VALUES


def prefetch_items[Item](items: Generator[Item], depth: int) -> Generator[Item]:
    """Iterate over a generator while a thread computes its next items.

    Parameters
    ----------
    items : generator
        Items other than None. It is closed when the iteration ends.
    depth : int
        The maximum number of items that are computed in advance.

    Yields
    ------
    object
        The same items, in order.
    """
    with closing(items), ThreadPoolExecutor(1, "dpjax-read") as executor:
        futures = deque(executor.submit(next, items, None) for _ in range(depth))
        try:
            while (item := futures.popleft().result()) is not None:
                futures.append(executor.submit(next, items, None))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)


def _normalize_names(columns: Sequence[str | int]) -> list[str]:
    return [str(name).strip() for name in ([columns] if isinstance(columns, str) else columns)]


def _read_signature(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def _read_layout(path: str) -> tuple[int, list[str]]:
    """Return the row count and the column names."""
    if _is_parquet(path):
        with _open_parquet(path) as file:
            return file.metadata.num_rows, _get_parquet_names(file)
    with open(path, "rb") as file:
        row_count, column_count, _, dtype = _read_npy_header(file)
    return row_count, list(dtype.names or map(str, range(column_count)))


def _open_parquet(path: str) -> parquet.ParquetFile:
    from pyarrow import parquet

    # Without a buffer, Arrow reads a whole row group at once, whatever its size.
    return parquet.ParquetFile(path, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)


def _get_parquet_names(file: parquet.ParquetFile) -> list[str]:
    schema = file.schema_arrow
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in schema.names if name not in index]


def _read_parquet_chunks(
    path: str, column_indices: list[int], row_count: int
) -> Generator[pd.DataFrame]:
    with _open_parquet(path) as file:
        all_names = _get_parquet_names(file)
        names = [all_names[index] for index in column_indices]
        for batch in file.iter_batches(row_count, columns=names):
            if len(batch):
                yield convert_arrow_table(batch.select(names), is_chunk=True)


def _read_npy_header(file: IO[bytes]) -> tuple[int, int, bool, np.dtype]:
    """Return the row count, the column count, whether the order is column-major, and the dtype."""
    shape, is_column_major, dtype = read_array_header(file)
    if dtype.hasobject or not (dtype.names or dtype.kind in "biuf"):
        raise ValueError(f"an array of {dtype} cannot be streamed. Save it as Parquet.")
    if len(shape) not in ((1,) if dtype.names else (1, 2)):
        raise ValueError(f"its shape must be (n,) or (n, d), not {shape}.")
    if os.fstat(file.fileno()).st_size < file.tell() + math.prod(shape) * dtype.itemsize:
        raise ValueError("it is cut short.")
    return shape[0], math.prod(shape[1:]), is_column_major, dtype


def _read_npy_chunks(path: str, column_indices: list[int] | None) -> Generator[TableData]:
    import pandas as pd

    with open(path, "rb") as file:
        row_count, column_count, is_column_major, dtype = _read_npy_header(file)
        data_offset, chunk_row_count = (
            file.tell(),
            compute_chunk_row_count(len(dtype.names or ()) or column_count),
        )

        def read_values(offset: int, count: int) -> np.ndarray:
            file.seek(data_offset + offset * dtype.itemsize)
            return np.fromfile(file, dtype, count).astype(dtype.newbyteorder("="), copy=False)

        for start in range(0, row_count, chunk_row_count):
            count = min(chunk_row_count, row_count - start)
            if is_column_major:
                x = np.array(
                    [
                        read_values(column * row_count + start, count)
                        for column in range(column_count)
                    ]
                ).T
            else:
                x = read_values(start * column_count, count * column_count).reshape(
                    count, column_count
                )
            if dtype.names or column_indices:
                frame = pd.DataFrame(x[:, 0] if dtype.names else x, copy=False)
                yield frame.iloc[:, column_indices] if column_indices else frame
            else:
                yield x
