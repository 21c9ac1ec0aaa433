"""A backend-independent description of a chart, which ``axes`` and ``svg`` render.

The report uses SVG directly because importing and running Matplotlib takes longer than a small fit.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

PALETTE = (
    *("#2b6cb0", "#dd7a1c", "#2f9461", "#c9414b", "#8461b8", "#8c6248"),
    *("#d467ad", "#1fa3b5", "#a0a01e", "#66707c", "#133f6b", "#e8a99b"),
)
# Distinct from PALETTE, so that categories are not confused with clusters.
CATEGORY_PALETTE = ("#44546a", "#f0c75e", "#8fc7c0", "#b58db6", "#d9dfe6", "#b5651d", "#b9d27a")
FOREGROUND, GRAY = "#22272e", "#8a929c"


def get_color(index: int) -> str:
    """Return the color of the cluster or chain ``index``; the palette repeats cyclically.

    Parameters
    ----------
    index : int
        Nonnegative index.

    Returns
    -------
    str
        Hexadecimal RGB color.
    """
    return PALETTE[index % len(PALETTE)]


class Line(NamedTuple):
    """A polyline in data coordinates, with ``width`` in pixels."""

    x: np.ndarray
    y: np.ndarray
    color: str
    width: float = 1.5
    opacity: float = 1.0


class Polygon(NamedTuple):
    """A filled polygon."""

    x: np.ndarray
    y: np.ndarray
    color: str
    opacity: float = 1.0


class Points(NamedTuple):
    """Circular markers in data coordinates."""

    x: np.ndarray
    y: np.ndarray
    color: str
    size: float  # the diameter, in pixels
    opacity: float = 1.0


class Annotation(NamedTuple):
    """Text centered at a point in data coordinates."""

    x: float
    y: float
    text: str
    is_small: bool = False


class Raster(NamedTuple):
    """An RGB image of shape (height, width, 3) that fills the chart, with row 0 at the top."""

    pixels: np.ndarray


def create_rectangles(
    left: ArrayLike,
    right: ArrayLike,
    bottom: ArrayLike,
    top: ArrayLike,
    color: str,
    opacity: float = 1.0,
) -> Polygon:
    """Combine rectangles into one polygon, whose connecting edges enclose no area.

    Parameters
    ----------
    left, right, bottom, top : array_like, broadcastable to (rectangle_count,)
        Edges in data coordinates.
    color : str
        Fill color.
    opacity : float
        From 0 (transparent) to 1.

    Returns
    -------
    Polygon
        A path that traces each rectangle and then returns along its connecting edges.
    """
    left, right, bottom, top = np.broadcast_arrays(left, right, bottom, top)
    x = np.column_stack([left, left, right, right, left]).ravel()
    y = np.column_stack([bottom, top, top, bottom, bottom]).ravel()
    return Polygon(np.r_[x, left[::-1]], np.r_[y, bottom[::-1]], color, opacity)


Mark = Line | Polygon | Points | Annotation | Raster
Limits = tuple[float, float]


@dataclass
class Axis:
    """One axis of a chart.

    Parameters
    ----------
    label : str
        Axis label.
    limits : tuple of float
        Values at the left and right, or bottom and top. Descending limits invert the axis.
    is_integer : bool
        Whether automatic ticks are restricted to integers.
    ticks : dict of float to str, optional
        Tick labels by position. None selects ticks automatically.
    """

    label: str
    limits: Limits
    is_integer: bool = False
    ticks: dict[float, str] | None = None


@dataclass
class Chart:
    """A two-dimensional chart.

    Parameters
    ----------
    title : str
        Text above the chart.
    x, y : Axis
        Horizontal and vertical axes.
    marks : list of Mark
        Graphical elements, in drawing order.
    caption : str
        Explanation of the marks.
    legend : list of (str, str)
        Label and color of each legend entry.
    """

    title: str
    x: Axis
    y: Axis
    marks: list[Mark] = field(default_factory=list)
    caption: str = ""
    legend: list[tuple[str, str]] = field(default_factory=list)


def merge_captions(charts: list[Chart]) -> str:
    """Join the captions of ``charts``, omitting duplicate sentences."""
    sentences = (part for chart in charts for part in re.split(r"(?<=\.) ", chart.caption))
    return " ".join(dict.fromkeys(sentences))


def compute_padded_limits(values: np.ndarray) -> Limits:
    """Compute the range of ``values``, ignoring NaN, with a margin of 5% at each end."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    padding = 0.05 * (high - low) if high - low > 1e-12 * abs(high) else 0.05 * abs(high) or 1.0
    return low - padding, high + padding
