"""The inference methods that ``fit`` accepts, and what each of them supports.

To add a method, add its ``MethodSpec`` to ``METHOD_SPECS``. A subclass of ``Sampler`` needs only
``create_sampler_spec``.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from dpjax.data.table import is_sparse
from dpjax.errors import InputError
from dpjax.fitting import runners
from dpjax.fitting.automatic import Auto
from dpjax.inference.batched.batch import Batch
from dpjax.inference.context import FitContext
from dpjax.inference.hdp.driver import HDPDriver
from dpjax.inference.mcmc.driver import run_truncated_mcmc
from dpjax.inference.streaming.driver import (
    MAX_SVI_STEPS,
    StreamingPlan,
    plan_streamed_vi,
    plan_svi,
)
from dpjax.kernels import KGW, NUTS, VI, Blocked, Collapsed, Slice, Walker
from dpjax.kernels.mcmc.sweep import Sampler
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi.svi import SVI
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.runtime.dataset import Dataset

type Method = Auto | Sampler | VI | SVI
type InitialLabels = np.ndarray | None

NOT_ADDITIVE_MESSAGE = (
    "A Custom family's statistics do not add over batches, so it cannot be streamed or fitted by "
    "'svi' or partial_fit. Use a built-in family, or 'vi' on rows that are in memory."
)


@dataclass(frozen=True)
class MethodSpec:
    """How to validate and run one inference method.

    Every callable takes the method's options, an instance of ``options_type``, as its first
    argument. None in place of a callable means that the method lacks that mode.

    Attributes
    ----------
    name : str
        The value of ``method=`` that selects the method with default options.
    options_type : type
        The class of the method's options.
    validate_model : callable
        Raises ``InputError`` if the method cannot fit a model to the rows.
    run_inference : callable
        Fits rows that are in memory.
    run_grouped : callable or None
        Fits rows with ``groups``.
    run_batched : callable or None
        Fits a batch of small data sets. Without it, ``fit_many`` fits them one at a time.
    can_batch : callable
        Whether ``run_batched`` supports the options and the initial labels.
    plan_streaming : callable or None
        Plans the fit of a streamed file from its row count and its values per row.
    describe_options : callable
        The option values that identify a run in a checkpoint.
    is_sampler : bool
        Whether the method has chains, and takes ``warmup``, ``thin`` and ``max_sweeps``.
    supports_row_sharding : bool
        Whether several devices can divide the rows.
    reads_chunks : bool
        Whether it reads even rows in memory by chunks, which excludes ``init`` and ``shard``.
    """

    name: str
    options_type: type[Method]
    validate_model: Callable[[Any, Model, Dataset], None]
    run_inference: Callable[[Any, Model, Dataset, Any, FitContext], PosteriorRepresentation]
    run_grouped: (
        Callable[[Any, HDPDriver, InitialLabels, FitContext], PosteriorRepresentation] | None
    ) = None
    run_batched: (
        Callable[[Any, Batch, FitContext], Iterator[tuple[int, PosteriorRepresentation]]] | None
    ) = None
    can_batch: Callable[[Any, InitialLabels], bool] = lambda options, init: True
    plan_streaming: Callable[[Any, int, int], StreamingPlan] | None = None
    describe_options: Callable[[Any], dict[str, object]] = vars
    is_sampler: bool = False
    supports_row_sharding: bool = True
    reads_chunks: bool = False


def create_sampler_spec(name: str, options_type: type[Sampler], **overrides: Any) -> MethodSpec:
    """Create the specification of a sampler that runs under the standard stopping rule.

    Parameters
    ----------
    name : str
        The value of ``method=`` that selects the sampler.
    options_type : type
        The subclass of ``Sampler``.
    **overrides
        Values for other attributes of ``MethodSpec``.

    Returns
    -------
    MethodSpec
        By default, the sampler supports batching and row sharding, but not groups.
    """
    spec = MethodSpec(
        name,
        options_type,
        _validate_sampler_model,
        runners.run_sampler,
        run_batched=runners.run_batched_sampler,
        is_sampler=True,
    )
    return replace(spec, **overrides)


def _validate_sampler_model(kernel: Sampler, model: Model, data: Dataset) -> None:
    kernel.check_model(model, data.row_count, is_sparse(data.values))


def _validate_vi_model(options: VI, model: Model, data: Dataset) -> None:
    if not model.family.has_fixed_support:
        raise InputError(
            "VI cannot fit a distribution whose support depends on its parameters. "
            "The methods 'slice', 'walker', 'kgw', 'collapsed' and 'blocked' can."
        )


def check_additive_statistics(model: Model) -> None:
    """Raise ``InputError`` unless the statistics of ``model`` can be summed over chunks of rows."""
    if not model.family.is_conjugate:
        raise InputError(NOT_ADDITIVE_MESSAGE)


def _describe_svi_options(options: SVI) -> dict[str, object]:
    """Represent the learning-rate schedule, which may be a function, by its values."""
    with jax.enable_x64(True):
        step_sizes = options.compute_learning_rates(options.steps or MAX_SVI_STEPS)
    return vars(options) | {"schedule": step_sizes.tolist()}


_run_truncated_sampler = partial(runners.run_sampler, driver=run_truncated_mcmc)
_SLICE_SPEC = create_sampler_spec("slice", Slice, run_grouped=runners.run_grouped_sampler)

METHOD_SPECS: tuple[MethodSpec, ...] = (
    # Until the data are read, "auto" is validated as "slice".
    replace(_SLICE_SPEC, name="auto", options_type=Auto),
    _SLICE_SPEC,
    create_sampler_spec("walker", Walker),
    create_sampler_spec("kgw", KGW),
    create_sampler_spec("collapsed", Collapsed, supports_row_sharding=False),
    create_sampler_spec("blocked", Blocked, run_inference=_run_truncated_sampler, run_batched=None),
    create_sampler_spec("nuts", NUTS, run_inference=_run_truncated_sampler, run_batched=None),
    MethodSpec(
        "vi",
        VI,
        _validate_vi_model,
        runners.run_vi,
        run_grouped=runners.run_grouped_vi,
        run_batched=runners.run_batched_vi,
        can_batch=lambda options, init: options.moves and not options.truncation and init is None,
        plan_streaming=plan_streamed_vi,
    ),
    MethodSpec(
        "svi",
        SVI,
        lambda options, model, data: check_additive_statistics(model),
        runners.run_svi,
        plan_streaming=plan_svi,
        describe_options=_describe_svi_options,
        reads_chunks=True,
    ),
)


def resolve_method(method: object) -> tuple[MethodSpec, Method]:
    """Find the specification and the options for the ``method`` argument of ``fit``.

    Parameters
    ----------
    method : str or Sampler or VI or SVI
        A method name, or an instance of a registered options class or of a subclass of one.

    Returns
    -------
    tuple[MethodSpec, Method]
        The specification, and ``method`` itself or the default options.

    Raises
    ------
    InputError
        If ``method`` is not registered.
    """
    by_name = {spec.name: spec for spec in METHOD_SPECS}
    if isinstance(method, str) and method in by_name:
        return by_name[method], by_name[method].options_type()
    # The most derived class decides, because NUTS is a subclass of Blocked.
    for base in type(method).__mro__:
        for spec in METHOD_SPECS:
            if base is spec.options_type and isinstance(method, spec.options_type):
                return spec, method
    raise InputError(f"method must be one of {', '.join(map(repr, by_name))}, not {method!r}.")
