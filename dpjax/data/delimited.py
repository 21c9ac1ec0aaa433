"""Reading delimited text: the layout from the first lines, then one validated pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, TextIO

from dpjax.data import layout, parsing
from dpjax.data.layout import ReadOptions, Record
from dpjax.data.records import Schema, check_quotes, read_columns, split_records

if TYPE_CHECKING:
    import pandas as pd

# In order of priority. The comma is last, as it is also a decimal mark.
SEPARATORS = "\t;|,"


def read_delimited(file: TextIO, separator: str | None, options: ReadOptions) -> pd.DataFrame:
    """Read a table from delimited text.

    Parameters
    ----------
    file : text file
        Positioned at its start.
    separator : str or None
        The character between fields, or None to infer it.
    options : ReadOptions
        Options that are None are inferred.

    Returns
    -------
    pandas.DataFrame
        One row for each record below the header.

    Raises
    ------
    ValueError
        If the text is malformed or ambiguous.
    """
    import pandas as pd

    first_line = options.header_line or 1
    head = list(islice(file, first_line - 1, first_line - 1 + layout.HEAD_RECORD_COUNT))
    if any("\0" in line for line in head):
        raise ValueError("it is not UTF-8 text. Save it as such, or specify its --encoding.")
    separator = separator or _infer_separator(head, options.decimal)
    records = _parse_records(head, separator, first_line)
    start = layout.count_titles(records, options)
    has_header = options.header_line != 0
    # The header of R's write.table is one field short, so it may have been counted as a title.
    short_index = max(start - 1, 0)
    if has_header and _has_row_names(records[short_index:], head, first_line):
        start = short_index
        first_record = Record(records[start].line, ["", *records[start].fields])
    else:
        first_record = records[start]
        if options.header_line is None:
            layout.check_header(records, start)
        if has_header:
            _check_trailing_separators(head[first_record.line - first_line :], separator)
    names = layout.build_column_names(first_record, range(len(first_record.fields)), options)
    numeric_indices = layout.find_numeric_columns(records[start + has_header :])
    schema = Schema(separator, names, first_record.filled_width, numeric_indices)
    body_line = first_line
    for line, raw_lines, fields in split_records(head, separator, first_line):
        if line >= first_record.line + has_header:
            break
        check_quotes(raw_lines, fields, line, None, schema)
        body_line += len(raw_lines)

    body_head = "".join(head[body_line - first_line :])
    arrays, offsets = read_columns(
        body_head, file, body_line, schema, options.blank_rows == "missing"
    )
    row_indices = layout.compute_row_indices(offsets, len(names), options)
    index = pd.Index(row_indices)
    # Each Series is built on demand, as pandas widens the string offsets in a copy.
    strings = dict(zip(names, arrays, strict=True))

    def iterate_texts() -> Iterator[pd.Series]:
        return (pd.Series(strings[name], index, "str", name) for name in names)

    @cache
    def get_default_mark() -> str | None:
        untyped = (text for text in iterate_texts() if text.name not in options.text_columns)
        return parsing.infer_default_mark(untyped, separator)

    columns = {
        text.name: parsing.parse_categories(text, options.text_columns[text.name])
        if text.name in options.text_columns
        else parsing.parse_column(text, options.decimal, get_default_mark)
        for text in iterate_texts()
        if not text.name.startswith(layout.UNNAMED) or (text != "").any()
    }
    return layout.assemble_frame(columns, row_indices)


def _parse_records(lines: list[str], separator: str, first_line: int = 1) -> list[Record]:
    if separator == " ":
        lines = [line.strip() + "\n" for line in lines]
    records = (
        Record(line, [field.strip() for field in fields])
        for line, _, fields in split_records(lines, separator, first_line)
    )
    return [record for record in records if record.filled_width]


def _infer_separator(head: list[str], decimal: str | None) -> str:
    """Choose the separator that splits the most lines into the same number of fields."""

    def count_uniform_records(separator: str) -> int:
        try:
            records = _parse_records(head, separator)
        except ValueError:
            return 0  # With the wrong separator, a long line exceeds the field size limit.
        width, record_count = layout.find_mode(len(record.fields) for record in records)
        return record_count if width > 1 else 0

    candidates = SEPARATORS.replace(decimal or ".", "")
    counts = {separator: count_uniform_records(separator) for separator in candidates}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    if count_uniform_records(" ") and _is_space_separated(head):
        return " "
    if decimal == "," and count_uniform_records(",") and _is_comma_separated(head):
        return ","
    # In a single column, a comma that is not the decimal mark is reported as an extra field.
    return candidates[-1]


def _is_comma_separated(head: list[str]) -> bool:
    """Distinguish comma-separated columns from one column with decimal commas."""
    records = _parse_records(head, ",")
    is_numeric = [parsing.is_number_or_missing(",".join(record.fields)) for record in records]
    width = layout.find_mode(len(record.fields) for record in records)[0]
    if not any(is_numeric):
        return True
    start = is_numeric.index(True)
    if start == 0 or len(records[start - 1].fields) != width:
        return False
    if all(is_numeric[start:]):
        raise _build_separator_error(records[start], ",")
    return True


def _build_separator_error(record: Record, separator: str) -> ValueError:
    return ValueError(
        f"{separator.join(record.fields)!r} on line {record.line} could be one number or several. "
        f'Specify --separator "{separator}" for several columns, or --separator tab for one.'
    )


def _is_space_separated(head: list[str]) -> bool:
    """Distinguish several columns from one column whose values contain spaces."""
    records = _parse_records(head, " ")
    if head[records[-1].line - 1].startswith('"'):
        return True
    if (numeric_count := len(layout.find_numeric_columns(records))) < 2:
        return numeric_count == 1 and len({len(record.fields) for record in records}) == 1
    start = next(i for i, r in enumerate(records) if any(map(parsing.is_number, r.fields)))
    if not all(parsing.is_number_or_missing(" ".join(r.fields)) for r in records[start:]):
        return True
    if len({len(record.fields) for record in records[max(start - 1, 0) :]}) > 1:
        return False
    raise _build_separator_error(records[start], " ")


def _has_row_names(records: Sequence[Record], head: list[str], first_line: int) -> bool:
    """Return whether the first record is a header that omits a first column of row names."""
    header, body = records[0], records[1:]
    if not body or body[0].line != header.line + 1 or not all(header.fields):
        return False
    if layout.find_mode(record.filled_width for record in body)[0] != len(header.fields) + 1:
        return False
    row_names = [record.fields[0] for record in body]
    values = [Record(record.line, record.fields[1:]) for record in body]
    is_quoted = all(head[record.line - first_line].startswith('"') for record in records)
    is_numbered = row_names == [str(number) for number in range(1, len(body) + 1)]
    has_numbers = bool(layout.find_numeric_columns(values))
    is_labeled = has_numbers and not any(map(parsing.is_number, row_names))
    return (
        len(set(row_names)) == len(row_names)
        and (is_quoted or (len(header.fields) > 1 and (is_numbered or is_labeled)))
        # Otherwise the first record is a title, and the second is the header.
        and (is_numbered or (has_numbers and layout.is_data_record(values[0], values[1:])))
        and not layout.is_data_record(header, values)
    )


def _check_trailing_separators(lines: list[str], separator: str) -> None:
    """Reject rows that are one empty field wider than the header, if they may have row names."""
    (_, _, header), *records = split_records(lines, separator, 1)
    rows = [(raw_lines[0], fields) for _, raw_lines, fields in records if any(fields)]
    if not rows or not header[-1].strip():
        return
    if any(len(fields) != len(header) + 1 or fields[-1].strip() for _, fields in rows):
        return
    row_names = [fields[0].strip() for _, fields in rows]
    is_quoted = all(line.startswith('"') for line, _ in rows)
    if len(set(row_names) - {""}) == len(rows) and (
        is_quoted or all(name.isdigit() or not parsing.is_number(name) for name in row_names)
    ):
        raise ValueError(
            "its rows have one more field than its header, and the last field is empty. If the "
            "first field is a row name, as from R's write.table, start the header with "
            f"{'""' + separator!r}. Otherwise end the header with {separator!r}."
        )
