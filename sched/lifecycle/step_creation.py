"""Creating steps: fitting what an srun asks for into its job's allocation.

The job's resources on each node are a NodeResources, so the allocator that places jobs on the cluster also places steps
in a job. A step first inherits what it does not say (`_resolve`, and model/step_inheritance.py). Then it is one of:

- started, if it fits into what the other steps leave free;
- pending, if it would fit were the job idle: it is tried again, in order of arrival, whenever a step of the job ends;
- refused, if it could never fit.

Invariant: steps that hold resources never share any. A step with --overlap or --external-launcher holds none.
"""

from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.allocator.distribution import assign_ranks
from batchyard.sched.allocator.failure import CPUS, MEMORY, NODES, TASKS, FitFailure, describe_failure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.lifecycle import step_transitions
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.replies import (
    ALREADY_DONE,
    BAD_GRES,
    NOT_AVAILABLE,
    TOO_MANY_CPUS,
    Refusal,
    Refused,
    StepUpdate,
    StepWaiting,
)
from batchyard.sched.model.resolved_request import AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import Placement, ResourceRequest
from batchyard.sched.model.step import INTERACTIVE_STEP, Step, StepSpec, step_label
from batchyard.sched.model.step_inheritance import inherit_gres
from batchyard.sched.policy.sched_classes import memory_limits, within_max_mem_per_cpu
from batchyard.sched.state.allocation import JobAllocation, StepRequest
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_SHORTAGE_MESSAGES = {
    CPUS: TOO_MANY_CPUS,
    TASKS: TOO_MANY_CPUS,
    MEMORY: "Memory required by task is not available",
    NODES: NOT_AVAILABLE,
}

# The list of the steps that are in a pending step's way has the first and the last few, each with its first nodes.
_LISTED_STEPS_AT_EACH_END = 8
_LISTED_NODES = 4


class StepFit(NamedTuple):
    resolved: ResolvedRequest  # the step's request, with all that it inherits
    placement: Placement | FitFailure


def start_or_queue(cluster: ClusterState, job: Job, rpc_id: int, request: StepRequest) -> None:
    """Start a new step or leave it pending, and tell its srun which. Raise Refused if it could never start."""
    if _try_to_start(cluster, job, rpc_id, request):
        return
    if not request.spec.interactive:
        _require_fit_when_idle(cluster, job, request.spec)
    cluster.allocations[job.id].pending_steps[rpc_id] = request
    cluster.waiters.job_of_rpc[rpc_id] = job.id
    cluster.waiters.reply(rpc_id, StepWaiting(blocking_steps(cluster, job)), last=False)


def _try_to_start(cluster: ClusterState, job: Job, rpc_id: int, request: StepRequest) -> bool:
    if job.awaiting_prolog or job.state is JobState.SUSPENDED:
        return False
    if request.spec.interactive:
        step: Step | None = _new_interactive_step(cluster, job, request)
    else:
        step = _new_step(cluster, job, request)
    if not step:
        return False
    step_transitions.launch(cluster, job, step)
    attach_srun(cluster, rpc_id, step)
    return True


def _new_step(cluster: ClusterState, job: Job, request: StepRequest) -> Step | None:
    """Give the step its id and its resources, if those are free."""
    if job.next_step_id >= cluster.settings.max_step_count:
        raise Refused("Step limit reached for this job", f"MaxStepCount={cluster.settings.max_step_count}")
    holds_resources = not (request.spec.overlap or request.spec.external)
    resolved, placement = fit_step(cluster, job, request.spec, idle=not holds_resources)
    if isinstance(placement, FitFailure):
        return None
    spec = replace(request.spec, request=resolved.request)
    step = Step(job.id, job.run, job.next_step_id, spec, placement, cluster.now, request.token, request.payload)
    step.ranks = assign_ranks(spec, placement)
    step.holds_resources = holds_resources
    job.next_step_id += 1
    cluster.mark_dirty(job)
    _hold_resources(_node_resources_of(cluster, job), step)
    return step


def _new_interactive_step(cluster: ClusterState, job: Job, request: StepRequest) -> Step:
    """Like the batch step, it has one task, sees all that the job has on its first node, and holds none of it."""
    if any(step.id == INTERACTIVE_STEP for step in cluster.allocations[job.id].step_of_token.values()):
        raise Refused("Duplicate job step id", f"job {job.id} has had its interactive step")
    spec = replace(request.spec, name=step_label(INTERACTIVE_STEP), request=ResourceRequest(), tres_bind="")
    placement = step_transitions.one_task_on_first_node(job)
    step = Step(job.id, job.run, INTERACTIVE_STEP, spec, placement, cluster.now, request.token, request.payload)
    step.ranks = step_transitions.ONE_TASK
    return step


def attach_srun(cluster: ClusterState, rpc_id: int, step: Step) -> None:
    """Send the step to its srun, whose RPC then stays open until the step has finished."""
    cluster.waiters.reply(rpc_id, StepUpdate(step), last=not step.unfinished_nodes)
    if step.unfinished_nodes:
        cluster.allocations[step.job].attached_sruns[rpc_id] = step
        cluster.waiters.job_of_rpc[rpc_id] = step.job


def _require_fit_when_idle(cluster: ClusterState, job: Job, spec: StepSpec) -> None:
    if outside := set(spec.request.nodelist + spec.request.layout).difference(job.nodes):
        raise Refused(NOT_AVAILABLE, f"{min(outside)} is not among the nodes of job {job.id}")
    resolved, outcome = fit_step(cluster, job, spec, idle=True)
    if isinstance(outcome, FitFailure):
        message = BAD_GRES if outcome.shortage.gres else _SHORTAGE_MESSAGES.get(outcome.shortage.what, NOT_AVAILABLE)
        raise Refused(message, describe_failure(resolved, outcome, f"job {job.id}"))


# Placing a step within its job


def fit_step(cluster: ClusterState, job: Job, spec: StepSpec, idle: bool) -> StepFit:
    """Place the step in what the job's other steps leave free or, with `idle`, as if there were none."""
    usable = _usable_nodes(cluster, job, spec.request)
    resolved = _resolve(cluster, job, _with_defaults(cluster, job, spec), usable)
    required_first = sorted(usable[spec.relative :], key=lambda node: node.name not in resolved.required)
    if idle:
        return StepFit(resolved, fit(resolved, (node.idle_copy() for node in required_first)))
    return StepFit(resolved, fit(resolved, required_first))


def _usable_nodes(cluster: ClusterState, job: Job, request: ResourceRequest) -> list[NodeResources]:
    """The job's nodes that are not down. With --select, only those of the first selector that matches any of them."""
    nodes = cluster.node_table.nodes
    usable = [node for node in _node_resources_of(cluster, job) if not nodes[node.name].status.down]
    if not request.select:
        return usable
    for selector in request.select:
        matching = cluster.node_table.matching_selector(selector)
        if selected := [node for node in usable if nodes[node.name].bit & matching]:
            return selected
    return []


def _node_resources_of(cluster: ClusterState, job: Job) -> list[NodeResources]:
    """What the job has on each of its nodes, and what its steps hold of that."""
    allocation = cluster.allocations[job.id]
    if allocation.node_resources:
        return allocation.node_resources
    nodes = cluster.node_table.nodes
    has_memory = any(allocated.resources.memory for allocated in job.placement)
    first_alike: dict[tuple[object, ...], NodeResources] = {}
    for index, allocated in enumerate(job.placement):
        if allocated.node not in nodes:
            continue
        node_class = nodes[allocated.node].resources.node_class
        total = allocated.resources
        if not has_memory:  # the job named no memory, so the node's is its limit
            total = replace(total, memory=node_class.total.memory)
        # Nodes with equal totals get the same object, so that the allocator works out their footprints only once.
        key = node_class, total.cpus, total.devices
        if key in first_alike and first_alike[key].total == total:
            total = first_alike[key].total
        node_resources = NodeResources(allocated.node, index, node_class, total)
        first_alike.setdefault(key, node_resources)
        allocation.node_resources.append(node_resources)
    for step in allocation.steps.values():
        _hold_resources(allocation.node_resources, step)
    return allocation.node_resources


def _hold_resources(job_nodes: list[NodeResources], step: Step) -> None:
    if not step.holds_resources:
        return
    resources_by_node = {allocated.node: allocated.resources for allocated in step.placement}
    for node in job_nodes:
        if node.name in resources_by_node:
            node.hold(step.id, resources_by_node[node.name])


def _with_defaults(cluster: ClusterState, job: Job, spec: StepSpec) -> StepSpec:
    """Apply CR_Pack_Nodes and MaxMemPerCPU."""
    may_pack = spec.pack is None and spec.distribution in ("", "block")
    if may_pack and "cr_pack_nodes" in cluster.settings.select_parameters:
        spec = replace(spec, pack=True)
    if spec.request.mem_per_cpu and (partition := cluster.node_table.partitions.get(job.partition)):
        spec = replace(spec, request=within_max_mem_per_cpu(spec.request, memory_limits(cluster, partition).per_cpu))
    return spec


def _resolve(cluster: ClusterState, job: Job, spec: StepSpec, usable: list[NodeResources]) -> ResolvedRequest:
    """Fill in the node count, generic resources and task count that the step leaves to its job."""
    request = spec.request
    whole_gres: frozenset[str] = frozenset()
    if spec.external:  # it sees everything on its nodes, so only the nodes and the task count matter
        request = ResourceRequest(
            request.min_nodes, request.max_nodes, ntasks=request.ntasks, nodelist=request.nodelist, overcommit=True
        )
        whole_gres = frozenset(gres.name for allocated in job.placement for gres in allocated.gres)
    if 0 in (request.mem_per_node, request.mem_per_cpu, request.mem_per_gpu):  # it may use the job's, and holds none
        request = replace(request, mem_per_node=None, mem_per_cpu=None, mem_per_gpu=None)

    candidates = [node for node in usable[spec.relative :] if node.name not in request.exclude]
    if not request.min_nodes and not request.layout:
        request = _with_default_node_count(request, len(candidates), bool(spec.pack))
    if spec.inherit_gres and not spec.external and not request.gres and not request.ntasks_per_gpu:
        on_all_nodes = ResolvedRequest(request, cluster.rules).min_nodes == len(usable)
        request, whole_gres = inherit_gres(request, job, on_all_nodes)
    if not request.ntasks and not request.layout:
        request = replace(request, ntasks=_default_task_count(request, candidates))

    # These three describe the nodes that a job may get, and say nothing about a step.
    request = replace(request, tmp_disk=0, min_cpus=0, exclusive="")
    rules = replace(
        cluster.rules,
        count_memory=cluster.rules.count_memory and not (spec.overlap or spec.external),
        whole_cpus=not spec.exact or spec.external,
        whole_node=False,
        whole_gres=whole_gres,
        pack=spec.pack or request.placement == "pack",
    )
    return ResolvedRequest(request, rules)


def _with_default_node_count(request: ResourceRequest, available: int, pack: bool) -> ResourceRequest:
    """Without -N a step spreads over all the job's nodes, or over as many as it has tasks and GPUs for."""
    if request.ntasks and (pack or request.placement.endswith("pack")):
        return request
    max_usable = ResolvedRequest(request, AllocationRules()).max_nodes
    count = max(1, min(available, request.ntasks or available, max_usable))
    return replace(request, min_nodes=count, max_nodes=count)


def _default_task_count(request: ResourceRequest, candidates: list[NodeResources]) -> int:
    """With -c or --ntasks-per-core, a step runs as many tasks as its nodes hold. 0 leaves it to the allocator."""
    if request.ntasks_per_node or request.ntasks_per_gpu or request.gres_per_task or request.overcommit:
        return 0
    if not (request.cpus_per_task or request.ntasks_per_core):
        return 0
    listed_first = sorted(candidates, key=lambda node: node.name not in request.nodelist)
    chosen = listed_first[: request.max_nodes or None]
    return max(sum(_tasks_that_fit(request, node) for node in chosen), len(chosen))


def _tasks_that_fit(request: ResourceRequest, node: NodeResources) -> int:
    threads = node.node_class.threads
    cpus = node.total.cpus.bit_count()
    cores = cpus // threads
    if cores and request.threads_per_core:
        cpus = cores * min(threads, request.threads_per_core)
    tasks = cpus // (request.cpus_per_task or 1)
    if cores and request.ntasks_per_core:
        tasks = min(tasks, cores * request.ntasks_per_core)
    return tasks


# Pending steps


def retry_pending_steps(cluster: ClusterState, job: Job) -> None:
    """Try the job's pending steps again, in slices. If a pass over them is under way, another follows it."""
    allocation = cluster.allocations[job.id]
    backlog_key = ("steps", job.id)
    if not allocation.pending_steps:
        allocation.retry_pending_steps = False
    elif not cluster.backlog.has_work_for(backlog_key):
        cluster.backlog.start(backlog_key, "waiting steps", _retry_until_unchanged(cluster, job.id), cluster.time_slice)


def _retry_until_unchanged(cluster: ClusterState, job_id: int) -> Work[None]:
    while (allocation := cluster.allocations.get(job_id)) and allocation.retry_pending_steps:
        allocation.retry_pending_steps = False
        yield from _retry_each_once(cluster, cluster.jobs[job_id], allocation)


def _retry_each_once(cluster: ClusterState, job: Job, allocation: JobAllocation) -> Work[None]:
    blocking = blocking_steps(cluster, job)
    failed_fits: set[tuple[object, ...]] = set()  # so that a thousand like steps cost one failed fit
    for rpc_id in list(allocation.pending_steps):
        yield
        if not job.active:
            return
        request = allocation.pending_steps.get(rpc_id)
        if not request:  # its srun has gone
            continue
        cluster.waiters.reply(rpc_id, StepWaiting(blocking, retried=True), last=False)
        fit_key = _fit_key(request.spec)
        if fit_key in failed_fits and not request.spec.interactive:
            continue
        try:
            if not _try_to_start(cluster, job, rpc_id, request):
                failed_fits.add(fit_key)
                continue
        except Refused as refused:
            cluster.waiters.reply(rpc_id, Refusal(refused.message, refused.detail))
        del allocation.pending_steps[rpc_id]


def _fit_key(spec: StepSpec) -> tuple[object, ...]:
    """The options that decide whether a step fits."""
    return spec.request, spec.exact, spec.overlap, spec.external, spec.inherit_gres, spec.relative, spec.pack


def refuse_pending_steps(cluster: ClusterState, job: Job) -> None:
    """The job has ended."""
    pending_steps = cluster.allocations[job.id].pending_steps
    while pending_steps:
        rpc_id, _ = pending_steps.popitem()
        cluster.waiters.reply(rpc_id, Refusal(ALREADY_DONE))


def blocking_steps(cluster: ClusterState, job: Job) -> tuple[tuple[int, str], ...]:
    """The id of each step that holds some of the job's resources, and a description of what it holds."""
    steps = [step for step in cluster.allocations[job.id].steps.values() if step.holds_resources]
    if len(steps) > 2 * _LISTED_STEPS_AT_EACH_END:
        steps = steps[:_LISTED_STEPS_AT_EACH_END] + steps[-_LISTED_STEPS_AT_EACH_END:]
    return tuple((step.id, _describe_resources(cluster, step)) for step in steps)


def _describe_resources(cluster: ClusterState, step: Step) -> str:
    cpus = sum(allocated.cpu_count for allocated in step.placement)
    memory = sum(allocated.resources.memory for allocated in step.placement)
    parts = [f"{cpus} CPUs"]
    if memory and cluster.rules.count_memory:
        parts.append(f"{memory} MiB")
    for allocated in step.placement[:_LISTED_NODES]:
        for gres in allocated.gres:
            parts.append(f"{gres.name} {format_ids(gres.indexes) or format_amount(gres.count)} on {allocated.node}")
    return ", ".join(parts)
