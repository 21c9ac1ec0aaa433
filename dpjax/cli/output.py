"""Writing of the commands' output files."""

import csv
import io
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from dpjax._utils.files import check_output_path, sync_file, write_atomically
from dpjax._utils.text import escape_control_characters
from dpjax.data.parsing import is_number
from dpjax.data.table import is_frame, is_sparse
from dpjax.errors import InputError
from dpjax.plot.html_report import render_report
from dpjax.posterior.result import Posterior
from dpjax.posterior.streamed import StreamedPosterior
from dpjax.posterior.summary import MAX_SHOWN_CLUSTERS
from dpjax.storage import archive

if TYPE_CHECKING:
    import pandas as pd

FILES = ("labels.csv", "summary.json", "posterior.nc", "report.html")
GROUP_FILES = ("labels.csv", "groups.csv", "summary.json", archive.ARCHIVE_NAME, "report.html")
CHECKPOINT = "checkpoint.npz"
# A spreadsheet evaluates a field with one of these prefixes as a formula.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def check_targets(targets: Sequence[Path], overwrite: bool, inputs: Sequence[Path]) -> None:
    """Check, before any work starts, that ``targets`` are writable, distinct and not inputs."""
    used_paths = [path.resolve() for path in inputs]
    for path in targets:
        if path.resolve() in used_paths:
            raise InputError(
                f"Cannot write {path}: this command also uses it. Choose another path."
            )
        used_paths.append(path.resolve())
        check_output_path(path, overwrite, "add --overwrite")


def find_previous_result(directory: Path) -> tuple[tuple[str, ...], Any]:
    """Return the file names and provenance of the result in ``directory``, or ``(), None``."""
    try:
        summary = json.loads((directory / "summary.json").read_bytes())
        if "by" in summary and "provenance" in summary:
            return GROUP_FILES, summary["provenance"]
        return (FILES, summary.get("provenance")) if "num_clusters" in summary else ((), None)
    except (OSError, ValueError, TypeError, AttributeError):
        return (), None


def label_columns(
    cluster: np.ndarray, probability: np.ndarray, group: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Build the columns of ``labels.csv``.

    Parameters
    ----------
    cluster, probability : ndarray of shape (row_count,)
        Each row's cluster label and its posterior probability.
    group : ndarray of shape (row_count,), optional
        Each row's group name.

    Returns
    -------
    dict of str to ndarray of shape (row_count,)
        Columns in file order, starting with the row index.
    """
    leading_columns = {"row": np.arange(len(cluster))} | ({} if group is None else {"group": group})
    return leading_columns | {"cluster": cluster, "probability": probability.round(4)}


def format_classes(classes: np.ndarray) -> np.ndarray:
    """Convert predicted ``classes`` to text that a spreadsheet does not evaluate."""
    levels, inverse = np.unique(classes.astype(str), return_inverse=True)
    texts = [text if is_number(text) else escape_formula(text) for text in levels.tolist()]
    return np.array(texts, object)[inverse]


def write_files(
    output_directory: Path, writers: Mapping[str, Callable[[Path], object]], overwrite: bool
) -> None:
    """Write several files, and replace earlier ones only once all are complete.

    Parameters
    ----------
    output_directory : Path
        Directory of the files.
    writers : mapping of str to callable
        For each file name, a function that writes the content to a given path. The first file is
        moved into place last, so its presence shows that the others were.
    overwrite : bool
        Whether existing files may be replaced.
    """
    with ExitStack() as stack:
        for name, write in writers.items():
            temporary_path = stack.enter_context(
                write_atomically(output_directory / name, overwrite)
            )
            write(temporary_path)
            sync_file(temporary_path)


def write_results(
    output_directory: Path,
    post: Posterior,
    title: str,
    unused_columns: Sequence[str],
    overwrite: bool,
    file_names: Collection[str] = FILES,
    render: Callable[[Posterior, str, Sequence[str]], str] = render_report,
) -> None:
    """Write the result files of one fit.

    Parameters
    ----------
    output_directory : Path
        Directory of the files.
    post : Posterior
        The result.
    title : str
        Name of the data in the report.
    unused_columns : sequence of str
        Columns excluded by the user, which the report lists.
    overwrite : bool
        Whether existing files may be replaced.
    file_names : collection of str
        The subset of ``FILES`` to write.
    render : callable
        Returns the report's HTML, given ``post``, ``title`` and ``unused_columns``.
    """

    def write_summary(path: Path) -> None:
        summary: dict[str, Any] = post.summary() | {"provenance": post.provenance}
        description = post._build_description()
        for cluster, line in zip(summary["clusters"], description.describe_clusters(), strict=True):
            cluster["description"] = line
        if post._extra_totals:
            summary["described_columns"] = description.list_extra_means()
        path.write_text(json.dumps(summary, indent=2) + "\n")

    def write_labels(path: Path) -> None:
        if isinstance(post, StreamedPosterior):
            post.write_labels(path)
        else:
            details = {
                "component": post.component_labels,
                "outlier_score": post.outlier_scores.round(4),
            }
            if post.classes:
                details["class"] = format_classes(post._classify_fitted_rows())
            write_csv(path, label_columns(post.labels, post.certainty) | details)

    def write_report(path: Path) -> None:
        path.write_text(render(post, title, unused_columns), encoding="utf-8")

    writers: dict[str, Callable[[Path], object]] = {
        "summary.json": write_summary,
        "labels.csv": write_labels,
        "posterior.nc": post.save,
        "report.html": write_report,
    }
    selected = {name: write for name, write in writers.items() if name in file_names}
    write_files(output_directory, selected, overwrite)


def format_result(post: Posterior) -> str:
    """Format the summary, followed by the description of each cluster if there are several."""
    lines = post._build_description().describe_clusters()[:MAX_SHOWN_CLUSTERS]
    text = "\n".join(f"{k:>2}: {escape_control_characters(line)}" for k, line in enumerate(lines))
    return f"{post.summary()}" + f"\n\nCompared with the whole table:\n{text}" * (len(lines) > 1)


def format_table(table: Sequence[Sequence[str]]) -> str:
    """Format rows of text as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    text = text.encode(errors="replace").decode()
    return f"'{text}" if text.lstrip(" \n").startswith(FORMULA_PREFIXES) else text


def build_unescape_map(labels: Iterable[object]) -> dict[str, str]:
    """Map the result of `escape_formula` back to each of ``labels``, where unambiguous."""
    strings = {label for label in labels if isinstance(label, str)}
    return {escape_formula(text): text for text in strings if escape_formula(text) not in strings}


def write_rows(path: Path, names: Sequence[str], rows: Any, overwrite: bool) -> None:
    """Write an array or a DataFrame as CSV, or a sparse matrix in SciPy's .npz format."""
    if is_sparse(rows):
        with (
            write_atomically(path, overwrite) as temporary_path,
            open(temporary_path, "wb") as file,
        ):
            scipy.sparse.save_npz(file, rows)
        return
    columns = (_convert_column(rows[name]) for name in names) if is_frame(rows) else rows.T
    write_csv(path, dict(zip(names, columns, strict=True)), overwrite)


def _convert_column(column: "pd.Series") -> np.ndarray:
    if column.dtype.kind in "biuf" or column.cat.categories.dtype.kind in "biuf":
        return np.asarray(column)
    labels = [escape_formula(x) if isinstance(x, str) else str(x) for x in column.cat.categories]
    return np.array(labels, object)[column.cat.codes]


def write_records(
    path: Path, names: Sequence[str], records: Iterable[Sequence[object]], overwrite: bool = False
) -> None:
    """Write a small table as CSV, with None as an empty field."""
    with (
        write_atomically(path, overwrite) as temporary_path,
        open(temporary_path, "w", encoding="utf-8", newline="") as file,
    ):
        # Text is quoted, or a spreadsheet that splits at semicolons could find a formula inside it.
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        file.write(_format_header(names))
        writer.writerows(
            [escape_formula(x) if isinstance(x, str) else x for x in row] for row in records
        )


def write_csv(path: Path, columns: dict[str, np.ndarray], overwrite: bool = False) -> None:
    """Write columns as a CSV file, with text values quoted.

    Parameters
    ----------
    path : Path
        Target file.
    columns : dict of str to ndarray of shape (row_count,)
        Values by column name. Masked values are written as empty fields.
    overwrite : bool
        Whether an existing file may be replaced.
    """
    import pyarrow
    import pyarrow.csv

    with write_atomically(path, overwrite) as temporary_path, open(temporary_path, "wb") as file:
        file.write(_format_header(columns).encode())
        table = pyarrow.table({str(index): x for index, x in enumerate(columns.values())})
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def _format_header(names: Collection[str]) -> str:
    """Format a CSV header line, quoted like text values unless every name is an identifier."""
    if all(map(str.isidentifier, names)):
        return ",".join(names) + "\n"
    line = io.StringIO()
    csv.writer(line, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(
        map(escape_formula, names)
    )
    return line.getvalue()
