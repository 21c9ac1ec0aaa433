"""Pitman–Yor and finite mixtures: ELBO terms, argument validation and fitted results."""

import json
from math import factorial

import numpy as np
import pytest
import scipy.sparse
from scipy import integrate, special, stats
from sklearn.metrics import adjusted_rand_score

import dpjax
from benchmarks.reference import enumeration
from benchmarks.reference.enumeration import NEAL
from benchmarks.reference.known_cases import PRIOR_CASES, Z_LIMIT
from dpjax import Beta, FiniteMixture, Gamma, MixtureOfFiniteMixtures, PitmanYor
from dpjax.diagnostics.statistics import compute_convergence_statistics
from dpjax.inference.mcmc import chains

COUNTS = np.array([5.0, 3.0, 1.0])
ACTIVE = np.ones(3, bool)


def simulate_separated_clusters(row_count):
    truth = np.arange(row_count) % 3
    return np.random.default_rng(0).normal(size=(row_count, 2)) + 8 * np.eye(3)[truth, :2], truth


def compute_prior_elbo(prior, iterations=200):
    """Return the prior's ELBO terms for hard labels with ``COUNTS``, and the fitted alpha."""
    weights = prior.bind()
    alpha = np.asarray(weights.get_initial_alpha())
    for _ in range(iterations):
        alpha, penalty = weights.fit_alpha(alpha, COUNTS, ACTIVE)
    log_label_prior = weights.compute_log_label_prior(alpha, COUNTS).sum()
    return log_label_prior + penalty @ [1, 3, COUNTS.sum()], alpha


def compute_finite_label_probability(components, concentration):
    return special.poch(concentration, COUNTS).prod() / special.poch(
        components * concentration, COUNTS.sum()
    )


def compute_pitman_yor_label_probability(alpha, discount):
    a, b = 1 - discount, alpha + discount * np.arange(1, 4)
    return (special.beta(a + COUNTS, b + np.array([4, 1, 0])) / special.beta(a, b)).prod()


@pytest.mark.parametrize(
    ("prior", "probability"),
    [
        (FiniteMixture(3, 2.0), compute_finite_label_probability(3, 2 / 3)),
        (FiniteMixture(50, 2.0), compute_finite_label_probability(50, 2 / 50)),
        (PitmanYor(-0.2, 0.6), compute_pitman_yor_label_probability(-0.2, 0.6)),
        (
            MixtureOfFiniteMixtures([1, 1, 1, 0, 2], 0.5),
            compute_finite_label_probability(3, 0.5) / 5
            + 2 * compute_finite_label_probability(5, 0.5) / 5,
        ),
    ],
)
def test_elbo_of_hard_labels_equals_their_log_probability(prior, probability):
    assert compute_prior_elbo(prior, 1)[0] == pytest.approx(np.log(probability))


@pytest.mark.parametrize(
    ("prior", "hyperprior", "compute_probability"),
    [
        (
            FiniteMixture(3, Gamma(8, 4)),
            stats.gamma(8, 0, 1 / 4),
            lambda a: compute_finite_label_probability(3, a / 3),
        ),
        (
            FiniteMixture(5, Gamma(8, 4)),
            stats.gamma(8, 0, 1 / 4),
            lambda a: compute_finite_label_probability(5, a / 5),
        ),
        (
            PitmanYor(Gamma(8, 4), 0.4),
            stats.gamma(8, 0, 1 / 4),
            lambda a: compute_pitman_yor_label_probability(a, 0.4),
        ),
        (
            PitmanYor(0.0, Beta(9, 12)),
            stats.beta(9, 12),
            lambda d: compute_pitman_yor_label_probability(0, d),
        ),
    ],
)
def test_elbo_with_a_hyperprior_is_a_close_lower_bound(prior, hyperprior, compute_probability):
    truth = np.log(
        integrate.quad(
            lambda u: compute_probability(hyperprior.ppf(u)), 0, 1, epsabs=0, epsrel=1e-5
        )[0]
    )
    # Mean field loses the dependence of three sticks on a parameter that they say little about.
    assert truth - 0.3 < compute_prior_elbo(prior)[0] < truth


def test_the_variational_remainder_follows_the_posterior_of_the_components():
    probabilities = [
        compute_finite_label_probability(k, 1.0) * factorial(k) / factorial(k - 3)
        for k in (3, 4, 5)
    ]
    mean = compute_prior_elbo(MixtureOfFiniteMixtures([1] * 5), 1)[1]
    assert mean == pytest.approx(np.average([3, 4, 5], weights=probabilities))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FiniteMixture(0), "components"),
        (lambda: FiniteMixture(2.5), "components"),
        (lambda: FiniteMixture(2, 0), "alpha"),
        (lambda: PitmanYor(1, 1), "discount"),
        (lambda: PitmanYor(1, Gamma(1, 1)), "discount"),
        (lambda: PitmanYor(-0.5, 0.5), "alpha"),
        (lambda: PitmanYor(0, 0), "alpha"),
        (lambda: PitmanYor(-0.1, Beta(1, 1)), "alpha"),
        (lambda: MixtureOfFiniteMixtures(5), "FiniteMixture"),
        (lambda: MixtureOfFiniteMixtures([0, 0]), "not all zero"),
        (lambda: MixtureOfFiniteMixtures([1, -1]), "negative"),
        (lambda: MixtureOfFiniteMixtures("many"), "must list"),
        (lambda: dpjax.Collapsed(scans=0), "scans"),
        (lambda: dpjax.fit(NEAL, prior=PitmanYor(), method="walker"), "'slice', .*'vi'"),
        (lambda: dpjax.fit(NEAL, prior=FiniteMixture(2), method="kgw"), "'collapsed'"),
        (lambda: dpjax.fit(NEAL, prior=FiniteMixture(2), init=np.arange(9) % 3), "at most 2"),
        (lambda: dpjax.fit(scipy.sparse.csr_array(np.eye(3)), method="collapsed"), "sparse"),
    ],
)
def test_invalid_priors_and_combinations_raise_input_error(call, message):
    with pytest.raises(dpjax.InputError, match=message):
        call()


@pytest.mark.long
@pytest.mark.parametrize("name", ["three components", "learned alpha and discount", "unknown K"])
def test_the_predictive_density_is_a_ratio_of_evidences(name):
    case, new = PRIOR_CASES[name], np.array([-1.2, 3.0])
    marginal, rows = enumeration.create_gaussian_marginal(0, 0.1, 4, np.array([[0.2]])), NEAL[2:8]
    before, *after = (
        enumeration.enumerate_posterior(np.append(rows, more), marginal, case.alpha).log_evidence
        for more in ([], *new)
    )
    options = {"method": "collapsed", "chains": 8, "warmup": 50, "draws": 125, "init": np.zeros(6)}
    densities = np.exp(
        [dpjax.fit(rows, seed=s, **options, **case.options).log_density(new) for s in range(24)]
    )
    error = densities.std(0, ddof=1) / np.sqrt(len(densities))
    assert (abs(densities.mean(0) - np.exp(np.array(after) - before)) < Z_LIMIT * error).all()


@pytest.mark.long
@pytest.mark.parametrize("method", ["slice", "collapsed", "vi"])
@pytest.mark.parametrize(
    "prior", [FiniteMixture(3), PitmanYor(1.0, Beta(1, 4)), MixtureOfFiniteMixtures()]
)
def test_results_predict_print_and_save(prior, method, tmp_path):
    x, truth = simulate_separated_clusters(300)
    post = dpjax.fit(x, prior=prior, method=method, chains=1, draws=100)
    assert adjusted_rand_score(truth, post.labels) > 0.95
    draws, summary = post.draws, json.loads(json.dumps(post.summary()))
    np.testing.assert_allclose(draws.weights.sum(-1) + draws.remainder, 1)
    if isinstance(prior, FiniteMixture):
        assert post.num_clusters.max() == 3 and not draws.remainder.any()
        assert not post.predict_proba(x + 100)[:, -1].any()
    elif isinstance(prior, PitmanYor):
        assert 0 < summary["discount"] < 0.2 and (post.predict(x + 100) == -1).all()
    else:
        assert (post.num_components >= post.num_clusters).all()
        assert summary["num_components"]["probabilities"]["3"] > 0.5
        assert "All components" in str(post)
    post.save(tmp_path / "post.nc")
    loaded = dpjax.load(tmp_path / "post.nc")
    assert str(loaded) == str(post)
    np.testing.assert_allclose(loaded.log_density(x), post.log_density(x))


@pytest.mark.long
@pytest.mark.parametrize("method", ["slice", "vi"])
def test_too_few_components_are_not_exceeded(method):
    x, _ = simulate_separated_clusters(300)
    post = dpjax.fit(x, prior=FiniteMixture(2), method=method, chains=1, draws=100)
    assert (post.num_clusters == 2).all()


def compute_no_extra_cluster_bound(post, x, truth, alpha, discount):
    """Bound P(K = 3) by the partitions that also have j rows alone, summed over j.

    Relative to the true partition they have the weight Π_{t<j} (α + σ (3 + t)) rʲ / j!, where r is
    the mean over the rows of p(x_i) / p(x_i | the other rows).
    """
    representation = post._representation
    family, hyper = representation.model.family, representation.hyper.mean(0)
    row_stats = family.compute_sufficient_statistics(representation.data.scaling.standardize(x)).T
    own_stats = (np.eye(3)[truth].T @ row_stats)[truth]
    alone, others, together = (
        family.compute_log_marginal(hyper, stats)
        for stats in (row_stats, own_stats - row_stats, own_stats)
    )
    ratio = (np.exp(alone + others - together) / own_stats[:, 0]).sum()
    return (1 - discount * ratio) ** (alpha / discount + 3)


@pytest.mark.long
def test_large_discount_needs_a_small_capacity_on_many_rows(monkeypatch):
    """Slices by weight would need some n⁴ sticks."""
    requested_capacities = []
    monkeypatch.setattr(
        chains, "round_up_capacity", lambda n: requested_capacities.append(n) or -(-n // 64) * 64
    )
    x, truth = simulate_separated_clusters(20_000)
    post = dpjax.fit(x, prior=PitmanYor(1.0, 0.8), chains=1, warmup=100, draws=200)
    assert max(requested_capacities, default=0) < 512
    has_no_extra = (post.num_clusters == 3).astype(float)
    bound = compute_no_extra_cluster_bound(post, x, truth, alpha=1.0, discount=0.8)
    ess = compute_convergence_statistics(post.num_clusters).ess_bulk
    assert post.num_clusters.min() >= 3
    assert has_no_extra.mean() < bound + Z_LIMIT * np.sqrt(bound * (1 - bound) / ess) < 1
    assert adjusted_rand_score(truth, post.labels) > 0.95
