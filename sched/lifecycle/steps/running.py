"""Launching steps on nodes, and steering them while they run."""

from math import inf

from msgspec.structs import replace

from batchyard.sched.model.calls import Scope
from batchyard.sched.model.events import SaveStep, Tell
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.orders import AnyOrder, Launch, Signal, Steer
from batchyard.sched.model.replies import StepUpdate
from batchyard.sched.model.resources import Share
from batchyard.sched.model.step import BATCH, HOOKS, INTERACTIVE, PROLOG, Step, StepSpec, step_label
from batchyard.sched.state.cluster import ClusterState


def track(world: ClusterState, step: Step) -> None:
    allocation = world.allocations[step.job]
    if step.token:
        allocation.by_token[step.token] = step
    if step.unfinished:
        allocation.steps[step.id] = step
    for name in step.unfinished:
        if node := world.fleet.nodes.get(name):
            node.steps.add(step.key)


def launch(world: ClusterState, job: Job, step: Step) -> None:
    step.unfinished = tuple(step.nodes)
    track(world, step)
    world.effects.append(SaveStep(step))
    order = Launch(job, step, steer(world, job, step))
    world.effects += [Tell(node, order) for node in step.unfinished if may_launch(world, job.id, node)]


def may_launch(world: ClusterState, job: int, name: str) -> bool:
    """Not while a step that was given up may still hold some of the job's resources there. It is launched later."""
    node = world.fleet.nodes.get(name)
    return not node or (node.responding and not any(key.job == job for key in node.strays))


def launch_script(world: ClusterState, job: Job) -> None:
    placement = (replace(job.placement[0], tasks=1),)
    launch(world, job, Step(job.id, job.run, BATCH, StepSpec("batch"), placement, world.now, b"", job.payload, ((0,),)))


def launch_prolog(world: ClusterState, job: Job) -> None:
    launch_hook(world, job, PROLOG)
    if PROLOG in world.allocations[job.id].steps:
        job.reason = "Prolog"


def launch_hook(world: ClusterState, job: Job, hook: int) -> None:
    """Prologs and epilogs are steps too, so that one mechanism launches, limits and recovers them all."""
    settings, nodes = world.settings, world.fleet.nodes
    on_nodes, on_controller, limit = (
        (settings.prolog, settings.controller_prolog, settings.prolog_timeout)
        if hook == PROLOG
        else (settings.epilog, settings.controller_epilog, settings.epilog_timeout)
    )
    reachable = (
        s for s in job.placement if s.node in nodes and (nodes[s.node].responding or not nodes[s.node].status.down)
    )
    placement = (Share(CONTROLLER),) * bool(on_controller) + (tuple(reachable) if on_nodes else ())
    if placement:
        spec = StepSpec(step_label(hook), time_limit=limit or 0)
        launch(world, job, Step(job.id, job.run, hook, spec, placement, world.now))


def job_deadline(world: ClusterState, job: Job) -> float:
    """When the job is killed for its time; 0 if never."""
    overrun = world.fleet.overrun(job.partition)
    return job.limit_time + overrun if job.limit_time and overrun < inf else 0


def steer(world: ClusterState, job: Job, step: Step) -> Steer:
    own = step.spec.time_limit and step.start_time + step.spec.time_limit
    if step.id in HOOKS:
        return Steer(step.key, own, stop=step.stopping)
    if job.state is JobState.SUSPENDED:
        return Steer(step.key, suspended=True, stop=step.stopping)
    return Steer(step.key, min(filter(None, (own, job_deadline(world, job))), default=0), stop=step.stopping)


def steer_all(world: ClusterState, job: Job) -> None:
    for step in world.allocations[job.id].steps.values():
        tell(world, step, steer(world, job, step))


def stop(world: ClusterState, job: Job, step: Step, cause: JobState) -> None:
    stop_all(world, job, [step], cause)


def stop_all(world: ClusterState, job: Job, steps: list[Step], cause: JobState) -> None:
    """It goes through the job's followers only once, since there may be thousands of each."""
    stopped = [step for step in steps if not step.stopping]
    for step in stopped:
        step.stopping = cause
        world.effects.append(SaveStep(step))
        tell(world, step, steer(world, job, step))
    ids = {step.id for step in stopped}
    for ticket, step in world.allocations[job.id].followers.items() if ids else ():
        if step.id in ids:
            world.reply(ticket, StepUpdate(step), last=False)


def signal_job(world: ClusterState, job: Job, number: int, scope: Scope) -> None:
    for step in world.allocations[job.id].steps.values():
        is_shell = step.id in (BATCH, INTERACTIVE)
        if (is_shell and scope is not Scope.STEPS) or (step.id >= 0 and scope is not Scope.BATCH):
            tell(world, step, Signal(step.key, number, children=scope is not Scope.BATCH))


def tell(world: ClusterState, step: Step, order: AnyOrder) -> None:
    world.effects += [Tell(node, order) for node in step.unfinished]


def tell_followers(world: ClusterState, step: Step) -> None:
    followers = world.allocations[step.job].followers
    for ticket in [ticket for ticket, followed in followers.items() if followed is step]:
        world.reply(ticket, StepUpdate(step), last=not step.unfinished)
        if not step.unfinished:
            del followers[ticket]
