"""sacctmgr."""

from batchyard.cli.console import Console, Failure
from batchyard.cli.options import Command, help_options

COMMAND = Command("sacctmgr", "Usage: sacctmgr [OPTIONS]", help_options())


def main(argv: list[str], console: Console) -> int:
    COMMAND.parse(argv, console)
    raise Failure("sacctmgr is not supported")
