"""Restores a result to the rows of the input, after a fit of a selection of them.

A fit omits rows of weight zero, fits repeated rows once, and gives a sampler one row per copy.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from dpjax.data.groups import Groups
from dpjax.errors import InputError
from dpjax.numerics.backend import index_tree
from dpjax.numerics.random_sources import HostRandomSource
from dpjax.partitions.distances import split_into_batches
from dpjax.posterior.component_scores import score_components
from dpjax.posterior.groups import GroupedRepresentation
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.runtime.capacity import DRAW_BUDGET_BYTES, MIN_STORED_DRAWS
from dpjax.runtime.dataset import Dataset, compute_missing_mask

# The attributes of a sampler's representation that have one entry per stored state.
STATE_ATTRIBUTES = ("stats", "hyper", "alpha", "counts", "sticks")
# The maximum numbers of states that share a compiled call, and of logits in memory at once.
STATES_PER_CALL, MAX_LOGITS = 64, 1 << 22
LABEL_STREAM = 7


class InputRows(NamedTuple):
    """The rows of the input, and their relation to the fitted rows.

    Attributes
    ----------
    data : Dataset
        The input rows, each with the weight that it has in the fit.
    input_indices : numpy.ndarray of shape (fitted_count,)
        The input row that each fitted row equals.
    fitted_indices : numpy.ndarray of shape (row_count,)
        The fitted row whose labels each input row takes, or -1 if it is not fitted.
    """

    data: Dataset
    input_indices: np.ndarray
    fitted_indices: np.ndarray

    def select_labels(self, init: ArrayLike | None) -> np.ndarray | None:
        """Select the fitted rows' entries of ``init``, of shape (..., row_count)."""
        if init is None:
            return None
        if np.shape(init)[-1:] != (self.data.row_count,):
            raise InputError(
                f"init must have one label per row, shape ({self.data.row_count},), "
                f"not {np.shape(init)}."
            )
        return np.asarray(init)[..., self.input_indices]


def restore_input_rows(
    representation: PosteriorRepresentation,
    input_rows: InputRows,
    seed: int,
    groups: Groups | None = None,
) -> None:
    """Replace the rows and the partitions of ``representation`` with those of the input.

    In each draw, a row that was not fitted gets a label from its posterior predictive
    distribution over the components of that draw.

    Parameters
    ----------
    representation : PosteriorRepresentation
        The result for the fitted rows. It is modified in place.
    input_rows : InputRows
        The rows of the input.
    seed : int
        The seed of the fit.
    groups : Groups, optional
        The groups of the input rows.
    """
    data, _, fitted_indices = input_rows
    # Variational traces and partitions are computed on first use, from the fitted rows.
    vars(representation)["traces"] = representation.traces
    partitions = _thin_draws(representation, data.row_count).take(fitted_indices.clip(min=0), -1)
    data.get_rows(representation.data.get_rows().tiles.dtype)
    family = representation.model.family.configure_missing_values(
        compute_missing_mask(data.values, data.scaling)
    )
    representation.model, representation.data = representation.model._replace(family=family), data
    if groups is not None and isinstance(representation, GroupedRepresentation):
        representation.groups = groups
    if len(unfitted_rows := np.flatnonzero(fitted_indices < 0)):
        draws = partitions.reshape(-1, data.row_count)
        _sample_labels(representation, draws, unfitted_rows, seed)
    vars(representation).update(partitions=partitions, patterns=None)


def _thin_draws(representation: PosteriorRepresentation, row_count: int) -> np.ndarray:
    """Thin the draws as ``DrawStore`` does, until those of ``row_count`` rows fit in memory."""
    partitions, interval = representation.partitions, 1
    chain_count, draw_count = partitions.shape[:2]
    max_draw_count = DRAW_BUDGET_BYTES // (chain_count * row_count * partitions.itemsize)
    while draw_count // interval > max(max_draw_count, 2 * MIN_STORED_DRAWS - 1):
        interval *= 2
    selection = np.s_[:, interval - 1 :: interval]
    if interval > 1 and representation.elbo is None:
        states = np.arange(chain_count * draw_count).reshape(chain_count, -1)[selection].ravel()
        attributes: dict[str, Any] = vars(representation)
        for name in attributes.keys() & STATE_ATTRIBUTES:
            attributes[name] = index_tree(attributes[name], states)
    return partitions[selection]


def _sample_labels(
    representation: PosteriorRepresentation, draws: np.ndarray, row_indices: np.ndarray, seed: int
) -> None:
    """Fill ``draws[:, row_indices]``, of shape (draw_count, selected_count)."""
    rng = np.random.default_rng([seed, LABEL_STREAM, 1])
    state_indices = representation.get_state_indices(np.arange(len(draws)))
    state_count, capacity = representation.stats.shape[:2]
    batch_size = min(state_count, STATES_PER_CALL)
    for start in range(0, state_count, batch_size):
        # The last batch repeats its states, so that all batches share one compiled function.
        states = np.resize(np.arange(start, min(start + batch_size, state_count)), batch_size)
        draw_indices = np.flatnonzero(np.isin(state_indices, states))
        for batch in split_into_batches(len(row_indices), batch_size * capacity, MAX_LOGITS):
            rows = row_indices[batch]
            cumulative = _compute_probabilities(representation, states, rows, rng).cumsum(-1)
            for draw_index in draw_indices:
                row_cumulative = cumulative[:, state_indices[draw_index] - start]
                thresholds = rng.random((len(rows), 1)) * row_cumulative[:, -1:]
                draws[draw_index, rows] = (row_cumulative <= thresholds).sum(1)


def _compute_probabilities(
    representation: PosteriorRepresentation,
    states: np.ndarray,
    row_indices: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Compute P(component | row, state), of shape (row_count, state_count, capacity)."""
    values, stats = representation.data.values[row_indices], representation.stats[states]
    logits = score_components(representation, states, stats, values, HostRandomSource(rng))
    if isinstance(representation, GroupedRepresentation):
        codes, inverse = np.unique(representation.groups.codes[row_indices], return_inverse=True)
        group_weights = representation.compute_mean_group_weights(states, codes)
        weights = np.moveaxis(group_weights, -1, 0)[inverse, :, :-1]
    else:
        weights = representation.compute_mean_weights(states)[None, :, :-1]
    log_joint = logits + np.log(np.where(weights > 0, weights, 1))
    return softmax(np.where(weights > 0, log_joint, -np.inf), axis=-1)
