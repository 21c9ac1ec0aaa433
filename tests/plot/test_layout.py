"""Axes of skewed columns, the positions of cluster numbers, and the dendrogram."""

import numpy as np
from scipy.spatial.distance import pdist

from dpjax.plot import hierarchy, scales, scatter
from dpjax.plot.chart_model import Annotation, Axis, Chart
from tests.fits import fitted


def test_only_a_skewed_column_has_a_log_scale_with_round_ticks():
    z = np.random.default_rng(0).normal(size=4000)
    assert scales.select_scale(z).is_linear and scales.select_scale(np.exp(z / 4)).is_linear
    scale = scales.select_scale(np.where(np.arange(4000) % 3, 1000 * np.exp(1.5 * z), 0))
    ticks = scale.build_axis("", (0, scale.transform_values(2e5))).ticks
    assert {"0", "1,000", "10,000", "100,000"} <= set(ticks.values())
    values = [float(text.replace(",", "")) for text in ticks.values()]
    np.testing.assert_allclose(scale.restore_values(np.array(list(ticks))), values)


def test_the_numbers_of_concentric_clusters_do_not_overlap():
    points, labels = np.random.default_rng(0).random((2, 2000)), np.arange(2000) % 20
    chart = Chart("", Axis("", (0, 1)), Axis("", (0, 1)))
    scatter._add_cluster_numbers(chart, points, labels, np.full((20, 2), 0.5))
    positions = np.array([(mark.x, mark.y) for mark in chart.marks]) / scatter.LABEL_SIZE
    assert len(positions) == 20 and pdist(positions, "chebyshev").min() > 1


def test_the_dendrogram_shows_each_component_and_the_support_of_each_split():
    post = fitted("vi")
    chart = hierarchy.build_dendrogram_chart(post)
    assert sorted(chart.x.ticks.values()) in (["0", "0", "1"], ["0", "1", "1"])
    annotations = sorted((mark.y, mark.text) for mark in chart.marks if type(mark) is Annotation)
    assert annotations == [(1.5, "100%"), (2.5, f"{post.split_support[0]:.0%}")]
