"""The Explain RPC: finds the job that a reference means, and has it explained according to its state.

The work is sliced, so other events come between its steps. It therefore reads a copy of the job, and starts over if
the job itself changes, or if the queue is rebuilt.
"""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.sched.explain import pending_job, running_job
from batchyard.sched.explain.context import ExplanationContext
from batchyard.sched.lifecycle import arrays
from batchyard.sched.lifecycle.lookup import find_job
from batchyard.sched.lifecycle.restartable import restart_on_rebuild
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.explanations import Explain, Explanation, Line
from batchyard.sched.model.job import Identity, Job, JobRef, JobSpec, JobState, Nomination
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.scheduler import queued_reasons
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass
from batchyard.sched.state.slicing import Work


def explain(cluster: ClusterState, event: RpcReceived, rpc: Explain) -> Work[Explanation]:
    return restart_on_rebuild(cluster, partial(_explain_until_unchanged, cluster, event.caller, rpc))


class _JobVersion(NamedTuple):
    """What must stay the same while a job is explained."""

    state: JobState
    spec: JobSpec
    held: str
    nomination: Nomination | None
    job_classes: list[JobClass] | None  # None if the job is not in the queue


def _version_of(cluster: ClusterState, job: Job) -> _JobVersion:
    return _JobVersion(job.state, job.spec, job.held, job.nomination, cluster.queue.classes_of.get(job.id))


def _explain_until_unchanged(cluster: ClusterState, caller: Identity, rpc: Explain) -> Work[Explanation]:
    while True:
        job = _job_to_explain(cluster, rpc.job)
        cluster.auth.require_visible(caller, job)
        version = _version_of(cluster, job)
        work = _explain_copy(cluster, caller, replace(job), rpc)
        while cluster.jobs.get(job.id) is job and _version_of(cluster, job) == version:
            try:
                next(work)
            except StopIteration as end:
                explanation: Explanation = end.value
                return explanation
            yield


def _explain_copy(cluster: ClusterState, caller: Identity, job: Job, rpc: Explain) -> Work[Explanation]:
    ref = rpc.job
    queued_reasons.give_reasons(cluster, [job])
    if job.finished:
        return Explanation(job)
    context = ExplanationContext(cluster, caller, job, job.reason, job.partition)
    if job.state is JobState.PENDING:
        explanation = yield from pending_job.explain(cluster, caller, job, rpc)
    elif ref.step is None:
        explanation = running_job.explain(context)
    else:
        explanation = running_job.explain_step(context, ref.step)
    if _names_whole_array(cluster, ref):
        return replace(explanation, lines=(_array_summary(cluster, job), *explanation.lines))
    return explanation


def _names_whole_array(cluster: ClusterState, ref: JobRef) -> bool:
    return ref.id in cluster.arrays and ref.is_bare and ref.step is None


def _job_to_explain(cluster: ClusterState, ref: JobRef) -> Job:
    """Of several tasks, one that is pending is explained; or else one that runs."""
    if _names_whole_array(cluster, ref):
        array = cluster.arrays[ref.id]
        return cluster.jobs[min(array.pending or array.running or [ref.id])]
    jobs = arrays.find(cluster, ref) if ref.tasks else [find_job(cluster, ref)]
    if not jobs:
        raise Refused(BAD_JOB)
    return min(jobs, key=lambda job: (job.state is not JobState.PENDING, job.finished))


def _array_summary(cluster: ClusterState, job: Job) -> Line:
    array = cluster.arrays[job.array_id]
    pending = len(array.pending)
    for job_id in array.meta_records & array.pending:  # each of these records stands for several tasks
        pending += cluster.jobs[job_id].task_count - 1
    running = len(array.running)
    ended = ranges.count(job.spec.array) - pending - running
    text = f"{pending} waiting, {running} running, {ended} ended"
    if cluster.jobs[job.array_id].array_failed:
        text += ", not all of them well"
    return Line("array", text)
