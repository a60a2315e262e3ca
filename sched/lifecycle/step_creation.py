"""Creating steps: giving each its id, its resources and its ranks, or keeping it pending.

A step is one of:

- started, if it fits into what the other steps leave free (step_placement.py);
- pending, if it would fit were the job idle: it is tried again, in order of arrival, whenever a step of the job ends;
- refused, if it could never fit.

A heterogeneous step has several components, each of which becomes a Step. They run in different components of a
heterogeneous job, or else on different nodes of one job. They have one number, and their ranks count on from one to the
next. Any other step is treated as one with a single component.

Invariant: the components of a step start all at once or not at all, so two sruns never each hold a part of what the
other waits for.
"""

from collections import defaultdict

from msgspec.structs import replace

from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.allocator.failure import CPUS, MEMORY, NODES, TASKS, FitFailure, describe_failure
from batchyard.sched.lifecycle import step_ports, step_transitions
from batchyard.sched.lifecycle.step_placement import StepFit, fit_step, hold_resources, node_resources_of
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
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import INTERACTIVE_STEP, Step, StepLayout, StepSpec, component_step_id, step_label
from batchyard.sched.policy.cpu_bind import default_cpu_bind
from batchyard.sched.policy.topology_order import ranks_in_topology_order
from batchyard.sched.state.allocation import JobAllocation, StepRequest, fit_key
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


def start_or_queue(cluster: ClusterState, rpc_id: int, requests: list[StepRequest]) -> None:
    """Start a new step or leave it pending, and tell its srun which. Raise Refused if it could never start."""
    if _try_to_start(cluster, rpc_id, requests):
        return
    if not requests[0].spec.interactive:
        require_fit_when_idle(cluster, requests)
    job = cluster.jobs[requests[0].job]
    leader_id = job.het_id or job.id
    cluster.allocations[leader_id].pending_steps[rpc_id] = requests
    cluster.waiters.job_of_rpc[rpc_id] = leader_id
    cluster.waiters.reply(rpc_id, StepWaiting(blocking_steps(cluster, job)), last=False)


def _try_to_start(cluster: ClusterState, rpc_id: int, requests: list[StepRequest]) -> bool:
    jobs = [cluster.jobs[request.job] for request in requests]
    if not all(job.active for job in jobs):
        raise Refused(ALREADY_DONE)
    if not all(map(can_start_steps, jobs)):
        return False
    if requests[0].spec.interactive:
        steps = [_new_interactive_step(cluster, jobs[0], requests[0])]
    else:
        steps = _new_steps(cluster, requests)
    for step in steps:
        step_transitions.launch(cluster, cluster.jobs[step.job], step)
    if steps:
        attach_srun(cluster, rpc_id, steps[0])
    return bool(steps)


def can_start_steps(job: Job) -> bool:
    return job.state is JobState.RUNNING and not job.awaiting_prolog


def _new_steps(cluster: ClusterState, requests: list[StepRequest]) -> list[Step]:
    """Give each component its id and its resources. There are no steps unless the resources of all are free."""
    first_job = cluster.jobs[requests[0].job]
    number = next_step_number(cluster, first_job)
    are_in_one_job = len(requests) > 1 and not first_job.het_id
    steps: list[Step] = []
    for het_offset, (request, step_fit) in enumerate(_fit_components(cluster, requests, idle=False)):
        step_id = component_step_id(number, het_offset) if are_in_one_job else number
        step = _new_record(cluster, step_id, request, step_fit)
        if not step or not step_ports.reserve(cluster, step, starting_with=steps):
            return []
        steps.append(step)
    if len(steps) > 1:
        _number_ranks_through(steps)
    for step in steps:
        job = cluster.jobs[step.job]
        job.next_step_id = number + 1
        cluster.mark_dirty(job)
        hold_resources(node_resources_of(cluster, job), step)
    return steps


def next_step_number(cluster: ClusterState, job: Job) -> int:
    number = max(each.next_step_id for each in cluster.components_of(job))
    if number >= cluster.settings.max_step_count:
        raise Refused("Step limit reached for this job", f"MaxStepCount={cluster.settings.max_step_count}")
    return number


def place_step(cluster: ClusterState, step_id: int, request: StepRequest, idle: bool) -> Step | None:
    """The record of a step with one component, if that fits: now, or in an idle job. Changes nothing."""
    [(_, step_fit)] = _fit_components(cluster, [request], idle)
    return _new_record(cluster, step_id, request, step_fit)


def _new_record(cluster: ClusterState, step_id: int, request: StepRequest, step_fit: StepFit) -> Step | None:
    resolved, placement = step_fit
    if isinstance(placement, FitFailure):
        return None
    job = cluster.jobs[request.job]
    spec = replace(request.spec, request=resolved.request, default_cpu_bind=default_cpu_bind(cluster, job, placement))
    step = Step(job.id, job.run, step_id, spec, placement, cluster.now, request.token, request.payload)
    step.ranks = ranks_in_topology_order(cluster, job, spec, placement)
    step.holds_resources = _holds_resources(spec)
    return step


def _holds_resources(spec: StepSpec) -> bool:
    return not (spec.overlap or spec.external)


def _fit_components(
    cluster: ClusterState, requests: list[StepRequest], idle: bool
) -> list[tuple[StepRequest, StepFit]]:
    """Each request with its fit. Within one job, a component keeps off the nodes that the others have, or name.

    The components with the most tasks choose first, or a small one might take the only node that those fit on.
    """
    taken_by_job: dict[int, set[str]] = defaultdict(set)
    for request in requests:
        taken_by_job[request.job].update(request.spec.request.nodelist)
    fits = {}
    for het_offset in sorted(range(len(requests)), key=lambda offset: -requests[offset].spec.request.ntasks):
        job_id, spec, _, _ = requests[het_offset]
        taken = taken_by_job[job_id]
        if of_others := taken.difference(spec.request.nodelist):
            spec = replace(spec, request=replace(spec.request, exclude=(*spec.request.exclude, *sorted(of_others))))
        step_fit = fit_step(cluster, cluster.jobs[job_id], spec, idle=idle or not _holds_resources(spec))
        fits[het_offset] = step_fit
        if not isinstance(step_fit.placement, FitFailure):
            taken.update(allocated.node for allocated in step_fit.placement)
    return [(request, fits[het_offset]) for het_offset, request in enumerate(requests)]


def _number_ranks_through(steps: list[Step]) -> None:
    """Make one MPI world of the components."""
    first_rank = 0
    for step in steps:
        step.ranks = tuple(tuple(first_rank + rank for rank in ranks) for ranks in step.ranks)
        first_rank += step.ntasks
    all_nodes = tuple(node for step in steps for node in step.nodes)
    all_ranks = tuple(ranks for step in steps for ranks in step.ranks)
    first_entry = 0
    for step in steps:
        step.het_layout = StepLayout(all_nodes, all_ranks, first_entry)
        first_entry += len(step.placement)


def _new_interactive_step(cluster: ClusterState, job: Job, request: StepRequest) -> Step:
    """Like the batch step, it has one task, sees all that the job has on its first node, and holds none of it."""
    if any(step.id == INTERACTIVE_STEP for step in cluster.allocations[job.id].step_of_token.values()):
        raise Refused("Duplicate job step id", f"job {job.id} has had its interactive step")
    spec = replace(request.spec, name=step_label(INTERACTIVE_STEP), request=ResourceRequest(), tres_bind="")
    placement = step_transitions.one_task_on_batch_host(job)
    step = Step(job.id, job.run, INTERACTIVE_STEP, spec, placement, cluster.now, request.token, request.payload)
    step.ranks = step_transitions.ONE_TASK
    return step


def attach_srun(cluster: ClusterState, rpc_id: int, step: Step) -> None:
    """Send the step to its srun. Unless the step is asynchronous, that RPC then stays open until it has finished."""
    stays_open = bool(step.unfinished_nodes) and not step.spec.asynchronous
    cluster.waiters.reply(rpc_id, StepUpdate(step), last=not stays_open)
    if stays_open:
        cluster.allocations[step.job].attached_sruns[rpc_id] = step
        cluster.waiters.job_of_rpc[rpc_id] = step.job


def require_fit_when_idle(cluster: ClusterState, requests: list[StepRequest]) -> None:
    for request in requests:
        named_nodes = {*request.spec.request.nodelist, *request.spec.request.layout}
        if outside := named_nodes.difference(cluster.jobs[request.job].nodes):
            raise Refused(NOT_AVAILABLE, f"{min(outside)} is not among the nodes of job {request.job}")
    for request, (resolved, outcome) in _fit_components(cluster, requests, idle=True):
        if isinstance(outcome, FitFailure):
            shortage = outcome.shortage
            message = BAD_GRES if shortage.gres else _SHORTAGE_MESSAGES.get(shortage.what, NOT_AVAILABLE)
            raise Refused(message, describe_failure(resolved, outcome, f"job {request.job}"))
        step_ports.required_count(cluster, request.spec, outcome)


# Pending steps


def retry_waiting_sruns(cluster: ClusterState, job: Job, allocation: JobAllocation) -> Work[None]:
    """Try the step of each once, in order of arrival."""
    blocking = {each.id: blocking_steps(cluster, each) for each in cluster.components_of(job) if each.active}
    failed_fits: set[tuple[object, ...]] = set()  # so that a thousand like steps cost one failed fit
    for rpc_id in list(allocation.pending_steps):
        yield
        if not job.active:
            return
        requests = allocation.pending_steps.get(rpc_id)
        if not requests:  # its srun has gone
            continue
        cluster.waiters.reply(rpc_id, StepWaiting(blocking.get(requests[0].job, ()), retried=True), last=False)
        fit_keys = tuple((request.job, fit_key(request.spec)) for request in requests)
        if fit_keys in failed_fits and not requests[0].spec.interactive:
            continue
        try:
            if not _try_to_start(cluster, rpc_id, requests):
                failed_fits.add(fit_keys)
                continue
        except Refused as refused:
            cluster.waiters.reply(rpc_id, Refusal(refused.message, refused.detail))
        del allocation.pending_steps[rpc_id]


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
