"""Runs the command that a program's name stands for, and turns its failures into lines and an exit status."""

import os
import signal
import sys
from importlib import import_module

from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.options import BAD_OPTION_STATUS, UsageError
from batchyard.sched.model.replies import Refused

# Each module has `main(argv, console) -> int`; those of Slurm's commands also have their table, `COMMAND`.
PROGRAMS = {
    "batchyard": "batchyard.cli.batchyard.main",
    "sacct": "batchyard.cli.sacct",
    "sacctmgr": "batchyard.cli.sacctmgr.main",
    "salloc": "batchyard.cli.salloc",
    "sattach": "batchyard.cli.sattach",
    "sbatch": "batchyard.cli.sbatch",
    "sbcast": "batchyard.cli.sbcast",
    "scancel": "batchyard.cli.scancel",
    "scontrol": "batchyard.cli.scontrol.main",
    "sdiag": "batchyard.cli.sdiag",
    "seff": "batchyard.cli.seff",
    "sinfo": "batchyard.cli.sinfo",
    "sprio": "batchyard.cli.sprio",
    "squeue": "batchyard.cli.squeue",
    "srun": "batchyard.cli.srun.main",
    "sshare": "batchyard.cli.sshare",
    "sstat": "batchyard.cli.sstat",
    "swait": "batchyard.cli.swait",
}
_MAX_ERROR_LENGTH = 2000
_COMMANDS_WITH_EXIT_ERROR = ("salloc", "sattach", "sbatch", "srun")


def fill_closed_streams() -> None:
    """Open /dev/null on each standard stream that is closed, as after `<&-`. A socket would else take its place."""
    while (null := os.open(os.devnull, os.O_RDWR)) < 3:
        os.set_inheritable(null, True)
    os.close(null)


def run(program: str, argv: list[str]) -> int:
    console = Console(program)
    fill_closed_streams()
    try:
        status: int = import_module(PROGRAMS[program]).main(argv, console)
        return status
    except SystemExit as done:  # after --help
        return int(done.code or 0)
    except Refused as refused:
        return _report_failure(Failure(refused.message, refused.detail), console)
    except Failure as failure:
        return _report_failure(failure, console)
    except BrokenPipeError:  # as in `squeue | head`
        _discard_unwritten_output()
        return 128 + signal.SIGPIPE
    except MemoryError:
        return _report_failure(Failure("out of memory"), console)
    except OSError as error:
        _discard_unwritten_output()
        message = f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error)
        return _report_failure(Failure(message), console)


def _discard_unwritten_output() -> None:
    """What could not be written is still in a buffer, and would fail once more at the exit."""
    try:
        sys.stdout.flush()
    except (OSError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _report_failure(failure: Failure, console: Console) -> int:
    """Returns the exit status."""
    for line in failure.lines:
        console.say(_shorten(line), failure.level)
    if isinstance(failure, UsageError):
        console.say_unprefixed(f'Try "{console.program} --help" for more information')
    if console.program not in _COMMANDS_WITH_EXIT_ERROR or failure.status not in (1, BAD_OPTION_STATUS):
        return failure.status
    return _slurm_exit_error() or (BAD_OPTION_STATUS if isinstance(failure, UsageError) else failure.status)


def _shorten(line: str) -> str:
    """The middle is left out, since that is where the line quotes the user's input."""
    if len(line) <= _MAX_ERROR_LENGTH:
        return line
    half = _MAX_ERROR_LENGTH // 2
    return f"{line[:half]}...{line[-half:]}"


def _slurm_exit_error() -> int:
    """The status that SLURM_EXIT_ERROR chooses for a command's own errors, or 0."""
    text = os.environ.get("SLURM_EXIT_ERROR", "")
    return int(text) % 256 if text.isdecimal() and len(text) < 10 else 0
