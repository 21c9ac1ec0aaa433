"""The dendrogram of a fit's components."""

import numpy as np

from dpjax._utils.text import format_count, format_percent
from dpjax.plot.chart_model import FOREGROUND, GRAY, Annotation, Axis, Chart, Line, get_color
from dpjax.posterior.result import Posterior

MAX_DRAWN_LEAVES = 30


def build_dendrogram_chart(post: Posterior) -> Chart:
    """Build the top of the tree, with the root at the top and one line for each level.

    Parameters
    ----------
    post : Posterior
        The result.

    Returns
    -------
    Chart
        Branches in the colors of their clusters, with the support of each split.
    """
    tree, sizes = post._get_tree(), post._leaf_sizes
    leaf_count, cluster_count = len(sizes), post._cluster_count
    drawn_count = min(leaf_count, MAX_DRAWN_LEAVES)
    children = tree.linkage[:, :2].astype(int)
    # The cluster of each node, or -1 if it spans several.
    clusters = post._leaf_clusters.tolist()
    for first, second in children:
        clusters.append(clusters[first] if clusters[first] == clusters[second] else -1)
    marks: list[Line] = []
    annotations: list[Annotation] = []
    ticks: dict[float, str] = {}

    def get_branch_color(node: int) -> str:
        return FOREGROUND if clusters[node] < 0 else get_color(clusters[node])

    def draw_subtree(node: int) -> tuple[float, float]:
        """Add the marks below ``node``, and return its coordinates."""
        # Undoing the merge that made this node leaves this many clusters.
        level = 2 * leaf_count - node
        if level > drawn_count:
            ticks[len(ticks)] = str(clusters[node]) if clusters[node] >= 0 else "…"
            return len(ticks) - 1, drawn_count + 0.5
        pair = children[node - leaf_count]
        positions, y = [draw_subtree(child) for child in pair], level - 0.5
        x = (positions[0][0] + positions[1][0]) / 2
        for child, (child_x, child_y) in zip(pair, positions, strict=True):
            corners = np.array([[x, child_x, child_x], [y, y, child_y]])
            marks.append(Line(corners[0], corners[1], get_branch_color(child), 2))
        support = format_percent(round(float(tree.support[node - leaf_count]), 2))
        annotations.append(Annotation(x, y, support, is_small=True))
        return x, y

    draw_subtree(2 * leaf_count - 2)
    x_limits = (-0.7, drawn_count - 0.3)
    caption = (
        "Each split shows the posterior probability that a valley of the density separates its "
        f"two sides. The data support {format_count(tree.default_count, 'cluster')}."
    )
    if cluster_count <= drawn_count:
        marks.insert(0, Line(np.array(x_limits), np.full(2, cluster_count), GRAY, 8, 0.3))
        caption += " Gray band: the level shown."
    if drawn_count < leaf_count:
        caption += f" Drawn down to {drawn_count} groups of the {leaf_count:,} components."
    levels: dict[float, str] = {level: str(level) for level in range(1, drawn_count + 1)}
    return Chart(
        "Hierarchy of the components",
        Axis("cluster of each branch", x_limits, ticks=ticks),
        Axis("number of clusters", (drawn_count + 0.5, 0.5), ticks=levels),
        [*marks, *annotations],
        caption,
    )
