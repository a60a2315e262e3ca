"""Keeps count of what limited holders have, and ends the jobs of those that have used up their time."""

from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache, partial
from math import inf

from batchyard.conf import ranges
from batchyard.conf.records import PartitionConf
from batchyard.sched.jobs import transitions
from batchyard.sched.jobs.admitting import admission
from batchyard.sched.model.events import Note, Snapshot
from batchyard.sched.model.job import Identity, Job, JobSpec, State
from batchyard.sched.model.shares import JOBS
from batchyard.sched.policy.base import Policy
from batchyard.sched.policy.limiting import intake
from batchyard.sched.policy.limiting.claims import Claim, breaks_alone
from batchyard.sched.policy.limiting.rules import Measure, Rule, Terms
from batchyard.sched.policy.limiting.tally import Stake, Tally
from batchyard.sched.policy.shares import holders, tres
from batchyard.sched.scheduling.queue import Wait
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.scheduling.timeline import FOREVER
from batchyard.sched.world import World

CLOCK = "limits"  # the cause of a wait that only time can end
_SUBMITTED = frozenset({State.PENDING, State.RUNNING, State.SUSPENDED, State.REQUEUED})


class Enforcement(Policy):
    def __init__(self, world: World, stored: Snapshot) -> None:
        super().__init__(world, stored)
        self.active = False  # some limit is set
        self.least = lru_cache(maxsize=20_000)(partial(tres.least, world))
        self.tallies: dict[Hashable, Tally] = defaultdict(Tally)
        self.stakes: dict[int, tuple[frozenset[Hashable], Stake]] = {}
        self._terms: dict[tuple[object, ...], Terms] = {}
        self._quotas: dict[int, list[Rule]] = {}  # that may end each running job
        self._timed: set[Hashable] = set()  # causes of waits, for the next tick

    def terms(self, spec: JobSpec, uid: int, partition: PartitionConf | None) -> Terms:
        key = uid, spec.association, spec.account, spec.qos, partition and partition.name
        return self._terms.get(key) or self._terms.setdefault(key, Terms(self.world, spec, uid, partition))

    def claim(self, terms: Terms, spec: JobSpec, shape: Shape) -> Claim:
        seconds = admission.time_limit(spec, self.world.fleet.partitions[shape.partition])
        return Claim(terms, self.least(shape), seconds or FOREVER)

    def wait(self, reason: str, cause: Hashable, timed: bool = True) -> Wait:
        if timed:
            self._timed.add(cause)
            self.wake_time = min(self.wake_time, self.world.now + holders.calc_period(self.world.settings))
        return Wait(reason, cause)

    def configure(self) -> None:
        world, directory = self.world, self.world.directory
        self.least.cache_clear()
        for kept in (self.tallies, self.stakes, self._terms, self._quotas, self._timed):
            kept.clear()
        self.active = any(qos.limits or qos.usage_threshold for qos in directory.qos.values()) or (
            "limits" in world.settings.enforce and any(each.limits for each in directory.associations.values())
        )
        for job in world.jobs.values() if self.active else ():
            untimed = job.state is State.PENDING and job.spec.time_limit is None
            if untimed and (spec := intake.fitted(world, job.spec, job.owner.uid)) is not job.spec:
                job.spec = spec
                world.save(job)
            self._count(job)

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        if self.active:
            spec = intake.fitted(self.world, spec, owner.uid)
            tasks = job.task_count if job else ranges.count(spec.array) or 1
            intake.check(
                self.world, spec, owner.uid, tasks, self.stakes[job.id][0] if job and job.id in self.stakes else ()
            )
        return spec

    def hindrance(self, job: Job, partition: PartitionConf) -> str:
        if not self.active or not (terms := self.terms(job.spec, job.owner.uid, partition)).running:
            return ""
        claim = self.claim(terms, job.spec, tres.shape_in(self.world, job.spec, partition))
        return next((rule.reason for rule in terms.running if breaks_alone(self.world, rule, claim)), "")

    def note(self, job: Job) -> None:
        if self.active:
            self._count(job)
            if job.array_id and job.state is not State.RUNNING and (head := self.world.jobs.get(job.array_id)):
                self._count(head)  # which it may have just been split from

    def shift(self, seconds: float) -> None:
        for job in list(self.stakes):
            self._count(self.world.jobs[job])
        self.wake_time = self.world.now

    def tick(self) -> None:
        world = self.world
        world.queue.unpark(self._timed)
        self._timed, self.wake_time = set(), inf
        for job, rules in [(world.jobs[job], rules) for job, rules in self._quotas.items()]:
            if spent := next((rule for rule in rules if self._time_left(job, rule) <= 0), None):
                world.effects.append(Note(f"has used up {spent.reason}", job.id, world.now))
                transitions.end(world, job, State.TIMEOUT, "TimeLimit")
        for job_id in self._quotas:
            self._watch(world.jobs[job_id])

    def _count(self, job: Job) -> None:
        world, partitions = self.world, self.world.fleet.partitions
        names = [job.partition] if job.partition else job.spec.partitions
        terms = [self.terms(job.spec, job.owner.uid, partitions.get(name)) for name in names]
        keys = terms[0].holders if len(terms) == 1 else frozenset().union(*(each.holders for each in terms))
        old_keys, old = self.stakes.pop(job.id, (frozenset(), Stake(0)))
        new = self._stake(job, terms[0], old) if keys else Stake(0)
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
            world.queue.unpark([each for each in freed if not new.nodes or each in self._timed])
        self._quotas.pop(job.id, None)
        if new.end and "safe" not in world.settings.enforce:
            rules = [rule for rule in terms[0].running if _ends_jobs(rule) and new.tres.get(rule.tres)]
            if rules and new.usage_factor:
                self._quotas[job.id] = rules
                self._watch(job)

    def _stake(self, job: Job, terms: Terms, old: Stake) -> Stake:
        submitted = job.task_count * (job.state in _SUBMITTED)
        if not job.holds_nodes:
            return Stake(submitted)
        world = self.world
        held = old.tres or tres.held(world, world.fleet.partitions.get(job.partition), job.placement, job.licenses)
        held["billing"] = held["billing"] if job.billing is None else job.billing
        end = job.limit_time or job.start_time + FOREVER
        paused = end - job.suspend_time if job.state is State.SUSPENDED else 0
        nodes = old.nodes or tuple(job.nodes)
        return Stake(submitted, held, nodes, terms.usage_factor, end * (job.state is State.RUNNING), paused)

    def _watch(self, job: Job) -> None:
        left = min(self._time_left(job, rule) for rule in self._quotas[job.id])
        self.wake_time = min(self.wake_time, self.world.now + max(1, left))

    def _time_left(self, job: Job, rule: Rule) -> float:
        """In seconds, at today's rate and without decay."""
        now, stake = self.world.now, self.stakes[job.id][1]
        if rule.measure is Measure.TIME:
            left = rule.amount / (stake.tres[rule.tres] * stake.usage_factor) - job.elapsed(now)
            return left if now + left < stake.end else inf
        meter = self.world.ledger.meter(rule.meter)
        return (rule.amount - meter.read(rule.tres, now)) / (meter.rates.get(rule.tres) or 1e-9)


def _ends_jobs(rule: Rule) -> bool:
    return rule.measure is Measure.TIME_USED or (rule.measure is Measure.TIME and rule.tres != JOBS)
