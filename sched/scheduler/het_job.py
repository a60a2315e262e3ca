"""Schedules a heterogeneous job, whose components start at the same moment or not at all.

The components are side by side in the queue, each in classes of its own. When a pass comes to any of them, it deals
with them all: it starts them, blocks them, or makes backfill reservations for them that begin at the same time.

Method: the components are placed one by one (policy/het_jobs.py). Those that have been placed are handed to the next
one's AvailabilityWindow as backfill reservations, so their resources are taken and the limits count them.

A heterogeneous job preempts no other, and its --time-min is not used.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple, Self

from batchyard.sched.lifecycle import reservation_schedule
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap, union
from batchyard.sched.model.job import Job
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy import het_jobs, reservation_access
from batchyard.sched.policy.limits import LimitViolation
from batchyard.sched.scheduler import job_start
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.earliest_start import SOON, earliest_reservation, new_reservation
from batchyard.sched.scheduler.job_start import NoRoom
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import NODES_CHANGED, Blocked, QueueEntry
from batchyard.sched.state.timeline import BackfillReservation

_MAX_START_TIMES = 32  # that are tried for one job's reservations

OpenNodes = Callable[[QueueEntry], NodeBitmap]  # the nodes that a pass leaves to a component


class HetComponent(NamedTuple):
    job: Job
    entries: list[QueueEntry]  # one for each partition and reservation that it could run in


class PlacedComponent(NamedTuple):
    entry: QueueEntry
    selection: Selection
    reservation: BackfillReservation  # the same resources, as the later components see them

    @property
    def nodes(self) -> NodeBitmap:
        return self.reservation.nodes


class HetJob:
    def __init__(self, cluster: ClusterState, components: list[HetComponent]) -> None:
        self.components = components
        self.ids = [component.job.id for component in components]
        self._cluster = cluster
        self._sched_classes = [[entry.job_class.sched_class for entry in each.entries] for each in components]

    @classmethod
    def from_queue(cls, cluster: ClusterState, job: Job) -> Self | None:
        """The heterogeneous job of which this is a component; None if some component is not in the queue."""
        components = []
        for job_id in job.het_ids:
            if job_id not in cluster.queue.classes_of:
                return None
            entries = [QueueEntry(each.members[job_id], each) for each in cluster.queue.classes_of[job_id]]
            components.append(HetComponent(cluster.jobs[job_id], entries))
        return cls(cluster, components)

    @property
    def entries(self) -> list[QueueEntry]:
        return [entry for component in self.components for entry in component.entries]

    # Starting.

    def select(
        self, open_nodes: OpenNodes, ahead: Sequence[BackfillReservation] = ()
    ) -> list[PlacedComponent] | NoRoom | LimitViolation:
        """Chooses the resources on which all the components could start now. Changes nothing."""
        violations = []

        def choose(window: AvailabilityWindow, nodes: NodeBitmap) -> Selection | None:
            selected = job_start.select(self._cluster, window, nodes)
            if isinstance(selected, LimitViolation):
                violations.append(selected)
            return selected if isinstance(selected, Selection) else None

        if placed := self._place(self._cluster.now, ahead, open_nodes, choose):
            return placed
        return violations[0] if violations else NoRoom()

    def commit(self, placed: list[PlacedComponent]) -> list[Job]:
        return job_start.commit_together(self._cluster, [(each.entry, each.selection) for each in placed])

    def _place(
        self,
        start: float,
        ahead: Sequence[BackfillReservation],
        open_nodes: OpenNodes,
        choose: Callable[[AvailabilityWindow, NodeBitmap], Selection | None],
    ) -> list[PlacedComponent] | None:
        cluster = self._cluster
        of_other_jobs = [each for each in ahead if each.job not in self.ids]

        def place(het_offset: int, nodes: NodeBitmap, earlier: list[PlacedComponent]) -> PlacedComponent | None:
            job, entries = self.components[het_offset]
            in_the_way = [*of_other_jobs, *(each.reservation for each in earlier)]
            for entry in entries:
                sched_class = entry.job_class.sched_class
                end = start + entry.job_class.key.duration
                window = AvailabilityWindow(cluster, job, sched_class, start, end, in_the_way)
                offered = nodes & open_nodes(entry) & sched_class.nodes & cluster.node_table.usable
                if selection := choose(window, offered):
                    reservation = new_reservation(cluster, job, entry, selection, start, end)
                    return PlacedComponent(entry, selection, reservation)
            return None

        return het_jobs.place_together(self._sched_classes, place)

    # Blocking.

    def find_block(self) -> Blocked | None:
        """What keeps the job back, where more room would not help it."""
        for job, entries in self.components:
            blocks = [self._block_of(job, entry) for entry in entries]
            if all(blocks):
                return blocks[0]
        node_table = self._cluster.node_table
        if het_jobs.fit_together_when_idle(self._cluster, self._sched_classes, node_table.usable):
            return None
        if not het_jobs.fit_together_when_idle(self._cluster, self._sched_classes, ALL_BITS):  # as after an update
            return Blocked(PendingReason.BAD_CONSTRAINTS, NODES_CHANGED)
        launchable = union(entry.job_class.sched_class.nodes for entry in self.entries) & node_table.launchable
        return Blocked(PendingReason.WAITING_FOR_NODES if launchable else PendingReason.NODES_DOWN, NODES_CHANGED)

    def _block_of(self, job: Job, entry: QueueEntry) -> Blocked | None:
        return (
            job_start.blocked_by_limit(self._cluster, job, entry.job_class)
            or job_start.blocked_by_missing_nodes(self._cluster, entry.job_class)
            or reservation_schedule.block_on_reservation(self._cluster, job, entry.job_class)
        )

    def block(self, blocked: Blocked) -> None:
        """Blocks every component, so that none holds any nodes."""
        queue = self._cluster.queue
        for job, entries in self.components:
            for entry in entries:
                queue.block(entry.job_class, blocked)
            job.reason = queue.reason(job.id)

    # Planning.

    def earliest_reservations(self, ahead: list[BackfillReservation], until: float = inf) -> list[BackfillReservation]:
        """One for each component, beside those `ahead`; or none, if they could not all start before `until`."""
        ahead = [each for each in ahead if each.job not in self.ids]
        first = max(self._earliest_alone(component, ahead, until) for component in self.components)
        for start in self._start_times(first, ahead, until):
            if placed := self._place(start, ahead, lambda _: ALL_BITS, AvailabilityWindow.choose):
                return [each.reservation for each in placed]
        return []

    def _earliest_alone(self, component: HetComponent, ahead: list[BackfillReservation], until: float) -> float:
        job, entries = component
        found = (earliest_reservation(self._cluster, job, entry, ahead, job.not_before, until) for entry in entries)
        return min((reservation.start for reservation in found if reservation), default=inf)

    def _start_times(self, first: float, ahead: list[BackfillReservation], until: float) -> Iterator[float]:
        """`first`, and the later times at which room grows. Of many, an even sample is taken, and the last."""
        if first >= until:
            return
        yield first
        cluster = self._cluster
        ends = {max(end, cluster.now + SOON) for end, _ in cluster.timeline.ends}
        ends.update(each.end for each in (*ahead, *cluster.timeline.nominations.values()))
        for component in self.components:
            ends.update(reservation_access.access_change_times(cluster, component.job))
        latest_first = sorted((end for end in ends if first < end < until), reverse=True)
        stride = 1 + len(latest_first) // _MAX_START_TIMES
        yield from reversed(latest_first[::stride])
