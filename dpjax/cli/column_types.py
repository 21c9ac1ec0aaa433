"""``column_types`` in configuration files, and the ``--column-type`` flag."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from dpjax.cli.validation import check_name, check_type
from dpjax.data.column_types import (
    ColumnType,
    ColumnTypes,
    check_column_types,
    convert_to_column_type,
)
from dpjax.errors import InputError

PARAMETER_NAMES = [item.name for item in fields(ColumnType)]


def _parse_key(key: str, column_type: ColumnType) -> str | tuple[str, ...]:
    """Split the key of a one-hot group, as a TOML key cannot be a list."""
    return tuple(name.strip() for name in key.split(",")) if column_type.kind == "one-hot" else key


def parse_table(value: Any) -> ColumnTypes:
    """Convert the TOML value of ``column_types`` to the argument of ``fit``."""
    check_type("column_types", value, str | dict)
    if not isinstance(value, dict):
        check_column_types(value, None)
        return value
    types = {}
    for key, entry in value.items():
        check_type(f"column_types.{key}", entry, str | dict)
        for name in entry if isinstance(entry, dict) else ():
            check_name(f"key of column_types.{key}", name, PARAMETER_NAMES)
        column_type = (
            ColumnType(**entry) if isinstance(entry, dict) else convert_to_column_type(entry)
        )
        types[_parse_key(key, column_type)] = column_type
    return types


def format_table(column_types: ColumnTypes) -> Any:
    """Convert the argument of ``fit`` to JSON that ``parse_table`` reads."""
    if column_types is None or isinstance(column_types, str):
        return column_types
    return {
        ",".join(key) if isinstance(key, tuple) else key: {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(convert_to_column_type(column_type)).items()
            if value is not None
        }
        for key, column_type in column_types.items()
    }


def parse_flag(text: str) -> ColumnTypes:
    """Parse ``auto``, ``real``, or ``A,B=TYPE`` followed by any ``:PARAMETER=NUMBER``."""
    if text in ("auto", "real"):
        return parse_table(text)
    # A column name may contain ":" or "=", so the text is read from its end.
    parameters: dict[str, Any] = {}
    while True:
        head, _, value = text.rpartition("=")
        prefix, colon, name = head.rpartition(":")
        if not (colon and "=" in prefix):
            break
        check_name("parameter", name, PARAMETER_NAMES[1:])
        try:
            is_list = name == "point_masses"
            parameters[name] = list(map(float, value.split(","))) if is_list else float(value)
        except ValueError:
            raise InputError(f"{name} must be a number, not {value!r}.") from None
        text = prefix
    if not head:
        raise InputError(f"expected auto, real or COLUMN=TYPE, as in x=positive, not {text!r}.")
    column_type = ColumnType(**asdict(convert_to_column_type(value.strip())) | parameters)
    if column_type.kind == "one-hot":
        return {_parse_key(head, column_type): column_type}
    return {name.strip(): column_type for name in head.split(",")}


def apply_flags(base: ColumnTypes, flags: Sequence[ColumnTypes]) -> ColumnTypes:
    """Override the configured ``base`` with each ``--column-type``."""
    words = [flag for flag in flags if isinstance(flag, str)]
    if words and len(flags) > 1:
        raise InputError(f"--column-type {words[0]} applies to all columns, so give no other.")
    types = dict(base) if isinstance(base, dict) else {}
    for flag in flags:
        types |= flag if isinstance(flag, dict) else {}
    return flags[0] if words else types
