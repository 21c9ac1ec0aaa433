"""Selection of the rows, columns and value range that a chart shows."""

import numpy as np

from dpjax._utils.text import format_names
from dpjax.errors import InputError
from dpjax.plot.chart_model import Limits, compute_padded_limits
from dpjax.posterior import summary
from dpjax.posterior.result import Posterior
from dpjax.posterior.streamed import RetainedRowPosterior

SCATTER_ROW_COUNT, MAX_LABELED_CLUSTERS = 4000, 24
# An uncommon seed: reusing the random stream that generated the labels of simulated data would
# select rows from only one cluster.
SAMPLE_SEED = 0x9E3779B97F4A7C15


def find_column_index(post: Posterior, column: str | int) -> int:
    """Resolve a column name, or validate an index in ``post.columns``."""
    if isinstance(column, int | np.integer) and 0 <= column < len(post.columns):
        return int(column)
    if column not in post.columns:
        raise InputError(
            f"There is no column {column!r}. The fit has: {format_names(post.columns)}."
        )
    return post.columns.index(column)


def sample_rows(post: Posterior, row_count: int, min_per_cluster: int = 0) -> np.ndarray:
    """Sample about ``row_count`` row indices uniformly, but oversample small clusters."""
    if isinstance(post, RetainedRowPosterior):
        return post.select_plot_rows(row_count, min_per_cluster)
    labels, rng = post.labels, np.random.default_rng(SAMPLE_SEED)
    if len(labels) <= row_count:
        return np.arange(len(labels))
    cluster_sizes = post.clusters.size
    inclusion_probabilities = np.maximum(
        row_count / len(labels),
        min(min_per_cluster, row_count / len(cluster_sizes)) / cluster_sizes,
    )
    return np.flatnonzero(rng.random(len(labels)) < inclusion_probabilities[labels])


def compute_cluster_means(post: Posterior, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Average the observed ``values`` of ``rows`` in each cluster, or overall if it has none."""
    is_observed, cluster_count = ~np.isnan(values), len(post.clusters)
    labels, values = post.labels[rows][is_observed], values[is_observed]
    counts = np.bincount(labels, minlength=cluster_count)
    means = np.bincount(labels, values, cluster_count) / counts.clip(min=1)
    return np.where(counts > 0, means, values.mean())


def compute_separation(post: Posterior) -> np.ndarray:
    return summary.compute_separation(post.clusters, post._representation.data.scaling)


def select_discriminative_columns(post: Posterior, max_count: int) -> list[int]:
    """Select the columns that separate the clusters most, in their original order."""
    scores = compute_separation(post)
    if len(post.clusters) == 1 and "probabilities" in post.clusters.parameters:
        # Separation is uninformative for a single cluster, so rank the columns by frequency.
        scores = post.clusters.parameters["probabilities"].value[0]
    return summary.select_top_indices(scores, max_count)


def compute_robust_limits(values: np.ndarray) -> Limits:
    """Compute axis limits for ``values`` that exclude extreme outliers."""
    if not len(values := values[~np.isnan(values)]):
        return 0.0, 1.0
    low, high = np.quantile(values, [0.01, 0.99], method="nearest")
    low, high = (low, high) if len(values) > 50 and high > low else (values.min(), values.max())
    return compute_padded_limits(values[abs(values - (low + high) / 2) <= 2 * (high - low)])
