"""The compiled functions that initialize stacked chains and run their sweeps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from dpjax.inference.mcmc.history import get_trace_names
from dpjax.kernels.mcmc.sweep import Sampler, SamplerInfo, SamplerState
from dpjax.kernels.row_pass.rows import Model, Rows, compute_label_statistics
from dpjax.numerics.backend import Array, PyTree, select_tree
from dpjax.numerics.streams import RandomStream, derive_key_data
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.devices import (
    CHAIN_AND_ROW_SPEC,
    CHAIN_AXIS,
    CHAIN_SPEC,
    REPLICATED,
    ROWS_SPEC,
    shard_function,
)

MAX_SWEEPS_PER_CALL = 1024
BUFFER_BYTES = 1 << 24
CHAIN_STREAM, INITIALIZATION_STREAM = 0, 1


class SweepResult(NamedTuple):
    """The loop state and the result of ``run_sweeps``."""

    # The leaves are JAX arrays, or partition specs in ``shard_sweeps``.
    sweep: Any  # the index of the next sweep
    states: SamplerState
    overflow: Any
    imprecise: Any
    trace: Any  # (buffer length, chains, quantities)
    trace_count: Any  # the number of entries of ``trace`` in use
    stored_states: SamplerState  # a buffer with a new first axis
    stored_count: Any  # the number of entries of ``stored_states`` in use


def get_state_specs(kernel: Sampler, *leading: None) -> PyTree:
    """Get the partition specs of stacked states, after any ``leading`` unsharded axes."""
    labels, rest = (PartitionSpec(*leading, *spec) for spec in (CHAIN_AND_ROW_SPEC, CHAIN_SPEC))
    state_type: Any = kernel.state_type  # A NamedTuple class, which has no static base type.
    return state_type(*[rest] * len(state_type._fields))._replace(labels=labels)


def shard_sweeps(kernel: Sampler, mesh: Mesh | None) -> Callable[..., SweepResult]:
    """Wrap ``run_sweeps`` for the devices of ``mesh``, if there is one."""
    states, stored_states = get_state_specs(kernel), get_state_specs(kernel, None)
    trace = PartitionSpec(None, CHAIN_AXIS)
    out_specs: PyTree = SweepResult(
        REPLICATED, states, REPLICATED, REPLICATED, trace, REPLICATED, stored_states, REPLICATED
    )
    return shard_function(
        run_sweeps,
        mesh,
        (None, states, REPLICATED, ROWS_SPEC, CHAIN_SPEC, *[REPLICATED] * 5),
        out_specs,
    )


@compile_function(0)
def run_sweeps(
    kernel: Sampler,
    states: SamplerState,
    model: Model,
    rows: Rows,
    key_data: Array,
    first: Array,
    end: Array,
    warmup: Array,
    thin: Array,
    storage_interval: Array,
) -> SweepResult:
    """Run sweeps from ``first`` until ``end``, a full buffer, or a sweep that must be replayed.

    After ``warmup``, every ``thin``-th sweep is traced and every ``storage_interval``-th state is
    stored. Random keys depend on the chain and the sweep index alone.
    """

    run_chain = partial(sweep_chain, kernel, model, rows, warmup)

    def run_sweep(run: SweepResult) -> SweepResult:
        states, info, values = jax.vmap(run_chain, (0, 0, None))(key_data, run.states, run.sweep)
        overflow, imprecise = jnp.any(info.overflow), jnp.any(info.imprecise)
        if CHAIN_AXIS in jax.sharding.get_abstract_mesh().manual_axes:
            # All devices must stop at the same sweep.
            flags = jax.lax.pmax(jnp.stack([overflow, imprecise]).astype(jnp.int32), CHAIN_AXIS)
            overflow, imprecise = flags > 0
        is_valid = ~(overflow | imprecise)
        is_warmup, sampling_sweep = run.sweep < warmup, run.sweep - warmup + 1
        is_traced = is_valid & (is_warmup | (sampling_sweep % thin == 0))
        is_stored = is_valid & ~is_warmup & (sampling_sweep % storage_interval == 0)
        return SweepResult(
            run.sweep + is_valid.astype(jnp.int32),
            select_tree(is_valid, states, run.states),
            overflow,
            imprecise,
            run.trace.at[run.trace_count].set(values),
            run.trace_count + is_traced.astype(jnp.int32),
            jax.tree.map(
                lambda buffer, new: buffer.at[run.stored_count].set(new),
                run.stored_states,
                compact_state(states),
            ),
            run.stored_count + is_stored.astype(jnp.int32),
        )

    def should_continue(run: SweepResult) -> jax.Array:
        has_space = run.stored_count < len(run.stored_states.stats)
        has_space &= run.trace_count < len(run.trace)
        return (run.sweep < end) & has_space & ~run.overflow & ~run.imprecise

    trace = _allocate_buffer(jnp.zeros((len(key_data), len(get_trace_names(model)))))
    false, zero = jnp.array(False), jnp.int32(0)
    start = SweepResult(
        first, states, false, false, trace, zero, _allocate_buffer(compact_state(states)), zero
    )
    return jax.lax.while_loop(should_continue, run_sweep, start)


def sweep_chain(
    kernel: Sampler,
    model: Model,
    rows: Rows,
    warmup: Array,
    chain_key_data: Array,
    state: SamplerState,
    sweep: Array,
) -> tuple[SamplerState, SamplerInfo, jax.Array]:
    """Run one sweep of one chain; return its state, its info and its traced quantities."""
    key = chain_key_data + sweep.astype(jnp.uint32)
    state, info = kernel.step(key, state, model, rows, kernel.count_moves(sweep, sweep < warmup))
    proportions = state.stats[:, 0] / state.stats[:, 0].sum()
    entropy = jax.scipy.special.entr(proportions).sum()
    values = (proportions > 0).sum(dtype=float), info.log_likelihood, entropy
    traced = jnp.stack([*values, *model.prior.get_traced_values(state.alpha).values()])
    return state, info, jnp.concatenate([traced, info.probe_densities])


def _allocate_buffer[T](tree: T) -> T:
    """Allocate a new first axis for as many copies of ``tree`` as fit in ``BUFFER_BYTES``."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
    buffer_length = int(np.clip(BUFFER_BYTES // size, 1, MAX_SWEEPS_PER_CALL))
    return jax.tree.map(lambda leaf: jnp.zeros((buffer_length, *leaf.shape), leaf.dtype), tree)


def compact_state(states: SamplerState) -> SamplerState:
    """Convert states to their stored form, with narrow labels and without sticks."""
    label_dtype = jnp.uint8 if states.stats.shape[-2] <= 256 else states.labels.dtype
    return states._replace(labels=states.labels.astype(label_dtype), sticks=None)


def derive_chain_keys(
    seed: int, chain_indices: range | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Derive the key data, (chains, 2), of the chains' sweeps and of their initialization."""
    sweep_keys, initial_keys = (
        np.stack([derive_key_data(seed, stream, index) for index in chain_indices])
        for stream in (CHAIN_STREAM, INITIALIZATION_STREAM)
    )
    return sweep_keys, initial_keys


def initialize_states(
    model: Model, rows: Rows, labels: Array, key_data: Array, kernel: Sampler, capacity: int
) -> SamplerState:
    """Initialize one state for each chain's labels and key data."""
    return jax.vmap(lambda key, z: kernel.init(key, model, rows, z, capacity))(key_data, labels)


@compile_function()
def recompute_statistics(
    states: SamplerState, key_data: Array, model: Model, rows: Rows
) -> SamplerState:
    """Recompute each chain's statistics from its labels, after a change of precision."""

    def sum_statistics(key_data: Array, labels: Array) -> Array:
        return compute_label_statistics(
            RandomStream.from_key(key_data), model.family, rows, labels, states.stats.shape[1]
        )

    return states._replace(stats=jax.vmap(sum_statistics)(key_data, states.labels))
