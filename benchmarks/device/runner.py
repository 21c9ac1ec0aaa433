"""Runs tasks in processes of their own, so that a crash or a hang costs only that task."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.measure import Result


class Task(NamedTuple):
    """A generator function of results, and its keyword arguments."""

    function: Callable[..., Iterator[Result]]
    arguments: dict[str, Any]


def run_tasks(tasks: list[Task], process_count: int, timeout: float) -> Iterator[Result]:
    """Yield each task's results as it ends, with a failed result for an error or a timeout.

    Parameters
    ----------
    tasks : list of Task
        They start in this order.
    process_count : int
        How many run at a time.
    timeout : float
        Seconds after which a task's process is killed.
    """
    with ThreadPoolExecutor(process_count) as pool:
        for future in as_completed([pool.submit(_run_task, task, timeout) for task in tasks]):
            yield from future.result()


def _run_task(task: Task, timeout: float) -> list[Result]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(task, sender))
    process.start()
    sender.close()
    deadline, results = time.monotonic() + timeout, list[Result]()
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            if (result := receiver.recv()) is None:
                return results
            results.append(result)
        return [*results, _report_failure(task, f"timeout after {timeout:g} s")]
    except EOFError:
        process.join()
        return [*results, _report_failure(task, f"exit code {process.exitcode}")]
    finally:
        process.kill()
        process.join()


def _send_results(task: Task, sender: Connection) -> None:
    try:
        for result in task.function(**task.arguments):
            sender.send(result)
    except Exception as error:
        traceback.print_exc()
        sender.send(_report_failure(task, repr(error)[:200]))
    sender.send(None)


def _report_failure(task: Task, cause: str) -> Result:
    name = f"{task.function.__name__}({', '.join(map(str, task.arguments.values()))})"
    return Result(name, None, "", quality=cause, failed=True)
