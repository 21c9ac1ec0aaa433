"""Scatter plots of the rows by cluster, on one or two columns or on a projection."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpjax._utils.text import format_count
from dpjax.errors import InputError
from dpjax.plot import columns, projection, scales, selection
from dpjax.plot.chart_model import FOREGROUND, Annotation, Axis, Chart, Line, Points, get_color
from dpjax.posterior.result import Posterior

# Rows with a lower assignment probability are marked as uncertain.
CERTAINTY_THRESHOLD = 0.9
# The covariance of a smaller cluster is dominated by the prior.
MIN_ELLIPSE_ROWS = 5
MAX_LABELED_CATEGORIES = 12
# The space that a cluster's number needs, as fractions of the two axes.
LABEL_SIZE = np.array([0.035, 0.05])
DISCRETE_FAMILIES = ("Categorical", "Bernoulli", "Poisson", "Multinomial")
JITTER_CAPTION = "Discrete values are jittered."


class _Layout(NamedTuple):
    """A chart without marks, and the coordinates of the rows and clusters on it."""

    chart: Chart
    rows: np.ndarray  # (row_count,): indices of the rows that can be drawn
    points: np.ndarray  # (2, row_count)
    centers: np.ndarray  # (cluster_count, 2)
    is_incomplete: np.ndarray  # (row_count,)
    loadings: dict[int, np.ndarray] | None  # (2,) per column, if the coordinates are linear in them
    captions: list[str]


def build_scatter_chart(post: Posterior, column_indices: Sequence[int] | None = None) -> Chart:
    """Build the scatter plot of a sample of the rows.

    Parameters
    ----------
    post : Posterior
        The result.
    column_indices : sequence of int, optional
        One or two columns. None selects all columns, projected if there are more than two.

    Returns
    -------
    Chart
        Points colored by cluster, with cluster labels and Gaussian ellipses.

    Raises
    ------
    InputError
        If ``column_indices`` is not one column or two distinct columns.
    """
    rows = selection.sample_rows(post, selection.SCATTER_ROW_COUNT, 20)
    captions = [f"Dark outlines: assignment probability below {CERTAINTY_THRESHOLD:.0%}."]
    if len(rows) < post.clusters.size.sum():
        captions.append(f"Shown: {len(rows):,} of {post.clusters.size.sum():,} rows.")
    if column_indices is None and len(post.columns) > 2:
        layout = _lay_out_projection(post, rows)
    else:
        indices = range(len(post.columns)) if column_indices is None else column_indices
        layout = _lay_out_columns(post, rows, indices)
    chart, rows, points, centers, is_incomplete, loadings, layout_captions = layout
    captions += layout_captions

    is_uncertain = post.certainty[rows] < CERTAINTY_THRESHOLD
    _add_rows(chart, points, post.labels[rows], is_uncertain, is_incomplete)
    labeled_clusters = range(min(len(centers), selection.MAX_LABELED_CLUSTERS))
    if loadings and all(
        columns.get_family_name(post, column) in columns.GAUSSIAN_FAMILIES for column in loadings
    ):
        # A cluster of several components may have any shape.
        is_gaussian = (np.bincount(post._leaf_clusters) == 1) & (
            post.clusters.size >= MIN_ELLIPSE_ROWS
        )
        if is_gaussian[labeled_clusters].any():
            captions.append(
                "Ellipses: 2 sd" + ", for clusters of one component" * post._is_merged + "."
            )
        for cluster in np.flatnonzero(is_gaussian[labeled_clusters]).tolist():
            x, y = centers[cluster, :, None] + _compute_ellipse(post, cluster, loadings)
            chart.marks.append(Line(x, y, get_color(cluster), 1.2))
    _add_cluster_numbers(chart, points, post.labels[rows], centers[labeled_clusters])
    if hidden_count := int(np.count_nonzero(~_is_within_limits(chart, points))):
        captions.append(f"{format_count(hidden_count, 'outlier')} outside the axis limits.")
    chart.caption = " ".join(captions)
    return chart


def _add_cluster_numbers(
    chart: Chart, points: np.ndarray, labels: np.ndarray, centers: np.ndarray
) -> None:
    """Number each cluster at its row nearest to its center, among those clear of other numbers."""
    label_size = LABEL_SIZE * np.ptp([chart.x.limits, chart.y.limits], axis=1)
    is_free = _is_within_limits(chart, points)
    for cluster, center in enumerate(centers):
        if not len(candidates := points[:, is_free & (labels == cluster)].T):
            continue
        offsets: np.ndarray = (candidates - center) / label_size
        position = candidates[np.linalg.norm(offsets, axis=1).argmin()]
        chart.marks.append(Annotation(position[0], position[1], str(cluster)))
        is_free &= (abs(points.T - position) > label_size).any(1)


def _lay_out_projection(post: Posterior, rows: np.ndarray) -> _Layout:
    points, centers, is_incomplete, leading_features, loadings = projection.project_rows(post, rows)
    captions = []
    if np.unique(points.round(6), axis=1).shape[1] < 0.8 * len(rows) and loadings is None:
        rng = np.random.default_rng(selection.SAMPLE_SEED)
        points = points + 0.012 * np.ptp(points, axis=1).max() * rng.normal(size=points.shape)
        captions.append(JITTER_CAPTION)
    x_axis, y_axis = (
        Axis(
            f"direction {index + 1}" + f", dominated by {name}" * bool(name),
            selection.compute_robust_limits(points[index]),
        )
        for index, name in enumerate(leading_features)
    )
    if is_incomplete.any():
        captions.append(
            f"Hollow: {format_count(is_incomplete.sum(), 'row')} with missing values, "
            "which are replaced by the cluster mean."
        )
    chart = Chart(f"Clusters, projected from {len(post.columns):,} columns", x_axis, y_axis)
    return _Layout(chart, rows, points, centers, is_incomplete, loadings, captions)


def _lay_out_columns(post: Posterior, rows: np.ndarray, indices: Sequence[int]) -> _Layout:
    if len(indices) not in (1, 2) or len(set(indices)) < len(indices):
        raise InputError(
            f"columns selects the indices {list(indices)}. "
            "Pass one column or two different columns."
        )
    points, captions = columns.get_values(post, rows, indices).T, []
    if (is_missing := np.isnan(points).any(0)).any():
        row_count = int(is_missing.sum())
        captions.append(f"Not shown: {format_count(row_count, 'row')} with a missing value.")
    rows, points = rows[~is_missing], points[:, ~is_missing]
    is_discrete = np.array([columns.get_family_name(post, j) in DISCRETE_FAMILIES for j in indices])
    rng = np.random.default_rng(selection.SAMPLE_SEED)
    jitter = is_discrete[:, None] * rng.uniform(-0.3, 0.3, points.shape)
    points = points + jitter
    if is_discrete.any():
        captions.append(JITTER_CAPTION)
    value_scales = [
        scales.ValueScale() if discrete else scales.select_scale(x)
        for discrete, x in zip(is_discrete, points, strict=True)
    ]
    coordinates = list(zip(indices, points, value_scales, strict=True))
    points = np.array([scale.transform_values(x) for _, x, scale in coordinates])
    axes = [_build_axis(post, *coordinate) for coordinate in coordinates]
    centers = np.column_stack(
        [
            scale.transform_values(_compute_label_positions(post, column, x, post.labels[rows]))
            for column, x, scale in coordinates
        ]
    )
    is_linear = len(indices) == 2 and all(scale.is_linear for scale in value_scales)
    loadings = dict(zip(indices, np.eye(2), strict=True)) if is_linear else None
    if len(indices) == 1:
        axes.append(Axis("assignment probability", (0, 1.14), ticks={0: "0", 0.5: "0.5", 1: "1"}))
        points = np.r_[points, [post.certainty[rows]]]
        centers = np.c_[centers, np.full(len(centers), 1.07)]
    chart = Chart("Clusters", axes[0], axes[1])
    return _Layout(chart, rows, points, centers, np.zeros(len(rows), bool), loadings, captions)


def _build_axis(post: Posterior, column: int, values: np.ndarray, scale: scales.ValueScale) -> Axis:
    name, labels = columns.format_name(post, column), columns.format_categories(post, column)
    if not labels:
        return scale.build_axis(
            name,
            selection.compute_robust_limits(scale.transform_values(values)),
            columns.get_family_name(post, column) in DISCRETE_FAMILIES,
        )
    codes = columns.select_frequent_categories(post, column, MAX_LABELED_CATEGORIES).tolist()
    return Axis(name, (-0.5, len(labels) - 0.5), ticks={code: labels[code] for code in codes})


def _compute_label_positions(
    post: Posterior, column: int, values: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Compute the coordinate of each cluster's annotation along ``column``."""
    if columns.format_categories(post, column):
        return columns.get_category_probabilities(post, column).argmax(1)
    if columns.get_family_name(post, column) != "Multinomial":
        return columns.compute_moments(post, column)[0].value
    cluster_sizes = np.bincount(labels, minlength=len(post.clusters))
    return np.bincount(labels, values, len(cluster_sizes)) / np.where(
        cluster_sizes, cluster_sizes, np.nan
    )


def _add_rows(
    chart: Chart,
    points: np.ndarray,
    labels: np.ndarray,
    is_uncertain: np.ndarray,
    is_incomplete: np.ndarray,
) -> None:
    diameter = float(np.clip(160 / max(len(labels), 1) ** 0.5, 3, 7))
    for mask, opacity in [(~is_uncertain, 0.6), (is_uncertain, 1.0)]:
        if mask is is_uncertain:
            chart.marks.append(Points(points[0, mask], points[1, mask], FOREGROUND, diameter * 1.4))
        for cluster in np.unique(labels[mask]):
            subset = points[:, mask & (labels == cluster)]
            chart.marks.append(Points(subset[0], subset[1], get_color(cluster), diameter, opacity))
        if (subset := points[:, mask & is_incomplete]).size:
            chart.marks.append(Points(subset[0], subset[1], "#ffffff", diameter * 0.55))


def _compute_ellipse(post: Posterior, cluster: int, loadings: dict[int, np.ndarray]) -> np.ndarray:
    """Compute the zero-centered 2-sd ellipse (2, 61) of Gaussian columns under ``loadings``."""
    parameters = post.clusters.parameters
    column_indices = list(loadings)
    weights = np.array(list(loadings.values()))
    if "covariance" in parameters:
        covariance = (
            weights.T
            @ parameters["covariance"].value[cluster][np.ix_(column_indices, column_indices)]
            @ weights
        )
    else:
        covariance = weights.T * parameters["sd"].value[cluster, column_indices] ** 2 @ weights
    # Parameterizing by the correlation is accurate even if the two scales differ greatly.
    sd = np.sqrt(np.diag(covariance))
    phase = np.arccos(np.clip(covariance[0, 1] / sd.prod(), -1, 1))
    angle = np.linspace(0, 2 * np.pi, 61)
    return 2 * sd[:, None] * np.cos([angle, angle - phase])


def _is_within_limits(chart: Chart, points: np.ndarray) -> np.ndarray:
    (left, right), (bottom, top), (x, y) = chart.x.limits, chart.y.limits, points
    return (left <= x) & (x <= right) & (bottom <= y) & (y <= top)
