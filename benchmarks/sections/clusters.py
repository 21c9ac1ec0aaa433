"""Agreement of the hierarchy with reference labels, beside Genie, HDBSCAN and k-means.

``directory`` is a checkout of gagolews/clustering-data-v1. A set's score is the best adjusted Rand
index over its reference labelings, without the rows that a labeling marks as noise.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.metrics import adjusted_rand_score

import dpjax
from benchmarks.measure import Result, time_call

type Labeler = Callable[[int], np.ndarray]


def read_battery(
    directory: Path, max_rows: int
) -> Iterator[tuple[str, np.ndarray, list[np.ndarray]]]:
    """Yield the name, the rows and the reference labelings of each set of at most ``max_rows``."""
    if not (paths := sorted(directory.glob("*.data.gz"))):
        raise FileNotFoundError(f"{directory} has no .data.gz file.")
    for path in paths:
        name = path.name.removesuffix(".data.gz")
        references = [np.loadtxt(p, int) for p in sorted(directory.glob(f"{name}.labels*.gz"))]
        if len(references[0]) <= max_rows:
            yield f"{directory.name}/{name}", np.loadtxt(path), references


def score_labeler(labeler: Labeler, references: list[np.ndarray]) -> float:
    """Score ``labeler(cluster_count)``. Label 0 of a reference is noise."""
    return max(adjusted_rand_score(y[y > 0], labeler(int(y.max()))[y > 0]) for y in references)


def cut_labels(posterior: dpjax.Posterior, cluster_count: int) -> np.ndarray:
    """Label at ``cluster_count`` clusters, or at the components if they are fewer."""
    return posterior.cut(min(cluster_count, len(posterior.hierarchy) + 1)).labels


def score_peers(x: np.ndarray, references: list[np.ndarray]) -> dict[str, float]:
    """Score each peer under its default settings; NaN if it is not installed."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        density_labels = HDBSCAN().fit_predict(x)
    labelers: dict[str, Labeler] = {
        "HDBSCAN": lambda _: density_labels,
        "k-means": cache(lambda count: KMeans(count, n_init=10, random_state=0).fit_predict(x)),
    }
    try:
        from genieclust import Genie
    except ImportError:
        pass
    else:
        labelers["Genie"] = cache(lambda count: Genie(count).fit_predict(x))
    scores = {name: score_labeler(labeler, references) for name, labeler in labelers.items()}
    return {"Genie": np.nan} | scores


def score_dataset(x: np.ndarray, references: list[np.ndarray], method: str) -> dict[str, float]:
    """Fit ``x`` once, and score its levels and the peers."""
    start = time.perf_counter()
    posterior = dpjax.fit(x, method=method)
    component_labels = posterior.component_labels
    fit_seconds = time.perf_counter() - start
    hierarchy_seconds, labels = time_call(lambda: posterior.labels)
    return score_peers(x, references) | {
        "K given": score_labeler(partial(cut_labels, posterior), references),
        "K not given": score_labeler(lambda _: labels, references),
        "components": score_labeler(lambda _: component_labels, references),
        "fit": fit_seconds,
        "hierarchy": hierarchy_seconds,
    }


def format_scores(scores: dict[str, float]) -> str:
    names = ("K given", "Genie", "k-means", "K not given", "HDBSCAN", "components")
    return "; ".join(
        f"{name} {'skipped' if np.isnan(scores[name]) else format(scores[name], '.3f')}"
        for name in names
    )


def run(directory: Path, batteries: list[str], max_rows: int, method: str) -> Iterator[Result]:
    all_scores = []
    for battery in batteries:
        for name, x, references in read_battery(directory / battery, max_rows):
            all_scores.append(scores := score_dataset(x, references, method))
            yield Result(name, scores["K not given"], "ARI", quality=format_scores(scores))
    means = {key: float(np.mean([scores[key] for scores in all_scores])) for key in all_scores[0]}
    work = f"Mean of {len(all_scores)} sets"
    yield Result(work, means["K not given"], "ARI", quality=format_scores(means))
    yield Result(
        "The hierarchy's time, relative to the fits with compilation",
        100 * means["hierarchy"] / means["fit"],
        "%",
    )
