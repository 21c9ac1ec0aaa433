"""The data behind a ``Posterior`` of grouped rows.

As a ``PosteriorRepresentation``, it is the mixture with the shared weights β, which are the
expected weights of a new group. Given β, the weights of group j are Dirichlet(α β + its counts),
with the remainder last. M is the state count, K the capacity and J the group count.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from dpjax.data.groups import Groups
from dpjax.diagnostics.convergence import Diagnostics
from dpjax.inference.context import FitContext
from dpjax.inference.hdp.search import sample_grouped_partitions
from dpjax.inference.vi.result import VariationalResult
from dpjax.kernels.row_pass.rows import Model
from dpjax.numerics.backend import PyTree, index_tree
from dpjax.numerics.random_sources import HostRandomSource, RandomSource
from dpjax.partitions.distances import split_into_batches
from dpjax.posterior.clusters import (
    MAX_CLUSTER_DRAWS,
    MAX_DRAWN_VALUES,
    MIN_CLUSTER_DRAWS,
    Estimate,
)
from dpjax.posterior.representations import (
    compute_stick_weights,
    count_clusters,
    resolve_draw_count,
)
from dpjax.processes.sticks import compute_tail_counts, sample_sticks
from dpjax.runtime.dataset import Dataset

# The Gamma shape of an unused component, whose draws underflow to zero.
UNUSED_SHAPE = 1e-300


class GroupedRepresentation:
    """The shared weights and the group weights, for both samplers and variational fits."""

    model: Model
    data: Dataset
    groups: Groups
    hyper: PyTree
    stats: np.ndarray  # (M, K, statistic_count), over all groups
    counts: np.ndarray  # (M, K, J)
    alpha: np.ndarray  # (M,)
    sticks: np.ndarray  # (M, K, 2): Beta shapes of β's sticks; the first is 0 if unused
    diagnostics: Diagnostics
    elbo: np.ndarray | None
    # Subclasses define these as attributes or as cached properties.
    partitions: Any
    traces: Any

    def get_state_indices(self, draws: np.ndarray) -> np.ndarray:
        return draws % len(self.stats)

    def compute_mean_weights(self, states: np.ndarray) -> np.ndarray:
        shapes = self.sticks[states]
        with np.errstate(divide="ignore"):
            mean_sticks: np.ndarray = shapes / shapes.sum(-1, keepdims=True)
            return compute_stick_weights(np.log(mean_sticks))

    def sample_weights(self, random_source: RandomSource, states: np.ndarray) -> np.ndarray:
        shapes = self.sticks[states]
        shapes = np.maximum(shapes, UNUSED_SHAPE)
        return compute_stick_weights(np.asarray(sample_sticks(random_source, shapes)))

    def _compute_group_shapes(
        self, shared: np.ndarray, states: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Compute the Dirichlet shapes (len(states), K + 1, len(codes)) of the given groups.

        ``shared`` is β, of shape (len(states), K + 1). The code J denotes a new group.
        """
        prior_shapes: np.ndarray = self.alpha[states, None] * shared
        shapes = prior_shapes[..., None].repeat(len(codes), -1)
        is_known, components = codes < len(self.groups.ids), np.arange(self.counts.shape[1])
        known_indices = np.ix_(states, components, codes[is_known])
        shapes[:, :-1, is_known] += self.counts[known_indices]
        return shapes

    def compute_mean_group_weights(self, states: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Compute the expected weights (len(states), K + 1, len(codes)) of the given groups."""
        shapes = self._compute_group_shapes(self.compute_mean_weights(states), states, codes)
        return shapes / shapes.sum(1, keepdims=True)

    def draw_group_weights(
        self, random_source: RandomSource, states: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Draw the group weights once per state, in the layout of ``mean_group_weights``."""
        return _sample_dirichlet(
            random_source,
            self._compute_group_shapes(self.sample_weights(random_source, states), states, codes),
        )

    def compute_cluster_weights(
        self,
        states: np.ndarray,
        matched: np.ndarray,
        cluster_count: int,
        random_source: RandomSource,
    ) -> Estimate:
        """Estimate the weight of each cluster in each group.

        Parameters
        ----------
        states : numpy.ndarray of shape (state_count,)
            The indices of the states to average over.
        matched : numpy.ndarray of shape (state_count, K)
            The cluster of each component, or -1. A cluster's weight sums over its components.
        cluster_count : int
            The number of clusters.
        random_source : RandomSource
            The source of the draws for the credible intervals.

        Returns
        -------
        Estimate
            Arrays of shape (J, cluster_count).
        """
        group_count, capacity = len(self.groups.ids), matched.shape[1]
        draw_count = int(
            min(
                max(MAX_DRAWN_VALUES // (group_count * capacity), MIN_CLUSTER_DRAWS),
                MAX_CLUSTER_DRAWS,
            )
        )
        state_indices = np.arange(draw_count) * len(states) // draw_count
        # The last row gathers the remainder and the components that match no cluster.
        cluster_indices: np.ndarray = np.pad(matched, [(0, 0), (0, 1)], constant_values=-1) % (
            cluster_count + 1
        )
        membership: np.ndarray = (
            cluster_indices[:, None, :] == np.arange(cluster_count + 1)[:, None]
        ).astype(float)
        mean, drawn = (
            self.compute_mean_weights(states),
            self.sample_weights(random_source, states[state_indices]),
        )
        estimates = []
        for batch in split_into_batches(
            group_count, max(draw_count, len(states)) * capacity, MAX_DRAWN_VALUES
        ):
            codes = np.arange(batch.start, batch.stop)
            means = membership @ self._compute_group_shapes(mean, states, codes)
            draws = _sample_dirichlet(
                random_source,
                membership[state_indices]
                @ self._compute_group_shapes(drawn, states[state_indices], codes),
            )
            value = (means / means.sum(1, keepdims=True)).mean(0)
            estimates.append(Estimate.from_draws(draws)._replace(value=value))
        return Estimate(
            *(np.concatenate(arrays, 1)[:-1].T for arrays in zip(*estimates, strict=True))
        )


class GroupedMCMCRepresentation(GroupedRepresentation):
    """The stored states of the sampler. Given table counts m, β is Dirichlet(m_1, …, m_K, γ)."""

    def __init__(self, sampled: Any, data: Dataset, groups: Groups) -> None:
        prior, family = sampled.model
        self.model, self.data, self.groups = Model(prior, family.inner), data, groups
        self.hyper, self.partitions, self.traces = sampled.hyper, sampled.partitions, sampled.traces
        self.diagnostics, self.elbo = sampled.diagnostics, None
        self.stats, counts, table_counts = family.split_statistics(sampled.stats)
        self.counts, (self.alpha, gamma) = counts.astype(np.int32), sampled.alpha.T
        self.sticks = np.stack(
            [table_counts, gamma[:, None] + compute_tail_counts(table_counts)], -1
        )


class GroupedVariationalRepresentation(GroupedRepresentation):
    """A variational fit, which has one state. Partitions are drawn from q(z) on first access."""

    def __init__(
        self,
        model: Any,  # an ``HDPWeights`` and a ``GroupedComponentModel``
        grouped_data: Dataset,
        result: VariationalResult,
        data: Dataset,
        groups: Groups,
        context: FitContext,
    ) -> None:
        (prior, family), state = model, result.state
        self.model, self.data, self.groups = Model(prior, family.inner), data, groups
        self.hyper, (self.stats, self.counts, table_counts) = index_tree(
            (state.hyper, family.split_statistics(state.stats)), np.newaxis
        )
        self.alpha = state.alpha.mean[:1]
        self.sticks = prior.shared.compute_stick_shapes(state.alpha.mean[1:], table_counts)
        self.elbo = result.elbo_trace + data.scaling.log_constant
        self.diagnostics = Diagnostics(result.problems, restart_gaps=result.restart_gaps)
        self._draw_count = resolve_draw_count(
            context.schedule.draws, data.row_count, bytes_per_label=2
        )
        self._grouped_model, self._grouped_data = model, grouped_data
        self._state, self._seed = state, context.seed

    @cached_property
    def partitions(self) -> np.ndarray:
        labels = sample_grouped_partitions(
            self._grouped_model, self._grouped_data, self._state, self._draw_count, self._seed
        )
        return self.data.to_user_order(labels)[None]

    @cached_property
    def traces(self) -> dict[str, np.ndarray]:
        prior, state = self._grouped_model.prior, self._state
        random_source = HostRandomSource(np.random.default_rng(self._seed))
        drawn = prior.sample_concentrations(random_source, state.alpha, self._draw_count)
        return {
            "num_clusters": count_clusters(self.partitions),
            **prior.get_traced_values(drawn[None]),
        }


def _sample_dirichlet(random_source: RandomSource, shapes: np.ndarray) -> np.ndarray:
    log_gammas: np.ndarray = np.asarray(random_source.log_gamma(shapes.clip(min=UNUSED_SHAPE)))
    return softmax(log_gammas, axis=1)
