"""Posterior draws of the mixture weights and atoms, given the stored states."""

from dataclasses import dataclass

import numpy as np

from dpjax.numerics.backend import index_tree
from dpjax.numerics.random_sources import RandomSource
from dpjax.partitions.distances import split_into_batches
from dpjax.posterior.representations import PosteriorRepresentation


@dataclass(frozen=True)
class Draws:
    """The stored posterior draws. Every array has leading shape (chain_count, stored_draw_count).

    Component indices are not comparable across draws. An unused component has weight 0 and NaN
    parameters.

    Attributes
    ----------
    weights : numpy.ndarray of shape (..., capacity)
        The weight of each component.
    remainder : numpy.ndarray
        The total weight of all other components, which contain no row.
    atoms : dict[str, numpy.ndarray]
        Parameters of shape (..., capacity, ...), with the keys of ``Clusters.parameters``.
    partitions : numpy.ndarray of shape (..., row_count)
        The component index of each row.
    """

    weights: np.ndarray
    remainder: np.ndarray
    atoms: dict[str, np.ndarray]
    partitions: np.ndarray


def build_draws(weights: np.ndarray, atoms: dict[str, np.ndarray], partitions: np.ndarray) -> Draws:
    """Split the first axis of ``weights`` and ``atoms`` into chains, as in ``partitions``."""

    def split_chains(values: np.ndarray) -> np.ndarray:
        return values.reshape(*partitions.shape[:2], *values.shape[1:])

    atoms = {name: split_chains(values) for name, values in atoms.items()}
    return Draws(split_chains(weights[:, :-1]), split_chains(weights[:, -1]), atoms, partitions)


def sample_atoms(
    representation: PosteriorRepresentation,
    states: np.ndarray,
    random_source: RandomSource,
    latent: bool = False,
) -> dict[str, np.ndarray]:
    """Draw each state's parameters: (len(states), capacity, ...), NaN for unused components.

    With ``latent``, the mean and sd of an encoded column are those of its latent values.
    """
    is_used = representation.compute_mean_weights(states)[:, :-1] != 0
    draw_index, component_index = np.nonzero(is_used)
    family, stats = representation.model.family, representation.stats
    describe = family.describe_atoms
    describe = getattr(family, "describe_latent_atoms", describe) if latent else describe
    atoms: dict[str, np.ndarray] = {}
    for batch in split_into_batches(len(draw_index), stats.shape[-1]):
        state_index = states[draw_index[batch]]
        hyper = index_tree(representation.hyper, state_index)
        selected = stats[state_index, component_index[batch], None]
        selected = family.adapt_statistics(random_source, hyper, selected)
        drawn = family.sample_atoms(random_source, hyper, selected)
        for name, values in describe(drawn, representation.data.scaling).items():
            if name not in atoms:
                atoms[name] = np.full((*is_used.shape, *values.shape[2:]), np.nan)
            atoms[name][draw_index[batch], component_index[batch]] = values[:, 0]
    return atoms
