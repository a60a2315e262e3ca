"""Admission: whether a job or step is taken. Every client's request comes through here.

`admit` runs at submission and again when a pending job is updated. Its stages, in order:

1. The request must be well formed, and name only nodes, features and resources that exist (`check_request`).
2. The options of a new job must agree with each other (model/validation.py and model/gres_counts.py).
3. Each subsystem checks its part and fills in its defaults: account, QOS, reservation and limits.
4. The partitions must take the job, and it must fit their nodes when those are idle.
5. The cluster's defaults for a batch job are filled in.

Nothing here depends on what is free at present. The first problem is raised as Refused.
"""

from decimal import Decimal

from msgspec.msgpack import encode
from msgspec.structs import replace

from batchyard.conf.accelerators import TPU, TPU_BOUNDS
from batchyard.conf.files.problems import did_you_mean
from batchyard.conf.records import Amount, PartitionConf
from batchyard.conf.values import ranges
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.conf.values.integers import MAX_INTEGER
from batchyard.conf.values.labels import parse_selector
from batchyard.conf.values.sizes import DECIMALS, format_amount
from batchyard.sched.allocator.failure import (
    CPU_LAYOUT,
    CPUS,
    MEMORY,
    NODES,
    TASKS,
    TMP_DISK,
    FitFailure,
    describe_failure,
)
from batchyard.sched.allocator.fit import fit
from batchyard.sched.model import gres_counts, validation
from batchyard.sched.model.filenames import DEV_NULL
from batchyard.sched.model.job import Identity, Job, JobKind, JobSpec
from batchyard.sched.model.replies import (
    BAD_ARGUMENT,
    BAD_ARRAY,
    BAD_GRES,
    BAD_LICENSE,
    BAD_NODE,
    BAD_NODE_COUNT,
    NOT_AVAILABLE,
    TOO_MANY_CPUS,
    Refused,
)
from batchyard.sched.model.resolved_request import AllocationRules, GresRequest, ResolvedRequest, minimum_resources
from batchyard.sched.model.resources import PLACEMENT_TYPES, ResourceRequest
from batchyard.sched.model.retry import MAX_GROWTH, MAX_RETRIES, RetryPolicy
from batchyard.sched.model.step import StepSpec
from batchyard.sched.policy import (
    batch_host,
    licenses,
    partitions,
    reservation_access,
    selectors,
    time_options,
    topology,
)
from batchyard.sched.policy.partition_defaults import partition_defaults
from batchyard.sched.policy.sched_classes import idle_nodes, sched_class_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass

MAX_SPEC_BYTES = 512 << 10  # a spec stays in memory, and is in every listing
MAX_SELECTORS = 32
MAX_GRES_ITEMS = 64
_MAX_LISTED_GRES_NAMES = 12  # in a message

_SHORTAGE_PREFIXES = {
    CPUS: "CPU count per node can not be satisfied: ",
    MEMORY: "Memory specification can not be satisfied: ",
    TMP_DISK: "Temporary disk specification can not be satisfied: ",
    **dict.fromkeys(CPU_LAYOUT, "Socket, core and/or thread specification can not be satisfied: "),
}


def admit(cluster: ClusterState, spec: JobSpec, owner: Identity, held: bool, job: Job | None = None) -> JobSpec:
    """Check a submission, or an update of the pending `job`, and return the spec with its defaults.

    A held job is not checked against the nodes, so that it can be updated before it is released.
    """
    spec = replace(spec, request=topology.with_hostlist_functions_expanded(cluster, spec.request))
    check_request(cluster, spec)
    if job is None:
        _check_new_job_options(spec.request)
    _check_job_options(cluster, spec)

    if spec.reservation and not spec.partitions:
        spec = replace(spec, partitions=reservation_access.default_partitions(cluster, spec))
    current_partitions = job.spec.partitions if job else ()
    requested = partitions.requested_partitions(cluster, spec, current_partitions)
    spec = replace(spec, partitions=tuple(partition.name for partition in requested))
    for subsystem in cluster.subsystems:
        spec = subsystem.admit(spec, owner, job)
    if spec.request.switches:
        spec = replace(spec, switch_wait=topology.switch_wait(cluster, spec))

    spec = _admit_to_partitions(cluster, spec, owner, held, current_partitions)
    spec = replace(spec, partition_defaults=partition_defaults(cluster, spec))
    return _with_batch_defaults(cluster, spec)


def admit_step(cluster: ClusterState, spec: StepSpec) -> None:
    """Check a new step. Whether it fits its job is found out when it is placed."""
    try:
        validation.check_exclusive_options(spec.request)
        if spec.relative:
            validation.check_relative(spec.request, own_job=spec.ends_job)
    except validation.InvalidRequest as error:
        raise Refused(BAD_ARGUMENT, str(error)) from None
    check_request(cluster, spec)
    try:
        gres_counts.check_step_gres_counts(spec.request)
    except validation.InvalidRequest as error:
        raise Refused(BAD_GRES, str(error)) from None


def _check_new_job_options(request: ResourceRequest) -> None:
    try:
        validation.check_exclusive_options(request)
        validation.check_segment_size(request)
    except validation.InvalidRequest as error:
        raise Refused(BAD_ARGUMENT, str(error)) from None
    try:
        gres_counts.check_gres_counts(request)
    except validation.InvalidRequest as error:
        raise Refused(BAD_GRES, str(error)) from None
    try:
        gres_counts.check_task_count(request)
    except validation.InvalidRequest as error:
        raise Refused(NOT_AVAILABLE, str(error)) from None


def _check_job_options(cluster: ClusterState, spec: JobSpec) -> None:
    """The checks of a job that do not apply to a step."""
    selectors.check_selector_count(cluster, spec.request)
    if spec.tres_freq and any(item.name == "mps" and item.count for item in spec.request.gres):
        raise Refused(BAD_GRES, "a job that shares a GPU through MPS cannot set its frequency")
    if problem := licenses.reject_reason(cluster, spec.request):
        raise Refused(BAD_LICENSE, problem)
    if spec.array:
        _, last_task, _ = spec.array[-1]
        if last_task >= cluster.settings.max_array_size:
            raise Refused(BAD_ARRAY, f"task ids must be below MaxArraySize={cluster.settings.max_array_size}")
        if spec.kind is not JobKind.BATCH or not ranges.is_well_formed(spec.array):
            raise Refused(BAD_ARRAY)
    if spec.retry:
        _check_retry(spec.retry, spec.kind)
    time_options.check_times(spec, cluster.now)
    time_options.check_sample_interval(spec, cluster.settings)
    batch_host.check_batch_features(spec)
    if both := set(spec.request.nodelist) & set(spec.request.exclude):
        raise Refused(BAD_NODE, f"{min(both)} is both required and excluded")


def _check_retry(policy: RetryPolicy, kind: JobKind) -> None:
    if kind is not JobKind.BATCH:
        raise Refused(BAD_ARGUMENT, "only a batch job can be retried")
    if policy.retries > MAX_RETRIES:
        raise Refused(BAD_ARGUMENT, f"a job has at most {MAX_RETRIES} retries")
    if not (1 <= policy.memory_growth <= MAX_GROWTH and 1 <= policy.time_growth <= MAX_GROWTH):  # NaN fails this too
        raise Refused(BAD_ARGUMENT, f"a retry grows by a factor between 1 and {MAX_GROWTH}")


def _with_batch_defaults(cluster: ClusterState, spec: JobSpec) -> JobSpec:
    if spec.kind is not JobKind.BATCH:
        return replace(spec, requeue=False)
    default_stdout = b"slurm-%A_%a.out" if spec.array else b"slurm-%j.out"
    return replace(
        spec,
        requeue=cluster.settings.job_requeue if spec.requeue is None else spec.requeue,
        append=cluster.settings.job_file_append if spec.append is None else spec.append,
        stdin=spec.stdin or DEV_NULL,
        stdout=spec.stdout or default_stdout,
    )


# The request of a job or a step


def check_request(cluster: ClusterState, spec: JobSpec | StepSpec) -> None:
    """Refuse a request that is too large, is malformed, or names something that the cluster does not have."""
    request = spec.request
    if len(encode(spec)) > MAX_SPEC_BYTES:
        raise Refused("Message too large", f"the limit for the options of a job or step is {MAX_SPEC_BYTES >> 10} KiB")
    items = (*request.gres, *request.licenses, *request.licenses_per_task)
    if len(items) > MAX_GRES_ITEMS:
        raise Refused(BAD_GRES, f"a job or step names at most {MAX_GRES_ITEMS} generic resources and licences")
    if not all(_is_valid_amount(item.count) for item in items):
        raise Refused(BAD_GRES, f"an amount is from 0 to {MAX_INTEGER}, with at most {DECIMALS} decimals")
    for name in (*request.nodelist, *request.layout, *request.exclude):
        if name not in cluster.node_table.nodes:
            raise Refused(BAD_NODE, f"there is no node {name}")
    if request.constraint:
        _check_features(cluster, request.constraint, "Invalid feature specification")
    if request.prefer:
        _check_features(cluster, request.prefer, "Invalid preferred feature specification")
    if request.max_nodes and request.max_nodes < request.min_nodes:
        raise Refused(BAD_NODE_COUNT, f"at least {request.min_nodes} and at most {request.max_nodes} nodes")
    if request.select:
        _check_selectors(request)
    if request.placement:
        _check_placement(request)
    if request.gres:
        _check_gres(cluster, request)


def _is_valid_amount(amount: Amount) -> bool:
    if isinstance(amount, Decimal):
        if not amount.is_finite():
            return False
        decimals = -int(amount.as_tuple().exponent)
        if not 0 <= decimals <= DECIMALS:
            return False
    return 0 <= amount <= MAX_INTEGER


def _check_features(cluster: ClusterState, expression: str, message: str) -> None:
    try:
        unknown = parse_constraint(expression).names - cluster.node_table.features
    except ValueError as error:
        raise Refused(message, str(error)) from None
    if unknown:
        raise Refused(message, f"no node has the feature {min(unknown)}")


def _check_selectors(request: ResourceRequest) -> None:
    if len(request.select) > MAX_SELECTORS:
        raise Refused(BAD_ARGUMENT, f"a job has at most {MAX_SELECTORS} selectors")
    try:
        for selector in request.select:
            parse_selector(selector)
    except ValueError as error:
        raise Refused(BAD_ARGUMENT, str(error)) from None


def _check_placement(request: ResourceRequest) -> None:
    if request.placement not in PLACEMENT_TYPES:
        raise Refused(BAD_ARGUMENT, f"the placement is one of {', '.join(PLACEMENT_TYPES)}")
    if request.placement == "strict-pack" and max(request.min_nodes, len(set(request.layout))) > 1:
        raise Refused(BAD_ARGUMENT, "strict-pack puts all tasks on one node, but more nodes were asked for")
    if request.placement == "strict-spread" and request.ntasks_per_node > 1:
        raise Refused(BAD_ARGUMENT, "strict-spread puts one task on each node, but more were asked for")


def _check_gres(cluster: ClusterState, request: ResourceRequest) -> None:
    names = {item.name for item in request.gres if item.count}
    known = cluster.node_table.gres_names
    if unknown := [name for name in names - known if name not in cluster.config.gres_types]:
        if len(known) <= _MAX_LISTED_GRES_NAMES:
            hint = f" (this cluster has {', '.join(sorted(known)) or 'none'})"
        else:
            hint = did_you_mean(min(unknown), known)
        raise Refused(BAD_GRES, f"no node has a generic resource called {min(unknown)}{hint}")
    gpu_names = sorted(names & {GPU, *SHARED_GRES})
    if len(gpu_names) > 1:
        raise Refused(BAD_GRES, f"{' and '.join(gpu_names)} are ways to ask for the same GPUs: use one of them")
    if TPU.name in names or any(item.count % 1 for item in request.gres):
        for gres in ResolvedRequest(request, AllocationRules()).gres:
            _check_gres_amounts(cluster, request, gres)


def _check_gres_amounts(cluster: ClusterState, request: ResourceRequest, gres: GresRequest) -> None:
    """The rules for fractions of a device, and for the number of TPU chips."""
    amounts = [amount for amount in (gres.per_job, gres.per_node, gres.per_socket, gres.per_task) if amount]
    fractions = [amount for amount in amounts if amount % 1]
    if gres.name in SHARED_GRES and fractions:
        raise Refused(BAD_GRES, f"{gres.name} is counted in whole numbers")
    if gres.name not in cluster.node_table.device_names:
        return
    if fractions and max(fractions) > 1:
        detail = f"{format_amount(max(fractions))} {gres.name}: ask for whole ones, or for a part of one"
        raise Refused(BAD_GRES, detail)
    if any(amount % gres.unit for amount in amounts) or (fractions and request.ntasks_per_gpu):
        detail = f"the other amounts of {gres.name} must be multiples of its share, {format_amount(gres.unit)}"
        raise Refused(BAD_GRES, detail)
    chips = gres.per_task or gres.per_node
    if gres.name == TPU.name and chips > 1 and chips not in TPU_BOUNDS:
        raise Refused(BAD_GRES, f"a process can use {', '.join(map(str, TPU_BOUNDS))} TPU chips, and not {chips}")


# The partitions


def _admit_to_partitions(
    cluster: ClusterState, spec: JobSpec, owner: Identity, held: bool, current_partitions: tuple[str, ...]
) -> JobSpec:
    """One partition must take the job, or all of them under EnforcePartLimits=ALL. Closed ones are then dropped."""
    requested = partitions.requested_partitions(cluster, spec, current_partitions)
    refusals = []
    closed = set()
    for partition in requested:
        if partition.state in partitions.CLOSED and partition.name not in current_partitions:
            closed.add(partition.name)
            detail = f"partition {partition.name} is {partition.state}"
            refusals.append(Refused("Required partition not available (inactive or drain)", detail))
        elif refusal := _partition_refusal(cluster, partition, spec, owner, held):
            refusals.append(refusal)
    if refusals and (len(refusals) == len(requested) or cluster.settings.enforce_part_limits == "ALL"):
        raise refusals[0]
    if not closed:
        return spec
    return replace(spec, partitions=tuple(name for name in spec.partitions if name not in closed))


def _partition_refusal(
    cluster: ClusterState, partition: PartitionConf, spec: JobSpec, owner: Identity, held: bool
) -> Refused | None:
    """Why an open partition does not take the job. Under EnforcePartLimits=NO, a job beyond its limits waits there."""
    enforces_limits = cluster.settings.enforce_part_limits != "NO"
    if violation := partitions.submission_violation(cluster, partition, spec, owner):
        return Refused(violation.message, violation.detail)
    if held:
        return None

    request = spec.request
    if request.select or request.switches:  # labels may change, and the wait for switches ends, so neither refuses
        request = replace(request, select=(), switches=0)
    waived = partitions.waived_limits(cluster, spec)
    sched_class = sched_class_of(cluster, partition.name, request, waived)
    if sched_class.fits_when_idle:
        return None
    if violation := partitions.fit_violation(cluster, partition, request, waived):
        return Refused(violation.message, violation.detail) if enforces_limits else None
    return _no_fit_refusal(cluster, partition, sched_class, request)


def _no_fit_refusal(
    cluster: ClusterState, partition: PartitionConf, sched_class: SchedClass, request: ResourceRequest
) -> Refused:
    """Say why a job would not fit the partition's nodes even if they were idle."""
    node_table = cluster.node_table
    where = f"partition {partition.name}"
    nodes = node_table.partition_nodes[partition.name]
    if outside := sched_class.required & ~nodes:
        names = ",".join(node.name for node in node_table.in_order(outside))
        return Refused("Requested nodes not in this partition", f"{where} does not have {names}")

    outcome = fit(sched_class.resolved, idle_nodes(cluster, nodes, sched_class.required))
    if not isinstance(outcome, FitFailure):  # it fits, but only across switches or across a constraint's choices
        if sched_class.topology.steers_placement and "[" not in request.constraint:
            return topology.no_fit_refusal(sched_class, where)
        return Refused(NOT_AVAILABLE, f"no one choice in the brackets of {request.constraint} has enough of {where}")

    shortage = outcome.shortage.what
    total_cpus = sum(node.conf.hardware.cpus for node in node_table.in_order(nodes))
    if shortage in (NODES, TASKS) and minimum_resources(request).cpus > total_cpus:
        message = TOO_MANY_CPUS
    elif shortage == NODES and sched_class.resolved.min_nodes > nodes.bit_count():
        message = BAD_NODE_COUNT
    else:
        message = NOT_AVAILABLE
    return Refused(
        message, _SHORTAGE_PREFIXES.get(shortage, "") + describe_failure(sched_class.resolved, outcome, where)
    )
