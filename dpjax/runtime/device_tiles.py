"""Standardizes, shuffles and tiles a ``DeviceMatrix`` in compiled code.

Each row is scattered to its position in a row-major buffer, which costs one cache miss per row
instead of one per value. Each tile is then transposed in place. Only one buffer exists at a time.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dpjax.data.scaling import Scaling
from dpjax.kernels.row_pass.rows import Rows, gather_rows
from dpjax.numerics.backend import Array, resize_axis, round_up_size, take_unchecked
from dpjax.numerics.permutation import create_round_keys, permute_indices
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.device_matrix import Chunk, DeviceMatrix, fetch_in_batches
from dpjax.runtime.threads import use_engine_settings

_permute_indices = compile_function(0)(permute_indices)


def build_device_tiles(
    matrix: DeviceMatrix,
    scaling: Scaling,
    order: np.ndarray | None,
    tile_count: int,
    width: int,
    dtype: DTypeLike,
) -> jax.Array:
    """Build the tiles of ``Rows`` on the device of ``matrix``.

    Parameters
    ----------
    matrix : DeviceMatrix of shape (row_count, all columns)
        The data, in the user's order and units.
    scaling : Scaling
        The standardization, and the selection of the modeled columns.
    order : numpy.ndarray of shape (row_count,) or None
        The user's index of each row of the tiles. None keeps the user's order.
    tile_count, width : int
        The number of tiles, and of rows per tile.
    dtype : dtype
        The type of the tiles.

    Returns
    -------
    jax.Array of shape (tile_count, column_count, width)
        The last row is repeated to the end of its tile, and later tiles are zero.
    """
    if len(scaling.column_indices) < matrix.shape[1]:
        matrix = matrix[:, scaling.column_indices]
    row_count, shape = np.int32(len(matrix)), (tile_count, matrix.shape[1], width)
    padded_order = None if order is None else resize_axis(order, tile_count * width, 0)
    with use_engine_settings(matrix.device):
        buffer, positions = _allocate_buffer(shape, np.dtype(dtype).name, padded_order, row_count)
        for chunk in matrix.iterate_chunks():
            buffer = _scatter_chunk(buffer, chunk, positions, scaling.center, scaling.scale)
            if isinstance(chunk.block, np.ndarray) or matrix.device.platform == "cpu":
                # Otherwise the queue of pending calls would hold a copy of every chunk.
                jax.block_until_ready(buffer)
        return jax.device_put(_transpose_tiles(buffer, row_count), matrix.device)


def compute_shuffled_order(row_count: int, device: jax.Device) -> np.ndarray:
    """Compute a fixed pseudorandom permutation of ``range(row_count)`` on ``device``."""
    with use_engine_settings(device):
        order = _permute_indices(
            round_up_size(row_count), np.int32(row_count), create_round_keys(row_count)
        )
    return jax.device_get(order)[:row_count]


def fetch_tile_rows(tiles: jax.Array, row_indices: np.ndarray, device: jax.Device) -> np.ndarray:
    """Fetch only the rows at ``row_indices`` from ``tiles``: (len(row_indices), column_count)."""
    return fetch_in_batches(_take_tile_rows, tiles, row_indices, device)


@compile_function()
def _take_tile_rows(tiles: Array, row_indices: jax.Array) -> Array:
    return gather_rows(Rows(tiles, 0), row_indices).T


def invert_order(padded_order: Array, row_count: Array) -> jax.Array:
    """Invert the permutation in the first ``row_count`` entries of ``padded_order``."""
    indices = jnp.arange(len(padded_order), dtype=jnp.int32)
    targets = jnp.where(indices < row_count, padded_order, indices)
    return (
        jnp.zeros_like(indices)
        .at[targets]
        .set(indices, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False)
    )


@compile_function(0, 1)
def _allocate_buffer(
    shape: tuple[int, int, int], dtype: str, padded_order: Array | None, row_count: Array
) -> tuple[jax.Array, jax.Array | None]:
    positions = None if padded_order is None else invert_order(padded_order, row_count)
    return jnp.zeros(shape, dtype), positions


@compile_function(donate_argnums=(0,))
def _scatter_chunk(
    buffer: jax.Array, chunk: Chunk, positions: Array | None, center: Array, scale: Array
) -> jax.Array:
    rows = buffer.reshape(-1, buffer.shape[1])
    offsets = jnp.arange(len(chunk.block), dtype=jnp.int32)
    targets: Array = jnp.minimum(chunk.first_row + offsets, len(rows) - 1)
    targets = targets if positions is None else take_unchecked(positions, targets)
    targets = jnp.where(chunk.valid, targets, len(rows) + offsets)
    values = ((chunk.read_values() - center[None]) / scale[None]).astype(buffer.dtype)
    rows = rows.at[targets].set(
        values, unique_indices=True, mode="drop", wrap_negative_indices=False
    )
    return rows.reshape(buffer.shape)


@compile_function(donate_argnums=(0,))
def _transpose_tiles(buffer: jax.Array, row_count: Array) -> jax.Array:
    _, column_count, width = buffer.shape
    offsets = jnp.arange(width, dtype=jnp.int32)

    def transpose_tile(tile_index: jax.Array, tiles: jax.Array) -> jax.Array:
        rows = jax.lax.dynamic_index_in_dim(tiles, tile_index, 0).reshape(width, column_count)
        # Padding repeats a row, because zero may be outside the family's support.
        rows = take_unchecked(rows, jnp.minimum(offsets, row_count - 1 - tile_index * width))
        return jax.lax.dynamic_update_index_in_dim(tiles, rows.T, tile_index, 0)

    return jax.lax.fori_loop(
        np.int32(0), (row_count + (width - 1)) // width, transpose_tile, buffer
    )
