"""What `top` shows, worked out from the jobs and nodes of one moment."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from msgspec import Struct

from batchyard.client.views.context import ViewContext
from batchyard.client.views.job_view import JobView
from batchyard.client.views.node_states import sinfo_state
from batchyard.conf.records import Device
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.resources import GresAllocation
from batchyard.sched.model.telemetry import GpuUtilization

# `top` has its own words for these states of sinfo, since here it is GPUs that are "idle".
# The feed does not say when a node stops being planned or blocked, so such a node is shown as any idle one.
_STATE_WORDS = {
    "idle": "free",
    "planned": "free",
    "blocked": "free",
    "allocated": "full",
    "mixed": "in use",
}
# The first of these flags that a node has is shown in place of its state, unless it is down.
_FLAG_WORDS = {"POWERING_UP": "powering up", "POWERING_DOWN": "powering down", "NOT_RESPONDING": "not responding"}
_IN_SERVICE_WORDS = {*_STATE_WORDS.values(), "completing", "reserved", "powering up"}
_UNMEASURED = GpuUtilization(0)


class GpuHolder(NamedTuple):
    view: JobView
    fraction: float


class GpuSnapshot(Struct, gc=False):
    device: Device
    utilization: GpuUtilization
    held: float  # the fraction of it that is allocated, also to jobs that PrivateData hides
    holders: list[GpuHolder]  # the jobs that the viewer can see
    outside_user: str = ""  # who uses it from outside the cluster
    idle_for: float | None = None  # set if it is held, and has been idle for long enough to say so


class NodeSnapshot(Struct, gc=False):
    info: NodeInfo
    state: str  # in the words of `top`
    gpus: list[GpuSnapshot]
    jobs: list[JobView]
    idle_gpus: int  # how many are held but idle

    @property
    def in_service(self) -> bool:
        return self.state in _IN_SERVICE_WORDS


class UserSnapshot(Struct, gc=False):
    name: str
    running: int = 0  # jobs
    waiting: int = 0  # jobs, with each task of an array
    cpus: int = 0
    gpus: float = 0
    idle_gpus: float = 0
    wanted_gpus: float = 0  # by the waiting jobs


class _JobOnNode(Struct, gc=False):
    view: JobView
    gres: tuple[GresAllocation, ...]  # what it holds there


class ClusterSnapshot:
    def __init__(self, context: ViewContext, jobs: Iterable[Job], nodes: Iterable[NodeInfo], idle_after: float) -> None:
        self.context = context
        self.only_user: str | None = None
        self._idle_after = idle_after

        self.running: list[JobView] = []  # all that hold nodes, by id
        self.waiting: list[JobView] = []  # by priority, with the held ones last
        self.ended: list[JobView] = []  # the latest first
        self._add_jobs(jobs)

        self.nodes: list[NodeSnapshot] = []
        self.powered_down: list[NodeInfo] = []  # These are not among `nodes`, and are no capacity.
        self._add_nodes(nodes)

        # Capacity is what is held, and what could be handed out now.
        self.cpu_capacity = 0
        self.held_cpus = 0
        self.gpu_capacity = 0.0
        self.held_gpus = 0.0
        self.idle_gpus: list[GpuSnapshot] = []  # those that are held but idle
        self.has_measurements = False  # whether the use of any GPU is known
        for node in self.nodes:
            self._add_to_totals(node)

        self.users = self._sum_by_user()
        nodes_have_gpus = any(node.gpus for node in self.nodes)
        self.has_gpus = nodes_have_gpus or any(user.gpus or user.wanted_gpus for user in self.users)

    @property
    def user_names(self) -> list[str]:
        """Also of the users who have only jobs that have ended."""
        return list(dict.fromkeys([*(user.name for user in self.users), *(view.user for view in self.ended)]))

    def find_job(self, job_id: int) -> JobView | None:
        return next((view for view in chain(self.ended, self.running, self.waiting) if view.job.id == job_id), None)

    def of_user(self, name: str | None) -> "ClusterSnapshot":
        """With only this user's jobs, and the nodes that they run on. The totals stay those of the whole cluster."""
        if name is None:
            return self
        narrowed = copy.copy(self)
        narrowed.running = [view for view in self.running if view.user == name]
        narrowed.waiting = [view for view in self.waiting if view.user == name]
        narrowed.ended = [view for view in self.ended if view.user == name]
        narrowed.nodes = [node for node in self.nodes if any(view.user == name for view in node.jobs)]
        narrowed.users = [user for user in self.users if user.name == name]
        narrowed.only_user = name
        return narrowed

    def _add_jobs(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            view = JobView.of(job, self.context)
            if job.holds_nodes:
                self.running.append(view)
            elif job.finished:
                self.ended.append(view)
            else:
                self.waiting.append(view)
        self.ended.sort(key=lambda view: view.job.end_time, reverse=True)
        self.running.sort(key=lambda view: view.id_order)
        self.waiting.sort(key=lambda view: (not view.job.held, view.job.priority_key), reverse=True)

    def _add_nodes(self, nodes: Iterable[NodeInfo]) -> None:
        jobs_by_node = defaultdict[str, list[_JobOnNode]](list)
        for view in self.running:
            for allocation in view.job.placement:
                jobs_by_node[allocation.node].append(_JobOnNode(view, allocation.gres))
        for info in nodes:
            is_future = "FUTURE" in info.state
            is_off = is_future or "POWERED_DOWN" in info.state
            if info.used_cpus or not is_off:
                jobs = jobs_by_node[info.conf.name]
                gpus = self._gpus_of(info, jobs)
                idle_count = len([gpu for gpu in gpus if gpu.idle_for is not None])
                self.nodes.append(NodeSnapshot(info, _state_word(info), gpus, [job.view for job in jobs], idle_count))
            elif not is_future:
                self.powered_down.append(info)

    def _gpus_of(self, info: NodeInfo, jobs: list[_JobOnNode]) -> list[GpuSnapshot]:
        """Allocations name a GPU by its index, and a node's reports by its position among all the node's devices."""
        held = _fractions_by_gpu(info.used_gres)
        measurements = () if "NOT_RESPONDING" in info.state else info.facts.use  # A silent node's are stale.
        utilizations = {utilization.device: utilization for utilization in measurements}
        gpus = {}
        for position, device in enumerate(info.conf.hardware.devices):
            if device.name == "gpu":
                utilization = utilizations.get(position, _UNMEASURED)
                outside_user = info.status.outside_use.get(position, "")
                gpus[device.index] = GpuSnapshot(device, utilization, held.get(device.index, 0), [], outside_user)
        for job in jobs:
            for index, fraction in _fractions_by_gpu(job.gres).items():
                if index in gpus:
                    gpus[index].holders.append(GpuHolder(job.view, fraction))
        for gpu in gpus.values():
            if gpu.held and gpu.utilization.idle_since:
                # Idleness counts only from when the earliest of its present holders started.
                held_since = min((holder.view.job.start_time for holder in gpu.holders), default=0)
                seconds = self.context.now - max(gpu.utilization.idle_since, held_since)
                if seconds >= self._idle_after:
                    gpu.idle_for = seconds
        return list(gpus.values())

    def _add_to_totals(self, node: NodeSnapshot) -> None:
        in_service = node.in_service
        self.cpu_capacity += node.info.conf.hardware.cpus if in_service else node.info.used_cpus
        self.held_cpus += node.info.used_cpus
        for gpu in node.gpus:
            self.gpu_capacity += 1 if in_service and not gpu.device.fault else gpu.held
            self.held_gpus += gpu.held
            if gpu.utilization is not _UNMEASURED:
                self.has_measurements = True
            if gpu.idle_for is not None:
                self.idle_gpus.append(gpu)

    def _sum_by_user(self) -> list[UserSnapshot]:
        """The users who hold most come first."""
        names = {view.user for view in (*self.running, *self.waiting)}
        users = {name: UserSnapshot(name) for name in names}
        for view in self.running:
            user = users[view.user]
            user.running += 1
            user.gpus += gpu_count(view)
            if view.job.state is not JobState.SUSPENDED:  # A suspended job keeps its GPUs, but not its CPUs.
                user.cpus += view.cpu_count
        for view in self.waiting:
            user = users[view.user]
            tasks = view.job.task_count
            user.waiting += tasks
            user.wanted_gpus += tasks * gpu_count(view)
        for gpu in self.idle_gpus:
            for view, fraction in gpu.holders:
                users[view.user].idle_gpus += fraction
        return sorted(users.values(), key=lambda user: (-user.gpus, -user.cpus, -user.waiting, user.name))


def _state_word(info: NodeInfo) -> str:
    state = sinfo_state(info)
    if state == "inval":
        state = "drained"
    if state != "down":
        for flag, word in _FLAG_WORDS.items():
            if flag in info.state:
                return word
    return _STATE_WORDS.get(state, state)


def _fractions_by_gpu(gres: Iterable[GresAllocation]) -> dict[int, float]:
    """How much is held of each GPU, by its index."""
    held: dict[int, float] = {}
    for item in gres:
        if item.name != "gpu" and item.name not in SHARED_GRES:
            continue
        for index, amount, whole in item.fractions or [(index, 1, 1) for index in item.indexes]:
            if amount:
                held[index] = held.get(index, 0) + float(amount) / whole
    return held


def gpu_count(view: JobView) -> float:
    """How many GPUs the job holds, or else asks for."""
    if view.job.placement:
        return sum(item.gpus for allocation in view.job.placement for item in allocation.gres)
    return sum(float(item.count) for item in view.minimum.gres if item.name == "gpu")


def group_nodes_by_urgency(nodes: list[NodeSnapshot]) -> list[list[NodeSnapshot]]:
    """One group for each row. Unused nodes that are alike share a row, and every other node has its own.

    Rows with idle GPUs come first, then those that are out of service, and then the shared rows.
    """
    groups = defaultdict[object, list[NodeSnapshot]](list)
    for node in nodes:
        info = node.info
        has_notable_gpu = any(gpu.device.fault or gpu.outside_user or gpu.utilization.busy for gpu in node.gpus)
        if info.used_cpus or info.used_gres or has_notable_gpu:
            groups[info.conf.name].append(node)
        else:
            groups[node.state, info.status.reason, info.conf.hardware].append(node)
    return sorted(groups.values(), key=lambda group: (-group[0].idle_gpus, group[0].in_service, len(group) == 1))
