"""Charts that compare the clusters' parameters in one column."""

from collections.abc import Sequence

import numpy as np

from dpjax._utils.text import format_number
from dpjax.plot import columns, scales, selection
from dpjax.plot.chart_model import (
    CATEGORY_PALETTE,
    FOREGROUND,
    GRAY,
    Annotation,
    Axis,
    Chart,
    Line,
    Points,
    create_rectangles,
    get_color,
)
from dpjax.posterior.clusters import Estimate
from dpjax.posterior.result import Posterior

MAX_PROFILE_COLUMNS = 12
PERCENT_TICKS = {0.0: "0", 0.25: "25%", 0.5: "50%", 0.75: "75%", 1.0: "100%"}
LINEAR_SCALE = scales.ValueScale()
INTERVAL_CAPTION = "Point: the mean. Thick line: its 90% credible interval."


def build_profile_charts(
    post: Posterior, column_indices: Sequence[int] | None = None
) -> list[Chart]:
    column_indices = (
        selection.select_discriminative_columns(post, MAX_PROFILE_COLUMNS)
        if column_indices is None
        else column_indices
    )
    cluster_count = min(len(post.clusters), selection.MAX_LABELED_CLUSTERS)
    y_axis = Axis(
        "cluster",
        (cluster_count - 0.4, -0.6),
        ticks={cluster: str(cluster) for cluster in range(cluster_count)},
    )
    rows, charts = selection.sample_rows(post, selection.SCATTER_ROW_COUNT, 20), []
    for column in column_indices:
        chart = Chart(
            columns.format_name(post, column), Axis("", (0, 1), ticks=PERCENT_TICKS), y_axis
        )
        match columns.get_family_name(post, column):
            case "Categorical":
                _add_stacked_bars(chart, post, column, cluster_count)
            case "Bernoulli":
                chart.title += f" = {columns.format_categories(post, column)[1]}"
                chart.x.limits = (-0.03, 1.03)
                _add_intervals(chart, columns.compute_moments(post, column)[0], None, cluster_count)
            case "Multinomial":
                proportions = post.clusters.parameters["probabilities"]
                percentages = Estimate(
                    *(100 * part[:cluster_count, column] for part in proportions)
                )
                chart.title += ": % of counts"
                chart.x = Axis(
                    "", (-0.03 * percentages.upper.max(), 1.05 * percentages.upper.max())
                )
                _add_intervals(chart, percentages, None, cluster_count)
            case _:
                values = columns.get_values(post, rows, [column])[:, 0]
                scale = scales.select_scale(values)
                limits = selection.compute_robust_limits(scale.transform_values(values))
                chart.x = scale.build_axis("", limits)
                _add_intervals(chart, *columns.compute_moments(post, column), cluster_count, scale)
                if not columns.has_moments(post, column):
                    chart.caption = (
                        "No finite moments: the rows' median ± half their central 68% range."
                    )
        chart.caption += f" The {cluster_count} largest clusters." * (
            cluster_count < len(post.clusters)
        )
        charts.append(chart)
    return charts


def _add_intervals(
    chart: Chart,
    estimate: Estimate,
    sd: np.ndarray | None,
    cluster_count: int,
    scale: scales.ValueScale = LINEAR_SCALE,
) -> None:
    mean, lower, upper = (part[:cluster_count] for part in estimate)
    positions = scale.transform_values(mean)
    for cluster in range(cluster_count):
        lines = (
            [] if sd is None else [(mean[cluster] - sd[cluster], mean[cluster] + sd[cluster], 1.2)]
        )
        for low, high, width in [*lines, (lower[cluster], upper[cluster], 4.5)]:
            chart.marks.append(
                Line(
                    scale.transform_values(np.r_[low, high]),
                    np.r_[cluster, cluster],
                    get_color(cluster),
                    width,
                )
            )
        if not chart.x.limits[0] <= positions[cluster] <= chart.x.limits[1]:
            chart.marks.append(
                Annotation(
                    float(np.mean(chart.x.limits)),
                    cluster,
                    f"out of range: {format_number(mean[cluster])}",
                    is_small=True,
                )
            )
    chart.marks.append(Points(positions, np.arange(cluster_count), FOREGROUND, 4.5))
    chart.caption = INTERVAL_CAPTION + " Thin line: ± 1 sd of the rows." * (sd is not None)


def _add_stacked_bars(chart: Chart, post: Posterior, column: int, cluster_count: int) -> None:
    probabilities = columns.get_category_probabilities(post, column)[:cluster_count]
    labels = columns.format_categories(post, column)
    codes = columns.select_frequent_categories(post, column, len(CATEGORY_PALETTE))
    proportions = probabilities[:, codes]
    chart.legend = [
        (labels[code], color) for code, color in zip(codes, CATEGORY_PALETTE, strict=False)
    ]
    if omitted_count := len(labels) - len(codes):
        proportions = np.column_stack([proportions, 1 - proportions.sum(1)])
        chart.legend.append((f"{omitted_count:,} more", GRAY))
    ends, positions = proportions.cumsum(1), np.arange(cluster_count)
    for proportion, end, (_, color) in zip(proportions.T, ends.T, chart.legend, strict=True):
        chart.marks.append(
            create_rectangles(end - proportion, end, positions - 0.38, positions + 0.38, color)
        )
    chart.caption = "Bars: each category's probability in the cluster."
