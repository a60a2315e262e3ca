"""What the priorities of jobs are calculated from. policy/priority.py has the formula."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from batchyard.conf.records import Settings
from batchyard.sched.model.tres import Tres
from batchyard.sched.state.limits import GroupKey


def calc_period(settings: Settings) -> int:
    """Return PriorityCalcPeriod, in seconds."""
    return settings.priority_period or 300


class OwnerFactors(NamedTuple):
    """The priority factors that follow from a job's association and QOS."""

    weighted_sum: float
    association: float
    qos: float


class RequestFactors(NamedTuple):
    """The priority factors that follow from a job's request in a partition."""

    weighted_sum: float
    partition: float
    size: float
    tres: Tres


@dataclass(slots=True)
class FactorCache:
    """The factors that do not change with time, and what normalizes them. All hold until the conf changes."""

    max_association_priority: int = 0
    max_qos_priority: int = 0
    max_partition_factor: int = 0
    cluster_tres: Tres = field(default_factory=dict)
    partition_tres: dict[str, Tres] = field(default_factory=dict)
    by_owner: dict[tuple[int, str], OwnerFactors] = field(default_factory=dict)  # by association and QOS
    # By partition, request, time limit and QOS.
    by_request: dict[tuple[object, ...], RequestFactors] = field(default_factory=dict)


class _AccruingJob(NamedTuple):
    groups: frozenset[GroupKey]
    tasks: int


class AccrualCounts:
    """How many pending jobs of each group gain priority with age, for MaxJobsAccrue and the like."""

    def __init__(self) -> None:
        self.by_group: Counter[GroupKey] = Counter()
        self.jobs: dict[int, _AccruingJob] = {}  # by job id

    def add(self, job_id: int, groups: frozenset[GroupKey], tasks: int) -> None:
        self.jobs[job_id] = _AccruingJob(groups, tasks)
        for group in groups:
            self.by_group[group] += tasks

    def discard(self, job_id: int) -> None:
        if job := self.jobs.pop(job_id, None):
            for group in job.groups:
                self.by_group[group] -= job.tasks


class PriorityState:
    def __init__(self) -> None:
        # What the conf and the limits come to.
        self.basic = False  # PriorityType=priority/basic
        self.weighted = False  # some factor has a weight, so priorities have to be calculated
        self.time_dependent = False  # age or fair share counts, so they have to be recalculated periodically
        self.increase_only = False  # PriorityFlags=INCR_ONLY
        self.calculate_running = False  # PriorityFlags=CALCULATE_RUNNING
        self.accrue_always = False  # PriorityFlags=ACCRUE_ALWAYS
        self.accrual_limited = False  # some limit on accrual applies
        self.factors = FactorCache()
        self.accruing = AccrualCounts()  # empty unless `accrual_limited`

        # The last calculation. A job that came since is given the same figures, so that all priorities compare.
        self.calc_time = -inf  # ages are measured up to this time
        self.fairshare_factors: dict[str, float] = {}  # by the name of the usage counter
        self.jobs_to_update: list[int] = []  # that the calculation has yet to reach, with the next one last
        self.wake_time = inf  # when it continues, or when the next one is due; inf while no job needs one

    def recalculate_at(self, time: float) -> None:
        """Discard the last calculation, and have the next one at this time if priorities change at all."""
        self.calc_time = -inf
        self.jobs_to_update = []
        self.wake_time = time if self.time_dependent else inf
