"""Checks a job at submission and after an update, and fills in the cluster's defaults."""

from msgspec.structs import replace

from batchyard.conf import ranges
from batchyard.conf.records import PartitionConf
from batchyard.conf.times import LAST_STAMP, format_duration
from batchyard.sched.allocator.demand import minimum
from batchyard.sched.allocator.explain import explain
from batchyard.sched.allocator.fit import Misfit, fit
from batchyard.sched.allocator.price import CPUS, MEMORY, NODES, TASKS
from batchyard.sched.jobs.requests import check_request
from batchyard.sched.jobs.shapes import empty_pools, shape_of
from batchyard.sched.model.filenames import NULL
from batchyard.sched.model.job import Identity, Job, JobSpec, Kind
from batchyard.sched.model.replies import (
    ACCESS_DENIED,
    BAD_GRES,
    BAD_LICENSE,
    BAD_NODE_COUNT,
    BAD_PARTITION,
    NOT_AVAILABLE,
    TOO_MANY_CPUS,
    Refused,
)
from batchyard.sched.world import World

BAD_TIME_LIMIT = "Requested time limit is invalid (missing or exceeds some limit)"
_LEAD_INS = {
    CPUS: "CPU count per node can not be satisfied: ",
    MEMORY: "Memory specification can not be satisfied: ",
}


def admit(world: World, spec: JobSpec, owner: Identity, held: bool, job: Job | None = None) -> JobSpec:
    """A held job is not checked against the nodes, so that it can be updated first."""
    check_request(world, spec)
    if spec.tres_freq and any(item.name == "mps" and item.count for item in spec.request.gres):
        raise Refused(BAD_GRES, "a job that shares a GPU through MPS cannot set its frequency")
    if problem := world.licenses.problem(spec.request):
        raise Refused(BAD_LICENSE, problem)
    if spec.array and spec.array[-1][1] >= world.settings.max_array_size:
        raise Refused(
            "Invalid job array specification", f"task ids must be below MaxArraySize={world.settings.max_array_size}"
        )
    if spec.array and (spec.kind is not Kind.BATCH or not ranges.well_formed(spec.array)):
        raise Refused("Invalid job array specification")
    if not (0 <= spec.begin <= LAST_STAMP and 0 <= spec.deadline <= LAST_STAMP):  # which NaN fails too
        raise Refused("Invalid argument", "the begin time or the deadline is out of range")
    if spec.deadline and spec.deadline < max(world.now, spec.begin) + (spec.time_min or spec.time_limit or 0):
        raise Refused(BAD_TIME_LIMIT, "the job could not end before its deadline")
    partitions = _partitions(world, spec)
    spec = replace(spec, partitions=tuple(partition.name for partition in partitions))
    for policy in world.policies:
        spec = policy.admit(spec, owner, job)
    partitions = _partitions(world, spec)
    refusals = [_refusal(world, partition, spec, owner, held) for partition in partitions]
    everywhere = world.settings.enforce_part_limits == "ALL"
    if (any if everywhere else all)(refusals):
        raise next(filter(None, refusals))
    if spec.kind is not Kind.BATCH:
        return replace(spec, requeue=False)
    return replace(
        spec,
        requeue=world.settings.job_requeue if spec.requeue is None else spec.requeue,
        append=world.settings.job_file_append if spec.append is None else spec.append,
        stdin=spec.stdin or NULL,
        stdout=spec.stdout or (b"slurm-%A_%a.out" if spec.array else b"slurm-%j.out"),
    )


def time_limit(spec: JobSpec, partition: PartitionConf) -> int | None:
    if spec.time_limit is None:
        return partition.default_time or partition.max_time
    too_long = partition.max_time and (not spec.time_limit or spec.time_limit > partition.max_time)
    return partition.max_time if too_long and spec.time_min else spec.time_limit or None


def over_time_limit(spec: JobSpec, partition: PartitionConf) -> bool:
    least = spec.time_min or spec.time_limit
    return bool(partition.max_time and least is not None and (not least or least > partition.max_time))


def over_node_limit(spec: JobSpec, partition: PartitionConf) -> bool:
    too_many = minimum(spec.request).nodes > (partition.max_nodes or 2**31)
    return too_many or 0 < spec.request.max_nodes < partition.min_nodes


def denial(partition: PartitionConf, spec: JobSpec, owner: Identity) -> Refused | None:
    if partition.root_only and owner.uid:
        return Refused(ACCESS_DENIED, f"partition {partition.name} is for root only")
    if partition.allow_groups and owner.uid and not set(partition.allow_groups) & set(owner.group_names):
        detail = f"partition {partition.name} is for the groups {','.join(partition.allow_groups)}"
        return Refused("User's group not permitted to use this partition", detail)
    allowed = partition.allow_accounts
    if spec.account not in allowed if allowed else spec.account in partition.deny_accounts:
        detail = f"partition {partition.name} does not take jobs of the account '{spec.account}'"
        return Refused("Invalid account or account/partition combination specified", detail)
    return None


def _partitions(world: World, spec: JobSpec) -> list[PartitionConf]:
    known = world.fleet.partitions
    names = spec.partitions or [partition.name for partition in known.values() if partition.default][-1:]
    if not names:
        raise Refused("No partition specified or system default partition", "name one with --partition")
    for name in names:
        if name not in known:
            raise Refused(BAD_PARTITION, f"invalid partition specified: {name} (there is {', '.join(known)})")
    return sorted((known[name] for name in dict.fromkeys(names)), key=lambda partition: -partition.priority_tier)


def _refusal(world: World, partition: PartitionConf, spec: JobSpec, owner: Identity, held: bool) -> Refused | None:
    where = f"partition {partition.name}"
    if partition.state in ("DRAIN", "INACTIVE"):
        return Refused("Required partition not available (inactive or drain)", f"{where} is {partition.state}")
    if denied := denial(partition, spec, owner):
        return denied
    if world.settings.enforce_part_limits != "NO":
        if over_time_limit(spec, partition):
            return Refused(BAD_TIME_LIMIT, f"{where} allows at most {format_duration(partition.max_time)}")
        if over_node_limit(spec, partition):
            return Refused(BAD_NODE_COUNT, f"{where} allows {partition.min_nodes} to {partition.max_nodes} nodes")
    # Labels may change at any time, so they are never a reason to refuse.
    request = replace(spec.request, select=()) if spec.request.select else spec.request
    if held or (shape := shape_of(world, partition.name, request)).fits:
        return None
    members = world.fleet.members[partition.name]
    if outside := shape.required & ~members:
        names = ",".join(node.name for node in world.fleet.in_order(outside))
        return Refused("Requested nodes not in this partition", f"{where} does not have {names}")
    misfit = fit(shape.demand, empty_pools(world, members, shape.required))
    if not isinstance(misfit, Misfit):
        return Refused(NOT_AVAILABLE, f"no one choice in the brackets of {request.constraint} has enough of {where}")
    cpus = sum(node.conf.hardware.cpus for node in world.fleet.in_order(members))
    message = NOT_AVAILABLE
    if misfit.shortage.what in (NODES, TASKS) and minimum(spec.request).cpus > cpus:
        message = TOO_MANY_CPUS
    elif misfit.shortage.what == NODES and shape.demand.min_nodes > members.bit_count():
        message = BAD_NODE_COUNT
    return Refused(message, _LEAD_INS.get(misfit.shortage.what, "") + explain(shape.demand, misfit, where))
