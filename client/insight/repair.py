"""The `batchyard rerun` command that would repair a failed job or array."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from batchyard.client.insight.failures import GroupedFailures, step_out_of_memory
from batchyard.client.insight.report import PASTE
from batchyard.client.insight.resource_use import measure, memory_option, memory_to_ask_for
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import format_job_ref
from batchyard.client.views.job_selection import JobWithSteps
from batchyard.conf.values import hostlist, ranges
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.calls import ListNodes
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job, JobKind, JobRef, JobState
from batchyard.sched.model.replies import NodesReply, Refused

_GROWTH = 2  # of the memory or the time that was not enough


def rerun_lines(
    rpc: RpcClient, ref: JobRef, groups: Sequence[GroupedFailures], bad_nodes: Iterable[str] = ()
) -> Iterator[Line]:
    """There are none for what someone cancelled, or for a job of srun or salloc, which has no script to run again."""
    runs = [failure.run for group in groups for failure in group.failures if _is_worth_a_rerun(failure.run.job)]
    if not runs:
        return
    out_of_memory = [run for run in runs if run.job.state is JobState.OUT_OF_MEMORY or step_out_of_memory(run)]
    timed_out = [run.job for run in runs if run.job.state is JobState.TIMEOUT]
    nodes = _list_nodes(rpc) if out_of_memory or timed_out else NodesReply([], [])
    options = [*_more_memory(out_of_memory, nodes), *_more_time(timed_out, nodes)]
    if bad_nodes := set(bad_nodes):
        excluded = sorted(bad_nodes.union(runs[0].job.spec.request.exclude))
        options.append(f"--exclude={hostlist.compress(excluded)}")
    is_one_job = not runs[0].job.array_id or ranges.count(ref.tasks) == 1
    selection = [] if is_one_job else ["--failed"]
    advice = f"once the cause is dealt with, run {'it' if is_one_job else 'the failed tasks'} again"
    if runs[0].job.spec.snapshot:
        advice += ", and add --snapshot if you have changed the code"
    yield Line("repair", advice)
    yield Line(PASTE, shlex.join(["batchyard", "rerun", format_job_ref(ref), *selection, *options]))


def _is_worth_a_rerun(job: Job) -> bool:
    return job.spec.kind is JobKind.BATCH and job.state is not JobState.CANCELLED


def _list_nodes(rpc: RpcClient) -> NodesReply:
    try:
        return rpc.call(ListNodes(), NodesReply)
    except Refused:  # PrivateData hides them.
        return NodesReply([], [])


def _more_memory(runs: list[JobWithSteps], nodes: NodesReply) -> Iterator[str]:
    """No more than the largest node of the partition has."""
    if not runs:
        return
    uses = [measure(run, run.job.end_time) for run in runs]
    use = max(uses, key=lambda use: use.memory_held)
    if not use.memory_held:
        return
    wanted = max(_GROWTH * use.memory_held, *(memory_to_ask_for(each.memory_peak) for each in uses))
    sizes = [node.conf.hardware.memory for node in nodes.nodes if use.job.partition in node.partitions]
    wanted = min(wanted, max(sizes, default=wanted))
    if wanted > use.memory_held:
        yield memory_option(use, wanted)


def _more_time(jobs: list[Job], nodes: NodesReply) -> Iterator[str]:
    """No more than the partition's MaxTime."""
    job = max(jobs, key=lambda job: job.time_limit or 0, default=None)
    if not job or not job.time_limit:
        return
    wanted = _GROWTH * job.time_limit
    for partition in nodes.partitions:
        if partition.name == job.partition and partition.max_time:
            wanted = min(wanted, partition.max_time)
    if wanted > job.time_limit:
        yield f"--time={format_duration(wanted)}"
