"""Demand: the pending jobs that could run but for nodes, and the standing request."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from math import inf

from batchyard.sched.lifecycle import limit_enforcement
from batchyard.sched.model.elastic import Bundle
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import PowerState
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.policy import licenses, reservation_access
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.policy.limits import TOLERANCE, min_counted_tres
from batchyard.sched.policy.sched_classes import fits_within, sched_class_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import LimitKind
from batchyard.sched.state.pending_queue import NODES_CHANGED, JobClass, SortKey
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.slicing import Work, batches

# The queue beyond these waits for a later decision.
_MOST_LANES, _MOST_JOBS = 10_000, 200_000


@dataclass(slots=True)
class Want:
    sched_class: SchedClass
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
    """In order of priority. Jobs that are held or wait for others are in no job_class."""
    node_table, wants = cluster.node_table, dict[tuple[SchedClass, int], Want]()
    crowded = node_table.with_jobs()
    coming, held = _coming(cluster), 0
    headroom, left = _Headroom(cluster, node_table.usable | coming), _MOST_JOBS
    hopeful = cache(partial(_is_hopeful, cluster, coming))
    lanes = yield from _by_priority(cluster)
    for _ in range(min(len(lanes), _MOST_LANES)):
        _rank, _serial, job_class = heapq.heappop(lanes)
        yield
        if not (job_class.members and _lacks_nodes(job_class)) or limit_enforcement.block_on_limit(
            cluster, cluster.jobs[job_class.best[-1]], job_class.sched_class
        ):
            continue
        tasks = yield from _tasks(cluster, job_class, left, hopeful)
        if not job_class.members:  # they have all started or ended meanwhile
            continue
        job, sched_class = cluster.jobs[job_class.best[-1]], job_class.sched_class
        if count := headroom.take(job, sched_class, tasks):
            allowed = _allowed(cluster, job, job_class, crowded) & ~held
            want = wants.get((sched_class, allowed)) or wants.setdefault(
                (sched_class, allowed), Want(sched_class, 0, allowed, job.id)
            )
            want.count += count
            if not job_class.blocked and (sched_class.required & ~node_table.autoscaled or not allowed & coming):
                # No launch helps it, and later jobs stay behind it. Launched nodes still count, or they would churn.
                held |= sched_class.nodes & ~node_table.autoscaled
        if (left := left - len(job_class.members)) <= 0:
            break
    return list(wants.values())


def _by_priority(cluster: ClusterState) -> Work[list[tuple[SortKey, int, JobClass]]]:
    """All the lanes, as a heap."""
    heap: list[tuple[SortKey, int, JobClass]] = []
    for lanes in batches(cluster.queue.job_classes.values()):
        for job_class in lanes:
            if job_class.members:
                heapq.heappush(heap, (job_class.best, job_class.serial, job_class))
        yield
    return heap


def _coming(cluster: ClusterState) -> int:
    """The nodes that are starting, or could be launched."""
    return cluster.node_table.launchable | sum(
        node.bit for node in cluster.node_table.launched_nodes() if node.power is PowerState.STARTING
    )


def _lacks_nodes(job_class: JobClass) -> bool:
    """Also if a reservation has those that are up."""
    return (
        not job_class.blocked
        or job_class.blocked.wake_on == NODES_CHANGED
        or job_class.blocked.reason.startswith("ReqNodeNotAvail")
    )


def _is_hopeful(cluster: ClusterState, coming: int, job_class: JobClass) -> bool:
    nodes = job_class.sched_class.nodes & coming & cluster.scaler.lasting(job_class.key.min_duration)
    return (
        bool(nodes)
        and _lacks_nodes(job_class)
        and fits_within(cluster, job_class.sched_class, nodes | cluster.node_table.usable)
    )


def _tasks(cluster: ClusterState, job_class: JobClass, most: int, hopeful: Callable[[JobClass], bool]) -> Work[int]:
    """A job that is in several lanes counts in the first that a launch could help."""
    count = 0
    for members in batches(islice(job_class.members, most)):
        for job in [cluster.jobs[each] for each in members if each in job_class.members]:
            lanes = cluster.queue.classes_of[job.id]
            if len(lanes) > 1 and job_class is not next(filter(hopeful, lanes), lanes[0]):
                continue
            if job.pending_tasks and job.spec.array_throttle:
                count += min(job.task_count, job.spec.array_throttle - len(cluster.arrays[job.array_id].running))
            else:
                count += job.task_count
        yield
    return count


def _allowed(cluster: ClusterState, job: Job, job_class: JobClass, crowded: int) -> int:
    node_table, sched_class, end = cluster.node_table, job_class.sched_class, cluster.now + job_class.key.min_duration
    access = reservation_access.access(cluster, job, sched_class, cluster.now, end)
    nodes = access.nodes & ~node_table.bitmap_of(access.withheld) if access.withheld else access.nodes
    nodes &= ~node_table.not_powered_on | ~node_table.autoscaled | cluster.scaler.lasting(job_class.key.min_duration)
    if (
        sched_class.depends_on_cotenants or node_table.any_exclusive_user
    ):  # what is free on a busy node then says little
        nodes &= ~crowded
    return node_table.apply_node_filters(nodes & sched_class.nodes, sched_class.resolved.request.constraint, end)


class _Headroom:
    """How many more jobs the limits and the licences let start."""

    def __init__(self, cluster: ClusterState, reachable: int) -> None:
        self._cluster, self._licenses = cluster, cluster.licenses.free
        self._reachable = reachable  # the nodes that are up, or could be
        self._promised: dict[Hashable, float] = defaultdict(float)

    def take(self, job: Job, sched_class: SchedClass, count: int) -> int:
        budgets = self._budgets(job, sched_class)
        most = min(((left - self._promised[key] + TOLERANCE) // each for key, left, each in budgets), default=inf)
        count = int(max(0, min(count, most)))
        if budgets and not fits_within(
            self._cluster, sched_class, self._reachable
        ):  # it will not start, so it uses up nothing
            return count
        for key, each in {key: each for key, _, each in budgets}.items():
            self._promised[key] += count * each
        return count

    def _budgets(self, job: Job, sched_class: SchedClass) -> list[tuple[Hashable, float, float]]:
        """Each with what is left of it, and what one job takes."""
        cluster, request = self._cluster, sched_class.resolved.request
        budgets: list[tuple[Hashable, float, float]] = []
        if not sched_class.needs_no_licenses:
            offered = licenses.select_licenses(request, self._licenses) or requested_licenses(request)
            budgets += [(it.name, float(self._licenses.get(it.name, 0)), float(it.count)) for it in offered if it.count]
        if cluster.limits.active:
            terms = effective_limits(
                cluster, job.spec, job.owner.uid, cluster.node_table.partitions[sched_class.partition]
            )
            claim = min_counted_tres(cluster, sched_class)
            for rule in terms.on_start:
                if rule.kind is LimitKind.IN_USE and (each := claim.get(rule.tres)):
                    tally = cluster.limits.groups[rule.group]
                    held = len(tally.nodes) if rule.tres == "node" else tally.tres.get(rule.tres, 0)
                    budgets.append(((rule.group, rule.tres), rule.amount - held, each))
        return budgets
