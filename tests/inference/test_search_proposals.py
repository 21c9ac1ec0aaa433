"""Projection splits and fine partitions."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import dpjax
from dpjax.inference.vi.projection_splits import find_bimodal_split


def test_a_split_is_found_in_a_direction_of_small_variance():
    rng, truth = np.random.default_rng(0), np.arange(400) % 2
    noise = rng.normal(size=(4, 400)) + 30 * rng.normal(size=400)
    assert find_bimodal_split(noise) is None
    assert find_bimodal_split(np.r_[noise, [truth]]) is None
    sides = find_bimodal_split(noise + np.outer([4, -4, 0, 0], truth))
    assert adjusted_rand_score(truth, sides) > 0.95


@pytest.mark.long
def test_three_interleaved_spirals_are_three_clusters():
    truth, t = np.arange(360) % 3, np.linspace(0.05, 1, 360) ** 0.5
    angle = 7 * t + 2 * np.pi / 3 * truth
    x = (t * [np.cos(angle), np.sin(angle)]).T + np.random.default_rng(0).normal(0, 0.003, (360, 2))
    assert adjusted_rand_score(truth, dpjax.fit(x, method="vi").labels) > 0.98
