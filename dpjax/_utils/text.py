"""Formatting of names and numbers for messages and summaries."""

import math
from collections.abc import Iterable


def escape_control_characters(text: str, max_length: int | None = None) -> str:
    """Escape nonprintable characters, so that none can move the cursor or break a line.

    Parameters
    ----------
    text : str
        Text from the user, such as a column name.
    max_length : int, optional
        Maximum length of the result. An ellipsis replaces the middle of longer text.

    Returns
    -------
    str
        The text with Python escape sequences for its nonprintable characters.
    """
    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    if max_length is None or len(escaped) <= max_length:
        return escaped
    # Long names often differ only at the end.
    return f"{escaped[: max_length // 2]}…{escaped[1 - max_length // 2 :]}"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as in ``1,200 rows``.

    Parameters
    ----------
    count : int
        Number of items.
    noun : str
        Singular noun whose plural ends in an added "s".

    Returns
    -------
    str
        The count with thousands separators, followed by the noun.
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float, resolution: float | None = None) -> str:
    """Format a number for reading, with thousands separators and rarely an exponent.

    Parameters
    ----------
    value : float
        The number.
    resolution : float, optional
        A positive number whose leading digit is the last one shown. By default, three significant
        digits are shown. The digits before the decimal point are never rounded.

    Returns
    -------
    str
        Text such as ``16,562`` or ``-0.06``.
    """
    resolution = resolution or abs(value) / 100
    if not (math.isfinite(value) and 0 < resolution < math.inf):
        return f"{value + 0.0:g}"
    exponent = math.floor(math.log10(resolution))
    if max(abs(value), resolution) < 1e-5 or abs(value) >= 1e13:
        digit_count = math.floor(math.log10(max(abs(value), resolution))) - exponent + 1
        return f"{value:.{min(digit_count, 16)}g}"
    return f"{value:z,.{min(max(-exponent, 0), 16)}f}"


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage.

    Parameters
    ----------
    fraction : float
        Value for which 1 means 100%.

    Returns
    -------
    str
        A whole percentage, or one significant digit for a positive value below 1%.
    """
    if 0 < fraction < 0.0095:
        return "<0.01%" if fraction < 0.0001 else f"{100 * fraction:.1g}%"
    return f"{fraction:.0%}"


def format_names(names: Iterable[str], max_count: int = 20) -> str:
    """Format names as a quoted, comma-separated list.

    Parameters
    ----------
    names : iterable of str
        Names in display order.
    max_count : int
        Maximum number of names to list.

    Returns
    -------
    str
        The first ``max_count`` names, followed by the number of omitted names.
    """
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:max_count]) + (
        f" and {len(quoted) - max_count:,} more" * (len(quoted) > max_count)
    )
