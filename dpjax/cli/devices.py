"""Device names: a platform, such as "gpu", or a platform and an index, such as "gpu:1"."""

import re

import jax

from dpjax._utils.text import format_count
from dpjax.cli.validation import check_name, check_type
from dpjax.errors import InputError
from dpjax.runtime.threads import find_device

PLATFORMS = ("cpu", "gpu", "cuda", "tpu")

type DeviceNames = str | list[str] | None


def check_device_names(names: str | list[str]) -> None:
    """Validate the syntax only, so that a batch initializes devices only in its worker."""
    check_type("device", names, str | list[str])
    is_list = isinstance(names, list)
    if is_list and (not names or len(set(names)) < len(names)):
        raise InputError(f"device must be a nonempty list without duplicates, not {names!r}.")
    for name in names if isinstance(names, list) else [names]:
        platform, colon, index = name.partition(":")
        check_name("device", platform, PLATFORMS)
        if (colon or is_list) and not re.fullmatch("[0-9]{1,6}", index):
            raise InputError(f"device {name!r} needs an index, as in '{platform}:0'.")


def resolve_devices(names: DeviceNames) -> jax.Device | str | list[jax.Device | str] | None:
    """Convert device names to the ``device`` argument of ``fit``."""
    if isinstance(names, list):
        return [_resolve_device(name) for name in names]
    return None if names is None else _resolve_device(names)


def _resolve_device(name: str) -> jax.Device | str:
    if ":" not in name:
        return name
    platform, index = name.split(":")
    local_devices = jax.local_devices(backend=find_device(platform).platform)
    if int(index) >= len(local_devices):
        raise InputError(
            f"device {name!r} was requested, but JAX finds "
            f"{format_count(len(local_devices), 'such device')}, numbered from 0."
        )
    return local_devices[int(index)]


def describe_device(names: DeviceNames) -> dict[str, str | int]:
    """Describe the first of the named devices for the provenance record."""
    device = find_device(resolve_devices(names[0] if isinstance(names, list) else names))
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "visible": jax.device_count(device.platform),
    }
