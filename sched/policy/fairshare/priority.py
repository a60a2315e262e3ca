"""Jobs' priorities."""

from math import inf

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.events import RpcReceived, StoredState
from batchyard.sched.model.fairshare import (
    MAX_PRIORITY,
    ListPriorityFactors,
    ListShares,
    PriorityFactorList,
    PriorityFactors,
)
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.policy.base import Handlers, Policy
from batchyard.sched.policy.fairshare import holders, report, tree
from batchyard.sched.policy.fairshare.accrual import Accrual
from batchyard.sched.policy.fairshare.factors import Scales
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import SortKey

_TURNS = 2**40  # more than any job id
_JOBS_PER_TICK = 2000


class PriorityState(Policy):
    """Age and fair share are those of the last calculation, also for a job that came since, so that all compare."""

    _accrual: Accrual

    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        self._ready = self._basic = self._weighted = self._changing = self._rising = self._running_too = False
        self._as_of, self._shares = -inf, dict[str, float]()
        self._sweep: list[int] = []  # the jobs that this calculation has yet to reach, the next one last

    def handlers(self) -> Handlers:
        return {
            ListShares: lambda event, _: report.shares(self.cluster, event.caller),
            ListPriorityFactors: self._list_factors,
        }

    def on_reconfigure(self) -> None:
        cluster, settings = self.cluster, self.cluster.settings
        self._accrual = Accrual(cluster, self._accrual if self._ready else None)
        self._ready, self._basic = True, settings.priority_type == "priority/basic"
        self._scales = Scales(cluster)
        fixed = settings.weight_association, settings.weight_size, settings.weight_partition, settings.weight_qos
        self._changing = not self._basic and any(
            (settings.weight_age, settings.weight_fairshare, self._accrual.limited)
        )
        self._weighted = self._changing or (not self._basic and any((*fixed, settings.weight_tres)))
        self._rising = "incr_only" in settings.priority_flags
        self._running_too = "calculate_running" in settings.priority_flags
        self._as_of, self._sweep, self.wake_time = -inf, [], inf

    def review_job(self, job: Job) -> None:
        if job.state is JobState.PENDING:  # one that is not queued will not be asked about
            self._work_out(job)

    def of(self, job: Job, partition: PartitionConf) -> int:
        """A number that orders jobs as their priorities and then their turns do."""
        behind = self._work_out(job).get(partition.name, 0)
        level, turn = job.priority_key
        return (level - behind) * _TURNS + turn

    def fair_share(self, job: Job) -> float:
        if self.cluster.now - self._as_of > holders.calc_period(self.cluster.settings) and self.wake_time == inf:
            self._take_stock()
        if (factor := self._shares.get(name := holders.job_counter_name(job))) is None:
            if not job.spec.association:
                self.cluster.usage.meter(name)  # which gives a newcomer a place in the next tree
            factor = self._shares[name] = 1
        return factor

    def hurry(self) -> None:
        self._as_of, self._sweep, self.wake_time = -inf, [], self.cluster.now if self._changing else inf

    def on_job_changed(self, job: Job) -> None:
        if job.state is JobState.PENDING:
            queued = (
                job.multifactor_priority and not job.held and (job.array_id or job.id) in self.cluster.queue.classes_of
            )
            if self._ready and not queued:  # or `of` follows, or it is a task on its way to a start
                self._work_out(job)
        elif self._changing and job.id in self._accrual.places:
            self._accrual.release(job)

    def on_clock_shift(self, seconds: float) -> None:
        self.hurry()

    def tick(self) -> None:
        cluster, queue = self.cluster, self.cluster.queue
        if not self._sweep:
            self._take_stock()
            self._sweep = list(reversed(cluster.jobs))
        for _ in range(min(_JOBS_PER_TICK, len(self._sweep))):
            if not (job := cluster.jobs.get(self._sweep.pop())) or not self._is_ranked(job):
                continue
            behind = self._work_out(job)
            level, turn = job.priority_key
            for job_class in queue.classes_of.get(job.id, ()):
                old, new = (
                    job_class.members[job.id],
                    -((level - behind.get(job_class.sched_class.partition, 0)) * _TURNS + turn),
                )
                if new != old[1]:
                    job_class.add(SortKey(old[0], new, job.id))
                    job_class.refile()
                    queue.changed = True
            if cluster.time_slice.spent:
                break
        if not self._sweep:
            busy = any(map(self._is_ranked, reversed(cluster.jobs.values())))
            self.wake_time = self._as_of + holders.calc_period(cluster.settings) if busy else inf

    def _is_ranked(self, job: Job) -> bool:
        return job.state is JobState.PENDING or (self._running_too and job.active)

    def _take_stock(self) -> None:
        self._as_of = self.cluster.now
        self._shares = {branch.name: branch.factor for branch, _ in tree.grow(self.cluster).walk()}

    def _work_out(self, job: Job) -> dict[str, int]:
        """Sets its priority to the highest among its partitions, and says how far behind that it is in each."""
        spec, cluster = job.spec, self.cluster
        if not self._weighted:
            job.multifactor_priority = 0 if self._basic else spec.site_factor - spec.nice or 1
            return {}
        points = spec.site_factor - spec.nice + self._scales.of_owner(spec).points
        if self._changing:
            points += self.fair_share(job) * cluster.settings.weight_fairshare
            points += self._age(job) * cluster.settings.weight_age
            if self.wake_time == inf:
                self.wake_time = self._as_of + holders.calc_period(cluster.settings)
        levels = {
            each.name: min(MAX_PRIORITY, int(points + self._scales.of_shape(spec, each).points + 1e-6))
            for each in self._partitions(job)
        }
        best = max(levels.values(), default=1)
        if not self._rising or not job.multifactor_priority or best > job.multifactor_priority:
            job.multifactor_priority = best or 1
            if self._rising and cluster.jobs.get(job.id) is job:
                cluster.mark_dirty(job)
        return {} if len(levels) < 2 or spec.priority else {name: best - level for name, level in levels.items()}

    def _partitions(self, job: Job) -> list[PartitionConf]:
        known = self.cluster.node_table.partitions
        return [known[name] for name in ([job.partition] if job.partition else job.spec.partitions) if name in known]

    def _age(self, job: Job) -> float:
        since, most = self._accrual.since(job), self.cluster.settings.priority_max_age
        return min(1, max(0, self._as_of - since) / (most or 1e-9)) if since else 0

    def _list_factors(self, event: RpcReceived, call: ListPriorityFactors) -> PriorityFactorList:
        cluster, hidden = self.cluster, self.cluster.auth.hides("jobs", event.caller)
        jobs = (job for job in map(cluster.jobs.get, call.jobs) if job and self._is_ranked(job) and not job.held)
        shown = (job for job in jobs if job.eligible_time and (not hidden or job.owner.uid == event.caller.uid))
        return PriorityFactorList([self._factors(job, each) for job in shown for each in self._partitions(job)])

    def _factors(self, job: Job, partition: PartitionConf) -> PriorityFactors:
        if job.spec.priority or not self._weighted:
            return PriorityFactors(job.id, partition.name, job.priority)
        job = replace(job, state=JobState.RUNNING)  # a pending job might begin to accrue, and a query changes nothing
        behind = self._work_out(job).get(partition.name, 0)
        owner, sched_class = self._scales.of_owner(job.spec), self._scales.of_shape(job.spec, partition)
        age, share = (self._age(job), self.fair_share(job)) if self._changing else (0, 0)
        factors = age, owner.association, share, sched_class.size, sched_class.partition, owner.qos, sched_class.tres
        return PriorityFactors(job.id, partition.name, max(1, job.priority_key[0] - behind), *factors)
