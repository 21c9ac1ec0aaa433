"""Blocked Gibbs sampling of a truncated mixture (Ishwaran and James 2001).

The last of T sticks takes all that is left. The truncated and the whole model can differ only if
a row falls beyond T sticks, so n E[remainder] bounds the total variation between them.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._utils.validation import check_between, check_count
from dpjax.errors import InputError
from dpjax.kernels.mcmc.gibbs import SliceParameters, run_gibbs_update
from dpjax.kernels.mcmc.sweep import Sampler, SamplerInfo, SamplerState
from dpjax.kernels.row_pass.constants import INACTIVE_LOGIT, MAX_CAPACITY
from dpjax.kernels.row_pass.rows import IntegerScalar, Model, Rows
from dpjax.numerics.backend import Array, round_up_size, select_tree, take_unchecked
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.processes.sticks import compute_tail_counts, log_stick_weights, sample_sticks
from dpjax.processes.weights import truncation_level

SLICE_HINT = "The method 'slice' needs no truncation."


@dataclass(frozen=True)
class Blocked(Sampler):
    """Blocked Gibbs sampling of a truncated mixture (Ishwaran and James 2001).

    The sticks, the atoms and the labels are each sampled as one block. In ``init`` and ``step``,
    the capacity is the truncation.

    Parameters
    ----------
    truncation : int, optional
        Number of components. By default it is selected so that the bound on the truncation error is
        below ``error``, with additional components for the initial clusters.
    error : float, default 1e-3
        Target for that bound on the total variation distance from the untruncated model.

    Raises
    ------
    InputError
        If a parameter is out of range.

    Examples
    --------
    >>> import dpjax
    >>> data = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> method = dpjax.Blocked(truncation=20)
    >>> posterior = dpjax.fit(data, method=method)  # doctest: +SKIP
    """

    truncation: int | None = None
    error: float = 1e-3

    def __post_init__(self) -> None:
        if self.truncation is not None:
            check_count("truncation", self.truncation, 1, MAX_CAPACITY)
        check_between("error", self.error, 0, 1)

    def select_truncation_level(
        self, model: Model, row_count: int, cluster_count: int = 1, min_level: int = 1
    ) -> int:
        """Select the truncation, or raise ``InputError`` if none is valid for this model."""
        prior = model.prior
        if (discount := float(prior.get_discount(np.asarray(prior.get_initial_alpha())))) < 0:
            truncation = int(prior.max_components)
            if truncation > (self.truncation or MAX_CAPACITY):
                raise InputError(
                    f"The {truncation:,} components of a finite mixture are exchangeable, and "
                    f"cannot be truncated at {self.truncation or MAX_CAPACITY:,}. {SLICE_HINT}"
                )
            return truncation
        if self.truncation is not None:
            return self.truncation
        if prior.has_learned_discount:
            raise InputError(
                "No truncation suits every value of a learned discount: fix the discount, or give "
                f"a truncation. {SLICE_HINT}"
            )
        try:
            spare_count = truncation_level(
                self.error,
                prior.estimate_alpha_bound(cluster_count, row_count),
                discount,
                rows=row_count,
            )
        except InputError:
            spare_count = MAX_CAPACITY + 1
        if (truncation := max(cluster_count - 1 + spare_count, min_level)) > MAX_CAPACITY:
            raise InputError(
                f"error={self.error:g} needs more than {MAX_CAPACITY:,} components "
                f"here, which is the limit. Allow a larger error. {SLICE_HINT}"
            )
        return round_up_size(truncation, 8)

    def init(
        self, key: Array, model: Model, rows: Rows, labels: Array, capacity: int
    ) -> SamplerState:
        """Create the state as ``Sampler.init`` does, with labels clipped to ``capacity - 1``."""
        return super().init(key, model, rows, jnp.minimum(labels, capacity - 1), capacity)

    def sweep(
        self,
        random_source: StreamRandomSource,
        state: SamplerState,
        model: Model,
        rows: Rows,
        moves: IntegerScalar,
    ) -> tuple[SamplerState, SamplerInfo]:
        state, sticks = resample_alpha_and_sticks(random_source, state, model)
        weights = compute_log_weights(sticks)
        unrestricted = SliceParameters(
            random_source.next_stream(), jnp.zeros_like(weights), weights, jnp.array(-jnp.inf)
        )
        return run_gibbs_update(random_source, state, model, rows, unrestricted)[:2]


def resample_alpha_and_sticks(
    random_source: StreamRandomSource, state: SamplerState, model: Model
) -> tuple[SamplerState, Array]:
    """Update α and the order of the labels, then sample the T - 1 free sticks.

    α and the order are proposed from the untruncated model given the partition, so an order is
    rejected only if it reaches the last stick. Unlike label swaps, this is also valid with a
    discount.

    Returns
    -------
    state : SamplerState
        The state with the new α and labels.
    sticks : jax.Array of shape (capacity - 1, 2)
        log v_k and log(1 - v_k).
    """
    prior, counts = model.prior, jnp.asarray(state.stats[:, 0])
    alpha = prior.resample_given_partition(random_source, state.alpha, counts, counts.sum())
    destination = _sample_stick_order(
        random_source, counts, prior.get_traced_values(alpha)["alpha"], prior.get_discount(alpha)
    )
    # The components of a finite mixture are exchangeable, so their order stays fixed.
    is_exchangeable = prior.get_discount(alpha) < 0
    destination = jnp.where(is_exchangeable, jnp.arange(len(counts), dtype=jnp.int32), destination)
    stats = jnp.zeros_like(state.stats).at[destination].set(state.stats, mode="drop")
    labels = take_unchecked(destination, state.labels).astype(state.labels.dtype)

    # The truncated model lacks the last stick's term.
    log_ratio = (
        prior.compute_log_label_prior(state.alpha, counts)[-1]
        - prior.compute_log_label_prior(alpha, stats[:, 0])[-1]
    )
    is_within_truncation = ((destination < len(counts)) | (counts == 0)).all()
    accepted = is_exchangeable | (
        is_within_truncation & (jnp.log(random_source.uniform(())) < log_ratio)
    )
    state = select_tree(accepted, state._replace(labels=labels, stats=stats, alpha=alpha), state)
    return state, sample_sticks(
        random_source, prior.compute_stick_shapes(state.alpha, state.stats[:, 0])[:-1]
    )


def _sample_stick_order(
    random_source: StreamRandomSource, counts: Array, alpha: jax.Array, discount: jax.Array
) -> jax.Array:
    """Sample each cluster's stick index, which is T if it is empty or beyond the truncation.

    With m rows still unassigned, stick k = 0, 1, … takes cluster j with probability (n_j - σ) / (α
    + k σ + m), and otherwise stays empty.
    """
    masses, capacity = jnp.where(counts > 0, counts - discount, 0), len(counts)
    order = jnp.argsort(jnp.log(random_source.uniform(counts.shape)) / masses, descending=True)
    remaining_masses, remaining_counts = (
        jnp.append(x[order] + compute_tail_counts(x[order]), 0) for x in (masses, counts)
    )

    def assign_stick(
        placed_count: jax.Array, stick: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        total, uniform = stick
        remaining_count = remaining_counts[placed_count]
        is_assigned = uniform * (total + remaining_count) < remaining_masses[placed_count]
        is_assigned &= remaining_count > 0
        next_count = placed_count + is_assigned.astype(jnp.int32)
        return next_count, jnp.where(is_assigned, placed_count, capacity)

    sticks = (
        alpha + discount * jnp.arange(capacity, dtype=float),
        random_source.uniform(counts.shape),
    )
    cluster = jnp.append(order, capacity)[jax.lax.scan(assign_stick, jnp.int32(0), sticks)[1]]
    indices = jnp.arange(capacity, dtype=jnp.int32)
    return jnp.full(capacity, capacity, jnp.int32).at[cluster].set(indices, mode="drop")


def compute_log_weights(sticks: Array) -> jax.Array:
    """Compute the T log weights from the T - 1 free sticks."""
    last_stick = jnp.zeros((1, 2))
    return jnp.maximum(log_stick_weights(jnp.concatenate([sticks, last_stick]))[0], INACTIVE_LOGIT)
