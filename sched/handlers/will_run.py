"""The RPCs that ask when jobs would start: `sbatch --test-only` and `squeue --start`.

The work starts over if the queue is rebuilt between two of its steps, as after a change to the conf.
"""

from functools import partial

from msgspec.structs import replace

from batchyard.sched.lifecycle.lookup import find_job
from batchyard.sched.lifecycle.restartable import restart_on_rebuild
from batchyard.sched.model.calls import ListExpectedStarts, WillRun
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.model.replies import NOT_AVAILABLE, ExpectedStart, ExpectedStarts, Refused
from batchyard.sched.policy.het_jobs import admit_components
from batchyard.sched.scheduler.will_run import estimate_het_job_start, estimate_job_start, estimate_queue_starts
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.timeline import LICENSES, BackfillReservation


def will_run(cluster: ClusterState, event: RpcReceived, rpc: WillRun) -> Work[ExpectedStart]:
    def estimate() -> Work[list[BackfillReservation]]:
        queue = yield from estimate_queue_starts(cluster)
        jobs = _jobs_in_question(cluster, event.caller, rpc)
        if len(jobs) > 1:
            return estimate_het_job_start(cluster, jobs, queue)
        reservation = yield from estimate_job_start(cluster, jobs[0], queue)
        return [reservation] if reservation else []

    _jobs_in_question(cluster, event.caller, rpc)  # so that a refusal comes at once
    reservations = yield from restart_on_rebuild(cluster, estimate)
    if not reservations:
        raise Refused(NOT_AVAILABLE, "the nodes that it needs are down, drained or reserved, or lack its labels")
    starts = [_expected_start(each) for each in reservations]
    all_nodes = dict.fromkeys(name for start in starts for name in start.nodes)
    return replace(starts[0], cpus=sum(start.cpus for start in starts), nodes=tuple(all_nodes))


def list_expected_starts(cluster: ClusterState, event: RpcReceived, _: ListExpectedStarts) -> Work[ExpectedStarts]:
    reservations = yield from restart_on_rebuild(cluster, partial(estimate_queue_starts, cluster))
    if cluster.auth.hides("jobs", event.caller):
        reservations = [each for each in reservations if cluster.jobs[each.job].owner.uid == event.caller.uid]
    return ExpectedStarts([_expected_start(each) for each in reservations])


def _jobs_in_question(cluster: ClusterState, caller: Identity, rpc: WillRun) -> list[Job]:
    """The components of a pending job, or of the job that a submission would make."""
    if not rpc.job:
        released = [replace(spec, hold=False) for spec in (rpc.spec, *rpc.later_components)]
        specs = admit_components(cluster, released, caller)
        return [
            Job(job_id, spec, caller, cluster.now, not_before=spec.begin, eligible_time=cluster.now)
            for job_id, spec in enumerate(specs, start=cluster.last_job_id + 1)
        ]
    job = find_job(cluster, rpc.job)
    cluster.auth.require_visible(caller, job)
    if job.state is not JobState.PENDING:
        raise Refused("Job is no longer pending execution")
    return cluster.components_of(job)


def _expected_start(reservation: BackfillReservation) -> ExpectedStart:
    nodes = tuple(name for name in reservation.by_node if name != LICENSES)
    cpus = sum(reservation.by_node[name].cpus.bit_count() for name in nodes)
    return ExpectedStart(reservation.job, reservation.start, cpus, nodes, reservation.job_class.sched_class.partition)
