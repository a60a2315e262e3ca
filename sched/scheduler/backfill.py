"""The backfill pass: start later jobs where that delays no earlier job that has a backfill reservation.

The main pass stops at the first job that must wait, which may leave nodes idle. This pass goes on down the queue. The
first waiting jobs each get a reservation: the earliest time at which the job is sure to fit, if every running job uses
all its time, and the very CPUs, memory and devices that it will have then. A later job starts now only if it fits
beside those reservations for as long as it could run.

Example. One node has GPUs 0 to 3. Job A runs on GPUs 0 and 1, until 10:00 at the latest. It is 08:00, and three wait:

                            08:00     09:00     10:00     11:00
    B  3 GPUs, 1 hour   GPU 0 |AAAAAAAAAAAAAAAAAAA|BBBBBBBBB|
    C  2 GPUs, 3 hours  GPU 1 |AAAAAAAAAAAAAAAAAAA|BBBBBBBBB|
    D  2 GPUs, 1 hour   GPU 2 |DDDDDDDDD|         |BBBBBBBBB|
                        GPU 3 |DDDDDDDDD|

B does not fit now, and gets a reservation on GPUs 0 to 2 from 10:00. C would fit now, on GPUs 2 and 3, but would still
have GPU 2 at 10:00. So C waits, and gets a reservation from 11:00. D ends by 09:00, so it starts now.

Which jobs get a reservation (BackfillPlanner):
- Among the jobs that could use the same nodes, the first `bf_plan_depth` do. That parameter is batchyard's own.
- So does a starving job, one that has been eligible for STARVATION_AGE, unless `bf_plan_depth` jobs ahead of it are to
  start no later than it could. So a job without a reservation has moved up the queue by the time at which it could have
  started, and later jobs cannot pass it without bound.
- A heterogeneous job counts as one, and gets a reservation for each component (het_job.py).

Terms (see state/pending_queue.py):
- A "class" is a JobClass: queued jobs that are alike in request, time limit and owner. Only its first job, the head, is
  looked at. Its SchedClass is the request alone, in one partition, so many classes may have the same one.
- A "node set" is the queue of the classes that could use the same nodes.
- A class that waits for a limit, or for anything else but room, is "blocked": it leaves the queue until that changes.
- A preemptor that waits for its victims to leave has a "nomination", which keeps their resources for it (preempt.py).
- A "reservation" is a BackfillReservation. Those of `scontrol create reservation` are always "advance reservations".

Invariants:
- A job that is started here takes nothing that an earlier job's reservation needs.
- A reservation never takes anything from the reservation of an earlier job. It may displace that of a later job.
- The pass looks at no more than `bf_max_job_test` classes for each set of nodes. The first job that it leaves out can
  get no reservation, so no later job may start on that job's nodes (BackfillQueue).

A pass pauses when its time slice is spent. It also pauses when a start ends the wait of a job that was entitled to a
reservation, since some job that it has already passed may be entitled instead. No position is saved: the next pass is
due at once, begins at the front again, and soon gets as far, because of what follows.

A pass may run at each end of a job, so three things keep it cheap. None of them changes the rules above.
- Reservations are made lazily, only when some later job might start.
- They stay on the Timeline from pass to pass, until something cuts across them. One that is kept stays safe, but may be
  later or elsewhere than a new one would be. So each is made afresh after some changes among the running jobs, and all
  are once more when the changes have stopped.
- A job that found no room is tried again only if a node that has gained room since could take a part of it
  (backfill_caches.py).
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from batchyard.sched.lifecycle import reservation_schedule
from batchyard.sched.model.bitmaps import NodeBitmap
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy import reservation_access
from batchyard.sched.policy.associations import may_reserve
from batchyard.sched.policy.limits import LimitViolation
from batchyard.sched.scheduler.availability import AvailabilityWindow, depends_only_on_times
from batchyard.sched.scheduler.backfill_caches import BackfillSkipCache, NodesWithRoom, NoRoomCache
from batchyard.sched.scheduler.earliest_start import earliest_reservation
from batchyard.sched.scheduler.het_job import HetJob
from batchyard.sched.scheduler.job_start import (
    NoRoom,
    blocked_by_limit,
    blocked_by_missing_nodes,
    commit,
    must_pause,
    select,
)
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, NodeSetQueue, QueueEntry, SortKey
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import BackfillReservation, Timeline

STARVATION_AGE = 900  # seconds
_RENEWAL_DELAY = 30  # seconds without a pass, after which all reservations are made afresh
# A reservation is made afresh once a job has started, ended or changed its limit for each so many nodes of the cluster.
# The search costs more on a larger cluster, and one such change matters less there.
_NODES_PER_CHANGE = 8
_UNRESERVED_SECONDS = 300  # for so long, a starving job that was found to need no reservation is not looked at again
_INTERVAL_PER_NODE = 1e-4  # seconds between passes, so that on a large cluster one pass serves many events
_FEW_NODES = 16  # so few are cheap to look at: as a whole cluster, or as the nodes that have gained room


def wake_time(cluster: ClusterState) -> float:
    """When the next pass is due; inf if none is."""
    progress = cluster.timeline.backfill
    if not cluster.settings.backfill:
        return inf
    if not progress.pass_due:
        return progress.renewal_time
    node_count = len(cluster.node_table.nodes)
    if node_count <= _FEW_NODES:
        return cluster.now
    return min(progress.last_pass_time, cluster.now) + node_count * _INTERVAL_PER_NODE


def run(cluster: ClusterState) -> None:
    """Drops the reservations that are out of date, runs one pass, and decides when to renew the reservations.

    A pass runs either because it is due, after some change, or as a renewal, which drops all reservations first. A pass
    that may have left some later than they need be sets the time of the next renewal.
    """
    timeline = cluster.timeline
    progress = timeline.backfill
    began = cluster.statistics.stopwatch()
    queued = len(cluster.queue.classes_of)

    is_renewal = progress.renewal_time <= cluster.now and not progress.pass_due
    if is_renewal:
        timeline.drop_all_reservations()
    if abs(cluster.now - progress.unreserved_since) >= _UNRESERVED_SECONDS:
        progress.unreserved_jobs = set()
        progress.unreserved_since = cluster.now
    for reservation in list(timeline.reservations.values()):
        # A pass that has paused keeps its reservations although their time has come, or it might never get further.
        if is_outdated(cluster, reservation, may_be_late=progress.paused):
            timeline.drop_reservation(reservation.job)
    keeps_old_reservations = bool(timeline.reservations) and not progress.renewing

    this_pass = _BackfillPass(cluster)
    this_pass.run()

    progress.paused = this_pass.paused
    if this_pass.paused:
        # A renewal goes on in the next pass, unless a start has made its reservations old already.
        progress.renewing = (is_renewal or progress.renewing) and not this_pass.starts
    else:
        progress.renewing = False
        needs_renewal = this_pass.starts or keeps_old_reservations
        progress.renewal_time = cluster.now + _RENEWAL_DELAY if needs_renewal else inf
    cluster.statistics.record_backfill_pass(
        cluster.now,
        len(cluster.timeline.reservations),
        began,
        queued,
        this_pass.depth,
        this_pass.tried,
        this_pass.starts,
        this_pass.paused,
    )
    progress.passes += 1
    progress.last_pass_time = cluster.now


def is_outdated(cluster: ClusterState, reservation: BackfillReservation, may_be_late: bool = False) -> bool:
    has_moved_in_queue = reservation.job_class.head != reservation.sort_key
    is_late = reservation.start < cluster.now and not may_be_late
    changes = cluster.timeline.changes - reservation.changes_when_made
    is_old = changes * _NODES_PER_CHANGE > len(cluster.node_table.nodes)
    has_lost_nodes = bool(reservation.nodes & ~cluster.node_table.usable)
    return has_moved_in_queue or is_late or is_old or has_lost_nodes


class BackfillQueue:
    """The part of the queue that a pass looks at: the heads of the first `bf_max_job_test` classes of each node set."""

    def __init__(self, cluster: ClusterState) -> None:
        self._max_classes = cluster.settings.backfill_tries
        self.entries: list[QueueEntry] = []  # in order
        self.cutoffs: list[QueueEntry] = []  # the first entry that is left out, of each node set that has one
        node_sets = cluster.queue.node_sets.values()
        for node_set in node_sets:
            self.entries += node_set.heads[: self._max_classes]
            if len(node_set.heads) > self._max_classes:
                self.cutoffs.append(node_set.heads[self._max_classes])
        if len(node_sets) > 1:
            self.entries.sort()

    def position(self, entry: QueueEntry) -> int:
        return bisect_left(self.entries, entry)

    def add_next_job(self, started: QueueEntry) -> None:
        """After a start, the new head of that class joins the entries further down, unless it is behind its cutoff."""
        job_class = started.job_class
        if not job_class.head:
            return
        own_cutoffs = (each for each in self.cutoffs if each.job_class.node_set is job_class.node_set)
        if not any(cutoff.sort_key < job_class.head for cutoff in own_cutoffs):
            insort(self.entries, QueueEntry(job_class.head, job_class), lo=self.position(started) + 1)

    def barred_nodes(self, sort_key: SortKey) -> NodeBitmap:
        """The nodes that a job with this key may not take, because an earlier job that is left out could use them."""
        nodes = 0
        for cutoff in self.cutoffs:
            if cutoff.sort_key < sort_key:
                nodes |= cutoff.job_class.node_set.nodes
        return nodes

    def would_include(self, entry: QueueEntry) -> bool:
        """Whether a pass would look at a job that is not in the queue, were it queued so."""
        nodes = entry.job_class.node_set.nodes
        ahead = [
            each for each in self.entries if each.sort_key < entry.sort_key and each.job_class.node_set.nodes == nodes
        ]
        return len(ahead) < self._max_classes


class _EntitledJob(NamedTuple):
    entry: QueueEntry
    is_within_depth: bool  # or else it is starving


class BackfillPlanner:
    """Decides which waiting jobs get a reservation, and makes those on the given timeline, in the order of the queue.

    `add` only notes a job, since a reservation costs far more than a try at a start. `plan_next` does the work.
    """

    def __init__(self, cluster: ClusterState, timeline: Timeline) -> None:
        self.entitled: set[int] = set()  # the ids of the jobs that were added
        self.reservations: list[BackfillReservation] = []  # of the jobs that `plan_next` has come to
        self.depth_reached: set[NodeSetQueue] = set()  # those of which `bf_plan_depth` jobs were added
        self.has_work = False  # `plan_next` has yet to come to some job
        self.has_restarted = False  # a job was added out of order, so `plan_next` started over
        self._cluster = cluster
        self._timeline = timeline
        self._depth = cluster.settings.backfill_depth
        self._added_within_depth: Counter[NodeSetQueue] = Counter()
        self._jobs: list[_EntitledJob] = []  # in the order of the queue
        self._planned = 0  # how many of them `plan_next` has come to
        self._starts: dict[NodeSetQueue, list[float]] = defaultdict(list)  # of `reservations`, in order of time
        # The shortest duration for which a starving job got no reservation in this pass. A longer one need not search.
        self._unreservable: dict[SchedClass, float] = {}

    def is_due(self, entry: QueueEntry) -> bool:
        """Whether a job that cannot start is to be added at once: it is within the depth, or has a reservation."""
        return (
            entry.job_class.node_set not in self.depth_reached or entry.sort_key.job_id in self._timeline.reservations
        )

    def is_starving(self, entry: QueueEntry) -> bool:
        """Whether a job is to be added for its age, before any later job starts."""
        job = self._cluster.jobs[entry.sort_key.job_id]
        return (
            job.eligible_time <= self._cluster.now - STARVATION_AGE
            and job.id not in self._timeline.backfill.unreserved_jobs
        )

    def add(self, entry: QueueEntry) -> None:
        """Notes a job that cannot start now. The jobs must come in order, but a starving one may come late."""
        cluster = self._cluster
        job = cluster.jobs[entry.job_id]
        # A job that did not ask for a MAGNETIC advance reservation is queued both in it and outside. Only the entry
        # outside gets a reservation.
        is_magnetic_entry = entry.job_class.sched_class.advance_reservation and not job.spec.reservation
        is_preemptor = job.nomination is not None  # what its victims give up is kept for it already
        if is_magnetic_entry or is_preemptor or job.id in self.entitled or not may_reserve(cluster, job):
            return
        node_set = entry.job_class.node_set
        is_within_depth = node_set not in self.depth_reached
        if is_within_depth:
            self._added_within_depth[node_set] += 1
            if self._added_within_depth[node_set] == self._depth:
                self.depth_reached.add(node_set)
            self._timeline.backfill.unreserved_jobs.discard(job.id)
        if self._planned and entry.sort_key < self._jobs[self._planned - 1].entry.sort_key:
            self._restart()  # the reservations behind it may have to move
        insort(self._jobs, _EntitledJob(entry, is_within_depth))
        self.entitled.update(job.het_ids or [job.id])
        self.has_work = True

    def is_outdated_by_start(self, job_id: int) -> bool:
        """Whether this job's start has changed who is entitled, or what an entitled array must reserve.

        The job may itself have been added in another partition. Or its start may have blocked a job that was added, as
        by filling their array's throttle.
        """
        return job_id in self.entitled or not all(each.entry.is_head for each in self._jobs)

    def _restart(self) -> None:
        self.reservations = []
        self.has_restarted = True
        self._planned = 0
        self._starts.clear()
        self._unreservable.clear()

    def plan_next(self) -> bool:
        """Keeps or makes the next job's reservation.

        Returns whether that was progress which a later pass need not repeat: a new reservation, or the finding that a
        starving job needs none. Only then may the pass pause, or it might never get further.
        """
        entry, is_within_depth = self._jobs[self._planned]
        self._planned += 1
        self.has_work = self._planned < len(self._jobs)
        job_id = entry.job_id
        job_class = entry.job_class
        unreserved_jobs = self._timeline.backfill.unreserved_jobs

        reservations = self._kept_reservations(job_id)
        still_waits = job_id in job_class.members and not job_class.blocked
        must_search = not reservations and still_waits and job_id not in unreserved_jobs
        if must_search:
            reservations = self._make_reservations(entry, is_within_depth)
        if reservations:
            self.reservations += reservations
            insort(self._starts[job_class.node_set], reservations[0].start)
        return must_search and (bool(reservations) or job_id in unreserved_jobs)

    def _kept_reservations(self, job_id: int) -> list[BackfillReservation]:
        """The job's reservation from an earlier pass. A heterogeneous job keeps all its components', or none."""
        timeline = self._timeline
        job = self._cluster.jobs.get(job_id)
        job_ids = job.het_ids if job and job.het_id else [job_id]
        kept = [timeline.reservations[each] for each in job_ids if each in timeline.reservations]
        if len(kept) == len(job_ids):
            return kept
        for reservation in kept:
            timeline.drop_reservation(reservation.job)
        return []

    def _make_reservations(self, entry: QueueEntry, is_within_depth: bool) -> list[BackfillReservation]:
        timeline = self._timeline
        reservations = self._search(entry, is_within_depth)
        for each in reservations:
            timeline.drop_reservations_behind(each.sort_key, each.names, each.start, each.end)
        timeline.reservations.update((each.job, each) for each in reservations)
        if not (reservations or is_within_depth):
            timeline.backfill.unreserved_jobs.add(entry.job_id)
        return reservations

    def _search(self, entry: QueueEntry, is_within_depth: bool) -> list[BackfillReservation]:
        cluster = self._cluster
        job = cluster.jobs[entry.job_id]
        until = inf if is_within_depth else self._start_at_depth(entry.job_class.node_set)
        if job.het_id:
            het_job = HetJob.from_queue(cluster, job)
            return het_job.earliest_reservations(self.reservations, until) if het_job else []

        sched_class = entry.job_class.sched_class
        duration = entry.job_class.key.duration
        unreservable = self._unreservable.get(sched_class, inf)
        if duration >= unreservable and depends_only_on_times(cluster, sched_class):
            return []
        if reservation := earliest_reservation(cluster, job, entry, self.reservations, until=until):
            return [reservation]
        if not is_within_depth:  # the jobs within the depth come first, so only starving jobs will find this note
            self._unreservable[sched_class] = min(duration, unreservable)
        return []

    def _start_at_depth(self, node_set: NodeSetQueue) -> float:
        """The time by which `bf_plan_depth` reservations have started. A starving job gets one only before that."""
        starts = self._starts[node_set]
        return starts[self._depth - 1] if len(starts) >= self._depth else inf


class _Gap(NamedTuple):
    """Room for a job from now on, beside the reservations."""

    selected: Selection | LimitViolation
    duration: float  # less than that of the job's class, if only --time-min lets it fit


class _BackfillPass:
    def __init__(self, cluster: ClusterState) -> None:
        self.depth = 0  # how many entries it has come to
        self.tried = 0  # how many of them it has tried to start
        self.starts = 0
        self.paused = False  # it has stopped early, and the next pass is due at once
        self._cluster = cluster
        self._progress = cluster.timeline.backfill
        self._queue = BackfillQueue(cluster)
        self._planner = BackfillPlanner(cluster, cluster.timeline)
        self._no_room = NoRoomCache(cluster)
        self._skip_cache = BackfillSkipCache(self._progress)
        self._checked_for_age = 0  # how many of the entries
        self._tried_het_ids: set[int] = set()
        self._progress.pass_due = False  # whatever changes from here on is for the next pass

    def run(self) -> None:
        """The loop runs for hundreds of classes at each end of a job, so it rules most of them out by bitmaps alone."""
        cluster = self._cluster
        queue = self._queue
        planner = self._planner
        skip_cache = self._skip_cache
        pass_number = self._progress.passes
        reservations = cluster.timeline.reservations
        nodes_with_room = NodesWithRoom(cluster)
        # No entry is behind the cutoff of its own node set, so it takes two of those for a cutoff to matter.
        may_pass_cutoff = bool(queue.cutoffs) and len(cluster.queue.node_sets) > 1
        # In a long queue, the classes that advance reservations keep out are blocked, to make way for those behind.
        blocks_excluded = bool(cluster.reservations.by_name) and len(queue.entries) >= cluster.settings.backfill_tries
        has_made_way = False

        for entry in queue.entries:  # which grow after a start
            job_class = entry.job_class
            if job_class.head != entry.sort_key:  # an earlier start has blocked its class, or taken its job
                continue
            sched_class = job_class.sched_class
            nodes = nodes_with_room[sched_class]
            if may_pass_cutoff and (barred := nodes & queue.barred_nodes(entry.sort_key)):
                nodes &= ~barred
                self._skip_cache.retry_next_pass(job_class)

            # 1. Try to start the job, unless it is known not to fit.
            if nodes and skip_cache.may_have_room(job_class, nodes) and not self._is_too_long(entry):
                started = self._try_to_start(entry, nodes)
                if self.paused:
                    self.depth = queue.position(entry) + 1
                    break
                if started:
                    nodes_with_room = NodesWithRoom(cluster)
                    queue.add_next_job(entry)
                if started or not job_class.head:
                    continue

            # 2. The job must wait, and may be due a reservation.
            job_class.failed_in_pass = pass_number
            # This is `planner.is_due(entry)`, whose call alone would cost 4% of a full cluster's scheduling.
            if job_class.node_set not in planner.depth_reached or entry.sort_key.job_id in reservations:
                self._block_or_plan(entry)
            elif blocks_excluded and (
                blocked := reservation_access.block_if_excluded(cluster, cluster.jobs[entry.job_id], job_class)
            ):
                cluster.queue.block(job_class, blocked)
                has_made_way = True

        skip_cache.end_pass(self.paused)
        if self.paused:
            self._progress.pass_due = True
        else:
            self._finish(has_made_way)

    def _is_too_long(self, entry: QueueEntry) -> bool:
        """Whether a job with the same request has found no room in this pass, even for as short a time."""
        # A job that is entitled in another partition may use its own reservation, which was in the other job's way.
        return self._no_room.is_too_long(entry.job_class) and entry.sort_key.job_id not in self._planner.entitled

    def _finish(self, has_made_way: bool) -> None:
        timeline = self._cluster.timeline
        self.depth = len(self._queue.entries)
        for job_id in timeline.reservations.keys() - self._planner.entitled:
            timeline.drop_reservation(job_id)
        self._progress.pass_due = has_made_way or self._skip_cache.has_unseen_room(self._planner.has_restarted)

    def _block_or_plan(self, entry: QueueEntry) -> None:
        """A job that waits for more than room is blocked. Any other is given to the planner."""
        cluster = self._cluster
        job = cluster.jobs[entry.job_id]
        job_class = entry.job_class
        if job.id in self._planner.entitled and job.het_id:
            return
        if job.het_id:
            het_job = HetJob.from_queue(cluster, job)
            if het_job and job.id not in cluster.timeline.reservations and (blocked := het_job.find_block()):
                het_job.block(blocked)
                return
        elif job.id not in cluster.timeline.reservations:
            blocked = (
                blocked_by_limit(cluster, job, job_class)
                or blocked_by_missing_nodes(cluster, job_class)
                or reservation_schedule.block_on_reservation(cluster, job, job_class)
            )
            if blocked:
                cluster.queue.block(job_class, blocked)
                return
        self._planner.add(entry)

    def _try_to_start(self, entry: QueueEntry, nodes: NodeBitmap) -> bool:
        """Returns whether the job has started."""
        cluster = self._cluster
        job = cluster.jobs[entry.job_id]
        job_class = entry.job_class
        if job.het_id:
            return self._try_to_start_het_job(job, entry)
        self.tried += 1
        if blocked := blocked_by_limit(cluster, job, job_class):
            cluster.queue.block(job_class, blocked)
            return False

        gap = self._find_gap(job, job_class, nodes)
        if gap:
            # Starving jobs may be many, so they get their reservations only when a job would otherwise pass them.
            self._add_starving_jobs_ahead_of(entry)
            if self._planner.has_work:
                gap = self._find_gap(job, job_class, nodes)
        if not gap:
            return False
        if isinstance(gap.selected, LimitViolation):
            self._skip_cache.retry_next_pass(job_class)
            return False

        # An array stays in the queue when its task starts, so the queue notices nothing. Yet the start may fill its
        # throttle, use up a limit or give others a victim, and the main pass must then look again.
        affects_other_classes = job.spec.array_throttle or len(cluster.queue.classes_of[job.id]) > 1
        if affects_other_classes or cluster.limits.active or cluster.settings.preempt_type:
            cluster.queue.changed = True
        shortened_limit = None
        if gap.duration < job_class.key.duration:
            shortened_limit = int(gap.duration - cluster.over_time_limit(job_class.sched_class.partition))
        started = commit(cluster, entry, gap.selected, shortened_limit)
        started.backfilled = True
        self.starts += 1
        self.paused = must_pause(cluster, self.starts) or self._planner.is_outdated_by_start(entry.job_id)
        return True

    def _try_to_start_het_job(self, job: Job, entry: QueueEntry) -> bool:
        cluster = self._cluster
        self._skip_cache.retry_next_pass(entry.job_class)  # room for another component may be all that it lacks
        if job.het_id in self._tried_het_ids:
            return False
        self._tried_het_ids.add(job.het_id)
        self.tried += 1
        self._add_starving_jobs_ahead_of(entry)
        self._plan_jobs_ahead()
        het_job = HetJob.from_queue(cluster, job)
        if self.paused or not het_job:
            return False
        selected = het_job.select(lambda each: ~self._queue.barred_nodes(each.sort_key), self._planner.reservations)
        if not isinstance(selected, list):
            return False
        for started in het_job.commit(selected):
            started.backfilled = True
        cluster.queue.changed = True
        self.starts += len(selected)
        cluster.statistics.ever_backfilled_components += len(selected)
        self.paused = must_pause(cluster, self.starts) or self._planner.is_outdated_by_start(job.id)
        return True

    def _add_starving_jobs_ahead_of(self, entry: QueueEntry) -> None:
        first = self._checked_for_age
        self._checked_for_age = self._queue.position(entry)
        for earlier in self._queue.entries[first : self._checked_for_age]:
            if earlier.is_head and self._planner.is_starving(earlier):
                self._block_or_plan(earlier)

    def _plan_jobs_ahead(self) -> None:
        """The pass may pause before all have their reservations."""
        while self._planner.has_work and not self.paused:
            has_progressed = self._planner.plan_next()
            self.paused = has_progressed and self._cluster.time_slice.spent
        self._skip_cache.note_displaced_reservations()

    def _find_gap(self, job: Job, job_class: JobClass, nodes: NodeBitmap) -> _Gap | None:
        """Makes the reservations of the jobs ahead, and then looks for room beside them."""
        cluster = self._cluster
        planner = self._planner
        if planner.has_work:
            self._plan_jobs_ahead()
            if self.paused:
                return None
        reservations = planner.reservations
        if job.id in planner.entitled:  # its own reservation in another partition is not in its way
            reservations = [each for each in reservations if each.job != job.id]
        for duration in self._durations(job_class):
            window = AvailabilityWindow(
                cluster, job, job_class.sched_class, cluster.now, cluster.now + duration, reservations
            )
            selected = self._select(job_class, window, nodes)
            if not isinstance(selected, NoRoom):
                return _Gap(selected, duration)
        self._no_room.note_too_long(job_class.sched_class, duration)
        return None

    def _durations(self, job_class: JobClass) -> Iterator[float]:
        """How long the job may hold its nodes, the longest first. Each duration is a time limit plus OverTimeLimit.

        The first limit is the job's own. With --time-min, the others are the whole minutes until each reservation.
        """
        cluster = self._cluster
        key = job_class.key
        yield key.duration
        if key.min_duration < key.duration:
            starts = [
                *(each.start for each in self._planner.reservations),
                *reservation_access.upcoming_starts(cluster),
            ]
            overrun = cluster.over_time_limit(job_class.sched_class.partition)
            limits = {(start - cluster.now - overrun) // 60 * 60 for start in starts}
            for limit in sorted(limits, reverse=True):
                if key.min_duration <= limit + overrun < key.duration:
                    yield limit + overrun

    def _select(
        self, job_class: JobClass, window: AvailabilityWindow, nodes: NodeBitmap
    ) -> Selection | NoRoom | LimitViolation:
        """Calls `select`, unless the answer is known to be NoRoom."""
        key = self._no_room.key_of(job_class, window)
        if key in self._no_room.failed_windows:
            return NoRoom()
        selected = select(self._cluster, window, nodes) if self._may_fit_now(job_class, window, nodes) else NoRoom()
        if isinstance(selected, NoRoom):
            self._no_room.failed_windows.add(key)
        return selected

    def _may_fit_now(self, job_class: JobClass, window: AvailabilityWindow, nodes: NodeBitmap) -> bool:
        """Whether the job is new to backfill, or a part of it fits on some node that has gained room."""
        if not self._skip_cache.applies_to(job_class):
            return True
        gained = nodes & self._skip_cache.gained & ~window.exhausted_nodes()
        return gained.bit_count() > _FEW_NODES or any(map(window.node_fit, self._cluster.node_table.in_order(gained)))
