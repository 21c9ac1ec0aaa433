"""The data behind a ``Posterior``: the stored states of a sampler, or a variational fit.

Both provide M states, each with the sufficient statistics of K components, from which the weights
and atoms follow in closed form. They also provide partitions, each of which belongs to one state.
"""

from functools import cached_property
from typing import Protocol

import jax
import numpy as np
from scipy.special import logsumexp

from dpjax.data.table import is_device_matrix
from dpjax.diagnostics.convergence import Diagnostics
from dpjax.inference.mcmc.history import MCMCResult
from dpjax.inference.vi.result import VariationalResult
from dpjax.kernels.row_pass.rows import Model
from dpjax.numerics.backend import PyTree, index_tree
from dpjax.numerics.random_sources import HostRandomSource, RandomSource
from dpjax.priors.base import MIN_SHAPE
from dpjax.processes.sticks import log_stick_weights, sample_sticks
from dpjax.runtime.capacity import DRAW_BUDGET_BYTES, MIN_STORED_DRAWS
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.patterns import RowPatterns, sample_patterns
from dpjax.runtime.scoring import sample_partitions

# Stratified sampling of partitions multiplies two draw indices, which must not overflow.
MAX_VARIATIONAL_DRAWS = 1 << 16
# With more draws, few rows share a pattern. This is at least the default number of draws.
MAX_PATTERN_DRAWS = 200


class PosteriorRepresentation(Protocol):
    """The interface through which a ``Posterior`` reads the result of any method."""

    model: Model
    data: Dataset
    hyper: PyTree  # (M, …)
    stats: np.ndarray  # (M, K, statistic_count)
    diagnostics: Diagnostics
    elbo: np.ndarray | None

    @property
    def partitions(self) -> np.ndarray:
        """Component indices of shape (chains, stored_draws, row_count), in the user's row order."""

    @property
    def traces(self) -> dict[str, np.ndarray]:
        """Traces of label-invariant quantities, each of shape (chains, draws)."""

    def get_state_indices(self, draws: np.ndarray) -> np.ndarray:
        """Return the state index of each stored draw; ``draws`` indexes all chains in sequence."""

    def compute_mean_weights(self, states: np.ndarray) -> np.ndarray:
        """Compute the expected weights, of shape (len(states), K + 1), with the remainder last."""

    def sample_weights(self, random_source: RandomSource, states: np.ndarray) -> np.ndarray:
        """Draw the weights once for each of ``states``, in the layout of ``mean_weights``."""


class MCMCRepresentation:
    """The stored states of a sampler. Given a partition, the weights are Dirichlet distributed."""

    elbo: np.ndarray | None = None

    def __init__(self, model: Model, data: Dataset, result: MCMCResult) -> None:
        self.model, self.data = model, data
        states, traces, self.diagnostics = result
        self.traces = _convert_counts_to_int(traces)
        chains, draws = states.stats.shape[:2]
        labels = data.to_user_order(np.asarray(states.labels).reshape(chains * draws, -1))
        self.partitions = labels.reshape(chains, draws, -1)
        capacity = np.flatnonzero(states.stats[..., 0].any((0, 1)))[-1] + 1
        self.stats, self.hyper, self.alpha = jax.tree.map(
            lambda leaf: leaf.reshape(chains * draws, *leaf.shape[2:]),
            (states.stats[:, :, :capacity], states.hyper, states.alpha),
        )

    def get_state_indices(self, draws: np.ndarray) -> np.ndarray:
        return draws

    def _compute_dirichlet_shapes(self, states: np.ndarray) -> np.ndarray:
        shapes = self.model.prior.compute_partition_shapes(
            self.alpha[states], self.stats[states, :, 0]
        )
        return np.column_stack(shapes)

    def compute_mean_weights(self, states: np.ndarray) -> np.ndarray:
        shapes = self._compute_dirichlet_shapes(states)
        return shapes / shapes.sum(1, keepdims=True)

    def sample_weights(self, random_source: RandomSource, states: np.ndarray) -> np.ndarray:
        shapes = self._compute_dirichlet_shapes(states)
        log_gammas = np.where(
            shapes > 0, random_source.log_gamma(np.where(shapes > 0, shapes, 1)), -np.inf
        )
        return np.exp(log_gammas - logsumexp(log_gammas, axis=1, keepdims=True))


class VariationalRepresentation:
    """A variational fit, which has one state. Partitions are drawn from q(z) on first access."""

    def __init__(
        self, model: Model, data: Dataset, result: VariationalResult, draws: int | None, seed: int
    ) -> None:
        self.model, self.data, self.state = model, data, result.state
        self.hyper = index_tree(self.state.hyper, np.newaxis)
        self.stats: np.ndarray = np.asarray(self.state.stats)[np.newaxis]
        self.elbo: np.ndarray | None = result.elbo_trace + data.scaling.log_constant
        self.diagnostics = Diagnostics(result.problems, restart_gaps=result.restart_gaps)
        self._draw_count, self._seed = resolve_draw_count(draws, data.row_count), seed
        self._stick_shapes = self.model.prior.compute_stick_shapes(
            self.state.alpha, self.state.stats[:, 0]
        )

    @cached_property
    def partitions(self) -> np.ndarray:
        labels = sample_partitions(self.model, self.data, self.state, self._draw_count, self._seed)
        return self.data.to_user_order(labels)[None]

    @cached_property
    def patterns(self) -> RowPatterns | None:
        """``partitions`` compressed on the device; None for small tables and for loaded results."""
        if not is_device_matrix(self.data.values) or not hasattr(self, "state"):
            return None
        if self._draw_count > MAX_PATTERN_DRAWS or self.data.weights is not None:
            return None
        return sample_patterns(self.model, self.data, self.state, self._draw_count, self._seed)

    @cached_property
    def traces(self) -> dict[str, np.ndarray]:
        random_source, prior = HostRandomSource(np.random.default_rng(self._seed)), self.model.prior
        cluster_counts = self._compute_cluster_counts()
        alpha = prior.sample_approximate_alpha(
            random_source, self.state.alpha, np.asarray(self.state.stats[:, 0]), cluster_counts
        )
        return _convert_counts_to_int(
            {"num_clusters": cluster_counts, **prior.get_traced_values(alpha)}
        )

    def _compute_cluster_counts(self) -> np.ndarray:
        return count_clusters(self.patterns.draws[None] if self.patterns else self.partitions)

    def get_state_indices(self, draws: np.ndarray) -> np.ndarray:
        return np.zeros_like(draws)

    def compute_mean_weights(self, states: np.ndarray) -> np.ndarray:
        sticks = np.log(self._stick_shapes / self._stick_shapes.sum(1, keepdims=True))
        return self._compute_weights(np.broadcast_to(sticks, (len(states), *sticks.shape)))

    def sample_weights(self, random_source: RandomSource, states: np.ndarray) -> np.ndarray:
        shapes = np.broadcast_to(self._stick_shapes, (len(states), *self._stick_shapes.shape))
        return self._compute_weights(np.asarray(sample_sticks(random_source, shapes)))

    def _compute_weights(self, sticks: np.ndarray) -> np.ndarray:
        weights = compute_stick_weights(sticks)
        weights[:, -1] *= self._stick_shapes[-1, 1] > MIN_SHAPE
        return weights


def resolve_draw_count(draws: int | None, row_count: int, bytes_per_label: int = 1) -> int:
    """Get the number of partitions to draw from a variational fit, within the memory budget."""
    draws = draws or int(min(max(2e6 / row_count, 16), 200))
    max_stored_draws = max(DRAW_BUDGET_BYTES // (bytes_per_label * row_count), MIN_STORED_DRAWS)
    return min(draws, max_stored_draws, MAX_VARIATIONAL_DRAWS)


def count_clusters(partitions: np.ndarray) -> np.ndarray:
    """Count the distinct labels in ``partitions`` (chains, draws, row_count): (chains, draws)."""
    return np.array([[np.count_nonzero(np.bincount(z)) for z in chain] for chain in partitions])


def _convert_counts_to_int(traces: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: x.astype(int) if name.startswith("num_") else x for name, x in traces.items()}


def compute_stick_weights(sticks: np.ndarray) -> np.ndarray:
    """Convert log stick proportions (M, K, 2) to weights (M, K + 1), with the remainder last."""
    return np.exp(np.column_stack(log_stick_weights(sticks)))
