"""Gibbs sampling in the Chinese restaurant, one row at a time (Neal 2000)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dpjax._utils.validation import check_count
from dpjax.errors import InputError
from dpjax.kernels.mcmc.gibbs import run_gibbs_update
from dpjax.kernels.mcmc.partition import PartitionSampler
from dpjax.kernels.mcmc.sweep import (
    SamplerInfo,
    SamplerState,
    compute_poisson_bound,
    resample_alpha_given_partition,
)
from dpjax.kernels.mcmc.vectorization import vectorize_chains_last
from dpjax.kernels.row_pass.rows import (
    LABEL_DTYPE,
    IntegerScalar,
    Model,
    Rows,
    Tile,
    reduce_tiles,
    sample_categorical,
)
from dpjax.numerics.backend import (
    Array,
    PyTree,
    apply_optimization_barrier,
    index_tree,
    reduce_batch_max,
    take_unchecked,
)
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import RandomStream, convert_to_uniform

# Up to this many rows, a scan keeps its running sums in the dtype of the rows.
MAX_FLOAT32_SCAN_ROWS = 512
MAX_UNROLLED_COMPONENTS = 48
# With few chains, a scan takes about as long as this many passes over the tiles.
PASSES_PER_SCAN = 20
UNSUPPORTED_ROWS_MESSAGE = (
    "The method 'collapsed' visits the rows sequentially, so it takes neither a sparse "
    "matrix nor sharded rows. Use 'slice' or 'vi'."
)


@dataclass(frozen=True)
class Collapsed(PartitionSampler):
    """Collapsed Gibbs sampling, one row at a time (Neal 2000).

    With the weights integrated out, and t clusters among the other rows,

        P(z_i = k) ∝ (n_k - σ) p(x_i | the rows of k),    P(z_i is new) ∝ (α + σ t) p(x_i).

    This is Neal's algorithm 3. Where those predictive densities are not available, for a ``Custom``
    family or with missing values, his algorithm 8 keeps the atoms instead. Sparse data and sharded
    rows are not supported.

    Parameters
    ----------
    scans : int, default 1
        Number of scans of the rows per sweep. The other variables are updated once per sweep.
    auxiliaries : int, default 3
        Number of new atoms that algorithm 8 draws from the prior for each row.
    split_merge_every : int, default 8
        Number of sweeps per split–merge move after warm-up. 0 disables the moves. They need a
        conjugate family.
    sequential_moves : int, default 0
        Number of sequentially allocated merge–split moves per sweep. They cost more than the other
        moves, and find splits that those miss. They need a conjugate family and unsharded rows.
    reassignments : int, default 0
        Number of proposals per sweep that reassign many rows at once, with the atoms integrated
        out. They help with few rows of many columns, and need a conjugate family and dense,
        unsharded rows.

    Raises
    ------
    InputError
        If a parameter is out of range.

    Examples
    --------
    >>> import dpjax
    >>> data = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> method = dpjax.Collapsed(scans=5, split_merge_every=0)
    >>> posterior = dpjax.fit(data, method=method)  # doctest: +SKIP
    """

    scans: int = 1
    auxiliaries: int = 3
    split_merge_every: int = 8
    sequential_moves: int = 0
    reassignments: int = 0
    has_cheap_empty_components: ClassVar[bool] = False

    @property
    def relative_sweep_cost(self) -> int:
        return PASSES_PER_SCAN * self.scans

    def __post_init__(self) -> None:
        check_count("scans", self.scans, 1, 1000)
        check_count("auxiliaries", self.auxiliaries, 1, 100)
        super().__post_init__()

    def count_spare_components(self, alpha: float, row_count: int) -> int:
        return min(
            compute_poisson_bound(alpha * float(np.log1p(min(row_count / alpha, 50)))),
            row_count + 1,
        )

    def check_model(self, model: Model, row_count: int, is_sparse: bool) -> None:
        if is_sparse:
            raise InputError(UNSUPPORTED_ROWS_MESSAGE)

    def init(
        self, key: Array, model: Model, rows: Rows, labels: Array, capacity: int
    ) -> SamplerState:
        if rows.entries is not None or rows.shard is not None:
            raise InputError(UNSUPPORTED_ROWS_MESSAGE)
        return super().init(key, model, rows, labels, capacity)

    def sweep(
        self,
        random_source: StreamRandomSource,
        state: SamplerState,
        model: Model,
        rows: Rows,
        moves: IntegerScalar,
    ) -> tuple[SamplerState, SamplerInfo]:
        family, error_factor = model.family, 1.0
        if family.is_conjugate and not family.has_latent_values:
            state, overflow = self._run_marginal_scans(
                random_source.next_stream(), state, model, rows
            )
            atoms = family.sample_atoms(random_source, state.hyper, state.stats)
            # Rounding errors accumulate as rows leave and join components.
            error_factor = rows.width**0.5 / 2 if _select_scan_dtype(rows) == np.float32 else 1.0
        else:
            atoms = family.sample_atoms(random_source, state.hyper, state.stats)
            state, atoms, overflow = self._run_auxiliary_scans(
                random_source.next_stream(), state, atoms, model, rows
            )
        state, info, rows = run_gibbs_update(
            random_source, state, model, rows, None, atoms, error_factor
        )
        state, info = self._run_moves(
            random_source, state, info._replace(overflow=overflow), model, rows, moves
        )
        return resample_alpha_given_partition(random_source, state, model, rows), info

    def _run_marginal_scans(
        self, stream: RandomStream, state: SamplerState, model: Model, rows: Rows
    ) -> tuple[SamplerState, Array]:
        labels = state.labels.astype(jnp.int32)
        stats = state.stats.T.astype(_select_scan_dtype(rows))
        per_chain = stream, labels, stats, state.alpha, state.hyper
        labels, stats, overflow = vectorize_chains_last(
            partial(_run_marginal_scans, self.scans), per_chain, (model, rows)
        )
        state = state._replace(labels=labels.astype(LABEL_DTYPE), stats=stats.T.astype(float))
        return state, overflow

    def _run_auxiliary_scans(
        self, stream: RandomStream, state: SamplerState, atoms: PyTree, model: Model, rows: Rows
    ) -> tuple[SamplerState, PyTree, Array]:
        """Run algorithm 8, and return the state, the atoms and the overflow flag."""
        family, prior, capacity = model.family, model.prior, len(state.stats)
        auxiliary_count, component_indices = self.auxiliaries, np.arange(capacity, dtype=np.int32)

        def scan_tile(
            stream: RandomStream, carry: tuple[PyTree, ...], tile: Tile
        ) -> tuple[PyTree, ...]:
            empty_stats = jnp.zeros((rows.width * auxiliary_count, family.statistic_count))
            prior_atoms = family.sample_atoms(
                tile.create_random_source(stream.derive_child(0)), state.hyper, empty_stats
            )
            prior_parameters = family.compute_natural_parameters(prior_atoms).astype(tile.x.dtype)
            auxiliary_atoms = apply_optimization_barrier((prior_atoms, prior_parameters))
            uniforms = apply_optimization_barrier(tile.sample_uniforms(stream)[0])

            def reassign_row(i: jax.Array, carry: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
                labels, counts, component_atoms, overflow = carry
                current = labels[i]
                valid = tile.valid[i]
                auxiliary_indices = i * auxiliary_count + np.arange(auxiliary_count)
                counts -= valid & (component_indices == current)
                is_singleton, occupied = counts[current] == 0, counts > 0
                auxiliary_weight = (
                    prior.compute_new_cluster_weight(state.alpha, occupied.sum(dtype=float)[None])
                    / auxiliary_count
                )
                auxiliary_weight = jnp.where(
                    occupied.any(), auxiliary_weight, 1
                )  # α may be negative.
                # The atom of a singleton cluster replaces the first auxiliary atom.
                component_weights = jnp.where(component_indices == current, auxiliary_weight, 0)
                component_weights = jnp.where(
                    occupied, counts - prior.get_discount(state.alpha), component_weights
                )
                weights = jnp.append(
                    jnp.where(
                        is_singleton & (np.arange(auxiliary_count) == 0), 0, auxiliary_weight
                    ),
                    component_weights,
                )
                x = jax.lax.dynamic_slice_in_dim(tile.x, i, 1, 1)
                logits = family.compute_logits(
                    jnp.concatenate([auxiliary_atoms[1][auxiliary_indices], component_atoms[1]]), x
                )
                weights = weights[:, None].astype(x.dtype)
                chosen = _sample_component(weights, logits, uniforms[i, None])[0] - auxiliary_count
                is_new = valid & (chosen < 0)
                new_label = jnp.where(is_new, occupied.argmin().astype(jnp.int32), chosen)
                new_label = jnp.where(valid, new_label, current)
                component_atoms = jax.tree.map(
                    lambda table, atom: table.at[new_label].set(
                        jnp.where(is_new, atom, table[new_label])
                    ),
                    component_atoms,
                    index_tree(auxiliary_atoms, auxiliary_indices[jnp.minimum(chosen, -1)]),
                )
                counts += valid & (component_indices == new_label)
                return (
                    labels.at[i].set(new_label),
                    counts,
                    component_atoms,
                    overflow | (is_new & occupied.all()),
                )

            initial = tile.get_slice(carry[0]).astype(jnp.int32), *carry[1:]
            current, *rest = jax.lax.fori_loop(
                0, reduce_batch_max(tile.valid.sum()), reassign_row, initial
            )
            return tile.set_slice(carry[0], current), *rest

        component_atoms = apply_optimization_barrier(
            (atoms, family.compute_natural_parameters(atoms).astype(rows.tiles.dtype))
        )
        initial = state.labels, state.stats[:, 0], component_atoms, jnp.array(False)
        labels, _, component_atoms, overflow = _repeat_scans(
            self.scans, stream, rows, scan_tile, initial
        )
        return state._replace(labels=labels), component_atoms[0], overflow


def _select_scan_dtype(rows: Rows) -> DTypeLike:
    return (
        rows.tiles.dtype
        if len(rows.tiles) * rows.width <= MAX_FLOAT32_SCAN_ROWS
        else jnp.result_type(float)
    )


def _repeat_scans(
    scan_count: int,
    stream: RandomStream,
    rows: Rows,
    scan_tile: Callable[[RandomStream, PyTree, Tile], PyTree],
    carry: PyTree,
) -> PyTree:
    def run_scan(scan_index: jax.Array, carry: PyTree) -> PyTree:
        return reduce_tiles(rows, partial(scan_tile, stream.derive_child(scan_index)), carry)

    return jax.lax.fori_loop(0, scan_count, run_scan, carry)


class _ReducibleOperation(Protocol):
    """A binary ufunc, such as ``jnp.add``, whose type JAX does not export."""

    def __call__(self, x: Array, y: Array, /) -> jax.Array: ...

    def reduce(self, a: Array, /) -> jax.Array: ...


def _reduce_components(
    operation: _ReducibleOperation, term: Callable[..., Array], *arrays: Array
) -> Array:
    """Reduce ``term(*arrays)`` over the components, unrolled so that it vectorizes over chains."""
    if len(arrays[0]) > MAX_UNROLLED_COMPONENTS:
        return operation.reduce(term(*arrays))
    return reduce(operation, map(term, *arrays))


def _sample_component(weights: Array, logits: Array, uniform: Array) -> Array:
    """Sample an index in proportion to ``weights * exp(logits)``, of shape (capacity, chains)."""
    logits = apply_optimization_barrier(jnp.where(weights > 0, logits, -1e30))
    max_logit = _reduce_components(jnp.maximum, jnp.asarray, logits)
    max_logit = apply_optimization_barrier(max_logit)[None]
    return sample_categorical(
        apply_optimization_barrier(weights * jnp.exp((logits - max_logit).astype(weights.dtype))),
        uniform,
    )


def _run_marginal_scans(
    scan_count: int, per_chain: PyTree, shared: tuple[Model, Rows]
) -> tuple[PyTree, ...]:
    """Run algorithm 3, with the chains on the last axis.

    A table of shape (statistic_count + cache size, capacity, chain_count) holds the statistics and
    the predictive cache of each component. It is carried flat, so that XLA updates it in place.
    Each optimization barrier ends a fusion that would otherwise be repeated or not vectorized.
    """
    (stream, labels, stats, alpha, hyper), ((prior, family), rows) = per_chain, shared
    alpha, hyper = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), (alpha, hyper))
    (statistic_count, capacity, chain_count), dtype = stats.shape, stats.dtype
    discount = prior.get_discount(alpha).astype(dtype)[None]

    def append_predictive_cache(stats: Array) -> Array:
        return jnp.concatenate([stats, family.compute_predictive_cache(hyper, stats)])

    table = append_predictive_cache(stats)
    entry_indices, component_indices, chain_indices = np.indices(table.shape, np.int32, sparse=True)

    def reassign_row(
        row_stats: Array, uniforms: Array, previous_labels: Array, i: jax.Array, carry: PyTree
    ) -> tuple[PyTree, ...]:
        """Assign row i, which is not in the table, and remove row i + 1. Two components change."""
        labels, flat, overflow = carry
        table = flat.reshape(-1, capacity, chain_count)
        row = take_unchecked(row_stats, i)
        next_row = take_unchecked(row_stats, i + 1)
        counts = table[0]
        first_empty = _reduce_components(
            jnp.minimum, lambda n, k: jnp.where(n > 0, capacity, k), counts, component_indices[0]
        )
        cluster_count = _reduce_components(jnp.add, lambda n: (n > 0).astype(dtype), counts)
        new_cluster_weight = prior.compute_new_cluster_weight(alpha, cluster_count[:, None])
        new_cluster_weight = new_cluster_weight[:, 0].astype(dtype)
        first_empty, new_cluster_weight = apply_optimization_barrier(
            (first_empty, new_cluster_weight)
        )
        weights = jnp.where(component_indices[0] == first_empty[None], new_cluster_weight[None], 0)
        weights = jnp.where(counts > 0, counts.astype(dtype) - discount, weights)
        logits = family.compute_log_predictive(
            hyper, table[:statistic_count], table[statistic_count:], row
        )
        chosen = _sample_component(weights, logits, take_unchecked(uniforms, i))

        pair = jnp.stack(
            [apply_optimization_barrier(chosen), take_unchecked(previous_labels, i + 1)]
        )
        pair, row, next_row = apply_optimization_barrier((pair, row, next_row))
        flat_indices = apply_optimization_barrier(
            (entry_indices * capacity + pair[None]) * chain_count + chain_indices
        )
        change = jnp.where((pair == pair[:1])[None], row[:, None, None], 0)
        change -= jnp.where((pair == pair[1:])[None], next_row[:, None, None], 0)
        pair_stats = take_unchecked(flat, flat_indices[:statistic_count]).astype(dtype) + change
        pair_entries = apply_optimization_barrier(
            append_predictive_cache(
                apply_optimization_barrier(jnp.where(pair_stats[:1] > 0, pair_stats, 0))
            )
        )
        flat = flat.at[flat_indices].set(
            pair_entries, mode="promise_in_bounds", wrap_negative_indices=False
        )
        labels = jax.lax.dynamic_update_index_in_dim(
            labels, pair[0], i, 0, allow_negative_indices=False
        )
        return labels, flat, overflow | (first_empty == capacity)

    def scan_tile(
        stream: RandomStream, carry: tuple[PyTree, ...], tile: Tile
    ) -> tuple[PyTree, ...]:
        # With a zero row at each end, the first step only removes, and the last only assigns.
        row_stats = jnp.where(
            tile.valid[None], family.compute_sufficient_statistics(tile.x.astype(dtype)), 0
        )
        row_stats, tile_labels = (
            jnp.pad(a, [(1, 1), (0, 0)]) for a in (row_stats.T, tile.get_slice(carry[0]))
        )
        counters = tile.tile_index * rows.width + np.arange(rows.width + 1, dtype=np.int32)
        bits = RandomStream(*(word[None] for word in stream)).generate_bits(counters[:, None])[0]
        step = partial(
            reassign_row,
            row_stats,
            apply_optimization_barrier(convert_to_uniform(bits).astype(dtype)),
            tile_labels,
        )
        step_count = reduce_batch_max(tile.valid.sum(dtype=jnp.int32)) + 1
        tile_labels, table, overflow = jax.lax.fori_loop(
            jnp.int32(0), step_count, step, (tile_labels, *carry[1:])
        )
        return tile.set_slice(carry[0], tile_labels[1:-1]), table, overflow

    initial = labels, table.ravel(), jnp.zeros(chain_count, bool)
    labels, table, overflow = _repeat_scans(scan_count, stream, rows, scan_tile, initial)
    return labels, table.reshape(-1, capacity, chain_count)[:statistic_count], overflow
