"""The sequentially allocated merge–split move (Dahl 2003), with rows allocated in growing blocks.

Two anchor rows start the two halves. The other rows of the union follow in random order, and each
joins a half with probability proportional to

    (the half's size) × p(x | the half's rows in earlier blocks).

A block is half as large as all earlier blocks together, up to ``MAX_BLOCK_SIZE`` or one tile. So
the first rows, which decide the shape of the split, are allocated singly, and the rest in parallel.

A split draws its anchors from all m rows of the cluster, and a merge draws one from each of its
clusters A and B. The proposal probability of ``moves.pairs`` is therefore

    q = 2 |A| |B| / (m (m - 1)) × P(the allocations).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.kernels.mcmc.moves.pairs import decide_proposal, select_cluster_pair
from dpjax.kernels.mcmc.sweep import SamplerState
from dpjax.kernels.row_pass.rows import Model, Rows, gather_rows
from dpjax.numerics.backend import apply_optimization_barrier, cast_floats, reduce_batch_max
from dpjax.numerics.random_sources import MedianRandomSource, StreamRandomSource, sample_true_index
from dpjax.numerics.streams import RandomStream

# Every step scores a whole block, so small data get small blocks.
MAX_BLOCK_SIZE, MAX_ROWS_FOR_SMALL_BLOCKS = 32, 1024
SHARDED_ROWS_MESSAGE = (
    "sequential_moves must be 0 if the rows are sharded across devices. Pass shard='chains'."
)


class _Allocation(NamedTuple):
    allocated_count: jax.Array
    stats: jax.Array  # (2, statistic_count)
    in_second: jax.Array  # (padded_row_count,), in the order of allocation
    log_probability: jax.Array


def run_sequential_move(
    stream: RandomStream, state: SamplerState, model: Model, rows: Rows
) -> tuple[SamplerState, jax.Array]:
    """Propose one sequentially allocated split or merge, and accept or reject it.

    Parameters
    ----------
    stream : RandomStream
        Source of the variates.
    state : SamplerState
        The current state.
    model : Model
        The prior and a conjugate family.
    rows : Rows
        The tiled data, on one device, with any missing values imputed.

    Returns
    -------
    state : SamplerState
        The next state.
    overflow : jax.Array of shape ()
        Whether a split was proposed when no component was empty.
    """
    if rows.shard is not None:
        raise InputError(SHARDED_ROWS_MESSAGE)
    random_source = StreamRandomSource(stream)
    uniforms = random_source.uniform((6,))
    pair = select_cluster_pair(state, uniforms[:3])
    labels = jnp.ravel(state.labels).astype(jnp.int32)
    row_indices = jnp.arange(len(labels), dtype=jnp.int32)
    in_first, in_second = (labels[None] == pair.indices[:, None]) & (row_indices < rows.row_count)[
        None
    ]
    is_member = in_first | in_second
    member_count = is_member.sum(dtype=jnp.int32)
    pair = pair._replace(is_possible=pair.is_possible & (member_count > 1))

    is_first_anchor = row_indices == sample_true_index(in_first, uniforms[3])
    candidates = jnp.where(pair.is_split, in_first & ~is_first_anchor, in_second)
    is_second_anchor = row_indices == sample_true_index(candidates, uniforms[4])
    # The order of the other members must not depend on which of the two clusters holds them.
    random_keys = random_source.next_stream().generate_leading_bits(len(labels))[0] >> 2
    sort_keys = jnp.select(
        [is_first_anchor, is_second_anchor, is_member],
        [np.int32(-2), np.int32(-1), random_keys.astype(jnp.int32)],
        np.int32(1 << 30),
    )
    order = jax.lax.sort_key_val(apply_optimization_barrier(sort_keys), row_indices)[1]

    allocation = _allocate_rows(
        random_source,
        state,
        model,
        rows._replace(row_count=jnp.where(pair.is_possible, member_count, 0)),
        order,
        (in_second | is_second_anchor)[order],
        pair.is_split,
    )
    sizes, total = allocation.stats[:, 0], member_count.astype(float)
    log_proposal = allocation.log_probability + jnp.log(2 * sizes.prod() / (total * (total - 1)))
    accepted, stats = decide_proposal(
        state, model, rows, pair, allocation.stats, log_proposal, uniforms[5]
    )
    moves_to_second = pair.is_split & jnp.zeros_like(is_member).at[order].set(
        allocation.in_second[: len(order)], unique_indices=True
    )
    proposed = jnp.where(moves_to_second, pair.indices[1], pair.indices[0])
    labels = jnp.where(accepted & is_member, proposed, labels).astype(state.labels.dtype)
    return state._replace(labels=labels.reshape(state.labels.shape), stats=stats), pair.overflow


def _allocate_rows(
    random_source: StreamRandomSource,
    state: SamplerState,
    model: Model,
    union: Rows,
    order: jax.Array,
    in_second: jax.Array,
    is_split: jax.Array,
) -> _Allocation:
    """Allocate the first ``union.row_count`` rows of ``order``, whose first two are the anchors.

    A split draws each row's half. A merge takes it from ``in_second``, and only scores it.
    """
    family, dtype = model.family, union.tiles.dtype
    is_small = len(order) <= MAX_ROWS_FOR_SMALL_BLOCKS
    block_size = min(MAX_BLOCK_SIZE, len(order)) if is_small else union.width
    order, in_second = (jnp.pad(values, (0, block_size)) for values in (order, in_second))
    uniforms = random_source.uniform(order.shape)
    thresholds = apply_optimization_barrier(jnp.log(uniforms / (1 - uniforms)).astype(dtype))
    offsets = jnp.arange(block_size, dtype=jnp.int32)
    zeros = jnp.zeros((2, family.statistic_count))
    # Any approximation of the predictive density gives a valid proposal.
    medians = MedianRandomSource(np.random.default_rng(0))

    def allocate_block(previous: _Allocation) -> _Allocation:
        start = previous.allocated_count
        end = start + jnp.minimum(start // 2, block_size)
        indices, current, block_thresholds = (
            jax.lax.dynamic_slice_in_dim(values, start, block_size, allow_negative_indices=False)
            for values in (order, previous.in_second, thresholds)
        )
        x = gather_rows(union, indices)
        parameters = cast_floats(
            family.compute_predictive_parameters(medians, state.hyper, previous.stats), dtype
        )
        logits = family.log_density(apply_optimization_barrier(parameters), x)
        logits += jnp.log(previous.stats[:, :1]).astype(dtype)
        log_odds = apply_optimization_barrier(logits[1] - logits[0])
        in_block = start + offsets < jnp.minimum(end, union.row_count)
        drawn = jnp.where(is_split & in_block, block_thresholds < log_odds, current)
        log_probabilities = jax.nn.log_sigmoid(jnp.where(drawn, log_odds, -log_odds))
        halves = jnp.where(in_block, drawn.astype(jnp.int32), 2)
        return _Allocation(
            end,
            family.add_statistics(previous.stats, zeros, x, halves),
            jax.lax.dynamic_update_slice_in_dim(
                previous.in_second, drawn, start, 0, allow_negative_indices=False
            ),
            previous.log_probability + jnp.where(in_block, log_probabilities, 0).sum(dtype=float),
        )

    # Chains share the block boundaries, so under `vmap` the loop's condition is not batched.
    max_row_count = reduce_batch_max(jnp.asarray(union.row_count))
    anchors = gather_rows(union, order[:2])
    anchor_stats = family.add_statistics(zeros, zeros, anchors, jnp.arange(2, dtype=jnp.int32))
    return jax.lax.while_loop(
        lambda allocation: allocation.allocated_count < max_row_count,
        allocate_block,
        _Allocation(jnp.int32(2), anchor_stats, in_second, jnp.zeros(())),
    )
