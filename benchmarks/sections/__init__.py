"""One module per section; its ``run`` takes that section's table in the configuration."""

import importlib
import json
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.measure import Result


def run_section(
    name: str,
    workload: dict[str, Any],
    results: list[Result],
    machine: dict[str, Any],
    output_path: Path,
) -> list[Result]:
    """Extend ``results`` with a section's, and rewrite ``output_path`` after each new one."""
    for result in importlib.import_module(f"{__name__}.{name}").run(**workload):
        print(report.format_row(result), flush=True)
        results.append(result)
        saved = {"machine": machine, "results": [result._asdict() for result in results]}
        output_path.write_text(json.dumps(saved, indent=2))
    return results
