"""Checks a job at submission and after an update, and fills in the cluster's defaults."""

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.conf.values import ranges
from batchyard.conf.values.times import MAX_TIMESTAMP
from batchyard.sched.allocator.failure import CPUS, MEMORY, NODES, TASKS, FitFailure, describe_failure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.model.filenames import DEV_NULL
from batchyard.sched.model.job import Identity, Job, JobKind, JobSpec
from batchyard.sched.model.replies import (
    BAD_GRES,
    BAD_LICENSE,
    BAD_NODE_COUNT,
    NOT_AVAILABLE,
    TOO_MANY_CPUS,
    Refused,
)
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.policy import partitions, selectors, topology
from batchyard.sched.policy.request_checks import check_request
from batchyard.sched.policy.sched_classes import idle_nodes, sched_class_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass

BAD_TIME_LIMIT = partitions.BAD_TIME_LIMIT
_LEAD_INS = {
    CPUS: "CPU count per node can not be satisfied: ",
    MEMORY: "Memory specification can not be satisfied: ",
}


def admit(cluster: ClusterState, spec: JobSpec, owner: Identity, held: bool, job: Job | None = None) -> JobSpec:
    """A held job is not checked against the nodes, so that it can be updated first."""
    check_request(cluster, spec)
    selectors.check_size(cluster, spec.request)
    if spec.tres_freq and any(item.name == "mps" and item.count for item in spec.request.gres):
        raise Refused(BAD_GRES, "a job that shares a GPU through MPS cannot set its frequency")
    if problem := cluster.licenses.problem(spec.request):
        raise Refused(BAD_LICENSE, problem)
    if spec.array and spec.array[-1][1] >= cluster.settings.max_array_size:
        raise Refused(
            "Invalid job array specification", f"task ids must be below MaxArraySize={cluster.settings.max_array_size}"
        )
    if spec.array and (spec.kind is not JobKind.BATCH or not ranges.is_well_formed(spec.array)):
        raise Refused("Invalid job array specification")
    if not (0 <= spec.begin <= MAX_TIMESTAMP and 0 <= spec.deadline <= MAX_TIMESTAMP):  # which NaN fails too
        raise Refused("Invalid argument", "the begin time or the deadline is out of range")
    if spec.deadline and spec.deadline < max(cluster.now, spec.begin) + (spec.time_min or spec.time_limit or 0):
        raise Refused(BAD_TIME_LIMIT, "the job could not end before its deadline")
    if spec.reservation and not spec.partitions:
        spec = replace(spec, partitions=cluster.reservations.default_partitions(spec))
    kept = job.spec.partitions if job else ()
    spec = replace(spec, partitions=tuple(each.name for each in partitions.requested_partitions(cluster, spec, kept)))
    for policy in cluster.subsystems:
        spec = policy.admit(spec, owner, job)
    if spec.request.switches:
        spec = replace(spec, switch_wait=topology.switch_wait(cluster, spec))
    chosen = partitions.requested_partitions(cluster, spec, kept)
    refusals = [_refusal(cluster, each, spec, owner, held, each.name in kept) for each in chosen]
    everywhere = cluster.settings.enforce_part_limits == "ALL"
    if (any if everywhere else all)(refusals):
        raise next(filter(None, refusals))
    if closed := {each.name for each in chosen if each.state in partitions.CLOSED}.difference(kept):
        spec = replace(spec, partitions=tuple(name for name in spec.partitions if name not in closed))
    if spec.kind is not JobKind.BATCH:
        return replace(spec, requeue=False)
    return replace(
        spec,
        requeue=cluster.settings.job_requeue if spec.requeue is None else spec.requeue,
        append=cluster.settings.job_file_append if spec.append is None else spec.append,
        stdin=spec.stdin or DEV_NULL,
        stdout=spec.stdout or (b"slurm-%A_%a.out" if spec.array else b"slurm-%j.out"),
    )


def time_limit(spec: JobSpec, partition: PartitionConf) -> int | None:
    if spec.time_limit is None:
        return partition.default_time or partition.max_time
    too_long = partition.max_time and (not spec.time_limit or spec.time_limit > partition.max_time)
    return (
        partition.max_time if too_long and 0 < spec.time_min <= (partition.max_time or 0) else spec.time_limit or None
    )


def _refusal(
    cluster: ClusterState, partition: PartitionConf, spec: JobSpec, owner: Identity, held: bool, queued: bool
) -> Refused | None:
    where, enforced = f"partition {partition.name}", cluster.settings.enforce_part_limits != "NO"
    if partition.state in partitions.CLOSED and not queued:
        return Refused("Required partition not available (inactive or drain)", f"{where} is {partition.state}")
    breach = partitions.access_violation(cluster, partition, spec, owner)
    if breach := breach or (partitions.limit_violation(cluster, partition, spec) if enforced else None):
        return Refused(breach.message, breach.detail)
    # Labels may change at any time, and the wait for switches ends, so neither is ever a reason to refuse.
    request, waived = spec.request, partitions.waived_limits(cluster, spec)
    request = replace(request, select=(), switches=0) if request.select or request.switches else request
    if held or (sched_class := sched_class_of(cluster, partition.name, request, waived)).fits_when_idle:
        return None
    if breach := partitions.fit_violation(cluster, partition, request, waived):
        return Refused(breach.message, breach.detail) if enforced else None
    return _misfit(cluster, partition, sched_class, request)


def _misfit(
    cluster: ClusterState, partition: PartitionConf, sched_class: SchedClass, request: ResourceRequest
) -> Refused:
    where = f"partition {partition.name}"
    members = cluster.node_table.partition_nodes[partition.name]
    if outside := sched_class.required & ~members:
        names = ",".join(node.name for node in cluster.node_table.in_order(outside))
        return Refused("Requested nodes not in this partition", f"{where} does not have {names}")
    misfit = fit(sched_class.resolved, idle_nodes(cluster, members, sched_class.required))
    if not isinstance(misfit, FitFailure):
        if cluster.node_table.tree and len(misfit) > 1 and "[" not in request.constraint:
            return Refused("Requested topology configuration is not available", f"no switch has enough of {where}")
        return Refused(NOT_AVAILABLE, f"no one choice in the brackets of {request.constraint} has enough of {where}")
    cpus = sum(node.conf.hardware.cpus for node in cluster.node_table.in_order(members))
    message = NOT_AVAILABLE
    if misfit.shortage.what in (NODES, TASKS) and minimum_resources(request).cpus > cpus:
        message = TOO_MANY_CPUS
    elif misfit.shortage.what == NODES and sched_class.resolved.min_nodes > members.bit_count():
        message = BAD_NODE_COUNT
    return Refused(
        message, _LEAD_INS.get(misfit.shortage.what, "") + describe_failure(sched_class.resolved, misfit, where)
    )
