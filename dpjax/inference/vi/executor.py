"""Execution of variational iterations for several searches under one ``vmap``.

A search is a coroutine: it yields a request and is sent the reply. Each restart is therefore
sequential code, and restarts at different stages share a data pass. The iterations of an
``AscentRequest`` run in one compiled loop, so the host waits for the device only between moves.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from dpjax.inference.coroutines import delegate_requests
from dpjax.inference.vi.requests import (
    AscentReply,
    AscentRequest,
    Reply,
    Request,
    SearchCoroutine,
    run_host_iteration,
)
from dpjax.kernels.row_pass.rows import ROW_AXIS, Model, Rows
from dpjax.kernels.vi import cavi
from dpjax.kernels.vi.ascent import (
    Ascent,
    compute_momentum,
    extrapolate_state,
    start_ascent,
    update_ascent,
)
from dpjax.numerics.backend import Array, PyTree, index_tree, resize_axis, select_tree, stack_trees
from dpjax.numerics.precision import PrecisionLostError
from dpjax.runtime.capacity import MIN_CAPACITY, select_capacity
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.devices import REPLICATED, ROWS_SPEC, fetch_to_host, shard_function
from dpjax.runtime.threads import map_in_threads

# The merge candidate array has this many more rows than the capacity.
EXTRA_MERGE_CANDIDATES = 48
# An accelerator computes this many logits within the overhead of one call. Below it, padding is
# free, and fewer distinct capacities save compilations.
LOGITS_PER_CALL_OVERHEAD = 1 << 24
# A CPU computes this many multiply-adds of a pass within the overhead of one call.
CPU_CALL_OVERHEAD = 2e6
# One call runs at most this many iterations and multiply-adds, so that Ctrl-C takes effect.
MAX_CALL_ITERATIONS, MAX_CPU_CALL_WORK, MAX_ACCELERATOR_CALL_WORK = 32, 1e10, 1e13


class LoopLimits(NamedTuple):
    """The fields of each search's ``AscentRequest``, and the settings of the whole batch."""

    max_iterations: Array
    min_gain: Array
    max_momentum: Array
    waits_for_all: Array  # otherwise the loop ends as soon as one search needs the host
    needs_move_statistics: Array


class LoopResult(NamedTuple):
    """The results of ``run_iterations``, with a leading axis for the searches."""

    first_pass: Reply
    ascent: Ascent
    bounds: Array  # (search_count, MAX_CALL_ITERATIONS)
    iteration_count: Array
    imprecise: Array  # whether a pass without momentum needs float64


@compile_function()
def run_iterations(
    ascents: Ascent, model: Model, rows: Rows, merge_candidates: Array | None, limits: LoopLimits
) -> LoopResult:
    """Advance each of the stacked ``ascents`` to its limits, independently of the others."""

    @jax.jit  # It is traced once, for both the initial carry and the loop.
    @partial(jax.vmap, in_axes=(0, 0, 0, None))
    def advance_ascent(
        ascent: Ascent, candidates: Array | None, max_momentum: Array, needs_move_statistics: Array
    ) -> tuple[Reply, Ascent, Array]:
        momentum = compute_momentum(ascent, max_momentum)
        start = extrapolate_state(ascent, momentum)
        updated, info = _sum_shards(
            rows, *cavi.VI().step(start, model, rows, candidates, needs_move_statistics)
        )
        ascent = update_ascent(ascent, momentum, start, updated, info, model)
        return (updated, info), ascent, info.imprecise & (momentum == 0)

    def find_active(result: LoopResult) -> Array:
        has_converged = (result.ascent.gain < limits.min_gain) & (result.iteration_count > 0)
        return (result.iteration_count < limits.max_iterations) & ~has_converged

    def should_continue(result: LoopResult) -> Array:
        is_active = find_active(result)
        is_needed = jnp.where(limits.waits_for_all, is_active.any(), is_active.all())
        return is_needed & ~result.imprecise.any()

    def run_iteration(result: LoopResult) -> LoopResult:
        counts, is_first = result.iteration_count, result.iteration_count.max() == 0
        reply, ascent, imprecise = advance_ascent(
            result.ascent,
            merge_candidates,
            limits.max_momentum,
            limits.needs_move_statistics & is_first,
        )
        is_current = jnp.arange(MAX_CALL_ITERATIONS)[None] == counts[:, None]
        bounds = jnp.where(is_current, ascent.bound[:, None], result.bounds)
        first_pass = select_tree(is_first, reply, result.first_pass)
        advanced = LoopResult(first_pass, ascent, bounds, counts + 1, imprecise)
        return jax.vmap(select_tree)(find_active(result), advanced, result)

    arguments = ascents, merge_candidates, limits.max_momentum, limits.needs_move_statistics
    reply_types = jax.eval_shape(advance_ascent, *arguments)[0]
    search_count = len(ascents.bound)
    initial = LoopResult(
        jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), reply_types),
        ascents,
        jnp.zeros((search_count, MAX_CALL_ITERATIONS)),
        jnp.zeros(search_count, jnp.int32),
        jnp.zeros(search_count, bool),
    )
    return jax.lax.while_loop(should_continue, run_iteration, initial)


def _sum_shards(rows: Rows, updated: cavi.VariationalState, info: cavi.VariationalInfo) -> Reply:
    stats, entropy = rows.sum_across_shards((updated.stats, updated.entropy))
    if (move_statistics := info.move_statistics) is not None:
        merge_entropy, deletion_score = rows.sum_across_shards(
            (move_statistics.merge_entropy, move_statistics.deletion_score)
        )
        outlier_row = move_statistics.outlier_row + rows.tile_offset * rows.width
        info = info._replace(
            move_statistics=cavi.MoveStatistics(
                merge_entropy, deletion_score, move_statistics.outlier_score, outlier_row
            )
        )
    return updated._replace(stats=stats, entropy=entropy), info


def _shard_iterations(data: Dataset, has_moves: bool) -> Callable[..., LoopResult]:
    tile_spec: PyTree = PartitionSpec(None, ROW_AXIS)
    statistics_specs = cavi.MoveStatistics(REPLICATED, REPLICATED, tile_spec, tile_spec)
    info_specs = cavi.VariationalInfo(
        REPLICATED, REPLICATED, REPLICATED, statistics_specs if has_moves else REPLICATED
    )
    out_specs: PyTree = LoopResult((REPLICATED, info_specs), *[REPLICATED] * 4)
    in_specs = REPLICATED, REPLICATED, ROWS_SPEC, REPLICATED, REPLICATED
    return shard_function(run_iterations, data.mesh, in_specs, out_specs)


def run_searches_in_batch[Result](
    searches: Sequence[SearchCoroutine[Result]],
    model: Model,
    data: Dataset,
    dtype: DTypeLike,
    has_moves: bool,
    use_all_workers: bool,
) -> list[Result]:
    """Run searches to completion, with their iterations batched.

    Parameters
    ----------
    searches : sequence of generator
        Coroutines that yield a ``Request`` or an ``AscentRequest``.
    model : Model
        The weight prior and the component model.
    data : Dataset
        The rows.
    dtype : dtype
        The floating-point type of the rows.
    has_moves : bool
        Whether the searches change their truncations and request move statistics.
    use_all_workers : bool
        Whether each pass is divided among the worker threads.

    Returns
    -------
    list
        The return value of each search.

    Raises
    ------
    PrecisionLostError
        If ``dtype`` cannot resolve the logits.
    """
    rows = data.get_device_rows(dtype) if data.shards > 1 else data.get_rows(dtype)
    device_model = model if data.shards > 1 else jax.device_put(model, data.device)
    requests: dict[int, Request | AscentRequest] = {}
    results: dict[int, Result] = {}

    def split_rows(request: Request | AscentRequest) -> tuple[list[Rows], float]:
        """Divide the rows of a pass among the workers, and estimate its multiply-adds."""
        capacity = _select_request_capacity(request, data, has_moves)
        row_cost = data.estimate_row_cost(model.family.statistic_count) + 20
        work_per_row = len(searches) * capacity * row_cost
        used_rows = rows._replace(row_count=np.int32(request.row_count))
        can_split = use_all_workers and data.shards == 1
        parts = data.split_rows(used_rows, work_per_row) if can_split else [used_rows]
        return parts, work_per_row * request.row_count

    def route_request(request: Request | AscentRequest) -> SearchCoroutine[Any]:
        # Only the host can sum the parts of a divided pass.
        if isinstance(request, AscentRequest) and len(split_rows(request)[0]) > 1:
            return (yield from run_host_iteration(request, model))
        return (yield request)

    routed_searches = [delegate_requests(search, route_request) for search in searches]

    def send_reply(index: int, reply: Any) -> None:
        try:
            requests[index] = routed_searches[index].send(reply)
        except StopIteration as stop:
            results[index] = stop.value
            requests.pop(index, None)

    for index in range(len(searches)):
        send_reply(index, None)
    while requests:
        # Only requests of one shape share a pass, so that no search's rounding depends on the
        # progress of the others. Requests for more rows wait, and a selected one replaces them as
        # padding.
        shapes = {
            i: (request.row_count, _select_request_capacity(request, data, has_moves))
            for i, request in requests.items()
        }
        shape_counts = Counter(shapes.values())
        row_count, capacity = min(
            shape_counts, key=lambda shape: (shape[0], -shape_counts[shape], shape[1])
        )
        selected = [index for index in shapes if shapes[index] == (row_count, capacity)]
        batch = [
            requests[index if index in selected else selected[0]] for index in range(len(searches))
        ]
        parts, work = split_rows(batch[0])
        result = _run_batch(batch, capacity, device_model, data, parts, has_moves, work)
        for index in selected:
            send_reply(index, _extract_reply(result, index, requests[index]))
    return [results[index] for index in range(len(searches))]


def _count_components(request: Request | AscentRequest) -> int:
    return len((request if isinstance(request, Request) else request.ascent).state.stats)


def _select_request_capacity(
    request: Request | AscentRequest, data: Dataset, has_moves: bool
) -> int:
    if not has_moves:
        return _count_components(request)
    capacity = select_capacity(_count_components(request))
    if data.device.platform != "cpu" and capacity * request.row_count < LOGITS_PER_CALL_OVERHEAD:
        return max(1 << (capacity - 1).bit_length(), 2 * MIN_CAPACITY)
    return capacity


def should_wait_for_all(work_per_pass: float, logit_count: int, is_cpu: bool) -> bool:
    """Decide whether a pass in which some searches idle costs less than a return to the host."""
    return work_per_pass < CPU_CALL_OVERHEAD if is_cpu else logit_count < LOGITS_PER_CALL_OVERHEAD


def _resize_ascent(ascent: Ascent, capacity: int) -> Ascent:
    state = ascent.state._replace(stats=resize_axis(ascent.state.stats, capacity, 0))
    return ascent._replace(state=state, direction=resize_axis(ascent.direction, capacity, 0))


def _run_batch(
    batch: list[Request | AscentRequest],
    capacity: int,
    model: Model,
    data: Dataset,
    parts: list[Rows],
    has_moves: bool,
    work_per_pass: float,
) -> LoopResult:
    masks = np.zeros((len(batch), capacity + EXTRA_MERGE_CANDIDATES, capacity), bool)
    loops, needs_move_statistics = [], False
    for mask, request in zip(masks, batch, strict=True):
        if isinstance(request, AscentRequest):
            loops.append(request)
            continue
        loops.append(AscentRequest(start_ascent(request.state), request.row_count, 1, 0.0, 0.0))
        if (candidates := request.merge_candidates) is not None:
            mask[: len(candidates), : len(request.state.stats)] = candidates
            needs_move_statistics = True
    is_cpu = data.device.platform == "cpu"
    max_work = MAX_CPU_CALL_WORK if is_cpu else MAX_ACCELERATOR_CALL_WORK
    max_iterations = int(np.clip(max_work / work_per_pass, 1, MAX_CALL_ITERATIONS))
    limits = LoopLimits(
        np.array([min(loop.max_iterations, max_iterations) for loop in loops], np.int32),
        np.array([loop.min_gain for loop in loops], float),
        np.array([loop.max_momentum for loop in loops], float),
        np.array(should_wait_for_all(work_per_pass, capacity * batch[0].row_count, is_cpu)),
        np.array(needs_move_statistics),
    )
    ascents = stack_trees([_resize_ascent(loop.ascent, capacity) for loop in loops])
    run_loop = _shard_iterations(data, has_moves) if data.shards > 1 else run_iterations

    def process_rows(part: Rows) -> LoopResult:
        result = run_loop(ascents, model, part, masks if has_moves else None, limits)
        if not needs_move_statistics:
            updated, info = result.first_pass
            result = result._replace(first_pass=(updated, info._replace(move_statistics=None)))
        return fetch_to_host(result)

    result, *others = map_in_threads(data.device, process_rows, parts)
    for request, imprecise in zip(batch, result.imprecise, strict=True):
        if imprecise and not (isinstance(request, Request) and request.is_extrapolated):
            raise PrecisionLostError
    updated, info = result.first_pass
    for partial_state, partial_info in (other.first_pass for other in others):
        updated = updated._replace(
            stats=updated.stats + partial_state.stats,
            entropy=updated.entropy + partial_state.entropy,
        )
        info = info._replace(
            move_statistics=jax.tree.map(np.add, info.move_statistics, partial_info.move_statistics)
        )
    return result._replace(first_pass=(updated, info))


def _extract_reply(
    result: LoopResult, index: int, request: Request | AscentRequest
) -> Reply | AscentReply:
    component_count = _count_components(request)
    if isinstance(request, AscentRequest):
        ascent = _resize_ascent(index_tree(result.ascent, index), component_count)
        return AscentReply(
            ascent, np.asarray(result.bounds[index, : result.iteration_count[index]])
        )
    state, info = index_tree(result.first_pass, index)
    return state._replace(stats=state.stats[:component_count]), info._replace(
        natural_parameters=info.natural_parameters[:component_count]
    )
