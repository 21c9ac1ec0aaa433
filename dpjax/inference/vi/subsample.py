"""Weighted subsamples that compute the statistics of any partition of their rows quickly."""

from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from dpjax.data.table import Matrix, split_row_range
from dpjax.families.base import ComponentModel
from dpjax.kernels.row_pass.constants import INACTIVE_LOGIT
from dpjax.kernels.row_pass.rows import Rows, Tile, compute_label_statistics, reduce_tiles
from dpjax.numerics.backend import Array, resize_axis
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import FIXED_KEY_DATA, RandomStream
from dpjax.runtime.capacity import select_capacity
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.threads import use_engine_settings

MIN_TILE_COUNT, MAX_TILE_WIDTH = 32, 512


class Subsample:
    """Weighted rows on the host, for a family whose statistics depend on the rows alone.

    Parameters
    ----------
    family : ComponentModel
        The component model.
    x : array of shape (column_count, row_count)
        The standardized rows.
    weight : float or numpy.ndarray of shape (row_count,)
        The number of rows of the data set that each row represents.
    """

    def __init__(self, family: ComponentModel, x: Matrix, weight: float | np.ndarray = 1.0) -> None:
        self.family, self.x, self.weight = family, x, weight * np.ones(x.shape[1])

    @cached_property
    def embedding(self) -> np.ndarray:
        return self.family.compute_embedding(self.x)

    @cached_property
    def _row_statistics(self) -> Matrix:
        row_stats = self.family.compute_sufficient_statistics(self.x).T
        return (
            row_stats.tocsr() if isinstance(row_stats, scipy.sparse.sparray) else row_stats.copy()
        )

    def assign_rows(self, natural_parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute each row's most probable component, and its logit under that component."""
        logits = self._row_statistics @ natural_parameters.T
        return logits.argmax(1), logits.max(1)

    def sum_statistics(self, labels: np.ndarray) -> np.ndarray:
        """Sum the weighted statistics by label, ignoring rows with negative labels."""
        weight, starts = self.weight * (labels >= 0), np.arange(len(labels) + 1)
        stats = (
            scipy.sparse.csc_array((weight, np.maximum(labels, 0), starts)) @ self._row_statistics
        )
        return stats.toarray() if scipy.sparse.issparse(stats) else stats


class _DeviceSubsample(Subsample):
    """Weighted rows on the device, for statistics that depend on component parameters."""

    def __init__(
        self, family: ComponentModel, x: Matrix, weight: float | np.ndarray, data: Dataset
    ) -> None:
        super().__init__(family, x, weight)
        self.device = data.device
        self.row_count = x.shape[1]
        width = min(data.width, MAX_TILE_WIDTH)
        tile_count = max(
            1 << ((self.row_count - 1) // width).bit_length(), min(MIN_TILE_COUNT, data.tiles)
        )
        self.rows = Rows(
            x[:, np.arange(tile_count * width) % self.row_count]
            .reshape(len(x), tile_count, width)
            .swapaxes(0, 1),
            np.int32(self.row_count),
        )

    def assign_rows(self, natural_parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also impute the missing values of ``embedding`` from the assigned components."""
        padded = pad_natural_parameters(
            natural_parameters, select_capacity(len(natural_parameters))
        )
        with use_engine_settings(self.device):
            labels, max_logits, x = jax.device_get(
                _assign_and_impute(self.family, self.rows, padded)
            )
        self.embedding = self.family.compute_embedding(np.concatenate(x, 1)[:, : self.row_count])
        return labels.ravel()[: self.row_count], max_logits.ravel()[: self.row_count]

    def sum_statistics(self, labels: np.ndarray) -> np.ndarray:
        cluster_count = int(labels.max()) + 1
        capacity, is_labeled = select_capacity(cluster_count), labels >= 0
        tiled = resize_axis(np.where(is_labeled, labels, capacity), self.rows.tiles[:, 0].size, 0)
        with use_engine_settings(self.device):
            stats = sum_label_statistics(
                self.family, self.rows, tiled.reshape(self.rows.label_shape), capacity
            )
        stats = np.asarray(stats)[:cluster_count]
        weight = np.bincount(labels[is_labeled], self.weight[is_labeled])
        counts = stats[:, 0].clip(min=1)
        scale = (weight / counts)[:, None]
        return stats * scale


@compile_function()
def _assign_and_impute(
    family: ComponentModel, rows: Rows, natural_parameters: Array
) -> tuple[jax.Array, ...]:
    def process_tile(outputs: tuple[jax.Array, ...], tile: Tile) -> tuple[jax.Array, ...]:
        logits = family.compute_expected_statistics(natural_parameters, tile.x)[0]
        stream = RandomStream.from_key(FIXED_KEY_DATA).derive_child(tile.tile_index)
        random_source, labels = StreamRandomSource(stream), logits.argmax(0)
        tile_outputs = (
            labels,
            logits.max(0),
            family.sample_missing_values(random_source, natural_parameters, tile.x, labels),
        )
        return tuple(map(tile.set_slice, outputs, tile_outputs))

    zeros = jnp.zeros(rows.label_shape)
    return reduce_tiles(rows, process_tile, (zeros.astype(int), zeros, jnp.zeros_like(rows.tiles)))


@compile_function(3)
def sum_label_statistics(family: ComponentModel, rows: Rows, labels: Array, capacity: int) -> Array:
    """Sum the statistics of ``rows`` by label, with a fixed key for any latent values."""
    return compute_label_statistics(
        RandomStream.from_key(FIXED_KEY_DATA), family, rows, labels, capacity
    )


def pad_natural_parameters(natural_parameters: np.ndarray, capacity: int) -> np.ndarray:
    """Pad to ``capacity`` components with inactive copies of the last, whose terms stay finite."""
    component_count = len(natural_parameters)
    component_indices = np.minimum(np.arange(capacity), component_count - 1)
    padded = natural_parameters[component_indices]
    padded[component_count:, 0] = INACTIVE_LOGIT
    return padded


def create_subsample(
    family: ComponentModel, data: Dataset, x: Matrix, weight: float | np.ndarray = 1.0
) -> Subsample:
    """Create the kind of ``Subsample`` that ``family`` needs, on the device of ``data``."""
    if family.is_conjugate and not family.has_latent_values:
        return Subsample(family, x, weight)
    return _DeviceSubsample(family, x, weight, data)


def compute_partition_statistics(
    family: ComponentModel,
    data: Dataset,
    take_rows: Callable[[slice], Matrix],
    labels: np.ndarray,
    weight: float | np.ndarray = 1.0,
) -> np.ndarray:
    """Sum the sufficient statistics of each cluster of a partition.

    Parameters
    ----------
    family : ComponentModel
        The component model.
    data : Dataset
        Supplies the device and the cost per row.
    take_rows : callable
        Maps a slice of row indices to standardized rows of shape (column_count, slice length).
    labels : numpy.ndarray of shape (row_count,)
        The cluster index of each row.
    weight : float or numpy.ndarray of shape (row_count,), default 1
        The weight of each row.

    Returns
    -------
    numpy.ndarray of shape (labels.max() + 1, statistic_count)
        The statistics of each cluster.
    """
    if family.has_latent_values or not family.is_conjugate:
        sample = create_subsample(family, data, take_rows(slice(len(labels))), weight)
        return sample.sum_statistics(labels)
    weights = np.broadcast_to(weight, len(labels))
    stats = np.zeros((labels.max() + 1, family.statistic_count))
    for row_range in split_row_range(len(labels), data.estimate_row_cost(family.statistic_count)):
        sample = Subsample(family, take_rows(row_range), weights[row_range])
        stats += resize_axis(sample.sum_statistics(labels[row_range]), len(stats), 0)
    return stats
