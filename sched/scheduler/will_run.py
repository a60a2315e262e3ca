"""When a job would start, if every job uses all its time: backfill's reservations, continued further down the queue.

This answers `sbatch --test-only`, `squeue --start` and the start time in `why`. It takes the reservations that backfill
has, and makes more with backfill's own search, but keeps them to itself. Nothing is changed.

The work is sliced, one job to a step. Jobs may start or end between the steps, and their reservations are then dropped.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.sched.lifecycle.eligibility import queue_entries
from batchyard.sched.model.job import Job
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.backfill import BackfillQueue, is_outdated
from batchyard.sched.scheduler.earliest_start import earliest_reservation, new_reservation
from batchyard.sched.scheduler.het_job import HetComponent, HetJob
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, NodeSetQueue, QueueEntry
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.timeline import BackfillReservation

_MAX_WORK = 100_000  # jobs that are planned, times the cluster's nodes


def hypothetical_entries(cluster: ClusterState, job: Job, partition_names: list[str]) -> list[QueueEntry]:
    """Where the job would stand in these partitions, were it queued. Its classes are not added to the queue."""
    copied = replace(job, eligible_time=job.eligible_time or cluster.now)
    entries, _ = queue_entries(cluster, copied, partition_names)
    return [QueueEntry(sort_key, JobClass(key, 0, NodeSetQueue(key.sched_class.nodes))) for sort_key, key in entries]


def current_reservation(cluster: ClusterState, job_id: int) -> BackfillReservation | None:
    """The job's nomination, or its backfill reservation unless the next pass would drop that."""
    if nomination := cluster.timeline.nominations.get(job_id):
        return nomination
    reservation = cluster.timeline.reservations.get(job_id)
    return reservation if reservation and not is_outdated(cluster, reservation) else None


def still_queued(cluster: ClusterState, reservations: Iterable[BackfillReservation]) -> list[BackfillReservation]:
    """Leaves out the reservations of the jobs that have left the queue between two steps."""
    return [each for each in reservations if each.job in cluster.queue.classes_of]


class StartEstimator:
    """Reservations for queued jobs, which are added in the order of the queue."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._reservations: dict[int, BackfillReservation] = {}  # by job id
        self._searched: dict[object, list[BackfillReservation]] = defaultdict(list)  # by SchedClass and owner
        valid = (each for each in cluster.timeline.reservations.values() if not is_outdated(cluster, each))
        self._of_backfill = {each.job: each for each in valid}

    def reservations(self) -> list[BackfillReservation]:
        """Nominations are not among them, since every AvailabilityWindow counts those anyway."""
        return still_queued(self._cluster, self._reservations.values())

    def add(self, entry: QueueEntry) -> None:
        cluster = self._cluster
        job_id = entry.job_id
        is_planned = job_id in self._reservations or job_id in cluster.timeline.nominations
        if is_planned or job_id not in cluster.queue.classes_of:
            return
        job = cluster.jobs[job_id]
        if job.het_id:
            self._reservations.update((each.job, each) for each in self._plan_het_job(job))
        elif reservation := self._of_backfill.get(job_id) or self._search(job, entry):
            self._reservations[job_id] = reservation

    def _plan_het_job(self, job: Job) -> list[BackfillReservation]:
        if all(job_id in self._of_backfill for job_id in job.het_ids):
            return [self._of_backfill[job_id] for job_id in job.het_ids]
        het_job = HetJob.from_queue(self._cluster, job)
        return het_job.earliest_reservations(self.reservations()) if het_job else []

    def _search(self, job: Job, entry: QueueEntry) -> BackfillReservation | None:
        """What is free only shrinks, so a job starts no sooner than an earlier one that is alike and no longer."""
        key = entry.job_class.key
        alike = self._searched[key.sched_class, key.policy_key]
        not_before = max((each.start for each in alike if each.job_class.key.duration <= key.duration), default=0)
        ahead = [each for each in self.reservations() if each.end > not_before]
        reservation = earliest_reservation(self._cluster, job, entry, ahead, not_before)
        if reservation:
            alike.append(reservation)
        return reservation


def estimate_queue_starts(cluster: ClusterState) -> Work[list[BackfillReservation]]:
    """A reservation for each of the first jobs that are still queued when this returns, the preemptors first."""
    estimator = StartEstimator(cluster)
    for entry in (yield from _first_entries(cluster)):
        estimator.add(entry)
        yield
    return [*cluster.timeline.nominations.values(), *estimator.reservations()]


def _first_entries(cluster: ClusterState) -> Work[list[QueueEntry]]:
    """Unlike a pass, an estimate takes every job of a class, and not only the first."""
    count = max(1, min(cluster.settings.backfill_tries, _MAX_WORK // max(1, len(cluster.node_table.nodes))))
    entries: list[QueueEntry] = []
    for head in BackfillQueue(cluster).entries[:count]:
        entries += head.job_class.first_entries(count)
        if len(entries) > 2 * count:
            entries = heapq.nsmallest(count, entries, key=lambda entry: entry.sort_key)
        yield
    return heapq.nsmallest(count, entries, key=lambda entry: entry.sort_key)


def _ahead_of(cluster: ClusterState, entry: QueueEntry, queue: list[BackfillReservation]) -> list[BackfillReservation]:
    nominations = cluster.timeline.nominations  # every AvailabilityWindow counts those anyway
    earlier = (each for each in queue if each.sort_key < entry.sort_key and each.job not in nominations)
    return still_queued(cluster, earlier)


def _entries_in_own_partitions(cluster: ClusterState, job: Job) -> list[QueueEntry]:
    partition_names = [name for name in job.spec.partitions if name in cluster.node_table.partitions]
    return hypothetical_entries(cluster, job, partition_names)


def estimate_het_job_start(
    cluster: ClusterState, jobs: list[Job], queue: list[BackfillReservation]
) -> list[BackfillReservation]:
    """As `estimate_job_start`, with a reservation for each component; or with none."""
    het_job = HetJob(cluster, [HetComponent(job, _entries_in_own_partitions(cluster, job)) for job in jobs])
    if planned := [each for each in queue if each.job in het_job.ids]:
        return planned
    if not het_job.entries:
        return []
    last_entry = max(het_job.entries, key=lambda entry: entry.sort_key)
    return het_job.earliest_reservations(_ahead_of(cluster, last_entry, queue))


def estimate_job_start(
    cluster: ClusterState, job: Job, queue: list[BackfillReservation]
) -> Work[BackfillReservation | None]:
    """The job's earliest start in any partition, given `estimate_queue_starts`. The job need not be queued."""
    for reservation in queue:
        if reservation.job == job.id:
            return reservation

    if job.het_id:
        together = estimate_het_job_start(cluster, cluster.components_of(job), queue)
        return next((each for each in together if each.job == job.id), None)

    found = []
    for entry in _entries_in_own_partitions(cluster, job):
        yield
        found.append(earliest_reservation(cluster, job, entry, _ahead_of(cluster, entry, queue), job.not_before))
        node_table = cluster.node_table
        duration = entry.job_class.key.duration
        if (
            launchable := node_table.autoscaled
            & node_table.in_service
            & cluster.autoscaler.nodes_lasting(cluster.node_table, cluster.now, duration)
        ):
            yield
            start = max(cluster.now + 1, job.not_before)  # how long a launch takes is not known
            window = AvailabilityWindow(
                cluster, job, entry.job_class.sched_class, start, start + duration, _ahead_of(cluster, entry, queue)
            )
            if selection := window.choose(launchable | cluster.node_table.usable):
                found.append(new_reservation(cluster, job, entry, selection, window.start, window.end))
    return min(filter(None, found), key=lambda reservation: reservation.start, default=None)
