"""Asking where a job would stand, without a trace of having asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from batchyard.sched.lifecycle.eligibility import queue_entries
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.scheduler import backfill
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, NodeSetQueue, SortKey
from batchyard.sched.state.slicing import Work

T = TypeVar("T")


class Place(NamedTuple):
    rank: SortKey
    job_class: JobClass


@contextmanager
def rehearsal(cluster: ClusterState) -> Iterator[None]:
    """Ranking and planning keep notes in the world. Those made in here are thrown away."""
    timeline = cluster.timeline
    kept = cluster.changed.dirty, cluster.selector_fallback_jobs, timeline.reservations, timeline.fresh
    cluster.changed.dirty, cluster.selector_fallback_jobs, timeline.reservations = (
        {},
        set(),
        dict(timeline.reservations),
    )
    try:
        backfill.drop_outdated(cluster)
        yield
    finally:
        cluster.changed.dirty, cluster.selector_fallback_jobs, timeline.reservations, timeline.fresh = kept


def rehearse(cluster: ClusterState, work: Work[T]) -> Work[T]:
    """Takes each step of the work in a rehearsal."""
    while True:
        with rehearsal(cluster):
            try:
                next(work)
            except StopIteration as end:
                result: T = end.value
                return result
        yield


def places_of(cluster: ClusterState, job: Job, partitions: list[str]) -> list[Place]:
    """Where it would stand, were it queued."""
    # Ranking a pending job takes a place for it under the limits on accrual.
    ghost = replace(job, state=JobState.RUNNING, eligible_time=job.eligible_time or cluster.now)
    return [
        Place(rank, JobClass(key, 0, NodeSetQueue(key.sched_class.nodes)))
        for rank, key in queue_entries(cluster, ghost, partitions)[0]
    ]
