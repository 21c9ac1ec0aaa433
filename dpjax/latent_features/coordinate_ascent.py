"""Coordinate ascent for latent features: row passes on the device, other updates on the host."""

from typing import NamedTuple

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.inference.vi.result import has_elbo_converged
from dpjax.latent_features import vi_kernel
from dpjax.latent_features.model import (
    MAX_FEATURES,
    TOO_MANY_FEATURES_MESSAGE,
    LinearGaussianIBP,
    LogOddsField,
    compute_row_stats,
)
from dpjax.latent_features.vi_kernel import Factors, PassResult
from dpjax.numerics.backend import Array, resize_axis, round_up_size
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset

# A trial stops if this many more iterations at its last gain would not reach `min_elbo`.
PROJECTED_ITERATIONS = 10
NEW_ROW_PASSES = 12

_update_assignments = compile_function()(vi_kernel.update_assignments)


class FeatureFit(NamedTuple):
    """A variational fit. The leading axis K of each array has the offset, then the features."""

    probabilities: np.ndarray  # (K, row_count)
    entropy: np.ndarray
    counts: np.ndarray
    factors: Factors
    elbos: list[float]  # after each iteration
    converged: bool

    @property
    def elbo(self) -> float:
        return self.elbos[-1]


class RowSubsample:
    """The first ``row_count`` rows, on the device as ``rows`` and on the host as ``x`` (d, n)."""

    def __init__(self, data: Dataset, row_count: int) -> None:
        self.x, self.row_count = data.take_rows(slice(row_count)), row_count
        self.rows = data.get_rows(np.float64)._replace(row_count=np.int32(row_count))
        if (tile_count := round_up_size(-(-row_count // data.width))) < data.tiles:
            self.rows = self.rows._replace(tiles=self.rows.tiles[:tile_count])
        self.tolerance = 1e-3 + 1e-7 * self.x.size

    def run_coordinate_ascent(
        self,
        ibp: LinearGaussianIBP,
        z: np.ndarray,
        hyper: np.ndarray,
        max_iterations: int,
        min_elbo: float = -np.inf,
    ) -> FeatureFit:
        """Run coordinate ascent on the ELBO.

        Parameters
        ----------
        ibp : LinearGaussianIBP
            The model.
        z : numpy.ndarray of shape (feature_count, row_count)
            The initial assignment probabilities.
        hyper : numpy.ndarray of shape (3,)
            The initial hyperparameters.
        max_iterations : int
            The iteration limit.
        min_elbo : float
            The ascent stops early if it is not projected to reach this ELBO.

        Returns
        -------
        FeatureFit
            The last fit that did not decrease the ELBO.

        Raises
        ------
        InputError
            If ``z`` has more than ``MAX_FEATURES`` features.
        """
        if len(z) > MAX_FEATURES:
            raise InputError(TOO_MANY_FEATURES_MESSAGE)
        z = np.vstack([np.ones(self.row_count), z])
        active_count, anchors = len(z), z.argmax(1)
        z[np.arange(active_count), anchors] = 1
        stats = np.asarray(vi_kernel.compute_expected_stats(compute_row_stats(z, z, self.x)))
        probabilities = self._convert_to_tiles(z)
        factors = vi_kernel.optimize_factors(ibp, stats, hyper)
        elbos: list[float] = []
        for _ in range(max_iterations):
            result = self._run_pass(
                probabilities, vi_kernel.compute_expected_field(factors, stats[:, 0]), anchors
            )
            new_stats = np.asarray(result.stats)[:active_count, : stats.shape[1]]
            new_factors = vi_kernel.optimize_factors(ibp, new_stats, factors.hyper)
            entropies = np.asarray(result.entropy)[:active_count]
            elbo = new_factors.bound + float(entropies.sum())
            gain = elbo - elbos[-1] if elbos else np.inf
            converged = bool(has_elbo_converged(gain, self.tolerance))
            # Moving an anchor can decrease the ELBO slightly.
            if gain < 0:
                break
            probabilities, stats, factors, entropy = (
                result.probabilities,
                new_stats,
                new_factors,
                entropies,
            )
            anchors = np.asarray(result.anchors)
            elbos.append(elbo)
            if converged or (len(elbos) > 2 and elbo + PROJECTED_ITERATIONS * gain < min_elbo):
                break
        return FeatureFit(
            self._convert_from_tiles(probabilities, active_count),
            entropy,
            stats[:, 0],
            factors,
            elbos,
            converged,
        )

    def regress_assignments(
        self, values: np.ndarray, precision: float, frequencies: np.ndarray
    ) -> np.ndarray:
        """Compute the best linear estimate of z, which has no local optima.

        Parameters
        ----------
        values : numpy.ndarray of shape (1 + feature_count, column_count)
            The offset and the features.
        precision : float
            The noise precision.
        frequencies : numpy.ndarray of shape (feature_count,)
            The prior probability of each feature.

        Returns
        -------
        numpy.ndarray of shape (feature_count, row_count)
            The estimate, clipped to [0, 1].
        """
        feature_mean = frequencies @ values[1:]
        features, prior_mean = values[1:], values[0] + feature_mean
        variance: np.ndarray = (frequencies * (1 - frequencies)).clip(min=1e-9)
        prior: np.ndarray = np.diag(1 / variance)
        gain: np.ndarray = np.linalg.solve(features @ features.T + prior / precision, features)
        estimate: np.ndarray = gain @ self.x + (frequencies - gain @ prior_mean)[:, None]
        return estimate.clip(0, 1)

    def infer_assignments(
        self, values: np.ndarray, precision: float, frequencies: np.ndarray
    ) -> np.ndarray:
        """Refine ``regress_assignments`` by mean-field passes, with its arguments held fixed."""
        log_odds: np.ndarray = np.log(frequencies / (1 - frequencies))
        field = LogOddsField.from_values(values, precision, np.append(0, log_odds))
        z = np.vstack(
            [np.ones(self.row_count), self.regress_assignments(values, precision, frequencies)]
        )
        probabilities = self._convert_to_tiles(z)
        for _ in range(NEW_ROW_PASSES):
            probabilities = self._run_pass(probabilities, field, np.full(len(z), -1)).probabilities
        return self._convert_from_tiles(probabilities, len(z))[1:]

    def _run_pass(
        self, probabilities: Array, field: LogOddsField, anchors: np.ndarray
    ) -> PassResult:
        capacity, active_count = probabilities.shape[1], np.int32(len(field.bias))
        field = field._replace(coupling=resize_axis(field.coupling, capacity, 1))
        field = LogOddsField(*(resize_axis(part, capacity, 0) for part in field))
        return _update_assignments(
            self.rows,
            probabilities,
            field,
            resize_axis(anchors.astype(np.int32), capacity, 0),
            active_count,
        )

    def _convert_to_tiles(self, z: np.ndarray) -> Array:
        tile_count, width = self.rows.label_shape
        padded = np.zeros((max(8, 1 << (len(z) - 1).bit_length()), tile_count * width))
        padded[: len(z), : self.row_count] = z
        tiled = np.ascontiguousarray(padded.reshape(-1, tile_count, width).swapaxes(0, 1))
        return jax.device_put(tiled, self.rows.tiles.device)

    def _convert_from_tiles(self, probabilities: Array, active_count: int) -> np.ndarray:
        return (
            np.asarray(probabilities)[:, :active_count]
            .swapaxes(0, 1)
            .reshape(active_count, -1)[:, : self.row_count]
        )
