"""Whether the scheduler would start a job now, if it were queued: the test of each suggestion that `why` makes.

A dry run has no scheduling rules of its own. It asks the main pass's HeldResources what the jobs ahead leave open. If
that is not enough, it asks a BackfillQueue how far a pass would look, has a BackfillPlanner make the reservations on a
scratch copy of the timeline, and calls `select` beside them. It never calls `commit`, so nothing is changed.

What it adds is a bound on the work, and caution: where the bound is reached or the answer is in doubt, it says no.
"""

from functools import cached_property
from itertools import takewhile

from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy import limits
from batchyard.sched.policy.limits import LimitViolation, min_counted_tres
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.backfill import BackfillPlanner, BackfillQueue, is_outdated
from batchyard.sched.scheduler.job_start import NoRoom, select
from batchyard.sched.scheduler.main_pass import HeldResources
from batchyard.sched.scheduler.will_run import still_queued
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, QueueEntry, SortKey
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.timeline import BackfillReservation

MARGIN = 60  # seconds for which the answer must stay true, while the user reads it and acts on it
_RESERVATION_WORK = 20_000  # reservations that are made, times the cluster's nodes
_MIN_RESERVATIONS = 4
_MAX_RESERVATIONS = 40
_MAX_RESERVED_NODES = 1000  # no reservation is made for a job that needs more
_NODE_WORK = 20_000  # nodes that are offered, over all tries
_EXTRA_NODES = 64  # that are offered in one try, beyond those that the job needs


class WorkBudget:
    """What one explanation may still cost, so that no size of cluster or queue lets it stall the controller."""

    def __init__(self, cluster: ClusterState) -> None:
        affordable = _RESERVATION_WORK // max(1, len(cluster.node_table.nodes))
        self.reservations = max(_MIN_RESERVATIONS, min(_MAX_RESERVATIONS, affordable))
        self.nodes = _NODE_WORK

    @property
    def spent(self) -> bool:
        return self.nodes < 0

    def refill_nodes(self) -> None:
        self.nodes = _NODE_WORK


def is_too_wide_to_plan(cluster: ClusterState, entry: QueueEntry) -> bool:
    return min_counted_tres(cluster, entry.job_class.sched_class)["node"] > _MAX_RESERVED_NODES


class DryRun:
    """Answers for any number of variants of one job. `replaced_job_id` is a queued job that they stand in for."""

    def __init__(self, cluster: ClusterState, budget: WorkBudget, replaced_job_id: int | None) -> None:
        self._cluster = cluster
        self._budget = budget
        self._timeline = cluster.timeline.scratch_copy()
        for reservation in cluster.timeline.reservations.values():
            if is_outdated(cluster, reservation):
                self._timeline.drop_reservation(reservation.job)
        self._planner = BackfillPlanner(cluster, self._timeline)
        self._planned = 0  # how many of the queue's entries have been considered for a reservation
        self._queue = BackfillQueue(cluster)
        self._vacated: SortKey | None = None  # the replaced job's first place in the queue
        if replaced_job_id in cluster.queue.classes_of:
            self._remove_from_queue(replaced_job_id)

    def _remove_from_queue(self, job_id: int) -> None:
        """The next job of each of its classes becomes the head."""
        self._vacated = min(job_class.members[job_id] for job_class in self._cluster.queue.classes_of[job_id])
        entries = []
        for entry in self._queue.entries:
            entries += entry.job_class.first_entries(2)[1:] if entry.job_id == job_id else [entry]
        self._queue.entries = sorted(entries)

    def would_start(self, job: Job, entry: QueueEntry) -> Work[bool]:
        cluster = self._cluster
        job_class = entry.job_class
        if arrays.check_throttle(cluster, job):
            return False
        if cluster.limits.active and limits.find_violation(cluster, job, job_class.sched_class):
            return False

        # The main pass. The jobs ahead are still in the queue, so they could not start.
        held = HeldResources(cluster)
        for earlier in takewhile(lambda each: each.sort_key < entry.sort_key, self._queue.entries):
            held.hold(earlier)
        selected = self._select(job, job_class, held.nodes_open_to(job_class), [])
        if not isinstance(selected, NoRoom):
            return isinstance(selected, Selection)

        # The backfill pass.
        if not (held.entries and cluster.settings.backfill and self._queue.would_include(entry)):
            return False
        nodes = ~self._queue.barred_nodes(entry.sort_key)
        if isinstance(self._select(job, job_class, nodes, []), NoRoom):  # reservations cost more than this try
            return False
        if not (yield from self._plan_up_to(entry.sort_key)):
            return False
        ahead = [each for each in self._planner.reservations if each.sort_key < entry.sort_key]
        return isinstance(self._select(job, job_class, nodes, ahead), Selection)

    def _plan_up_to(self, sort_key: SortKey) -> Work[bool]:
        """Has the reservations made for the jobs ahead. Fails if that costs too much, or if one of them would start."""
        cluster = self._cluster
        planner = self._planner
        entries = self._queue.entries
        while self._planned < len(entries) and entries[self._planned].sort_key < sort_key:
            entry = entries[self._planned]
            if entry.job_id not in entry.job_class.members:  # it has left the queue between two steps
                self._planned += 1
                continue
            if self._budget.spent:
                return False
            # A job that was behind the replaced one may now start, and take the room.
            has_moved_up = self._vacated is not None and self._vacated < entry.sort_key
            if has_moved_up:
                selected = self._select(cluster.jobs[entry.job_id], entry.job_class, ALL_BITS, planner.reservations)
                if not isinstance(selected, NoRoom):
                    return False
            if planner.is_due(entry) or planner.is_starving(entry):
                if entry.job_id not in self._timeline.reservations:
                    if not self._budget.reservations or is_too_wide_to_plan(cluster, entry):
                        return False
                    self._budget.reservations -= 1
                planner.add(entry)
            if planner.has_work:
                planner.reservations = still_queued(cluster, planner.reservations)
                planner.plan_next()
            self._planned += 1
            if has_moved_up or entry.job_id in planner.entitled:
                yield
        return True

    def _select(
        self, job: Job, job_class: JobClass, nodes: NodeBitmap, reservations: list[BackfillReservation]
    ) -> Selection | NoRoom | LimitViolation:
        cluster = self._cluster
        sched_class = job_class.sched_class
        end = cluster.now + job_class.key.duration + MARGIN
        window = AvailabilityWindow(cluster, job, sched_class, cluster.now, end, still_queued(cluster, reservations))
        return select(cluster, window, self._within_budget(sched_class, nodes & window.access.nodes))

    def _within_budget(self, sched_class: SchedClass, nodes: NodeBitmap) -> NodeBitmap:
        """Of many nodes that might have room, only the emptiest are offered."""
        nodes &= sched_class.nodes & self._cluster.node_table.with_at_least(sched_class.min_cpus, sched_class.min_gpus)
        enough = _EXTRA_NODES + 2 * max(sched_class.resolved.min_nodes, sched_class.resolved.tasks)
        if nodes.bit_count() > enough:
            emptiest = next(each for each in self._emptiest_nodes if (each & nodes).bit_count() >= enough)
            nodes &= sched_class.required | emptiest
        self._budget.nodes -= nodes.bit_count()
        return nodes

    @cached_property
    def _emptiest_nodes(self) -> list[int]:
        """Ever larger sets of the emptiest nodes. The last has all."""
        nodes = sorted(
            self._cluster.node_table.by_index, key=lambda node: (-node.resources.free.memory, -node.idle_cpus)
        )
        sets = [0]
        for first in range(0, len(nodes), _EXTRA_NODES):
            sets.append(sets[-1] | sum(node.bit for node in nodes[first : first + _EXTRA_NODES]))
        return sets
