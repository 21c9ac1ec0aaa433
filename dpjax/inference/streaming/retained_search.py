"""The move search on the retained rows, with frozen statistics for all other rows.

The other rows keep their q(z), so each of their clusters is one block of statistics, assigned as a
whole to the component that fits it best. Every proposal is therefore scored by a bound on the
evidence of all rows, and a cluster of a hundred rows among a billion counts as it would in memory.
"""

from dataclasses import dataclass, field

import numpy as np
from jax.typing import DTypeLike
from scipy.special import xlogy

from dpjax.inference.coroutines import delegate_requests
from dpjax.inference.streaming.data_pass import AccumulatedStatistics, assign_dataset
from dpjax.inference.vi import birth_moves, merge_moves
from dpjax.inference.vi.executor import run_searches_in_batch
from dpjax.inference.vi.requests import (
    AscentRequest,
    Reply,
    Request,
    SearchCoroutine,
    run_host_iteration,
)
from dpjax.inference.vi.search import MoveSearch, VariationalFit
from dpjax.inference.vi.subsample import create_subsample
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi
from dpjax.runtime.progress import Progress

# The rows of lowest likelihood are divided at these ranks, and each range is clustered.
OUTLIER_RANKS, CLUSTERS_PER_RANGE = (0, 32, 256, 1024, 4096), 3
# The relative residual of a float32 subtraction, for a cluster whose rows are all retained.
ROUNDING_TOLERANCE = 1e-5
# log(1 - r) for each frozen row, low enough to exclude its component from deletion.
FROZEN_DELETION_SCORE = -16.0


def clear_empty_components(
    totals: AccumulatedStatistics, original_counts: np.ndarray
) -> AccumulatedStatistics:
    """Remove the components that have no rows apart from rounding error.

    Parameters
    ----------
    totals : AccumulatedStatistics
        Sums that result from a subtraction.
    original_counts : numpy.ndarray of shape (component_count,)
        The row counts before the subtraction, which set the scale of the rounding error.

    Returns
    -------
    AccumulatedStatistics
        The sums of the remaining components.
    """
    min_counts = merge_moves.MIN_COMPONENT_SIZE + ROUNDING_TOLERANCE * original_counts
    is_occupied = (totals.stats[:, 0] > min_counts) | (totals.sizes > 0)
    return totals._replace(stats=totals.stats[is_occupied], sizes=totals.sizes[is_occupied])


def _assign_frozen_blocks(
    frozen: AccumulatedStatistics, state: cavi.VariationalState, model: Model
) -> np.ndarray:
    """Assign each frozen block to a component, as a (component_count, block_count) mask.

    The mixture weights are ignored, because they would assign a small cluster's block to a large
    cluster that overlaps it.
    """
    log_likelihood = (
        model.family.compute_expected_natural_parameters(state.hyper, state.stats) @ frozen.stats.T
    )
    return np.arange(len(state.stats))[:, None] == log_likelihood.argmax(0)


def _bound_merge_entropy(counts: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Bound the entropy lost by merging each set of ``members`` (set_count, len(counts))."""
    merged_counts = members @ counts
    return xlogy(merged_counts, merged_counts) - members @ xlogy(counts, counts)


def reassign_statistics(
    frozen: AccumulatedStatistics, state: cavi.VariationalState, model: Model
) -> AccumulatedStatistics:
    """Map frozen statistics to the components of a new state.

    Parameters
    ----------
    frozen : AccumulatedStatistics
        The sums over the discarded rows, by their previous components.
    state : VariationalState
        The new components.
    model : Model
        The weight prior and the component model.

    Returns
    -------
    AccumulatedStatistics
        The sums over the same rows, with a lower bound on their entropy.
    """
    assignments = _assign_frozen_blocks(frozen, state, model)
    entropy = frozen.entropy - _bound_merge_entropy(frozen.stats[:, 0], assignments).sum()
    return frozen._replace(
        stats=assignments @ frozen.stats, sizes=assignments @ frozen.sizes, entropy=entropy
    )


@dataclass
class RetainedRowSearch(MoveSearch):
    """A ``MoveSearch`` that adds ``frozen_statistics`` to every pass over ``data``."""

    frozen_statistics: AccumulatedStatistics = field(kw_only=True)

    def run(
        self, state: cavi.VariationalState, dtype: DTypeLike, progress: Progress
    ) -> tuple[VariationalFit, VariationalFit]:
        """Run the search from ``state``, and return the fits before and after its moves."""
        self.row_count, self.fit = self.data.row_count, VariationalFit(state, -np.inf)

        def run_phases() -> SearchCoroutine[VariationalFit]:
            yield from self.run_coordinate_ascent(self.row_count)
            before = self.fit
            if self.options.moves:
                yield from self.search_moves(
                    self.row_count, max_failed_moves=2, try_fine_partition=False
                )
                yield from self.run_coordinate_ascent(self.row_count)
            return before

        search = progress.track_steps(delegate_requests(run_phases(), self._execute_request))
        (before,) = run_searches_in_batch(
            [search], self.model, self.data, dtype, has_moves=True, use_all_workers=True
        )
        return before, self.fit

    def _execute_request(self, request: Request | AscentRequest) -> SearchCoroutine[object]:
        if isinstance(request, Request):
            return self._iterate_with_frozen_rows(request)
        # Extrapolated statistics could be invalid, and so could not assign the frozen rows.
        iteration = run_host_iteration(request._replace(max_momentum=0.0), self.model)
        return delegate_requests(iteration, self._iterate_with_frozen_rows)

    def _iterate_with_frozen_rows(self, request: Request) -> SearchCoroutine[Reply]:
        """Request an iteration on the retained rows, and add the frozen statistics to its reply."""
        (state, info), merge_candidates = (yield request), request.merge_candidates
        frozen = reassign_statistics(self.frozen_statistics, request.state, self.model)
        state = state._replace(
            stats=state.stats + frozen.stats, entropy=state.entropy + frozen.entropy
        )
        if merge_candidates is None or info.move_statistics is None:
            return state, info
        counts = frozen.stats[:, 0]
        move_statistics = info.move_statistics._replace(
            merge_entropy=info.move_statistics.merge_entropy[: len(merge_candidates)]
            + _bound_merge_entropy(counts, merge_candidates),
            deletion_score=info.move_statistics.deletion_score[: len(counts)]
            + FROZEN_DELETION_SCORE * counts,
        )
        return state, info._replace(move_statistics=move_statistics)

    def _propose_births(self, move_index: int) -> cavi.VariationalState:
        state = self.fit.state
        if move_index % 2 == 0:
            max_new_count = self._max_components - len(state.stats)
            new_stats = self._cluster_outliers(np.asarray(self._last_pass.natural_parameters))[
                :max_new_count
            ]
            return merge_moves.replace_statistics(state, np.concatenate([state.stats, new_stats]))
        # A split uses the retained rows alone, so the frozen rows need their own component.
        stats = super()._propose_births(move_index // 2).stats
        frozen = reassign_statistics(self.frozen_statistics, state, self.model).stats
        is_split = ~np.isin(state.stats[:, 0], stats[:, 0])
        return merge_moves.replace_statistics(
            state, np.concatenate([frozen[is_split], stats])[: self._max_components]
        )

    def _try_projection_splits(self) -> SearchCoroutine[bool]:
        """Make no such splits: the retained rows are not a uniform sample of any component."""
        yield from ()
        return False

    def _cluster_outliers(self, natural_parameters: np.ndarray) -> np.ndarray:
        """Cluster the rows of lowest likelihood, and return the statistics of the clusters."""
        family, data = self.model.family, self.data
        score = assign_dataset(family, data, natural_parameters, data.get_rows().tiles.dtype).score
        engine_score = data.to_engine_order(np.asarray(score))
        outlier_rows = np.argsort(engine_score, kind="stable")[: OUTLIER_RANKS[-1]]
        sample = create_subsample(
            family, data, data.take_rows(outlier_rows), data.take_weights(outlier_rows)
        )
        labels = np.zeros(len(outlier_rows), int)
        for range_index, ranks in enumerate(
            np.split(np.arange(len(outlier_rows)), OUTLIER_RANKS[1:-1])
        ):
            if len(ranks):
                range_labels = birth_moves.run_k_means(
                    sample.embedding[:, ranks], CLUSTERS_PER_RANGE, self.rng
                )
                labels[ranks] = range_index * CLUSTERS_PER_RANGE + range_labels
        return sample.sum_statistics(labels)
