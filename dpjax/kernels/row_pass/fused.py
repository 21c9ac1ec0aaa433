"""The fused row pass: logits, responsibilities or labels, and statistics in one GPU kernel.

This module scales and splits the kernel's operands, and decides for each pass whether float16
halves are accurate enough. Where they are not, the plain pass runs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.base import ComponentModel, StatisticFactors
from dpjax.kernels.row_pass import hopper_kernel
from dpjax.kernels.row_pass.hopper_kernel import CHUNK_SIZE, EXCLUDED_LOGIT, OPERAND_EXPONENT
from dpjax.kernels.row_pass.rows import FusedPass, RowPass, Rows, Tile, reduce_tiles
from dpjax.numerics.backend import Array, reduce_batch_max, resize_axis
from dpjax.numerics.precision import SCORE_ERROR, is_precise

# Limits set by Hopper's registers and shared memory.
MAX_CHUNK_COUNT, MAX_CAPACITY, MAX_SHARED_MEMORY_BYTES = 3, 128, 226 * 1024
# The rounding error of a logit, as a multiple of the plain float32 pass's: operands have 22 bits
# and not 24, and tensor cores truncate as they accumulate.
ERROR_RATIO = 16
# The spacing of float16's subnormal numbers, relative to the largest operand.
UNDERFLOW_ERROR = 2.0 ** -(24 + OPERAND_EXPONENT)


@jax.tree_util.register_static
@dataclass(frozen=True)
class FusedRowPass(RowPass):
    """Runs a pass in one kernel on a Hopper GPU, where the kernel supports it.

    Parameters
    ----------
    multiprocessor_count : int
        Streaming multiprocessors of the device.
    interpret : bool
        Whether to simulate the kernel on the CPU, which is slow and only for checking it.
    """

    multiprocessor_count: int
    interpret: bool = False

    def dispatch[Result](
        self,
        family: ComponentModel,
        rows: Rows,
        natural_parameters: Array,
        stats: Array,
        run_fused: Callable[[FusedPass], Result],
        run_plain: Callable[[], Result],
        needs_plain: Array | bool = False,
    ) -> Result:
        factors = family.statistic_factors
        if factors is None or rows.tiles.dtype != jnp.float32 or rows.weights is not None:
            return run_plain()
        shape = _compute_padded_shape(factors, len(natural_parameters))
        if (
            shape.chunk_count > MAX_CHUNK_COUNT
            or shape.capacity > MAX_CAPACITY
            or hopper_kernel.compute_shared_memory_bytes(*shape) > MAX_SHARED_MEMORY_BYTES
        ):
            return run_plain()

        natural_parameters = jnp.asarray(natural_parameters)
        bounds = _compute_factor_bounds(factors, rows)
        statistic_bounds = bounds[factors.left] * bounds[factors.right]
        largest_terms = natural_parameters[:, 1:] * statistic_bounds[None, 1:]
        # An empty component can lie far from all rows, where only its relative error matters.
        tolerance = SCORE_ERROR / 2 + abs(natural_parameters[:, 0]) * 2.0**-24
        accurate = (abs(largest_terms).sum(1) * UNDERFLOW_ERROR < tolerance).all()
        accurate &= is_precise(ERROR_RATIO * natural_parameters, stats, jnp.float32)
        prepared = _HopperPass(self, factors, shape, rows, natural_parameters, bounds)
        return jax.lax.cond(
            reduce_batch_max(jnp.asarray(needs_plain | ~accurate)),
            run_plain,
            lambda: run_fused(prepared),
        )


class _PaddedShape(NamedTuple):
    chunk_count: int
    half_count: int
    capacity: int


class _HopperPass(NamedTuple):
    """A ``FusedPass``; ``bounds`` are powers of two above the factors."""

    row_pass: FusedRowPass
    factors: StatisticFactors
    shape: _PaddedShape
    rows: Rows
    natural_parameters: jax.Array
    bounds: jax.Array

    def accumulate_responsibilities(self) -> tuple[jax.Array, jax.Array]:
        process_tile = self._build_tile_function(jnp.zeros(len(self.natural_parameters)))

        def add_tile(carry: tuple[jax.Array, jax.Array], tile: Tile) -> tuple[jax.Array, jax.Array]:
            stats, bits = process_tile(tile, None)
            return carry[0] + stats, carry[1] + jnp.where(tile.valid, bits, 0).sum(dtype=float)

        stats, bits = reduce_tiles(
            self.rows, add_tile, (jnp.zeros(self.natural_parameters.shape), jnp.zeros(()))
        )
        return stats, bits * math.log(2)

    def sample_assignments(
        self,
        labels: Array,
        log_thresholds: Array,
        draw_slices: Callable[[Tile, jax.Array], tuple[jax.Array, jax.Array]],
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        process_tile = self._build_tile_function(jnp.asarray(log_thresholds))

        def add_tile(carry: tuple[jax.Array, ...], tile: Tile) -> tuple[jax.Array, ...]:
            row_terms = jnp.stack(draw_slices(tile, tile.get_slice(labels).astype(jnp.int32)))
            stats, drawn = process_tile(tile, row_terms)
            drawn = jnp.where(tile.valid, drawn, 0)
            return (
                tile.set_slice(carry[0], drawn),
                carry[1] + stats,
                jnp.minimum(carry[2], row_terms[0].min()),
            )

        stats = jnp.zeros(self.natural_parameters.shape)
        initial: tuple[jax.Array, ...] = jnp.asarray(labels), stats, jnp.float32(jnp.inf)
        new_labels, stats, min_log_slice = reduce_tiles(self.rows, add_tile, initial)
        return new_labels, stats, min_log_slice

    def _build_tile_function(
        self, log_thresholds: jax.Array
    ) -> Callable[[Tile, jax.Array | None], tuple[jax.Array, jax.Array]]:
        """Build the function from a tile and its row terms to its statistics and row values."""
        (capacity, statistic_count), shape = self.natural_parameters.shape, self.shape
        width, block_size = self.rows.width, shape.chunk_count * CHUNK_SIZE
        row_block_count = -(-width // block_size)
        resident_blocks = MAX_CHUNK_COUNT // shape.chunk_count * self.row_pass.multiprocessor_count
        block_count = min(row_block_count, resident_blocks)

        factor_units = self.bounds * 2.0 ** -(OPERAND_EXPONENT // 2)
        units = factor_units[self.factors.left] * factor_units[self.factors.right]
        parameters, component_terms = _scale_parameters(
            self.natural_parameters * units[None],
            self.natural_parameters[:, 0],
            log_thresholds,
            shape,
        )
        selectors = _build_selectors(self.factors, shape)
        multipliers = (1 / factor_units).astype(jnp.float32)[:, None]

        def process_tile(tile: Tile, row_terms: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            values = jnp.where(tile.valid[None], self.factors.compute(tile.x) * multipliers, 0)
            high, low = _split_float16(values)
            halves = resize_axis(jnp.concatenate([high, low[1:]]), shape.half_count, 0)
            operands = hopper_kernel.Operands(
                resize_axis(halves, row_block_count * block_size, 1),
                selectors,
                parameters,
                component_terms,
                None
                if row_terms is None
                else resize_axis(row_terms, row_block_count * block_size, 1),
            )
            partial_sums, row_values = hopper_kernel.launch_kernel(
                operands, block_count, self.row_pass.interpret
            )
            sums = partial_sums.sum(0, dtype=float).reshape(block_size, shape.capacity)
            stats = sums[:statistic_count, :capacity].T * units[None] * 2.0**-OPERAND_EXPONENT
            return stats, row_values[:width]

        return process_tile


def _compute_padded_shape(factors: StatisticFactors, capacity: int) -> _PaddedShape:
    # The constant factor has no low half.
    half_count = 2 * factors.factor_count - 1
    return _PaddedShape(
        -(-len(factors.left) // CHUNK_SIZE), -(-half_count // 16) * 16, -(-capacity // 32) * 32
    )


def _compute_factor_bounds(factors: StatisticFactors, rows: Rows) -> jax.Array:
    def add_tile(largest: jax.Array, tile: Tile) -> jax.Array:
        magnitudes = jnp.where(tile.valid[None], jnp.abs(factors.compute(tile.x)), 0)
        return jnp.maximum(largest, magnitudes.max(1))

    largest = reduce_tiles(rows, add_tile, jnp.zeros(factors.factor_count, jnp.float32))
    return _round_up_to_power_of_two(largest).astype(float)


def _round_up_to_power_of_two(values: jax.Array) -> jax.Array:
    """Scaling by the result is exact. ``values`` are non-negative."""
    bits = jax.lax.bitcast_convert_type(jnp.maximum(values.astype(jnp.float32), 1e-20), jnp.int32)
    return jax.lax.bitcast_convert_type((bits + 0x7FFFFF) & 0x7F800000, jnp.float32)


def _split_float16(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    # XLA may remove a conversion to float16 and back, but not `reduce_precision`.
    high = jax.lax.reduce_precision(values, exponent_bits=5, mantissa_bits=10)
    return high.astype(jnp.float16), (values - high).astype(jnp.float16)


def _scale_parameters(
    parameters: jax.Array, constants: jax.Array, log_thresholds: jax.Array, shape: _PaddedShape
) -> tuple[jax.Array, jax.Array]:
    """Compute the operands ``parameters`` and ``component_terms``."""
    parameters = parameters.at[:, 0].set(0)
    units = _round_up_to_power_of_two(abs(parameters).max(1)) * 2.0**-OPERAND_EXPONENT
    scaled = (parameters / units[:, None]).astype(jnp.float32).T
    scaled = resize_axis(resize_axis(scaled, shape.chunk_count * CHUNK_SIZE, 0), shape.capacity, 1)
    halves = jnp.stack(_split_float16(scaled)).reshape(2, shape.chunk_count, CHUNK_SIZE, -1)
    offsets = jnp.maximum(constants / math.log(2), EXCLUDED_LOGIT)
    terms = [(units / math.log(2), 0.0), (offsets, EXCLUDED_LOGIT), (log_thresholds, -math.inf)]
    padding = 0, shape.capacity - len(constants)
    return halves, jnp.stack(
        [jnp.pad(term.astype(jnp.float32), padding, constant_values=fill) for term, fill in terms]
    )


def _build_selectors(factors: StatisticFactors, shape: _PaddedShape) -> jax.Array:
    """Build the operand ``selectors``: high halves come first, then the low ones from factor 1."""
    factor_of_half = np.concatenate(
        [np.arange(factors.factor_count), np.arange(1, factors.factor_count)]
    )
    selected = np.stack([factors.left, factors.right])[:, None] == factor_of_half[None, :, None]
    selected = resize_axis(
        resize_axis(selected, shape.half_count, 1), shape.chunk_count * CHUNK_SIZE, 2
    )
    chunked = selected.reshape(2, shape.half_count, shape.chunk_count, CHUNK_SIZE)
    return jnp.asarray(chunked.swapaxes(1, 2), jnp.float16)
