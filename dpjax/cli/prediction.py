"""``dpjax predict``: score new rows with one fit, or with the fit of each row's group."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpjax._utils.text import escape_control_characters, format_count, format_names
from dpjax.cli import by_column, output
from dpjax.cli.arguments import READ_FLAGS, get_specified_flags
from dpjax.data.files import read_file
from dpjax.data.parsing import MISSING, is_number
from dpjax.data.table import Table, is_frame, select_columns, split_row_range
from dpjax.errors import InputError
from dpjax.posterior.loading import load, load_many
from dpjax.posterior.result import Posterior
from dpjax.storage import archive

# Cluster labels, their probabilities, log densities, outlier scores and any known classes, each of
# shape (row_count,).
type Scores = Sequence[np.ndarray]


def list_result_paths(result: Path | None) -> list[Path]:
    """List the paths from which ``result`` may be loaded, which must not be overwritten."""
    return (
        [] if result is None else [result, result / "posterior.nc", result / archive.ARCHIVE_NAME]
    )


def load_posterior(arguments: Namespace) -> Posterior:
    """Load the saved posterior, or that of the group that ``--group`` selects."""
    if not archive.is_archive(arguments.result):
        if not isinstance(post := load(arguments.result, device=arguments.device), Posterior):
            raise InputError(f"{arguments.result} holds latent features; open it with dpjax.load.")
        if arguments.group is not None and not post.groups:
            raise InputError(f"--group {arguments.group} needs a fit with --by or --groups.")
        return post
    posts = load_many(arguments.result, device=arguments.device)
    if arguments.group not in posts:
        raise InputError(f"Choose one of the fitted groups with --group: {format_names(posts)}.")
    return posts[arguments.group]


def run_predict(arguments: Namespace) -> int:
    """Write the scores; return 1 if some rows belong to a group with no fit, and otherwise 0."""
    inputs = [arguments.file, *list_result_paths(arguments.result)]
    output.check_targets([arguments.out], arguments.overwrite, inputs)
    kept_columns = _read_kept_columns(arguments) if arguments.keep else {}
    group, unseen_counts, unfitted_groups = None, dict[str, int](), list[str]()
    if archive.is_archive(arguments.result) and arguments.group is None:
        group, scores, unfitted_groups = _score_groups(arguments, unseen_counts)
    else:
        post = load_posterior(arguments)
        column = post._grouped.groups.column if post.groups and arguments.group is None else None
        data = _read_input(arguments, [column] if column else [], [post])
        group_ids = (
            _get_group_ids(data, column) if column else arguments.group if post.groups else None
        )
        scores = _score_rows(post, data, unseen_counts, group_ids)
    cluster, probability, log_density, outlier_score, *classes = scores
    columns = output.label_columns(cluster, probability, group)
    columns |= {"log_density": log_density.round(4), "outlier_score": outlier_score.round(4)}
    if classes:
        columns["class"] = classes[0]
    # A kept column cannot replace a column of the scores.
    for name, values in kept_columns.items():
        columns[f"input_{name}" if name in columns else name] = values
    output.write_csv(arguments.out, columns, arguments.overwrite)
    print(
        f"Scored {format_count(np.ma.count(cluster), 'row')} into "
        f"{escape_control_characters(str(arguments.out))}; {(cluster < 0).sum():,} in none of the "
        f"clusters (-1)."
    )
    for name, count in unseen_counts.items():
        print(f"In {format_count(count, 'row')}, {name!r} has a category that the fit did not see.")
    if unfitted_groups:
        blank_rows = format_count(int(np.ma.count_masked(cluster)), "row")
        group_names = format_names(unfitted_groups)
        print(f"Left {blank_rows} blank, as these groups have no fit: {group_names}.")
    return int(bool(unfitted_groups))


def _read_kept_columns(arguments: Namespace) -> dict[str, np.ndarray]:
    """Read the columns of ``--keep`` as they are written: 007 and NA are identifiers."""
    markers = {spelling for x in MISSING for spelling in (x, x.upper(), x.title())}
    text = dict.fromkeys(arguments.keep, markers)
    data = read_file(arguments.file, text=text, **get_specified_flags(arguments, *READ_FLAGS))
    kept_columns = {}
    for name, column in select_columns(data, list(text), []).items():
        if column.dtype.kind not in "iufb":
            column = column.astype("string").map(_escape_kept_text, na_action="ignore")
        kept_columns[str(name)] = column.to_numpy(object, na_value=None)
    return kept_columns


def _escape_kept_text(text: str) -> str:
    return text if is_number(text) else output.escape_formula(text)


def _score_groups(
    arguments: Namespace, unseen_counts: dict[str, int]
) -> tuple[np.ndarray, Scores, list[str]]:
    """Return each row's group, its scores (masked without a fit), and the unfitted groups."""
    saved_posts = load_many(arguments.result, device=arguments.device)
    by = saved_posts.provenance["config"]["data"]["by"]
    data = select_columns(_read_input(arguments, [by], []), None, []).rename(
        columns=output.build_unescape_map([by])
    )
    if by not in map(str, data.columns):
        raise InputError(f"{arguments.file} has no column {by!r}. Add it, or give a --group.")
    group_rows = by_column.split_rows(data, by)
    unescape_map = output.build_unescape_map(saved_posts)
    names = {name: unescape_map.get(name, name) for name in group_rows}
    posts = {
        name: saved_posts[fitted_name]
        for name, fitted_name in names.items()
        if fitted_name in saved_posts
    }
    if not posts:
        raise InputError(f"None of these groups has a fit: {format_names(group_rows)}.")
    if any(map(_find_text_columns, posts.values())):
        data = select_columns(_read_input(arguments, [by], posts.values()), None, [])
    scores = [by_column.create_masked_column(len(data), dtype) for dtype in (int, *[float] * 3)]
    if any(post.classes for post in posts.values()):
        scores.append(np.full(len(data), None))
    for name, post in posts.items():
        try:
            group_scores = _score_rows(post, data.iloc[group_rows[name]], unseen_counts)
        except InputError as error:
            raise InputError(
                f"Group {name!r}: {by_column.renumber_error_rows(error, group_rows[name])}"
            ) from None
        for all_scores, group_values in zip(scores, group_scores, strict=True):
            all_scores[group_rows[name]] = group_values
    return (
        by_column.build_group_column(group_rows),
        scores,
        [name for name in group_rows if name not in posts],
    )


def _get_group_ids(data: object, column: str) -> np.ndarray:
    frame = select_columns(data, None, []).rename(columns=output.build_unescape_map([column]))
    if column not in map(str, frame.columns):
        raise InputError(f"The file has no column {column!r}. Add it, or give a --group.")
    return select_columns(frame, [column], []).iloc[:, 0].to_numpy()


def _score_rows(
    post: Posterior,
    data: object,
    unseen_counts: dict[str, int],
    group_ids: np.ndarray | str | None = None,
) -> Scores:
    """Compute the scores of the rows, and update ``unseen_counts``."""
    rows = post._convert_new_rows(_restore_names(data, post))
    row_count = rows.shape[0]
    cluster = np.empty(row_count, int)
    probability, log_density, outlier_score = np.empty((3, row_count))
    for chunk in split_row_range(row_count, len(post.clusters) // 16 + 1):
        table = Table(rows[chunk], (), has_column_names=False)
        chunk_group_ids = group_ids[chunk] if isinstance(group_ids, np.ndarray) else group_ids
        probabilities = post.predict_proba(table, groups=chunk_group_ids)
        log_density[chunk] = post.log_density(table, groups=chunk_group_ids)
        outlier_score[chunk] = post.score_outliers(table, groups=chunk_group_ids)
        cluster[chunk], probability[chunk] = probabilities.argmax(1), probabilities.max(1)
    cluster[cluster == len(post.clusters)] = -1
    for name, labels in post.categories.items():
        codes = rows[:, post._representation.data.scaling.names.index(name)]
        if unseen_count := int((codes >= len(labels)).sum()):
            unseen_counts[name] = unseen_counts.get(name, 0) + unseen_count
    scores = [cluster, probability, log_density, outlier_score]
    if post.classes:
        classes = post.predict_class(Table(rows, (), has_column_names=False), groups=group_ids)
        scores.append(output.format_classes(classes))
    return scores


def _find_text_columns(post: Posterior) -> list[str]:
    """Find the categorical columns whose labels are all strings."""
    return [
        name for name, labels in post.categories.items() if all(isinstance(x, str) for x in labels)
    ]


def _read_input(arguments: Namespace, id_columns: list[str], posts: Iterable[Posterior]) -> Any:
    """Read the new rows, keeping ``id_columns`` and the fitted categories, such as NA, as text."""
    categories: dict[str, set[object]] = {name: set() for name in id_columns}
    for post in posts:
        for name in _find_text_columns(post):
            categories.setdefault(name, set()).update(post.categories[name])
    text = categories | {output.escape_formula(name): known for name, known in categories.items()}
    return read_file(arguments.file, text=text, **get_specified_flags(arguments, *READ_FLAGS))


def _restore_names(data: Any, post: Posterior) -> Any:
    """Undo the formula escaping that ``simulate`` applies to column names and categories."""
    if not is_frame(data):
        # ``--columns`` names the columns of an array by index, so name the new array's likewise.
        has_positional_names = post._has_column_names and all(map(str.isdigit, post.columns))
        return (
            select_columns(data, None, [])
            if has_positional_names and isinstance(data, np.ndarray)
            else data
        )
    data = data.rename(columns=output.build_unescape_map(post.columns))
    for name, labels in post.categories.items():
        if name in data and (unescape_map := output.build_unescape_map(labels)):
            data[name] = data[name].astype(object).replace(unescape_map)
    return data
