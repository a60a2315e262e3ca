"""Changes to the cluster's nodes and partitions while jobs exist."""

from msgspec.structs import replace

from batchyard.conf.files.lines.partitions import update_partition
from batchyard.conf.records import Config, PartitionConf
from batchyard.sched.autoscale import exclusions
from batchyard.sched.availability import set_status
from batchyard.sched.lifecycle import transitions
from batchyard.sched.lifecycle.steps import running
from batchyard.sched.model.accounts import Level
from batchyard.sched.model.calls import DeletePartition, UpdatePartition
from batchyard.sched.model.events import Called, Note, Registered
from batchyard.sched.model.replies import BAD_NODE, BAD_PARTITION, Done, Refused
from batchyard.sched.model.resources import ones
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node, NodeTable

_KEPT_FROM_OLD_NODE = (
    *("facts", "responding", "resting", "silence", "last_busy"),
    *("strays", "displaced", "locked_gpus", "outside_processes"),
)


def reconfigure(world: ClusterState, config: Config) -> None:
    """The conf must have passed `conflicts.with_running_jobs`."""
    overruns = _overruns(world)
    world.configure(config := exclusions.kept(world.config, config))
    _replace_fleet(world, config)
    _move_deadlines(world, overruns)


def _overruns(world: ClusterState) -> dict[int, float]:
    return {job: world.fleet.overrun(world.jobs[job].partition) for job in world.allocations}


def _move_deadlines(world: ClusterState, before: dict[int, float]) -> None:
    """Supervisors keep time limits themselves, so they must hear of a new OverTimeLimit."""
    for job, overrun in _overruns(world).items():
        if overrun != before[job]:
            world.save(world.jobs[job])
            running.steer_all(world, world.jobs[job])


def rebuild(world: ClusterState) -> None:
    """For a change in what nodes have or are called."""
    _replace_fleet(world, replace(world.config, partitions=tuple(world.fleet.partitions.values())))


def note_devices(world: ClusterState, event: Registered) -> Registered:
    """The fleet is rebuilt at the next tick, so once for all the nodes that start together."""
    node = world.fleet.nodes.get(event.node)
    if node and event.facts.devices != node.status.devices:
        before = {(each.name, each.index): each.fault for each in node.status.devices}
        for each in event.facts.devices:
            if each.fault != before.get((each.name, each.index), ""):
                news = f"is withdrawn: {each.fault}" if each.fault else "is back"
                world.effects.append(Note(f"{each.name} {each.index} of {node.name} {news}"))
        set_status(world, node, replace(node.status, devices=event.facts.devices))
        world.stale = True
    return replace(event, facts=replace(event.facts, devices=()))


def _replace_fleet(world: ClusterState, config: Config) -> None:
    old = world.fleet.nodes
    statuses = {name: node.status for name, node in old.items()} | world.newcomers
    world.fleet, world.stale, world.newcomers = NodeTable(config, statuses), False, {}
    for name in old.keys() & world.fleet.nodes.keys():
        node = world.fleet.nodes[name]
        for field in _KEPT_FROM_OLD_NODE:
            setattr(node, field, getattr(old[name], field))
        world.fleet.refresh(node)
    populate(world)


def populate(world: ClusterState) -> None:
    """Puts the jobs onto a fresh fleet."""
    for job_id, allocation in world.allocations.items():
        job = world.jobs[job_id]
        allocation.pools = []
        transitions.occupy(world, job)
        world.timeline.note(job.id, world.latest_end(job), [])
        for step in list(allocation.steps.values()):
            running.track(world, step)
    world.review_all()


def named_nodes(world: ClusterState, words: tuple[str, ...]) -> list[Node]:
    """In the order of the words, which may name node sets or be ALL."""
    fleet, sets = world.fleet, {each.name for each in world.config.node_sets}
    for word in words:
        if word not in fleet.nodes and word not in sets and word.upper() != "ALL":
            raise Refused(BAD_NODE, f"there is no node {word}")
    return list(dict.fromkeys(fleet.by_index[index] for word in words for index in ones(fleet.named([word]))))


def change_partition(world: ClusterState, event: Called, call: UpdatePartition) -> Done:
    world.require_admin(event.caller, Level.ADMINISTRATOR)
    fleet = world.fleet
    if call.create == (call.name in fleet.partitions):
        raise Refused("Duplicate partition name" if call.create else BAD_PARTITION, f"partition {call.name}")
    settings, overruns = world.settings, _overruns(world)
    new = PartitionConf(call.name, preempt_mode=settings.preempt_mode, disable_root_jobs=settings.disable_root_jobs)
    sets = (
        replace(each, nodes=tuple(node.name for node in named_nodes(world, (each.name,))))
        for each in world.config.node_sets
    )
    try:
        partition = update_partition(fleet.partitions.get(call.name, new), call.values, list(fleet.nodes), sets)
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None
    for other in list(fleet.partitions.values()) if partition.default else ():
        fleet.set_partition(update_partition(other, {"Default": "NO"}, list(fleet.nodes)))
    fleet.set_partition(partition)
    _move_deadlines(world, overruns)
    world.review_all()
    return Done()


def delete_partition(world: ClusterState, event: Called, call: DeletePartition) -> Done:
    world.require_admin(event.caller, Level.ADMINISTRATOR)
    if call.name not in world.fleet.partitions:
        raise Refused(BAD_PARTITION, f"there is no partition {call.name}")
    for job in world.jobs.values():
        if not job.finished and call.name in job.spec.partitions:
            raise Refused("Partition is in use", f"by job {job.id}")
    del world.fleet.partitions[call.name], world.fleet.members[call.name]
    world.review_all()
    return Done()
