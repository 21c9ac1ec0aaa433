"""Coordinate ascent with Nesterov's momentum on the statistics, guarded by the ELBO.

A pass starts from s + β (s − previous s). Any statistics define a valid q(θ), and the ELBO is
linear in the statistics of q(z), so a pass also gives the ELBO of that q(θ) with its optimal q(z):

    bound = ELBO(start) − start.entropy + updated.entropy + η · (updated.stats − start.stats).

A pass that lowers the bound is discarded, and the momentum restarts (O'Donoghue and Candès 2015).
The functions accept NumPy or JAX arrays.
"""

from typing import NamedTuple

import jax
import numpy as np

from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi.cavi import VariationalInfo, VariationalState
from dpjax.numerics.backend import Array, get_namespace

MAX_MOMENTUM = 0.95
# Extrapolation changes a component's row count by at most this fraction.
MAX_SIZE_CHANGE = 0.25


class Ascent(NamedTuple):
    """The position of a coordinate ascent.

    Attributes
    ----------
    state : VariationalState
        The result of the last accepted pass.
    direction : array of shape (capacity, statistic_count)
        The change of the statistics in that pass.
    step_count : array of shape ()
        Accepted passes since the momentum restarted.
    bound : array of shape ()
        The bound of that pass, which is at most the ELBO of ``state``.
    gain : array of shape ()
        The increase of the bound in the last pass; infinite if it is unknown.
    """

    state: VariationalState
    direction: Array
    step_count: Array
    bound: Array
    gain: Array


def start_ascent(state: VariationalState, bound: Array | float = -np.inf) -> Ascent:
    """Start from a state on the host, without momentum. The first gain is relative to ``bound``."""
    return Ascent(state, np.zeros_like(state.stats), *map(np.asarray, (0.0, bound, np.inf)))


def compute_momentum(ascent: Ascent, max_momentum: Array | float) -> Array:
    """Compute β = (k − 1) / (k + 2) after k steps, limited to the range [0, ``max_momentum``]."""
    k = ascent.step_count
    return get_namespace(k).clip((k - 1) / (k + 2), 0, max_momentum)


def extrapolate_state(ascent: Ascent, momentum: Array) -> VariationalState:
    """Compute the state from which the next pass starts."""
    xp, stats = get_namespace(ascent.direction), ascent.state.stats
    max_step = MAX_SIZE_CHANGE * stats[:, :1] / (xp.abs(ascent.direction[:, :1]) + 1e-30)
    return ascent.state._replace(stats=stats + xp.minimum(momentum, max_step) * ascent.direction)


def update_ascent(
    ascent: Ascent,
    momentum: Array,
    start: VariationalState,
    updated: VariationalState,
    info: VariationalInfo,
    model: Model,
) -> Ascent:
    """Accept or discard the pass from ``start``, whose results are ``updated`` and ``info``."""
    xp = get_namespace(ascent.direction)
    if model.family.is_conjugate:
        change = updated.stats - start.stats
        bound = (
            info.elbo + (updated.entropy - start.entropy) + (info.natural_parameters * change).sum()
        )
        bound += start.penalty[2] * change[:, 0].sum()
    else:
        # This ELBO is not linear in the statistics, and a proposal has none.
        bound = xp.where(ascent.step_count > 0, info.elbo, -np.inf)
    is_accepted = (momentum == 0) | ((bound >= ascent.bound) & ~info.imprecise)
    has_bound = ascent.bound > -np.inf
    gain = xp.where(has_bound, bound - xp.where(has_bound, ascent.bound, 0), np.inf)
    direction = updated.stats - ascent.state.stats
    accepted = Ascent(updated, direction, ascent.step_count + 1, bound, gain)
    restarted = ascent._replace(step_count=xp.zeros(()), gain=xp.full((), np.inf))
    return jax.tree.map(lambda a, b: xp.where(is_accepted, a, b), accepted, restarted)
