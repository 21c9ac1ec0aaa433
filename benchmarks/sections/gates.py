"""Agreement of the hierarchy with the ten manual gates of the flow cytometry data."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.measure import Result
from benchmarks.sections.clusters import format_scores, score_dataset


def run(directory: Path, method: str) -> Iterator[Result]:
    frame = pd.read_parquet(directory / "hipc_cytometry.parquet")
    gates = frame.pop("label").factorize()[0] + 1
    scores = score_dataset(frame.to_numpy(), [gates], method)
    yield Result("Cytometry gates", scores["K not given"], "ARI", quality=format_scores(scores))
    yield Result(
        "The hierarchy's time, relative to the fit with compilation",
        100 * scores["hierarchy"] / scores["fit"],
        "%",
    )
