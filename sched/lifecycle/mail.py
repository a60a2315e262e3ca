"""Which events of a job its owner is mailed about. An array counts as one job, unless ARRAY_TASKS was asked for."""

from batchyard.sched.model.events import SendMail
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.state.cluster import ClusterState


def send(cluster: ClusterState, job: Job, mail_type: str, event: str) -> None:
    if mail_type in job.spec.mail_types:
        cluster.effects.append(SendMail(job, event))


def began(cluster: ClusterState, job: Job) -> None:
    if not _as_one(job) or not cluster.arrays[job.array_id].began:
        send(cluster, job, "BEGIN", "Began")


def finished(cluster: ClusterState, job: Job) -> None:
    failed = job.state not in (JobState.COMPLETED, JobState.CANCELLED)
    if _as_one(job):
        if not cluster.arrays[job.array_id].finished:
            return
        failed = cluster.jobs[job.array_id].array_failed
    if job.state is JobState.TIMEOUT:
        send(cluster, job, "TIME_LIMIT", "Reached time limit")
    if failed:
        send(cluster, job, "FAIL" if "FAIL" in job.spec.mail_types else "END", "Failed")
    else:
        send(cluster, job, "END", "Ended")


def _as_one(job: Job) -> bool:
    return bool(job.array_id) and "ARRAY_TASKS" not in job.spec.mail_types
