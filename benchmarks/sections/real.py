"""Default fits to real data; rows 0, 5, 10, … are held out."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

import dpjax
from benchmarks.measure import Result, time_call

# Each file, and its column of labels.
FILES = {
    "faithful.csv": None,
    "penguins.csv": "species",
    "wine.csv": "cultivar",
    "hipc_cytometry.parquet": "label",
    "fashion_mnist_pca32.npz": "y",
}


def split_rows(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Training rows, held-out rows, and the training rows' labels."""
    label = FILES[path.name]
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            frame = pd.DataFrame(arrays["X"]).assign(y=arrays["y"])
    else:
        frame = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    x = frame.drop(columns=[label, "year"], errors="ignore").select_dtypes("number").dropna()
    is_held_out = np.arange(len(x)) % 5 == 0
    true_labels = None if label is None else frame[label][x.index].to_numpy()[~is_held_out]
    return x.to_numpy()[~is_held_out], x.to_numpy()[is_held_out], true_labels


def run(
    directory: Path, methods: list[str], files: tuple[str, ...] = tuple(FILES)
) -> Iterator[Result]:
    for name in files:
        train, held_out, true_labels = split_rows(directory / name)
        for method in methods:
            seconds, posterior = time_call(dpjax.fit, train, method=method)
            sizes = np.bincount(posterior.component_labels)
            agreement = f"the largest two hold {sizes[:2].sum() / len(train):.0%}"
            if true_labels is not None:
                agreement = (
                    f"ARI {adjusted_rand_score(true_labels, posterior.component_labels):.3f}"
                )
            quality = (
                f"density {posterior.log_density(held_out).mean():.3f}; {len(sizes)} components; "
                f"{agreement}; converged: {posterior.converged}"
            )
            yield Result(
                f"{Path(name).stem}, {method}, with compilation", seconds, "s", quality=quality
            )
