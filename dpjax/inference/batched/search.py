"""The move search of ``inference.vi.search``, vectorized over the data sets of a batch.

Arrays have a leading axis of *runs*, each one restart on one data set. A proposal replaces a run's
fit only if its ELBO is higher. A run depends on its own data set and the seed alone, and is removed
from the arrays when it finishes.
"""

from collections.abc import Callable
from itertools import count

import jax
import numpy as np
from jax.typing import DTypeLike

from dpjax.inference.batched import initialization
from dpjax.inference.batched.batch import TILE_WIDTH, Batch
from dpjax.inference.vi.merge_moves import MIN_COMPONENT_SIZE
from dpjax.inference.vi.result import has_elbo_converged
from dpjax.inference.vi.search import PROPOSAL_TOLERANCE
from dpjax.kernels.row_pass.constants import INACTIVE_LOGIT
from dpjax.kernels.vi import cavi, move_rounds
from dpjax.kernels.vi.move_rounds import ITERATIONS_PER_ROUND, RoundResult
from dpjax.numerics.backend import Array, PyTree, index_tree, resize_axis
from dpjax.numerics.streams import derive_key_data

# A run uses the smaller capacity if it suffices. Above the cluster limit, it is fitted unbatched.
SMALL_CAPACITY, SEARCH_CAPACITY, MAX_CLUSTER_COUNT = 8, 16, 12
# A proposal is optimized for this many rounds, and after that only while components merge.
MAX_ROUNDS = 6
# In the first rounds, a merge must exceed the projected gain of this many iterations.
PROJECTED_ITERATIONS = (6, 3, 0)
# A run ends when all of these have failed consecutively. They must fail twice if any move has
# succeeded, or if there are too many clusters to split them all at once.
MOVES = ("split_binary", "delete", "split_tail", "merge")
MIN_MOVE_GAIN, MAX_MERGE_LOSS = 0.3, 10.0  # nats
# The ELBO loss in nats that is tolerated for each cluster of a fine partition.
FINE_CLUSTER_TOLERANCE = 5.0
SEARCH_STREAM = 3


class BatchedSearch:
    """The move searches of a batch.

    After ``search_moves``, ``best`` contains the fit of each run, and ``dataset_indices`` its data
    set. A fit is invalid if its data set is ``imprecise`` or ``has_too_many_clusters``.

    Parameters
    ----------
    batch : Batch
        The data sets.
    dtype : dtype
        The floating-point type of the rows.
    seed : int
        The seed of the initializations and the splits.
    """

    best: RoundResult
    dataset_indices: np.ndarray

    def __init__(self, batch: Batch, dtype: DTypeLike, seed: int) -> None:
        self.batch, self.dtype, self.seed = batch, dtype, seed
        self.imprecise, self.has_too_many_clusters = np.zeros((2, len(batch.row_counts)), bool)
        self.traces: list[list[float]] = []

    def search_moves(self, restart_count: int, keep_all: bool) -> None:
        """Search from each data set's best initialization, or with ``keep_all`` from each."""
        all_indices = np.arange(len(self.batch.row_counts))
        self.dataset_indices, results = all_indices.repeat(restart_count if keep_all else 1), []
        for restart in range(restart_count):
            state, _ = self._initialize_states(
                all_indices, initialization.create_initial_labels(self.batch, restart, self.seed)
            )
            results.append(
                self._ascend_and_merge(
                    all_indices,
                    _prune_components(state, np.asarray(state.stats[:, :SEARCH_CAPACITY])),
                )
            )
            if restart and not keep_all:
                _accept_improvements(results[0], all_indices, results.pop())
        self.best = jax.tree.map(lambda *x: np.stack(x, 1).reshape(-1, *x[0].shape[1:]), *results)
        self.traces = self.best.elbos[:, -1:].tolist()
        self._run_moves()
        exceeds_limit = self.best.state.truncation > MAX_CLUSTER_COUNT
        self.has_too_many_clusters[self.dataset_indices[exceeds_limit]] = True
        self._check_fine_partitions(self.best.elbos[:, -1].reshape(len(all_indices), -1).max(1))

    def run_coordinate_ascent(self, options: cavi.VI) -> np.ndarray:
        """Iterate without moves to ``options.tol``, and return whether each run converged."""
        active_runs = self._filter_valid_runs(np.arange(len(self.dataset_indices)))
        row_counts = self.batch.row_counts[self.dataset_indices]
        state, gain = index_tree(self.best.state, active_runs), np.full(len(row_counts), np.inf)
        for completed_count in range(0, options.max_iter, ITERATIONS_PER_ROUND):
            if not len(active_runs):
                break
            steps = min(ITERATIONS_PER_ROUND, options.max_iter - completed_count)
            results = self._run_round(
                self.dataset_indices[active_runs],
                _prune_components(state, np.asarray(state.stats)),
                steps,
                False,
            )
            _assign_leaves(self.best, active_runs, results)
            elbos = np.column_stack([results.elbos[:, :steps], results.elbos[:, -1]])
            self._extend_traces(active_runs, elbos[:, 1:])
            last_gain = elbos[:, -1] - elbos[:, -2]
            gain[active_runs] = last_gain
            has_converged = has_elbo_converged(
                gain[active_runs], options.tol, row_counts[active_runs]
            )
            should_continue = ~results.imprecise & ~(has_converged & (options.tol > 0))
            active_runs = active_runs[should_continue]
            state = index_tree(results.state, should_continue)
        return np.asarray(has_elbo_converged(gain, options.tol, row_counts))

    def _extend_traces(self, runs: np.ndarray, elbos: np.ndarray) -> None:
        for run, values in zip(runs.tolist(), elbos.tolist(), strict=True):
            self.traces[run] += values

    def _filter_valid_runs(self, runs: np.ndarray) -> np.ndarray:
        is_abandoned: np.ndarray = self.imprecise | self.has_too_many_clusters
        dataset_indices: np.ndarray = self.dataset_indices[runs]
        is_valid = ~is_abandoned[dataset_indices]
        return runs[is_valid]

    def _run_moves(self) -> None:
        active_runs = np.arange(len(self.dataset_indices))
        remaining_failures = len(MOVES) * (
            1 + (np.asarray(self.best.state.truncation) > SMALL_CAPACITY // 2)
        )
        for move_index in count():
            active_runs = self._filter_valid_runs(active_runs[remaining_failures[active_runs] > 0])
            if not len(active_runs):
                return
            remaining_failures[active_runs] -= 1
            fit = index_tree(self.best, active_runs)
            stats, is_feasible = self._propose_move(
                self.dataset_indices[active_runs], fit, move_index
            )
            if is_feasible.any():
                runs, previous_elbo = active_runs[is_feasible], fit.elbos[is_feasible, -1]
                candidate = self._ascend_and_merge(
                    self.dataset_indices[runs],
                    _prune_components(index_tree(fit.state, is_feasible), stats[is_feasible]),
                )
                is_better = _accept_improvements(self.best, runs, candidate)
                self._extend_traces(runs[is_better], np.asarray(candidate.elbos[is_better, -1:]))
                is_success = candidate.elbos[:, -1] > previous_elbo + MIN_MOVE_GAIN
                remaining_failures[runs[is_success]] = 2 * len(MOVES)

    def _propose_move(
        self, dataset_indices: np.ndarray, fit: RoundResult, move_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the proposed statistics of a move, and whether each run should try them."""
        move, stats = MOVES[move_index % len(MOVES)], np.asarray(fit.state.stats)
        partner, gain, _, deletion_gain = map(np.asarray, fit.move_gains)
        truncation = np.asarray(fit.state.truncation)
        if move == "delete":
            is_deleted = np.arange(SEARCH_CAPACITY) == deletion_gain.argmax(1)[:, None]
            is_feasible = (deletion_gain.max(1) > -2) & (truncation > 1)
            return stats * ~is_deleted[..., None], is_feasible
        if move == "merge":
            is_best_merge = np.arange(SEARCH_CAPACITY) == gain.argmax(1)[:, None]
            return _apply_merges(stats, partner, 1.0 * is_best_merge), gain.max(1) > -MAX_MERGE_LOSS
        is_feasible = truncation < min(
            SEARCH_CAPACITY, initialization.get_max_components(self.batch)
        )
        stats = self._split_components(dataset_indices, fit, move_index, move == "split_tail")
        return stats, is_feasible

    def _split_components(
        self, dataset_indices: np.ndarray, fit: RoundResult, move_index: int, split_tail: bool
    ) -> np.ndarray:
        """Split every component, or as many as the capacity allows, weighted by size."""
        cluster_counts = np.asarray(fit.state.truncation)
        key_data = derive_key_data(self.seed, SEARCH_STREAM, move_index)
        random_weights = np.random.default_rng(key_data).exponential(size=SEARCH_CAPACITY)
        order = np.argsort(-fit.state.stats[..., 0] * random_weights, kind="stable")
        split_index = np.arange(SEARCH_CAPACITY) - cluster_counts[:, None]
        is_new = (split_index >= 0) & (split_index < cluster_counts[:, None])
        is_new[:, initialization.get_max_components(self.batch) :] = False
        source = np.where(is_new, np.take_along_axis(order, split_index.clip(0), 1), -1).astype(
            np.int32
        )

        def split_runs(runs: np.ndarray, capacity: int) -> np.ndarray:
            run_datasets = dataset_indices[runs]
            embeddings = self.batch.embeddings[run_datasets].astype(self.dtype, copy=False)
            items = embeddings, fit.natural_parameters[runs, :capacity], source[runs, :capacity]
            shared = key_data, np.bool_(split_tail)
            stats = self.batch.map_function(
                move_rounds.split_components,
                self.dtype,
                capacity,
                dataset_indices[runs],
                items,
                shared,
            )
            return resize_axis(stats, SEARCH_CAPACITY, 1)

        return _map_by_capacity(cluster_counts + (cluster_counts + 1) // 2, split_runs)

    def _check_fine_partitions(self, elbo: np.ndarray) -> None:
        """Flag the data sets for which a fine hard partition comes close to ``elbo``.

        On a lattice of clusters, a few splits at a time gain nothing until nearly all are found.
        """
        batch, cluster_count = self.batch, 2 * SEARCH_CAPACITY
        max_seed_counts = initialization.compute_max_seed_counts(batch)
        max_by_row_count: np.ndarray = batch.row_counts // 3 // (batch.columns + 1)
        max_cluster_counts: np.ndarray = np.minimum(max_seed_counts, max_by_row_count)
        max_cluster_counts = max_cluster_counts.clip(min=cluster_count)
        max_cluster_counts[max_seed_counts <= SEARCH_CAPACITY] = 0
        seeds = initialization.iterate_seed_labels(batch, None)
        for seed_count, labels in zip(range(1, max_cluster_counts.max() + 1), seeds, strict=False):
            if seed_count == cluster_count:
                dataset_indices = np.flatnonzero(max_cluster_counts >= cluster_count)
                state, fine_elbo = self._initialize_states(
                    dataset_indices, labels[dataset_indices], cluster_count
                )
                threshold = fine_elbo + FINE_CLUSTER_TOLERANCE * state.truncation
                is_close = threshold > elbo[dataset_indices]
                self.has_too_many_clusters[dataset_indices[is_close]] = True
                cluster_count *= 2

    def _initialize_states(
        self, dataset_indices: np.ndarray, labels: np.ndarray, capacity: int = 2 * SEARCH_CAPACITY
    ) -> tuple[cavi.VariationalState, np.ndarray]:
        tiled = labels.reshape(len(labels), -1, TILE_WIDTH)
        return self.batch.map_function(
            move_rounds.initialize_state,
            self.dtype,
            capacity,
            dataset_indices,
            (tiled,),
            (),
            (capacity,),
        )

    def _ascend_and_merge(
        self, dataset_indices: np.ndarray, state: cavi.VariationalState
    ) -> RoundResult:
        """Alternate rounds of coordinate ascent and merges, until neither increases the ELBO."""
        active_runs = np.arange(len(dataset_indices))
        final_results = results = self._run_round(
            dataset_indices, state, ITERATIONS_PER_ROUND, True
        )
        for round_index in count(1):
            partner, gain, gain_rate, _ = map(np.asarray, results.move_gains)
            active_datasets = dataset_indices[active_runs]
            min_gain = PROPOSAL_TOLERANCE * self.batch.row_counts[active_datasets]
            is_rising = np.diff(results.elbos)[:, -1] > min_gain
            is_rising &= round_index < MAX_ROUNDS
            horizon = PROJECTED_ITERATIONS[min(round_index, len(PROJECTED_ITERATIONS)) - 1]
            pair_rate = gain_rate + np.take_along_axis(gain_rate, partner, 1)
            gain = gain - horizon * is_rising[:, None] * pair_rate
            state = _prune_components(
                results.state, _apply_merges(np.asarray(results.state.stats), partner, gain)
            )
            has_merged = state.truncation < results.state.truncation
            should_continue = (is_rising | has_merged) & ~results.imprecise
            if not len(active_runs := active_runs[should_continue]):
                break
            results = self._run_round(
                dataset_indices[active_runs],
                index_tree(state, should_continue),
                ITERATIONS_PER_ROUND,
                True,
            )
            _assign_leaves(final_results, active_runs, results)
        return final_results

    def _run_round(
        self,
        dataset_indices: np.ndarray,
        state: cavi.VariationalState,
        iterations: int,
        needs_move_gains: bool,
    ) -> RoundResult:
        def run_iterations(runs: np.ndarray, capacity: int) -> RoundResult:
            run_state = index_tree(state._replace(stats=state.stats[:, :capacity]), runs)
            shared = np.int32(iterations), np.bool_(needs_move_gains)
            results = self.batch.map_function(
                move_rounds.run_iterations,
                self.dtype,
                capacity,
                dataset_indices[runs],
                (run_state,),
                shared,
            )
            return _pad_result(results)

        results = _map_by_capacity(np.asarray(state.truncation), run_iterations)
        final_elbo = np.asarray(results.elbos[:, -1])
        results.imprecise[~np.isfinite(final_elbo)] = True
        self.imprecise[dataset_indices[results.imprecise]] = True
        return results


def _map_by_capacity[T](required_counts: np.ndarray, function: Callable[[np.ndarray, int], T]) -> T:
    """Call ``function(runs, capacity)`` for each of the two capacities, and join the results."""
    small_runs = np.flatnonzero(required_counts <= SMALL_CAPACITY)
    large_runs = np.flatnonzero(required_counts > SMALL_CAPACITY)
    if not len(small_runs):
        return function(large_runs, SEARCH_CAPACITY)
    if not len(large_runs):
        return function(small_runs, SMALL_CAPACITY)
    order = np.argsort(np.concatenate([small_runs, large_runs]))
    return jax.tree.map(
        lambda *parts: np.concatenate(parts)[order],
        function(small_runs, SMALL_CAPACITY),
        function(large_runs, SEARCH_CAPACITY),
    )


def _pad_result(results: RoundResult) -> RoundResult:
    """Pad a result with inactive components to ``SEARCH_CAPACITY``."""

    def pad_components(x: Array, fill: float = 0) -> np.ndarray:
        padded = np.full((len(x), SEARCH_CAPACITY, *x.shape[2:]), fill, x.dtype)
        padded[:, : x.shape[1]] = x
        return padded

    natural_parameters = pad_components(results.natural_parameters)
    natural_parameters[:, results.natural_parameters.shape[1] :, 0] = INACTIVE_LOGIT
    return results._replace(
        state=results.state._replace(stats=pad_components(results.state.stats)),
        natural_parameters=natural_parameters,
        move_gains=move_rounds.MoveGains(
            *map(pad_components, results.move_gains, (0, -np.inf, 0, -np.inf))
        ),
    )


def _assign_leaves(tree: PyTree, index: np.ndarray, values: PyTree) -> None:
    for destination, part in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        destination[index] = part


def _accept_improvements(best: RoundResult, runs: np.ndarray, candidate: RoundResult) -> np.ndarray:
    candidate_elbo, best_elbo = candidate.elbos[:, -1], best.elbos[runs, -1]
    is_better = np.asarray(candidate_elbo > best_elbo)
    _assign_leaves(best, runs[is_better], index_tree(candidate, is_better))
    return is_better


def _prune_components(state: cavi.VariationalState, stats: np.ndarray) -> cavi.VariationalState:
    """Apply ``merge_moves.prune_components`` to the ``stats`` of each run."""
    order = np.argsort(-stats[..., 0], kind="stable")
    runs = np.arange(len(stats))[:, None]
    stats = stats[runs, order]
    is_occupied = stats[..., 0] > MIN_COMPONENT_SIZE
    return state._replace(
        stats=stats * is_occupied[..., None], truncation=is_occupied.sum(1, dtype=np.int32)
    )


def _apply_merges(stats: np.ndarray, partner: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Apply the disjoint merges of positive gain, the largest gain first."""
    stats, gain, runs = stats.copy(), gain.copy(), np.arange(len(stats))
    while len(runs := runs[gain[runs].max(1) > 0]):
        first = gain[runs].argmax(1)
        second = partner[runs, first]
        stats[runs, first] += stats[runs, second]
        stats[runs, second], gain[runs, first], gain[runs, second] = 0, 0, 0
        has_merged_partner = (partner[runs] == first[:, None]) | (partner[runs] == second[:, None])
        remaining_gain = np.where(has_merged_partner, 0, gain[runs])
        gain[runs] = remaining_gain
    return stats
