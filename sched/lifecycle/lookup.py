"""Finds the records of the jobs that a user names."""

from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.state.cluster import ClusterState


def find_jobs(cluster: ClusterState, ref: JobRef) -> list[Job]:
    """The records that hold the named jobs. The meta record of an array may hold other tasks too."""
    if ref.tasks or (ref.is_bare and ref.id in cluster.arrays):
        return arrays.find(cluster, ref)
    job = cluster.jobs.get(ref.record_id)
    if not job or not ref.admits(job):
        return []
    names_all_components = ref.is_bare and job.id == job.het_id
    return cluster.components_of(job) if names_all_components else [job]


def find_job(cluster: ClusterState, ref: JobRef) -> Job:
    """The first record that `ref` names. Here a bare id is that of one record, even where it is also an array's."""
    if ref.is_bare and ref.id in cluster.jobs:
        return cluster.jobs[ref.id]
    if found := find_jobs(cluster, ref):
        return found[0]
    raise Refused(BAD_JOB)
