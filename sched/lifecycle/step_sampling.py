"""Asks the nodes what a job's running steps have used so far."""

from copy import copy

from batchyard.sched.lifecycle.arrays import find_one
from batchyard.sched.model.calls import StatSteps
from batchyard.sched.model.events import RpcReceived, SendToNode
from batchyard.sched.model.node_commands import SampleStepUsage
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.step import HOOKS, StepKey
from batchyard.sched.model.usage import Usage, merge_usage
from batchyard.sched.state.allocation import Sampling
from batchyard.sched.state.cluster import ClusterState


def measure_steps(cluster: ClusterState, event: RpcReceived, call: StatSteps) -> JobsReply | None:
    job, nodes = find_one(cluster, call.job), cluster.node_table.nodes
    cluster.auth.require_manager(event.caller, job)
    if not (allocation := cluster.allocations.get(job.id)):
        return JobsReply([job])
    steps = {
        id_: copy(step) for id_, step in allocation.steps.items() if id_ not in HOOKS and call.job.step in (None, id_)
    }
    asked = {(id_, name) for id_, step in steps.items() for name in step.unfinished_nodes if nodes[name].responding}
    if not asked:
        return JobsReply([job], list(steps.values()))
    allocation.samplings[event.rpc_id] = Sampling(steps, asked)
    cluster.waiters.job_of_rpc[event.rpc_id] = job.id
    cluster.effects += [SendToNode(name, SampleStepUsage(steps[id_].key)) for id_, name in sorted(asked)]
    return None


def on_usage_sample(cluster: ClusterState, node: str, key: StepKey, usage: Usage) -> None:
    samplings = cluster.allocations[key.job].samplings if key.job in cluster.allocations else {}
    for rpc_id, sampling in list(samplings.items()):
        if (key.step, node) in sampling.unanswered:
            sampling.unanswered.remove((key.step, node))
            step = sampling.steps[key.step]
            step.usage = merge_usage(step.usage, usage)
            if not sampling.unanswered:
                del samplings[rpc_id]
                cluster.waiters.reply(rpc_id, JobsReply([cluster.jobs[key.job]], list(sampling.steps.values())))
