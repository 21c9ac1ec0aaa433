"""``dpjax batch``. Most tests use a stub engine that returns a saved result without compiling."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dpjax
from dpjax.cli import config, job_state, jobs, output, task, worker
from dpjax.cli.main import main
from tests.fits import FRAME, SAVED

ROOT = Path(__file__).parents[2]
JOB = "[[job]]\nname = 'a'\ndata = 'x.csv'\n"
TWO_JOBS = JOB + JOB.replace("'a'", "'b'")


@pytest.fixture(autouse=True)
def enter_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("x.csv", index=False)


def parse_tasks(text):
    Path("jobs.toml").write_text(text)
    return {job.name: job.task for job in jobs.read_jobs(Path("jobs.toml"))}


def run_batch(worker_handle, text, *flags):
    Path("jobs.toml").write_text(text)
    status = main(["batch", "jobs.toml", "--out", "out", *flags], worker=worker_handle)
    return status, read_job_table().outcome.tolist()


def read_job_table():
    return pd.read_csv("out/jobs.csv", keep_default_na=False)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


class StubEngine(task.Engine):
    """Records the options of each fit. A first fit with seed 130 is interrupted."""

    def __init__(self):
        self.calls, self.post = [], dpjax.load(SAVED / "vi-1.nc")
        self.post.save = lambda path: path.write_text("saved")

    def fit(self, data, checkpoint, resume, **options):
        self.calls.append(options | {"resume": resume})
        if resume and checkpoint.read_text() != "partial":
            raise dpjax.InputError("damaged")
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        checkpoint.write_text("partial")
        if options.get("seed") == 130 and len(self.calls) == 1:
            raise KeyboardInterrupt
        return self.post

    def render_report(self, *_):
        return "report"


class DiskFullEngine(StubEngine):
    def render_report(self, *_):
        raise OSError("No space left on device")


class FormulaErrorEngine(StubEngine):
    def fit(self, *_, **__):
        raise dpjax.InputError("=1+1")


class InProcessWorker(worker.Worker):
    def __init__(self, engine):
        super().__init__()
        self.engine = engine

    def submit_job(self, request):
        try:
            return worker.run_job(self.engine, **json.loads(json.dumps(request)))
        except (dpjax.InputError, OSError) as error:
            return {"outcome": "failed", "note": str(error)}


@pytest.fixture
def stub():
    return InProcessWorker(StubEngine())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "[[job]]"),
        ("[job]\nname = 'a'", "two brackets"),
        ("[[jobs]]", "Did you mean 'job'"),
        ("seed = 1\n" + JOB, "belongs under [defaults]"),
        (
            "[defaults]\nchians = 2\n" + JOB,
            "[defaults]: unknown key 'chians'. Did you mean 'chains'",
        ),
        (TWO_JOBS + "sead = 1", "job 'b': unknown key 'sead'. Did you mean 'seed'"),
        (TWO_JOBS + "seed = '1'", "job 'b': seed must be a whole number, not '1'"),
        (TWO_JOBS + "chains = 0", "chains must be a whole number from 1"),
        (JOB + "seed = 2020-01-01", "seed must be a whole number"),
        (JOB + "method = 'vi'\nwarmup = 5", "for samplers"),
        (JOB + "method = 'slise'", "Did you mean 'slice'"),
        (JOB + "method = {name = 'vi', moves = 'no'}", "method.moves must be true or false"),
        (JOB + "prior.alpha = true", "prior.alpha must be a number or a Gamma table"),
        (JOB + "prior.alpha.shap = 1", "Did you mean 'shape'"),
        (JOB + "device = 'gpus'", "Did you mean 'gpu'"),
        (JOB + "device = ['gpu']", "needs an index"),
        (JOB + "shard = 'row'", "shard must be 'auto' or"),
        (JOB + "checkpoint = 'x'", "unknown key 'checkpoint'"),
        (JOB + "ignore = ['x']", "write data.ignore"),
        (JOB + "grid.seed = 1", "grid.seed must be a list"),
        (JOB + "grid.seed = []", "grid.seed must be a list"),
        (JOB + "grid.sed = [1]", "Did you mean 'seed'"),
        (JOB + "grid.seed = [1, 1]", "repeated value"),
        (JOB + "grid.seed = [1, -1]", "job 'a_seed--1': seed"),
        (JOB + "grid.data.colums = [['a']]", "Did you mean 'columns'"),
        (JOB + "grid.data.columns = ['a']", "data.columns must be a list of names"),
        (JOB + "grid.data.decimal = [';']", "data.decimal must be '.' or ','"),
        (JOB + "family = [{columns = 'a'}]\ngrid.family.kappa = [1]", "list of families"),
        (
            JOB + "".join(f"grid.{k} = {[*range(1, 1001)]}\n" for k in ("seed", "thin", "draws")),
            "1,000,000,000 jobs; the limit is 10,000",
        ),
        (JOB + JOB.replace("'a'", "'A'"), "another job has this name"),
        ("[[job]]\nname = 'a'", "needs a file"),
        (JOB.replace("x.csv", "x.doc"), "must end in"),
        (JOB.replace("x.csv", "out/a/labels.csv"), "also reads it"),
        *(
            (JOB.replace("'a'", name), "needs a name")
            for name in ["'../a'", "'/a'", "'.batch'", "'Jobs.csv'", "'nul'", "'=a'", "''", "1"]
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_config_prints_one_error_before_any_job_runs(text, message, capsys):
    Path("jobs.toml").write_text(text)
    assert main(["batch", "jobs.toml", "--out", "out"]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not Path("out").exists()


def test_defaults_and_grids_merge():
    tasks = parse_tasks("""
        [defaults]
        data = {file = 'x.csv', separator = 'tab'}
        method = {name = 'vi', tol = 0.1}
        grid.seed = [1, 2]
        [[job]]
        name = 'a'
        data = 'y.csv'
        method.moves = false
        [[job]]
        name = 'b'
        seed = 7
        grid = {method = ['kgw', 'vi'], 'prior.alpha' = [0.5]}
        [[job]]
        name = 'c'
        seed = 7
        grid.data.file = ['../=up/x.csv', '../down/x.csv']
    """)
    *names, up, down = tasks
    assert names == ["a_seed-1", "a_seed-2", "b_method-kgw_alpha-0.5", "b_method-vi_alpha-0.5"]
    assert all(re.fullmatch(r"c_file-x-csv-\w{10}", name) for name in (up, down))
    options = {"method": dpjax.VI(moves=False, tol=0.1), "seed": 2}
    assert tasks["a_seed-2"] == task.Task(Path("y.csv"), options, {"separator": "\t"})
    shared = {"seed": 7, "prior": dpjax.DirichletProcess(0.5)}
    assert tasks[names[2]].options == shared | {"method": dpjax.KGW()}
    assert tasks[names[3]].options == shared | {"method": dpjax.VI(tol=0.1)}


def test_a_registered_prior_is_configurable(monkeypatch):
    @dataclass
    class Discounted:
        discount: float | dpjax.Beta = 0.0

    monkeypatch.setitem(config.PRIORS, "Discounted", Discounted)
    tasks = parse_tasks(JOB + "prior = {name = 'Discounted', discount = {a = 1, b = 2}}")["a"]
    assert tasks.options["prior"] == Discounted(dpjax.Beta(1, 2))
    assert tasks.resolve_settings()["prior"]["discount"] == {"name": "Beta", "a": 1, "b": 2}


def test_the_examples_are_valid():
    for name, job_count in [("jobs", 4), ("grid", 6)]:
        tasks = jobs.read_jobs(ROOT / f"configs/{name}.toml")
        assert len(tasks) == job_count and all(job.task.file.is_file() for job in tasks)
    documentation = (ROOT / "docs/how-to/batch.md").read_text("utf-8")
    assert "customers_alpha-0.5_seed-2" in parse_tasks(
        re.findall("```toml\n(.*?)```", documentation, re.S)[0]
    )
    for grid_line in re.findall("`(grid\\..*? = .*?)`", documentation):
        assert len(parse_tasks(JOB + "method = 'vi'\n" + grid_line)) == 2


def test_rerun_skips_up_to_date_jobs(stub):
    assert run_batch(stub, TWO_JOBS) == (0, ["done", "done"])
    assert set(read_directory("out/a")) == set(output.FILES)
    explicit_defaults = "[defaults]\nthin = 1\nmethod = {name = 'auto'}\nprior.alpha = 1\n"
    assert (
        run_batch(stub, explicit_defaults + TWO_JOBS) == (0, ["skipped", "skipped"])
        and len(stub.engine.calls) == 2
    )
    assert read_job_table().rows.tolist() == [272, 272]
    assert run_batch(stub, TWO_JOBS + "seed = 1") == (0, ["skipped", "done"])
    assert run_batch(stub, TWO_JOBS) == (0, ["skipped", "done"])
    for damaged in ["a/posterior.nc", "a/summary.json", ".batch/a/job.json"]:
        Path("out", damaged).write_text("[1")
        assert run_batch(stub, TWO_JOBS) == (0, ["done", "skipped"])
    shutil.rmtree("out/b")
    assert run_batch(stub, TWO_JOBS) == (0, ["skipped", "done"])
    FRAME[::-1].to_csv("x.csv", index=False)
    assert run_batch(stub, TWO_JOBS) == (0, ["done", "done"])
    assert run_batch(stub, TWO_JOBS, "--overwrite") == (0, ["done", "done"])
    assert not any(call["resume"] for call in stub.engine.calls)


def test_a_failure_keeps_the_earlier_result(stub):
    run_batch(stub, TWO_JOBS)
    before = read_directory("out/a")
    assert run_batch(stub, TWO_JOBS.replace("x.csv", "absent.csv", 1)) == (1, ["failed", "skipped"])
    assert "absent.csv" in read_job_table().note[0] and "earlier result" in read_job_table().note[0]

    assert run_batch(InProcessWorker(DiskFullEngine()), JOB + "seed = 1") == (1, ["failed"])
    assert "No space" in read_job_table().note[0] and read_directory("out/a") == before
    assert run_batch(InProcessWorker(FormulaErrorEngine()), JOB + "seed = 1") == (1, ["failed"])
    assert read_job_table().note[0].startswith("'=1+1") and read_directory("out/a") == before
    assert run_batch(stub, JOB) == (0, ["skipped"])


def test_unowned_files_are_not_overwritten(stub):
    Path("out/a").mkdir(parents=True)
    Path("out/b").mkdir()
    for name in ["jobs.csv", "a/labels.csv", "b/groups.csv", "b/checkpoint.npz"]:
        Path("out", name).write_text("user file")
    Path("jobs.toml").write_text(TWO_JOBS)
    assert main(["batch", "jobs.toml", "--out", "out"]) == 2
    Path("out/jobs.csv").unlink()
    assert run_batch(stub, TWO_JOBS) == (1, ["failed", "done"])
    assert run_batch(stub, TWO_JOBS + "seed = 1") == (1, ["failed", "done"])
    assert (
        read_directory("out/a") == {"labels.csv": b"user file"}
        and "--overwrite" in read_job_table().note[0]
    )
    assert run_batch(stub, TWO_JOBS, "--overwrite") == (0, ["done", "done"])
    assert (
        read_directory("out/b")["groups.csv"]
        == read_directory("out/b")["checkpoint.npz"]
        == b"user file"
    )


@pytest.mark.parametrize(
    ("checkpoint_text", "expected_resumes"), [("partial", [True]), ("damaged", [True, False])]
)
def test_an_interrupted_job_is_resumed(stub, checkpoint_text, expected_resumes):
    text = "[defaults]\nseed = 130\n" + TWO_JOBS
    assert run_batch(stub, text) == (130, ["interrupted", "not run"])
    (checkpoint,) = Path("out/.batch/a").glob("*.npz")
    checkpoint.write_text(checkpoint_text)
    assert run_batch(stub, text) == (0, ["done", "done"])
    assert [call["resume"] for call in stub.engine.calls] == [False, *expected_resumes, False]
    assert set(read_directory("out/.batch/a")) == {"job.json"}


def test_output_directory_is_locked_during_a_batch(stub, capsys):
    Path("jobs.toml").write_text(JOB)
    with job_state.lock_output_directory(Path("out")):
        assert main(["batch", "jobs.toml", "--out", "out"]) == 2
    assert "Another batch" in capsys.readouterr().err and run_batch(stub, JOB) == (0, ["done"])


FAULT_INJECTION_SCRIPT = f"""
import os, dpjax
from dpjax.cli import task, worker
class FaultyEngine(task.Engine):
    def fit(self, data, seed, **options):
        print("library output", end="")
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        if seed == 2:
            os.kill(os.getpid(), 9)
        if seed == 3:
            raise RuntimeError("RESOURCE_EXHAUSTED")
        if seed == 4:
            raise dpjax.InputError("invalid value")
        return dpjax.load({str(SAVED / "vi-1.nc")!r})
worker.serve_requests(FaultyEngine())
"""


@pytest.mark.parametrize(
    ("seeds", "expected_worker_count"),
    [([4, 2, 0], 2), pytest.param([0, 3, 1], 2, marks=pytest.mark.long)],
)
def test_jobs_share_a_worker_that_is_restarted_after_a_crash(seeds, expected_worker_count):
    notes = {2: "SIGKILL", 3: "RuntimeError: RESOURCE_EXHAUSTED", 4: "invalid value"}
    outcomes = ["failed" if seed in notes else "done" for seed in seeds]
    assert run_batch(worker.Worker(FAULT_INJECTION_SCRIPT), JOB + f"grid.seed = {seeds}") == (
        1,
        outcomes,
    )
    assert all(
        notes.get(seed, "") in note for seed, note in zip(seeds, read_job_table().note, strict=True)
    )
    assert len(set(Path("pids").read_text().split())) == expected_worker_count


@pytest.mark.long
def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert main(["batch", str(ROOT / "configs/jobs.toml"), "--out", "out"]) == 0
    assert read_job_table().outcome.tolist() == ["done"] * 4
    assert list(dpjax.load_many("out/penguins-by-island")) == ["Torgersen", "Biscoe", "Dream"]
    expected = dpjax.fit(FRAME, method="vi", seed=1)
    np.testing.assert_array_equal(dpjax.load("out/faithful").elbo, expected.elbo)


@pytest.mark.long
@pytest.mark.parametrize("command", ["fit", "batch"])
def test_run_resumed_after_sigterm_matches_an_uninterrupted_run(command, tmp_path):
    Path("jobs.toml").write_text(JOB + "warmup = 100\ndraws = 20000\nprogress = true")
    arguments = {"fit": "x.csv --warmup 100 --draws 20000 --resume", "batch": "jobs.toml"}[command]
    command_line = [sys.executable, "-m", "dpjax", command, *arguments.split(), "--out", "out"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        command_line, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        assert "sampling\n" in process.stderr
        time.sleep(0.5)
        process.send_signal(signal.SIGTERM)
        assert "resume" in process.stderr.read() and process.wait() == 143
    assert len(list(Path("out").rglob("checkpoint*.npz"))) == 1
    completed = subprocess.run(
        command_line, env=environment, capture_output=True, text=True, check=True
    )
    assert command == "fit" or "Resumed" in completed.stdout
    resumed = dpjax.load("out" if command == "fit" else "out/a")
    uninterrupted = dpjax.fit(FRAME, warmup=100, draws=20000)
    np.testing.assert_array_equal(*(x.traces["log_likelihood"] for x in (resumed, uninterrupted)))
