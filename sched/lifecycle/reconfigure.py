"""Changes to the cluster's configuration and to its set of nodes, while jobs exist.

Nodes are bits in bitmaps, so the node table is never edited when nodes or their hardware change. A new table is built,
the running jobs are put onto it, and every job is reviewed. A restart of the controller does the same.

A dynamic node is in no conf file: its stored status holds its definition.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from batchyard.conf.files.nodes import MAX_NODES
from batchyard.conf.files.power import EXCLUSION_KEYS
from batchyard.conf.files.value_types import NULL
from batchyard.conf.records import Config, NodeConf
from batchyard.conf.values.topology import check_node_units
from batchyard.sched.lifecycle import job_transitions, step_transitions
from batchyard.sched.model.events import LogEvent, SaveNode
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import NodeTable

_EXCLUSION_KEYS = {key.name: key for key in EXCLUSION_KEYS}


def reconfigure(cluster: ClusterState, config: Config) -> None:
    """The conf must have passed `reconfigure_conflicts.with_running_jobs`."""
    if "keeppowersavesettings" in config.settings.reconfig_flags:
        config = with_suspend_exclusions(config, suspend_exclusions(cluster.config))
    with updating_deadlines(cluster):
        cluster.configure(config)
        _replace_node_table(cluster, config)


def rebuild_node_table(cluster: ClusterState) -> None:
    """For a change in which nodes there are, or in what they have. The partitions stay as scontrol has left them."""
    partitions = tuple(cluster.node_table.partitions.values())
    _replace_node_table(cluster, replace(cluster.config, partitions=partitions))


def _replace_node_table(cluster: ClusterState, config: Config) -> None:
    old_nodes = cluster.node_table.nodes
    statuses = {name: node.status for name, node in old_nodes.items()} | cluster.new_nodes
    cluster.node_table = NodeTable(config, statuses)
    cluster.node_table_stale = False
    cluster.new_nodes = {}
    for node in cluster.node_table.by_index:
        if old_node := old_nodes.get(node.name):
            node.copy_observations(old_node)
            cluster.node_table.reindex(node)
    restore_allocations(cluster)


def restore_allocations(cluster: ClusterState) -> None:
    """Put the running jobs and their steps onto a new node table."""
    for job_id, allocation in cluster.allocations.items():
        job = cluster.jobs[job_id]
        allocation.node_resources = []
        job_transitions.allocate_nodes(cluster, job)
        cluster.timeline.set_end(job.id, cluster.latest_end(job), [])
        for step in list(allocation.steps.values()):
            step_transitions.index_step(cluster, step)
    cluster.review_all()


@contextmanager
def updating_deadlines(cluster: ClusterState) -> Iterator[None]:
    """Wraps a change that may alter OverTimeLimit. slurmstepd enforces time limits itself, so it must be told."""
    before = _over_time_limits(cluster)
    yield
    for job_id, over_time_limit in _over_time_limits(cluster).items():
        if over_time_limit != before[job_id]:
            job = cluster.jobs[job_id]
            cluster.mark_dirty(job)
            step_transitions.send_desired_states(cluster, job)


def _over_time_limits(cluster: ClusterState) -> dict[int, float]:
    node_table = cluster.node_table
    return {job_id: node_table.over_time_limit(cluster.jobs[job_id].partition) for job_id in cluster.allocations}


def new_nodes_reject_reason(cluster: ClusterState, definitions: list[NodeConf]) -> str:
    """Why these dynamic nodes cannot be added. It is empty if they can."""
    taken = {node_set.name for node_set in cluster.config.node_sets}.union(cluster.node_table.nodes, cluster.new_nodes)
    for definition in definitions:
        if definition.name in taken:
            return f"{definition.name} is already the name of a node or node set"
    try:
        check_node_units(cluster.node_table.topology_confs, definitions[0].topology or "")  # they are of one line
    except ValueError as error:
        return str(error)
    max_nodes = min(cluster.settings.max_node_count, MAX_NODES)
    if len(cluster.node_table.nodes) + len(cluster.new_nodes) + len(definitions) > max_nodes:
        return f"the cluster may have {max_nodes} nodes: raise MaxNodeCount"
    return ""


def add_dynamic_node(cluster: ClusterState, definition: NodeConf) -> None:
    """The node table has the node after its next rebuild."""
    status = NodeStatus(definition=definition, creation_time=cluster.now)
    cluster.new_nodes[definition.name] = status
    cluster.effects.append(SaveNode(definition.name, status))
    cluster.effects.append(LogEvent(f"node {definition.name} is created"))


def register_dynamic_node(cluster: ClusterState, definition: NodeConf) -> bool:
    """For `slurmd -Z`. Returns whether the node is accepted.

    The node table is rebuilt at the next Tick, and so only once for all the nodes that start together.
    """
    if definition.name in cluster.new_nodes:
        return True
    if new_nodes_reject_reason(cluster, [definition]):
        return False
    add_dynamic_node(cluster, definition)
    cluster.node_table_stale = True
    return True


def suspend_exclusions(config: Config) -> dict[str, str]:
    """The text of SuspendExcNodes, SuspendExcParts and SuspendExcStates, by key. scontrol can change these."""
    texts = dict.fromkeys(_EXCLUSION_KEYS, "")
    for name, text in config.shown:
        if name in texts and text != NULL:
            texts[name] = text
    return texts


def with_suspend_exclusions(config: Config, texts: dict[str, str]) -> Config:
    """Raises ValueError for a text that slurm.conf would not accept."""
    fields = {}
    for name, text in texts.items():
        key = _EXCLUSION_KEYS[name]
        fields[key.field] = key.type.parse(text)
    shown = tuple((name, texts.get(name, text) or NULL) for name, text in config.shown)
    return replace(config, settings=replace(config.settings, **fields), shown=shown)
