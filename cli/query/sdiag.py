"""sdiag: what the controller has done, and how long that took."""

from batchyard.cli.options import Command, Option, help_options
from batchyard.cli.query import shared

COMMAND = Command(
    "sdiag",
    "Usage: sdiag [OPTIONS]",
    (
        Option("all", "a", help="show the figures, as is the default"),
        Option("reset", "r", help="set the counts to 0; for operators"),
        *(option for option in shared.query_options("SDIAG") if option.name in ("clusters", "json", "yaml")),
        *help_options("h"),
    ),
)
