"""The examples, links and navigation of the README and the documentation pages."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

import dpjax
from dpjax.cli.main import main

ROOT = Path(__file__).parents[1]
SITE_PAGES = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *SITE_PAGES]
# These examples compile functions that no other example shares.
SLOW_EXAMPLE = re.compile(
    r"penguins_full|\.impute\(|stream_file|groups=|ComponentModel|dpjax\.prepare"
)


def collect_examples(language):
    """Return one pytest parameter per page: its code blocks in ``language``."""
    return [
        pytest.param(
            blocks,
            id=page.relative_to(ROOT).as_posix(),
            marks=[pytest.mark.long] if SLOW_EXAMPLE.search("".join(blocks)) else [],
        )
        for page in PAGES
        if (blocks := re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    ]


def flatten_navigation(entry):
    if isinstance(entry, str):
        return [entry]
    children = entry.values() if isinstance(entry, dict) else entry
    return [path for child in children for path in flatten_navigation(child)]


@pytest.fixture(autouse=True)
def isolate_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("blocks", collect_examples("python"))
def test_python_examples_run_in_order(blocks):
    namespace = {"__name__": __name__}
    for code in blocks:
        exec(code, namespace)
    if "feature_post" in namespace:
        assert set(namespace["feature_post"].assignments.ravel()) == {0, 1}
    else:
        labels = namespace["post"].labels if "post" in namespace else namespace["labels"]
        assert labels.ndim == 1 and labels.min() >= 0


@pytest.mark.parametrize("blocks", collect_examples("sh"))
def test_shell_examples_succeed(blocks):
    for line in "".join(blocks).splitlines():
        if line.startswith("dpjax "):
            assert main(shlex.split(line, comments=True)[1:]) == 0


def test_relative_links_name_existing_files():
    broken_links = [
        (page.name, target)
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", page.read_text("utf-8"))
        if not (page.parent / target).is_file()
    ]
    assert broken_links == []


def test_source_files_cite_existing_pages():
    broken_references = [
        (source.name, target)
        for package in ("dpjax", "benchmarks")
        for source in (ROOT / package).rglob("*.py")
        for target in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text("utf-8"))
        if not (ROOT / target).is_file()
    ]
    assert broken_references == []


def test_site_navigation_lists_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    assert sorted(ROOT / "docs" / path for path in flatten_navigation(navigation)) == SITE_PAGES


def test_api_reference_lists_every_public_name():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/api/*.md"))
    assert set(re.findall(r"^::: dpjax\.(\w+)$", text, re.MULTILINE)) == set(dpjax.__all__)
