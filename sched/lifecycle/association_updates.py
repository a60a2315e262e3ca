"""Keeps each job's association and QOS in step with what sacctmgr changes."""

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.job import Identity, Job, JobSpec
from batchyard.sched.policy import associations
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.subsystem import Subsystem


class AssociationSubsystem(Subsystem):
    """It is registered first, since the other subsystems read the associations and a job's QOS."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster

    def on_reconfigure(self) -> None:
        cluster = self._cluster
        cluster.assoc_mgr.refresh(cluster.settings.cluster_name, cluster.effects)

    def review_job(self, job: Job) -> None:
        if self._cluster.assoc_mgr.in_use:
            refresh_job(self._cluster, job, first_use=False)

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        return associations.admit(self._cluster, spec, owner, job)

    def pending_reason(self, job: Job, partition: PartitionConf) -> str:
        return associations.pending_reason(self._cluster, job, partition)


def refresh_job(cluster: ClusterState, job: Job, first_use: bool) -> None:
    """Give an unfinished job the association and QOS that it should have now."""
    if job.finished:
        return
    spec = associations.refreshed_spec(cluster, job, first_use)
    if spec != job.spec:
        job.spec = spec
        cluster.job_changed(job)
