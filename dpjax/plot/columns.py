"""Access to a column's values and cluster parameters, independent of its family."""

from collections.abc import Sequence

import numpy as np

from dpjax._utils.text import escape_control_characters
from dpjax.data.table import is_sparse
from dpjax.families.base import ComponentModel
from dpjax.plot import selection
from dpjax.posterior.clusters import Estimate
from dpjax.posterior.result import Posterior

GAUSSIAN_FAMILIES = ("Gaussian", "DiagonalGaussian", "GaussianLocation")
MAX_NAME_LENGTH, MAX_LABEL_LENGTH = 32, 18


def format_name(post: Posterior, column: int) -> str:
    text = escape_control_characters(post.columns[column], MAX_NAME_LENGTH)
    return text if post._has_column_names else f"column {text}"


def get_family_name(post: Posterior, column: int) -> str:
    return post._representation.data.scaling.families[column]


def get_values(post: Posterior, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """Return an array (row_count, column_count) with category codes, and NaN where missing."""
    if is_sparse(post.data):
        return post.data[:, list(columns)][rows].toarray()
    return post.data[rows[:, None], list(columns)].astype(float)


def format_categories(post: Posterior, column: int) -> list[str]:
    """Format the label of each category code; the list is empty for a numeric column."""
    default = (0, 1) if get_family_name(post, column) == "Bernoulli" else ()
    categories = post.categories.get(post.columns[column], default)
    return [escape_control_characters(str(label), MAX_LABEL_LENGTH) for label in categories]


def get_category_probabilities(post: Posterior, column: int) -> np.ndarray:
    """Return the category probabilities, of shape (cluster_count, category_count)."""
    if get_family_name(post, column) == "Bernoulli":
        success_probabilities = post.clusters.parameters["mean"].value[:, column]
        return np.column_stack([1 - success_probabilities, success_probabilities])
    return post.clusters.parameters[f"probabilities:{post.columns[column]}"].value


def select_frequent_categories(post: Posterior, column: int, max_count: int) -> np.ndarray:
    """Select, in ascending order, the codes with the highest probability in any cluster."""
    sort_key = -get_category_probabilities(post, column).max(0)
    return np.sort(np.argsort(sort_key, kind="stable")[:max_count])


def get_multinomial_groups(post: Posterior) -> list[tuple[ComponentModel, list[int]]]:
    """Return the component model and column indices of each Multinomial family."""
    model = post._representation.model.family
    parts = getattr(model, "parts", [model])
    groups = getattr(model, "columns", [range(len(post.columns))])
    pairs = zip(parts, groups, strict=True)
    return [
        (part, list(group))
        for part, group in pairs
        if group[0] < len(post.columns) and get_family_name(post, group[0]) == "Multinomial"
    ]


def compute_row_totals(post: Posterior, rows: np.ndarray, column: int) -> np.ndarray:
    """Sum each row's counts in the Multinomial that has ``column``; NaN if any is missing."""
    if is_sparse(post.data):
        return post.data[rows].sum(1)
    return get_values(
        post, rows, next(group for _, group in get_multinomial_groups(post) if column in group)
    ).sum(1)


def has_moments(post: Posterior, column: int) -> bool:
    parameters = post.clusters.parameters
    return all(
        key in parameters and np.isfinite(parameters[key].value[:, column]).all()
        for key in ("mean", "sd")
    )


def compute_moments(post: Posterior, column: int) -> tuple[Estimate, np.ndarray]:
    """Compute each cluster's mean, with its credible interval, and standard deviation.

    Without finite moments, use the median of the cluster's rows and half the width of their central
    68% interval.
    """
    if has_moments(post, column):
        mean, sd = (post.clusters.parameters[key] for key in ("mean", "sd"))
        return Estimate(*(part[:, column] for part in mean)), sd.value[:, column]
    rows = selection.sample_rows(post, selection.SCATTER_ROW_COUNT, 20)
    values, quantiles = get_values(post, rows, [column])[:, 0], []
    for cluster in range(len(post.clusters)):
        is_selected = (post.labels[rows] == cluster) & ~np.isnan(values)
        cluster_values = values[is_selected]
        quantiles.append(
            np.nanquantile(cluster_values if len(cluster_values) else values, [0.16, 0.5, 0.84])
        )
    low, median, high = np.transpose(quantiles)
    return Estimate(median, median, median), (high - low) / 2
