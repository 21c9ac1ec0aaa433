"""The samplers on typed columns, against enumeration and Geweke's (2004) test."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

import dpjax
from benchmarks.reference import enumeration as oracle
from benchmarks.reference import known_cases
from benchmarks.reference.known_cases import Z_LIMIT
from dpjax.families import Columns, Gaussian
from dpjax.families.columns import bind_table
from dpjax.families.normal_wishart.intervals import IntervalNormalWishart
from dpjax.kernels.row_pass.rows import Model, Rows
from tests.kernels.generative import count_labels

KAPPA, DF, SCALE = 0.5, 5.0, np.array([[2.0, 0.8], [0.8, 1.5]])


@dataclass(frozen=True)
class FixedGaussian(Gaussian):
    """A Gaussian with a fixed prior on the standardized latent values."""

    def bind(self, scaling, table):
        return replace(Gaussian(kappa=KAPPA, df=DF).bind(scaling, table), scale=SCALE[None])


# An amount with zeros, a censored reading, and a one-hot group with a reference level.
TABLE = np.array(
    [
        [0.0, 1.0, 1, 0],
        [1.5, 0.2, 1, 0],
        [2.5, 1.0, 0, 1],
        [9.0, -0.9, 0, 0],
        [0.0, -0.4, np.nan, np.nan],
        [4.0, 1.0, 0, 1],
    ]
)
OPTIONS = {
    "family": Columns({(0, 1): FixedGaussian()}),
    "column_types": {
        0: "zero-inflated",
        1: dpjax.ColumnType("censored", upper=1),
        (2, 3): "one-hot",
    },
}


def create_typed_case():
    _, scaling, _ = bind_table(TABLE, *OPTIONS.values())
    tile = scaling.standardize(TABLE).T
    latent, variances = tile[:, :2], np.column_stack([np.zeros(6), tile[:, 4]])
    assert np.count_nonzero(variances) == 3 and np.isnan(latent).sum() == 2
    codes = np.column_stack([TABLE[:, 0] == 0, TABLE[:, 2:] @ [1, 2]])
    categorical_marginal = oracle.combine_column_marginals(
        oracle.create_categorical_marginal(np.array([5, 3]) / 4),
        oracle.create_categorical_marginal(np.array([2, 3, 3]) * 3 / 8),
    )

    def compute_log_marginal(row_indices):
        rows = row_indices[:, 0].astype(int)
        rounding = scaling.rounding_variance[:2] + variances[rows].mean(0)
        gaussian_marginal = oracle.create_gaussian_marginal(0, KAPPA, DF, SCALE, rounding)
        log_marginal = oracle.integrate_missing_values(gaussian_marginal)(latent[rows])
        return log_marginal + categorical_marginal(codes[rows])

    return known_cases.create_case(np.arange(6.0), None, 1.0, compute_log_marginal)


@pytest.mark.long
@pytest.mark.parametrize(
    "sampler", [dpjax.Slice(sequential_moves=1), dpjax.Collapsed()], ids=["slice", "collapsed"]
)
def test_typed_columns_match_enumeration(sampler, monkeypatch):
    monkeypatch.setitem(known_cases.ALL_CASES, "typed columns", create_typed_case())
    schedule = {"chains": 128, "warmup": 300, "draws": 500, "init": np.zeros(6)}
    post = dpjax.fit(TABLE, method=sampler, **schedule, **OPTIONS)
    assert known_cases.compute_worst_error("typed columns", post.draws.partitions) < Z_LIMIT


VARIANCES, CAPACITY = np.array([0, 0.1, 0.8, 0, 0.4]), 48


def sample_labels(rng, replicate_count):
    """Sample the Chinese restaurant process, tilted by (|Ψ| / |Ψ + Σ v|)^(df / 2) per cluster."""
    labels = np.zeros((8 * replicate_count, len(VARIANCES)), int)
    for row in range(1, len(VARIANCES)):
        chosen = rng.integers(row + 1, size=len(labels))
        labels[:, row] = np.where(
            chosen == row, labels.max(1) + 1, labels[np.arange(len(labels)), chosen]
        )
    ratios = np.linalg.det(SCALE) / np.linalg.det(compute_scale_matrices(labels))
    is_accepted = rng.random(len(labels)) < ratios.prod(1) ** (DF / 2)
    assert is_accepted.sum() >= replicate_count
    return labels[is_accepted][:replicate_count]


def compute_scale_matrices(labels):
    sums = VARIANCES @ (labels[..., None] == np.arange(labels.max() + 1))
    return SCALE + sums[..., None, None] * np.diag([0, 1])


def sample_rows(rng, labels):
    roots = np.linalg.cholesky(np.linalg.inv(compute_scale_matrices(labels)))
    normals = roots @ rng.normal(size=(*roots.shape[:-1], int(DF)))
    factors = np.linalg.cholesky(np.linalg.inv(normals @ normals.mT))
    components = np.arange(len(labels))[:, None], labels
    means = (rng.normal(size=roots.shape[:-1]) / np.sqrt(KAPPA))[components]
    return np.matvec(factors[components], means + rng.normal(size=means.shape))


def compute_test_functions(labels, x):
    counts, distances = count_labels(labels), np.log(((x[:, 2:3] - x[:, 3:]) ** 2).sum(-1))
    together = labels[:, 2:3] == labels[:, 3:]
    return np.column_stack([(counts > 0).sum(1), counts.max(1), together, together * distances])


@pytest.mark.long
def test_geweke_with_intervals(float64):
    rng, replicate_count, kernel = np.random.default_rng(0), 6000, dpjax.Slice()
    _, _, base = bind_table(rng.normal(size=(9, 2)), FixedGaussian())
    family = IntervalNormalWishart.from_model(replace(base, rounding=np.zeros((1, 2))), (1,))
    model = Model(dpjax.DirichletProcess(1.0).bind(), family)

    @jax.jit
    @jax.vmap
    def run_sweep(key, labels, tile):
        rows = Rows(tile[None], np.int32(len(VARIANCES)))
        state, info = kernel.step(key, kernel.init(key, model, rows, labels, CAPACITY), model, rows)
        return state.labels[0], info.overflow

    def compute_drift(variances):
        labels = sample_labels(rng, replicate_count)
        before = compute_test_functions(labels, sample_rows(rng, labels))
        for keys in jax.random.split(jax.random.key(0), (6, replicate_count)):
            x = sample_rows(rng, labels)
            tiles = np.concatenate([x.mT, np.tile(variances, (replicate_count, 1, 1))], 1)
            labels, overflow = map(np.asarray, run_sweep(keys, labels, tiles))
            assert not overflow.any()
        change = compute_test_functions(labels, x) - before
        return np.max(abs(change.mean(0)) / change.std(0) * np.sqrt(replicate_count))

    assert compute_drift(VARIANCES) < Z_LIMIT
    # The test can fail: a model without the variances drifts.
    assert compute_drift(0 * VARIANCES) > Z_LIMIT
