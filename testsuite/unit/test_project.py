"""The project's own files agree with the code."""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_compatibility_page_is_current():
    made = subprocess.run([sys.executable, "docs/compatibility.py"], cwd=ROOT, capture_output=True, check=True).stdout
    assert made == (ROOT / "docs/compatibility.md").read_bytes(), "run `make docs`"


def test_every_package_is_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = (
        path.parent for folder in settings["package-dir"].values() for path in (ROOT / folder).rglob("__init__.py")
    )
    assert sorted(settings["packages"]) == sorted(".".join(("batchyard", *p.relative_to(ROOT).parts)) for p in found)
