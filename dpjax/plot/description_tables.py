"""The tables of ``Posterior.describe`` for the report."""

import numpy as np

from dpjax._utils.text import escape_control_characters, format_count, format_percent
from dpjax.posterior.description import OVERALL_ROW, Description
from dpjax.posterior.summary import SummaryBlocks

MAX_FITTED_FEATURES, MAX_NAME_LENGTH = 9, 40


def format_description_blocks(description: Description, max_clusters: int) -> SummaryBlocks:
    """Format the size and the one-line description of the largest clusters."""
    lines, sizes = description.describe_clusters(), description.sizes
    table = [["cluster", "rows", "fraction", "differences from the whole table"]]
    table += [
        [str(k), f"{sizes[k]:,}", format_percent(sizes[k] / sizes[-1]), line]
        for k, line in enumerate(map(escape_control_characters, lines[:max_clusters]))
    ]
    omitted_count = len(lines) + 1 - len(table)
    return [
        table,
        *[f"({format_count(omitted_count, 'more cluster')} not shown)"] * (omitted_count > 0),
    ]


def format_mean_blocks(description: Description, max_clusters: int) -> SummaryBlocks:
    """Format the means of the extra columns and of the most distinctive fitted columns."""
    sizes, features = description.sizes, description.features
    scores = description.effects[: description.fitted_count] ** 2 @ sizes[:-1]
    # Each fitted column is represented by its most distinctive category.
    best: dict[str, int] = {}
    for index in np.argsort(-scores, kind="stable").tolist():
        best.setdefault(features[index].column, index)
    shown = sorted(list(best.values())[:MAX_FITTED_FEATURES])
    shown += range(description.fitted_count, len(features))
    names = [
        escape_control_characters(features[index].label, MAX_NAME_LENGTH)
        + " (not fitted)" * (index >= description.fitted_count)
        for index in shown
    ]
    table = [["cluster", "rows", *names]]
    for k in [*range(min(len(sizes) - 1, max_clusters)), -1]:
        means = (features[index].format_mean(description.means[index, k]) for index in shown)
        table.append([OVERALL_ROW if k < 0 else str(k), f"{sizes[k]:,}", *means])
    return [table]
