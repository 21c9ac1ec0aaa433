"""A large dense table whose passes run in compiled code, one chunk of rows at a time."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.lib.mixins import NDArrayOperatorsMixin

from dpjax.data.scaling import SAMPLE_ROWS
from dpjax.data.tensors import get_host_dtype, import_tensor
from dpjax.numerics.backend import Array, PyTree, resize_axis, stack_trees, take_unchecked
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.threads import map_in_threads, use_engine_settings

# NumPy prepares a smaller table in less time than the compilation of these passes takes.
MIN_DEVICE_VALUES = 1 << 22
# A chunk stays in the cache of a CPU, and amortizes the kernel launches of an accelerator.
CPU_CHUNK_VALUES, ACCELERATOR_CHUNK_VALUES = 1 << 20, 1 << 24
# A host table is copied whole if it takes at most this fraction of the free device memory.
MAX_COPY_FRACTION = 0.25
# Selected rows are fetched in batches of this size.
FETCH_ROW_COUNT = 2048


class Chunk(NamedTuple):
    """Consecutive rows of a ``DeviceMatrix``, padded to the same shape for every chunk.

    Attributes
    ----------
    block : array of shape (chunk_row_count, source_column_count) or (chunk_row_count,)
        The values, in the type of the source.
    first_row, row_count : array of shape ()
        The index of the first row in the matrix, and the number of rows before the padding.
    column_indices : array of shape (column_count,) or None
        The columns of ``block`` that belong to the matrix. None selects all.
    """

    block: Array
    first_row: Array | np.integer
    row_count: Array | np.integer
    column_indices: Array | None

    @property
    def valid(self) -> jax.Array:
        """False for the padding rows: (chunk_row_count,)."""
        return jnp.arange(len(self.block), dtype=jnp.int32) < self.row_count

    def read_values(self) -> jax.Array:
        """Read the columns of the matrix in float64, with NaN in the padding rows."""
        block = self.block.reshape(len(self.block), -1)
        if self.column_indices is not None:
            block = take_unchecked(block, (slice(None), self.column_indices))
        return jnp.where(self.valid[:, None], block.astype(np.float64), np.nan)


def is_large_array(values: object) -> bool:
    """Decide whether ``values`` is a numeric array that is prepared in compiled code."""
    return (
        isinstance(values, np.ndarray | jax.Array)
        and type(values) not in (np.ma.MaskedArray, np.matrix)
        and getattr(values, "is_fully_addressable", True)
        and values.ndim in (1, 2)
        and values.size >= MIN_DEVICE_VALUES
        and len(values) > SAMPLE_ROWS
        and get_host_dtype(values.dtype).kind in "biuf"
        and values.dtype.isnative
        and values.dtype.itemsize <= 8
    )


def wrap_large_array(data: Any, device: jax.Device) -> Any:
    """Wrap a large array or tensor in a ``DeviceMatrix``, and return other data unchanged."""
    data = import_tensor(data)
    return DeviceMatrix(data, device) if is_large_array(data) else data


def should_copy_whole(byte_count: int, device: jax.Device) -> bool:
    """Decide whether a host array is transferred once, instead of in chunks for each pass."""
    if device.platform == "cpu":
        return False  # The copy would double the memory, and save nothing.
    stats = device.memory_stats() or {}
    free_bytes = stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0)
    return bool(byte_count <= MAX_COPY_FRACTION * free_bytes)


class DeviceMatrix(NDArrayOperatorsMixin):
    """A read-only view of rows and columns of an array, for passes on a device.

    ``matrix[rows]`` fetches only those rows, and ``matrix[:, columns]`` is another view. Any other
    NumPy operation, as in a user-defined family, reads a host copy of the whole view.

    Parameters
    ----------
    source : numpy.ndarray or jax.Array of shape (row_count,) or (row_count, column_count)
        Numbers or Booleans.
    device : jax.Device
        The device that runs the passes.

    Attributes
    ----------
    is_on_host : bool
        Whether ``source`` is a NumPy array, so that a host copy is free.
    """

    ndim = 2

    def __init__(self, source: Array, device: jax.Device) -> None:
        self.device, self.is_on_host = device, isinstance(source, np.ndarray)
        self.dtype = np.dtype(np.uint8) if source.dtype == bool else get_host_dtype(source.dtype)
        self._rows = range(len(source))
        self._column_indices: np.ndarray | None = None
        self._source_column_count = source.size // len(source)
        self._source = self._pass_source = source
        if not self.is_on_host or should_copy_whole(source.nbytes, device):
            with use_engine_settings(device):
                self._pass_source = jax.device_put(source, device)
        value_count = CPU_CHUNK_VALUES if device.platform == "cpu" else ACCELERATOR_CHUNK_VALUES
        max_row_count = min(max(value_count // self._source_column_count, 1), len(source))
        self._chunk_row_count = 1 << (max_row_count.bit_length() - 1)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of the view."""
        columns = self._column_indices
        return len(self._rows), self._source_column_count if columns is None else len(columns)

    def __len__(self) -> int:
        return len(self._rows)

    def release_device_copy(self) -> None:
        """Free the copy of a host array. Later passes transfer its chunks again."""
        if self.is_on_host:
            self._pass_source = self._source

    def select_rows(self, start: int, stop: int) -> Self:
        """Create a view of the rows from ``start`` to ``stop``."""
        view = copy.copy(self)
        view._rows = self._rows[start:stop]
        view._chunk_row_count = min(self._chunk_row_count, 1 << (stop - start - 1).bit_length())
        return view

    def iterate_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks in order. Call this under ``use_engine_settings``."""
        return map(self._read_chunk, range(0, len(self), self._chunk_row_count))

    def map_chunks(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Run ``data.table.map_chunks`` on the device."""

        def summarize_chunk(first_row: int) -> PyTree:
            summary = _apply_to_chunk(function, self._read_chunk(first_row), arguments)
            is_resident = self.device.platform != "cpu" and isinstance(self._pass_source, jax.Array)
            # Otherwise the queue of pending calls would hold a copy of every chunk.
            return summary if is_resident else jax.block_until_ready(summary)

        first_rows = range(0, len(self), self._chunk_row_count)
        return stack_trees(jax.device_get(map_in_threads(self.device, summarize_chunk, first_rows)))

    def _read_chunk(self, first_row: int) -> Chunk:
        source, size, start = self._pass_source, self._chunk_row_count, self._rows[first_row]
        if isinstance(source, np.ndarray):
            block = resize_axis(source[start : start + size], size, 0)
        else:
            block = slice_rows(source, np.int32(start), size)
        row_count = np.int32(min(size, len(self) - first_row))
        return Chunk(block, np.int32(first_row), row_count, self._column_indices)

    def __getitem__(self, index: Any) -> Any:
        rows, *others = index if isinstance(index, tuple) else (index,)
        if len(others) == 1 and isinstance(rows, slice) and rows == slice(None):
            all_columns = self._column_indices
            all_columns = np.arange(self.shape[1]) if all_columns is None else all_columns
            view, columns = copy.copy(self), all_columns[others[0]]
            if others[0] is not None:
                view._column_indices = np.atleast_1d(columns).astype(np.int32)
                return view if np.ndim(columns) else np.asarray(view)[:, 0]
        if isinstance(rows, int | np.integer):
            return self._fetch_rows(np.array([rows]))[(0, *others)]
        is_index_array = not others and np.ndim(rows) == 1 and np.asarray(rows).dtype.kind in "iu"
        if is_index_array or isinstance(rows, slice):
            return self._fetch_rows(rows)[(slice(None), *others)]
        return np.asarray(self)[index]

    def _fetch_rows(self, rows: Any) -> np.ndarray:
        if self.is_on_host:
            values = np.asarray(self._source)[self._rows.start : self._rows.stop][rows]
        else:
            indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
            indices = np.asarray(indices) % len(self) + self._rows.start
            values = fetch_in_batches(_take_rows, self._pass_source, indices, self.device)
        values = values.reshape(len(values), self._source_column_count).astype(
            self.dtype, copy=False
        )
        return values if self._column_indices is None else values[:, self._column_indices]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._fetch_rows(slice(None)), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        arrays = (np.asarray(x) if isinstance(x, DeviceMatrix) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'DeviceMatrix' object has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def __copy__(self) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values as a NumPy array, because a device cannot be pickled."""
        return np.asarray, (np.asarray(self),)


def fetch_in_batches(
    take: Callable[[Array, Array], Array], source: Array, indices: np.ndarray, device: jax.Device
) -> np.ndarray:
    """Fetch ``take(source, indices)``, in batches of one shape that share a compiled function."""
    batch_count = max(-(-len(indices) // FETCH_ROW_COUNT), 1)
    padded = resize_axis(indices.astype(np.int32), batch_count * FETCH_ROW_COUNT, 0)
    with use_engine_settings(device):
        parts = [take(source, batch) for batch in padded.reshape(batch_count, -1)]
    return np.concatenate(jax.device_get(parts))[: len(indices)]


@compile_function(0)
def _apply_to_chunk(function: Callable[..., PyTree], chunk: Chunk, arguments: PyTree) -> PyTree:
    return function(chunk.read_values(), *arguments)


@compile_function()
def _take_rows(source: Array, row_indices: Array) -> Array:
    return take_unchecked(source.reshape(len(source), -1), row_indices)


@compile_function(2)
def slice_rows(source: Array, first_row: Array, row_count: int) -> Array:
    """Copy ``row_count`` entries of the first axis on the device, repeating the last as padding."""
    row_indices = jnp.minimum(first_row + jnp.arange(row_count, dtype=jnp.int32), len(source) - 1)
    return take_unchecked(source, row_indices)
