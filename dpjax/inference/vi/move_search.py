"""The greedy move search and the restart loop that all variational fits share.

A move proposes a different number or arrangement of components. The proposal is optimized by a
short coordinate ascent, and replaces the current fit only if its ELBO is higher. A model supplies
its proposals and thresholds by subclassing ``MoveSet``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

import numpy as np

from dpjax.inference.coroutines import delegate_requests

# With fewer restarts, agreement among half of them is no evidence about the others.
MIN_RESTARTS_FOR_EARLY_STOP = 4


class ScoredFit(Protocol):
    @property
    def elbo(self) -> float:
        """The evidence lower bound."""


class MoveCounts(NamedTuple):
    """The position of a move search, from which it can be resumed."""

    move_index: int = 0  # in the move set's sequence of moves
    failure_count: int = 0  # consecutive moves without an improvement
    success_count: int = 0  # all moves with an improvement


class MoveSet[Fit: ScoredFit, Proposal](ABC):
    """The current fit of one restart, and the moves that can improve it.

    Attributes
    ----------
    fit : object
        The best fit so far.
    trace : list of float
        The ELBO of each accepted fit.
    """

    fit: Fit
    trace: list[float]

    @abstractmethod
    def propose_move(self, counts: MoveCounts) -> Generator[Proposal, bool, None]:
        """Yield the proposals of the move ``counts.move_index``.

        Each ``yield`` evaluates to whether its proposal was accepted as the new ``fit``.
        """

    @abstractmethod
    def should_stop(self, counts: MoveCounts) -> bool:
        """Decide whether to end the search before the next move."""

    def optimize_proposal(self, proposal: Proposal) -> Generator[Any, Any, Fit]:
        """Optimize a proposal by yielding iteration requests: by default, the proposal itself."""
        return (yield proposal)

    def get_acceptance_threshold(self, proposal: Proposal) -> float:
        """Get the ELBO that the optimized proposal must exceed."""
        return self.fit.elbo

    def is_improvement(self, previous: Fit) -> bool:
        """Decide whether the move that started from ``previous`` counts as a success."""
        return self.fit is not previous

    def should_repeat_move(self, counts: MoveCounts) -> bool:
        """Decide whether a successful move is repeated instead of followed by the next one."""
        return False

    def accept_fit(self, fit: Fit, threshold: float | None = None) -> bool:
        """Replace the current fit, unless the ELBO of ``fit`` does not exceed ``threshold``."""
        if accepted := threshold is None or bool(fit.elbo > threshold):
            self.fit = fit
            self.trace.append(fit.elbo)
        return accepted

    def try_proposal(self, proposal: Proposal) -> Generator[Any, Any, bool]:
        """Optimize a proposal, accept it if it exceeds its threshold, and return whether it did."""
        candidate = yield from self.optimize_proposal(proposal)
        return self.accept_fit(candidate, self.get_acceptance_threshold(proposal))


def run_move_search(
    move_set: MoveSet[Any, Any], counts: MoveCounts | None = None
) -> Generator[Any, Any, MoveCounts]:
    """Apply the moves of a move set to its fit until its stopping condition holds.

    Parameters
    ----------
    move_set : MoveSet
        The moves and the fit, which is updated in place.
    counts : MoveCounts, optional
        The position from which to resume an interrupted search.

    Returns
    -------
    generator
        A coroutine that yields the requests of ``move_set.optimize_proposal`` and returns the
        final ``MoveCounts``.
    """
    counts = counts or MoveCounts()
    while not move_set.should_stop(counts):
        previous = move_set.fit
        yield from delegate_requests(move_set.propose_move(counts), move_set.try_proposal)
        if move_set.is_improvement(previous):
            move_index = counts.move_index + (not move_set.should_repeat_move(counts))
            counts = MoveCounts(move_index, 0, counts.success_count + 1)
        else:
            counts = MoveCounts(
                counts.move_index + 1, counts.failure_count + 1, counts.success_count
            )
    return counts


def run_restarts[Search: MoveSet[Any, Any]](
    run_searches: Callable[[range], list[Search]],
    restart_count: int,
    elbo_tolerance: float | None = None,
) -> list[Search]:
    """Run restarts, and skip the second half if the first half reach the same optimum.

    Parameters
    ----------
    run_searches : callable
        Runs the restarts with the given indices, in threads or as a batch.
    restart_count : int
        The maximum number of restarts.
    elbo_tolerance : float, optional
        Restarts whose ELBOs differ by less than this many nats have reached the same optimum.
        By default, every restart is run.

    Returns
    -------
    list of MoveSet
        The restarts that were run, in index order.
    """
    if elbo_tolerance is None or restart_count < MIN_RESTARTS_FOR_EARLY_STOP:
        return run_searches(range(restart_count))
    searches = run_searches(range(restart_count // 2))
    if np.ptp([search.fit.elbo for search in searches]) < elbo_tolerance:
        return searches
    return searches + run_searches(range(len(searches), restart_count))
