"""Projection of rows of any family onto the plane that best separates the clusters."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dpjax.data.table import is_sparse
from dpjax.plot import columns, scales, selection
from dpjax.posterior.result import Posterior
from dpjax.posterior.summary import select_top_indices

# Only the most discriminative columns and their most frequent categories are projected.
MAX_PROJECTED_COLUMNS, MAX_PROJECTED_CATEGORIES = 64, 8
# Without this lower bound, an indicator that is constant within clusters would dominate.
MIN_INDICATOR_SCALE = 0.25


class _Feature(NamedTuple):
    name: str
    values: np.ndarray  # (row_count,), with NaN for missing values
    centers: np.ndarray  # (cluster_count,)
    scale: float  # within-cluster standard deviation
    column: int | None = None  # column index, if the feature is an untransformed column


class Projection(NamedTuple):
    points: np.ndarray  # (2, row_count)
    centers: np.ndarray  # (cluster_count, 2)
    is_incomplete: np.ndarray  # (row_count,); missing values are set to the cluster center
    leading_features: list[str]  # name of the feature with the largest weight in each direction
    loadings: dict[int, np.ndarray] | None  # (2,) per column; None if a feature is nonlinear


def _generate_features(post: Posterior, rows: np.ndarray) -> Iterator[_Feature]:
    cluster_weights = post.clusters.size / post.clusters.size.sum()
    groups = columns.get_multinomial_groups(post)
    scalar_columns = np.setdiff1d(
        np.arange(len(post.columns)), [j for _, group in groups for j in group]
    )
    separation = selection.compute_separation(post)[scalar_columns]
    column_indices = scalar_columns[select_top_indices(separation, MAX_PROJECTED_COLUMNS)].tolist()
    for column in column_indices:
        name = columns.format_name(post, column)
        column_values = columns.get_values(post, rows, [column])[:, 0]
        if not (labels := columns.format_categories(post, column)):
            if not (value_scale := scales.select_scale(column_values)).is_linear:
                positions = value_scale.transform_values(column_values)
                centers = selection.compute_cluster_means(post, rows, positions)
                scale = np.nanstd(positions - centers[post.labels[rows]]) or 1.0
                yield _Feature(f"log {name}", positions, centers, scale)
                continue
            mean, sd = columns.compute_moments(post, column)
            yield _Feature(
                name, column_values, mean.value, np.sqrt(cluster_weights @ sd**2) or 1.0, column
            )
            continue
        codes = columns.select_frequent_categories(post, column, MAX_PROJECTED_CATEGORIES)
        for code in codes[-1:] if len(labels) == 2 else codes:
            probabilities = columns.get_category_probabilities(post, column)[:, code]
            indicators = np.where(np.isnan(column_values), np.nan, column_values == code)
            variances = probabilities * (1 - probabilities)
            scale = max(
                np.sqrt(cluster_weights @ variances),
                MIN_INDICATOR_SCALE,
            )
            yield _Feature(f"{name} = {labels[code]}", indicators, probabilities, scale)
    for model, group in groups:
        counts = post.data[rows] if is_sparse(post.data) else columns.get_values(post, rows, group)
        is_complete, embedding = ~np.isnan(counts.sum(1)), model.compute_embedding(counts.T)
        # The proportions of a row with a missing count are unknown.
        complete_labels = post.labels[rows][is_complete]
        cluster_sizes = np.bincount(complete_labels, minlength=len(cluster_weights))
        complete = embedding[:, is_complete]
        sums = np.array([np.bincount(complete_labels, x, len(cluster_weights)) for x in complete])
        centers = sums / np.maximum(cluster_sizes, 1)
        # The embedding dimensions have the same unit, so they share one scale.
        residuals = complete - centers[:, complete_labels]
        scale = np.sqrt((residuals**2).sum() / max(complete.size, 1))
        names = (
            [columns.format_name(post, j) for j in group] if len(embedding) == len(group) else None
        )
        for index, values in enumerate(np.where(is_complete, embedding, np.nan)):
            yield _Feature(names[index] if names else "", values, centers[index], scale or 1.0)


def project_rows(post: Posterior, rows: np.ndarray) -> Projection:
    """Project ``rows`` onto Fisher's first two linear discriminants, with ridge regularization.

    With fewer than three clusters, the directions of largest residual variance complete the plane.
    """
    features, labels = list(_generate_features(post, rows)), post.labels[rows]
    cluster_weights = post.clusters.size / post.clusters.size.sum()
    scale = np.array([feature.scale for feature in features])
    values = np.column_stack([feature.values for feature in features]) / scale
    centers = np.column_stack([feature.centers for feature in features]) / scale
    is_missing = np.isnan(values)
    values = np.where(is_missing, centers[labels], values)
    # Clipping limits the influence of outliers on both scatter matrices.
    residuals = np.clip(values - centers[labels], -5, 5)
    offsets = np.clip(centers - centers[0], -30, 30)
    offsets -= cluster_weights @ offsets
    within = residuals.T @ residuals / len(rows)
    whitener = np.linalg.inv(np.linalg.cholesky(within + 0.2 * np.eye(len(features))))
    between = offsets.T * cluster_weights @ offsets + 1e-3 * within
    directions = (
        whitener.T @ np.linalg.eigh(whitener @ between @ whitener.T)[1][:, [-1, -2 % len(features)]]
    )
    leading_indices = abs(directions).argmax(0)
    directions *= np.sign(directions[leading_indices, [0, 1]])
    weights = zip(features, directions / scale[:, None], strict=True)
    loadings = {feature.column: pair for feature, pair in weights if feature.column is not None}
    return Projection(
        ((values - np.median(values, 0)) @ directions).T,
        (centers - np.median(values, 0)) @ directions,
        is_missing.any(1),
        [features[index].name for index in leading_indices],
        loadings if len(loadings) == len(features) else None,
    )
