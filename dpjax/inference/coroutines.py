"""Execution of coroutines: generators that yield a request and are sent its reply.

The stopping rule and the move search are coroutines. Each is written once, as sequential code,
whether its requests are executed one at a time or batched with those of other coroutines.
"""

from collections.abc import Callable, Generator
from typing import Any


def run_coroutine[Request, Reply, Result](
    coroutine: Generator[Request, Reply, Result], execute: Callable[[Request], Reply]
) -> Result:
    """Run a coroutine to completion.

    Parameters
    ----------
    coroutine : generator
        A coroutine that has not started.
    execute : callable
        Computes the reply to a request.

    Returns
    -------
    object
        The return value of ``coroutine``.
    """
    reply: Any = None
    while True:
        try:
            request = coroutine.send(reply)
        except StopIteration as stop:
            return stop.value
        reply = execute(request)


def delegate_requests[Request, Reply, Result](
    coroutine: Generator[Request, Reply, Result],
    execute: Callable[[Request], Generator[Any, Any, Reply]],
) -> Generator[Any, Any, Result]:
    """Run a coroutine whose requests are each executed by another coroutine.

    Parameters
    ----------
    coroutine : generator
        A coroutine that has not started.
    execute : callable
        Creates a coroutine that returns the reply to a request.

    Returns
    -------
    generator
        Yields the requests of the coroutines that ``execute`` creates, and returns the return
        value of ``coroutine``.
    """
    reply: Any = None
    while True:
        try:
            request = coroutine.send(reply)
        except StopIteration as stop:
            return stop.value
        reply = yield from execute(request)
