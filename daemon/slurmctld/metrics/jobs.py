"""The gauges of a set of jobs. Each task of an array counts as a job."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from batchyard.daemon.slurmctld.metrics.gauges import MIB, Gauge
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, batches

K = TypeVar("K", bound=Hashable)

_STATES = {
    "cancelled": "CANCELLED",
    "completed": "COMPLETED",
    "completing": "COMPLETING",
    "configuring": "CONFIGURING",
    "deadline": "DEADLINE",
    "failed": "FAILED",
    "node_failed": "NODE_FAIL",
    "outofmemory": "OUT_OF_MEMORY",
    "pending": "PENDING",
    "preempted": "PREEMPTED",
    "running": "RUNNING",
    "suspended": "SUSPENDED",
    "timeout": "TIMEOUT",
}


class Jobs:
    def __init__(self) -> None:
        self.states: dict[str, int] = defaultdict(int)
        self.held = self.finished = self.cpus = self.memory = 0
        self.gpus = self.gpus_wanted = 0.0
        self.nodes: set[str] = set()
        self.sizes: set[tuple[int, int, bool]] = set()  # of the pending: least and most nodes, and whether held

    def add(self, job: Job) -> None:
        count = job.task_count
        self.states[job.shown_state] += count
        if job.state is JobState.PENDING:
            least = minimum_resources(job.spec.request)
            self.sizes.add((least.nodes, max(least.nodes, job.spec.request.max_nodes), bool(job.held)))
            if job.held:
                self.held += count
            elif least.gres:
                self.gpus_wanted += count * float(sum(item.count for item in least.gres if item.name == "gpu"))
        elif job.finished:
            self.finished += count
        else:
            for share in job.placement:
                self.nodes.add(share.node)
                self.cpus += 0 if job.state is JobState.SUSPENDED else share.cpu_count
                self.memory += share.resources.memory
                self.gpus += sum(held.gpus for held in share.gres)


def count_jobs(cluster: ClusterState, groups_of: Callable[[Job], Iterable[K]]) -> Work[dict[K, Jobs]]:
    """A group that no job is in reads as empty."""
    groups: dict[K, Jobs] = defaultdict(Jobs)
    for jobs in batches(cluster.jobs.values()):
        for job in jobs:
            for key in groups_of(job):
                groups[key].add(job)
        yield
    return groups


def _in_state(word: str, state: str) -> Gauge[Jobs]:
    return Gauge(f"slurm_{{}}jobs_{word}", f"Jobs that are {state}", lambda jobs: jobs.states.get(state, 0))


def _largest(word: str, position: int, held_too: bool) -> Gauge[Jobs]:
    return Gauge(
        f"slurm_{{}}jobs_{word}_job_nodes{'' if held_too else '_nohold'}",
        f"The largest {word}imum of nodes among the pending jobs{'' if held_too else ' that are not held'}",
        lambda jobs: max((size[position] for size in jobs.sizes if held_too or not size[2]), default=0),
    )


GAUGES: list[Gauge[Jobs]] = [
    Gauge("slurm_{}jobs", "Jobs in the controller's memory", lambda jobs: sum(jobs.states.values())),
    *(_in_state(*row) for row in _STATES.items()),
    Gauge("slurm_{}jobs_hold", "Pending jobs that are held", lambda jobs: jobs.held),
    Gauge("slurm_{}jobs_finished", "Jobs that have ended, in any way", lambda jobs: jobs.finished),
    Gauge("slurm_{}jobs_cpus_alloc", "CPUs that jobs hold", lambda jobs: jobs.cpus),
    Gauge("slurm_{}jobs_gpus_alloc", "GPUs that jobs hold", lambda jobs: jobs.gpus),
    Gauge("slurm_{}jobs_memory_alloc", "Bytes of memory that jobs hold", lambda jobs: jobs.memory * MIB),
    Gauge("slurm_{}jobs_nodes_alloc", "Nodes on which jobs hold anything", lambda jobs: len(jobs.nodes)),
    Gauge("batchyard_{}jobs_gpus_pending", "GPUs that pending jobs ask for, unless held", lambda j: j.gpus_wanted),
]
SIZE_GAUGES = [_largest(word, at, held_too) for at, word in enumerate(("min", "max")) for held_too in (True, False)]
