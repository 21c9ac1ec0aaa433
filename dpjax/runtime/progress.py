"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import threading
import time
from collections.abc import Generator
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10.0
# A run of adaptive length ends once its diagnostics pass, so the remaining time is an upper bound.
BOUNDED_FORMAT = "{desc}: {n:,} of {total:,} {unit}, {elapsed} gone, up to {remaining} left"
UNBOUNDED_FORMAT = "{desc}: {n:,} {unit}, {elapsed} gone"


class _Bar(tqdm):
    """A bar with a thread lock. tqdm's default lock can start a process to track a semaphore."""

    _lock = threading.RLock()


class Progress:
    """A progress display that is reused for each phase of a fit.

    Parameters
    ----------
    show : bool or None
        Whether to show progress. None shows it only on a terminal.
    """

    def __init__(self, show: bool | None) -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        # A notebook is not a terminal, but it can redraw a line.
        can_redraw = is_terminal or "ipykernel" in sys.modules
        self._bar = _Bar(
            disable=not (is_terminal if show is None else show and can_redraw),
            leave=False,
            bar_format=" ",
        )
        self._writes_lines = bool(show) and not can_redraw
        self._meter_options: dict[str, Any] = {}
        self._step_count, self._start_time, self._last_write_time = 0, 0.0, 0.0

    def start_phase(self, name: str, total: int | None, unit: str) -> None:
        """Reset the display for a new phase.

        Parameters
        ----------
        name : str
            Name of the phase.
        total : int or None
            Maximum number of steps, if it is known.
        unit : str
            Plural noun for a step, such as "sweeps".
        """
        line_format = BOUNDED_FORMAT if total else UNBOUNDED_FORMAT
        self._bar.total, self._bar.unit = total, unit
        self._bar.bar_format = line_format + (" {bar}" if total else "")
        self._bar.set_description_str(name, refresh=False)
        self._bar.reset()
        self._meter_options = {
            "prefix": name,
            "total": total,
            "unit": unit,
            "bar_format": line_format,
        }
        self._step_count, self._start_time = 0, time.monotonic()
        self._write_line(name)

    def log_message(self, line: str) -> None:
        """Write ``line`` if progress goes to a log. A progress bar does not show it."""
        self._write_line(line)

    def advance(self, step_count: int) -> None:
        """Add ``step_count`` completed steps to the current phase."""
        self._bar.update(step_count)
        self._step_count += step_count
        if (
            self._writes_lines
            and (now := time.monotonic()) - self._last_write_time >= SECONDS_BETWEEN_LINES
        ):
            self._write_line(
                tqdm.format_meter(
                    self._step_count, elapsed=now - self._start_time, **self._meter_options
                )
            )

    def _write_line(self, line: str) -> None:
        self._last_write_time = time.monotonic()
        if self._writes_lines:
            print(line, file=sys.stderr, flush=True)

    def track_steps[Request, Reply, Result](
        self, steps: Generator[Request, Reply, Result]
    ) -> Generator[Request, Reply, Result]:
        """Delegate to the generator ``steps``, and advance by each reply's iteration count."""
        try:
            request = next(steps)
            while True:
                reply = yield request
                self.advance(getattr(reply, "iteration_count", 1))
                request = steps.send(reply)
        except StopIteration as end:
            return end.value

    def close(self) -> None:
        """Remove the progress bar."""
        self._bar.close()
