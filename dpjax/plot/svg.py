"""Rendering of charts as inline SVG, which leaves fonts and text layout to the browser."""

import base64
import io
from collections.abc import Callable
from html import escape

import numpy as np

from dpjax.plot.chart_model import Annotation, Axis, Chart, Line, Mark, Points, Polygon, Raster

# All lengths are in pixels.
CHARACTER_WIDTH, X_TICK_SPACING, Y_TICK_SPACING = 7, 36, 32
LINE_HEIGHT = 17

type Scale = Callable[[float | np.ndarray], np.ndarray]


def render_chart(chart: Chart, width: int, height: int) -> str:
    """Render a chart, without its caption.

    Parameters
    ----------
    chart : Chart
        The chart.
    width, height : int
        Size in pixels. A legend adds to the height.

    Returns
    -------
    str
        An ``<svg>`` element that uses the classes of the report's style sheet.
    """
    top, right, bottom = 28, width - 16, height - (42 if chart.x.label else 24)
    y_ticks = _compute_ticks(chart.y, (bottom - top) // Y_TICK_SPACING)
    left = (
        12 + CHARACTER_WIDTH * max(map(len, y_ticks.values()), default=0) + 18 * bool(chart.y.label)
    )
    x_ticks = _compute_ticks(chart.x, (right - left) // X_TICK_SPACING)
    max_label_length = max(map(len, x_ticks.values()), default=0)
    x_ticks = _compute_ticks(
        chart.x, (right - left) // max(CHARACTER_WIDTH * max_label_length + 20, X_TICK_SPACING)
    )
    to_x, to_y = _create_scale(chart.x, left, right), _create_scale(chart.y, bottom, top)
    box = f'x="{left}" y="{top}" width="{right - left}" height="{bottom - top}"'
    strokes = [f"M{left} {top}V{bottom}H{right}"]
    strokes += [f"M{to_x(position):.1f} {bottom}v4" for position in x_ticks]
    strokes += [f"M{left} {to_y(position):.1f}h-4" for position in y_ticks]
    legend, total_height = _render_legend(chart.legend, left, right, height)
    return "".join(
        [
            f'<svg viewBox="0 0 {width} {total_height}" role="img" '
            f'aria-label="{escape(chart.title)}">',
            # A nested viewport clips the marks.
            f'<svg {box} viewBox="{left} {top} {right - left} {bottom - top}">',
            *(_render_mark(mark, to_x, to_y, box) for mark in chart.marks),
            f'</svg><path class="axis" d="{"".join(strokes)}"/>',
            _render_text(width / 2, 12, chart.title, 'class="title"'),
            _render_text((left + right) / 2, height - 9, chart.x.label),
            _render_text(-(top + bottom) / 2, 9, chart.y.label, 'transform="rotate(-90)"'),
            *(
                _render_text(to_x(position), bottom + 14, text)
                for position, text in x_ticks.items()
            ),
            *(
                _render_text(left - 7, to_y(position), text, 'class="end"')
                for position, text in y_ticks.items()
            ),
            legend,
            "</svg>",
        ]
    )


def _render_legend(
    entries: list[tuple[str, str]], left: int, right: int, top: int
) -> tuple[str, int]:
    """Render the legend in lines below the chart, and return it with its bottom coordinate."""
    x, y, parts = left, top, []
    for text, color in entries:
        entry_width = CHARACTER_WIDTH * len(text) + 24
        if x > left and x + entry_width > right:
            x, y = left, y + LINE_HEIGHT
        parts.append(f'<rect x="{x}" y="{y + 3}" width="10" height="10" fill="{color}"/>')
        parts.append(_render_text(x + 14, y + 8, text, 'class="start"'))
        x += entry_width
    return "".join(parts), y + LINE_HEIGHT * bool(entries)


def _create_scale(axis: Axis, start: float, end: float) -> Scale:
    """Create the linear map from data coordinates to the pixel range ``start`` to ``end``."""
    low, high = axis.limits
    return lambda value: np.clip(start + (value - low) / (high - low) * (end - start), -1e5, 1e5)


def _compute_ticks(axis: Axis, max_count: int) -> dict[float, str]:
    """Compute tick labels by position, at multiples of 1, 2 or 5 times a power of ten."""
    if axis.ticks is not None:
        return axis.ticks
    low, high = axis.limits
    min_step = max((high - low) / max(max_count, 2), float(axis.is_integer))
    exponent = int(np.floor(np.log10(min_step)))
    step = next(
        factor * 10.0**exponent for factor in (1, 2, 5, 10) if factor * 10.0**exponent >= min_step
    )
    positions = np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0
    step_exponent = int(np.floor(np.log10(step) + 1e-9))
    if -6 <= step_exponent <= 6:
        # Four-digit values may be years, which have no thousands separator.
        thousands_separator = "," * int(max(abs(low), abs(high)) >= 10_000)
        return {
            position: f"{position:{thousands_separator}.{max(-step_exponent, 0)}f}"
            for position in positions
        }
    return {position: f"{position:.12g}" for position in positions}


def _render_text(
    x: float | np.ndarray, y: float | np.ndarray, text: str, attributes: str = ""
) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'


def _render_mark(mark: Mark, to_x: Scale, to_y: Scale, box: str) -> str:
    def format_points(x: np.ndarray, y: np.ndarray, pattern: str) -> str:
        return "".join(map(pattern.format, to_x(x).tolist(), to_y(y).tolist()))

    match mark:
        case Line(x, y, color, width, opacity):
            style = f'fill="none" stroke="{color}" stroke-width="{width}" opacity="{opacity}"'
            return f'<polyline {style} points="{format_points(x, y, "{:.1f},{:.1f} ")}"/>'
        case Polygon(x, y, color, opacity):
            style = f'fill="{color}" opacity="{opacity}"'
            return f'<polygon {style} points="{format_points(x, y, "{:.1f},{:.1f} ")}"/>'
        case Points(x, y, color, size, opacity):
            style = f'stroke="{color}" stroke-width="{size:.1f}" opacity="{opacity}"'
            path = format_points(x, y, "M{:.1f} {:.1f}h0")
            return f'<path {style} stroke-linecap="round" d="{path}"/>'
        case Annotation():
            attributes = f'class="annotation{" small" * mark.is_small}"'
            return _render_text(to_x(mark.x), to_y(mark.y), mark.text, attributes)
        case Raster(pixels):
            return f'<image {box} preserveAspectRatio="none" href="{_encode_png(pixels)}"/>'
    raise TypeError(f"mark must be a Mark, not {mark!r}.")


def _encode_png(pixels: np.ndarray) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
