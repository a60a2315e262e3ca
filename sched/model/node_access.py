"""Whether other jobs may use a job's nodes and CPUs, in the words that Slurm shows for that.

A job's partition has a say in both, and is None if it no longer exists.
"""

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.resources import ResourceRequest

_BY_STRICTNESS = ("NO", "USER", "MCS", "NODE", "TOPO")


def exclusive_mode(request: ResourceRequest, partition: PartitionConf | None) -> str:
    """The stricter of the job's mode and the partition's: TOPO, NODE, MCS, USER or NO."""
    of_job = "MCS" if request.by_mcs and request.exclusive == "USER" else request.exclusive or "NO"
    of_partition = partition.exclusive if partition else "NO"
    return max(of_job, of_partition, key=_BY_STRICTNESS.index)


def oversubscribe_mode(request: ResourceRequest, partition: PartitionConf | None) -> str:
    """YES if the job has agreed to share its CPUs or is forced to, OK if its partition would allow it, and else NO."""
    if not partition:
        return "YES" if request.oversubscribe else "NO"
    if partition.oversubscribe.startswith("FORCE"):
        return "YES"
    if exclusive_mode(request, partition) in ("NODE", "TOPO"):
        return "NO"
    if request.oversubscribe:
        return "YES"
    return "OK" if partition.oversubscribe.startswith("YES") else "NO"
