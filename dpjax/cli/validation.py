"""Validation of configuration keys, and of values against type annotations."""

import dataclasses
import difflib
import types
import typing
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin

from numpy.typing import ArrayLike

from dpjax._utils.text import escape_control_characters
from dpjax.errors import InputError

PRIMITIVE_TYPES: dict[object, tuple[str, tuple[type, ...]]] = {
    bool: ("true or false", (bool,)),
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    str: ("text in quotes", (str,)),
    dict: ("a table", (dict,)),
}


def check_name(description: str, candidate: str, valid_names: Collection[str]) -> None:
    """Raise ``InputError``, with the closest match, unless ``candidate`` is a valid name."""
    if candidate not in valid_names:
        close_matches = [name for name in valid_names if name.lower() == candidate.lower()]
        close_matches = close_matches or difflib.get_close_matches(candidate, list(valid_names), 1)
        hint = (
            f"Did you mean {close_matches[0]!r}?"
            if close_matches
            else f"Use one of: {', '.join(valid_names)}."
        )
        raise InputError(
            f"unknown {description} {candidate!r}. {hint if valid_names else 'It takes none.'}"
        )


def _get_union_members(annotation: object) -> list[Any]:
    is_union = get_origin(annotation) in (typing.Union, types.UnionType)
    return [m for m in (get_args(annotation) if is_union else [annotation]) if m is not type(None)]


def get_table_classes(annotation: object) -> dict[str, Any]:
    """Return the dataclasses in ``annotation``, which a TOML table can specify, by name."""
    return {
        member.__name__: member
        for member in _get_union_members(annotation)
        if isinstance(member, type) and dataclasses.is_dataclass(member)
    }


def check_type(key: str, value: object, annotation: object) -> None:
    """Raise ``InputError`` unless the TOML ``value`` of ``key`` matches ``annotation``."""
    matches = dict(_match_type(value, member) for member in _get_union_members(annotation))
    if not any(matches.values()):
        formatted_value = (
            str(value).lower()
            if isinstance(value, bool)
            else escape_control_characters(repr(value), 60)
        )
        raise InputError(f"{key} must be {' or '.join(matches)}, not {formatted_value}.")


def _match_type(value: object, annotation: Any) -> tuple[str, bool]:
    """Return a description of ``annotation``, and whether ``value`` matches it."""
    if annotation in PRIMITIVE_TYPES:
        return PRIMITIVE_TYPES[annotation][0], type(value) in PRIMITIVE_TYPES[annotation][1]
    if annotation == ArrayLike:
        return "a number or a list of numbers", _has_only_types(value, (int, float))
    if get_origin(annotation) is Literal:
        return " or ".join(map(repr, get_args(annotation))), value in get_args(annotation)
    if annotation == list[str]:
        return "a list of names in quotes", type(value) is list and {*map(type, value)} <= {str}
    if get_table_classes(annotation):
        keys = ", ".join(field.name for field in dataclasses.fields(annotation))
        return f"a {annotation.__name__} table ({keys})", isinstance(value, dict)
    # For any other annotation, the function that receives the value validates it.
    return "a number, text or a list of them", _has_only_types(value, (bool, int, float, str))


def _has_only_types(value: object, allowed_types: tuple[type, ...]) -> bool:
    return (
        all(_has_only_types(x, allowed_types) for x in value)
        if isinstance(value, list)
        else type(value) in allowed_types
    )
