"""The command-line parser and its help text."""

import argparse
from pathlib import Path
from typing import Any, NoReturn, get_args

from dpjax import __version__
from dpjax.cli import column_types, config
from dpjax.data.column_types import TYPE_ALIASES, TYPE_PARAMETERS, ColumnTypes
from dpjax.data.files import SUFFIXES
from dpjax.errors import InputError
from dpjax.fitting.methods import METHODS

EXAMPLES = {
    "fit": [
        "dpjax fit eruptions.csv --out results",
        "dpjax fit cells.parquet --out results --ignore id,label --method vi",
        "dpjax fit survey.xlsx --out results --sheet 2024 --columns age,income",
        "dpjax fit shop.csv --out results --family visits=Poisson --family zip=Categorical",
        "dpjax fit patients.csv --out results --groups hospital",
        "dpjax fit customers.csv --out results --clusters 6 --describe churned",
        "dpjax fit galaxy.csv --out results --config model.toml",
        "dpjax fit sales.csv --out results --by shop --method vi",
        "dpjax fit eruptions.csv --out results --resume --draws 20000",
    ],
    "cut": ["dpjax cut results --clusters 6"],
    "batch": ["dpjax batch jobs.toml --out results"],
    "predict": [
        "dpjax predict results new.csv --out scored.csv",
        "dpjax predict results new.csv --out scored.csv --group north",
        "dpjax predict results new.csv --out scored.csv --keep id,name",
    ],
    "simulate": [
        "dpjax simulate --rows 1000 --columns 4 --clusters 3 --out toy.csv --labels truth.csv",
        "dpjax simulate results --rows 500 --out synthetic.csv",
    ],
}
INTEGER_FLAG_HELP = {
    "seed": "random seed (default 0)",
    "chains": "number of MCMC chains, or of VI restarts (default 4, or as --method auto selects)",
    "warmup": "warm-up sweeps per chain (default: until the log-likelihood plateaus)",
    "draws": "retained draws per chain (default: until the diagnostics pass)",
    "thin": "sweeps per retained draw (default 1)",
    "max_sweeps": "sweep limit if the run length is adaptive (default: depends on the data size)",
}
# The options of ``read_file``.
READ_FLAGS: dict[str, dict[str, Any]] = {
    "separator": {
        "metavar": "CHAR",
        "type": lambda text: "\t" if text in ("tab", r"\t") else text,
        "help": "field separator: one character, or tab",
    },
    "decimal": {"choices": [".", ","], "metavar": "MARK", "help": "decimal mark: . or ,"},
    "header_line": {"type": int, "metavar": "N", "help": "header line number; 0 for none"},
    "encoding": {"metavar": "NAME", "help": "encoding of a text file (default: UTF-8)"},
    "blank_rows": {
        "choices": ["skip", "missing"],
        "help": "skip blank rows, or read them as missing values",
    },
    "sheet": {"metavar": "NAME", "help": "the sheet of a workbook, or the array of a .npz file"},
}
RESULT_HELP = "the directory that `dpjax fit` wrote, or a saved .nc file"
GROUP_HELP = "for a fit with --by or --groups, the group to use"


def get_specified_flags(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the parsed values of the flags ``names``, omitting those that are None."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}{'.' * (message[-1] != '?')} See `{self.prog} --help`.")


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


LIST_OPTIONS: dict[str, Any] = {"type": _parse_names, "action": "extend", "metavar": "A,B"}


def _parse_family(text: str) -> config.FamilyFlag:
    """Parse ``[A,B=]NAME`` into column names and a family."""
    columns, _, name = text.rpartition("=")
    try:
        return tuple(_parse_names(columns) if columns else ()), config.parse_family(name.strip())
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def _parse_column_type(text: str) -> ColumnTypes:
    try:
        return column_types.parse_flag(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def _build_epilog_options(lines: list[str]) -> dict[str, Any]:
    epilog = "\n  ".join(["examples:", *lines])
    return {"epilog": epilog, "formatter_class": argparse.RawDescriptionHelpFormatter}


def build_parser() -> argparse.ArgumentParser:
    root_parser = _Parser(
        prog="dpjax",
        description="Cluster a table without knowing the number of clusters.",
        **_build_epilog_options([lines[0] for lines in EXAMPLES.values()]),
    )
    root_parser.add_argument("--version", action="version", version=f"dpjax {__version__}")
    commands = root_parser.add_subparsers(dest="command", required=True)
    for name, add_flags, summary, outputs in [
        (
            "fit",
            _add_fit_arguments,
            "cluster a table",
            "labels.csv, summary.json, posterior.nc and report.html",
        ),
        (
            "cut",
            _add_cut_arguments,
            "select another number of clusters",
            "the files of `dpjax fit` for that level of its hierarchy, without refitting",
        ),
        ("batch", _add_batch_arguments, "run many fits", "one directory per job, and jobs.csv"),
        (
            "predict",
            _add_predict_arguments,
            "score new rows",
            "each row's cluster, probability, log density and outlier score",
        ),
        (
            "simulate",
            _add_simulate_arguments,
            "generate synthetic rows",
            "rows from a fit, or from random clusters",
        ),
    ]:
        description = f"{summary.capitalize()}: write {outputs}."
        command = commands.add_parser(
            name, help=summary, description=description, **_build_epilog_options(EXAMPLES[name])
        )
        add_flags(command)
        if name == "batch":
            continue
        command.add_argument("--overwrite", action="store_true", help="replace existing output")
        command.add_argument(
            "--device", choices=["cpu", "gpu", "tpu"], help="default: JAX's default platform"
        )
    return root_parser


def _add_file_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", type=Path, metavar="FILE", help=", ".join(SUFFIXES))
    group = command.add_argument_group("input format (needed only if the file is ambiguous)")
    for name, options in READ_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", **options)


def _add_fit_arguments(command: argparse.ArgumentParser) -> None:
    _add_file_arguments(command)
    add = command.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="output directory")
    add("--columns", **LIST_OPTIONS, help="use only these columns")
    add("--ignore", **LIST_OPTIONS, default=[], help="exclude these columns")
    add(
        "--describe", **LIST_OPTIONS, help="summarize these columns by cluster, but do not fit them"
    )
    add(
        "--clusters",
        dest="cluster_count",
        type=int,
        metavar="K",
        help="number of clusters (default: the number that the data support)",
    )
    add(
        "--merge",
        action=argparse.BooleanOptionalAction,
        help="join components that no valley separates (default: unless a family is given)",
    )
    add("--by", metavar="COLUMN", help="fit a separate model for each value of this column")
    add("--groups", metavar="COLUMN", help="fit shared clusters with weights per group (HDP)")
    add(
        "--weight-column",
        dest="sample_weight",
        metavar="COLUMN",
        help="non-negative row weights; an integer weight equals that many copies of the row",
    )
    add("--known-labels", metavar="COLUMN", help="the class of some rows; empty or -1 elsewhere")
    add(
        "--deduplicate",
        action=argparse.BooleanOptionalAction,
        help="reduce repeated rows to the information of the distinct rows "
        "(default: unless a family is given)",
    )
    add(
        "--family",
        type=_parse_family,
        action="append",
        default=[],
        metavar="[A,B=]NAME",
        help=f"component family of these columns, or of all: {', '.join(config.FAMILIES)}; "
        "may be repeated (default: inferred from each column)",
    )
    add(
        "--column-type",
        type=_parse_column_type,
        action="append",
        default=[],
        metavar="[A,B=]TYPE",
        help=f"type of these numeric columns: {', '.join([*TYPE_PARAMETERS, *TYPE_ALIASES])}, "
        "with any limits as in x=censored:upper=1023; may be repeated; 'real' alone transforms "
        "no column (default: detected, unless a family is given)",
    )
    add("--config", type=Path, metavar="TOML", help="the model and options; flags override it")
    add(
        "--method",
        choices=list(METHODS),
        help="default: auto, an exact sampler; vi is fast and approximate",
    )
    for name, text in INTEGER_FLAG_HELP.items():
        add(f"--{name.replace('_', '-')}", type=int, metavar="N", help=text)
    add(
        "--shard", choices=get_args(config.Shard), help="how to shard across devices (default auto)"
    )
    add(
        "--distributed",
        nargs="?",
        const="",
        metavar="HOST:PORT,N,RANK",
        help="distribute the fit over N processes; omit the value under Slurm or on a TPU pod",
    )
    add("--quiet", action="store_true", help="show no progress")
    add = command.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="resume or extend the run in DIR")
    add("--no-checkpoint", action="store_true", help="do not write DIR/checkpoint.npz")


def _add_cut_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("result", type=Path, metavar="DIR", help=RESULT_HELP)
    add("--clusters", type=int, required=True, metavar="K", help="number of clusters")
    add("--out", type=Path, metavar="DIR", help="output directory (default: DIR/clusters-K)")
    add("--group", metavar="VALUE", help="for a fit with --by, the group to use")


def _add_batch_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("jobs", type=Path, metavar="TOML", help="[[job]] tables, each with a name and its data")
    add("--out", type=Path, required=True, metavar="DIR", help="output directory")
    add("--overwrite", action="store_true", help="rerun every job and replace existing output")
    add("--quiet", action="store_true", help="show no progress")


def _add_predict_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("result", type=Path, metavar="DIR", help=RESULT_HELP)
    _add_file_arguments(command)
    command.add_argument("--out", type=Path, required=True, metavar="CSV", help="output file")
    command.add_argument("--keep", **LIST_OPTIONS, help="copy these input columns to the output")
    command.add_argument(
        "--group", metavar="VALUE", help=f"{GROUP_HELP} (default: read from each row)"
    )


def _add_simulate_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("result", type=Path, nargs="?", metavar="DIR", help=RESULT_HELP)
    add("--out", type=Path, required=True, metavar="CSV", help="output file; .npz for sparse rows")
    add("--rows", type=int, default=1000, metavar="N", help="number of rows (default 1000)")
    add("--seed", type=int, default=0, metavar="N", help=INTEGER_FLAG_HELP["seed"])
    add("--group", metavar="VALUE", help=GROUP_HELP)
    add = command.add_argument_group("without DIR, random Gaussian clusters").add_argument
    add("--columns", type=int, metavar="N", help="number of columns (default 2)")
    add("--clusters", type=int, metavar="N", help="number of clusters (default 3)")
    add(
        "--labels", type=Path, metavar="CSV", help="also write each row's true cluster to this file"
    )
