"""The subprocess that runs a batch's jobs.

Jobs share its compiled functions, and a crash fails only the current job. Requests arrive on its
standard input and replies leave on its standard output, each as one line of JSON.
"""

import hashlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpjax.cli import by_column, jobs, output
from dpjax.cli.interrupts import convert_signals_to_interrupts, discard_checkpoint
from dpjax.cli.job_state import JobState
from dpjax.cli.task import Engine
from dpjax.errors import InputError

# The default SIGINT handler prevents a traceback on Ctrl-C during the imports.
WORKER_SCRIPT = """
import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)
from dpjax.cli.worker import Engine, serve_requests; serve_requests(Engine())
"""
# Distinguishes replies from anything that libraries print.
REPLY_PREFIX = "dpjax reply: "
# Compiled functions are never freed. A new process reloads them from the compilation cache.
MAX_JOBS_PER_PROCESS = 200


class Worker:
    """A handle on the worker process, which is started on demand and restarted if it exits.

    Parameters
    ----------
    script : str
        Python source that the process runs. It must call `serve_requests`.
    """

    def __init__(self, script: str = WORKER_SCRIPT) -> None:
        self._script = script
        self._process: subprocess.Popen[str] | None = None
        self._job_count = 0

    def submit_job(self, request: dict[str, Any]) -> dict[str, Any]:
        """Send the arguments of `run_job` to the process, and wait for the job's outcome."""
        if self._process and (
            self._job_count >= MAX_JOBS_PER_PROCESS or self._process.poll() is not None
        ):
            self.close()
        if not self._process:
            self._job_count, self._process = 0, _start_process(self._script)
        assert self._process.stdout is not None
        self._job_count += 1
        with suppress(OSError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            other_output, prefix, reply = line.partition(REPLY_PREFIX)
            sys.stderr.write(other_output)
            if prefix and reply.endswith("\n"):
                outcome = json.loads(reply)
                if outcome.pop("is_exiting", False):
                    self.close()
                return outcome
        status = self._process.wait()
        self.close()
        return _build_failure(_describe_exit(status))

    def interrupt_job(self) -> None:
        """Send SIGTERM and wait for the checkpoint to be saved; Ctrl-C ends the wait."""
        if self._process and self._process.stdout:
            self._process.terminate()
            any(REPLY_PREFIX in line for line in self._process.stdout)

    def close(self) -> None:
        """Kill the process, if there is one."""
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError):
                process.communicate()


def _start_process(script: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        errors="replace",
    )


def _describe_exit(status: int) -> str:
    # After catching a signal, the process exits with 128 plus the signal number.
    status = 128 - status if status > 128 else status
    if status >= 0:
        return f"The worker process exited with status {status}."
    name = {number.value: number.name for number in signal.Signals}.get(-status, -status)
    hint = ", possibly because it ran out of memory" * (name == "SIGKILL")
    return f"The worker process was terminated by {name}{hint}."


def _build_failure(note: str) -> dict[str, Any]:
    return {"outcome": "failed", "note": note}


def run_job(
    engine: Engine,
    name: str,
    table: dict[str, Any],
    base_directory: str,
    output_directory: str,
    overwrite: bool,
    quiet: bool,
) -> dict[str, Any]:
    """Run or resume one job, record it in its `JobState`, and return its outcome."""
    start_time, state = time.monotonic(), JobState(Path(output_directory), name)
    task = jobs.build_task(table | ({"progress": False} if quiet else {}), Path(base_directory))

    def check_targets() -> None:
        for file_name in task.file_names:
            output.check_targets(
                [state.result_directory / file_name],
                overwrite or file_name in state.owned_files,
                [],
            )

    check_targets()
    loaded = task.read(engine)
    settings = {"config": loaded.record["config"], "sha256": loaded.record["data"]["sha256"]}
    settings_hash = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
    checkpoint = state.state_directory / f"checkpoint-{settings_hash}.npz"
    state.remove_stale_files(keep=checkpoint)
    result, is_resumed = None, False
    if checkpoint.exists() and not overwrite:
        # If the checkpoint is corrupt or from other versions, the job restarts.
        with suppress(InputError):
            result, is_resumed = loaded.fit(checkpoint, True), True
    if result is None:
        with discard_checkpoint(checkpoint):
            result = loaded.fit(checkpoint, False)
    check_targets()
    state.claim_files(task.file_names)
    loaded.write(state.result_directory, result, True, state.owned_files)
    outcome: dict[str, Any] = {"outcome": "done", "converged": result.converged}
    if isinstance(result, by_column.GroupFits):
        outcome |= {"rows": loaded.data.shape[0], "note": result.format_outcome_counts()}
        outcome |= {"outcome": "partly failed"} if result.errors else {}
    else:
        outcome |= {"rows": len(result.labels), "clusters": len(result.clusters)}
    outcome["seconds"] = round(time.monotonic() - start_time, 1)
    state.record_result(settings, task.file_names, outcome)
    return outcome | ({"note": "Resumed from its checkpoint."} if is_resumed else {})


def serve_requests(engine: Engine) -> None:
    """Run the jobs requested on standard input until it is closed or a signal arrives."""
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read_requests() -> None:
        for line in sys.stdin:
            requests.put(line)
        # The parent process has exited, which released the lock on the output directory.
        os._exit(1)

    def send_reply(outcome: dict[str, Any]) -> None:
        print(REPLY_PREFIX + json.dumps(outcome), flush=True)

    threading.Thread(target=read_requests, daemon=True).start()
    with convert_signals_to_interrupts(signal.SIGINT, signal.SIGTERM) as received:
        try:
            while True:
                try:
                    send_reply(run_job(engine, **json.loads(requests.get())))
                except (InputError, OSError) as error:
                    send_reply(_build_failure(str(error)))
        except KeyboardInterrupt:
            os._exit(128 + (received[0] if received else signal.SIGINT))
        except Exception as error:
            # The error may have left the device unusable, so this process accepts no more jobs.
            traceback.print_exc()
            send_reply(_build_failure(f"{type(error).__name__}: {error}") | {"is_exiting": True})
            os._exit(1)
