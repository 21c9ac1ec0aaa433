"""The handling of missing values that the Gaussian component models share."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from dpjax.families import missing_values
from dpjax.families.base import ComponentModel
from dpjax.families.ridgelines import GaussianBlock, PathPoints
from dpjax.numerics.backend import Array, PyTree
from dpjax.numerics.random_sources import RandomSource


@dataclass(frozen=True, kw_only=True)
class GaussianLikelihood(ComponentModel):
    """A model with η · T(x) = constant + linear · x - xᵀ precision x / 2, and latent values.

    A subclass implements ``_unpack_natural_parameters``, and treats missing values as 0 in T(x).

    Attributes
    ----------
    max_missing_count : int
        An upper bound on the number of missing values in a row.
    is_often_missing : bool
        Whether enough rows are incomplete to justify compiling the unrolled elimination.
    has_few_patterns : bool
        Whether the rows have few distinct patterns of missing values, as with point masses.
    """

    max_missing_count: int = field(default=0, metadata={"static": True})
    is_often_missing: bool = field(default=False, metadata={"static": True})
    has_few_patterns: bool = field(default=False, metadata={"static": True})

    def _unpack_natural_parameters(self, natural_parameters: Array) -> tuple[Array, Array]:
        """Return ``linear`` (capacity, column_count), and the ``precision`` of each component."""
        raise NotImplementedError

    @property
    def _missing_value_plan(self) -> missing_values.Plan:
        max_unrolled_count = min(self.max_missing_count, missing_values.MAX_UNROLLED_COUNT)
        return missing_values.Plan(
            self.max_missing_count,
            max_unrolled_count * self.is_often_missing,
            self.has_few_patterns,
        )

    @property
    def has_latent_values(self) -> bool:
        return self.max_missing_count > 0

    @property
    def scratch_size(self) -> int:
        return self._missing_value_plan.scratch_size

    def configure_missing_values(self, missing: np.ndarray) -> Self:
        counts = missing.sum(0)
        # Rounding up to a power of two lets similar tables share compiled functions.
        rounded_count = 1 << int(counts.max() - 1).bit_length() if counts.any() else 0
        has_few_patterns = missing_values.has_few_patterns(missing)
        is_often_missing = np.count_nonzero(counts) >= missing_values.MIN_UNROLLED_ROWS
        return replace(
            self,
            max_missing_count=min(rounded_count, len(missing)),
            is_often_missing=bool(is_often_missing) and not has_few_patterns,
            has_few_patterns=has_few_patterns,
        )

    def compute_logits(self, natural_parameters: Array, x: Array) -> Array:
        logits = super().compute_logits(natural_parameters, x)
        if not self.has_latent_values:
            return logits
        return logits + self._integrate_missing_values(natural_parameters, x)

    def _integrate_missing_values(self, natural_parameters: Array, x: Array) -> Array:
        """Compute the change in the logits from integrating over the missing values."""
        linear, precision = self._unpack_natural_parameters(natural_parameters)
        return missing_values.compute_log_volume(linear, precision, x, self._missing_value_plan)

    def sample_missing_values(
        self, random_source: RandomSource, natural_parameters: Array, x: Array, labels: Array
    ) -> Array:
        if not self.has_latent_values:
            return x
        linear, precision = self._unpack_natural_parameters(natural_parameters)
        return missing_values.sample_missing_values(
            random_source, linear, precision, x, labels, self._missing_value_plan
        )

    def find_gaussian_block(self, hyper: PyTree, stats: np.ndarray) -> GaussianBlock:
        expected = self.compute_expected_natural_parameters(hyper, stats)
        linear, precision = map(np.asarray, self._unpack_natural_parameters(expected))
        column_count = linear.shape[1]
        complete = self.configure_missing_values(np.zeros((column_count, 0), bool))
        compute_logits = partial(complete.compute_logits, expected)
        return GaussianBlock(np.arange(column_count), linear, precision, compute_logits)

    def compute_log_heights(
        self, hyper: PyTree, stats: np.ndarray, points: PathPoints, natural_parameters: np.ndarray
    ) -> np.ndarray:
        components, inverse = np.unique([points.first, points.second], return_inverse=True)
        first, second = inverse.reshape(2, -1)
        block = self.find_gaussian_block(hyper, stats[components])
        x = block.compute_ridgelines(PathPoints(first, second, points.fraction))
        return natural_parameters @ np.asarray(self.compute_sufficient_statistics(x))
