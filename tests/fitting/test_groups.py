"""The public behavior of fits with ``groups``."""

import json
from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import dpjax
from benchmarks.reference.known_cases import Z_LIMIT
from dpjax.data.groups import extract_groups
from dpjax.families import Categorical, Custom, categories
from dpjax.numerics.random_sources import HostRandomSource
from tests.kernels.test_groups_exactness import CASES, sampled
from tests.marks import long_but

X, IDS = np.arange(6.0), ["b", "a", "b", "b", "a", "c"]
HDP = dpjax.HierarchicalDirichletProcess
CENTRES = np.array([[0.0, 0], [8, 0], [0, 8]])
WEIGHTS = {"<b>north</b>": [0.9, 0.1, 0], "south": [0.5, 0.5, 0], "west": [0.3, 0.1, 0.6]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": HDP()}, "needs each row's group"),
        ({"groups": IDS, "prior": dpjax.DirichletProcess()}, "prior must be such as"),
        ({"groups": IDS, "method": "walker"}, "'slice' or 'vi'"),
        ({"groups": IDS, "family": Custom(dist.Normal, loc=dist.Normal(), scale=1.0)}, "conjugate"),
        ({"groups": IDS[:5]}, "5 ids for 6 rows"),
        ({"groups": [*IDS[:5], None]}, "row 5 .* has no group"),
        ({"groups": np.zeros((6, 2))}, "one id a row"),
        ({"groups": 0}, "one id a row"),
        ({"groups": [[1, 2]] * 6}, "single values"),
        ({"groups": "site"}, "no column names"),
        ({"data": {"x": X}, "groups": "site"}, "no column 'site'"),
        ({"data": {"site": IDS}, "groups": "site"}, "only the groups' column"),
    ],
)
def test_invalid_options_raise_an_error(options, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit(**{"data": X} | options)


@pytest.mark.parametrize(
    "ids",
    [
        IDS,
        np.array([7, 3, 7, 7, 3, 10**15]),
        [(2, "x"), (1, "y"), (2, "x"), (2, "x"), (1, "y"), (3, "x")],
        pd.Series(pd.to_datetime([2, 1, 2, 2, 1, 3], unit="D"), index=range(6, 0, -1)),
        pd.Categorical(IDS, ["unused", "a", "b", "c"]),
    ],
)
def test_ids_of_any_type(ids):
    groups = extract_groups(X, ids)[1]
    assert groups.codes.tolist() == groups.find_codes(ids, None, 6).tolist() == [1, 0, 1, 1, 0, 2]
    assert groups.find_codes(next(iter(ids)), None, 6).tolist() == [1]
    assert groups.find_codes(["other", None], None, 2).tolist() == [3, 3]


def test_high_cardinality_indexing_gives_the_same_result(monkeypatch, float64):
    rng, sizes = np.random.default_rng(0), (150, 3)
    family = categories.DirichletCategories.of([rng.random(n) for n in sizes], np.ones(2), False)
    x = np.array([[0, 149, np.nan, 150, 7], [2, np.nan, 0, 1, 3]])
    stats, share = rng.random((4, family.statistic_count)), rng.random((4, 5))
    chances = family.compute_predictive_parameters(HostRandomSource(rng), (), stats)

    def everything():
        scores, stats_of = family.compute_expected_statistics(stats, x)
        hard = family.sum_statistics_by_label(stats, x, np.array([0, 3, 3, 4, 1]))
        return scores, stats_of(share), hard, family.log_density(chances, x)

    assert family.has_high_cardinality
    looked_up = everything()
    monkeypatch.setattr(categories, "HIGH_CARDINALITY_THRESHOLD", 1000)
    for one, other in zip(looked_up, everything(), strict=True):
        np.testing.assert_allclose(one, other)
    sparse = replace(family, sparse=True).compute_sufficient_statistics(x)
    np.testing.assert_array_equal(sparse.toarray(), family.compute_sufficient_statistics(x))


@pytest.mark.parametrize("method", long_but(["vi"], ["slice", "vi"]))
def test_a_small_fit_samples_prints_and_saves(method, tmp_path):
    name = "words, learned"
    post = sampled(name) if method == "slice" else CASES[name].fit(method="vi", chains=2)
    word, size = pd.DataFrame({"word": [69]}), 20_000
    chances = [np.exp(post.log_density(word, groups=group)[0]) for group in (2, 0, "new")]
    assert chances[0] != pytest.approx(chances[1], rel=0.01)
    assert chances[2] == pytest.approx(np.exp(post.log_density(word)[0]))
    seen = (post.sample(size, groups=2)["word"] == 69).mean()
    assert abs(seen - chances[0]) < Z_LIMIT * (chances[0] / size) ** 0.5
    post.save(tmp_path / "post.nc")
    loaded = dpjax.load(tmp_path / "post.nc")
    assert loaded.groups == (0, 1, 2) and "3 groups" in repr(loaded)
    assert json.dumps(loaded.summary()) == json.dumps(post.summary())
    assert loaded.log_density(word, groups=2) == post.log_density(word, groups=2)


def simulate_sites(seed, rows=200):
    rng = np.random.default_rng(seed)
    labels = np.concatenate([rng.choice(3, rows, p=weights) for weights in WEIGHTS.values()])
    frame = pd.DataFrame(CENTRES[labels] + rng.normal(size=(len(labels), 2)), columns=["x", "y"])
    return frame.assign(site=np.repeat(list(WEIGHTS), rows)).sample(frac=1, random_state=seed)


@pytest.fixture(scope="module", params=["slice", "vi"])
def post(request):
    return dpjax.fit(simulate_sites(0), groups="site", method=request.param)


@pytest.mark.long
def test_each_groups_weights_are_found(post):
    assert post.groups == tuple(WEIGHTS) and post.columns == ("x", "y")
    value, lower, upper = post.group_weights
    assert ((lower <= upper) & (value >= 0)).all()
    assert abs(value[:, :3] - list(WEIGHTS.values())).max() < Z_LIMIT * (0.25 / 200) ** 0.5


@pytest.mark.long
def test_predictions_follow_the_group(post):
    new = simulate_sites(1)
    own, none = post.log_density(new, groups="site"), post.log_density(new)
    assert own.mean() > none.mean() + 0.15
    west = (new["site"] == "west").to_numpy()
    np.testing.assert_allclose(post.log_density(new, groups="west")[west], own[west], atol=1e-4)
    np.testing.assert_allclose(post.log_density(new, groups="elsewhere"), none, atol=1e-4)
    with pytest.raises(dpjax.InputError, match="no column 'site'"):
        post.log_density(new[["x", "y"]], groups="site")

    blank = pd.DataFrame({"x": np.nan, "y": np.nan, "site": list(WEIGHTS)})
    shares = post.predict_proba(blank, groups="site")
    np.testing.assert_allclose(shares[:, :-1], post.group_weights.value, atol=0.01)
    assert post.predict(blank, groups="site")[[0, 2]].tolist() == [0, 2]
    means = post.group_weights.value[:, :3] @ CENTRES
    blank = pd.concat([new[:1], blank])
    np.testing.assert_allclose(post.impute(blank, groups="site")[1:][["x", "y"]], means, atol=0.3)
    given = post.conditional(blank[1:][["site"]].assign(x=np.nan), "y", groups="site")
    np.testing.assert_allclose(given.mean, means[:, 1], atol=0.3)

    centre = CENTRES[2:]
    (low, high), (wide_low, wide_high) = (
        post.density_band(centre, groups=g) for g in ("west", None)
    )
    assert low < np.exp(post.log_density(centre, groups="west")) < high
    assert wide_high - wide_low > high - low
    pointwise = post.to_datatree(log_likelihood=True)["log_likelihood"]["x"].values
    fitted = post.log_density(simulate_sites(0), groups="site")
    assert pointwise.mean() == pytest.approx(fitted.mean(), abs=0.05)


@pytest.mark.long
def test_plots_and_report(post, tmp_path):
    assert len(dpjax.plot.group_weights(post).get_yticks()) == 3
    assert "west" in dpjax.plot.density(post, "y", group="west").get_title()
    with pytest.raises(dpjax.InputError, match="no group 'east'"):
        dpjax.plot.density(post, group="east")
    dpjax.plot.report(post, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "How the groups differ" in page and "&lt;b&gt;north" in page and "<b>north" not in page


@pytest.mark.long
@pytest.mark.parametrize("options", [{"method": "vi"}, {"warmup": 30, "draws": 20}])
def test_topics_are_recovered(options, tmp_path):
    """No document is of one topic, and no topic's words are its own."""
    rng, topics, vocabulary, documents = np.random.default_rng(0), 5, 1200, 120
    truth = rng.dirichlet(np.full(vocabulary, 0.05), topics)
    mixed = rng.dirichlet(np.full(topics, 0.4), documents) @ truth
    words = np.concatenate([rng.choice(vocabulary, 150, p=p) for p in mixed])
    frame = pd.DataFrame({"word": pd.Categorical(words, range(vocabulary))})
    groups = np.repeat(np.arange(documents), 150)
    post = dpjax.fit(frame, groups=groups, family=Categorical(0.05), chains=1, **options)
    assert post.clusters.size[:topics].sum() > 0.98 * len(words)
    found = post.clusters.parameters["probabilities:word"].value[:topics]
    assert (np.corrcoef(truth, found)[:topics, topics:].max(1) > 0.95).all()
    summary = post.summary()
    assert found[0].argmax() in summary["clusters"][0]["telling:word"]
    assert len(summary["categories"]["word"]) < 100
    dpjax.plot.report(post, tmp_path / "report.html")
