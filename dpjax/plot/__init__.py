"""Plots of a ``Posterior``, drawn on existing or new Matplotlib axes, and the HTML report.

Each column is identified by its name or by its index in ``post.columns``.
"""

import os
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dpjax._utils.files import write_atomically
from dpjax.errors import InputError
from dpjax.plot import fit_charts, html_report, marginals, profile, scatter, selection
from dpjax.plot.axes import AxesGrid, draw_chart, draw_grid
from dpjax.plot.hierarchy import build_dendrogram_chart
from dpjax.plot.latent import features
from dpjax.posterior.result import Posterior

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "clusters",
    "coclustering",
    "dendrogram",
    "density",
    "elbo",
    "features",
    "group_weights",
    "num_clusters",
    "profiles",
    "report",
    "traces",
]

ColumnSelection = Sequence[str | int] | str | int | None


def density(
    post: Posterior,
    column: str | int = 0,
    *,
    level: float = 0.9,
    group: Hashable | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the posterior marginal distribution of one column over a histogram of the data.

    The plot shows the posterior mean density, or the probabilities of categories and counts, with a
    pointwise credible band.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit`.
    column : str or int, default 0
        Column name, or index in ``post.columns``.
    level : float, default 0.9
        Posterior probability of the credible band, between 0 and 1.
    group : hashable, optional
        For a fit with ``groups``, the group to plot. The default pools all fitted rows.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. The default creates a figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If ``column`` or ``group`` is unknown, or ``level`` is out of range.

    Examples
    --------
    >>> import dpjax
    >>> post = dpjax.fit(dpjax.datasets.path("faithful"), method="vi")
    >>> dpjax.plot.density(post, "waiting").get_title()
    'waiting'
    """
    column_index = selection.find_column_index(post, column)
    (chart,) = marginals.build_density_charts(post._plot_posterior, [column_index], level, group)
    return draw_chart(chart, ax)


def clusters(
    post: Posterior, columns: ColumnSelection = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Draw a scatter plot of the rows, colored by cluster.

    Rows with ``certainty`` below 0.9 have a dark outline, and Gaussian clusters have an ellipse at
    two standard deviations. Large data sets are subsampled to about 4,000 rows.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit`.
    columns : str, int or sequence of them, optional
        One or two columns, by name or index. A single column is plotted against ``certainty``. The
        default uses all columns, projected onto Fisher's linear discriminants if there are more
        than two.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. The default creates a figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If ``columns`` is not one column or two distinct columns of the fit.

    Examples
    --------
    >>> import dpjax
    >>> post = dpjax.fit(dpjax.datasets.path("faithful"), method="vi")
    >>> dpjax.plot.clusters(post, ["eruptions", "waiting"]).get_xlabel()
    'eruptions'
    """
    return draw_chart(
        scatter.build_scatter_chart(post._plot_posterior, _find_column_indices(post, columns)),
        ax,
        (6.4, 5.0),
    )


def group_weights(post: Posterior, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the posterior mean cluster weights of the 30 largest groups as stacked bars.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit` with ``groups``.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. The default creates a figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If the fit has no groups.
    """
    chart = fit_charts.build_group_weight_chart(post)
    return draw_chart(chart, ax, (6.4, max(1.4 + 0.2 * len(chart.y.ticks or ()), 3.2)))


def dendrogram(post: Posterior, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the top 30 levels of ``post.hierarchy``, with the posterior support of each split.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit`.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. The default creates a figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the tree. Its vertical axis is the argument of ``post.cut``.
    """
    return draw_chart(build_dendrogram_chart(post), ax, (7.5, 5.5))


def num_clusters(post: Posterior, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the posterior distribution of the number of occupied components.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit`.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. The default creates a figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the bar chart of ``post.num_clusters``.
    """
    return draw_chart(fit_charts.build_cluster_count_chart(post), ax)


def coclustering(
    post: Posterior, rows: fit_charts.RowSelection | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot the posterior probability that each pair of rows is in the same cluster.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit`.
    rows : array_like or slice, optional
        Rows to include, as for `Posterior.coclustering`. The default is a sample of about 150 rows
        in which small clusters are oversampled.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. The default creates a figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the heat map, whose rows are sorted by cluster.

    Raises
    ------
    InputError
        If ``rows`` selects no rows or is out of range.
    """
    return draw_chart(
        fit_charts.build_coclustering_chart(post._plot_posterior if rows is None else post, rows),
        ax,
        (5.2, 5.4),
    )


def traces(post: Posterior, *, axes: AxesGrid | None = None) -> np.ndarray:
    """Plot each entry of ``post.traces`` in its own panel, with one line per chain.

    Fixed hyperparameters are omitted. At most 300 evenly spaced draws of 8 chains are shown.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit` with an MCMC method.
    axes : sequence or ndarray of matplotlib.axes.Axes, optional
        At least one axes object per panel. The default creates a figure.

    Returns
    -------
    ndarray of matplotlib.axes.Axes of shape (panel_count,)
        The axes of each trace.

    Raises
    ------
    InputError
        If ``axes`` has fewer elements than there are panels.
    """
    return draw_grid(fit_charts.build_trace_charts(post), axes, 1, (7.0, 1.9))


def elbo(post: Posterior, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the evidence lower bound (ELBO) of the best restart against the iteration.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit` with a variational method.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. The default creates a figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    InputError
        If the fit is not variational.
    """
    return draw_chart(fit_charts.build_elbo_chart(post), ax)


def profiles(
    post: Posterior, columns: ColumnSelection = None, *, axes: AxesGrid | None = None
) -> np.ndarray:
    """Plot the parameters of the 24 largest clusters, with one panel per column.

    Each numeric column shows each cluster's mean, its 90% credible interval and the standard
    deviation, in the units of the data. Other columns show probabilities.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit`.
    columns : str, int or sequence of them, optional
        Columns by name or index. The default is the 12 that separate the clusters most.
    axes : sequence or ndarray of matplotlib.axes.Axes, optional
        At least one axes object per column. The default creates a figure.

    Returns
    -------
    ndarray of matplotlib.axes.Axes of shape (panel_count,)
        The axes of each column.

    Raises
    ------
    InputError
        If ``columns`` is empty or has an unknown column, or if ``axes`` has too few elements.

    Examples
    --------
    >>> import dpjax
    >>> post = dpjax.fit(dpjax.datasets.path("faithful"), method="vi")
    >>> [ax.get_title() for ax in dpjax.plot.profiles(post)]
    ['eruptions', 'waiting']
    """
    height = 1.0 + 0.2 * min(len(post.clusters), selection.MAX_LABELED_CLUSTERS)
    panels = profile.build_profile_charts(post._plot_posterior, _find_column_indices(post, columns))
    if any(panel.legend for panel in panels):
        return draw_grid(panels, axes, 3, (4.0, max(height, 1.9)))
    return draw_grid(panels, axes, 4, (3.0, height))


def report(
    post: Posterior,
    path: str | os.PathLike[str],
    *,
    title: str = "the data",
    overwrite: bool = False,
) -> None:
    """Write the self-contained HTML report that ``dpjax fit`` saves as ``report.html``.

    It covers the clusters, their uncertainty, convergence, and the treatment of each column. Its
    charts contain up to about 4,000 rows of the data.

    Parameters
    ----------
    post : Posterior
        Result of `dpjax.fit`.
    path : str or path-like
        File to write.
    title : str, default "the data"
        Name of the data set in the heading.
    overwrite : bool, default False
        Whether an existing file may be replaced.

    Raises
    ------
    InputError
        If ``path`` is not writable, or exists and ``overwrite`` is False.
    """
    with write_atomically(path, overwrite) as temporary_path:
        temporary_path.write_text(html_report.render_report(post, title), encoding="utf-8")


def _find_column_indices(post: Posterior, columns: ColumnSelection) -> list[int] | None:
    if columns is None:
        return None
    requested = [columns] if isinstance(columns, str | int) else columns
    if not len(requested):
        raise InputError(f"columns={columns!r} is empty. Pass at least one column, or None.")
    return [selection.find_column_index(post, column) for column in requested]
