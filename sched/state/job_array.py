"""The index of a job array's records. lifecycle/arrays.py explains them."""

from collections import Counter
from dataclasses import dataclass, field

from batchyard.sched.model.job import Exit, Job, JobSpec
from batchyard.sched.state.pending_queue import JobClassKey

_SPECS_KEPT = 3  # an array's spec as it waits, as it starts, and as it is being updated


@dataclass(slots=True)
class JobArray:
    """The records of one array that are in memory, by their job ids."""

    records: set[int] = field(default_factory=set)  # all of them
    record_of_task: dict[int, int] = field(default_factory=dict)  # those of single tasks, by task id
    meta_records: set[int] = field(default_factory=set)  # those that have `pending_tasks`
    pending: set[int] = field(default_factory=set)
    never_satisfied: set[int] = field(default_factory=set)  # the pending ones whose dependency has failed
    running: set[int] = field(default_factory=set)  # those that hold nodes
    failures: Counter[Exit] = field(default_factory=Counter)  # how many finished records failed with each exit
    throttled_classes: dict[JobClassKey, int] = field(default_factory=dict)  # the task limit of each job class
    specs: tuple[JobSpec, ...] = ()  # the last few that its records were saved with
    has_started: bool = False  # some task has
    idle_gpu_reported: bool = False  # --notify has told of some task's, since the controller started

    @property
    def finished(self) -> bool:
        return not (self.pending or self.running)

    @property
    def is_stuck(self) -> bool:
        """Whether it has tasks left, and none of them can ever start."""
        return bool(self.pending) and not self.running and len(self.never_satisfied) == len(self.pending)

    def share_spec(self, job: Job) -> bool:
        """Give the task an equal spec of its siblings, so that it is kept and encoded once. Say if there was one."""
        for spec in self.specs:
            if spec is job.spec or spec == job.spec:
                job.spec = spec
                return True
        self.specs = (job.spec, *self.specs[: _SPECS_KEPT - 1])
        return False
