"""Charges running jobs to the usage counters of their associations and QOSs, and stores those counters.

A job is charged while it is RUNNING: to its association and each ancestor, to its QOS, and to its partition's QOS.
state/usage.py has the arithmetic of the counters, with their decay.

Invariant. A stored counter is complete up to its own `as_of`, and all that came later is in the records of the jobs. So
a restart replays the jobs' starts and ends, and counts nothing twice. A counter needs storing only before a job's
record leaves memory, or stops telling when the job ran: when it is suspended, resumed, resized or requeued. The
counters of running jobs are also stored every PriorityCalcPeriod, which applies their decay.
"""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from batchyard.conf.records import Config, PartitionConf
from batchyard.conf.values.times import calendar_period
from batchyard.sched.model.accounts import Association
from batchyard.sched.model.fairshare import UsageRecord
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.policy.shared_gpus import shared_gpus_of
from batchyard.sched.policy.tres import allocated_tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.priority import calc_period
from batchyard.sched.state.subsystem import Subsystem
from batchyard.sched.state.usage import (
    QOS_PREFIX,
    ROOT_COUNTER,
    USER_PREFIX,
    UsageCharge,
    UsageCounter,
    counter_name,
    job_counter_name,
)


class _StartOrEnd(NamedTuple):
    time: float
    job: Job
    is_start: bool


class UsageSubsystem(Subsystem):
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._usage = cluster.usage
        self._config: Config | None = None  # at the last `on_reconfigure`; None while the stored jobs are being added
        self._period = 0  # PriorityCalcPeriod
        self._next_reset = inf  # by PriorityUsageResetPeriod
        self._unstored: dict[int, UsageCharge] = {}  # by job id, the charges that stopped since the last store
        self._counter_lists: dict[tuple[str, str, str], list[UsageCounter]] = {}  # a cache: by leaf, QOS and partition

    def on_reconfigure(self) -> None:
        cluster = self._cluster
        now = cluster.now
        is_startup = self._config is None
        conf_was_read = self._config is not cluster.config
        self._store_changed()
        self._config = cluster.config
        self._period = calc_period(cluster.settings)
        self._follow_accounts()

        reset_period = cluster.settings.usage_reset_period
        self._next_reset = inf
        if reset_period == "NOW" and conf_was_read:
            self._reset_counters(now, self._usage.counters.values())
        elif reset_period not in ("NONE", "NOW"):
            last_reset, self._next_reset = calendar_period(reset_period, now)
            missed_it = [each for each in self._usage.counters.values() if is_startup and each.as_of < last_reset]
            self._reset_counters(last_reset, missed_it)

        if is_startup:
            self._replay_jobs()
        else:
            for job_id in list(self._usage.charges):  # it may now be charged otherwise, or to other counters
                self._stop_charging(cluster.jobs[job_id], now)
                self._start_charging(cluster.jobs[job_id], now)
        self._store_changed()

    def on_job_changed(self, job: Job) -> None:
        cluster = self._cluster
        if job.state is JobState.RUNNING:
            if job.id not in self._usage.charges and self._config:
                charge = self._start_charging(job, cluster.now)
                if job.start_time < cluster.now:  # it was resumed
                    _store_counters(cluster, charge.counters)
        elif job.id in self._usage.charges:
            self._stop_charging(job, cluster.now)
            if job.state is JobState.SUSPENDED:
                _store_counters(cluster, self._unstored.pop(job.id).counters)
        elif job.run and job.state is JobState.PENDING and job.id in self._unstored:  # it was requeued
            _store_counters(cluster, self._unstored.pop(job.id).counters)

    def on_job_resized(self, job: Job) -> None:
        cluster = self._cluster
        if job.id in self._usage.charges:
            self._stop_charging(job, cluster.now)
            _store_counters(cluster, self._start_charging(job, cluster.now).counters)

    def on_clock_shift(self, seconds: float) -> None:
        cluster = self._cluster
        for counter in self._usage.counters.values():
            counter.as_of += seconds
        self._usage.last_reset = min(self._usage.last_reset, cluster.now)
        _store_counters(cluster, self._usage.counters.values())
        self.wake_time = cluster.now

    def tick(self) -> None:
        cluster = self._cluster
        if self._next_reset <= cluster.now:
            _, self._next_reset = calendar_period(cluster.settings.usage_reset_period, cluster.now)
            self._reset_counters(cluster.now, self._usage.counters.values())
            _on_usage_reset(cluster)
        self._store_changed()

    def _start_charging(self, job: Job, time: float) -> UsageCharge:
        cluster = self._cluster
        partition = cluster.node_table.partitions.get(job.partition)
        rates = allocated_tres(cluster, partition, job.placement, job.licenses)
        if job.billing is not None:  # it keeps the billing that it started with, even if the weights have changed
            rates["billing"] = job.billing
        elif partition and partition.billing_weights and job.start_time == cluster.now:
            job.billing = rates["billing"]
        qos = cluster.assoc_mgr.qos.get(job.spec.qos)
        usage_factor = qos.usage_factor if qos else 1
        if usage_factor != 1:
            rates = {name: rate * usage_factor for name, rate in rates.items()}

        counters = self._counters_of(job, partition)
        for counter in counters:
            if not counter.running_jobs and time - counter.as_of > self._period:
                counter.settle(time)  # or the time for which it was idle would decay this job's usage too
        charge = UsageCharge(counters, rates, usage_factor, shared_gpus_of(cluster, job.placement))
        charge.start(time)
        self._usage.charges[job.id] = charge
        self.wake_time = min(self.wake_time, cluster.now + self._period)
        return charge

    def _stop_charging(self, job: Job, time: float) -> None:
        charge = self._usage.charges.pop(job.id)
        charge.stop(time)
        self._unstored[job.id] = charge
        # The counters must be stored well before MinJobAge takes the job's record out of memory.
        self.wake_time = min(self.wake_time, time + (self._cluster.settings.min_job_age or inf) / 2)

    def _counters_of(self, job: Job, partition: PartitionConf | None) -> list[UsageCounter]:
        leaf = job_counter_name(job)
        key = leaf, job.spec.qos, job.partition
        counters = self._counter_lists.get(key)
        if not counters:
            assoc_mgr = self._cluster.assoc_mgr
            names = [counter_name(association) for association in assoc_mgr.lineage(job.spec.association)]
            names += [counter_name(qos) for qos in assoc_mgr.qos_by_precedence(job.spec.qos, partition)]
            if not job.spec.association:
                names.append(leaf)
            names.append(ROOT_COUNTER)
            counters = self._counter_lists[key] = [self._usage.counter(name) for name in dict.fromkeys(names)]
        return counters

    def _replay_jobs(self) -> None:
        """Replay the stored jobs' starts and ends. They go in order of time, since jobs may have shared a GPU."""
        ran = [job for job in self._cluster.jobs.values() if job.start_time and not job.suspend_time]
        starts = [_StartOrEnd(job.start_time, job, is_start=True) for job in ran]
        ends = [_StartOrEnd(max(job.start_time, job.end_time), job, is_start=False) for job in ran if not job.active]
        for event in sorted(starts + ends, key=lambda event: event.time):
            if event.is_start:
                self._start_charging(event.job, event.time)
            else:
                self._stop_charging(event.job, event.time)

    def _follow_accounts(self) -> None:
        """Give each counter its half-life, and delete those whose association or QOS has been deleted."""
        cluster = self._cluster
        usage = self._usage
        existing = {ROOT_COUNTER, *map(counter_name, cluster.assoc_mgr.associations_and_qos())}
        usage.half_life = cluster.settings.decay_half_life or 0
        usage.no_decay = {counter_name(qos) for qos in cluster.assoc_mgr.qos.values() if "NoDecay" in qos.flags}
        self._counter_lists.clear()
        for name, counter in list(usage.counters.items()):
            counter.half_life = usage.half_life_of(name)
            if name not in existing and not name.startswith(USER_PREFIX):
                del usage.counters[name]
                cluster.effects.delete_entry(UsageRecord(name))

    def _reset_counters(self, time: float, counters: Iterable[UsageCounter]) -> None:
        """Carry out PriorityUsageResetPeriod as of this time."""
        self._usage.last_reset = time
        for counter in counters:
            if counter.name not in self._usage.no_decay:
                counter.set({}, time)
                self._cluster.effects.save_entry(counter.settle(time))

    def _store_changed(self) -> None:
        """Store the counters of the jobs that run, and of those that have stopped since the last time."""
        cluster = self._cluster
        changed = [counter for counter in self._usage.counters.values() if counter.running_jobs]
        changed += [counter for charge in self._unstored.values() for counter in charge.counters]
        _store_counters(cluster, dict.fromkeys(changed))
        self._unstored.clear()
        next_store = cluster.now + self._period if self._usage.charges else inf
        self.wake_time = min(self._next_reset, next_store)


def reset_association_usage(cluster: ClusterState, association: Association) -> None:
    """Carry out sacctmgr's RawUsage=0: clear an association and its descendants, and take that off its ancestors."""
    usage = cluster.usage
    now = cluster.now
    own, *ancestors = [usage.counter(counter_name(each)) for each in cluster.assoc_mgr.lineage(association.id)]
    if ancestors:
        subtree = cluster.assoc_mgr.database.subtrees([association])
        descendants = [usage.counter(counter_name(each)) for each in subtree]
    else:  # the users who have no association are beneath the root too
        descendants = [counter for name, counter in usage.counters.items() if not name.startswith(QOS_PREFIX)]
    cleared = own.read_all(now)
    for counter in ancestors:
        left = {name: max(0, used - cleared.get(name, 0)) for name, used in counter.read_all(now).items()}
        counter.set(left, now)
    for counter in descendants:
        counter.set({}, now)
    own.set({"billing": 0.0}, now)
    _store_counters(cluster, [own, *ancestors, *descendants])
    _on_usage_reset(cluster)


def set_qos_usage(cluster: ClusterState, qos_name: str, raw_usage: float) -> None:
    """Carry out sacctmgr's RawUsage for a QOS."""
    counter = cluster.usage.counter(f"{QOS_PREFIX}{qos_name}")
    counter.set({"billing": raw_usage}, cluster.now)
    _store_counters(cluster, [counter])
    _on_usage_reset(cluster)


def _on_usage_reset(cluster: ClusterState) -> None:
    """Usage has fallen at a stroke, so look again at all that depends on it."""
    cluster.queue.unblock()
    cluster.priorities.recalculate_at(cluster.now)
    cluster.limits.wake_time = cluster.now


def _store_counters(cluster: ClusterState, counters: Iterable[UsageCounter]) -> None:
    for counter in counters:
        if counter.name in cluster.usage.counters:  # a stopped charge may still name one that has been deleted
            cluster.effects.save_entry(counter.settle(cluster.now))
