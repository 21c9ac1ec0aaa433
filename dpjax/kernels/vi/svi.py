"""Stochastic variational inference (Hoffman et al. 2013), and the pass over one batch of rows.

q(θ) and q(v) are the prior updated by ``stats``, so a natural-gradient step of size ρ on a uniform
batch of b of the n rows is

    stats ← (1 - ρ) stats + ρ (n / b) Σ_{i in the batch} r_ik T(x_i).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat

import jax.numpy as jnp
import numpy as np

from dpjax._utils.validation import check_between, check_count
from dpjax.errors import InputError
from dpjax.families.protocols import RowLikelihood
from dpjax.kernels.row_pass.rows import LABEL_DTYPE, Rows, Tile, compute_softmax, reduce_tiles
from dpjax.kernels.row_pass.scoring import compute_argmax
from dpjax.numerics.backend import Array

MAX_BATCH_SIZE, MAX_STEPS = 1 << 20, 10**6
INITIAL_LEARNING_RATE, FINAL_LEARNING_RATE = 0.2, 0.005


@dataclass(frozen=True)
class SVI:
    """Stochastic variational inference (Hoffman et al. 2013), for data that are read in chunks.

    A variational search on a subsample initializes the fit, and natural-gradient steps on
    minibatches refine it. A full pass over the rows then computes the ELBO and the cluster sizes,
    and finds outliers. The pass is repeated while the outliers yield new clusters or the ELBO rises
    by at least ``tol``.

    Parameters
    ----------
    batch_size : int, default 8192
        Number of rows that each step samples uniformly.
    steps : int, optional
        Number of minibatch steps. By default it is selected automatically.
    schedule : callable or float, optional
        The step size ρ, from 0 to 1: an optax schedule, any other function of the step index, or a
        constant. The default decays exponentially from 0.2 to 0.005.
    tol : float, default 1e-3
        Minimum ELBO gain of a full pass, in nats per row, for another pass to follow.
    max_passes : int, default 100
        Maximum number of full passes.

    Raises
    ------
    InputError
        If a parameter is out of range.

    Examples
    --------
    >>> import dpjax
    >>> method = dpjax.SVI(batch_size=4096, schedule=lambda step: 1 / (step + 2))
    >>> method.compute_learning_rates(3).round(2).tolist()
    [0.5, 0.33, 0.25]
    """

    batch_size: int = 8192
    steps: int | None = None
    schedule: Callable[[int], SupportsFloat] | float | None = None
    tol: float = 1e-3
    max_passes: int = 100

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        if self.steps is not None:
            check_count("steps", self.steps, 1, MAX_STEPS)
        if not (self.schedule is None or callable(self.schedule) or self.schedule == 1):
            check_between("schedule (if not an optax schedule)", self.schedule, 0, 1)
        check_between("tol", self.tol)
        check_count("max_passes", self.max_passes)

    def compute_learning_rates(self, step_count: int) -> np.ndarray:
        """Evaluate ``schedule`` at each step.

        Parameters
        ----------
        step_count : int
            Number of steps.

        Returns
        -------
        numpy.ndarray of shape (step_count,)
            The step sizes.

        Raises
        ------
        InputError
            If ``schedule`` returns anything other than a number from 0 to 1.
        """
        schedule = self.schedule
        if schedule is None:
            import optax

            decay = optax.exponential_decay(
                INITIAL_LEARNING_RATE, step_count, FINAL_LEARNING_RATE / INITIAL_LEARNING_RATE
            )
            return np.asarray(decay(np.arange(step_count)), float)
        if not callable(schedule):
            return np.full(step_count, float(schedule))
        try:
            rates = np.array([float(schedule(step)) for step in range(step_count)])
        except TypeError as error:
            raise InputError(f"schedule must return a number for each step: {error}") from error
        if len(invalid := np.flatnonzero(~((rates >= 0) & (rates <= 1)))):
            raise InputError(
                f"schedule returns {rates[invalid[0]]:g} at step {invalid[0]}; "
                "step sizes must be from 0 to 1."
            )
        return rates


class RowAssignments(NamedTuple):
    """The statistics of q(z), with a summary of each row.

    Attributes
    ----------
    stats : array of shape (capacity, statistic_count)
        Σ_i r_ik T(x_i).
    component_index, probability : array of shape (tile_count, width)
        Each row's most probable component, and the probability of that component.
    score : array of shape (tile_count, width)
        Each row's log normalizer.
    """

    stats: Array
    component_index: Array
    probability: Array
    score: Array


def assign_rows(family: RowLikelihood, rows: Rows, natural_parameters: Array) -> RowAssignments:
    """Compute q(z) under fixed natural parameters, as ``VI.step`` does, with per-row results.

    Parameters
    ----------
    family : RowLikelihood
        The component family.
    rows : Rows
        The tiled data.
    natural_parameters : array of shape (capacity, statistic_count)
        Coefficients of the logits, in the dtype of the tiles.

    Returns
    -------
    RowAssignments
        The statistics and the per-row results.
    """

    def assign_tile(assignments: RowAssignments, tile: Tile) -> RowAssignments:
        logits, sum_statistics = family.compute_expected_statistics(natural_parameters, tile.x)
        responsibilities, log_normalizer = compute_softmax(logits)
        return RowAssignments(
            assignments.stats
            + sum_statistics(
                tile.apply_weights(
                    responsibilities * tile.valid.astype(responsibilities.dtype)[None]
                )
            ).astype(float),
            tile.set_slice(assignments.component_index, compute_argmax(logits)),
            tile.set_slice(assignments.probability, jnp.exp(logits.max(0) - log_normalizer)),
            tile.set_slice(assignments.score, log_normalizer),
        )

    zeros = (
        jnp.zeros(rows.label_shape, dtype) for dtype in (LABEL_DTYPE, np.float32, rows.tiles.dtype)
    )
    return reduce_tiles(
        rows, assign_tile, RowAssignments(jnp.zeros(natural_parameters.shape), *zeros)
    )
