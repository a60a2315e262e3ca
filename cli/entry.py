"""Runs the command that a program's name stands for, and turns its failures into lines and an exit status."""

import os
import signal
import sys
from importlib import import_module

from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.options import UsageError
from batchyard.sched.model.replies import Refused

# Each module has `main(argv, console) -> int`; those of Slurm's commands also have their table, `COMMAND`.
PROGRAMS = {
    "batchyard": "batchyard.cli.batchyard.main",
    "sacct": "batchyard.cli.sacct",
    "sacctmgr": "batchyard.cli.sacctmgr.main",
    "salloc": "batchyard.cli.salloc",
    "sbatch": "batchyard.cli.sbatch",
    "scancel": "batchyard.cli.scancel",
    "scontrol": "batchyard.cli.scontrol.main",
    "sdiag": "batchyard.cli.sdiag",
    "sinfo": "batchyard.cli.sinfo",
    "sprio": "batchyard.cli.sprio",
    "squeue": "batchyard.cli.squeue",
    "srun": "batchyard.cli.srun.main",
    "sshare": "batchyard.cli.sshare",
    "sstat": "batchyard.cli.sstat",
}
_LONGEST_LINE = 2000


def fill_closed_streams() -> None:
    """Or a socket would take the place of one, as after `<&-`."""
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
        return _report(Failure(refused.message, refused.detail), console)
    except Failure as failure:
        return _report(failure, console)
    except BrokenPipeError:  # as in `squeue | head`
        _drop_output()
        return 128 + signal.SIGPIPE
    except MemoryError:
        return _report(Failure("out of memory"), console)
    except OSError as error:
        _drop_output()
        return _report(
            Failure(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error)), console
        )


def _drop_output() -> None:
    """What could not be written is still in a buffer, and would fail once more at the exit."""
    try:
        sys.stdout.flush()
    except (OSError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _report(failure: Failure, console: Console) -> int:
    for line in failure.lines:
        if len(line) > _LONGEST_LINE:  # the quoted input is in the middle
            line = f"{line[: _LONGEST_LINE // 2]}...{line[-_LONGEST_LINE // 2 :]}"
        console.say(line, failure.level)
    if isinstance(failure, UsageError):
        console.say_unprefixed(f'Try "{console.program} --help" for more information')
    chosen = os.environ.get("SLURM_EXIT_ERROR", "") if console.program in ("salloc", "sbatch", "srun") else ""
    status = int(chosen) % 256 if chosen.isdecimal() and len(chosen) < 10 else 0
    return status if status and failure.status == 1 else failure.status
