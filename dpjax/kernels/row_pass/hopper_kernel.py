"""The Pallas Mosaic GPU kernel of the fused row pass, for Hopper's tensor cores.

A thread block has one warpgroup for every 64 sufficient statistics, and visits blocks of 64 rows
per warpgroup in two phases:

1. Each warpgroup builds T(x) of its own rows in registers, multiplies it by the natural parameters,
   and writes responsibilities or one-hot labels to shared memory.
2. Each warpgroup builds its own 64 statistics of all the rows, transposed, and multiplies them by
   those responsibilities.

Building T(x) twice costs less than the shared memory to hold it. A statistic is a product of two
factors, which tensor cores gather exactly through 0/1 selection matrices. Every other product
a · b is computed in float16 as a_low · b_high + a_high · b_low + a_high · b_high.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

# The height of one tensor-core product: rows in phase 1, and statistics in phase 2.
CHUNK_SIZE = 64
# Operands are scaled up to at most 2^14, so that small ones stay above float16's underflow.
OPERAND_EXPONENT = 14
EXCLUDED_LOGIT = -1e30

type Ref = Any  # Pallas exports no type for references.
type ArrayOrRef = Any  # An array outside the kernel, and a reference inside it.


class Operands(NamedTuple):
    """The kernel's inputs, with C statistic chunks, P factor halves and K components.

    Attributes
    ----------
    factors : float16 array of shape (P, row_count)
        High and low halves of each row's scaled factors. A row of zeros adds no statistics.
    selectors : float16 array of shape (2, C, P, 64)
        For the left and the right factor of each statistic, ones at the indices of its halves.
    parameters : float16 array of shape (2, C, 64, K)
        High and low halves of the scaled natural parameters.
    component_terms : float32 array of shape (3, K)
        The multiplier and the offset that turn a product into a base-2 logit, and the log slice
        threshold.
    row_terms : float32 array of shape (2, row_count), or None
        Each row's log slice variable and the uniform variate that draws its label. With None,
        the kernel computes responsibilities.
    """

    factors: ArrayOrRef
    selectors: ArrayOrRef
    parameters: ArrayOrRef
    component_terms: ArrayOrRef
    row_terms: ArrayOrRef | None = None


def split_float16(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Split float32 ``values`` into float16 halves whose sum has 22 significant bits."""
    high = values.astype(jnp.float16)
    return high, (values - high.astype(jnp.float32)).astype(jnp.float16)


def compute_shared_memory_bytes(chunk_count: int, half_count: int, capacity: int) -> int:
    """Compute an upper bound on the shared memory of one thread block."""
    per_chunk = CHUNK_SIZE * 4 * (half_count + capacity)
    return 2 * (chunk_count * per_chunk + max(capacity - chunk_count * CHUNK_SIZE, 0) * capacity)


def launch_kernel(
    operands: Operands, block_count: int, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Run the kernel on one tile.

    Parameters
    ----------
    operands : Operands
        Their ``row_count`` is a multiple of 64 C.
    block_count : int
        Thread blocks to launch. Each takes every ``block_count``-th block of rows, and there must
        be at least one for each.
    interpret : bool
        Whether to simulate the kernel on the CPU.

    Returns
    -------
    partial_sums : float32 array of shape (block_count, C, 64, K)
        Each thread block's scaled statistics, which the caller adds in a fixed order.
    row_values : float32 array of shape (row_count,)
        Each row's label, or the entropy of its responsibilities in bits.
    """
    _, chunk_count, half_count, _ = operands.selectors.shape
    row_count, capacity = operands.factors.shape[1], operands.parameters.shape[-1]
    sampling = operands.row_terms is not None

    def allocate(*shape: int, swizzle: int = 128 if capacity == CHUNK_SIZE else 64) -> Any:
        transforms = plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
        return plgpu.SMEM(shape, jnp.float16, transforms=transforms)

    scratch = _Scratch(
        factors=allocate(2, chunk_count, half_count, CHUNK_SIZE, swizzle=32),
        selectors=allocate(*operands.selectors.shape, swizzle=32),
        parameters=allocate(*operands.parameters.shape),
        weights=allocate(1 if sampling else 2, chunk_count, CHUNK_SIZE, capacity),
        triangle=allocate(capacity, capacity) if sampling else None,
        constants_loaded=plgpu.Barrier(num_arrivals=4 * chunk_count + sampling),
        factors_loaded=plgpu.Barrier(num_barriers=chunk_count),
        weights_written=plgpu.Barrier(num_arrivals=chunk_count),
        weights_consumed=plgpu.Barrier(num_arrivals=chunk_count),
    )
    triangle = jnp.triu(jnp.ones((capacity, capacity), jnp.float16)) if sampling else None
    return plgpu.kernel(
        # Unrolled loops spill registers, but with 64-bit types the interpreter needs them.
        partial(_process_blocks, block_count, interpret),
        out_type=(
            jax.ShapeDtypeStruct((block_count, chunk_count, CHUNK_SIZE, capacity), jnp.float32),
            jax.ShapeDtypeStruct((row_count,), jnp.float32),
        ),
        scratch_types=[scratch],
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        grid=(block_count,),
        grid_names=("block",),
        num_threads=chunk_count,
        thread_name="warpgroup",
        kernel_name="fused_row_pass",
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(operands, triangle)


class _Scratch(NamedTuple):
    """Shared memory and barriers."""

    factors: Ref  # Two stages, so that the next rows load during phase 2.
    selectors: Ref
    parameters: Ref
    weights: Ref  # Halves of the responsibilities, or one-hot labels.
    triangle: Ref  # Multiplying by it gives cumulative sums.
    constants_loaded: Ref
    factors_loaded: Ref
    weights_written: Ref
    weights_consumed: Ref


# Indices are 32-bit, also where `vmap` traces the kernel again.
@jax.enable_x64(False)
def _process_blocks(
    block_count: int,
    unroll: bool,
    operands: Operands,
    triangle: Ref,
    partial_sums: Ref,
    row_values: Ref,
    shared: _Scratch,
) -> None:
    block, warpgroup = jax.lax.axis_index("block"), jax.lax.axis_index("warpgroup")
    _, chunk_count, _, capacity = shared.weights.shape
    row_block_count = row_values.shape[0] // (chunk_count * CHUNK_SIZE)
    step_count = jax.lax.div(row_block_count - block + (block_count - 1), block_count)

    def get_own_rows(step: jax.Array | int) -> Any:
        first_chunk = (step * block_count + block) * chunk_count
        return pl.ds((first_chunk + warpgroup) * CHUNK_SIZE, CHUNK_SIZE)

    def load_factors(step: jax.Array | int) -> None:
        plgpu.copy_gmem_to_smem(
            operands.factors.at[:, get_own_rows(step)],
            shared.factors.at[step & 1, warpgroup],
            shared.factors_loaded.at[warpgroup],
        )

    @pl.when(warpgroup == 0)
    def load_constants() -> None:
        copy = partial(plgpu.copy_gmem_to_smem, barrier=shared.constants_loaded)
        for index in np.ndindex(2, chunk_count):  # One copy of all would have too many dimensions.
            copy(operands.selectors.at[index], shared.selectors.at[index])
            copy(operands.parameters.at[index], shared.parameters.at[index])
        if triangle is not None:
            copy(triangle, shared.triangle)

    def process_block(step: jax.Array, sums: jax.Array) -> jax.Array:
        plgpu.barrier_wait(shared.factors_loaded.at[warpgroup])
        factors, own_rows = shared.factors.at[step & 1], get_own_rows(step)
        logits = _compute_logits(factors.at[warpgroup], operands, shared, unroll)
        if operands.row_terms is None:
            weights, values = _compute_responsibilities(logits)
        else:
            weights, values = _sample_labels(logits, operands, own_rows, shared.triangle)
        row_values[own_rows] = values

        plgpu.barrier_wait(shared.weights_consumed)
        for index, half in enumerate(weights):
            shared.weights[index, warpgroup] = half
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.weights_written)
        pl.when(step + 1 < step_count)(lambda: load_factors(step + 1))
        plgpu.barrier_wait(shared.weights_written)

        # Tensor cores truncate as they accumulate, so long sums are kept outside them.
        sums += _sum_statistics(factors, warpgroup, shared, unroll)
        plgpu.barrier_arrive(shared.weights_consumed)
        return sums

    load_factors(0)
    plgpu.barrier_arrive(shared.weights_consumed)
    plgpu.barrier_wait(shared.constants_loaded)
    zeros = plgpu.layout_cast(jnp.zeros((CHUNK_SIZE, capacity), jnp.float32), plgpu.Layout.WGMMA)
    partial_sums[block, warpgroup] = jax.lax.fori_loop(0, step_count, process_block, zeros)
    plgpu.barrier_wait(shared.weights_consumed)


def _run_loop(count: int, unroll: bool, body: Callable[[Any], None]) -> None:
    if unroll:
        for index in range(count):
            body(index)
    else:
        pl.loop(0, count)(body)


def _add_split_product(
    accumulator: Ref, left: tuple[jax.Array, jax.Array], right: list[Ref]
) -> None:
    """Add the product of two split operands, small terms first; ``right`` may lack a low half."""
    plgpu.wgmma(accumulator, left[1], right[0])
    for half in reversed(right):
        plgpu.wgmma(accumulator, left[0], half)


def _add_statistics_product(
    accumulator: Ref, gathers: list[tuple[Ref, Ref]], right: list[Ref]
) -> None:
    """Add T · ``right``, where the (64, 64) block T is the elementwise product of two ``gathers``.

    Each gather is a pair of matrices whose product holds one factor of every statistic.
    """
    # With more components, a whole block of both factors no longer fits in the registers.
    step = CHUNK_SIZE if accumulator.shape[1] == CHUNK_SIZE else CHUNK_SIZE // 2

    def multiply_factors(columns: Any, *factors: Ref) -> jax.Array:
        for factor, (first, second) in zip(factors, gathers, strict=True):
            plgpu.wgmma(factor, first, second.at[:, columns])
        return factors[0][...] * factors[1][...]

    for start in range(0, CHUNK_SIZE, step):
        columns, factor = pl.ds(start, step), plgpu.ACC((CHUNK_SIZE, step), jnp.float32)
        statistics = pl.run_scoped(partial(multiply_factors, columns), factor, factor)
        halves = [half.at[columns] for half in right]
        _add_split_product(accumulator, split_float16(statistics), halves)
        plgpu.wgmma_wait(0)  # This frees the registers; other warpgroups fill the tensor cores.


def _compute_logits(factors: Ref, operands: Operands, shared: _Scratch, unroll: bool) -> jax.Array:
    """Compute the base-2 logits (64, K) of one warpgroup's rows."""
    _, chunk_count, _, capacity = shared.parameters.shape

    def multiply(accumulator: Ref) -> jax.Array:
        @partial(_run_loop, chunk_count, unroll)
        def add_chunk(chunk: jax.Array) -> None:
            _add_statistics_product(
                accumulator,
                [(factors.transpose((1, 0)), shared.selectors.at[side, chunk]) for side in (0, 1)],
                [shared.parameters.at[half, chunk] for half in (0, 1)],
            )

        return accumulator[...]

    product = pl.run_scoped(multiply, plgpu.ACC((CHUNK_SIZE, capacity), jnp.float32))
    return product * _load_component_term(operands, 0) + _load_component_term(operands, 1)


def _sum_statistics(factors: Ref, chunk: jax.Array, shared: _Scratch, unroll: bool) -> jax.Array:
    """Compute the weighted sums (64, K) of one ``chunk`` of statistics over a block of rows."""
    half_count, chunk_count, _, capacity = shared.weights.shape
    selectors = [shared.selectors.at[side, chunk].transpose((1, 0)) for side in (0, 1)]

    def multiply(accumulator: Ref) -> jax.Array:
        @partial(_run_loop, chunk_count, unroll)
        def add_rows(owner: jax.Array) -> None:
            _add_statistics_product(
                accumulator,
                [(selector, factors.at[owner]) for selector in selectors],
                [shared.weights.at[half, owner] for half in range(half_count)],
            )

        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((CHUNK_SIZE, capacity), jnp.float32))


def _compute_responsibilities(logits: jax.Array) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Compute the halves of the scaled responsibilities, and each row's entropy in bits."""
    logits -= _broadcast_rows(logits.max(axis=1), logits)
    weights = jnp.exp2(logits)
    total = weights.sum(axis=1)
    entropy = jnp.log2(total) - (weights * logits).sum(axis=1) / total
    return split_float16(weights * _broadcast_rows(2.0**OPERAND_EXPONENT / total, logits)), entropy


def _sample_labels(
    logits: jax.Array, operands: Operands, own_rows: Any, triangle: Ref
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Invert each row's distribution function over the components that its slice admits."""
    assert operands.row_terms is not None
    log_slice, uniform = (
        _load_vector(operands.row_terms.at[index, own_rows], reduced_axis=1) for index in (0, 1)
    )
    admitted = _load_component_term(operands, 2) >= _broadcast_rows(log_slice, logits)
    logits = jnp.where(admitted, logits, EXCLUDED_LOGIT)
    weights = jnp.exp2(logits - _broadcast_rows(logits.max(axis=1), logits)) * 2.0**OPERAND_EXPONENT
    halves = split_float16(weights)

    def multiply(accumulator: Ref) -> jax.Array:
        _add_split_product(accumulator, halves, [triangle])
        return accumulator[...]

    cumulative = pl.run_scoped(multiply, plgpu.ACC((CHUNK_SIZE, logits.shape[1]), jnp.float32))
    indices = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=plgpu.Layout.WGMMA)
    # The first sum above the target exceeds the one before it, so its weight is never zero.
    target = _broadcast_rows(uniform * cumulative.max(axis=1), logits)
    labels = jnp.where(cumulative > target, indices, logits.shape[1]).min(axis=1)
    one_hot = jnp.where(indices == _broadcast_rows(labels, logits), 2.0**OPERAND_EXPONENT, 0.0)
    return (one_hot.astype(jnp.float16),), labels.astype(jnp.float32)


def _load_vector(source: Ref, reduced_axis: int) -> jax.Array:
    return plgpu.load(source, layout=plgpu.Layout.WGMMA.reduce(reduced_axis), optimized=False)


def _load_component_term(operands: Operands, index: int) -> jax.Array:
    values = _load_vector(operands.component_terms.at[index], reduced_axis=0)
    return jax.lax.broadcast_in_dim(values, (CHUNK_SIZE, len(values)), [1])


def _broadcast_rows(values: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(values, like.shape, [0])
