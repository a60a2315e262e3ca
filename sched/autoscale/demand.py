"""The autoscaler's demand: the pending jobs that could run but for nodes, and the standing request.

The queue is read in priority order, a JobClass at a time. A job counts only if a node is all that it lacks: jobs that
are held or wait for others are in no class, and a class counts only as many jobs as the limits and licenses would let
start. This is sliced work, so a class may lose its members at any `yield`.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap, union
from batchyard.sched.model.elastic import ResourceBundle
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import PowerState
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.policy import licenses, reservation_access
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.policy.limits import TOLERANCE, find_violation, min_counted_tres
from batchyard.sched.policy.sched_classes import fits_within, sched_class_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import LimitKind
from batchyard.sched.state.pending_queue import NODES_CHANGED, JobClass, SortKey
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.slicing import Work, batches

# The part of the queue beyond these waits for a later decision.
_MAX_JOB_CLASSES = 10_000
_MAX_JOBS = 200_000


@dataclass(slots=True)
class ScaleDemand:
    """So many jobs with one request."""

    sched_class: SchedClass
    count: int
    allowed_nodes: NodeBitmap = ALL_BITS  # they would last long enough, and no reservation keeps them from the jobs
    first_job_id: int = 0  # 0 for the standing request

    def describe(self, count: int) -> str:
        if not self.first_job_id:
            return f"{count} of the standing request"
        if count > 1:
            return f"job {self.first_job_id} and {count - 1} like it"
        return f"job {self.first_job_id}"


def demand_of_standing_request(cluster: ClusterState, bundles: Iterable[ResourceBundle]) -> Work[list[ScaleDemand]]:
    demands = []
    for bundle in bundles:
        if bundle.partition in cluster.node_table.partitions:
            demands.append(ScaleDemand(sched_class_of(cluster, bundle.partition, bundle.request), bundle.count))
        yield
    return demands


def demand_of_queue(cluster: ClusterState) -> Work[list[ScaleDemand]]:
    """In order of priority."""
    node_table = cluster.node_table
    busy = node_table.with_jobs()
    obtainable = _starting_or_launchable_nodes(cluster)
    budgets = _LimitBudgets(cluster, reachable_nodes=node_table.usable | obtainable)
    launch_could_help = cache(partial(_launch_could_help, cluster, obtainable))
    demands: dict[tuple[SchedClass, int], ScaleDemand] = {}  # by request and allowed nodes
    held_nodes = 0  # that a job of higher priority waits for
    jobs_to_read = _MAX_JOBS

    heap = yield from _job_classes_by_priority(cluster)
    for _ in range(min(len(heap), _MAX_JOB_CLASSES)):
        _sort_key, _serial, job_class = heapq.heappop(heap)
        sched_class = job_class.sched_class
        yield
        if not job_class.members or not _waits_for_nodes(job_class):
            continue
        if _is_at_limit(cluster, cluster.jobs[job_class.first_key.job_id], sched_class):
            continue
        task_count = yield from _count_tasks(cluster, job_class, jobs_to_read, launch_could_help)
        if not job_class.members:
            continue
        job = cluster.jobs[job_class.first_key.job_id]
        if count := budgets.take(job, sched_class, task_count):
            allowed = _allowed_nodes(cluster, job, job_class, busy) & ~held_nodes
            demand = demands.setdefault((sched_class, allowed), ScaleDemand(sched_class, 0, allowed, job.id))
            demand.count += count
            needs_static_nodes = sched_class.required & ~node_table.autoscaled or not allowed & obtainable
            if needs_static_nodes and not job_class.blocked:
                # No launch helps this job, and later jobs stay behind it on the static nodes. They may still count on
                # the launched nodes, which would otherwise be terminated and launched again.
                held_nodes |= sched_class.nodes & ~node_table.autoscaled
        jobs_to_read -= len(job_class.members)
        if jobs_to_read <= 0:
            break
    return list(demands.values())


def _job_classes_by_priority(cluster: ClusterState) -> Work[list[tuple[SortKey, int, JobClass]]]:
    """A heap of all the classes. The serial number breaks ties."""
    heap: list[tuple[SortKey, int, JobClass]] = []
    for batch in batches(cluster.queue.job_classes.values()):
        for job_class in batch:
            if job_class.members:
                heapq.heappush(heap, (job_class.first_key, job_class.serial, job_class))
        yield
    return heap


def _starting_or_launchable_nodes(cluster: ClusterState) -> NodeBitmap:
    launched = cluster.node_table.launched_nodes()
    return cluster.node_table.launchable | union(node.bit for node in launched if node.power is PowerState.STARTING)


def _waits_for_nodes(job_class: JobClass) -> bool:
    """That includes a class from which a reservation keeps the nodes that are up."""
    blocked = job_class.blocked
    return not blocked or blocked.wake_on == NODES_CHANGED or blocked.reason.startswith("ReqNodeNotAvail")


def _is_at_limit(cluster: ClusterState, job: Job, sched_class: SchedClass) -> bool:
    """Whether a limit or its array's throttle would stop the job on any node."""
    if arrays.check_throttle(cluster, job):
        return True
    return cluster.limits.active and find_violation(cluster, job, sched_class) is not None


def _nodes_lasting(cluster: ClusterState, job_class: JobClass) -> NodeBitmap:
    return cluster.autoscaler.nodes_lasting(cluster.node_table, cluster.now, job_class.key.min_duration)


def _launch_could_help(cluster: ClusterState, obtainable: int, job_class: JobClass) -> bool:
    nodes = job_class.sched_class.nodes & obtainable & _nodes_lasting(cluster, job_class)
    if not nodes or not _waits_for_nodes(job_class):
        return False
    return fits_within(cluster, job_class.sched_class, nodes | cluster.node_table.usable)


def _count_tasks(
    cluster: ClusterState, job_class: JobClass, max_jobs: int, launch_could_help: Callable[[JobClass], bool]
) -> Work[int]:
    """The jobs of the class, with each task of an array that its throttle would let start.

    A job that is in several classes, one for each of its partitions, counts in the first that a launch could help.
    """
    count = 0
    for batch in batches(islice(job_class.members, max_jobs)):
        for job_id in batch:
            if job_id not in job_class.members:
                continue
            classes = cluster.queue.classes_of[job_id]
            if len(classes) > 1 and job_class is not next(filter(launch_could_help, classes), classes[0]):
                continue
            job = cluster.jobs[job_id]
            if job.pending_tasks and job.spec.array_throttle:
                running = len(cluster.arrays[job.array_id].running)
                count += min(job.task_count, job.spec.array_throttle - running)
            else:
                count += job.task_count
        yield
    return count


def _allowed_nodes(cluster: ClusterState, job: Job, job_class: JobClass, busy: NodeBitmap) -> NodeBitmap:
    node_table = cluster.node_table
    sched_class = job_class.sched_class
    end = cluster.now + job_class.key.min_duration
    access = reservation_access.access(cluster, job, sched_class, cluster.now, end)
    nodes = sched_class.nodes & access.nodes
    if access.withheld:
        nodes &= ~node_table.bitmap_of(access.withheld)
    not_yet_up = node_table.autoscaled & node_table.not_powered_on
    nodes &= ~not_yet_up | _nodes_lasting(cluster, job_class)
    if sched_class.depends_on_cotenants or node_table.any_exclusive_user:
        nodes &= ~busy  # what is free on a busy node does not tell whether the job may run there
    return node_table.apply_node_filters(nodes, sched_class.resolved.request.constraint, end)


class _Budget(NamedTuple):
    """A license, or a limit on what running jobs hold."""

    key: Hashable
    available: float
    per_job: float


class _LimitBudgets:
    """How many more jobs the limits and the licenses would let start, after those that have been counted so far."""

    def __init__(self, cluster: ClusterState, reachable_nodes: NodeBitmap) -> None:
        self._cluster = cluster
        self._free_licenses = cluster.licenses.free
        self._reachable_nodes = reachable_nodes  # those that are up, or could be
        self._taken: dict[Hashable, float] = defaultdict(float)  # by the key of a budget

    def take(self, job: Job, sched_class: SchedClass, count: int) -> int:
        """How many of `count` such jobs could start. What they would hold is taken from the budgets."""
        budgets = self._budgets_of(job, sched_class)
        for budget in budgets:
            affordable = (budget.available - self._taken[budget.key] + TOLERANCE) // budget.per_job
            count = int(min(count, affordable))
        count = max(0, count)
        # A job that fits nowhere will not start, so it uses up nothing.
        if budgets and fits_within(self._cluster, sched_class, self._reachable_nodes):
            per_job = {budget.key: budget.per_job for budget in budgets}  # several limits may have one key
            for key, amount in per_job.items():
                self._taken[key] += count * amount
        return count

    def _budgets_of(self, job: Job, sched_class: SchedClass) -> list[_Budget]:
        cluster = self._cluster
        budgets = []
        if not sched_class.needs_no_licenses:
            request = sched_class.resolved.request
            free = self._free_licenses
            for item in licenses.select_licenses(request, free) or requested_licenses(request):
                if item.count:
                    budgets.append(_Budget(item.name, float(free.get(item.name, 0)), float(item.count)))
        if cluster.limits.active:
            partition = cluster.node_table.partitions[sched_class.partition]
            tres_per_job = min_counted_tres(cluster, sched_class)
            for limit in effective_limits(cluster, job.spec, job.owner.uid, partition).on_start:
                if limit.kind is LimitKind.IN_USE and (per_job := tres_per_job.get(limit.tres)):
                    in_use = cluster.limits.groups[limit.group].in_use(limit.tres)
                    budgets.append(_Budget((limit.group, limit.tres), limit.amount - in_use, per_job))
        return budgets
