"""The index of a job array's records."""

from collections import Counter
from dataclasses import dataclass, field

from batchyard.sched.model.job import Exit, Job, JobSpec
from batchyard.sched.state.pending_queue import JobClassKey

_SPECS_KEPT = 3  # of an array: as it waits, as it starts, and as it is being updated


@dataclass(slots=True)
class Array:
    """The ids of an array's records in memory."""

    tasks: dict[int, int] = field(default_factory=dict)  # by task id
    members: set[int] = field(default_factory=set)
    bundles: set[int] = field(default_factory=set)  # those that have `pending_tasks`
    pending: set[int] = field(default_factory=set)
    running: set[int] = field(default_factory=set)  # or completing
    failures: Counter[Exit] = field(default_factory=Counter)  # how many finished records failed with each
    throttles: dict[JobClassKey, int] = field(default_factory=dict)  # of the lanes that its tasks are or were in
    specs: tuple[JobSpec, ...] = ()  # the last few that its records were saved with
    began: bool = False

    @property
    def finished(self) -> bool:
        return not (self.pending or self.running)

    def share_spec(self, job: Job) -> bool:
        """Gives the task the spec of its siblings if that is equal, so that it is kept and encoded only once."""
        for spec in self.specs:
            if spec is job.spec or spec == job.spec:
                job.spec = spec
                return True
        self.specs = (job.spec, *self.specs[: _SPECS_KEPT - 1])
        return False
