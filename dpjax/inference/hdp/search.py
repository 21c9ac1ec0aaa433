"""Variational restarts for grouped rows, with moves that select the truncation.

Words cluster only through the groups that they share, so splitting by the rows' own values, as
``inference.vi.search`` does, proposes nothing for them. Here a cluster is split by assigning its
groups to the new clusters. A proposal is accepted only if its ELBO is higher.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.inference.coroutines import delegate_requests, run_coroutine
from dpjax.inference.mcmc.chains import CPU_WORK_PER_CALL
from dpjax.inference.vi import merge_moves
from dpjax.inference.vi.move_search import MoveCounts, MoveSet, run_move_search
from dpjax.inference.vi.result import has_elbo_converged
from dpjax.inference.vi.search import (
    MAX_PROPOSAL_ITERATIONS,
    PROPOSAL_TOLERANCE,
    SUFFICIENT_ROW_COUNT,
)
from dpjax.inference.vi.subsample import sum_label_statistics
from dpjax.kernels.hdp import grouped_vi
from dpjax.kernels.row_pass.constants import MAX_CAPACITY, MAX_CAPACITY_MESSAGE
from dpjax.kernels.vi import cavi
from dpjax.numerics.backend import resize_axis
from dpjax.numerics.precision import PrecisionLostError
from dpjax.numerics.streams import derive_key_data
from dpjax.priors.hdp_weights import approximate_log_cluster_prior
from dpjax.runtime.capacity import select_capacity
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset, compute_subsample_sizes
from dpjax.runtime.progress import Progress
from dpjax.runtime.scoring import PARTITION_KEYS, sample_labels
from dpjax.runtime.threads import map_in_threads

SMOOTHED_ITERATIONS = 16
# The search uses a uniform subsample of at least this many rows for each word and group.
ROWS_PER_STATISTIC = 64
# A move counts as a success if it gains this many nats per row, and at least one nat.
MIN_GAIN_PER_ROW = 2e-3

_run_iterations = compile_function()(grouped_vi.run_iterations)


class GroupedFit(NamedTuple):
    """The result of a coordinate ascent on grouped rows."""

    state: cavi.VariationalState  # on the host, without padding components
    trace: list[float]  # the ELBO after each iteration of its last ascent
    converged: bool
    merge_entropy: np.ndarray

    @property
    def elbo(self) -> float:
        return self.trace[-1]


@dataclass
class GroupedSearch(MoveSet[GroupedFit, cavi.VariationalState]):
    """One restart. Each move is a birth, followed by deletions if it is accepted."""

    model: Any  # a ``HDPWeights`` and a ``GroupedComponentModel`` family
    data: Dataset
    options: cavi.VI
    rng: np.random.Generator
    progress: Progress
    max_failed_moves: int
    row_count: int = field(init=False)  # the search uses the first ``row_count`` rows
    trace: list[float] = field(init=False, default_factory=list)  # the ELBO on the rows in use
    fit: GroupedFit = field(init=False)

    def __post_init__(self) -> None:
        self.row_count = self.data.row_count

    def initialize_from_labels(self, labels: np.ndarray, capacity: int) -> cavi.VariationalState:
        """Create a state with at least ``capacity`` components from the rows' labels."""
        rows = self.data.get_rows()
        tiled = resize_axis(labels, rows.tiles[:, 0].size, 0).reshape(rows.label_shape)
        capacity = max(capacity, int(labels.max()) + 1)
        stats = np.asarray(
            sum_label_statistics(self.model.family, rows, tiled, select_capacity(capacity))
        )
        if self.data.weights is not None:
            stats = self._add_table_counts(*self.model.family.split_statistics(stats)[:2])
        return grouped_vi.create_state(stats[:capacity], self.model)

    def initialize_from_pooled_fit(
        self, stats: np.ndarray, group_sizes: np.ndarray
    ) -> cavi.VariationalState:
        """Create a state from the statistics of a fit that ignored the groups."""
        counts = np.outer(stats[:, 0], group_sizes / group_sizes.sum())
        state = grouped_vi.create_state(self._add_table_counts(stats, counts), self.model)
        return self._run_smoothed_iterations(state, 2)

    def initialize_from_groups(
        self, cluster_count: int, group_sizes: np.ndarray
    ) -> cavi.VariationalState:
        """Create a state by assigning the groups at random to ``cluster_count`` clusters."""
        inner = np.zeros((1, self.model.family.inner.statistic_count))
        inner[0, 0] = group_sizes.sum()
        if not self.model.family.has_only_indicators:
            inner = self.model.family.split_statistics(
                self.initialize_from_labels(np.zeros(1, np.int16), 1).stats
            )[0]
        if self.options.moves:
            min_row_count = max(
                SUFFICIENT_ROW_COUNT, ROWS_PER_STATISTIC * self.model.family.statistic_count
            )
            self.row_count = next(
                (
                    sample_size
                    for sample_size in compute_subsample_sizes(self.row_count)
                    if sample_size >= min_row_count
                ),
                self.row_count,
            )
        state = grouped_vi.create_state(
            self._add_table_counts(inner, group_sizes[None]), self.model
        )
        return self._split_components(state, np.array([cluster_count]))

    def run_search(self, state: cavi.VariationalState) -> None:
        """Make moves from ``state``, and then run coordinate ascent on all rows."""
        if self.options.moves:
            self.accept_fit(self._ascend_and_merge(state))
            deletions = delegate_requests(self._propose_deletions(), self.try_proposal)
            run_coroutine(deletions, self._ascend_and_merge)
            run_coroutine(run_move_search(self), self._ascend_and_merge)
            if len(self.fit.state.stats) >= MAX_CAPACITY:
                raise InputError(MAX_CAPACITY_MESSAGE)
            state = self.fit.state
        if self.row_count < self.data.row_count:
            self.row_count, self.trace = self.data.row_count, []
        self.fit = self._run_coordinate_ascent(state, self.options.max_iter, self.options.tol)
        self.trace += self.fit.trace

    def propose_move(self, counts: MoveCounts) -> Generator[cavi.VariationalState, bool, None]:
        if (yield self._propose_births(counts.failure_count)):
            yield from self._propose_deletions()

    def is_improvement(self, previous: GroupedFit) -> bool:
        return self.fit.elbo - previous.elbo > max(1, MIN_GAIN_PER_ROW * self.row_count)

    def should_stop(self, counts: MoveCounts) -> bool:
        return counts.failure_count >= self.max_failed_moves

    def _run_coordinate_ascent(
        self,
        state: cavi.VariationalState,
        max_iterations: int,
        tol: float,
        smoothed: bool = False,
        candidates: np.ndarray | None = None,
    ) -> GroupedFit:
        """Run coordinate ascent, and compute the merge entropy of any ``candidates``."""
        rows = self.data.get_rows()._replace(row_count=np.int32(self.row_count))
        component_count = len(state.stats)
        state, trace = _pad_state(state), list[float]()
        masks = np.zeros((len(state.stats),) * 2, bool)
        if candidates is not None:
            masks[: len(candidates), :component_count] = candidates
        state, *device_inputs = jax.device_put((state, self.model, rows), self.data.device)
        flags = np.bool_(smoothed), masks, np.bool_(candidates is not None)
        work = self.row_count * len(masks) * (self.data.estimate_row_cost(0) + 40)
        iterations_per_call = int(
            np.clip(CPU_WORK_PER_CALL // work, 1, grouped_vi.MAX_ITERATIONS_PER_CALL)
        )
        total_weight = self.row_count * self.data.mean_weight
        gain, min_gain = np.inf, np.float64(tol * total_weight if tol else -np.inf)
        while len(trace) < max_iterations and not (
            tol and has_elbo_converged(gain, tol, total_weight)
        ):
            steps = np.int32(min(iterations_per_call, max_iterations - len(trace)))
            last_elbo = np.float64(trace[-1] if trace else -np.inf)
            state, info, completed_count = _call_interruptibly(
                self.data,
                _run_iterations,
                state,
                *device_inputs,
                steps,
                min_gain,
                last_elbo,
                *flags,
            )
            trace += np.asarray(info.elbo)[: int(completed_count)].tolist()
            if info.imprecise or np.isnan(trace[-1]):
                raise PrecisionLostError
            gain = trace[-1] - trace[-2] if len(trace) > 1 else np.inf
            self.progress.advance(int(completed_count))
        state = jax.device_get(state)
        converged = bool(has_elbo_converged(gain, tol, total_weight))
        return GroupedFit(
            state._replace(stats=state.stats[:component_count]),
            trace,
            converged,
            np.asarray(info.merge_entropy),
        )

    def _run_smoothed_iterations(
        self, state: cavi.VariationalState, iterations: int = SMOOTHED_ITERATIONS
    ) -> cavi.VariationalState:
        state = self._run_coordinate_ascent(state, iterations, 0, smoothed=True).state
        return _replace_statistics(
            state, self._add_table_counts(*self.model.family.split_statistics(state.stats)[:2])
        )

    def _add_table_counts(self, inner: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Join statistics with approximately the smallest table counts that ``counts`` allow."""
        return self.model.family.join_statistics(inner, counts, np.minimum(counts, 1).sum(1))

    def _ascend_and_merge(self, proposal: cavi.VariationalState) -> GroupedFit:
        return self._merge_components(
            self._run_coordinate_ascent(
                _prune_components(proposal), MAX_PROPOSAL_ITERATIONS, PROPOSAL_TOLERANCE
            )
        )

    def _merge_components(self, best: GroupedFit) -> GroupedFit:
        """Apply the merges of positive estimated gain, for as long as the ELBO does not fall."""
        family, state, min_elbo = self.model.family, best.state, -np.inf
        while True:
            state = _prune_components(state)
            # Merge candidates have similar values, or are used by similar groups.
            natural_parameters = family.compute_smoothed_natural_parameters(
                state.hyper, state.stats, 1.0, np.float32
            )
            inner_parameters, group_parameters, _ = family.split_statistics(natural_parameters)
            capacity = select_capacity(len(state.stats))
            inner, counts, _ = family.split_statistics(state.stats.astype(np.float32))
            log_group_weights = group_parameters - np.log(inner[:, :1] + 1)
            similar_values = merge_moves.find_merge_candidates(
                inner_parameters, inner, capacity - capacity // 4
            )
            similar_groups = merge_moves.find_merge_candidates(
                np.pad(log_group_weights, [(0, 0), (1, 0)]),
                np.column_stack([inner[:, 0], counts]),
                capacity // 4,
            )
            candidates = np.concatenate([similar_values, similar_groups])
            fit = self._run_coordinate_ascent(state, 1, 0, candidates=candidates)
            if fit.elbo < min_elbo:
                return best
            best, min_elbo, merged_state = fit, fit.elbo, self._apply_merges(fit, candidates)
            if merged_state is None:
                return best
            state = merged_state

    def _apply_merges(
        self, fit: GroupedFit, candidates: np.ndarray
    ) -> cavi.VariationalState | None:
        family, state = self.model.family, fit.state
        stats, (alpha, gamma) = state.stats, state.alpha.mean

        def compute_cluster_scores(component_stats: np.ndarray) -> np.ndarray:
            inner, counts, table_counts = family.split_statistics(component_stats)
            shapes = alpha * np.maximum(table_counts, 1) / (stats[:, -1].sum() + gamma)
            log_cluster_weight = np.log(gamma) + state.penalty[1]
            return (
                family.inner.compute_log_marginal(state.hyper, inner)
                + approximate_log_cluster_prior(shapes, counts)
                + log_cluster_weight
            )

        merged_stats = candidates @ stats
        gain = (
            compute_cluster_scores(merged_stats)
            - candidates @ compute_cluster_scores(np.asarray(stats))
            - fit.merge_entropy[: len(candidates)]
        )
        is_unmerged, selected = merge_moves.select_disjoint_merges(candidates, gain)
        return (
            _replace_statistics(state, np.concatenate([stats[is_unmerged], merged_stats[selected]]))
            if selected
            else None
        )

    def _propose_deletions(self) -> Generator[cavi.VariationalState, bool, None]:
        """Propose to delete the smallest clusters: fewer at a time after a rejection."""
        deletion_count = max(len(self.fit.state.stats) // 8, 1)
        while deletion_count and len(self.fit.state.stats) > deletion_count:
            state = self.fit.state
            remaining = merge_moves.sort_by_size(np.asarray(state.stats))[:-deletion_count]
            if not (
                yield self._run_smoothed_iterations(
                    _replace_statistics(state, remaining), SMOOTHED_ITERATIONS // 4
                )
            ):
                deletion_count //= 8

    def _propose_births(self, failure_count: int) -> cavi.VariationalState:
        """Split every component in two, or after a failure a quarter, weighted by size."""
        state, cluster_count = self.fit.state, len(self.fit.state.stats)
        order = np.argsort(-state.stats[:, 0] * self.rng.exponential(size=cluster_count))
        requested_count = -(-cluster_count // 4) if failure_count else cluster_count
        split_counts = np.ones(cluster_count, int)
        split_counts[order[: min(requested_count, MAX_CAPACITY - cluster_count)]] = 2
        return self._split_components(state, split_counts)

    def _split_components(
        self, state: cavi.VariationalState, split_counts: np.ndarray
    ) -> cavi.VariationalState:
        """Split component k into ``split_counts[k]`` components, fitted to disjoint groups."""
        family, parent = self.model.family, np.repeat(np.arange(len(split_counts)), split_counts)
        inner, counts, _ = family.split_statistics(state.stats)
        group_assignments = (
            self.rng.permuted(np.indices(counts.shape)[1], axis=1) % split_counts[:, None]
        )
        child_index = np.arange(len(parent)) - (split_counts.cumsum() - split_counts)[parent]
        child_counts = np.where(
            group_assignments[parent] == child_index[:, None], counts[parent], 0
        )
        stats = self._add_table_counts((inner / split_counts[:, None])[parent], child_counts)
        state = self._run_coordinate_ascent(
            state._replace(stats=stats, truncation=np.int32(len(stats))), 1, 0, True
        ).state
        # Equal counts let each group choose among the new components without bias.
        stats = self._add_table_counts(
            family.split_statistics(state.stats)[0], (counts / split_counts[:, None])[parent]
        )
        return self._run_smoothed_iterations(state._replace(stats=stats))


def _replace_statistics(state: cavi.VariationalState, stats: np.ndarray) -> cavi.VariationalState:
    """Sort ``stats`` by decreasing table count, the order that stick breaking favors."""
    order = np.argsort(-stats[:, -1], kind="stable")
    return state._replace(stats=stats[order], truncation=np.int32(len(stats)))


def _prune_components(state: cavi.VariationalState) -> cavi.VariationalState:
    stats = np.asarray(state.stats)
    is_occupied = stats[:, 0] > merge_moves.MIN_COMPONENT_SIZE
    return _replace_statistics(state, stats[is_occupied])


def _pad_state(state: cavi.VariationalState) -> cavi.VariationalState:
    return state._replace(stats=resize_axis(state.stats, select_capacity(len(state.stats)), 0))


def _call_interruptibly[T](
    data: Dataset, compiled_function: Callable[..., T], *arguments: object
) -> T:
    """Call a function through the worker pool, which raises other workers' errors and Ctrl-C."""
    return map_in_threads(data.device, lambda values: compiled_function(*values), [arguments])[0]


def sample_grouped_partitions(
    model: Any, data: Dataset, state: cavi.VariationalState, draws: int, seed: int, stream: int = 0
) -> np.ndarray:
    """Sample partitions of grouped rows from q(z).

    Parameters
    ----------
    model : Model
        The hierarchical model.
    data : Dataset
        The rows with their group codes.
    state : VariationalState
        The fit that defines q(z).
    draws : int
        The number of partitions.
    seed, stream : int
        The seed, and the index of an independent random stream.

    Returns
    -------
    numpy.ndarray of shape (draws, row_count)
        Labels, in the row order of ``data``.
    """
    rows, key_data = data.get_rows(), derive_key_data(seed, PARTITION_KEYS, stream)
    natural_parameters = grouped_vi.compute_logit_coefficients(_pad_state(state), model)
    labels = _call_interruptibly(
        data, sample_labels, key_data, model.family, rows, natural_parameters, draws
    )
    return np.array(labels).swapaxes(0, 1).reshape(draws, -1)[:, : data.row_count]
