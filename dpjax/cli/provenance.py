"""The provenance record of a result: its data, settings, device and library versions."""

import hashlib
import importlib
import platform
from pathlib import Path
from typing import Any

from dpjax import __version__
from dpjax.cli import devices
from dpjax.errors import InputError

# Increasing these options extends a finished run.
RUN_LENGTH_KEYS = ("draws", "max_sweeps")


def hash_path(path: Path) -> str:
    """Compute the SHA-256 of a file, or of a directory's file names and their hashes."""
    try:
        if path.is_dir():
            files = sorted(child for child in path.rglob("*") if child.is_file())
            entries = [(child.relative_to(path).as_posix(), hash_path(child)) for child in files]
            return hashlib.sha256(ascii(entries).encode()).hexdigest()
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def build_record(config: dict[str, Any], file: Path, sha256: str) -> dict[str, Any]:
    """Build the record of a run with the resolved ``config`` on ``file``."""
    libraries = ("jax", "jaxlib", "numpy", "scipy")
    return {
        "config": config,
        "data": {"file": file.name, "sha256": sha256},
        "seed": config["seed"],
        "device": devices.describe_device(config["device"]),
        "versions": {"dpjax": __version__, "python": platform.python_version()}
        | {name: importlib.import_module(name).__version__ for name in libraries},
    }


def is_same_run(previous: Any, current: dict[str, Any], *, allow_extension: bool) -> bool:
    """Test whether two provenance records have the same data and settings.

    Parameters
    ----------
    previous : object
        Record read from a result file. It may be None or malformed.
    current : dict
        Record of the run that is starting.
    allow_extension : bool
        Whether ``current`` may have larger values of ``draws`` and ``max_sweeps``.

    Returns
    -------
    bool
        False also if ``previous`` is malformed.
    """
    extensible_keys = RUN_LENGTH_KEYS if allow_extension else ()
    try:
        return previous["data"]["sha256"] == current["data"]["sha256"] and all(
            previous["config"][key] == value
            or (key in extensible_keys and (previous["config"][key] or 0) < (value or 0))
            for key, value in current["config"].items()
        )
    except (LookupError, TypeError):
        return False
