"""The advance reservations, their times, and the jobs that use them.

The logic is elsewhere:

    policy/reservation_access.py        what a job may use, inside a reservation or beside one
    policy/reservation_changes.py       what scontrol's changes make of a reservation's record
    policy/reservation_nodes.py         which nodes a reservation gets
    policy/reservation_views.py         a reservation as the commands and the history get it
    lifecycle/reservation_schedule.py   what happens as reservations begin, recur and end
"""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from math import inf

from batchyard.conf.records import Settings
from batchyard.conf.values.times import REPEATS, next_occurrence
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap
from batchyard.sched.model.job import Job
from batchyard.sched.model.reservations import Reservation, ReservationOccurrence
from batchyard.sched.model.resources import Resources
from batchyard.sched.state.node_table import NodeTable
from batchyard.sched.state.sched_class import SchedClass

RESERVATIONS_CHANGED = "reservations"  # what a job that reservations keep out is blocked on

_RECURRENCE_CYCLE = 15 * 86400  # two recurring reservations that have not met within this time never do


class ResolvedReservation:
    """A reservation's record, with its nodes as a bitmap and its flags decoded.

    It never changes: a new record gets a new object, so caches can go by identity.
    """

    def __init__(self, record: Reservation, node_table: NodeTable) -> None:
        self.record = record
        self.name = record.name
        self.flags = frozenset(record.flags)
        self.nodes = node_table.bitmap_of(record.nodes)
        # By node, the cores and devices that it has; empty if it has whole nodes.
        self.partial_nodes = {allocation.node: allocation.resources for allocation in record.partial_nodes}
        self.recurrence = next((flag for flag in record.flags if flag in REPEATS), "")  # such as DAILY
        self.duration = record.end - record.start
        self.floating = "TIME_FLOAT" in self.flags  # its start stays a fixed time ahead, so it never begins
        self.flexible = "FLEX" in self.flags  # its jobs may start before it, outlast it, and use other nodes
        self.confines_jobs = not self.flexible and "ANY_NODES" not in self.flags  # to its own nodes
        self.may_overlap = not self.flags.isdisjoint(("MAINT", "OVERLAP"))
        self.replaces_down_nodes = self.flags.isdisjoint(("MAINT", "STATIC", "SPEC_NODES"))

    def start_time(self, now: float) -> float:
        """Return the start of the current or next occurrence."""
        return now + self.record.start_offset if self.floating else self.record.start

    def end_time(self, now: float) -> float:
        """Return the end of the current or next occurrence."""
        if self.floating and self.record.has_duration:
            return now + self.record.start_offset + self.duration
        return self.record.end

    def is_active(self, now: float) -> bool:
        return not self.floating and self.record.start <= now < self.record.end

    def lets_jobs_start(self, now: float) -> bool:
        return (self.flexible or self.record.start <= now) and now < self.record.end

    def intersects(self, start: float, end: float) -> bool:
        """Whether some occurrence is in the way of a job that starts and ends at these times."""
        own_start = self.start_time(start)
        if end <= own_start:
            return False
        own_end = self.end_time(start)
        if own_end <= own_start:
            return False
        if start < own_end:
            return True
        return bool(self.recurrence) and next_occurrence(own_start, self.recurrence, start - self.duration) < end

    def occurrence_starts(self, ending_after: float) -> Iterator[float]:
        """Yield the starts of the occurrences that end after a time. If it recurs, there is no last one."""
        start = next_occurrence(self.record.start, self.recurrence, ending_after - self.duration)
        while start < inf:
            yield start
            start = next_occurrence(self.record.start, self.recurrence, start)

    def overlaps_in_time(self, other: "ResolvedReservation", now: float) -> bool:
        if self.floating or other.floating:
            return self.start_time(now) < other.end_time(now) and other.start_time(now) < self.end_time(now)
        if not self.recurrence:
            return other.intersects(self.record.start, self.record.end)
        if not other.recurrence:
            return self.intersects(other.record.start, other.record.end)
        both_begun = max(self.record.start, other.record.start)
        for start in self.occurrence_starts(both_begun):
            if start >= both_begun + _RECURRENCE_CYCLE:
                break
            if other.intersects(start, start + self.duration):
                return True
        return False

    def takes_precedence_over(self, other: "ResolvedReservation") -> bool:
        """Whether its jobs may use what both reservations have."""
        return "MAINT" in self.flags or (self.may_overlap and "MAINT" not in other.flags)

    def lends_to(self, job: Job) -> bool:
        """Whether an outside job may use it until it is needed: one with --signal=R: within its MaxStartDelay."""
        warning = job.spec.warning
        if not (self.record.max_start_delay and warning and warning.overlaps_reservation):
            return False
        return warning.lead_time <= self.record.max_start_delay

    def ends_job(self, job: Job) -> bool:
        """Whether a job in it must end with it. One that was only drawn in by MAGNETIC need not."""
        return bool(job.spec.reservation) and not self.flexible


@dataclass(frozen=True, eq=False, slots=True)
class ReservationAccess:
    """What reservations leave to a job over a span of time.

    Jobs that have the same access should get the same object, since backfill then tries only one of them.
    """

    nodes: NodeBitmap = ALL_BITS
    withheld: dict[str, Resources] = field(default_factory=dict)  # from what is free; by node, or LICENSES
    maintenance: bool = False  # a MAINT reservation is among those in the way


FULL_ACCESS = ReservationAccess()
NO_ACCESS = ReservationAccess(nodes=0)


@dataclass(slots=True)
class ReservationCache:
    """What holds until a reservation or the conf changes."""

    # A class of jobs, narrowed to a reservation's nodes.
    sched_classes: dict[tuple[SchedClass, ResolvedReservation], SchedClass] = field(default_factory=dict)
    # By the job's own reservation, those in its way, and the licenses that those withhold.
    accesses: dict[tuple[object, ...], ReservationAccess] = field(default_factory=dict)
    # Whether a class could run with an access on a set of usable nodes, if those were idle.
    fits: dict[tuple[SchedClass, ReservationAccess, int], bool] = field(default_factory=dict)


@dataclass(slots=True)
class NodeReplacement:
    """What is needed to decide when to replace a reservation's nodes, and with which."""

    last_usable: NodeBitmap  # the nodes that were usable at the last look
    on_probation: int = 0  # nodes that have only just come back, and so replace no others yet
    probation_end: float = inf
    next_search: float = inf  # while nodes are to be replaced, the earliest time at which a job's change causes a try


class ReservationManager:
    def __init__(self, stored: Collection[object], node_table: NodeTable) -> None:
        records = sorted((entry for entry in stored if isinstance(entry, Reservation)), key=lambda each: each.serial)
        self.by_name = {record.name: ResolvedReservation(record, node_table) for record in records}
        occurrences = (entry for entry in stored if isinstance(entry, ReservationOccurrence))
        self.history = deque(sorted(occurrences, key=lambda each: each.end))  # those that have ended, the oldest first
        self.active: set[str] = set()  # those that were active at the last tick
        self.jobs: dict[str, set[int]] = {}  # by reservation, the unfinished jobs that wait for it or run in it
        self.names_by_job: dict[int, list[str]] = {}  # the same, the other way round
        self.idle_since: dict[str, float] = {}  # by reservation, when its last job left; for PURGE_COMP
        self.borrowers: set[int] = set()  # the running jobs that gave --signal=R:
        self.recalled: set[int] = set()  # those that the next tick is to preempt
        self.replacement = NodeReplacement(node_table.usable)
        self.cache = ReservationCache()
        self.next_event = inf  # when the next tick is due

    def wake_by(self, time: float) -> None:
        self.next_event = min(self.next_event, time)

    def job_end_time(self, job: Job, settings: Settings) -> float:
        """Return when a job that runs in a reservation is ended with it: ResvOverRun after its occurrence ends."""
        reservation = self.by_name.get(job.reservation)
        if not reservation or not reservation.ends_job(job) or settings.reservation_over_run is None:
            return inf
        record = reservation.record
        occurrence_end = next((end for end in record.past_ends if end > job.start_time), record.end)
        return occurrence_end + settings.reservation_over_run * 60
