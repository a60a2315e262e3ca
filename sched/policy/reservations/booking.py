"""One reservation as it stands on the fleet, and when it holds."""

from collections.abc import Iterator
from itertools import takewhile
from math import inf

from msgspec.structs import replace

from batchyard.conf.values.times import REPEATS, next_occurrence
from batchyard.sched.model.job import Job
from batchyard.sched.model.reservations import Reservation, ReservationInfo
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import NodeTable

_CYCLE = 15 * 86400  # two that repeat and have not met by then never do


class ResolvedReservation:
    """It never changes: a new record gets a new booking."""

    def __init__(self, record: Reservation, node_table: NodeTable) -> None:
        self.record, self.name, self.flags = record, record.name, frozenset(record.flags)
        self.nodes = node_table.bitmap_of(record.nodes)
        self.parts = {share.node: share.resources for share in record.parts}
        self.repeat = next((flag for flag in record.flags if flag in REPEATS), "")
        self.length = record.end - record.start
        self.floating, self.flexible = "TIME_FLOAT" in self.flags, "FLEX" in self.flags
        self.overlaps = not self.flags.isdisjoint(("MAINT", "OVERLAP"))
        self.mends = self.flags.isdisjoint(("MAINT", "STATIC", "SPEC_NODES"))  # it replaces nodes

    def window(self, now: float) -> tuple[float, float]:
        record = self.record
        if not self.floating:
            return record.start, record.end
        return now + record.lead, now + record.lead + self.length if record.timed else record.end

    def active(self, now: float) -> bool:
        return not self.floating and self.record.start <= now < self.record.end

    def open(self, now: float) -> bool:
        """Whether its jobs may start."""
        return (self.flexible or self.record.start <= now) and now < self.record.end

    def meets(self, start: float, end: float) -> bool:
        """Whether it is in the way of something that starts and ends then."""
        first, last = self.window(start)
        if end <= first or last <= first:
            return False
        return start < last or (bool(self.repeat) and next_occurrence(first, self.repeat, start - self.length) < end)

    def starts(self, after: float) -> Iterator[float]:
        """Of the occurrences that end later."""
        start = next_occurrence(self.record.start, self.repeat, after - self.length)
        while start < inf:
            yield start
            start = next_occurrence(self.record.start, self.repeat, start)

    def coincides(self, other: "ResolvedReservation", now: float) -> bool:
        if self.floating or other.floating:
            (start, end), (first, last) = self.window(now), other.window(now)
            return start < last and first < end
        if not self.repeat:
            return other.meets(self.record.start, self.record.end)
        if not other.repeat:
            return self.meets(other.record.start, other.record.end)
        both = max(self.record.start, other.record.start)
        near = takewhile(lambda start: start < both + _CYCLE, self.starts(both))
        return any(other.meets(start, start + self.length) for start in near)

    def outranks(self, other: "ResolvedReservation") -> bool:
        """Whether its jobs may use what both have."""
        return "MAINT" in self.flags or (self.overlaps and "MAINT" not in other.flags)

    def lends_to(self, job: Job) -> bool:
        warning, delay = job.spec.warning, self.record.max_start_delay
        return bool(delay and warning and warning.overlaps_reservation and warning.lead_time <= delay)

    def binds(self, job: Job) -> bool:
        """Whether the job must end with it. One that was only drawn in by MAGNETIC need not."""
        return bool(job.spec.reservation) and not self.flexible

    def info(self, cluster: ClusterState) -> ReservationInfo:
        cores = cpus = 0
        for node in cluster.node_table.in_order(self.nodes):
            machine = node.resources.node_class
            count = self.parts.get(node.name, machine.total).cpus.bit_count()
            cores, cpus = cores + count // machine.threads, cpus + count
        start, end = self.window(cluster.now)
        return ReservationInfo(replace(self.record, start=start, end=end), self.active(cluster.now), cores, cpus)
