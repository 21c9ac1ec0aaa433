"""Each variant of a file gives the clean file's table, or an error that names the cause."""

import tracemalloc
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import sparse

import dpjax
from dpjax.data.categories import is_text
from dpjax.data.conversion import convert_new_rows
from dpjax.data.records import BLOCK_CHARACTER_COUNT
from dpjax.data.table import convert_to_table
from dpjax.families.columns import bind_table

CLEAN = pd.DataFrame(
    {
        "kind": ["a", "b", "None", "a"],
        "length": [3.5, -1.25, 4.0, 2.125],
        "mass": [3750, 950, 12, 4],
    }
)
TEXT = CLEAN.to_csv(index=False)
EUROPEAN = CLEAN.to_csv(index=False, sep=";", decimal=",")


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="x.csv", **options):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return dpjax.read_file(path, **options)

    return write_and_read


def assert_clean(frame, expected=CLEAN):
    pd.testing.assert_frame_equal(frame, expected, check_dtype=False, check_index_type=False)


EQUIVALENT_FILES = {
    "semicolons and decimal commas": EUROPEAN,
    "points in thousands": EUROPEAN.replace("3750", "3.750,0"),
    "commas in thousands": TEXT.replace("3750", '"3,750.0"'),
    "spaces in thousands": EUROPEAN.replace("3750", "3 750"),
    "spaces as separators": TEXT.replace(",", " "),
    "aligned columns": CLEAN.to_string(index=False),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "tabs": TEXT.replace(",", "\t"),
    "a byte-order mark and Windows line ends": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "old Mac line ends": TEXT.replace("\n", "\r"),
    "titles": "Survey, 2024\nsecond line\n\n" + TEXT,
    "a padded title": "Survey;;\n;;\n" + EUROPEAN,
    "Excel's hint": "sep=;\n" + EUROPEAN,
    "blank rows": TEXT.replace("\n", "\n\n,,\n"),
    "spaces": TEXT.replace(",", " , "),
    "separators that end lines": TEXT.replace("\n", ",\n"),
    "an empty first column": "".join(f",{line}\n" for line in TEXT.splitlines()),
    "a saved index": CLEAN.to_csv(),
    "a typographic minus": TEXT.replace("-", "−"),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_a_variant_is_the_clean_table(read_content, name):
    assert_clean(read_content(EQUIVALENT_FILES[name]))


@pytest.mark.parametrize("spelling", ["", " ", "NA", "n/a", "NULL", "#N/A", "?", "-", ".", "None"])
@pytest.mark.parametrize(("text", "value"), [(TEXT, "-1.25"), (EUROPEAN, "-1,25")])
def test_missing_numbers_are_nan(read_content, spelling, text, value):
    frame = read_content(text.replace(value, spelling))
    np.testing.assert_array_equal(frame.length.to_numpy(), [3.5, np.nan, 4, 2.125], strict=True)


def test_an_explicitly_missing_row_keeps_its_index(read_content):
    assert read_content(TEXT.replace("b,-1.25,950", "NA,NA,NA")).isna().sum(axis=1).tolist() == [
        0,
        3,
        0,
        0,
    ]
    assert read_content("v\n1\nNA\n2\n\n").v.isna().tolist() == [False, True, False]
    assert len(read_content(TEXT.replace("b,-1.25,950", ",,"), blank_rows="missing")) == 4


def test_a_blank_line_in_one_column_requires_the_blank_rows_option(read_content):
    text = "Title\n\nv\n\n1\n2\n\n"
    with pytest.raises(dpjax.InputError, match=r"data row 0 .* --blank-rows missing"):
        read_content(text)
    assert read_content(text, blank_rows="missing").v.isna().tolist() == [True, False, False]
    assert read_content(text, blank_rows="skip").v.tolist() == [1, 2]


def test_booleans_can_have_missing_values(read_content):
    values = convert_to_table(read_content("a,b\nTRUE,1\n,2\nfalse,3\nNA,4\n")).values[:, 0]
    np.testing.assert_array_equal(values, [1, np.nan, 0, np.nan])


def test_a_declared_text_column_is_not_parsed(read_content):
    frame = read_content("a,b,c\n007,None,1\n1.50,-,2\n", text=["a", "b"])
    assert frame.to_numpy().tolist() == [["007", "None", 1], ["1.50", "-", 2]]


def test_a_mixed_file_gets_its_families_and_an_invalid_value_is_an_error(read_content):
    rows = np.arange(40)
    frame = pd.DataFrame(
        {
            "id": rows,
            "day": pd.date_range("2020", periods=40),
            "note": [f"seen at the gate, number {n}" for n in rows],
            "kind": np.where(rows % 5, np.where(rows % 2, "a", "b"), ""),
            "flag": np.where(rows % 7, (rows % 2).astype(str), "n/a"),
            "size": np.where(rows % 4, "", (rows**1.5).astype(str)),
        }
    )
    scaling = bind_table(read_content(frame.to_csv(index=False)), None)[1]
    assert scaling.families == ("Categorical", "Bernoulli", "Gaussian")
    assert (
        scaling.missing.tolist() == [8, 6, 30] and list(scaling.excluded_columns) == list(frame)[:3]
    )
    for name in ("flag", "size"):
        invalid = frame.assign(**{name: frame[name].mask(rows == 9, "oops")})
        with pytest.raises(dpjax.InputError, match=f"'oops' in column '{name}', data row 9"):
            bind_table(read_content(invalid.to_csv(index=False)), None)


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (TEXT.split("\n", 1)[1], "line 1 looks like data", {"header_line": 0}),
        ("Title\n\n" + EUROPEAN.split("\n", 1)[1], "line 3 looks like data", None),
        ("kind,2019,2020\n" + TEXT.split("\n", 1)[1], "--header-line", {"header_line": 1}),
        (TEXT.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (TEXT.replace("kind", "é").encode("cp1252"), "not UTF-8", {"encoding": "cp1252"}),
        ("y,n\nn,y\ny,n\n", "looks like data", None),
        ("0,1\n1,1\n0,0\n", "looks like data", None),
        (
            "a;b\n1.250;3\n2.500;4\n",
            "'1.250' in column 'a', data row 0 .* could be a decimal",
            None,
        ),
        ("v\n1,5\n2,5\n", "--decimal", None),
        (TEXT + "a,1,2,3\n", "line 6 has more cells", None),
        (TEXT.replace("b,-1.25,", "b,"), "line 3 has 2 of the table's 3 cells", None),
        ("a,b\n" + "x,y\n" * 300 + "a,b\nx,y\n", "row 300 .* repeats the header", None),
        ("a,1.5\n" + "b,\nc,\nd,2.5\n", "looks like data|has 2 cells", None),
        (TEXT + "Total,8.375,4716\n", "'Total', looks like a note or a total", None),
        (TEXT + "\nSource: a survey\n", "line 7 .* 'Source: a survey'.* a note", None),
        (TEXT + "Source,,\n", "data row 4 .* 'Source', looks like a note", None),
        ("width,height,width\n1,2,3\n", "2 columns are named 'width'", None),
        ("width, width ,x\n1,2,3\n", "2 columns are named 'width'", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_file_is_named_and_an_option_resolves_it(
    read_content, content, message, options
):
    with pytest.raises(dpjax.InputError, match=message):
        read_content(content)
    if options:
        assert read_content(content, **options).to_numpy().tolist() == CLEAN.to_numpy().tolist()


def test_the_decimal_mark_can_be_given(read_content):
    assert read_content("a;b\n1.250;3\n", decimal=",").a.item() == 1250
    assert read_content("a;b\n1.250;3\n", decimal=".").a.item() == 1.25
    assert read_content("v\n1,5\n2\n", decimal=",").v.tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.5", "oops", "3"], "'oops' in column 'v', data row 2"),
        (["1.5"] * 300 + ['"2,5"'], "'2,5' in column 'v', data row 300"),
        (["1", "2", "v", "3"], "'v' in column 'v'"),
        (["cm", "1", "2"], "'cm'.*--header-line"),
        (["12%", "13%"], "'12%'"),
        ([f"{n}.5 mm" for n in range(12)], "'0.5 mm'"),
    ],
)
def test_a_mostly_numeric_column_is_not_text(read_content, cells, message):
    frame = read_content("id,v\n" + "".join(f"{row},{value}\n" for row, value in enumerate(cells)))
    with pytest.raises(dpjax.InputError, match=message):
        is_text(frame.v, "v")


@pytest.mark.parametrize(
    "cells",
    [
        CLEAN.kind,
        ["2 doors", "4 doors"],
        ["1", "two", "many"],
        ["NA", "NA", "EU"],
        ["none", "none", "mild"],
        ["31.12.2020", "2020-01-02"],
    ],
)
def test_a_mostly_textual_column_is_text(cells):
    assert is_text(pd.Series(cells), "v")
    with pytest.raises(dpjax.InputError, match="'v' holds text"):
        convert_to_table(pd.DataFrame({"v": cells}))


def test_the_numeric_worksheet_is_selected(read_content):
    def save_workbook(path, second=False):
        with pd.ExcelWriter(path) as workbook:
            pd.DataFrame({"Notes": ["Measured twice"]}).to_excel(
                workbook, sheet_name="a", index=False
            )
            CLEAN.to_excel(workbook, sheet_name="b", index=False, startrow=2, startcol=1)
            workbook.sheets["b"]["A1"], workbook.sheets["b"]["D4"] = "A title", "3750"
            if second:
                CLEAN[:2].to_excel(workbook, sheet_name="c", index=False)

    assert_clean(read_content(save_workbook, "x.xlsx"))
    with pytest.raises(dpjax.InputError, match="--sheet: 'a', 'b', 'c'"):
        read_content(lambda path: save_workbook(path, True), "x.xlsx")
    assert_clean(
        read_content(lambda path: save_workbook(path, True), "x.xlsx", sheet="c"), CLEAN[:2]
    )


def test_npz_arrays_are_selected_by_shape_or_name(read_content):
    x = CLEAN[["length", "mass"]]

    def read_archive(sheet=None, **arrays):
        return read_content(lambda path: np.savez(path, **arrays), "x.npz", sheet=sheet)

    np.testing.assert_array_equal(read_archive(X=x, y=np.arange(4)), x)
    assert_clean(read_archive(**x), x)
    np.testing.assert_array_equal(read_archive("test", train=x, test=x[:1]), x[:1])
    with pytest.raises(dpjax.InputError, match="--sheet: 'train', 'test'"):
        read_archive(train=x, test=x[:1])
    with pytest.raises(dpjax.InputError, match="allow_pickle"):
        read_archive(x=np.array([{}]))
    counts = read_content(lambda path: sparse.save_npz(path, sparse.csr_array(x)), "x.npz")
    np.testing.assert_array_equal(counts.toarray(), x)


def format_column(values, separator=";", other="7"):
    rows = [("value", "other"), *((value, other) for value in values)]
    return "".join(f"{first}{separator}{second}\n" for first, second in rows)


@pytest.mark.parametrize(
    ("values", "separator", "other", "row_index", "decimal", "expected"),
    [
        (["5"] * 250 + ["1,250"], ";", "7", 250, ",", 1.25),
        (["5"] * 6000 + ["1,250"], "\t", "7.5", 6000, ",", 1.25),
        (["980"] * 250 + ["1.250"], ";", "7", 250, ",", 1250),
        (["980"] * 250 + ["1.250"], ",", "7.5", 250, ",", 1250),
        (["1.237", "4.861"], ";", "21,5", 0, ".", 1.237),
        (["1.48", "1,234"], ";", "7", 1, ".", 1234),
        (["1,48", "1.234"], ";", "7", 1, ",", 1234),
        (["950", '"3,750"'], ",", "7.5", 1, ".", 3750),
    ],
)
def test_an_ambiguous_number_needs_the_decimal_option(
    read_content, values, separator, other, row_index, decimal, expected
):
    content = format_column(values, separator, other)
    with pytest.raises(dpjax.InputError, match=f"'value', data row {row_index} .* --decimal"):
        read_content(content)
    frame = read_content(content, decimal=decimal)
    assert frame.value[row_index] == expected
    assert frame.other[0] == float(other.replace(",", "."))


@pytest.mark.parametrize(
    ("values", "separator", "other", "expected"),
    [
        (["1,234"] * 6000 + ["2,5"], ";", "7", 1.234),
        (["1.234"] * 6000 + ["2.5"], ";", "7,5", 1.234),
        (["1.234", "1.234.567"], ";", "7", 1234),
        (["1,234", "1,234.5"], ";", "7", 1234),
        (["3.600", "1.800"], ",", "7", 3.6),
        (["3.600", "1.800"], ";", "7.5", 3.6),
        (["3,600", "1,800"], ";", "7,5", 3.6),
        (["1,234e3", "2"], ";", "7", 1234),
    ],
)
def test_unambiguous_values_determine_the_decimal_mark(
    read_content, values, separator, other, expected
):
    assert read_content(format_column(values, separator, other)).value[0] == expected


def test_numbers_round_trip_across_blocks(read_content):
    values = np.random.default_rng(0).normal(size=BLOCK_CHARACTER_COUNT // 16)
    frame = pd.DataFrame({"x": values, "n": 2**60 + 1})
    pd.testing.assert_frame_equal(read_content(frame.to_csv(index=False)), frame, check_exact=True)


def test_a_comma_can_be_both_separator_and_decimal_mark(read_content):
    assert_clean(read_content(CLEAN.to_csv(index=False, decimal=","), decimal=","))
    content = "revenue,age\n980,28\n1.250,27\n"
    with pytest.raises(dpjax.InputError, match="--separator"):
        read_content(content, decimal=",")
    assert read_content(content, decimal=",", separator=",").revenue.tolist() == [980, 1250]


def test_a_space_can_separate_columns_or_thousands(read_content):
    content = "height weight\n152 121\n176 198\n"
    with pytest.raises(dpjax.InputError, match="--separator"):
        read_content(content)
    assert read_content(content, separator=" ").weight.tolist() == [121, 198]
    assert read_content(content + "160 98\n").weight.tolist() == [121, 198, 98]
    assert read_content("mass\n3 750\n3 800\n").mass.tolist() == [3750, 3800]
    assert read_content("name age\nbo 3\nada 4\n").age.tolist() == [3, 4]
    assert read_content("home town\nNew York\nLa Paz\n").shape == (2, 1)


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("quote", ['"', ""])
@pytest.mark.parametrize("row_names", [("1", "2", "3"), ("ada", "bo", "cy")])
def test_r_row_names_are_the_index(read_content, separator, quote, row_names):
    rows = ["'x' 'y'", *(f"'{name}' -1.29 {index}.5" for index, name in enumerate(row_names))]
    frame = read_content("\n".join(rows).replace("'", quote).replace(" ", separator))
    assert frame.to_dict("list") == {"x": [-1.29] * 3, "y": [0.5, 1.5, 2.5]}
    assert tuple(map(str, frame.index)) == row_names


@pytest.mark.parametrize(
    "quoted", [{5: '"', 12: '"'}, {5: '"', 6: '"'}, {5: '"big bolt', 12: 'nut 5"'}, {5: '"bolt'}]
)
@pytest.mark.parametrize("template", ["{x},{part}\n", "{part},{x}\n"])
def test_an_unclosed_quote_never_merges_rows(read_content, quoted, template):
    rows = [template.format(x=index / 2, part=quoted.get(index, "nut")) for index in range(40)]
    with pytest.raises(dpjax.InputError, match="line 7, column 'part', data row 5 "):
        read_content(template.format(x="x", part="part") + "".join(rows))


def test_the_next_quoted_value_does_not_close_a_quote(read_content):
    with pytest.raises(dpjax.InputError, match="line 3, column 'b', data row 1 "):
        read_content('a,b,c\n0,w,o\n1,",p\n2,x,"q, r"\n3,y,s\n')


def test_a_quoted_value_can_contain_line_breaks(read_content):
    frame = pd.DataFrame({"x": [1.5, 2.5, 3], "address": ["1 High St\nAyr, UK", 'a\n\n5"', "c"]})
    assert_clean(read_content(frame.to_csv(index=False)), frame)


@pytest.mark.parametrize(
    ("values", "missing_count"),
    [(["EU", "AS"], 0), (["EU", ""], 1), (["north", "south"], 1), (["1", "2"], 1), (["Y", "N"], 1)],
)
def test_na_is_a_category_only_among_two_letter_codes(read_content, values, missing_count):
    assert read_content(format_column(["NA", *values])).value.isna().sum() == missing_count


@pytest.mark.parametrize("label", ["", "Summe", None])
def test_a_row_of_column_sums_is_an_error(read_content, label):
    frame = pd.DataFrame({"store": "north", "units": np.arange(10, 50), "revenue": 78.27})
    frame.loc[40] = label, 1180, 3130.8
    frame = frame.drop(columns="store") if label is None else frame
    with pytest.raises(dpjax.InputError, match=r"data row 40 .* looks like a total"):
        read_content(frame.to_csv(index=False))
    assert len(read_content(frame[:40].to_csv(index=False))) == 40


def test_a_coincidental_sum_is_data(read_content):
    assert len(read_content("a,b\n1,1\n2,0\n3,1\n")) == 3


def test_concurrent_reads_leave_the_warning_filters_unchanged(read_content, tmp_path):
    read_content(TEXT)
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        frames = list(executor.map(dpjax.read_file, [tmp_path / "x.csv"] * 40))
    assert warnings.filters == filters
    assert_clean(frames[-1])


@pytest.fixture
def read_worksheet(read_content):
    def write_and_read(cells, **options):
        workbook = openpyxl.Workbook()
        for row in [("mass", "length"), *((1.237, index + 20) for index in range(12))]:
            workbook.active.append(row)
        for coordinate, value in cells.items():
            workbook.active[coordinate] = value
        return read_content(workbook.save, "x.xlsx", **options)

    return write_and_read


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        ("1,5", {}, 1.5),
        (" 1.5 ", {}, 1.5),
        ("1,234", {"decimal": ","}, 1.234),
        ("1.234", {"decimal": ","}, 1234),
        ("#N/A", {}, np.nan),
        ("-", {}, np.nan),
    ],
)
def test_a_text_cell_does_not_change_numeric_cells(read_worksheet, value, options, expected):
    mass = read_worksheet({"A12": value}, **options).mass.to_numpy()
    np.testing.assert_array_equal(mass, [1.237] * 10 + [expected, 1.237], strict=True)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"A12": "1,234"}, "column 'mass', data row 10 .* --decimal"),
        ({"A12": "1.234"}, "column 'mass', data row 10 .* --decimal"),
        ({"B9": "#DIV/0!"}, "B9, in column 'length', data row 7 .* #DIV/0!"),
        ({"B9": "=A9/2"}, "B9, in column 'length', data row 7 .* recalculate it and save"),
        ({"A14": "=A9", "B14": "=B9"}, "A14, in column 'mass', data row 12 "),
        ({"XFD1048576": "note"}, "XFD1048576 is outside the table"),
        ({"B1": "mass"}, "2 columns are named 'mass'"),
    ],
)
def test_an_invalid_cell_is_named(read_worksheet, cells, message):
    with pytest.raises(dpjax.InputError, match=message):
        read_worksheet(cells)


def test_a_note_beside_one_column_is_not_its_header(read_content, read_worksheet):
    assert read_content("v,\n1,\n2,\n3,note\n").v.tolist() == [1, 2, 3]
    with pytest.raises(dpjax.InputError, match="D14 is outside the table"):
        read_worksheet({f"B{number}": None for number in range(1, 14)} | {"D14": "note"})


def test_cells_keep_their_types(read_worksheet):
    date = datetime(2024, 2, 1)
    cells = {"C1": "day", "C2": date, "C3": "NA", "D1": "flag", "D2": True, "E1": "code", "E2": 7}
    frame = read_worksheet(cells | {"E3": "007"}, text=["code"])
    assert frame.iloc[0].tolist() == [1.237, 20, date, True, "7"]
    assert frame.day.dtype.kind == "M" and frame.code[1] == "007"


def write_archive(path, compression, vector_size, written_size):
    with zipfile.ZipFile(path, "w", compression) as read_archive:
        with read_archive.open("table.npy", "w") as file:
            np.save(file, np.eye(2))
        with read_archive.open("mask.npy", "w") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (vector_size,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.write(bytes(written_size))


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_an_unused_array_is_not_decompressed(tmp_path, compression):
    write_archive(tmp_path / "x.npz", compression, 1 << 24, 1 << 24)
    tracemalloc.start()
    try:
        matrix = dpjax.read_file(tmp_path / "x.npz")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(matrix, np.eye(2))
    assert peak_bytes < 1 << 22


def test_an_array_larger_than_memory_is_rejected_by_its_header(tmp_path):
    write_archive(tmp_path / "x.npz", zipfile.ZIP_STORED, 10**15, 0)
    with pytest.raises(dpjax.InputError, match="need 1,000,000\\.0 GB of memory"):
        dpjax.read_file(tmp_path / "x.npz", sheet="mask")


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("quote", ['"', ""])
@pytest.mark.parametrize("row_names", [("1", "2", "5"), ("ada", "bo", "cy")])
def test_an_empty_last_column_never_shifts_r_column_names(
    read_content, separator, quote, row_names
):
    def read_with_header(header):
        rows = [f"'{name}' -1.29 {index}.5 " for index, name in enumerate(row_names)]
        return read_content("\n".join([header, *rows]).replace("'", quote).replace(" ", separator))

    with pytest.raises(dpjax.InputError, match="one more field than its header"):
        read_with_header("'x' 'y' 'z'")
    frame = read_with_header("\"\" 'x' 'y' 'z'")
    assert frame.y.tolist() == [0.5, 1.5, 2.5] and frame.z.isna().all()
    assert read_with_header("'x' 'y' 'z' ").z.tolist() == [0.5, 1.5, 2.5]


def test_trailing_separators_are_ignored_without_row_names(read_content):
    assert_clean(read_content(TEXT.replace("\n", ",\n").replace("mass,", "mass")))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(("category", "expected_code"), [("NA", 1), ("SA", np.nan)])
def test_na_in_new_rows_is_a_category_if_it_was_fitted(tmp_path, suffix, category, expected_code):
    frame = pd.DataFrame({"region": ["EU", category] * 10, "x": np.arange(20) ** 1.5})
    scaling = bind_table(frame, None)[1]
    new_rows, path = pd.DataFrame({"region": ["NA", ""], "x": 1.5}), tmp_path / f"x{suffix}"
    (new_rows.to_csv if suffix == ".csv" else new_rows.to_excel)(path, index=False)
    codes = convert_new_rows(path, scaling, True)[:, 0]
    np.testing.assert_array_equal(codes, [expected_code, np.nan])


def test_an_array_larger_than_the_cgroup_limit_is_rejected(tmp_path, monkeypatch):
    write_archive(tmp_path / "x.npz", zipfile.ZIP_STORED, 10**8, 0)
    system_files = {
        "cgroup": "0::/",
        "mountinfo": f"1 1 0:1 / {tmp_path} rw - cgroup2 cgroup2 rw",
        "memory.max": str(10**8),
    }
    with monkeypatch.context() as patch, pytest.raises(dpjax.InputError, match=r"need 0\.1 GB"):
        patch.setattr(Path, "read_text", lambda path, **_: system_files.get(path.name, ""))
        dpjax.read_file(tmp_path / "x.npz", sheet="mask")


def test_a_quoted_value_can_span_blocks(read_content):
    frame = pd.DataFrame(
        {"x": np.arange(BLOCK_CHARACTER_COUNT // 400) / 2, "note": "a" * 900 + "\nb"}
    )
    assert_clean(read_content(frame.to_csv(index=False)), frame)


def test_errors_count_lines_and_rows_across_blocks(read_content):
    row_count = BLOCK_CHARACTER_COUNT // 400
    content = "x,note\n" + f"1.5,{'a' * 900}\n" * row_count + '2.5,"b\n3.5,c\n'
    with pytest.raises(dpjax.InputError, match=f"line {row_count + 2}, .* data row {row_count} "):
        read_content(content)


@pytest.mark.parametrize(
    "value", ['"a,b"', ' "a,b"', '"a""b"c"d"', "\xa0a\x1c", '" a "', "\ufeffa"]
)
def test_a_blank_line_does_not_change_how_fields_are_split(read_content, value):
    """Arrow splits a block without blank lines, and the csv module splits the others."""
    content = f"a,x,b\n{value},1.5,{value}\nc,2.5,d\n"
    assert_clean(read_content(content), read_content(content + "\n"))


def test_a_value_can_exceed_the_csv_field_size_limit(read_content):
    assert len(read_content(f"x,note\n1.5,{'a' * 200_000}\n\n2.5,b\n").note[0]) == 200_000
