"""Collapsed Gibbs proposals for many rows at once, with a Metropolis–Hastings correction.

Given its atom, a row rarely leaves a component that has few rows for its columns, because the atom
was fitted to that row. Collapsed Gibbs sampling avoids this, but visits the rows one at a time.
Here every row evaluates its collapsed conditional p_i at the current labels, in one pass, and
proposes a label independently, from

    q_i = (1 - ρ) δ(its label) + ρ p_i.

ρ limits the expected number of changes, whose interactions are what causes a rejection. The ratio
uses the exact marginal likelihoods, so p_i may be approximate.

To give the move fixed labels, it adds e ~ Poisson(λ) empty components to the K clusters. Given
K + e, a labeling has the probability of its partition times λ^(-K). The move then updates the rows
of at most ``WINDOW_SIZE`` of these components, chosen uniformly, so its cost does not depend on the
capacity.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import pdtr

from dpjax.errors import InputError
from dpjax.families.base import ComponentModel
from dpjax.kernels.mcmc.sweep import SamplerState
from dpjax.kernels.row_pass.rows import Model, Rows, compute_softmax, sample_categorical
from dpjax.numerics.backend import Array, apply_optimization_barrier, gammaln, select_tree
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import RandomStream, convert_to_uniform

WINDOW_SIZE = 16
# λ, and its distribution function up to where that rounds to 1.
EMPTY_COMPONENT_MEAN = 1.0
EMPTY_COMPONENT_CDF = pdtr(np.arange(20), EMPTY_COMPONENT_MEAN)
# The limit on the expected number of changes is log-uniform between these values.
MIN_CHANGES, MAX_CHANGES = 2.0, 24.0
UNSUPPORTED_ROWS_MESSAGE = (
    "reassignments must be 0 for a sparse matrix, or if the rows are sharded across devices."
)

type LabelPrior = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""Maps a window's statistics, the rows and their membership mask (window_size, row_count) to the
log prior of the labels, and to the log prior weight of each row in each component without it."""


class _Labeling(NamedTuple):
    """The labels of a window's rows, and what a proposal from them needs."""

    labels: jax.Array  # (padded_row_count,): positions in the window, or -1 outside it
    stats: jax.Array  # (window_size, statistic_count)
    log_target: jax.Array
    departures: jax.Array  # (window_size, padded_row_count): p_i, with 0 at the row's label


def run_reassignments(
    proposal_count: int, stream: RandomStream, state: SamplerState, model: Model, rows: Rows
) -> tuple[SamplerState, jax.Array]:
    """Add empty components, select a window, and run ``proposal_count`` proposals in it.

    The other parameters and the results are those of a ``pairs.Move``.
    """
    random_source, prior = StreamRandomSource(stream), model.prior
    occupied = jnp.asarray(state.stats)[:, 0] > 0
    empty_count = (random_source.uniform(()) > EMPTY_COMPONENT_CDF).sum(dtype=jnp.int32)
    is_admitted = occupied | (jnp.cumsum(~occupied, dtype=jnp.int32) <= empty_count)
    window = select_window(random_source, is_admitted)

    outside_count = occupied.sum(dtype=float) - occupied[window].sum(dtype=float)
    cluster_counts = outside_count + np.arange(len(window) + 1.0)
    new_weights = jnp.maximum(prior.compute_new_cluster_weight(state.alpha, cluster_counts), 0)
    # The first cluster has no such factor, and α may be negative.
    log_new_weights = jnp.log(jnp.where(cluster_counts > 0, new_weights, 1) / EMPTY_COMPONENT_MEAN)
    discount = prior.get_discount(state.alpha)

    def compute_label_prior(
        stats: jax.Array, x: jax.Array, is_member: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        counts = stats[:, 0]
        cluster_count = (counts > 0).sum(dtype=jnp.int32)
        log_prior = (gammaln(jnp.maximum(counts, 1) - discount) - gammaln(1 - discount)).sum()
        log_prior += jnp.where(np.arange(len(window) + 1) < cluster_count, log_new_weights, 0).sum()
        other_counts = jnp.stack([counts, counts - 1])
        log_weights = jnp.where(
            other_counts > 0,
            jnp.log(other_counts - discount),
            log_new_weights[cluster_count - np.arange(2, dtype=np.int32)][:, None],
        ).astype(x.dtype)
        return log_prior, jnp.where(is_member, log_weights[1, :, None], log_weights[0, :, None])

    arguments = window, is_admitted[window], compute_label_prior, proposal_count
    state = reassign_window(random_source.next_stream(), state, model.family, rows, *arguments)
    return state, empty_count > (~occupied).sum()


def select_window(random_source: StreamRandomSource, is_admitted: jax.Array) -> jax.Array:
    """Select at most ``WINDOW_SIZE`` admitted components uniformly, then others as padding."""
    priorities = jnp.where(is_admitted, random_source.uniform(is_admitted.shape), -1)
    return jax.lax.top_k(priorities, min(WINDOW_SIZE, len(is_admitted)))[1]


def reassign_window(
    stream: RandomStream,
    state: SamplerState,
    family: ComponentModel,
    rows: Rows,
    window: jax.Array,
    is_admitted: jax.Array,
    compute_label_prior: LabelPrior,
    proposal_count: int,
) -> SamplerState:
    """Run the proposals among the components of a window.

    Parameters
    ----------
    stream : RandomStream
        Source of the variates.
    state : SamplerState
        The current state.
    family : ComponentModel
        A conjugate family.
    rows : Rows
        Dense rows on one device, with any missing values imputed.
    window : jax.Array of shape (window_size,)
        Distinct component indices, whose choice does not depend on the labels.
    is_admitted : jax.Array of shape (window_size,)
        False for a component that no row may enter or leave.
    compute_label_prior : LabelPrior
        The prior on the labels.
    proposal_count : int
        The number of proposals.

    Returns
    -------
    SamplerState
        The next state.
    """
    if rows.shard is not None or rows.entries is not None:
        raise InputError(UNSUPPORTED_ROWS_MESSAGE)
    x = jnp.swapaxes(rows.tiles, 0, 1).reshape(rows.tiles.shape[1], -1)
    row_indices = jnp.arange(x.shape[1], dtype=jnp.int32)
    positions = jnp.arange(len(window), dtype=jnp.int32)[:, None]
    component_indices = jnp.ravel(state.labels).astype(jnp.int32)
    is_member = (component_indices[None] == window[:, None]) & is_admitted[:, None]
    is_movable = is_member.any(0) & (row_indices < rows.row_count)
    x = jnp.where(is_movable[None], x, x[:, :1])
    zeros = jnp.zeros((len(window), family.statistic_count), x.dtype)
    sum_statistics = family.compute_expected_statistics(zeros, x)[1]

    def evaluate_labels(labels: jax.Array, stats: jax.Array) -> _Labeling:
        is_member = labels[None] == positions
        log_marginals, logits = family.compute_collapsed_logits(state.hyper, stats, x, labels)
        log_prior, log_weights = compute_label_prior(stats, x, is_member)
        logits = jnp.where(is_admitted[:, None], logits + log_weights, -jnp.inf)
        probabilities = compute_softmax(apply_optimization_barrier(logits))[0]
        departures = jnp.where(is_movable[None] & ~is_member, probabilities, 0)
        return _Labeling(labels, stats, log_marginals.sum() + log_prior, departures)

    def compute_proposal(labeling: _Labeling, change_count: Array) -> jax.Array:
        """Compute q, of shape (window_size, padded_row_count)."""
        departure_probability = labeling.departures.sum(0)
        rate = jnp.minimum(change_count / departure_probability.sum(), 1)
        stays = jnp.maximum(1 - rate * departure_probability, 0)
        return jnp.where(
            labeling.labels[None] == positions, stays[None], rate * labeling.departures
        )

    def sum_log_probabilities(proposal: jax.Array, labels: jax.Array) -> jax.Array:
        probabilities = jnp.where(labels[None] == positions, proposal, 0).sum(0)
        return jnp.log(jnp.where(is_movable, probabilities, 1)).sum(dtype=float)

    def run_proposal(index: jax.Array, current: _Labeling) -> _Labeling:
        bits = stream.derive_child(index).generate_bits(row_indices)
        label_uniforms, uniforms = convert_to_uniform(bits[0]), convert_to_uniform(bits[1])
        change_count = (MIN_CHANGES * (MAX_CHANGES / MIN_CHANGES) ** uniforms[0]).astype(x.dtype)
        forward = apply_optimization_barrier(compute_proposal(current, change_count))
        labels = sample_categorical(forward, label_uniforms.astype(x.dtype))
        # The first iteration only evaluates the current labels, so that this is traced once.
        labels = apply_optimization_barrier(
            jnp.where(is_movable & (index > 0), labels, current.labels)
        )
        change = (labels[None] == positions).astype(x.dtype) - (current.labels[None] == positions)
        stats = current.stats + sum_statistics(change)
        stats = apply_optimization_barrier(jnp.where(stats[:, :1] > 0, stats, 0))
        proposed = evaluate_labels(labels, stats)
        log_ratio = proposed.log_target - current.log_target
        log_ratio += sum_log_probabilities(compute_proposal(proposed, change_count), current.labels)
        log_ratio -= sum_log_probabilities(forward, labels)
        return select_tree((index == 0) | (jnp.log(uniforms[1]) < log_ratio), proposed, current)

    labels = jnp.where(is_movable, is_member.argmax(0).astype(jnp.int32), -1)
    stats = jnp.asarray(state.stats)
    initial = _Labeling(labels, stats[window], jnp.zeros(()), jnp.zeros(is_member.shape, x.dtype))
    final = jax.lax.fori_loop(0, proposal_count + 1, run_proposal, initial)
    labels = jnp.where(is_movable, window[final.labels], component_indices)
    return state._replace(
        labels=labels.astype(state.labels.dtype).reshape(state.labels.shape),
        stats=stats.at[window].set(final.stats),
    )
