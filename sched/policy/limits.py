"""Whether a job would break a limit of its association or QOS. Nothing here changes a job or a sum.

effective_limits.py says which limits bind the job, and state/limits.py has the sums over the jobs that run. A job is
checked at up to four moments, each with more knowledge:

    1. At submission (`admit`). A time limit or a number of nodes that was left open is narrowed to fit. Too many
       submitted jobs are refused, and under DenyOnLimit so is a job that could never start.
    2. Before it is queued (`pending_reason`). A job that breaks a limit all by itself stays out of the queue.
    3. Before nodes are chosen (`find_violation` without a selection), by the minimum that it could be given.
    4. After nodes are chosen (`find_violation` with one), by what it would really get.

The minimum is never more than any selection, so an earlier check stops no job that a later one would let through. Nodes
and shared GPUs count once for a group, so a job that joins the group's other jobs there adds nothing for them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Gres, PartitionConf
from batchyard.conf.values import ranges
from batchyard.sched.model.job import Identity, Job, JobSpec
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.resources import NodeAllocation, Placement, Selection
from batchyard.sched.model.tres import JOB_COUNT, Tres
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.policy.fairshare import fairshare_factor
from batchyard.sched.policy.partitions import sched_class_in, time_limit
from batchyard.sched.policy.shared_gpus import gpus_with_room, round_up_gpus, round_up_min_gpus, shared_gpus_of
from batchyard.sched.policy.tres import allocated_tres, min_tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import (
    NO_USAGE,
    TIME_LIMIT_KINDS,
    EffectiveLimits,
    GpuId,
    GroupUsage,
    LimitKind,
    SharedGpus,
    TresLimit,
)
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import FOREVER, LICENSES, BackfillReservation

TOLERANCE = 1e-6  # for the rounding errors of fractions

_POLICY_VIOLATION = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
_TIME_PASSES = "limits"  # what a job waits on if no other job's end would let it start
# A limit on past usage is used up this many TRES-seconds early. A moment's decay would otherwise let in job after job,
# each to be ended at once.
_USED_UP_MARGIN = 30
_MAX_CACHED_SCHED_CLASSES = 20_000


class TresRequest(NamedTuple):
    """What a job would add to the sums of its groups."""

    limits: EffectiveLimits
    tres: Tres  # a GPU that the job shares counts as a whole one
    seconds: float  # its time limit
    # Until the job is placed, `tres` is the minimum for this class.
    sched_class: SchedClass | None = None
    # Once it is placed: its nodes, with its TRES on each if some limit is per node; and the GPUs that it shares.
    by_node: dict[str, Tres] = {}
    shared_gpus: SharedGpus = {}

    def max_per_node(self, tres_name: str) -> float:
        """Return the most that the job has on one node; or the average, until it is placed."""
        if not self.by_node:
            return self.tres.get(tres_name, 0) / self.tres["node"]
        return max(tres.get(tres_name, 0) for tres in self.by_node.values())


class LimitViolation(NamedTuple):
    reason: str
    wake_on: Hashable  # the GroupUsage whose fall may end it, if there is one
    timed: bool = True  # the passing of time may end it too


# Submission


def admit(cluster: ClusterState, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
    """Return a submission, or an update of `job`, narrowed to its limits; or raise Refused."""
    spec = narrow_to_limits(cluster, spec, owner.uid)
    tasks = job.task_count if job else ranges.count(spec.array) or 1
    counted_in = cluster.limits.jobs.get(job.id, NO_USAGE).groups if job else frozenset()
    reasons = []  # one for each partition; empty where the job is not denied
    for limits, partition in _limits_by_partition(cluster, spec, owner.uid):
        for limit in limits.on_submit:
            if limit.group not in counted_in and cluster.limits.groups[limit.group].submitted + tasks > limit.amount:
                raise Refused(_POLICY_VIOLATION, limit.reason)
        reasons.append(_deny_reason(cluster, limits, spec, partition) if limits.deny_on_limit else "")
    denials = [reason for reason in reasons if reason]
    if denials and (len(denials) == len(reasons) or cluster.settings.enforce_part_limits == "ALL"):
        raise Refused(_POLICY_VIOLATION, denials[0])
    return spec


def admit_together(cluster: ClusterState, specs: Sequence[JobSpec], owner: Identity) -> None:
    """Refuse a heterogeneous job whose components break a limit on a group together. Each counts as a job."""
    totals: defaultdict[tuple[object, ...], float] = defaultdict(float)  # by the group, and what is counted of it
    for spec in specs:
        limits, partition = next(_limits_by_partition(cluster, spec, owner.uid))
        tres = min_counted_tres(cluster, sched_class_in(cluster, spec, partition))
        # A component adds to each of its groups, even where a limit of its own overrides that of the group.
        for group in limits.groups:
            totals[group, LimitKind.SUBMITTED] += 1
            for name, count in tres.items():
                totals[group, name] += count
        for limit in limits.on_submit:
            if cluster.limits.groups[limit.group].submitted + totals[limit.group, LimitKind.SUBMITTED] > limit.amount:
                raise Refused(_POLICY_VIOLATION, limit.reason)
        for limit in limits.on_start:
            is_counted = limit.kind is LimitKind.IN_USE and tres.get(limit.tres)
            if is_counted and totals[limit.group, limit.tres] > limit.amount + TOLERANCE:
                raise Refused(_POLICY_VIOLATION, limit.reason)


def narrow_to_limits(cluster: ClusterState, spec: JobSpec, uid: int) -> JobSpec:
    """Lower the time limit and the maximum of nodes to what the limits allow, where the user has left them open."""
    for limits, partition in _limits_by_partition(cluster, spec, uid):
        if not limits.on_start:
            continue
        request = _min_request(cluster, limits, spec, sched_class_in(cluster, spec, partition))
        if spec.time_limit is None or spec.time_min:
            longest = _longest_time_limit(cluster, request)
            if max(60, spec.time_min) <= longest < request.seconds:
                spec = replace(spec, time_limit=int(longest))
        node_limits = [
            limit.amount
            for limit in limits.on_start
            if limit.tres == "node" and limit.kind in (LimitKind.MAX_PER_JOB, LimitKind.IN_USE)
        ]
        max_nodes = int(min(node_limits, default=0))
        if request.tres["node"] <= max_nodes < spec.request.max_nodes:
            spec = replace(spec, request=replace(spec.request, max_nodes=max_nodes))
    return spec


def _limits_by_partition(
    cluster: ClusterState, spec: JobSpec, uid: int
) -> Iterator[tuple[EffectiveLimits, PartitionConf]]:
    for name in spec.partitions:
        if partition := cluster.node_table.partitions.get(name):
            yield effective_limits(cluster, spec, uid, partition), partition


def _longest_time_limit(cluster: ClusterState, request: TresRequest) -> float:
    """Return the longest time limit that breaks no limit on time: whole minutes, in seconds."""
    allowed = []
    for limit in request.limits.on_start:
        if limit.kind in TIME_LIMIT_KINDS:
            cost_per_second = request.tres.get(limit.tres, 0) * cost_per_unit(cluster, limit, request.limits, 1)
            if cost_per_second:
                allowed.append((limit.amount / cost_per_second + TOLERANCE) // 60 * 60)
    return min(allowed, default=request.seconds)


def _deny_reason(cluster: ClusterState, limits: EffectiveLimits, spec: JobSpec, partition: PartitionConf) -> str:
    """Return the reason for which DenyOnLimit refuses the job in this partition, if it does."""
    request = _min_request(cluster, limits, spec, sched_class_in(cluster, spec, partition))
    for limit in limits.on_start:
        if limit.kind is LimitKind.TIME_USED and request.tres.get(limit.tres) and _is_used_up(cluster, limit):
            return limit.reason
        if violates_alone(cluster, limit, request):
            return limit.reason
    return ""


# Queueing and starting


def pending_reason(cluster: ClusterState, job: Job, partition: PartitionConf) -> str:
    """Return the reason of a limit that the job would break in this partition even if no other job ran."""
    limits = effective_limits(cluster, job.spec, job.owner.uid, partition)
    if not limits.on_start:
        return ""
    request = _min_request(cluster, limits, job.spec, sched_class_in(cluster, job.spec, partition))
    for limit in limits.on_start:
        if violates_alone(cluster, limit, request):
            return limit.reason
    return ""


def find_violation(
    cluster: ClusterState,
    job: Job,
    sched_class: SchedClass,
    selection: Selection | None = None,
    planned: Sequence[BackfillReservation] = (),
) -> LimitViolation | None:
    """Return the first limit that the job would break by starting. The `planned` jobs count as running."""
    limits = effective_limits(cluster, job.spec, job.owner.uid, cluster.node_table.partitions[sched_class.partition])
    if limits.usage_threshold and fairshare_factor(cluster, job) < limits.usage_threshold:
        return LimitViolation(PendingReason.QOS_USAGE_THRESHOLD, _TIME_PASSES)
    if not limits.on_start:
        return None
    request = tres_request(cluster, job, limits, sched_class, selection)
    planned_requests = [
        _planned_request(cluster, reservation)
        for reservation in planned
        if reservation.job != job.id and reservation.job in cluster.queue.classes_of
    ]
    for limit in limits.on_start:
        if selection and violates_alone(cluster, limit, request):  # it may get smaller nodes another time
            return LimitViolation(limit.reason, _TIME_PASSES)
        usage = cluster.limits.groups[limit.group]
        planned_in_group = [other for other in planned_requests if limit.group in other.limits.groups]
        if violates_with_others(cluster, limit, request, usage, planned_in_group):
            return LimitViolation(limit.reason, usage, timed=limit.kind is not LimitKind.IN_USE)
    return None


def gpus_within_limits(
    cluster: ClusterState, job: Job, sched_class: SchedClass, placement: Placement
) -> dict[str, int]:
    """If a placement touches more GPUs than a limit allows, return the GPUs to try instead: a bitmap for each node.

    They are those that the limit's group shares already, and the whole ones of the placement.
    """
    if not cluster.limits.active or not any(allocation.resources.fractions for allocation in placement):
        return {}
    limits = effective_limits(cluster, job.spec, job.owner.uid, cluster.node_table.partitions[sched_class.partition])
    request = tres_request(cluster, job, limits, sched_class, Selection(placement, ()))
    shared_by_group = []
    for limit in limits.on_start:
        if limit.tres in request.shared_gpus:
            usage = cluster.limits.groups[limit.group]
            if violates_with_others(cluster, limit, request, usage):
                shared_by_group.append(set(usage.shared_gpus.get(limit.tres, ())))
    allowed = set.intersection(*shared_by_group) if shared_by_group else set()
    if not allowed:
        return {}
    devices = {each.node: int(each.resources.devices) for each in placement if each.resources.devices}
    for gpu in allowed:
        devices[gpu.node] = devices.get(gpu.node, 0) | 1 << gpu.position
    return devices


# What a job would add


def tres_request(
    cluster: ClusterState, job: Job, limits: EffectiveLimits, sched_class: SchedClass, selection: Selection | None
) -> TresRequest:
    """Return what the job would add with these resources; or without a selection, the minimum that it could."""
    if not selection:
        return _min_request(cluster, limits, job.spec, sched_class)
    partition = cluster.node_table.partitions[sched_class.partition]
    by_node: dict[str, Tres] = {allocation.node: {} for allocation in selection.placement}
    if any(limit.kind is LimitKind.MAX_PER_NODE for limit in limits.on_start):
        for allocation in selection.placement:
            tres = allocated_tres(cluster, partition, (allocation,))
            by_node[allocation.node] = round_up_gpus(tres, shared_gpus_of(cluster, (allocation,)))
    shared = shared_gpus_of(cluster, selection.placement)
    tres = round_up_gpus(allocated_tres(cluster, partition, selection.placement, selection.licenses), shared)
    return TresRequest(limits, tres, time_limit(job.spec, partition) or FOREVER, by_node=by_node, shared_gpus=shared)


def min_counted_tres(cluster: ClusterState, sched_class: SchedClass) -> Tres:
    """Return the minimum TRES that a job of this class counts against limits, wherever it is placed."""
    cache = cluster.limits.cache.min_tres
    tres = cache.get(sched_class)
    if tres is None:
        if len(cache) >= _MAX_CACHED_SCHED_CLASSES:
            cache.clear()
        tres = cache[sched_class] = round_up_min_gpus(cluster, sched_class, min_tres(cluster, sched_class))
    return tres


def _min_request(cluster: ClusterState, limits: EffectiveLimits, spec: JobSpec, sched_class: SchedClass) -> TresRequest:
    seconds = time_limit(spec, cluster.node_table.partitions[sched_class.partition]) or FOREVER
    return TresRequest(limits, min_counted_tres(cluster, sched_class), seconds, sched_class)


def _planned_request(cluster: ClusterState, reservation: BackfillReservation) -> TresRequest:
    job = cluster.jobs[reservation.job]
    partition = cluster.node_table.partitions[reservation.job_class.sched_class.partition]
    placement = []
    licenses = []
    for name, resources in reservation.by_node.items():
        if name == LICENSES:
            licenses = [Gres(license, count=count) for license, count in resources.counters.items()]
        else:
            gres = cluster.node_table.nodes[name].resources.node_class.gres_allocations(resources)
            placement.append(NodeAllocation(name, resources=resources, gres=gres))
    shared = shared_gpus_of(cluster, placement)
    return TresRequest(
        effective_limits(cluster, job.spec, job.owner.uid, partition),
        round_up_gpus(allocated_tres(cluster, partition, tuple(placement), licenses), shared),
        reservation.end - reservation.start,
        by_node={allocation.node: {} for allocation in placement},
        shared_gpus=shared,
    )


# One request against one limit


def cost_per_unit(cluster: ClusterState, limit: TresLimit, limits: EffectiveLimits, seconds: float) -> float:
    """Return how much of the limit a job with this time limit needs, for each unit of the TRES that it has."""
    if limit.kind is LimitKind.TIME_USED:
        # Only under AccountingStorageEnforce=safe must a job be able to finish. Otherwise it is ended at the limit.
        return seconds * limits.safe_usage_factor if "safe" in cluster.settings.enforce else 0
    if limit.kind is LimitKind.TIME_PER_JOB and limit.tres == JOB_COUNT:  # MaxWall is real time
        return seconds
    if limit.kind in (LimitKind.TIME_PER_JOB, LimitKind.TIME_TO_RUN):
        return seconds * limits.usage_factor
    return 1


def violates_alone(cluster: ClusterState, limit: TresLimit, request: TresRequest) -> bool:
    """Whether the job would break the limit even if no other job ran, or ever had."""
    count = request.tres.get(limit.tres, 0)
    if limit.kind is LimitKind.MIN_PER_JOB:  # this goes by what the job asks for, not by what it happens to get
        return not request.by_node and count < limit.amount - TOLERANCE
    if limit.kind is LimitKind.MAX_PER_NODE:
        count = request.max_per_node(limit.tres)
    return count * cost_per_unit(cluster, limit, request.limits, request.seconds) > limit.amount + TOLERANCE


def violates_with_others(
    cluster: ClusterState,
    limit: TresLimit,
    request: TresRequest,
    usage: GroupUsage,
    planned: Sequence[TresRequest] = (),
) -> bool:
    """Whether the job would break the limit together with the jobs of its group: those in `usage`, and the planned."""
    if not request.tres.get(limit.tres):
        return False
    if limit.kind not in (LimitKind.IN_USE, LimitKind.TIME_TO_RUN, LimitKind.TIME_USED):
        return False
    if limit.kind is LimitKind.TIME_USED and "safe" not in cluster.settings.enforce:
        return _is_used_up(cluster, limit)
    added = _amount_added(cluster, limit, (request, *planned), usage)
    return amount_taken(cluster, limit, usage) + added > limit.amount + TOLERANCE


def amount_taken(cluster: ClusterState, limit: TresLimit, usage: GroupUsage) -> float:
    """Return how much of a limit on a group its jobs have taken."""
    if limit.kind is LimitKind.IN_USE:
        return usage.in_use(limit.tres)
    if limit.kind is LimitKind.TIME_TO_RUN:
        return usage.time_to_run(limit.tres, cluster.now)
    used = cluster.usage.counter(limit.counter).read_for_limit(limit.tres, cluster.now)
    if "safe" in cluster.settings.enforce:  # the running jobs have been promised the rest of their time
        used += usage.time_to_run(limit.tres, cluster.now)
    return used


def _is_used_up(cluster: ClusterState, limit: TresLimit) -> bool:
    used = cluster.usage.counter(limit.counter).read_for_limit(limit.tres, cluster.now)
    return used > limit.amount - _USED_UP_MARGIN


def _amount_added(cluster: ClusterState, limit: TresLimit, requests: Sequence[TresRequest], usage: GroupUsage) -> float:
    """Return what these jobs would add. A node or a shared GPU adds only what the group does not have of it already."""
    if limit.kind is LimitKind.IN_USE and limit.tres == "node":
        return len({node for request in requests for node in request.by_node if node not in usage.nodes})
    added = 0.0
    cost_by_gpu: dict[GpuId, float] = {}  # of the costliest job on each shared GPU
    for request in requests:
        cost = cost_per_unit(cluster, limit, request.limits, request.seconds)
        shared = _gpus_to_share(cluster, request, limit.tres, usage)
        added += (request.tres.get(limit.tres, 0) - len(shared)) * cost
        for gpu in shared:
            cost_by_gpu[gpu] = max(cost, cost_by_gpu.get(gpu, 0))
    for gpu, cost in cost_by_gpu.items():
        if limit.kind is not LimitKind.IN_USE:
            added += max(0, cost - usage.gpu_time_to_run(limit.tres, gpu, cluster.now))
        elif gpu not in usage.shared_gpus.get(limit.tres, ()):
            added += 1
    return added


def _gpus_to_share(cluster: ClusterState, request: TresRequest, tres_name: str, usage: GroupUsage) -> list[GpuId]:
    """Return the GPUs that the job shares. Until it is placed, assume the best: the group's own that have room."""
    if request.sched_class and tres_name in usage.shared_gpus:
        with_room = gpus_with_room(cluster, request.sched_class, tres_name, usage.shared_gpus[tres_name])
        return list(islice(with_room, int(request.tres[tres_name])))
    return list(request.shared_gpus.get(tres_name, ()))
