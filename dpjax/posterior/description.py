"""``Posterior.describe``: what distinguishes each cluster from the whole table.

Columns are summed for each leaf of the hierarchy, so that any level follows without the rows.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from dpjax._utils.text import format_number, format_percent
from dpjax.data.table import get_column_names, is_frame, is_series, load_data, select_columns
from dpjax.errors import InputError
from dpjax.posterior.types import Matrix, TableLike

if TYPE_CHECKING:
    import pandas as pd

MAX_CATEGORIES, SPARSE_COLUMNS_PER_LEAF, MAX_SPARSE_LEAVES = 20, 5, 40
# Effects are computed from values clipped at these quantiles, estimated from a bounded sample.
CLIP_QUANTILES, MAX_QUANTILE_ROWS = (0.01, 0.99), 100_000
# A description names up to this many fitted columns, and one other, whose effect is this large.
MAX_DESCRIBED_COLUMNS, MIN_EFFECT = 3, 0.3
OVERALL_ROW = "all"


class FeatureTotals(NamedTuple):
    """Sums of one numeric column, or of the indicator of one category, in each group of rows.

    Attributes
    ----------
    column : str
        The name of the column.
    category : str or None
        The category, or None for a numeric column.
    scale : float or None
        The standard deviation of the clipped values, or None if all values are 0 or 1.
    sums : numpy.ndarray of shape (3, group_count)
        The weight of the observed values, their sum, and the sum of the clipped values.
    """

    column: str
    category: str | None
    scale: float | None
    sums: np.ndarray

    @property
    def name(self) -> str:
        return self.column if self.category is None else f"{self.column} = {self.category}"

    @property
    def label(self) -> str:
        """The name in text, where the index of an unnamed column would read as a value."""
        return f"column {self.name}" if self.column.isdigit() else self.name

    def format_mean(self, mean: float) -> str:
        if np.isnan(mean):
            return ""
        return format_percent(mean) if self.scale is None else format_number(mean)


class RowGroups(NamedTuple):
    """The leaf and the weight of each row."""

    leaves: np.ndarray
    leaf_count: int
    weights: np.ndarray | None

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        weighted = values if self.weights is None else values * self.weights
        return np.bincount(self.leaves, weighted, self.leaf_count)


def _sum_numeric_column(name: str, values: np.ndarray, groups: RowGroups) -> FeatureTotals:
    is_observed = np.isfinite(values)
    sample = values[is_observed]
    is_binary = bool(((sample == 0) | (sample == 1)).all())
    sample, values = (
        sample[:: len(sample) // MAX_QUANTILE_ROWS + 1],
        np.where(is_observed, values, 0),
    )
    low, high = np.quantile(sample, CLIP_QUANTILES) if len(sample) else (0, 0)
    low, high = (low, high) if low < high and not is_binary else (-np.inf, np.inf)
    clipped = np.where(is_observed, values.clip(low, high), 0)
    sums = np.array([groups.sum_values(x) for x in (is_observed, values, clipped)])
    return FeatureTotals(
        name, None, None if is_binary else float(sample.clip(low, high).std()), sums
    )


def _sum_categorical_column(
    name: str, codes: np.ndarray, categories: tuple[Any, ...], groups: RowGroups
) -> Iterator[FeatureTotals]:
    """Sum the indicators of the most frequent categories. A negative code is a missing value."""
    counts, frequencies = groups.sum_values(codes >= 0), np.bincount(codes[codes >= 0])
    frequent_codes = np.argsort(-frequencies, kind="stable")[:MAX_CATEGORIES]
    for code in np.sort(frequent_codes[frequencies[frequent_codes] > 0]):
        totals = groups.sum_values(codes == code)
        yield FeatureTotals(name, str(categories[code]), None, np.array([counts, totals, totals]))


def _select_sparse_columns(values: sparse.csr_array, groups: RowGroups) -> np.ndarray:
    """Select the columns whose counts most exceed their expectations in the largest leaves."""
    leaves = range(min(groups.leaf_count, MAX_SPARSE_LEAVES))
    totals = np.array([(groups.leaves == leaf).astype(float) @ values for leaf in leaves])
    expected = totals.sum(1, keepdims=True) * totals.sum(0) / totals.sum()
    deviations: np.ndarray = np.sqrt(expected + 1)
    residuals: np.ndarray = (totals - expected) / deviations
    scores = residuals if len(leaves) > 1 else totals
    return np.unique(np.argsort(-scores, axis=1)[:, :SPARSE_COLUMNS_PER_LEAF])


def sum_fitted_columns(
    values: Matrix,
    names: tuple[str, ...],
    categories: Mapping[str, tuple[Any, ...]],
    groups: RowGroups,
) -> list[FeatureTotals]:
    """Sum ``Posterior.data`` in each leaf. Of sparse data, only distinctive columns are summed."""
    if not isinstance(values, np.ndarray):
        indices = _select_sparse_columns(values, groups)
        selected = values[:, indices].tocsc()
        return [
            _sum_numeric_column(names[index], selected[:, [position]].toarray()[:, 0], groups)
            for position, index in enumerate(indices)
        ]
    features: list[FeatureTotals] = []
    for name, column in zip(names, values.T, strict=True):
        if name in categories:
            codes = np.nan_to_num(column, nan=-1).astype(int)
            features += _sum_categorical_column(name, codes, categories[name], groups)
        else:
            features.append(_sum_numeric_column(name, column.astype(float), groups))
    return features


def sum_extra_columns(extra_columns: TableLike, groups: RowGroups) -> list[FeatureTotals]:
    """Validate ``describe``'s ``extra_columns``, and sum them in each leaf."""
    import pandas as pd

    if isinstance(extra_columns, str) or (
        isinstance(extra_columns, list | tuple)
        and len(extra_columns) != len(groups.leaves)
        and all(isinstance(name, str) for name in extra_columns)
    ):
        raise InputError(
            f"extra_columns={extra_columns!r} gives names, but a result stores only the fitted "
            "columns. Pass the columns themselves, such as frame[['outcome']]."
        )
    table: Any = extra_columns
    if is_series(table) or (isinstance(table, np.ndarray | list | tuple) and np.ndim(table) == 1):
        table = pd.Series(table).to_frame(getattr(table, "name", None) or "extra")
    frame = select_columns(table if is_frame(table) else load_data(table), None, [])
    if len(frame) != len(groups.leaves):
        raise InputError(
            f"extra_columns has {len(frame):,} rows, but the fit has {len(groups.leaves):,}. "
            "Pass one row for each fitted row, in the same order."
        )
    features: list[FeatureTotals] = []
    for name, (_, column) in zip(get_column_names(frame), frame.items(), strict=True):
        if pd.api.types.is_numeric_dtype(column := column.infer_objects()):
            values = column.to_numpy(float, na_value=np.nan)
            features.append(_sum_numeric_column(name, values, groups))
        else:
            codes, categories = column.astype("string").replace("", None).factorize(sort=True)
            features += _sum_categorical_column(name, codes, tuple(categories), groups)
    return features


class Description:
    """The means of features in each cluster and overall.

    Parameters
    ----------
    fitted, extra : list of FeatureTotals
        The sums of the fitted columns and of other columns, in each leaf.
    leaf_clusters, leaf_sizes : numpy.ndarray of shape (leaf_count,)
        The cluster and the row count of each leaf.

    Attributes
    ----------
    sizes : numpy.ndarray of shape (cluster_count + 1,)
        The row counts, with the whole table last.
    means : numpy.ndarray of shape (feature_count, cluster_count + 1)
        The means of the observed values, with the whole table last.
    effects : numpy.ndarray of shape (feature_count, cluster_count)
        The difference from the overall mean in standard deviations, or Cohen's h for a proportion.
    """

    def __init__(
        self,
        fitted: list[FeatureTotals],
        extra: list[FeatureTotals],
        leaf_clusters: np.ndarray,
        leaf_sizes: np.ndarray,
    ) -> None:
        self.features, self.fitted_count = [*fitted, *extra], len(fitted)
        is_member = leaf_clusters[:, None] == np.arange(leaf_clusters.max() + 1)
        membership = np.column_stack([is_member, np.ones(len(leaf_clusters), int)])
        self.sizes = leaf_sizes @ membership
        sums = np.array([feature.sums for feature in self.features]) @ membership
        scales = np.array([feature.scale for feature in self.features], float)[:, None]
        with np.errstate(invalid="ignore", divide="ignore"):
            self.means, clipped = sums[:, 1] / sums[:, 0], sums[:, 2] / sums[:, 0]
            angles: np.ndarray = np.arccos(1 - 2 * clipped)
            standardized: np.ndarray = clipped / scales
            scores: np.ndarray = np.where(np.isnan(scales), angles, standardized)
            effects = np.nan_to_num(scores[:, :-1] - scores[:, -1:], posinf=0, neginf=0)
        # Outliers can move the printed mean to the other side of the overall mean.
        is_consistent = effects * (self.means[:, :-1] - self.means[:, -1:]) > 0
        self.effects = np.where(is_consistent, effects, 0)

    def _list_differences(self, cluster: int, indices: np.ndarray) -> list[str]:
        """Describe the features ``indices`` by decreasing effect, with one entry per column."""
        differences: dict[str, str] = {}
        for index in indices[np.argsort(-abs(self.effects[indices, cluster]), kind="stable")]:
            feature, effect = self.features[index], self.effects[index, cluster]
            if abs(effect) < MIN_EFFECT or len(differences) == MAX_DESCRIBED_COLUMNS:
                break
            if feature.category is not None and effect < 0:
                continue
            prefix = "" if feature.category is not None else "high " if effect > 0 else "low "
            own, overall = map(feature.format_mean, self.means[index, [cluster, -1]])
            differences.setdefault(feature.column, f"{prefix}{feature.label} ({own} vs {overall})")
        return list(differences.values())

    def describe_clusters(self) -> list[str]:
        """Write one line for each cluster, which compares its means with the overall means."""
        if self.effects.shape[1] == 1:
            return ["all rows"]
        fitted, extra = np.split(np.arange(len(self.features)), [self.fitted_count])
        return [
            ", ".join(self._list_differences(k, fitted) + self._list_differences(k, extra)[:1])
            or "near the overall mean in every column"
            for k in range(self.effects.shape[1])
        ]

    def list_extra_means(self) -> dict[str, list[float | None]]:
        """List the means of each extra feature for JSON, with the overall mean last."""
        means = np.ma.masked_invalid(self.means).tolist()
        pairs = list(zip(self.features, means, strict=True))[self.fitted_count :]
        return {feature.name: values for feature, values in pairs}

    def build_frame(self) -> "pd.DataFrame":
        """Build the result of ``Posterior.describe``."""
        import pandas as pd

        columns: dict[str, Any] = {
            "description": [*self.describe_clusters(), ""],
            "rows": self.sizes,
            "fraction": self.sizes / self.sizes[-1],
        }
        for feature, means in zip(self.features, self.means, strict=True):
            name = feature.name
            while name in columns:
                name += " (mean)"
            columns[name] = means
        index = pd.Index([*range(len(self.sizes) - 1), OVERALL_ROW], name="cluster")
        return pd.DataFrame(columns, index)
