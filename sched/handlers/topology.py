"""The RPC behind `scontrol show topology` and `scontrol show topoconf`."""

from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.model.topology import ListTopologies, TopologyList
from batchyard.sched.state.cluster import ClusterState


def list_topologies(cluster: ClusterState, event: RpcReceived, _rpc: ListTopologies) -> TopologyList:
    if cluster.auth.hides("nodes", event.caller):
        raise Refused(ACCESS_DENIED, "PrivateData hides the nodes")
    return TopologyList(cluster.node_table.topology_confs)
