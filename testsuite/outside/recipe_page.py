"""Takes the files and commands of a recipe from the user guide, so that the tests run just what it says."""

import re
from pathlib import Path

import pytest
from outside.tools import TIMEOUT

import atf

_PAGE = Path(__file__).parents[2] / "docs/user/recipes.md"


def save_recipe(title):
    """Writes the section's files to the current directory, and returns its command.

    A file is a block that follows its name and a colon. The command is the one block that names no language.
    """
    [section] = [part for part in _PAGE.read_text().split("\n## ") if part.startswith(f"{title}\n")]
    for name, text in re.findall(r"(?ms)^`([\w.]+)`:\n\n```\w+\n(.*?)^```$", section):
        Path(name).write_text(text)
    [command] = re.findall(r"\n\n```\n(.*)\n```\n", section)
    return command


def submit(command):
    """Runs a recipe's sbatch, and returns the job's id."""
    return int(atf.run_command_output(command, fatal=True).split()[-1])


def wait_for_output(job_id, pattern):
    """The pattern's match in the job's output. Fails at once, with that output, if the job ends without one."""
    path = Path(f"slurm-{job_id}.out")

    def output():
        return path.read_text() if path.exists() else ""

    def is_settled():
        return re.search(pattern, output()) or atf.get_job_parameter(job_id, "JobState") in atf.jobs.DONE

    atf.repeat_until(is_settled, timeout=TIMEOUT)
    return re.search(pattern, output()) or pytest.fail(f"job {job_id} did not print {pattern!r}:\n{output()}")
