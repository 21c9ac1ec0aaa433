"""The agglomeration of mixture components into clusters, by the valleys between them.

The depth of the valley between two groups of components is the lower of their log peak heights
minus the highest saddle that joins them. A split is supported if that depth probably exceeds a
threshold. The groups of least cost merge first, where the cost grows with the depth and with the
size of the smaller group. The default level is the first at which every split is supported.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

MIN_SUPPORT = 0.9
# A valley this much deeper than its threshold remains until after the default level.
PROTECTED_DEPTH = 1.5
# The standard deviation of a depth grows with the depth. That of a ripple is at most this.
MAX_RIPPLE_SD = 0.6
# The cost stops growing with the depth at about this value, so that the sizes then decide.
SATURATION_DEPTH = 1.5
# A difference of density also marks a boundary, so the depth is measured from up to this far above
# the lower peak. That applies in full only to valleys deeper than MIN_CONTRAST_DEPTH.
MAX_CONTRAST, MIN_CONTRAST_DEPTH = 1.0, 0.5
# A group of outliers has fewer rows than this, and than this fraction of a typical group.
MAX_OUTLIER_ROWS, MAX_OUTLIER_FRACTION = 4.5, 0.1


class Valleys(NamedTuple):
    """The log heights of a mixture at its leaves and on a connected set of edges between them.

    On the first axis of ``peak`` and ``saddle``, the estimate is followed by posterior draws.

    Attributes
    ----------
    size : numpy.ndarray of shape (leaf_count,)
        The expected number of rows.
    peak : numpy.ndarray of shape (1 + draw_count, leaf_count)
        The log height at the center of each leaf.
    first, second : numpy.ndarray of shape (edge_count,)
        The leaves of each edge. Of edges with equal costs, the earlier one merges first.
    saddle : numpy.ndarray of shape (1 + draw_count, edge_count)
        The log height at the lowest point of each edge.
    threshold, threshold_sds : numpy.ndarray of shape (edge_count,)
        A valley counts if it is deeper than ``threshold`` plus ``threshold_sds`` posterior
        standard deviations of its depth.
    """

    size: np.ndarray
    peak: np.ndarray
    first: np.ndarray
    second: np.ndarray
    saddle: np.ndarray
    threshold: np.ndarray
    threshold_sds: np.ndarray


@dataclass(frozen=True)
class Hierarchy:
    """A binary tree over the leaves.

    Attributes
    ----------
    linkage : numpy.ndarray of shape (leaf_count - 1, 4)
        The merges in SciPy's format. The height is the greatest cost so far, made increasing.
    support : numpy.ndarray of shape (leaf_count - 1,)
        The posterior probability of a valley between the two groups of each merge.
    default_count : int
        The number of clusters at the default level.
    is_background : numpy.ndarray of shape (leaf_count,)
        Whether each leaf describes outliers instead of the body of a cluster.
    """

    linkage: np.ndarray
    support: np.ndarray
    default_count: int
    is_background: np.ndarray

    def assign_leaves(self, cluster_count: int, sizes: np.ndarray) -> np.ndarray:
        """Find the cluster of each leaf. Clusters are numbered by decreasing total ``sizes``."""
        leaf_count = len(sizes)
        roots = np.arange(2 * leaf_count - cluster_count)
        for index in reversed(range(leaf_count - cluster_count)):
            roots[self.linkage[index, :2].astype(int)] = roots[leaf_count + index]
        _, first_leaf, clusters = np.unique(
            roots[:leaf_count], return_index=True, return_inverse=True
        )
        order = np.lexsort((first_leaf, -np.bincount(clusters, sizes)))
        return np.argsort(order)[clusters]


def find_outlier_groups(sizes: np.ndarray) -> np.ndarray:
    """Test which of the groups with these ``sizes`` are too small to be populations."""
    typical_size = (sizes**2).sum() / sizes.sum()
    return (sizes > 0) & (sizes < min(MAX_OUTLIER_ROWS, MAX_OUTLIER_FRACTION * typical_size))


class _Agglomeration:
    """The current groups. Each is identified by its leaf with the highest peak."""

    def __init__(self, valleys: Valleys, classes: np.ndarray) -> None:
        leaf_count = len(valleys.size)
        self.valleys, self.size = valleys, valleys.size.astype(float)
        self.group, self.node = np.arange(leaf_count), np.arange(leaf_count)
        self.leaf_counts, self.classes = np.ones(leaf_count), classes.copy()
        self.merges: list[tuple[float, ...]] = []
        # The standard deviation of an edge's depth changes only with its lower peak.
        self._lower_peak, self._sd = np.full(len(valleys.first), -1), np.zeros(len(valleys.first))

    @property
    def group_count(self) -> int:
        return len(self.group) - len(self.merges)

    def score_edges(self) -> tuple[np.ndarray, ...]:
        """Compute the cost, support and excess depth of each edge; inf cost inside a group."""
        valleys, peak = self.valleys, self.valleys.peak[0]
        first, second = self.group[valleys.first], self.group[valleys.second]
        lower = np.where(peak[first] < peak[second], first, second)
        changed = np.flatnonzero(lower != self._lower_peak)
        drawn_depths = valleys.peak[1:, lower[changed]] - valleys.saddle[1:, changed]
        self._lower_peak, self._sd[changed] = lower, drawn_depths.std(0) + 1e-9
        depth = np.maximum(peak[lower] - valleys.saddle[0], 0)
        excess = (
            depth - valleys.threshold - valleys.threshold_sds * np.minimum(self._sd, MAX_RIPPLE_SD)
        )
        contrast = np.minimum(abs(peak[first] - peak[second]) / 2, MAX_CONTRAST)
        depth += contrast * np.minimum(depth / MIN_CONTRAST_DEPTH, 1)
        fraction = np.minimum(self.size[first], self.size[second]) / valleys.size.sum()
        cost = -np.expm1(-depth / SATURATION_DEPTH) * np.sqrt(fraction)
        return np.where(first == second, np.inf, cost), ndtr(excess / self._sd), excess

    def merge_groups(self, first_leaf: int, second_leaf: int, cost: float, support: float) -> None:
        pair = self.group[[first_leaf, second_leaf]]
        removed, kept = pair[np.argsort(self.valleys.peak[0, pair])]
        for values in (self.size, self.leaf_counts):
            values[kept], values[removed] = values[pair].sum(), 0
        self.merges.append((*np.sort(self.node[pair]), cost, self.leaf_counts[kept], support))
        self.classes[kept] = self.classes[pair].max()
        self.node[kept] = len(self.group) + len(self.merges) - 1
        self.group[self.group == removed] = kept

    def merge_edges(self, *, keep_supported: bool, keep_classes: bool) -> None:
        """Merge the groups of least cost, until only the splits that are to be kept remain."""
        ends = np.array([self.valleys.first, self.valleys.second])
        while True:
            cost, support, excess = self.score_edges()
            is_candidate = np.isfinite(cost)
            if keep_classes:
                lower, higher = np.sort(self.classes[self.group[ends]], 0)
                is_candidate &= (lower < 0) | (lower == higher)
            if keep_supported:
                is_unsupported = support < MIN_SUPPORT
                if not (is_candidate & is_unsupported).any():
                    return
                is_candidate &= is_unsupported | (excess < PROTECTED_DEPTH)
            if not is_candidate.any():
                return
            edge = np.where(is_candidate, cost, np.inf).argmin()
            self.merge_groups(ends[0, edge], ends[1, edge], cost[edge], support[edge])

    def merge_equal_classes(self) -> None:
        """Merge the groups of each known class, which other classes separate, smallest first."""
        roots = np.unique(self.group)
        for code in np.unique(self.classes[roots][self.classes[roots] >= 0]):
            members = roots[self.classes[roots] == code]
            members = members[np.argsort(self.size[members])].tolist()
            for leaf in members[:-1]:
                self.merge_groups(members[-1], leaf, 0.0, 1.0)


def build_hierarchy(
    valleys: Valleys, is_diffuse: np.ndarray, classes: np.ndarray | None = None
) -> Hierarchy:
    """Merge the leaves until one group remains.

    Parameters
    ----------
    valleys : Valleys
        The heights of the mixture.
    is_diffuse : numpy.ndarray of shape (leaf_count,)
        Whether each leaf is much wider than a typical one. Such a leaf is background unless it is
        the peak of a cluster at the default level.
    classes : numpy.ndarray of shape (leaf_count,), optional
        The known class of each leaf, or -1. Different classes merge only after all other groups.

    Returns
    -------
    Hierarchy
        At its default level, the groups of outliers that no cluster absorbs form one cluster.
    """
    groups = _Agglomeration(valleys, np.full(len(valleys.size), -1) if classes is None else classes)
    groups.merge_edges(keep_supported=True, keep_classes=True)
    is_peak = groups.group == np.arange(len(groups.group))
    is_outlier = find_outlier_groups(groups.size) & (groups.classes < 0)
    outlier_groups = np.flatnonzero(is_outlier).tolist()
    for leaf in outlier_groups[1:]:
        groups.merge_groups(outlier_groups[0], leaf, 0.0, 0.0)
    default_count = groups.group_count
    groups.merge_edges(keep_supported=False, keep_classes=True)
    groups.merge_equal_classes()
    groups.merge_edges(keep_supported=False, keep_classes=False)
    merges = np.array(groups.merges).reshape(-1, 5)
    merges[:, 2] = np.maximum.accumulate(merges[:, 2]) + 1e-9 * np.arange(1, len(merges) + 1)
    is_background = find_outlier_groups(valleys.size) | (is_diffuse & ~is_peak)
    return Hierarchy(merges[:, :4].copy(), merges[:, 4].copy(), default_count, is_background)
