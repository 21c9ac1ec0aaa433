"""``dpjax fit faithful.csv`` as a whole process, compared with a scikit-learn script."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import dpjax
from benchmarks.measure import Result, time_call, time_warm_and_compilation

SCRIPT = """
import sys
import pandas as pd
from sklearn.mixture import BayesianGaussianMixture
frame = pd.read_csv(sys.argv[1])
mixture = BayesianGaussianMixture(n_components=10, max_iter=1000, random_state=0)
pd.Series(mixture.fit_predict(frame)).to_csv(sys.argv[2])
"""
LIBRARY_SCRIPT = """
import sys
import pandas as pd
import dpjax
pd.Series(dpjax.fit(pd.read_csv(sys.argv[1]), method="vi").labels).to_csv(sys.argv[2])
"""


def run(repeats: int) -> Iterator[Result]:
    data = dpjax.datasets.path("faithful")

    def run_python(directory: str, *arguments: str | Path) -> None:
        environment = {**os.environ, "DPJAX_CACHE": str(Path(directory, "cache"))}
        subprocess.run(
            [sys.executable, *arguments], env=environment, check=True, capture_output=True
        )

    with tempfile.TemporaryDirectory() as directory:
        peer = time_warm_and_compilation(
            lambda: run_python(directory, "-c", SCRIPT, data, Path(directory, "peer.csv")), repeats
        )[0]
        library = (
            str(Path(directory, "library")),
            "-c",
            LIBRARY_SCRIPT,
            data,
            Path(directory, "z.csv"),
        )
        _, *later = (time_call(run_python, *library)[0] for _ in range(1 + repeats))
        description = "Library script on faithful, vi, second process"
        yield Result(description, min(later), "s", "scikit-learn", peer)
        for method in ("auto", "vi"):
            output_directory = Path(directory, method)
            output_directory.mkdir()
            command = (
                str(output_directory),
                "-m",
                "dpjax",
                "fit",
                data,
                "--out",
                output_directory,
                "--overwrite",
                "--method",
                method,
            )
            cold, *warm = (time_call(run_python, *command)[0] for _ in range(1 + repeats))
            summary = json.loads((output_directory / "summary.json").read_text())
            quality = f"{len(summary['clusters'])} clusters, converged: {summary['converged']}"
            for cache, seconds in [("warm", min(warm)), ("empty", cold)]:
                description = f"Command on faithful, {method}, {cache} cache"
                yield Result(description, seconds, "s", "scikit-learn", peer, None, quality)
