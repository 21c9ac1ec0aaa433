"""Saved results of the types that tests/fits.py omits. Running this file writes them."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dpjax
from dpjax.storage.archive import save_many
from tests.fits import FRAME, SAVED

X = FRAME.to_numpy()[:64]
MCMC_OPTIONS = {"chains": 2, "warmup": 20, "draws": 8}
VI_OPTIONS = {"method": "vi", "draws": 8}
OPTIONS = {
    "Pitman-Yor": MCMC_OPTIONS | {"prior": dpjax.PitmanYor(discount=dpjax.Beta(1, 3))},
    "finite": VI_OPTIONS | {"prior": dpjax.FiniteMixture(3)},
    "unknown finite": VI_OPTIONS | {"prior": dpjax.MixtureOfFiniteMixtures()},
    "blocked": MCMC_OPTIONS | {"method": "blocked"},
    "groups, sampled": MCMC_OPTIONS | {"groups": np.arange(64) % 3},
    "groups, variational": VI_OPTIONS | {"groups": np.arange(64) % 3},
    "streamed": VI_OPTIONS,
}


def compute_reference_values(post):
    return [*post.log_density(X[:3]), *post.clusters.weight.value]


@pytest.mark.parametrize("name", OPTIONS)
def test_each_mixture_type_loads_with_its_saved_values(name):
    saved = dpjax.load_many(SAVED / "kinds-1.zip")
    np.testing.assert_allclose(
        compute_reference_values(saved[name]), saved.provenance[name], rtol=1e-6
    )
    assert json.dumps(saved[name].summary()) and len(saved[name].sample(5)) == 5


@pytest.mark.parametrize("name", ["blocked", "groups, variational"])
def test_linear_response_rejects_unsupported_results(name):
    with pytest.raises(dpjax.InputError, match="Linear response"):
        dpjax.load_many(SAVED / "kinds-1.zip")[name].linear_response()


def test_latent_features_load_with_their_saved_values():
    post = dpjax.load(SAVED / "features-1.nc")
    expected = dpjax.load_many(SAVED / "kinds-1.zip").provenance["features"]
    np.testing.assert_array_equal(post.features, expected)
    assert post.assignments.shape == (64, len(expected)) and "feature" in repr(post)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory, "x.npy"), X)
        data = dict.fromkeys(OPTIONS, X) | {"streamed": dpjax.stream_file(path)}
        posts = {name: dpjax.fit(data[name], **options) for name, options in OPTIONS.items()}
    posts["streamed"]._representation.file = replace(data["streamed"], path="x.npy")
    latent = dpjax.fit_features((X - X.mean(0)) / X.std(0), **VI_OPTIONS)
    latent.save(SAVED / "features-1.nc")
    expected = {name: compute_reference_values(post) for name, post in posts.items()}
    save_many(
        posts, SAVED / "kinds-1.zip", provenance=expected | {"features": latent.features.tolist()}
    )
