"""``FeaturePosterior``: the result of ``fit_features``."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from dpjax._utils.text import escape_control_characters, format_count, format_names, format_percent
from dpjax.data import conversion
from dpjax.data.scaling import Scaling
from dpjax.data.table import split_row_range
from dpjax.diagnostics.convergence import Diagnostics
from dpjax.errors import InputError
from dpjax.latent_features.coordinate_ascent import RowSubsample
from dpjax.posterior import datatree
from dpjax.posterior.base import BaseResult
from dpjax.posterior.summary import MAX_SHOWN_CLUSTERS, Summary, SummaryBlocks
from dpjax.posterior.summary_builder import summarize_run
from dpjax.posterior.types import TableLike
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.threads import find_device, use_engine_settings
from dpjax.storage.netcdf import Group

SCALAR_TRACE_NAMES = ("num_features", "noise", "feature_scale", "alpha")
MAX_SHOWN_VALUES = 3
LOW_NOISE_MESSAGE = (
    "The noise is below 0.1% of the data's scale, so its estimate is imprecise. Unless the rows "
    "are nearly noise-free, check for extreme values, such as a missing-value code of 99999999."
)


def check_complete(values: np.ndarray, names: tuple[str, ...]) -> None:
    """Check that ``values`` has no missing values.

    Parameters
    ----------
    values : numpy.ndarray of shape (row_count, column_count)
        The rows.
    names : tuple[str, ...]
        The column names, for the error message.

    Raises
    ------
    InputError
        If a value is NaN.
    """
    for batch in split_row_range(*values.shape):
        if len(missing := np.argwhere(np.isnan(values[batch]))):
            raise InputError(
                f"The value in column {names[missing[0, 1]]!r}, data row "
                f"{batch.start + missing[0, 0]} (counting from 0) is missing. Latent features "
                "require complete rows: impute the values or drop the rows."
            )


@dataclass(eq=False, repr=False)
class FeaturePosterior(BaseResult):
    """A fitted latent feature model, as returned by ``dpjax.fit_features``.

    The rows are approximately ``offset + assignments @ features``, in the data's units.

    Attributes
    ----------
    method : str
        Name of the inference method.
    features : numpy.ndarray of shape (feature_count, column_count)
        The feature values, in order of decreasing frequency.
    offset : numpy.ndarray of shape (column_count,)
        The expected value of a row that has no feature.
    probabilities : numpy.ndarray of shape (row_count, feature_count)
        The probability that each row has each feature.
    presence : numpy.ndarray of shape (feature_count,)
        The fraction of MCMC draws that contain each feature; 1 for VI.
    traces : dict[str, numpy.ndarray]
        Quantities invariant to the order of the features, each of shape (chain_count, draw_count).
    diagnostics : Diagnostics
        Convergence statistics, and a message for each failed check.
    elbo : numpy.ndarray or None
        The ELBO after each accepted move on all rows; None for MCMC.
    provenance : dict or None
        Settings, input files and versions of a result that the ``dpjax`` command produced.
    """

    method: str
    features: np.ndarray
    offset: np.ndarray
    probabilities: np.ndarray
    presence: np.ndarray
    traces: dict[str, np.ndarray]
    diagnostics: Diagnostics
    elbo: np.ndarray | None
    _scaling: Scaling
    _has_column_names: bool
    provenance: dict[str, Any] | None = None

    @cached_property
    def assignments(self) -> np.ndarray:
        """Whether ``probabilities`` exceeds 0.5, as integers: (row_count, feature_count)."""
        return (self.probabilities > 0.5).astype(int)

    @property
    def columns(self) -> tuple[str, ...]:
        """The column names. Those of an array are its column indices, as strings."""
        return self._scaling.names

    @property
    def num_features(self) -> np.ndarray:
        """The number of features in each draw, of shape (chain_count, draw_count).

        It includes transient features of one or two rows, so it often exceeds ``len(features)``.
        """
        return self.traces["num_features"]

    @property
    def noise(self) -> np.ndarray:
        """Draws of the noise standard deviation, of shape (chain_count, draw_count)."""
        return self.traces["noise"]

    @property
    def feature_scale(self) -> np.ndarray:
        """Draws of the feature values' prior standard deviation: (chain_count, draw_count)."""
        return self.traces["feature_scale"]

    @property
    def alpha(self) -> np.ndarray:
        """Draws of the Indian buffet process concentration, of shape (chain_count, draw_count)."""
        return self.traces["alpha"]

    def predict_proba(self, x: TableLike, *, device: str | jax.Device | None = None) -> np.ndarray:
        """Compute the probability that each new row has each feature.

        The probabilities are mean-field estimates, with the features, their frequencies and the
        noise fixed at their point estimates.

        Parameters
        ----------
        x : array_like, DataFrame or path
            Complete rows with the fitted columns.
        device : str or jax.Device, optional
            The device to compute on.

        Returns
        -------
        numpy.ndarray of shape (row_count, feature_count)
            The probabilities.

        Raises
        ------
        InputError
            If ``x`` has missing values or lacks a fitted column.
        """
        scaling, device = self._scaling, find_device(device)
        new_rows = conversion.convert_new_rows(x, scaling, self._has_column_names)
        check_complete(new_rows, scaling.names)
        values = np.vstack([self.offset, self.features])[:, scaling.column_indices]
        values[0] -= scaling.center
        frequencies = self.probabilities.sum(0) / (len(self.probabilities) + 1)
        precision = np.mean((scaling.scale[0] / self.noise) ** 2)
        with use_engine_settings(device):
            rows = RowSubsample(Dataset(new_rows, scaling, device), len(new_rows))
            return rows.infer_assignments(values / scaling.scale, precision, frequencies).T

    def predict(self, x: TableLike, *, device: str | jax.Device | None = None) -> np.ndarray:
        """Predict the features of new rows.

        Parameters
        ----------
        x : array_like, DataFrame or path
            Complete rows with the fitted columns.
        device : str or jax.Device, optional
            The device to compute on.

        Returns
        -------
        numpy.ndarray of shape (row_count, feature_count)
            1 where ``predict_proba`` exceeds 0.5, and 0 elsewhere.

        Raises
        ------
        InputError
            If ``x`` has missing values or lacks a fitted column.
        """
        return (self.predict_proba(x, device=device) > 0.5).astype(int)

    def summary(self) -> "FeatureSummary":
        """Summarize the features and the diagnostics.

        Returns
        -------
        FeatureSummary
            A JSON-serializable dictionary that prints as a report.
        """

        def summarize_trace(draws: np.ndarray) -> dict[str, float]:
            lower, upper = np.quantile(draws, [0.05, 0.95], method="inverted_cdf").tolist()
            return {"value": float(draws.mean()), "lower": lower, "upper": upper}

        per_feature = zip(self.assignments.sum(0), self.presence, self.features, strict=True)
        return FeatureSummary(
            method=self.method,
            rows=len(self.probabilities),
            columns=list(self.columns),
            left_out=self._scaling.excluded_columns,
            converged=self.converged,
            problems=list(self.diagnostics.problems),
            **{name: summarize_trace(self.traces[name]) for name in SCALAR_TRACE_NAMES},
            spread=float(self._scaling.scale[0]),
            offset=self.offset.tolist(),
            features=[
                {
                    "feature": k,
                    "rows": int(row_count),
                    "presence": float(presence),
                    "values": values.tolist(),
                }
                for k, (row_count, presence, values) in enumerate(per_feature)
            ],
            **summarize_run(self.elbo, self.diagnostics, len(self.noise)),
        )

    def _build_arviz_groups(self) -> dict[str, Group]:
        variables: Group = {
            "column": (("column",), datatree.encode_names(self.columns)),
            "offset": (("column",), self.offset),
        }
        # netCDF treats a dimension of length 0 as unlimited.
        if len(self.features):
            variables["values"] = ("feature", "column"), self.features
            variables["probabilities"] = ("row", "feature"), self.probabilities
        return datatree.build_trace_groups(self.traces) | {"features": variables}


class FeatureSummary(Summary):
    """The summary of a latent feature model, with ``features`` in place of ``clusters``."""

    def _format_heading(self) -> SummaryBlocks:
        names = ("Features per draw", "Noise", "Feature scale", "Alpha")
        return [
            f"{format_count(len(self['features']), 'feature')} in "
            f"{format_count(self['rows'], 'row')} of "
            f"{format_count(len(self['columns']), 'column')}, by {self['method']}",
            *(
                "{}: {value:.4g} (90%: {lower:.4g} to {upper:.4g})".format(name, **self[key])
                for name, key in zip(names, SCALAR_TRACE_NAMES, strict=True)
            ),
            *[f"Constant columns, included in the offset: {format_names(self['left_out'], 6)}"]
            * bool(self["left_out"]),
            *[LOW_NOISE_MESSAGE] * (self["noise"]["value"] < 1e-3 * self["spread"]),
        ]

    def _format_table(self, terminal: bool) -> SummaryBlocks:
        table = [["feature", "rows", "presence", "largest values"]]
        for feature in self["features"][:MAX_SHOWN_CLUSTERS]:
            values = feature["values"]
            largest = ", ".join(
                f"{escape_control_characters(self['columns'][j], 16)}: {values[j]:.3g}"
                for j in np.argsort(-np.abs(values))[:MAX_SHOWN_VALUES]
            )
            rows, presence = f"{feature['rows']:,}", format_percent(feature["presence"])
            table.append([str(feature["feature"]), rows, presence, largest])
        if (omitted_count := len(self["features"]) - MAX_SHOWN_CLUSTERS) > 0:
            return [table, f"({format_count(omitted_count, 'more feature')} not shown)"]
        return (
            [table]
            if self["features"]
            else ["No features were found: the model is an offset plus noise."]
        )
