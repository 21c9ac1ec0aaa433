"""``fit_features``: from a user's data and options to a ``FeaturePosterior``."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_between
from dpjax.data.scaling import REAL, SAMPLE_ROWS, Scaling, create_identity_scaling
from dpjax.data.table import Table, convert_to_table, is_sparse, load_data, split_row_range
from dpjax.diagnostics.convergence import MIN_DRAWS, Diagnostics, check_convergence
from dpjax.errors import InputError
from dpjax.inference.context import FitContext, check_schedule
from dpjax.inference.mcmc.chains import Chains
from dpjax.inference.mcmc.driver import run_chains
from dpjax.inference.mcmc.history import MAX_INITIALIZATIONS, MCMCResult
from dpjax.inference.mcmc.initialization import ChainStart
from dpjax.kernels.row_pass.rows import Model
from dpjax.latent_features.matching import FeatureMatching, select_complements
from dpjax.latent_features.mcmc_kernel import IBPSampler
from dpjax.latent_features.model import LinearGaussianIBP
from dpjax.latent_features.result import FeaturePosterior, check_complete
from dpjax.latent_features.search import FeatureSearch, search_features
from dpjax.posterior.types import TableLike
from dpjax.priors.hyperpriors import Gamma
from dpjax.runtime.capacity import round_up_capacity
from dpjax.runtime.dataset import Dataset, expand_columns
from dpjax.runtime.progress import Progress
from dpjax.runtime.threads import find_device, limit_blas_threads, use_engine_settings

# The priors for standardized rows: on alpha, the noise precision and the feature precision.
ALPHA_PRIOR = Gamma(1.0, 1.0)
NOISE_PRECISION_PRIOR, FEATURE_PRECISION_PRIOR = Gamma(0.01, 1e-4), Gamma(1.0, 1.0)
# Large enough that the offset's prior favors neither a feature nor its complement.
OFFSET_SCALE = 30.0
# Sums of squares cannot resolve a noise level below this fraction of the data's scale.
MIN_RELATIVE_NOISE = 1e-4
MIN_CAPACITY, SPARE_CAPACITY, VI_DRAWS = 16, 8, 200
# Noise alone often gives a feature with so few rows a presence above 0.5, so it needs a higher one.
RARE_FEATURE_ROWS, MIN_RARE_PRESENCE = 5, 0.95
DISAGREEMENT_MESSAGE = (
    "Chains hold different features. Rely only on those of high presence, and run with more "
    "chains; if they still disagree, the data support several sets of features."
)
NOT_CONVERGED_MESSAGE = (
    "The ELBO was still rising when the search ended: try more chains, or a fixed noise."
)
SINGLE_START_MESSAGE = (
    "Only one variational start came near the fit from which all chains began, so a better set of "
    "features may exist. Compare with other seeds, or run with eight chains."
)


class FeatureEstimate(NamedTuple):
    """The features and their assignments, in standardized units and engine row order."""

    values: np.ndarray  # (feature_count, column_count)
    probabilities: np.ndarray  # (feature_count, row_count)
    presence: np.ndarray
    traces: dict[str, np.ndarray]
    diagnostics: Diagnostics
    elbo: np.ndarray | None = None


def fit_features(
    x: TableLike,
    *,
    method: str = "slice",
    alpha: float | Gamma = ALPHA_PRIOR,
    noise: float | None = None,
    feature_scale: float | None = None,
    offset: ArrayLike | None = None,
    chains: int = 4,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int = 1,
    max_sweeps: int | None = None,
    seed: int = 0,
    device: jax.Device | str | None = None,
    progress: bool | None = None,
) -> FeaturePosterior:
    """Fit the linear-Gaussian Indian buffet model, in which each row is a sum of features.

    The model is::

        x_i ~ N(offset + Σ_k z_ik a_k, noise² I),  a_k ~ N(0, feature_scale² I),  Z ~ IBP(alpha)

    Parameters
    ----------
    x : array_like of shape (row_count, column_count), DataFrame or path-like
        Real values in one common unit, with no missing values.
    method : {"slice", "vi"}, default "slice"
        The exact sampler, or mean-field variational inference.
    alpha : float or Gamma, default Gamma(1, 1)
        The expected number of features per row, or its prior.
    noise : float, optional
        The standard deviation of the noise, in the units of ``x``. By default it is learned.
    feature_scale : float, optional
        The prior standard deviation of a feature's values, in the units of ``x``. By default it
        is learned.
    offset : float or array_like of shape (column_count,), optional
        The mean of a row without features. By default it is learned.
    chains : int, default 4
        The number of independent chains, or of restarts for ``"vi"``.
    warmup, draws, thin, max_sweeps, seed, progress
        As for `fit`.
    device : str or jax.Device, optional
        The single device that runs the fit. The default is JAX's default device.

    Returns
    -------
    FeaturePosterior
        The features, their assignment probabilities, the traces and the diagnostics.

    Raises
    ------
    InputError
        If the data or an option is invalid, or the fit needs more than 254 features.

    Examples
    --------
    >>> import numpy as np
    >>> import dpjax
    >>> rng = np.random.default_rng(0)
    >>> z = rng.random((100, 2)) < 0.3
    >>> x = z @ np.kron(np.eye(2), np.ones(4)) + rng.normal(0, 0.1, (100, 8))
    >>> post = dpjax.fit_features(x, method="vi", chains=1)
    >>> post.features.shape
    (2, 8)
    """
    if not isinstance(method, str) or method not in ("slice", "vi"):
        raise InputError(f"method must be 'slice' or 'vi', not {method!r}.")
    schedule, seed = check_schedule(chains, warmup, draws, thin, max_sweeps, seed)
    if method == "vi" and (warmup is not None or max_sweeps is not None or thin != 1):
        raise InputError(
            f"{warmup=}, {thin=} and {max_sweeps=} are for the sampler. Omit them with method='vi'."
        )
    if is_sparse(loaded := load_data(x)):
        raise InputError("Latent features need dense rows; convert them with .toarray().")
    table = convert_to_table(loaded)
    check_complete(table.values, table.names)
    scaling = compute_feature_scaling(table, offset, noise is None)
    data = Dataset(table.values, scaling, find_device(device), order="shuffled")
    ibp = bind_feature_model(data, alpha, noise, feature_scale, offset is None)

    with (
        use_engine_settings(data.device),
        limit_blas_threads(),
        closing(Progress(progress)) as display,
    ):
        context = FitContext(schedule, seed, display)
        if method == "vi":
            display.start_phase("fitting", None, "iterations")
            (best,), _ = search_features(ibp, data, context, max_kept=1)
            estimate = summarize_search(best, schedule.draws or VI_DRAWS)
        else:
            estimate = _run_sampler(ibp, data, context)
    return build_feature_posterior(method, estimate, data, table, offset is None)


def compute_feature_scaling(table: Table, offset: ArrayLike | None, learn_noise: bool) -> Scaling:
    """Compute one scale for all columns, because they share one noise level."""
    values, scaling = table.values, create_identity_scaling(table, REAL)
    if offset is None:
        center = np.median(values[:: len(values) // SAMPLE_ROWS + 1].astype(float), 0)
    else:
        center = _check_offset(offset, len(table.names))
    squares = sum(((values[part] - center) ** 2).sum(0) for part in split_row_range(*values.shape))
    deviation = np.sqrt(np.asarray(squares) / len(values))
    is_varying = deviation > 8 * np.spacing(abs(center))
    if len(values) < 2 or not is_varying.any():
        raise InputError("The rows do not vary, so there are no features to find.")
    # Constant columns would bias the learned noise level downward.
    column_indices = np.flatnonzero(is_varying | (not learn_noise))
    scale = np.full(len(center), np.sqrt(np.mean(deviation[column_indices] ** 2)))
    return replace(
        replace(scaling, center=center, scale=scale).select_columns(column_indices),
        supports=(REAL,) * len(column_indices),
        excluded_columns={
            table.names[j]: "constant" for j in np.flatnonzero(~is_varying & learn_noise)
        },
        log_constant=float(-len(values) * np.log(scale[column_indices]).sum()),
    )


def _check_offset(offset: ArrayLike, column_count: int) -> np.ndarray:
    values = np.asarray(offset, object)
    if values.shape not in ((), (column_count,)):
        raise InputError(
            f"offset must be a number or have shape ({column_count},), not {values.shape}."
        )
    for value in values.ravel():
        check_between("offset", value, -1e100, 1e100)
    return np.broadcast_to(values.astype(float), column_count)


def bind_feature_model(
    data: Dataset,
    alpha: float | Gamma,
    noise: float | None,
    feature_scale: float | None,
    learn_offset: bool,
) -> LinearGaussianIBP:
    """Create the model in standardized units, from the arguments of ``fit_features``."""
    scale, start, learned = data.scaling.scale[0], np.ones(3), np.ones(3, bool)
    if not isinstance(alpha, Gamma):
        check_between("alpha (if not a dpjax.Gamma)", alpha)
        start[0], learned[0], alpha = alpha, False, ALPHA_PRIOR
    for index, name, value in ((1, "noise", noise), (2, "feature_scale", feature_scale)):
        if value is not None:
            check_between(
                f"{name}, for these data,", value, MIN_RELATIVE_NOISE * scale, 1e3 * scale
            )
            start[index], learned[index] = (scale / value) ** 2, False
    shape, rate = np.array(
        [
            (prior.shape, prior.rate)
            for prior in (alpha, NOISE_PRECISION_PRIOR, FEATURE_PRECISION_PRIOR)
        ],
        float,
    ).T
    rate[1] += MIN_RELATIVE_NOISE**2 * data.row_count * data.columns / 2
    return LinearGaussianIBP(start, learned, shape, rate, np.float64(OFFSET_SCALE * learn_offset))


def summarize_search(search: FeatureSearch, draws: int) -> FeatureEstimate:
    """Extract the fit of ``search``, with ``draws`` draws of the hyperparameters from q."""
    fit, ibp = search.fit, search.ibp
    shape, feature_count = fit.factors.shape[:, None, None], len(fit.counts) - 1
    ratio = search.rng.gamma(shape, 1 / shape, (3, 1, draws))
    learned_ratio = np.where(ibp.learned[:, None, None], ratio, 1)
    hyper = fit.factors.hyper[:, None, None] * learned_ratio
    return FeatureEstimate(
        fit.factors.values[1:],
        fit.probabilities[1:],
        np.ones(feature_count),
        {"num_features": np.full((1, draws), feature_count), **ibp.get_traced_values(hyper)},
        Diagnostics(() if search.converged else (NOT_CONVERGED_MESSAGE,)),
        np.array(search.trace),
    )


def _run_sampler(ibp: LinearGaussianIBP, data: Dataset, context: FitContext) -> FeatureEstimate:
    """Run chains from variational fits, and match the features across their draws."""
    schedule = context.schedule
    context.progress.start_phase("starting", None, "iterations")
    restart_count = int(np.clip(schedule.chains, 4, MAX_INITIALIZATIONS))
    start_context = context.replace_chain_count(restart_count)
    searches, near_best_count = search_features(ibp, data, start_context, max_kept=schedule.chains)
    feature_count = max(len(search.fit.counts) for search in searches) - 1
    labels = np.zeros((schedule.chains, feature_count, data.row_count), bool)
    for chain, z in enumerate(labels):
        search = searches[chain % len(searches)]
        probabilities = search.fit.probabilities[1:]
        z[: len(probabilities)] = search.rng.random(probabilities.shape) < probabilities
    ibp = ibp._replace(start=searches[0].fit.factors.hyper)
    del searches, search, probabilities

    capacity = round_up_capacity(max(feature_count + SPARE_CAPACITY, MIN_CAPACITY))
    start = ChainStart(labels, capacity, np.float64)
    chains = Chains(IBPSampler(), Model._make((ibp, None)), data, start, context)
    # About the same work at any size, as for mixtures.
    sweep_cost = capacity * (data.columns + capacity + 40) * (data.row_count + 500)
    max_sweeps = schedule.max_sweeps or int(np.clip(4e10 / sweep_cost, 200, 20_000))
    states, traces, diagnostics = run_chains(chains, _summarize_feature_chains, max_sweeps)
    matching = FeatureMatching(ibp, states)
    has_enough_draws = traces["noise"].shape[1] >= MIN_DRAWS
    problems = [DISAGREEMENT_MESSAGE] if has_enough_draws and not matching.chains_agree else []
    if near_best_count == 1:
        problems.append(SINGLE_START_MESSAGE)
    diagnostics = replace(diagnostics, problems=(*problems, *diagnostics.problems))
    values, probabilities, presence = matching.compute_means(data.row_count)
    # With few columns, unrelated transient features can match, and then no row is assigned.
    is_reported = probabilities.max(1) > 0.5
    is_reported &= (presence > MIN_RARE_PRESENCE) | (
        probabilities.sum(1) >= min(RARE_FEATURE_ROWS, data.row_count / 50)
    )
    return FeatureEstimate(
        values[is_reported], probabilities[is_reported], presence[is_reported], traces, diagnostics
    )


def _summarize_feature_chains(chains: Chains) -> MCMCResult:
    raw_traces = chains.get_traces()
    # The driver counts active components, which include the offset.
    traces = {"num_features": raw_traces["num_clusters"].astype(int) - 1}
    traces |= {name: raw_traces[name].copy() for name in ("alpha", "noise", "feature_scale")}
    traces["log_likelihood"] = raw_traces["log_likelihood"] + chains.data.scaling.log_constant
    diagnostics = check_convergence(traces, None, chains.warmup, chains.sweep - chains.warmup)
    return MCMCResult(chains.store.states(), traces, diagnostics)


def build_feature_posterior(
    method: str, estimate: FeatureEstimate, data: Dataset, table: Table, learn_offset: bool
) -> FeaturePosterior:
    """Orient and sort the features, and convert them to the units of the data."""
    values, probabilities, presence, traces, diagnostics, elbo = estimate
    scaling, scale = data.scaling, data.scaling.scale[0]
    offset = table.values[0].astype(float)
    offset[scaling.column_indices] = scaling.center
    if learn_offset:
        mean = table.values.mean(0, dtype=float)[scaling.column_indices]
        offset_variance = np.mean(traces["noise"] ** 2) * (len(values) + 1) / data.row_count
        flips = select_complements(values, probabilities.mean(1), mean / scale, offset_variance)[
            :, None
        ]
        values, probabilities = (
            np.where(flips, -values, values),
            np.where(flips, 1 - probabilities, probabilities),
        )
        offset[scaling.column_indices] = mean - scale * probabilities.mean(1) @ values
    order = np.argsort(-probabilities.sum(1), kind="stable")
    return FeaturePosterior(
        method,
        expand_columns(scale * values[order], scaling),
        offset,
        np.ascontiguousarray(data.to_user_order(probabilities[order]).T),
        presence[order],
        traces | {name: scale * traces[name] for name in ("noise", "feature_scale")},
        diagnostics,
        None if elbo is None else elbo + scaling.log_constant,
        scaling,
        table.has_column_names,
    )
