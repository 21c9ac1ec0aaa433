"""Runs each section in a fresh process, so that no section inherits compiled compiled functions."""

import argparse
import os
import platform
import tomllib
from importlib.metadata import version
from pathlib import Path

from benchmarks import report
from benchmarks.measure import Result, run_in_new_process
from benchmarks.sections import run_section

DEFAULT = ["iteration", "convergence", "galaxy", "command", "prediction"]
WORKLOADS = Path(__file__).parents[1] / "configs" / "benchmarks.toml"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*", help=f"tables of the config; default: {DEFAULT}")
    parser.add_argument("--config", type=Path, default=WORKLOADS)
    parser.add_argument("--data", type=Path, help="the directory of real data sets")
    parser.add_argument("--small", action="store_true", help="use a section's `small` table")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks.json"))
    parser.add_argument("--plot", type=Path, help="also draw the ratios, to this image")
    arguments = parser.parse_args()
    workloads = tomllib.loads(arguments.config.read_text())
    if unknown := set(arguments.sections) - set(workloads):
        parser.error(f"unknown sections {sorted(unknown)}; there are {list(workloads)}")
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ["DPJAX_CACHE"] = "off"

    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "jax": version("jax")}
    results: list[Result] = []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    print(report.HEADER, flush=True)
    for name in arguments.sections or DEFAULT:
        small = workloads[name].pop("small", {})
        workload = workloads[name] | (small if arguments.small else {})
        if name in (
            "default_sampler",
            "real",
            "cytometry",
            "partitions",
            "tables",
            "groups",
            "clusters",
            "gates",
            "known_labels",
        ):
            if arguments.data is None:
                parser.error(f"{name} needs --data")
            workload["directory"] = arguments.data
        results = run_in_new_process(run_section, name, workload, results, machine, arguments.out)
    if arguments.plot:
        report.plot_speedups(results, arguments.plot)
    return int(any(result.failed for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
