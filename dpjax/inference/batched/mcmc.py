"""MCMC on a batch. Data sets advance by equal segments, each under its own stopping rule.

The random numbers of a sweep depend on the chain and the sweep index alone. A segment may therefore
overrun warm-up or sampling and be truncated, or be replayed with a larger capacity.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dpjax.inference.batched.batch import UNBATCHED_CAPACITY, Batch, Problem
from dpjax.inference.batched.search import SEARCH_CAPACITY
from dpjax.inference.batched.vi import fit_batch
from dpjax.inference.context import FitContext
from dpjax.inference.coroutines import delegate_requests
from dpjax.inference.mcmc.history import (
    MAX_INITIALIZATIONS,
    UNFINISHED_WARMUP,
    ChainHistory,
    MCMCResult,
    get_partitions,
    summarize_mixture_chains,
)
from dpjax.inference.mcmc.initialization import (
    INITIALIZATION_VI,
    count_required_components,
    disperse_labels,
    select_initial_capacity,
)
from dpjax.inference.mcmc.schedule import (
    resolve_max_sweeps,
    schedule_sweeps,
)
from dpjax.inference.mcmc.sweeps import (
    compact_state,
    derive_chain_keys,
    initialize_states,
    sweep_chain,
)
from dpjax.kernels.mcmc.sweep import Sampler, SamplerState
from dpjax.kernels.row_pass import scoring
from dpjax.kernels.row_pass.rows import Model, Rows
from dpjax.kernels.vi import cavi
from dpjax.numerics.backend import Array, PyTree, index_tree, resize_axis, stack_trees
from dpjax.numerics.streams import derive_key_data
from dpjax.runtime.capacity import round_up_capacity
from dpjax.runtime.scoring import PARTITION_KEYS

# A multiple of the default ``split_merge_every``, so that all data sets move in the same sweeps.
SEGMENT_LENGTH = 64
# A data set that needs more than the maximum capacity is fitted unbatched.
MIN_BATCHED_CAPACITY, MAX_BATCHED_CAPACITY = 24, 256
# Active data sets keep their draws in memory, so only enough for this many calls run at a time.
ACTIVE_CALL_COUNT = 3


class _Request(NamedTuple):
    states: SamplerState  # (chains, …)
    first_sweep: jax.Array | np.int32
    sweep_count: jax.Array | np.int32
    warmup: jax.Array | np.int32


class _Segment(NamedTuple):
    states: SamplerState
    overflow: Array
    imprecise: Array
    trace: Array  # (SEGMENT_LENGTH, chains, quantities)
    stored_states: SamplerState  # (SEGMENT_LENGTH, chains, …)


type _ActiveRun = tuple[Generator[_Request, _Segment, MCMCResult], _Request]


class _BatchFallbackError(Exception):
    """The data set must be fitted unbatched, with a larger capacity or a higher precision."""


def _run_segment(
    model: Model, rows: Rows, request: _Request, key_data: Array, kernel: Sampler
) -> _Segment:
    """Run ``request.sweep_count`` sweeps. Later entries of the trace and states are padding."""

    def run_sweep(carry: PyTree, offset: jax.Array) -> tuple[PyTree, PyTree]:
        previous, overflow, imprecise = carry
        run_chain = partial(sweep_chain, kernel, model, rows, jnp.asarray(request.warmup))
        sweep = request.first_sweep + offset
        states, info, values = jax.vmap(run_chain, (0, 0, None))(key_data, previous, sweep)
        is_requested = offset < request.sweep_count
        flags = (
            overflow | (is_requested & info.overflow.any()),
            imprecise | (is_requested & info.imprecise.any()),
        )
        states = jax.tree.map(partial(jnp.where, is_requested), states, previous)
        return (states, *flags), (values, compact_state(states))

    start = request.states, jnp.array(False), jnp.array(False)
    end, outputs = jax.lax.scan(run_sweep, start, jnp.arange(SEGMENT_LENGTH, dtype=jnp.int32))
    return _Segment(*end, *outputs)


def _sample_labels(
    model: Model, rows: Rows, natural_parameters: Array, key_data: Array, draws: int
) -> Array:
    tiles = scoring.sample_labels(key_data, model.family, rows, natural_parameters, draws)
    return tiles.swapaxes(0, 1).reshape(draws, -1)


class _BatchedChains(ChainHistory):
    """Executes the sweeps of one data set by requesting segments from the batch."""

    def __init__(
        self, kernel: Sampler, problem: Problem, states: SamplerState, context: FitContext
    ) -> None:
        super().__init__(kernel, problem.model, problem.data, context)
        self.states, self.base_capacity = states, states.stats.shape[1]
        self._traces: list[np.ndarray] = []
        self._pending: PyTree = None  # the trace and states of completed, unconsumed sweeps

    @property
    def trace_blocks(self) -> list[list[np.ndarray]]:
        return [self._traces]

    def run_until(self, end: int) -> Generator[_Request, _Segment, None]:
        while self.sweep < end:
            is_warmup, thin = self.is_warming_up, self.context.schedule.thin
            if self._pending is None or not len(self._pending[0]):
                sweep_count = SEGMENT_LENGTH - self.sweep % SEGMENT_LENGTH
                self._pending = yield from self._request_segment(
                    min(sweep_count, end - self.sweep) if is_warmup else sweep_count
                )
            sweep_count = min(len(self._pending[0]), end - self.sweep)
            if not is_warmup:
                sweep_count = min(sweep_count, max(self.store.get_max_sweep_count(), 1))
            trace, stored_states = index_tree(self._pending, slice(sweep_count))
            sampling_sweeps = self.sweep + 1 - self.warmup + np.arange(sweep_count)
            self._pending = index_tree(self._pending, slice(sweep_count, None))
            self.sweep += sweep_count
            self._traces.append(trace.copy() if is_warmup else trace[sampling_sweeps % thin == 0])
            stored_indices = np.flatnonzero(sampling_sweeps % self.store.storage_interval == 0)
            if not is_warmup and len(stored_indices):
                block = self._remove_padding(index_tree(stored_states, stored_indices))
                self.store.add_blocks([[block]])

    def _remove_padding(self, stored_states: SamplerState) -> SamplerState:
        """Remove the padding of stored states, and transpose them to (chains, draws, …)."""
        component_count = np.flatnonzero(stored_states.stats[..., 0].any((0, 1)))[-1] + 1
        labels = get_partitions(stored_states, self.data.row_count)
        stored_states = stored_states._replace(
            labels=labels, stats=stored_states.stats[:, :, :component_count]
        )
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1).copy(), stored_states)

    def _request_segment(self, sweep_count: int) -> Generator[_Request, _Segment, PyTree]:
        states = self.states
        if (
            states.stats.shape[1] > self.base_capacity
            and not states.stats[:, self.base_capacity :, 0].any()
        ):
            states = self.kernel.grow(states, self.base_capacity)
        while True:
            segment = yield _Request(states, *map(np.int32, (self.sweep, sweep_count, self.warmup)))
            if not (segment.overflow or segment.imprecise):
                self.states = segment.states
                return index_tree((segment.trace, segment.stored_states), slice(sweep_count))
            capacity = 2 * states.stats.shape[1]
            if not segment.overflow or capacity > MAX_BATCHED_CAPACITY:
                raise _BatchFallbackError
            states = self.kernel.grow(states, capacity)


def _initialize_labels(
    batch: Batch, kernel: Sampler, context: FitContext
) -> dict[int, tuple[DTypeLike, np.ndarray]]:
    """Compute the dtype and the labels, (chains, padded_row_count), of each batchable data set."""
    chain_count, seed = context.schedule.chains, context.seed
    if initial_labels := [problem.init for problem in batch.problems if problem.init is not None]:
        labels = (
            np.broadcast_to(
                resize_axis(z, batch.padded_row_count, 1), (chain_count, batch.padded_row_count)
            )
            for z in initial_labels
        )
        return {index: (np.float32, z) for index, z in enumerate(labels)}
    restart_count, starts = min(chain_count, MAX_INITIALIZATIONS), {}
    key_data = np.stack(
        [derive_key_data(seed, PARTITION_KEYS, index) for index in range(restart_count)]
    )
    start_context = context.replace_chain_count(restart_count)
    for index, dtype, results in fit_batch(batch, INITIALIZATION_VI, start_context, keep_all=True):
        model, states = batch.problems[index].model, (result.state for result in results)
        padded = (
            state._replace(stats=resize_axis(state.stats, SEARCH_CAPACITY, 0)) for state in states
        )
        natural_parameters = np.stack(
            [cavi.compute_logit_coefficients(state, model) for state in padded]
        )
        dataset_indices = np.full(restart_count, index)
        static = (-(-chain_count // restart_count),)
        labels_by_restart = batch.map_function(
            _sample_labels,
            dtype,
            UNBATCHED_CAPACITY,
            dataset_indices,
            (natural_parameters, key_data),
            (),
            static,
        )
        drawn = labels_by_restart.swapaxes(0, 1).reshape(-1, batch.padded_row_count)[:chain_count]
        data = batch.problems[index].data
        starts[index] = dtype, disperse_labels(drawn, kernel, model, data, context)
    return starts


def sample_batch(
    batch: Batch, kernel: Sampler, context: FitContext
) -> Iterator[tuple[int, MCMCResult]]:
    """Sample from the posterior of every data set of a batch.

    Parameters
    ----------
    batch : Batch
        The data sets and their models.
    kernel : Sampler
        The sampler and its options.
    context : FitContext
        The run settings.

    Yields
    ------
    tuple of (int, MCMCResult)
        The index and the draws of each data set, as it finishes. A data set that needs the
        unbatched driver is omitted.
    """
    chain_count = context.schedule.chains
    seed = context.seed
    starts = _initialize_labels(batch, kernel, context)
    key_data, initial_keys = derive_chain_keys(seed, range(chain_count))

    base_capacities: dict[int, int] = {}

    def start_runs() -> Iterator[tuple[int, _ActiveRun]]:
        for index, (dtype, labels) in starts.items():
            problem, indices = batch.problems[index], np.array([index])
            cluster_count = int(labels[:, : problem.data.row_count].max()) + 1
            model, row_count = problem.model, problem.data.row_count
            unbatched_capacity = select_initial_capacity(
                kernel, model, row_count, context.schedule, cluster_count
            )
            # Empty components cost every data set, whereas a batch pays once for a compilation.
            required_count = count_required_components(kernel, model, row_count, cluster_count)
            capacity = base_capacities[index] = round_up_capacity(
                min(max(required_count, MIN_BATCHED_CAPACITY), unbatched_capacity)
            )
            if capacity <= MAX_BATCHED_CAPACITY:
                items, shared, static = (labels[None],), (initial_keys,), (kernel, capacity)
                states = batch.map_function(
                    initialize_states, dtype, UNBATCHED_CAPACITY, indices, items, shared, static
                )
                history = _BatchedChains(kernel, problem, index_tree(states, 0), context)
                max_sweeps = resolve_max_sweeps(history, unbatched_capacity)
                targets = schedule_sweeps(history, max_sweeps, summarize_mixture_chains)
                coroutine = delegate_requests(targets, history.run_until)
                yield index, (coroutine, next(coroutine))

    waiting, active = start_runs(), dict[int, _ActiveRun]()
    max_active_count = ACTIVE_CALL_COUNT * batch.count_items_per_call(
        chain_count * MIN_BATCHED_CAPACITY
    )
    while active := active | dict(islice(waiting, max_active_count - len(active))):
        indices_by_shape = defaultdict(list)
        # Warm-up makes more moves, and a call makes the maximum over its data sets.
        for index, (_, request) in sorted(
            active.items(), key=lambda item: item[1][1].warmup == UNFINISHED_WARMUP
        ):
            capacity = request.states.stats.shape[1]
            # Few data sets exceed their base capacity at the same time.
            has_grown = capacity != base_capacities[index]
            item_capacity = UNBATCHED_CAPACITY if has_grown else chain_count * capacity
            indices_by_shape[starts[index][0], capacity, item_capacity].append(index)
        for (dtype, _, item_capacity), dataset_indices in indices_by_shape.items():
            requests = (stack_trees([active[index][1] for index in dataset_indices]),)
            segment = batch.map_function(
                _run_segment,
                dtype,
                item_capacity,
                np.array(dataset_indices),
                requests,
                (key_data,),
                (kernel,),
            )
            for item_index, index in enumerate(dataset_indices):
                coroutine = active.pop(index)[0]
                try:
                    active[index] = coroutine, coroutine.send(index_tree(segment, item_index))
                except StopIteration as end:
                    yield index, end.value
                except _BatchFallbackError:
                    continue
