"""Helpers for the process tests: one compilation per test, and goodness-of-fit assertions."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from scipy import stats

MAX_STANDARD_ERRORS = 4.5
SIGNIFICANCE_LEVEL = 2 * stats.norm.sf(MAX_STANDARD_ERRORS)


@dataclass
class Runner:
    """Compiles and runs a function, and returns NumPy arrays with floats in float64."""

    x64: bool

    @property
    def tolerance(self):
        return 1e-10 if self.x64 else 2e-5

    def __call__(self, function, *arguments):
        # Compilation dominates the quick tests, so only the long ones enable XLA optimization.
        options = {} if self.x64 else {"xla_backend_optimization_level": 0}
        with jax.enable_x64(self.x64):
            result = jax.jit(function, compiler_options=options)(*arguments)
        return jax.tree.map(self._to_numpy, result)

    def _to_numpy(self, x):
        if x.dtype.kind != "f":
            return np.asarray(x)
        assert x.dtype == ("float64" if self.x64 else "float32")
        return np.asarray(x, float)

    def map_batch(self, function, *batches):
        return self(jax.vmap(function), *batches)

    def sample_batch(self, function, count, *parameters):
        """``function(key, *parameters)`` for many keys; the parameters are traced."""
        count *= 10 if self.x64 and count > 100 else 1
        keys = np.random.default_rng(0).integers(2**32, size=(count, 2), dtype=np.uint32)
        return self(jax.vmap(function, (0, *[None] * len(parameters))), keys, *parameters)


parametrize_precision = pytest.mark.parametrize(
    "run",
    [
        pytest.param(Runner(False), id="float32"),
        pytest.param(Runner(True), id="float64", marks=pytest.mark.long),
    ],
)


def assert_mean(values, expected):
    values = np.asarray(values, float)
    error = values.std(0) / np.sqrt(len(values))
    assert np.all(abs(values.mean(0) - expected) <= MAX_STANDARD_ERRORS * error), (
        values.mean(0),
        expected,
    )


def assert_distribution(values, distribution):
    assert stats.kstest(values, distribution.cdf).pvalue > SIGNIFICANCE_LEVEL


def assert_same_distribution(values, other_count):
    assert stats.ks_2samp(values, other_count).pvalue > SIGNIFICANCE_LEVEL


def assert_frequencies(draws, outcomes, probabilities):
    """Apply a χ² test, with rare and unlisted outcomes pooled in one category."""
    unique_rows, counts = np.unique(draws.reshape(len(draws), -1), axis=0, return_counts=True)
    actual = dict(zip(map(tuple, unique_rows.tolist()), counts, strict=True))
    observed = np.array([actual.get(tuple(np.ravel(outcome).tolist()), 0) for outcome in outcomes])
    assert not observed[probabilities == 0].any()
    common = probabilities * len(draws) > 10
    observed, expected = observed[common], probabilities[common] * len(draws)
    other_count, expected_others = (
        len(draws) - observed.sum(),
        max(len(draws) - expected.sum(), 1e-2),
    )
    assert len(observed) > 1
    statistic = ((observed - expected) ** 2 / expected).sum()
    statistic += (other_count - expected_others) ** 2 / expected_others
    assert stats.chi2.sf(statistic, len(observed)) > SIGNIFICANCE_LEVEL


def assert_enumeration(run, draws, outcomes, log_probs):
    """The outcomes' probabilities sum to one, and the draws have those frequencies."""
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=run.tolerance)
    assert_frequencies(draws, outcomes, np.exp(log_probs))
