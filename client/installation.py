"""Finds the commands of this installation, for a program that is not one of them."""

import shutil
from functools import cache
from importlib import metadata
from pathlib import Path

from batchyard.client.public import Error


@cache
def command(name: str) -> Path:
    """PATH may lack them, or have another Slurm's first."""
    files = (file for each in metadata.distributions(name="batchyard") for file in each.files or ())
    recorded = (str(file.locate()) for file in files if file.name == "batchyard")
    if not (path := next(filter(None, map(shutil.which, (*recorded, "batchyard"))), None)):
        raise Error("cannot find the batchyard command: install the package with pip")
    return Path(path).resolve().with_name(name)
