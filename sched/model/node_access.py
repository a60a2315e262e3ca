"""Whether other jobs may use a job's nodes and CPUs, in the words that Slurm shows for that.

A job's partition has a say in both, and is None if it no longer exists.
"""

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.resources import ResourceRequest


def exclusive_mode(request: ResourceRequest, partition: PartitionConf | None) -> str:
    """NODE if the job has its nodes to itself, USER if its owner has, and else NO."""
    of_partition = partition.exclusive if partition else "NO"
    if of_partition == "NODE":
        return of_partition
    return request.exclusive or of_partition


def oversubscribe_mode(request: ResourceRequest, partition: PartitionConf | None) -> str:
    """YES if the job has agreed to share its CPUs or is forced to, OK if its partition would allow it, and else NO."""
    if not partition:
        return "YES" if request.oversubscribe else "NO"
    if partition.oversubscribe.startswith("FORCE"):
        return "YES"
    if exclusive_mode(request, partition) == "NODE":
        return "NO"
    if request.oversubscribe:
        return "YES"
    return "OK" if partition.oversubscribe.startswith("YES") else "NO"
