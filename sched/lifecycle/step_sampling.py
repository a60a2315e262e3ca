"""Asks the nodes what a job's running steps have used so far."""

from copy import copy

from batchyard.sched.lifecycle.arrays import find_one
from batchyard.sched.model.calls import StatSteps
from batchyard.sched.model.events import Called, Tell
from batchyard.sched.model.node_commands import SampleStepUsage
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.step import HOOKS, StepKey
from batchyard.sched.model.usage import Usage, merge_usage
from batchyard.sched.state.cluster import ClusterState, Sampling


def measure_steps(cluster: ClusterState, event: Called, call: StatSteps) -> JobsReply | None:
    job, nodes = find_one(cluster, call.job), cluster.node_table.nodes
    cluster.require_manager(event.caller, job)
    if not (allocation := cluster.allocations.get(job.id)):
        return JobsReply([job])
    steps = {
        id_: copy(step) for id_, step in allocation.steps.items() if id_ not in HOOKS and call.job.step in (None, id_)
    }
    asked = {(id_, name) for id_, step in steps.items() for name in step.unfinished_nodes if nodes[name].responding}
    if not asked:
        return JobsReply([job], list(steps.values()))
    allocation.samplings[event.ticket] = Sampling(steps, asked)
    cluster.tickets[event.ticket] = job.id
    cluster.effects += [Tell(name, SampleStepUsage(steps[id_].key)) for id_, name in sorted(asked)]
    return None


def on_usage_sample(cluster: ClusterState, node: str, key: StepKey, usage: Usage) -> None:
    samplings = cluster.allocations[key.job].samplings if key.job in cluster.allocations else {}
    for ticket, sampling in list(samplings.items()):
        if (key.step, node) in sampling.unanswered:
            sampling.unanswered.remove((key.step, node))
            step = sampling.steps[key.step]
            step.usage = merge_usage(step.usage, usage)
            if not sampling.unanswered:
                del samplings[ticket]
                cluster.reply(ticket, JobsReply([cluster.jobs[key.job]], list(sampling.steps.values())))
