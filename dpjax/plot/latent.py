"""Latent features, plotted as images or bar charts."""

import math

import numpy as np

from dpjax._utils.text import escape_control_characters, format_count
from dpjax._utils.validation import check_count
from dpjax.errors import InputError
from dpjax.latent_features.result import FeaturePosterior
from dpjax.plot.axes import AxesGrid, draw_grid
from dpjax.plot.chart_model import (
    Axis,
    Chart,
    Raster,
    compute_padded_limits,
    create_rectangles,
    get_color,
)

MAX_PANELS, MAX_LABELED_COLUMNS, MIN_IMAGE_SIDE = 24, 6, 4
POSITIVE_RGB, NEGATIVE_RGB = np.array([19, 63, 107]), np.array([201, 65, 75])


def features(
    post: FeaturePosterior, shape: tuple[int, int] | None = None, *, axes: AxesGrid | None = None
) -> np.ndarray:
    """Plot the 24 most frequent latent features, one per panel, on a common scale.

    Parameters
    ----------
    post : FeaturePosterior
        Result of `dpjax.fit_features`.
    shape : tuple of int, optional
        (height, width) with which to show each feature as an image. By default, features are square
        images if the columns are unnamed and their count is a perfect square of at least 16, and
        bar charts otherwise.
    axes : sequence or ndarray of matplotlib.axes.Axes, optional
        At least one axes object per feature. The default creates a figure.

    Returns
    -------
    ndarray of matplotlib.axes.Axes of shape (panel_count,)
        The axes of each feature.

    Raises
    ------
    InputError
        If ``post`` is not a `FeaturePosterior` or has no features, if ``shape`` does not match the
        column count, or if ``axes`` has too few elements.
    """
    if not isinstance(post, FeaturePosterior):
        raise InputError(
            f"post must be a result of dpjax.fit_features, not a {type(post).__name__}."
        )
    values, column_count = post.features[:MAX_PANELS], len(post.columns)
    if not len(values):
        raise InputError("The fit has no features to plot.")
    side_length = math.isqrt(column_count)
    if (
        shape is None
        and side_length**2 == column_count
        and side_length >= MIN_IMAGE_SIDE
        and not post._has_column_names
    ):
        shape = side_length, side_length
    titles = [
        f"{k}: {format_count(row_count, 'row')}"
        for k, row_count in enumerate(post.assignments.sum(0)[:MAX_PANELS].tolist())
    ]
    subset_caption = f" The first {MAX_PANELS} of {len(post.features)}." * (
        len(post.features) > MAX_PANELS
    )
    if shape is None:
        return draw_grid(
            _build_bar_charts(values, titles, post.columns, subset_caption), axes, 3, (4.0, 2.2)
        )
    if (
        np.shape(shape) != (2,)
        or math.prod(check_count("shape", length) for length in shape) != column_count
    ):
        raise InputError(
            f"shape must be a (height, width) of {column_count} pixels, not {shape!r}."
        )
    return draw_grid(
        _build_image_charts(values.reshape(-1, *shape), titles, subset_caption), axes, 6, (1.9, 1.9)
    )


def _build_image_charts(values: np.ndarray, titles: list[str], subset_caption: str) -> list[Chart]:
    max_magnitude, (height, width) = abs(values).max(), values.shape[1:]
    normalized = values[..., None] / max_magnitude
    pixels = (
        255 + abs(normalized) * np.where(normalized > 0, POSITIVE_RGB - 255, NEGATIVE_RGB - 255)
    ).astype(np.uint8)
    x_axis, y_axis = Axis("", (0, width), ticks={}), Axis("", (height, 0), ticks={})
    caption = (
        f"White is 0, dark blue {max_magnitude:.3g}, and red {-max_magnitude:.3g}.{subset_caption}"
    )
    return [
        Chart(title, x_axis, y_axis, [Raster(image)], caption)
        for title, image in zip(titles, pixels, strict=True)
    ]


def _build_bar_charts(
    values: np.ndarray, titles: list[str], names: tuple[str, ...], subset_caption: str
) -> list[Chart]:
    positions = np.arange(len(names))
    ticks: dict[float, str] = {
        index: escape_control_characters(name, 10) for index, name in enumerate(names)
    }
    x_axis = Axis(
        "column",
        (-0.6, len(names) - 0.4),
        True,
        ticks if len(names) <= MAX_LABELED_COLUMNS else None,
    )
    y_axis = Axis("", compute_padded_limits(np.append(values, 0)))
    caption = f"Additive contribution of each feature to a row.{subset_caption}"
    return [
        Chart(
            title,
            x_axis,
            y_axis,
            [create_rectangles(positions - 0.4, positions + 0.4, 0, feature, get_color(0))],
            caption,
        )
        for title, feature in zip(titles, values, strict=True)
    ]
