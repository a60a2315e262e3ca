"""Launching steps on nodes, and steering them while they run."""

from math import inf

from msgspec.structs import replace

from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.events import SaveStep, SendToNode
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, SetStepState, SignalStep
from batchyard.sched.model.replies import StepUpdate
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.step import BATCH, HOOKS, INTERACTIVE, PROLOG, Step, StepSpec, step_label
from batchyard.sched.state.cluster import ClusterState


def track(cluster: ClusterState, step: Step) -> None:
    allocation = cluster.allocations[step.job]
    if step.token:
        allocation.by_token[step.token] = step
    if step.unfinished_nodes:
        allocation.steps[step.id] = step
    for name in step.unfinished_nodes:
        if node := cluster.node_table.nodes.get(name):
            node.steps.add(step.key)


def launch(cluster: ClusterState, job: Job, step: Step) -> None:
    step.unfinished_nodes = tuple(step.nodes)
    track(cluster, step)
    cluster.effects.append(SaveStep(step))
    order = LaunchStep(job, step, desired_state(cluster, job, step))
    cluster.effects += [SendToNode(node, order) for node in step.unfinished_nodes if may_launch(cluster, job.id, node)]


def may_launch(cluster: ClusterState, job: int, name: str) -> bool:
    """Not while a step that was given up may still hold some of the job's resources there. It is launched later."""
    node = cluster.node_table.nodes.get(name)
    return not node or (node.responding and not any(key.job == job for key in node.orphan_steps))


def launch_script(cluster: ClusterState, job: Job) -> None:
    placement = (replace(job.placement[0], tasks=1),)
    launch(
        cluster, job, Step(job.id, job.run, BATCH, StepSpec("batch"), placement, cluster.now, b"", job.payload, ((0,),))
    )


def launch_prolog(cluster: ClusterState, job: Job) -> None:
    launch_hook(cluster, job, PROLOG)
    if PROLOG in cluster.allocations[job.id].steps:
        job.reason = "Prolog"


def launch_hook(cluster: ClusterState, job: Job, hook: int) -> None:
    """Prologs and epilogs are steps too, so that one mechanism launches, limits and recovers them all."""
    settings, nodes = cluster.settings, cluster.node_table.nodes
    on_nodes, on_controller, limit = (
        (settings.prolog, settings.controller_prolog, settings.prolog_timeout)
        if hook == PROLOG
        else (settings.epilog, settings.controller_epilog, settings.epilog_timeout)
    )
    reachable = (
        s for s in job.placement if s.node in nodes and (nodes[s.node].responding or not nodes[s.node].status.down)
    )
    placement = (NodeAllocation(CONTROLLER),) * bool(on_controller) + (tuple(reachable) if on_nodes else ())
    if placement:
        spec = StepSpec(step_label(hook), time_limit=limit or 0)
        launch(cluster, job, Step(job.id, job.run, hook, spec, placement, cluster.now))


def job_deadline(cluster: ClusterState, job: Job) -> float:
    """When the job is killed for its time; 0 if never."""
    overrun = cluster.node_table.over_time_limit(job.partition)
    return job.time_limit_end + overrun if job.time_limit_end and overrun < inf else 0


def desired_state(cluster: ClusterState, job: Job, step: Step) -> SetStepState:
    own = step.spec.time_limit and step.start_time + step.spec.time_limit
    if step.id in HOOKS:
        return SetStepState(step.key, own, stop=step.stop_cause)
    if job.state is JobState.SUSPENDED:
        return SetStepState(step.key, suspended=True, stop=step.stop_cause)
    return SetStepState(step.key, min(filter(None, (own, job_deadline(cluster, job))), default=0), stop=step.stop_cause)


def send_desired_states(cluster: ClusterState, job: Job) -> None:
    for step in cluster.allocations[job.id].steps.values():
        send_to_nodes(cluster, step, desired_state(cluster, job, step))


def stop(cluster: ClusterState, job: Job, step: Step, cause: JobState) -> None:
    stop_all(cluster, job, [step], cause)


def stop_all(cluster: ClusterState, job: Job, steps: list[Step], cause: JobState) -> None:
    """It goes through the job's followers only once, since there may be thousands of each."""
    stopped = [step for step in steps if not step.stop_cause]
    for step in stopped:
        step.stop_cause = cause
        cluster.effects.append(SaveStep(step))
        send_to_nodes(cluster, step, desired_state(cluster, job, step))
    ids = {step.id for step in stopped}
    for rpc_id, step in cluster.allocations[job.id].followers.items() if ids else ():
        if step.id in ids:
            cluster.waiters.reply(rpc_id, StepUpdate(step), last=False)


def signal_job(cluster: ClusterState, job: Job, number: int, scope: SignalScope) -> None:
    for step in cluster.allocations[job.id].steps.values():
        is_shell = step.id in (BATCH, INTERACTIVE)
        if (is_shell and scope is not SignalScope.STEPS) or (step.id >= 0 and scope is not SignalScope.BATCH):
            send_to_nodes(cluster, step, SignalStep(step.key, number, children=scope is not SignalScope.BATCH))


def send_to_nodes(cluster: ClusterState, step: Step, order: AnyStepCommand) -> None:
    cluster.effects += [SendToNode(node, order) for node in step.unfinished_nodes]


def tell_followers(cluster: ClusterState, step: Step) -> None:
    followers = cluster.allocations[step.job].followers
    for rpc_id in [rpc_id for rpc_id, followed in followers.items() if followed is step]:
        cluster.waiters.reply(rpc_id, StepUpdate(step), last=not step.unfinished_nodes)
        if not step.unfinished_nodes:
            del followers[rpc_id]
