"""The queued jobs that come before a job for its nodes, and the estimate of the start that they leave to it.

Method: count the jobs ahead in all the classes that could use some of the job's nodes. The first few of them get
reservations from the scheduler's StartEstimator, and backfill's own search then fits the job in beside those.

Invariants: the rules for a reservation are all the scheduler's, and nothing is changed. A WorkBudget bounds the number
of reservations. Where some job ahead has none, the estimate is marked as rough, and is only a lower bound.
"""

from heapq import nsmallest
from itertools import takewhile
from typing import NamedTuple

from batchyard.sched.model.job import Job
from batchyard.sched.scheduler.dry_run import WorkBudget, is_too_wide_to_plan
from batchyard.sched.scheduler.earliest_start import earliest_reservation
from batchyard.sched.scheduler.will_run import StartEstimator, current_reservation, still_queued
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, QueueEntry
from batchyard.sched.state.slicing import Work, batches
from batchyard.sched.state.timeline import BackfillReservation

_MEMBERS_PER_STEP = 1000


class JobsAhead(NamedTuple):
    job_count: int
    first_entries: list[QueueEntry]  # as many as one explanation can afford to plan, in order
    reservations: list[BackfillReservation]  # of those first jobs


class StartEstimate(NamedTuple):
    reservation: BackfillReservation | None
    is_rough: bool  # some job was too much to plan: one of those ahead, or without a reservation the job itself


def find_jobs_ahead(cluster: ClusterState, entry: QueueEntry) -> Work[JobsAhead]:
    max_planned = WorkBudget(cluster).reservations
    job_ids: set[int] = set()
    first: dict[int, QueueEntry] = {}  # by job id, since a job may be in several classes
    for job_class in _classes_ahead(cluster, entry):
        for members in batches(job_class.members.values(), _MEMBERS_PER_STEP):
            keys = [key for key in members if key < entry.sort_key and key.job_id != entry.job_id]
            job_ids.update(key.job_id for key in keys)
            for key in nsmallest(max_planned, keys):
                if key.job_id not in first or key < first[key.job_id].sort_key:
                    first[key.job_id] = QueueEntry(key, job_class)
            first = {each.job_id: each for each in nsmallest(max_planned, first.values())}
            yield

    estimator = StartEstimator(cluster)
    for earlier in first.values():
        if earlier.job_id not in earlier.job_class.members:  # it has left the queue between two steps
            continue
        if current_reservation(cluster, earlier.job_id) or not is_too_wide_to_plan(cluster, earlier):
            estimator.add(earlier)
        yield
    nominations = [each for job_id, each in cluster.timeline.nominations.items() if job_id in first]
    return JobsAhead(len(job_ids), list(first.values()), nominations + estimator.reservations())


def _classes_ahead(cluster: ClusterState, entry: QueueEntry) -> list[JobClass]:
    """The classes that could use some of the entry's nodes, and whose first job comes before it."""
    job_classes = []
    for node_set in cluster.queue.node_sets.values():
        if node_set.nodes & entry.job_class.sched_class.nodes:
            heads = takewhile(lambda head: head.sort_key < entry.sort_key, node_set.heads)
            job_classes += [head.job_class for head in heads]
    return job_classes


def estimate_start(
    cluster: ClusterState, job: Job, entry: QueueEntry, ahead: JobsAhead, not_before: float
) -> StartEstimate:
    """When the job starts if every job uses all its time. If backfill has reserved for it, that is the answer."""
    reservations_ahead = still_queued(cluster, ahead.reservations)
    reservation = current_reservation(cluster, job.id)
    is_reserved = reservation and reservation.job_class is entry.job_class and reservation.start >= not_before
    if not is_reserved:
        if is_too_wide_to_plan(cluster, entry):
            return StartEstimate(None, is_rough=True)
        reservation = earliest_reservation(cluster, job, entry, reservations_ahead, not_before)
    if not reservation:
        return StartEstimate(None, is_rough=False)
    some_are_unplanned = ahead.job_count > len(reservations_ahead)
    some_are_arrays = any(cluster.jobs[each.job].pending_tasks for each in reservations_ahead)  # one task is planned
    return StartEstimate(reservation, is_rough=some_are_unplanned or some_are_arrays)
