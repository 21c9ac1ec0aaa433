"""The Gibbs update of atoms, slices, labels and hyperparameters that all samplers share."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.kernels.mcmc.density_probes import compute_probe_densities
from dpjax.kernels.mcmc.sweep import SamplerInfo, SamplerState
from dpjax.kernels.row_pass.rows import (
    Model,
    Rows,
    Tile,
    create_row_reducer,
    reduce_tiles,
    sample_categorical,
)
from dpjax.numerics.backend import (
    Array,
    PyTree,
    apply_optimization_barrier,
    reduce_batch_max,
    take_unchecked,
)
from dpjax.numerics.precision import is_precise
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import RandomStream

# Logits are taken relative to the row's current component and clipped here, which avoids a maximum.
# At equilibrium, a row is in a component this much worse than another with probability below e⁻⁷⁵.
MAX_RELATIVE_LOGIT = 75.0
# With many rows, the last components have such small weights that most tiles have no slice below
# them, and can skip their logits.
MIN_TILES_FOR_SKIPPING, SKIPPABLE_COMPONENTS = 64, 16


class SliceParameters(NamedTuple):
    """The parameters of a slice update of the labels.

        u_i = U_i exp(log_slice_bound[z_i]),    P(z_i = k) ∝ 1[u_i ≤ ξ_k] (w_k / ξ_k) f(x_i | θ_k).

    Attributes
    ----------
    stream : RandomStream
        Source of the U_i, and of the uniforms that select the labels.
    log_threshold, log_weight : array of shape (capacity,)
        log ξ_k and log w_k.
    log_tail_bound : array of shape ()
        An upper bound on log ξ of every component beyond the capacity.
    log_slice_bound : array of shape (capacity,) or None
        log ξ_k at the time when the slices were drawn, if it differs from ``log_threshold``.
    is_frozen : array of shape (capacity,) or None
        The components whose rows keep their labels.
    """

    stream: RandomStream
    log_threshold: Array
    log_weight: Array
    log_tail_bound: Array
    log_slice_bound: Array | None = None
    is_frozen: Array | None = None


def run_gibbs_update(
    random_source: StreamRandomSource,
    state: SamplerState,
    model: Model,
    rows: Rows,
    slices: SliceParameters | None,
    atoms: PyTree = None,
    error_factor: float = 1.0,
    includes_weights: bool = False,
) -> tuple[SamplerState, SamplerInfo, Rows]:
    """Sample the atoms, then each row's slice, label and missing values, then the hyperparameters.

    Parameters
    ----------
    random_source : StreamRandomSource
        Source of the variates.
    state : SamplerState
        The current state.
    model : Model
        The prior and the family.
    rows : Rows
        The tiled data.
    slices : SliceParameters or None
        None keeps the labels, for a sampler that has already updated them.
    atoms : PyTree, optional
        Atoms that the sampler has already drawn.
    error_factor : float, default 1
        Rounding error of the sampler's logits, relative to that of one pass.
    includes_weights : bool, default False
        Whether the family's logits include the normalized log weights.

    Returns
    -------
    state : SamplerState
    info : SamplerInfo
    rows : Rows
        The rows with their missing values imputed, which the new ``stats`` describe.
    """
    family, dtype, capacity = model.family, rows.tiles.dtype, len(state.stats)
    atoms = apply_optimization_barrier(
        family.sample_atoms(random_source, state.hyper, state.stats) if atoms is None else atoms
    )
    natural_parameters = apply_optimization_barrier(family.compute_natural_parameters(atoms))
    resample_labels = (
        None if slices is None else _build_label_sampler(slices, natural_parameters, model, rows)
    )
    imputation_stream = (
        random_source.next_stream()
        if family.has_latent_values
        else RandomStream(np.uint32(0), np.uint32(0))
    )

    def process_tile(carry: tuple[PyTree, ...], tile: Tile) -> tuple[PyTree, ...]:
        labels, stats, min_log_slice, imputed_tiles = carry
        current_labels = tile.get_slice(state.labels).astype(jnp.int32)
        new_labels, log_u = (
            (current_labels, min_log_slice)
            if resample_labels is None
            else resample_labels(tile, current_labels)
        )
        x = family.sample_missing_values(
            tile.create_random_source(imputation_stream), natural_parameters, tile.x, new_labels
        )
        return (
            tile.set_slice(labels, new_labels),
            family.add_statistics(
                stats,
                natural_parameters,
                cast(jax.Array, x),
                tile.mask_labels(new_labels, capacity),
            ),
            jnp.minimum(min_log_slice, log_u),
            tile.set_slice(imputed_tiles, x) if family.has_latent_values else None,
        )

    def run_plain() -> tuple[PyTree, ...]:
        initial = (state.labels, jnp.zeros_like(state.stats), jnp.full(rows.width, jnp.inf, dtype))
        labels, stats, min_log_slice, imputed_tiles = reduce_tiles(
            rows, process_tile, (*initial, rows.tiles if family.has_latent_values else None)
        )
        return labels, stats, min_log_slice.min(), imputed_tiles

    if slices is None or slices.is_frozen is not None:
        labels, stats, min_log_slice, imputed_tiles = run_plain()
    else:
        arguments = state.labels, slices.log_threshold, partial(_sample_slices, slices)
        labels, stats, min_log_slice, imputed_tiles = rows.row_pass.dispatch(
            family,
            rows,
            _add_slice_weights(slices, natural_parameters),
            state.stats,
            lambda fused: (*fused.sample_assignments(*arguments), None),
            run_plain,
        )
    stats = rows.sum_across_shards(stats)
    log_weights = jnp.log(stats[:, 0] > 0 if includes_weights else stats[:, 0] / stats[:, 0].sum())
    probe_densities = compute_probe_densities(family, rows, natural_parameters, log_weights)
    rows = rows._replace(tiles=imputed_tiles) if family.has_latent_values else rows
    log_tail_bound = -jnp.inf if slices is None else slices.log_tail_bound.astype(dtype)
    info = SamplerInfo(
        overflow=log_tail_bound >= -rows.max_across_shards(-min_log_slice),
        imprecise=~is_precise(error_factor * natural_parameters, stats + state.stats, dtype),
        log_likelihood=(natural_parameters * stats).sum(),
        probe_densities=probe_densities,
    )
    hyper = family.resample_hyperparameters(random_source, state.hyper, atoms, stats)
    if not family.is_conjugate:
        stats = family.resample_parameters(
            random_source, stats, create_row_reducer(rows, labels, capacity)
        )
    return state._replace(labels=labels, stats=stats, hyper=hyper), info, rows


def _add_slice_weights(slices: SliceParameters, natural_parameters: Array) -> jax.Array:
    """Add log(w_k / ξ_k) to the constant term of each component's natural parameters."""
    return jnp.asarray(natural_parameters).at[:, 0].add(slices.log_weight - slices.log_threshold)


def _sample_slices(
    slices: SliceParameters, tile: Tile, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draw a tile's log slice variables, which are +∞ for padding, and uniforms for its labels."""
    slice_uniform, label_uniform = tile.sample_uniforms(slices.stream)
    log_threshold = slices.log_threshold.astype(slice_uniform.dtype)
    log_slice_bound = (
        log_threshold
        if slices.log_slice_bound is None
        else slices.log_slice_bound.astype(log_threshold.dtype)
    )
    log_u = jnp.log(slice_uniform) + take_unchecked(log_slice_bound, labels)
    if slices.log_slice_bound is not None:
        # Rounding must not exclude a row's current component.
        log_u = jnp.minimum(log_u, take_unchecked(log_threshold, labels))
    return jnp.where(tile.valid, log_u, jnp.inf), label_uniform


def _build_label_sampler(
    slices: SliceParameters, natural_parameters: Array, model: Model, rows: Rows
) -> Callable[[Tile, jax.Array], tuple[jax.Array, jax.Array]]:
    """Build the function from a tile and its labels to new labels and the log slice variables."""
    dtype, capacity = rows.tiles.dtype, len(natural_parameters)
    weighted_parameters = _add_slice_weights(slices, natural_parameters).astype(dtype)
    log_threshold = slices.log_threshold.astype(dtype)
    row_offset = jnp.arange(rows.width, dtype=jnp.int32)

    def resample_labels(tile: Tile, current_labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_u, label_uniform = _sample_slices(slices, tile, current_labels)

        def sample_among(component_count: int) -> jax.Array:
            logits = model.family.compute_logits(weighted_parameters[:component_count], tile.x)
            reference = take_unchecked(
                logits, (jnp.minimum(current_labels, component_count - 1), row_offset)
            )
            weights = jnp.exp(jnp.minimum(logits - reference[None], MAX_RELATIVE_LOGIT))
            return sample_categorical(
                jnp.where(log_threshold[:component_count, None] >= log_u[None], weights, 0),
                label_uniform,
            )

        if len(rows.tiles) < MIN_TILES_FOR_SKIPPING or capacity <= SKIPPABLE_COMPONENTS:
            new_labels = apply_optimization_barrier(sample_among(capacity))
        else:
            needs_all_components = reduce_batch_max(
                log_u.min() <= log_threshold[-SKIPPABLE_COMPONENTS:].max()
            )
            new_labels = jax.lax.cond(
                needs_all_components,
                lambda: sample_among(capacity),
                lambda: sample_among(capacity - SKIPPABLE_COMPONENTS),
            )
        if slices.is_frozen is not None:
            new_labels = jnp.where(
                take_unchecked(slices.is_frozen, current_labels), current_labels, new_labels
            )
        return new_labels, log_u

    return resample_labels
