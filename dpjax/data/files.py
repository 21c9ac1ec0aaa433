"""Reading a table from a file."""

import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from dpjax._utils.validation import check_count
from dpjax.data.archives import read_numpy
from dpjax.data.delimited import read_delimited
from dpjax.data.frames import convert_arrow_table
from dpjax.data.layout import ReadOptions
from dpjax.data.workbook import read_workbook
from dpjax.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".npy", ".npz")
# What the libraries raise for a damaged file; XML's errors are SyntaxErrors.
FORMAT_ERRORS = (ValueError, LookupError, EOFError, SyntaxError, BadZipFile, zlib.error)


def read_file(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    blank_rows: str | None = None,
    text: Collection[str] | Mapping[str, Collection[object]] = (),
) -> Any:
    """Read a table from a file.

    Options that are None are inferred from the file. An ambiguous file is an error.

    Parameters
    ----------
    path : str or path-like
        A name ending in .csv, .tsv, .txt, .xlsx, .parquet, .npy or .npz.
    separator : str, optional
        The character between the fields of a text file.
    decimal : {".", ","}, optional
        The decimal mark of numbers that are stored as text.
    header_line : int, optional
        The line that names the columns, counting from 1, or 0 if there is none.
    encoding : str, default "utf-8-sig"
        The encoding of a text file.
    sheet : str, optional
        The worksheet of a workbook, or the array of a .npz file.
    blank_rows : {"skip", "missing"}, optional
        Whether to skip blank rows or keep them as rows of missing values. By default they are
        skipped, except in a single column, where they are an error.
    text : collection of str, or mapping of str to collection
        Columns to keep as text even if their values look like numbers, such as 007. A mapping,
        such as ``Posterior.categories``, also lists values that are never missing, such as NA.

    Returns
    -------
    pandas.DataFrame, numpy.ndarray or sparse matrix
        A DataFrame with NaN for missing values, or the array of a .npy or .npz file.

    Raises
    ------
    InputError
        If the file is unreadable or ambiguous. The message names the flag that resolves it.

    Examples
    --------
    >>> import dpjax
    >>> table = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> table.shape, list(table.columns)
    ((272, 2), ['eruptions', 'waiting'])
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot read {path}: its name must end in {', '.join(SUFFIXES)}.")
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    if separator is not None and len(separator) != 1:
        raise InputError(f"separator must be one character, not {separator!r}.")
    if header_line is not None:
        check_count("header_line", header_line, 0, 10**6)
    if blank_rows not in (None, "skip", "missing"):
        raise InputError(f"blank_rows must be 'skip' or 'missing', not {blank_rows!r}.")
    text = [text] if isinstance(text, str) else text
    text_columns = text if isinstance(text, Mapping) else dict.fromkeys(text, ())
    options = ReadOptions(decimal, header_line, blank_rows, text_columns)
    with translate_read_errors(path, encoding):
        path.stat()  # Not every library reports why a file is inaccessible.
        if suffix == ".parquet":
            from pyarrow import parquet

            return convert_arrow_table(parquet.read_table(path))
        if suffix in (".npy", ".npz"):
            return read_numpy(path, sheet)
        if suffix == ".xlsx":
            return read_workbook(path, sheet, options)
        with open(path, encoding=encoding) as file:
            return read_delimited(file, separator, options)


@contextmanager
def translate_read_errors(path: str | os.PathLike[str], encoding: str = "utf-8") -> Iterator[None]:
    """Convert the libraries' exceptions for an absent or damaged file to ``InputError``."""
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"Cannot read {path}: it is not {encoding.removesuffix('-sig').upper()} text. "
            "Save it as UTF-8, or specify its --encoding, such as cp1252 or utf-16."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except FORMAT_ERRORS as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from None
