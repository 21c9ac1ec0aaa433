"""Atomic file writes, and removal of the temporary directories that killed processes leave."""

import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from dpjax.errors import InputError

TEMPORARY_PREFIX = ".dpjax-"
# The prefix, a checksum of the target's name (absent in earlier releases), and mkdtemp's suffix.
TEMPORARY_NAME = re.compile(re.escape(TEMPORARY_PREFIX) + r"([0-9a-f]{8}-)?[a-z0-9_]{8}")
# Created once the lock is held. A directory without it may be about to be locked by its owner.
CONTENT_DIRECTORY = "content"
LOCK_GRACE_SECONDS = 2.0


class WriteError(OSError):
    """A failed write, with the target's path as ``filename``."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}."


def check_output_path(path: Path, overwrite: bool, remedy: str = "pass overwrite=True") -> None:
    """Check that a file may be written.

    Parameters
    ----------
    path : Path
        File to write. Its parent directories need not exist.
    overwrite : bool
        Whether an existing file may be replaced.
    remedy : str
        Instruction for allowing a replacement, quoted in the error message.

    Raises
    ------
    InputError
        If ``path`` exists and may not be replaced, or if its directory is not writable.
    """
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory.")
    if path.exists() and not (overwrite and path.is_file()):
        choice = f", or {remedy}" if path.is_file() else ""
        raise InputError(f"{path} already exists. Choose another name{choice}.")
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"Cannot write {path}: {ancestor} is not a writable directory.")


def sync_file(path: Path) -> None:
    """Flush a file to disk, which may be the first operation to report a full disk.

    Parameters
    ----------
    path : Path
        An existing file.
    """
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Write a file atomically: it is replaced only if the block ends without an exception.

    Parameters
    ----------
    path : str or os.PathLike
        Target file.
    overwrite : bool
        Whether an existing file may be replaced.

    Yields
    ------
    Path
        Temporary path to write to.

    Raises
    ------
    InputError
        If `check_output_path` rejects ``path``.
    WriteError
        If writing fails, for example because the disk is full.
    """
    path = Path(path)
    check_output_path(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with create_temporary_directory(path) as directory:
            temporary_path = directory / path.name
            yield temporary_path
            sync_file(temporary_path)
            # Another process may have written the target meanwhile.
            check_output_path(path, overwrite)
            if path.exists():
                temporary_path.chmod(path.stat().st_mode)
            temporary_path.replace(path)
    except OSError as error:
        if error.filename is not None and TEMPORARY_PREFIX not in str(error.filename):
            raise  # It concerns another file.
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def create_temporary_directory(target: Path) -> Iterator[Path]:
    """Create a temporary directory beside a file, and remove that file's stale ones.

    The directory is locked while in use. The operating system releases the lock when the process
    ends, so an unlocked directory is stale.

    Parameters
    ----------
    target : Path
        File that the directory is for. Its parent must exist.

    Yields
    ------
    Path
        The directory, which is removed when the block ends.
    """
    prefix = f"{TEMPORARY_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"
    remove_stale_directories(target.parent, prefix)
    directory = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    lock = _create_lock(directory)
    try:
        # On a file system without locks, other processes cannot lock and remove it either.
        with suppress(OSError):
            lock.acquire()
        (directory / CONTENT_DIRECTORY).mkdir()
        yield directory / CONTENT_DIRECTORY
    finally:
        _remove_directory(directory, lock)


def remove_stale_directories(parent: Path, prefix: str = TEMPORARY_PREFIX) -> None:
    """Remove the temporary directories that no running process has locked.

    Parameters
    ----------
    parent : Path
        Directory to search. It need not exist.
    prefix : str
        Prefix of the names to consider.
    """
    for directory in list(parent.glob(f"{prefix}*")):
        if not TEMPORARY_NAME.fullmatch(directory.name) or directory.is_symlink():
            continue
        with suppress(OSError):  # Includes filelock's Timeout, for a directory in use.
            age_seconds = time.time() - directory.stat().st_mtime
            if (directory / CONTENT_DIRECTORY).exists() or age_seconds > LOCK_GRACE_SECONDS:
                lock = _create_lock(directory)
                lock.acquire()
                _remove_directory(directory, lock)


def _create_lock(directory: Path) -> BaseFileLock:
    return FileLock(directory / "lock", blocking=False, thread_local=False)


def _remove_directory(directory: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    # Windows and NFS keep the lock file until it is closed.
    lock.release()
    with suppress(OSError):
        directory.rmdir()
