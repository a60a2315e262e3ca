"""Records as JSON or YAML, with the names and shapes that Slurm's data_parser plugins give them.

document      The envelope around every answer, and the shapes that recur inside it.
jobs          The jobs and steps in the queue.
accounting    The history of jobs.
nodes         Nodes, partitions, and the lines of sinfo.
reservations  Reservations.
statistics    sdiag's figures.
"""

from typing import NamedTuple

# The plugin versions that a caller may ask for, oldest first. They agree on all the fields that are given here.
DATA_PARSERS = ("v0.0.42", "v0.0.43", "v0.0.44", "v0.0.45")


class DataParserFormat(NamedTuple):
    """What --json or --yaml asks for."""

    data_parser: str = DATA_PARSERS[-1]
    complex: bool = False  # the plugin's parameter of that name
    yaml: bool = False
