"""Reading NumPy's .npy files and .npz archives, whose arrays are selected by their headers."""

from __future__ import annotations

import bz2
import copy
import math
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple
from zipfile import ZIP_BZIP2, ZIP_STORED, ZipFile, ZipInfo

import numpy as np
import scipy.sparse

from dpjax._utils.memory import measure_available_memory
from dpjax._utils.text import format_names

if TYPE_CHECKING:
    import pandas as pd


class ArrayHeader(NamedTuple):
    """The header of an array in .npy format."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @property
    def byte_count(self) -> int:
        """The size of the array's data."""
        return math.prod(self.shape) * self.dtype.itemsize


def read_array_header(file: IO[bytes]) -> ArrayHeader:
    """Read the header of an array in .npy format, leaving ``file`` at the start of its data."""
    if np.lib.format.read_magic(file) == (1, 0):
        return ArrayHeader(*np.lib.format.read_array_header_1_0(file))
    return ArrayHeader(*np.lib.format.read_array_header_2_0(file))


def select_member(kind: str, names: list[str], candidates: list[str], requested: str | None) -> str:
    """Return ``requested`` or the only candidate; otherwise raise ValueError listing ``names``."""
    if requested is None and len(candidates) == 1:
        return candidates[0]
    if not names:
        raise ValueError("it is empty.")
    if requested is None or requested not in names:
        raise ValueError(f"choose one of its {kind} with --sheet: {format_names(names)}.")
    return requested


def read_numpy(path: Path, member: str | None) -> np.ndarray | pd.DataFrame | scipy.sparse.sparray:
    """Read a .npy or .npz file.

    Parameters
    ----------
    path : pathlib.Path
        The file.
    member : str or None
        The array of an archive. None selects its only matrix, or its vectors of equal length.

    Returns
    -------
    numpy.ndarray, pandas.DataFrame or sparse matrix
        A DataFrame for named vectors or a structured array.

    Raises
    ------
    ValueError
        If the selection is ambiguous, or larger than the available memory.
    """
    with open(path, "rb") as file:
        magic = file.read(len(np.lib.format.MAGIC_PREFIX))
        file.seek(0)
        if magic == np.lib.format.MAGIC_PREFIX:
            _check_available_memory([read_array_header(file)])
            data = np.load(path, allow_pickle=False)
        elif magic.startswith(b"PK"):
            with ZipFile(file) as archive:
                headers = {
                    info.filename.removesuffix(".npy"): _read_member_header(archive, info)
                    for info in archive.infolist()
                    if info.filename.endswith(".npy")
                }
            if {"format", "shape", "data"} <= headers.keys():
                _check_available_memory(headers.values())
                return scipy.sparse.load_npz(path)
            names = _select_arrays(headers, member)
            _check_available_memory(headers[name] for name in names)
            with np.load(path, allow_pickle=False) as arrays:
                data = {name: arrays[name] for name in names} if names[1:] else arrays[names[0]]
        else:
            raise ValueError("it is not a NumPy file.")
    if isinstance(data, np.ndarray) and not data.dtype.names:
        return data
    import pandas as pd

    return pd.DataFrame(data)


def _read_member_header(archive: ZipFile, info: ZipInfo) -> ArrayHeader:
    if info.compress_type != ZIP_BZIP2:
        with archive.open(info) as file:
            return read_array_header(file)
    # zipfile does not limit the output of one bzip2 read, which can be gigabytes; bz2.open does.
    compressed = copy.copy(info)
    compressed.compress_type, compressed.file_size = ZIP_STORED, info.compress_size
    del compressed.CRC  # It is the checksum of the decompressed data.
    with archive.open(compressed) as raw_file, bz2.open(raw_file) as file:
        return read_array_header(file)


def _select_arrays(headers: dict[str, ArrayHeader], member: str | None) -> list[str]:
    shapes = {header.shape for header in headers.values()}
    if member is None and len(shapes) == 1 and len(shapes.pop()) == 1:
        return list(headers)
    matrices = [name for name in headers if len(headers[name].shape) == 2 or len(headers) == 1]
    return [select_member("arrays", list(headers), matrices, member)]


def _check_available_memory(headers: Iterable[ArrayHeader]) -> None:
    required = sum(header.byte_count for header in headers)
    available = measure_available_memory()
    if required > available:
        raise ValueError(
            f"its data need {required / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is "
            "available. Use fewer rows, or stream a .npy or .parquet file with --method vi."
        )
