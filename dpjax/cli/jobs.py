"""Parsing of a batch's TOML file: defaults, jobs and parameter grids (docs/how-to/batch.md)."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dpjax.cli import config
from dpjax.cli.arguments import READ_FLAGS
from dpjax.cli.task import Task
from dpjax.cli.validation import check_name, check_type
from dpjax.data.files import SUFFIXES
from dpjax.errors import InputError

MAX_JOBS = 10_000
MAX_NAME_LENGTH, MAX_VALUE_LENGTH, MAX_SUFFIX_LENGTH = 64, 24, 100
NAME_PATTERN = re.compile(rf"[A-Za-z0-9]([A-Za-z0-9_.-]{{0,{MAX_NAME_LENGTH - 2}}}[A-Za-z0-9])?")
# The batch's summary table, and the reserved device names of Windows.
RESERVED_NAME_PATTERN = re.compile(r"jobs\.csv|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
DATA_KEY_TYPES: dict[str, Any] = {
    "file": str,
    "columns": list[str],
    "ignore": list[str],
    "by": str,
    "describe": list[str],
} | {
    key: Literal[tuple(flag["choices"])]
    if "choices" in flag
    else (int if flag.get("type") is int else str)
    for key, flag in READ_FLAGS.items()
}
# A string in place of one of these tables sets this key: data = "x" means data.file = "x".
SHORTHAND_KEYS = {"data": "file", "prior": "name", "family": "name", "method": "name"}

Table = dict[str, Any]
Grid = dict[tuple[str, ...], list[Any]]


class Job(NamedTuple):
    name: str
    table: Table  # with the defaults and grid values applied
    task: Task


def read_jobs(path: Path) -> list[Job]:
    """Read, expand and validate every job, without opening any data file."""
    with config.open_toml(path) as document:
        for key in document:
            if key in ("data", "grid", *config.OPTION_KEYS):
                raise InputError(f"{key!r} belongs under [defaults] or a [[job]].")
            check_name("key", key, ["defaults", "job"])
        check_type("defaults", defaults := document.get("defaults", {}), dict)
        tables = document.get("job")
        if not isinstance(tables, list) or {*map(type, tables)} != {dict}:
            raise InputError("the file needs a [[job]] table, with two brackets, for each job.")
        with config.prefix_errors("[defaults]"):
            default_options, default_grid = _split_grid(defaults, [])
        templates = [
            _apply_defaults(position, x, default_options, default_grid)
            for position, x in enumerate(tables, 1)
        ]
        job_count = sum(math.prod(map(len, grid.values())) for _, _, grid in templates)
        if job_count > MAX_JOBS:
            raise InputError(f"the grids expand to {job_count:,} jobs; the limit is {MAX_JOBS:,}.")
        jobs: dict[str, Job] = {}
        for name, table in itertools.chain.from_iterable(
            itertools.starmap(_expand_grid, templates)
        ):
            with config.prefix_errors(f"job {name!r}"):
                if name.lower() in jobs:
                    raise InputError(
                        "another job has this name, if case is ignored. Rename one, or remove the "
                        "repeated value from its grid."
                    )
                jobs[name.lower()] = Job(name, table, build_task(table, path.parent))
        return list(jobs.values())


def _split_grid(table: Table, extra_keys: list[str]) -> tuple[Table, Grid]:
    """Validate the keys of ``table``, and split it into its options and its grid."""
    for key in table:
        if key in DATA_KEY_TYPES and key not in config.OPTION_KEYS:
            raise InputError(f"{key!r} belongs to the data: write data.{key}.")
        check_name("key", key, [*extra_keys, "data", "grid", *config.OPTION_KEYS])
    check_type("grid", table.get("grid", {}), dict)
    grid = dict(_flatten_grid(table.get("grid", {}), ()))
    for path in grid:
        check_name("key of the grid", path[0], ["data", *config.OPTION_KEYS])
    return _expand_shorthand(
        {key: value for key, value in table.items() if key not in ("grid", *extra_keys)}
    ), grid


def _flatten_grid(
    grid: Table, parent_path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    for key, values in grid.items():
        path = (*parent_path, *key.split("."))
        if isinstance(values, dict):
            yield from _flatten_grid(values, path)
        elif isinstance(values, list) and values:
            yield path, values
        else:
            raise InputError(f"grid.{'.'.join(path)} must be a list of values, not {values!r}.")


def _apply_defaults(
    position: int, table: Table, default_options: Table, default_grid: Grid
) -> tuple[str, Table, Grid]:
    name = table.get("name")
    with config.prefix_errors(f"job {name!r}" if isinstance(name, str) else f"job {position}"):
        job_options, grid = _split_grid(table, ["name"])
        if (
            not isinstance(name, str)
            or not NAME_PATTERN.fullmatch(name)
            or RESERVED_NAME_PATTERN.fullmatch(name)
        ):
            raise InputError(
                f"the job needs a name that is valid for a directory, not {name!r}. Use up to "
                f"{MAX_NAME_LENGTH} letters and digits, with any of - _ . between them, and avoid "
                "jobs.csv and device names such as nul."
            )
    inherited = {
        path: x for path, x in default_grid.items() if not _overrides_path(job_options, path)
    }
    options, grid = _merge_tables(default_options, job_options), inherited | grid
    if isinstance(options.get("family"), list) and any(p[0] == "family" and p[1:] for p in grid):
        raise InputError(
            f"job {name!r}: a grid cannot vary keys inside a list of families; make grid.family "
            "a list of such lists."
        )
    return name, options, grid


def _overrides_path(table: object, path: tuple[str, ...]) -> bool:
    """Test whether a job's ``table`` sets the option that the default grid varies at ``path``."""
    if not isinstance(table, dict) or path[0] not in table:
        return False
    value = table[path[0]]
    if len(path) > 1:
        return _overrides_path(value, path[1:])
    # A table that sets only parameters does not select the class or file.
    return (
        path[0] not in SHORTHAND_KEYS
        or not isinstance(value, dict)
        or SHORTHAND_KEYS[path[0]] in value
    )


def _expand_shorthand(table: Table) -> Table:
    return {
        key: {SHORTHAND_KEYS[key]: value}
        if key in SHORTHAND_KEYS and isinstance(value, str)
        else value
        for key, value in table.items()
    }


def _merge_tables(base: Any, override: Any) -> Any:
    """Merge tables recursively; ``override`` replaces ``base`` if their names differ."""
    if not isinstance(base, dict) or not isinstance(override, dict):
        return override
    if "name" in base and "name" in override and base["name"] != override["name"]:
        return override
    return base | {key: _merge_tables(base.get(key), value) for key, value in override.items()}


def _expand_grid(name: str, table: Table, grid: Grid) -> Iterator[tuple[str, Table]]:
    """Yield each grid point, named by its values so that extending a grid renames no job."""
    for values in itertools.product(*grid.values()):
        point = dict(sorted(zip(grid, values, strict=True), key=lambda pair: pair[0]))
        overrides: Table = {}
        for path, value in point.items():
            for key in reversed(path):
                value = {key: value}
            overrides = _merge_tables(overrides, _expand_shorthand(value))
        suffix = "".join(
            f"_{_format_key(path)}-{_format_value(value)}" for path, value in point.items()
        )
        if len(suffix) > MAX_SUFFIX_LENGTH:
            suffix = f"_{_hash_text(suffix)}"
        yield name + suffix, _merge_tables(table, overrides)


def _format_key(path: tuple[str, ...]) -> str:
    return _format_value(path[-2] if path[-1] == "name" and len(path) > 1 else path[-1])


def _format_value(value: object) -> str:
    """Format a value for a directory name, with a hash if it is too long or not portable."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.fullmatch(rf"[\w.+-]{{0,{MAX_VALUE_LENGTH - 1}}}\w", text, re.ASCII):
        return text
    hint = value.get("name", "") if isinstance(value, dict) else text.rpartition("/")[2]
    words = "-".join(re.findall("[A-Za-z0-9]+", str(hint)))[:MAX_VALUE_LENGTH]
    return f"{words}-{_hash_text(text)}".lstrip("-")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def build_task(table: Table, base_directory: Path) -> Task:
    """Build a job's task; a relative ``data.file`` is resolved against ``base_directory``."""
    check_type("data", data := table.get("data", {}), str | dict)
    for key, value in data.items():
        check_name("key of data", key, DATA_KEY_TYPES)
        check_type(f"data.{key}", value, DATA_KEY_TYPES[key])
    if "file" not in data:
        raise InputError('the job needs a file: data = "rows.csv", or data.file.')
    if Path(data["file"]).suffix.lower() not in SUFFIXES or "\0" in data["file"]:
        raise InputError(f"data.file must end in {', '.join(SUFFIXES)}, not {data['file']!r}.")
    if data.get("columns") == []:
        raise InputError("data.columns is empty; omit it to use every column.")
    read_options = {
        key: READ_FLAGS[key].get("type", str)(value)
        for key, value in data.items()
        if key in READ_FLAGS
    }
    options = config.parse_options({key: value for key, value in table.items() if key != "data"})
    config.check_fit_options(options)
    selection = {key: data[key] for key in ("columns", "ignore", "by", "describe") if key in data}
    return Task(base_directory / data["file"], options, read_options, **selection)
