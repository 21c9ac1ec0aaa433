"""Coordinate ascent for the hierarchical Dirichlet process, with only q(z) truncated.

The state is that of ``kernels.vi.cavi``, with ``ConcentrationFactors`` for its ``alpha``. The group
weights are integrated out, so the ELBO has ``HDPWeights.compute_bound`` where a Dirichlet process
has its sticks' terms, and r_ik ∝ exp(E[log f(x_i | θ_k)] + ψ(ã_k + N_jk)) for a row of group j.

In this module ``model`` has an ``HDPWeights`` prior and a ``GroupedComponentModel`` family.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.grouped import GroupedComponentModel
from dpjax.kernels.row_pass.constants import INACTIVE_LOGIT
from dpjax.kernels.row_pass.rows import Rows, Tile, reduce_tiles
from dpjax.kernels.vi.cavi import VariationalState, compute_active_mask
from dpjax.numerics.backend import (
    Array,
    PyTree,
    apply_optimization_barrier,
    digamma,
    get_namespace,
    select_tree,
    take_unchecked,
)
from dpjax.numerics.linalg import matmul
from dpjax.numerics.precision import is_precise
from dpjax.priors.hdp_weights import ConcentrationFactors, HDPWeights

# The value of α in a smoothed step.
SMOOTHING_ALPHA = 5.0
# The maximum updates of q(β), q(α) and q(γ) per pass. Fewer run if they would cost more than it.
MAX_WEIGHT_UPDATES = 16
MAX_ITERATIONS_PER_CALL = 32


class GroupedVariationalInfo(NamedTuple):
    """The additional results of ``step``.

    Attributes
    ----------
    elbo : array of shape ()
        ELBO of the new state, or -∞ after a smoothed step.
    imprecise : array of shape ()
        Whether the rows need float64.
    merge_entropy : array of shape (capacity,)
        The entropy that each of the ``merge_candidates`` loses.
    """

    elbo: Array
    imprecise: Array
    merge_entropy: Array


def create_state(stats: np.ndarray, model: PyTree) -> VariationalState:
    """Create an initial state on the host, from ``stats`` (truncation, statistic_count)."""
    factors = ConcentrationFactors(
        model.prior.get_initial_alpha(), np.zeros((2, 3)), np.zeros((2, 2))
    )
    hyper = model.family.initialize_hyperparameters(stats)
    return VariationalState(stats, np.zeros(()), np.int32(len(stats)), hyper, factors, np.zeros(3))


def compute_logit_coefficients(state: VariationalState, model: PyTree) -> Array:
    """Compute η of shape (capacity, statistic_count), such that r_ik ∝ exp(η_k · T(x_i))."""
    family, active = model.family, compute_active_mask(state)
    xp = get_namespace(state.stats)
    inner, counts, table_counts = family.split_statistics(state.stats)
    shapes = model.prior.compute_shapes(state.alpha, table_counts, active)
    weights = xp.where(active[:, None], digamma(shapes[:, None] + counts), INACTIVE_LOGIT)
    return family.join_statistics(
        family.inner.compute_expected_natural_parameters(state.hyper, inner), weights
    )


def step(
    state: VariationalState,
    model: PyTree,
    rows: Rows,
    smoothed: Array,
    merge_candidates: Array,
    collect_move_statistics: Array,
) -> tuple[VariationalState, GroupedVariationalInfo]:
    """Update q(z), and then the other factors.

    Parameters
    ----------
    state : VariationalState
        The current state.
    model : Model
        The prior and the family.
    rows : Rows
        The tiled data.
    smoothed : array of shape ()
        If true, q(z) uses the family's ``compute_smoothed_natural_parameters``, and the other
        factors do not change. Such a step may lower the ELBO.
    merge_candidates : array of shape (capacity, capacity)
        Masks of components to merge.
    collect_move_statistics : array of shape ()
        Whether to compute ``info.merge_entropy``.

    Returns
    -------
    state : VariationalState
    info : GroupedVariationalInfo
    """
    family, dtype, active = model.family, rows.tiles.dtype, compute_active_mask(state)

    def compute_smoothed_parameters() -> jax.Array:
        smoothed_parameters = family.compute_smoothed_natural_parameters(
            state.hyper, state.stats, SMOOTHING_ALPHA, dtype
        )
        is_group_weight = np.arange(family.statistic_count) >= family.inner.statistic_count
        return jnp.where(
            ~active[:, None] & is_group_weight[None], INACTIVE_LOGIT, smoothed_parameters
        )

    natural_parameters = jax.lax.cond(
        smoothed,
        compute_smoothed_parameters,
        lambda: compute_logit_coefficients(state, model).astype(dtype),
    )
    sums, log_normalizer_sum, merge_entropy = _accumulate_responsibilities(
        family, natural_parameters, rows, merge_candidates.astype(dtype), collect_move_statistics
    )
    next_state = state._replace(stats=jnp.asarray(sums).at[:, -1].set(state.stats[:, -1]))

    def update_other_factors() -> tuple[PyTree, ...]:
        inner, counts, table_counts = family.split_statistics(next_state.stats)
        entropy = log_normalizer_sum - (natural_parameters.astype(float) * sums).sum()
        hyper, penalty = family.inner.optimize_hyperparameters(state.hyper, inner, active)
        update_count = jnp.clip(
            rows.sum_across_shards(rows.row_count) // (8 * family.groups), 1, MAX_WEIGHT_UPDATES
        )
        factors, table_counts, bound = _update_weight_factors(
            model.prior, state.alpha, table_counts, counts, active, update_count
        )
        log_marginal = jnp.where(active, family.inner.compute_log_marginal(hyper, inner), 0).sum()
        penalty_counts = jnp.stack([jnp.ones(()), active.sum(dtype=float), inner[:, 0].sum()])
        elbo = log_marginal + bound + entropy + (penalty * penalty_counts).sum()
        return elbo, table_counts, entropy, hyper, factors, penalty

    unchanged = -jnp.inf, state.stats[:, -1], state.entropy, state.hyper, state.alpha, state.penalty
    elbo, table_counts, entropy, *rest = jax.lax.cond(
        smoothed, lambda: unchanged, update_other_factors
    )
    # Logits of indicators are sums of a few logarithms, which have no cancellation error.
    precise = family.has_only_indicators or is_precise(
        family.split_statistics(natural_parameters)[0].astype(float),
        family.split_statistics(state.stats)[0],
        dtype,
    )
    next_state = VariationalState(
        jnp.asarray(next_state.stats).at[:, -1].set(table_counts), entropy, state.truncation, *rest
    )
    return next_state, GroupedVariationalInfo(elbo, jnp.logical_not(precise), merge_entropy)


def run_iterations(
    state: VariationalState,
    model: PyTree,
    rows: Rows,
    max_iterations: Array,
    min_gain: Array,
    previous_elbo: Array,
    smoothed: Array,
    merge_candidates: Array,
    collect_move_statistics: Array,
) -> tuple[VariationalState, GroupedVariationalInfo, Array]:
    """Repeat ``step`` on the device until the ELBO converges or the rows need float64.

    A loop on the device allocates its arrays once, which halves the cost of a step for a large
    vocabulary.

    Parameters
    ----------
    state, model, rows
        As in ``step``.
    max_iterations : array of shape ()
        Iteration limit, at most ``MAX_ITERATIONS_PER_CALL``.
    min_gain : array of shape ()
        The loop ends after an iteration that raises the ELBO by less than this.
    previous_elbo : array of shape ()
        The ELBO with which the first iteration is compared.
    smoothed, merge_candidates, collect_move_statistics
        As in ``step``.

    Returns
    -------
    state : VariationalState
    info : GroupedVariationalInfo
        Its ``elbo`` has the shape (MAX_ITERATIONS_PER_CALL,), with one entry per iteration.
    iteration_count : jax.Array of shape ()
        Number of iterations that ran.
    """

    def should_continue(carry: tuple[PyTree, ...]) -> jax.Array:
        _, info, iteration_count = carry
        converged = (iteration_count > 0) & (
            info.elbo[iteration_count] - info.elbo[iteration_count - 1] < min_gain
        )
        return (iteration_count < max_iterations) & ~converged & ~info.imprecise

    def run_iteration(carry: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        state, previous_info, iteration_count = carry
        state, info = step(state, model, rows, smoothed, merge_candidates, collect_move_statistics)
        return (
            state,
            info._replace(elbo=previous_info.elbo.at[iteration_count + 1].set(info.elbo)),
            iteration_count + 1,
        )

    initial_info = GroupedVariationalInfo(
        jnp.full(1 + MAX_ITERATIONS_PER_CALL, previous_elbo),
        jnp.array(False),
        jnp.zeros(len(state.stats)),
    )
    initial: tuple[PyTree, ...] = state, initial_info, jnp.int32(0)
    state, info, iteration_count = jax.lax.while_loop(should_continue, run_iteration, initial)
    return state, info._replace(elbo=info.elbo[1:]), iteration_count


def _update_weight_factors(
    prior: HDPWeights,
    factors: ConcentrationFactors,
    table_counts: Array,
    counts: Array,
    active: Array,
    update_count: Array,
) -> tuple[ConcentrationFactors, Array, Array]:
    """Update the concentration factors and table counts, and return them with their bound.

    ``update_factors`` can overshoot where counts are below 1, so an update that decreases the bound
    is rejected.
    """
    updated: tuple[ConcentrationFactors, Array] = jax.lax.fori_loop(
        0,
        update_count,
        lambda _, current: prior.update_factors(current[0], current[1], counts, active),
        (factors, table_counts),
    )
    old_bound, new_bound = (
        prior.compute_bound(*pair, counts, active) for pair in [(factors, table_counts), updated]
    )
    # The initial factors are point masses, whose bound lacks the KL terms.
    is_initial = (factors.evidence == 0).all()
    return select_tree(
        is_initial | (new_bound >= old_bound),
        (*updated, new_bound),
        (factors, table_counts, old_bound),
    )


def _accumulate_responsibilities(
    family: GroupedComponentModel,
    natural_parameters: Array,
    rows: Rows,
    merge_candidates: Array,
    collect_move_statistics: Array,
) -> tuple[Array, jax.Array, jax.Array]:
    """Sum the statistics, the log normalizers, and the entropy that each merge loses.

    Components are the last axis here, so that each indicator reads and updates contiguous memory.
    """
    transposed = apply_optimization_barrier(natural_parameters.T)
    inner, capacity = family.split_statistics(natural_parameters)[0], len(natural_parameters)

    def apply_row_weights(values: Array, tile: Tile) -> Array:
        return values if tile.weights is None else values * tile.weights[:, None]

    def compute_merge_entropy(responsibilities: Array, tile: Tile) -> Array:
        def compute_negative_entropy(p: Array) -> Array:
            terms = p * jnp.log(jnp.maximum(p, 1e-30))
            return apply_row_weights(terms, tile).sum(0).astype(float)

        merged = compute_negative_entropy(matmul(responsibilities, merge_candidates.T))
        separate = compute_negative_entropy(responsibilities)
        return merged - matmul(merge_candidates.astype(float), separate)

    def process_tile(carry: tuple[jax.Array, ...], tile: Tile) -> tuple[jax.Array, ...]:
        indicator_sums, dense_stats, log_normalizer_sum, merge_entropy = carry
        # A missing value selects the last statistic, whose natural parameter is zero.
        indicator_indices = family.get_indicator_indices(tile.x)
        indicator_indices = jnp.where(
            indicator_indices < 0, family.statistic_count - 1, indicator_indices
        )
        terms = (take_unchecked(transposed, indices) for indices in indicator_indices)
        # There is always a group indicator, so the sum is not the integer 0.
        logits = cast(jax.Array, sum(terms))
        if not family.has_only_indicators:
            likelihood, sum_statistics = family.inner.compute_expected_statistics(
                inner, family.get_inner_tile(tile.x)
            )
            logits += likelihood.T
        max_logit = logits.max(1)
        weights = apply_optimization_barrier(jnp.exp(logits - max_logit[:, None]))
        total = weights.sum(1)
        responsibilities = weights * jnp.where(tile.valid, 1 / total, 0)[:, None]
        expected_counts = apply_row_weights(responsibilities, tile)
        for indices in indicator_indices:
            indicator_sums = indicator_sums.at[indices, :capacity].add(
                expected_counts.astype(float),
                mode="promise_in_bounds",
                wrap_negative_indices=False,
            )
        if not family.has_only_indicators:
            dense_stats += sum_statistics(expected_counts.T).astype(float)
        log_normalizer = tile.apply_weights(max_logit + jnp.log(total))
        log_normalizer_sum += jnp.where(tile.valid, log_normalizer, 0).astype(float)
        next_merge_entropy = jax.lax.cond(
            collect_move_statistics,
            lambda: merge_entropy + compute_merge_entropy(responsibilities, tile),
            lambda: merge_entropy,
        )
        return indicator_sums, dense_stats, log_normalizer_sum, next_merge_entropy

    zeros = jnp.zeros(() if family.has_only_indicators else inner.shape)
    # The padding avoids a row length that is a power of two, which is several times slower to
    # transpose.
    initial: tuple[jax.Array, ...] = (
        jnp.zeros((family.statistic_count, capacity + 8)),
        zeros,
        jnp.zeros(rows.width),
        jnp.zeros(len(merge_candidates)),
    )
    indicator_sums, dense_stats, log_normalizer_sum, merge_entropy = rows.sum_across_shards(
        reduce_tiles(rows, process_tile, initial)
    )
    indicator_stats, counts, _ = family.split_statistics(indicator_sums[:, :capacity].T)
    inner_stats = (
        indicator_stats.at[:, 0].set(counts.sum(1)) if family.has_only_indicators else dense_stats
    )
    return family.join_statistics(inner_stats, counts), log_normalizer_sum.sum(), merge_entropy
