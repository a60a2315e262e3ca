"""When a job would start, if every job uses all its time: backfill's plans, continued further down the queue.

A forecast plans one job in each step, in order, and changes nothing. Jobs may start or end between the steps, and their
plans are then dropped. If the queue is made afresh, as after a change to the conf, the forecast starts over.
"""

import heapq
from collections import defaultdict
from functools import partial

from batchyard.sched.lifecycle.arrays import find_one
from batchyard.sched.model.calls import ListExpectedStarts, WillRun
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.replies import NOT_AVAILABLE, ExpectedStart, ExpectedStarts, Refused
from batchyard.sched.policy.admission import admit
from batchyard.sched.restarting import on_one_layout
from batchyard.sched.scheduler import backfill, planning
from batchyard.sched.scheduler.outlook import Outlook
from batchyard.sched.scheduler.rehearsal import Place, places_of, rehearsal
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Rank
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.timeline import LICENSES, Plan

_WORK = 100_000  # jobs that are planned, times nodes


def estimate(cluster: ClusterState, event: RpcReceived, call: WillRun) -> Work[ExpectedStart]:
    _subject(cluster, event, call)  # so that a refusal comes at once
    plan = yield from on_one_layout(cluster, partial(_plan_of_subject, cluster, event, call))
    if not plan:
        raise Refused(NOT_AVAILABLE, "the nodes that it needs are down, drained or reserved, or lack its labels")
    return _forecast(plan)


def _plan_of_subject(cluster: ClusterState, event: RpcReceived, call: WillRun) -> Work[Plan | None]:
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
    plans = yield from on_one_layout(cluster, partial(_plans, cluster))
    hidden = cluster.auth.hides("jobs", event.caller)
    mine = (plan for plan in plans if not hidden or cluster.jobs[plan.job].owner.uid == event.caller.uid)
    return ExpectedStarts(list(map(_forecast, mine)))


def _forecast(plan: Plan) -> ExpectedStart:
    shares = {name: held for name, held in plan.shares.items() if name != LICENSES}
    cpus = sum(held.cpus.bit_count() for held in shares.values())
    return ExpectedStart(plan.job, plan.start, cpus, tuple(shares), plan.lane.shape.partition)


def _afresh(cluster: ClusterState, job: Job, plans: list[Plan]) -> Work[Plan | None]:
    """For a job that is not among the first, or not in the queue."""

    def ahead_of(rank: Rank) -> list[Plan]:
        """But for the preemptors, whose plans every Outlook counts."""
        queued, nominated = cluster.queue.places, cluster.timeline.nominated
        return [each for each in plans if each.rank < rank and each.job in queued and each.job not in nominated]

    found = []
    with rehearsal(cluster):
        places = places_of(
            cluster, job, [name for name in job.spec.partitions if name in cluster.node_table.partitions]
        )
    for rank, lane in places:
        yield
        found.append(planning.plan(cluster, job, rank, lane, ahead_of(rank), job.not_before))
        if (
            launchable := cluster.node_table.autoscaled
            & cluster.node_table.in_service
            & cluster.scaler.lasting(lane.key.duration)
        ):
            yield
            start = max(cluster.now + 1, job.not_before)  # how long a launch takes is not known
            outlook = Outlook(cluster, job, lane.shape, start, start + lane.key.duration, ahead_of(rank))
            grant = outlook.grant(launchable | cluster.node_table.usable)
            found.append(grant and planning.plan_of(cluster, job, rank, lane, outlook, grant))
    return min(filter(None, found), key=lambda plan: plan.start, default=None)


def _plans(cluster: ClusterState) -> Work[list[Plan]]:
    """Those of jobs that are still queued when it returns, the preemptors first."""
    planner = _Planner(cluster)
    for place in (yield from _first_places(cluster)):
        planner.add(place)
        yield
    return [*cluster.timeline.nominated.values(), *planner.plans()]


def _first_places(cluster: ClusterState) -> Work[list[Place]]:
    most = max(1, min(cluster.settings.backfill_tries, _WORK // max(1, len(cluster.node_table.nodes))))
    places: list[Place] = []
    for _, _, lane in backfill.in_turn(cluster)[:most]:
        places += [Place(rank, lane) for rank in lane.first(most)]
        if len(places) > 2 * most:
            places = heapq.nsmallest(most, places, key=lambda place: place.rank)
        yield
    return heapq.nsmallest(most, places, key=lambda place: place.rank)


class _Planner:
    """Each plan only takes room away. So a job starts no sooner than an earlier one that is like it and no longer."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._plans: dict[int, Plan] = {}
        self._searched: dict[object, list[Plan]] = defaultdict(list)  # by shape and owner
        with rehearsal(cluster):  # which leaves out the outdated ones
            self._of_backfill = cluster.timeline.plans

    def plans(self) -> list[Plan]:
        queued = self._cluster.queue.places
        return [plan for plan in self._plans.values() if plan.job in queued]

    def add(self, place: Place) -> None:
        job_id = place.rank[-1]
        if (
            job_id in self._plans
            or job_id in self._cluster.timeline.nominated
            or job_id not in self._cluster.queue.places
        ):
            return
        if plan := self._of_backfill.get(job_id) or self._search(self._cluster.jobs[job_id], place):
            self._plans[job_id] = plan

    def _search(self, job: Job, place: Place) -> Plan | None:
        key = place.lane.key
        alike = self._searched[key.shape, key.owner]
        earliest = max((each.start for each in alike if each.lane.key.duration <= key.duration), default=0)
        before = [each for each in self.plans() if each.end > earliest]
        plan = planning.plan(self._cluster, job, place.rank, place.lane, before, earliest)
        if plan:
            alike.append(plan)
        return plan
