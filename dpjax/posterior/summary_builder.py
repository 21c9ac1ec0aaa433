"""Builds the dictionary of a ``Summary``; the module ``summary`` formats it."""

from typing import Any

import numpy as np

from dpjax.data.scaling import Scaling
from dpjax.diagnostics.convergence import Diagnostics
from dpjax.posterior.clusters import Clusters, Estimate
from dpjax.posterior.groups import GroupedRepresentation
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.posterior.summary import MAX_SHOWN_COLUMNS, Summary, compute_separation

# With more Multinomial columns, only those that distinguish the largest clusters are listed.
MAX_LISTED_COUNTS, MAX_DESCRIBED_CLUSTERS = 200, 100
# The same applies to a column with more categories than this, such as a vocabulary.
MAX_LISTED_CATEGORIES = 1000
# Only the largest groups are listed.
MAX_LISTED_GROUPS = 200


def build_summary(
    representation: PosteriorRepresentation,
    clusters: Clusters,
    method: str,
    group_weights: Estimate | None = None,
) -> Summary:
    """Build the summary of a mixture.

    Parameters
    ----------
    representation : PosteriorRepresentation
        The fitted states.
    clusters : Clusters
        The cluster estimates.
    method : str
        Name of the inference method.
    group_weights : Estimate, optional
        Weights of shape (group_count, cluster_count), for a fit with groups.

    Returns
    -------
    Summary
        A dictionary of JSON-serializable values.
    """
    scaling, diagnostics, counts = (
        representation.data.scaling,
        representation.diagnostics,
        representation.traces["num_clusters"],
    )
    is_multinomial = np.array(scaling.families) == "Multinomial"
    has_many_counts = is_multinomial.sum() > MAX_SHOWN_COLUMNS
    discriminative_columns = (
        select_discriminative_counts(clusters, np.flatnonzero(is_multinomial))
        if has_many_counts
        else []
    )
    listed_columns = np.arange(len(is_multinomial))
    if is_multinomial.sum() > MAX_LISTED_COUNTS:
        listed_columns = np.union1d(
            listed_columns[~is_multinomial],
            np.concatenate(discriminative_columns[:MAX_DESCRIBED_CLUSTERS]),
        )
    names = [scaling.columns[column] for column in listed_columns]
    estimates = {"weight": clusters.weight} | {
        name: value if ":" in name else Estimate(*(part[:, listed_columns] for part in value))
        for name, value in clusters.parameters.items()
        if name != "covariance"
    }
    categories, discriminative_categories = (
        {name: list(labels) for name, labels in scaling.categories.items()},
        {},
    )
    for name, labels in scaling.categories.items():
        if len(labels) > MAX_LISTED_CATEGORIES:
            key = f"probabilities:{name}"
            selected = select_discriminative_counts(clusters, np.arange(len(labels)), key)
            discriminative_categories[f"telling:{name}"] = [
                [labels[code] for code in codes] for codes in selected
            ]
            codes = np.unique(np.concatenate(selected[:MAX_DESCRIBED_CLUSTERS]))
            categories[name] = [labels[code] for code in codes]
            estimates[key] = Estimate(*(part[:, codes] for part in estimates[key]))
    listed_separation = compute_separation(clusters, scaling)[listed_columns]
    summary = Summary(
        method=method,
        rows=representation.data.row_count,
        num_columns=len(scaling.columns),
        columns=names,
        families={scaling.columns[column]: scaling.families[column] for column in listed_columns},
        column_types=describe_column_types(scaling),
        separation=np.ma.masked_invalid(listed_separation).tolist(),
        categories=categories,
        missing={
            name: n for name, n in zip(scaling.columns, scaling.missing.tolist(), strict=True) if n
        },
        left_out=scaling.excluded_columns,
        converged=not diagnostics.problems,
        problems=list(diagnostics.problems),
        **{
            name: _summarize_counts(x)
            for name, x in representation.traces.items()
            if name.startswith("num_")
        },
        **{n: float(x.mean()) for n, x in representation.traces.items() if n == "discount"},
        alpha=float(representation.traces["alpha"].mean()),
        clusters=[
            {
                "cluster": k,
                "rows": int(rows),
                **{name: _serialize_estimate(value, k) for name, value in estimates.items()},
                **{name: by_cluster[k] for name, by_cluster in discriminative_categories.items()},
            }
            for k, rows in enumerate(clusters.size)
        ],
    )
    for cluster, columns in zip(summary["clusters"], discriminative_columns, strict=False):
        cluster["telling"] = [scaling.columns[column] for column in columns]
    if group_weights is not None and isinstance(representation, GroupedRepresentation):
        summary.update(_summarize_groups(representation, group_weights))
    if representation.data.weight_summary:
        summary["weights"] = representation.data.weight_summary
    summary.update(summarize_run(representation.elbo, diagnostics, len(counts)))
    return summary


def describe_column_types(scaling: Scaling) -> dict[str, str]:
    """Describe the type of each numeric column that is not a plain real number."""
    descriptions = {name: encoding.describe() for name, encoding in scaling.encodings.items()}
    for number, group in enumerate(scaling.one_hot_groups, 1):
        suffix = f" {number}" * (len(scaling.one_hot_groups) > 1)
        descriptions |= dict.fromkeys(group, f"one-hot categorical{suffix}")
    return descriptions


def select_discriminative_counts(
    clusters: Clusters, candidates: np.ndarray, name: str = "probabilities"
) -> list[np.ndarray]:
    """Select the ``candidates`` that add most to each cluster's divergence from the average."""
    probabilities = clusters.parameters[name].value[:, candidates]
    overall, selected = np.average(probabilities, 0, clusters.size) + 1e-300, []
    for cluster_probabilities in probabilities:
        # With a single cluster, the small term selects the most frequent counts.
        gain = cluster_probabilities * np.log(cluster_probabilities / overall + 1e-3)
        best = np.argpartition(-gain, min(MAX_SHOWN_COLUMNS, len(gain) - 1))[:MAX_SHOWN_COLUMNS]
        best = best[np.argsort(-gain[best])]
        has_gain = gain[best] > 0
        selected.append(candidates[best[has_gain]])
    return selected


def summarize_run(
    elbo: np.ndarray | None, diagnostics: Diagnostics, chain_count: int
) -> dict[str, Any]:
    """Build the summary entries that ``format_diagnostics_blocks`` reads.

    Parameters
    ----------
    elbo : numpy.ndarray or None
        The ELBO trace, or None for MCMC.
    diagnostics : Diagnostics
        The convergence checks.
    chain_count : int
        Number of chains.

    Returns
    -------
    dict
        The final ELBO, or the run length and the convergence statistics.
    """
    if elbo is not None:
        return {"elbo": float(elbo[-1]), "restart_gaps": list(diagnostics.restart_gaps)}
    distances = diagnostics.partition_gap
    optional = ("truncation", "truncation_bound", "truncation_reached", "divergences")
    return dict(
        {name: value for name in optional if (value := getattr(diagnostics, name)) is not None},
        chains=chain_count,
        warmup=diagnostics.warmup,
        sweeps=diagnostics.sweeps,
        diagnostics={
            name: _replace_nonfinite(statistics._asdict())
            for name, statistics in diagnostics.quantities.items()
        },
        checks={
            name: _replace_nonfinite(check._asdict()) | {"converged": check.converged}
            for name, check in diagnostics.checks.items()
        },
        partition_gap=None if distances is None else _replace_nonfinite(distances._asdict()),
    )


def _summarize_groups(representation: GroupedRepresentation, weights: Estimate) -> dict[str, Any]:
    ids, sizes = representation.groups.ids, representation.groups.sizes
    return {
        "gamma": float(representation.traces["gamma"].mean()),
        "num_groups": len(ids),
        "groups": [
            {"group": ids[j], "rows": int(sizes[j]), "weights": weights.value[j].tolist()}
            for j in np.argsort(-sizes, kind="stable")[:MAX_LISTED_GROUPS]
        ],
    }


def _summarize_counts(counts: np.ndarray) -> dict[str, Any]:
    lower, upper = np.quantile(counts, [0.05, 0.95], method="inverted_cdf").tolist()
    frequencies = enumerate(np.bincount(counts.ravel()))
    probabilities = {
        str(k): int(frequency) / counts.size for k, frequency in frequencies if frequency
    }
    mean = float(counts.mean())
    return {"value": mean, "lower": lower, "upper": upper, "probabilities": probabilities}


def _serialize_estimate(estimate: Estimate, cluster: int) -> dict[str, Any]:
    parts = {name: values[cluster] for name, values in estimate._asdict().items()}
    return {name: np.ma.masked_invalid(x).tolist() for name, x in parts.items()}


def _replace_nonfinite(values: dict[str, float]) -> dict[str, float | None]:
    """Replace infinity and NaN, which JSON lacks, with None."""
    return {name: float(x) if np.isfinite(x) else None for name, x in values.items()}
