"""Fits that several test modules share. Most are loaded from files, to avoid compilation."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import dpjax
from dpjax.families import Columns, Custom, GaussianLocation, Multinomial, Poisson

FRAME = pd.read_csv(dpjax.datasets.path("faithful"))
PENGUINS = pd.read_csv(dpjax.datasets.path("penguins_full"))
SAVED = Path(__file__).with_name("saved")
# Categories that a spreadsheet, a browser, Matplotlib or a terminal would each interpret.
HOSTILE = ['=HYPERLINK("a,b")', "<img src=x>", r"$\frac{$", "\x1b[2Jx"]


def survey():
    """Simulate two groups of 60 rows, with every conjugate family and 10% missing values."""
    rng, group = np.random.default_rng(0), np.repeat([0, 1], 60)
    frame = pd.DataFrame(
        {
            "age": rng.normal(30 + 30 * group, 5).round(1),
            "plan": np.array(HOSTILE, object)[2 * group + (rng.random(120) < 0.3)],
            "member": (rng.random(120) < 0.1 + 0.8 * group).astype(float),
            "visits": rng.poisson(2 + 12 * group),
        }
    )
    frame[["tea", "milk", "beer"]] = rng.multinomial(
        20, np.array([[6, 3, 1], [1, 3, 6]])[group] / 10
    )
    return frame.mask(rng.random(frame.shape) < 0.1).assign(id=np.arange(120))


def documents():
    """Simulate 3 topics of 20 documents; topic k favors words 10 k to 10 k + 9, of 200."""
    word_weights = np.where(np.arange(200) // 10 == np.arange(60)[:, None] // 20, 40.0, 1.0)
    return sparse.csr_array(np.random.default_rng(0).multinomial(40, word_weights / 590))


def _fit_student_t():
    from numpyro import distributions as dist

    x = np.random.default_rng(0).standard_t(3, (120, 2)) + np.repeat([[0], [15]], 60, 0)
    x[::20, 0] = np.nan
    family = Custom(dist.StudentT, df=3.0, loc=dist.Normal(0, 20), scale=dist.LogNormal(0, 1))
    return dpjax.fit(x, family=family, method="vi", draws=32)


SURVEY = Columns({"visits": Poisson(), ("tea", "milk", "beer"): Multinomial()})
# The call that produced each saved file.
RECIPES = {
    "vi": lambda: dpjax.fit(FRAME, method="vi"),
    "velocity": lambda: dpjax.fit(
        dpjax.datasets.path("galaxy"), method="vi", family=GaussianLocation()
    ),
    "mixed": lambda: dpjax.fit(survey(), family=SURVEY, method="vi", draws=32),
    "sparse": lambda: dpjax.fit(documents(), method="vi", draws=32),
    "custom": _fit_student_t,
    "slice": lambda: dpjax.fit(FRAME, chains=2, warmup=200, draws=120, thin=5),
}


@cache
def fitted(name):
    """Load a saved result. Only ``"vi"`` is fitted, as other tests compile the same shapes."""
    return RECIPES[name]() if name == "vi" else dpjax.load(SAVED / f"{name}-1.nc")


def own_rows(post):
    """Return the fitted rows with their categories decoded."""
    if not post.categories:
        return post.data
    frame = pd.DataFrame(post.data, columns=post.columns)
    for name, labels in post.categories.items():
        frame[name] = frame[name].map(dict(enumerate(labels)))
    return frame
