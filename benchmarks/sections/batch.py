"""``dpjax fit --by`` and ``dpjax batch`` as whole processes, with a warm compilation cache."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import dpjax
from benchmarks.measure import Result, time_call


def run(groups: int, jobs: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)

        def time_command(arguments: str) -> float:
            command = [sys.executable, "-m", "dpjax", *arguments.format(name).split()]
            environment = {**os.environ, "DPJAX_CACHE": str(Path(name, "cache"))}
            return time_call(
                subprocess.run, command, env=environment, check=True, capture_output=True
            )[0]

        rng = np.random.default_rng(0)
        group = np.repeat(np.arange(groups), rng.integers(100, 301, groups))
        x = rng.normal(size=(len(group), 2)) + 6 * np.eye(3, 2)[rng.integers(0, 1 + group % 3)]
        pd.DataFrame(x, columns=["a", "b"]).assign(g=group).to_csv(directory / "x.csv", index=False)
        arguments = "fit {0}/x.csv --out {0}/groups --by g --method vi --overwrite"
        cold, warm = time_command(arguments), time_command(arguments)
        overview = pd.read_csv(directory / "groups/groups.csv")
        quality = (
            f"the true number of clusters in "
            f"{(overview.clusters == 1 + overview.group % 3).mean():.1%}"
        )
        description = f"Command with --by, {groups:,} groups of 100 to 300 rows, vi"
        yield Result(description, warm, "s", compile_seconds=max(cold - warm, 0), quality=quality)

        (directory / "y.csv").write_bytes(dpjax.datasets.path("faithful").read_bytes())
        job = f"[[job]]\nname = 'y'\ndata = 'y.csv'\nmethod = 'vi'\ngrid.seed = {[*range(jobs)]}"
        (directory / "jobs.toml").write_text(job)
        arguments = "fit {0}/y.csv --out {0}/one --method vi --overwrite"
        single_job_seconds = min(time_command(arguments), time_command(arguments))
        arguments, description = (
            "batch {0}/jobs.toml --out {0}/jobs",
            f"Batch of {jobs} jobs on faithful, vi",
        )
        yield Result(
            f"{description}, each",
            time_command(arguments) / jobs,
            "s",
            "a command for each",
            single_job_seconds,
        )
        yield Result(f"{description}, rerun", time_command(arguments), "s")
