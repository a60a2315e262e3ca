"""Works out what a ResourceRequest implies: how many nodes and tasks, and how much of each generic resource (GRES).

Slurm's options overlap. `--gpus=4 --gpus-per-task=2` implies two tasks, and so at most two nodes. A ResolvedRequest has
all such conclusions drawn, once, without a look at any node. The allocator reads nothing else about a job or step.
"""

from collections import Counter
from functools import lru_cache
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from batchyard.conf.records import Amount, Gres, Record
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.conf.values.integers import divide_rounding_up
from batchyard.sched.model.resources import ResourceRequest

ANY_NUMBER = 2**31 - 1  # stands for no maximum

GresKind = tuple[str, str]  # a GRES's name and lower-case type; an empty type matches any

# Each value of --placement is short for these fields of a request.
_PLACEMENT_FIELDS: dict[str, dict[str, object]] = {
    "pack": {"use_min_nodes": True},
    "spread": {"spread": True},
    "strict-pack": {"min_nodes": 1, "max_nodes": 1},
    "strict-spread": {"ntasks_per_node": 1},
}


class AllocationRules(Record, frozen=True):
    """What the configuration adds to a request. A step's rules differ from a job's."""

    by_core: bool = False  # CPUs are handed out in whole cores
    count_memory: bool = False  # memory is consumable
    whole_cpus: bool = False  # the request takes all the CPUs of its nodes
    whole_node: bool = False  # it takes all their GRES too, except those flagged `explicit`
    whole_gres: frozenset[str] = frozenset()  # it takes all that its nodes have of these GRES
    pack: bool = True  # tasks fill one node after another, as a job's do; a step's are spread evenly
    for_step: bool = False  # the resources are those of a job, and not of the cluster
    max_tasks_per_node: int = 512
    enforce_binding: bool = False  # the default for --gres-flags=enforce-binding
    one_task_per_gpu: bool = False  # the default for --gres-flags=one-task-per-sharing
    spanning_shards: bool = False  # a node's shards or MPS may come from several GPUs
    least_loaded_shards: bool = False  # they come from the emptiest GPU, and not from the fullest
    only_shared_gpus: bool = False  # narrows a PlacementOption to the GPUs that are held in fractions already
    max_gpu_memory: int = 0  # narrows a PlacementOption to the GPUs that are no larger
    by_socket: bool = False  # CPUs are handed out in whole sockets
    max_cpus_per_node: int | None = None  # for all the jobs of the partition together
    max_cpus_per_socket: int | None = None  # for all the jobs of the partition together
    max_mem_per_node: int = 0
    max_mem_per_cpu: int = 0  # more memory than this takes more CPUs with it
    max_cotenants: int | None = None  # under OverSubscribe: how many jobs may already be on a CPU that it takes
    min_gpu_share: Amount = 0  # the smallest fraction of a GPU that is handed out

    @property
    def has_cpu_caps(self) -> bool:
        return self.max_cpus_per_node is not None or self.max_cpus_per_socket is not None


class GresRequest(Struct):
    """All that a request says about one kind of GRES. An amount of 0 was not given."""

    name: str
    type: str
    per_job: Amount = 0
    per_node: Amount = 0
    per_socket: Amount = 0
    per_task: Amount = 0

    @property
    def kind(self) -> GresKind:
        return self.name, self.type

    @property
    def unit(self) -> Amount:
        """The smallest amount that is given, if that is less than 1; or else 1."""
        return min(filter(None, (1, self.per_job, self.per_node, self.per_socket, self.per_task)))

    @property
    def fraction_size(self) -> Amount:
        """How much of a GPU is asked for: a fraction, or a number of shards or of MPS shares."""
        if self.name in SHARED_GRES:
            return max(1, self.per_node, self.per_socket, self.per_task)
        return self.unit

    @property
    def fractional(self) -> bool:
        """Whether fractions of devices are asked for, where the GRES is a device."""
        return self.unit < 1 or self.name in SHARED_GRES

    @property
    def divisible(self) -> bool:
        """Whether `per_job` may be divided unequally among the nodes."""
        return bool(self.per_job and not (self.per_node or self.per_socket or self.fractional))


def merge_gres(request: ResourceRequest) -> list[GresRequest]:
    """Gathers the request's four lists of GRES into one GresRequest for each kind."""
    lists = {
        "per_job": request.gres_per_job,
        "per_node": request.gres_per_node,
        "per_socket": request.gres_per_socket,
        "per_task": request.gres_per_task,
    }
    merged: dict[GresKind, GresRequest] = {}
    for field, items in lists.items():
        for item in items:
            if item.count:
                kind = item.name, item.type.lower() or _implied_type(request, items, item.name)
                gres = merged.setdefault(kind, GresRequest(*kind))
                setattr(gres, field, getattr(gres, field) + item.count)
    # Those without a type come last, so that they take the devices that the others leave.
    return sorted(merged.values(), key=lambda gres: not gres.type)


def _implied_type(request: ResourceRequest, items: tuple[Gres, ...], name: str) -> str:
    """The type of an item that gives none: `--gpus=4 --gpus-per-task=a100:1` speaks twice of the same four GPUs."""
    types = {other.type.lower() for other in request.gres if other.name == name and other.type}
    is_alone_in_list = [other.name for other in items].count(name) == 1
    return types.pop() if is_alone_in_list and len(types) == 1 else ""


class ResolvedRequest:
    """A request under a set of rules, with all that it implies."""

    request: ResourceRequest
    rules: AllocationRules
    gres: list[GresRequest]
    tasks: int  # in all; 0 where each node simply gets its `min_tasks_per_node`
    tasks_per_node: int  # the maximum, which --ntasks-per-node gives or the GRES imply; 0 is none
    task_group_size: int  # tasks go to nodes in groups of this size, for --ntasks-per-gpu
    tasks_by_node: Counter[str]  # only for the arbitrary distribution
    min_nodes: int
    max_nodes: int
    target_nodes: int  # how many nodes to aim for
    required: frozenset[str]  # the nodes that it must have
    allowed: frozenset[str]  # if there are any, the only nodes that it may have
    excluded: frozenset[str]
    totals: tuple[Amount, ...]  # what its nodes must supply together: `tasks`, and then `per_job` of each of `gres`
    max_per_node: tuple[Amount, ...]  # a bound on what one node supplies of `totals`; whoever knows the nodes lowers it
    nothing_to_divide: bool  # every node simply takes its minimum
    prefers_binding: bool  # its CPUs should be near its GPUs
    enforces_binding: bool  # its CPUs must be near its GPUs
    one_task_per_gpu: bool  # no two of its tasks have shards of the same GPU
    footprint_tables: dict[int, object]  # the allocator's cache: see FootprintTable.of

    def __init__(self, request: ResourceRequest, rules: AllocationRules) -> None:
        if request.placement:
            request = replace(request, **_PLACEMENT_FIELDS[request.placement])
        self.request = request
        self.rules = rules
        # A constraint such as [a*2&b*1] asks for so many nodes with each feature.
        self.feature_counts = parse_constraint(request.constraint).node_counts if "*" in request.constraint else ()
        self._resolve_gres_flags()
        self._resolve_tasks_and_gres()
        self._resolve_nodes()
        self.totals = (self.tasks, *(gres.per_job for gres in self.gres))
        self.max_per_node = self.totals
        self.nothing_to_divide = self.tasks <= 1 and all(gres.per_job <= gres.unit for gres in self.gres)
        self.footprint_tables = {}

    def _resolve_gres_flags(self) -> None:
        flags = self.request.gres_flags
        self.prefers_binding = "disable-binding" not in flags
        self.enforces_binding = "enforce-binding" in flags or (self.rules.enforce_binding and self.prefers_binding)
        one_task_by_default = self.rules.one_task_per_gpu and "multiple-tasks-per-sharing" not in flags
        self.one_task_per_gpu = "one-task-per-sharing" in flags or one_task_by_default

    def _resolve_tasks_and_gres(self) -> None:
        request = self.request
        self.gres = merge_gres(request)
        self.tasks_by_node = Counter(request.layout)
        self.task_group_size = request.ntasks_per_gpu or 1
        self.tasks = len(request.layout) or request.ntasks or self._tasks_implied_by_gres()
        self.tasks_per_node = request.ntasks_per_node or self._tasks_per_node_implied_by_gres()
        if request.ntasks_per_gpu and not any(gres.name == GPU for gres in self.gres):
            self._add_gpus_for_tasks()
        elif request.ntasks_per_gpu and not request.layout:
            self._count_tasks_by_gpus()

    def _tasks_implied_by_gres(self) -> int:
        return max((int(gres.per_job // gres.per_task) for gres in self.gres if gres.per_task), default=0)

    def _tasks_per_node_implied_by_gres(self) -> int:
        if self.rules.for_step:  # one of its two amounts may be only inherited
            return 0
        quotients = (int(gres.per_node // gres.per_task) for gres in self.gres if gres.per_task)
        return min(filter(None, quotients), default=0)

    def _add_gpus_for_tasks(self) -> None:
        """For --ntasks-per-gpu without GPUs. Without a task count either, each node gets one GPU."""
        tasks_per_gpu = self.request.ntasks_per_gpu
        if self.tasks:
            self.gres.append(GresRequest(GPU, "", per_job=divide_rounding_up(self.tasks, tasks_per_gpu)))
        else:
            self.gres.append(GresRequest(GPU, "", per_node=1))
            self.tasks_per_node = tasks_per_gpu

    def _count_tasks_by_gpus(self) -> None:
        """For --ntasks-per-gpu with GPUs. As in Slurm, that gives the number of tasks even where -n says fewer."""
        request = self.request
        gpus = [gres for gres in self.gres if gres.name == GPU]
        if in_all := sum(gres.per_job for gres in gpus):
            self.tasks = ceil(in_all * request.ntasks_per_gpu)
            return
        self.tasks_per_node = ceil(sum(gres.per_node for gres in gpus) * request.ntasks_per_gpu)
        max_tasks = self.tasks_per_node * (request.max_nodes or ANY_NUMBER)
        if self.tasks <= max_tasks:  # a larger -n is kept, so that the allocator reports it
            self.tasks = 0

    def _resolve_nodes(self) -> None:
        request = self.request
        listed = frozenset(request.layout or request.nodelist)
        if self.tasks_by_node:
            self.min_nodes = self.max_nodes = len(self.tasks_by_node)
        else:
            by_gres = max((int(gres.per_job // gres.per_node) for gres in self.gres if gres.per_node), default=0)
            by_features = sum(count for _, count in self.feature_counts)
            by_tasks = divide_rounding_up(request.ntasks, self.tasks_per_node or 1) if not self.tasks else 0
            self.max_nodes = min(request.max_nodes or by_gres or ANY_NUMBER, self._max_useful_nodes())
            self.min_nodes = min(max(request.min_nodes, by_gres, len(listed), by_features, by_tasks, 1), self.max_nodes)
        wants_many = (request.max_nodes or request.spread) and not request.use_min_nodes
        self.target_nodes = self.max_nodes if wants_many and self.max_nodes < ANY_NUMBER else self.min_nodes
        # A list that is longer than the job needs is a choice among its nodes.
        self.required = listed if len(listed) <= self.max_nodes else frozenset()
        self.allowed = listed - self.required
        self.excluded = frozenset(request.exclude)

    def _max_useful_nodes(self) -> int:
        """Every node needs a group of tasks, and a unit of each GRES."""
        task_groups = divide_rounding_up(self.tasks, self.task_group_size) or ANY_NUMBER
        gres_units = [ceil(gres.per_job / gres.unit) for gres in self.gres if gres.per_job]
        return min([task_groups, *gres_units])

    @property
    def nodes_lower_bound(self) -> int:
        """How many nodes it takes to supply the totals, if each supplies `max_per_node`."""
        pairs = zip(self.totals, self.max_per_node, strict=True)
        return max((ceil(total / per_node) for total, per_node in pairs if per_node), default=1)

    def allows_node(self, name: str) -> bool:
        return name not in self.excluded and (not self.allowed or name in self.allowed)

    @property
    def min_tasks_per_node(self) -> int:
        """The tasks that a node must take, if it takes any."""
        if self.tasks:
            return min(self.task_group_size, self.tasks)
        return self.tasks_per_node or 1

    @property
    def min_cpus_per_node(self) -> int:
        """As in Slurm, each node of a job has CPUs for its maximum of tasks, so that a step can run that many."""
        request = self.request
        if self.rules.for_step or request.overcommit or self.tasks_by_node:
            return request.min_cpus
        without_task_count = self.tasks_per_node or request.ntasks_per_socket
        tasks = min(self.tasks_per_node, self.tasks) if self.tasks else without_task_count
        return max(request.min_cpus, tasks * (request.cpus_per_task or 1))


class MinimumResources(Record, frozen=True):
    """Totals over all the nodes of a job."""

    nodes: int
    tasks: int
    cpus: int
    memory: int
    gres: tuple[Gres, ...]


@lru_cache(maxsize=1024)
def minimum_resources(request: ResourceRequest) -> MinimumResources:
    """The minimum that a request can come to, on any cluster."""
    resolved = ResolvedRequest(request, AllocationRules())
    request = resolved.request
    nodes = resolved.min_nodes
    if resolved.tasks and resolved.tasks_per_node:
        nodes = max(nodes, divide_rounding_up(resolved.tasks, resolved.tasks_per_node))
    tasks = resolved.tasks or nodes * resolved.min_tasks_per_node

    gres = []
    for each in resolved.gres:
        count = max(each.per_job, (each.per_node or each.per_socket) * nodes, each.per_task * tasks)
        gres.append(Gres(each.name, each.type, count))
    gpus = sum(item.count for item in gres if item.name == GPU)

    cpus_for_tasks = (nodes if request.overcommit else tasks) * (request.cpus_per_task or 1)
    cpus = max(cpus_for_tasks, ceil(gpus * request.cpus_per_gpu), nodes * resolved.min_cpus_per_node)
    memory = nodes * (request.mem_per_node or 0)
    memory += cpus * (request.mem_per_cpu or 0)
    memory += ceil(gpus * (request.mem_per_gpu or 0))
    return MinimumResources(nodes, tasks, cpus, memory, tuple(gres))
