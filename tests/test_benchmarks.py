import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import ess
from benchmarks.device.profile import attribute_seconds
from benchmarks.device.runner import Task, run_tasks
from benchmarks.measure import Result


def test_the_accelerator_suite_runs_small(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "accelerator",
        "--small",
        "--out",
        tmp_path / "out.json",
    ]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert sum(result["unit"] == "standard errors" for result in results) == 2
    assert any(result["work"].startswith("Against the CPU") for result in results)
    assert any(result["work"].startswith("VI iteration") for result in results)
    assert any(result["work"].endswith("later call: kernels") for result in results)


def test_overlapping_phases_are_counted_once():
    intervals = [("host work", 0, 10), ("kernels", 1, 4), ("kernels", 2, 5), ("transfers", 4, 7)]
    expected = {"compilation": 0, "kernels": 4, "transfers": 2, "host work": 4}
    assert attribute_seconds(intervals) == expected


def yield_then_exit(exit_code):
    yield Result("before the crash", 1.0, "s")
    os._exit(exit_code)


def test_a_crashed_task_keeps_its_results_and_does_not_stop_the_others():
    tasks = [Task(yield_then_exit, {"exit_code": code}) for code in (3, 4)]
    results = list(run_tasks(tasks, process_count=1, timeout=120))
    assert [result.quality for result in results] == ["", "exit code 3", "", "exit code 4"]
    assert [result.failed for result in results] == [False, True, False, True]


def test_short_or_wrong_chains_earn_no_rate():
    draws = np.random.default_rng(0).normal(size=(2, 1000))
    assert ess.compute_rate(draws, 1.0, mean=0)[0] > 1000
    assert ess.compute_rate(draws, 1.0, mean=1)[0] is None
    assert ess.compute_rate(draws.cumsum(1), 1.0)[0] is None
