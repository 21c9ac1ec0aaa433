"""Accuracy on flow cytometry data from a few labels per gate, compared with LDA."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import dpjax
from benchmarks.measure import Result, time_call


def run(directory: Path, labels_per_class: int, seeds: list[int]) -> Iterator[Result]:
    frame = pd.read_parquet(directory / "hipc_cytometry.parquet")
    x, gates = frame.drop(columns="label").to_numpy(float), frame["label"].to_numpy(int)
    for seed in seeds:
        rng, known_labels = np.random.default_rng(seed), np.full(len(x), -1)
        for gate in np.unique(gates):
            known_labels[rng.choice(np.flatnonzero(gates == gate), labels_per_class, False)] = gate
        is_known = known_labels >= 0
        seconds, posterior = time_call(dpjax.fit, x, known_labels=known_labels, method="vi")
        peer = LinearDiscriminantAnalysis().fit(x[is_known], gates[is_known])
        predictions = {
            "predict_class": posterior.predict_class(x),
            "cluster classes": posterior.cluster_classes[posterior.labels],
            "LDA": peer.predict(x),
        }
        quality = "accuracy on unlabeled rows: " + ", ".join(
            f"{name} {np.mean((predicted == gates)[~is_known]):.3f}"
            for name, predicted in predictions.items()
        )
        yield Result(f"VI with known labels, cytometry, seed {seed}", seconds, "s", quality=quality)
