"""One variational restart: coordinate ascent, with moves that select the truncation.

The optimized proposal of a move replaces the fit only if its ELBO is higher.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dpjax.errors import InputError
from dpjax.inference.vi import birth_moves, fine_partitions, merge_moves, projection_splits
from dpjax.inference.vi.executor import EXTRA_MERGE_CANDIDATES
from dpjax.inference.vi.move_search import MoveCounts, MoveSet, run_move_search
from dpjax.inference.vi.requests import AscentRequest, Request, SearchCoroutine
from dpjax.inference.vi.result import has_elbo_converged
from dpjax.inference.vi.subsample import Subsample, compute_partition_statistics, create_subsample
from dpjax.kernels.row_pass.constants import MAX_CAPACITY, MAX_CAPACITY_MESSAGE
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi
from dpjax.kernels.vi.ascent import MAX_MOMENTUM, Ascent, start_ascent, update_ascent
from dpjax.numerics.backend import Array
from dpjax.runtime.capacity import MIN_CAPACITY, select_capacity
from dpjax.runtime.dataset import MIN_SUBSAMPLE_SIZE, Dataset

# A proposal is optimized for this many iterations, or until one gains less than this per row.
MAX_PROPOSAL_ITERATIONS, PROPOSAL_TOLERANCE = 20, 3e-4
# At these iterations, components merge if their projected gain is below the gain of merging.
EARLY_MERGE_ITERATIONS = (3, 7, 12)
MIN_SIGNIFICANT_GAIN = 10.0  # nats
# The losses that lossy merges tolerate in turn, in nats per row.
MERGE_TOLERANCES = (0.03, 0.01, 0.003)
# The limit on consecutive failed moves is halved where a pass takes this many multiply-adds.
MAX_FAILED_MOVES, EXPENSIVE_PASS_COST = 4, 1e9
LARGE_CLUSTER_COUNT = 30
# Birth moves cycle through these split types, each adding this fraction of new clusters. A small
# fraction keeps the gain of one good split from being outweighed by many poor ones.
BIRTH_MOVES = (("binary", 1.0), ("multiway", 1.0), ("tail", 0.3), ("binary", 0.2), ("tail", 0.3))
# If births fail on this many rows, they are tried on more rows only if there are outliers.
SUFFICIENT_ROW_COUNT = 65_536
SAMPLE_ROWS_PER_CLUSTER = 256
OUTLIER_ROW_COUNT = 128
MAX_FINE_CLUSTER_COUNT = 2048
SNAPSHOT_FIELDS = ("stage", "converged", "exhausted", "fit")


class VariationalFit(NamedTuple):
    """A variational state and its ELBO."""

    state: cavi.VariationalState
    elbo: float
    info: cavi.VariationalInfo | None = None  # of the last pass, if it computed move statistics


@dataclass
class MoveSearch(MoveSet[VariationalFit, cavi.VariationalState]):
    """One restart of a mixture. Each move is a birth, followed by merges and deletions."""

    model: Model
    data: Dataset
    options: cavi.VI
    rng: np.random.Generator
    row_count: int = 0  # the search uses the first ``row_count`` rows
    trace: list[float] = field(default_factory=list)  # the fit's ELBO on those rows
    converged: bool = False
    exhausted: bool = False  # no birth succeeded on SUFFICIENT_ROW_COUNT rows
    fit: VariationalFit = field(init=False)
    stage: int = 0  # index of the subsample in use
    snapshot: dict[str, Any] | None = None  # the latest state that the search can resume from
    on_snapshot: Callable[[], None] = lambda: None
    _loop: tuple[Any, ...] = ()  # the variables of a loop that is to be resumed
    _max_failed_moves: int = 1
    _last_merge_pass: tuple[VariationalFit, np.ndarray] | None = None  # with its candidates

    def save_snapshot(self, *loop_variables: object) -> None:
        """Record the state, with the variables of the loop that is running, for a checkpoint."""
        self.snapshot = {name: getattr(self, name) for name in SNAPSHOT_FIELDS} | {
            "count": self.row_count,
            "trace": np.array(self.trace),
            "rng": self.rng.bit_generator.state,
            "_loop": loop_variables,
        }
        self.on_snapshot()

    def restore_snapshot(self, snapshot: dict[str, Any]) -> None:
        self.rng.bit_generator.state = snapshot["rng"]
        vars(self).update({name: snapshot[name] for name in SNAPSHOT_FIELDS})
        self.row_count, self._loop = snapshot["count"], snapshot["_loop"]
        self.trace, self.snapshot = snapshot["trace"].tolist(), snapshot

    def initialize_fit(self, row_count: int, cluster_count: int, labels: np.ndarray | None) -> None:
        """Initialize the fit from ``labels``, or by k-means on the first ``row_count`` rows."""
        self.row_count, cluster_count = row_count, min(cluster_count, self._max_components)
        if labels is None:
            sample = self._select_subsample(SAMPLE_ROWS_PER_CLUSTER * cluster_count, None)
            stats = sample.sum_statistics(
                birth_moves.run_k_means(sample.embedding, cluster_count, self.rng)
            )
        else:
            stats = compute_partition_statistics(
                self.model.family,
                self.data,
                self.data.take_rows,
                labels,
                self.data.take_weights(slice(None)),
            )
        is_occupied = stats[:, 0] > 0
        stats = merge_moves.sort_by_size(stats[is_occupied])
        if not self.options.moves:
            stats = np.pad(stats, [(0, max(cluster_count - len(stats), 0)), (0, 0)])
        self.fit = VariationalFit(
            cavi.create_state(stats, np.int32(len(stats)), self.model), -np.inf
        )

    def search_moves(
        self, row_count: int, max_failed_moves: int, try_fine_partition: bool
    ) -> SearchCoroutine[None]:
        """Make moves on the first ``row_count`` rows until births keep failing.

        The limit on consecutive failures starts at ``max_failed_moves``, and rises with the number
        of successful births.
        """
        saved_counts, self._loop, self._max_failed_moves = self._loop, (), max_failed_moves
        if not saved_counts:
            self.row_count, self.trace = row_count, []
            self.accept_fit((yield from self._extend_to_more_rows()))
            yield from self._try_lossy_merges()
            if self.exhausted and not self._has_outliers():
                return
            if try_fine_partition and (state := self._find_fine_partition()):
                self.accept_fit((yield from self._ascend_and_merge(state)), self.fit.elbo)
        counts = yield from run_move_search(self, MoveCounts(*saved_counts))
        while self.stage == 0 and (yield from self._try_projection_splits()):
            counts = yield from run_move_search(self)
        if try_fine_partition and row_count == self.data.row_count:
            yield from self._try_unmerged_fine_partition()
        self.exhausted = row_count >= SUFFICIENT_ROW_COUNT and not counts.success_count
        if len(self.fit.state.stats) >= MAX_CAPACITY:
            raise InputError(MAX_CAPACITY_MESSAGE)

    def propose_move(self, counts: MoveCounts) -> Generator[cavi.VariationalState, bool, None]:
        self.save_snapshot(*counts)
        yield self._propose_births(counts.move_index)

    def optimize_proposal(self, proposal: cavi.VariationalState) -> SearchCoroutine[VariationalFit]:
        return (yield from self._delete_components((yield from self._ascend_and_merge(proposal))))

    def is_improvement(self, previous: VariationalFit) -> bool:
        """Decide whether a birth's gain justifies its cost, or it found a separate cluster."""
        state, gain = self.fit.state, self.fit.elbo - previous.elbo
        cluster_count = len(state.stats)
        is_separated = state.entropy - previous.state.entropy < gain and gain > MIN_SIGNIFICANT_GAIN
        has_grown = cluster_count > len(previous.state.stats)
        if has_grown and is_separated and not self._is_pass_expensive:
            return True
        return gain > max(1, self.options.tol * self._component_cost * max(2, cluster_count / 15))

    def should_repeat_move(self, counts: MoveCounts) -> bool:
        # Only binary splits reach every cluster, and a rare cluster may be a union of several.
        return counts.move_index == 0 and self.row_count > MIN_SUBSAMPLE_SIZE

    def should_stop(self, counts: MoveCounts) -> bool:
        upper_limit = MAX_FAILED_MOVES // 2 if self._is_pass_expensive else MAX_FAILED_MOVES
        limit = max(self._max_failed_moves, min(1 + counts.success_count, upper_limit))
        return counts.failure_count >= limit

    @property
    def _last_pass(self) -> cavi.VariationalInfo:
        assert self.fit.info is not None
        return self.fit.info

    @property
    def _total_weight(self) -> float:
        """The number of rows that the rows in use stand for."""
        return self.row_count * self.data.mean_weight

    @property
    def _max_components(self) -> int:
        return min(int(self.model.prior.max_components), MAX_CAPACITY)

    @property
    def _component_cost(self) -> int:
        """The multiply-adds for each component in one pass."""
        return self.row_count * self.data.estimate_row_cost(self.model.family.statistic_count)

    @property
    def _is_pass_expensive(self) -> bool:
        cluster_count = len(self.fit.state.stats)
        # With many clusters a proposal takes more passes, and nearly always adds one.
        return (
            self._component_cost * cluster_count * max(cluster_count / LARGE_CLUSTER_COUNT, 1)
            > EXPENSIVE_PASS_COST
        )

    @property
    def _can_skip_passes(self) -> bool:
        """Whether the rows are so many that passes which only confirm a result are worth saving."""
        is_large = self.row_count >= SUFFICIENT_ROW_COUNT
        return is_large and self.options.moves and self.model.family.is_conjugate

    def run_coordinate_ascent(self, row_count: int) -> SearchCoroutine[None]:
        """Iterate without moves on the first ``row_count`` rows, to the options' tolerance."""
        state, iteration, *position = self._loop or (self.fit.state, 0)
        self.converged = False
        if not self._loop:
            if self.row_count != row_count or self.fit.elbo == -np.inf:
                self.row_count, self.trace = row_count, []
            if self.options.moves:
                state = merge_moves.replace_statistics(state, state.stats)
        min_gain = self.options.tol * self._total_weight or -np.inf
        if not self._loop and self.trace and self._can_skip_passes and self.fit.info is not None:
            # The last pass of the moves was an iteration too, and may have met the tolerance.
            previous_elbo = float(self.fit.info.elbo)
            if abs(self.fit.elbo - previous_elbo) < min_gain:
                self.trace = self.trace if len(self.trace) > 1 else [previous_elbo, *self.trace]
                self.converged = True
                return
        ascent = Ascent(state, *position) if position else start_ascent(state)
        self._loop = ()
        while iteration < self.options.max_iter and not self.converged:
            self.save_snapshot(ascent.state, iteration, *ascent[1:])
            ascent, bounds = yield self._request_ascent(
                ascent, self.options.max_iter - iteration, min_gain
            )
            self.trace += bounds[int(iteration == 0) :].tolist()
            iteration, self.converged = iteration + len(bounds), bool(ascent.gain < min_gain)
        self.accept_fit(
            VariationalFit(ascent.state, float(cavi.compute_elbo(ascent.state, self.model)))
        )
        self.converged |= len(self.trace) > 1 and self._has_converged()

    def _request_ascent(
        self, ascent: Ascent, max_iterations: int, min_gain: float
    ) -> AscentRequest:
        has_momentum = self.options.moves and self.model.family.is_conjugate
        max_momentum = MAX_MOMENTUM if has_momentum else 0.0
        return AscentRequest(ascent, self.row_count, max_iterations, min_gain, max_momentum)

    def _has_converged(self) -> bool:
        gain = self.trace[-1] - self.trace[-2]
        return bool(has_elbo_converged(gain, self.options.tol, self._total_weight))

    def _ascend_and_merge(self, state: cavi.VariationalState) -> SearchCoroutine[VariationalFit]:
        """Run a short coordinate ascent, and then merge until no merge increases the ELBO."""
        ascent, iteration = start_ascent(merge_moves.prune_components(state)), 0
        min_gain = PROPOSAL_TOLERANCE * self._total_weight
        while iteration < MAX_PROPOSAL_ITERATIONS and not ascent.gain < min_gain:
            if iteration in EARLY_MERGE_ITERATIONS:
                ascent, iteration = (yield from self._merge_early(ascent, min_gain)), iteration + 1
                continue
            end = min(
                i for i in (*EARLY_MERGE_ITERATIONS, MAX_PROPOSAL_ITERATIONS) if i > iteration
            )
            ascent, bounds = yield self._request_ascent(ascent, end - iteration, min_gain)
            iteration += len(bounds)
        return (yield from self._merge_components(ascent.state, 0.0))

    def _merge_early(self, ascent: Ascent, min_gain: float) -> SearchCoroutine[Ascent]:
        """Run an iteration without momentum, and merge where that gains more than ascent."""
        start, candidates = ascent.state, self._find_merge_candidates(ascent.state)
        state, info = yield Request(start, self.row_count, candidates)
        ascent = update_ascent(ascent, np.zeros(()), start, state, info, self.model)
        if ascent.gain < min_gain:
            return ascent
        parameter_change = (
            cavi.compute_logit_coefficients(state, self.model) - info.natural_parameters
        )
        gain_rate = abs((parameter_change * (state.stats - start.stats)).sum(1))
        projected_gain = MAX_PROPOSAL_ITERATIONS * np.asarray(gain_rate)
        merged = merge_moves.apply_merges(
            state, self.model, candidates, info.move_statistics, projected_gain
        )
        return ascent if merged is None else start_ascent(merged, ascent.bound)

    def _extend_to_more_rows(self) -> SearchCoroutine[VariationalFit]:
        """Optimize the fit on the current rows, in two passes if it is near a maximum."""
        state = self.fit.state
        if not (self.stage and self._can_skip_passes):
            return (yield from self.optimize_proposal(state))
        ascent, _ = yield self._request_ascent(
            start_ascent(merge_moves.prune_components(state)), 1, 0.0
        )
        fit = yield from self._merge_components(ascent.state, 0.0)
        assert fit.info is not None
        gain = fit.elbo - float(fit.info.elbo)
        if not has_elbo_converged(gain, PROPOSAL_TOLERANCE, self._total_weight):
            fit = yield from self._ascend_and_merge(fit.state)
        return (yield from self._delete_components(fit))

    def _merge_components(
        self, state: cavi.VariationalState, tolerance: float
    ) -> SearchCoroutine[VariationalFit]:
        """Merge after each iteration, while a merge loses under ``tolerance`` nats per row."""
        while True:
            state = merge_moves.prune_components(state)
            candidates = self._find_merge_candidates(state)
            state, info = yield Request(state, self.row_count, candidates)
            projected_gain = -tolerance * np.asarray(state.stats[:, 0])
            merged_state = merge_moves.apply_merges(
                state, self.model, candidates, info.move_statistics, projected_gain
            )
            if merged_state is None:
                fit = VariationalFit(state, float(cavi.compute_elbo(state, self.model)), info)
                self._last_merge_pass = fit, candidates
                return fit
            state = merged_state

    def _try_lossy_merges(self) -> SearchCoroutine[None]:
        """Merge fragments of overlapping clusters at a loss, which ascent may then recover."""
        for tolerance in MERGE_TOLERANCES if self.model.family.is_conjugate else ():
            if self._can_skip_passes and self._excludes_merges(tolerance):
                break
            state = (yield from self._merge_components(self.fit.state, tolerance)).state
            if len(state.stats) == len(self.fit.state.stats):
                break
            self.accept_fit((yield from self._ascend_and_merge(state)), self.fit.elbo)

    def _excludes_merges(self, tolerance: float) -> bool:
        """Check whether the fit's own pass shows that every merge loses more than ``tolerance``."""
        if self._last_merge_pass is None or self._last_merge_pass[0] is not self.fit:
            return False
        state, candidates = self.fit.state, self._last_merge_pass[1]
        projected_gain = -tolerance * np.asarray(state.stats[:, 0])
        statistics = self._last_pass.move_statistics
        return not merge_moves.apply_merges(
            state, self.model, candidates, statistics, projected_gain
        )

    def _find_merge_candidates(self, state: cavi.VariationalState) -> np.ndarray:
        if not self.model.family.is_conjugate:
            return np.zeros((0, len(state.stats)), bool)
        limit = min(3 * len(state.stats), len(state.stats) + EXTRA_MERGE_CANDIDATES)
        return merge_moves.find_merge_candidates(
            np.asarray(cavi.compute_logit_coefficients(state, self.model)),
            np.asarray(state.stats),
            limit,
        )

    def _delete_components(self, best: VariationalFit) -> SearchCoroutine[VariationalFit]:
        """Delete components until a deletion fails, doubling their number after a success.

        A nonconjugate family cannot merge, so each component that overlaps another is tried.
        """
        deletion_count, skipped_count = 1, 0
        while len(best.state.stats) > 1:
            state = best.state
            assert best.info is not None
            ranking = merge_moves.rank_deletion_candidates(state, self.model, best.info)
            deletion_indices = ranking[skipped_count:][: min(deletion_count, len(state.stats) - 1)]
            if not deletion_indices:
                break
            candidate = yield from self._ascend_and_merge(
                merge_moves.replace_statistics(state, np.delete(state.stats, deletion_indices, 0))
            )
            best = candidate if candidate.elbo > best.elbo else best
            if best is not candidate and len(deletion_indices) == 1:
                if self.model.family.is_conjugate:
                    break
                skipped_count += 1
            deletion_count = 2 * deletion_count if best is candidate else 1
        return best

    def _reshape_by_block(self, values: Array) -> np.ndarray:
        """Reshape per-tile outlier rows or scores to (2, number of blocks in use)."""
        block_count = -(-self.row_count // cavi.compute_outlier_block_size(self.data.width))
        return np.asarray(values).swapaxes(0, 1).reshape(2, -1)[:, :block_count]

    def _has_outliers(self) -> bool:
        """Test whether the lowest row score is far below the minimum of a typical block."""
        assert self._last_pass.move_statistics is not None
        scores = self._reshape_by_block(self._last_pass.move_statistics.outlier_score)[0]
        minimum, quartile, median = np.quantile(scores, [0, 0.25, 0.5])
        # In an exponential tail, ``median - quartile`` is about 0.9 of its scale.
        return len(scores) < 64 or median - minimum > (np.log(len(scores)) + 5) * (
            median - quartile
        )

    def _select_subsample(
        self, sample_size: int, move_statistics: cavi.MoveStatistics | None
    ) -> Subsample:
        """Select evenly spaced rows that represent all rows, and exceptional rows with weight 1."""
        sample_size = min(max(sample_size, 4096), self.row_count)
        row_indices = np.arange(sample_size) * self.row_count // sample_size
        weight = np.full(sample_size, self.row_count / sample_size)
        if move_statistics is not None and sample_size < self.row_count:
            scores = self._reshape_by_block(move_statistics.outlier_score)
            order = np.argsort(scores)[:, :OUTLIER_ROW_COUNT]
            outlier_rows = np.take_along_axis(
                self._reshape_by_block(move_statistics.outlier_row), order, 1
            )
            required_rows = self.data.required_rows
            outlier_rows = np.append(outlier_rows, required_rows[required_rows < self.row_count])
            weight[np.isin(row_indices, outlier_rows)] = 1
            row_indices = np.concatenate([row_indices, np.setdiff1d(outlier_rows, row_indices)])
            weight = np.pad(weight, (0, len(row_indices) - sample_size), constant_values=1)
        weight *= self.data.take_weights(row_indices)
        return create_subsample(
            self.model.family, self.data, self.data.take_rows(row_indices), weight
        )

    def _propose_births(self, move_index: int) -> cavi.VariationalState:
        state, cluster_count = self.fit.state, len(self.fit.state.stats)
        sample = self._select_subsample(
            SAMPLE_ROWS_PER_CLUSTER * cluster_count, self._last_pass.move_statistics
        )
        split_type, fraction = BIRTH_MOVES[move_index % len(BIRTH_MOVES)]
        max_components = min(
            select_capacity(2 * cluster_count),
            cluster_count + int(fraction * (cluster_count + 10)),
            self._max_components,
        )
        stats = birth_moves.split_components(
            sample,
            np.asarray(self._last_pass.natural_parameters),
            np.asarray(state.stats),
            max_components,
            split_type,
            self.rng,
        )
        return merge_moves.replace_statistics(state, stats)

    def _try_projection_splits(self) -> SearchCoroutine[bool]:
        """Split the components that are bimodal, and return whether the fit improved."""
        previous, stats = self.fit, np.asarray(self.fit.state.stats)
        proposed = projection_splits.split_bimodal_components(
            self._select_subsample(SAMPLE_ROWS_PER_CLUSTER * len(stats), None),
            np.asarray(self._last_pass.natural_parameters),
            stats,
            min(select_capacity(len(stats) + 1), self._max_components),
        )
        if proposed is not None:
            yield from self.try_proposal(merge_moves.replace_statistics(previous.state, proposed))
        return self.fit.elbo > previous.elbo + MIN_SIGNIFICANT_GAIN

    def _iterate_fine_states(self, max_cluster_count: int) -> Iterator[cavi.VariationalState]:
        """Yield partitions with more clusters than the fit, if the rows suffice for them."""
        max_cluster_count = min(
            self.row_count // (3 * (self.data.columns + 1)), max_cluster_count, self._max_components
        )
        if max_cluster_count >= MIN_CAPACITY:
            yield from fine_partitions.iterate_fine_states(
                self._select_subsample(self.row_count, None),
                self.model,
                range(len(self.fit.state.stats) + 1, max_cluster_count + 1),
                self.rng,
            )

    def _find_fine_partition(self) -> cavi.VariationalState | None:
        """Find a partition into many small clusters whose ELBO exceeds that of the fit, if any."""
        best = self.fit
        for state in self._iterate_fine_states(MAX_FINE_CLUSTER_COUNT):
            if (elbo := float(cavi.compute_elbo(state, self.model))) > best.elbo:
                best = VariationalFit(state, elbo)
        return best.state if best.elbo > self.fit.elbo else None

    def _try_unmerged_fine_partition(self) -> SearchCoroutine[None]:
        """Replace the fit by a fine partition that has more evidence, even at a lower ELBO."""
        threshold = fine_partitions.compute_partition_bound(self.fit.state, self.model)
        for initial_state in self._iterate_fine_states(MIN_CAPACITY):
            state = yield from fine_partitions.optimize_fine_state(
                initial_state, self.model, self.row_count, threshold + MIN_SIGNIFICANT_GAIN
            )
            if state is not None:
                self.trace = []
                self.accept_fit(VariationalFit(state, float(cavi.compute_elbo(state, self.model))))
