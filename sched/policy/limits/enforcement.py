"""Keeps count of what limited holders have, and ends the jobs of those that have used up their time."""

from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache
from math import inf

from batchyard.conf.records import Gres, PartitionConf
from batchyard.conf.values import ranges
from batchyard.sched.lifecycle import job_transitions
from batchyard.sched.model.events import LogEvent, StoredState
from batchyard.sched.model.job import Identity, Job, JobSpec, JobState
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.tres import JOB_COUNT, Tres
from batchyard.sched.policy import admission
from batchyard.sched.policy.base import Policy
from batchyard.sched.policy.fairshare import holders, tres
from batchyard.sched.policy.limits import gpus, intake
from batchyard.sched.policy.limits.claims import TresRequest, violates_alone, violates_with_others
from batchyard.sched.policy.limits.rules import EffectiveLimits, LimitKind, TresLimit
from batchyard.sched.policy.limits.tally import GroupUsage, JobUsage
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import Blocked
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import FOREVER

CLOCK = "limits"  # the cause of a wait that only time can end
_SUBMITTED = frozenset({JobState.PENDING, JobState.RUNNING, JobState.SUSPENDED, JobState.REQUEUED})


class LimitState(Policy):
    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        self.active = False  # some limit is set
        self.least = lru_cache(maxsize=20_000)(self._least)
        self.tallies: dict[Hashable, GroupUsage] = defaultdict(GroupUsage)
        self.stakes: dict[int, tuple[frozenset[Hashable], JobUsage]] = {}
        self._terms: dict[tuple[object, ...], EffectiveLimits] = {}
        self._quotas: dict[int, list[TresLimit]] = {}  # that may end each running job
        self._timed: set[Hashable] = set()  # causes of waits, for the next tick
        self._sharing: dict[str, set[GroupUsage]] = {}  # by node, the waiting holders that share a GPU there

    def terms(self, spec: JobSpec, uid: int, partition: PartitionConf | None) -> EffectiveLimits:
        key = uid, spec.association, spec.account, spec.qos, partition and partition.name
        return self._terms.get(key) or self._terms.setdefault(key, EffectiveLimits(self.cluster, spec, uid, partition))

    def claim(self, terms: EffectiveLimits, spec: JobSpec, sched_class: SchedClass) -> TresRequest:
        seconds = admission.time_limit(spec, self.cluster.node_table.partitions[sched_class.partition])
        return TresRequest(terms, self.least(sched_class), seconds or FOREVER, sched_class=sched_class)

    def placed(
        self, claim: TresRequest, partition: str, placement: Placement, licenses: tuple[Gres, ...] = ()
    ) -> TresRequest:
        """The claim, with the very resources that the job would get."""
        cluster, conf = self.cluster, self.cluster.node_table.partitions[partition]

        def counted(shares: Placement, granted: tuple[Gres, ...] = ()) -> Tres:
            return gpus.rounded_up(tres.held(cluster, conf, shares, granted), gpus.shared_gpus(cluster, shares))

        by_node = any(rule.measure is LimitKind.NODE_SIZE for rule in claim.terms.running)
        nodes = {share.node: counted((share,)) if by_node else {} for share in placement}
        shared = gpus.shared_gpus(cluster, placement)
        return TresRequest(claim.terms, counted(placement, licenses), claim.seconds, nodes, shared)

    def own_gpus(self, job: Job, sched_class: SchedClass, placement: Placement) -> dict[str, int]:
        """Where a placement touches more GPUs than a limit allows: by node, the GPUs to try instead.

        They are those that the limit's holder shares already, and the whole ones of the placement.
        """
        if not self.active or not any(share.resources.fractions for share in placement):
            return {}
        cluster = self.cluster
        terms = self.terms(job.spec, job.owner.uid, cluster.node_table.partitions[sched_class.partition])
        claim = self.placed(self.claim(terms, job.spec, sched_class), sched_class.partition, placement)
        rules = [rule for rule in terms.running if rule.tres in claim.shared]
        broken = [rule for rule in rules if violates_with_others(cluster, rule, claim, self.tallies[rule.holder])]
        choices = [set(self.tallies[rule.holder].shared.get(rule.tres, ())) for rule in broken]
        if not choices or not (allowed := set.intersection(*choices)):
            return {}
        devices = {share.node: int(share.resources.devices) for share in placement if share.resources.devices}
        for gpu in allowed:
            devices[gpu.node] = devices.get(gpu.node, 0) | 1 << gpu.position
        return devices

    def _least(self, sched_class: SchedClass) -> Tres:
        return gpus.least_rounded_up(self.cluster, sched_class, tres.least(self.cluster, sched_class))

    def wait(self, reason: str, cause: Hashable, timed: bool = True) -> Blocked:
        if isinstance(cause, GroupUsage) and cause.shared:
            # Anyone's job may end and leave room on the holder's GPUs, and so may a plan or a reservation.
            timed = True
            for gpu in cause.shared[gpus.ANY_TYPE]:
                self._sharing.setdefault(gpu.node, set()).add(cause)
        if timed:
            self._timed.add(cause)
            self.wake_time = min(self.wake_time, self.cluster.now + holders.calc_period(self.cluster.settings))
        return Blocked(reason, cause)

    def on_reconfigure(self) -> None:
        """The tallies stay until `review` has counted each job again, so the limits on submission never lapse."""
        cluster, directory = self.cluster, self.cluster.assoc_mgr
        self.least.cache_clear()
        for kept in (self._terms, self._quotas, self._timed, self._sharing):
            kept.clear()
        self.active = any(qos.limits or qos.usage_threshold for qos in directory.qos.values()) or (
            "limits" in cluster.settings.enforce and any(each.limits for each in directory.associations.values())
        )
        if not self.active:
            self.tallies.clear()
            self.stakes.clear()

    def review_job(self, job: Job) -> None:
        if not self.active:
            return
        untimed = job.state is JobState.PENDING and job.spec.time_limit is None
        if untimed and (spec := intake.fitted(self.cluster, job.spec, job.owner.uid)) is not job.spec:
            job.spec = spec
            self.cluster.mark_dirty(job)
        keys, stake = self.stakes.pop(job.id, (frozenset(), JobUsage(0)))
        for key in keys:
            self.tallies[key].add(stake, -1)
        self._count(job)

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        if self.active:
            spec = intake.fitted(self.cluster, spec, owner.uid)
            tasks = job.task_count if job else ranges.count(spec.array) or 1
            intake.check(
                self.cluster, spec, owner.uid, tasks, self.stakes[job.id][0] if job and job.id in self.stakes else ()
            )
        return spec

    def pending_reason(self, job: Job, partition: PartitionConf) -> str:
        if not self.active or not (terms := self.terms(job.spec, job.owner.uid, partition)).running:
            return ""
        claim = self.claim(terms, job.spec, tres.sched_class_in(self.cluster, job.spec, partition))
        return next((rule.reason for rule in terms.running if violates_alone(self.cluster, rule, claim)), "")

    def on_job_changed(self, job: Job) -> None:
        if self.active:
            self._count(job)
            if self._sharing and job.state is not JobState.RUNNING:
                for share in job.placement:
                    self.cluster.queue.unblock(self._sharing.pop(share.node, ()))

    def on_clock_shift(self, seconds: float) -> None:
        for job in list(self.stakes):
            self._count(self.cluster.jobs[job])
        self.wake_time = self.cluster.now

    def tick(self) -> None:
        cluster = self.cluster
        cluster.queue.unblock(self._timed)
        self._timed, self.wake_time = set(), inf
        for job, rules in [(cluster.jobs[job], rules) for job, rules in self._quotas.items()]:
            if spent := next((rule for rule in rules if self._time_left(job, rule) <= 0), None):
                cluster.effects.append(LogEvent(f"has used up {spent.reason}", job.id, cluster.now))
                job_transitions.end_at_time_limit(cluster, job)
        for job_id in self._quotas:
            self._watch(cluster.jobs[job_id])

    def _count(self, job: Job) -> None:
        cluster, partitions = self.cluster, self.cluster.node_table.partitions
        names = [job.partition] if job.partition else job.spec.partitions
        terms = [self.terms(job.spec, job.owner.uid, partitions.get(name)) for name in names]
        keys = terms[0].holders if len(terms) == 1 else frozenset().union(*(each.holders for each in terms))
        old_keys, old = self.stakes.pop(job.id, (frozenset(), JobUsage(0)))
        new = self._stake(job, terms[0], old) if keys else JobUsage(0)
        if new.submitted or new.nodes:
            self.stakes[job.id] = keys, new
        if (keys, new) == (old_keys, old):
            return
        for key in old_keys:
            self.tallies[key].add(old, -1)
        for key in keys:
            self.tallies[key].add(new, 1)
        if old.nodes and (not new.nodes or new.end < old.end):
            freed = [self.tallies[key] for key in old_keys]
            cluster.queue.unblock([each for each in freed if not new.nodes or each in self._timed])
        self._quotas.pop(job.id, None)
        if new.end and "safe" not in cluster.settings.enforce:
            rules = [rule for rule in terms[0].running if _ends_jobs(rule) and new.tres.get(rule.tres)]
            if rules and new.usage_factor:
                self._quotas[job.id] = rules
                self._watch(job)

    def _stake(self, job: Job, terms: EffectiveLimits, old: JobUsage) -> JobUsage:
        submitted = job.task_count * (job.state in _SUBMITTED)
        if not job.holds_nodes:
            return JobUsage(submitted)
        cluster = self.cluster
        held, shared = old.tres, old.shared
        if not held:
            shared = gpus.shared_gpus(cluster, job.placement)
            held = tres.held(cluster, cluster.node_table.partitions.get(job.partition), job.placement, job.licenses)
            held = gpus.rounded_up(held, shared)
        held["billing"] = held["billing"] if job.billing is None else job.billing
        end = job.time_limit_end or job.start_time + FOREVER
        paused = end - job.suspend_time if job.state is JobState.SUSPENDED else 0
        nodes = old.nodes or tuple(job.nodes)
        return JobUsage(
            submitted, held, nodes, terms.usage_factor, end * (job.state is JobState.RUNNING), paused, shared
        )

    def _watch(self, job: Job) -> None:
        left = min(self._time_left(job, rule) for rule in self._quotas[job.id])
        self.wake_time = min(self.wake_time, self.cluster.now + max(1, left))

    def _time_left(self, job: Job, rule: TresLimit) -> float:
        """In seconds, at today's rate and without decay."""
        now, stake = self.cluster.now, self.stakes[job.id][1]
        if rule.measure is LimitKind.TIME:
            left = rule.amount / (stake.tres[rule.tres] * stake.usage_factor) - job.elapsed(now)
            return left if now + left < stake.end else inf
        meter = self.cluster.usage.meter(rule.meter)
        return (rule.amount - meter.used(rule.tres, now)) / (meter.rate_of_use(rule.tres) or 1e-9)


def _ends_jobs(rule: TresLimit) -> bool:
    return rule.measure is LimitKind.TIME_USED or (rule.measure is LimitKind.TIME and rule.tres != JOB_COUNT)
