"""Variational partitions of a large table, compressed on the device.

Rows that have the same component in every draw form a pattern. Summaries of the partitions need
only the distinct patterns and their sizes, so no array of draws per row reaches the host.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.kernels.row_pass.constants import MAX_CAPACITY
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi
from dpjax.numerics.backend import Array, resize_axis, take_unchecked
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.device_tiles import invert_order
from dpjax.runtime.scoring import map_label_blocks
from dpjax.runtime.threads import find_device, use_engine_settings

# The patterns of a block of rows are fetched in pages of this fraction of its rows.
PAGES_PER_BLOCK = 32
MIN_LOOKUP_SIZE = 1 << 16


@dataclass(frozen=True)
class RowPatterns:
    """Partitions of the rows, with one column for each pattern.

    Attributes
    ----------
    draws : numpy.ndarray of shape (draw_count, pattern_count)
        Component index of each pattern in each draw. A pattern may occur more than once.
    sizes : numpy.ndarray of shape (pattern_count,)
        Number of rows of each pattern.
    representative_rows : numpy.ndarray of shape (pattern_count,)
        The user's index of one row of each pattern.
    pattern_indices : array of shape (padded_row_count,)
        The pattern of each row, in the user's order, on the device.
    """

    draws: np.ndarray
    sizes: np.ndarray
    representative_rows: np.ndarray
    pattern_indices: Array

    def expand_values(self, values: np.ndarray) -> np.ndarray:
        """Give each row the value of its pattern: (pattern_count,) to (row_count,)."""
        lookup = resize_axis(values, max(1 << (len(values) - 1).bit_length(), MIN_LOOKUP_SIZE), 0)
        device = self.pattern_indices.device
        with use_engine_settings(find_device(device)):
            per_row = jax.device_get(_look_up_values(lookup, self.pattern_indices))
        return per_row[: self.sizes.sum()].copy()  # The fetched array is read-only.


class _BlockPatterns(NamedTuple):
    """The patterns of one block of rows. Every array has one entry per row."""

    pattern_indices: jax.Array
    representative_rows: jax.Array  # of each pattern, followed by zeros
    sizes: jax.Array  # likewise


def sample_patterns(
    model: Model, data: Dataset, state: cavi.VariationalState, draw_count: int, seed: int
) -> RowPatterns:
    """Compress the partitions of ``scoring.sample_partitions``, whose parameters these are."""

    def compress_block(first_row: int, labels: jax.Array) -> tuple[jax.Array, list[np.ndarray]]:
        block_row_count = labels.size // draw_count
        row_count = np.int32(min(block_row_count, data.row_count - first_row))
        block, device_count = _find_patterns(labels, row_count)
        pattern_count = int(jax.device_get(device_count))
        page_size = max(block_row_count // PAGES_PER_BLOCK, 1)
        pages = [
            _read_page(labels, block, np.int32(start), page_size)
            for start in range(0, pattern_count, page_size)
        ]
        draws, sizes, rows = (
            np.concatenate(parts)[:pattern_count]
            for parts in zip(*jax.device_get(pages), strict=True)
        )
        return block.pattern_indices, [draws, sizes, rows + first_row]

    blocks = map_label_blocks(model, data, state, draw_count, seed, 0, compress_block)
    block_indices, host_arrays = zip(*blocks, strict=True)
    draws, sizes, rows = map(np.concatenate, zip(*host_arrays, strict=True))
    offsets = np.cumsum([0, *(len(arrays[0]) for arrays in host_arrays[:-1])], dtype=np.int32)
    order = None if data.order is None else resize_axis(data.order, data.tiles * data.width, 0)
    # Zero blocks stand for the padding tiles, so that similar row counts share the function.
    padding_count = -(-data.tiles * data.width // len(block_indices[0])) - len(blocks)
    with use_engine_settings(data.device):
        pattern_indices = _join_blocks(
            block_indices + block_indices[:1] * padding_count,
            resize_axis(offsets, len(blocks) + padding_count, 0),
            order,
            np.int32(data.row_count),
        )
    user_rows = rows if data.order is None else data.order[rows]
    return RowPatterns(draws.T.copy(), sizes.astype(np.intp), user_rows, pattern_indices)


@compile_function()
def _find_patterns(labels: Array, row_count: Array) -> tuple[_BlockPatterns, jax.Array]:
    """Group the rows of ``labels`` (tile_count, draw_count, width) through a hash table.

    A row whose slot holds a different pattern becomes a pattern by itself. Rows with one component
    in all draws are the most frequent patterns, so they have reserved slots.
    """
    draw_count, size = labels.shape[1], labels.size // labels.shape[1]
    multipliers = np.random.default_rng(0).integers(2**32, size=(2, draw_count), dtype=np.uint32)
    draws = [labels[:, index].ravel().astype(jnp.uint32) for index in range(draw_count)]
    slot_hash, check_hash = (
        jnp.asarray(sum(draw * multiplier for draw, multiplier in zip(draws, row, strict=True)))
        for row in multipliers
    )
    is_certain = jnp.all(jnp.stack([draw == draws[0] for draw in draws]), 0)
    slot_bits = size.bit_length()
    slots = jnp.where(is_certain, draws[0], MAX_CAPACITY + (slot_hash >> (32 - slot_bits)))
    slots, rows = slots.astype(jnp.int32), jnp.arange(size, dtype=jnp.int32)
    table = jnp.full(MAX_CAPACITY + (1 << slot_bits), size, jnp.int32).at[slots].min(rows)
    first = take_unchecked(table, slots)
    is_equal = (take_unchecked(slot_hash, first) == slot_hash) & (
        take_unchecked(check_hash, first) == check_hash
    )
    representative, is_valid = jnp.where(is_equal, first, rows), rows < row_count
    is_representative = (representative == rows) & is_valid
    ends = jnp.cumsum(is_representative, dtype=jnp.int32)
    pattern_indices, zeros = take_unchecked(ends, representative) - 1, jnp.zeros_like(rows)
    block = _BlockPatterns(
        pattern_indices,
        zeros.at[jnp.where(is_representative, pattern_indices, size)].set(rows, mode="drop"),
        zeros.at[jnp.where(is_valid, pattern_indices, size)].add(1, mode="drop"),
    )
    return block, ends[-1]


@compile_function(3)
def _read_page(
    labels: Array, block: _BlockPatterns, start: Array, page_size: int
) -> tuple[Array, Array, Array]:
    """Read the draws (page_size, draw_count), the size and a row of the patterns from ``start``."""
    indices = jnp.minimum(start + jnp.arange(page_size, dtype=jnp.int32), len(block.sizes) - 1)
    rows = take_unchecked(block.representative_rows, indices)
    tile_indices, row_offsets = jnp.divmod(rows, labels.shape[2])
    draws = take_unchecked(labels, (tile_indices, slice(None), row_offsets))
    return draws, take_unchecked(block.sizes, indices), rows


@compile_function()
def _join_blocks(
    blocks: tuple[Array, ...], offsets: Array, padded_order: Array | None, row_count: Array
) -> Array:
    """Number the patterns of all blocks consecutively, and restore the user's row order."""
    joined = (jnp.stack(blocks) + offsets[:, None]).ravel()
    if padded_order is None:
        return joined
    return take_unchecked(joined, invert_order(padded_order, row_count))


@compile_function()
def _look_up_values(lookup: Array, indices: Array) -> jax.Array:
    return jnp.take(lookup, indices, mode="clip")
