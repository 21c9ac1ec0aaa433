"""The base class of the samplers, and the state of a chain."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.kernels.mcmc.density_probes import PROBE_COUNT
from dpjax.kernels.row_pass.initialization import initialize_assignments
from dpjax.kernels.row_pass.rows import (
    IntegerScalar,
    Model,
    Rows,
)
from dpjax.numerics.backend import (
    Array,
    PyTree,
    resize_axis,
    select_tree,
)
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import RandomStream


class SamplerState(NamedTuple):
    """The state of one chain.

    Attributes
    ----------
    labels : array of shape (tile_count, width)
        Component index of each row. ``labels.ravel()[:row_count]`` omits the padding.
    stats : array of shape (capacity, statistic_count)
        The sum of T(x) over the rows of each component. ``stats[:, 0]`` are the counts.
    hyper, alpha : PyTree
        The learned hyperparameters of the family and of the prior.
    sticks : array of shape (capacity, 2) or None
        log v_k and log(1 - v_k). Only ``Walker`` stores them.
    """

    labels: Array
    stats: Array
    hyper: PyTree
    alpha: PyTree
    sticks: Array | None = None


class SamplerInfo(NamedTuple):
    """The additional results of ``step``. If either flag is set, the state is returned unchanged.

    Attributes
    ----------
    overflow : array of shape ()
        The sweep needed more components. Grow the state, and repeat the step with the same key.
    imprecise : array of shape ()
        The sweep needed float64. Convert the rows, and call ``init`` with the current labels.
    log_likelihood : array of shape ()
        log p(x | labels, atoms), for the standardized rows.
    probe_densities : array of shape (PROBE_COUNT,)
        Mean log mixture densities of a few fixed sets of rows (``density_probes``).
    """

    overflow: Array
    imprecise: Array
    log_likelihood: Array
    probe_densities: Array = np.zeros(PROBE_COUNT)


class Sampler:
    """The base class of the MCMC methods. A subclass implements ``sweep``.

    ``init``, ``step`` and ``grow`` are pure functions of one chain, for use with ``jit`` and
    ``vmap``.
    """

    # Whether small fits get more capacity than they need, so that they share one compiled function.
    has_cheap_empty_components: ClassVar[bool] = True
    float64: ClassVar[bool] = False  # Whether the rows always need float64.
    state_type: ClassVar[type] = SamplerState

    @property
    def relative_sweep_cost(self) -> int:
        """The cost of a sweep in passes over the rows, which lowers the default ``max_sweeps``."""
        return 1

    def can_split_and_merge(self, model: Model) -> bool:
        """Whether a chain can recover from one cluster, or from many, in a short warm-up."""
        return False

    def check_model(self, model: Model, row_count: int, is_sparse: bool) -> None:
        """Reject a model or a data layout that this sampler does not support.

        Parameters
        ----------
        model : Model
            The weight prior and the component model.
        row_count : int
            The number of rows.
        is_sparse : bool
            Whether the rows are a sparse matrix.

        Raises
        ------
        InputError
            If the sampler cannot fit ``model`` to such rows.
        """
        self.select_truncation_level(model, row_count)

    def select_truncation_level(
        self, model: Model, row_count: int, cluster_count: int = 1, min_level: int = 1
    ) -> int | None:
        """Select the fixed capacity of a truncated sampler.

        Parameters
        ----------
        model : Model
            The weight prior and the component model.
        row_count, cluster_count : int
            The numbers of rows and of initial clusters.
        min_level : int
            A lower bound on the truncation level, if it is selected automatically.

        Returns
        -------
        int or None
            The truncation level, or None for a sampler whose capacity grows on overflow.
        """
        return None

    def init(
        self, key: Array, model: Model, rows: Rows, labels: Array, capacity: int
    ) -> SamplerState:
        """Create the state of a chain from a partition.

        Parameters
        ----------
        key : jax.Array
            Random key.
        model : Model
            The model from ``dpjax.prepare``.
        rows : Rows
            The rows from ``dpjax.prepare``.
        labels : array of shape (row_count,)
            Component index of each row, less than ``capacity``.
        capacity : int
            Length of the component arrays, which is static under ``jit``.

        Returns
        -------
        SamplerState
            The initial state.
        """
        labels, stats = initialize_assignments(key, model.family, rows, labels, capacity)
        alpha = jnp.asarray(model.prior.get_initial_alpha())
        return SamplerState(labels, stats, model.family.initialize_hyperparameters(stats), alpha)

    def step(
        self, key: Array, state: SamplerState, model: Model, rows: Rows, moves: IntegerScalar = 1
    ) -> tuple[SamplerState, SamplerInfo]:
        """Run one sweep.

        Parameters
        ----------
        key : jax.Array
            Random key.
        state : SamplerState
            The current state.
        model : Model
            The model from ``dpjax.prepare``.
        rows : Rows
            The rows from ``dpjax.prepare``.
        moves : int or array, default 1
            Number of split–merge proposals, if the sampler has them. For ``NUTS``, a nonzero value
            adapts the step size and the metric.

        Returns
        -------
        state : SamplerState
            The next state, or the given one if ``info.overflow`` or ``info.imprecise`` is set.
        info : SamplerInfo
            After ``info.overflow``, call ``grow`` and repeat the step with the same key. A new key
            would bias the chain. After ``info.imprecise``, the rows need float64.
        """
        import chex  # Only tracing needs it, and a cached function is not traced.

        chex.assert_shape(state.labels, rows.label_shape)
        next_state, info = self.sweep(
            StreamRandomSource(RandomStream.from_key(key)), state, model, rows, moves
        )
        return select_tree(info.overflow | info.imprecise, state, next_state), info

    def sweep(
        self,
        random_source: StreamRandomSource,
        state: SamplerState,
        model: Model,
        rows: Rows,
        moves: IntegerScalar,
    ) -> tuple[SamplerState, SamplerInfo]:
        """Run the updates of one sweep. ``step`` discards the state if ``info`` has a flag set."""
        raise NotImplementedError

    def count_moves(self, sweep_index: Array, is_warmup: Array) -> IntegerScalar:
        """Compute the ``moves`` argument of ``step`` for the sweep at ``sweep_index``."""
        return 0

    def count_spare_components(self, alpha: float, row_count: int) -> int:
        """Count the empty components that make overflow rare, since each growth recompiles."""
        return compute_poisson_bound(alpha * math.log(1 + 20 * row_count))

    def grow(self, state: SamplerState, capacity: int) -> SamplerState:
        """Change the capacity of a state.

        Parameters
        ----------
        state : SamplerState
            The state of one chain, or of several that are stacked on leading axes.
        capacity : int
            The new length of the component arrays. It may be smaller than the current one if the
            removed components are empty.

        Returns
        -------
        SamplerState
            The same partition and hyperparameters, with the new capacity.
        """
        sticks = None if state.sticks is None else resize_axis(state.sticks, capacity, -2)
        return state._replace(stats=resize_axis(state.stats, capacity, -2), sticks=sticks)


def count_rows(rows: Rows) -> jax.Array:
    """Count the rows of all shards. Unlike a sum of ``stats``, it is the same for all chains."""
    return rows.sum_across_shards(jnp.asarray(rows.row_count)).astype(float)


def resample_alpha_given_partition(
    random_source: StreamRandomSource, state: SamplerState, model: Model, rows: Rows
) -> SamplerState:
    """Update the prior's hyperparameters given the partition."""
    alpha = model.prior.resample_given_partition(
        random_source, state.alpha, jnp.asarray(state.stats)[:, 0], count_rows(rows)
    )
    return state._replace(alpha=alpha)


def compute_poisson_bound(mean: float) -> int:
    """Compute a count that a Poisson variable with this ``mean`` rarely exceeds.

    Reaching a slice e^L times smaller than the remaining weight takes Poisson(α L) sticks.
    """
    return int(mean + 4.5 * math.sqrt(mean) + 2)
