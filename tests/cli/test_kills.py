"""The command, killed and resumed."""

import json
import os
import signal
import time

import numpy as np
import pytest

import dpjax
from dpjax.cli import output
from dpjax.cli.main import main
from dpjax.data.synthetic import simulate_gaussian_clusters
from tests.runtime.test_sharding import free_port, outputs, start

# Checkpoints are written back to back, so that many signals arrive during a write.
FREQUENT_CHECKPOINTS_SCRIPT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
from dpjax.cli.main import main
from dpjax.inference.mcmc import chains
from dpjax.storage import checkpoint
checkpoint.MIN_INTERVAL_SECONDS, checkpoint.MAX_TIME_FRACTION, chains.MAX_SWEEPS_PER_CALL = 0, 1, 16
sys.exit(main())
"""
# Sends SIGKILL while the sampler's third checkpoint is being written.
KILL_DURING_WRITE_SCRIPT = """
import os, signal
from dpjax.storage.checkpoint import CheckpointFile
write, phases = CheckpointFile.write, []
def write_or_kill(self, phase, content):
    phases.append(phase)
    if phases.count("chains") == 3:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    write(self, phase, content)
CheckpointFile.write = write_or_kill
"""


@pytest.fixture
def start_fit(tmp_path):
    np.save(tmp_path / "x.npy", simulate_gaussian_clusters(3001, 2, 4, 0)[0])

    def start_process(directory_name, flags):
        fit_arguments = [
            "fit",
            tmp_path / "x.npy",
            "--out",
            tmp_path / directory_name,
            "--quiet",
            "--resume",
        ]
        return start(
            [
                "-c",
                FREQUENT_CHECKPOINTS_SCRIPT,
                *fit_arguments,
                "--chains",
                2,
                "--warmup",
                100,
                *flags.split(),
            ]
        )

    return start_process


def wait_for_write(path, process):
    """Wait until ``path`` is modified; return False if ``process`` exits first."""
    previous_mtime = path.exists() and path.stat().st_mtime_ns
    while process.poll() is None:
        if path.exists() and path.stat().st_mtime_ns != previous_mtime:
            return True
        time.sleep(0.01)
    return False


def assert_same_results(first, second):
    assert (first / "labels.csv").read_bytes() == (second / "labels.csv").read_bytes()
    first, second = dpjax.load(first), dpjax.load(second)
    np.testing.assert_array_equal(first.draws.partitions, second.draws.partitions)
    np.testing.assert_array_equal(first.traces["log_likelihood"], second.traces["log_likelihood"])


def test_a_killed_run_resumes_to_the_same_draws_and_leaves_no_temporary_files(tmp_path, capsys):
    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"
    # Other tests compile the same shapes.
    flags = ["--chains", "2", "--warmup", "60", "--draws", "60", "--thin", "2", "--quiet"]
    arguments = ["fit", str(dpjax.datasets.path("faithful")), *flags, "--resume", "--out"]
    assert main([*arguments, str(uninterrupted)]) == 0
    script = KILL_DURING_WRITE_SCRIPT + FREQUENT_CHECKPOINTS_SCRIPT
    (message,) = outputs([process := start(["-c", script, *arguments, killed])])
    assert process.returncode == -signal.SIGKILL, message
    assert any(killed.glob(".dpjax-*")) and not (killed / "labels.csv").exists()
    assert main([*arguments, str(killed), "--seed", "1"]) == 2
    assert "differs in" in capsys.readouterr().err
    assert main([*arguments, str(killed)]) == 0
    assert_same_results(uninterrupted, killed)
    assert set(os.listdir(killed)) == {*output.FILES, output.CHECKPOINT}


@pytest.mark.long
def test_twenty_kills_preserve_checkpoint_progress_and_results(start_fit, tmp_path):
    flags, path = "--draws 400 --thin 40", tmp_path / "killed" / "checkpoint.npz"
    outputs([start_fit("uninterrupted", flags)])
    rng, sweeps = np.random.default_rng(0), []
    for signal_number in [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT] * 5:
        process = start_fit("killed", flags)
        # The first checkpoint of a resumed search repeats the state that it resumed from.
        for _ in range(rng.integers(3, 10) if len(sweeps) > 1 else 1):
            assert wait_for_write(path, process), outputs([process])
        time.sleep(rng.uniform(0, 0.1))
        process.send_signal(signal_number)
        (message,) = outputs([process])
        assert process.returncode == {9: -9, 15: 143, 2: 130}[signal_number], message
        with np.load(path) as file:
            name, content = json.loads(file["manifest"].tobytes())["saved"][1][0]
        sweeps.append(dict(content[1])["sweep"] if name == "chains" else 0)
    assert sweeps == sorted(sweeps) and sweeps[0] == 0 and len(set(sweeps)) > 10
    outputs([start_fit("killed", flags)])
    assert_same_results(tmp_path / "uninterrupted", tmp_path / "killed")


@pytest.mark.long
def test_killing_one_process_terminates_its_peer_and_the_run_resumes(start_fit, tmp_path):
    def start_both_processes(directory_name):
        flags = f"--draws 200 --shard rows --distributed 127.0.0.1:{free_port()},2,"
        return [start_fit(directory_name, flags + rank) for rank in "01"]

    def run_to_completion(directory_name):
        messages = outputs(processes := start_both_processes(directory_name))
        assert [process.returncode for process in processes] == [0, 0], messages

    run_to_completion("uninterrupted")
    path = tmp_path / "killed" / "checkpoint.npz"
    for killed_rank in (1, 0):
        processes = start_both_processes("killed")
        while not (wait_for_write(path, processes[0]) and b'"chains", ["' in path.read_bytes()):
            assert processes[0].poll() is None, outputs(processes)
        processes[killed_rank].kill()
        messages = outputs(processes)
        assert processes[1 - killed_rank].returncode != 0, messages
        assert not (tmp_path / "killed" / "labels.csv").exists()
    run_to_completion("killed")
    assert_same_results(tmp_path / "uninterrupted", tmp_path / "killed")
