"""What a backfill pass remembers, so that it can rule most classes out without the allocator.

Invariant: these caches only spare work. Each rules out only what could not have started.
"""

from math import inf

from batchyard.sched.model.bitmaps import NO_BITS, NodeBitmap
from batchyard.sched.scheduler.availability import AvailabilityWindow, depends_on_owner, depends_only_on_times
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import NOT_TRIED, JobClass
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import BackfillProgress


class NoRoomCache:
    """What one pass has found not to fit. A start or a reservation only takes room away, so the findings stay true."""

    def __init__(self, cluster: ClusterState) -> None:
        self._too_long: dict[SchedClass, float] = {}  # the shortest duration for which there is no room
        self.failed_windows: set[tuple[object, ...]] = set()
        self._cluster = cluster

    def note_too_long(self, sched_class: SchedClass, duration: float) -> None:
        """A longer job of the same SchedClass cannot fit either, unless its owner may change what nodes offer it."""
        if depends_only_on_times(self._cluster, sched_class):
            self._too_long[sched_class] = min(duration, self._too_long.get(sched_class, inf))

    def is_too_long(self, job_class: JobClass) -> bool:
        return job_class.key.min_duration >= self._too_long.get(job_class.sched_class, inf)

    def key_of(self, job_class: JobClass, window: AvailabilityWindow) -> tuple[object, ...]:
        """Windows of any length offer the same if they overlap the same reservations and advance reservations."""
        owner = job_class.key.policy_key if depends_on_owner(self._cluster, job_class.sched_class) else ()
        return job_class.sched_class, window.access, owner, *window.backfill_reservations


class NodesWithRoom(dict[SchedClass, NodeBitmap]):
    """For each SchedClass, its nodes that may have enough CPUs and GPUs free now; none if those are too few."""

    def __init__(self, cluster: ClusterState) -> None:
        self._node_table = cluster.node_table
        self._by_size: dict[tuple[int, int], NodeBitmap] = {}  # by CPUs and GPUs

    def __missing__(self, sched_class: SchedClass) -> NodeBitmap:
        size = sched_class.min_cpus, sched_class.min_gpus
        if size not in self._by_size:
            self._by_size[size] = self._node_table.with_at_least(*size)
        nodes = sched_class.nodes & self._by_size[size]
        if nodes.bit_count() < sched_class.resolved.min_nodes:
            nodes = 0
        self[sched_class] = nodes
        return nodes


class BackfillSkipCache:
    """Spares a pass the classes that found no room in the last pass, and for which nothing has changed since.

    Invariant: such a class can start now only if it takes a node that has gained room since that pass began. A node
    gains room when a job leaves it, or when a reservation on it is dropped. Licenses belong to no node, so a class that
    needs them is always tried.
    """

    def __init__(self, progress: BackfillProgress) -> None:
        """Takes over the nodes that have gained room so far. Those that gain some from here on are noted afresh."""
        self._progress = progress
        self._last_pass = progress.passes - 1
        self._gained_before_pass = progress.gained_room
        self.gained = progress.gained_room  # and those that have gained room through this pass's own planning
        self._to_retry: list[JobClass] = []
        progress.gained_room = NO_BITS

    def applies_to(self, job_class: JobClass) -> bool:
        return job_class.failed_in_pass == self._last_pass and job_class.sched_class.needs_no_licenses

    def may_have_room(self, job_class: JobClass, nodes: NodeBitmap) -> bool:
        return bool(nodes & self.gained) or not self.applies_to(job_class)

    def retry_next_pass(self, job_class: JobClass) -> None:
        """The class may have room, but a limit or a cutoff keeps it from that. So the next pass must try it again."""
        self._to_retry.append(job_class)

    def note_displaced_reservations(self) -> None:
        """A new reservation may have displaced later ones, whose nodes have so gained room."""
        self.gained |= self._progress.gained_room

    def end_pass(self, paused: bool) -> None:
        for job_class in self._to_retry:
            job_class.failed_in_pass = NOT_TRIED
        if paused:  # the classes further down have not seen the new room
            self._progress.gained_room |= self.gained

    def has_unseen_room(self, planner_has_restarted: bool) -> bool:
        """Whether a reservation that was dropped or moved may have left room for a class that the pass had passed.

        Every class was tried on the nodes that had gained room before the pass, beside the reservations ahead of it.
        That try still stands, unless the planner has restarted, and so may have moved those reservations.
        """
        unseen = self._progress.gained_room
        if not planner_has_restarted:
            unseen &= ~self._gained_before_pass
        return bool(unseen)
