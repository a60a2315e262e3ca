"""What the core does about how GPUs are really used: by processes outside the cluster, and by jobs with a share.

A GPU that is in use outside the cluster is noted in its node's status. The scheduler then takes it last. A personal
cluster does not own its machine, so there the GPU is withdrawn instead, and jobs wait for it.

A share of a GPU is not enforced by the card. So a job that holds more memory than its share is ended, but only while
another job has a share of the same card.
"""

from msgspec.structs import replace

from batchyard.conf.sizes import format_memory
from batchyard.sched.availability import set_status
from batchyard.sched.fleet import Node
from batchyard.sched.jobs import transitions
from batchyard.sched.model.events import GpuMemory, Note, Tell
from batchyard.sched.model.job import State
from batchyard.sched.model.node import is_personal
from batchyard.sched.model.orders import Say
from batchyard.sched.model.resources import Part
from batchyard.sched.model.step import OUT_OF_MEMORY
from batchyard.sched.world import World

_CONTEXT_MEMORY = 1024  # MiB beyond its share, for the CUDA context, which a framework's own limit does not count


def note_outside_use(world: World, node: Node) -> None:
    before, users = node.status.outside_use, {}
    for use in node.facts.use:
        # A process that may be a job's counts only if it was there while no job had the card.
        suspect = use.device in before or not node.held_devices >> use.device & 1
        if use.outside or (use.unattributed and suspect):
            users[use.device] = use.outside or use.unattributed
    users |= node.locked_gpus
    if users == before:
        return
    for position, device in enumerate(node.conf.hardware.devices):
        if users.get(position) != before.get(position):
            news = f"is in use by {users[position]}" if position in users else "is no longer in use"
            world.effects.append(Note(f"outside the cluster, {device.name} {device.index} of {node.name} {news}"))
    set_status(world, node, replace(node.status, outside_use=users))
    world.stale |= is_personal(world.settings)


def check_share(world: World, node: Node, report: GpuMemory) -> None:
    if report.key not in node.steps:
        return
    node.gpu_memory = {key: held for key, held in node.gpu_memory.items() if key in node.steps}
    node.gpu_memory[report.key] = report.held
    job = world.jobs[report.key.job]
    for part in node.pool.holders[job.id].parts:
        if job.active and (excess := _excess(node, job.id, part)):
            job.failure = excess
            world.effects += [Note(excess, job.id, world.now), Tell(node.name, Say(report.key, excess))]
            transitions.end(world, job, State.OUT_OF_MEMORY, "OutOfMemory", OUT_OF_MEMORY)


def _excess(node: Node, job: int, part: Part) -> str | None:
    """In words, for the job's user."""
    device = node.conf.hardware.devices[part.device]
    allowed = int(device.memory * part.amount / part.whole)
    used = sum(held.get(part.device, 0) for key, held in node.gpu_memory.items() if key.job == job)
    others = (resources for holder, resources in node.pool.holders.items() if holder != job)
    has_other_tenants = any(each.device == part.device for resources in others for each in resources.parts)
    if not (device.memory and has_other_tenants and used > allowed + _CONTEXT_MEMORY):
        return None
    return (
        f"job {job} held {format_memory(used)} of GPU {device.index} on {node.name}, which it shares with another job,"
        f" but its share is {format_memory(allowed)}: ask for a larger one"
    )
