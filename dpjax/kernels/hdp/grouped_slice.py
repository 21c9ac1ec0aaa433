"""An exact sampler for the hierarchical Dirichlet process, parallel over rows.

The state is the labels and each cluster's number of tables (``priors.hdp_weights``). A sweep draws
α, the shared weights β and γ given the tables; each group's weights and the atoms; every label;
and then the tables.

All rows share one slice ε, which depends on the concentrations and the groups' sizes alone. A row
whose cluster has β_k > ε is resampled among all such clusters, empty ones included, and any
other row keeps its label. That is a Gibbs step given β, and because β is resampled, no cluster is
excluded permanently. One slice per row would admit about γ log n empty clusters, each of which
needs an atom. The shared slice admits about γ.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.grouped import GroupedComponentModel, get_group_indices
from dpjax.kernels.mcmc.gibbs import SliceParameters, run_gibbs_update
from dpjax.kernels.mcmc.moves.pairs import Move
from dpjax.kernels.mcmc.moves.reassignment import reassign_window, select_window
from dpjax.kernels.mcmc.partition import PLACEHOLDER_SHAPE, Slice
from dpjax.kernels.mcmc.sweep import Sampler, SamplerInfo, SamplerState, compute_poisson_bound
from dpjax.kernels.row_pass.rows import IntegerScalar, Model, Rows
from dpjax.numerics.backend import (
    Array,
    PyTree,
    apply_optimization_barrier,
    gammaln,
    reduce_batch_max,
    select_tree,
    take_unchecked,
)
from dpjax.numerics.indicators import sum_indicator_entries
from dpjax.numerics.random_sources import RandomSource, StreamRandomSource
from dpjax.numerics.streams import RandomStream, convert_to_uniform
from dpjax.priors.hdp_weights import (
    MIN_WEIGHT,
    approximate_log_cluster_prior,
    compute_expected_table_counts,
    compute_log_rising_factorials,
)
from dpjax.processes.sticks import log_stick_weights, sample_sticks

# ε as a fraction of the weight of one table. It admits a one-table cluster in 4 of 5 sweeps.
SLICE_FRACTION = 0.2
# Most sticks of the remainder have weights below ε, and need no component.
STICKS_PER_COMPONENT = 4
# The log thresholds of excluded components are this far apart, so that no row can enter or leave
# one.
EXCLUDED_THRESHOLD_GAP = 1e20
TABLE_BLOCK_SIZE = 2048


@dataclass(frozen=True)
class _ConditionedFamily(GroupedComponentModel):
    """The grouped family given α and the group weights, as the shared updates use it in a sweep."""

    alpha: Array
    row_count: Array
    log_weights: Array  # (capacity, group_count)

    def sample_atoms(self, random_source: RandomSource, hyper: PyTree, stats: Array) -> PyTree:
        return self.inner.sample_atoms(random_source, hyper, self.split_statistics(stats)[0])

    def compute_natural_parameters(self, atoms: PyTree) -> Array:
        return jnp.maximum(
            self.join_statistics(self.inner.compute_natural_parameters(atoms), self.log_weights),
            -1 / MIN_WEIGHT,
        )

    def resample_hyperparameters(
        self, random_source: RandomSource, hyper: PyTree, atoms: PyTree, stats: Array
    ) -> PyTree:
        return self.inner.resample_hyperparameters(
            random_source, hyper, atoms, self.split_statistics(stats)[0]
        )

    def compute_expected_natural_parameters(self, hyper: PyTree, stats: Array) -> Array:
        """Compute the parameters for a split's launch, which adds each side's log size."""
        natural_parameters = self.compute_smoothed_natural_parameters(
            hyper, stats, 1 + self.alpha, float
        )
        return jnp.asarray(natural_parameters).at[:, 0].add(-jnp.log(stats[:, 0] + 0.5))

    def compute_predictive_parameters(
        self, random_source: RandomSource, hyper: PyTree, stats: Array
    ) -> PyTree:
        """Compute the parameters for a sequential allocation, which adds each side's log size."""
        inner_stats, group_counts, _ = self.split_statistics(stats)
        log_weights = jnp.log(group_counts / stats[:, :1] + self.alpha / self.row_count)
        inner = self.inner.compute_predictive_parameters(random_source, hyper, inner_stats)
        return inner, log_weights

    def log_density(self, parameters: PyTree, x: Array) -> Array:
        group_terms = sum_indicator_entries(parameters[1], get_group_indices(x))
        return self.inner.log_density(parameters[0], self.get_inner_tile(x)) + group_terms

    def compute_collapsed_logits(
        self, hyper: PyTree, stats: Array, x: Array, labels: Array
    ) -> tuple[Array, Array]:
        inner_stats, inner_tile = self.split_statistics(stats)[0], self.get_inner_tile(x)
        return self.inner.compute_collapsed_logits(hyper, inner_stats, inner_tile, labels)

    def compute_surrogate_prior(self, stats: Array) -> Array:
        """Approximate each cluster's term of log p(labels), which has no closed form."""
        shapes = self.alpha * jnp.maximum(stats[:, 0], 1) / self.row_count
        return approximate_log_cluster_prior(shapes, self.split_statistics(stats)[1])

    def compute_log_marginal(self, hyper: PyTree, stats: Array) -> Array:
        """Include the surrogate prior, and cancel the Γ(n_k) that a Dirichlet process adds."""
        log_marginal = self.inner.compute_log_marginal(hyper, self.split_statistics(stats)[0])
        return (
            log_marginal
            + self.compute_surrogate_prior(stats)
            - gammaln(jnp.maximum(stats[:, 0], 1))
        )


@dataclass(frozen=True)
class GroupedSlice(Slice):
    """The sampler for an ``HDPWeights`` prior and a ``GroupedComponentModel`` family.

    It takes the parameters of ``Slice``, and ignores ``cap``.
    """

    init = Sampler.init

    def count_spare_components(self, alpha: float, row_count: int) -> int:
        return compute_poisson_bound(1.25 * alpha)

    def sweep(
        self,
        random_source: StreamRandomSource,
        state: SamplerState,
        model: PyTree,
        rows: Rows,
        moves: IntegerScalar,
    ) -> tuple[SamplerState, SamplerInfo]:
        prior, (_, counts, table_counts) = model.prior, model.family.split_statistics(state.stats)
        sizes, occupied, (alpha, gamma) = counts.sum(0), table_counts > 0, state.alpha

        # Γ(α) / Γ(α + n_j) ∝ ∫ w^(α - 1) (1 - w)^(n_j - 1) dw.
        w_shapes = jnp.stack([jnp.full_like(sizes, alpha), sizes], -1)
        log_w = sample_sticks(random_source, w_shapes)[:, 0]
        alpha = prior.within.resample_alpha(random_source, alpha, table_counts.sum(), log_w.sum())
        log_masses = random_source.log_gamma(
            jnp.append(gamma, jnp.where(occupied, table_counts, PLACEHOLDER_SHAPE))
        )
        log_masses -= jax.nn.logsumexp(log_masses, where=jnp.append(True, occupied))
        gamma = prior.shared.resample_alpha(
            random_source, gamma, occupied.sum(dtype=float), log_masses[0]
        )

        log_slice = jnp.log(SLICE_FRACTION / (gamma + alpha * jnp.log1p(sizes / alpha).sum()))
        sticks = prior.shared.sample_prior_sticks(
            gamma, random_source.uniform((STICKS_PER_COMPONENT * len(table_counts),))
        )
        log_tail_weights, log_remainder = log_stick_weights(sticks)
        new_log_weights, overflow = _assign_empty_components(
            log_masses[0] + log_tail_weights, log_slice, ~occupied
        )
        log_weight = jnp.where(occupied, log_masses[1:], new_log_weights)
        shapes = jnp.maximum(alpha * jnp.exp(log_weight), MIN_WEIGHT)

        log_gammas = apply_optimization_barrier(random_source.log_gamma(shapes[:, None] + counts))
        log_group_weights = apply_optimization_barrier(jax.nn.log_softmax(log_gammas, 0))
        family = _ConditionedFamily(
            model.family.inner, model.family.groups, alpha, sizes.sum(), log_group_weights
        )
        log_threshold = jnp.where(
            log_weight > log_slice,
            0,
            -EXCLUDED_THRESHOLD_GAP * (1 + jnp.arange(len(table_counts) * 1.0)),
        )
        slices = SliceParameters(
            random_source.next_stream(),
            log_threshold,
            jnp.zeros_like(log_threshold),
            jnp.array(-jnp.inf),
        )
        model = Model(prior.shared, family)
        state, info, rows = run_gibbs_update(
            random_source, state._replace(alpha=gamma), model, rows, slices, includes_weights=True
        )
        overflow |= log_masses[0] + log_remainder > log_slice
        log_label_terms = (log_group_weights * family.split_statistics(state.stats)[1]).sum()

        no_missing_values = np.zeros((rows.tiles.shape[1] - 1, 0), bool)
        model = model._replace(family=family.configure_missing_values(no_missing_values))
        if self.reassignments:
            window = select_window(random_source, log_weight > log_slice)
            label_prior = partial(_compute_label_prior, model.family, shapes[window])
            arguments = window, log_weight[window] > log_slice, label_prior, self.reassignments
            stream = random_source.next_stream()
            state = reassign_window(stream, state, model.family, rows, *arguments)
        for move, move_count in self._list_moves(moves):
            run_move = partial(_run_delayed_move, move, random_source.next_stream(), model, rows)
            state, shapes, overflow = jax.lax.fori_loop(
                0, move_count, run_move, (state, shapes, overflow)
            )

        block_size = min(rows.tiles.shape[0] * rows.width, TABLE_BLOCK_SIZE)
        table_counts = sample_table_counts(
            random_source.next_stream(), shapes, family.split_statistics(state.stats)[1], block_size
        )
        stats = jnp.asarray(state.stats).at[:, -1].set(table_counts)
        alpha = jnp.stack([alpha, gamma])
        info = info._replace(
            overflow=overflow, log_likelihood=info.log_likelihood - log_label_terms
        )
        return state._replace(stats=stats, alpha=alpha), info


def _compute_label_prior(
    family: GroupedComponentModel,
    shapes: Array,
    stats: jax.Array,
    x: jax.Array,
    is_member: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The ``LabelPrior`` given the ``shapes`` α β, with the group weights integrated out."""
    counts = family.split_statistics(stats)[1]
    other_counts = sum_indicator_entries(counts.astype(x.dtype), get_group_indices(x)) - is_member
    log_weights = jnp.log(shapes[:, None].astype(x.dtype) + other_counts)
    return compute_log_rising_factorials(shapes, counts).sum(), log_weights


def _assign_empty_components(
    log_weights: Array, log_slice: Array, empty: Array
) -> tuple[Array, Array]:
    """Assign the log weights above ``log_slice`` to the empty components, in order.

    Other components get -∞. The second result is whether there were too few empty components.
    """
    is_admitted, capacity = log_weights > log_slice, len(empty)
    rank = jnp.where(is_admitted, jnp.cumsum(is_admitted, dtype=jnp.int32) - 1, capacity)
    compacted = jnp.full(capacity, -jnp.inf).at[rank].set(log_weights, mode="drop")
    assigned = jnp.where(empty, compacted[jnp.cumsum(empty, dtype=jnp.int32) - 1], -jnp.inf)
    return assigned, is_admitted.sum() > empty.sum()


def sample_table_counts(
    stream: RandomStream, shapes: Array, counts: Array, block_size: int
) -> jax.Array:
    """Sample the number of tables of each cluster, summed over the groups.

    Row i of a group's rows in cluster k opens a table with probability a_k / (a_k + i). Only the
    counts matter, so the rows are indexed consecutively by (cluster, group).

    Parameters
    ----------
    stream : RandomStream
        Source of the variates.
    shapes : array of shape (capacity,)
        a_k = α β_k.
    counts : array of shape (capacity, group_count)
        Number of rows in each cluster and group.
    block_size : int
        Number of rows per loop iteration.

    Returns
    -------
    jax.Array of shape (capacity,)
        The table counts.
    """
    sizes = counts.ravel().astype(jnp.int32)
    ends = apply_optimization_barrier(jnp.cumsum(sizes, dtype=jnp.int32))
    starts = ends - sizes

    def process_block(block_index: jax.Array, table_counts: jax.Array) -> jax.Array:
        row = block_index * block_size + jnp.arange(block_size, dtype=jnp.int32)
        pair_index = jnp.minimum(jnp.searchsorted(ends, row, side="right"), len(ends) - 1)
        component_index = pair_index // counts.shape[1]
        preceding_count = (row - take_unchecked(starts, pair_index)).astype(float)
        a = take_unchecked(shapes, component_index)
        uniform = convert_to_uniform(stream.generate_bits(row)[0]).astype(float)
        opens_table = (preceding_count == 0) | (uniform * (a + preceding_count) < a)
        opens_table &= row < ends[-1]
        return table_counts.at[component_index].add(opens_table.astype(float))

    block_count = reduce_batch_max((ends[-1] + (block_size - 1)) // block_size)
    return jax.lax.fori_loop(jnp.int32(0), block_count, process_block, jnp.zeros(len(counts)))


def _run_delayed_move(
    move: Move,
    stream: RandomStream,
    model: PyTree,
    rows: Rows,
    move_index: jax.Array,
    carry: tuple[SamplerState, Array, Array],
) -> tuple[SamplerState, Array, Array]:
    """Split or merge the labels and the ``shapes`` α β, by delayed acceptance.

    ``carry`` holds the state, the shapes and the overflow flag.

    ``move`` is reversible under the surrogate prior, so a change that it accepts is a
    proposal with a known ratio. A split gives one side the fraction u ~ Beta of the weight, and has
    the ratio

        γ / [u (1 - u) q(u)] × the ratio of the rising factorials,

    because the weights of the occupied clusters have a density ∝ γ^K Π 1 / β_k.
    """
    state, shapes, has_overflowed = carry
    random_source, family = StreamRandomSource(stream.derive_child(move_index)), model.family
    proposal, overflow = move(random_source.next_stream(), state, model, rows)
    before, after = state.stats[:, 0], proposal.stats[:, 0]
    pair = jnp.stack([jnp.argmin(after - before), jnp.argmax(after - before)])
    is_split = before[pair[1]] == 0
    split_stats = jnp.where(is_split, proposal.stats[pair], state.stats[pair])
    split_and_merged = jnp.concatenate([split_stats, split_stats.sum(0)[None]])
    counts = family.split_statistics(split_and_merged)[1]
    sizes = jnp.maximum(split_and_merged[:, 0], 1)
    merged_shape = jnp.where(is_split, shapes[pair[0]], shapes[pair].sum())

    beta_shapes = jnp.maximum(
        compute_expected_table_counts(merged_shape * sizes[:2] / sizes[2], counts[:2]), 1
    )
    log_u = jnp.where(
        is_split, sample_sticks(random_source, beta_shapes), jnp.log(shapes[pair] / merged_shape)
    )
    split_shapes = jnp.maximum(merged_shape * jnp.exp(log_u), MIN_WEIGHT)
    terms = compute_log_rising_factorials(jnp.append(split_shapes, merged_shape), counts)
    terms -= family.compute_surrogate_prior(split_and_merged)
    log_split_ratio = terms[0] + terms[1] - terms[2] - (beta_shapes * log_u).sum()
    log_split_ratio += gammaln(beta_shapes).sum() - gammaln(beta_shapes.sum())
    accepted = jnp.log(random_source.uniform(())) < jnp.where(
        is_split, log_split_ratio, -log_split_ratio
    )
    accepted &= (before != after).any()
    proposed_shapes = (
        jnp.asarray(shapes).at[pair].set(jnp.where(is_split, split_shapes, merged_shape))
    )
    state, shapes = select_tree(accepted, (proposal, proposed_shapes), (state, shapes))
    return state, shapes, has_overflowed | overflow
