"""Variational fits that read their rows in chunks, from a file or in minibatches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from dpjax.data import scan
from dpjax.data.chunked import StreamedFile, is_large_file, stream_file
from dpjax.data.repetition import estimate_weight_scale
from dpjax.data.scaling import Scaling
from dpjax.data.table import TableData, find_column, is_frame
from dpjax.data.weights import check_total_weight, convert_weights, separate_chunk_weights
from dpjax.errors import InputError
from dpjax.families.base import ComponentModel, Family
from dpjax.families.categories import MAX_LEVELS
from dpjax.families.columns import Columns, check_family
from dpjax.families.custom import Custom
from dpjax.fitting.registry import (
    NOT_ADDITIVE_MESSAGE,
    Method,
    MethodSpec,
    check_additive_statistics,
    resolve_method,
)
from dpjax.fitting.weighting import Weighting, create_row_reader, sum_log_base_measure
from dpjax.inference.context import FitContext
from dpjax.inference.streaming.data_pass import RowAssigner
from dpjax.inference.streaming.driver import (
    StreamingDriver,
)
from dpjax.inference.streaming.labeling_pass import run_labeling_pass
from dpjax.kernels.row_pass.rows import Model
from dpjax.posterior.input_rows import InputRows
from dpjax.posterior.labeling import has_discrete_columns
from dpjax.posterior.streamed import FileChunkReader, StreamedRepresentation
from dpjax.runtime import memory
from dpjax.runtime.checkpoints import Checkpoints
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.progress import Progress
from dpjax.runtime.threads import find_device, limit_blas_threads, use_engine_settings

# `bind_model` with all its arguments but the data, `family=` and `weighting=`.
type ModelBinder = Callable[..., tuple[Model, Dataset, bool, InputRows | None]]


def resolve_streamed_file(
    data: TableData, method: str | Method | None, has_groups: bool = False, **stream_options: Any
) -> StreamedFile | None:
    """Decide whether a fit streams ``data``.

    Parameters
    ----------
    data, method
        The arguments of ``fit``. None selects the default method.
    has_groups : bool
        Whether the fit has ``groups``.
    **stream_options
        Keyword arguments of ``stream_file``, used if ``data`` is the path of a large file.

    Returns
    -------
    StreamedFile or None
        The file to stream, or None if the rows are to be loaded into memory.

    Raises
    ------
    InputError
        If the fit cannot stream, and ``data`` is a ``StreamedFile`` or exceeds the memory.
    """
    spec, _ = resolve_method("slice" if method is None else method)
    can_stream = not has_groups and spec.plan_streaming is not None
    if not isinstance(data, StreamedFile):
        if not is_large_file(data):
            return None
        if can_stream:
            return stream_file(data, **stream_options)
        # Fail before reading a file whose float32 values alone exceed the available memory.
        file = stream_file(data)
        value_bytes = 4 * file.row_count * len(file.columns)
        workload = memory.Workload(
            file.row_count, 0, 0, 0, 0, chains=1, draws=0, unread=value_bytes
        )
        memory.check_memory(workload, find_device(None))
        return None
    if not can_stream:
        raise InputError(
            "Samplers and groups need all rows in memory; stream with 'vi' or 'svi', and without "
            f"groups. This fit has method={spec.name!r}{' and groups' if has_groups else ''}."
        )
    return data


def fit_file(
    file: StreamedFile,
    family: Family | Columns | None,
    bind_model: ModelBinder,
    spec: MethodSpec,
    options: Method,
    context: FitContext,
    open_checkpoints: Callable[..., Checkpoints],
    sample_weight: ArrayLike | str | None = None,
    deduplicate: bool = False,
) -> tuple[StreamedRepresentation, bool]:
    """Fit a streamed file.

    A resumed run repeats the deterministic scan that fixes the model and the subsample.

    Parameters
    ----------
    file : StreamedFile
        The rows.
    family : Family or Columns or None
        The argument of ``fit``.
    bind_model : callable
        Binds the prior and ``family`` to the subsample.
    spec : MethodSpec
        A method that supports streaming.
    options : VI or SVI
        The options of the method.
    context : FitContext
        The run settings, without checkpoints.
    open_checkpoints : callable
        Opens the checkpoints for the model and the subsample.
    sample_weight, deduplicate
        The arguments of ``fit``, with the default of ``deduplicate`` resolved.

    Returns
    -------
    tuple[StreamedRepresentation, bool]
        The result, and whether its columns have names.

    Raises
    ------
    InputError
        If the file has an invalid value, or ``family`` is not conjugate.
    """
    assert spec.plan_streaming is not None
    plan = spec.plan_streaming(options, file.row_count, len(file.columns))
    sample_size = file.sample_rows or plan.sample_size
    if isinstance(sample_weight, str):
        weights: str | np.ndarray | None = find_column(sample_weight, file.columns)
    else:
        weights = None if sample_weight is None else convert_weights(sample_weight, file.row_count)
    model, sample, chunks = _bind_sample(
        file, sample_size, family, bind_model, context.progress, weights, deduplicate
    )
    assigner = create_assigner(model.family, sample.scaling, sample.device)
    weight_inputs = {} if weights is None else {"sample_weight": weights}
    with use_engine_settings(sample.device), limit_blas_threads():
        context = replace(context, checkpoints=open_checkpoints(model, sample, **weight_inputs))
        driver = StreamingDriver(model, sample, chunks, assigner, plan, context)
        result = driver.run()
        if has_discrete_columns(sample.scaling):
            result = run_labeling_pass(driver, result)
        draws, seed = context.schedule.draws, context.seed
        representation = StreamedRepresentation(model, assigner, result, file, draws, seed)
    if sample.weight_summary:
        total = float(representation.stats[0, :, 0].sum())
        representation.data.weight_summary = sample.weight_summary | {"total": total}
    return representation, chunks.has_column_names


def _bind_sample(
    file: StreamedFile,
    sample_size: int,
    family: Family | Columns | None,
    bind_model: ModelBinder,
    progress: Progress,
    weights: str | np.ndarray | None = None,
    deduplicate: bool = False,
) -> tuple[Model, Dataset, FileChunkReader]:
    """Scan ``file``, bind the model to ``sample_size`` of its rows, and create its reader."""
    if isinstance(family, Columns | None):
        column_families = {
            find_column(name, file.columns): part
            for key, part in (family or Columns()).families.items()
            for name in (key if isinstance(key, tuple) else [key])
        }
    else:
        check_family("family", family)
        column_families = dict.fromkeys(file.columns, family)
    if any(isinstance(part, Custom) for part in column_families.values()):
        raise InputError(NOT_ADDITIVE_MESSAGE)
    max_levels = {
        name: MAX_LEVELS
        for name, part in column_families.items()
        if part and part.support == "category"
    }
    progress.start_phase("scanning", file.row_count, "rows")
    row_indices, sample = scan.scan_file(file, sample_size, max_levels, progress.advance)
    with scan.report_file_row_numbers(row_indices):
        sample, sample_weights = separate_chunk_weights(sample, row_indices, weights)
    check_total_weight(sample_weights.mean() * file.row_count)
    weighting = Weighting(None if weights is None else sample_weights, deduplicate)

    identifiers = []
    if is_frame(sample) and len(sample) < file.row_count:
        identifiers = scan.find_row_number_columns(sample, file.row_count, column_families)
    if len(identifiers) == sample.shape[1]:
        identifiers = []
    if identifiers:
        explicit = family.families if isinstance(family, Columns) else {}
        family = Columns({**explicit, tuple(identifiers): None})
    with scan.report_file_row_numbers(row_indices):
        model, rows, has_column_names, input_rows = bind_model(
            sample, family=family, weighting=weighting
        )
    check_additive_statistics(model)
    excluded = rows.scaling.excluded_columns | dict.fromkeys(identifiers, "an identifier")
    rows.scaling = replace(rows.scaling, excluded_columns=excluded)
    reader = FileChunkReader(file, rows.scaling, has_column_names, weights)
    if input_rows is None:
        return model, rows, reader
    # The passes read every row, so the subsample also keeps its copies and its rows of weight 0.
    data = input_rows.data
    assert data.weights is not None and data.weight_summary is not None
    assigner = RowAssigner(model.family, rows.scaling, rows.device)
    component_model, rows = assigner.create_tiles(
        data.values, data.row_count, "shuffled", data.weights
    )
    model, rows.weight_summary = model._replace(family=component_model), data.weight_summary
    if data.row_count == file.row_count:
        return model, rows, replace(reader, weights=data.weights, mean_weight=data.mean_weight)
    scale = 1.0
    if data.weight_summary["reduced"]:
        read_rows, is_unordered = create_row_reader(data.values, data.scaling)
        positive_rows = np.flatnonzero(sample_weights)
        stated_weights = None if weights is None else sample_weights[positive_rows]
        scale = estimate_weight_scale(
            read_rows(positive_rows), is_unordered, stated_weights, data.row_count / file.row_count
        )
    rows.weight_summary = data.weight_summary | {
        "scale": scale,
        "distinct_rows": None,
        "unfitted_rows": None,
    }
    mean_weight = scale * float(sample_weights.mean())
    return model, rows, replace(reader, weight_scale=scale, mean_weight=mean_weight)


def create_assigner(family: ComponentModel, scaling: Scaling, device: jax.Device) -> RowAssigner:
    """Create a ``RowAssigner`` that also sums log h(x), the base measure of count families."""
    return RowAssigner(family, scaling, device, partial(sum_log_base_measure, family, scaling))
