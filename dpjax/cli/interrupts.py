"""Signal and checkpoint handling for resumable runs."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from dpjax._utils.files import create_temporary_directory
from dpjax.errors import InputError


@contextmanager
def convert_signals_to_interrupts(*signal_numbers: int) -> Iterator[list[int]]:
    """Raise ``KeyboardInterrupt`` on the first signal, and append it to the yielded list.

    Later signals are ignored: a scheduler and a parent process often both send one, and the second
    would abort the checkpoint write that the first started.
    """
    received: list[int] = []

    def handle_signal(signal_number: int, _: FrameType | None) -> None:
        if not received:
            received.append(signal_number)
            raise KeyboardInterrupt

    def resend_signal(unraisable: "sys.UnraisableHookArgs") -> None:
        # Python discards exceptions in garbage collection callbacks, and JAX registers one.
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            return previous_hook(unraisable)
        signal_number = received.pop() if received else signal.SIGINT
        threading.Timer(0.05, os.kill, (os.getpid(), signal_number)).start()

    previous_hook, sys.unraisablehook = sys.unraisablehook, resend_signal
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in signal_numbers
        if is_main_thread
    }
    try:
        yield received
    finally:
        sys.unraisablehook = previous_hook
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@contextmanager
def discard_checkpoint(checkpoint: Path) -> Iterator[None]:
    """Remove a checkpoint for a new run, and restore it if that run raises ``InputError``.

    Parameters
    ----------
    checkpoint : Path
        Checkpoint file, which need not exist.
    """
    if not checkpoint.is_file():
        yield
        return
    with create_temporary_directory(checkpoint) as directory:
        backup = checkpoint.replace(directory / checkpoint.name)
        try:
            yield
        except InputError:
            if not checkpoint.exists():
                backup.replace(checkpoint)
            raise
