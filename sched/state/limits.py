"""The limits of associations and QOSs, and what the jobs that count against them have now.

Jobs count together in groups: all the jobs of an association or of a QOS, or within a QOS those of one user or account.
Each limit names its group, and each job counts in the group of every limit that is set above it. policy/limits.py
checks a job against these sums, and lifecycle/limit_enforcement.py keeps them up to date.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from batchyard.sched.model.tres import Tres
from batchyard.sched.state.sched_class import SchedClass

# The name of an association's or a QOS's usage counter; or a QOS's name paired with a uid or an account.
GroupKey = Hashable


class GpuId(NamedTuple):
    node: str
    position: int  # among the node's devices


SharedGpus = dict[str, dict[GpuId, float]]  # by TRES name, the fraction that a job has of each GPU that it shares


class LimitKind(Enum):
    """What a limit measures. A limit on the number of jobs or on wall time is one on the TRES `JOB_COUNT`."""

    # Of one job.
    MAX_PER_JOB = auto()  # MaxTRES
    MIN_PER_JOB = auto()  # MinTRES
    MAX_PER_NODE = auto()  # MaxTRESPerNode
    TIME_PER_JOB = auto()  # MaxWall and MaxTRESMins
    # Of the jobs of a group.
    IN_USE = auto()  # what the running jobs hold: GrpTRES, MaxJobs and the like
    TIME_TO_RUN = auto()  # that, times the time that they have left: GrpTRESRunMins and the like
    TIME_USED = auto()  # their past usage, which decays: GrpTRESMins and GrpWall
    SUBMITTED = auto()  # the unfinished jobs: MaxSubmitJobs and the like
    ACCRUING = auto()  # the pending jobs that gain priority with age: MaxJobsAccrue and the like


TIME_LIMIT_KINDS = LimitKind.TIME_PER_JOB, LimitKind.TIME_TO_RUN, LimitKind.TIME_USED


class TresLimit(NamedTuple):
    """One limit of an association or a QOS, on one TRES."""

    kind: LimitKind
    tres: str
    amount: float  # in TRES-seconds for the kinds that measure time
    reason: str  # of a job that waits for it
    counter: str  # the name of the usage counter of the association or QOS that sets it
    group: GroupKey  # whose jobs count together against it
    name: str  # as sacctmgr spells it


@dataclass(frozen=True, slots=True, eq=False)
class EffectiveLimits:
    """The limits that bind the jobs of one user, association and QOS in one partition."""

    on_submit: list[TresLimit]
    on_accrue: list[TresLimit]
    on_start: list[TresLimit]
    groups: frozenset[GroupKey]  # that the jobs count in, which includes those of limits that are overridden
    usage_factor: float  # the QOS's UsageFactor
    safe_usage_factor: float  # the same under UsageFactorSafe, and else 1
    deny_on_limit: bool
    usage_threshold: float  # under EnforceUsageThreshold, the lowest fair-share factor that may start; else 0


class JobUsage(NamedTuple):
    """What one job adds to each of its groups."""

    groups: frozenset[GroupKey] = frozenset()
    submitted: int = 0  # an array's pending tasks count one each
    # The rest is empty unless the job holds nodes.
    tres: Tres = {}  # a GPU that the job shares counts as a whole one
    nodes: tuple[str, ...] = ()
    shared_gpus: SharedGpus = {}
    usage_factor: float = 1
    end_time: float = 0  # while the job runs, when it reaches its time limit
    suspended_time_left: float = 0  # while the job is suspended, the seconds until its time limit

    def time_to_run(self, now: float) -> float:
        """Return the seconds that the job has left, times its UsageFactor."""
        seconds = max(0, self.end_time - now) if self.end_time else self.suspended_time_left
        return self.usage_factor * seconds


NO_USAGE = JobUsage()


class GroupUsage:
    """The sums over the jobs of one group. A node or a GPU that several of them share counts once."""

    def __init__(self) -> None:
        self.submitted = 0
        self.tres: Tres = defaultdict(float)
        self.nodes: Counter[str] = Counter()  # the number of jobs on each
        self.shared_gpus: dict[str, dict[GpuId, list[JobUsage]]] = {}  # by TRES name, the jobs on each shared GPU
        # Apart from shared GPUs, the TRES-seconds to run fall in a straight line, so time passes at no cost per job.
        self._origin = 0.0  # a recent time, which keeps the numbers small and therefore exact
        self._to_run_at_origin: Tres = defaultdict(float)
        self._burn_rates: Tres = defaultdict(float)

    def add(self, job: JobUsage) -> None:
        self._change(job, +1)

    def remove(self, job: JobUsage) -> None:
        self._change(job, -1)

    def in_use(self, tres_name: str) -> float:
        return len(self.nodes) if tres_name == "node" else self.tres.get(tres_name, 0)

    def time_to_run(self, tres_name: str, now: float) -> float:
        """Return the TRES-seconds that the jobs will use if they all run to their time limits."""
        burnt = self._burn_rates.get(tres_name, 0) * (now - self._origin)
        unshared = max(0, self._to_run_at_origin.get(tres_name, 0) - burnt)
        return unshared + sum(self.gpu_time_to_run(tres_name, gpu, now) for gpu in self.shared_gpus.get(tres_name, ()))

    def gpu_time_to_run(self, tres_name: str, gpu: GpuId, now: float) -> float:
        """A shared GPU is held until the last of the group's jobs on it ends."""
        jobs = self.shared_gpus.get(tres_name, {}).get(gpu, ())
        return max((job.time_to_run(now) for job in jobs), default=0)

    def _change(self, job: JobUsage, sign: int) -> None:
        self.submitted += sign * job.submitted
        if not job.nodes:
            return
        self._origin = self._origin or job.end_time
        seconds_at_origin = job.end_time - self._origin if job.end_time else job.suspended_time_left
        for name, count in job.tres.items():
            if name in job.shared_gpus:
                count -= len(job.shared_gpus[name])
                self._change_shared_gpus(name, job, sign)
            self.tres[name] += sign * count
            self._to_run_at_origin[name] += sign * count * job.usage_factor * seconds_at_origin
            if job.end_time:
                self._burn_rates[name] += sign * count * job.usage_factor
        for node in job.nodes:
            self.nodes[node] += sign
            if not self.nodes[node]:
                del self.nodes[node]
        if not self.nodes:  # no job is left, so drop the rounding errors
            self._origin = 0
            self.tres.clear()
            self.shared_gpus.clear()
            self._to_run_at_origin.clear()
            self._burn_rates.clear()

    def _change_shared_gpus(self, tres_name: str, job: JobUsage, sign: int) -> None:
        jobs_by_gpu = self.shared_gpus.setdefault(tres_name, {})
        gpus_before = len(jobs_by_gpu)
        for gpu in job.shared_gpus[tres_name]:
            if sign > 0:
                jobs_by_gpu.setdefault(gpu, []).append(job)
            else:
                jobs_by_gpu[gpu].remove(job)
                if not jobs_by_gpu[gpu]:
                    del jobs_by_gpu[gpu]
        self.tres[tres_name] += len(jobs_by_gpu) - gpus_before


@dataclass(slots=True)
class LimitCache:
    """What holds until the conf, the nodes or the accounts change."""

    # By uid, association, account, QOS and partition.
    effective_limits: dict[tuple[object, ...], EffectiveLimits] = field(default_factory=dict)
    min_tres: dict[SchedClass, Tres] = field(default_factory=dict)


class LimitState:
    def __init__(self) -> None:
        self.active = False  # some limit is set; until then nothing is counted
        self.groups: dict[GroupKey, GroupUsage] = defaultdict(GroupUsage)
        self.jobs: dict[int, JobUsage] = {}  # by job id, what each has added to `groups`
        self.ending_limits: dict[int, list[TresLimit]] = {}  # by running job, the limits on time that may end it
        self.timed_waits: set[Hashable] = set()  # what blocked jobs wait on, where time alone may end the wait
        self.gpu_waiters: dict[str, set[GroupUsage]] = {}  # by node, the blocked groups that share a GPU there
        self.wake_time = inf  # when the timed waits end, and the running jobs are next checked
        self.cache = LimitCache()
