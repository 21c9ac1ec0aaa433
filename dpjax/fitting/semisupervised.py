"""Fits with ``known_labels``: the extended model, its initial labels, and its result."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dpjax.data.known_labels import KnownLabels
from dpjax.data.table import is_sparse
from dpjax.errors import InputError
from dpjax.families.known_classes import KnownClasses
from dpjax.families.product import Product
from dpjax.fitting.registry import Method, MethodSpec
from dpjax.inference.context import FitContext
from dpjax.inference.mcmc.initialization import INITIALIZATION_VI, initialize_chains
from dpjax.inference.vi.restarts import fit_restarts
from dpjax.kernels import NUTS
from dpjax.kernels.mcmc.sweep import Sampler
from dpjax.kernels.row_pass.rows import Model
from dpjax.partitions.classes import (
    estimate_cluster_classes,
    find_cluster_classes,
    separate_classes,
)
from dpjax.partitions.discriminant import MAX_SAMPLE_ROWS, select_real_columns
from dpjax.partitions.distances import relabel_by_size, select_evenly_spaced
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.runtime.checkpoints import NO_CHECKPOINTS
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.grouped_dataset import ExtendedDataset
from dpjax.runtime.scoring import sample_partitions

type Inference = Callable[
    [Method, Model, Dataset, np.ndarray | None, FitContext], PosteriorRepresentation
]


def check_method(spec: MethodSpec, options: Method, is_streamed: bool) -> None:
    """Raise ``InputError`` unless the method supports ``known_labels``."""
    if is_streamed or spec.reads_chunks or isinstance(options, NUTS):
        raise InputError(
            f"known_labels is not for {'a streamed file' if is_streamed else repr(spec.name)}. "
            "Use method='vi' or a Gibbs sampler, on rows that are in memory."
        )


def check_model(model: Model, data: Dataset, known: KnownLabels, cluster_count: int | None) -> None:
    """Raise ``InputError`` unless the model, the data and ``cluster_count`` suit ``known``."""
    known.check_cluster_count(cluster_count)
    if is_sparse(data.values):
        raise InputError("known_labels needs dense data. Convert the matrix with .toarray().")
    if len(known.classes) > model.prior.max_components:
        raise InputError(
            f"known_labels has {len(known.classes)} classes, and the prior allows at most "
            f"{model.prior.max_components} components."
        )


def fit_known_labels(
    run_inference: Inference,
    codes: np.ndarray,
    options: Method,
    model: Model,
    data: Dataset,
    init: np.ndarray | None,
    context: FitContext,
) -> PosteriorRepresentation:
    """Fit ``model`` under the constraint that no component has rows of two known classes.

    Parameters
    ----------
    run_inference : callable
        Fits a model, given the last five arguments of this function.
    codes : numpy.ndarray of shape (row_count,)
        The class index of each row of ``data``, or -1, in the user's order.
    options, model, data, init, context
        The arguments that ``run_inference`` would get without the constraint.

    Returns
    -------
    PosteriorRepresentation
        The result in terms of ``model`` and ``data``, without the column of the classes.
    """
    if codes.max() < 0:
        return run_inference(options, model, data, init, context)
    if init is None:
        init = _fit_initial_labels(options, model, data, context)
    # Only classes with a row of positive weight are part of the model.
    classes = np.unique(codes[codes >= 0])
    codes = np.where(codes < 0, -1, classes.searchsorted(codes))
    labeled_data, codes = ExtendedDataset(data, codes), data.to_engine_order(codes)
    # A component that a birth leaves without labeled rows could never regain them.
    known_rows = np.flatnonzero(codes >= 0)
    labeled_data.required_rows = known_rows[select_evenly_spaced(len(known_rows), MAX_SAMPLE_ROWS)]
    init = np.array([_create_feasible_labels(model, data, z, codes) for z in init], np.int16)
    if not isinstance(options, Sampler):
        # The restarts have been run without the constraint, and the search refines the best one.
        context = context.replace_chain_count(1)
    tile_height = len(data.take_rows(slice(1)))
    family = Product(
        (model.family, KnownClasses(len(classes))),
        (tuple(range(tile_height)), (tile_height,)),
    )
    representation = run_inference(
        options, model._replace(family=family), labeled_data, init, context
    )
    data.get_rows(labeled_data.get_rows().tiles.dtype)
    _remove_class_part(representation, model, data)
    return representation


def _fit_initial_labels(
    options: Method, model: Model, data: Dataset, context: FitContext
) -> np.ndarray:
    """Draw labels (1 or chains, row_count) from variational fits that ignore the classes.

    Under mean-field updates, a component keeps its class, so the initial one must be right.
    """
    context = replace(context, checkpoints=NO_CHECKPOINTS)
    if isinstance(options, Sampler):
        return np.asarray(initialize_chains(options, model, data, None, context).labels)
    context.progress.start_phase("starting", None, "iterations")
    (start,) = fit_restarts(model, data, INITIALIZATION_VI, context)
    return sample_partitions(model, data, start.state, 1, context.seed)


def _create_feasible_labels(
    model: Model, data: Dataset, labels: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Change ``labels`` so that they satisfy the constraint and the prior's component limit."""

    def read_points(row_indices: np.ndarray) -> np.ndarray:
        return select_real_columns(data.take_rows(row_indices), data.scaling.supports)

    labels = relabel_by_size(labels)
    classes = estimate_cluster_classes(labels, codes, read_points)
    labels = separate_classes(labels, codes, classes=classes)
    if labels.max() < model.prior.max_components:
        return labels
    return find_cluster_classes(labels, codes).clip(min=0)[labels]


def _remove_class_part(
    representation: PosteriorRepresentation, model: Model, data: Dataset
) -> None:
    """Make ``representation`` describe the columns of ``model`` alone."""
    # Variational partitions and traces are computed on first use, and must be constrained.
    attributes: dict[str, Any] = vars(representation)
    attributes.update(partitions=representation.partitions, patterns=None)
    attributes.update(traces=representation.traces)
    statistic_count = model.family.statistic_count
    representation.model = representation.model._replace(family=model.family)
    representation.data, representation.hyper = data, representation.hyper[0]
    representation.stats = representation.stats[..., :statistic_count]
    if state := attributes.get("state"):
        attributes["state"] = state._replace(
            stats=state.stats[:, :statistic_count], hyper=state.hyper[0]
        )
