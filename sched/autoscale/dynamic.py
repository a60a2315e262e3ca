"""Nodes that are in no conf file, which their stored status defines; and FUTURE nodes that a machine claims."""

from msgspec.structs import replace

from batchyard.conf.files.keys import Pair
from batchyard.conf.files.lines.nodes import MOST_NODES, define_nodes
from batchyard.conf.records import NodeConf
from batchyard.sched import layout
from batchyard.sched.availability import set_status
from batchyard.sched.model.elastic import Claimed, ClaimFutureNode, CreateNodes, DeleteNodes
from batchyard.sched.model.events import LogEvent, RpcReceived, SaveNode
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.replies import BAD_NODE, Done, Refused
from batchyard.sched.state.cluster import ClusterState


def objection(cluster: ClusterState, definitions: list[NodeConf]) -> str:
    """Why these cannot be added, if they cannot."""
    taken = {each.name for each in cluster.config.node_sets}.union(cluster.node_table.nodes, cluster.new_nodes)
    if known := [each.name for each in definitions if each.name in taken]:
        return f"{known[0]} is already the name of a node or node set"
    most = min(cluster.settings.max_node_count, MOST_NODES)
    if len(cluster.node_table.nodes) + len(cluster.new_nodes) + len(definitions) > most:
        return f"the cluster may have {most} nodes: raise MaxNodeCount"
    return ""


def create(cluster: ClusterState, event: RpcReceived, call: CreateNodes) -> Done:
    cluster.auth.require_administrator(event.caller)
    try:
        definitions = define_nodes((Pair(*pair) for pair in call.line), cluster.settings.node_port)
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None
    if definitions[0].state not in ("CLOUD", "FUTURE"):
        raise Refused("Invalid node state specified", "a node is created with State=CLOUD or State=FUTURE")
    if problem := objection(cluster, definitions):
        raise Refused("Invalid node name specified", problem)
    for definition in definitions:
        _add(cluster, definition)
    layout.rebuild(cluster)
    return Done()


def enrol(cluster: ClusterState, definition: NodeConf) -> bool:
    """For `slurmd -Z`. The fleet is rebuilt at the next tick, so once for all the nodes that start together."""
    if definition.name not in cluster.new_nodes and not objection(cluster, [definition]):
        _add(cluster, definition)
        cluster.node_table_stale = True
    return definition.name in cluster.new_nodes


def _add(cluster: ClusterState, definition: NodeConf) -> None:
    cluster.new_nodes[definition.name] = status = NodeStatus(definition=definition)
    cluster.effects += [SaveNode(definition.name, status), LogEvent(f"node {definition.name} is created")]


def claim(cluster: ClusterState, event: RpcReceived, call: ClaimFutureNode) -> Claimed:
    """A host whose daemon was restarted gets its own node back."""
    cluster.auth.require_administrator(event.caller)
    alike = [
        node
        for node in cluster.node_table.by_index
        if node.conf.hardware.layout == call.layout and call.feature in ("", *node.conf.hardware.features)
    ]
    for node in alike:
        status = node.status
        if status.claimed and status.hostname == call.hostname and status.incarnation and not node.responding:
            return Claimed(node.name)
    if not (future := [node for node in alike if node.future]):
        wanted = "Sockets={} CoresPerSocket={} ThreadsPerCore={}".format(*call.layout)
        raise Refused(BAD_NODE, f"no FUTURE node has {wanted}" + f" Feature={call.feature}" * bool(call.feature))
    node, host = future[0], call.hostname
    node.responding, node.missed_heartbeats = False, 0
    set_status(
        cluster, node, replace(node.status, future=False, claimed=True, hostname=host, address=host, incarnation="")
    )
    cluster.effects.append(LogEvent(f"node {node.name} is claimed by {host}"))
    return Claimed(node.name)


def delete(cluster: ClusterState, event: RpcReceived, call: DeleteNodes) -> Done:
    cluster.auth.require_administrator(event.caller)
    doomed = layout.named_nodes(cluster, call.names)
    for node in doomed:
        if not node.dynamic:
            raise Refused(BAD_NODE, f"{node.name} is not a dynamic node: take it out of slurm.conf")
        if node.job_uids:
            raise Refused("Requested nodes are busy", f"job {min(node.job_uids)} is on {node.name}")
        if held := [name for name, each in cluster.reservations.by_name.items() if each.nodes & node.bit]:
            raise Refused("Requested nodes are busy", f"{node.name} is in the reservation {held[0]}")
    for node in doomed:
        node.status = replace(node.status, definition=None)
        cluster.effects += [SaveNode(node.name, NodeStatus()), LogEvent(f"node {node.name} is deleted")]
    layout.rebuild(cluster)
    return Done()
