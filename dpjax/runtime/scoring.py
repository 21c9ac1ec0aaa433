"""Runs the scoring passes in worker threads, on chunks of equal shape."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dpjax.data.table import Matrix, is_device_matrix, is_sparse
from dpjax.families.base import ComponentModel
from dpjax.kernels.row_pass import scoring
from dpjax.kernels.row_pass.rows import Model, Rows
from dpjax.kernels.row_pass.scoring import BlockedMixture
from dpjax.kernels.vi import cavi
from dpjax.numerics.backend import Array, cast_floats, resize_axis
from dpjax.numerics.streams import derive_key_data
from dpjax.runtime.capacity import select_capacity
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset, compute_missing_mask
from dpjax.runtime.device_matrix import ACCELERATOR_CHUNK_VALUES, slice_rows, wrap_large_array
from dpjax.runtime.grouped_dataset import GroupedDataset
from dpjax.runtime.threads import count_workers, map_in_threads

# The branch of the seed from which the keys of sampled partitions are derived.
PARTITION_KEYS = 2
# The maximum number of input and output values of one chunk.
CHUNK_VALUES = 1 << 22
# Below this many multiply-adds, the extra cost of float64 is negligible.
MAX_FLOAT64_OPERATIONS = 1e8
# Larger standardized values could overflow float32 once they are squared and scaled.
MAX_FLOAT32_MAGNITUDE = 1e6

score_tiles = compile_function(3, 4)(scoring.score_tiles)
sample_labels = compile_function(4)(scoring.sample_labels)


def sample_partitions(
    model: Model,
    data: Dataset,
    state: cavi.VariationalState,
    draw_count: int,
    seed: int,
    stream_index: int = 0,
) -> np.ndarray:
    """Sample partitions of the rows from the variational distribution q(z).

    Parameters
    ----------
    model : Model
        The prior and the family.
    data : Dataset
        The fitted rows.
    state : VariationalState
        The fitted state, on the host.
    draw_count : int
        Number of partitions.
    seed, stream_index : int
        Together they determine the random key.

    Returns
    -------
    numpy.ndarray of shape (draw_count, row_count)
        Component indices, with the rows in the engine's order.
    """
    dtype = np.uint8 if select_capacity(len(state.stats)) <= 256 else np.int16
    partitions = np.empty((draw_count, data.tiles, data.width), dtype)

    def store_block(first_row: int, labels: jax.Array) -> None:
        block = partitions[:, first_row // data.width :][:, : len(labels)]
        block[:] = jax.device_get(labels)[: block.shape[1]].swapaxes(0, 1)

    map_label_blocks(model, data, state, draw_count, seed, stream_index, store_block)
    return partitions.reshape(draw_count, -1)[:, : data.row_count]


def map_label_blocks[Result](
    model: Model,
    data: Dataset,
    state: cavi.VariationalState,
    draw_count: int,
    seed: int,
    stream_index: int,
    process_block: Callable[[int, jax.Array], Result],
) -> list[Result]:
    """Sample the partitions of ``sample_partitions`` in blocks of tiles, and process each block.

    ``process_block`` takes the index of the block's first row, and its labels of shape
    (block_tile_count, draw_count, width) on the device.
    """
    capacity = select_capacity(len(state.stats))
    natural_parameters = cavi.compute_logit_coefficients(
        state._replace(stats=resize_axis(state.stats, capacity, 0)), model
    )
    key_data = derive_key_data(seed, PARTITION_KEYS, stream_index)
    rows, worker_count = data.get_rows(), count_workers(data.device)
    label_count = CHUNK_VALUES if data.device.platform == "cpu" else ACCELERATOR_CHUNK_VALUES
    block_size = int(
        np.clip(label_count // (draw_count * data.width), 1, -(-data.tiles // worker_count))
    )

    def slice_tiles(array: Array, first_tile: int) -> Array:
        if is_device_matrix(data.values) and isinstance(array, jax.Array):
            return slice_rows(array, np.int32(first_tile), block_size)
        return resize_axis(np.asarray(array)[first_tile:], block_size, 0)

    def sample_block(first_tile: int) -> Result:
        first_row = first_tile * data.width
        block_rows = rows._replace(
            tiles=slice_tiles(rows.tiles, first_tile),
            row_count=np.int32(min(block_size * data.width, data.row_count - first_row)),
            shard=np.int32(first_tile // block_size),
            weights=None,
        )
        labels = sample_labels(key_data, model.family, block_rows, natural_parameters, draw_count)
        return process_block(first_row, labels)

    return map_in_threads(
        data.device, sample_block, range(0, -(-data.row_count // data.width), block_size)
    )


def evaluate_in_chunks(
    values: Matrix,
    family: ComponentModel,
    fitted: Dataset,
    output_count: int,
    component_count: int,
    allow_float32: bool,
    evaluate: Callable[[ComponentModel, Rows, int], np.ndarray],
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Evaluate a function of new rows in chunks, and concatenate its results.

    Parameters
    ----------
    values : numpy.ndarray or sparse array of shape (row_count, all columns)
        The new rows, in the user's units.
    family : ComponentModel
        The fitted family.
    fitted : Dataset
        The fitted data, whose scaling and device are used.
    output_count : int
        Values that ``evaluate`` holds per row, which limits the chunk size.
    component_count : int
        Components that ``evaluate`` scores per row, which determines its cost.
    allow_float32 : bool
        Whether float32 is accurate enough for these components.
    evaluate : callable
        ``evaluate(family, rows, row_count)`` returns an array whose first axis is the rows.
    groups : numpy.ndarray of shape (row_count,), optional
        Group index of each row.

    Returns
    -------
    numpy.ndarray of shape (row_count, ...)
        The results, in the order of ``values``.
    """
    values = wrap_large_array(values, fitted.device)
    worker_count, row_count = count_workers(fitted.device), values.shape[0]
    family = family.configure_missing_values(compute_missing_mask(values, fitted.scaling))
    is_cheap = (
        row_count * component_count * (fitted.estimate_row_cost(family.statistic_count) + 32)
        < MAX_FLOAT64_OPERATIONS
    )
    is_on_accelerator = is_device_matrix(values) and fitted.device.platform != "cpu"
    chunk_size = max(
        (ACCELERATOR_CHUNK_VALUES if is_on_accelerator else CHUNK_VALUES)
        // (output_count + (0 if is_sparse(values) else values.shape[1])),
        512,
    )
    chunk_size = min(chunk_size, row_count if is_cheap else -(-row_count // worker_count))
    use_float32 = allow_float32 and not is_cheap

    def evaluate_chunk(start: int) -> np.ndarray:
        stop = start + chunk_size
        chunk = values.select_rows(start, stop) if is_device_matrix(values) else values[start:stop]
        data = Dataset(chunk, fitted.scaling, fitted.device, family, "quickest", chunk_size)
        if groups is not None:
            data = GroupedDataset(data, groups[start:stop])
        with np.errstate(over="ignore"):
            rows = data.get_rows(np.float32 if use_float32 else np.float64)
        if use_float32 and _exceeds_float32_range(rows.tiles, is_device_matrix(chunk)):
            rows = data.get_rows(np.float64)
        result = evaluate(family, rows, data.row_count)
        return result if data.order is None else result[np.argsort(data.order)]

    return np.concatenate(
        map_in_threads(fitted.device, evaluate_chunk, range(0, row_count, chunk_size))
    )


def _has_large_value(tiles: Any) -> Any:
    return (abs(tiles) > MAX_FLOAT32_MAGNITUDE).any()


_has_large_device_value = compile_function()(_has_large_value)


def _exceeds_float32_range(tiles: Array, use_device: bool) -> bool:
    if use_device:
        return bool(jax.device_get(_has_large_device_value(tiles)))
    return bool(_has_large_value(np.asarray(tiles)))


def score_rows(
    family: ComponentModel,
    rows: Rows,
    row_count: int,
    mixture: BlockedMixture,
    output: str,
    cluster_count: int = 0,
) -> np.ndarray:
    """Score rows under a fixed mixture.

    Parameters
    ----------
    family, rows, mixture, output, cluster_count
        As in ``kernels.row_pass.scoring.score_tiles``.
    row_count : int
        Number of rows, without the padding.

    Returns
    -------
    numpy.ndarray of shape (row_count, ...)
        The requested ``output`` for each row.
    """
    mixture = cast_floats(mixture, rows.tiles.dtype)
    tiled = np.moveaxis(
        np.asarray(score_tiles(family, rows, mixture, output, cluster_count)), -1, 1
    )
    return tiled.reshape(-1, *tiled.shape[2:])[:row_count]
