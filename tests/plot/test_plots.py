"""The plots and the report show the posterior's values and escape user-supplied text."""

import json
import re
from html.parser import HTMLParser
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import sparse, stats

import dpjax
from dpjax.data.synthetic import simulate_gaussian_clusters
from dpjax.families import Custom
from dpjax.plot import fit_charts, marginals, profile, projection, scatter, selection, svg
from dpjax.plot.chart_model import FOREGROUND, Axis, Chart, Line, Points
from tests.fits import FRAME, HOSTILE, PENGUINS, SAVED, documents, fitted, survey

MARKUP_NAMES = [r"$\frac{$", "<script>alert(1)</script>"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def adversarial_post():
    frame = FRAME.set_axis(MARKUP_NAMES, axis=1).assign(**{'"><img src=x>': 1})
    frame.iloc[0, 1] = -9999
    return dpjax.fit(frame, method="vi")


def create_axes():
    return Figure().subplots()


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_univariate_density_matches_log_density():
    post = dpjax.load(SAVED / "velocity-1.nc")
    ax = dpjax.plot.density(post, level=0.5, ax=create_axes())
    grid, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, np.exp(post.log_density(grid)))
    np.testing.assert_allclose(ax.patches[1].xy[: len(grid), 1], post.density_band(grid, 0.5)[0])


def test_marginal_density_matches_predictive_samples():
    post = fitted("slice")
    grid, curve = dpjax.plot.density(post, "waiting", ax=create_axes()).lines[0].get_data()
    sample = post.sample(5000)[:, 1]
    cdf = np.cumsum(np.r_[0, curve[1:] + curve[:-1]]) * (grid[1] - grid[0]) / 2
    inside = sample[(grid[0] < sample) & (sample < grid[-1])]
    assert cdf[-1] == pytest.approx(len(inside) / 5000, abs=0.01)
    assert stats.kstest(inside, lambda x: np.interp(x, grid, cdf / cdf[-1])).pvalue > 1e-4


def test_uncertain_rows_are_marked_and_ellipses_are_at_two_standard_deviations():
    post = fitted("slice")
    (outlines,) = (
        mark
        for mark in scatter.build_scatter_chart(post).marks
        if isinstance(mark, Points) and mark.color == FOREGROUND
    )
    assert len(outlines.x) and outlines.x.tolist() == FRAME.eruptions[post.certainty < 0.9].tolist()
    mean, covariance = (post.clusters.parameters[name].value[0] for name in ("mean", "covariance"))
    ellipse = next(
        mark for mark in scatter.build_scatter_chart(post).marks if isinstance(mark, Line)
    )
    offsets = np.column_stack([ellipse.x, ellipse.y]) - mean
    np.testing.assert_allclose((offsets @ np.linalg.inv(covariance) * offsets).sum(1), 4)


def test_plotted_values_match_the_posterior():
    post = fitted("slice")
    bars = fit_charts.build_cluster_count_chart(post).marks[0]
    centers, heights = bars.x.reshape(-1, 4).mean(1), bars.y[1::4]
    assert centers @ heights == pytest.approx(post.num_clusters.mean())
    pixels = (
        dpjax.plot.coclustering(post, [0, 1, 4], ax=create_axes()).images[0].get_array()[..., 0]
    )
    assert pixels[0, 1] < 128 < pixels[0, 2]
    axes = dpjax.plot.traces(post)
    assert len(axes) == 3
    np.testing.assert_array_equal(axes[0].lines[1].get_ydata(), post.num_clusters[1])
    (ax,) = dpjax.plot.profiles(post, "waiting")
    means = post.clusters.parameters["mean"].value[:, 1]
    np.testing.assert_array_equal(ax.collections[0].get_offsets()[:, 0], means)
    elbo_values = dpjax.plot.elbo(fitted("vi"), ax=create_axes()).lines[0].get_ydata()
    np.testing.assert_array_equal(elbo_values, fitted("vi").elbo)


def test_row_sample_is_uniform_and_includes_the_rare_cluster():
    labels = simulate_gaussian_clusters(50_000, 1, 5, seed=0)[1]
    labels[:10] = 5
    post = SimpleNamespace(labels=labels, clusters=SimpleNamespace(size=np.bincount(labels)))
    *common, rare = np.bincount(labels[selection.sample_rows(post, 1000, 20)])
    assert rare == 10 and stats.chisquare(common).pvalue > 1e-4


@pytest.mark.long
def test_projection_ignores_high_variance_noise_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 8)) * [1000, 1000, 1000, 1000, 1000, 1000, 1, 1]
    x[:200, 6] += 10
    x[200:400, 7] += 10
    post = dpjax.fit(x, method="vi")
    points, centers, _, leading_features, _ = projection.project_rows(post, np.arange(600))
    nearest = np.linalg.norm(points.T[:, None] - centers, axis=2).argmin(1)
    assert len(centers) == 3 and (nearest == post.labels).all()
    assert set(leading_features) <= {"column 6", "column 7"}


def test_names_are_not_parsed_as_tex_and_limits_exclude_outliers(adversarial_post):
    ax = dpjax.plot.clusters(adversarial_post)
    ax.figure.canvas.draw()
    assert ax.get_xlabel() == MARKUP_NAMES[0] and ax.get_ylim()[0] > 30
    assert "1 outlier outside the axis limits" in ax.figure.get_supxlabel().replace("\n", " ")
    dpjax.plot.density(adversarial_post).figure.canvas.draw()


def test_report_is_self_contained_and_escapes_names(adversarial_post, tmp_path):
    dpjax.plot.report(adversarial_post, tmp_path / "report.html", title="</title><script>")
    report = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8"))
    for page in (report, ParsedPage(adversarial_post._repr_html_())):
        assert not page.tags & {"script", "img", "link"}
        assert all(link.startswith("data:") for link in page.links)
        assert MARKUP_NAMES[0] in page.text and '"><img src=x>' in page.text
    assert MARKUP_NAMES[1] in report.text and "left out: constant" in report.text


def write_and_parse_report(post, output_directory):
    dpjax.plot.report(post, output_directory / "report.html")
    return ParsedPage((output_directory / "report.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("column", ["plan", "member", "visits", "tea"])
def test_discrete_marginal_matches_predictive_samples(column):
    post = fitted("mixed")
    sample = post.sample(4000)
    if column == "tea":
        # The chart is for complete rows, and all of those have 20 counts.
        sample = sample[sample.tea + sample.milk + sample.beer == 20]
    points = marginals.build_density_charts(post, [post.columns.index(column)])[0].marks[-1]
    values, probabilities = (
        (points.y, points.x) if column in ("plan", "member") else (points.x, points.y)
    )
    column_values = sample[column].cat.codes if column == "plan" else sample[column]
    # The chart omits the weight of the unoccupied components.
    assert probabilities.sum() == pytest.approx(1, abs=0.02)
    for value, probability in zip(values, probabilities, strict=True):
        tolerance = 4 * np.sqrt(probability / len(column_values)) + post.draws.remainder.mean()
        assert np.mean(column_values == value) == pytest.approx(probability, abs=tolerance)


def test_profiles_show_family_specific_parameters():
    post = fitted("mixed")
    parameters, panels = post.clusters.parameters, profile.build_profile_charts(post)
    _, plan, member, visits, tea, *_ = panels
    assert [text[:3] for text, _ in plan.legend] == ["\\x1", "$\\f", "<im", "=HY"]
    widths = [np.ptp(bars.x[:10].reshape(2, 5), axis=1) for bars in plan.marks]
    np.testing.assert_allclose(np.transpose(widths), parameters["probabilities:plan"].value)
    np.testing.assert_array_equal(member.marks[-1].x, parameters["mean"].value[:, 2])
    np.testing.assert_array_equal(visits.marks[-1].x, parameters["mean"].value[:, 3])
    np.testing.assert_allclose(tea.marks[-1].x, 100 * parameters["probabilities"].value[:, 4])


@pytest.mark.parametrize("name", ["mixed", "sparse"])
def test_projection_separates_categorical_and_count_clusters(name):
    post = fitted(name)
    points, centers, *_ = projection.project_rows(post, np.arange(len(post.labels)))
    nearest = np.linalg.norm(points.T[:, None] - centers, axis=2).argmin(1)
    np.testing.assert_array_equal(nearest, post.labels)


def test_rows_with_missing_values_are_marked_or_counted():
    post, is_missing = fitted("mixed"), survey().isna()
    chart = scatter.build_scatter_chart(post)
    hollow_count = sum(
        len(mark.x) for mark in chart.marks if isinstance(mark, Points) and mark.color == "#ffffff"
    )
    assert (
        hollow_count == is_missing.any(axis=1).sum()
        and f"Hollow: {hollow_count} rows" in chart.caption
    )
    assert (
        f"Not shown: {(is_missing.age | is_missing.plan).sum()} rows"
        in scatter.build_scatter_chart(post, [0, 1]).caption
    )
    assert marginals.build_density_charts(post, [0])[0].x.label.startswith(
        f"{is_missing.age.sum()} missing"
    )


def test_report_escapes_categories_and_lists_every_column(tmp_path):
    post = fitted("mixed")
    page = write_and_parse_report(post, tmp_path)
    assert not (page.tags | ParsedPage(post._repr_html_()).tags) & {"script", "img", "link"}
    assert all(text in page.text for text in HOSTILE[:3]) and "\x1b" not in page.text + repr(post)
    assert f"visitsPoisson{survey().visits.isna().sum()} (" in page.text
    assert "planCategorical, of 4 values" in page.text and "idleft out: an identifier" in page.text
    dpjax.plot.profiles(post, "plan")[0].figure.canvas.draw()
    dpjax.plot.clusters(post, ["plan", "tea"]).figure.canvas.draw()


def test_summary_shows_the_most_discriminative_columns():
    summary, frame = fitted("mixed").summary(), survey()
    means = frame.age.groupby(fitted("mixed").labels).transform("mean")
    expected = means.var() / frame.age.var()
    assert summary["separation"][0] == pytest.approx(expected, abs=0.03)
    # The column "milk" has the same distribution in both clusters.
    assert "milk" not in repr(summary).split("\n\n")[1] and "beer" in repr(summary).split("\n\n")[1]


def test_summary_reports_similar_category_labels():
    summary = fitted("mixed").summary()
    assert "look alike" not in repr(summary)
    summary["categories"]["plan"] = ["Gold", "gold.", "A+", "A-"]
    assert "separate categories: 'Gold', 'gold.'\n" in repr(summary)


def test_sparse_fit_reports_discriminative_words_without_densifying(tmp_path, monkeypatch):
    post, toarray = fitted("sparse"), sparse.csr_array.toarray

    def densify_few_columns(matrix, *arguments, **options):
        assert matrix.shape[1] < 20
        return toarray(matrix, *arguments, **options)

    monkeypatch.setattr(sparse.csr_array, "toarray", densify_few_columns)
    assert "Multinomial" in write_and_parse_report(post, tmp_path).text
    for topic in range(3):
        words = post.summary()["clusters"][post.labels[20 * topic]]["telling"]
        assert len(words) == 6 and {int(word) // 10 for word in words} == {topic}


@pytest.mark.long
def test_a_large_vocabulary_gives_a_small_summary_and_report(tmp_path):
    x = documents()
    post = dpjax.fit(
        sparse.csr_array((x.data, 500 * x.indices, x.indptr), (60, 100_000)),
        family=dpjax.families.Multinomial(0.01),
        method="vi",
        chains=1,
    )
    summary = post.summary()
    assert summary["num_columns"] == 100_000 and len(json.dumps(summary)) < 100_000
    first, probabilities = summary["clusters"][0], post.clusters.parameters["probabilities"].value
    assert (
        first["probabilities"]["value"]
        == probabilities[0, list(map(int, summary["columns"]))].tolist()
    )
    assert "99,980 more columns" in write_and_parse_report(post, tmp_path).text


@pytest.mark.long
@pytest.mark.parametrize("kind", ["no mean", "counts", "multivariate", "categories"])
def test_plots_support_custom_and_categorical_families(kind, tmp_path):
    from numpyro import distributions as dist

    x = np.random.default_rng(0).poisson(np.repeat([[3, 40, 5], [40, 3, 5]], 50, 0)).astype(float)
    diffuse_prior = dist.Normal(0, 50)
    data, family, expected_text = {
        "no mean": (x + 0.5, Custom(dist.Cauchy, loc=diffuse_prior, scale=3.0), "the rows' median"),
        "counts": (x, Custom(dist.Binomial, total_count=99, probs=dist.Beta(1, 1)), "probability"),
        "multivariate": (
            x,
            Custom(
                dist.MultivariateNormal,
                loc=diffuse_prior.expand([3]),
                covariance_matrix=30 * np.eye(3),
            ),
            "rows drawn from the posterior",
        ),
        "categories": (PENGUINS[["species", "island", "sex"]], None, "are jittered"),
    }[kind]
    dpjax.fit(data, family=family, method="vi", chains=1).save(tmp_path / "x.nc")
    post = dpjax.load(tmp_path / "x.nc")
    assert expected_text in write_and_parse_report(post, tmp_path).text
    assert "nan" not in (tmp_path / "report.html").read_text("utf-8").split("base64")[0].replace(
        "dominant", ""
    )
    json.dumps(post.summary(), allow_nan=False)
    for plot_function in (dpjax.plot.clusters, dpjax.plot.density, dpjax.plot.profiles):
        np.ravel(plot_function(post))[0].figure.canvas.draw()


def test_report_starts_with_convergence_problems(tmp_path):
    post = fitted("slice")
    dpjax.plot.report(post, tmp_path / "report.html")
    text = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8")).text
    assert text.index(post.diagnostics.problems[0]) < text.index("Cluster estimates")


@pytest.mark.parametrize("limits", [(0, 1), (-3e-9, 4e-9), (1e8, 1e8 + 3), (-2e30, 5e30)])
def test_ticks_are_distinct_and_correctly_positioned(limits):
    markup = svg.render_chart(Chart("", Axis("", limits), Axis("", (0, 1), ticks={})), 500, 200)
    ticks = re.findall(r'<text x="([\d.]+)" y="190.0" >([^<]+)<', markup)
    positions, values = np.array([[x, text.replace(",", "")] for x, text in ticks], float).T
    assert len(set(values)) == len(ticks) >= 2
    np.testing.assert_allclose(positions, np.interp(values, limits, (12, 484)), atol=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda post: dpjax.plot.density(post, "height"), "no column 'height'"),
        (lambda post: dpjax.plot.density(post, level=90), "level"),
        (lambda post: dpjax.plot.clusters(post, [0, 0]), "two different"),
        (lambda post: dpjax.plot.elbo(post), "variational"),
        (lambda post: dpjax.plot.traces(post, axes=[create_axes()]), "3 axes"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(dpjax.InputError, match=message):
        call(fitted("slice"))
