"""The requests that a variational search yields, and their replies."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi
from dpjax.kernels.vi.ascent import Ascent, compute_momentum, extrapolate_state, update_ascent


class Request(NamedTuple):
    """The input of one iteration. With ``merge_candidates``, it also computes move statistics."""

    state: cavi.VariationalState  # on the host, without padding components
    row_count: int  # the iteration uses the first ``row_count`` rows
    merge_candidates: np.ndarray | None = None  # Boolean, (candidate_count, component_count)
    is_extrapolated: bool = False  # if so, a loss of precision is reported instead of raised


class AscentRequest(NamedTuple):
    """Iterations that need no decision of the host. At least one of them is run."""

    ascent: Ascent
    row_count: int
    max_iterations: int
    min_gain: float  # an iteration that gains fewer nats is the last
    max_momentum: float


class AscentReply(NamedTuple):
    """The position after the iterations of an ``AscentRequest``, and the bound after each."""

    ascent: Ascent
    bounds: np.ndarray

    @property
    def iteration_count(self) -> int:
        """The number of iterations that were run."""
        return len(self.bounds)


type Reply = tuple[cavi.VariationalState, cavi.VariationalInfo]
type SearchCoroutine[Result] = Generator[Request | AscentRequest, Any, Result]


def run_host_iteration(
    request: AscentRequest, model: Model
) -> Generator[Request, Reply, AscentReply]:
    """Run one iteration of ``request`` as a ``Request``, for passes that the host completes."""
    momentum = compute_momentum(request.ascent, request.max_momentum)
    start = extrapolate_state(request.ascent, momentum)
    updated, info = yield Request(start, request.row_count, is_extrapolated=bool(momentum))
    with np.errstate(invalid="ignore", over="ignore"):
        ascent = update_ascent(request.ascent, momentum, start, updated, info, model)
    return AscentReply(ascent, np.array([ascent.bound]))
