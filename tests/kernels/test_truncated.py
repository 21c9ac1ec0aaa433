"""Blocked Gibbs and NUTS against enumeration, and their truncation diagnostics."""

import itertools
import json

import jax
import numpy as np
import pytest
from scipy import special

import dpjax
from benchmarks.reference import enumeration as oracle
from benchmarks.reference.known_cases import ALL_CASES, CASES, Z_LIMIT, compute_worst_error
from dpjax.families import GaussianLocation
from dpjax.families.location import NormalMeans
from dpjax.numerics.random_sources import HostRandomSource
from tests.marks import long_but

PRIORS = ["discount 0.3", "three components", "four components, learned alpha"]
NUTS_CASES = [
    *("location", "location, learned alpha", "plane, learned alpha", "default location"),
    *("default, with ties and a missing value", "discrete", "Multinomial, sparse"),
    "Custom beside others, missing values",
]


def fit_case(name, method, chains=32, draws=300):
    case = ALL_CASES[name]
    initial = np.zeros(case.x.shape[0])
    return dpjax.fit(
        case.x, method=method, chains=chains, warmup=100, draws=draws, init=initial, **case.options
    )


def compute_error(name, post):
    return compute_worst_error(name, post.draws.partitions, post.alpha)


@pytest.mark.parametrize("name", long_but(["plane, learned alpha"], [*CASES, *PRIORS]))
def test_blocked_matches_enumeration(name):
    post = fit_case(name, "blocked", 64, 500)
    assert compute_error(name, post) < Z_LIMIT
    assert post.diagnostics.truncation_bound <= dpjax.Blocked().error


@pytest.mark.long
@pytest.mark.parametrize("name", [*NUTS_CASES, *PRIORS])
def test_nuts_matches_enumeration(name):
    post = fit_case(name, "nuts")
    assert compute_error(name, post) < Z_LIMIT
    # If every trajectory diverged, the Gibbs updates alone would still match.
    assert post.diagnostics.divergences < 0.05 * post.alpha.size
    assert post.method == "nuts" and "divergence" in repr(post)


@pytest.mark.long
def test_enumeration_detects_a_wrong_nuts_target(monkeypatch):
    original = NormalMeans.constrain_atoms

    def constrain_with_wrong_prior(self, hyper, unconstrained):
        atoms, log_prior = original(self, hyper, unconstrained)
        return atoms, log_prior + 3 * unconstrained.sum(-1)

    monkeypatch.setattr(NormalMeans, "constrain_atoms", constrain_with_wrong_prior)
    # A distinct max_depth prevents the reuse of the correct compiled function.
    assert compute_error("location", fit_case("location", dpjax.NUTS(max_depth=6))) > Z_LIMIT


def test_nuts_step_preserves_state_types_with_one_component():
    (model, rows), kernel, key = dpjax.prepare(oracle.PLANE), dpjax.NUTS(), jax.random.key(0)
    initial = jax.eval_shape(lambda: kernel.init(key, model, rows, np.zeros(6), 1))
    next_state = jax.eval_shape(kernel.step, key, initial, model, rows)[0]
    assert jax.tree.map(lambda x: (x.shape, x.dtype), next_state) == jax.tree.map(
        lambda x: (x.shape, x.dtype), initial
    )


@pytest.mark.parametrize(
    "name",
    long_but(
        ["default, with ties"], ["default, with ties", "three columns", "diagonal", "all conjugate"]
    ),
)
def test_unconstrained_coordinates_follow_the_prior(name, float64):
    """Stein's identities under prior draws: E[∂ log p] = 0 and E[u ∂ log p] = -1."""
    family = dpjax.prepare(CASES[name].x, **CASES[name].options)[0].family
    empty = np.zeros((20_000, family.statistic_count))
    hyper = jax.tree.map(lambda leaf: 0.7 * leaf, family.initialize_hyperparameters(empty))
    atoms = family.sample_atoms(HostRandomSource(np.random.default_rng(0)), hyper, empty)
    unconstrained = jax.jit(family.unconstrain_atoms)(atoms)
    restored = jax.jit(family.constrain_atoms)(hyper, unconstrained)[0]
    np.testing.assert_allclose(
        family.compute_natural_parameters(restored),
        family.compute_natural_parameters(atoms),
        1e-5,
        1e-6,
    )
    gradients = jax.jit(jax.grad(lambda u: family.constrain_atoms(hyper, u)[1].sum()))(
        unconstrained
    )
    u, gradient = (np.hstack([x.reshape(len(empty), -1) for x in jax.tree.leaves(tree)])
                for tree in (unconstrained, gradients))  # fmt: skip
    terms = np.hstack([gradient, u * gradient + 1])[:, np.tile(u.any(0), 2)]
    assert (abs(terms.mean(0)) < Z_LIMIT * terms.std(0) / len(terms) ** 0.5).all()


@pytest.mark.long
def test_a_small_truncation_samples_the_truncated_model_and_is_reported(tmp_path):
    x, (alpha, log_mass) = oracle.NEAL[2:8, None], oracle.build_gamma_grid(2, 1, 200)
    marginal = oracle.create_location_marginal(0.2, 0, 1)
    labels, log_p = np.array(list(itertools.product(range(3), repeat=len(x)))), []
    for z in labels:
        sticks = [special.betaln(1 + sum(z == k), alpha + sum(z > k)) for k in range(2)]
        log_marginal = sum(marginal(x[z == k]) for k in set(z))
        log_p.append(log_marginal + sum(sticks) + 2 * np.log(alpha) + log_mass)
    p = special.softmax(log_p)
    post = dpjax.fit(
        x,
        prior=dpjax.DirichletProcess(dpjax.Gamma(2, 1)),
        family=GaussianLocation(0.2, 0, 1),
        method=dpjax.Blocked(truncation=3),
        chains=64,
        warmup=100,
        draws=1000,
        init=np.arange(6),
    )
    observed = np.dstack(
        [post.alpha, *(post.draws.partitions[..., 0] == k for k in range(3))]
    ).mean(1)
    expected = [p.sum(0) @ alpha, *np.bincount(labels[:, 0], p.sum(1))]
    assert (abs(observed.mean(0) - expected) < Z_LIMIT * observed.std(0, ddof=1) / 8).all()
    assert not post.converged and "The truncation binds" in repr(post)
    post.save(tmp_path / "post.nc")
    assert dpjax.load(tmp_path / "post.nc").diagnostics == post.diagnostics


def test_the_level_and_bound_are_reported():
    post = fit_case("plane, learned alpha", "blocked", 64, 500)
    summary = json.loads(json.dumps(post.summary()))
    level, bound = summary["truncation"], summary["truncation_bound"]
    thinned = post.alpha.ravel()[::32]
    assert bound == pytest.approx(np.mean(6 * (thinned / (1 + thinned)) ** level))
    assert f"Truncated at {level} components" in repr(post) and "divergences" not in summary


@pytest.mark.long
def test_the_level_rises_when_the_data_need_more_than_the_prior_expects():
    x, family = np.linspace(-2, 2, 24), GaussianLocation(1e-4, 0, 1)
    assert dpjax.Blocked().select_truncation_level(dpjax.prepare(x, family=family)[0], 24) < 24
    post = dpjax.fit(x, family=family, method="blocked", init=np.zeros(24), warmup=3000, draws=200)
    assert post.diagnostics.truncation > 24 and post.diagnostics.truncation_reached <= 0.01
    assert post.labels.max() == 23


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("blocked", {"prior": dpjax.PitmanYor(1, 0.7)}, "more than 4,096 components.*'slice'"),
        ("nuts", {"prior": dpjax.PitmanYor(1, dpjax.Beta(1, 3))}, "learned discount.*'slice'"),
        ("blocked", {"prior": dpjax.MixtureOfFiniteMixtures()}, "cannot fit this prior.*'slice'"),
        (dpjax.Blocked(3), {"prior": dpjax.FiniteMixture(5)}, "cannot be truncated at 3"),
        ("nuts", {"data": np.linspace(0, 1, 100_000)}, "up to 50,000,000.*'blocked'"),
        pytest.param(
            "nuts", {"family": CASES["Uniform"].family}, "support depends", marks=pytest.mark.long
        ),
    ],
)
def test_unsupported_models_are_rejected(method, options, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit(**{"data": CASES["Uniform"].x, "method": method} | options)


@pytest.mark.parametrize(
    "options", [{"truncation": 0}, {"error": 1}, {"target_accept": 1.5}, {"max_depth": 2.5}]
)
def test_invalid_options_are_named_in_the_error(options):
    with pytest.raises(dpjax.InputError, match=next(iter(options))):
        dpjax.NUTS(**options)
