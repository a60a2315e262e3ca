"""A node's administrative state."""

from msgspec.structs import replace

from batchyard.sched.fleet import Node
from batchyard.sched.model.events import Note, SaveNode
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.world import World


def set_status(world: World, node: Node, status: NodeStatus, reason: str | None = None, uid: int = 0) -> None:
    if not (status.down or status.drain or status.fail):
        status = replace(status, reason="", reason_uid=0, reason_time=0)
    elif reason is not None:
        status = replace(status, reason=reason, reason_uid=uid, reason_time=world.now)
        world.effects.append(Note(f"node {node.name} is out of service: {reason}"))
    if status != node.status:
        node.status = status
        world.effects.append(SaveNode(node.name, status))
    world.fleet.refresh(node)
