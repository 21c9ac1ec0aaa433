"""Incremental variational fits, one batch of rows at a time, for ``partial_fit``."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from dpjax.data import conversion
from dpjax.data.scaling import Scaling
from dpjax.data.table import Matrix, TableData
from dpjax.data.weights import convert_weights
from dpjax.errors import InputError
from dpjax.fitting.registry import check_additive_statistics
from dpjax.fitting.streaming import create_assigner
from dpjax.inference.context import FitContext, Schedule
from dpjax.inference.streaming.data_pass import (
    AccumulatedStatistics,
    MemoryChunkReader,
    concatenate_chunks,
)
from dpjax.inference.streaming.driver import (
    StreamingResult,
    update_state,
)
from dpjax.inference.streaming.retained_search import (
    RetainedRowSearch,
    clear_empty_components,
    reassign_statistics,
)
from dpjax.inference.vi import merge_moves
from dpjax.inference.vi.restarts import fit_restarts
from dpjax.inference.vi.result import VariationalResult
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi
from dpjax.posterior.representations import VariationalRepresentation
from dpjax.posterior.result import Posterior
from dpjax.posterior.streamed import StreamedPosterior, StreamedRepresentation
from dpjax.runtime.dataset import expand_columns
from dpjax.runtime.precision import run_with_precision_fallback
from dpjax.runtime.progress import Progress
from dpjax.runtime.threads import limit_blas_threads, use_engine_settings

# The maximum number of rows that each selection rule of a data pass retains.
RETAINED_ROW_COUNT = 2048
# Arrays are padded to at least this row count, so that batches share compiled functions.
MIN_PADDED_ROW_COUNT = 8192
RESTART_SCHEDULE = Schedule(chains=4, warmup=None, draws=None, thin=1, max_sweeps=None)


@dataclass(frozen=True)
class IncrementalFit:
    """The state of ``partial_fit``: a few thousand retained rows, and statistics of the others.

    Attributes
    ----------
    model, scaling, has_column_names
        The model and the column description, which the first batch fixes.
    state : VariationalState
        The variational parameters given all rows so far.
    row_indices : numpy.ndarray of shape (retained_count,)
        The index of each retained row among all rows so far.
    values : matrix of shape (retained_count, column_count)
        The retained rows.
    frozen_statistics : AccumulatedStatistics or None
        The summed statistics of the discarded rows; None after the first batch.
    total_row_count : int
        The number of rows in all batches so far.
    weights : numpy.ndarray of shape (retained_count,)
        The weight of each retained row.
    weight_scale : float
        The factor by which the first batch's weights were reduced, which later batches share.
    """

    model: Model
    scaling: Scaling
    has_column_names: bool
    state: cavi.VariationalState
    row_indices: np.ndarray
    values: Matrix
    frozen_statistics: AccumulatedStatistics | None
    total_row_count: int
    weights: np.ndarray
    weight_scale: float

    @classmethod
    def from_posterior(cls, post: Posterior) -> Self:
        """Continue the in-memory variational fit ``post``, retaining all of its rows."""
        representation = post._representation
        assert isinstance(representation, VariationalRepresentation)
        data = representation.data
        check_additive_statistics(representation.model)
        if data.known_labels:
            raise InputError("partial_fit cannot continue a fit with known_labels; call fit.")
        return cls(
            representation.model,
            data.scaling,
            post._has_column_names,
            representation.state,
            row_indices=np.arange(data.row_count),
            values=expand_columns(data.observed, data.scaling),
            frozen_statistics=None,
            total_row_count=data.row_count,
            weights=post.fitted_weights,
            weight_scale=data.weight_summary["scale"] if data.weight_summary else 1.0,
        )

    def add(
        self,
        batch: TableData,
        options: cavi.VI,
        device: jax.Device,
        draws: int | None,
        seed: int,
        show_progress: bool,
        sample_weight: ArrayLike | None = None,
    ) -> tuple["IncrementalFit", StreamedPosterior]:
        """Update the fit with one more batch.

        Parameters
        ----------
        batch : table of shape (row_count, column_count)
            New rows with the columns of the first batch.
        options : VI
            The options of the search.
        device : jax.Device
            The device that runs the passes over the rows.
        draws : int or None
            The number of partitions that the posterior draws, or None for the default.
        seed : int
            The random seed.
        show_progress : bool
            Whether to display progress.
        sample_weight : array_like of shape (row_count,), optional
            The weight of each new row.

        Returns
        -------
        tuple[IncrementalFit, StreamedPosterior]
            The new state, and the posterior given all batches so far.

        Raises
        ------
        InputError
            If ``batch`` has an invalid value or a category that the first batch lacked.
        """
        new_values = conversion.convert_new_rows(batch, self.scaling, self.has_column_names)
        self._check_categories(new_values)
        total_row_count = self.total_row_count + new_values.shape[0]
        row_indices = np.r_[self.row_indices, self.total_row_count : total_row_count]
        values = concatenate_chunks([self.values, new_values])
        new_weights = np.full(new_values.shape[0], self.weight_scale)
        if sample_weight is not None:
            new_weights *= convert_weights(sample_weight, len(new_weights))
        weights = np.concatenate([self.weights, new_weights])
        assigner = create_assigner(self.model.family, self.scaling, device)
        family, data = assigner.create_tiles(values, MIN_PADDED_ROW_COUNT, "shuffled", weights)
        model, rng = (
            self.model._replace(family=family),
            np.random.default_rng([seed, total_row_count]),
        )
        zero = np.zeros(1, int)
        frozen = self.frozen_statistics or AccumulatedStatistics(
            np.asarray(self.state.stats[:0]), 0.0, zero[:0], zero, zero, 0.0
        )
        search = RetainedRowSearch(model, data, options, rng, frozen_statistics=frozen)
        with (
            use_engine_settings(device),
            limit_blas_threads(),
            closing(Progress(show_progress)) as progress,
        ):
            progress.start_phase("fitting", None, "iterations")
            initial_state = self.state
            if total_row_count <= RETAINED_ROW_COUNT:
                # All rows are still retained, so restarts remove the influence of early batches.
                context = FitContext(RESTART_SCHEDULE, seed, progress)
                initial_state = fit_restarts(model, data, options, context)[0].state
            # A batch can be arbitrarily far from the first, so float32 is never safe.
            _, fit = run_with_precision_fallback(
                lambda dtype: search.run(initial_state, dtype, progress), np.float64
            )
            pruned_state = merge_moves.prune_components(fit.state) if options.moves else fit.state
            data_pass = assigner.run_data_pass(
                MemoryChunkReader(values, row_indices, weights),
                np.asarray(cavi.compute_logit_coefficients(pruned_state, model)),
                np.asarray(pruned_state.stats[:, 0]),
                np.float64,
                RETAINED_ROW_COUNT,
            )
            data_pass = data_pass._replace(
                total=data_pass.total.add_totals(reassign_statistics(frozen, pruned_state, model))
            )
            state = update_state(pruned_state, model, data_pass.total)
            frozen = clear_empty_components(
                assigner.sum_discarded_rows(data_pass, MIN_PADDED_ROW_COUNT), zero
            )
            elbo_trace = [cavi.compute_elbo(state, model)]
            result = StreamingResult(
                VariationalResult.from_trace(state, elbo_trace, search.converged), data_pass
            )
            representation = StreamedRepresentation(model, assigner, result, None, draws, seed)
        retained = data_pass.retained_rows
        updated = replace(
            self,
            state=state,
            row_indices=retained.row_indices,
            values=retained.values,
            weights=retained.weights,
            frozen_statistics=frozen,
            total_row_count=total_row_count,
        )
        return updated, StreamedPosterior(representation, "vi", "vi", self.has_column_names, seed)

    def _check_categories(self, values: Matrix) -> None:
        for name, categories in self.scaling.categories.items():
            codes = values[:, self.scaling.names.index(name)]
            if len(unknown_rows := np.flatnonzero(codes >= len(categories))):
                raise InputError(
                    f"Row {unknown_rows[0]} of this batch has a category of {name!r} that the "
                    "first batch lacked. Refit with the column as a pandas Categorical that lists "
                    "every category."
                )
