"""What the command does besides fitting, against a default fit: it should be under a fifth."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import dpjax
from benchmarks.measure import Result, time_call
from benchmarks.reference.synthetic import simulate_gaussian_clusters
from dpjax.cli import output


def run(rows: int, columns: int, clusters: int) -> Iterator[Result]:
    """Each step is timed once, in the command's order, with its imports and compiling."""
    x = simulate_gaussian_clusters(rows, columns, clusters, seed=0)[0].round(5)
    with tempfile.TemporaryDirectory() as name:
        directory, seconds = Path(name), {}
        output.write_csv(directory / "x.csv", {f"x{j}": values for j, values in enumerate(x.T)})
        seconds["Reading the CSV file"], frame = time_call(dpjax.read_file, directory / "x.csv")
        fit_seconds, posterior = time_call(dpjax.fit, frame)
        seconds["Labels and summary"] = time_call(
            lambda: (posterior.summary(), posterior.certainty)
        )[0]
        labels = output.label_columns(posterior.labels, posterior.certainty)
        seconds["labels.csv"] = time_call(output.write_csv, directory / "labels.csv", labels)[0]
        seconds["posterior.nc"] = time_call(posterior.save, directory / "posterior.nc")[0]
        seconds["report.html"] = time_call(dpjax.plot.report, posterior, directory / "report.html")[
            0
        ]
        sizes = {path.name: f"{path.stat().st_size / 1e6:.1f} MB" for path in directory.iterdir()}
    for step, elapsed in seconds.items():
        yield Result(f"{step}, n {rows:,}, d {columns}", elapsed, "s", quality=sizes.get(step, ""))
    total = sum(seconds.values())
    remark = f"{total / fit_seconds:.1%} of the fit; the aim is under 20%"
    yield Result("All of these", total, "s", "dpjax's default fit", fit_seconds, quality=remark)
