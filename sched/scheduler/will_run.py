"""When a job would start, if every job uses all its time: backfill's plans, continued further down the queue.

A forecast plans one job in each step, in order, and changes nothing. Jobs may start or end between the steps, and their
plans are then dropped. If the queue is made afresh, as after a change to the conf, the forecast starts over.
"""

import heapq
from collections import defaultdict
from functools import partial

from batchyard.sched.lifecycle.arrays import find_one
from batchyard.sched.lifecycle.restartable import restart_on_rebuild
from batchyard.sched.model.calls import ListExpectedStarts, WillRun
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.replies import NOT_AVAILABLE, ExpectedStart, ExpectedStarts, Refused
from batchyard.sched.policy.admission import admit
from batchyard.sched.scheduler import backfill, earliest_start
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.rehearsal import Place, places_of, rehearsal
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import SortKey
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.timeline import LICENSES, BackfillReservation

_WORK = 100_000  # jobs that are planned, times nodes


def estimate(cluster: ClusterState, event: RpcReceived, call: WillRun) -> Work[ExpectedStart]:
    _subject(cluster, event, call)  # so that a refusal comes at once
    plan = yield from restart_on_rebuild(cluster, partial(_plan_of_subject, cluster, event, call))
    if not plan:
        raise Refused(NOT_AVAILABLE, "the nodes that it needs are down, drained or reserved, or lack its labels")
    return _forecast(plan)


def _plan_of_subject(cluster: ClusterState, event: RpcReceived, call: WillRun) -> Work[BackfillReservation | None]:
    plans = yield from _plans(cluster)
    job = _subject(cluster, event, call)
    return next((each for each in plans if each.job == job.id), None) or (yield from _afresh(cluster, job, plans))


def _subject(cluster: ClusterState, event: RpcReceived, call: WillRun) -> Job:
    if not call.job:
        spec = admit(cluster, call.spec, event.caller, held=False)
        return Job(
            cluster.last_job_id + 1, spec, event.caller, cluster.now, not_before=spec.begin, eligible_time=cluster.now
        )
    job = find_one(cluster, call.job)
    cluster.auth.require_visible(event.caller, job)
    if job.state is not JobState.PENDING:
        raise Refused("Job is no longer pending execution")
    return job


def list_plans(cluster: ClusterState, event: RpcReceived, _: ListExpectedStarts) -> Work[ExpectedStarts]:
    plans = yield from restart_on_rebuild(cluster, partial(_plans, cluster))
    hidden = cluster.auth.hides("jobs", event.caller)
    mine = (plan for plan in plans if not hidden or cluster.jobs[plan.job].owner.uid == event.caller.uid)
    return ExpectedStarts(list(map(_forecast, mine)))


def _forecast(plan: BackfillReservation) -> ExpectedStart:
    shares = {name: held for name, held in plan.by_node.items() if name != LICENSES}
    cpus = sum(held.cpus.bit_count() for held in shares.values())
    return ExpectedStart(plan.job, plan.start, cpus, tuple(shares), plan.job_class.sched_class.partition)


def _afresh(cluster: ClusterState, job: Job, plans: list[BackfillReservation]) -> Work[BackfillReservation | None]:
    """For a job that is not among the first, or not in the queue."""

    def ahead_of(rank: SortKey) -> list[BackfillReservation]:
        """But for the preemptors, whose plans every Outlook counts."""
        queued, nominated = cluster.queue.classes_of, cluster.timeline.nominations
        return [each for each in plans if each.sort_key < rank and each.job in queued and each.job not in nominated]

    found = []
    with rehearsal(cluster):
        places = places_of(
            cluster, job, [name for name in job.spec.partitions if name in cluster.node_table.partitions]
        )
    for rank, job_class in places:
        yield
        found.append(earliest_start.plan(cluster, job, rank, job_class, ahead_of(rank), job.not_before))
        if (
            launchable := cluster.node_table.autoscaled
            & cluster.node_table.in_service
            & cluster.autoscaler.nodes_lasting(cluster.node_table, cluster.now, job_class.key.duration)
        ):
            yield
            start = max(cluster.now + 1, job.not_before)  # how long a launch takes is not known
            outlook = AvailabilityWindow(
                cluster, job, job_class.sched_class, start, start + job_class.key.duration, ahead_of(rank)
            )
            grant = outlook.grant(launchable | cluster.node_table.usable)
            found.append(grant and earliest_start.plan_of(cluster, job, rank, job_class, outlook, grant))
    return min(filter(None, found), key=lambda plan: plan.start, default=None)


def _plans(cluster: ClusterState) -> Work[list[BackfillReservation]]:
    """Those of jobs that are still queued when it returns, the preemptors first."""
    planner = _Planner(cluster)
    for place in (yield from _first_places(cluster)):
        planner.add(place)
        yield
    return [*cluster.timeline.nominations.values(), *planner.plans()]


def _first_places(cluster: ClusterState) -> Work[list[Place]]:
    most = max(1, min(cluster.settings.backfill_tries, _WORK // max(1, len(cluster.node_table.nodes))))
    places: list[Place] = []
    for _, _, job_class in backfill.in_turn(cluster)[:most]:
        places += [Place(rank, job_class) for rank in job_class.first(most)]
        if len(places) > 2 * most:
            places = heapq.nsmallest(most, places, key=lambda place: place.rank)
        yield
    return heapq.nsmallest(most, places, key=lambda place: place.rank)


class _Planner:
    """Each plan only takes room away. So a job starts no sooner than an earlier one that is like it and no longer."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._plans: dict[int, BackfillReservation] = {}
        self._searched: dict[object, list[BackfillReservation]] = defaultdict(list)  # by sched_class and owner
        with rehearsal(cluster):  # which leaves out the outdated ones
            self._of_backfill = cluster.timeline.reservations

    def plans(self) -> list[BackfillReservation]:
        queued = self._cluster.queue.classes_of
        return [plan for plan in self._plans.values() if plan.job in queued]

    def add(self, place: Place) -> None:
        job_id = place.rank.job_id
        if (
            job_id in self._plans
            or job_id in self._cluster.timeline.nominations
            or job_id not in self._cluster.queue.classes_of
        ):
            return
        if plan := self._of_backfill.get(job_id) or self._search(self._cluster.jobs[job_id], place):
            self._plans[job_id] = plan

    def _search(self, job: Job, place: Place) -> BackfillReservation | None:
        key = place.job_class.key
        alike = self._searched[key.sched_class, key.owner]
        earliest = max((each.start for each in alike if each.job_class.key.duration <= key.duration), default=0)
        before = [each for each in self.plans() if each.end > earliest]
        plan = earliest_start.plan(self._cluster, job, place.rank, place.job_class, before, earliest)
        if plan:
            alike.append(plan)
        return plan
