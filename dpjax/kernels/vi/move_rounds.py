"""The steps of a variational move search on one small data set, with fixed shapes for ``vmap``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpjax.kernels.row_pass.rows import Model, Rows, compute_label_statistics
from dpjax.kernels.vi import cavi
from dpjax.numerics.backend import Array, PyTree, take_unchecked
from dpjax.numerics.linalg import matmul
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import FIXED_KEY_DATA, RandomStream

ITERATIONS_PER_ROUND = 3


class MoveGains(NamedTuple):
    """Estimates of what each move would gain. Every array has the shape (capacity,).

    Attributes
    ----------
    partner : array
        The component with which each component might merge.
    merge_gain : array
        ELBO gain of that merge in nats, or -∞ if there is no partner.
    gain_rate : array
        The component's ELBO gain in the last iteration, in nats.
    deletion_priority : array
        Benefit of deleting the component relative to its cost, as in ``inference.vi.merge_moves``.
    """

    partner: Array
    merge_gain: Array
    gain_rate: Array
    deletion_priority: Array


class RoundResult(NamedTuple):
    """The result of one round of iterations.

    Attributes
    ----------
    state : VariationalState
        The new state.
    elbos : array of shape (ITERATIONS_PER_ROUND + 1,)
        The ELBO before each iteration. The last entry is that of the new state.
    natural_parameters : array of shape (capacity, statistic_count)
        Logit coefficients of the new state.
    move_gains : MoveGains
        Estimated gains of the moves from the new state.
    imprecise : array of shape ()
        Whether any iteration needed float64 rows.
    """

    state: cavi.VariationalState
    elbos: Array
    natural_parameters: Array
    move_gains: MoveGains
    imprecise: Array


def initialize_state(
    model: Model, rows: Rows, labels: Array, capacity: int
) -> tuple[cavi.VariationalState, Array]:
    """Create the state in which q(z) is concentrated on ``labels``.

    Parameters
    ----------
    model : Model
        The prior and the family.
    rows : Rows
        The tiled data.
    labels : array of shape (tile_count, width)
        Component indices, which must be consecutive from 0.
    capacity : int
        Length of the component arrays.

    Returns
    -------
    state : VariationalState
    elbo : jax.Array of shape ()
    """
    stats = compute_label_statistics(
        RandomStream.from_key(FIXED_KEY_DATA), model.family, rows, labels, capacity
    )
    state = cavi.create_state(stats, (stats[:, 0] > 0).sum(dtype=jnp.int32), model)
    return state, cavi.compute_elbo(state, model)


def run_iterations(
    model: Model,
    rows: Rows,
    state: cavi.VariationalState,
    iteration_count: Array,
    collect_move_statistics: Array,
) -> RoundResult:
    """Run one round of coordinate ascent, and estimate the gains of the next moves.

    Parameters
    ----------
    model : Model
        The prior and the family.
    rows : Rows
        The tiled data.
    state : VariationalState
        The current state.
    iteration_count : array of shape ()
        Number of iterations, at most ``ITERATIONS_PER_ROUND``.
    collect_move_statistics : array of shape ()
        If it is false, the ``move_gains`` of the result are meaningless.

    Returns
    -------
    RoundResult
        The new state, its ELBO history and its move gains.
    """
    capacity = len(state.stats)

    def run_iteration(iteration: jax.Array, carry: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        state, elbos, imprecise, *_ = carry
        previous_parameters = cavi.compute_logit_coefficients(state, model)
        partner = _select_merge_partners(previous_parameters, state)
        is_last = collect_move_statistics & (iteration == iteration_count - 1)
        next_state, info = cavi.VI().step(state, model, rows, _build_pair_masks(partner), is_last)
        assert info.move_statistics is not None
        move_terms = (
            partner,
            info.move_statistics.merge_entropy,
            info.move_statistics.deletion_score,
            previous_parameters,
            state.stats,
        )
        return (
            next_state,
            elbos.at[iteration].set(info.elbo),
            imprecise | info.imprecise,
            *move_terms,
        )

    zeros, zero_stats = jnp.zeros(capacity), jnp.zeros_like(state.stats)
    initial = (
        state,
        jnp.zeros(ITERATIONS_PER_ROUND + 1),
        False,
        zeros.astype(jnp.int32),
        zeros,
        zeros,
        zero_stats,
        zero_stats,
    )
    (
        state,
        elbos,
        imprecise,
        partner,
        merge_entropy,
        deletion_score,
        previous_parameters,
        previous_stats,
    ) = jax.lax.fori_loop(0, iteration_count, run_iteration, initial)
    natural_parameters, counts = cavi.compute_logit_coefficients(state, model), state.stats[:, 0]
    log_marginal = model.family.compute_log_marginal(state.hyper, state.stats)
    likelihood = model.family.compute_expected_natural_parameters(state.hyper, state.stats)
    kl = (likelihood * state.stats).sum(1) - log_marginal
    deletion_priority = (deletion_score + counts) / (kl + jnp.log1p(counts.sum()))
    move_gains = MoveGains(
        partner,
        _compute_merge_gains(state, model, partner, log_marginal) - merge_entropy,
        abs(((natural_parameters - previous_parameters) * (state.stats - previous_stats)).sum(1)),
        jnp.where(
            cavi.compute_active_mask(state) & (deletion_score > -8 * counts),
            deletion_priority,
            -jnp.inf,
        ),
    )
    return RoundResult(
        state,
        elbos.at[-1].set(cavi.compute_elbo(state, model)),
        natural_parameters,
        move_gains,
        imprecise,
    )


def _build_pair_masks(partner: jax.Array) -> jax.Array:
    """Build the (capacity, capacity) masks that select each component and its partner."""
    indices = jnp.arange(len(partner), dtype=jnp.int32)
    return (indices[None] == indices[:, None]) | (indices[None] == partner[:, None])


def _select_merge_partners(natural_parameters: Array, state: cavi.VariationalState) -> jax.Array:
    """Select, for each component, the other component under which its rows are most likely.

    If two components select each other, the one with the higher index takes its second choice.
    """
    indices = jnp.arange(len(natural_parameters), dtype=jnp.int32)
    affinity = matmul(state.stats, natural_parameters.T)
    affinity = jnp.where(
        cavi.compute_active_mask(state)[None] & (indices[None] != indices[:, None]),
        affinity,
        -jnp.inf,
    )
    first = affinity.argmax(1).astype(jnp.int32)
    is_reciprocal = (take_unchecked(first, first) == indices) & (first < indices)
    affinity = jnp.where(
        is_reciprocal[:, None] & (indices[None] == first[:, None]), -jnp.inf, affinity
    )
    return jnp.where(affinity.max(1) > -jnp.inf, affinity.argmax(1).astype(jnp.int32), indices)


def _compute_merge_gains(
    state: cavi.VariationalState, model: Model, partner: jax.Array, log_marginal: Array
) -> jax.Array:
    """Compute the ELBO change, without the entropy, of merging each pair into its lower index."""
    indices, counts = jnp.arange(len(partner), dtype=jnp.int32), state.stats[:, 0]
    merged_stats = state.stats + take_unchecked(state.stats, partner)
    gain = (
        model.family.compute_log_marginal(state.hyper, merged_stats)
        - log_marginal
        - take_unchecked(log_marginal, partner)
    )
    lower, upper = jnp.minimum(indices, partner)[:, None], jnp.maximum(indices, partner)[:, None]
    merged_counts = jnp.where(indices[None] < upper, counts[None], jnp.append(counts[1:], 0)[None])
    merged_counts = jnp.where(indices[None] == lower, merged_stats[:, :1], merged_counts)
    sticks = jax.vmap(model.prior.compute_log_label_prior, (None, 0))(state.alpha, merged_counts)
    gain += jnp.where(indices[None] < state.truncation - 1, sticks, 0).sum(1)
    active = cavi.compute_active_mask(state)
    gain -= jnp.where(active, model.prior.compute_log_label_prior(state.alpha, counts), 0).sum()
    return jnp.where(active & (partner != indices), gain - state.penalty[1], -jnp.inf)


def split_components(
    model: Model,
    rows: Rows,
    points: Array,
    natural_parameters: Array,
    source: Array,
    key_data: Array,
    split_tail: Array,
) -> Array:
    """Compute the statistics after splitting components.

    Parameters
    ----------
    model : Model
        The prior and the family.
    rows : Rows
        The tiled data.
    points : array of shape (dimension_count, tile_count * width)
        The family's embedding of the rows.
    natural_parameters : array of shape (capacity, statistic_count)
        Logit coefficients, which assign each row to its most probable component.
    source : array of shape (capacity,)
        Component k receives a part of component ``source[k]``, unless that is negative.
    key_data : array of shape (2,)
        Data of a random key.
    split_tail : array of shape ()
        If false, a component is halved along an estimate of its principal axis. If true, it loses a
        tail: the extreme rows in a random direction, or the least likely rows.

    Returns
    -------
    jax.Array of shape (capacity, statistic_count)
        Statistics of the new partition.
    """
    dtype, padded_row_count = rows.tiles.dtype, points.shape[1]
    random_source = StreamRandomSource(RandomStream.from_key(key_data))
    x = rows.tiles.swapaxes(0, 1).reshape(-1, padded_row_count)
    logits, sum_statistics = model.family.compute_expected_statistics(
        natural_parameters.astype(dtype), x
    )
    max_logit, valid = logits.max(0), jnp.arange(padded_row_count, dtype=jnp.int32) < rows.row_count
    membership = ((logits == max_logit[None]) & valid[None]).astype(dtype)
    membership /= jnp.maximum(membership.sum(0), 1)[None]
    weight = membership / jnp.maximum(membership.sum(1), 1)[:, None]

    def compute_cluster_mean(values: Array) -> Array:
        """Replace each row's entry, on the last axis, with the mean over its cluster."""
        return matmul(matmul(values, weight.T), membership)

    centered = points - compute_cluster_mean(points)
    random_weights = random_source.normal((padded_row_count,)).astype(dtype)
    random_projection = (compute_cluster_mean(centered * random_weights[None]) * centered).sum(0)
    principal_projection = (
        compute_cluster_mean(centered * jnp.sign(random_projection)[None]) * centered
    ).sum(0)
    kind_uniform, threshold_uniform = matmul(
        random_source.uniform((len(source), 2)).astype(dtype).T, membership
    )
    projection = jnp.where(
        split_tail,
        jnp.where(kind_uniform < 0.5, random_projection, -max_logit),
        principal_projection,
    )[None]
    projection -= compute_cluster_mean(projection)
    threshold = jnp.where(split_tail, 0.3 + 1.5 * threshold_uniform, 0)
    is_split_off = projection[0] > threshold * jnp.sqrt(compute_cluster_mean(projection**2)[0])

    is_source = (source[:, None] == jnp.arange(len(source), dtype=jnp.int32)[None]).astype(dtype)
    transfer = (
        matmul(is_source - jnp.diag(is_source.sum(0)), membership)
        * is_split_off.astype(dtype)[None]
    )
    return sum_statistics(membership + transfer).astype(float)
