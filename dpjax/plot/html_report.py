"""The report: a self-contained HTML file without scripts or network requests."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from dpjax._utils.text import escape_control_characters, format_count, format_percent
from dpjax.plot import (
    columns,
    description_tables,
    fit_charts,
    hierarchy,
    marginals,
    profile,
    scatter,
    selection,
    svg,
)
from dpjax.plot.chart_model import PALETTE, Chart, merge_captions
from dpjax.posterior.result import Posterior
from dpjax.posterior.streamed import RetainedRowPosterior
from dpjax.posterior.summary import (
    Summary,
    SummaryBlocks,
    describe_restarts,
    describe_similar_categories,
    format_cluster_blocks,
    format_diagnostics_blocks,
    format_group_blocks,
    render_html,
)

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
MAX_TABLE_CLUSTERS, MAX_TABLE_COLUMNS, MAX_LISTED_COLUMNS, MAX_DENSITY_CHARTS = 100, 5, 200, 6
MAX_VOCABULARY_COLUMNS, MAX_TABLE_GROUPS = 20, 30
# Figure widths in pixels, for one, two and three figures per line.
FULL_WIDTH, HALF_WIDTH, THIRD_WIDTH = 780, 510, 335
OUTLIER_THRESHOLD = 0.5
VARIATIONAL_CAVEAT = "This is a variational approximation, which underestimates uncertainty."
TABLE_CAPTIONS = {
    "": "Numeric columns: the mean and standard deviation, in the data's units.",
    "Categorical": "Categories: the mode and its probability or, if there are many "
    "categories, the most discriminative ones.",
    "Bernoulli": "Binary columns: the probability of 1, or of the value named.",
    "Multinomial": "Multinomial columns: their proportions of a row's counts or, if they are many, "
    "the most discriminative columns.",
}


def render_head(heading: str, extra_style: str = "") -> str:
    """Render the start of an HTML document, up to its ``<body>`` tag.

    Parameters
    ----------
    heading : str
        Document title, already HTML-escaped.
    extra_style : str
        CSS appended to the shared style sheet.

    Returns
    -------
    str
        The doctype, the opening ``<html>`` tag and the ``<head>`` element.
    """
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8") + "".join(
        f".cluster-table tr:nth-child({len(PALETTE)}n+{position}) {{ --cluster-color: {color}; }}\n"
        for position, color in enumerate(PALETTE, 1)
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{heading}</title>
<style>{style}{extra_style}</style>
</head>"""


def render_report(post: Posterior, title: str, unused_columns: Sequence[str] = ()) -> str:
    """Render the report of one fit.

    Parameters
    ----------
    post : Posterior
        The result.
    title : str
        Name of the data set in the heading.
    unused_columns : sequence of str
        Columns of the input file that the user excluded.

    Returns
    -------
    str
        An HTML document.
    """
    description, outliers = _render_description(post), _render_outliers(post)
    post, summary = post._plot_posterior, post.summary()
    title = escape(escape_control_characters(title))
    heading = f"{format_count(len(post.clusters), 'cluster')} in {title}"
    return f"""{render_head(heading)}
<body>
<header>
<h1>{heading}</h1>
<p>{format_count(summary["rows"], "row")} of {format_count(len(post.columns), "column")},
{_format_missing_count(summary)}fitted by dpjax's “{escape(post.method)}” method.</p>
</header>
{_render_status(summary)}
{render_html([*describe_similar_categories(summary)])}
<h2>What distinguishes each cluster</h2>
{description}{outliers}
<h2>Cluster estimates</h2>
{_render_clusters(post, summary)}{_render_groups(post, summary)}{_render_hierarchy(post)}
<h2>Uncertainty</h2>
{_render_uncertainty(post, summary)}
<h2>Convergence diagnostics</h2>
{render_html(format_diagnostics_blocks(summary))}
{_render_convergence_charts(post)}
<h2>Column treatment</h2>
{_render_columns(post, summary, unused_columns)}
</body>
</html>
"""


def _format_missing_count(summary: Summary) -> str:
    missing_count = sum(summary["missing"].values())
    return f"with {format_count(missing_count, 'missing value')}, " * bool(missing_count)


def _render_status(summary: Summary) -> str:
    if not summary["converged"]:
        status = "Optimization did not finish." if "elbo" in summary else "Not converged."
        explanation = " ".join(summary["problems"])
    elif "elbo" in summary:
        status = "Optimization finished."
        explanation = " ".join([VARIATIONAL_CAVEAT, *describe_restarts(summary)])
    else:
        status, explanation = "Converged.", "All convergence diagnostics passed."
    css_class = "status" if summary["converged"] else "status failed"
    return f'<div class="{css_class}"><p><strong>{status}</strong> {escape(explanation)}</p></div>'


def _render_description(post: Posterior) -> str:
    description = post._build_description()
    lines = description_tables.format_description_blocks(description, MAX_TABLE_CLUSTERS)
    means = description_tables.format_mean_blocks(description, MAX_TABLE_CLUSTERS)
    caption = "Means and proportions of the rows in each cluster, and of all rows."
    if post._plot_posterior is not post:
        caption += " Those of the fitted columns are estimated from a sample."
    return (
        f'<div class="cluster-table description-table">{render_html(lines)}</div>\n'
        f'<div class="cluster-table mean-table">{render_html(means)}</div>\n'
        f'<p class="caption">{caption}</p>'
    )


def _render_outliers(post: Posterior) -> str:
    # A streamed fit would have to read its file again.
    if post._plot_posterior is not post:
        return ""
    if not (count := int(np.count_nonzero(post.outlier_scores > OUTLIER_THRESHOLD))):
        return ""
    rows = format_count(count, "row")
    return render_html([f"Probable outliers: {rows}, with a score above {OUTLIER_THRESHOLD}."])


def _render_hierarchy(post: Posterior) -> str:
    if len(post._leaf_sizes) == 1:
        return ""
    chart = hierarchy.build_dendrogram_chart(post)
    text = (
        f"The mixture has {len(post._leaf_sizes):,} components, and each cluster is one or more of "
        "them. To select another number of clusters without refitting, run dpjax cut."
    )
    figure = _render_figures([chart], FULL_WIDTH, max(90 + 16 * len(chart.y.ticks or ()), 220))
    return f"\n<h2>Fewer or more clusters</h2>\n{render_html([text])}{figure}"


def _render_clusters(post: Posterior, summary: Summary) -> str:
    column_count = len(post.columns)
    table = format_cluster_blocks(summary, MAX_TABLE_CLUSTERS, MAX_TABLE_COLUMNS)
    densities = marginals.build_density_charts(
        post, selection.select_discriminative_columns(post, MAX_DENSITY_CHARTS)
    )
    families = {
        columns.get_family_name(post, column)
        for column in selection.select_discriminative_columns(post, MAX_TABLE_COLUMNS)
    }
    families |= {"Multinomial"} & set(summary["families"].values())
    captions = dict.fromkeys(
        TABLE_CAPTIONS.get(name, TABLE_CAPTIONS[""]) for name in sorted(families)
    )
    parts = [
        _render_figures(
            densities if column_count == 1 else [scatter.build_scatter_chart(post)], FULL_WIDTH, 460
        ),
        f'<div class="cluster-table">{render_html(table)}</div>',
        f'<p class="caption">{" ".join(captions)}</p>',
    ]
    if column_count == 1:
        return "\n".join(
            [*parts, _render_figures([scatter.build_scatter_chart(post)], FULL_WIDTH, 300)]
        )
    profiles = profile.build_profile_charts(post)
    height = 76 + 16 * min(len(post.clusters), selection.MAX_LABELED_CLUSTERS)
    for name, panels, panel_height in [
        ("Profiles", profiles, height),
        ("Distributions", densities, 230),
    ]:
        suffix = f": the {len(panels)} most discriminative columns"
        suffix = suffix if len(post.clusters) > 1 else f": {len(panels)} of the columns"
        parts += [
            f"<h3>{name}{suffix * (len(panels) < column_count)}</h3>",
            _render_panels(
                panels, HALF_WIDTH if column_count in (2, 4) else THIRD_WIDTH, panel_height
            ),
        ]
    return "\n".join(parts)


def _render_groups(post: Posterior, summary: Summary) -> str:
    if not post.groups:
        return ""
    chart = fit_charts.build_group_weight_chart(post)
    figure = _render_figures([chart], FULL_WIDTH, max(110 + 16 * len(chart.y.ticks or ()), 260))
    table = render_html(format_group_blocks(summary, MAX_TABLE_GROUPS))
    return f"\n<h2>How the groups differ</h2>\n{figure}\n{table}"


def _render_uncertainty(post: Posterior, summary: Summary) -> str:
    uncertain_count = post._count_uncertain_rows(scatter.CERTAINTY_THRESHOLD)
    # Rounded down, so that 100% means all.
    certain_fraction = 1000 * (summary["rows"] - uncertain_count) // summary["rows"] / 1000
    component_count = summary["num_clusters"]
    sentences = (
        f"Of {format_count(summary['rows'], 'row')}, {summary['rows'] - uncertain_count:,} "
        f"({certain_fraction:.1%}) have an assignment probability of at least "
        f"{scatter.CERTAINTY_THRESHOLD:.0%}, and {uncertain_count:,} have less. The posterior "
        f"mean number of occupied components is {component_count['value']:.1f} (90% credible "
        f"interval: {component_count['lower']:g} to {component_count['upper']:g})."
    )
    if isinstance(post, RetainedRowPosterior) and post._is_merged:
        sentences += " The row counts are estimated from a sample."
    return render_html([sentences]) + _render_figures(
        [fit_charts.build_cluster_count_chart(post), fit_charts.build_coclustering_chart(post)]
    )


def _render_convergence_charts(post: Posterior) -> str:
    if post.elbo is None:
        return _render_panels(fit_charts.build_trace_charts(post), THIRD_WIDTH, 220)
    return _render_figures([fit_charts.build_elbo_chart(post)], HALF_WIDTH, 260)


def _render_columns(post: Posterior, summary: Summary, unused_columns: Sequence[str]) -> str:
    separation, row_count = selection.compute_separation(post), summary["rows"]
    table = [["column", "treatment", "missing values", "variance between clusters"]]
    reasons = summary["left_out"] | dict.fromkeys(unused_columns, "excluded by the user")
    for name, reason in list(reasons.items())[:MAX_LISTED_COLUMNS]:
        table.append([escape_control_characters(name, 60), f"left out: {reason}", "", ""])
    # List fewer columns if the summary abbreviates a large vocabulary.
    max_count = (
        MAX_LISTED_COLUMNS if len(summary["columns"]) == len(separation) else MAX_VOCABULARY_COLUMNS
    )
    for column in np.argsort(-np.nan_to_num(separation, nan=1), kind="stable")[:max_count]:
        name, family = post.columns[column], columns.get_family_name(post, column)
        if name in post.categories:
            family += f", of {len(post.categories[name]):,} values"
        missing_count = summary["missing"].get(name, 0)
        table.append(
            [
                escape_control_characters(name, 60),
                family,
                f"{missing_count:,} ({format_percent(missing_count / row_count)})"
                if missing_count
                else "none",
                "unknown" if np.isnan(separation[column]) else format_percent(separation[column]),
            ]
        )
    blocks: SummaryBlocks = [table]
    if omitted_count := len(reasons) + len(separation) + 1 - len(table):
        blocks.append(f"({format_count(omitted_count, 'more column')} not shown)")
    if summary["missing"]:
        blocks.append("Missing values were marginalized; no row was dropped or imputed.")
    return f'<div class="text-table">{render_html(blocks)}</div>'


def render_figure(chart: Chart, width: int, height: int, has_caption: bool = True) -> str:
    """Render a chart as inline SVG in an HTML figure.

    Parameters
    ----------
    chart : Chart
        The chart.
    width, height : int
        Size in pixels, without the legend and caption.
    has_caption : bool
        Whether to include ``chart.caption``.

    Returns
    -------
    str
        A ``<figure>`` element.
    """
    image = svg.render_chart(chart, width, height)
    caption = f"<figcaption>{escape(chart.caption)}</figcaption>" if has_caption else ""
    return f'<figure style="width:{width}px">{image}{caption}</figure>'


def _render_figures(
    charts: list[Chart], width: int = HALF_WIDTH, height: int = 380, has_captions: bool = True
) -> str:
    figures = (render_figure(chart, width, height, has_captions) for chart in charts)
    return f'<div class="charts">{"".join(figures)}</div>'


def _render_panels(charts: list[Chart], width: int, height: int) -> str:
    """Render charts of one kind with a shared caption."""
    return (
        _render_figures(charts, width, height, False)
        + f'<p class="caption">{escape(merge_captions(charts))}</p>'
    )
