"""The column types that users state, and their validation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, NamedTuple

from dpjax._utils.text import format_names
from dpjax.data.table import find_column
from dpjax.errors import InputError

# The optional parameters that each type accepts, besides ``point_masses``.
TYPE_PARAMETERS = {
    "real": (),
    "positive": ("lower",),
    "bounded": ("lower", "upper"),
    "censored": ("lower", "upper"),
    "count": ("lower", "upper"),
    "ordinal": (),
    "heaped": (),
    "one-hot": (),
}
TYPE_ALIASES: dict[str, dict[str, Any]] = {
    "proportion": {"kind": "bounded", "lower": 0.0, "upper": 1.0},
    "percentage": {"kind": "bounded", "lower": 0.0, "upper": 100.0},
    "zero-inflated": {"kind": "positive", "point_masses": (0.0,)},
}


@dataclass(frozen=True)
class ColumnType:
    """The type of a numeric column, for the ``column_types`` argument of ``fit``.

    Parameters
    ----------
    kind : str, default "real"
        - ``"real"``: untransformed and unbounded.
        - ``"positive"``: above ``lower`` (default 0), with a logarithm or a power.
        - ``"bounded"``: between ``lower`` and ``upper`` (default 0 and 1), with a logit.
        - ``"censored"``: a value at ``lower`` or ``upper`` stands for any value beyond it. Without
          either, the limits are the minimum and the maximum, where these are tied.
        - ``"count"``: integers from ``lower`` (default 0) to ``upper`` (default unbounded).
        - ``"ordinal"``: the ordered values that occur in the column.
        - ``"heaped"``: round values are more frequent than the values beside them.
        - ``"one-hot"``: mutually exclusive 0/1 columns, named together in a tuple.
    lower, upper : float, optional
        The bounds or the censoring limits, in the data's units.
    point_masses : sequence of float, optional
        Values with a probability of their own in each component, such as 0 or a default value.

    Raises
    ------
    InputError
        If ``kind`` is unknown, or a parameter is invalid for it.

    Examples
    --------
    >>> import dpjax
    >>> dpjax.ColumnType("censored", upper=1023)
    ColumnType(kind='censored', lower=None, upper=1023, point_masses=())
    """

    kind: str = "real"
    lower: float | None = None
    upper: float | None = None
    point_masses: Sequence[float] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in TYPE_PARAMETERS:
            raise InputError(
                f"A column type must be one of {', '.join(map(repr, TYPE_PARAMETERS))}, or the "
                f"string {' or '.join(map(repr, TYPE_ALIASES))}, not {self.kind!r}."
            )
        for name in ("lower", "upper"):
            if (value := getattr(self, name)) is not None:
                _check_finite_number(name, value)
                if name not in TYPE_PARAMETERS[self.kind]:
                    raise InputError(f"The type {self.kind!r} takes no {name}, but {name}={value}.")
                if self.kind == "count" and value % 1:
                    raise InputError(f"{name} of a count must be an integer, not {value}.")
        if not self.bounds[0] < self.bounds[1]:
            raise InputError("lower={:g} must be less than upper={:g}.".format(*self.bounds))
        masses: Any = self.point_masses
        masses = masses if hasattr(masses, "__iter__") and not isinstance(masses, str) else [masses]
        for value in (masses := list(masses)):
            _check_finite_number("each of point_masses", value)
        if masses and self.kind == "one-hot":
            raise InputError(f"The type 'one-hot' takes no point_masses, but they are {masses}.")
        object.__setattr__(self, "point_masses", tuple(sorted(set(map(float, masses)))))

    @property
    def bounds(self) -> tuple[float, float]:
        """``lower`` and ``upper`` with their defaults, which may be infinite."""
        lower = 0.0 if self.kind in ("positive", "bounded", "count") else -math.inf
        upper = 1.0 if self.kind == "bounded" else math.inf
        return (
            lower if self.lower is None else float(self.lower),
            upper if self.upper is None else float(self.upper),
        )


type ColumnTypes = Mapping[Any, str | ColumnType] | Literal["auto", "real"] | None


def _check_finite_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")


def convert_to_column_type(value: object) -> ColumnType:
    """Convert the name of a type or of an alias to a ``ColumnType``."""
    if isinstance(value, ColumnType):
        return value
    if not isinstance(value, str):
        raise InputError(f"A column type must be a string or a dpjax.ColumnType, not {value!r}.")
    return ColumnType(**TYPE_ALIASES.get(value, {"kind": value}))


class ResolvedTypes(NamedTuple):
    """The stated types of one table, by column name."""

    numeric: dict[str, ColumnType]
    one_hot_groups: list[list[str]]


@dataclass(frozen=True)
class TypeOptions:
    """The validated ``column_types`` argument.

    Attributes
    ----------
    stated : dict
        The type for each column name, column index, or tuple of them.
    detect : bool
        Whether the types of the other columns are detected.
    """

    stated: dict[Any, ColumnType] = field(default_factory=dict)
    detect: bool = False

    def resolve_names(self, names: tuple[str, ...]) -> ResolvedTypes:
        """Match the keys of ``stated`` to the column ``names`` of a table."""
        resolved, seen = ResolvedTypes({}, []), set[str]()
        for key, column_type in self.stated.items():
            columns = [find_column(x, names) for x in (key if isinstance(key, tuple) else [key])]
            for name in columns:
                if name in seen:
                    raise InputError(f"column_types names {name!r} more than once.")
                seen.add(name)
            if column_type.kind != "one-hot":
                resolved.numeric.update(dict.fromkeys(columns, column_type))
            elif len(columns) < 2:
                raise InputError(
                    "The type 'one-hot' needs a tuple of two or more columns, not "
                    f"{format_names(columns)}."
                )
            else:
                resolved.one_hot_groups.append(columns)
        return resolved


def check_column_types(column_types: ColumnTypes | TypeOptions, family: object) -> TypeOptions:
    """Validate the ``column_types`` argument of ``fit``.

    Parameters
    ----------
    column_types : mapping, "auto", "real", TypeOptions or None
        The argument.
    family : object
        The argument of ``fit``. Unless it is None, only ``"auto"`` enables detection.

    Returns
    -------
    TypeOptions

    Raises
    ------
    InputError
        If the argument or one of its types is invalid.
    """
    if isinstance(column_types, TypeOptions):
        return column_types
    if isinstance(column_types, str) and column_types in ("auto", "real"):
        return TypeOptions(detect=column_types == "auto")
    if not isinstance(column_types, Mapping | None):
        raise InputError(
            "column_types must be 'auto', 'real' or a dictionary such as {'income': 'positive'}, "
            f"not {column_types!r}."
        )
    stated = {key: convert_to_column_type(value) for key, value in (column_types or {}).items()}
    return TypeOptions(stated, detect=family is None)
