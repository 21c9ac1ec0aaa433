"""What each family costs: compared with StepMix, with missing values, and as sparse counts grow."""

import importlib.util
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpyro.distributions as dist
import scipy.sparse

import dpjax
from benchmarks.measure import Result, time_per_step
from benchmarks.reference.synthetic import simulate_gaussian_clusters
from dpjax import families

# On fewer rows a run takes more steps, or the noise of its set-up would hide them.
MIN_ROWS_FOR_BASE_STEPS = 8192
# A Custom family evaluates its density for every component and value, so it gets fewer rows.
CUSTOM_ROWS = 4096


def _generate_datasets(rows: int, columns: int, clusters: int) -> tuple[dict[str, Any], np.ndarray]:
    """Each family with rows that suit it, and the labels that all share."""
    (x, labels), rng = (
        simulate_gaussian_clusters(rows, columns, clusters, seed=0),
        np.random.default_rng(0),
    )
    binary = (x > 0).astype(float)
    levels = np.digitize(x, [-2, 0, 2]).astype(float)
    counts = rng.poisson(np.exp(1 + x / 3)).astype(float)
    student = families.Custom(dist.StudentT, df=4.0, loc=dist.Normal(0, 3), scale=dist.LogNormal())
    column_indices = tuple(range(columns))
    mixed: dict[Any, Any] = {
        column_indices: families.Gaussian(),
        tuple(columns + j for j in column_indices): families.Categorical(),
    }
    return {
        "Gaussian": (families.Gaussian(), x),
        "DiagonalGaussian": (families.DiagonalGaussian(), x),
        "GaussianLocation": (families.GaussianLocation(), x),
        "Bernoulli": (families.Bernoulli(), binary),
        "Categorical": (families.Categorical(), levels),
        "Poisson": (families.Poisson(), counts),
        "Multinomial": (families.Multinomial(), counts),
        "Custom Student-t": (student, x),
        "Columns": (families.Columns(mixed), np.hstack([x, levels, binary])),
    }, labels


def _time_iteration(family: Any, x: Any, clusters: int, steps: int) -> tuple[float, float]:
    """Milliseconds per VI iteration, and compile seconds."""

    def run_steps(count: int) -> None:
        method = dpjax.VI(clusters, moves=False, max_iter=count, tol=0)
        dpjax.fit(x, family=family, method=method, chains=1)

    seconds, compile_seconds = time_per_step(run_steps, 2, steps)
    return 1e3 * seconds, compile_seconds


def _time_sweep(family: Any, x: Any, labels: np.ndarray, steps: int) -> tuple[float, float]:
    """Milliseconds per slice sweep, and compile seconds."""

    def run_steps(count: int) -> None:
        dpjax.fit(
            x,
            family=family,
            method="slice",
            init=labels,
            chains=1,
            warmup=0,
            draws=8,
            thin=count // 8,
        )

    seconds, compile_seconds = time_per_step(run_steps, 8, steps // 8 * 8, 2)
    return 1e3 * seconds, compile_seconds


def _time_stepmix_iteration(x: np.ndarray, clusters: int, steps: int) -> float:
    """Milliseconds per EM iteration on the same model as ``Columns``."""
    peer = importlib.import_module("stepmix.stepmix").StepMix
    kinds = ("gaussian_full", "categorical", "binary")
    measurement = {kind: {"model": kind, "n_columns": x.shape[1] // 3} for kind in kinds}
    options = {"measurement": measurement, "abs_tol": 0, "progress_bar": 0, "random_state": 0}

    def run_steps(count: int) -> None:
        with warnings.catch_warnings(action="ignore"):
            peer(clusters, max_iter=count, **options).fit(x)

    return 1e3 * time_per_step(run_steps, 1, steps, 1)[0]


def _time_dense_families(
    rows: int, columns: int, clusters: int, steps: int, peer_steps: int
) -> Iterator[Result]:
    (datasets, labels), vi, sweep = _generate_datasets(rows, columns, clusters), {}, {}
    for name, (family, x) in datasets.items():
        is_custom = isinstance(family, families.Custom)
        x, count = (x[:CUSTOM_ROWS], steps // 2) if is_custom else (x, steps)
        shape = f"n {len(x):,}, d {columns}, K {clusters}"
        vi[name], compile_seconds = _time_iteration(family, x, clusters, count)
        result = Result(
            f"VI iteration, {name}, {shape}", vi[name], "ms", compile_seconds=compile_seconds
        )
        if name == "Columns" and importlib.util.find_spec("stepmix"):
            peer = _time_stepmix_iteration(x, clusters, peer_steps)
            result = result._replace(peer="StepMix", peer_value=peer)
        yield result
        sweep[name], compile_seconds = _time_sweep(family, x, labels[: len(x)], count)
        yield Result(
            f"Slice sweep, {name}, {shape}", sweep[name], "ms", compile_seconds=compile_seconds
        )

    family, x = datasets["Gaussian"]
    x = np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x)
    for step, complete, (elapsed, compile_seconds) in [
        ("VI iteration", vi["Gaussian"], _time_iteration(family, x, clusters, steps)),
        ("Slice sweep", sweep["Gaussian"], _time_sweep(family, x, labels, steps)),
    ]:
        description, quality = (
            f"{step}, 10% missing, {shape}",
            f"{elapsed / complete:.1f} times the cost",
        )
        yield Result(
            description, elapsed, "ms", "dpjax, complete", complete, compile_seconds, quality
        )


def _generate_documents(rows: int, columns: int, clusters: int, length: int) -> Any:
    """Words with Zipf's frequencies, in a different order for each cluster."""
    rng = np.random.default_rng(0)
    ranks = (columns ** rng.random((rows, length))).astype(int)
    words = (ranks + rng.integers(clusters, size=(rows, 1)) * (columns // clusters)) % columns
    indices = np.arange(rows).repeat(length), words.ravel()
    return scipy.sparse.csr_array((np.ones(words.size), indices), (rows, columns))


def run(
    shapes: list[list[int]],
    iterations: int,
    peer_iterations: int,
    documents: list[int],
    lengths: list[int],
) -> Iterator[Result]:
    for rows, columns, clusters in shapes:
        steps = iterations * max(MIN_ROWS_FOR_BASE_STEPS // rows, 1)
        yield from _time_dense_families(rows, columns, clusters, steps, peer_iterations)
    rows, columns, clusters = documents
    for length in lengths:
        x = _generate_documents(rows, columns, clusters, length)
        elapsed, compile_seconds = _time_iteration(None, x, clusters, iterations)
        description = (
            f"VI iteration, sparse {rows:,} × {columns:,}, K {clusters}, {x.nnz:,} non-zeros"
        )
        quality = f"{1e6 * elapsed / x.nnz:.1f} ns per non-zero"
        yield Result(description, elapsed, "ms", compile_seconds=compile_seconds, quality=quality)
