"""Finding other people's tools, and reading what became of the jobs that they submit."""

import importlib.util
from pathlib import Path

import pytest

import atf

PROGRAMS = Path(__file__).with_name("programs")
TIMEOUT = 300  # the first import of a tool compiles it


def needs(*modules):
    """A mark that skips unless these are installed. It does not import them, which can take many seconds."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}: run make test-outside")


def history(options, fields):
    """What sacct says of jobs: a list of the fields for each."""
    listed = atf.run_command_output(f"sacct -XnP {options} -o {fields}", fatal=True)
    return [line.split("|") for line in listed.splitlines()]


def wait_for_empty_queue():
    atf.repeat_until(lambda: not atf.run_command_output("squeue -h", fatal=True, quiet=True), fatal=True)
