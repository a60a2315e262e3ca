"""A request with everything that it implies worked out."""

from collections import Counter
from functools import lru_cache
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from batchyard.conf.records import Amount, Gres, Record
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.model.resources import ResourceRequest

GPU = "gpu"
ANY_NUMBER = 2**31 - 1
PLACEMENTS: dict[str, dict[str, object]] = {
    "pack": {"use_min_nodes": True},
    "spread": {"spread": True},
    "strict-pack": {"min_nodes": 1, "max_nodes": 1},
    "strict-spread": {"ntasks_per_node": 1},
}


class AllocationRules(Record, frozen=True):
    """What the cluster and the kind of holder add to a request."""

    by_core: bool = False
    count_memory: bool = False
    whole_cpus: bool = False
    whole_node: bool = False  # all generic resources too, but for the explicit ones
    whole_gres: frozenset[str] = frozenset()
    pack: bool = True  # fill nodes with tasks in turn, as jobs do; steps deal them out evenly
    max_tasks_per_node: int = 512
    enforce_binding: bool = False  # these two are the defaults of --gres-flags
    one_task_per_gpu: bool = False
    spanning_shards: bool = False  # a node's shards or MPS may come from several GPUs
    least_loaded_shards: bool = False
    only_shared_gpus: bool = False  # these two narrow the choice of devices, for an attempt at the best ones
    max_gpu_memory: int = 0
    by_socket: bool = False
    max_cpus_per_node: int | None = None  # these two are for all the jobs of a partition together
    max_cpus_per_socket: int | None = None
    max_mem_per_node: int = 0  # on a node
    max_mem_per_cpu: int = 0  # more memory takes more CPUs with it
    max_cotenants: int | None = None  # where CPUs are shared: how many jobs may be on them now
    min_gpu_share: Amount = 0  # the smallest part of a GPU that is handed out

    @property
    def has_cpu_caps(self) -> bool:
        return self.max_cpus_per_node is not None or self.max_cpus_per_socket is not None


class GresRequest(Struct):
    """All that a request says about one kind of generic resource."""

    name: str
    type: str
    per_job: Amount = 0
    per_node: Amount = 0
    per_socket: Amount = 0
    per_task: Amount = 0

    @property
    def kind(self) -> tuple[str, str]:
        return self.name, self.type

    @property
    def unit(self) -> Amount:
        """The smallest amount that it names, if that is less than one; or else 1."""
        return min(filter(None, (1, self.per_job, self.per_node, self.per_socket, self.per_task)))

    @property
    def fraction_size(self) -> Amount:
        """The part of a GPU that it asks for: a fraction, or so many shards or MPS shares."""
        return max(1, self.per_node, self.per_socket, self.per_task) if self.name in SHARED_GRES else self.unit

    @property
    def fractional(self) -> bool:
        """Whether it wants parts, where the resource is a device."""
        return self.unit < 1 or self.name in SHARED_GRES

    @property
    def flexible(self) -> bool:
        """Whether the nodes may take unequal parts of it."""
        return bool(self.per_job and not (self.per_node or self.per_socket or self.fractional))


def _needs(request: ResourceRequest) -> list[GresRequest]:
    lists = {
        "per_job": request.gres_per_job,
        "per_node": request.gres_per_node,
        "per_socket": request.gres_per_socket,
        "per_task": request.gres_per_task,
    }
    needs: dict[tuple[str, str], GresRequest] = {}
    for field, items in lists.items():
        for item in filter(lambda item: item.count, items):
            # `--gpus=4 --gpus-per-task=a100:1` speaks twice of the same four GPUs.
            types = {other.type.lower() for other in request.gres if other.name == item.name and other.type}
            alone = sum(other.name == item.name for other in items) == 1
            kind = item.name, item.type.lower() or (types.pop() if alone and len(types) == 1 else "")
            need = needs.setdefault(kind, GresRequest(*kind))
            setattr(need, field, getattr(need, field) + item.count)
    return sorted(needs.values(), key=lambda need: not need.type)  # so that "any type" takes what is left


class ResolvedRequest:
    """`tasks` is 0 where each node simply gets its least number. `wanted` is how many nodes to aim for."""

    def __init__(self, request: ResourceRequest, rules: AllocationRules) -> None:
        if request.placement:
            request = replace(request, **PLACEMENTS[request.placement])
        self.request, self.rules = request, rules
        flags = request.gres_flags
        self.near_cpus = "disable-binding" not in flags
        self.only_near_cpus = "enforce-binding" in flags or (rules.enforce_binding and self.near_cpus)
        self.one_task_per_gpu = "one-task-per-sharing" in flags or (
            rules.one_task_per_gpu and "multiple-tasks-per-sharing" not in flags
        )
        self.quotas = parse_constraint(request.constraint).node_counts if "*" in request.constraint else ()
        self.gres = _needs(request)
        self.layout = Counter(request.layout)
        self.granule = request.ntasks_per_gpu or 1  # tasks go to nodes in groups of this size
        self.tasks = len(request.layout) or request.ntasks or self._implied_tasks()
        if request.ntasks_per_gpu and not any(need.name == GPU for need in self.gres):
            self.gres.append(GresRequest(GPU, "", per_job=-(-max(self.tasks, 1) // self.granule)))
        listed = frozenset(request.layout or request.nodelist)
        fixed = max((int(need.per_job // need.per_node) for need in self.gres if need.per_node), default=0)
        pieces = (ceil(need.per_job / need.unit) for need in self.gres if need.per_job)
        most = min([-(-self.tasks // self.granule) or ANY_NUMBER, *pieces])
        least = max(request.min_nodes, fixed, len(listed), sum(count for _, count in self.quotas), 1)
        self.max_nodes = len(self.layout) or min(request.max_nodes or fixed or ANY_NUMBER, most)
        self.min_nodes = len(self.layout) or min(least, self.max_nodes)
        greedy = (request.max_nodes or request.spread) and not request.use_min_nodes
        self.target_nodes = self.max_nodes if greedy and self.max_nodes < ANY_NUMBER else self.min_nodes
        # A list longer than the job needs is a choice among its nodes.
        self.required = listed if len(listed) <= self.max_nodes else frozenset()
        self.allowed = listed - self.required
        self.excluded = frozenset(request.exclude)
        self.totals: tuple[Amount, ...] = (self.tasks, *(need.per_job for need in self.gres))
        # Whether every node simply takes its least, so that there is nothing to divide.
        self.rigid = self.tasks <= 1 and all(need.per_job <= need.unit for need in self.gres)
        self.price_lists: dict[int, object] = {}
        self.max_per_node = self.totals  # that any node could take of it; whoever knows the nodes may lower it

    @property
    def least_nodes(self) -> int:
        shares = zip(self.totals, self.max_per_node, strict=True)
        return max((ceil(need / most) for need, most in shares if most), default=1)

    def _implied_tasks(self) -> int:
        gpus = sum(need.per_job for need in self.gres if need.name == GPU)
        by_task = max((int(need.per_job // need.per_task) for need in self.gres if need.per_task), default=0)
        return by_task or ceil(gpus * self.request.ntasks_per_gpu)

    def admits(self, node: str) -> bool:
        return node not in self.excluded and (not self.allowed or node in self.allowed)

    def least_tasks(self, sockets: int) -> int:
        request = self.request
        if self.tasks:
            return min(self.granule, self.tasks)
        gpus = sum(need.per_node for need in self.gres if need.name == GPU)
        by_socket = request.ntasks_per_socket * (request.sockets_per_node or sockets)
        return request.ntasks_per_node or ceil(gpus * request.ntasks_per_gpu) or by_socket or self.granule


class MinimumResources(Record, frozen=True):
    nodes: int
    tasks: int
    cpus: int
    memory: int
    gres: tuple[Gres, ...]


@lru_cache(maxsize=1024)
def minimum_resources(request: ResourceRequest) -> MinimumResources:
    """The least that a request can come to, on any cluster."""
    demand = ResolvedRequest(request, AllocationRules())
    nodes, request = demand.min_nodes, demand.request
    if demand.tasks and request.ntasks_per_node:
        nodes = max(nodes, -(-demand.tasks // request.ntasks_per_node))
    tasks = demand.tasks or nodes * demand.least_tasks(1)
    gres = tuple(
        Gres(need.name, need.type, max(need.per_job, (need.per_node or need.per_socket) * nodes, need.per_task * tasks))
        for need in demand.gres
    )
    gpus = sum(item.count for item in gres if item.name == GPU)
    by_task = (nodes if request.overcommit else tasks) * (request.cpus_per_task or 1)
    cpus = max(by_task, ceil(gpus * request.cpus_per_gpu), nodes * request.min_cpus)
    memory = nodes * (request.mem_per_node or 0) + cpus * (request.mem_per_cpu or 0)
    memory += ceil(gpus * (request.mem_per_gpu or 0))
    return MinimumResources(nodes, tasks, cpus, memory, gres)
