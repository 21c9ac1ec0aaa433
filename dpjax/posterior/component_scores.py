"""The log predictive density of rows under each of several sets of components."""

import numpy as np

from dpjax.families.base import ComponentModel
from dpjax.kernels.row_pass.constants import INACTIVE_LOGIT
from dpjax.kernels.row_pass.rows import Rows
from dpjax.kernels.row_pass.scoring import BlockedMixture
from dpjax.numerics.backend import index_tree, resize_axis, round_up_size
from dpjax.numerics.random_sources import RandomSource
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.posterior.types import Matrix
from dpjax.runtime.scoring import evaluate_in_chunks, score_rows


def score_components(
    representation: PosteriorRepresentation,
    states: np.ndarray,
    stats: np.ndarray,
    values: Matrix,
    random_source: RandomSource,
) -> np.ndarray:
    """Compute log p(x | the rows of a component), for standardized x.

    Parameters
    ----------
    representation : PosteriorRepresentation
        The fit, which provides the family and the scaling.
    states : numpy.ndarray of shape (state_count,)
        The states whose hyperparameters are used.
    stats : numpy.ndarray of shape (state_count, component_count, statistic_count)
        The statistics of the components.
    values : matrix of shape (row_count, input_column_count)
        Rows in the data's units.
    random_source : RandomSource
        Draws the parameters that have no closed-form predictive.

    Returns
    -------
    numpy.ndarray of shape (row_count, state_count, component_count)
        Finite log densities.
    """
    family, capacity = representation.model.family, round_up_size(stats.shape[1], 8)
    parameters = family.compute_predictive_parameters(
        random_source, index_tree(representation.hyper, states), resize_axis(stats, capacity, 1)
    )
    mixture = BlockedMixture(np.zeros((len(states), capacity)), parameters, None)

    def evaluate_chunk(family: ComponentModel, rows: Rows, row_count: int) -> np.ndarray:
        return score_rows(family, rows, row_count, mixture, "components")

    output_count = len(states) * capacity
    logits = evaluate_in_chunks(
        values, family, representation.data, output_count, output_count, False, evaluate_chunk
    )
    logits = logits.reshape(len(logits), len(states), capacity)[..., : stats.shape[1]]
    return logits.clip(min=INACTIVE_LOGIT)
