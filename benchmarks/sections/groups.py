"""The hierarchical Dirichlet process: against pooled and separate fits, and as a topic model."""

import importlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats

import dpjax
from benchmarks.measure import Result, run_in_new_process, time_call, time_warm_and_compilation
from dpjax.families import Categorical

FOLDS = 5
# A held-out document's weights are fitted under each of these concentrations; the best counts.
COMPLETION_ALPHAS, COMPLETION_ROUNDS = (1.0, 4.0, 16.0), 12
# The peer's time is that at which it first comes this near to its own best perplexity.
PERPLEXITY_TOLERANCE = 1.01


def simulate_groups(groups: int, rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Groups of ``rows`` rows, with weights from Dirichlet(1/3, …) over six unit Gaussians."""
    rng, angles = np.random.default_rng(seed), np.arange(6) * np.pi / 3
    centers = 5 * np.column_stack([np.cos(angles), np.sin(angles)])
    labels = np.concatenate([rng.choice(6, rows, p=w) for w in rng.dirichlet([1 / 3] * 6, groups)])
    return centers[labels] + rng.normal(size=(len(labels), 2)), np.repeat(np.arange(groups), rows)


def _compare_grouped_pooled_separate(
    name: str, x: Any, ids: Any, method: str, options: Any, must_be_best: bool
) -> Result:
    """The log density of rows 0, 5, 10, …, with the standard error of each difference."""
    is_held_out, options = (
        np.arange(len(x)) % FOLDS == 0,
        {"method": method, **options.get(method, {})},
    )
    seconds, posterior = time_call(dpjax.fit, x[~is_held_out], groups=ids[~is_held_out], **options)
    grouped, separate = (
        posterior.log_density(x[is_held_out], groups=ids[is_held_out]),
        np.empty(is_held_out.sum()),
    )
    pooled = dpjax.fit(x[~is_held_out], **options).log_density(x[is_held_out])
    for group in np.unique(ids[is_held_out]):
        separate_fit = dpjax.fit(x[~is_held_out & (ids == group)], **options)
        separate[ids[is_held_out] == group] = separate_fit.log_density(
            x[is_held_out & (ids == group)]
        )
    others = [
        f"{label} {other.mean():.3f} (± {scipy.stats.sem(grouped - other, ddof=0):.3f})"
        for label, other in [("pooled", pooled), ("separate", separate)]
    ]
    quality = f"density {grouped.mean():.3f}; {'; '.join(others)}; converged: {posterior.converged}"
    failed = must_be_best and grouped.mean() <= max(pooled.mean(), separate.mean())
    return Result(
        f"{name}, {method}, with compilation", seconds, "s", quality=quality, failed=bool(failed)
    )


class Corpus:
    """Documents 0, 5, 10, … are held out; half of each one's words predict the other half."""

    def __init__(self, directory: Path) -> None:
        counts = scipy.sparse.load_npz(directory / "reuters_counts.npz").tocoo()
        tokens = np.repeat([counts.row, counts.col], counts.data.astype(int), axis=1)
        tokens = np.random.default_rng(0).permutation(tokens, axis=1)
        order = np.argsort(tokens[0], kind="stable")
        tokens = tokens[:, order].astype(np.int64)
        is_held_out, self.vocabulary = tokens[0] % FOLDS == 0, counts.shape[1]
        self.documents, self.words = tokens[:, ~is_held_out]
        self.shown, self.hidden = tokens[:, is_held_out][:, ::2], tokens[:, is_held_out][:, 1::2]

    def compute_perplexity(self, topics: np.ndarray, eta: float) -> float:
        """From a topic for each training word, and the words' Dirichlet concentration.

        A topic's shared weight is in proportion to the documents that use it.
        """
        topics = np.unique(topics, return_inverse=True)[1]
        count = topics.max() + 1
        probabilities = (
            np.bincount(self.words * count + topics, minlength=self.vocabulary * count) + eta
        )
        probabilities = probabilities.reshape(-1, count) / probabilities.reshape(-1, count).sum(0)
        shared = np.bincount(np.unique(self.documents * count + topics) % count)
        (documents, words), log_likelihoods = self.shown, []
        member = scipy.sparse.csr_array((np.ones(len(words)), (documents, np.arange(len(words)))))
        for alpha in COMPLETION_ALPHAS:
            shapes, likelihood = alpha * shared / shared.sum(), probabilities[words]
            responsibilities = np.zeros_like(likelihood)
            for _ in range(COMPLETION_ROUNDS):
                responsibilities = likelihood * (
                    shapes
                    + np.maximum((member @ responsibilities)[documents] - responsibilities, 0)
                )
                responsibilities /= responsibilities.sum(1, keepdims=True)
            weights = shapes + member @ responsibilities
            weights /= weights.sum(1, keepdims=True)
            products = weights[self.hidden[0]] * probabilities[self.hidden[1]]
            log_likelihoods.append(np.log(products.sum(1)).mean())
        return float(np.exp(-max(log_likelihoods)))


def _run_tomotopy(
    corpus: Corpus, settings: list[Any], checkpoints: list[int]
) -> tuple[float, float]:
    """Its best perplexity under any setting, and the least time in which any came near that."""
    history = []
    for setting in settings:
        model = importlib.import_module("tomotopy").HDPModel(seed=0, **setting)
        for document in np.unique(corpus.documents):
            model.add_doc(list(map(str, corpus.words[corpus.documents == document])))
        seconds = 0.0
        for iterations in np.diff(checkpoints, prepend=0):
            seconds += time_call(model.train, int(iterations), workers=1)[0]
            topics = np.concatenate([document.topics for document in model.docs])
            history.append((corpus.compute_perplexity(topics, setting["eta"]), seconds))
    best = min(history)[0]
    return best, min(
        seconds for perplexity, seconds in history if perplexity <= PERPLEXITY_TOLERANCE * best
    )


def _fit_topics(corpus: Corpus, eta: float, options: dict[str, Any]) -> tuple[float, float, Any]:
    """The time once compiled, the compilation, and a topic for each word."""
    words = pd.DataFrame({"word": pd.Categorical(corpus.words, np.arange(corpus.vocabulary))})

    def fit() -> np.ndarray:
        posterior = dpjax.fit(words, groups=corpus.documents, family=Categorical(eta), **options)
        return posterior._representation.partitions[0, -1]

    return time_warm_and_compilation(fit, 1)


def run(
    directory: Path,
    methods: list[str],
    real_methods: list[str],
    options: dict[str, Any],
    simulated: list[int],
    eta: float,
    topics: list[dict[str, Any]],
    peer_settings: list[dict[str, Any]],
    peer_checkpoints: list[int],
) -> Iterator[Result]:
    births = pd.read_csv(directory / "cpp.csv")
    values, hospitals = births[["gest", "dde", "weight"]].to_numpy(), births["hosp"].to_numpy()
    for method in methods:
        name = "{} simulated groups of {} rows".format(*simulated)
        yield _compare_grouped_pooled_separate(
            name, *simulate_groups(*simulated), method, options, True
        )
    for method in real_methods:
        yield _compare_grouped_pooled_separate(
            "cpp, by hospital", values, hospitals, method, options, False
        )

    corpus, best, peer_seconds = Corpus(directory), None, None
    if find_spec("tomotopy"):
        best, peer_seconds = run_in_new_process(
            _run_tomotopy, corpus, peer_settings, peer_checkpoints, cores=1
        )
    for setting in topics:
        options = {key: dpjax.VI(**x) if key == "method" else x for key, x in setting.items()}
        seconds, compile_seconds, labels = run_in_new_process(
            _fit_topics, corpus, eta, options, cores=1
        )
        perplexity = corpus.compute_perplexity(labels, eta)
        quality = f"perplexity {perplexity:,.0f} with {len(np.unique(labels))} topics; "
        quality += f"tomotopy's best {best:,.0f}" if best else "tomotopy is not installed"
        # Time is compared only where the quality is reached.
        peer = ("tomotopy HDPModel", peer_seconds) if best and perplexity <= best else ("", None)
        yield Result(
            f"reuters_counts, {setting}, one core", seconds, "s", *peer, compile_seconds, quality
        )
