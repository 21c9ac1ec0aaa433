"""``dpjax batch``: run the jobs that are not up to date, and report every job's outcome."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dpjax._utils.text import escape_control_characters, format_count
from dpjax.cli import job_state, jobs, output
from dpjax.cli.provenance import hash_path
from dpjax.cli.worker import Worker
from dpjax.errors import InputError

SUMMARY_FILE = "jobs.csv"
FAILED_OUTCOMES = ("failed", "partly failed")


class JobRow(NamedTuple):
    """One row of ``jobs.csv``; the field names are its header."""

    job: str
    outcome: str = "not run"
    rows: int | None = None
    clusters: int | None = None
    converged: bool | None = None
    seconds: float | None = None
    note: str = ""


def run_batch(
    path: Path, output_directory: Path, overwrite: bool, quiet: bool, worker: Worker
) -> int:
    """Run the jobs of the TOML file ``path``; return 1 if any failed, and otherwise 0."""
    batch_jobs = jobs.read_jobs(path)
    _check_paths(batch_jobs, path, output_directory, overwrite)
    rows, hash_input = [JobRow(job.name) for job in batch_jobs], cache(hash_path)
    common_arguments = {
        "base_directory": str(path.parent),
        "output_directory": str(output_directory),
        "overwrite": overwrite,
        "quiet": quiet,
    }

    def write_summary() -> None:
        output.write_records(output_directory / SUMMARY_FILE, JobRow._fields, rows, overwrite=True)

    with job_state.lock_output_directory(output_directory), closing(worker):
        try:
            for index, job in enumerate(batch_jobs):
                if not overwrite and (
                    row := _resolve_without_running(job, output_directory, hash_input)
                ):
                    rows[index] = row
                    continue
                if not quiet:
                    print(f"[{index + 1}/{len(rows)}] {job.name}", file=sys.stderr, flush=True)
                # This row remains in the table if the batch is killed during the job.
                rows[index] = JobRow(job.name, "interrupted")
                write_summary()
                outcome = worker.submit_job(
                    {"name": job.name, "table": job.table} | common_arguments
                )
                rows[index] = _note_previous_result(JobRow(job.name, **outcome), output_directory)
        except KeyboardInterrupt:
            worker.interrupt_job()
            raise
        finally:
            write_summary()
            print(_format_summary(rows, output_directory))
    return int(any(row.outcome in FAILED_OUTCOMES for row in rows))


def _check_paths(
    batch_jobs: Sequence[jobs.Job], path: Path, output_directory: Path, overwrite: bool
) -> None:
    inputs = {file.resolve() for file in {path, *(job.task.file for job in batch_jobs)}}
    names = {*output.FILES, *output.GROUP_FILES}
    job_directories = {(output_directory / job.name).resolve() for job in batch_jobs}
    for file in inputs:
        if file == (output_directory / SUMMARY_FILE).resolve() or (
            file.name in names and file.parent in job_directories
        ):
            raise InputError(
                f"Cannot write {file}: this batch also reads it. Choose another --out."
            )
    output.check_targets(
        [output_directory / SUMMARY_FILE],
        overwrite or (output_directory / job_state.STATE_DIRECTORY).is_dir(),
        [],
    )


def _resolve_without_running(
    job: jobs.Job, output_directory: Path, hash_input: Callable[[Path], str]
) -> JobRow | None:
    """Return the row of a job that is up to date or unreadable, or None if it must run."""
    try:
        settings = {"config": job.task.resolve_settings(), "sha256": hash_input(job.task.file)}
        outcome = job_state.JobState(output_directory, job.name).find_outcome(settings)
    except (InputError, OSError) as error:
        return _note_previous_result(JobRow(job.name, "failed", note=str(error)), output_directory)
    if outcome is None or not {"outcome"} <= set(outcome) < set(JobRow._fields):
        return None
    row = JobRow(job.name, **outcome)
    return row._replace(outcome="skipped") if row.outcome == "done" else row


def _note_previous_result(row: JobRow, output_directory: Path) -> JobRow:
    if row.outcome == "failed" and output.find_previous_result(output_directory / row.job)[0]:
        return row._replace(note=f"{row.note} The directory still contains an earlier result.")
    return row


def _format_summary(rows: Sequence[JobRow], output_directory: Path) -> str:
    def format_value(value: str | float | None) -> str:
        if isinstance(value, bool):
            return "yes" if value else "NO"
        if isinstance(value, str):
            return escape_control_characters(value)
        return "" if value is None else f"{value:,}"

    table = output.format_table(
        [list(JobRow._fields), *([*map(format_value, row)] for row in rows)]
    )
    outcome_counts = ", ".join(
        f"{count:,} {outcome}" for outcome, count in Counter(row.outcome for row in rows).items()
    )
    directory_name = escape_control_characters(str(output_directory))
    job_count = format_count(len(rows), "job")
    return f"{table}\n\n{job_count}: {outcome_counts}. The results are in {directory_name}."
