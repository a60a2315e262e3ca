"""The RPCs that ask when jobs would start: `sbatch --test-only` and `squeue --start`.

The work starts over if the queue is rebuilt between two of its steps, as after a change to the conf.
"""

from functools import partial

from batchyard.sched.lifecycle.arrays import find_one
from batchyard.sched.lifecycle.restartable import restart_on_rebuild
from batchyard.sched.model.calls import ListExpectedStarts, WillRun
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.model.replies import NOT_AVAILABLE, ExpectedStart, ExpectedStarts, Refused
from batchyard.sched.policy.admission import admit
from batchyard.sched.scheduler.will_run import estimate_job_start, estimate_queue_starts
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.timeline import LICENSES, BackfillReservation


def will_run(cluster: ClusterState, event: RpcReceived, rpc: WillRun) -> Work[ExpectedStart]:
    def estimate() -> Work[BackfillReservation | None]:
        queue = yield from estimate_queue_starts(cluster)
        return (yield from estimate_job_start(cluster, _job_in_question(cluster, event.caller, rpc), queue))

    _job_in_question(cluster, event.caller, rpc)  # so that a refusal comes at once
    reservation = yield from restart_on_rebuild(cluster, estimate)
    if not reservation:
        raise Refused(NOT_AVAILABLE, "the nodes that it needs are down, drained or reserved, or lack its labels")
    return _expected_start(reservation)


def list_expected_starts(cluster: ClusterState, event: RpcReceived, _: ListExpectedStarts) -> Work[ExpectedStarts]:
    reservations = yield from restart_on_rebuild(cluster, partial(estimate_queue_starts, cluster))
    if cluster.auth.hides("jobs", event.caller):
        reservations = [each for each in reservations if cluster.jobs[each.job].owner.uid == event.caller.uid]
    return ExpectedStarts([_expected_start(each) for each in reservations])


def _job_in_question(cluster: ClusterState, caller: Identity, rpc: WillRun) -> Job:
    """A pending job, or the job that a submission would make."""
    if not rpc.job:
        spec = admit(cluster, rpc.spec, caller, held=False)
        return Job(cluster.last_job_id + 1, spec, caller, cluster.now, not_before=spec.begin, eligible_time=cluster.now)
    job = find_one(cluster, rpc.job)
    cluster.auth.require_visible(caller, job)
    if job.state is not JobState.PENDING:
        raise Refused("Job is no longer pending execution")
    return job


def _expected_start(reservation: BackfillReservation) -> ExpectedStart:
    nodes = tuple(name for name in reservation.by_node if name != LICENSES)
    cpus = sum(reservation.by_node[name].cpus.bit_count() for name in nodes)
    return ExpectedStart(reservation.job, reservation.start, cpus, nodes, reservation.job_class.sched_class.partition)
