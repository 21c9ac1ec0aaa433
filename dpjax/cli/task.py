"""One input file and its fit options: the work of ``dpjax fit`` and of each batch job."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dpjax.cli import by_column, config, devices, output, provenance
from dpjax.cli.arguments import READ_FLAGS
from dpjax.data.chunked import StreamedFile, stream_file
from dpjax.data.files import read_file
from dpjax.data.table import select_columns
from dpjax.errors import InputError
from dpjax.fitting.multiple import fit_many
from dpjax.fitting.single import fit
from dpjax.fitting.streaming import resolve_streamed_file
from dpjax.plot.html_report import render_report
from dpjax.posterior.result import Posterior
from dpjax.posterior.types import TableLike

# The options of ``fit`` whose value may be the name of a column.
COLUMN_OPTIONS = ("groups", "sample_weight", "known_labels")


class Engine:
    """The library operations that the commands call, which a subclass can replace."""

    def fit(self, data: TableLike | StreamedFile, **options: Any) -> Posterior:
        return fit(data, **options)

    def fit_many(
        self, datasets: Mapping[str, TableLike], **options: Any
    ) -> Mapping[str, Posterior | InputError]:
        return fit_many(datasets, **options)

    def render_report(self, post: Posterior, title: str, unused_columns: Sequence[str]) -> str:
        return render_report(post, title, unused_columns)


@dataclass(frozen=True)
class Task:
    """An input file, the columns to read from it, and the options of the fit."""

    file: Path
    options: dict[str, Any]  # keyword arguments of ``fit``, with device names for devices
    read_options: dict[str, Any] = field(default_factory=dict)
    columns: list[str] | None = None
    ignore: list[str] = field(default_factory=list)
    by: str | None = None
    describe: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.by is None:
            return
        if "groups" in self.options:
            raise InputError(
                f"by={self.by!r} fits groups independently, and groups fits them jointly. "
                "Set only one of them."
            )
        for key in COLUMN_OPTIONS:
            if not isinstance(self.options.get(key, ""), str):
                raise InputError(f"With by={self.by!r}, {key} must be the name of a column.")
        if self.describe:
            raise InputError(
                f"describe={self.describe!r} is for the report of one fit, so remove it or "
                f"by={self.by!r}."
            )
        if "init" in self.options:
            raise InputError(f"init gives the labels of one fit, so remove it or by={self.by!r}.")
        has_multiple_devices = isinstance(self.options.get("device"), list)
        if has_multiple_devices or self.options.get("shard") in ("chains", "rows"):
            raise InputError(
                f"by={self.by!r} runs on one device. Set a single device, and omit shard."
            )

    @property
    def file_names(self) -> tuple[str, ...]:
        return output.FILES if self.by is None else output.GROUP_FILES

    def resolve_settings(self) -> dict[str, Any]:
        """Return every setting that affects the result, as JSON."""
        selection = {"columns": self.columns, "ignore": self.ignore, "by": self.by}
        selection |= {"describe": self.describe} if self.describe else {}
        data_settings = dict.fromkeys(READ_FLAGS) | self.read_options | selection
        return {"data": data_settings} | config.resolve_options(self.options)

    def read(self, engine: Engine, family_flags: Sequence[config.FamilyFlag] = ()) -> "LoadedTask":
        """Hash and read the input file, select its columns, and apply the ``--family`` flags."""
        by = [] if self.by is None else [self.by]
        selection: dict[str, Any] = {"columns": self.columns, "ignore": self.ignore}
        method, group_ids = self.options.get("method"), self.options.get("groups")
        # Identifiers and classes are text, so that 007 and 7 differ.
        text_columns = [
            name for name in (group_ids, self.options.get("known_labels")) if isinstance(name, str)
        ]
        # These columns go to ``fit`` with the data, whichever columns are selected.
        option_columns = [
            name for key in COLUMN_OPTIONS if isinstance(name := self.options.get(key), str)
        ]
        selection["columns"] = self.columns and list(dict.fromkeys(self.columns + option_columns))
        ignore = [*self.ignore, *self.describe]
        selection["ignore"] = [name for name in ignore if name not in option_columns]
        streamed_file = (
            None
            if by
            else resolve_streamed_file(self.file, method, group_ids is not None, **selection)
        )
        # Hash before reading, so that a later run detects a change made during this one.
        sha256 = streamed_file.sha256 if streamed_file else provenance.hash_path(self.file)
        if streamed_file:
            # The --family flags need only the column names, which the first chunk has.
            data, unused_columns = next(streamed_file.read_chunks())[1], list(streamed_file.unused)
            data = select_columns(data, None, option_columns) if option_columns else data
        else:
            data = read_file(self.file, text=by + text_columns, **self.read_options)
            unused_columns = []
        all_columns, group_rows = data, None
        if not streamed_file and (self.columns or ignore or by or option_columns):
            all_columns = select_columns(data, None, [])
            data = select_columns(all_columns, self.columns, [*ignore, *by, *option_columns])
            unused_columns = [
                str(name)
                for name in all_columns.columns
                if name not in [*data.columns, *option_columns]
            ]
            group_rows = None if self.by is None else by_column.split_rows(all_columns, self.by)
        extra_columns = None
        if self.describe:
            names = list(dict.fromkeys(self.describe))
            extra_columns = (
                _read_streamed_columns(self.file, names)
                if streamed_file
                else select_columns(all_columns, names, [])
            )
        family = config.apply_family_flags(self.options.get("family"), family_flags, data)
        for name in () if streamed_file else option_columns:
            column = select_columns(all_columns, [name], []).iloc[:, 0]
            data = data.assign(**{str(column.name): column.array})
        task = replace(self, options=self.options | {"family": family})
        record = provenance.build_record(task.resolve_settings(), self.file, sha256)
        return LoadedTask(
            task, streamed_file or data, unused_columns, group_rows, record, engine, extra_columns
        )


def _read_streamed_columns(path: Path, names: list[str]) -> TableLike:
    import pandas as pd

    chunks = stream_file(path, columns=names).read_chunks()
    return pd.concat(select_columns(chunk, None, []).set_axis(names, axis=1) for _, chunk in chunks)


class LoadedTask(NamedTuple):
    """A task with its data, or streamed file, and its provenance record."""

    task: Task
    data: Any
    unused_columns: list[str]
    group_rows: by_column.GroupRows | None
    record: dict[str, Any]
    engine: Engine
    extra_columns: TableLike | None = None

    def fit(self, checkpoint: Path | None, resume: bool) -> Posterior | by_column.GroupFits:
        """Fit the data. With ``by``, ``checkpoint`` and ``resume`` are ignored."""
        options = self.task.options | {
            "device": devices.resolve_devices(self.task.options.get("device"))
        }
        if self.group_rows is not None:
            return by_column.fit_groups(
                self.data, self.group_rows, options, self.record, self.engine.fit_many
            )
        post = self.engine.fit(self.data, checkpoint=checkpoint, resume=resume, **options)
        post.provenance = self.record
        if self.extra_columns is not None:
            post._extra_totals = post._sum_extra_columns(self.extra_columns)
        return post

    def write(
        self,
        output_directory: Path,
        result: Posterior | by_column.GroupFits,
        overwrite: bool,
        previous_files: Collection[str],
    ) -> None:
        """Write ``result``, and delete those ``previous_files`` that it does not replace."""
        if isinstance(result, by_column.GroupFits):
            by_column.write_results(output_directory, result, self.task.file.name, overwrite)
        else:
            output.write_results(
                output_directory,
                result,
                self.task.file.name,
                self.unused_columns,
                overwrite,
                render=self.engine.render_report,
            )
        result_files = {*output.FILES, *output.GROUP_FILES}
        for name in result_files.intersection(previous_files).difference(self.task.file_names):
            if (output_directory / name).resolve() != self.task.file.resolve():
                (output_directory / name).unlink(missing_ok=True)
