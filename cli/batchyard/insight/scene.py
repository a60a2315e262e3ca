"""What `top` shows, worked out from the jobs and nodes of one moment."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from batchyard.cli.common.query import CommandContext
from batchyard.client.views.job_view import JobView
from batchyard.client.views.node_view import sinfo_state
from batchyard.conf.records import Device
from batchyard.conf.values import hostlist, ranges
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.resources import GresAllocation
from batchyard.sched.model.telemetry import GpuUtilization

_OFF = ("POWERED_DOWN", "FUTURE")
_FLAGS = {"POWERING_UP": "powering up", "POWERING_DOWN": "powering down", "NOT_RESPONDING": "not responding"}
_STATES = {"idle": "free", "allocated": "full", "mixed": "in use"}  # here it is GPUs that are idle
_IN_SERVICE = {*_STATES.values(), "completing", "reserved", "powering up"}
_UNMEASURED = GpuUtilization(0)


class Gpu(Struct, gc=False):
    index: int
    device: Device
    use: GpuUtilization
    held: float  # how much of it, also by jobs that PrivateData hides
    holders: list[tuple[JobView, float]]
    outside: str = ""  # who uses it from outside the cluster
    idle_for: float | None = None  # if it is held, and has been idle for long enough to say so


class Node(Struct, gc=False):
    info: NodeInfo
    state: str
    gpus: list[Gpu]
    jobs: list[JobView]
    idle: int  # of its GPUs

    @property
    def in_service(self) -> bool:
        return self.state in _IN_SERVICE


class User(Struct, gc=False):
    name: str
    running: int = 0
    waiting: int = 0
    cpus: int = 0
    gpus: float = 0
    idle_gpus: float = 0
    wanted_gpus: float = 0


class Scene:
    """Capacity is what is held and what can be handed out now."""

    def __init__(
        self, context: CommandContext, jobs: Iterable[Job], nodes: Iterable[NodeInfo], idle_after: float
    ) -> None:
        self.context, self._idle_after = context, idle_after
        self.waiting: list[JobView] = []
        self.running: list[JobView] = []
        for job in jobs:
            (self.running if job.holds_nodes else self.waiting).append(JobView.of(job, context))
        self.waiting.sort(key=lambda view: (not view.job.held, view.job.priority_key), reverse=True)
        self.running.sort(key=lambda view: view.id_order)

        tenants = defaultdict[str, list[tuple[JobView, tuple[GresAllocation, ...]]]](list)
        for view in self.running:
            for share in view.job.placement:
                tenants[share.node].append((view, share.gres))
        self.nodes: list[Node] = []
        self.powered_down: list[NodeInfo] = []
        for info in nodes:
            if not any(word in info.state for word in _OFF) or info.used_cpus:
                self.nodes.append(self._node(info, tenants[info.conf.name]))
            elif "FUTURE" not in info.state:
                self.powered_down.append(info)

        self.cpus = sum(node.info.conf.hardware.cpus if node.in_service else node.info.used_cpus for node in self.nodes)
        self.held_cpus = sum(node.info.used_cpus for node in self.nodes)
        gpus = [(gpu, node.in_service and not gpu.device.fault) for node in self.nodes for gpu in node.gpus]
        self.gpus = sum(1 if usable else gpu.held for gpu, usable in gpus)
        self.held_gpus = sum(gpu.held for gpu, _ in gpus)
        self.measured = any(gpu.use is not _UNMEASURED for gpu, _ in gpus)
        self.idle = [gpu for gpu, _ in gpus if gpu.idle_for is not None]
        self.users = self._users()
        self.has_gpus = bool(gpus) or any(user.gpus or user.wanted_gpus for user in self.users)

    def _node(self, info: NodeInfo, tenants: list[tuple[JobView, tuple[GresAllocation, ...]]]) -> Node:
        configured, held = info.conf.hardware.devices, _fractions(info.used_gres)
        uses = {} if "NOT_RESPONDING" in info.state else {use.device: use for use in info.facts.use}
        outside = info.status.outside_use
        gpus = {
            each.index: Gpu(
                each.index, each, uses.get(at, _UNMEASURED), held.get(each.index, 0), [], outside.get(at, "")
            )
            for at, each in enumerate(configured)
            if each.name == "gpu"
        }
        for view, holdings in tenants:
            for index, fraction in _fractions(holdings).items():
                if index in gpus:
                    gpus[index].holders.append((view, fraction))
        for gpu in gpus.values():
            if gpu.held and gpu.use.idle_since:
                taken = min((view.job.start_time for view, _ in gpu.holders), default=0)
                seconds = self.context.now - max(gpu.use.idle_since, taken)
                gpu.idle_for = seconds if seconds >= self._idle_after else None
        word = sinfo_state(info)
        flags = (text for flag, text in _FLAGS.items() if flag in info.state and word != "down")
        idle = sum(gpu.idle_for is not None for gpu in gpus.values())
        return Node(
            info, next(flags, _STATES.get(word, word)), list(gpus.values()), [each for each, _ in tenants], idle
        )

    def _users(self) -> list[User]:
        users = {name: User(name) for name in {view.user for view in (*self.running, *self.waiting)}}
        for view in self.running:
            user = users[view.user]
            user.running += 1
            user.cpus += view.cpu_count * (view.job.state is not JobState.SUSPENDED)
            user.gpus += gpu_count(view)
        for view in self.waiting:
            user, tasks = users[view.user], ranges.count(view.job.pending_tasks) or 1
            user.waiting += tasks
            user.wanted_gpus += tasks * gpu_count(view)
        for gpu in self.idle:
            for view, fraction in gpu.holders:
                users[view.user].idle_gpus += fraction
        return sorted(users.values(), key=lambda user: (-user.gpus, -user.cpus, -user.waiting, user.name))


def gpu_count(view: JobView) -> float:
    """That it holds, or else asks for."""
    if view.job.placement:
        return sum(holding.gpus for share in view.job.placement for holding in share.gres)
    return sum(float(item.count) for item in view.minimum.gres if item.name == "gpu")


def by_urgency(nodes: list[Node]) -> Iterator[list[Node]]:
    """First those with idle GPUs, then those out of service. Unused nodes that are alike come together."""
    groups = defaultdict[object, list[Node]](list)
    for node in nodes:
        info = node.info
        notable = (gpu.device.fault or gpu.outside or gpu.use.busy for gpu in node.gpus)
        own = info.used_cpus or info.used_gres or any(notable)
        groups[info.conf.name if own else (node.state, info.status.reason, info.conf.hardware)].append(node)
    yield from sorted(groups.values(), key=lambda group: (-group[0].idle, group[0].in_service, len(group) == 1))


def names(nodes: Iterable[NodeInfo]) -> str:
    return hostlist.compress([info.conf.name for info in nodes])


def _fractions(holdings: Iterable[GresAllocation]) -> dict[int, float]:
    """Of each GPU, by its index."""
    held: dict[int, float] = {}
    for holding in holdings:
        if holding.name == "gpu" or holding.name in SHARED_GRES:
            for index, part, whole in holding.fractions or [(index, 1, 1) for index in holding.indexes]:
                if part:
                    held[index] = held.get(index, 0) + float(part) / whole
    return held
