"""Finds the commands of this installation, for a program that is not one of them."""

import shutil
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from batchyard.client.api_records import Error


@cache
def command(name: str) -> Path:
    """PATH is the last resort, since it may lack the commands, or have another Slurm's first."""
    for candidate in (*_recorded_paths(), "batchyard"):
        if path := shutil.which(candidate):
            return Path(path).resolve().with_name(name)
    raise Error("cannot find the batchyard command: install the package with pip")


def _recorded_paths() -> Iterator[str]:
    """Where the installer has recorded the `batchyard` command to be."""
    for distribution in metadata.distributions(name="batchyard"):
        for file in distribution.files or ():
            if file.name == "batchyard":
                yield str(file.locate())
