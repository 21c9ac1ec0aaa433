"""The posterior marginal distribution of a column, compared with its empirical distribution."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import gammaln, ndtr, xlog1py, xlogy

from dpjax._utils.text import escape_control_characters, format_count, format_names
from dpjax._utils.validation import check_between
from dpjax.data.encoding import Encoding
from dpjax.data.table import Table
from dpjax.errors import InputError
from dpjax.plot import columns, scales, selection
from dpjax.plot.chart_model import (
    FOREGROUND,
    GRAY,
    Axis,
    Chart,
    Line,
    Mark,
    Points,
    Polygon,
    create_rectangles,
    get_color,
)
from dpjax.posterior.draws import sample_atoms
from dpjax.posterior.result import Posterior
from dpjax.runtime.dataset import expand_columns

HISTOGRAM_ROW_COUNT, SIMULATED_ROW_COUNT, GRID_POINT_COUNT = 100_000, 20_000, 200
MIXTURE_DRAW_COUNT, TOTAL_QUANTILE_COUNT = 400, 16
# Counts with a wider range than MAX_COUNT_BARS are binned.
MAX_COUNT_BARS, MAX_CATEGORY_BARS = 40, 8

Curves = tuple[np.ndarray, np.ndarray, np.ndarray]  # mean, lower bound, upper bound


class _MixtureDraws:
    """Posterior draws of the occupied components, omitting the remaining weight of α / n."""

    def __init__(self, post: Posterior, level: float, codes: np.ndarray | None) -> None:
        weights, self._atoms = post._sample_mixtures(MIXTURE_DRAW_COUNT, codes)
        if (representation := post._representation).data.scaling.encoded_columns:
            # The moments in the data's units do not determine the density of an encoded column.
            states = np.arange(len(weights)) * len(representation.stats) // len(weights)
            random_source = post._create_random_source(0)
            self._atoms = sample_atoms(representation, states, random_source, latent=True)
        self._occupied = np.nonzero(weights[:, :-1])
        self._weights, self._level = weights[self._occupied][:, None], level

    def get_parameter(self, name: str, column: int | slice = slice(None)) -> np.ndarray:
        """Return a parameter as (component_count, 1) for one ``column``, or with all columns."""
        return self._atoms[name][..., column][self._occupied].reshape(len(self._weights), -1)

    def compute_curves(self, heights: np.ndarray) -> Curves:
        """Mix ``heights`` (component_count, point_count) per draw, and summarize the draws."""
        starts = np.flatnonzero(np.diff(self._occupied[0], prepend=-1))
        samples = np.add.reduceat(self._weights * heights, starts)
        lower, upper = np.quantile(samples, [(1 - self._level) / 2, (1 + self._level) / 2], axis=0)
        return samples.mean(0), lower, upper


def build_density_charts(
    post: Posterior,
    column_indices: Sequence[int],
    level: float = 0.9,
    group: Hashable | None = None,
) -> list[Chart]:
    check_between("level", level, 0, 1)
    rows, charts = selection.sample_rows(post, HISTOGRAM_ROW_COUNT), []
    codes = np.arange(len(post.groups)) if post.groups else None
    if group is not None:
        codes = post._grouped.groups.find_codes([group], None, 1)
        if codes[0] == len(post.groups):
            group_names = format_names(map(str, post.groups))
            raise InputError(f"There is no group {group!r}. The fit has: {group_names}.")
        rows = np.flatnonzero(post._grouped.groups.codes == codes[0])
    mixtures = _MixtureDraws(post, level, codes)
    for column, all_values in zip(
        column_indices, columns.get_values(post, rows, column_indices).T, strict=True
    ):
        values = all_values[~np.isnan(all_values)]
        if not len(values):
            chart = Chart("", Axis("", (0, 1), ticks={}), Axis("", (0, 1), ticks={}))
        elif columns.format_categories(post, column):
            chart = _build_category_chart(post, column, values, mixtures)
        elif columns.get_family_name(post, column) in ("Poisson", "Multinomial"):
            chart = _build_count_chart(post, column, values, mixtures, rows)
        elif encoding := post._representation.data.scaling.encoded_columns.get(column):
            chart = _build_encoded_chart(post, column, values, mixtures, encoding)
        else:
            chart = _build_continuous_chart(post, column, values, mixtures, level)
        chart.title = columns.format_name(post, column)
        missing_count = int(post._representation.data.scaling.missing[column])
        if group is not None:
            chart.title += (
                f", in group {escape_control_characters(str(group), columns.MAX_LABEL_LENGTH)}"
            )
            missing_count = len(all_values) - len(values)
        if missing_count:
            note = f"{format_count(missing_count, 'missing value')} not shown"
            chart.x.label = "; ".join(filter(None, [chart.x.label, note]))
        chart.caption = (
            f"Gray: the data. Blue: the posterior mean, with a pointwise {100 * level:g}% "
            f"credible band. {chart.caption}"
        ).strip()
        charts.append(chart)
    return charts


def _build_category_chart(
    post: Posterior, column: int, values: np.ndarray, mixtures: _MixtureDraws
) -> Chart:
    if columns.get_family_name(post, column) == "Bernoulli":
        success_probabilities = mixtures.get_parameter("mean", column)
        probabilities = np.column_stack([1 - success_probabilities, success_probabilities])
    else:
        probabilities = mixtures.get_parameter(f"probabilities:{post.columns[column]}")
    labels = columns.format_categories(post, column)
    frequencies = np.bincount(values.astype(np.intp), minlength=len(labels)) / len(values)
    codes = np.sort(np.argsort(-frequencies, kind="stable")[:MAX_CATEGORY_BARS])
    mean, lower, upper = mixtures.compute_curves(probabilities[:, codes])
    positions = np.arange(len(codes))
    subset_label = f"the {len(codes)} most frequent of {len(labels):,}" * (len(codes) < len(labels))
    return Chart(
        "",
        Axis("", (0, 1.05 * max(upper.max(), frequencies.max()))),
        Axis(
            subset_label,
            (len(codes) - 0.4, -0.6),
            ticks=dict(enumerate(labels[code] for code in codes)),
        ),
        [
            create_rectangles(0, frequencies[codes], positions - 0.38, positions + 0.38, GRAY, 0.3),
            create_rectangles(lower, upper, positions - 0.2, positions + 0.2, get_color(0), 0.3),
            Points(mean, positions, get_color(0), 6),
        ],
    )


def _build_count_chart(
    post: Posterior, column: int, values: np.ndarray, mixtures: _MixtureDraws, rows: np.ndarray
) -> Chart:
    low, high = selection.compute_robust_limits(values)
    low, high = max(np.floor(low), 0), np.ceil(high)
    grid = np.unique(np.linspace(low, high, GRID_POINT_COUNT).round())
    if columns.get_family_name(post, column) == "Poisson":
        rate = mixtures.get_parameter("mean", column)
        return _build_probability_mass_chart(
            values,
            grid,
            mixtures.compute_curves(np.exp(xlogy(grid, rate) - rate - gammaln(grid + 1))),
        )
    totals = columns.compute_row_totals(post, rows, column)
    probabilities = mixtures.get_parameter("probabilities", column)
    # With no complete row, the totals can only be estimated.
    totals = (
        totals[~np.isnan(totals)] if not np.isnan(totals).all() else values / probabilities.mean()
    )
    heights = np.zeros((len(probabilities), len(grid)))
    for total in np.quantile(
        totals, (np.arange(TOTAL_QUANTILE_COUNT) + 0.5) / TOTAL_QUANTILE_COUNT
    ).round():
        k = grid[grid <= total]
        log_binomial = gammaln(total + 1) - gammaln(k + 1) - gammaln(total - k + 1)
        heights[:, : len(k)] += np.exp(
            log_binomial + xlogy(k, probabilities) + xlog1py(total - k, -probabilities)
        )
    return _build_probability_mass_chart(
        values, grid, mixtures.compute_curves(heights / TOTAL_QUANTILE_COUNT)
    )


def _build_probability_mass_chart(values: np.ndarray, grid: np.ndarray, curves: Curves) -> Chart:
    if len(grid) > MAX_COUNT_BARS:
        return _build_histogram_chart(values, grid, curves, "probability")
    (mean, lower, upper), frequencies = curves, np.array([np.mean(values == k) for k in grid])
    return Chart(
        "",
        Axis("", (grid[0] - 0.6, grid[-1] + 0.6), is_integer=True),
        Axis("probability", (0, 1.05 * max(upper.max(), frequencies.max()))),
        [
            create_rectangles(grid - 0.45, grid + 0.45, 0, frequencies, GRAY, 0.3),
            create_rectangles(grid - 0.25, grid + 0.25, lower, upper, get_color(0), 0.3),
            Points(grid, mean, get_color(0), 5),
        ],
    )


def _build_continuous_chart(
    post: Posterior, column: int, values: np.ndarray, mixtures: _MixtureDraws, level: float
) -> Chart:
    if columns.get_family_name(post, column) not in columns.GAUSSIAN_FAMILIES:
        return _build_custom_chart(post, column, values, _create_grid(values), level)
    scale = scales.select_scale(values)
    positions = _create_grid(scale.transform_values(values))
    grid = scale.restore_values(positions)
    if len(post.columns) == 1 and not post.groups:
        curves = _compute_predictive_curves(post, column, grid, level)
    else:
        mean, sd = mixtures.get_parameter("mean", column), mixtures.get_parameter("sd", column)
        # Clipping avoids underflow in the exponential, which is slow.
        squared_z_scores = np.minimum(((grid - mean) / sd) ** 2, 200)
        curves = mixtures.compute_curves(np.exp(-squared_z_scores / 2) / (sd * np.sqrt(2 * np.pi)))
    center, lower, upper = np.array(curves) * scale.compute_slopes(positions)
    return _build_scaled_chart(values, positions, (center, lower, upper), scale)


def _create_grid(values: np.ndarray) -> np.ndarray:
    return np.linspace(*selection.compute_robust_limits(values), GRID_POINT_COUNT)


def _build_scaled_chart(
    values: np.ndarray, grid: np.ndarray, curves: Curves, scale: scales.ValueScale
) -> Chart:
    """Build a histogram chart whose ``grid`` and ``curves`` are on ``scale``."""
    chart = _build_histogram_chart(scale.transform_values(values), grid, curves)
    chart.x = scale.build_axis("", chart.x.limits)
    return chart


def _build_encoded_chart(
    post: Posterior, column: int, values: np.ndarray, mixtures: _MixtureDraws, encoding: Encoding
) -> Chart:
    """Compute the probabilities of bins from the latent Gaussians and the point masses."""
    is_smooth = not (encoding.has_intervals or encoding.point_masses)
    encoding = replace(encoding, step=0.0) if is_smooth else encoding
    mean, sd = mixtures.get_parameter("mean", column), mixtures.get_parameter("sd", column)
    masses = np.zeros((len(mean), 0))
    if encoding.point_masses:
        masses = mixtures.get_parameter(f"point_masses:{post.columns[column]}")

    def compute_probabilities(edges: np.ndarray) -> np.ndarray:
        cdf = ndtr((encoding.compute_threshold(edges) - mean) / sd)
        is_included = np.array(encoding.point_masses)[:, None] <= edges
        return np.diff((1 - masses.sum(1, keepdims=True)) * cdf + masses @ is_included)

    if not is_smooth and not (values % 1).any() and np.ptp(values) < MAX_COUNT_BARS:
        grid = np.arange(values.min(), values.max() + 1)
        probabilities = compute_probabilities(np.append(grid - 0.5, grid[-1] + 0.5))
        return _build_probability_mass_chart(values, grid, mixtures.compute_curves(probabilities))
    scale = scales.select_scale(values)
    grid = _create_grid(scale.transform_values(values))
    if is_smooth:
        edges = np.append(grid, 2 * grid[-1] - grid[-2]) - (grid[1] - grid[0]) / 2
    else:
        # A point mass has a height only in the bins of the histogram.
        edges = _compute_histogram(scale.transform_values(values), grid)[0]
    probabilities = compute_probabilities(scale.restore_values(edges))
    heights = np.pad(probabilities / np.diff(edges), [(0, 0), (1, 1)])
    curves = mixtures.compute_curves(heights[:, edges.searchsorted(grid)])
    return _build_scaled_chart(values, grid, curves, scale)


def _compute_predictive_curves(
    post: Posterior, column: int, grid: np.ndarray, level: float
) -> Curves:
    """Evaluate rows in which only ``column`` is observed; general, but needs compilation."""
    values = np.full((len(grid), len(post.columns)), np.nan)
    values[:, column] = grid
    rows = Table(
        expand_columns(values, post._representation.data.scaling), (), has_column_names=False
    )
    return np.exp(post.log_density(rows)), *post.density_band(rows, level)


def _build_custom_chart(
    post: Posterior, column: int, values: np.ndarray, grid: np.ndarray, level: float
) -> Chart:
    try:
        if not (values % 1).any():
            # A discrete distribution has zero probability at a half-integer.
            counts = np.unique(grid.round())
            curves = _compute_predictive_curves(
                post, column, np.r_[counts, np.median(values) // 1 + 0.5], level
            )
            if curves[0][-1] == 0:
                mean, lower, upper = (curve[:-1] for curve in curves)
                return _build_probability_mass_chart(values, counts, (mean, lower, upper))
        return _build_histogram_chart(
            values, grid, _compute_predictive_curves(post, column, grid, level)
        )
    except InputError:
        # A multivariate Custom distribution has no marginal density, so estimate it from samples.
        samples = np.asarray(post.sample(SIMULATED_ROW_COUNT))[:, column].astype(float)
    chart, edges = _build_histogram_chart(values, grid, None), _compute_histogram(values, grid)[0]
    heights = np.histogram(samples, edges)[0] / (len(samples) * np.diff(edges))
    chart.marks.append(Line(np.repeat(edges, 2)[1:-1], np.repeat(heights, 2), FOREGROUND))
    chart.y.limits = (0, max(chart.y.limits[1], 1.05 * heights.max()))
    chart.caption = "Black line: a histogram of rows drawn from the posterior, with no band."
    return chart


def _build_histogram_chart(
    values: np.ndarray, grid: np.ndarray, curves: Curves | None, y_label: str = "density"
) -> Chart:
    edges, heights = _compute_histogram(values, grid)
    y_max = heights.max()
    marks: list[Mark] = [
        Polygon(np.repeat(edges, 2), np.r_[0, np.repeat(heights, 2), 0], GRAY, 0.3)
    ]
    if curves is not None:
        mean, lower, upper = curves
        marks.append(Polygon(np.r_[grid, grid[::-1]], np.r_[lower, upper[::-1]], get_color(0), 0.3))
        marks.append(Line(grid, mean, get_color(0), 2))
        # A density can be unbounded at the edge of its support.
        y_max = max(y_max, min(upper.max(), 4 * y_max))
    return Chart("", Axis("", (grid[0], grid[-1])), Axis(y_label, (0, 1.05 * y_max)), marks)


def _compute_histogram(values: np.ndarray, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute edges and densities, with bins a multiple of the resolution to avoid aliasing."""
    is_in_range = (grid[0] <= values) & (values <= grid[-1])
    distinct = np.unique(values[is_in_range])
    bin_width = np.ptp(grid) / np.clip(2 * len(values) ** 0.5, 25, 80)
    resolution = (
        np.quantile(np.diff(distinct), 0.25, method="lower") if len(distinct) > 1 else bin_width
    )
    bin_width = resolution * max(round(bin_width / resolution), 1)
    edges = (
        distinct[0]
        - resolution / 2
        + bin_width * np.arange((np.ptp(distinct) + resolution) // bin_width + 2)
    )
    return edges, np.histogram(values, edges)[0] / (len(values) * bin_width)
