"""The RPCs that create, update and delete partitions. Their changes last until the conf is next read."""

from msgspec.structs import replace

from batchyard.conf.files.partitions import update_partition
from batchyard.conf.records import PartitionConf
from batchyard.conf.values.topology import find_topology
from batchyard.sched.handlers.nodes import named_nodes
from batchyard.sched.lifecycle import reconfigure
from batchyard.sched.model.accounts import BAD_QOS
from batchyard.sched.model.calls import DeletePartition, UpdatePartition
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.replies import BAD_PARTITION, Done, Refused
from batchyard.sched.model.topology import BAD_TOPOLOGY
from batchyard.sched.state.cluster import ClusterState


def create_or_update_partition(cluster: ClusterState, event: RpcReceived, rpc: UpdatePartition) -> Done:
    cluster.auth.require_administrator(event.caller)
    node_table = cluster.node_table
    exists = rpc.name in node_table.partitions
    if rpc.create and exists:
        raise Refused("Duplicate partition name", f"partition {rpc.name}")
    if not rpc.create and not exists:
        raise Refused(BAD_PARTITION, f"partition {rpc.name}")
    partition = _updated_partition(cluster, rpc)
    _require_known_qos(cluster, partition, node_table.partitions.get(rpc.name))
    try:
        find_topology(node_table.topology_confs, partition.topology)
    except ValueError as error:
        raise Refused(BAD_TOPOLOGY, str(error)) from None
    with reconfigure.updating_deadlines(cluster):
        if partition.default:
            for other in list(node_table.partitions.values()):
                node_table.set_partition(update_partition(other, {"Default": "NO"}, list(node_table.nodes)))
        node_table.set_partition(partition)
    cluster.review_all()
    return Done()


def _updated_partition(cluster: ClusterState, rpc: UpdatePartition) -> PartitionConf:
    settings = cluster.settings
    if rpc.create:
        old = PartitionConf(rpc.name, preempt_mode=settings.preempt_mode, disable_root_jobs=settings.disable_root_jobs)
    else:
        old = cluster.node_table.partitions[rpc.name]
    node_sets = (  # with the dynamic nodes that have joined them
        replace(node_set, nodes=tuple(node.name for node in named_nodes(cluster, (node_set.name,))))
        for node_set in cluster.config.node_sets
    )
    try:
        return update_partition(old, rpc.values, list(cluster.node_table.nodes), node_sets)
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None


def _require_known_qos(cluster: ClusterState, new: PartitionConf, old: PartitionConf | None) -> None:
    """Only the names that are new are checked, and none until sacctmgr has been used."""

    def qos_names(partition: PartitionConf | None) -> set[str]:
        names = (*partition.allow_qos, *partition.deny_qos, partition.qos) if partition else ()
        return {name.lower() for name in names if name}

    unknown = qos_names(new) - qos_names(old) - cluster.assoc_mgr.qos.keys()
    if unknown and cluster.assoc_mgr.in_use:
        raise Refused(BAD_QOS, f"there is no QOS '{min(unknown)}'")


def delete_partition(cluster: ClusterState, event: RpcReceived, rpc: DeletePartition) -> Done:
    cluster.auth.require_administrator(event.caller)
    if rpc.name not in cluster.node_table.partitions:
        raise Refused(BAD_PARTITION, f"there is no partition {rpc.name}")
    for job in cluster.jobs.values():
        if not job.finished and rpc.name in job.spec.partitions:
            raise Refused("Partition is in use", f"by job {job.id}")
    cluster.node_table.delete_partition(rpc.name)
    cluster.review_all()
    return Done()
