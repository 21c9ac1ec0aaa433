"""Parsing of ``fit``'s options from TOML, where a table's ``name`` selects a class."""

import dataclasses
import difflib
import inspect
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dpjax import families
from dpjax._utils.text import format_names
from dpjax.cli import column_types, devices
from dpjax.cli.validation import check_name, check_type, get_table_classes
from dpjax.data.table import get_column_names, load_data
from dpjax.errors import InputError
from dpjax.families.base import Family
from dpjax.fitting.methods import DEFAULT_CHAIN_COUNT, METHODS, PRIORS, check_options
from dpjax.fitting.single import fit
from dpjax.posterior.levels import resolve_level

# Columns is specified as a list of tables, and Custom requires Python code.
FAMILIES = {"Gaussian": families.Gaussian} | {
    name: getattr(families, name) for name in families.__all__ if name not in ("Columns", "Custom")
}
# The classes that each key can name, default first. Other keys are parsed by type annotation.
OBJECT_CLASSES: dict[str, dict[str, Any]] = {"prior": PRIORS, "family": FAMILIES, "method": METHODS}
Shard = Literal["auto", "chains", "rows", "none"]
# The columns, possibly none, and the family of one --family flag.
type FamilyFlag = tuple[tuple[str, ...], Family]


@cache
def _get_parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(target).parameters
    return {key: x for key, x in parameters.items() if key not in ("data", "checkpoint", "resume")}


OPTION_KEYS = tuple(_get_parameters(fit))


@contextmanager
def prefix_errors(context: str) -> Iterator[None]:
    """Prefix the message of any ``InputError`` in the block with ``context``."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{context}: {error}") from None


@contextmanager
def open_toml(path: Path) -> Iterator[dict[str, Any]]:
    """Parse a TOML file, and add its path to errors from parsing or from the block."""
    try:
        yield tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot use {path}: {error}") from None


def read_config(path: Path) -> dict[str, Any]:
    """Read a configuration file as keyword arguments of ``fit``."""
    with open_toml(path) as table:
        return parse_options(table)


def parse_options(table: dict[str, Any]) -> dict[str, Any]:
    """Convert a TOML table to keyword arguments of ``fit``."""
    return _parse_arguments(fit, table, "")


def _add_defaults(options: dict[str, Any]) -> dict[str, Any]:
    return {key: parameter.default for key, parameter in _get_parameters(fit).items()} | options


def check_fit_options(options: dict[str, Any]) -> None:
    """Apply those checks of ``fit`` that do not depend on the data."""
    all_options = _add_defaults(options)
    check_options(**{key: all_options[key] for key in _get_parameters(check_options)})
    resolve_level(all_options["merge"], all_options["cluster_count"], True)


def resolve_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return every option that affects the result as JSON, with None for adaptive values."""
    all_options = _add_defaults(options)
    del all_options["progress"]
    default = (
        "DirichletProcess" if all_options["groups"] is None else "HierarchicalDirichletProcess"
    )
    all_options["prior"] = all_options["prior"] or PRIORS[default]()
    if isinstance(all_options["method"], str):
        all_options["method"] = METHODS[all_options["method"]]()
    if not isinstance(all_options["method"], METHODS["auto"]):
        all_options["chains"] = all_options["chains"] or DEFAULT_CHAIN_COUNT
    all_options["column_types"] = column_types.format_table(all_options["column_types"])
    return {key: _convert_to_json(value) for key, value in all_options.items()}


def _convert_to_json(value: Any) -> Any:
    """Convert an option to its representation in a configuration file."""
    if isinstance(value, families.Columns):
        return [
            {"columns": list(names)} | _convert_to_json(column_family)
            for names, column_family in value.families.items()
        ]
    if dataclasses.is_dataclass(value):
        value_type: Any = type(value)
        name = next(
            (name for name, method_class in METHODS.items() if method_class is value_type),
            value_type.__name__,
        )
        return {"name": name} | {
            key: _convert_to_json(getattr(value, key)) for key in _get_parameters(value_type)
        }
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _parse_arguments(
    target: Callable[..., Any], table: dict[str, Any], key_prefix: str
) -> dict[str, Any]:
    """Convert ``table`` to arguments of ``target``; errors prepend ``key_prefix`` to keys."""
    parameters = _get_parameters(target)
    for key in table:
        check_name(f"key of {key_prefix[:-1]}" if key_prefix else "key", key, parameters)
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in table:
            raise InputError(f"{target.__name__} needs {key!r}.")
    return {
        key: _parse_value(key_prefix + key, x, parameters[key].annotation)
        for key, x in table.items()
    }


def _parse_value(key: str, value: Any, annotation: object) -> Any:
    if key == "family":
        return _parse_column_families(value) if isinstance(value, list) else parse_family(value)
    if key == "column_types":
        return column_types.parse_table(value)
    if key in OBJECT_CLASSES:
        return _build_object(key, _expand_name(key, value), OBJECT_CLASSES[key])
    if key == "device":
        devices.check_device_names(value)
    else:
        check_type(key, value, Shard if key == "shard" else annotation)
    return (
        _build_object(key, value, get_table_classes(annotation))
        if isinstance(value, dict)
        else value
    )


def _expand_name(key: str, value: object) -> dict[str, Any]:
    check_type(key, value, str | dict)
    return value if isinstance(value, dict) else {"name": value}


def _build_object(key: str, table: dict[str, Any], classes: dict[str, Any]) -> Any:
    if "name" not in table and len(classes) > 1:
        # Otherwise a misspelled "name" would be compared only with the default class's keys.
        for misspelling in difflib.get_close_matches("name", list(table), 1, 0.7):
            check_name("key", misspelling, ["name"])
    table = dict(table)
    check_type(f"{key}.name", name := table.pop("name", next(iter(classes))), str)
    check_name(f"{key} name", name, classes)
    return classes[name](**_parse_arguments(classes[name], table, f"{key}."))


def parse_family(value: object) -> Family:
    """Build a family from its name or from a table of its name and parameters."""
    table = _expand_name("family", value)
    if table.get("name") == "Custom":
        raise InputError("a Custom family requires code; pass it to dpjax.fit in Python.")
    if table.get("name") == "Columns" or "columns" in table:
        raise InputError(
            "set the family of specific columns with --family a,b=NAME, or in a [[family]] table, "
            "with two brackets, that has columns = [...] and a name."
        )
    return _build_object("family", table, FAMILIES)


def _parse_column_families(tables: list[Any]) -> families.Columns:
    column_families: dict[Any, Family] = {}
    for table in tables:
        if not isinstance(table, dict) or not table.get("columns"):
            for misspelling in difflib.get_close_matches(
                "columns", list(map(str, _convert_to_list(table))), 1
            ):
                check_name("key", misspelling, ["columns"])
            raise InputError('each [[family]] table needs columns, such as columns = ["a", "b"].')
        columns = tuple(map(str, _convert_to_list(table["columns"])))
        if columns in column_families:
            raise InputError(f"two [[family]] tables name {format_names(columns)}.")
        column_families[columns] = parse_family(
            {key: x for key, x in table.items() if key != "columns"}
        )
    return families.Columns(column_families)


def _convert_to_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | dict) else [value]


def apply_family_flags(
    base: Family | families.Columns | None, flags: Sequence[FamilyFlag], data: object
) -> Family | families.Columns | None:
    """Override the family ``base`` with each ``--family``; a flag without columns sets all."""
    flag_families = {columns: flag_family for columns, flag_family in flags if columns}
    base = next((flag_family for columns, flag_family in reversed(flags) if not columns), base)
    if not flag_families:
        return base
    if isinstance(base, families.Columns | None):
        groups = base.families if base else {}
    else:
        groups = {get_column_names(load_data(data)): base}
    overridden_columns = {name for columns in flag_families for name in columns}
    remaining = {
        tuple(n for n in columns if n not in overridden_columns): column_family
        for columns, column_family in groups.items()
    }
    return families.Columns(remaining | flag_families)
