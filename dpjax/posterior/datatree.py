"""Builds the groups of ArviZ's layout, which ``to_datatree`` and saved files share."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dpjax._utils.text import escape_control_characters
from dpjax.data.scaling import Scaling
from dpjax.posterior.types import Matrix
from dpjax.storage.netcdf import Group


def encode_names(names: Iterable[object]) -> np.ndarray:
    """Convert ``names`` to an array of strings, with control characters escaped."""
    return np.array([escape_control_characters(str(name)) for name in names])


def build_trace_groups(
    traces: dict[str, np.ndarray], log_likelihood: np.ndarray | None = None
) -> dict[str, Group]:
    """Build the group ``posterior`` and, if it is given, the group ``log_likelihood``.

    Parameters
    ----------
    traces : dict[str, numpy.ndarray]
        Each of shape (chain_count, draw_count).
    log_likelihood : numpy.ndarray of shape (chain_count, stored_draw_count, row_count), optional
        Pointwise log-likelihood. With it, the traces are restricted to the stored draws.

    Returns
    -------
    dict[str, Group]
        The variables of each group.
    """
    chain_count, draw_count = traces["alpha"].shape
    draw_indices = np.arange(draw_count)
    if log_likelihood is not None:
        # The draw store doubles its interval each time that it fills.
        interval = 1 << (draw_count // log_likelihood.shape[1]).bit_length() - 1
        draw_indices = draw_indices[interval - 1 :: interval]
        traces = {name: values[:, draw_indices] for name, values in traces.items()}
    axes: Group = {"chain": (("chain",), np.arange(chain_count)), "draw": (("draw",), draw_indices)}
    groups: dict[str, Group] = {
        "posterior": axes | {name: (("chain", "draw"), values) for name, values in traces.items()}
    }
    if log_likelihood is not None:
        rows: Group = {"row": (("row",), np.arange(log_likelihood.shape[2]))}
        groups["log_likelihood"] = axes | rows | {"x": (("chain", "draw", "row"), log_likelihood)}
    return groups


def build_observed_data(
    data: Matrix, scaling: Scaling, group_ids: tuple[Any, ...], group_codes: np.ndarray | None
) -> Group:
    """Build the group ``observed_data``.

    Parameters
    ----------
    data : numpy.ndarray or sparse array of shape (row_count, column_count)
        The fitted rows. A sparse array is stored in coordinate format.
    scaling : Scaling
        Supplies the column names and the categories.
    group_ids : tuple
        The id of each group of rows.
    group_codes : numpy.ndarray of shape (row_count,) or None
        The index in ``group_ids`` of each row, or None for a fit without groups.

    Returns
    -------
    Group
        The dimensions and values of each variable.
    """
    variables: Group = {"column": (("column",), encode_names(scaling.columns))}
    if not isinstance(data, np.ndarray):
        entries = data.tocoo()
        arrays = {"count_row": entries.row, "count_column": entries.col, "count": entries.data}
        variables |= {name: (("non_zero",), values) for name, values in arrays.items()}
    else:
        variables["x"] = ("row", "column"), data
    if scaling.categories:
        variables |= _build_category_table(scaling)
    if group_codes is not None:
        variables["group"] = ("row",), group_codes
        variables["group_label"] = ("group_code",), encode_names(group_ids)
    return variables


def _build_category_table(scaling: Scaling) -> Group:
    """List the label, column index and code of every category."""
    entries = [
        (escape_control_characters(str(label)), column, code)
        for column, name in enumerate(scaling.columns)
        for code, label in enumerate(scaling.categories.get(name, ()))
    ]
    names = ("category_label", "category_column", "category_code")
    columns = map(np.array, zip(*entries, strict=True))
    return {name: (("category",), values) for name, values in zip(names, columns, strict=True)}
