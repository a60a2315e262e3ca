"""The associations and QOS of this cluster, indexed."""

from batchyard.sched.model.accounts import Association, Qos
from batchyard.sched.model.events import Snapshot
from batchyard.sched.policy.base import Policy
from batchyard.sched.world import World


class Directory(Policy):
    """After every change it calls `World.review_all`, and so every policy's `configure`."""

    def __init__(self, world: World, stored: Snapshot) -> None:
        super().__init__(world, stored)
        self.associations: dict[int, Association] = {}  # of this cluster, by id; JobSpec.association is one, or 0
        self.qos: dict[str, Qos] = {}  # by name; JobSpec.qos may be one
