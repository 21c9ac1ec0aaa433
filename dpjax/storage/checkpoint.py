"""A run's checkpoint: one .npz file that is replaced atomically and identifies its run."""

import hashlib
import json
import re
import threading
import time
import warnings
import zipfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax._utils.files import check_output_path, write_atomically
from dpjax._utils.text import format_names
from dpjax.errors import InputError
from dpjax.numerics.backend import PyTree
from dpjax.runtime.checkpoints import Checkpoints
from dpjax.storage import codec

VERSION = 3
MIN_INTERVAL_SECONDS = 10.0
# Writing takes at most this fraction of a run's elapsed time.
MAX_TIME_FRACTION = 0.03


class CheckpointFile(Checkpoints):
    """Checkpoints that are stored in a file.

    Parameters
    ----------
    path : pathlib.Path
        The file. If it exists, its state is loaded.
    resume : bool
        Whether the file may exist.
    job : callable
        Returns a fingerprint for each input that must be unchanged for the run to resume.
    writer : bool, default True
        Whether this process writes the file.

    Raises
    ------
    InputError
        If the file exists and ``resume`` is false, or if it is damaged or belongs to another run.
    """

    def __init__(
        self, path: Path, resume: bool, job: Callable[[], dict[str, str]], writer: bool = True
    ) -> None:
        check_output_path(path, resume, "pass resume=True to continue from it")
        self.path, self._compute_job, self._is_writer = path, job, writer
        self._lock, self._next_write_time = (
            threading.Lock(),
            time.monotonic() + MIN_INTERVAL_SECONDS,
        )
        self._states: dict[str, Any] = {}
        self.checksum = 0
        if path.exists():
            self._read_file()

    @cached_property
    def job(self) -> dict[str, str]:
        """The fingerprint of each input, computed on first use."""
        return self._compute_job()

    @property
    def is_enabled(self) -> bool:
        return True

    def load_state(self, name: str) -> Any:
        return self._states.pop(name, None)

    def has_state(self, name: str) -> bool:
        return name in self._states

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_write_time and not self._lock.locked()

    def write(self, name: str, content: object) -> None:
        with self._lock:
            start_time = time.monotonic()
            try:
                if self._is_writer:
                    self._write_file(name, content)
            except (OSError, InputError) as error:
                # The run can continue, and the previous checkpoint is intact.
                warnings.warn(f"The checkpoint was not updated. {error}", stacklevel=1)
            now = time.monotonic()
            self._next_write_time = now + max(
                MIN_INTERVAL_SECONDS, (now - start_time) / MAX_TIME_FRACTION
            )

    def _write_file(self, name: str, content: object) -> None:
        arrays: dict[str, Any] = {}

        def write_array(_: str, array: np.ndarray) -> str:
            arrays[key := str(len(arrays))] = array
            return key

        manifest = {
            "version": VERSION,
            "job": self.job,
            "saved": codec.encode({name: content}, write_array),
        }
        arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
        with (
            write_atomically(self.path, overwrite=True) as temporary_path,
            open(temporary_path, "xb") as file,
        ):
            np.savez(file, **arrays)

    def _read_file(self) -> None:
        try:
            with np.load(self.path) as file:
                manifest = json.loads(file["manifest"].tobytes())
                if manifest["version"] != VERSION:
                    raise InputError("another release of dpjax wrote it. Resume with that one.")
                if changed := [x for x in self.job if manifest["job"].get(x) != self.job[x]]:
                    raise InputError(
                        f"it is of a run that differs in {format_names(changed)}. Pass the same "
                        f"data and settings, or start a new run."
                    )
                self._states = codec.decode(manifest["saved"], file.__getitem__, None)
                self.checksum = file.zip.getinfo("manifest.npy").CRC
        except InputError as error:
            raise InputError(f"Cannot resume from {self.path}: {error}") from None
        except (OSError, EOFError, LookupError, ValueError, TypeError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Cannot resume from {self.path}: it is damaged, or is not a checkpoint."
            ) from error


def compute_digest(tree: PyTree, rounded: bool = False) -> str:
    """Hash the structure and the arrays of a pytree.

    Parameters
    ----------
    tree : PyTree
        Arrays of any shapes.
    rounded : bool, default False
        Whether to round floats to float32, which ignores most rounding differences.

    Returns
    -------
    str
        The hexadecimal SHA-256 digest.
    """
    leaves, structure = jax.tree.flatten(tree)
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", str(structure)).encode())
    for leaf in map(np.asarray, leaves):
        leaf = leaf.astype(np.float32) if rounded and leaf.dtype.kind == "f" else leaf
        digest.update(str((leaf.shape, leaf.dtype)).encode())
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for chunk in np.nditer(leaf, flags, order="C", buffersize=1 << 16):
            digest.update(np.asarray(chunk).tobytes())
    return digest.hexdigest()
