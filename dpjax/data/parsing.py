"""Conversion of a column of text to numbers, booleans, categories and missing values."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# Compared in lower case. The additional markers of numbers can be categories in a text column.
MISSING = frozenset({"", "na", "n/a", "n.a.", "nan", "null", "<na>", "#n/a", "#na", "\\n", "?"})
MISSING_NUMBER = MISSING | {"none", "nil", "missing", "-", "--", "–", "—", ".", "..", "-nan"}
# Digits with signs, brackets, currency symbols or separators.
NUMBER_LIKE = re.compile(r"[-+−(<>~'$€£¥\s]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[-%)$€£¥\s]*")
WITH_UNIT = re.compile(r"[-+−]?\d[\d.,]*\s*(\D{1,12})")
# Fewer values with a unit, such as "2 doors" and "4 doors", can be categories.
MIN_MEASUREMENT_COUNT = 10
DOTTED_DATE = re.compile(r"\d{1,4}\.\d{1,2}\.\d{1,4}")
# In 1,234 and 1.234, the symbol is either a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}")
THOUSANDS_SEPARATORS = {".": "[,'’ \xa0\u202f]", ",": "[.'’ \xa0\u202f]"}
PROBE_ROW_COUNT = 100


def _compile_number_pattern(mark: str) -> re.Pattern[str]:
    grouped = f"[1-9][0-9]{{0,2}}(?:{THOUSANDS_SEPARATORS[mark]}[0-9]{{3}})+(?:[{mark}][0-9]*)?"
    plain = f"(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return re.compile(f"[-+−]?(?:{grouped}|{plain}|[Ii]nf(?:inity)?|INF)")


NUMBER_PATTERNS = {mark: _compile_number_pattern(mark) for mark in ".,"}


def format_location(row_index: int, column_name: str) -> str:
    """Format the location of a value for an error message."""
    return f"column {column_name!r}, data row {row_index} (counting from 0)"


def is_number(text: str) -> bool:
    """Return whether ``text`` is a number with either decimal mark."""
    return any(pattern.fullmatch(text) for pattern in NUMBER_PATTERNS.values())


def is_number_or_missing(text: str) -> bool:
    """Return whether ``text`` is valid in a numeric column."""
    return is_number(text) or text.lower() in MISSING_NUMBER


def infer_default_mark(columns: Iterable[pd.Series], separator: str | None) -> str | None:
    """Find the decimal mark of a file, for columns whose own values do not determine it.

    Parameters
    ----------
    columns : iterable of pandas.Series
        The text of each column.
    separator : str or None
        The field separator. Semicolons are the convention of locales with a decimal comma.

    Returns
    -------
    str or None
        The only decimal mark that the file's unambiguous numbers have. If they have none, a
        point, unless ``separator`` is a semicolon. Otherwise None.
    """
    marks: set[str] = set()
    for text in columns:
        for mark in {".", ","} - marks:
            marked = text[text.str.contains(mark, regex=False)]
            if len(marked) and _match_exclusively(marked)[mark].any():
                marks.add(mark)
    if not marks:
        return None if separator == ";" else "."
    return marks.pop() if len(marks) == 1 else None


def parse_column(
    text: pd.Series,
    decimal: str | None,
    get_default_mark: Callable[[], str | None],
    number_count: int = 0,
) -> pd.Series:
    """Convert a column of text to the type that most of its values have.

    Parameters
    ----------
    text : pandas.Series of str
        Stripped values, named by the column and indexed by data row.
    decimal : {".", ",", None}
        The decimal mark that the user specified.
    get_default_mark : callable
        Returns the result of `infer_default_mark`, which most columns do not need.
    number_count : int, default 0
        The number of further values in the column that are already numeric, as in a workbook.

    Returns
    -------
    pandas.Series
        Numbers, booleans or text, with NaN for missing values. Invalid values among numbers stay
        text, so that they are an error only if the column is modeled.

    Raises
    ------
    ValueError
        If a number has two interpretations.
    """
    if (numbers := _cast_plain_numbers(text, decimal)) is not None:
        return numbers
    codes, distinct = _factorize_text(text)
    lowercase = distinct.str.lower()
    is_boolean = lowercase.isin(("true", "false"))
    if is_boolean.all():
        return _expand_distinct(lowercase == "true", codes, text)
    if is_boolean.any() and (is_boolean | lowercase.isin(MISSING)).all():
        booleans = (lowercase == "true").astype("boolean").where(is_boolean)
        return _expand_distinct(booleans, codes, text)
    is_present = ~lowercase.isin(MISSING_NUMBER).to_numpy()[codes]
    is_numeric = (_match_numbers(distinct, ".") | _match_numbers(distinct, ",")).to_numpy()[codes]
    if (is_present & ~is_numeric).sum() > is_numeric.sum() + number_count:
        return _expand_distinct(_normalize_categories(distinct), codes, text)
    mark = _resolve_decimal_mark(text[is_numeric], decimal, get_default_mark())
    is_valid = _match_numbers(text, mark)
    plain = text.where(is_valid).str.replace(THOUSANDS_SEPARATORS[mark], "", regex=True)
    numbers = plain.str.replace(mark, ".").str.replace("−", "-").astype("float64[pyarrow]")
    numbers, is_invalid = numbers.astype(float), is_present & ~is_valid
    return numbers.astype(object).mask(is_invalid, text) if is_invalid.any() else numbers


def parse_categories(text: pd.Series, known_categories: Collection[object] = ()) -> pd.Series:
    """Normalize a column of text and replace its missing-value markers with NaN.

    Parameters
    ----------
    text : pandas.Series of str
        Stripped values.
    known_categories : collection
        Values that are categories even if they are missing-value markers.

    Returns
    -------
    pandas.Series of str
        Values in Unicode form NFC. ``NA`` is a category if all others are two-letter codes.
    """
    codes, distinct = _factorize_text(text)
    return _expand_distinct(_normalize_categories(distinct, known_categories), codes, text)


def _factorize_text(text: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return codes and distinct values, so that string functions run once for each value."""
    codes, distinct = text.factorize()
    return codes, distinct.to_series(index=range(len(distinct)))


def _expand_distinct(values: pd.Series, codes: np.ndarray, text: pd.Series) -> pd.Series:
    """Invert `_factorize_text` for the converted distinct ``values``."""
    import pandas as pd

    return pd.Series(values.array.take(codes), text.index, name=text.name, copy=False)


def _normalize_categories(text: pd.Series, known_categories: Collection[object] = ()) -> pd.Series:
    is_missing = text.str.lower().isin(MISSING)
    if not is_missing.all() and text[~is_missing].str.fullmatch("[A-Z]{2}").all():
        is_missing &= text != "NA"
    is_missing &= ~text.isin([x for x in known_categories if isinstance(x, str) and x])
    return text.str.normalize("NFC").mask(is_missing)


def detect_quantities(values: list[str]) -> list[bool]:
    """Return whether each value denotes a quantity, such as 12%, $3.50, 1,5 or 39 mm."""
    prefixes = [value.strip()[:40] for value in values]
    units = {value: match[1] for value in prefixes if (match := WITH_UNIT.fullmatch(value))}
    frequent_units = {
        unit for unit, count in Counter(units.values()).items() if count >= MIN_MEASUREMENT_COUNT
    }
    return [
        value.lower() in MISSING_NUMBER
        or units.get(value) in frequent_units
        or bool(NUMBER_LIKE.fullmatch(value) and not DOTTED_DATE.fullmatch(value))
        for value in prefixes
    ]


def _match_numbers(text: pd.Series, mark: str) -> pd.Series:
    return text.str.fullmatch(NUMBER_PATTERNS[mark].pattern)


def _match_exclusively(text: pd.Series) -> dict[str, pd.Series]:
    """For each decimal mark, the mask of values that are numbers with that mark only."""
    with_point, with_comma = _match_numbers(text, "."), _match_numbers(text, ",")
    return {".": with_point & ~with_comma, ",": with_comma & ~with_point}


def _resolve_decimal_mark(numbers: pd.Series, decimal: str | None, default_mark: str | None) -> str:
    """Determine a column's decimal mark from all of its numbers.

    The symbol in an ambiguous number has the role that it has in the column's unambiguous
    numbers. Without any, it can be ``default_mark``, but it is never a thousands separator.
    """
    is_ambiguous = numbers.str.fullmatch(AMBIGUOUS_NUMBER.pattern)
    evidence = _match_exclusively(numbers)
    if decimal and (is_ambiguous | evidence[decimal]).any():
        return decimal
    mark = "," if evidence[","].sum() > evidence["."].sum() else "."
    # No decimal format writes both 980 and 1.250, whereas a format with thousands separators does.
    suggests_thousands = (
        numbers[is_ambiguous].str.endswith("0").any()
        and numbers.str.fullmatch("[-+−]?[1-9][0-9]{0,2}").any()
    )
    if default_mark and not evidence[mark].any() and not suggests_thousands:
        mark = default_mark
        is_ambiguous &= ~numbers.str.contains(mark, regex=False)
    for symbol in ".,":
        has_symbol = numbers.str.contains(symbol, regex=False)
        if (evidence[mark] & has_symbol).any():
            is_ambiguous &= ~has_symbol
    if is_ambiguous.any():
        row_index = is_ambiguous.idxmax()
        raise ValueError(
            f"{numbers[row_index]!r} in {format_location(row_index, numbers.name)} could be a "
            "decimal or have a thousands separator. Specify the decimal mark: "
            "--decimal . or --decimal ,"
        )
    return mark


def _cast_plain_numbers(text: pd.Series, decimal: str | None) -> pd.Series | None:
    """Fast path without regular expressions, for integers and unambiguous decimal points."""
    import pandas as pd
    import pyarrow as pa
    from pyarrow import compute

    strings = pa.array(text)
    probe = [value for value in strings[:PROBE_ROW_COUNT].to_pylist() if value]
    if not all(map(NUMBER_PATTERNS["."].fullmatch, probe)):
        return None
    has_point = "." in "".join(probe) or compute.any(compute.match_substring(strings, ".")).as_py()
    if has_point and (decimal == "," or all(map(NUMBER_PATTERNS[","].fullmatch, probe))):
        return None
    if not np.all(compute.binary_length(strings).to_numpy()):
        strings = compute.if_else(compute.equal(strings, ""), None, strings)
    try:
        numbers = np.array(strings.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
    if not has_point and (abs(numbers) < 2.0**63).all():
        with suppress(pa.ArrowInvalid):  # Exponents, as in 1e-3, need no point.
            numbers = np.array(strings.cast(pa.int64()))
    return pd.Series(numbers, text.index, name=text.name, copy=False)
