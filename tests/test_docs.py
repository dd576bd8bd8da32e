"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from benchmarks.job import CHECKOUT
from tests.harness import run_example

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def test_the_task_example_learns_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_example("python.md")["run"].results["metrics"]["train"]["loss"] < 0.05


def test_the_readme_shows_the_example_that_is_tested():
    assert f"```python\n{(CHECKOUT / 'examples/digits.py').read_text()}```" in PAGES[0].read_text()


def test_the_rows_example_makes_a_curriculum(cm6, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example("own-data.md")
    assert cm6("inspect", "data/mine", "--json")["schedule_entries"] == 1000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_page_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
