"""Checks of a device's results: against enumeration, against the CPU, and against a second run."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import dpjax
from benchmarks.measure import Result
from benchmarks.reference import patterns
from benchmarks.reference.known_cases import ALL_CASES, Z_LIMIT, compute_worst_error
from benchmarks.reference.synthetic import simulate_gaussian_clusters

# Ascent stops at a gain of 1e-5 nats per row, so two runs can end a few such gains apart.
ELBO_TOLERANCE_PER_ROW = 1e-4


def check_enumeration(method: str, case: str) -> Iterator[Result]:
    """Compare a sampler with the enumerated posterior of ``case``, and with a second run."""
    x, options = ALL_CASES[case].x, ALL_CASES[case].options
    draws = 150 if method == "nuts" else 500
    options |= dict(method=method, chains=128, warmup=draws // 2, draws=draws)
    first, second = (dpjax.fit(x, init=np.zeros(x.shape[0]), **options) for _ in range(2))
    error = compute_worst_error(case, first.draws.partitions, traces=first.traces)
    repeats = np.array_equal(first.draws.partitions, second.draws.partitions)
    yield _report_check(f"Enumeration: {method}, {case}", error, Z_LIMIT, repeats)


def check_against_cpu(workload: str, method: str) -> Iterator[Result]:
    """Compare one entry point's result with the CPU's, and with a second run.

    Variational fits are compared by their ELBO, and samplers by their chains' mean log-likelihood.
    """
    name, device = f"Against the CPU: {workload}, {method}", jax.devices()[0]
    (first, row_count), (second, _) = (_fit_workload(workload, method, device, 0) for _ in range(2))
    is_variational = first.elbo is not None
    reference, _ = _fit_workload(workload, method, "cpu", seed=0 if is_variational else 1)
    if is_variational:
        error = abs(first.elbo[-1] - reference.elbo[-1]) / row_count
        repeats = np.array_equal(first.elbo, second.elbo)
        yield _report_check(name, error, ELBO_TOLERANCE_PER_ROW, repeats, "nats per row")
        return
    means = np.array([result.traces["log_likelihood"].mean(1) for result in (first, reference)])
    error = abs(means[0].mean() - means[1].mean()) / np.sqrt(means.var(1, ddof=1).mean() * 2)
    repeats = np.array_equal(first.traces["log_likelihood"], second.traces["log_likelihood"])
    yield _report_check(name, error * np.sqrt(means.shape[1]), Z_LIMIT, repeats)


def check_precision(distance: float) -> Iterator[Result]:
    """Check the widths of unit clusters at 0, 12 and ``distance``.

    At a distance of 60 the rows stay in float32, where a reduced-precision product would show.
    """
    x = np.random.default_rng(0).normal(size=(3, 4000)) + np.array([[0], [12], [distance]])
    widths = dpjax.fit(x.ravel(), method="vi", chains=1).clusters.parameters["sd"].value[:, 0]
    error = abs(widths - x.std(1).mean()).max() * np.sqrt(2 * 4000) if len(widths) == 3 else np.inf
    yield _report_check(f"Widths of unit clusters at 0, 12 and {distance:,.0f}", error, Z_LIMIT)


def _report_check(
    name: str,
    error: float,
    limit: float,
    repeats: bool | None = None,
    unit: str = "standard errors",
) -> Result:
    remarks = {None: "", True: "a seeded run repeats", False: "a seeded run does not repeat"}
    failed = not error < limit or repeats is False
    return Result(name, float(error), unit, quality=remarks[repeats], failed=failed)


def _fit_workload(workload: str, method: str, device: Any, seed: int) -> tuple[Any, int]:
    """Fit a workload; return the result and its row count."""
    options: dict[str, Any] = dict(method=method, device=device, seed=seed)
    if method == "slice":
        options |= dict(chains=32, warmup=100, draws=100)
    x, labels = simulate_gaussian_clusters(300 if method == "slice" else 20_000, 6, 4, seed=0)
    match workload:
        case "missing values":
            x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
        case "mixed columns":
            counts = np.random.default_rng(0).poisson(1 + 3 * labels)
            x = np.column_stack([x, labels % 2, counts])
            options["family"] = dpjax.families.Columns({7: dpjax.families.Poisson()})
        case "groups":
            options["groups"] = np.arange(len(x)) % 5
        case "fit_many":
            return dpjax.fit_many([x[:300], x[:280]], **options)[0], 300
        case "fit_features":
            return dpjax.fit_features(patterns.generate_images(200, seed=0)[0], **options), 200
        case "streaming":
            with tempfile.TemporaryDirectory() as directory:
                np.save(path := Path(directory) / "rows.npy", x)
                return dpjax.fit(dpjax.stream_file(path, sample_rows=8192), **options), len(x)
        case _ if workload != "Gaussian":
            raise ValueError(f"Unknown workload {workload!r}.")
    return dpjax.fit(x, **options), len(x)
