"""``load`` and ``load_many``: saved results, from a file or from the command's output directory."""

import os
from pathlib import Path
from typing import Any

import jax

from dpjax.errors import InputError
from dpjax.posterior.result import Posterior
from dpjax.runtime.threads import find_device
from dpjax.storage import archive, netcdf


def load(path: str | os.PathLike[str], *, device: str | jax.Device | None = None) -> Any:
    """Load a saved result.

    Parameters
    ----------
    path : str or os.PathLike
        A file written by ``save``, or an output directory of ``dpjax fit``.
    device : str or jax.Device, optional
        The device on which the result predicts.

    Returns
    -------
    Posterior or FeaturePosterior
        The result that was saved.

    Raises
    ------
    InputError
        If the file is absent, damaged, not written by dpjax, or of a newer format.
    """
    path, device = Path(path), find_device(device)
    if path.exists() and archive.is_archive(path) and not (path / "posterior.nc").exists():
        raise InputError(f"Cannot load {path}: it has one result per group. Use dpjax.load_many.")
    return netcdf.read_result(path / "posterior.nc" if path.is_dir() else path, device)


def load_many(
    path: str | os.PathLike[str], *, device: str | jax.Device | None = None
) -> archive.Archive[Posterior]:
    """Open the results of ``dpjax fit --by``.

    Parameters
    ----------
    path : str or os.PathLike
        The output directory, or its ``posteriors.zip``.
    device : str or jax.Device, optional
        The device on which the results predict.

    Returns
    -------
    Mapping[str, Posterior]
        The result of each group, read from the file on each access.

    Raises
    ------
    InputError
        If the file is absent, damaged, not written by dpjax, or of a newer format.
    """
    path = Path(path)
    return archive.Archive(
        path / archive.ARCHIVE_NAME if path.is_dir() else path, find_device(device)
    )
