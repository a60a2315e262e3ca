"""What each association and QOS has used.

A stored meter is complete up to its own time, and what came later is in the jobs' records. So a restart counts
nothing twice, and meters need storing only before a record leaves memory or stops telling when its job ran.
"""

from collections.abc import Callable, Iterable
from math import inf
from operator import itemgetter
from typing import NamedTuple

from batchyard.conf.records import Config
from batchyard.conf.values.times import calendar_period
from batchyard.sched.model.events import StoredState
from batchyard.sched.model.fairshare import UsageRecord
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.tres import Tres
from batchyard.sched.policy.base import Policy
from batchyard.sched.policy.fairshare import holders, tres
from batchyard.sched.policy.fairshare.meter import UsageCounter
from batchyard.sched.policy.limits.gpus import SharedGpus, shared_gpus
from batchyard.sched.state.cluster import ClusterState


class Charge(NamedTuple):
    meters: list[UsageCounter]
    rates: Tres  # with its UsageFactor
    usage_factor: float
    shared: SharedGpus

    def apply(self, sign: int, time: float) -> None:
        """The job runs from this time on, or no longer."""
        for meter in self.meters:
            for name, fractions in self.shared.items():
                meter.change_tenant(name, fractions, self.usage_factor, sign, time)
            meter.change(self.rates, sign, time)


class UsageTracker(Policy):
    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        self.meters = {each.name: UsageCounter(each) for each in stored.entries if isinstance(each, UsageRecord)}
        self.running: dict[int, Charge] = {}
        self._ended: dict[int, Charge] = {}  # since the meters were last stored
        self._lists: dict[tuple[str, str, str], list[UsageCounter]] = {}
        self._lasting: set[str] = set()  # NoDecay
        self._config: Config | None = None
        self._period, self._last_reset, self._next_reset = 0, 0.0, inf

    def meter(self, name: str) -> UsageCounter:
        if not (meter := self.meters.get(name)):
            meter = self.meters[name] = UsageCounter(
                UsageRecord(name, 0 if name in self._lasting else self._last_reset)
            )
            meter.half_life = self._half_life(name)
        return meter

    def reset(self, holder: int | str, value: float = 0) -> None:
        """sacctmgr's RawUsage, of an association (by id) with all beneath it, or of a QOS (by name)."""
        cluster, now = self.cluster, self.cluster.now
        found = (
            cluster.assoc_mgr.qos.get(holder) if isinstance(holder, str) else cluster.assoc_mgr.associations.get(holder)
        )
        if not found:
            return
        own, above, beneath = self.meter(holders.counter_name(found)), [], []
        if isinstance(holder, int):
            above = [self.meter(holders.counter_name(each)) for each in holders.lineage(cluster, holder)][1:]
            beneath = self._beneath(holder, root=not above)
        forgiven = own.read_all(now)
        for meter in above:
            meter.set({name: max(0, used - forgiven.get(name, 0)) for name, used in meter.read_all(now).items()}, now)
        for meter in beneath:
            meter.set({}, now)
        own.set({"billing": float(value)}, now)
        self._store([own, *above, *beneath])
        self._announce()

    def on_reconfigure(self) -> None:
        cluster, now = self.cluster, self.cluster.now
        starting, read_again = self._config is None, self._config is not cluster.config
        self._store_all()
        self._config, self._period = cluster.config, holders.calc_period(cluster.settings)
        self._follow_directory()
        period, self._next_reset = cluster.settings.usage_reset_period, inf
        if period == "NOW" and read_again:
            self._clear(now, self.meters.values())
        elif period not in ("NONE", "NOW"):
            last, self._next_reset = calendar_period(period, now)
            self._clear(last, [meter for meter in self.meters.values() if starting and meter.as_of < last])
        if starting:
            self._recover()
        else:
            for job in [cluster.jobs[each] for each in self.running]:  # it may now count against others
                self._stop(job, now)
                self._begin(job, now)
        self._store_all()

    def on_job_changed(self, job: Job) -> None:
        if job.state is JobState.RUNNING:
            if job.id not in self.running and self._config:
                charge = self._begin(job, self.cluster.now)
                if job.start_time < self.cluster.now:  # it was resumed
                    self._store(charge.meters)
        elif job.id in self.running:
            self._stop(job, self.cluster.now)
            if job.state is JobState.SUSPENDED:
                self._store(self._ended.pop(job.id).meters)
        elif job.run and job.state is JobState.PENDING and job.id in self._ended:
            self._store(self._ended.pop(job.id).meters)

    def on_clock_shift(self, seconds: float) -> None:
        for meter in self.meters.values():
            meter.as_of += seconds
        self._last_reset = min(self._last_reset, self.cluster.now)
        self._store(self.meters.values())
        self.wake_time = self.cluster.now

    def tick(self) -> None:
        cluster = self.cluster
        if self._next_reset <= cluster.now:
            self._next_reset = calendar_period(cluster.settings.usage_reset_period, cluster.now)[1]
            self._clear(cluster.now, self.meters.values())
            self._announce()
        self._store_all()

    def _begin(self, job: Job, time: float) -> Charge:
        cluster, partition = self.cluster, self.cluster.node_table.partitions.get(job.partition)
        rates = tres.held(cluster, partition, job.placement, job.licenses)
        if job.billing is not None:
            rates["billing"] = job.billing
        elif partition and partition.billing_weights and job.start_time == cluster.now:
            job.billing = rates["billing"]
        if (qos := cluster.assoc_mgr.qos.get(job.spec.qos)) and qos.usage_factor != 1:
            rates = {name: rate * qos.usage_factor for name, rate in rates.items()}
        key = holders.job_counter_name(job), job.spec.qos, job.partition
        if not (meters := self._lists.get(key)):
            associations = holders.lineage(cluster, job.spec.association)
            services = holders.qos_in_order(cluster, job.spec.qos, partition)
            names = [*map(holders.counter_name, associations), *map(holders.counter_name, services)]
            names += [holders.ROOT] if job.spec.association else [key[0], holders.ROOT]
            meters = self._lists[key] = list(map(self.meter, dict.fromkeys(names)))
        for meter in meters:
            if not meter.jobs and time - meter.as_of > self._period:  # or its idle time would decay this job too
                meter.settle(time)
        charge = Charge(meters, rates, qos.usage_factor if qos else 1, shared_gpus(cluster, job.placement))
        charge.apply(1, time)
        self.running[job.id] = charge
        self.wake_time = min(self.wake_time, cluster.now + self._period)
        return charge

    def _stop(self, job: Job, time: float) -> None:
        charge = self._ended[job.id] = self.running.pop(job.id)
        charge.apply(-1, time)
        self.wake_time = min(self.wake_time, time + (self.cluster.settings.min_job_age or inf) / 2)

    def _recover(self) -> None:
        """Replays the starts and ends in the order of their times, since jobs that shared a GPU overlapped."""
        ran = [job for job in self.cluster.jobs.values() if job.start_time and not job.suspend_time]
        changes: list[tuple[float, Callable[[Job, float], object], Job]] = []
        changes += [(job.start_time, self._begin, job) for job in ran]
        changes += [(max(job.start_time, job.end_time), self._stop, job) for job in ran if not job.active]
        for time, change, job in sorted(changes, key=itemgetter(0)):
            change(job, time)

    def _follow_directory(self) -> None:
        directory = self.cluster.assoc_mgr
        known = {holders.ROOT, *map(holders.counter_name, holders.everyone(self.cluster))}
        self._lasting = {holders.counter_name(qos) for qos in directory.qos.values() if "NoDecay" in qos.flags}
        self._lists.clear()
        for name, meter in list(self.meters.items()):
            meter.half_life = self._half_life(name)
            if name not in known and not name.startswith(holders.USER):
                del self.meters[name]
                self.cluster.effects.delete_entry(UsageRecord(name))

    def _half_life(self, name: str) -> int:
        return 0 if name in self._lasting else self.cluster.settings.decay_half_life or 0

    def _beneath(self, holder: int, root: bool) -> list[UsageCounter]:
        if root:
            return [meter for name, meter in self.meters.items() if not name.startswith("qos ")]
        cluster = self.cluster
        lines = (list(holders.lineage(cluster, each)) for each in cluster.assoc_mgr.associations)
        return [self.meter(holders.counter_name(line[0])) for line in lines if any(each.id == holder for each in line)]

    def _clear(self, time: float, meters: Iterable[UsageCounter]) -> None:
        self._last_reset = time
        for meter in meters:
            if meter.name not in self._lasting:
                meter.set({}, time)
                self.cluster.effects.save_entry(meter.settle(time))

    def _announce(self) -> None:
        self.cluster.queue.unblock()
        self.cluster.priorities.hurry()
        self.cluster.limits.wake_time = self.cluster.now

    def _store(self, meters: Iterable[UsageCounter]) -> None:
        for meter in meters:
            if meter.name in self.meters:
                self.cluster.effects.save_entry(meter.settle(self.cluster.now))

    def _store_all(self) -> None:
        busy = [meter for meter in self.meters.values() if meter.jobs]
        self._store(dict.fromkeys([*busy, *(meter for charge in self._ended.values() for meter in charge.meters)]))
        self._ended.clear()
        self.wake_time = min(self._next_reset, self.cluster.now + self._period if self.running else inf)
