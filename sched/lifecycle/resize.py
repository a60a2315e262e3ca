"""Shrinking a running job: taking nodes from it, at its user's request or because they have failed under --no-kill.

The nodes leave the job's placement at once, so no new step gets them and the job is no longer charged for them. Each
then goes the way of a completing job's nodes, while the job runs on:

1. The job's tasks on it are killed.
2. The epilog runs on it.
3. It is released.

`remove_nodes` changes the record, and `advance_leaving_nodes` does the rest from the record alone. An operator
can also change a running job's licenses, which takes effect at once.

Invariants:
- No node is both in `Job.placement` and in `Job.leaving_nodes`, and the job holds those of both.
- A node never returns to a run, so it gets the run's epilog step at most once.
"""

from collections.abc import Collection

from msgspec.structs import replace

from batchyard.conf.records import Gres
from batchyard.conf.values import hostlist
from batchyard.sched.lifecycle import job_transitions, step_transitions
from batchyard.sched.model.events import NodeChanged, SendToNode
from batchyard.sched.model.job import Job, JobState, LeavingNode, Resize
from batchyard.sched.model.step import EPILOG_STEP, EXTERN_STEP, HOOKS, Step
from batchyard.sched.policy.tres import allocated_tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.timeline import LICENSES


def remove_nodes(
    cluster: ClusterState, job: Job, names: Collection[str], step_cause: JobState | None = JobState.NODE_FAIL
) -> None:
    """Take some of its nodes from an active job.

    With a `step_cause`, the steps that have tasks there are stopped on all their nodes, unless they have --no-kill.
    """
    removed = tuple(allocated for allocated in job.placement if allocated.node in names)
    job.placement = tuple(allocated for allocated in job.placement if allocated.node not in names)
    job.resizes += (Resize(cluster.now, removed, job.billing),)
    job.leaving_nodes += tuple(map(LeavingNode, removed))
    _count_afresh(cluster, job)

    allocation = cluster.allocations[job.id]
    allocation.node_resources = []  # the next step fills it in again
    allocation.retry_pending_steps = True
    if step_cause:
        needing_them = [step for step in _steps_on(cluster, job, names) if not _survives_loss_of_nodes(step)]
        step_transitions.stop_all(cluster, job, needing_them, step_cause)
    cluster.job_changed(job, f"shrunk to {hostlist.compress(job.nodes)}")


def replace_licenses(cluster: ClusterState, job: Job, licenses: tuple[Gres, ...]) -> None:
    """Have an active job hold these licenses in place of its own. They must be free."""
    job.licenses = licenses
    _count_afresh(cluster, job)
    cluster.job_changed(job)
    cluster.queue.unblock([LICENSES])
    _plan_afresh(cluster)


def _count_afresh(cluster: ClusterState, job: Job) -> None:
    """From now on, limits and fair share go by what the job has now."""
    if job.billing is not None:
        partition = cluster.node_table.partitions.get(job.partition)
        job.billing = allocated_tres(cluster, partition, job.placement, job.licenses)["billing"]
    for subsystem in cluster.subsystems:
        subsystem.on_job_resized(job)


def _plan_afresh(cluster: ClusterState) -> None:
    """The backfill reservations were made as if the job kept what it had until its end."""
    cluster.timeline.drop_all_reservations()
    cluster.timeline.backfill.pass_due = True


def advance_leaving_nodes(cluster: ClusterState, job: Job) -> None:
    _stop_tasks(cluster, job)
    if EPILOG_STEP not in cluster.allocations[job.id].steps:
        _start_epilogs(cluster, job)
    _release_finished(cluster, job)


def _steps_on(cluster: ClusterState, job: Job, names: Collection[str]) -> list[Step]:
    """The user's steps that run on any of the nodes. A prolog or an epilog is left to end by itself."""
    steps = cluster.allocations[job.id].steps.values()
    return [step for step in steps if step.id not in HOOKS and any(name in names for name in step.unfinished_nodes)]


def _survives_loss_of_nodes(step: Step) -> bool:
    return step.spec.no_kill or step.id == EXTERN_STEP


def _stop_tasks(cluster: ClusterState, job: Job) -> None:
    """This is repeated at each advance, since a node that registers is sent the state of the whole step."""
    names = {leaving.allocated.node for leaving in job.leaving_nodes}
    for step in _steps_on(cluster, job, names):
        if step.stop_cause:
            continue
        stopped = replace(step_transitions.desired_state(cluster, job, step), stop=JobState.CANCELLED)
        for name in step.unfinished_nodes:
            if name in names:
                cluster.effects.append(SendToNode(name, stopped))


def _nodes_with_steps(cluster: ClusterState, job: Job) -> set[str]:
    return {name for step in cluster.allocations[job.id].steps.values() for name in step.unfinished_nodes}


def _start_epilogs(cluster: ClusterState, job: Job) -> None:
    busy = _nodes_with_steps(cluster, job)
    due = []
    others = []
    for leaving in job.leaving_nodes:
        if leaving.epilog_started or leaving.allocated.node in busy:
            others.append(leaving)
        else:
            due.append(leaving.allocated)
    if not due:
        return
    job.leaving_nodes = (*others, *(LeavingNode(allocated, epilog_started=True) for allocated in due))
    cluster.mark_dirty(job)
    step_transitions.launch_node_epilog(cluster, job, tuple(due))


def _release_finished(cluster: ClusterState, job: Job) -> None:
    busy = _nodes_with_steps(cluster, job)
    staying = []
    for leaving in job.leaving_nodes:
        if leaving.epilog_started and leaving.allocated.node not in busy:
            _release(cluster, job, leaving.allocated.node)
        else:
            staying.append(leaving)
    if len(staying) == len(job.leaving_nodes):
        return
    job.leaving_nodes = tuple(staying)
    cluster.mark_dirty(job)
    job_transitions.allocate_nodes(cluster, job)
    _plan_afresh(cluster)


def _release(cluster: ClusterState, job: Job, name: str) -> None:
    if node := cluster.node_table.nodes.get(name):
        node.last_busy = cluster.now
        cluster.node_table.release(node, job.id)
        cluster.effects.append(NodeChanged(name))
