"""The shared move search and restart loop, on move sets with scripted ELBOs."""

from typing import NamedTuple

import pytest

from dpjax.inference.coroutines import run_coroutine
from dpjax.inference.vi.move_search import MoveCounts, MoveSet, run_move_search, run_restarts


class ScriptedFit(NamedTuple):
    elbo: float


class ScriptedMoves(MoveSet):
    """Move ``i`` proposes ``elbos[i]``. Two consecutive failures end the search."""

    def __init__(self, initial_elbo, elbos=()):
        self.fit, self.trace, self.elbos, self.outcomes = ScriptedFit(initial_elbo), [], elbos, []

    def propose_move(self, counts):
        self.outcomes.append((yield self.elbos[counts.move_index]))

    def should_stop(self, counts):
        return counts.failure_count == 2


ELBOS = [1.0, 1.0, 3.0, float("nan"), 2.0, 9.0]


def test_only_a_higher_elbo_is_accepted_and_a_success_resets_the_failure_count():
    move_set = ScriptedMoves(0.0, ELBOS)
    counts = run_coroutine(run_move_search(move_set), ScriptedFit)
    assert move_set.outcomes == [True, False, True, False, False]
    assert move_set.trace == [1.0, 3.0]
    assert counts == MoveCounts(move_index=5, failure_count=2, success_count=2)


def test_a_search_resumes_from_its_counts():
    move_set = ScriptedMoves(3.0, ELBOS)
    counts = run_coroutine(run_move_search(move_set, MoveCounts(4, 1, 2)), ScriptedFit)
    assert move_set.outcomes == [False]
    assert counts == MoveCounts(5, 2, 2)


@pytest.mark.parametrize(
    ("elbos", "elbo_tolerance", "expected_count"),
    [
        ([0.0, 0.1, 5.0, 5.0], 0.5, 2),
        ([0.0, 1.0, 5.0, 6.0, 7.0], 0.5, 5),
        ([0.0, 0.1, 5.0, 5.0], None, 4),
        ([0.0, 0.1, 5.0], 0.5, 3),
    ],
)
def test_restarts_stop_early_only_if_the_first_half_agree(elbos, elbo_tolerance, expected_count):
    searches = run_restarts(
        lambda indices: [ScriptedMoves(elbos[index]) for index in indices],
        len(elbos),
        elbo_tolerance,
    )
    assert [search.fit.elbo for search in searches] == elbos[:expected_count]
