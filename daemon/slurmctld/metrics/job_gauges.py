"""The gauges of a set of jobs. Each task of an array counts as a job."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Literal, NamedTuple, TypeVar

from batchyard.daemon.slurmctld.metrics.exposition import MIB, Gauge
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, batches

K = TypeVar("K", bound=Hashable)

_STATES = {  # by the suffix of their gauges' names; as in Slurm, a state that no job here takes has a gauge too
    "bootfail": "BOOT_FAIL",
    "cancelled": "CANCELLED",
    "completed": "COMPLETED",
    "completing": "COMPLETING",
    "configuring": "CONFIGURING",
    "deadline": "DEADLINE",
    "expediting": "EXPEDITING",
    "failed": "FAILED",
    "fed_requeued": "REQUEUE_FED",
    "node_failed": "NODE_FAIL",
    "outofmemory": "OUT_OF_MEMORY",
    "pending": "PENDING",
    "powerup_node": "POWER_UP_NODE",
    "preempted": "PREEMPTED",
    "requeued": "REQUEUED",
    "resizing": "RESIZING",
    "revoked": "REVOKED",
    "running": "RUNNING",
    "signaling": "SIGNALING",
    "stageout": "STAGE_OUT",
    "suspended": "SUSPENDED",
    "timeout": "TIMEOUT",
}


class _PendingSize(NamedTuple):
    min_nodes: int
    max_nodes: int
    is_held: bool


class JobTotals:
    def __init__(self) -> None:
        self.by_state: dict[str, int] = defaultdict(int)
        self.held = 0
        self.started = 0
        self.finished = 0
        self.beyond_node_limit = 0  # pending for their partition's MinNodes or MaxNodes
        self.pending_gpus = 0.0  # that the jobs which are not held ask for
        self.pending_sizes: set[tuple[int, int, bool]] = set()  # the fields of _PendingSize, in cheaper tuples
        # What the jobs hold.
        self.cpus = 0
        self.memory = 0  # MiB
        self.gpus = 0.0
        self.nodes: set[str] = set()

    def add(self, job: Job) -> None:
        count = job.task_count
        self.by_state[job.shown_state] += count
        if job.state is JobState.PENDING:
            self._add_pending(job, count)
            return
        if job.placement:
            self.started += count
        if job.finished:
            self.finished += count
        else:
            self._add_allocation(job)

    def _add_pending(self, job: Job, count: int) -> None:
        minimum = minimum_resources(job.spec.request)
        self.pending_sizes.add((minimum.nodes, max(minimum.nodes, job.spec.request.max_nodes), bool(job.held)))
        if job.reason == PendingReason.PARTITION_NODE_LIMIT:
            self.beyond_node_limit += count
        if job.held:
            self.held += count
        elif minimum.gres:
            self.pending_gpus += count * float(sum(gres.count for gres in minimum.gres if gres.name == "gpu"))

    def _add_allocation(self, job: Job) -> None:
        for allocation in job.placement:
            self.nodes.add(allocation.node)
            if job.state is not JobState.SUSPENDED:
                self.cpus += allocation.cpu_count
            self.memory += allocation.resources.memory
            self.gpus += sum(gres.gpus for gres in allocation.gres)


def count_jobs(cluster: ClusterState, groups_of: Callable[[Job], Iterable[K]]) -> Work[dict[K, JobTotals]]:
    """The totals of each group, such as a user or a partition. A group that no job is in reads as empty."""
    groups: dict[K, JobTotals] = defaultdict(JobTotals)
    for jobs in batches(cluster.jobs.values()):
        for job in jobs:
            for key in groups_of(job):
                groups[key].add(job)
        yield
    return groups


def _state_gauge(suffix: str, state: str) -> Gauge[JobTotals]:
    return Gauge(f"slurm_{{}}jobs_{suffix}", f"Jobs that are {state}", lambda jobs: jobs.by_state.get(state, 0))


def _size_gauge(bound: Literal["min", "max"], with_held: bool) -> Gauge[JobTotals]:
    def read(jobs: JobTotals) -> int:
        sizes = [size for size in map(_PendingSize._make, jobs.pending_sizes) if with_held or not size.is_held]
        return max((size.min_nodes if bound == "min" else size.max_nodes for size in sizes), default=0)

    name = f"slurm_{{}}jobs_{bound}_job_nodes"
    help_text = f"The largest {bound}imum of nodes among the pending jobs"
    if with_held:
        return Gauge(name, help_text, read)
    return Gauge(f"{name}_nohold", f"{help_text} that are not held", read)


JOB_GAUGES: list[Gauge[JobTotals]] = [
    Gauge("slurm_{}jobs", "Jobs in the controller's memory", lambda jobs: sum(jobs.by_state.values())),
    *(_state_gauge(suffix, state) for suffix, state in _STATES.items()),
    Gauge("slurm_{}jobs_hold", "Pending jobs that are held", lambda jobs: jobs.held),
    Gauge("slurm_{}jobs_started", "Jobs that have started, also those that have ended", lambda jobs: jobs.started),
    Gauge("slurm_{}jobs_finished", "Jobs that have ended, in any way", lambda jobs: jobs.finished),
    Gauge("slurm_{}jobs_cpus_alloc", "CPUs that jobs hold", lambda jobs: jobs.cpus),
    Gauge("slurm_{}jobs_gpus_alloc", "GPUs that jobs hold", lambda jobs: jobs.gpus),
    Gauge("slurm_{}jobs_memory_alloc", "Bytes of memory that jobs hold", lambda jobs: jobs.memory * MIB),
    Gauge("slurm_{}jobs_nodes_alloc", "Nodes on which jobs hold anything", lambda jobs: len(jobs.nodes)),
    Gauge(
        "batchyard_{}jobs_gpus_pending", "GPUs that pending jobs ask for, unless held", lambda jobs: jobs.pending_gpus
    ),
]
JOB_SIZE_GAUGES: list[Gauge[JobTotals]] = [
    Gauge(
        "slurm_{}jobs_wait_part_node_limit",
        "Pending jobs that are beyond the partition's limits on nodes",
        lambda jobs: jobs.beyond_node_limit,
    ),
    _size_gauge("min", with_held=True),
    _size_gauge("min", with_held=False),
    _size_gauge("max", with_held=True),
    _size_gauge("max", with_held=False),
]
