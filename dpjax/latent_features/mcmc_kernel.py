"""An exact sampler for the linear-Gaussian Indian buffet model that updates rows in parallel.

Given each feature's values and frequency, the only dependence between rows is that no feature may
become empty. One step therefore fixes each feature's first row and resamples the later rows, and
another adds and removes the features that belong to a single row. There is no truncation.

``SamplerState.labels`` is Z with eight components per byte: (tile_count, capacity / 8, width).
``SamplerState.alpha`` is the ``hyper`` of ``latent_features.model``, and ``Model.prior`` is the
``LinearGaussianIBP``.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.kernels.mcmc.sweep import Sampler, SamplerInfo, SamplerState
from dpjax.kernels.row_pass.rows import IntegerScalar, Rows, Tile, reduce_tiles, sample_categorical
from dpjax.latent_features.model import (
    MAX_FEATURES,
    TOO_MANY_FEATURES_MESSAGE,
    LinearGaussianIBP,
    LogOddsField,
    compute_log_rates,
    compute_normal_log_density,
    compute_row_stats,
    compute_squared_error,
    get_cross_products,
    get_feature_mask,
)
from dpjax.numerics.backend import (
    Array,
    apply_optimization_barrier,
    gammaln,
    reduce_batch_max,
    resize_axis,
    select_tree,
    take_unchecked,
)
from dpjax.numerics.linalg import matmul
from dpjax.numerics.random_sources import StreamRandomSource, sample_true_index
from dpjax.numerics.streams import RandomStream

SWEEPS_PER_MOVE = 4
BITS = np.arange(8, dtype=np.uint8)[None, :, None]
# The four joint assignments of a pair of features.
FIRST, SECOND = np.array([[0.0, 1, 0, 1], [0, 0, 1, 1]])[:, :, None]

# The packed assignments of all tiles, and sums over the tiles processed so far.
type TileCarry = tuple[Array, Array]


def unpack_assignments(labels: Array) -> Array:
    """Convert bytes of shape (K / 8, width) to booleans of shape (K, width)."""
    return ((labels[:, None] >> BITS) & 1).reshape(-1, labels.shape[1]) > 0


def pack_assignments(z: Array) -> Array:
    """Convert indicators of shape (K, width) to bytes of shape (K / 8, width)."""
    return (z.astype(np.uint8).reshape(-1, 8, z.shape[1]) << BITS).sum(1, dtype=np.uint8)


@dataclass(frozen=True)
class IBPSampler(Sampler):
    """The sampler, with the interface that ``Chains`` runs."""

    def init(
        self, key: Array, model: Any, rows: Rows, labels: Array, capacity: int
    ) -> SamplerState:
        """Create a state from ``labels`` = Zᵀ (feature_count, n). 8 must divide ``capacity``."""
        tile_count, width = rows.label_shape
        initial_z = resize_axis(resize_axis(labels > 0, capacity - 1, 0), tile_count * width, 1)
        initial_z = initial_z.reshape(-1, tile_count, width).swapaxes(0, 1)

        def process_tile(carry: TileCarry, tile: Tile) -> TileCarry:
            z = jnp.concatenate([tile.valid[None], tile.get_slice(initial_z) & tile.valid[None]])
            return _accumulate_tile(*carry, tile, z)

        labels = jnp.zeros((tile_count, capacity // 8, width), np.uint8)
        stats = jnp.zeros((capacity, 2 + rows.tiles.shape[1] + capacity))
        initial: TileCarry = labels, stats
        return SamplerState(
            *reduce_tiles(rows, process_tile, initial), None, jnp.asarray(model.prior.start)
        )

    def step(
        self, key: Array, state: SamplerState, model: Any, rows: Rows, moves: IntegerScalar = 1
    ) -> tuple[SamplerState, SamplerInfo]:
        """Run one sweep, with ``moves`` proposals that each change a pair of features."""
        moved, info = self.sweep(
            StreamRandomSource(RandomStream.from_key(key)), state, model, rows, moves
        )
        return select_tree(info.overflow, state, moved), info

    def count_moves(self, sweep_index: Array, is_warmup: Array) -> Array:
        return (is_warmup | (sweep_index % SWEEPS_PER_MOVE == 0)).astype(jnp.int32)

    def grow(self, state: SamplerState, capacity: int) -> SamplerState:
        old_capacity, statistic_count = state.stats.shape[-2:]
        if capacity > old_capacity > MAX_FEATURES + 1:
            raise InputError(TOO_MANY_FEATURES_MESSAGE)
        stats = resize_axis(
            resize_axis(state.stats, capacity, -2), statistic_count - old_capacity + capacity, -1
        )
        return state._replace(labels=resize_axis(state.labels, capacity // 8, -2), stats=stats)

    def sweep(
        self,
        random_source: StreamRandomSource,
        state: SamplerState,
        model: Any,
        rows: Rows,
        moves: IntegerScalar,
    ) -> tuple[SamplerState, SamplerInfo]:
        ibp, capacity = model.prior, len(state.stats)
        # The scan's order must not depend on the chain's past. Empty components go last.
        priority = (
            jnp.where(get_feature_mask(state.stats), random_source.uniform((capacity,)), 2)
            .at[0]
            .set(0)
        )
        order = jnp.argsort(priority, stable=True).astype(jnp.int32)
        stats = take_unchecked(jnp.asarray(state.stats), order)
        stats = stats.at[:, -capacity:].set(
            take_unchecked(get_cross_products(stats)[1], (slice(None), order))
        )
        n, counts, active_count = (
            stats[0, 0],
            stats[:, 0],
            1 + get_feature_mask(stats).sum(dtype=jnp.int32),
        )

        mean, root, _ = ibp.compute_value_posterior(stats, state.alpha)
        values = apply_optimization_barrier(mean + matmul(root.T, random_source.normal(mean.shape)))
        error = compute_squared_error(stats, values)
        shape, rate = ibp.compute_hyper_posterior(stats, error, (values[1:] ** 2).sum())
        # A feature's frequency is Beta(m, n - m + 1).
        betas = jnp.stack([jnp.maximum(counts, 1), n - counts + 1], 1)
        gammas = apply_optimization_barrier(random_source.log_gamma(jnp.append(shape, betas)))
        hyper = jnp.where(ibp.learned, jnp.exp(gammas[:3]) / rate, state.alpha)
        field = apply_optimization_barrier(
            LogOddsField.from_values(values, hyper[1], gammas[3::2] - gammas[4::2])
        )

        labels, new_counts = _resample_assignments(
            random_source, state.labels, rows, order, active_count, field
        )
        state = SamplerState(labels, stats, None, hyper)
        state, required_capacity = _resample_singletons(
            random_source.next_stream(), state, rows, values, new_counts, active_count
        )
        stream = random_source.next_stream()

        def run_move(
            move_index: Array, carry: tuple[SamplerState, Array]
        ) -> tuple[SamplerState, Array]:
            state, overflow = _run_pair_move(
                StreamRandomSource(stream.derive_child(move_index)), carry[0], ibp, rows
            )
            return state, carry[1] | overflow

        # The last pair of the scan may reach one component past the active ones.
        state, overflow = jax.lax.fori_loop(
            0, moves, run_move, (state, required_capacity >= capacity)
        )
        log_likelihood = compute_normal_log_density(n * values.shape[1], hyper[1], error)
        return state, SamplerInfo(overflow, jnp.array(False), log_likelihood)


def _accumulate_tile(labels: Array, stats: Array, tile: Tile, z: Array) -> tuple[Array, Array]:
    z = apply_optimization_barrier(z.astype(tile.x.dtype))
    return tile.set_slice(labels, pack_assignments(z)), stats + compute_row_stats(z, z, tile.x)


def _resample_assignments(
    random_source: StreamRandomSource,
    labels: Array,
    rows: Rows,
    order: Array,
    active_count: Array,
    field: LogOddsField,
) -> tuple[Array, Array]:
    """Gibbs-sample each row's features in pairs; return the labels in ``order`` and the counts.

    Rows are ranked cyclically from a random row. Given a feature's frequency π and its first row
    in that ranking, each later row has it independently with prior probability π.
    """
    n, capacity, stream = (
        jnp.asarray(rows.row_count, jnp.int32),
        len(order),
        random_source.next_stream(),
    )
    origin = (random_source.uniform(()) * n).astype(jnp.int32)

    def compute_ranks(tile: Tile) -> Array:
        rank = tile.row_indices - origin
        return jnp.where(tile.valid, jnp.where(rank < 0, rank + n, rank), -1)

    def update_first_ranks(first: jax.Array, tile: Tile) -> jax.Array:
        return jnp.minimum(
            first,
            jnp.where(unpack_assignments(tile.get_slice(labels)), compute_ranks(tile)[None], n).min(
                1
            ),
        )

    first = take_unchecked(reduce_tiles(rows, update_first_ranks, jnp.full(capacity, n)), order)

    def process_tile(carry: TileCarry, tile: Tile) -> TileCarry:
        base_log_odds, rank = (
            matmul(field.weights, tile.x) + field.bias[:, None],
            compute_ranks(tile),
        )

        def resample_pair(pair_index: Array, z: Array) -> Array:
            def slice_pair(array: Array) -> Array:
                return jax.lax.dynamic_slice_in_dim(array, 2 * pair_index + 1, 2)

            old, coupling = slice_pair(z), slice_pair(field.coupling)
            pair_coupling = slice_pair(coupling[0])[1]
            log_odds = slice_pair(base_log_odds) - matmul(coupling, z) + pair_coupling * old[::-1]
            logits = FIRST * log_odds[:1] + SECOND * log_odds[1:] - FIRST * SECOND * pair_coupling
            is_free = rank[None] > slice_pair(first)[:, None]
            is_allowed = (is_free[:1] | (old[:1] == FIRST)) & (is_free[1:] | (old[1:] == SECOND))
            logits = jnp.where(is_allowed, logits, -jnp.inf)
            weights = jnp.exp((logits - logits.max(0)[None]).astype(jnp.float32))
            uniform = apply_optimization_barrier(
                tile.sample_uniforms(stream.derive_child(pair_index))[0].astype(jnp.float32)
            )
            choice = apply_optimization_barrier(sample_categorical(weights, uniform))
            new = ((choice[None] >> BITS[0, :2]) & 1).astype(z.dtype)
            return jax.lax.dynamic_update_slice_in_dim(z, new, 2 * pair_index + 1, 0)

        z = take_unchecked(unpack_assignments(tile.get_slice(labels)), order).astype(tile.x.dtype)
        z = jax.lax.fori_loop(0, reduce_batch_max(active_count // 2), resample_pair, z)
        return tile.set_slice(carry[0], pack_assignments(z)), carry[1] + z.sum(1)

    initial: TileCarry = labels, jnp.zeros(capacity)
    return reduce_tiles(rows, process_tile, initial)


def _resample_singletons(
    stream: RandomStream,
    state: SamplerState,
    rows: Rows,
    values: Array,
    counts: Array,
    active_count: Array,
) -> tuple[SamplerState, Array]:
    """Propose one singleton birth or death per row; return the state and the required capacity.

    A row has κ ~ Poisson(α / n) singleton features. With their values integrated out, its residual
    from the other features is N(0, (σ² + κ τ²) I). Births use the indices from ``active_count``.
    """
    indices, (alpha, precision, feature_precision) = np.arange(len(counts))[:, None], state.alpha
    is_singleton = (counts[:, None] == 1) & (indices > 0)
    shared, rate = jnp.where(is_singleton, 0, values), alpha / rows.row_count
    overlap = matmul(shared, shared.T)

    def process_tile(carry: tuple[Array, ...], tile: Tile) -> tuple[Array, ...]:
        labels, stats, required_capacity = carry
        z = unpack_assignments(tile.get_slice(state.labels))
        cross_terms = matmul(overlap, z.astype(tile.x.dtype)) - 2 * matmul(shared, tile.x)
        error = (tile.x * tile.x).sum(0) + apply_optimization_barrier(
            jnp.where(z, cross_terms, 0)
        ).sum(0)
        singleton_count = (z & is_singleton).sum(0, dtype=error.dtype)
        direction_uniform, uniform = tile.sample_uniforms(stream)
        is_birth = direction_uniform < 0.5
        old, new = (
            1 / precision + jnp.maximum(singleton_count + change, 0) / feature_precision
            for change in (0, jnp.where(is_birth, 1, -1))
        )
        log_likelihood_ratio = (len(tile.x) * jnp.log(old / new) + error * (1 / old - 1 / new)) / 2
        prior = jnp.where(is_birth, rate / (singleton_count + 1), singleton_count / rate)
        accepted = apply_optimization_barrier(
            tile.valid & (jnp.log(prior / uniform) + log_likelihood_ratio > 0)
        )

        def apply_changes() -> tuple[Array, Array]:
            births = (accepted & is_birth).astype(jnp.int32)
            birth_index = jnp.where(births > 0, required_capacity + jnp.cumsum(births) - 1, -1)
            death_index = jnp.where(
                accepted & ~is_birth, jnp.where(z & is_singleton, indices, -1).max(0), -1
            )
            return (z | (indices == birth_index[None])) & (
                indices != death_index[None]
            ), births.sum(dtype=jnp.int32)

        z, births = jax.lax.cond(
            reduce_batch_max(accepted.any()), apply_changes, lambda: (z, jnp.int32(0))
        )
        return *_accumulate_tile(labels, stats, tile, z), required_capacity + births

    initial: tuple[Array, ...] = state.labels, jnp.zeros_like(state.stats), active_count
    labels, stats, required_capacity = reduce_tiles(rows, process_tile, initial)
    return state._replace(labels=labels, stats=stats), required_capacity


def _run_pair_move(
    random_source: StreamRandomSource, state: SamplerState, ibp: LinearGaussianIBP, rows: Rows
) -> tuple[SamplerState, Array]:
    """Run a Metropolis–Hastings move on components k and j; return the state and an overflow flag.

    A is integrated out. The move is one of three kinds:

    - Exchange: z_k becomes z_k xor z_j, which is an involution. If either contains the other, or
      they are disjoint, this adds one's values to the other's or subtracts them. With the offset
      as j, it turns feature k into its complement.
    - Split: k's rows go to k, to a new j or to both, with Dirichlet(1, 1, 1) probabilities.
    - Merge: z_k becomes z_k or z_j, and j is removed.
    """
    stats, indices = jnp.asarray(state.stats), np.arange(len(state.stats))
    uniform = random_source.uniform((6,))
    split, merge = uniform[0] < 1 / 3, uniform[0] > 2 / 3
    present, empty = get_feature_mask(stats), stats[:, 0] == 0
    k = sample_true_index(present, uniform[1])
    partners = jnp.where(split, empty, jnp.where(merge, present, ~empty) & (indices != k))
    j = sample_true_index(partners, jnp.where(split, 0, uniform[2]))
    pair = jnp.minimum(jnp.stack([k, j]), len(indices) - 1)
    thresholds = jnp.cumsum(jnp.log(uniform[3:])) / jnp.log(uniform[3:]).sum()
    stream = random_source.next_stream()

    def process_tile(carry: TileCarry, tile: Tile) -> TileCarry:
        z = unpack_assignments(tile.get_slice(state.labels))
        row_uniform = apply_optimization_barrier(tile.sample_uniforms(stream)[0])
        z_k, z_j = take_unchecked(z, pair)
        first = jnp.where(
            split, z_k & (row_uniform < thresholds[1]), jnp.where(merge, z_k | z_j, z_k ^ z_j)
        )
        second = jnp.where(split, z_k & (row_uniform > thresholds[0]), z_j & ~merge)
        new = apply_optimization_barrier(jnp.stack([first, second]))
        z = jnp.where(
            (indices == k)[:, None], new[:1], jnp.where((indices == j)[:, None], new[1:], z)
        )
        sums = compute_row_stats(new.astype(tile.x.dtype), z.astype(tile.x.dtype), tile.x)
        return tile.set_slice(carry[0], pack_assignments(z)), carry[1] + sums

    initial: TileCarry = state.labels, jnp.zeros_like(stats[:2])
    labels, changed = reduce_tiles(rows, process_tile, initial)
    proposed = (
        stats.at[:, pair - len(indices)].set(changed[:, -len(indices) :].T).at[pair].set(changed)
    )

    def compute_log_joint(stats: Array) -> Array:
        log_prior = compute_log_rates(stats, state.alpha[0]).sum()
        return log_prior + ibp.compute_value_posterior(stats, state.alpha).log_evidence

    # K times the allocation probability, in whichever state has two separate features.
    split_stats = jnp.where(split, proposed, stats)
    overlap_count = get_cross_products(split_stats)[1][pair[0], pair[1]]
    sizes = jnp.append(jnp.maximum(split_stats[pair, 0] - overlap_count, 0), overlap_count)
    log_split = gammaln(sizes + 1).sum() - gammaln(sizes.sum() + 3)
    log_split += jnp.log(2 * get_feature_mask(split_stats).sum(dtype=float))
    before, after = jax.vmap(compute_log_joint)(jnp.stack([stats, proposed]))
    log_ratio = after - before + jnp.where(split, -log_split, jnp.where(merge, log_split, 0))
    is_valid = present.any() & partners.any() & (changed[0, 0] > 0) & (merge | (changed[1, 0] > 0))
    accepted = is_valid & (jnp.log(random_source.uniform(())) < log_ratio)
    moved = state._replace(labels=labels, stats=proposed)
    return select_tree(accepted, moved, state), split & ~empty.any()
