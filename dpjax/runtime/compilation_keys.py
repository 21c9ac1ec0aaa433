"""Keys of the compilation cache, which cover everything on which an executable depends.

A source key names a function of dpjax and its argument types, so it needs no tracing. It exists
only if dpjax defines every class and function involved. Otherwise the key is the traced program.
"""

import dataclasses
import hashlib
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jaxlib
import numpy as np
import scipy
from jax.tree_util import PyTreeDef

from dpjax._utils import IMPORT_TIME

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# File times can be this much coarser than the clock.
FILE_TIME_RESOLUTION_SECONDS = 2
# Kernels import these on demand, so their versions are read without importing them.
LAZY_LIBRARIES = ("chex", "numpyro", "optax")
ENVIRONMENT_PREFIXES = ("JAX_", "XLA_FLAGS", "LIBTPU_INIT_ARGS")
CPU_INFO_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU part", "Features", "isa")
# Settings whose names contain one of these do not change an executable.
IGNORED_SETTINGS = ("_cache", "_log_", "_logging", "transfer_guard", "traceback")


class _ForeignObjectError(Exception):
    """The behavior of an object does not follow from the source of dpjax and its description."""


def compute_source_key(function: object, arguments: object, device: jax.Device) -> str | None:
    """Compute the key of a function of dpjax, or None if user-defined code may affect it.

    Parameters
    ----------
    function, arguments : object
        The function with its options, and the static values and the types of its arguments.
    device : jax.Device
        The device that runs it.
    """
    try:
        return _compute_key(_describe_object((function, arguments)), device)
    except (_ForeignObjectError, RecursionError):
        return None


def compute_program_key(lowered: jax.stages.Lowered, device: jax.Device) -> str | None:
    """Compute the key of a traced program, or None if its text omits part of its behavior."""
    text, argument_count = lowered.as_text(), len(jax.tree.leaves(lowered.args_info))
    # JAX passes large closed-over arrays as hidden arguments, whose values are not in the text.
    constants = getattr(getattr(lowered, "_lowering", None), "const_args", ())
    parameters = re.findall(r"%arg\d+: ", text.partition("@main(")[2].partition("\n")[0])
    if len(parameters) != argument_count + len(constants) or re.search("callback|elided", text):
        return None
    try:
        values = [hashlib.sha256(np.asarray(x).tobytes()).hexdigest() for x in constants]
    except TypeError:  # A typed random key has no NumPy form.
        return None
    return _compute_key((text, values), device)


def compute_source_digest() -> str | None:
    """Hash the source of dpjax; None if it is absent, or may differ from what was imported."""
    try:
        statuses = [(path, path.stat()) for path in _list_source_files(PACKAGE_DIRECTORY)]
        times = [max(status.st_mtime, status.st_ctime) for _, status in statuses]
        if not times or max(times) > IMPORT_TIME - FILE_TIME_RESOLUTION_SECONDS:
            return None
        return _hash_source_files(PACKAGE_DIRECTORY)
    except OSError:
        return None


@cache
def _list_source_files(directory: Path) -> list[Path]:
    return sorted(directory.rglob("*.py"))


@cache
def _hash_source_files(directory: Path) -> str:
    digest, prefix_length = hashlib.sha256(), len(str(directory))
    for path in _list_source_files(directory):
        digest.update(str(path)[prefix_length:].encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()


def _compute_key(description: object, device: jax.Device) -> str:
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(ENVIRONMENT_PREFIXES)
    }
    settings = {
        name: repr(value)
        for name, value in (jax.config.values | variables).items()
        if not any(part in name.lower() for part in IGNORED_SETTINGS)
    }
    parts = (
        description,
        _hash_source_files(PACKAGE_DIRECTORY),
        _describe_host(),
        (device.platform, device.device_kind, device.id, device.client.platform_version),
        getattr(device, "compute_capability", None),
        sorted(settings.items()),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _describe_host() -> tuple[object, ...]:
    """Describe the libraries, and the processor whose instructions an executable uses."""
    versions = [sys.version, *(library.__version__ for library in (jax, jaxlib, np, scipy))]
    for name in LAZY_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(name))
    features = []
    with suppress(OSError), open("/proc/cpuinfo") as file:
        for line in iter(file.readline, ""):
            if not line.strip():
                break
            if line.partition(":")[0].strip() in CPU_INFO_FIELDS:
                features.append(line)
    # XLA divides loops among the available cores.
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    # Without a list of features, executables are not shared between hosts.
    return versions, platform.machine(), features or platform.node(), core_count


def _describe_object(value: Any) -> object:
    """Convert ``value`` to nested built-in values whose ``repr`` is the same in every process."""
    cls = type(value)
    if value is None or cls in (bool, int, float, str, bytes):
        return value
    if cls in (tuple, list):
        return cls(map(_describe_object, value))
    if cls is dict:
        return {"items": _describe_object(list(value.items()))}
    if isinstance(value, np.dtype):
        return {"dtype": str(value)}
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return {"array": (str(value.dtype), value.shape, value.tobytes())}
    if cls is PyTreeDef:
        return {"node": _describe_object((value.node_data(), value.children()))}
    if isinstance(value, type | FunctionType):
        return {"definition": _get_definition_name(value)}
    name = _get_definition_name(cls)
    if isinstance(value, tuple):
        return {name: _describe_object(tuple(value))}
    if dataclasses.is_dataclass(value):
        return {name: _describe_object([getattr(value, f.name) for f in dataclasses.fields(value)])}
    raise _ForeignObjectError


def _get_definition_name(definition: Any) -> str:
    """Name a container type, or a class or function at the top level of a module of dpjax."""
    if definition in (tuple, list, dict, type(None)):
        return str(definition.__name__)
    module_name = definition.__module__ or ""
    member = getattr(sys.modules.get(module_name), definition.__qualname__, None)
    is_member = definition is member or definition is getattr(member, "function", None)
    if not (module_name.startswith("dpjax.") and is_member):
        raise _ForeignObjectError
    return f"{module_name}.{definition.__qualname__}"
