"""Matching of features across draws, whose component indices and signs are arbitrary."""

from typing import NamedTuple

import numpy as np

from dpjax.kernels.mcmc.sweep import SamplerState
from dpjax.latent_features.mcmc_kernel import unpack_assignments
from dpjax.latent_features.model import LinearGaussianIBP, get_feature_mask
from dpjax.partitions.distances import select_evenly_spaced

MAX_MATCHED_DRAWS, REFERENCE_CANDIDATES, EVALUATION_DRAWS = 400, 8, 32
# Two features match if their difference has a smaller norm than their root mean square norm.
MIN_SIMILARITY = 0.5


class _Draw(NamedTuple):
    draw_index: tuple[int, int]  # the chain index and the draw index
    component_indices: np.ndarray  # (K,)
    values: np.ndarray  # (K, d): the conditional mean given Z
    effects: np.ndarray  # (K, d): the values, times the standard deviation of z


class FeatureMatching:
    """The features of a representative draw that more than half of the stored draws contain.

    Parameters
    ----------
    ibp : LinearGaussianIBP
        The model.
    states : SamplerState
        The stored states, with leading axes (chains, draws).
    """

    def __init__(self, ibp: LinearGaussianIBP, states: SamplerState) -> None:
        self.states, self.allows_complements = states, bool(ibp.offset_scale)
        chain_count, stored_count = states.stats.shape[:2]
        draw_indices = select_evenly_spaced(stored_count, max(MAX_MATCHED_DRAWS // chain_count, 1))
        self.draws = [
            self._summarize_draw(ibp, (chain, s))
            for chain in range(chain_count)
            for s in draw_indices
        ]
        evaluation_draws = [
            self.draws[s] for s in select_evenly_spaced(len(self.draws), EVALUATION_DRAWS)
        ]

        def score_reference(effects: np.ndarray) -> float:
            is_matched = np.array(
                [self._match_features(effects, draw)[1] != 0 for draw in evaluation_draws]
            )
            excess_support: np.ndarray = is_matched.mean(0) - 0.5
            return float(excess_support.clip(min=0).sum())

        references = [
            evaluation_draws[s].effects
            for s in select_evenly_spaced(len(evaluation_draws), REFERENCE_CANDIDATES)
        ]
        reference = max(references, key=score_reference)
        matches = np.array([self._match_features(reference, draw) for draw in self.draws])
        index, sign = matches[:, 0], matches[:, 1]
        # The fraction of each chain's draws that contain each reference feature: (chains, K).
        self.presence_by_chain = (
            (sign != 0).reshape(chain_count, len(draw_indices), len(reference)).mean(1)
        )
        is_common = self.presence_by_chain.mean(0) > 0.5
        self.index, self.sign = index[:, is_common], sign[:, is_common]

    @property
    def chains_agree(self) -> bool:
        """False if one chain nearly always has a feature that another nearly never has."""
        return not (np.ptp(self.presence_by_chain, axis=0) > 0.9).any()

    def _summarize_draw(self, ibp: LinearGaussianIBP, draw_index: tuple[int, int]) -> _Draw:
        stats = self.states.stats[draw_index]
        component_indices = np.flatnonzero(get_feature_mask(stats))
        values = np.asarray(
            ibp.compute_value_posterior(stats, self.states.alpha[draw_index]).mean[
                component_indices
            ]
        )
        frequencies = np.asarray(stats[component_indices, 0] / stats[0, 0])
        variance = frequencies * (1 - frequencies) if self.allows_complements else frequencies
        return _Draw(draw_index, component_indices, values, values * np.sqrt(variance)[:, None])

    def _match_features(self, effects: np.ndarray, draw: _Draw) -> tuple[np.ndarray, np.ndarray]:
        """Return the index in ``draw`` and a sign for each feature of ``effects``.

        The sign is -1 if the draw has the feature's complement, and 0 if it has no match.
        """
        from scipy.optimize import linear_sum_assignment  # It would slow `import dpjax`.

        squared_norms = (effects**2).sum(1)[:, None] + (draw.effects**2).sum(1)
        similarity = 2 * effects @ draw.effects.T / (squared_norms + 1e-300)
        score = abs(similarity) if self.allows_complements else similarity
        reference_indices, matched_indices = linear_sum_assignment(
            np.maximum(score - MIN_SIMILARITY, 0), maximize=True
        )
        index, sign = np.zeros((2, len(effects)), int)
        index[reference_indices], sign[reference_indices] = (
            matched_indices,
            np.sign(similarity[reference_indices, matched_indices])
            * (score[reference_indices, matched_indices] > MIN_SIMILARITY),
        )
        return index, sign

    def compute_means(self, row_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Average each feature over the draws that contain it.

        Returns
        -------
        tuple of numpy.ndarray
            The mean values (K, d), the mean of z (K, row_count), and the fraction of draws (K,).
        """
        feature_count, column_count = self.sign.shape[1], self.draws[0].values.shape[1]
        values, z_sums = (
            np.zeros((feature_count, column_count)),
            np.zeros((feature_count, row_count), np.int32),
        )
        for draw, index, sign in zip(self.draws, self.index, self.sign, strict=True):
            is_matched, labels = sign != 0, self.states.labels[draw.draw_index]
            z = unpack_assignments(labels.swapaxes(0, 1).reshape(labels.shape[1], -1))
            z_sums[is_matched] += z[draw.component_indices[index[is_matched]], :row_count] ^ (
                sign[is_matched, None] < 0
            )
            values[is_matched] += sign[is_matched, None] * draw.values[index[is_matched]]
        match_counts = (self.sign != 0).sum(0)
        return (
            values / match_counts[:, None],
            z_sums / match_counts[:, None],
            match_counts / len(self.draws),
        )


def select_complements(
    values: np.ndarray, frequencies: np.ndarray, mean: np.ndarray, offset_variance: float
) -> np.ndarray:
    """Select the features to report as their complements.

    (a, z, b) and (-a, 1 - z, b + a) have the same likelihood. The IBP gives a feature odds of
    1 / frequency. The offset b is assumed to be near zero or near one constant, with an unknown
    variance that is at least that of its estimate.

    Parameters
    ----------
    values : numpy.ndarray of shape (K, d)
        The features.
    frequencies : numpy.ndarray of shape (K,)
        The fraction of rows with each feature.
    mean : numpy.ndarray of shape (d,)
        The mean of the rows.
    offset_variance : float
        The variance of the estimate of b.

    Returns
    -------
    numpy.ndarray of shape (K,)
        A mask of the features to complement.
    """
    column_count, offset = len(mean), mean - frequencies @ values

    def compute_cost(flips: np.ndarray) -> np.ndarray:
        b: np.ndarray = offset + flips @ values
        mean_square: np.ndarray = (b * b).mean(1) + offset_variance
        variance: np.ndarray = b.var(1) + offset_variance
        zero_cost: np.ndarray = column_count / 2 * np.log(mean_square)
        constant_cost: np.ndarray = (column_count - 1) / 2 * np.log(variance) + 1
        flipped_frequencies: np.ndarray = np.where(flips, 1 - frequencies, frequencies) + 1e-12
        log_frequencies: np.ndarray = np.log(flipped_frequencies)
        return np.minimum(zero_cost, constant_cost) + log_frequencies.sum(1)

    def run_greedy_descent(flips: np.ndarray) -> np.ndarray:
        while True:
            neighbors = flips ^ np.eye(len(flips) + 1, len(flips), -1, dtype=bool)
            if (best := compute_cost(neighbors).argmin()) == 0:
                return flips
            flips = neighbors[best]

    bases = values.T, (values - values.mean(1, keepdims=True)).T
    starts = [frequencies > 0.5, *(np.linalg.lstsq(basis, -offset)[0] > 0.5 for basis in bases)]
    optima = np.array([run_greedy_descent(start) for start in starts])
    return optima[compute_cost(optima).argmin()]
