"""The fingerprint of a run, which its checkpoint and all cooperating hosts must match."""

import os
from collections.abc import Callable
from pathlib import Path

import jax

from dpjax.data.chunked import StreamedFile
from dpjax.data.table import is_sparse
from dpjax.errors import InputError
from dpjax.families.nonconjugate import NonconjugateModel
from dpjax.fitting.registry import Method, resolve_method
from dpjax.inference.context import Schedule
from dpjax.kernels.row_pass.rows import Model
from dpjax.numerics.backend import Array, PyTree
from dpjax.runtime.checkpoints import NO_CHECKPOINTS, Checkpoints
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.devices import is_same_on_all_hosts
from dpjax.storage.checkpoint import CheckpointFile, compute_digest


def compute_run_fingerprint(
    options: Method,
    model: Model,
    data: Dataset,
    schedule: Schedule,
    seed: int,
    file: StreamedFile | None = None,
    **arrays: PyTree,
) -> dict[str, str]:
    """Describe every input on which the draws depend, except the length of the run.

    Parameters
    ----------
    options : Sampler or VI or SVI
        The options of the method.
    model : Model
        The bound prior and family.
    data : Dataset
        The rows, or the initial subsample of a streamed file.
    schedule : Schedule
        The chain count, warm-up length and thinning interval.
    seed : int
        The random seed.
    file : StreamedFile, optional
        The streamed file, whose contents are hashed.
    **arrays
        Further inputs to hash, such as the initial labels.

    Returns
    -------
    dict[str, str]
        The ``repr`` of each setting and the digest of each array input, by name.
    """
    values = data.values
    contents: PyTree = (values.data, values.indices, values.indptr) if is_sparse(values) else values
    if file:
        contents = contents, file.sha256
    described_options = resolve_method(options)[0].describe_options(options)
    method = {
        key: value
        for key, value in described_options.items()
        if key not in ("max_iter", "max_passes")
    }
    settings = {
        "method": (type(options).__name__, method),
        **{name: getattr(schedule, name) for name in ("chains", "warmup", "thin")},
        "seed": seed,
        "device": (data.device.platform, data.width, data.mesh and dict(data.mesh.shape)),
    }
    if data.weights is not None:
        arrays["sample_weight"] = data.weights, arrays.get("sample_weight")
    arrays |= {"data": (contents, data.scaling.names, repr(data.scaling.categories))}
    if encoded_columns := data.scaling.encoded_columns:
        settings["column_types"] = {
            data.scaling.columns[index]: (item.describe(), item.lower, item.upper, item.step)
            for index, item in encoded_columns.items()
        }
    return (
        {name: repr(value) for name, value in settings.items()}
        | {name: compute_digest(value) for name, value in arrays.items()}
        | {
            "prior": compute_digest(model.prior),
            "family": compute_digest(
                (model.family, _evaluate_custom_likelihoods(model)), rounded=True
            ),
        }
    )


def _evaluate_custom_likelihoods(model: Model) -> list[Array]:
    """Evaluate each custom likelihood at fixed points, because a function cannot be hashed."""

    def is_custom(part: object) -> bool:
        return isinstance(part, NonconjugateModel)

    with jax.enable_x64(True):
        return [
            part.model.log_likelihood(
                (part.center + step * part.scale)[None], part.model.default_values[:, None]
            )
            for part in filter(is_custom, jax.tree.leaves(model.family, is_leaf=is_custom))
            for step in (-0.7, 0.3, 1.1)
        ]


def open_checkpoints(
    path: str | os.PathLike[str] | None,
    resume: bool,
    get_fingerprint: Callable[[], dict[str, str]],
    is_multihost: bool,
) -> Checkpoints:
    """Open the checkpoint of a run, and check that all hosts run the same fit.

    Parameters
    ----------
    path : str or path-like or None
        The checkpoint file, or None to save no checkpoints.
    resume : bool
        Whether to load the state from ``path`` if it exists.
    get_fingerprint : callable
        Computes the fingerprint of the run. It is called only if needed.
    is_multihost : bool
        Whether several hosts share the run. Only process 0 writes the file.

    Returns
    -------
    Checkpoints
        ``NO_CHECKPOINTS`` if ``path`` is None.

    Raises
    ------
    InputError
        If ``resume`` is set without ``path``, or the hosts' fingerprints or checkpoints differ.
    """
    file = None
    if path is not None:
        is_writer = not is_multihost or jax.process_index() == 0
        file = CheckpointFile(Path(path), resume, get_fingerprint, is_writer)
    elif resume:
        raise InputError("resume=True needs the checkpoint path, but checkpoint=None.")
    if is_multihost and not is_same_on_all_hosts(
        compute_digest((file.job, file.checksum) if file else get_fingerprint())
    ):
        raise InputError(
            "The processes differ in their data, settings or checkpoint contents. "
            "To run an independent fit in each process, pass shard='none'."
        )
    return file or NO_CHECKPOINTS
