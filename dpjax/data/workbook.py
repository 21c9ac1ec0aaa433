"""Reading a worksheet of an Excel workbook, with the types of its cells."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from zipfile import is_zipfile

from dpjax.data import layout, parsing
from dpjax.data.archives import select_member
from dpjax.data.layout import ReadOptions, Record

if TYPE_CHECKING:
    import pandas as pd
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell

# Non-empty values by row number (from 1) and column index (from 0).
Rows = dict[int, dict[int, object]]


class InvalidCell(NamedTuple):
    """A cell without a usable value, and the end of the error message about it."""

    problem: str


def read_workbook(path: Path, sheet: str | None, options: ReadOptions) -> pd.DataFrame:
    """Read a table from an .xlsx file, in memory proportional to its non-empty cells.

    Parameters
    ----------
    path : pathlib.Path
        The workbook.
    sheet : str or None
        The worksheet's name, or None for the only visible worksheet that contains numbers.
    options : ReadOptions
        Options that are None are inferred.

    Returns
    -------
    pandas.DataFrame
        Numbers, booleans and dates are as stored. Only text cells are parsed.

    Raises
    ------
    ValueError
        If the layout is ambiguous, or a cell has an error or a formula without a saved value.
    """
    import pandas as pd

    rows = {n: row for n, row in _load_rows(path, sheet).items() if n >= (options.header_line or 0)}
    column_indices = sorted({index for row in rows.values() for index in row})
    records = [
        Record(number, [_format_value(row.get(index, "")) for index in column_indices])
        for number, row in islice(rows.items(), layout.HEAD_RECORD_COUNT)
    ]
    start = layout.count_titles(records, options)
    if options.header_line is None:
        layout.check_header(records, start)
    names = layout.build_column_names(records[start], column_indices, options)
    first_line = records[start].line + (options.header_line != 0)
    width = max(records[start].filled_width, layout.find_mode(r.filled_width for r in records)[0])
    body = {number: row for number, row in rows.items() if number >= first_line}
    row_indices = layout.compute_row_indices([n - first_line for n in body], width, options)

    name_by_index = dict(zip(column_indices, names, strict=True))
    values: dict[str, dict[int, object]] = {name: {} for name in names}
    for row_index, (number, row) in zip(row_indices.tolist(), body.items(), strict=True):
        if min(row) > column_indices[width - 1]:
            raise ValueError(
                f"cell {_format_coordinate(number, min(row))} is outside the table. Delete it, "
                "or name its column."
            )
        for index, value in row.items():
            if isinstance(value, InvalidCell):
                location = parsing.format_location(row_index, name_by_index[index])
                coordinate = _format_coordinate(number, index)
                raise ValueError(f"cell {coordinate}, in {location}, {value.problem}")
            values[name_by_index[index]][row_index] = value
    cells = [
        pd.Series(column, dtype=object, name=name)
        for name, column in values.items()
        if column or not name.startswith(layout.UNNAMED)
    ]
    texts = [column[column.map(type).isin([str])].astype("str") for column in cells]
    default_mark = parsing.infer_default_mark(texts, None)
    columns = {
        column.name: _convert_column(column, text, default_mark, options)
        for column, text in zip(cells, texts, strict=True)
    }
    return layout.assemble_frame(columns, row_indices)


def _convert_column(
    cells: pd.Series, text: pd.Series, default_mark: str | None, options: ReadOptions
) -> pd.Series:
    import pandas as pd

    if cells.name in options.text_columns:
        known_categories = options.text_columns[cells.name]
        return parsing.parse_categories(cells.map(_format_value).astype("str"), known_categories)
    if len(text):
        number_count = int(cells.map(type).isin([int, float]).sum())
        # Excel stores typed input as text if it is not a number in the author's locale.
        default_mark = None if number_count else default_mark
        parsed = parsing.parse_column(text, options.decimal, lambda: default_mark, number_count)
        cells = pd.concat([cells.drop(text.index), parsed.dropna().astype(object)]).sort_index()
    return cells.infer_objects() if len(cells) else cells.astype(float)


def _format_value(value: object) -> str:
    if isinstance(value, InvalidCell):
        return "#N/A"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _format_coordinate(row_number: int, column_index: int) -> str:
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(column_index + 1)}{row_number}"


def _load_rows(path: Path, sheet: str | None) -> Rows:
    from openpyxl import load_workbook

    if not is_zipfile(path):
        raise ValueError("it is not an Excel workbook, or it is damaged or has a password.")
    rows: Rows = {}
    valueless_cells = set()
    with closing(load_workbook(path, read_only=True, data_only=True, keep_links=False)) as workbook:
        sheet = _select_sheet(workbook, sheet)
        for cell in _iterate_cells(workbook, sheet):
            value = cell.value.strip() if isinstance(cell.value, str) else cell.value
            if cell.data_type == "e" and value != "#N/A":
                value = InvalidCell(f"has the error {value}. Correct it, or clear it.")
            if value is not None and value != "":
                rows.setdefault(cell.row, {})[cell.column - 1] = value
            elif cell.data_type == "n":  # A formula whose result is empty text has the type "str".
                valueless_cells.add((cell.row, cell.column))
    if valueless_cells:
        # openpyxl returns either saved values or formulas, so this takes a second pass.
        with closing(load_workbook(path, read_only=True, keep_links=False)) as workbook:
            for cell in _iterate_cells(workbook, sheet):
                if cell.data_type == "f" and (cell.row, cell.column) in valueless_cells:
                    rows.setdefault(cell.row, {})[cell.column - 1] = InvalidCell(
                        "has a formula without a saved value. Open the workbook in a spreadsheet "
                        "program, recalculate it and save it."
                    )
    return dict(sorted(rows.items()))


def _iterate_cells(workbook: Workbook, sheet: str) -> Iterator[ReadOnlyCell]:
    from openpyxl.cell.read_only import EMPTY_CELL

    worksheet = workbook[sheet]
    # Otherwise every row is padded to the declared dimensions, which can be huge or wrong.
    worksheet.reset_dimensions()
    return (cell for row in worksheet.iter_rows() for cell in row if cell is not EMPTY_CELL)


def _select_sheet(workbook: Workbook, sheet: str | None) -> str:
    if sheet is not None:
        return select_member(
            "sheets", [worksheet.title for worksheet in workbook.worksheets], [], sheet
        )
    filled, numeric = [], []
    for name in (
        worksheet.title for worksheet in workbook.worksheets if worksheet.sheet_state == "visible"
    ):
        cells = (cell for cell in _iterate_cells(workbook, name) if cell.value is not None)
        if (first_cell := next(cells, None)) is None:
            continue
        filled.append(name)
        # A sheet of notes contains only text.
        if any(parsing.is_number(str(cell.value)) for cell in chain([first_cell], cells)):
            numeric.append(name)
    return select_member("sheets", filled, numeric or filled, None)
