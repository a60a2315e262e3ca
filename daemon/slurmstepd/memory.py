"""Measures a step and its job against their memory limits, for OverMemoryKill.

Each supervisor measures the processes beneath it against its step's limit. It also leaves its pid in the step's folder,
so that the job's first step on the node can measure all of them together against the job's limit. That is the batch
script where there is one, whose end is the job's.
"""

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.context import SUPERVISOR_PID, parse_step_directory_name
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.sched.model.step import step_label


class Excess(NamedTuple):
    subject: str  # the step or the job, as in a log
    used: int  # bytes
    limit: int


class MemoryWatch:
    def __init__(self, plan: LocalStep) -> None:
        self._plan = plan
        self._pid_link = os.path.join(plan.folder, SUPERVISOR_PID)
        with contextlib.suppress(OSError):  # the spool is full, so the step counts only against its own limit
            os.symlink(str(os.getpid()), self._pid_link)

    def close(self) -> None:
        """The supervisor may go on to another job's step."""
        with contextlib.suppress(OSError):
            os.unlink(self._pid_link)

    def excess(self) -> Excess | None:
        """A step with no memory of its own has its job's limit, as in a cgroup."""
        plan, snapshot = self._plan, process_tree.ProcessTree()
        job_limit = plan.job_share.resources.memory << 20
        step_limit = plan.share.resources.memory << 20 or job_limit
        step = f"StepId={plan.job.id}.{step_label(plan.step.id)}"
        if excess := _measure(step, snapshot.beneath(os.getpid()), step_limit):
            return excess
        supervisors = self._supervisors_of_job()
        if len(supervisors) < 2 or min(supervisors) != plan.step.id:
            return None
        members = (pid for supervisor in supervisors.values() for pid in snapshot.beneath(supervisor))
        return _measure(f"JobId={plan.job.id}", members, job_limit)

    def _supervisors_of_job(self) -> dict[int, int]:
        """Their pids, by step."""
        spool, own = self._plan.context.spool, self._plan.step.key
        found = {}
        with contextlib.suppress(OSError):
            for name in os.listdir(spool):
                key = parse_step_directory_name(name)
                if key and (key.job, key.run) == (own.job, own.run):
                    with contextlib.suppress(OSError):
                        found[key.step] = int(os.readlink(os.path.join(spool, name, SUPERVISOR_PID)))
        return found


def _measure(subject: str, processes: Iterable[int], limit: int) -> Excess | None:
    """A page that several processes share counts once, or a program that forks workers would seem many times its size.

    Working that out is slow, so the sum of their resident sizes, which is never less, is tried first.
    """
    pids = list(processes)
    if not limit or sum(map(process_tree.resident_size, pids)) <= limit:
        return None
    used = sum(map(process_tree.proportional_size, pids))
    return Excess(subject, used, limit) if used > limit else None
