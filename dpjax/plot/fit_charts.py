"""Charts of a whole fit: its uncertainty, group weights and convergence."""

from collections.abc import Sequence

import numpy as np

from dpjax._utils.text import escape_control_characters
from dpjax.errors import InputError
from dpjax.partitions.distances import select_evenly_spaced
from dpjax.plot import selection
from dpjax.plot.chart_model import (
    PALETTE,
    Axis,
    Chart,
    Line,
    Points,
    Polygon,
    Raster,
    compute_padded_limits,
    create_rectangles,
    get_color,
)
from dpjax.plot.profile import PERCENT_TICKS
from dpjax.posterior.result import Posterior

COCLUSTERING_ROW_COUNT, MAX_TRACE_POINTS, MAX_TRACE_CHAINS = 150, 300, 8
MAX_GROUP_BARS = 30
TRACE_TITLES = {
    "num_components": "all components",
    "num_clusters": "occupied components",
    "log_likelihood": "log-likelihood",
    "entropy": "entropy of the sizes",
}

type RowSelection = np.ndarray | Sequence[int] | slice


def build_cluster_count_chart(post: Posterior) -> Chart:
    counts, frequencies = np.unique(post.num_clusters, return_counts=True)
    probabilities = frequencies / frequencies.sum()
    corners = counts[:, None] + np.array([-0.42, -0.42, 0.42, 0.42])
    return Chart(
        "Number of occupied components",
        Axis("occupied components", (max(counts[0] - 1.6, 0.4), counts[-1] + 1.6), True),
        Axis("posterior probability", (0, 1.08 * probabilities.max())),
        [Polygon(corners.ravel(), np.outer(probabilities, [0, 1, 1, 0]).ravel(), get_color(0))],
        f"Includes small transient components; the point estimate has {len(post._leaf_sizes):,}.",
    )


def build_coclustering_chart(post: Posterior, rows: RowSelection | None = None) -> Chart:
    rows = selection.sample_rows(post, COCLUSTERING_ROW_COUNT, 3) if rows is None else rows
    probabilities = post.coclustering(rows)
    labels = np.atleast_1d(post.labels[rows])
    if not len(labels):
        raise InputError("rows is an empty selection. Select at least one row.")
    cluster_ids, cluster_indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    # To reveal subclusters, sort each cluster by co-clustering probability with its anchor, the row
    # whose probabilities have the highest variance.
    anchors = np.lexsort((probabilities.var(1), cluster_indices))[sizes.cumsum() - 1]
    anchor_probabilities = probabilities[anchors[cluster_indices], np.arange(len(labels))]
    order = np.lexsort((-anchor_probabilities, cluster_indices))
    intensity = probabilities[np.ix_(order, order)][..., None].astype(np.float32)
    pixels = (255 + intensity * np.array([19 - 255, 63 - 255, 107 - 255], np.float32)).astype(
        np.uint8
    )
    midpoints, row_count = sizes.cumsum() - sizes / 2, len(labels)
    ticks = {
        float(position): str(k)
        for position, k, cluster_size in zip(midpoints, cluster_ids, sizes, strict=True)
        if cluster_size >= row_count / 25
    }
    total_row_count = int(post.clusters.size.sum())
    subset_caption = f" Shown for {row_count:,} of {total_row_count:,} rows." * (
        row_count < total_row_count
    )
    return Chart(
        "Probability that two rows share a cluster",
        Axis("rows, by cluster", (0, row_count), ticks=ticks),
        Axis("rows, by cluster", (row_count, 0), ticks=ticks),
        [Raster(pixels)],
        f"White is 0, and dark blue is 1.{subset_caption}",
    )


def build_group_weight_chart(post: Posterior) -> Chart:
    all_weights, sizes = post.group_weights.value, post._grouped.groups.sizes
    group_indices = np.sort(np.argsort(-sizes, kind="stable")[:MAX_GROUP_BARS])
    weights = all_weights[group_indices, : len(PALETTE)]
    weights = np.column_stack([weights, np.maximum(1 - weights.sum(1), 0)])
    legend = [
        *((f"cluster {k}", get_color(k)) for k in range(weights.shape[1] - 1)),
        ("others", "#d9dfe6"),
    ]
    positions, ends = np.arange(len(group_indices)), weights.cumsum(1)
    ticks = {
        float(position): escape_control_characters(str(post.groups[group_index]), 18)
        for position, group_index in enumerate(group_indices)
    }
    subset_caption = f" The {len(group_indices)} largest of {len(sizes):,} groups." * (
        len(group_indices) < len(sizes)
    )
    return Chart(
        "Cluster weights by group",
        Axis("", (0, 1), ticks=PERCENT_TICKS),
        Axis("group", (len(group_indices) - 0.4, -0.6), ticks=ticks),
        [
            create_rectangles(end - weight, end, positions - 0.38, positions + 0.38, color)
            for weight, end, (_, color) in zip(weights.T, ends.T, legend, strict=True)
        ],
        f"Bars: each cluster's posterior mean weight in the group.{subset_caption}",
        legend,
    )


def build_trace_charts(post: Posterior) -> list[Chart]:
    """Build one chart per trace, omitting fixed hyperparameters."""
    charts = []
    for name, chains in post.traces.items():
        if name in ("alpha", "gamma", "discount") and np.ptp(chains) == 0:
            continue
        draw_indices = select_evenly_spaced(chains.shape[1], MAX_TRACE_POINTS)
        values = chains[:MAX_TRACE_CHAINS, draw_indices]
        label = TRACE_TITLES.get(name, escape_control_characters(name))
        is_integer = chains.dtype.kind in "iu"
        limits = (
            (values.min() - 0.6, values.max() + 0.6)
            if is_integer
            else compute_padded_limits(values)
        )
        charts.append(
            Chart(
                label.capitalize(),
                Axis("draw", (0, max(draw_indices[-1], 1)), True),
                Axis("", limits, is_integer),
                [
                    Line(draw_indices, chain, get_color(index), 1, 0.65)
                    for index, chain in enumerate(values)
                ],
                "One color per chain. Converged chains overlap and have no trend.",
            )
        )
    return charts


def build_elbo_chart(post: Posterior) -> Chart:
    if post.elbo is None:
        raise InputError(
            f"method={post.method!r} is not variational and has no ELBO. Use plot.traces."
        )
    iterations = np.arange(1, len(post.elbo) + 1)
    return Chart(
        "Evidence lower bound",
        Axis("iteration or accepted move, on all rows", (0.5, len(iterations) + 0.5), True),
        Axis("ELBO", compute_padded_limits(post.elbo)),
        [
            Line(iterations, post.elbo, get_color(0), 2),
            Points(iterations, post.elbo, get_color(0), 5),
        ],
        "The best restart. The ELBO reaches a plateau at convergence.",
    )
