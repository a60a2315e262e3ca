"""Runs the program that writes and sends a job's summary (cli/summarize.py), as the job's user.

The user may have no job on this host. So the program is the installation's own, and gets none of the user's variables,
with which it could be made to run anything.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec

from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common import programs
from batchyard.daemon.common.link import JobSummarized, SummarizeJob
from batchyard.daemon.common.threads import ThreadPool

TIMEOUT = 40  # seconds

_MAX_THREADS = 16
_MAX_SUMMARY_CHARACTERS = 64 << 10
_PROGRAM = (sys.executable, "-I", "-X", "utf8", "-m", "batchyard.cli.summarize")


def can_act_as(uid: int) -> bool:
    return os.getuid() in (0, uid)


class Summarizer:
    def __init__(self, loop: EventLoop, on_done: Callable[[JobSummarized], object]) -> None:
        self._threads = ThreadPool(loop, _MAX_THREADS)
        self._on_done = on_done

    def start(self, command: SummarizeJob, conf: str) -> None:
        self._threads.run(partial(_run, command, conf), partial(self._report, command.number))

    def _report(self, number: int, outcome: Future[str]) -> None:
        if error := outcome.exception():
            problem = error.last_errors if isinstance(error, programs.ProgramError) else ""
            self._on_done(JobSummarized(number, problem=problem or str(error)))
        else:
            self._on_done(JobSummarized(number, outcome.result()[:_MAX_SUMMARY_CHARACTERS]))


def _run(command: SummarizeJob, conf: str) -> str:
    user = command.user
    if not can_act_as(user.uid):
        raise programs.ProgramError(f"slurmd is not run by root, so it cannot act as {user.name}")
    environment = {"PATH": os.defpath, "SLURM_CONF": conf, "HOME": os.path.expanduser(f"~{user.name}")}
    request = msgspec.json.encode(command.request).decode()
    return programs.run(_PROGRAM, environment, TIMEOUT, request, user if os.getuid() == 0 else None)
