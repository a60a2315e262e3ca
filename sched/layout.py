"""Changes to the cluster's nodes and partitions while jobs exist."""

from msgspec.structs import replace

from batchyard.conf.files.partitions import update_partition
from batchyard.conf.labels import parse_labels
from batchyard.conf.records import Config, PartitionConf
from batchyard.sched import nodes
from batchyard.sched.availability import set_status
from batchyard.sched.fleet import Fleet
from batchyard.sched.jobs import transitions
from batchyard.sched.model.accounts import Level
from batchyard.sched.model.calls import DeletePartition, UpdateNodes, UpdatePartition
from batchyard.sched.model.events import Called, Note, Registered
from batchyard.sched.model.job import Exit, State
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import BAD_NODE, BAD_PARTITION, Done, Refused
from batchyard.sched.model.step import Result
from batchyard.sched.steps import running
from batchyard.sched.steps.ending import step_ended
from batchyard.sched.world import World

_STATES = {
    "DOWN": {"down": True},
    "DRAIN": {"drain": True},
    "FAIL": {"fail": True},
    "IDLE": {"down": False, "drain": False, "fail": False},
    "RESUME": {"down": False, "drain": False, "fail": False},
    "UNDRAIN": {"drain": False},
}


def reconfigure(world: World, config: Config) -> None:
    overruns = _overruns(world)
    world.configure(config)
    _replace_fleet(world, config)
    _move_deadlines(world, overruns)


def _overruns(world: World) -> dict[int, float]:
    return {job: world.fleet.overrun(world.jobs[job].partition) for job in world.allocations}


def _move_deadlines(world: World, before: dict[int, float]) -> None:
    """Supervisors keep time limits themselves, so they must hear of a new OverTimeLimit."""
    for job, overrun in _overruns(world).items():
        if overrun != before[job]:
            world.save(world.jobs[job])
            running.steer_all(world, world.jobs[job])


def rebuild(world: World) -> None:
    """For a change in what nodes have or are called."""
    _replace_fleet(world, replace(world.config, partitions=tuple(world.fleet.partitions.values())))


def note_devices(world: World, event: Registered) -> Registered:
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


def _replace_fleet(world: World, config: Config) -> None:
    old = world.fleet.nodes
    world.fleet, world.stale = Fleet(config, {name: node.status for name, node in old.items()}), False
    for name in old.keys() & world.fleet.nodes.keys():
        node = world.fleet.nodes[name]
        for field in ("facts", "responding", "silence", "last_busy", "strays"):
            setattr(node, field, getattr(old[name], field))
        world.fleet.refresh(node)
    populate(world)


def populate(world: World) -> None:
    """Puts the jobs onto a fresh fleet. Those on a node that no longer exists fail."""
    for job_id, allocation in world.allocations.items():
        job = world.jobs[job_id]
        allocation.pools = []
        transitions.occupy(world, job)
        world.timeline.note(job.id, world.latest_end(job), [])
        for step in list(allocation.steps.values()):
            running.track(world, step)
        if missing := set(job.nodes) - world.fleet.nodes.keys():
            job.failed_node = min(missing)
            transitions.fail_or_requeue(world, job, State.NODE_FAIL, "NodeDown")
            for step in list(allocation.steps.values()):
                for name in missing.intersection(step.unfinished) - {CONTROLLER}:
                    step_ended(world, name, Result(step.key, Exit(1), lost=True, failure=f"{name} was removed"))
    world.review_all()


def update_nodes(world: World, event: Called, call: UpdateNodes) -> Done:
    world.require_admin(event.caller, Level.ADMINISTRATOR)
    for name in call.names:
        if name not in world.fleet.nodes:
            raise Refused(BAD_NODE, f"there is no node {name}")
    if call.state is not None and call.state not in _STATES:
        raise Refused("Invalid node state specified", f"use one of {', '.join(_STATES)}")
    flags = _STATES.get(call.state or "", {})
    if any(flags.values()) and not call.reason:
        raise Refused("You must specify a reason when DOWNING or DRAINING a node. Request denied")
    fields = {
        name: value for name in ("comment", "extra", "features", "weight") if (value := getattr(call, name)) is not None
    }
    if call.labels is not None:
        try:
            fields["labels"] = parse_labels(call.labels)
        except ValueError as error:
            raise Refused("Invalid argument", str(error)) from None
    for name in call.names:
        node = world.fleet.nodes[name]
        set_status(world, node, replace(node.status, **flags, **fields), call.reason, event.caller.uid)
        if call.state == "DOWN":
            nodes.evacuate(world, node)
        elif call.state:
            node.silence = 0
    if fields.keys() & {"features", "weight", "labels"}:
        rebuild(world)
    return Done()


def change_partition(world: World, event: Called, call: UpdatePartition) -> Done:
    world.require_admin(event.caller, Level.ADMINISTRATOR)
    fleet = world.fleet
    if call.create == (call.name in fleet.partitions):
        raise Refused("Duplicate partition name" if call.create else BAD_PARTITION, f"partition {call.name}")
    settings, overruns = world.settings, _overruns(world)
    new = PartitionConf(call.name, preempt_mode=settings.preempt_mode, disable_root_jobs=settings.disable_root_jobs)
    try:
        partition = update_partition(fleet.partitions.get(call.name, new), call.values, list(fleet.nodes))
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None
    for other in list(fleet.partitions.values()) if partition.default else ():
        fleet.set_partition(update_partition(other, {"Default": "NO"}, list(fleet.nodes)))
    fleet.set_partition(partition)
    _move_deadlines(world, overruns)
    world.review_all()
    return Done()


def delete_partition(world: World, event: Called, call: DeletePartition) -> Done:
    world.require_admin(event.caller, Level.ADMINISTRATOR)
    if call.name not in world.fleet.partitions:
        raise Refused(BAD_PARTITION, f"there is no partition {call.name}")
    for job in world.jobs.values():
        if not job.finished and call.name in job.spec.partitions:
            raise Refused("Partition is in use", f"by job {job.id}")
    del world.fleet.partitions[call.name], world.fleet.members[call.name]
    world.review_all()
    return Done()
