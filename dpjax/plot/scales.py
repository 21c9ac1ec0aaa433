"""The scale of a numeric axis: linear, or logarithmic where a linear one would be mostly empty."""

import math
from typing import NamedTuple

import numpy as np

from dpjax._utils.text import format_number
from dpjax.plot.chart_model import Axis, Limits
from dpjax.plot.selection import compute_robust_limits

# A column is skewed if its central 80% fills less than this fraction of a linear axis, and
# MIN_FILL_RATIO times as much of a logarithmic one.
MAX_SKEWED_FILL, MIN_FILL_RATIO, MIN_VALUE_COUNT = 0.3, 1.4, 50
# The minimum distance between ticks, as a fraction of the axis.
MIN_TICK_GAP = 0.17
LOG_SCALE_NOTE = "log scale"


class ValueScale(NamedTuple):
    """The map arcsinh(x / unit), which is logarithmic beyond ``unit``; or without one, x."""

    unit: float | None = None

    @property
    def is_linear(self) -> bool:
        return self.unit is None

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        return values if self.unit is None else np.arcsinh(values / self.unit)

    def restore_values(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.unit is None else self.unit * np.sinh(positions)

    def compute_slopes(self, positions: np.ndarray) -> np.ndarray:
        """Compute the derivative of ``restore_values``, which converts a density."""
        return np.ones_like(positions) if self.unit is None else self.unit * np.cosh(positions)

    def build_axis(self, label: str, limits: Limits, is_integer: bool = False) -> Axis:
        """Build an axis whose ``limits`` are positions, and whose ticks show values."""
        if self.unit is None:
            return Axis(label, limits, is_integer)
        low, high = limits
        largest = abs(self.restore_values(np.array(limits))).max()
        exponents = np.arange(math.floor(math.log10(largest)), math.log10(self.unit) - 1, -1.0)
        powers: np.ndarray = 10.0**exponents
        # Rounder values come first, and so take precedence.
        values = np.r_[0, np.outer([1, -1, 3, -3, 5, -5, 2, -2], powers).ravel()]
        ticks: dict[float, str] = {}
        for value, position in zip(values, self.transform_values(values), strict=True):
            gap = min((abs(position - other) for other in ticks), default=np.inf)
            if low <= position <= high and gap >= MIN_TICK_GAP * (high - low):
                ticks[float(position)] = format_number(value, abs(value) * 1.01)
        label = f"{label} ({LOG_SCALE_NOTE})" if label else LOG_SCALE_NOTE
        return Axis(label, limits, ticks=dict(sorted(ticks.items())))


def _compute_fill(values: np.ndarray) -> float:
    low, high = compute_robust_limits(values)
    return float(np.ptp(np.quantile(values, [0.1, 0.9])) / (high - low))


def select_scale(values: np.ndarray) -> ValueScale:
    """Select the scale of a column from a sample of its ``values``, which may include NaN."""
    values = values[np.isfinite(values)]
    if len(values) < MIN_VALUE_COUNT or not values.any():
        return ValueScale()
    scale = ValueScale(float(np.quantile(abs(values[values != 0]), 0.1)) / 2)
    linear_fill = _compute_fill(values)
    is_skewed = linear_fill < MAX_SKEWED_FILL and (
        _compute_fill(scale.transform_values(values)) > MIN_FILL_RATIO * linear_fill
    )
    return scale if is_skewed else ValueScale()
