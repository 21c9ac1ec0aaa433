"""``Summary``: the estimates and diagnostics of a fit as a dictionary, as text and as HTML."""

import unicodedata
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from dpjax._utils.text import (
    escape_control_characters,
    format_count,
    format_names,
    format_number,
    format_percent,
)
from dpjax.diagnostics.convergence import CHECK_TITLES
from dpjax.posterior.clusters import Clusters

if TYPE_CHECKING:
    from dpjax.data.scaling import Scaling

MAX_SHOWN_CLUSTERS, MAX_SHOWN_COLUMNS, TERMINAL_WIDTH = 30, 6, 120
MAX_SHOWN_TYPES = 12
# The largest groups, and in each the clusters with the largest weights.
MAX_SHOWN_GROUPS, MAX_SHOWN_WEIGHTS = 12, 5

COUNT_TITLES = {"num_clusters": "Occupied components", "num_components": "All components"}

# Lines of plain text, and tables whose first row is the header.
SummaryBlocks = list[str | list[list[str]]]
RESTART_AGREEMENT_NATS = 1


class Summary(dict[str, Any]):
    """A JSON-serializable dictionary that prints as a report in a terminal or a notebook.

    Notes
    -----
    The main keys of a mixture's summary are:

    - ``method``, ``rows``, ``num_columns``, ``columns``: the method, the sizes and the names.
    - ``families``, ``categories``, ``missing``, ``left_out``: for each column, its family, its
      categories, its number of missing values, and the reason why it was excluded.
    - ``weights``: for weighted or repeated rows, how they count in the fit.
    - ``column_types``: the type of each numeric column that is not a plain real number.
    - ``separation``: the fraction of each column's variance that is between clusters.
    - ``clusters``: the ``rows``, ``components``, ``weight`` and parameters of each cluster.
    - ``num_clusters``, ``alpha``: the number of occupied components, and the concentration.
    - ``converged``, ``problems``, and ``elbo`` and ``restart_gaps`` for VI, or ``diagnostics``
      and ``checks`` for MCMC.

    Examples
    --------
    >>> import dpjax
    >>> summary = dpjax.fit(dpjax.datasets.path("faithful"), method="vi").summary()
    >>> summary["rows"], summary["columns"]
    (272, ['eruptions', 'waiting'])
    """

    def __repr__(self) -> str:
        sections = (
            self._format_heading(),
            self._format_table(terminal=True),
            format_group_blocks(self),
            format_diagnostics_blocks(self),
        )
        return "\n\n".join(
            "\n".join(block if isinstance(block, str) else _align_table(block) for block in section)
            for section in filter(None, sections)
        )

    def _repr_html_(self) -> str:
        tables = *self._format_table(terminal=False), *format_group_blocks(self)
        blocks = render_html([*self._format_heading(), *tables, *format_diagnostics_blocks(self)])
        # Notebooks would otherwise typeset a name with dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{blocks}</div>'

    def _format_table(self, terminal: bool) -> SummaryBlocks:
        return _format_terminal_blocks(self) if terminal else format_cluster_blocks(self)

    def _format_heading(self) -> SummaryBlocks:
        return [
            f"{format_count(len(self['clusters']), 'cluster')} in "
            f"{format_count(self['rows'], 'row')} of "
            f"{format_count(self['num_columns'], 'column')}, by {self['method']}",
            *_describe_level(self),
            *(
                "{}: {value:.2f} on average (90%: {lower:g} to {upper:g})".format(
                    label, **self[key]
                )
                for key, label in COUNT_TITLES.items()
                if key in self
            ),
            *_describe_weights(self),
            *_describe_families(self),
            *_describe_excluded_columns(self),
            *describe_similar_categories(self),
        ]


def _describe_level(summary: Summary) -> list[str]:
    leaf_count = sum(len(cluster["components"]) for cluster in summary["clusters"])
    if leaf_count == len(summary["clusters"]):
        return []
    return [f"Merged from {leaf_count:,} components; cut selects another number of clusters"]


def _group_keys_by_value(mapping: dict[str, str]) -> dict[str, list[str]]:
    members: dict[str, list[str]] = {}
    for name, value in mapping.items():
        members.setdefault(value, []).append(name)
    return members


def _describe_weights(summary: Summary) -> list[str]:
    if not (weights := summary.get("weights")):
        return []
    line = f"Weighted rows count as {weights['total']:,.0f} rows"
    if not weights["stated"]:
        line = f"Repeated rows count as {weights['total']:,.0f} rows"
    if weights["distinct_rows"]:
        line += f" ({weights['distinct_rows']:,} are distinct)"
    if weights["reduced"]:
        line += ", the information that they carry; deduplicate=False counts them in full"
    return [line, *["Weights are rounded to whole copies for the sampler"] * weights["rounded"]]


def _describe_families(summary: Summary) -> list[str]:
    unlisted = {"Multinomial": summary["num_columns"] - len(summary["columns"])}
    lines = [
        f"{family}: {format_count(len(names) + omitted_count, 'column')}"
        if (omitted_count := unlisted.get(family, 0))
        else f"{family}: {format_names(names, MAX_SHOWN_COLUMNS)}"
        for family, names in _group_keys_by_value(summary["families"]).items()
    ]
    types = _group_keys_by_value(summary["column_types"])
    lines += [
        f"Type {description}: {format_names(names, MAX_SHOWN_COLUMNS)}"
        for description, names in list(types.items())[:MAX_SHOWN_TYPES]
    ]
    if (omitted_count := len(types) - MAX_SHOWN_TYPES) > 0:
        lines.append(f"({format_count(omitted_count, 'more column type')} not shown)")
    if missing := sum(summary["missing"].values()):
        lines.append(f"{format_count(missing, 'missing value')}, integrated out")
    return lines


def _describe_excluded_columns(summary: Summary) -> list[str]:
    reasons = _group_keys_by_value(summary["left_out"])
    return [f"Left out {format_names(names)}: {reason}" for reason, names in reasons.items()]


def describe_similar_categories(summary: Summary) -> list[str]:
    """Report categories that differ only in case, spacing, Unicode form or a final period.

    They are not merged, because they can be distinct: Aa and AA are two genotypes.

    Parameters
    ----------
    summary : Summary
        The summary of a mixture.

    Returns
    -------
    list[str]
        One line for each column that has such categories.
    """
    lines = []
    for name, labels in summary["categories"].items():
        normalized = {
            label: " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
            for label in labels
            if isinstance(label, str)
        }
        if similar := [
            group for group in _group_keys_by_value(normalized).values() if len(group) > 1
        ]:
            shown = "; ".join(format_names(group, 3) for group in similar[:3])
            lines.append(f"Check {name!r}: these look alike, but are separate categories: {shown}")
    return lines


def format_cluster_blocks(
    summary: Summary, clusters: int = MAX_SHOWN_CLUSTERS, columns: int = MAX_SHOWN_COLUMNS
) -> SummaryBlocks:
    """Format the table of clusters, in the columns with the highest separation.

    Parameters
    ----------
    summary : Summary
        The summary of a mixture.
    clusters, columns : int, optional
        Maximum numbers of clusters and of columns to show.

    Returns
    -------
    SummaryBlocks
        The table, followed by the numbers of omitted clusters and columns.
    """
    names, families = summary["columns"], summary["families"]
    # If there are many Multinomial columns, they share one column of the table.
    has_pooled_counts = "telling" in summary["clusters"][0]
    separate_columns = [
        j
        for j, name in enumerate(names)
        if not (has_pooled_counts and families[name] == "Multinomial")
    ]
    shown = [
        separate_columns[j]
        for j in select_top_indices(
            np.array(summary["separation"], float)[separate_columns], columns
        )
    ]
    heading = [
        escape_control_characters(names[j], 24) + " (sd)" * _has_sd(summary, j) for j in shown
    ]
    table = [
        ["cluster", "rows", "weight (90%)", *heading, *["distinctive counts"] * has_pooled_counts]
    ]
    for cluster in summary["clusters"][:clusters]:
        discriminative = ", ".join(
            escape_control_characters(name, 16) for name in cluster.get("telling", ())
        )
        table.append(
            [
                str(cluster["cluster"]),
                f"{cluster['rows']:,}",
                "{value:.3f} ({lower:.3f} to {upper:.3f})".format(**cluster["weight"]),
                *(_format_parameter(summary, cluster, column) for column in shown),
                *[discriminative] * has_pooled_counts,
            ]
        )
    blocks: SummaryBlocks = [table]
    if (omitted_count := len(summary["clusters"]) - clusters) > 0:
        blocks.append(f"({format_count(omitted_count, 'more cluster')} not shown)")
    if omitted_count := len(separate_columns) - len(shown):
        reason = ", with lower separation," * (len(summary["clusters"]) > 1)
        blocks.append(f"({format_count(omitted_count, 'more column')}{reason} not shown)")
    return blocks


def format_group_blocks(summary: Summary, groups: int = MAX_SHOWN_GROUPS) -> SummaryBlocks:
    """Format the table of the largest groups, each with its largest cluster weights.

    Parameters
    ----------
    summary : Summary
        The summary of a mixture.
    groups : int, optional
        Maximum number of groups to show.

    Returns
    -------
    SummaryBlocks
        Empty for a fit without groups.
    """
    if "groups" not in summary:
        return []
    table = [["group", "rows", "largest weights"]]
    for group in summary["groups"][:groups]:
        weights = np.array(group["weights"])
        order = np.argsort(-weights, kind="stable")[:MAX_SHOWN_WEIGHTS]
        entries = [
            f"{k}: {format_percent(weights[k])}" for k in order if weights[k] >= weights.max() / 100
        ]
        table.append(
            [
                escape_control_characters(str(group["group"]), 24),
                f"{group['rows']:,}",
                ", ".join(entries),
            ]
        )
    blocks: SummaryBlocks = [
        f"{format_count(summary['num_groups'], 'group')}, with alpha {summary['alpha']:.3g} and "
        f"gamma {summary['gamma']:.3g}. The cluster weights above are the expected weights of a "
        "new group.",
        table,
    ]
    if (omitted_count := summary["num_groups"] + 1 - len(table)) > 0:
        blocks.append(f"({format_count(omitted_count, 'smaller group')} not shown)")
    return blocks


def _format_terminal_blocks(summary: Summary) -> SummaryBlocks:
    """Format the table of clusters, with fewer columns if its lines would wrap."""
    for columns in range(MAX_SHOWN_COLUMNS, 1, -1):
        blocks = format_cluster_blocks(summary, columns=columns)
        if (
            isinstance(table := blocks[0], list)
            and _align_table(table).index("\n") <= TERMINAL_WIDTH
        ):
            break
    return blocks


def _has_sd(summary: Summary, column: int) -> bool:
    return summary["families"][summary["columns"][column]] != "Bernoulli" and any(
        "sd" in cluster and cluster["sd"]["value"][column] for cluster in summary["clusters"]
    )


def _format_parameter(summary: Summary, cluster: dict[str, Any], column: int) -> str:
    name = summary["columns"][column]
    family, labels = summary["families"][name], summary["categories"].get(name)
    if f"telling:{name}" in cluster:
        return ", ".join(
            escape_control_characters(str(label), 16) for label in cluster[f"telling:{name}"]
        )
    if family == "Categorical":
        probabilities = cluster[f"probabilities:{name}"]["value"]
        best = int(np.argmax(probabilities))
        label = escape_control_characters(str(labels[best]), 16)
        return f"{label}: {format_percent(probabilities[best])}"
    values = {
        key: entry["value"][column]
        for key, entry in cluster.items()
        if isinstance(entry, dict) and key != "weight" and ":" not in key
    }
    mean, sd = values.pop("mean", None), values.pop("sd", None)
    if family == "Multinomial":
        return format_percent(values["probabilities"])
    if mean is None:
        # A Custom distribution may have no mean.
        return ", ".join(
            f"{key} {format_number(value)}" for key, value in values.items() if value is not None
        )
    if family == "Bernoulli":
        return (
            f"{escape_control_characters(str(labels[1]), 16)}: {format_percent(mean)}"
            if labels
            else format_percent(mean)
        )
    return _format_mean_and_sd(mean, sd) if sd else format_number(mean)


def select_top_indices(scores: np.ndarray, max_count: int) -> list[int]:
    """Select the indices of the highest scores.

    Parameters
    ----------
    scores : numpy.ndarray of shape (column_count,)
        Scores from 0 to 1. NaN counts as 1.
    max_count : int
        Maximum number of indices.

    Returns
    -------
    list[int]
        The indices in increasing order.
    """
    return sorted(np.argsort(-np.nan_to_num(scores, nan=1), kind="stable")[:max_count].tolist())


def compute_separation(clusters: Clusters, scaling: "Scaling") -> np.ndarray:
    """Compute the fraction of each column's variance that is between the clusters.

    A Categorical or Multinomial column contributes the variance of its indicator variables.

    Parameters
    ----------
    clusters : Clusters
        The cluster sizes and parameters.
    scaling : Scaling
        Supplies the name and family of each column.

    Returns
    -------
    numpy.ndarray of shape (column_count,)
        Fractions from 0 to 1, or NaN where the variance is undefined.
    """
    weight, values = clusters.size / clusters.size.sum(), clusters.parameters

    def compute_between_variance(means: np.ndarray) -> np.ndarray:
        return weight @ (means - weight @ means) ** 2

    def decompose_indicator_variance(probabilities: np.ndarray) -> np.ndarray:
        return np.array(
            [
                compute_between_variance(probabilities),
                weight @ (probabilities * (1 - probabilities)),
            ]
        )

    variances, families = np.full((2, len(scaling.columns)), np.nan), np.array(scaling.families)
    with np.errstate(invalid="ignore"):
        if "mean" in values and "sd" in values:
            variances[:] = (
                compute_between_variance(values["mean"].value),
                weight @ values["sd"].value ** 2,
            )
        if (is_multinomial := families == "Multinomial").any():
            variances[:, is_multinomial] = decompose_indicator_variance(
                values["probabilities"].value[:, is_multinomial]
            )
        for column in np.flatnonzero(families == "Categorical"):
            probabilities = values[f"probabilities:{scaling.columns[column]}"].value
            variances[:, column] = decompose_indicator_variance(probabilities).sum(1)
        return np.where(
            np.isfinite(variances[1]), variances[0] / np.maximum(variances.sum(0), 1e-300), np.nan
        )


def format_diagnostics_blocks(summary: Summary) -> SummaryBlocks:
    """Format the ELBO or the MCMC diagnostics, and any convergence problems.

    Parameters
    ----------
    summary : Summary
        The summary of any result.

    Returns
    -------
    SummaryBlocks
        Lines of text, with a table of R-hat and ESS for MCMC.
    """
    blocks: SummaryBlocks
    if "elbo" in summary:
        blocks = [f"ELBO {summary['elbo']:,.2f}. Variational intervals tend to be too narrow."]
        blocks += describe_restarts(summary)
        converged_message = "The optimization finished: the ELBO has stopped increasing."
        failed_message = "The optimization did NOT finish."
    else:
        table = [["", "R-hat", "bulk ESS", "tail ESS"]]
        for name, statistics in summary["diagnostics"].items():
            rhat = _format_rhat(statistics["rhat"])
            table.append(
                [name, rhat, *(f"{statistics[key] or 0:,.0f}" for key in ("ess_bulk", "ess_tail"))]
            )
        run = (
            f"{format_count(summary['chains'], 'chain')} of "
            f"{format_count(summary['sweeps'], 'sweep')}"
        )
        blocks = [
            f"{run}, after {summary['warmup']:,} of warm-up",
            *_describe_truncation(summary),
            table,
        ]
        if summary["checks"]:
            blocks.append(_build_check_table(summary["checks"]))
        converged_message, failed_message = "Converged: the diagnostics pass.", "NOT converged."
    return blocks + (
        [converged_message] if summary["converged"] else [failed_message, *summary["problems"]]
    )


def _format_rhat(rhat: float | None) -> str:
    return "inf" if rhat is None else f"{rhat:.3f}"


def _build_check_table(checks: dict[str, Any]) -> list[list[str]]:
    table = [["", "converged", "worst R-hat", "least ESS"]]
    for name, check in checks.items():
        status, ess = "yes" if check["converged"] else "NO", f"{check['ess'] or 0:,.0f}"
        table.append([CHECK_TITLES[name], status, _format_rhat(check["rhat"]), ess])
    return table


def describe_restarts(summary: Summary) -> list[str]:
    """Describe how far the restarts of a variational fit agree, if several were compared."""
    gaps = summary["restart_gaps"]
    if len(gaps) < 2:
        return []
    agreeing_count = sum(gap < RESTART_AGREEMENT_NATS for gap in gaps)
    sentence = (
        f"{agreeing_count} of {len(gaps)} restarts came within {RESTART_AGREEMENT_NATS} nat of "
        "the best ELBO"
    )
    return [
        sentence
        + (
            "."
            if agreeing_count == len(gaps)
            else f"; the worst is {max(gaps):,.1f} nats below it."
        )
    ]


def _describe_truncation(summary: Summary) -> list[str]:
    if "truncation" not in summary:
        return []
    line = f"Truncated at {format_count(summary['truncation'], 'component')}"
    line += f", with an error bound of {summary['truncation_bound']:.2g}"
    if "divergences" in summary:
        line += f"; {format_count(summary['divergences'], 'divergence')}"
    return [line]


def render_html(blocks: SummaryBlocks) -> str:
    """Render text as paragraphs and tables as HTML tables.

    Parameters
    ----------
    blocks : SummaryBlocks
        The unescaped content.

    Returns
    -------
    str
        An HTML fragment.
    """

    def render_row(entries: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(entry)}</{tag}>' for entry in entries)}</tr>"

    return "\n".join(
        f"<p>{escape(block)}</p>"
        if isinstance(block, str)
        else f'<div style="overflow-x:auto"><table><thead>{render_row(block[0], "th")}</thead>'
        f"<tbody>{''.join(render_row(row, 'td') for row in block[1:])}</tbody></table></div>"
        for block in blocks
    )


def _format_mean_and_sd(mean: float, sd: float) -> str:
    """Format ``mean`` and ``sd`` to the second significant digit of ``sd``."""
    return f"{format_number(mean, sd / 10)} ({format_number(sd, sd / 10)})"


def _align_table(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in table)
