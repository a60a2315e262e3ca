"""Decides when a task has ended under --wait-for-children.

The supervisor is a subreaper, so the processes that a task leaves behind become its children. Each then stands for the
task among the running ones, and so is signalled and measured as the task. The task ends with the last of them, and its
exit is that of its first process.
"""

from collections.abc import Container

from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.local_step import LocalStep, Task
from batchyard.sched.model.job import Exit


class TaskChildren:
    """`running` has the tasks by pid, and is shared with the TaskGroup."""

    def __init__(self, local: LocalStep, running: dict[int, Task]) -> None:
        self._program = local.program
        self._running = running
        self._first_exits: dict[int, Exit] = {}  # by rank

    def on_process_end(self, task: Task, exit: Exit, others: Container[int]) -> Exit | None:
        """The task's exit, or None if it runs on. `others` are the supervisor's children that belong to no task."""
        if not self._program.wait_for_children:
            return exit
        first_exit = self._first_exits.setdefault(task.rank, exit)
        if first_exit.status and self._program.kill_on_bad_exit:
            return first_exit
        for pid in process_tree.own_children():
            if pid not in self._running and pid not in others and _may_belong_to(pid, task):
                self._running[pid] = task
        has_processes = any(each is task for each in self._running.values())
        return None if has_processes else first_exit


def _may_belong_to(pid: int, task: Task) -> bool:
    """A process that has cleared its environment is taken by whichever task finds it first."""
    return process_tree.variable_of(pid, b"SLURM_PROCID") in (None, b"%d" % task.rank)
