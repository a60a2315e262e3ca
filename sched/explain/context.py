"""What the lines of one reason draw on, and the lines that many reasons share: a job in the way, and the start."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from batchyard.conf.records import PartitionConf
from batchyard.sched.explain.jobs_ahead import JobsAhead, StartEstimate, estimate_start, find_jobs_ahead
from batchyard.sched.model.explanation_text import HELD_BY, START, format_hosts, format_job_id
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.policy.partitions import sched_class_in
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.will_run import hypothetical_entries
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, QueueEntry
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.slicing import Work, finish
from batchyard.sched.state.timeline import FOREVER, LICENSES

_MAX_ESTIMATED_ENTRIES = 2  # of one job in one partition


@dataclass
class ExplanationContext:
    """One job, with one reason in one partition, as one caller may see it. What is costly is worked out only once."""

    cluster: ClusterState
    caller: Identity
    job: Job  # a copy
    reason: str
    partition_name: str  # the partition may no longer exist
    reason_end_time: float = 0  # if the reason's lines find this out, they set it before `start_estimate` is read
    _jobs_ahead: list[JobsAhead] = field(default_factory=list)  # for each of the first `queue_entries`

    # The job in the partition.

    @property
    def partition(self) -> PartitionConf:
        return self.cluster.node_table.partitions[self.partition_name]

    @property
    def partition_exists(self) -> bool:
        return self.partition_name in self.cluster.node_table.partitions

    @property
    def partition_label(self) -> str:
        return f"partition {self.partition_name}"

    @property
    def is_queued(self) -> bool:
        return bool(self._job_classes())

    def _job_classes(self) -> list[JobClass]:
        in_any_partition = self.cluster.queue.classes_of.get(self.job.id, ())
        return [each for each in in_any_partition if each.sched_class.partition == self.partition_name]

    @cached_property
    def queue_entries(self) -> list[QueueEntry]:
        """Those that the job has, or would have: one, and one more for each further reservation that it could use."""
        if job_classes := self._job_classes():
            return [QueueEntry(job_class.members[self.job.id], job_class) for job_class in job_classes]
        partition_names = [self.partition_name] if self.partition_exists else []
        return hypothetical_entries(self.cluster, self.job, partition_names)

    @cached_property
    def sched_class(self) -> SchedClass:
        if self.queue_entries:
            return self.queue_entries[0].job_class.sched_class
        return sched_class_in(self.cluster, self.job.spec, self.partition)

    @cached_property
    def window(self) -> AvailabilityWindow:
        """What the job could have from now on, were it first in the queue."""
        now = self.cluster.now
        duration = self.queue_entries[0].job_class.key.duration if self.queue_entries else FOREVER
        return AvailabilityWindow(self.cluster, self.job, self.sched_class, now, now + duration)

    # The start.

    def jobs_ahead(self) -> Work[list[JobsAhead]]:
        """For each of the first entries. This is the long part of an estimate, so who can yield calls it beforehand."""
        for entry in self.queue_entries[len(self._jobs_ahead) : _MAX_ESTIMATED_ENTRIES]:
            ahead = yield from find_jobs_ahead(self.cluster, entry)
            self._jobs_ahead.append(ahead)
        return self._jobs_ahead

    @cached_property
    def start_estimate(self) -> StartEstimate:
        not_before = max(self.reason_end_time, self.job.not_before)
        estimates = [
            estimate_start(self.cluster, self.job, entry, ahead, not_before)
            for entry, ahead in zip(self.queue_entries, finish(self.jobs_ahead()), strict=False)
        ]
        if not estimates:
            return StartEstimate(None, is_rough=False)
        return min(estimates, key=lambda each: each.reservation.start if each.reservation else inf)

    def is_indefinite(self, time: float) -> bool:
        """Whether a time only stands for the end of a job that has no time limit."""
        return time > self.cluster.now + FOREVER / 2

    # What the caller may see.

    def hides(self, data: str) -> bool:
        """Whether PrivateData hides this kind of data, such as "nodes", from the caller."""
        return self.cluster.auth.hides(data, self.caller)

    def can_see(self, other: Job) -> bool:
        return self.cluster.auth.can_see(self.caller, other)

    def describe_job(self, other: Job) -> str:
        if not self.can_see(other):
            return "another user's job"
        return f"job {format_job_id(other)} of {other.owner.name or other.owner.uid}"


def held_by_line(context: ExplanationContext, holder: Job, resources: str) -> Line:
    """Says which job holds the resources, and until when."""
    if not context.can_see(holder):
        return Line(HELD_BY, "other users' jobs")
    text = f"{context.describe_job(holder)}: {resources}"
    if holder.completing or holder.state is JobState.SUSPENDED:
        return Line(HELD_BY, f"{text}, {holder.shown_state.lower()}")
    end = context.cluster.timeline.end_of[holder.id]
    if context.is_indefinite(end):
        return Line(HELD_BY, f"{text}, with no time limit")
    return Line(HELD_BY, f"{text}, until", end)


def estimated_start(context: ExplanationContext) -> Iterator[Line]:
    estimate = context.start_estimate
    reservation = estimate.reservation
    if not reservation and estimate.is_rough:
        yield Line(START, "not worked out for so large a job: see `squeue --start`")
    elif not reservation:
        yield Line(START, "unknown, since the nodes that it needs are not to be had")
    elif context.is_indefinite(reservation.start):
        yield Line(START, "unknown, since jobs in its way have no time limit")
    elif estimate.is_rough:
        yield Line(START, "if jobs use all their time, some time after", reservation.start)
    else:
        nodes = format_hosts(name for name in reservation.by_node if name != LICENSES)
        yield Line(START, f"if jobs use all their time, on {nodes} at", reservation.start)
