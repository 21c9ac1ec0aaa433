"""Rendering of charts with Matplotlib, which is imported on first use."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dpjax.errors import InputError
from dpjax.plot.chart_model import (
    FOREGROUND,
    Annotation,
    Axis,
    Chart,
    Line,
    Mark,
    Points,
    Polygon,
    Raster,
    merge_captions,
)

if TYPE_CHECKING:
    import matplotlib.axis
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type AxesGrid = Sequence[Axes] | np.ndarray
POINTS_PER_PIXEL = 0.75
# Column names that contain "$" must not be parsed as TeX.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def draw_chart(
    chart: Chart, ax: "Axes | None", figure_size: tuple[float, float] = (6.4, 4.4)
) -> "Axes":
    """Draw ``chart`` on ``ax`` or, if that is None, on a new figure of ``figure_size`` inches."""
    if ax is None:
        import matplotlib.pyplot as plt

        figure, ax = plt.subplots(figsize=figure_size, layout="constrained")
        _add_caption(figure, chart.caption)
    for mark in chart.marks:
        _draw_mark(ax, mark, chart)
    ax.set_title(chart.title, **LITERAL_TEXT)
    ax.set(xlim=chart.x.limits, ylim=chart.y.limits)
    _configure_axis(ax.xaxis, chart.x)
    _configure_axis(ax.yaxis, chart.y)
    ax.spines[["top", "right"]].set_visible(False)
    if chart.legend:
        _add_legend(ax, chart.legend)
    return ax


def _add_legend(ax: "Axes", entries: list[tuple[str, str]]) -> None:
    from matplotlib.patches import Patch

    handles = [Patch(color=color) for _, color in entries]
    layout: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "handlelength": 1}
    legend = ax.legend(handles, [""] * len(entries), frameon=False, fontsize="small", **layout)
    for entry, (text, _) in zip(legend.get_texts(), entries, strict=True):
        entry.set(text=text, **LITERAL_TEXT)


def draw_grid(
    charts: list[Chart], axes: AxesGrid | None, column_count: int, panel_size: tuple[float, float]
) -> np.ndarray:
    """Draw one chart per axes object; a new figure has panels of ``panel_size`` inches."""
    if axes is None:
        import matplotlib.pyplot as plt

        column_count = min(column_count, len(charts))
        row_count = -(-len(charts) // column_count)
        figure = plt.figure(
            figsize=(panel_size[0] * column_count, panel_size[1] * row_count + 0.6),
            layout="constrained",
        )
        axes = [
            figure.add_subplot(row_count, column_count, index + 1) for index in range(len(charts))
        ]
        _add_caption(figure, merge_captions(charts))
    flat_axes = np.asarray(axes, object).ravel()
    if len(flat_axes) < len(charts):
        raise InputError(
            f"axes has size {len(flat_axes)}. Pass at least {len(charts)} axes, one per panel."
        )
    return np.array([draw_chart(chart, ax) for chart, ax in zip(charts, flat_axes, strict=False)])


def _add_caption(figure: "Figure", caption: str) -> None:
    lines = textwrap.fill(caption, int(14 * figure.get_figwidth()))
    figure.supxlabel(lines, fontsize="small", color="0.35", **LITERAL_TEXT)


def _configure_axis(target: "matplotlib.axis.Axis", axis: Axis) -> None:
    from matplotlib.ticker import MaxNLocator

    target.set_label_text(axis.label, **LITERAL_TEXT)
    if axis.ticks is not None:
        target.set_ticks(list(axis.ticks), list(axis.ticks.values()), **LITERAL_TEXT)
    elif axis.is_integer:
        target.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def _draw_mark(ax: "Axes", mark: Mark, chart: Chart) -> None:
    match mark:
        case Line(x, y, color, width, opacity):
            style: dict[str, Any] = {
                "linewidth": width * POINTS_PER_PIXEL,
                "solid_capstyle": "butt",
            }
            ax.plot(x, y, color=color, alpha=opacity, zorder=1, **style)
        case Polygon(x, y, color, opacity):
            ax.fill(x, y, color=color, alpha=opacity, linewidth=0)
        case Points(x, y, color, size, opacity):
            ax.scatter(x, y, (size * POINTS_PER_PIXEL) ** 2, color, alpha=opacity, linewidths=0)
        case Annotation(x, y, text, is_small):
            box = {"boxstyle": "round,pad=0.15", "color": "white", "alpha": 0.8}
            style = {"color": FOREGROUND, "size": "x-small" if is_small else "medium"}
            ax.text(x, y, text, ha="center", va="center", bbox=box, **style, **LITERAL_TEXT)
        case Raster(pixels):
            ax.imshow(pixels, extent=(*chart.x.limits, *chart.y.limits))
