"""Convergence checks for MCMC runs, with a recommended action for each failure."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dpjax.diagnostics import statistics
from dpjax.diagnostics.statistics import ConvergenceStatistics, PartitionDistances
from dpjax.kernels.mcmc.blocked import Blocked
from dpjax.kernels.row_pass.rows import Model
from dpjax.numerics.backend import PyTree

# The thresholds of Vehtari et al. (2021).
MAX_RHAT, MIN_ESS = 1.01, 400
# Above this, the chains are in different modes, and not merely too short.
DISAGREEMENT_RHAT = 1.2
MIN_DRAWS = 8
# A truncation binds if more than this fraction of the draws use its last component.
MAX_LAST_COMPONENT_FRACTION = 0.01
MAX_BOUND_DRAWS = 1000
# The traces of the partition's check. The prior's hyperparameters belong to the component count.
PARTITION_TRACES = ("log_likelihood", "entropy")
CHECK_TITLES = {
    "density": "predictive density",
    "partition": "partition",
    "component_count": "component count",
}
# The results that each check supports.
CHECK_RESULTS = {
    "density": "densities, simulated rows and imputed values",
    "partition": "labels, certainty and cluster parameters",
    "component_count": "num_clusters",
}


class ConvergenceCheck(NamedTuple):
    """The convergence of one kind of result.

    Attributes
    ----------
    converged : bool
        Whether ``rhat`` is at most 1.01 and ``ess`` at least 400. For the partition, the chains
        must also sample the same partitions.
    rhat : float
        The largest R-hat of its traces.
    ess : float
        The smallest bulk or tail effective sample size of its traces.
    """

    converged: bool
    rhat: float
    ess: float

    @property
    def required_length_ratio(self) -> float:
        """The approximate factor by which the run must lengthen for R-hat and ESS to pass."""
        return max((self.rhat - 1) / (MAX_RHAT - 1), MIN_ESS / self.ess)


@dataclass(frozen=True)
class Diagnostics:
    """The convergence checks of a fit. A variational fit sets ``problems`` and ``restart_gaps``.

    Attributes
    ----------
    problems : tuple[str, ...]
        One message for each failed check, with the action to take. Empty if the fit converged.
    quantities : dict[str, ConvergenceStatistics]
        ``rhat``, ``ess_bulk`` and ``ess_tail`` of each trace that is not constant.
    partition_gap : PartitionDistances or None
        Distances between the partitions of different chains and within one chain.
    warmup : int
        Warm-up sweeps per chain.
    sweeps : int
        Sweeps per chain after warm-up.
    truncation : int or None
        Number of components, for the methods "blocked" and "nuts".
    truncation_bound : float or None
        Prior bound on the truncation error: the row count times the expected weight beyond the
        truncation, averaged over the draws of alpha.
    truncation_reached : float or None
        Fraction of the draws in which the last component is occupied.
    divergences : int or None
        Number of divergent transitions, for the method "nuts".
    checks : dict[str, ConvergenceCheck]
        The separate results for a mixture's "density", "partition" and "component_count".
    restart_gaps : tuple[float, ...]
        For each variational restart, how many nats its ELBO was below the best when they were
        compared.
    """

    problems: tuple[str, ...]
    quantities: dict[str, ConvergenceStatistics] = field(default_factory=dict)
    partition_gap: PartitionDistances | None = None
    warmup: int = 0
    sweeps: int = 0
    truncation: int | None = None
    truncation_bound: float | None = None
    truncation_reached: float | None = None
    divergences: int | None = None
    checks: dict[str, ConvergenceCheck] = field(default_factory=dict)
    restart_gaps: tuple[float, ...] = ()

    @property
    def required_length_ratio(self) -> float:
        """The approximate factor by which the run must lengthen for R-hat and ESS to pass."""
        checks = [*self.checks.values(), _check_statistics(self.quantities.values())]
        return max(check.required_length_ratio for check in checks)


def _check_statistics(
    quantities: Iterable[ConvergenceStatistics], draw_count: float = np.inf
) -> ConvergenceCheck:
    """Apply the thresholds. A constant trace has no statistics, and counts as independent draws."""
    rhats, sizes = [1.0], []
    for rhat, bulk, tail in quantities:
        rhats.append(rhat)
        sizes.append(min(bulk, tail))
    rhat, ess = max(rhats), min(sizes, default=draw_count)
    return ConvergenceCheck(not (rhat > MAX_RHAT or (bool(sizes) and ess < MIN_ESS)), rhat, ess)


def check_convergence(
    traces: dict[str, np.ndarray],
    partitions: np.ndarray | None,
    warmup: int,
    sweeps: int,
    probes: Sequence[np.ndarray] = (),
    superchain_count: int | None = None,
) -> Diagnostics:
    """Check R-hat, the effective sample sizes, and the agreement of the chains' partitions.

    Parameters
    ----------
    traces : dict[str, numpy.ndarray]
        Each of shape (chain_count, draw_count). It includes "log_likelihood".
    partitions : numpy.ndarray of shape (chain_count, stored_draw_count, row_count) or None
        The stored partitions; None for a latent feature model.
    warmup, sweeps : int
        Sweeps per chain during and after warm-up.
    probes : sequence of numpy.ndarray, optional
        Traces of a mixture's log density at fixed rows.
    superchain_count : int, optional
        If given, R-hat and the comparison of partitions are between superchains.

    Returns
    -------
    Diagnostics
        The statistics, and a message for each failed check.
    """
    if traces["log_likelihood"].shape[1] < MIN_DRAWS:
        problem = (
            f"Convergence cannot be checked with fewer than {MIN_DRAWS} draws. Increase draws."
        )
        return Diagnostics((problem,), warmup=warmup, sweeps=sweeps)
    varying = {name: trace for name, trace in traces.items() if np.ptp(trace) > 0}
    probes = [probe for probe in probes if np.ptp(probe) > 0]
    compute = partial(statistics.compute_convergence_statistics, superchain_count=superchain_count)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(compute, [*varying.values(), *probes]))
    quantities = dict(zip(varying, results, strict=False))
    distances, checks = None, {}
    if partitions is not None:
        if superchain_count:
            partitions = statistics.join_superchains(partitions[:, -1:], superchain_count)
        distances = statistics.compare_chain_partitions(partitions)
        groups = {
            "density": results[len(varying) :],
            "partition": [quantities[name] for name in quantities if name in PARTITION_TRACES],
            "component_count": [
                quantities[name] for name in quantities if name not in PARTITION_TRACES
            ],
        }
        draw_count = traces["log_likelihood"].size
        checks = {name: _check_statistics(group, draw_count) for name, group in groups.items()}
        if not statistics.do_partitions_agree(distances):
            checks["partition"] = checks["partition"]._replace(converged=False)
    overall = _check_statistics(results)
    _, rhat, ess = overall
    names = [name for name in quantities if quantities[name].rhat == rhat]
    worst = names[0] if names else "the predictive density"
    problems = []
    if distances and not statistics.do_partitions_agree(distances):
        problems.append(
            f"Chains sample different clusterings ({distances.between:.3f} nats apart, versus "
            f"{distances.within:.3f} within a chain). Rely only on rows of high certainty, and run "
            "longer (max_sweeps or draws) or with more chains; if they still differ, the data "
            "support several clusterings and their relative weight is unknown."
        )
    if rhat > DISAGREEMENT_RHAT:
        problems.append(
            f"Chains disagree on {worst} (R-hat {rhat:.2f}). Do not rely on the number of "
            f"{'clusters' if distances else 'features'}; run at least ten times longer "
            "(max_sweeps, or warmup and draws)."
        )
    elif not overall.converged:
        factor = max(2, overall.required_length_ratio)
        problems.append(
            f"The run is too short (R-hat {rhat:.3f}, required at most {MAX_RHAT}; "
            f"effective sample size {ess:.0f}, required at least {MIN_ESS}). "
            f"Run about {factor * sweeps:,.0f} sweeps (max_sweeps or draws)."
        )
    if problems and checks:
        problems.append(_describe_reliable_results(checks))
    return Diagnostics(tuple(problems), quantities, distances, warmup, sweeps, checks=checks)


def _describe_reliable_results(checks: dict[str, ConvergenceCheck]) -> str:
    results = [CHECK_RESULTS[name] for name, check in checks.items() if check.converged]
    if not results:
        return "None of the density, the partition and the component count has converged."
    return f"These results have converged: {'; '.join(results)}."


def check_truncation(
    diagnostics: Diagnostics,
    kernel: Blocked,
    model: Model,
    stored_states: PyTree,
    final_states: list[PyTree],
) -> tuple[Diagnostics, bool]:
    """Add the truncation checks of a truncated sampler to ``diagnostics``.

    The error bound holds under the prior, and the data can need more components than it implies,
    so the occupancy of the last component is checked too.

    Parameters
    ----------
    diagnostics : Diagnostics
        The result of ``check_convergence``.
    kernel : Blocked
        The sampler, with its requested truncation and error.
    model : Model
        Supplies the prior on the weights.
    stored_states : PyTree
        Sampler states with leading shape (chain_count, stored_draw_count).
    final_states : list[PyTree]
        The last state of each batch of chains.

    Returns
    -------
    diagnostics : Diagnostics
        A copy with the truncation fields and ``divergences`` set.
    should_rerun : bool
        Whether to sample again with more components.
    """
    prior, counts = model.prior, stored_states.stats[..., 0]
    truncation, row_count, bound, reached = counts.shape[-1], counts[0, 0].sum(), 0.0, 0.0
    if truncation < prior.max_components:
        alpha = stored_states.alpha.reshape(-1, *stored_states.alpha.shape[2:])
        alpha = alpha[:: -(-len(alpha) // MAX_BOUND_DRAWS)]
        shapes = prior.compute_stick_shapes(alpha, np.zeros((len(alpha), truncation)))
        bound = float(np.minimum(row_count * (shapes[..., 1] / shapes.sum(-1)).prod(-1), 1).mean())
        reached = float((counts[..., -1] > 0).mean())
    is_binding, problems = (
        reached > max(MAX_LAST_COMPONENT_FRACTION, kernel.error),
        diagnostics.problems,
    )
    if is_binding:
        problems += (
            f"The truncation binds: {reached:.0%} of draws use the last of {truncation:,} "
            "components, so the data may have more clusters. Increase truncation, or omit it.",
        )
    divergence_counts = [
        state.divergences for state in final_states if hasattr(state, "divergences")
    ]
    diagnostics = replace(
        diagnostics,
        problems=problems,
        truncation=truncation,
        truncation_bound=bound,
        truncation_reached=reached,
        divergences=int(np.concatenate(divergence_counts).sum()) if divergence_counts else None,
    )
    return diagnostics, kernel.truncation is None and (is_binding or bound > kernel.error)
