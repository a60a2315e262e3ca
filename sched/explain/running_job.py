"""Explains a job that has its nodes, or one of its steps: where it runs and until when, or what it still waits for."""

from collections import defaultdict
from collections.abc import Iterator

from batchyard.conf.records import Amount
from batchyard.conf.values.sizes import format_amount, format_memory
from batchyard.sched.allocator.failure import counted
from batchyard.sched.explain import pending_step, reasons
from batchyard.sched.explain.context import ExplanationContext
from batchyard.sched.model.explanation_text import BECAUSE, format_hosts, format_job_id, job_title
from batchyard.sched.model.explanations import Explanation, Line
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import PowerState
from batchyard.sched.model.reasons import NO_REASON
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import EPILOG_STEP, HOOKS, Step, StepPhase, StepSpec, step_label, step_number
from batchyard.sched.state.allocation import JobAllocation, StepRequest
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import finish

_UNTIL = "until"  # the label of the line about the end


def explain(context: ExplanationContext) -> Explanation:
    cluster = context.cluster
    job = context.job
    title = job_title(job)
    if job.configuring:
        return Explanation(job, f"{title} is configuring", (_powering_up_line(context),))

    lines = [*_placement_lines(job.placement, job.start_time), _job_state_line(context)]
    if job.active and job.reason != NO_REASON:
        reason_lines = finish(reasons.lines_for(context))
        return Explanation(job, f"{title} is starting: {job.reason}", (*reason_lines, *lines))

    suggestion = None
    if waiting := _waiting_steps(cluster.allocations[job.id]):
        first = waiting[0]
        lines.append(Line("steps", f"{counted(len(waiting), 'step')} waiting, first {first.spec.name}"))
        lines += pending_step.lines(cluster, cluster.jobs[first.job], first.spec)
        suggestion = pending_step.suggestion(cluster, cluster.jobs[first.job], first.spec)
    return Explanation(job, f"{title} is {job.shown_state.lower()}", tuple(lines), suggestion)


def _waiting_steps(allocation: JobAllocation) -> list[Step | StepRequest]:
    """In the order in which they are tried."""
    asynchronous = (step for step in allocation.steps.values() if step.phase is StepPhase.PENDING)
    return [*asynchronous, *(requests[0] for requests in allocation.pending_steps.values())]


def explain_step(context: ExplanationContext, step_id: int) -> Explanation:
    """The step of a waiting srun has no id yet. Such steps count on from the last id, in their order."""
    cluster = context.cluster
    job = context.job
    allocation = cluster.allocations[job.id]
    title = f"Step {format_job_id(job)}.{step_label(step_id)}"
    if step_id not in HOOKS and (step := allocation.steps.get(step_id)):
        if step.phase is StepPhase.PENDING:
            return _explain_pending_step(cluster, job, title, step.spec)
        lines = (*_placement_lines(step.placement, step.start_time), _step_end_line(context, step))
        return Explanation(job, f"{title} ({step.spec.name}) is running", lines)
    if step_number(step_id) < job.next_step_id:  # it has ended
        return Explanation(job)

    position = step_id - job.next_step_id
    if position >= len(allocation.pending_steps):
        raise Refused(BAD_JOB, f"job {format_job_id(job)} has no step {step_id}, started or waiting")
    request = list(allocation.pending_steps.values())[position][0]
    job = cluster.jobs[request.job]  # the leader of a heterogeneous job has the pending steps of all its components
    return _explain_pending_step(cluster, job, title, request.spec)


def _explain_pending_step(cluster: ClusterState, job: Job, title: str, spec: StepSpec) -> Explanation:
    lines = tuple(pending_step.lines(cluster, job, spec))
    return Explanation(job, f"{title} ({spec.name}) is waiting", lines, pending_step.suggestion(cluster, job, spec))


def _powering_up_line(context: ExplanationContext) -> Line:
    nodes = context.cluster.node_table.nodes
    names = [name for name in context.job.nodes if nodes[name].power is not PowerState.ON]
    return Line(BECAUSE, f"it waits for {format_hosts(names)} to power up")


def _placement_lines(placement: Placement, start_time: float) -> Iterator[Line]:
    gres_amounts: dict[str, Amount] = defaultdict(int)
    for allocation in placement:
        for gres in allocation.gres:
            gres_amounts[gres.name] += gres.count
    parts = [f"{format_amount(count)} {name}" for name, count in gres_amounts.items()]
    parts.append(counted(sum(allocation.cpu_count for allocation in placement), "CPU"))
    if memory := sum(allocation.resources.memory for allocation in placement):
        parts.append(f"{format_memory(memory)} of memory")
    nodes = format_hosts(allocation.node for allocation in placement)
    yield Line("on", f"{nodes}, with {', '.join(parts)}")
    yield Line("since", "", start_time)


def _job_state_line(context: ExplanationContext) -> Line:
    cluster = context.cluster
    job = context.job
    if job.completing:
        steps = cluster.allocations[job.id].steps
        nodes = format_hosts({name or "the controller" for step in steps.values() for name in step.unfinished_nodes})
        unfinished = "its epilog has" if EPILOG_STEP in steps else "its processes have"
        return Line(BECAUSE, f"it is {job.state}, but {unfinished} yet to end on {nodes}")
    if job.state is not JobState.SUSPENDED:
        return _job_end_line(context, cluster.latest_end(job))
    if preemptor := cluster.jobs.get(job.suspended_by):
        text = f"it has made room for {context.describe_job(preemptor)}, and goes on when its CPUs are free"
        return Line(BECAUSE, text)
    return Line(BECAUSE, "it was suspended, and goes on after `scontrol resume`")


def _job_end_line(context: ExplanationContext, end: float) -> Line:
    cluster = context.cluster
    job = context.job
    if end == job.grace_end_time:
        return Line(_UNTIL, "it is preempted, at", end)
    if job.reservation and end == cluster.reservations.job_end_time(job, cluster.settings):
        return Line(_UNTIL, "its reservation ends, at", end)
    if context.is_indefinite(end) and end != job.time_limit_end:
        return Line(_UNTIL, "it ends, as the job has no time limit")
    return Line(_UNTIL, "the job's time limit, at", end)


def _step_end_line(context: ExplanationContext, step: Step) -> Line:
    if step.stop_cause:
        return Line(BECAUSE, f"it is being ended as {step.stop_cause}")
    job_end = context.cluster.latest_end(context.job)
    if step.spec.time_limit:
        step_end = step.start_time + step.spec.time_limit
        if step_end < job_end:
            return Line(_UNTIL, "its own time limit, at", step_end)
    return _job_end_line(context, job_end)
