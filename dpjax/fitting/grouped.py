"""Fits with ``groups``: validation of the options, and the run of the hierarchical model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dpjax.data.groups import Groups, extract_groups
from dpjax.data.table import TableData
from dpjax.errors import InputError
from dpjax.families.base import ComponentModel
from dpjax.fitting.registry import METHOD_SPECS, Method, MethodSpec
from dpjax.inference.context import FitContext
from dpjax.inference.hdp.driver import HDPDriver
from dpjax.kernels.row_pass.rows import Model
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.posterior.types import GroupIds
from dpjax.priors.hdp_weights import HDPWeights
from dpjax.priors.hierarchical import HierarchicalDirichletProcess
from dpjax.runtime.dataset import Dataset


class GroupHierarchy(NamedTuple):
    """The prior on the weights of the groups, and the group of each row."""

    weights: HDPWeights
    groups: Groups

    def select_rows(self, row_indices: np.ndarray) -> "GroupHierarchy":
        """Return the hierarchy over the rows at ``row_indices``, with the same group ids."""
        return self._replace(groups=replace(self.groups, codes=self.groups.codes[row_indices]))


def separate_groups(
    data: TableData, groups: GroupIds, prior: object, spec: MethodSpec
) -> tuple[TableData, GroupHierarchy]:
    """Validate the arguments of a fit with ``groups``, and remove the group column from the data.

    Parameters
    ----------
    data, groups, prior
        The arguments of ``fit``.
    spec : MethodSpec
        The selected method.

    Returns
    -------
    tuple
        The columns to model, and the hierarchy over their rows.

    Raises
    ------
    InputError
        If the prior or the method does not support groups, or ``groups`` is invalid.
    """
    prior = HierarchicalDirichletProcess() if prior is None else prior
    if not isinstance(prior, HierarchicalDirichletProcess):
        raise InputError(
            f"With groups, prior must be such as dpjax.HierarchicalDirichletProcess(), "
            f"not {prior!r}."
        )
    if spec.run_grouped is None:
        names = " or ".join(repr(other.name) for other in METHOD_SPECS if other.run_grouped)
        raise InputError(f"With groups, method must be {names}, not {spec.name!r}.")
    data, row_groups = extract_groups(data, groups)
    return data, GroupHierarchy(prior.bind_groups(), row_groups)


def check_grouped_family(family: ComponentModel) -> None:
    """Raise ``InputError`` unless the hierarchical model supports ``family``."""
    if not family.is_conjugate:
        raise InputError(
            "With groups, every family must be conjugate, and Custom is not. "
            "Choose another from dpjax.families, or fit without groups."
        )


def fit_grouped(
    spec: MethodSpec,
    hierarchy: GroupHierarchy,
    options: Method,
    pooled_model: Model,
    data: Dataset,
    init: np.ndarray | None,
    context: FitContext,
) -> PosteriorRepresentation:
    """Fit the hierarchical Dirichlet process mixture.

    Parameters
    ----------
    spec : MethodSpec
        A method that supports groups.
    hierarchy : GroupHierarchy
        The weight prior and the group of each row.
    options : Slice or VI
        The options of the method.
    pooled_model : Model
        The model that ignores the groups, whose fits initialize the run.
    data : Dataset
        The rows without their group codes.
    init : numpy.ndarray of shape (1 or chains, row_count), or None
        Initial labels, in the row order of ``data``.
    context : FitContext
        The run settings.

    Returns
    -------
    PosteriorRepresentation
        The draws or variational parameters behind the ``Posterior``.
    """
    assert spec.run_grouped is not None
    driver = HDPDriver(*hierarchy, pooled_model, data)
    representation = spec.run_grouped(options, driver, init, context)
    # The result reads the fitted rows from these tiles, as the user's array may change.
    data.get_rows(driver.data.get_rows().tiles.dtype)
    return representation
