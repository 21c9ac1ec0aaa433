"""The choice of a family for each column, and the binding of families to a table.

The families are independent given the component: f(x | θ) = Π_j f_j(x_j | θ_j).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpjax._utils.text import format_names
from dpjax.data.column_types import ColumnTypes, ResolvedTypes, TypeOptions, check_column_types
from dpjax.data.kinds import classify_columns
from dpjax.data.one_hot_groups import find_one_hot_groups
from dpjax.data.scaling import Scaling, join_scalings
from dpjax.data.table import (
    Table,
    convert_to_table,
    find_column,
    get_column_names,
    is_sparse,
    load_data,
)
from dpjax.data.type_detection import fit_encodings
from dpjax.errors import InputError
from dpjax.families.base import ComponentModel, Family
from dpjax.families.categories import Bernoulli, Categorical
from dpjax.families.encoded import compute_encoded_scaling, create_encoded_product
from dpjax.families.gaussian import Gaussian
from dpjax.families.multinomial import Multinomial
from dpjax.families.normal_wishart.component_scales import DEFAULT_TIGHT_PROBABILITY
from dpjax.families.normal_wishart.model import NormalWishart
from dpjax.families.one_hot import OneHot
from dpjax.families.product import Product

type Assignment = tuple[Family, list[str]]

DEFAULT_FAMILIES: dict[str, Family] = {
    "number": Gaussian(),
    "binary": Bernoulli(),
    "category": Categorical(),
}


def check_family(name: str, family: object) -> None:
    """Check that an argument is an instance of a family.

    Parameters
    ----------
    name : str
        The name of the argument in the error message.
    family : object

    Raises
    ------
    InputError
        If ``family`` is a class, or does not follow ``Family``.
    """
    if isinstance(family, type) or not hasattr(family, "compute_scaling"):
        raise InputError(
            f"{name} must be an instance such as dpjax.families.Gaussian(), not {family!r}."
        )


@dataclass(frozen=True)
class Columns:
    """A family for each column. The families are independent given the component.

    Of the columns that ``families`` omits, the numeric ones form one ``Gaussian``, those of zeros
    and ones are ``Bernoulli``, and those of text are ``Categorical``. Identifiers, dates, free text
    and constants are excluded. No column is transformed unless ``column_types`` asks for it.

    Parameters
    ----------
    families : Mapping, optional
        Each key is the name or index of a column, or a tuple of them that one family models
        jointly. Its value is the family, or None to exclude those columns.

    Raises
    ------
    InputError
        If ``families`` is not a mapping, or a value is neither a family nor None.

    Examples
    --------
    >>> from dpjax.families import Columns, Multinomial, Poisson
    >>> family = Columns({"visits": Poisson(), ("tea", "milk"): Multinomial(), "id": None})
    >>> family.families["visits"]
    Poisson(rate=None)
    """

    # The key type of a Mapping is invariant, so a union would reject a dict[str, Family].
    families: Mapping[Any, Family | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.families, Mapping):
            raise InputError(
                "Columns takes a dictionary such as {'visits': Poisson()}, "
                f"not {self.families!r}."
            )
        for key, family in self.families.items():
            if family is not None:
                check_family(f"The family of {key!r}", family)

    def _assign_families(
        self, data: Any, types: ResolvedTypes
    ) -> tuple[list[Assignment], dict[str, str]]:
        """Return each family with its column names, and the reason for each excluded column."""
        names, specified_names = get_column_names(data), set[str]()
        assignments: list[Assignment] = []
        excluded: dict[str, str] = {}
        for key, family in self.families.items():
            references = key if isinstance(key, tuple) else [key]
            columns = [find_column(reference, names) for reference in references]
            for column in columns:
                if column in specified_names:
                    raise InputError(
                        f"Columns names {column!r} more than once. Give each column one family."
                    )
                specified_names.add(column)
            if family is None:
                excluded |= dict.fromkeys(columns, "as you asked")
            elif columns:
                assignments.append((family, columns))
        remaining_names = [name for name in names if name not in specified_names]
        kinds = classify_columns(data, remaining_names, bool(assignments))
        stated_kinds = dict.fromkeys(types.numeric, "number")
        stated_kinds |= {name: "binary" for group in types.one_hot_groups for name in group}
        kinds = {name: stated_kinds.get(name, kind) for name, kind in kinds.items()}
        excluded |= {name: kind for name, kind in kinds.items() if kind not in DEFAULT_FAMILIES}
        for kind, family in DEFAULT_FAMILIES.items():
            if columns := [name for name in kinds if kinds[name] == kind]:
                assignments.append((family, columns))
        return assignments, excluded


def bind_table(
    data: Any, family: Family | Columns | None, column_types: ColumnTypes | TypeOptions = None
) -> tuple[Table, Scaling, ComponentModel]:
    """Validate the user's data and family, and create the component model.

    Parameters
    ----------
    data : array_like, data frame, sparse matrix or path
        Any input that ``dpjax.fit`` accepts, with one observation per row.
    family : Family, Columns or None
        None selects ``Multinomial()`` for sparse data and ``Columns()`` otherwise.
    column_types : mapping, str or TypeOptions, optional
        The argument of ``fit``.

    Returns
    -------
    table : Table
        The validated values, in the units of the data.
    scaling : Scaling
        The standardization of the modeled columns.
    model : ComponentModel
        The model of the standardized rows.

    Raises
    ------
    InputError
        If the family does not suit the data, or every column is excluded.
    """
    data, options = load_data(data), check_column_types(column_types, family)
    if not isinstance(family, Columns | None):
        check_family("family", family)
    if is_sparse(data) and not isinstance(family := family or Multinomial(), Multinomial):
        raise InputError(
            f"The data are sparse and family={family!r}, but only Multinomial accepts a sparse "
            "matrix. Pass Multinomial(), or convert the data with .toarray()."
        )
    types = options.resolve_names(get_column_names(data) if options.stated else ())
    if isinstance(family, Columns | None):
        assignments, excluded = (family or Columns())._assign_families(data, types)
    else:
        assignments, excluded = [(family, list(get_column_names(data)))], {}
    _check_typed_families(assignments, types)
    supports = {name: part.support for part, names in assignments for name in names}
    table = convert_to_table(data, supports=supports, skip=excluded)

    models, scalings = [], []
    for part, part_table in _split_table(table, assignments, types, options.detect):
        if isinstance(part, Gaussian):
            encodings = fit_encodings(part_table, types.numeric, options.detect)
            scaling = compute_encoded_scaling(part, part_table, encodings)
        else:
            scaling = part.compute_scaling(part_table)
        excluded |= scaling.excluded_columns
        if column_count := len(scaling.column_indices):
            model = part.bind(scaling, part_table)
            if options.detect and isinstance(model, NormalWishart):
                model = replace(model, tight_probability=np.float64(DEFAULT_TIGHT_PROBABILITY))
            models.append(model)
            # Each column of a one-hot group is reported like any other column of zeros and ones.
            name = "Bernoulli" if isinstance(part, OneHot) else type(part).__name__
            scalings.append(replace(scaling, families=(name,) * column_count))
    if not models:
        raise InputError(_format_no_columns_error(table, excluded))
    scaling = join_scalings(table, scalings, excluded)
    model_indices = {name: index for index, name in enumerate(scaling.columns)}
    columns = tuple(tuple(model_indices[name] for name in part.columns) for part in scalings)
    if scaling.encoded_columns:
        return table, scaling, create_encoded_product(models, list(columns), scaling, table)
    needs_product = len(models) > 1 or list(columns[0]) != sorted(columns[0])
    return table, scaling, Product(tuple(models), columns) if needs_product else models[0]


def _check_typed_families(assignments: list[Assignment], types: ResolvedTypes) -> None:
    """Check that each column with a stated type has a family that can model the type."""
    families = {name: part for part, names in assignments for name in names}
    for name, column_type in types.numeric.items():
        is_plain = column_type.kind == "real" and not column_type.point_masses
        if name in families and not is_plain and not isinstance(families[name], Gaussian):
            raise InputError(
                f"Column {name!r} has the type {column_type.kind!r} in column_types, which needs "
                f"the family Gaussian or DiagonalGaussian, not {families[name]!r}."
            )
    for group in types.one_hot_groups:
        if not any(part == Bernoulli() and set(group) <= set(names) for part, names in assignments):
            raise InputError(
                f"column_types makes {format_names(group)} one-hot, so family must not assign "
                "them a family or exclude them."
            )


def _split_table(
    table: Table, assignments: list[Assignment], types: ResolvedTypes, detect: bool
) -> Iterator[tuple[Family, Table]]:
    """Yield each family with its columns. One-hot groups leave the default ``Bernoulli``."""
    indices = {name: index for index, name in enumerate(table.names)}

    def select_columns(names: list[str]) -> Table:
        return table.select_columns([indices[name] for name in names])

    for part, names in assignments:
        groups = []
        if isinstance(part, Bernoulli) and part.p is None:
            stated = [group for group in types.one_hot_groups if group[0] in names]
            groups = find_one_hot_groups(select_columns(names), stated, detect)
        grouped_names = {name for group in groups for name in group.names}
        if other_names := [name for name in names if name not in grouped_names]:
            yield part, select_columns(other_names)
        if groups:
            yield OneHot(groups), select_columns([n for n in names if n in grouped_names])


def _format_no_columns_error(table: Table, excluded: dict[str, str]) -> str:
    if set(excluded.values()) == {"constant"}:
        cause = "There is only one row" if table.values.shape[0] == 1 else "All rows are equal"
        return (
            f"{cause}, so the scale of the clusters cannot be learned. Pass data that vary, "
            "or a family with a fixed scale, such as Gaussian(scale_matrix=1.0)."
        )
    reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(excluded.items())[:10])
    return f"No column is left to cluster ({reasons}). Assign a family to a column with Columns."
