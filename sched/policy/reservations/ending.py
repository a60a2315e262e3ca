"""What becomes of jobs when a reservation ends, or wants back what it has lent."""

from msgspec.structs import replace

from batchyard.sched.lifecycle import job_transitions, step_transitions
from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.reservations import DELETED
from batchyard.sched.policy.reservations.booking import ResolvedReservation
from batchyard.sched.state.cluster import ClusterState


def turn_out(cluster: ClusterState, name: str, hold: bool) -> None:
    """A pending job that has no other reservation to wait for is held, so that its owner can decide."""
    for job in cluster.reservations.jobs_of(name):
        if job.state is JobState.PENDING:
            others = ",".join(each for each in job.spec.reservation.split(",") if each != name)
            job.spec = replace(job.spec, reservation=others)
            if hold and not others:
                job.held, job.reason = job.held or "user", DELETED
            cluster.job_changed(job, f"its reservation {name} has ended")


def cut_off(cluster: ClusterState, booking: ResolvedReservation) -> list[float]:
    """Ends the jobs whose time is up, and gives the times of the others."""
    if min((*booking.record.past_ends, booking.record.end)) > cluster.now:
        return []
    cutoffs = [
        (job, cluster.reservations.cutoff(job)) for job in cluster.reservations.jobs_of(booking.name) if job.active
    ]
    for job, time in cutoffs:
        if time <= cluster.now:
            job_transitions.end_at_time_limit(cluster, job)
    return [time for _, time in cutoffs if time > cluster.now]


def recall(cluster: ClusterState, job: Job) -> None:
    """It gets the notice that it asked for with --signal=R:, and is then preempted."""
    warning = job.spec.warning
    assert warning
    job.preempt_time, job.grace_end_time = cluster.now, cluster.now + warning.lead_time
    job.preempt_mode = "requeue" if job.spec.requeue else "cancel"
    if "signal" not in job.warnings_sent:
        job.warnings_sent += ("signal",)
        step_transitions.signal_job(
            cluster, job, warning.signal, SignalScope.BATCH if warning.batch_only else SignalScope.STEPS
        )
    cluster.job_changed(job, "must give back the reserved nodes that it borrowed")
