"""A zip archive of many results, each of which can be loaded separately.

Its members are JSON and .npy, because writing netCDF takes longer than fitting a small data set.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax._utils.files import write_atomically
from dpjax._utils.text import format_count, format_names
from dpjax.errors import InputError
from dpjax.storage import codec

FORMAT_VERSION = 1
ARCHIVE_NAME = "posteriors.zip"
CORRUPTION_ERRORS = (
    *(OSError, LookupError, ValueError, TypeError, RuntimeError, AttributeError, EOFError),
    *(zipfile.BadZipFile, zlib.error),
)


def save_many(
    posts: Mapping[str, object],
    path: str | os.PathLike[str],
    overwrite: bool = False,
    provenance: dict[str, Any] | None = None,
) -> None:
    """Write several results to one zip archive, atomically.

    Parameters
    ----------
    posts : mapping of str to Posterior
        The result of each group.
    path : str or os.PathLike
        The file to write.
    overwrite : bool, default False
        Whether to replace an existing file.
    provenance : dict, optional
        JSON-serializable metadata that all results share.

    Raises
    ------
    InputError
        If the file exists and ``overwrite`` is false, or a result cannot be saved.
    """
    with (
        write_atomically(path, overwrite) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file,
    ):

        def write_array(name: str, array: np.ndarray) -> str:
            array_path = f"arrays/{len(file.filelist)}.npy"
            # Floats compress poorly, and a ZipInfo is uncompressed by default.
            member: zipfile.ZipInfo | str = (
                zipfile.ZipInfo(array_path) if array.dtype.kind == "f" else array_path
            )
            with file.open(member, "w", force_zip64=True) as stream:
                np.save(stream, array, allow_pickle=False)
            return array_path

        # Members are named by index, so that a group's name is never used as a path.
        for result_index, post in enumerate(posts.values()):
            file.writestr(
                f"results/{result_index}.json", json.dumps(codec.encode(post, write_array))
            )
        index = {"dpjax_format": FORMAT_VERSION, "groups": list(posts), "provenance": provenance}
        file.writestr("index.json", json.dumps(index))


class Archive[Result](Mapping[str, Result]):
    """A read-only mapping from group names to results, which are read on each access.

    Parameters
    ----------
    path : pathlib.Path
        An archive that `save_many` wrote.
    device : jax.Device, str or None
        The device on which the results predict.

    Raises
    ------
    InputError
        If the file is absent, damaged or of a newer format.
    """

    def __init__(self, path: Path, device: jax.Device | str | None) -> None:
        self._path, self._device = path, device
        with self._translate_errors():
            self._file = zipfile.ZipFile(path)
            index = json.loads(self._file.read("index.json"))
            if (version := index["dpjax_format"]) > FORMAT_VERSION:
                raise InputError(f"it has the newer format {version}. Upgrade dpjax.")
            self._indices = {
                name: result_index for result_index, name in enumerate(index["groups"])
            }
            self.provenance = index["provenance"]

    def __getitem__(self, group: str) -> Result:
        def read_array(array_path: str) -> np.ndarray:
            with self._file.open(array_path) as stream:
                return np.lib.format.read_array(stream, allow_pickle=False)

        member = f"results/{self._indices[group]}.json"
        with self._translate_errors():
            post = codec.decode(json.loads(self._file.read(member)), read_array, self._device)
            post.provenance = self.provenance and self.provenance | {"group": group}
        return post

    def __contains__(self, group: object) -> bool:
        return group in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"<the results of {format_count(len(self), 'group')}: {format_names(self, 5)}>"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, PermissionError, FileNotFoundError) as error:
            raise InputError(f"Cannot load {self._path}: {error}") from None
        except CORRUPTION_ERRORS as error:
            raise InputError(
                f"Cannot load {self._path}: it is damaged, or does not hold groups' results "
                f"saved by dpjax ({error})."
            ) from error


def is_archive(path: Path) -> bool:
    """Return whether ``path``, a file or an output directory, is to be opened by ``load_many``."""
    return (path / ARCHIVE_NAME).is_file() if path.is_dir() else path.suffix.lower() == ".zip"
