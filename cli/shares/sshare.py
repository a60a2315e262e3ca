"""sshare."""

from batchyard.cli.console import Console, Failure
from batchyard.cli.options import Command, help_options

COMMAND = Command("sshare", "Usage: sshare [OPTIONS]", help_options())


def main(argv: list[str], console: Console) -> int:
    COMMAND.parse(argv, console)
    raise Failure("sshare is not supported")
