"""The project's own files agree with the code."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from batchyard.sched.lifecycle.job_transitions import TRANSITIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]


def test_the_compatibility_page_is_current():
    made = subprocess.run([sys.executable, "docs/compatibility.py"], cwd=ROOT, capture_output=True, check=True).stdout
    assert made == (ROOT / "docs/reference/compatibility.md").read_bytes(), "run `make docs`"


def test_every_package_is_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = (
        path.parent
        for directory in settings["package-dir"].values()
        for path in (ROOT / directory).rglob("__init__.py")
    )
    assert sorted(settings["packages"]) == sorted(".".join(("batchyard", *p.relative_to(ROOT).parts)) for p in found)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (name or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
    for path in re.findall(r"`((?:cli|client|conf|daemon|docs|sched|testsuite)/[\w/]*(?:/|\.\w+))`", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"({page.relative_to(ROOT)}" not in readme.read_text()] == []


def test_the_diagram_of_job_phases_has_the_edges_of_the_table():
    page = (ROOT / "docs/internals/states.md").read_text()
    drawn = re.findall(r"(?m)^    (\w+) --> (\w+): (\w+)$", page)
    assert sorted(drawn) == sorted((old.name, new.name, function) for (old, new), function in TRANSITIONS.items())


def test_the_modules_that_comments_name_exist():
    sources = [path for top in ("cli", "client", "conf", "daemon", "sched") for path in (ROOT / top).rglob("*.py")]
    known = [str(path) for path in (*sources, *(ROOT / "testsuite").rglob("*.py"), *(ROOT / "docs").glob("*.py"))]
    named = {name for path in sources for name in re.findall(r"\b\w+/[\w/]+\.py\b", path.read_text())}
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in known)] == []
