"""Variational fits of a batch, in the precision that each data set needs."""

from collections.abc import Iterator

import numpy as np
from jax.typing import DTypeLike

from dpjax.inference.batched.batch import Batch
from dpjax.inference.batched.search import BatchedSearch
from dpjax.inference.context import FitContext
from dpjax.inference.vi.result import VariationalResult
from dpjax.kernels.vi import cavi
from dpjax.numerics.backend import index_tree

# Smaller gains than this, in nats per row, are lost in the rounding of float32.
MIN_FLOAT32_TOLERANCE = 1e-6


def fit_batch(
    batch: Batch, options: cavi.VI, context: FitContext, keep_all: bool = False
) -> Iterator[tuple[int, DTypeLike, list[VariationalResult]]]:
    """Run the equivalent of ``fit_restarts`` on every data set of a batch.

    Parameters
    ----------
    batch : Batch
        The data sets and their models.
    options, context, keep_all
        As in ``fit_restarts``.

    Yields
    ------
    tuple
        The index of a data set, the dtype that its rows need, and its best restart or all its
        restarts. A data set that needs the unbatched search is omitted.
    """
    dataset_indices = np.arange(len(batch.row_counts))
    for dtype in [np.float64] if options.tol < MIN_FLOAT32_TOLERANCE else [np.float32, np.float64]:
        searches = BatchedSearch(batch, dtype, context.seed)
        # A data set that has lost precision holds NaN until it is removed from the arrays.
        with np.errstate(invalid="ignore"):
            searches.search_moves(context.schedule.chains, keep_all)
            converged = searches.run_coordinate_ascent(options)
        runs = np.arange(len(converged)).reshape(len(dataset_indices), -1).tolist()
        for index in np.flatnonzero(~searches.imprecise & ~searches.has_too_many_clusters).tolist():
            results = []
            for run in runs[index]:
                state, trace = index_tree(searches.best.state, run), searches.traces[run]
                state = state._replace(stats=state.stats[: state.truncation].copy())
                results.append(VariationalResult.from_trace(state, trace, converged[run]))
            yield int(dataset_indices[index]), dtype, results
        if not (retry_indices := np.flatnonzero(searches.imprecise).tolist()):
            return
        dataset_indices = dataset_indices[retry_indices]
        batch = Batch([batch.problems[index] for index in retry_indices])
