"""The agglomeration, on chains of leaves with known valleys."""

import numpy as np
import pytest
from scipy.cluster import hierarchy as scipy_hierarchy
from scipy.stats import norm
from sklearn.metrics import adjusted_rand_score

from dpjax.partitions.hierarchy import Valleys, build_hierarchy

DEPTH_SD, THRESHOLD = 0.2, 0.1


def build_chain(sizes, depths, classes=None):
    """Join leaf k to leaf k + 1 by a valley of ``depths[k]``. All peaks are equal."""
    leaf_count, noise = len(sizes), DEPTH_SD * np.array([0, -1, 1])[:, None]
    first = np.arange(leaf_count - 1)
    valleys = Valleys(
        np.array(sizes, float),
        np.zeros((3, leaf_count)),
        first,
        first + 1,
        noise - np.array(depths),
        np.full(leaf_count - 1, THRESHOLD),
        np.zeros(leaf_count - 1),
    )
    return build_hierarchy(valleys, np.zeros(leaf_count, bool), classes)


def test_every_level_equals_the_cut_of_scipy():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 200, 40)
    tree = build_chain(sizes, rng.exponential(1, 39))
    assert scipy_hierarchy.is_valid_linkage(tree.linkage) and tree.linkage[-1, 3] == 40
    for count in range(1, 41):
        clusters = tree.assign_leaves(count, sizes)
        expected = scipy_hierarchy.fcluster(tree.linkage, count, "maxclust")
        assert clusters.max() + 1 == count and adjusted_rand_score(expected, clusters) == 1
        assert (np.diff(np.bincount(clusters, sizes)) <= 0).all()


@pytest.mark.parametrize(
    ("depths", "expected"), [([0, 0.2], 1), ([0.2, 1], 2), ([1, 30], 3)], ids=str
)
def test_the_default_level_keeps_exactly_the_supported_splits(depths, expected):
    tree = build_chain([100, 100, 100], depths)
    assert tree.default_count == expected
    np.testing.assert_allclose(tree.support, norm.cdf(depths, THRESHOLD, DEPTH_SD), atol=1e-6)


def test_one_distant_row_is_a_cluster_by_default_but_merges_first():
    sizes = np.array([100, 100, 100, 1])
    tree = build_chain(sizes, [0.2, 5, 50])
    assert tree.assign_leaves(tree.default_count, sizes).tolist() == [0, 0, 1, 2]
    assert tree.assign_leaves(2, sizes).tolist() == [0, 0, 1, 1]


def test_scattered_rows_form_one_cluster_unless_all_clusters_are_small():
    tree = build_chain([500, 500, 5, *[1] * 30], [20] * 32)
    assert tree.default_count == 4 and tree.is_background.tolist() == [False] * 3 + [True] * 30
    tree = build_chain([3] * 200, [20] * 199)
    assert tree.default_count == 200 and not tree.is_background.any()


def test_different_known_classes_merge_last():
    sizes = np.array([100, 90, 80, 70])
    tree = build_chain(sizes, [0, 0, 9], np.array([0, -1, 1, -1]))
    assert tree.default_count == 3
    clusters = tree.assign_leaves(2, sizes)
    assert clusters[0] != clusters[2] == clusters[3]
