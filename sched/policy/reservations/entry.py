"""The reservations that a job names: whether it may, and why it waits for them."""

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.job import Identity, Job, JobSpec
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.policy import partitions
from batchyard.sched.policy.reservations import requests, reserving, rights
from batchyard.sched.policy.sched_classes import sched_class_of
from batchyard.sched.state.cluster import ClusterState


def admit(cluster: ClusterState, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
    if not spec.reservation:
        if not job and all(cluster.node_table.partitions[name].requires_reservation for name in spec.partitions):
            raise Refused(ACCESS_DENIED, f"partition {spec.partitions[0]} takes only jobs that name a reservation")
    elif not job or spec.reservation != job.spec.reservation:
        for name in spec.reservation.split(","):
            record = requests.find(cluster, name).record
            if not any(rights.may_run(cluster, record, spec, owner, each) for each in spec.partitions):
                why = "floats, so no job runs in it" if "TIME_FLOAT" in record.flags else "does not admit this job"
                raise Refused("Access denied to requested reservation", f"{name} {why}")
            if record.end <= cluster.now:
                raise Refused("Requested reservation not usable now", f"{name} has ended")
    return spec


def hindrance(cluster: ClusterState, job: Job, partition: PartitionConf) -> str:
    if not job.spec.reservation:
        return reserving.WAITING
    if not (named := reserving.requested_reservations(cluster, job, partition.name)):
        return "ReservationInvalid"
    if not (begun := [each for each in named if each.open(cluster.now)]):
        return reserving.WAITING
    sched_class = sched_class_of(cluster, partition.name, job.spec.request, partitions.waived_limits(cluster, job.spec))
    return (
        "Resources"
        if sched_class.fits_when_idle
        and not any(reserving.within(cluster, sched_class, each).fits_when_idle for each in begun)
        else ""
    )
