"""Demand: the pending jobs that could run but for nodes, and the standing request."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from math import inf

from batchyard.sched.model.elastic import Bundle
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import PowerState
from batchyard.sched.policy import licenses
from batchyard.sched.policy.limits import limits
from batchyard.sched.policy.limits.claims import TOLERANCE
from batchyard.sched.policy.limits.rules import LimitKind
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.policy.sched_classes import fits_within, sched_class_of
from batchyard.sched.scheduler.starting import NODES
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Lane, Rank
from batchyard.sched.state.shape import Shape
from batchyard.sched.state.slicing import Work, batches

# The queue beyond these waits for a later decision.
_MOST_LANES, _MOST_JOBS = 10_000, 200_000


@dataclass(slots=True)
class Want:
    shape: Shape
    count: int
    allowed: int = -1  # the nodes that would last long enough, and that no reservation keeps from it
    job: int = 0  # the first; 0 for the standing request

    def describe(self, count: int) -> str:
        if not self.job:
            return f"{count} of the standing request"
        return f"job {self.job}" + f" and {count - 1} like it" * (count > 1)


def of_request(cluster: ClusterState, bundles: Iterable[Bundle]) -> Work[list[Want]]:
    wants = []
    for bundle in bundles:
        if bundle.partition in cluster.node_table.partitions:
            wants.append(Want(sched_class_of(cluster, bundle.partition, bundle.request), bundle.count))
        yield
    return wants


def of_queue(cluster: ClusterState) -> Work[list[Want]]:
    """In order of priority. Jobs that are held or wait for others are in no lane."""
    node_table, wants = cluster.node_table, dict[tuple[Shape, int], Want]()
    crowded = node_table.with_jobs()
    coming, held = _coming(cluster), 0
    headroom, left = _Headroom(cluster, node_table.usable | coming), _MOST_JOBS
    hopeful = cache(partial(_is_hopeful, cluster, coming))
    lanes = yield from _by_priority(cluster)
    for _ in range(min(len(lanes), _MOST_LANES)):
        _rank, _serial, lane = heapq.heappop(lanes)
        yield
        if not (lane.members and _lacks_nodes(lane)) or limits.block_on_limit(
            cluster, cluster.jobs[lane.best[-1]], lane.shape
        ):
            continue
        tasks = yield from _tasks(cluster, lane, left, hopeful)
        if not lane.members:  # they have all started or ended meanwhile
            continue
        job, shape = cluster.jobs[lane.best[-1]], lane.shape
        if count := headroom.take(job, shape, tasks):
            allowed = _allowed(cluster, job, lane, crowded) & ~held
            want = wants.get((shape, allowed)) or wants.setdefault((shape, allowed), Want(shape, 0, allowed, job.id))
            want.count += count
            if not lane.wait and (shape.required & ~node_table.autoscaled or not allowed & coming):
                # No launch helps it, and later jobs stay behind it. Launched nodes still count, or they would churn.
                held |= shape.nodes & ~node_table.autoscaled
        if (left := left - len(lane.members)) <= 0:
            break
    return list(wants.values())


def _by_priority(cluster: ClusterState) -> Work[list[tuple[Rank, int, Lane]]]:
    """All the lanes, as a heap."""
    heap: list[tuple[Rank, int, Lane]] = []
    for lanes in batches(cluster.queue.lanes.values()):
        for lane in lanes:
            if lane.members:
                heapq.heappush(heap, (lane.best, lane.serial, lane))
        yield
    return heap


def _coming(cluster: ClusterState) -> int:
    """The nodes that are starting, or could be launched."""
    return cluster.node_table.launchable | sum(
        node.bit for node in cluster.node_table.launched_nodes() if node.power is PowerState.STARTING
    )


def _lacks_nodes(lane: Lane) -> bool:
    """Also if a reservation has those that are up."""
    return not lane.wait or lane.wait.cause == NODES or lane.wait.reason.startswith("ReqNodeNotAvail")


def _is_hopeful(cluster: ClusterState, coming: int, lane: Lane) -> bool:
    nodes = lane.shape.nodes & coming & cluster.scaler.lasting(lane.key.least_duration)
    return bool(nodes) and _lacks_nodes(lane) and fits_within(cluster, lane.shape, nodes | cluster.node_table.usable)


def _tasks(cluster: ClusterState, lane: Lane, most: int, hopeful: Callable[[Lane], bool]) -> Work[int]:
    """A job that is in several lanes counts in the first that a launch could help."""
    count = 0
    for members in batches(islice(lane.members, most)):
        for job in [cluster.jobs[each] for each in members if each in lane.members]:
            lanes = cluster.queue.places[job.id]
            if len(lanes) > 1 and lane is not next(filter(hopeful, lanes), lanes[0]):
                continue
            if job.pending_tasks and job.spec.array_throttle:
                count += min(job.task_count, job.spec.array_throttle - len(cluster.arrays[job.array_id].running))
            else:
                count += job.task_count
        yield
    return count


def _allowed(cluster: ClusterState, job: Job, lane: Lane, crowded: int) -> int:
    node_table, shape, end = cluster.node_table, lane.shape, cluster.now + lane.key.least_duration
    access = reserving.access(cluster, job, shape, cluster.now, end)
    nodes = access.nodes & ~node_table.bitmap_of(access.withheld) if access.withheld else access.nodes
    nodes &= ~node_table.not_powered_on | ~node_table.autoscaled | cluster.scaler.lasting(lane.key.least_duration)
    if shape.choosy or node_table.any_exclusive_user:  # what is free on a busy node then says little
        nodes &= ~crowded
    return node_table.apply_node_filters(nodes & shape.nodes, shape.demand.request.constraint, end)


class _Headroom:
    """How many more jobs the limits and the licences let start."""

    def __init__(self, cluster: ClusterState, reachable: int) -> None:
        self._cluster, self._licenses = cluster, cluster.licenses.free
        self._reachable = reachable  # the nodes that are up, or could be
        self._promised: dict[Hashable, float] = defaultdict(float)

    def take(self, job: Job, shape: Shape, count: int) -> int:
        budgets = self._budgets(job, shape)
        most = min(((left - self._promised[key] + TOLERANCE) // each for key, left, each in budgets), default=inf)
        count = int(max(0, min(count, most)))
        if budgets and not fits_within(
            self._cluster, shape, self._reachable
        ):  # it will not start, so it uses up nothing
            return count
        for key, each in {key: each for key, _, each in budgets}.items():
            self._promised[key] += count * each
        return count

    def _budgets(self, job: Job, shape: Shape) -> list[tuple[Hashable, float, float]]:
        """Each with what is left of it, and what one job takes."""
        cluster, request = self._cluster, shape.demand.request
        budgets: list[tuple[Hashable, float, float]] = []
        if not shape.plain:
            offered = licenses.select_licenses(request, self._licenses) or licenses.requested_licenses(request)
            budgets += [(it.name, float(self._licenses.get(it.name, 0)), float(it.count)) for it in offered if it.count]
        if cluster.limits.active:
            terms = cluster.limits.terms(job.spec, job.owner.uid, cluster.node_table.partitions[shape.partition])
            claim = cluster.limits.least(shape)
            for rule in terms.running:
                if rule.measure is LimitKind.HELD and (each := claim.get(rule.tres)):
                    tally = cluster.limits.tallies[rule.holder]
                    held = len(tally.nodes) if rule.tres == "node" else tally.held.get(rule.tres, 0)
                    budgets.append(((rule.holder, rule.tres), rule.amount - held, each))
        return budgets
