"""The published slice samplers, which keep the sticks in label order."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._utils.validation import check_between
from dpjax.errors import InputError
from dpjax.kernels.mcmc.gibbs import SliceParameters, run_gibbs_update
from dpjax.kernels.mcmc.moves.swaps import count_used_sticks, swap_labels
from dpjax.kernels.mcmc.sweep import Sampler, SamplerInfo, SamplerState
from dpjax.kernels.row_pass.rows import IntegerScalar, Model, Rows, Tile, reduce_tiles
from dpjax.numerics.backend import Array, take_unchecked
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import RandomStream
from dpjax.processes.sticks import log_stick_weights, sample_sticks


@dataclass(frozen=True)
class KGW(Sampler):
    """The slice sampler of Kalli, Griffin and Walker (2011).

    It samples the sticks with the slice variables integrated out, and keeps them in label order,
    with the label-swap moves of Papaspiliopoulos and Roberts (2008).

    Parameters
    ----------
    slices : {"dependent", "geometric"}, default "dependent"
        The slice thresholds: ξ_k = w_k, or ξ_k = (1 - ratio) ratio^k.
    ratio : float, default 0.7
        Decay of the geometric thresholds, between 0 and 1.

    Raises
    ------
    InputError
        If a parameter is out of range.

    Examples
    --------
    >>> import dpjax
    >>> data = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> method = dpjax.KGW(slices="geometric", ratio=0.5)
    >>> posterior = dpjax.fit(data, method=method)  # doctest: +SKIP
    """

    slices: str = "dependent"
    ratio: float = 0.7

    def __post_init__(self) -> None:
        if self.slices not in ("dependent", "geometric"):
            raise InputError(f"slices must be 'dependent' or 'geometric', not {self.slices!r}.")
        check_between("ratio", self.ratio, 0, 1)

    def count_spare_components(self, alpha: float, row_count: int) -> int:
        if self.slices == "dependent":
            return super().count_spare_components(alpha, row_count)
        return int(np.log(1e6 * row_count) / -np.log(self.ratio))

    def sweep(
        self,
        random_source: StreamRandomSource,
        state: SamplerState,
        model: Model,
        rows: Rows,
        moves: IntegerScalar,
    ) -> tuple[SamplerState, SamplerInfo]:
        state, sticks, overflow = _resample_alpha_and_order(
            random_source, state, model, _sample_conditional_sticks(random_source, state, model)
        )
        log_weight, log_tail_bound = log_stick_weights(sticks)
        log_threshold = log_weight
        if self.slices == "geometric":
            geometric_thresholds = jnp.asarray(
                np.log1p(-self.ratio) + np.log(self.ratio) * np.arange(len(log_threshold) + 1)
            )
            log_threshold, log_tail_bound = geometric_thresholds[:-1], geometric_thresholds[-1]
        slices = SliceParameters(
            random_source.next_stream(), log_threshold, log_weight, log_tail_bound
        )
        state, info, _ = run_gibbs_update(random_source, state, model, rows, slices)
        return state, info._replace(overflow=info.overflow | overflow)


@dataclass(frozen=True)
class Walker(Sampler):
    """The slice sampler of Walker (2007).

    It samples u_i ~ U(0, w_{z_i}), and then each stick in turn given the slice variables. The
    sticks stay in label order, with the label-swap moves of Papaspiliopoulos and Roberts (2008). It
    has no parameters.

    Examples
    --------
    >>> import dpjax
    >>> data = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> method = dpjax.Walker()
    >>> posterior = dpjax.fit(data, method=method)  # doctest: +SKIP
    """

    def init(
        self, key: Array, model: Model, rows: Rows, labels: Array, capacity: int
    ) -> SamplerState:
        state = super().init(key, model, rows, labels, capacity)
        return state._replace(
            sticks=_sample_conditional_sticks(
                StreamRandomSource(RandomStream.from_key(key)), state, model
            )
        )

    def sweep(
        self,
        random_source: StreamRandomSource,
        state: SamplerState,
        model: Model,
        rows: Rows,
        moves: IntegerScalar,
    ) -> tuple[SamplerState, SamplerInfo]:
        assert state.sticks is not None
        state, sticks, overflow = _resample_alpha_and_order(
            random_source, state, model, state.sticks
        )
        stream, log_slice_bound = random_source.next_stream(), log_stick_weights(sticks)[0]
        sticks = _sample_sticks_given_slices(
            random_source, state, model, sticks, _compute_max_log_slices(stream, state, rows)
        )
        log_weight, log_tail_bound = log_stick_weights(sticks)
        slices = SliceParameters(stream, log_weight, log_weight, log_tail_bound, log_slice_bound)
        state, info, _ = run_gibbs_update(
            random_source, state._replace(sticks=sticks), model, rows, slices
        )
        return state, info._replace(overflow=info.overflow | overflow)


def _sample_conditional_sticks(
    random_source: StreamRandomSource, state: SamplerState, model: Model
) -> Array:
    return sample_sticks(
        random_source, model.prior.compute_stick_shapes(state.alpha, state.stats[:, 0])
    )


def _resample_alpha_and_order(
    random_source: StreamRandomSource, state: SamplerState, model: Model, sticks: Array
) -> tuple[SamplerState, Array, Array]:
    """Sample α given the used sticks, then the later sticks from the prior, then swap labels."""
    counts = state.stats[:, 0]
    used = jnp.arange(len(counts), dtype=jnp.int32) < count_used_sticks(counts)
    log_remainder = jnp.where(used, sticks[:, 1], 0).sum()
    alpha = model.prior.resample_alpha(
        random_source, state.alpha, used.sum(dtype=float), log_remainder
    )
    prior_sticks = model.prior.sample_prior_sticks(alpha, random_source.uniform(counts.shape))
    source, sticks, overflow = swap_labels(
        random_source, counts, jnp.where(used[:, None], sticks, prior_sticks)
    )
    destination = jnp.zeros_like(source).at[source].set(jnp.arange(len(source), dtype=jnp.int32))
    labels = take_unchecked(destination, state.labels).astype(state.labels.dtype)
    return state._replace(labels=labels, stats=state.stats[source], alpha=alpha), sticks, overflow


def _compute_max_log_slices(stream: RandomStream, state: SamplerState, rows: Rows) -> jax.Array:
    """Compute max log(u_i / w_k) over the rows of each component, or -∞ if it is empty."""

    def process_tile(max_log_slices: jax.Array, tile: Tile) -> jax.Array:
        log_uniform = jnp.where(tile.valid, jnp.log(tile.sample_uniforms(stream)[0]), -jnp.inf)
        return max_log_slices.at[tile.get_slice(state.labels).astype(jnp.int32)].max(log_uniform)

    max_log_slices = reduce_tiles(
        rows, process_tile, jnp.full(len(state.stats), -jnp.inf, rows.tiles.dtype)
    )
    return rows.max_across_shards(max_log_slices).astype(float)


def _sample_sticks_given_slices(
    random_source: StreamRandomSource,
    state: SamplerState,
    model: Model,
    sticks: Array,
    max_log_slices: jax.Array,
) -> Array:
    """Sample each stick from its prior, truncated so that every u_i stays below w_{z_i}."""
    later_maxima = jnp.append(jax.lax.cummax(max_log_slices, reverse=True)[1:], -jnp.inf)

    def resample_stick(shift: jax.Array, component: tuple[Array, ...]) -> tuple[jax.Array, Array]:
        # The sticks that are already resampled have multiplied all later weights by exp(shift).
        stick, own_max, later_max, uniform = component
        high = jnp.log1p(-jnp.exp(jnp.minimum(stick[0] + own_max - shift, 0)))
        low = stick[1] + later_max - shift
        new_stick = model.prior.sample_truncated_stick(
            state.alpha, low, jnp.maximum(high, low), uniform
        )
        return shift + new_stick[1] - stick[1], new_stick

    components = (sticks, max_log_slices, later_maxima, random_source.uniform(max_log_slices.shape))
    return jax.lax.scan(resample_stick, jnp.zeros(()), components)[1]
