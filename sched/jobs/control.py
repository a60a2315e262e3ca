"""What scancel and scontrol do to jobs."""

import signal
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from batchyard.sched.jobs import arrays, transitions
from batchyard.sched.model.calls import Act, Action, Kill, Notify
from batchyard.sched.model.events import Called, Tell
from batchyard.sched.model.job import Identity, Job, JobRef, Kind, State
from batchyard.sched.model.orders import Say, Signal
from batchyard.sched.model.replies import (
    ACCESS_DENIED,
    ALREADY_DONE,
    BAD_JOB,
    JOB_FINISHED,
    JOB_PENDING,
    Message,
    Outcome,
    Refusal,
    Refused,
)
from batchyard.sched.model.step import BATCH, HOOKS, Step
from batchyard.sched.steps import running
from batchyard.sched.world import World

_DISABLED = "Requested operation is presently disabled"


def for_each(world: World, caller: Identity, targets: Iterable[JobRef], act: Callable[[Job, JobRef], None]) -> Outcome:
    """A target fails only if none of its jobs could be acted on: some tasks of an array may have finished."""
    failures = []
    for ref in targets:
        jobs, refusals = arrays.find(world, ref), list[Refused]()
        for job in jobs:
            try:
                world.require_manager(caller, job)
                act(job, ref)
            except Refused as refused:
                refusals.append(refused)
        if len(refusals) == len(jobs):
            first = refusals[0] if refusals else Refused(BAD_JOB)
            failures.append((ref, Refusal(first.message, first.detail)))
    return Outcome(tuple(failures))


def running_step(world: World, job: Job, step_id: int) -> Step:
    step = world.allocations[job.id].steps.get(step_id) if job.holds_nodes and step_id not in HOOKS else None
    if not step:
        raise Refused(ALREADY_DONE if 0 <= step_id < job.next_step else BAD_JOB)
    return step


def kill(world: World, event: Called, call: Kill) -> Outcome:
    if call.signal is not None and call.signal >= signal.NSIG:
        raise Refused("Invalid signal number")

    def act(job: Job, ref: JobRef) -> None:
        if ref.step is not None:
            step = running_step(world, job, ref.step)
            if call.signal is None:
                running.stop(world, job, step, State.CANCELLED)
            else:
                running.tell(world, step, Signal(step.key, call.signal, children=step.id != BATCH))
        elif job.finished or (job.completing and job.state is not State.REQUEUED and call.signal is None):
            raise Refused(ALREADY_DONE)
        elif call.signal is None or (call.signal == signal.SIGKILL and not job.holds_nodes):
            named = arrays.split_together(world, job, ref.tasks) if ref.tasks and job.pending_tasks else job
            transitions.cancel(world, named, event.caller.uid)
        elif job.holds_nodes:
            running.signal_job(world, job, call.signal, call.scope)
        else:
            raise Refused(JOB_PENDING)

    return for_each(world, event.caller, call.targets, act)


def notify(world: World, event: Called, call: Notify) -> Outcome:
    def act(job: Job, _: JobRef) -> None:
        world.require_owner(event.caller, job)
        if not job.active:
            raise Refused(JOB_PENDING if job.state is State.PENDING else ALREADY_DONE)
        for ticket in world.attached.get(job.id, ()):
            world.reply(ticket, Message(call.text), last=False)
        if step := world.allocations[job.id].steps.get(BATCH):
            world.effects.append(Tell(step.nodes[0], Say(step.key, call.text)))

    return for_each(world, event.caller, call.targets, act)


def act(world: World, event: Called, call: Act) -> Outcome:
    def apply(record: Job, ref: JobRef) -> None:
        if ref.step is not None:
            raise Refused(BAD_JOB, f"{call.action} takes a job, and not a step")
        for job in arrays.single_out(world, record, ref):
            _ACTIONS[call.action](world, job, event.caller)

    return for_each(world, event.caller, call.targets, apply)


def _holder(world: World, job: Job, caller: Identity) -> str:
    return "admin" if job.held == "admin" or (world.is_admin(caller) and caller.uid != job.owner.uid) else "user"


def hold(world: World, job: Job, holder: str) -> None:
    if job.finished:
        raise Refused(JOB_FINISHED)
    job.held = holder
    world.touch(job, "held")


def release(world: World, job: Job, caller: Identity) -> None:
    if job.finished:
        raise Refused(JOB_FINISHED)
    if job.held == "admin" and not world.is_admin(caller):
        raise Refused(ACCESS_DENIED, f"job {job.id} was held by an administrator")
    job.held = ""
    world.touch(job, "released")


def _user_hold(world: World, job: Job, caller: Identity) -> None:
    hold(world, job, "user" if world.is_admin(caller) else job.held or "user")


def _requeue(world: World, job: Job, holder: str) -> None:
    if job.spec.kind is not Kind.BATCH:
        raise Refused("Only batch jobs are accepted or processed")
    if job.state is State.PENDING:
        raise Refused(JOB_PENDING)
    if not job.spec.requeue:
        raise Refused(_DISABLED, f"job {job.id} was submitted with --no-requeue")
    transitions.requeue(world, job, hold=holder or job.held)


def _suspend_or_resume(world: World, job: Job, caller: Identity, suspended: bool) -> None:
    if not world.manages(caller, job):
        world.require_admin(caller)
    if not job.active:
        raise Refused(JOB_PENDING if job.state is State.PENDING else ALREADY_DONE)
    if (job.state is State.SUSPENDED) == suspended:
        raise Refused("Job is current not running" if suspended else "Job is current not suspended")
    set_suspended(world, job, suspended)


def set_suspended(world: World, job: Job, suspended: bool) -> None:
    if not suspended:
        job.suspended_by = 0
        job.suspended_for += world.now - job.suspend_time
    job.state, job.suspend_time = (State.SUSPENDED, world.now) if suspended else (State.RUNNING, 0)
    transitions.occupy(world, job)
    running.steer_all(world, job)
    world.allocations[job.id].retry = True
    world.touch(job, "suspended" if suspended else "resumed")


def _top(world: World, job: Job, caller: Identity) -> None:
    """The job trades places with its owner's first, so that nobody else's job moves back."""
    if job.state is not State.PENDING or job.held:
        raise Refused("Job is no longer pending execution" if not job.held else "Job is held")
    queued = (world.jobs[other] for other in world.queue.places)
    mine = [o for o in queued if o.owner.uid == job.owner.uid and o.spec.partitions == job.spec.partitions]
    ahead = sorted((other for other in mine if other.standing > job.standing), key=lambda other: other.standing)
    standings = [other.standing for other in (job, *ahead)]
    for other, (level, turn) in zip((*ahead, job), standings, strict=True):
        nice = other.spec.nice + other.standing[0] - level  # and not a fixed priority, so that it goes on ageing
        change = {"priority": max(1, level)} if other.spec.priority else {"nice": nice}
        other.spec, other.turn = replace(other.spec, **change), -turn
        world.touch(other)


_ACTIONS: dict[Action, Callable[[World, Job, Identity], None]] = {
    Action.HOLD: lambda world, job, caller: hold(world, job, _holder(world, job, caller)),
    Action.USER_HOLD: _user_hold,
    Action.RELEASE: release,
    Action.REQUEUE: lambda world, job, _: _requeue(world, job, ""),
    Action.REQUEUE_HOLD: lambda world, job, caller: _requeue(world, job, _holder(world, job, caller)),
    Action.SUSPEND: lambda world, job, caller: _suspend_or_resume(world, job, caller, True),
    Action.RESUME: lambda world, job, caller: _suspend_or_resume(world, job, caller, False),
    Action.TOP: _top,
}
