"""The state that a batch saves for each job: the files it owns and its last result."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dpjax._utils.files import remove_stale_directories, write_atomically
from dpjax.cli import output
from dpjax.cli.provenance import hash_path
from dpjax.errors import InputError

STATE_DIRECTORY = ".batch"
LOCK_TIMEOUT_SECONDS = 2.0


class JobState:
    """The contents of a job's ``job.json``.

    Attributes
    ----------
    result_directory, state_directory : Path
        Directories of the job's output files, and of its state and checkpoint.
    owned_files : list of str
        Names of the output files that the batch may replace.
    last_result : dict or None
        Settings, file hashes and outcome of the last completed run. It may be malformed.
    """

    def __init__(self, output_directory: Path, name: str) -> None:
        self.result_directory = output_directory / name
        self.state_directory = output_directory / STATE_DIRECTORY / name
        self.owned_files: list[str] = []
        self.last_result: Any = None
        try:
            saved = json.loads((self.state_directory / "job.json").read_bytes())
            self.owned_files, self.last_result = [*map(str, saved["own"])], saved["finished"]
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (ValueError, LookupError, TypeError):
            self.owned_files = list(output.find_previous_result(self.result_directory)[0])

    def find_outcome(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """Return the last outcome if it has these ``settings`` and its files are unchanged."""
        try:
            if self.last_result["settings"] == settings and all(
                hash_path(self.result_directory / name) == sha256
                for name, sha256 in self.last_result["files"].items()
            ):
                return dict(self.last_result["outcome"])
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        return None

    def claim_files(self, names: tuple[str, ...]) -> None:
        """Record ownership before writing, so that a killed job can replace its files."""
        self._save_state([*self.owned_files, *names])

    def record_result(
        self, settings: dict[str, Any], names: tuple[str, ...], outcome: dict[str, Any]
    ) -> None:
        """Record a completed run with the hashes of its files, and delete its checkpoint."""
        files = {name: hash_path(self.result_directory / name) for name in names}
        self.last_result = {"settings": settings, "files": files, "outcome": outcome}
        self._save_state(list(names))
        self.remove_stale_files()

    def remove_stale_files(self, keep: Path | None = None) -> None:
        """Delete stale temporary directories, and all checkpoints except ``keep``."""
        remove_stale_directories(self.state_directory)
        remove_stale_directories(self.result_directory)
        for checkpoint in self.state_directory.glob("*checkpoint-*"):
            if checkpoint != keep:
                checkpoint.unlink()

    def _save_state(self, owned_files: list[str]) -> None:
        self.owned_files = sorted(set(owned_files))
        with write_atomically(self.state_directory / "job.json", True) as temporary_path:
            temporary_path.write_text(
                json.dumps({"own": self.owned_files, "finished": self.last_result})
            )


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Hold a batch's exclusive lock, which the operating system releases if the process dies.

    Parameters
    ----------
    output_directory : Path
        The batch's ``--out``.

    Raises
    ------
    InputError
        If another batch holds the lock for more than ``LOCK_TIMEOUT_SECONDS``.
    """
    (output_directory / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
    lock = FileLock(output_directory / STATE_DIRECTORY / ".lock")
    try:
        # A batch that was just killed may not have exited yet.
        lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise InputError(
            f"Another batch is running in {output_directory}. Wait, or choose another --out."
        ) from None
    except OSError as error:
        # On a file system without locks, the batch runs unlocked.
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    try:
        yield
    finally:
        lock.release()
