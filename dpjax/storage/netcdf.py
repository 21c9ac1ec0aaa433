"""A ``Posterior`` as one netCDF-4 file: ArviZ's groups, and the group ``dpjax``.

It is written with h5netcdf directly, as importing xarray would take longer than the writing.
"""

from __future__ import annotations

import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from dpjax._utils.files import write_atomically
from dpjax.errors import InputError
from dpjax.storage import codec

if TYPE_CHECKING:
    import h5netcdf
    import h5py

FORMAT_VERSION = 1
# Each variable's dimensions and values. A variable that has its dimension's name is a coordinate.
Group = dict[str, tuple[tuple[str, ...], np.ndarray]]
# Consecutive draws are similar, and this keeps them within deflate's window of 32 kB.
CHUNK_ROWS, CHUNK_DRAWS = 4096, 256


def write_result(
    post: Any,
    groups: dict[str, Group],
    attributes: dict[str, str],
    path: str | os.PathLike[str],
    overwrite: bool,
) -> None:
    """Write a result and its ArviZ groups to one file, atomically.

    Parameters
    ----------
    post : object
        A result whose class is in ``SAVED_TYPES``.
    groups : dict[str, Group]
        The variables of each ArviZ group.
    attributes : dict[str, str]
        The netCDF attributes of every ArviZ group.
    path : str or os.PathLike
        The file to write.
    overwrite : bool
        Whether to replace an existing file.
    """
    import h5netcdf

    with _buffer_file(path, overwrite) as buffer, h5netcdf.File(buffer, "w") as file:
        written_paths: dict[int, str] = {}
        for name, variables in groups.items():
            group = file.create_group(name)
            group.attrs.update(attributes)
            for variable, (dimensions, values) in variables.items():
                written_paths[id(values)] = _write_variable(group, variable, dimensions, values)
        dpjax_group, checksums = file.create_group("dpjax"), {}

        def write_array(name: str, array: np.ndarray) -> str:
            name = re.sub(r"\W", "_", f"{name}_{len(dpjax_group.variables)}", flags=re.ASCII)
            axes = tuple(f"size{length}" for length in array.shape)
            variable_path = written_paths.get(id(array)) or _write_variable(
                dpjax_group, name, axes, array
            )
            checksums[variable_path] = _compute_checksum(array)
            return variable_path

        result = codec.encode(post, write_array)
        manifest = json.dumps({"result": result, "checksums": checksums}).encode()
        _write_variable(
            dpjax_group, "manifest", ("manifest_byte",), np.frombuffer(manifest, np.uint8)
        )
        file.attrs.update(dpjax_format=FORMAT_VERSION, dpjax_checksum=zlib.crc32(manifest))
        if post.provenance:
            file.attrs["dpjax_provenance"] = json.dumps(post.provenance)


@contextmanager
def _buffer_file(path: str | os.PathLike[str], overwrite: bool) -> Iterator[io.BytesIO]:
    """Build a file in memory and write it atomically: HDF5 crashes after a failed write."""
    with write_atomically(path, overwrite) as temporary_path, io.BytesIO() as buffer:
        yield buffer
        temporary_path.write_bytes(buffer.getvalue())


def read_result(path: Path, device: jax.Device | str | None) -> Any:
    """Read the result that ``write_result`` wrote.

    Parameters
    ----------
    path : Path
        The netCDF file.
    device : jax.Device, str or None
        The device on which the result predicts.

    Returns
    -------
    object
        An instance of a class in ``SAVED_TYPES``.

    Raises
    ------
    InputError
        If the file is absent, damaged, not written by dpjax, or of a newer format.
    """
    # Given a damaged file, h5netcdf would also print a traceback from its destructor.
    import h5py

    if not path.is_file():
        raise InputError(f"Cannot load {path}: there is no such file.")
    try:
        with open(path, "rb") as stream, h5py.File(stream, "r") as file:
            return _decode_file(file, device)
    except (InputError, PermissionError) as error:
        raise InputError(f"Cannot load {path}: {error}") from None
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise InputError(
            f"Cannot load {path}: it is damaged, or is not a result saved by dpjax ({error})."
        ) from error


def _decode_file(file: h5py.File, device: jax.Device | str | None) -> Any:
    if "dpjax_format" not in file.attrs:
        raise InputError("it is a netCDF file, but not a result saved by dpjax.")
    if (version := file.attrs["dpjax_format"].item()) > FORMAT_VERSION:
        raise InputError(
            f"it has the newer format {version}, and this dpjax reads up to {FORMAT_VERSION}. "
            "Upgrade dpjax."
        )

    def read_verified(variable_path: str, checksum: int) -> np.ndarray:
        array = file[variable_path][...]
        if _compute_checksum(array) != checksum:
            raise ValueError(f"{variable_path} fails its checksum")
        return array

    manifest = json.loads(
        read_verified("/dpjax/manifest", file.attrs["dpjax_checksum"].item()).tobytes()
    )
    post = codec.decode(
        manifest["result"],
        lambda variable_path: read_verified(variable_path, manifest["checksums"][variable_path]),
        device,
    )
    if "dpjax_provenance" in file.attrs:
        post.provenance = json.loads(file.attrs["dpjax_provenance"])
    return post


def _write_variable(
    group: h5netcdf.Group, name: str, dimensions: tuple[str, ...], values: np.ndarray
) -> str:
    import h5py

    for dimension, length in zip(dimensions, values.shape, strict=True):
        if dimension not in group.dimensions:
            group.dimensions[dimension] = length
    options: dict[str, Any] = {}
    if values.dtype.kind == "U":
        values, options = values.astype(object), {"dtype": h5py.string_dtype()}
    elif values.dtype.kind == "b":
        values = values.view(np.uint8)  # netCDF has no booleans.
    elif values.dtype.kind in "iu" and values.ndim == 3:
        chunks = tuple(np.minimum(values.shape, (1, CHUNK_DRAWS, CHUNK_ROWS)).tolist())
        options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
    return group.create_variable(name, dimensions, data=values, **options).name


def _compute_checksum(array: np.ndarray) -> int:
    """Compute the CRC-32 of the values in row-major, little-endian order, without a copy."""
    flags: Any = ["external_loop", "buffered"]
    dtype, checksum = array.dtype.newbyteorder("<"), 0
    for chunk in np.nditer(array, flags, op_dtypes=[dtype], order="C", buffersize=1 << 16):
        checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
    return checksum
