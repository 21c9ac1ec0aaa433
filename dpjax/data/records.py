"""Splitting delimited text into validated records, and those into columns of strings."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from typing import TYPE_CHECKING, NamedTuple, TextIO

import numpy as np

from dpjax.data import parsing

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK_CHARACTER_COUNT = 1 << 20


class Schema(NamedTuple):
    """What each record of a table must conform to."""

    separator: str
    names: list[str]
    min_width: int
    numeric_indices: list[int]


def split_records(
    lines: list[str], separator: str, first_line: int, continuation: Iterable[str] = ()
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the first line number, the lines and the fields of each record.

    ``continuation`` is read only to complete a quoted field that is open at the end of ``lines``.
    """
    # The limit is global, so it is raised only for a file that may need it.
    if (max_length := max(map(len, lines), default=0)) > csv.field_size_limit():
        csv.field_size_limit(max_length)
    reader_lines, raw_lines = tee(chain(lines, continuation))
    reader, line = csv.reader(reader_lines, delimiter=separator, skipinitialspace=True), first_line
    try:
        while reader.line_num < len(lines):
            fields = next(reader)
            next_line = first_line + reader.line_num
            yield line, list(islice(raw_lines, next_line - line)), fields
            line = next_line
    except csv.Error as error:
        raise ValueError(
            f"line {line} has an unclosed quote or too long a value: {error}."
        ) from None


def read_columns(
    head: str, file: TextIO, line: int, schema: Schema, keeps_blank_rows: bool
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Read the records below the header, in blocks of whole lines.

    Parameters
    ----------
    head : str
        The lines below the header that were already read from ``file``.
    file : text file
        The remaining lines.
    line : int
        The number of the first line below the header.
    schema : Schema
        The table's separator and columns.
    keeps_blank_rows : bool
        Whether blank records count in the row indices of error messages.

    Returns
    -------
    columns : list of pyarrow.ChunkedArray
        The stripped text of each column, without blank records.
    offsets : numpy.ndarray of shape (record_count,)
        The position of each non-blank record among all records.
    """
    import pyarrow as pa

    width, offset, row_count = len(schema.names), 0, 0
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    offsets = [np.arange(0)]
    while block := head + file.read(BLOCK_CHARACTER_COUNT) + file.readline():
        head = ""
        if arrays := _split_regular_block(block, schema):
            record_count = len(arrays[0])
            offsets.append(np.arange(offset, offset + record_count))
            line, offset = line + record_count, offset + record_count
        else:
            values: list[str] = []
            block_offsets: list[int] = []
            lines = io.StringIO(block).readlines()
            for start, raw_lines, fields in split_records(lines, schema.separator, line, file):
                if len(raw_lines) > 1:
                    row_index = offset if keeps_blank_rows else row_count + len(block_offsets)
                    check_quotes(raw_lines, fields, start, row_index, schema)
                if any(map(str.strip, fields)):
                    values += fields if len(fields) == width else _pad_fields(fields, start, schema)
                    block_offsets.append(offset)
                line, offset = start + len(raw_lines), offset + 1
            values = list(map(str.strip, values))
            arrays = [pa.array(values[index::width], pa.string()) for index in range(width)]
            offsets.append(np.array(block_offsets, np.intp))
        row_count += len(arrays[0])
        for column_chunks, array in zip(chunks, arrays, strict=True):
            column_chunks.append(array)
    return [pa.chunked_array(arrays, pa.string()) for arrays in chunks], np.concatenate(offsets)


def _split_regular_block(block: str, schema: Schema) -> list[pa.Array] | None:
    """Split with Arrow if each line is one complete, non-blank record; otherwise return None."""
    import pyarrow as pa
    import pyarrow.csv
    from pyarrow import compute

    separator = schema.separator
    # Unlike the csv module, Arrow does not skip spaces before a field.
    padding_patterns = ("  ", "\n ") if separator == " " else (' "',)
    has_padding = " " in block and any(pattern in "\n" + block for pattern in padding_patterns)
    if has_padding or not separator.isascii() or separator in '"\r\n':
        return None
    # An unclosed quote absorbs the last blank record. The first keeps Arrow from removing a BOM.
    blank_line = separator * (len(schema.names) - 1) + "\n"
    content = "".join(
        [blank_line, block, "" if block.endswith("\n") else "\n", blank_line]
    ).encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=schema.names
            ),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(schema.names, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    codes = np.frombuffer(content, np.int8)
    if len(table) != np.count_nonzero(codes == ord("\n")):
        return None
    arrays = [column.chunk(0)[1:-1] for column in table.combine_chunks().columns]
    # As signed bytes, all whitespace is at most a space. Delimiters need no trimming.
    delimiter_count = len(table) * (len(arrays) if separator <= " " else 1)
    if np.count_nonzero(codes <= ord(" ")) > delimiter_count:
        arrays = [compute.utf8_trim_whitespace(array) for array in arrays]
    is_blank = np.ones(len(arrays[0]), bool)
    for array in arrays:
        is_blank &= compute.binary_length(array).to_numpy() == 0
        if not is_blank.any():
            return arrays
    return None


def _pad_fields(fields: list[str], line: int, schema: Schema) -> list[str]:
    """Add or remove empty trailing fields. Any other difference may be shifted values."""
    width = len(schema.names)
    if any(map(str.strip, fields[width:])):
        raise ValueError(
            f"line {line} has more cells than the header's {width}. "
            f"A cell that contains {schema.separator!r} must be in quotes."
        )
    if len(fields) < schema.min_width:
        raise ValueError(
            f"line {line} has {len(fields)} of the table's {schema.min_width} cells, starting with "
            f"{fields[0][:60]!r}. Keep the separators of missing values, or delete the line if it "
            "is a note."
        )
    return fields[:width] + [""] * (width - len(fields))


def check_quotes(
    raw_lines: list[str], fields: list[str], line: int, row_index: int | None, schema: Schema
) -> None:
    """Reject a quoted field whose lines are rows of the table, which would be lost in it."""
    width = len(schema.names)

    def is_row(values: list[str]) -> bool:
        numbers = (values[index].strip() for index in schema.numeric_indices if index < len(values))
        return (
            schema.min_width <= len(values) <= width
            and any(values)
            and all(map(parsing.is_number_or_missing, numbers))
        )

    for index, field in enumerate(fields[:width]):
        if "\n" not in field:
            continue
        rows = [text.split(schema.separator) for text in field.split("\n")]
        rows[0], rows[-1] = fields[:index] + rows[0], rows[-1] + fields[index + 1 :]
        if sum(map(is_row, rows)) > 1 or not _is_well_quoted(raw_lines, schema.separator):
            name = schema.names[index]
            location = "" if row_index is None else f", {parsing.format_location(row_index, name)},"
            raise ValueError(
                f"the quote on line {line}{location} is not closed on that line, so the following "
                'rows would be read as one value. Delete the quote, or write it as "" in a quoted '
                "cell."
            )


def _is_well_quoted(raw_lines: list[str], separator: str) -> bool:
    """Return whether every opening quote has a closing quote at the end of its field."""
    try:
        list(csv.reader(raw_lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True
