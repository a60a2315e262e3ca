"""The binding of a step that has no --cpu-bind."""

from batchyard.conf.values.binding import CPU_BIND_DEFAULTS
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Placement
from batchyard.sched.state.cluster import ClusterState


def default_cpu_bind(cluster: ClusterState, job: Job, placement: Placement) -> str:
    """The CpuBind that all the step's nodes have, or else the partition's, or else what TaskPluginParam says."""
    node_table = cluster.node_table
    of_nodes = {node_table.nodes[allocated.node].conf.cpu_bind for allocated in placement}
    if len(of_nodes) == 1 and all(of_nodes):
        return of_nodes.pop()
    partition = node_table.partitions.get(job.partition)
    if partition and partition.cpu_bind:
        return partition.cpu_bind
    parameters = map(str.lower, cluster.settings.task_plugin_parameters)
    return next((each for each in parameters if each in CPU_BIND_DEFAULTS.values()), "")
