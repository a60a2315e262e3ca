"""Those whom a job counts against, and the names under which their use is kept."""

from collections.abc import Iterator

from batchyard.conf.records import PartitionConf, Settings
from batchyard.sched.model.accounts import Association, Qos
from batchyard.sched.model.job import Job
from batchyard.sched.state.cluster import ClusterState

ROOT, USER = "root", "user "  # the second comes before the name of one who has no association


def counter_name(holder: Association | Qos) -> str:
    if isinstance(holder, Qos):
        return f"qos {holder.name}"
    return f"association {holder.id}" if holder.parent else ROOT


def everyone(cluster: ClusterState) -> list[Association | Qos]:
    return [*cluster.assoc_mgr.associations.values(), *cluster.assoc_mgr.qos.values()]


def job_counter_name(job: Job) -> str:
    """Its place in the tree of shares."""
    association = job.spec.association
    return f"association {association}" if association else f"{USER}{job.owner.name or job.owner.uid}"


def lineage(cluster: ClusterState, association: int) -> Iterator[Association]:
    """From this one up to root's."""
    while found := cluster.assoc_mgr.associations.get(association):
        yield found
        association = found.parent


def qos_in_order(cluster: ClusterState, name: str, partition: PartitionConf | None) -> list[Qos]:
    """The limits of the first override those of the second."""
    known = cluster.assoc_mgr.qos
    names = [partition.qos if partition else "", name]
    if name in known and "OverPartQOS" in known[name].flags:
        names.reverse()
    return [known[each] for each in dict.fromkeys(names) if each in known]


def calc_period(settings: Settings) -> int:
    return settings.priority_period or 300
