"""One reason why a job waits, with all that explaining it may draw on."""

from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from batchyard.conf.records import PartitionConf
from batchyard.sched.explain import jobs_ahead
from batchyard.sched.explain.words import HELD_BY, id_of
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.policy.partitions import sched_class_in
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.will_run import hypothetical_entries
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import QueueEntry
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.slicing import Work, finish
from batchyard.sched.state.timeline import FOREVER, BackfillReservation

_PLACES = 2  # of one job in one partition, that are forecast


@dataclass
class Case:
    cluster: ClusterState
    caller: Identity
    job: Job
    reason: str
    partition_name: str
    earliest: float = 0  # when the reason ends, where an explanation has found that out
    _ahead: list[jobs_ahead.JobsAhead] = field(default_factory=list)

    @property
    def partition(self) -> PartitionConf:
        return self.cluster.node_table.partitions[self.partition_name]

    @property
    def where(self) -> str:
        return f"partition {self.partition_name}"

    @property
    def queued(self) -> bool:
        lanes = self.cluster.queue.classes_of.get(self.job.id, ())
        return any(job_class.sched_class.partition == self.partition_name for job_class in lanes)

    @cached_property
    def places(self) -> list[QueueEntry]:
        """One, and one more for each further reservation that it could run in."""
        cluster, job, name = self.cluster, self.job, self.partition_name
        lanes = (
            job_class
            for job_class in cluster.queue.classes_of.get(job.id, ())
            if job_class.sched_class.partition == name
        )
        queued = [QueueEntry(job_class.members[job.id], job_class) for job_class in lanes]
        return queued or hypothetical_entries(cluster, job, [name] * (name in cluster.node_table.partitions))

    @cached_property
    def sched_class(self) -> SchedClass:
        return (
            self.places[0].job_class.sched_class
            if self.places
            else sched_class_in(self.cluster, self.job.spec, self.partition)
        )

    @cached_property
    def outlook(self) -> AvailabilityWindow:
        """Were it first in the queue."""
        now, duration = self.cluster.now, self.places[0].job_class.key.duration if self.places else FOREVER
        return AvailabilityWindow(self.cluster, self.job, self.sched_class, now, now + duration)

    def look_ahead(self) -> Work[list[jobs_ahead.JobsAhead]]:
        """For its first places. It is the long part of a forecast, so whoever can yield does it beforehand."""
        for place in self.places[len(self._ahead) : _PLACES]:
            self._ahead.append((yield from jobs_ahead.find_jobs_ahead(self.cluster, place)))
        return self._ahead

    @cached_property
    def forecast(self) -> tuple[BackfillReservation | None, bool]:
        earliest = max(self.earliest, self.job.not_before)
        places = zip(self.places, finish(self.look_ahead()), strict=False)
        found = [jobs_ahead.estimate_start(self.cluster, self.job, place, ahead, earliest) for place, ahead in places]
        return min(
            found, key=lambda each: each[0].start if each[0] else inf, default=jobs_ahead.StartEstimate(None, False)
        )

    def hides(self, data: str) -> bool:
        return self.cluster.auth.hides(data, self.caller)

    def sees(self, other: Job) -> bool:
        return (
            other.owner.uid == self.caller.uid
            or not self.hides("jobs")
            or self.cluster.auth.can_manage(self.caller, other)
        )

    def name(self, other: Job) -> str:
        if not self.sees(other):
            return "another user's job"
        return f"job {id_of(other)} of {other.owner.name or other.owner.uid}"

    def holder(self, other: Job, what: str) -> Line:
        if not self.sees(other):
            return Line(HELD_BY, "other users' jobs")
        text, end = f"{self.name(other)}: {what}", self.cluster.timeline.end_of[other.id]
        if other.completing or other.state is JobState.SUSPENDED:
            return Line(HELD_BY, f"{text}, {other.shown_state.lower()}")
        return (
            Line(HELD_BY, f"{text}, with no time limit") if self.is_far(end) else Line(HELD_BY, f"{text}, until", end)
        )

    def is_far(self, time: float) -> bool:
        """Whether it only stands for the end of a job that has no time limit."""
        return time > self.cluster.now + FOREVER / 2
