"""What the split–merge moves share: the choice of clusters, and the Metropolis–Hastings decision.

With equal probability, a move proposes to split one cluster or to merge two, chosen uniformly. If
it proposes the split {A, B} of one of K clusters with probability q, it accepts with the ratio

    p(A, B) / p(A ∪ B) × [2 / (K (K + 1))] / [q / K],

and it accepts the reverse merge with the inverse. Atoms and weights are integrated out.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.kernels.mcmc.sweep import SamplerState, count_rows
from dpjax.kernels.row_pass.rows import IntegerScalar, Model, Rows
from dpjax.numerics.random_sources import sample_true_index
from dpjax.numerics.streams import RandomStream

type Move = Callable[[RandomStream, SamplerState, Model, Rows], tuple[SamplerState, jax.Array]]
"""Returns the next state, and whether it proposed a split when no component was empty."""


class ClusterPair(NamedTuple):
    """The components of one proposal. For a split, the second is empty."""

    indices: jax.Array  # (2,)
    is_split: jax.Array
    is_possible: jax.Array
    overflow: jax.Array


def repeat_move(
    move: Move,
    stream: RandomStream,
    state: SamplerState,
    model: Model,
    rows: Rows,
    move_count: IntegerScalar,
) -> tuple[SamplerState, jax.Array]:
    """Run ``move`` ``move_count`` times, on ``rows`` whose missing values have been imputed."""
    no_missing_values = np.zeros((rows.tiles.shape[1], 0), bool)
    model = model._replace(family=model.family.configure_missing_values(no_missing_values))

    def run_move(
        move_index: jax.Array, carry: tuple[SamplerState, jax.Array]
    ) -> tuple[SamplerState, jax.Array]:
        state, overflow = move(stream.derive_child(move_index), carry[0], model, rows)
        return state, carry[1] | overflow

    return jax.lax.fori_loop(0, move_count, run_move, (state, jnp.array(False)))


def select_cluster_pair(state: SamplerState, uniforms: jax.Array) -> ClusterPair:
    """Select a cluster to split or two to merge, from three ``uniforms``."""
    occupied = jnp.asarray(state.stats)[:, 0] > 0
    is_split = uniforms[0] < 0.5
    first = sample_true_index(occupied, uniforms[1])
    other = sample_true_index(occupied.at[first].set(False), uniforms[2])
    second = jnp.where(is_split, jnp.argmin(occupied).astype(jnp.int32), other)
    overflow = is_split & occupied.all()
    is_possible = jnp.where(is_split, ~overflow, occupied.sum() > 1)
    return ClusterPair(jnp.stack([first, second]), is_split, is_possible, overflow)


def decide_proposal(
    state: SamplerState,
    model: Model,
    rows: Rows,
    pair: ClusterPair,
    split_stats: jax.Array,
    log_proposal: jax.Array,
    uniform: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Accept or reject a split or a merge.

    Parameters
    ----------
    state, model, rows
        The arguments of the move.
    pair : ClusterPair
        The selected components.
    split_stats : jax.Array of shape (2, statistic_count)
        Statistics of the proposed halves of a split, or of the two clusters of a merge.
    log_proposal : jax.Array of shape ()
        log q, the probability of proposing that split of their union.
    uniform : jax.Array of shape ()
        The variate that decides.

    Returns
    -------
    accepted : jax.Array of shape ()
    stats : jax.Array of shape (capacity, statistic_count)
        The statistics of the next state.
    """
    stats = jnp.asarray(state.stats)
    cluster_count = (stats[:, 0] > 0).sum(dtype=float)
    merged_cluster_count = jnp.where(pair.is_split, cluster_count, cluster_count - 1)
    # The state's own sum has a different rounding error, which the ratio would multiply by n.
    merged_stats = split_stats.sum(0)
    log_marginal = model.family.compute_log_marginal(
        state.hyper, jnp.concatenate([split_stats, merged_stats[None]])
    )
    log_ratio = log_marginal[0] + log_marginal[1] - log_marginal[2]
    log_ratio += model.prior.compute_log_split_ratio(
        state.alpha, split_stats[:, 0], merged_cluster_count, count_rows(rows)
    )
    log_ratio += jnp.log(2 / (merged_cluster_count + 1))
    log_ratio -= log_proposal
    accepted = pair.is_possible & (split_stats[:, 0] > 0).all()
    accepted &= jnp.log(uniform) < jnp.where(pair.is_split, log_ratio, -log_ratio)
    merged = jnp.stack([merged_stats, jnp.zeros_like(merged_stats)])
    proposed = stats.at[pair.indices].set(jnp.where(pair.is_split, split_stats, merged))
    return accepted, jnp.where(accepted, proposed, stats)
