"""The standardized data, in tiles on a device."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dpjax.data.known_labels import KnownLabels
from dpjax.data.reductions import count_missing_values, iterate_row_results, map_rows
from dpjax.data.scaling import Scaling
from dpjax.data.table import Matrix, is_device_matrix, is_sparse, split_row_range
from dpjax.families.base import ComponentModel
from dpjax.kernels.row_pass.rows import ROW_AXIS, Rows
from dpjax.numerics import sparse
from dpjax.numerics.backend import Array, resize_axis, round_up_size
from dpjax.runtime import devices
from dpjax.runtime.device_matrix import wrap_large_array
from dpjax.runtime.device_tiles import build_device_tiles, compute_shuffled_order, fetch_tile_rows
from dpjax.runtime.row_passes import select_row_pass
from dpjax.runtime.threads import count_workers, find_device, use_engine_settings

# Larger data sets are shuffled, so that every prefix of the rows is a uniform subsample.
MAX_UNSHUFFLED_ROWS = 4096
# The size of the smallest subsample, and the ratio between consecutive sizes.
MIN_SUBSAMPLE_SIZE, SUBSAMPLE_GROWTH = 8192, 8
# On CPU, the maximum number of scratch values of one tile.
CPU_SCRATCH_SIZE = 1 << 23
# On an accelerator, the maximum bytes of the statistics and logits of one tile.
ACCELERATOR_TILE_BYTES = 1 << 29
# JAX uses a host array without a copy only if its address is a multiple of this.
ALIGNMENT_BYTES = 64


def compute_subsample_sizes(row_count: int) -> list[int]:
    """Compute the lengths of the growing prefixes of the rows that are uniform subsamples.

    Parameters
    ----------
    row_count : int
        Number of rows.

    Returns
    -------
    list of int
        Increasing lengths, of which the last is ``row_count``.
    """
    sizes = [MIN_SUBSAMPLE_SIZE * SUBSAMPLE_GROWTH**power for power in range(8)]
    return [size for size in sizes if 2 * size <= row_count] + [row_count]


def select_tile_width(row_count: int, row_cost: int, scratch_size: int, device: jax.Device) -> int:
    """Select the rows per tile: few on CPU, to stay in cache, and many on an accelerator."""
    if device.platform == "cpu":
        max_width = min(512, CPU_SCRATCH_SIZE // (scratch_size + 1))
    else:
        max_width = ACCELERATOR_TILE_BYTES // (4 * (row_cost + scratch_size + 256))
    return min(1 << max(max_width.bit_length() - 1, 3), round_up_size(row_count, 32))


def compute_missing_mask(values: Matrix, scaling: Scaling) -> np.ndarray:
    """Compute the missingness patterns of the incomplete rows.

    Parameters
    ----------
    values : numpy.ndarray or sparse array of shape (row_count, all columns)
        The data, with NaN for missing values. Sparse data have none.
    scaling : Scaling
        It selects the modeled columns.

    Returns
    -------
    numpy.ndarray of shape (tile_height, incomplete_row_count)
        True where a standardized value is missing, as is the latent value of a point mass.
    """
    if not scaling.code_rows and (is_sparse(values) or not count_missing_values(values).any()):
        return np.zeros((scaling.tile_height, 0), bool)
    if scaling.encoded_columns:
        tile_masks = map(np.isnan, _iterate_standardized_chunks(values, scaling))
        return np.hstack([mask[:, mask.any(0)] for mask in tile_masks])
    masks = [
        mask[mask.any(1)]
        for mask in iterate_row_results(_detect_missing_values, values, scaling.column_indices)
    ]
    return np.concatenate(masks).T


def count_missing_inputs(values: Matrix, scaling: Scaling) -> np.ndarray:
    """Count the missing values of each modeled column: (column_count,)."""
    if is_sparse(values) or not values.shape[0]:
        return np.zeros(len(scaling.column_indices), int)
    return count_missing_values(values)[scaling.column_indices]


def _iterate_standardized_chunks(values: Matrix, scaling: Scaling) -> Iterator[np.ndarray]:
    return (scaling.standardize(values[rows]) for rows in split_row_range(*values.shape))


def _detect_missing_values(chunk: Array, column_indices: Array) -> Array:
    return (chunk != chunk)[:, column_indices]


def _rank_missing_patterns(chunk: Array, column_indices: Array) -> Array:
    """Compute a sort key: each row's number of missing values, plus their pattern as a fraction."""
    weights = 1 + 0.5 ** np.arange(1.0, len(column_indices) + 1)
    return (_detect_missing_values(chunk, column_indices) * weights[None]).sum(1)


def expand_columns(modeled_values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Insert zeros for the columns that the model excludes.

    Parameters
    ----------
    modeled_values : numpy.ndarray of shape (row_count, column_count)
        Values of the modeled columns.
    scaling : Scaling
        It gives the indices of those columns.

    Returns
    -------
    numpy.ndarray of shape (row_count, all columns)
        ``modeled_values`` itself, if no column is excluded.
    """
    if len(scaling.column_indices) == len(scaling.names):
        return modeled_values
    values = np.zeros((len(modeled_values), len(scaling.names)), modeled_values.dtype)
    values[:, scaling.column_indices] = modeled_values
    return values


class Dataset:
    """Standardized rows in the engine's order, with the mapping to the user's order.

    Parameters
    ----------
    values : numpy.ndarray or sparse array of shape (row_count, all columns)
        The data, in the user's order and units. They are not copied. A large array is wrapped in a
        ``DeviceMatrix``, and its tiles are built on the device.
    scaling : Scaling
        The standardization, and the selection of the modeled columns.
    device : jax.Device
        Device that holds the tiles, unless the rows are sharded.
    family : ComponentModel, optional
        The family, whose cost per row determines the tile width and the row order.
    order : {"given", "quickest", "shuffled"}, default "given"
        "quickest" puts rows of similar cost in the same tile. "shuffled" also makes each prefix
        from ``compute_subsample_sizes`` a uniform subsample.
    padded_row_count : int, optional
        Use the shapes of this many rows, so that data sets share compiled functions.
    mesh : Mesh, optional
        Devices over which the chains and rows are sharded.
    weights : numpy.ndarray of shape (row_count,), optional
        The number of copies that each row stands for, in the user's order. The default is 1.

    Attributes
    ----------
    row_count, columns : int
        Number of rows, and of modeled columns.
    tiles, width, shards : int
        Number of tiles, of rows per tile, and of row shards.
    order : numpy.ndarray of shape (row_count,) or None
        The user's index of each row in the engine's order. None if the orders are the same.
    weight_summary : dict or None
        How a fit weighted these rows: the entry ``weights`` of its summary.
    known_labels : KnownLabels or None
        The classes that a fit was given for these rows.
    required_rows : numpy.ndarray
        Indices, in the engine's order, of rows that the subsample of every birth move includes.
    """

    required_rows: np.ndarray = np.zeros(0, np.int32)
    known_labels: KnownLabels | None = None
    weight_summary: dict[str, Any] | None = None

    def __init__(
        self,
        values: Matrix,
        scaling: Scaling,
        device: jax.Device,
        family: ComponentModel | None = None,
        order: Literal["given", "quickest", "shuffled"] = "given",
        padded_row_count: int = 0,
        mesh: Mesh | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        values = wrap_large_array(values, device)
        self.values, self.scaling, self.device, self.weights = values, scaling, device, weights
        self.mesh, self.shards = mesh, 1 if mesh is None else mesh.shape[ROW_AXIS]
        self.row_count, self.columns = values.shape[0], len(scaling.column_indices)
        row_cost = self.estimate_row_cost(family.statistic_count) if family else 0
        scratch_size = family.scratch_size if family else 0
        padded_row_count = padded_row_count or self.row_count
        self.width = select_tile_width(padded_row_count, row_cost, scratch_size, device)
        if is_sparse(values):
            # Each tile also has a fixed cost per column, which the cost of its entries should
            # exceed.
            min_width = 1 << (16 * self.columns // self.estimate_row_cost(0)).bit_length()
            self.width = min(
                max(self.width, min(min_width, MIN_SUBSAMPLE_SIZE)),
                round_up_size(padded_row_count, 32),
            )
        self.tiles = round_up_size(-(-padded_row_count // self.width))
        if self.shards > 1:
            # Padding would leave the last devices idle.
            self.width = min(self.width, round_up_size(-(-self.row_count // self.shards)))
            self.tiles = -(-self.row_count // (self.width * self.shards)) * self.shards
        self.order: np.ndarray | None = None
        if order == "shuffled" and is_device_matrix(values):
            self.order = compute_shuffled_order(self.row_count, device)
        elif order == "shuffled" and self.row_count > MAX_UNSHUFFLED_ROWS:
            self.order = np.random.default_rng(0).permutation(
                np.arange(self.row_count, dtype=np.int32)
            )
        if order != "given" and family and (family.has_latent_values or is_sparse(values)):
            self.order = self._sort_by_row_cost()
        self._rows: Rows | None = None
        self._sharded_rows: Rows | None = None

    def estimate_row_cost(self, statistic_count: int) -> int:
        """Estimate the multiply-adds per row and component, for ``statistic_count`` statistics."""
        return (
            4 * self.values.nnz // self.row_count + 1 if is_sparse(self.values) else statistic_count
        )

    def _sort_by_row_cost(self) -> np.ndarray:
        """Compute a row order in which the rows of each tile have similar costs.

        The cost of a tile is that of its row with the most sparse entries or missing values. Rows
        are sorted between consecutive subsample sizes, and then whole tiles are shuffled to balance
        the load of the workers.
        """
        order = (
            np.arange(self.row_count, dtype=np.int32) if self.order is None else self.order.copy()
        )
        if is_sparse(self.values):
            cost = np.diff(self.values.indptr)
        elif self.scaling.code_rows:
            [real_columns] = np.nonzero(np.array(self.scaling.supports) == "real")
            chunks = _iterate_standardized_chunks(self.values, self.scaling)
            cost = np.concatenate([_rank_missing_patterns(x.T, real_columns) for x in chunks])
        else:
            latent_columns = self.scaling.column_indices[
                np.isin(self.scaling.supports, ["real", "count"])
            ]
            cost = map_rows(_rank_missing_patterns, self.values, latent_columns)
        for start, end in pairwise([0, *compute_subsample_sizes(self.row_count)]):
            segment = order[start:end]
            segment[:] = segment[np.argsort(cost[segment], kind="stable")]
            full_tiles = segment[: len(segment) // self.width * self.width].reshape(-1, self.width)
            np.random.default_rng(0).shuffle(full_tiles)
        return order

    def __getstate__(self) -> dict[str, Any]:
        """Omit the devices, which cannot be pickled. scikit-learn pickles its estimators."""
        unpicklable = dict.fromkeys(["device", "mesh", "_sharded_rows"])
        return vars(self) | unpicklable | {"_rows": jax.tree.map(np.asarray, self._rows)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=find_device(None))

    def take_rows(self, row_indices: np.ndarray | slice) -> np.ndarray:
        """Standardize selected rows of ``values``.

        Parameters
        ----------
        row_indices : numpy.ndarray or slice
            Indices in the engine's order.

        Returns
        -------
        numpy.ndarray of shape (column_count, selected_count)
            The standardized rows, transposed.
        """
        return self.scaling.standardize(
            self.values[row_indices] if self.order is None else self.values[self.order[row_indices]]
        )

    def take_weights(self, row_indices: np.ndarray | slice) -> np.ndarray | float:
        """Get the weights of the rows at ``row_indices`` in the engine's order; 1 if unweighted."""
        if self.weights is None:
            return 1.0
        return self.weights[row_indices if self.order is None else self.order[row_indices]]

    @cached_property
    def mean_weight(self) -> float:
        """The mean weight of a row."""
        return 1.0 if self.weights is None else float(self.weights.mean())

    def get_rows(self, dtype: DTypeLike | None = None) -> Rows:
        """Get the tiled rows. They are built on demand, and cached in one dtype at a time.

        Parameters
        ----------
        dtype : dtype, optional
            Type of the tiles. The default is the last one requested.

        Returns
        -------
        Rows
            On ``device``, or on the host if the rows are sharded, because they may then exceed the
            memory of one device.
        """
        if self._rows is None or (dtype is not None and self._rows.tiles.dtype != dtype):
            self._rows = self._sharded_rows = None
            dtype = np.float64 if dtype is None else dtype
            arrays = (
                self._build_tiles(dtype),
                self._build_sparse_entries(dtype),
                self._build_weight_tiles(dtype),
            )
            if self.shards == 1:
                with use_engine_settings(self.device):
                    arrays = jax.device_put(arrays, self.device, may_alias=True)
            self._rows = Rows(arrays[0], np.int32(self.row_count), entries=arrays[1])
            self._rows = self._rows._replace(
                row_pass=select_row_pass(self.device), weights=arrays[2]
            )
        return self._rows

    def get_device_rows(self, dtype: DTypeLike | None = None) -> Rows:
        """Get the result of ``get_rows``, sharded over the mesh if there is one."""
        rows = self.get_rows(dtype)
        if self.mesh is not None and self._sharded_rows is None:
            with use_engine_settings(self.device):
                self._sharded_rows = devices.shard_arrays(rows, self.mesh, devices.ROWS_SPEC)
        return self._sharded_rows or rows

    def _build_weight_tiles(self, dtype: DTypeLike) -> np.ndarray | None:
        if self.weights is None:
            return None
        weights = np.zeros(self.tiles * self.width, dtype)
        weights[: self.row_count] = self.to_engine_order(self.weights)
        return weights.reshape(self.tiles, self.width)

    def _build_sparse_entries(self, dtype: DTypeLike) -> sparse.SparseEntries | None:
        if not is_sparse(self.values):
            return None
        arrays = self.values.indices.astype(np.int32), self.values.data.astype(dtype)
        return sparse.SparseEntries(
            *(resize_axis(array, round_up_size(len(array)), 0) for array in arrays)
        )

    def _build_tile_values(self, row_range: slice) -> np.ndarray:
        """Build the standardized values of ``row_range``, or its pointers if it is sparse."""
        if not is_sparse(self.values):
            return self.take_rows(row_range)
        row_indices = (
            np.arange(row_range.start, row_range.stop)
            if self.order is None
            else self.order[row_range]
        )
        return sparse.build_pointers(
            self.values.indptr[row_indices], self.values.indptr[row_indices + 1]
        )

    def _build_tiles(self, dtype: DTypeLike) -> Array:
        """Build the array of shape (tile_count, column_count, width)."""
        if not is_device_matrix(self.values):
            return self._build_host_tiles(dtype)
        if self.shards > 1 or self.scaling.encoded_columns:
            self.values.release_device_copy()
            return self._build_host_tiles(dtype)
        shape = self.tiles, self.width
        tiles = build_device_tiles(self.values, self.scaling, self.order, *shape, dtype)
        self.values.release_device_copy()
        return tiles

    def _build_host_tiles(self, dtype: DTypeLike) -> np.ndarray:
        """Build the tiles in an aligned host array."""
        height = sparse.POINTER_COUNT if is_sparse(self.values) else self.scaling.tile_height
        shape = (self.tiles, height, self.width)
        byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        buffer = np.zeros(byte_count + ALIGNMENT_BYTES, np.uint8)
        tiles = (
            buffer[-buffer.ctypes.data % ALIGNMENT_BYTES :][:byte_count].view(dtype).reshape(shape)
        )
        for row_range in split_row_range(self.row_count, height, self.width):
            block, first_tile = self._build_tile_values(row_range), row_range.start // self.width
            full_count, remainder = divmod(block.shape[1], self.width)
            full_tiles = block[:, : full_count * self.width].reshape(height, full_count, self.width)
            tiles[first_tile : first_tile + full_count] = full_tiles.swapaxes(0, 1)
            if remainder:
                # Padding repeats a row, because zero may be outside the family's support.
                last_rows = block[:, -remainder:]
                tiles[first_tile + full_count] = np.pad(
                    last_rows, [(0, 0), (0, self.width - remainder)], "edge"
                )
        return tiles

    def split_rows(self, rows: Rows, work_per_row: float) -> list[Rows]:
        """Divide rows among as many workers as have enough work to justify a thread.

        Parameters
        ----------
        rows : Rows
            Tiles of this data set.
        work_per_row : float
            Multiply-adds per row.

        Returns
        -------
        list of Rows
            Consecutive ranges of tiles, which share the arrays of ``rows``.
        """
        row_count = int(rows.row_count)
        tile_count = -(-row_count // self.width)
        worker_count = int(
            np.clip(row_count * work_per_row // 4e6, 1, min(count_workers(self.device), tile_count))
        )
        boundaries = np.linspace(0, tile_count, worker_count + 1).astype(np.int32)
        return [
            rows._replace(
                first_tile=first_tile,
                row_count=np.int32(min(int(end_tile) * self.width, row_count)),
            )
            for first_tile, end_tile in pairwise(boundaries)
        ]

    @cached_property
    def _inverse_order(self) -> np.ndarray:
        inverse_order = np.empty(self.row_count, np.int32)
        inverse_order[self.order] = np.arange(self.row_count, dtype=np.int32)
        return inverse_order

    def take_fitted_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Read rows from the tiles, because the user's array may have changed since the fit.

        Parameters
        ----------
        row_indices : numpy.ndarray of shape (selected_count,)
            Indices in the user's order.

        Returns
        -------
        numpy.ndarray of shape (column_count, selected_count)
            The standardized rows in float64, or a sparse array for sparse data.
        """
        if is_sparse(self.values):
            return self.values[row_indices].T
        engine_indices = row_indices if self.order is None else self._inverse_order[row_indices]
        tile_index, row_offset = np.divmod(engine_indices, self.width)
        tiles = self.get_rows().tiles
        if is_device_matrix(self.values) and isinstance(tiles, jax.Array):
            return fetch_tile_rows(tiles, engine_indices, self.device).T.astype(np.float64)
        return np.asarray(tiles)[tile_index, :, row_offset].T.astype(np.float64)

    @cached_property
    def observed(self) -> np.ndarray:
        """The fitted data of shape (row_count, column_count), in the user's order and units.

        Dense data are copied from the user's array. Values that have changed there since the fit
        are restored from the tiles.
        """
        if is_sparse(self.values):
            return self.values
        if self._rows is None:
            return np.asarray(self.values[:, self.scaling.column_indices])
        observed = np.empty((self.row_count, self.columns))
        for row_range in split_row_range(self.row_count, self.columns):
            observed[row_range] = self.values[row_range].take(self.scaling.column_indices, 1)
            fitted = self.take_fitted_rows(np.arange(row_range.start, row_range.stop)).T
            with np.errstate(over="ignore"):
                current = self.scaling.standardize(self.values[row_range]).T.astype(
                    self._rows.tiles.dtype
                )
            # A device may round the standardization differently.
            tolerance = 2 * np.finfo(current.dtype).eps
            if (changed := ~np.isclose(current, fitted, tolerance, 0, equal_nan=True)).any():
                for column, code_row in self.scaling.code_rows.items():
                    changed[:, column] |= changed[:, code_row]
                changed = changed[:, : self.columns]
                observed[row_range][changed] = self.scaling.decode(fitted)[changed]
        return observed

    def to_user_order(self, labels: np.ndarray) -> np.ndarray:
        """Permute labels from the engine's order to the user's order, in place.

        Parameters
        ----------
        labels : numpy.ndarray of shape (draw_count, padded_row_count)
            Labels in the engine's order.

        Returns
        -------
        numpy.ndarray of shape (draw_count, row_count)
            A view of ``labels`` without the padding.
        """
        labels = labels[:, : self.row_count]
        if self.order is not None:
            for draw in labels:
                draw[self.order] = draw.copy()
        return labels

    def to_engine_order(self, per_row: np.ndarray) -> np.ndarray:
        """Permute the last axis of ``per_row`` from the user's order to the engine's order."""
        return per_row if self.order is None else per_row.take(self.order, -1)
