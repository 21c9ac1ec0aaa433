"""The methods and priors by name, and validation of the options of a fit."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.fitting.automatic import Auto, select_sampler
from dpjax.fitting.registry import METHOD_SPECS, Method, MethodSpec, resolve_method
from dpjax.inference.context import Schedule, check_schedule
from dpjax.kernels.row_pass.constants import MAX_CAPACITY
from dpjax.kernels.row_pass.rows import Model
from dpjax.partitions.distances import get_loss, relabel_by_size
from dpjax.priors.base import Prior, check_prior_support
from dpjax.priors.dirichlet import DirichletProcess
from dpjax.priors.finite import FiniteMixture, MixtureOfFiniteMixtures
from dpjax.priors.hierarchical import HierarchicalDirichletProcess
from dpjax.priors.pitman_yor import PitmanYor
from dpjax.runtime.dataset import Dataset

DEFAULT_CHAIN_COUNT = 4
METHODS: dict[str, type[Method]] = {spec.name: spec.options_type for spec in METHOD_SPECS}
PRIORS: dict[str, type] = {
    prior_type.__name__: prior_type
    for prior_type in (
        DirichletProcess,
        PitmanYor,
        FiniteMixture,
        MixtureOfFiniteMixtures,
        HierarchicalDirichletProcess,
    )
}


def check_options(
    method: str | Method,
    chains: int | None,
    warmup: int | None,
    draws: int | None,
    thin: int,
    max_sweeps: int | None,
    loss: str,
    seed: int,
) -> tuple[MethodSpec, Method, Schedule, int]:
    """Validate the options of ``fit`` that depend on neither the data nor the device.

    Parameters
    ----------
    method, chains, warmup, draws, thin, max_sweeps, loss, seed
        The arguments of ``fit``. The command line passes them by these names.

    Returns
    -------
    tuple[MethodSpec, Method, Schedule, int]
        The method's specification, its options, the run lengths and the seed.

    Raises
    ------
    InputError
        If an option is invalid, or does not apply to ``method``.
    """
    spec, options = resolve_method(method)
    chains = DEFAULT_CHAIN_COUNT if chains is None else chains
    schedule, seed = check_schedule(chains, warmup, draws, thin, max_sweeps, seed)
    if not spec.is_sampler and (warmup, max_sweeps, thin) != (None, None, 1):
        raise InputError(
            f"{warmup=}, {thin=} and {max_sweeps=} are for samplers, not method={spec.name!r}. "
            "Omit them, and see the options of dpjax.VI."
        )
    get_loss(loss)
    return spec, options, schedule, seed


def complete_options(
    options: Method,
    schedule: Schedule,
    model: Model,
    data: Dataset,
    selects_chains: bool,
    supports_scans: bool = True,
) -> tuple[MethodSpec, Method, Schedule]:
    """Replace ``Auto`` by its selection. The parameters are those of ``select_sampler``."""
    if isinstance(options, Auto):
        options, schedule = select_sampler(model, data, schedule, selects_chains, supports_scans)
    return *resolve_method(options), schedule


def should_merge_by_default(family: object, prior: object) -> bool:
    """Test whether the user left both the shape and the number of the clusters unstated."""
    return family is None and not isinstance(prior, FiniteMixture | MixtureOfFiniteMixtures)


def check_prior(prior: Any) -> Prior:
    """Return ``prior`` or its default, and raise ``InputError`` if it is not a prior."""
    prior = DirichletProcess() if prior is None else prior
    if isinstance(prior, type) or not hasattr(prior, "bind") or hasattr(prior, "compute_scaling"):
        raise InputError(f"prior must be such as dpjax.DirichletProcess(), not {prior!r}.")
    return prior


def check_model(
    spec: MethodSpec,
    options: Method,
    model: Model,
    data: Dataset,
    init: ArrayLike | None,
    chains: int,
) -> np.ndarray | None:
    """Reject a model that the method cannot fit, and return the validated initial labels."""
    labels = _check_init(init, data, chains if spec.is_sampler else 1)
    check_prior_support(model.prior, spec.name, METHODS, labels)
    spec.validate_model(options, model, data)
    return labels


def _check_init(init: ArrayLike | None, data: Dataset, chains: int) -> np.ndarray | None:
    """Return labels of shape (1 or chains, row_count), numbered by size, in engine row order."""
    if init is None:
        return None
    labels = np.asarray(init)
    if labels.shape not in {(data.row_count,), (chains, data.row_count)}:
        raise InputError(
            f"init must have one label per row, shape ({data.row_count},), not {labels.shape}."
        )
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError("init has missing labels. Assign every row to a cluster.")
    _check_nonnegative_labels(labels)
    if labels.dtype.kind == "O":
        labels = labels.astype(str)
    relabeled = [
        relabel_by_size(np.unique(z, return_inverse=True)[1]) for z in np.atleast_2d(labels)
    ]
    if (cluster_count := np.max(relabeled) + 1) > MAX_CAPACITY:
        raise InputError(f"init has {cluster_count:,} clusters; the limit is {MAX_CAPACITY:,}.")
    return data.to_engine_order(np.array(relabeled, np.int16))


def _check_nonnegative_labels(labels: np.ndarray) -> None:
    """Reject negative labels, which ``predict`` and DBSCAN use for rows without a cluster."""
    if labels.dtype.kind == "O":
        is_negative = np.vectorize(lambda label: isinstance(label, Real) and label < 0)(labels)
    elif labels.dtype.kind in "if":
        is_negative = labels < 0
    else:
        return
    if is_negative.any():
        index = tuple(np.argwhere(is_negative)[0].tolist())
        raise InputError(
            f"init{list(index)} is {labels[index]}, but labels must not be negative. "
            "Assign every row to a cluster, numbered from 0."
        )
