"""Inference for grouped rows: the model, its initialization, and the choice of kernel."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from dpjax.data.groups import Groups
from dpjax.families.base import ComponentModel
from dpjax.families.categories import DirichletCategories
from dpjax.families.grouped import GroupedComponentModel
from dpjax.inference.context import FitContext
from dpjax.inference.hdp.search import GroupedSearch, sample_grouped_partitions
from dpjax.inference.mcmc.driver import run_mcmc
from dpjax.inference.mcmc.history import MCMCResult
from dpjax.inference.mcmc.initialization import (
    INITIALIZATION_VI,
    disperse_labels,
    sample_initial_labels,
)
from dpjax.inference.vi.move_search import run_restarts
from dpjax.inference.vi.restarts import fit_restarts, is_small_dataset
from dpjax.inference.vi.result import VariationalResult
from dpjax.inference.vi.search import SUFFICIENT_ROW_COUNT
from dpjax.kernels import Slice
from dpjax.kernels.hdp.grouped_slice import GroupedSlice
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi.cavi import VI
from dpjax.priors.hdp_weights import HDPWeights
from dpjax.runtime.capacity import MIN_CAPACITY
from dpjax.runtime.checkpoints import NO_CHECKPOINTS
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.grouped_dataset import GroupedDataset
from dpjax.runtime.precision import run_with_precision_fallback
from dpjax.runtime.threads import map_in_threads

# If only the groups identify clusters, restarts begin with this many, half of it, and so on.
MAX_INITIAL_CLUSTERS = 256
# The cost of looking up one indicator, relative to one term of a matrix product.
INDICATOR_COST = 16


class HDPDriver:
    """Inference for a hierarchical Dirichlet process mixture.

    Parameters
    ----------
    weights : HDPWeights
        The prior on the shared and the per-group weights.
    groups : Groups
        The group of each row.
    pooled_model : Model
        The model that ignores the groups, whose variational fits initialize the run.
    pooled_data : Dataset
        The rows without their group codes.

    Attributes
    ----------
    model : Model
        The hierarchical model.
    data : Dataset
        The rows with their group codes.
    """

    def __init__(
        self, weights: HDPWeights, groups: Groups, pooled_model: Model, pooled_data: Dataset
    ) -> None:
        self.groups, self.pooled_model, self.pooled_data = groups, pooled_model, pooled_data
        inner = pooled_model.family
        cost = pooled_data.estimate_row_cost(inner.statistic_count)
        if isinstance(inner, DirichletCategories) and inner.has_high_cardinality:
            inner, cost = replace(inner, sparse=True), INDICATOR_COST * pooled_data.columns
        self.model = Model._make((weights, GroupedComponentModel(inner, len(groups.ids))))
        self.data = GroupedDataset(pooled_data, groups.codes, cost + INDICATOR_COST)

    def run_mcmc(self, options: Slice, init: np.ndarray | None, context: FitContext) -> MCMCResult:
        """Run the grouped slice sampler. The parameters are as in ``mcmc.driver.run_mcmc``."""
        if init is None and not context.checkpoints.has_state("chains"):
            fit_starts = partial(self.fit_restarts, is_initialization=True)
            init, _ = sample_initial_labels(
                self.model, self.data, context, fit_starts, sample_grouped_partitions
            )
            if _supports_pooled_fit(self.pooled_model.family):
                pooled = self.pooled_model, self.pooled_data
                init = disperse_labels(init, options, *pooled, context)
        kernel = GroupedSlice(**vars(options))
        return run_mcmc(kernel, self.model, self.data, init, context)

    def fit_restarts(
        self,
        options: VI,
        context: FitContext,
        labels: np.ndarray | None = None,
        is_initialization: bool = False,
    ) -> list[VariationalResult]:
        """Run the variational restarts, without checkpoints, and return all of them.

        Parameters
        ----------
        options, context, labels
            As in ``vi.restarts.fit_restarts``.
        is_initialization : bool
            Whether the fits initialize chains, so that they must differ but need not be optimal.

        Returns
        -------
        list of VariationalResult
            One result for each restart.
        """
        group_sizes = np.bincount(self.groups.codes, self.data.weights, len(self.groups.ids))
        starts = []
        if labels is None and _supports_pooled_fit(self.pooled_model.family):
            # On many rows, only the best pooled fit is worth refining.
            starts = fit_restarts(
                self.pooled_model,
                self.pooled_data,
                replace(options, max_iter=INITIALIZATION_VI.max_iter, tol=INITIALIZATION_VI.tol),
                replace(context, checkpoints=NO_CHECKPOINTS),
                keep_all=is_initialization or self.data.row_count <= SUFFICIENT_ROW_COUNT,
            )

        def run_search(index: int) -> GroupedSearch:
            rng = np.random.default_rng([context.seed, index])
            max_failed_moves = 1 if is_initialization else 2
            search = GroupedSearch(
                self.model, self.data, options, rng, context.progress, max_failed_moves
            )
            truncation = options.truncation or MIN_CAPACITY
            if labels is not None:
                state = search.initialize_from_labels(labels, 1 if options.moves else truncation)
            elif starts:
                state = search.initialize_from_pooled_fit(
                    np.asarray(starts[index].state.stats), group_sizes
                )
            else:
                cluster_count = options.truncation or max(
                    min(len(group_sizes), MAX_INITIAL_CLUSTERS) >> index % 4, 1
                )
                state = search.initialize_from_groups(
                    cluster_count if options.moves else truncation, group_sizes
                )
            search.run_search(state)
            return search

        def fit_with_dtype(dtype: np.dtype) -> list[GroupedSearch]:
            self.data.get_rows(dtype)
            run_searches = partial(map_in_threads, self.data.device, run_search)
            return run_restarts(run_searches, len(starts) or context.schedule.chains)

        initial_dtype = np.float64 if is_small_dataset(self.pooled_data) else np.float32
        return [
            VariationalResult.from_trace(search.fit.state, search.trace, search.fit.converged)
            for search in run_with_precision_fallback(fit_with_dtype, initial_dtype)
        ]


def _supports_pooled_fit(family: ComponentModel) -> bool:
    """Test whether clusters can be found without the groups.

    They cannot for a single categorical column, or for columns of high cardinality.
    """

    def is_categories(part: object) -> bool:
        return isinstance(part, DirichletCategories)

    parts = filter(is_categories, jax.tree.leaves(family, is_leaf=is_categories))
    is_single_column = isinstance(family, DirichletCategories) and len(family.unseen) == 1
    return not is_single_column and not any(part.has_high_cardinality for part in parts)
