"""Small models whose posterior is enumerated, and the comparison of draws with it."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
import scipy.sparse
from numpy.typing import ArrayLike

import dpjax
from benchmarks.reference import enumeration as oracle
from benchmarks.reference.enumeration import NEAL, PLANE, TIED, enumerate_posterior
from dpjax.families import (
    Bernoulli,
    Categorical,
    Columns,
    Custom,
    DiagonalGaussian,
    Gaussian,
    GaussianLocation,
    Multinomial,
    Poisson,
)

# Chains are independent, so a mean's error is Student-t over them. Beyond 4.5 standard errors
# lies about 1e-5 of the mass; a test makes some 40 comparisons.
Z_LIMIT = 4.5
SMALL_DATA_SAMPLER = dpjax.Slice(split_merge_every=0, sequential_moves=2, reassignments=2)
SAMPLERS = {
    "slice": dpjax.Slice(),
    "collapsed": dpjax.Collapsed(),
    "walker": dpjax.Walker(),
    "kgw": dpjax.KGW(),
    "kgw geometric": dpjax.KGW("geometric"),
}


class Case(NamedTuple):
    x: np.ndarray
    family: Any
    alpha: Any
    solve: Callable[[Any], oracle.ExactPosterior]

    @property
    def options(self):
        return {"family": self.family, "prior": _convert_prior(self.alpha)}


def _convert_prior(stated):
    def convert_parameter(value, hyperprior_type=dpjax.Gamma):
        return hyperprior_type(*value) if isinstance(value, tuple) else value

    match stated:
        case oracle.PitmanYorPrior(alpha, discount):
            return dpjax.PitmanYor(
                convert_parameter(alpha), convert_parameter(discount, dpjax.Beta)
            )
        case oracle.FinitePrior(components, alpha):
            return dpjax.FiniteMixture(components, convert_parameter(alpha))
        case oracle.UnknownFinitePrior(probabilities, alpha):
            return dpjax.MixtureOfFiniteMixtures(probabilities, alpha)
    return dpjax.DirichletProcess(convert_parameter(stated))


def create_case(x, family, alpha, marginal):
    return Case(x, family, alpha, lambda alpha: enumerate_posterior(x, marginal, alpha))


_SCALE, _WITHIN = np.array([[0.5, 0.2], [0.2, 0.3]]), np.array([[0.2, -0.05], [-0.05, 0.1]])
_LOCATION = GaussianLocation(0.01, 0, 1), oracle.create_location_marginal(0.01, 0, 1)
CASES = {
    "location": create_case(NEAL, _LOCATION[0], 1.0, _LOCATION[1]),
    "location, learned alpha": create_case(NEAL, _LOCATION[0], (2, 4), _LOCATION[1]),
    "gaussian": create_case(
        NEAL,
        Gaussian(0, 0.1, 4, 0.2),
        1.0,
        oracle.create_gaussian_marginal(0, 0.1, 4, np.array([[0.2]])),
    ),
    "plane, learned alpha": create_case(
        PLANE,
        Gaussian([0.1, 0.2], 0.3, 3.5, _SCALE),
        (2, 2),
        oracle.create_gaussian_marginal([0.1, 0.2], 0.3, 3.5, _SCALE),
    ),
    "three columns": create_case(
        np.column_stack([PLANE, PLANE[::-1, 0]]),
        Gaussian(0, 0.2, 5, 1.5),
        0.7,
        oracle.create_gaussian_marginal(0, 0.2, 5, 1.5 * np.eye(3)),
    ),
    "diagonal": create_case(
        PLANE,
        DiagonalGaussian(0, 0.2, 3, [0.4, 0.2]),
        1.0,
        oracle.create_diagonal_marginal(0, 0.2, 3, [0.4, 0.2]),
    ),
    "plane location": create_case(
        PLANE,
        GaussianLocation(_WITHIN, 0.1, 3 * _SCALE),
        1.0,
        oracle.create_location_marginal(_WITHIN, 0.1, 3 * _SCALE),
    ),
    "default, with ties": Case(
        TIED, Gaussian(), 1.0, lambda alpha: oracle.enumerate_default_gaussian(TIED, 1.0, alpha)
    ),
    "default location": Case(
        NEAL[2:],
        GaussianLocation(),
        1.0,
        lambda alpha: oracle.enumerate_default_location(NEAL[2:], alpha),
    ),
}


class Part(NamedTuple):
    """A family on six rows, and the values to hide. Each says little, so that a product of them
    still leaves the partition in doubt."""

    x: ArrayLike
    family: Any
    marginal: Callable[[np.ndarray], float]
    missing_indices: list[Any]

    def get_values(self, has_missing):
        x = np.array(self.x, float).reshape(6, -1)
        for index in self.missing_indices if has_missing else []:
            x[index] = np.nan
        return x


def _create_normal(z, variance):
    return dist.Normal(z * (variance / 0.5) ** 0.5, variance**0.5)


_CUBE, _CUBE_SCALE = np.column_stack([PLANE, PLANE[::-1, 0]]), 2 * np.eye(3) + 1.5
_PLANE_MISSING = [(0, 1), (3, 0), 4]
_DIAGONAL = oracle.create_diagonal_marginal(0, 0.5, 5, [2.0, 1.0])
_PLANE_LOCATION = oracle.create_location_marginal(6 * _WITHIN, 0.1, 2 * _SCALE)
PARTS = {
    "Gaussian": Part(
        _CUBE,
        Gaussian(0.1, 0.8, 6, _CUBE_SCALE),
        oracle.integrate_missing_values(
            oracle.create_gaussian_marginal(0.1, 0.8, 6, _CUBE_SCALE), 28
        ),
        [(1, 0), (1, 2), (3, 1), 4],
    ),
    "DiagonalGaussian": Part(PLANE, DiagonalGaussian(0, 0.5, 5, [2, 1]), _DIAGONAL, _PLANE_MISSING),
    "GaussianLocation": Part(
        PLANE, GaussianLocation(6 * _WITHIN, 0.1, 2 * _SCALE), _PLANE_LOCATION, _PLANE_MISSING
    ),
    "Bernoulli": Part(
        [[1, 0], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1]],
        Bernoulli(dpjax.Beta(0.5, 1.2)),
        oracle.combine_column_marginals(*[oracle.create_categorical_marginal([1.2, 0.5])] * 2),
        [(1, 0), (5, 1), 2],
    ),
    "Categorical": Part(
        [[0, 1], [0, 1], [1, 0], [2, 1], [2, 0], [0, 0]],
        Categorical(0.6),
        oracle.combine_column_marginals(
            oracle.create_categorical_marginal([0.6] * 3),
            oracle.create_categorical_marginal([0.6] * 2),
        ),
        [(0, 0), (4, 1)],
    ),
    "Poisson": Part(
        [[0, 3], [1, 5], [0, 2], [4, 2], [3, 0], [1, 1]],
        Poisson(dpjax.Gamma(2, 0.8)),
        oracle.combine_column_marginals(*[oracle.create_poisson_marginal(2, 0.8)] * 2),
        [(2, 1), (3, 0), 5],
    ),
    "Multinomial": Part(
        [[3, 0, 1], [2, 1, 0], [0, 0, 0], [0, 3, 1], [1, 2, 2], [0, 0, 2]],
        Multinomial([1.5, 2, 1]),
        oracle.create_multinomial_marginal([1.5, 2, 1]),
        [(0, 2), (4, 0), (5, 0), (5, 1), 2],
    ),
    "DiagonalGaussian as Custom": Part(
        PLANE,
        Custom(
            _create_normal,
            z=dist.Normal(0, 1),
            variance=dist.InverseGamma(2.5, np.array([1.0, 0.5])),
        ),
        _DIAGONAL,
        _PLANE_MISSING,
    ),
    "GaussianLocation as Custom": Part(
        PLANE,
        Custom(
            dist.MultivariateNormal,
            loc=dist.MultivariateNormal(np.full(2, 0.1), 2 * _SCALE),
            covariance_matrix=6 * _WITHIN,
        ),
        _PLANE_LOCATION,
        [4],
    ),
    "Student-t": Part(
        PLANE[:, 0],
        Custom(dist.StudentT, df=3.0, loc=dist.Normal(0, 1), scale=dist.LogNormal(-1, 0.5)),
        oracle.combine_column_marginals(oracle.create_student_marginal(3, 1)),
        [1],
    ),
    "Uniform": Part(
        [0.2, 0.4, 0.3, 1.1, 2.5, 0.9],
        Custom(dist.Uniform, low=0.0, high=dist.Pareto(0.25, 1.5)),
        oracle.combine_column_marginals(oracle.create_uniform_marginal(0.25, 1.5)),
        [2],
    ),
}
CONJUGATE = [name for name, part in PARTS.items() if not isinstance(part.family, Custom)]


def _create_product_case(names, has_missing):
    parts = [PARTS[name] for name in names]
    blocks = [part.get_values(has_missing) for part in parts]
    x = np.column_stack(blocks)
    column_blocks = np.split(np.arange(x.shape[1]), np.cumsum([b.shape[1] for b in blocks])[:-1])
    # The families' columns interleave, as they do in a table.
    order = np.random.default_rng(0).permutation(x.shape[1])
    pairs = [(order[index], part) for index, part in zip(column_blocks, parts, strict=True)]
    return create_case(
        x[:, order.argsort()],
        Columns({tuple(columns): part.family for columns, part in pairs}),
        1.0,
        lambda rows: sum(part.marginal(rows[:, columns]) for columns, part in pairs),
    )


for _suffix, _has_missing in [("", False), (", missing values", True)]:
    for _name, _part in PARTS.items():
        CASES[_name + _suffix] = create_case(
            _part.get_values(_has_missing), _part.family, 1.0, _part.marginal
        )
    CASES["all conjugate" + _suffix] = _create_product_case(CONJUGATE, _has_missing)
CASES["discrete and Gaussian, missing values"] = _create_product_case(
    ["Gaussian", "Bernoulli", "Categorical"], True
)
CASES["discrete"] = _create_product_case(CONJUGATE[3:], False)
CASES["Custom beside others, missing values"] = _create_product_case(
    ["DiagonalGaussian as Custom", "Poisson"], True
)
CASES["Custom of each kind, missing values"] = _create_product_case(
    ["Uniform", "GaussianLocation as Custom", "GaussianLocation"], True
)
CASES["Multinomial, sparse"] = CASES["Multinomial"]._replace(
    x=scipy.sparse.csr_array(CASES["Multinomial"].x)
)
_TIED_MISSING = np.where(np.arange(12).reshape(6, 2) == 4, np.nan, TIED)
CASES["default, with ties and a missing value"] = Case(
    _TIED_MISSING,
    Gaussian(),
    1.0,
    lambda a: oracle.enumerate_default_gaussian(_TIED_MISSING, 1.0, a),
)

# Other priors than the Dirichlet process, which not every sampler takes.
PRIOR_CASES = {
    name: CASES[base]._replace(alpha=prior)
    for name, base, prior in [
        ("discount 0.3", "location", oracle.PitmanYorPrior(1.0, 0.3)),
        ("discount 0.7", "location", oracle.PitmanYorPrior(1.0, 0.7)),
        ("discount 0.8, negative alpha", "location", oracle.PitmanYorPrior(-0.5, 0.8)),
        ("learned discount", "location", oracle.PitmanYorPrior(1.0, (2, 2))),
        ("learned alpha and discount", "gaussian", oracle.PitmanYorPrior((2, 2), (1, 3))),
        ("discount, default family", "default, with ties", oracle.PitmanYorPrior(0.5, 0.5)),
        ("discount, Custom", "Student-t, missing values", oracle.PitmanYorPrior(0.5, 0.5)),
        ("three components", "gaussian", oracle.FinitePrior(3, 2.0)),
        ("many components", "gaussian", oracle.FinitePrior(100, 1.0)),
        ("four components, learned alpha", "gaussian", oracle.FinitePrior(4, (2, 1))),
        ("unknown K", "gaussian", oracle.UnknownFinitePrior(tuple(0.9 ** np.arange(1000)), 1.0)),
        ("K of 2, 4 or 5", "gaussian", oracle.UnknownFinitePrior((0, 3, 0, 2, 1), 0.5)),
    ]
}
ALL_CASES = CASES | PRIOR_CASES


@cache
def get_exact_posterior(name):
    return ALL_CASES[name].solve(ALL_CASES[name].alpha)


def compute_worst_error(name, partitions, alpha=None, traces=None):
    """The largest error, in standard errors, of P(K = k), the co-clustering, E[alpha] and the
    means of the prior's other ``traces``.

    ``partitions`` is (chains, draws, n). Events too rare for a normal error are left out.
    """
    reference, n = get_exact_posterior(name), partitions.shape[-1]
    clusters = 1 + (np.diff(np.sort(partitions, -1), axis=-1) != 0).sum(-1)
    i, j = np.triu_indices(n, 1)
    events = [clusters[..., None] == np.arange(1, n + 1), partitions[..., i] == partitions[..., j]]
    observed = np.concatenate(events, -1).mean(1)
    expected = np.concatenate([reference.num_clusters, reference.coclustering[i, j]])
    common = (expected > 0.02) & (expected < 0.98)
    observed, expected = observed[:, common], expected[common]
    observed = np.column_stack([observed, clusters.mean(1)])
    expected = np.append(expected, reference.num_clusters @ np.arange(1, n + 1))
    for key, trace in (traces or {"alpha": alpha}).items():
        if trace is not None and key in reference.means:
            observed = np.column_stack([observed, trace.mean(1)])
            expected = np.append(expected, reference.means[key])
    return np.max(
        abs(observed.mean(0) - expected) / observed.std(0, ddof=1) * np.sqrt(len(observed))
    )


def measure_sampler_error(name, method, chains=128, draws=500, **options):
    case = ALL_CASES[name]
    start = np.zeros(case.x.shape[0])
    post = dpjax.fit(
        case.x,
        method=method,
        chains=chains,
        warmup=300,
        draws=draws,
        init=start,
        **case.options,
        **options,
    )
    return compute_worst_error(name, post.draws.partitions, traces=post.traces)
