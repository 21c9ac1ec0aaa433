"""A split–merge move that allocates all rows at once, after restricted sweeps.

Both a split and a merge build a launch state from the union of their rows: two seed rows, then
restricted sweeps. The last sweep assigns all rows independently, so the proposal probability of
``moves.pairs``, q({A, B}) = q(A, B) + q(B, A), is a sum of two products over rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpjax.kernels.mcmc.moves.pairs import decide_proposal, select_cluster_pair
from dpjax.kernels.mcmc.sweep import SamplerState
from dpjax.kernels.row_pass.rows import Model, Rows, Tile, gather_rows, reduce_tiles
from dpjax.numerics.backend import Array, take_unchecked
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import RandomStream

# Restricted sweeps per launch. The first selects the second seed, and the last is the proposal.
LAUNCH_SWEEP_COUNT = 4


class _Seed(NamedTuple):
    row: jax.Array
    is_local: jax.Array  # Whether this shard holds the row.


class _LaunchState(NamedTuple):
    """The result of one restricted sweep over the union of the two clusters."""

    sides: jax.Array  # (tile_count, width): whether each member is in the second cluster.
    stats: jax.Array  # (2, statistic_count)
    log_q: jax.Array  # (2,): log probability of the tested split, in both orders.
    seed_score: jax.Array  # (width,): the highest score for the second seed at each row offset.
    seed: jax.Array  # (width,): the rows that have those scores.


def run_split_merge_move(
    stream: RandomStream, state: SamplerState, model: Model, rows: Rows
) -> tuple[SamplerState, jax.Array]:
    """Propose one split or merge, and accept or reject it.

    Parameters
    ----------
    stream : RandomStream
        Source of the variates.
    state : SamplerState
        The current state.
    model : Model
        The prior and a conjugate family.
    rows : Rows
        The tiled data, with any missing values imputed.

    Returns
    -------
    state : SamplerState
        The next state.
    overflow : jax.Array of shape ()
        Whether a split was proposed when no component was empty.
    """
    random_source = StreamRandomSource(stream)
    uniforms = random_source.uniform((6,))
    accept_uniform, seed_uniform, rule_uniform = uniforms[3:]
    pair = select_cluster_pair(state, uniforms[:3])
    (first, second), is_split = pair.indices, pair.is_split

    members, member_count = _list_members(rows, state.labels, pair.indices)
    union = rows._replace(row_count=jnp.where(pair.is_possible, member_count, 0))
    total_count = rows.sum_across_shards(union.row_count).astype(float)
    seed_index = (seed_uniform * total_count).astype(jnp.int32)
    seed_index -= rows.sum_earlier_shards(jnp.asarray(union.row_count))
    is_local = (seed_index >= 0) & (seed_index < union.row_count)
    seed = _Seed(take_unchecked(members.ravel(), jnp.where(is_local, seed_index, 0)), is_local)
    # Half of the proposals take the row least like the first seed as the second, which finds small
    # clusters.
    dissimilarity_weight = jnp.where(rule_uniform < 0.5, 0, 100).astype(rows.tiles.dtype)
    launch = _build_launch_state(
        random_source.next_stream(),
        state,
        model,
        union,
        members,
        seed,
        dissimilarity_weight,
        is_split,
        second,
    )

    split_stats = jnp.where(is_split, launch.stats, state.stats[pair.indices])
    accepted, stats = decide_proposal(
        state, model, rows, pair, split_stats, jnp.logaddexp(*launch.log_q), accept_uniform
    )

    def relabel_tile(labels: jax.Array, tile: Tile) -> jax.Array:
        in_second = is_split & tile.get_slice(launch.sides)
        new_labels = jnp.where(in_second, second, first).astype(labels.dtype)
        indices = jnp.where(tile.valid, tile.get_slice(members), len(labels))
        return labels.at[indices].set(new_labels, mode="drop")

    relabeled_rows = union._replace(row_count=jnp.where(accepted, member_count, 0))
    labels = reduce_tiles(relabeled_rows, relabel_tile, jnp.ravel(state.labels))
    labels = labels.reshape(state.labels.shape)
    return state._replace(labels=labels, stats=stats), pair.overflow


def _list_members(rows: Rows, labels: Array, pair: jax.Array) -> tuple[jax.Array, jax.Array]:
    """List the rows of the components ``pair``, padded with zeros, and count them."""

    def process_tile(carry: tuple[jax.Array, jax.Array], tile: Tile) -> tuple[jax.Array, jax.Array]:
        (members, member_count), tile_labels = carry, tile.get_slice(labels).astype(jnp.int32)
        is_member = ((tile_labels == pair[0]) | (tile_labels == pair[1])) & tile.valid
        rank = member_count + jnp.cumsum(is_member, dtype=jnp.int32)
        indices = jnp.where(is_member, rank - 1, len(members))
        return members.at[indices].set(tile.row_indices, mode="drop"), rank[-1]

    members, member_count = reduce_tiles(
        rows, process_tile, (jnp.zeros(labels.size, jnp.int32), jnp.int32(0))
    )
    return members.reshape(labels.shape), member_count


def _build_launch_state(
    stream: RandomStream,
    state: SamplerState,
    model: Model,
    union: Rows,
    members: jax.Array,
    seed: _Seed,
    dissimilarity_weight: jax.Array,
    is_split: jax.Array,
    second: jax.Array,
) -> _LaunchState:
    """Run the restricted sweeps. Only ``log_q`` depends on the current labels."""
    family, dtype = model.family, union.tiles.dtype

    def compute_seed_statistics(other: _Seed) -> jax.Array:
        x = gather_rows(union, jnp.stack([seed.row, other.row]))
        seed_responsibilities = jnp.diag(jnp.stack([seed.is_local, other.is_local])).astype(dtype)
        zeros = jnp.zeros((2, family.statistic_count), dtype)
        stats = family.compute_expected_statistics(zeros, x)[1](seed_responsibilities)
        return union.sum_across_shards(stats.astype(float))

    def create_launch_state(sides: jax.Array, stats: jax.Array) -> _LaunchState:
        seed_score = jnp.full(union.width, -jnp.inf, dtype)
        return _LaunchState(sides, stats, jnp.zeros(2), seed_score, jnp.full(union.width, seed.row))

    def run_restricted_sweep(sweep_index: jax.Array, previous: _LaunchState) -> _LaunchState:
        expected = family.compute_expected_natural_parameters(state.hyper, previous.stats)
        log_sizes = jnp.log(previous.stats[:, 0] + 0.5)
        natural_parameters = jnp.asarray(expected).at[:, 0].add(log_sizes).astype(dtype)

        def process_tile(accumulated: _LaunchState, tile: Tile) -> _LaunchState:
            row_indices = tile.get_slice(members)
            logits, sum_statistics = family.compute_expected_statistics(natural_parameters, tile.x)
            log_odds = logits[1] - logits[0]
            uniform = tile.sample_uniforms(stream.derive_child(sweep_index))[0]
            logistic = jnp.log(uniform / (1 - uniform))
            sampled_sides = logistic < log_odds
            tested_sides = jnp.where(
                is_split,
                sampled_sides,
                take_unchecked(state.labels.ravel(), row_indices).astype(jnp.int32) == second,
            )
            log_q = jax.nn.log_sigmoid(
                jnp.where(jnp.stack([tested_sides, ~tested_sides]), log_odds[None], -log_odds[None])
            )
            sides = (jnp.stack([~sampled_sides, sampled_sides]) & tile.valid[None]).astype(dtype)
            seed_score = jnp.where(
                tile.valid, logistic - dissimilarity_weight * logits[0], -jnp.inf
            )
            return _LaunchState(
                tile.set_slice(accumulated.sides, sampled_sides),
                accumulated.stats + sum_statistics(sides).astype(float),
                accumulated.log_q + jnp.where(tile.valid[None], log_q, 0).sum(1).astype(float),
                jnp.maximum(accumulated.seed_score, seed_score),
                jnp.where(seed_score > accumulated.seed_score, row_indices, accumulated.seed),
            )

        result = reduce_tiles(
            union,
            process_tile,
            create_launch_state(previous.sides, jnp.zeros_like(previous.stats)),
            row_indices=members,
        )
        stats, log_q = union.sum_across_shards((result.stats, result.log_q))
        best = _Seed(
            result.seed[jnp.argmax(result.seed_score)], union.is_max_shard(result.seed_score.max())
        )
        return result._replace(
            stats=jnp.where(sweep_index == 0, compute_seed_statistics(best), stats), log_q=log_q
        )

    return jax.lax.fori_loop(
        0,
        LAUNCH_SWEEP_COUNT,
        run_restricted_sweep,
        create_launch_state(jnp.zeros(members.shape, bool), compute_seed_statistics(seed)),
    )
