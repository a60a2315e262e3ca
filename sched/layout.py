"""Changes to the cluster's nodes and partitions while jobs exist."""

from msgspec.structs import replace

from batchyard.conf.files.lines.partitions import update_partition
from batchyard.conf.records import Config, PartitionConf
from batchyard.sched.autoscale import exclusions
from batchyard.sched.availability import set_status
from batchyard.sched.lifecycle import job_transitions, step_transitions
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.calls import DeletePartition, UpdatePartition
from batchyard.sched.model.events import LogEvent, NodeRegistered, RpcReceived
from batchyard.sched.model.replies import BAD_NODE, BAD_PARTITION, Done, Refused
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node, NodeTable

_KEPT_FROM_OLD_NODE = (
    *("facts", "responding", "in_backoff", "missed_heartbeats", "last_busy"),
    *("orphan_steps", "displaced_jobs", "locked_gpus", "outside_processes"),
)


def reconfigure(cluster: ClusterState, config: Config) -> None:
    """The conf must have passed `conflicts.with_running_jobs`."""
    overruns = _overruns(cluster)
    cluster.configure(config := exclusions.kept(cluster.config, config))
    _replace_fleet(cluster, config)
    _move_deadlines(cluster, overruns)


def _overruns(cluster: ClusterState) -> dict[int, float]:
    return {job: cluster.node_table.over_time_limit(cluster.jobs[job].partition) for job in cluster.allocations}


def _move_deadlines(cluster: ClusterState, before: dict[int, float]) -> None:
    """Supervisors keep time limits themselves, so they must hear of a new OverTimeLimit."""
    for job, overrun in _overruns(cluster).items():
        if overrun != before[job]:
            cluster.mark_dirty(cluster.jobs[job])
            step_transitions.send_desired_states(cluster, cluster.jobs[job])


def rebuild(cluster: ClusterState) -> None:
    """For a change in what nodes have or are called."""
    _replace_fleet(cluster, replace(cluster.config, partitions=tuple(cluster.node_table.partitions.values())))


def note_devices(cluster: ClusterState, event: NodeRegistered) -> NodeRegistered:
    """The fleet is rebuilt at the next tick, so once for all the nodes that start together."""
    node = cluster.node_table.nodes.get(event.node)
    if node and event.facts.devices != node.status.devices:
        before = {(each.name, each.index): each.fault for each in node.status.devices}
        for each in event.facts.devices:
            if each.fault != before.get((each.name, each.index), ""):
                news = f"is withdrawn: {each.fault}" if each.fault else "is back"
                cluster.effects.append(LogEvent(f"{each.name} {each.index} of {node.name} {news}"))
        set_status(cluster, node, replace(node.status, devices=event.facts.devices))
        cluster.node_table_stale = True
    return replace(event, facts=replace(event.facts, devices=()))


def _replace_fleet(cluster: ClusterState, config: Config) -> None:
    old = cluster.node_table.nodes
    statuses = {name: node.status for name, node in old.items()} | cluster.new_nodes
    cluster.node_table, cluster.node_table_stale, cluster.new_nodes = NodeTable(config, statuses), False, {}
    for name in old.keys() & cluster.node_table.nodes.keys():
        node = cluster.node_table.nodes[name]
        for field in _KEPT_FROM_OLD_NODE:
            setattr(node, field, getattr(old[name], field))
        cluster.node_table.reindex(node)
    populate(cluster)


def populate(cluster: ClusterState) -> None:
    """Puts the jobs onto a fresh fleet."""
    for job_id, allocation in cluster.allocations.items():
        job = cluster.jobs[job_id]
        allocation.node_resources = []
        job_transitions.allocate_nodes(cluster, job)
        cluster.timeline.set_end(job.id, cluster.latest_end(job), [])
        for step in list(allocation.steps.values()):
            step_transitions.index_step(cluster, step)
    cluster.review_all()


def named_nodes(cluster: ClusterState, words: tuple[str, ...]) -> list[Node]:
    """In the order of the words, which may name node sets or be ALL."""
    node_table, sets = cluster.node_table, {each.name for each in cluster.config.node_sets}
    for word in words:
        if word not in node_table.nodes and word not in sets and word.upper() != "ALL":
            raise Refused(BAD_NODE, f"there is no node {word}")
    return list(
        dict.fromkeys(
            node_table.by_index[index] for word in words for index in set_bits(node_table.resolve_names([word]))
        )
    )


def change_partition(cluster: ClusterState, event: RpcReceived, call: UpdatePartition) -> Done:
    cluster.auth.require_administrator(event.caller)
    node_table = cluster.node_table
    if call.create == (call.name in node_table.partitions):
        raise Refused("Duplicate partition name" if call.create else BAD_PARTITION, f"partition {call.name}")
    settings, overruns = cluster.settings, _overruns(cluster)
    new = PartitionConf(call.name, preempt_mode=settings.preempt_mode, disable_root_jobs=settings.disable_root_jobs)
    sets = (
        replace(each, nodes=tuple(node.name for node in named_nodes(cluster, (each.name,))))
        for each in cluster.config.node_sets
    )
    try:
        partition = update_partition(
            node_table.partitions.get(call.name, new), call.values, list(node_table.nodes), sets
        )
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None
    for other in list(node_table.partitions.values()) if partition.default else ():
        node_table.set_partition(update_partition(other, {"Default": "NO"}, list(node_table.nodes)))
    node_table.set_partition(partition)
    _move_deadlines(cluster, overruns)
    cluster.review_all()
    return Done()


def delete_partition(cluster: ClusterState, event: RpcReceived, call: DeletePartition) -> Done:
    cluster.auth.require_administrator(event.caller)
    if call.name not in cluster.node_table.partitions:
        raise Refused(BAD_PARTITION, f"there is no partition {call.name}")
    for job in cluster.jobs.values():
        if not job.finished and call.name in job.spec.partitions:
            raise Refused("Partition is in use", f"by job {job.id}")
    del cluster.node_table.partitions[call.name], cluster.node_table.partition_nodes[call.name]
    cluster.review_all()
    return Done()
