"""The exact posterior of a few rows, summed over all partitions. It shares no code with dpjax."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy import special, stats

NEAL = np.array([-1.48, -1.40, -1.16, -1.08, -1.02, 0.14, 0.51, 0.53, 0.78])
PLANE = np.array([[-1.2, 0.3], [-0.9, 0.1], [-1.0, 0.9], [0.2, -0.4], [0.6, -0.1], [1.9, 1.4]])
TIED = np.array([[0, 1], [0, 1], [1, 1], [1, 2], [3, 4], [4, 4]], float)
KAPPAS = 10.0 ** -np.arange(1, 15)
KAPPA_PRIOR = special.softmax(-np.log(4) * np.arange(14))


class ExactPosterior(NamedTuple):
    num_clusters: np.ndarray  # P(K = 1 … n)
    coclustering: np.ndarray
    alpha: float
    log_evidence: float
    means: dict | None = None  # of the prior's learned quantities, by their traces' names


class PitmanYorPrior(NamedTuple):
    """Pitman–Yor. Each is a number, or the two parameters of its Gamma or Beta prior."""

    alpha: object
    discount: object

    def compute_grid_terms(self, n):
        """On a grid: the log mass, log V(n, t) for t = 0 … n, the discount, and what is traced."""
        alpha, for_alpha = _build_alpha_grid(self.alpha)
        discount, for_discount = np.array([self.discount], float), np.zeros(1)
        if isinstance(self.discount, tuple):
            nodes, weights = np.polynomial.legendre.leggauss(20)
            discount = (nodes + 1) / 2
            for_discount = np.log(weights / 2) + stats.beta.logpdf(discount, *self.discount)
        alpha, discount = (a.ravel() for a in np.meshgrid(alpha, discount, indexing="ij"))
        log_new_cluster_terms = np.log(alpha + np.arange(1, n)[:, None] * discount).cumsum(0)
        log_v = np.vstack([np.zeros((2, len(alpha))), log_new_cluster_terms])
        log_v -= np.log(special.poch(alpha + 1, n - 1))
        log_mass = np.add.outer(for_alpha, for_discount).ravel()
        return log_mass, log_v, discount, {"alpha": alpha, "discount": discount}


class FinitePrior(NamedTuple):
    """Dirichlet(alpha / components)."""

    components: int
    alpha: object

    def compute_grid_terms(self, n):
        alpha, log_mass = _build_alpha_grid(self.alpha)
        concentration = alpha / self.components
        return (
            log_mass,
            _compute_finite_log_v(n, self.components, concentration),
            -concentration,
            {"alpha": alpha},
        )


class UnknownFinitePrior(NamedTuple):
    """Dirichlet(alpha) over K components, where P(K = k) ∝ probabilities[k - 1]."""

    probabilities: tuple
    alpha: float

    def compute_grid_terms(self, n):
        counts = np.flatnonzero(self.probabilities) + 1
        log_mass, concentration = (
            np.log(np.array(self.probabilities)[counts - 1]),
            np.full(len(counts), self.alpha),
        )
        log_mass -= special.logsumexp(log_mass)
        return (
            log_mass,
            _compute_finite_log_v(n, counts, concentration),
            -concentration,
            {"num_components": counts},
        )


def _build_alpha_grid(alpha):
    return (
        build_gamma_grid(*alpha, 80)
        if isinstance(alpha, tuple)
        else (np.array([alpha]), np.zeros(1))
    )


def _compute_finite_log_v(n, components, concentration):
    """K! / (K - t)! labelings, each of probability Π (γ)_{n_k} / (K γ)_n."""
    t = np.arange(n + 1)[:, None]
    with np.errstate(divide="ignore"):
        return np.log(
            special.perm(components, t)
            * concentration**t
            / special.poch(components * concentration, n)
        )


def enumerate_partitions(n):
    partitions = [[0]]
    for _ in range(n - 1):
        partitions = [[*labels, k] for labels in partitions for k in range(max(labels) + 2)]
    return np.array(partitions)


def enumerate_posterior(x, log_marginal, alpha, log_hyperprior=0.0):
    """``log_marginal(rows)`` may give an array over a grid with weights ``log_hyperprior``.
    ``alpha`` is a number or (shape, rate), or one of the priors above."""
    x = x.reshape(len(x), -1)
    n, labels = len(x), enumerate_partitions(len(x))
    bits = 1 << np.arange(n)
    subsets = [x[(code & bits) > 0] for code in range(1, 2**n)]
    terms = np.array([np.ravel(log_marginal(rows)) for rows in subsets])
    terms = np.vstack([np.zeros_like(terms[0]), terms])
    codes = np.stack([(labels == k) @ bits for k in range(n)], axis=1)
    weights = np.ravel(log_hyperprior)
    log_p = special.logsumexp(sum(terms[block] for block in codes.T) + weights, axis=1)

    prior = alpha if hasattr(alpha, "compute_grid_terms") else PitmanYorPrior(alpha, 0.0)
    log_mass, log_v, discount, traced = prior.compute_grid_terms(n)
    clusters, sizes = labels.max(1) + 1, np.sort((labels[..., None] == np.arange(n)).sum(1), 1)
    shapes, shape = np.unique(sizes, axis=0, return_inverse=True)
    joined = np.log(special.poch(1 - discount, np.maximum(shapes - 1, 0)[..., None])).sum(1)
    joint = log_p[:, None] + log_mass + log_v[clusters] + joined[shape.ravel()]
    p, over_grid = (special.softmax(joint).sum(axis) for axis in (1, 0))
    means = {name: over_grid @ values for name, values in traced.items() if np.ptp(values)}
    return ExactPosterior(
        np.bincount(clusters, p)[1:],
        np.einsum("p,pij->ij", p, labels[:, :, None] == labels[:, None, :]),
        means.get("alpha", prior.alpha),
        special.logsumexp(joint),
        means,
    )


def build_gamma_grid(shape, rate, points):
    """Nodes and log weights of the trapezoid rule in log x."""
    log_x, step = np.linspace(-12, 4, points, retstep=True)
    x = np.exp(log_x) * shape / rate
    return x, stats.gamma.logpdf(x, shape, scale=1 / rate) + np.log(x * step)


def create_gaussian_marginal(mean, kappa, df, scale, rounding=0.0):
    """Rows (..., n, d), ``kappa`` (...) and ``scale`` (..., d, d) broadcast; ``rounding`` is a
    variance (d,)."""

    def log_marginal(rows):
        (n, d), center = rows.shape[-2:], rows.mean(-2, keepdims=True)
        centered, offset = rows - center, center - mean
        pull = np.asarray(kappa * n / (kappa + n))[..., None, None] * (offset.mT @ offset)
        updated = scale + centered.mT @ centered + pull + n * rounding * np.eye(d)
        return (
            special.multigammaln((df + n) / 2, d)
            - special.multigammaln(df / 2, d)
            + d / 2 * (np.log(kappa / (kappa + n)) - n * np.log(np.pi))
            + df / 2 * np.linalg.slogdet(scale)[1]
            - (df + n) / 2 * np.linalg.slogdet(updated)[1]
        )

    return log_marginal


def integrate_missing_values(log_marginal, nodes=40):
    """Integrates the missing values out, by Gauss–Legendre quadrature in arctan x."""
    angle, weight = np.polynomial.legendre.leggauss(nodes)
    values = np.tan(angle * np.pi / 2)
    log_weight = np.log(weight * np.pi / 2 * (1 + values**2))

    def compute_integral(rows):
        rows = rows[~np.isnan(rows).all(1)]
        if not len(rows):
            return 0.0
        index = np.array(list(itertools.product(range(nodes), repeat=np.isnan(rows).sum())), int)
        filled = np.repeat(rows[None], len(index), 0)
        filled[:, np.isnan(rows)] = values[index]
        return special.logsumexp(log_marginal(filled).T + log_weight[index].sum(1), axis=-1).T

    return compute_integral


def combine_column_marginals(*marginals):
    """Independent columns, each a function of its observed values (n,)."""

    def log_marginal(rows):
        columns = [column[~np.isnan(column)] for column in rows.T]
        return sum(m(values) for m, values in zip(marginals, columns, strict=True) if len(values))

    return log_marginal


def create_diagonal_marginal(mean, kappa, df, scales):
    def create_column_marginal(scale):
        return lambda values: create_gaussian_marginal(mean, kappa, df, np.array([[scale]]))(
            values[:, None]
        )

    return combine_column_marginals(*map(create_column_marginal, scales))


def create_location_marginal(covariance, mean, mean_covariance):
    def log_marginal(rows):
        n, is_observed = len(rows), ~np.isnan(rows).ravel()
        joint = np.kron(np.eye(n), covariance) + np.kron(np.ones((n, n)), mean_covariance)
        values = (rows - mean).ravel()[is_observed]
        return is_observed.any() and stats.multivariate_normal.logpdf(
            values, cov=joint[is_observed][:, is_observed]
        )

    return log_marginal


def create_categorical_marginal(concentration):
    """Values 0, 1, … under a Dirichlet prior, as a product of Pólya's urn's probabilities."""

    def log_marginal(values):
        counts, total = np.array(concentration, float), 0.0
        for value in values.astype(int):
            total += np.log(counts[value] / counts.sum())
            counts[value] += 1
        return total

    return log_marginal


def create_poisson_marginal(shape, rate):
    def log_marginal(values):
        rates = rate + np.arange(len(values))
        return stats.nbinom.logpmf(
            values, shape + values.cumsum() - values, rates / (rates + 1)
        ).sum()

    return log_marginal


def create_multinomial_marginal(concentration, nodes=60):
    """Three columns, multinomial over the observed values. By quadrature on the simplex."""
    u, weight = np.polynomial.legendre.leggauss(nodes)
    # Squared sines crowd the nodes to the edges, where the integrand is least smooth.
    u, weight = np.sin((u + 1) * np.pi / 4) ** 2, weight * np.pi / 4 * np.cos(u * np.pi / 2)
    u, v = (axis.ravel() for axis in np.meshgrid(u, u, indexing="ij"))
    p = np.column_stack([u, (1 - u) * v, (1 - u) * (1 - v)])
    log_mass = np.log(np.outer(weight, weight).ravel() * (1 - u))
    log_mass += stats.dirichlet.logpdf(p.T, concentration)

    def log_likelihood(row):
        values, probabilities = row[~np.isnan(row)], p[:, ~np.isnan(row)]
        log_coefficient = special.gammaln(values.sum() + 1) - special.gammaln(values + 1).sum()
        return (
            len(values)
            and log_coefficient
            + np.log(probabilities / probabilities.sum(1, keepdims=True)) @ values
        )

    return lambda rows: special.logsumexp(log_mass + sum(map(log_likelihood, rows)))


def create_uniform_marginal(minimum, power):
    """x ~ Uniform(0, θ) and θ ~ Pareto(least, power)."""

    def log_marginal(values):
        after = power + len(values)
        return np.log(power / after * minimum**power) - after * np.log(max(minimum, values.max()))

    return log_marginal


def create_student_marginal(df, spread):
    """x ~ t(df, loc, scale), loc ~ N(0, spread²) and log scale ~ N(-1, 0.5²), on a grid."""
    z, step = np.linspace(-6, 6, 301, retstep=True)
    log_mass = np.add.outer(*[stats.norm.logpdf(z) + np.log(step)] * 2)
    distribution = stats.t(df, spread * z[:, None], np.exp(z / 2 - 1))
    density = functools.cache(distribution.logpdf)
    return lambda values: special.logsumexp(log_mass + sum(map(density, values)))


def enumerate_default_gaussian(x, step, alpha):
    """The default family as docs/concepts/models.md states it, for two columns."""
    low, center, high = np.nanquantile(x, [0.25, 0.5, 0.75], axis=0)
    spread = (high - low) / 1.349
    psi, log_mass = build_gamma_grid(1, 1, points=28)
    scale = np.zeros((28, 28, 1, 2, 2))
    scale[..., 0, 0] = psi[:, None, None] * spread[0] ** 2
    scale[..., 1, 1] = psi[None, :, None] * spread[1] ** 2
    given_kappa = create_gaussian_marginal(center, KAPPAS, 4, scale, step**2 / 12)

    def marginal(rows):
        return special.logsumexp(given_kappa(rows[:, None, None, None]), b=KAPPA_PRIOR, axis=-1)

    return enumerate_posterior(
        x, integrate_missing_values(marginal), alpha, log_mass[:, None] + log_mass
    )


def enumerate_default_location(y, alpha):
    """``GaussianLocation()`` as docs/concepts/models.md states it, for one column without ties."""
    center = np.median(y)
    between = np.mean((y - center) ** 2)
    precisions, log_mass = build_gamma_grid(1, 0.01, points=40)
    marginals = [create_location_marginal(between / value, center, between) for value in precisions]
    return enumerate_posterior(y, lambda rows: [m(rows) for m in marginals], alpha, log_mass)
