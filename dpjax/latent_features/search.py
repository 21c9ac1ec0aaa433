"""Variational restarts for latent features: moves on growing subsamples of the rows."""

from collections.abc import Callable, Generator
from functools import partial
from typing import NamedTuple

import numpy as np

from dpjax.inference.context import FitContext
from dpjax.inference.coroutines import delegate_requests, run_coroutine
from dpjax.inference.vi.move_search import MoveCounts, MoveSet, run_move_search, run_restarts
from dpjax.latent_features import moves
from dpjax.latent_features.coordinate_ascent import FeatureFit, RowSubsample
from dpjax.latent_features.model import MAX_FEATURES, LinearGaussianIBP
from dpjax.runtime.dataset import Dataset, compute_subsample_sizes
from dpjax.runtime.progress import Progress
from dpjax.runtime.threads import map_in_threads

TRIAL_ITERATIONS, FINAL_ITERATIONS = 30, 500
# Limits on the cycles through all moves, and on the proposals that one move has accepted.
MAX_CYCLES, MAX_ACCEPTED_PROPOSALS = 50, 8
# Restarts this many nats below the best are in modes of negligible posterior mass.
MAX_ELBO_DEFICIT = 20.0
# Restarts whose ELBOs differ by less than this many nats have reached the same optimum.
RESTART_ELBO_TOLERANCE = 2.0


class FeatureProposal(NamedTuple):
    """A request for coordinate ascent from new assignment probabilities."""

    assignments: np.ndarray  # (feature_count, row_count)
    max_iterations: int
    min_elbo: float  # the acceptance threshold


type FeatureMove = Generator[FeatureProposal, bool, None]


class FeatureSearch(MoveSet[FeatureFit, FeatureProposal]):
    """One restart. It cycles through its moves until all have failed on the same fit."""

    def __init__(
        self, ibp: LinearGaussianIBP, rng: np.random.Generator, progress: Progress
    ) -> None:
        self.ibp, self.rng, self.progress = ibp, rng, progress
        self.converged = False
        self._moves: list[Callable[[], FeatureMove]] = []

    def initialize_fit(
        self, rows: RowSubsample, assignments: np.ndarray, hyper: np.ndarray
    ) -> None:
        """Run coordinate ascent on ``rows`` from ``assignments`` (feature_count, row_count)."""
        self.rows, self.fit = (
            rows,
            rows.run_coordinate_ascent(self.ibp, assignments, hyper, FINAL_ITERATIONS),
        )
        self.trace = list(self.fit.elbos)

    def search_first_subsample(self, rows: RowSubsample, start_by_unmixing: bool) -> None:
        """Start without features, and search with every move."""
        self.initialize_fit(rows, np.zeros((0, rows.row_count)), np.asarray(self.ibp.start))
        if start_by_unmixing:
            move = self._repeat_proposals(self.propose_unmixing)
            run_coroutine(delegate_requests(move, self.try_proposal), self._run_ascent)
        self.search_moves(use_all_moves=True)

    def extend_to_rows(self, rows: RowSubsample) -> None:
        """Continue on more rows, which may reveal features too rare for the last subsample."""
        assignments = self._regress_assignments(rows)
        assignments[:, : self.rows.row_count] = self.fit.probabilities[1:]
        self.initialize_fit(rows, assignments, self.fit.factors.hyper)
        self.search_moves(use_all_moves=False)

    def search_moves(self, use_all_moves: bool) -> None:
        """Search with splits, removals and births, and optionally with the more costly moves."""
        x, rng = self.rows.x, self.rng
        proposers = [
            lambda: moves.propose_splits(x, self.fit, rng, use_all_moves),
            lambda: moves.propose_removals(self.fit),
        ]
        if use_all_moves:
            proposers += [
                self.propose_unmixing,
                lambda: iter([self._regress_assignments(self.rows)]),
                lambda: moves.propose_exchanges(self.fit),
                lambda: moves.propose_joint_births(x, self.fit, rng),
            ]
        self._moves = [partial(self._repeat_proposals, proposer) for proposer in proposers]
        self._moves.append(self._propose_births)
        counts = run_coroutine(run_move_search(self), self._run_ascent)
        self.converged = counts.failure_count == len(self._moves)

    def propose_move(self, counts: MoveCounts) -> FeatureMove:
        yield from self._moves[counts.move_index % len(self._moves)]()
        if not self.fit.converged:
            yield self._create_proposal(self.fit.probabilities[1:], FINAL_ITERATIONS, margin=0)

    def get_acceptance_threshold(self, proposal: FeatureProposal) -> float:
        return proposal.min_elbo

    def should_stop(self, counts: MoveCounts) -> bool:
        move_count = len(self._moves)
        return counts.failure_count == move_count or counts.move_index == MAX_CYCLES * move_count

    def propose_unmixing(self) -> moves.Proposals:
        """Propose assignments that replace all features at once."""
        return moves.propose_unmixing(self.ibp, self.rows.x, self.fit, self.rng)

    def _propose_births(self) -> FeatureMove:
        """Add twice as many features after each acceptance, as the data may need hundreds."""
        birth_count, failure_count = 1, 0
        while failure_count < 2:
            birth_count = min(birth_count, max(MAX_FEATURES + 1 - len(self.fit.counts), 1))
            assignments = moves.propose_births(self.rows.x, self.fit, birth_count, failure_count)
            if (yield self._create_proposal(assignments)):
                birth_count *= 2
            else:
                birth_count, failure_count = 1, failure_count + (birth_count == 1)

    def _repeat_proposals(self, propose: Callable[[], moves.Proposals]) -> FeatureMove:
        """Propose afresh after each acceptance, until every proposal for one fit is rejected."""
        for _ in range(MAX_ACCEPTED_PROPOSALS):
            for assignments in propose():
                if (yield self._create_proposal(assignments)):
                    break
            else:
                return

    def _create_proposal(
        self, assignments: np.ndarray, max_iterations: int = TRIAL_ITERATIONS, margin: float = 10
    ) -> FeatureProposal:
        """Create a proposal that must gain ``margin`` times the convergence tolerance."""
        if self.ibp.offset_scale:
            # A feature and its complement fit equally well, and the prior prefers the rarer.
            is_common = assignments.mean(1, keepdims=True) > 0.75
            assignments = np.where(is_common, 1 - assignments, assignments)
        min_elbo = self.fit.elbo + margin * self.rows.tolerance
        return FeatureProposal(assignments, max_iterations, min_elbo)

    def _run_ascent(self, proposal: FeatureProposal) -> FeatureFit:
        assignments, max_iterations, min_elbo = proposal
        hyper = self.fit.factors.hyper
        trial = self.rows.run_coordinate_ascent(
            self.ibp, assignments, hyper, max_iterations, min_elbo
        )
        self.progress.advance(len(trial.elbos))
        return trial

    def _regress_assignments(self, rows: RowSubsample) -> np.ndarray:
        factors, counts = self.fit.factors, self.fit.counts
        return rows.regress_assignments(
            factors.values, factors.hyper[1], counts[1:] / (counts[0] + 1)
        )


def search_features(
    ibp: LinearGaussianIBP, data: Dataset, context: FitContext, max_kept: int
) -> tuple[list[FeatureSearch], int]:
    """Fit latent features by variational inference with restarts.

    Parameters
    ----------
    ibp : LinearGaussianIBP
        The model.
    data : Dataset
        The rows, in shuffled order.
    context : FitContext
        The run settings. ``context.schedule.chains`` is the number of restarts.
    max_kept : int
        The maximum number of restarts to continue beyond the first subsample.

    Returns
    -------
    searches : list of FeatureSearch
        The best restarts, fitted to all rows, in order of decreasing ELBO.
    near_best_count : int
        The number of restarts within ``MAX_ELBO_DEFICIT`` of the best on the first subsample.
    """
    first_row_count, *later_row_counts = compute_subsample_sizes(data.row_count)
    rows = RowSubsample(data, first_row_count)

    def run_search(index: int) -> FeatureSearch:
        rng = np.random.default_rng([context.seed, index])
        search = FeatureSearch(ibp, rng, context.progress)
        # Some restarts propose all features at once, and the others add them one at a time.
        search.search_first_subsample(rows, start_by_unmixing=index % 2 == 0)
        return search

    run_searches = partial(map_in_threads, data.device, run_search)
    searches = _select_near_best(
        run_restarts(run_searches, context.schedule.chains, RESTART_ELBO_TOLERANCE)
    )
    near_best_count, searches = len(searches), searches[:max_kept]
    for row_count in later_row_counts:
        extend_search = partial(FeatureSearch.extend_to_rows, rows=RowSubsample(data, row_count))
        map_in_threads(data.device, extend_search, searches)
    return _select_near_best(searches), near_best_count


def _select_near_best(searches: list[FeatureSearch]) -> list[FeatureSearch]:
    searches = sorted(searches, key=lambda search: -search.fit.elbo)
    min_elbo = searches[0].fit.elbo - MAX_ELBO_DEFICIT
    return [search for search in searches if search.fit.elbo > min_elbo]
