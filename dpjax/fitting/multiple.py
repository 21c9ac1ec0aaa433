"""``fit_many``: validates every data set, batches compatible ones, and fits the rest singly."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
from numpy.typing import ArrayLike

from dpjax.data.chunked import StreamedFile
from dpjax.data.column_types import ColumnTypes, check_column_types
from dpjax.data.frames import is_foreign_frame
from dpjax.data.known_labels import extract_known_labels
from dpjax.data.table import is_frame, is_series, is_sparse
from dpjax.errors import InputError
from dpjax.families.base import Family
from dpjax.families.columns import Columns, check_family
from dpjax.fitting import semisupervised, streaming
from dpjax.fitting.methods import (
    check_model,
    check_options,
    check_prior,
    complete_options,
    should_merge_by_default,
)
from dpjax.fitting.registry import Method, MethodSpec
from dpjax.fitting.single import bind_model, fit
from dpjax.fitting.weighting import Weighting, resolve_deduplicate, separate_weights
from dpjax.inference.batched.batch import (
    MAX_STATISTIC_COUNT,
    Batch,
    Problem,
    compute_max_dataset_count,
    compute_structure_key,
    get_padded_row_count,
)
from dpjax.inference.context import FitContext, Schedule
from dpjax.inference.mcmc.schedule import FIRST_CHECK_DRAW_COUNT
from dpjax.posterior.input_rows import InputRows, restore_input_rows
from dpjax.posterior.levels import resolve_level
from dpjax.posterior.result import Posterior
from dpjax.posterior.types import TableLike
from dpjax.priors.base import Prior
from dpjax.runtime import memory
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.progress import Progress
from dpjax.runtime.threads import (
    count_workers,
    find_device,
    limit_blas_threads,
    map_in_threads,
    use_engine_settings,
)

# A data set beyond these limits saturates the workers, or their buffers, without batching.
MAX_BATCHED_CHAINS, MAX_CHAIN_STATISTICS = 256, 4096
# The minimum capacity of a stored draw, for the memory estimate.
MIN_STORED_CAPACITY = 8

type Settings = tuple[MethodSpec, Method, Schedule]
type DataSource = TableLike | StreamedFile
type PerDataset = Iterable[ArrayLike | None] | Mapping[Any, ArrayLike | None]


class FitManyOptions(TypedDict, total=False):
    """The keyword arguments of ``fit_many`` that do not affect its return type."""

    prior: Prior | None
    family: Family | Columns | None
    column_types: ColumnTypes
    sample_weight: PerDataset | str | None
    deduplicate: bool | None
    known_labels: PerDataset | str | None
    method: str | Method
    chains: int | None
    warmup: int | None
    draws: int | None
    thin: int
    max_sweeps: int | None
    init: PerDataset | None
    loss: str
    merge: bool | None
    cluster_count: int | None
    seed: int
    device: jax.Device | str | None
    progress: bool | None


# A mapping is also an iterable, and takes precedence here as it does at run time.
@overload
def fit_many[Key](  # type: ignore[overload-overlap]
    datasets: Mapping[Key, DataSource],
    *,
    errors: Literal["raise"] = ...,
    **options: Unpack[FitManyOptions],
) -> dict[Key, Posterior]: ...
@overload
def fit_many[Key](  # type: ignore[overload-overlap]
    datasets: Mapping[Key, DataSource],
    *,
    errors: Literal["raise", "return"],
    **options: Unpack[FitManyOptions],
) -> dict[Key, Posterior | InputError]: ...
@overload
def fit_many(
    datasets: Iterable[DataSource],
    *,
    errors: Literal["raise"] = ...,
    **options: Unpack[FitManyOptions],
) -> list[Posterior]: ...
@overload
def fit_many(
    datasets: Iterable[DataSource],
    *,
    errors: Literal["raise", "return"],
    **options: Unpack[FitManyOptions],
) -> list[Posterior | InputError]: ...
def fit_many(
    datasets: Iterable[DataSource] | Mapping[Any, DataSource],
    *,
    prior: Prior | None = None,
    family: Family | Columns | None = None,
    column_types: ColumnTypes = None,
    sample_weight: PerDataset | str | None = None,
    deduplicate: bool | None = None,
    known_labels: PerDataset | str | None = None,
    method: str | Method = "auto",
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int = 1,
    max_sweeps: int | None = None,
    init: PerDataset | None = None,
    loss: str = "vi",
    merge: bool | None = None,
    cluster_count: int | None = None,
    seed: int = 0,
    device: jax.Device | str | None = None,
    progress: bool | None = None,
    errors: Literal["raise", "return"] = "raise",
) -> list[Any] | dict[Any, Any]:
    """Fit an independent mixture to each of several data sets.

    Each data set has its own default prior, stopping rule and diagnostics, and its result does
    not depend on the others. Small data sets with the same model structure are fitted in
    batches that share compiled functions.

    Parameters
    ----------
    datasets : iterable or mapping
        The data sets, each in any form that `fit` accepts. Their row counts and columns may differ.
    sample_weight, known_labels : column name, iterable or mapping, optional
        The name of a column of every data set; or the values or None for each data set, in the
        order or under the keys of ``datasets``.
    prior, family, column_types, deduplicate, method, chains, warmup, draws, thin, max_sweeps
        As for `fit`. They apply to every data set.
    init : iterable or mapping, optional
        Initial labels or None for each data set, in the order or under the keys of ``datasets``.
    loss, merge, cluster_count, seed, progress
        As for `fit`.
    device : str or jax.Device, optional
        The single device that runs all fits. The default is JAX's default device.
    errors : {"raise", "return"}, default "raise"
        With ``"return"``, the result for an invalid data set is its ``InputError``, and the
        other data sets are fitted.

    Returns
    -------
    list of Posterior or dict
        One result per data set: a dictionary with the same keys if ``datasets`` is a mapping,
        and otherwise a list.

    Raises
    ------
    InputError
        If an option is invalid, or with ``errors="raise"`` if a data set is. The message names
        the data set. Data sets that are not streamed are validated before any is fitted.

    Examples
    --------
    >>> import dpjax
    >>> faithful = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> posts = dpjax.fit_many({"first": faithful[:140], "last": faithful[140:]}, method="vi")
    >>> {name: len(post.labels) for name, post in posts.items()}
    {'first': 140, 'last': 132}
    """
    if errors not in ("raise", "return"):
        raise InputError(f"errors must be 'raise' or 'return', not {errors!r}.")
    spec, method_options, schedule, seed = check_options(
        method, chains, warmup, draws, thin, max_sweeps, loss, seed
    )
    level = resolve_level(merge, cluster_count, should_merge_by_default(family, prior))
    prior, local_device = check_prior(prior), find_device(device)
    if not isinstance(family, Columns | None):
        check_family("family", family)
    type_options = check_column_types(column_types, family)
    data_by_key = _convert_to_dict("datasets", datasets)
    init_by_key = _match_datasets("init", init, data_by_key, "labels")
    weights_by_key = _match_datasets("sample_weight", sample_weight, data_by_key, "weights")
    known_by_key = _match_datasets("known_labels", known_labels, data_by_key, "labels")
    deduplicate = resolve_deduplicate(deduplicate, family)
    results: dict[Any, Any] = dict.fromkeys(data_by_key)

    def record_error(key: Hashable, error: InputError) -> None:
        results[key] = InputError(f"Data set {key!r}: {error}")
        if errors == "raise":
            raise results[key] from None

    problems: dict[Any, Problem] = {}
    settings_by_key: dict[Any, Settings] = {}
    input_rows_by_key: dict[Any, InputRows] = {}
    for key, data in data_by_key.items():
        try:
            if streaming.resolve_streamed_file(data, method_options):
                continue
            known = None
            if known_by_key[key] is not None:
                semisupervised.check_method(spec, method_options, is_streamed=False)
                data, known = extract_known_labels(data, known_by_key[key])
            data, weights = separate_weights(data, weights_by_key[key])
            weighting = Weighting(weights, deduplicate, spec.is_sampler)
            model, rows, has_column_names, input_rows = bind_model(
                data,
                prior,
                family,
                local_device,
                "given",
                weighting=weighting,
                column_types=type_options,
            )
            labels = input_rows.select_labels(init_by_key[key]) if input_rows else init_by_key[key]
            # A batch gets its width from the data sets, and not from more chains.
            settings = settings_by_key[key] = complete_options(
                method_options, schedule, model, rows, selects_chains=False, supports_scans=False
            )
            labels = check_model(*settings[:2], model, rows, labels, schedule.chains)
            if known:
                semisupervised.check_model(model, rows, known, cluster_count)
                continue
        except InputError as error:
            record_error(key, error)
            continue
        if _can_batch(
            *settings[:2], schedule.chains, Problem(model, rows, has_column_names, labels)
        ):
            # The user's array may change, so copy it.
            # Padding lets results share compiled functions.
            values, padded_row_count = rows.values.copy(), get_padded_row_count(rows.row_count)
            rows = Dataset(
                values, rows.scaling, local_device, model.family, padded_row_count=padded_row_count
            )
            problems[key] = Problem(model, rows, has_column_names, labels)
            if input_rows:
                input_rows_by_key[key] = input_rows

    if spec.is_sampler:
        draws = schedule.draws or FIRST_CHECK_DRAW_COUNT
        workloads = [
            memory.Workload.from_fit(
                problem.data,
                problem.model.family.statistic_count,
                MIN_STORED_CAPACITY,
                schedule.chains,
                draws,
            )
            for problem in problems.values()
        ]
        memory.check_result_memory(workloads, local_device)

    def fit_batch(keys: list[Any]) -> None:
        spec, method_options, schedule = settings_by_key[keys[0]]
        assert spec.run_batched is not None
        # The progress display counts data sets, so their own phases are not shown.
        context = FitContext(schedule, seed, Progress(False))
        batch = Batch([problems[key] for key in keys])
        for index, representation in spec.run_batched(method_options, batch, context):
            key = keys[index]
            if key in input_rows_by_key:
                restore_input_rows(representation, input_rows_by_key[key], seed)
            results[key] = Posterior(
                representation, spec.name, loss, problems[key].has_column_names, seed
            )
            display.advance(1)

    run_lengths: dict[str, Any] = vars(schedule) | {"chains": chains}
    fit_unbatched = partial(
        fit,
        prior=prior,
        family=family,
        column_types=column_types,
        deduplicate=deduplicate,
        method=method_options,
        loss=loss,
        seed=seed,
        device=local_device,
    )
    with closing(Progress(progress)) as display:
        display.start_phase(
            "fitting", sum(result is None for result in results.values()), "data sets"
        )
        if batches := list(
            _split_into_batches(problems, settings_by_key, count_workers(local_device))
        ):
            with use_engine_settings(local_device), limit_blas_threads():
                map_in_threads(local_device, fit_batch, batches)
        for key in [key for key, result in results.items() if result is None]:
            try:
                results[key] = fit_unbatched(
                    data_by_key[key],
                    **run_lengths,
                    sample_weight=weights_by_key[key],
                    known_labels=known_by_key[key],
                    init=init_by_key[key],
                    progress=False,
                )
            except InputError as error:
                record_error(key, error)
            display.advance(1)
    for result in results.values():
        if isinstance(result, Posterior):
            result._set_level(level)
    return results if isinstance(datasets, Mapping) else list(results.values())


def _convert_to_dict(name: str, items: object) -> dict[Any, Any]:
    if isinstance(items, Mapping):
        return dict(items)
    is_single = isinstance(items, str | bytes | os.PathLike) or is_frame(items) or is_sparse(items)
    is_single |= is_foreign_frame(items)
    # The rows of a matrix could be data sets, but the matrix is more likely one data set.
    is_single |= name == "datasets" and not is_series(items) and getattr(items, "ndim", 0) == 2
    if is_single or not isinstance(items, Iterable):
        raise InputError(
            f"{name} must be a list or a dictionary, with an entry for each data set, not one "
            f"{type(items).__name__}. For a single data set, use dpjax.fit."
        )
    return dict(enumerate(items))


def _match_datasets(
    name: str, argument: object, data_by_key: dict[Any, Any], description: str
) -> dict[Any, Any]:
    """Get the value of a per-row argument for each data set. A column name applies to all."""
    if argument is None or (isinstance(argument, str) and name != "init"):
        return dict.fromkeys(data_by_key, argument)
    values_by_key = _convert_to_dict(name, argument)
    if unmatched_keys := values_by_key.keys() ^ data_by_key.keys():
        raise InputError(
            f"{name} must have {description} or None for each data set, under the same keys or "
            f"indices. These are in only one of {name} and datasets: {list(unmatched_keys)[:20]}."
        )
    return values_by_key


def _can_batch(spec: MethodSpec, method_options: Method, chains: int, problem: Problem) -> bool:
    family, data = problem.model.family, problem.data
    return (
        spec.run_batched is not None
        and spec.can_batch(method_options, problem.init)
        and bool(get_padded_row_count(data.row_count))
        and not is_sparse(data.values)
        and data.weights is None
        and family.is_conjugate
        and family.statistic_count <= MAX_STATISTIC_COUNT
        and chains <= min(MAX_BATCHED_CHAINS, MAX_CHAIN_STATISTICS // family.statistic_count)
    )


def _split_into_batches(
    problems: dict[Any, Problem], settings: dict[Any, Settings], worker_count: int
) -> Iterator[list[Any]]:
    """Yield keys of problems with the same structure and settings, balanced among the workers."""
    buckets: dict[Hashable, list[Any]] = defaultdict(list)
    for key in sorted(problems, key=lambda key: problems[key].data.row_count):
        buckets[compute_structure_key(problems[key]), settings[key][1:]].append(key)
    for keys in sorted(buckets.values(), key=len, reverse=True):
        batch_count = min(
            worker_count
            * -(-len(keys) // (worker_count * compute_max_dataset_count(problems[keys[0]]))),
            len(keys),
        )
        yield from (keys[first::batch_count] for first in range(batch_count))
