"""Default fits to real tables as they were published: mixed, with missing values, or sparse."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.impute import IterativeImputer

import dpjax
from benchmarks.measure import Result, time_call
from dpjax.families import Multinomial

FOLDS = 5
MAX_CLUSTERS = 10
# Each file's column of labels, and the share of rows that must be in their cluster's majority.
LABELED = {"penguins": ("species", 0.95), "house_votes": ("Class", 0.90)}
MEASUREMENTS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
ONE_CLUSTER = dpjax.VI(truncation=1, moves=False)


def _create_result(
    name: str, method: str, seconds: float, quality: str, target_met: bool
) -> Result:
    description = f"{name}, {method}, with compilation"
    return Result(description, seconds, "s", quality=quality, failed=not target_met)


def _measure_purity(directory: Path, name: str, method: str) -> Result:
    frame, (label, min_purity) = pd.read_csv(directory / f"{name}.csv"), LABELED[name]
    seconds, posterior = time_call(dpjax.fit, frame.drop(columns=label), method=method)
    majorities = pd.crosstab(posterior.labels, frame[label]).max(axis=1)
    clusters, purity = len(majorities), majorities.sum() / len(frame)
    quality = f"{clusters} clusters; {purity:.1%} pure; converged: {posterior.converged}"
    return _create_result(
        name, method, seconds, quality, clusters <= MAX_CLUSTERS and purity >= min_purity
    )


def _measure_regression(directory: Path, name: str, method: str) -> Result:
    """90% intervals of acceleration given time, each from the folds that lack its row."""
    frame, seconds = pd.read_csv(directory / "mcycle.csv"), 0.0
    lower, upper = np.empty((2, len(frame)))
    for fold in range(FOLDS):
        is_held_out = np.arange(len(frame)) % FOLDS == fold
        elapsed, posterior = time_call(dpjax.fit, frame[~is_held_out], method=method)
        lower[is_held_out], upper[is_held_out] = posterior.conditional(
            frame[is_held_out], "accel"
        ).interval(0.9)
        seconds += elapsed
    covered = frame["accel"].between(lower, upper).mean()
    # Before the impact the noise is less than a tenth of what it is after it.
    quiet, loud = (
        np.median((upper - lower)[frame["times"].between(*t)]) for t in [(0, 14), (20, 40)]
    )
    quality = f"{covered:.1%} covered; {quiet:.0f} g wide to 14 ms, {loud:.0f} g from 20 to 40 ms"
    return _create_result(
        name, method, seconds, quality, 0.85 <= covered <= 0.95 and quiet < loud / 2
    )


def _measure_imputation(directory: Path, name: str, method: str) -> Result:
    """Both see the same columns; the peer has its categories as indicators."""
    frame = pd.read_csv(directory / "penguins.csv").drop(columns="species")
    true_labels = frame[MEASUREMENTS]
    hidden = np.random.default_rng(0).random(true_labels.shape) < 0.2
    frame[MEASUREMENTS] = true_labels.mask(hidden)

    def error(filled: pd.DataFrame) -> float:
        return (
            np.nanmean(
                ((filled[MEASUREMENTS] - true_labels) / true_labels.std()).to_numpy()[hidden] ** 2
            )
            ** 0.5
        )

    seconds, posterior = time_call(dpjax.fit, frame, method=method)
    imputer = IterativeImputer(max_iter=100, random_state=0).set_output(transform="pandas")
    dpjax_value = error(posterior.impute(frame))
    peer = error(imputer.fit_transform(pd.get_dummies(frame, dtype=float)))
    quality = f"error {dpjax_value:.3f} standard deviations; IterativeImputer {peer:.3f}"
    return _create_result(name, method, seconds, quality, dpjax_value <= peer)


def _measure_held_out_density(name: str, method: str, x: Any, unit: str, **options: Any) -> Result:
    """The log density of rows 0, 5, 10, …, against that of one cluster."""
    is_held_out = np.arange(x.shape[0]) % FOLDS == 0
    count = x[is_held_out].sum() if unit == "word" else is_held_out.sum()
    seconds, posterior = time_call(dpjax.fit, x[~is_held_out], method=method, **options)
    single = dpjax.fit(x[~is_held_out], method=ONE_CLUSTER, chains=1, **options)
    dpjax_value, baseline = (
        fit.log_density(x[is_held_out]).sum() / count for fit in (posterior, single)
    )
    quality = (
        f"density {dpjax_value:.3f} per {unit}; "
        f"{len(posterior.clusters)} clusters; with one, {baseline:.3f}"
    )
    return _create_result(name, method, seconds, quality, dpjax_value > baseline)


def run(
    directory: Path,
    methods: list[str],
    large_methods: list[str],
    concentrations: list[float],
    every_diamond: int = 1,
) -> Iterator[Result]:
    checks = dict.fromkeys(LABELED, _measure_purity)
    checks |= {
        "mcycle, five folds": _measure_regression,
        "penguins, 20% hidden": _measure_imputation,
    }
    for method in methods:
        for name, check in checks.items():
            yield check(directory, name, method)
    words = scipy.sparse.load_npz(directory / "reuters_counts.npz").tocsr()
    diamonds = pd.read_parquet(directory / "diamonds.parquet")[::every_diamond]
    for method in large_methods:
        yield _measure_held_out_density("reuters_counts", method, words, "word")
        for value in concentrations:
            name, family = f"reuters_counts, concentration {value:g}", Multinomial(value)
            yield _measure_held_out_density(name, method, words, "word", family=family)
        yield _measure_held_out_density(
            f"diamonds, {len(diamonds):,} rows", method, diamonds, "row"
        )
