"""The steps of `srun --async`, which no srun waits for, and the RPCs of swait, which waits for them instead.

An asynchronous step gets its number and its record at once, so that it can be listed and cancelled, and outlives a
restart of the controller. It is PENDING until it fits. Meanwhile it holds nothing, and its placement is the one that it
would get in an idle job.

Pending steps are tried in order of arrival whenever a step of their job ends. Those that ask for the same resources
form a queue, of which only the first is tried. So the end of a step costs little, however many are pending.
"""

import heapq

from msgspec.structs import replace

from batchyard.sched.lifecycle import step_creation, step_ports, step_transitions
from batchyard.sched.model.events import LogEvent, SaveStep
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.replies import DISABLED, Done, Refused
from batchyard.sched.model.step import Step
from batchyard.sched.state.allocation import JobAllocation, StepRequest
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work


def submit(cluster: ClusterState, job: Job, request: StepRequest) -> Step:
    """Make the pending step, which starts when its job is next advanced. Raise Refused if it could never start."""
    if job.het_id:
        raise Refused(DISABLED, "a heterogeneous job cannot have asynchronous steps")
    step_creation.require_fit_when_idle(cluster, [request])
    number = step_creation.next_step_number(cluster, job)
    placed = step_creation.place_step(cluster, number, request, idle=True)
    assert placed
    step = replace(placed, spec=request.spec, state=JobState.PENDING, start_time=0, holds_resources=False)
    job.next_step_id = number + 1
    cluster.mark_dirty(job)
    step_transitions.index_step(cluster, step)
    cluster.effects.append(SaveStep(step))
    cluster.recheck(job.id)
    return step


def start_those_that_fit(cluster: ClusterState, job: Job, allocation: JobAllocation) -> Work[None]:
    """Steps may be cancelled while this work is interrupted, so each queue is looked up when its turn comes."""
    queues = allocation.async_queues
    turns = [(next(iter(queue)), key) for key, queue in queues.items()]  # by the id of each queue's first step
    heapq.heapify(turns)
    while turns and step_creation.can_start_steps(job):
        _, key = heapq.heappop(turns)
        first = next(iter(queues[key].values())) if key in queues else None
        if first and _try_to_start(cluster, job, first) and key in queues:
            heapq.heappush(turns, (next(iter(queues[key])), key))
        yield


def _try_to_start(cluster: ClusterState, job: Job, step: Step) -> bool:
    """Returns whether the step has left its queue: it has started, or it can no longer ever start."""
    request = StepRequest(job.id, step.spec, step.token, step.payload)
    try:
        placed = step_creation.place_step(cluster, step.id, request, idle=False)
        if placed and step_ports.reserve(cluster, placed):
            step_transitions.start_pending(cluster, job, step, placed)
            return True
        step_creation.require_fit_when_idle(cluster, [request])  # the job may have lost a node
    except Refused as refused:
        step.failure = refused.detail or refused.message
        cluster.effects.append(LogEvent(f"step {step.id} cannot start: {step.failure}", job.id, cluster.now))
        step_transitions.stop(cluster, job, step, JobState.FAILED)
        return True
    return False


def has_unfinished_step(allocation: JobAllocation, step_id: int | None) -> bool:
    """Whether that step is running or pending. None stands for any numbered step."""
    if step_id is None:
        return any(step.is_numbered for step in allocation.steps.values())
    return step_id in allocation.steps


def answer_step_waiters(cluster: ClusterState, allocation: JobAllocation) -> None:
    """Reply to each swait and sattach whose steps have all finished."""
    for rpc_id, step_id in list(allocation.step_waiters.items()):
        if not has_unfinished_step(allocation, step_id):
            del allocation.step_waiters[rpc_id]
            cluster.waiters.reply(rpc_id, Done())
