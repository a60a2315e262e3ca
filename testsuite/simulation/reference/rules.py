"""The scheduling rules, written again as naively as possible.

A NaiveRules object is made afresh for each question. It reads only records: the conf, the jobs, the nodes' statuses,
the advance reservations and the accounts. It shares no code with the scheduler or the allocator, and so it knows only
the requests that the workload makes: the same on each of N nodes, or so many tasks anywhere. It takes the priorities as
they are.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import ceil, floor, inf
from typing import NamedTuple

from batchyard.sched.model.job import Job, JobState

YEAR = 365 * 86400  # that a job without a time limit counts as lasting
INSTANT = 0.001  # seconds
ENDING_MODES = "cancel", "requeue"
JOBS = ""  # among the names of TRES in a limit, this stands for the number of jobs


def set_bits(bits):
    return {number for number in range(bits.bit_length()) if bits >> number & 1}


@dataclass
class Tenant:
    """What one job has, or is to have, on one node."""

    job: Job
    partition: str
    node: str
    cpus: set
    memory: int
    gpus: dict  # the fraction of each


def tenant_of(job, partition, node, resources):
    gpus = dict.fromkeys(set_bits(resources.devices), 1) | {each.device: each.amount for each in resources.fractions}
    return Tenant(job, partition, node, set_bits(resources.cpus), resources.memory, gpus)


@dataclass
class FutureAllocation:
    """What a pending job is to have: by a backfill reservation, or by a nomination."""

    job: Job
    partition: str
    start: float
    end: float
    tenants: dict  # by node
    licenses: int


@dataclass(eq=False)
class QueueEntry:
    """One way in which a pending job stands in the queue."""

    job: Job
    partition: object
    reservation: object  # the advance reservation that it asks for
    sort_key: tuple = ()
    duration: float = 0
    nodes: dict = field(default_factory=dict)  # that could take a part of it when idle, and how many tasks each

    @property
    def node_set(self):
        return frozenset(self.nodes)

    @property
    def min_duration(self):
        return min(self.job.spec.time_min or inf, self.duration)


class Limit(NamedTuple):
    applies_to: Callable  # whether another job counts towards it
    tres: str
    amount: int


class Occupancy(NamedTuple):
    """Who holds something at one time."""

    jobs: list  # that hold nodes now, and still do then
    future_allocations: list

    @property
    def licenses(self):
        return sum(map(licenses_of, self.jobs)) + sum(each.licenses for each in self.future_allocations)


class NaiveRules:
    def __init__(self, sim, as_pending=None):
        """`as_pending` is a job that has just started, and is to be seen as it was before."""
        self.now = sim.now
        self.history = sim.history
        self.settings = sim.config.settings
        self.jobs = sim.cluster.jobs
        self.partitions = sim.cluster.node_table.partitions
        self.qos = sim.cluster.assoc_mgr.qos
        self.associations = sim.cluster.assoc_mgr.associations
        self.reservations = sim.reservations()
        self.nodes = {name: node.conf for name, node in sim.cluster.node_table.nodes.items()}
        self.total_licenses = sum(each.count for each in self.settings.licenses)
        self.usable = {name for name in self.nodes if sim.is_usable(name)}
        self.pending = [job for job in self.jobs.values() if job.state is JobState.PENDING]
        self.holders = [job for job in self.jobs.values() if job.holds_nodes and job is not as_pending]
        self.tenants = {name: [] for name in self.nodes}
        for job in self.holders:
            for allocated in job.placement:
                self.tenants[allocated.node].append(tenant_of(job, job.partition, allocated.node, allocated.resources))
        self.nominations = [self._nomination(job) for job in self.pending if job.nomination]

    def _nomination(self, job):
        partition = job.nomination.partition
        placement = job.nomination.placement
        tenants = {
            allocated.node: tenant_of(job, partition, allocated.node, allocated.resources) for allocated in placement
        }
        others = [each.job for name in tenants for each in self.tenants[name]]
        others += [each for each in self.holders if each.licenses and job.nomination.licenses]
        ready = max((self.end_of(each) for each in others if each.active and each.grace_end_time), default=self.now)
        end = ready + self.duration(job, self.partitions[partition])
        return FutureAllocation(job, partition, ready, end, tenants, licenses_of(job))

    # Which jobs are in the queue, and in what order

    def ineligibility(self, job):
        """What keeps a job out of every partition."""
        if job.held:
            return "held"
        if not self.history.surely_released(job):
            return "dependency"
        if job.not_before > self.now:
            return "begin"
        siblings = [each for each in self.holders if job.array_id and each.array_id == job.array_id]
        siblings += [each.job for each in self.nominations if each.job.array_id == job.array_id and each.job is not job]
        if job.array_id and 0 < job.spec.array_throttle <= len(siblings):
            return "throttle"
        return ""

    def queue_entries(self, job):
        """In each partition and reservation that is open to the job, and could ever hold it."""
        reservation = self.reservations.get(job.spec.reservation)
        if job.spec.reservation and not (reservation and reservation.start <= self.now < reservation.end):
            return []
        if licenses_of(job) > self.total_licenses:
            return []
        found = []
        for partition in filter(None, map(self.partitions.get, job.spec.partitions)):
            shortest = job.spec.time_min or job.spec.time_limit
            if partition.state in ("DOWN", "INACTIVE") or (shortest or 0) > (partition.max_time or inf):
                continue
            entry = QueueEntry(
                job, partition, reservation, self._sort_key(job, partition), self.duration(job, partition)
            )
            names = [name for name in partition.nodes if not reservation or name in reservation.nodes]
            tasks = {name: self._task_capacity(entry, name, []) for name in names if self._is_suitable(job, name)}
            entry.nodes = {name: count for name, count in tasks.items() if count}
            if self.fits_when_idle(entry, entry.nodes):
                found.append(entry)
        return found

    def queue(self):
        """The entries in order. A job whose dependencies may be met is among them."""
        waiting = (job for job in self.pending if self.ineligibility(job) in ("", "dependency"))
        entries = (entry for job in waiting if self.history.possibly_released(job) for entry in self.queue_entries(job))
        return sorted(entries, key=lambda entry: entry.sort_key)

    def _sort_key(self, job, partition):
        level = self._qos_level(job.spec.qos) if self.settings.preempt_type == "qos" else 0
        priority, minus_tie_breaker = job.priority_key
        return not job.spec.reservation, -level, -partition.priority_tier, -priority, -minus_tie_breaker, job.id

    def _qos_level(self, name):
        below = self.qos[name].preempt if name in self.qos else ()
        return max((1 + self._qos_level(other) for other in below), default=0)

    def duration(self, job, partition):
        limit = job.spec.time_limit
        if limit is None:
            return partition.max_time or YEAR
        return min(limit, partition.max_time or inf)

    def _is_suitable(self, job, name):
        request = job.spec.request
        if name in request.exclude or (request.constraint and request.constraint not in self._hardware(name).features):
            return False
        return name in request.nodelist or len(request.nodelist) < (request.max_nodes or inf)

    def _hardware(self, name):
        return self.nodes[name].hardware

    # Limits

    def breaks_limit(self, entry, future_allocations=(), largest=False):
        """Whether it breaks a limit with its smallest placement, or with its largest."""
        job = entry.job
        request = entry.job.spec.request
        if not (limits := list(self._limits(job))):
            return False
        whole_nodes = request.exclusive == "NODE"
        size = max if largest else min
        cpus = (request.ntasks or request.min_nodes) * request.cpus_per_task
        gpus_per_node = ceil(gpus_of(job)) if largest else floor(gpus_of(job))  # a fraction may join a GPU in use
        gpus = request.min_nodes * gpus_per_node
        if whole_nodes:
            cpus = max(cpus, request.min_nodes * size(self._hardware(name).cpus for name in entry.nodes))
        if whole_nodes and largest:
            gpus = request.min_nodes * max(len(self._hardware(name).devices) for name in entry.nodes)
        wanted = {JOBS: 1, "cpu": cpus, "gres/gpu": gpus}
        for applies_to, tres, amount in limits:
            others = [each for name in self.nodes for each in self.tenants[name] if applies_to(each.job)]
            for future in future_allocations:
                if applies_to(future.job):
                    others += future.tenants.values()
            others = [each for each in others if each.job is not job]
            used = {
                JOBS: len({each.job.id for each in others}),
                "cpu": sum(len(each.cpus) for each in others),
                "gres/gpu": len({(each.node, gpu) for each in others for gpu in each.gpus}),
            }
            if wanted[tres] and used[tres] + wanted[tres] > amount:
                return True
        return False

    def _limits(self, job):
        def in_qos(other):
            return other.spec.qos == job.spec.qos

        def of_user(other):
            return in_qos(other) and other.owner.uid == job.owner.uid

        def in_account(other):
            return other.spec.account == job.spec.account

        limits = self.qos[job.spec.qos].limits if job.spec.qos in self.qos else {}
        for name, applies_to in (("GrpTRES", in_qos), ("MaxTRESPerUser", of_user), ("MaxJobsPerUser", of_user)):
            yield from (Limit(applies_to, tres, amount) for tres, amount in limits.get(name, {}).items())
        if "limits" not in self.settings.enforce:
            return
        for each in self.associations.values():
            if each.account == job.spec.account and not each.user and "GrpJobs" in each.limits:
                yield Limit(in_account, JOBS, each.limits["GrpJobs"][JOBS])

    # Free resources

    def end_of(self, job):
        """When a job that holds nodes is sure to give them back."""
        if job.completing:
            return job.end_time
        timed = job.time_limit and job.state is JobState.RUNNING
        end = job.start_time + (job.suspended_for + job.time_limit if timed else YEAR)
        reservation = self.reservations.get(job.reservation)
        return min(end, job.grace_end_time or inf, reservation.end if reservation else inf)

    def is_leaving(self, job):
        return bool(job.grace_end_time) or self.end_of(job) <= self.now

    def unreserved(self, entry, start, end):
        """Its usable nodes that no advance reservation of others has in that time."""
        own = entry.reservation
        if own:
            if start >= own.end:
                return []
            end = min(end, own.end)
        others = [each for each in self.reservations.values() if each is not own]
        taken = {name for each in others if each.start < end and start < each.end for name in each.nodes}
        return [name for name in entry.nodes if name in self.usable and name not in taken]

    def fits_when_idle(self, entry, names):
        return self._has_enough_tasks(entry, {name: entry.nodes[name] for name in names})

    def lacks_licenses(self, job):
        wanted = licenses_of(job)
        return wanted and Occupancy(self.holders, self.nominations).licenses + wanted > self.total_licenses

    def fits(self, entry, start, duration, closed=(), backfill_reservations=(), victims=None):
        """Whether the job fits beside the running jobs, the nominations and these backfill reservations.

        It may use no node in `closed`. `victims` has a preemption mode, by job id, for jobs to be seen as preempted.
        """
        job = entry.job
        end = start + duration
        victims = victims or {}
        horizon = inf if start <= self.now and duration >= YEAR else end
        overlapping = [
            each for each in backfill_reservations if each.start < horizon and start < each.end and each.job is not job
        ]
        nominations = [each for each in self.nominations if each.job is not job]
        times = {start, *(each.start for each in overlapping if each.start > start)}
        occupancies = [self._occupancy_at(time, overlapping, [], victims) for time in times]
        if nominations:
            occupancies += [self._occupancy_at(time, overlapping, nominations, victims) for time in times]

        wanted = licenses_of(job)
        if wanted and max(each.licenses for each in occupancies) + wanted > self.total_licenses:
            return False
        tasks = {}
        for name in self.unreserved(entry, start, end):
            if name not in closed:
                cotenant_sets = [self._cotenants(name, each, victims) for each in occupancies]
                closed_cpus = self._cpus_of_suspended_victims(entry, name)
                tasks[name] = self._task_capacity(entry, name, cotenant_sets, closed_cpus)
        return self._has_enough_tasks(entry, tasks)

    def _occupancy_at(self, time, backfill_reservations, nominations, victims):
        """Nominees replace the jobs that are leaving."""
        nominations = [each for each in nominations if time < each.end or time <= self.now]
        jobs = [job for job in self.holders if time <= self.now or self.end_of(job) > time]
        jobs = [job for job in jobs if victims.get(job.id) not in ENDING_MODES]
        if nominations:
            jobs = [job for job in jobs if not self.is_leaving(job)]
        begun = [each for each in backfill_reservations if each.start <= time < each.end]
        return Occupancy(jobs, begun + nominations)

    def _cotenants(self, name, occupancy, victims):
        cotenants = [future.tenants[name] for future in occupancy.future_allocations if name in future.tenants]
        for each in self.tenants[name]:
            if any(job is each.job for job in occupancy.jobs):
                is_suspended = each.job.suspend_time or each.job.id in victims
                cotenants.append(replace(each, cpus=set()) if is_suspended else each)
        return cotenants

    def _cpus_of_suspended_victims(self, entry, name):
        """The CPUs of a preempted job that is suspended are only for the jobs that may preempt it."""
        victims = (
            each for each in self.tenants[name] if each.job.suspended_by and each.job.state is JobState.SUSPENDED
        )
        return {cpu for each in victims if not self.outranks(entry, each.job) for cpu in each.cpus}

    def _task_capacity(self, entry, name, cotenant_sets, closed_cpus=frozenset()):
        """How many of the job's tasks the node could take beside each of these sets of tenants."""
        job = entry.job
        request = entry.job.spec.request
        hardware = self._hardware(name)
        cpus = set(range(hardware.cpus)) - closed_cpus
        memory = hardware.memory
        wanted = gpus_of(job)
        gpus = dict.fromkeys(range(len(hardware.devices)), 1) if wanted or request.exclusive else {}
        for cotenants in filter(None, cotenant_sets):
            for other in cotenants:
                apart = "USER" in (request.exclusive, other.job.spec.request.exclusive)
                if apart and other.job.owner.uid != job.owner.uid:
                    return 0
            held = set().union(*[each.cpus for each in cotenants])
            if jobs_per_cpu(job, entry.partition):
                held = {cpu for cpu in held if not self._may_share(entry, [e for e in cotenants if cpu in e.cpus])}
            cpus -= held
            if "cr_cpu_memory" in self.settings.select_parameters:
                memory = min(memory, hardware.memory - sum(each.memory for each in cotenants))
            gpus = {gpu: min(left, 1 - sum(each.gpus.get(gpu, 0) for each in cotenants)) for gpu, left in gpus.items()}
        if request.exclusive == "NODE" and (len(cpus) < hardware.cpus or min(gpus.values(), default=1) < 1):
            return 0
        if wanted and sum(left >= min(wanted, 1) for left in gpus.values()) < wanted:
            return 0
        tasks = len(cpus) // request.cpus_per_task
        if request.mem_per_cpu:
            return max(0, min(tasks, memory // (request.mem_per_cpu * request.cpus_per_task)))
        return tasks if memory >= request.mem_per_node else 0

    def _may_share(self, entry, users):
        """Whether the job may also have a CPU that these tenants use."""
        for other in users:
            partition = self.partitions.get(other.partition)
            if not jobs_per_cpu(other.job, partition) or partition.priority_tier != entry.partition.priority_tier:
                return False
        in_same_partition = [other for other in users if other.partition == entry.partition.name]
        return len(in_same_partition) < jobs_per_cpu(entry.job, entry.partition)

    def _has_enough_tasks(self, entry, tasks):
        request = entry.job.spec.request
        if not all(tasks.get(name) for name in request.nodelist):
            return False
        if request.ntasks:
            return sum(tasks.values()) >= request.ntasks
        return sum(count > 0 for count in tasks.values()) >= request.min_nodes

    def earliest_start(self, entry, backfill_reservations):
        """The first time at which it fits beside these backfill reservations, if every job uses all its time."""
        times = {self.end_of(job) for job in self.holders}
        times |= {each.end for each in (*backfill_reservations, *self.nominations, *self.reservations.values())}
        for time in sorted({self.now, *(max(time, self.now + INSTANT) for time in times)}):
            if self.fits(entry, time, entry.duration, backfill_reservations=backfill_reservations):
                return time
        return inf

    # Preemption

    def outranks(self, entry, other):
        if self.settings.preempt_type == "qos":
            qos = self.qos[entry.job.spec.qos]
            within = "within" in self.settings.preempt_mode and other.priority < entry.job.priority
            return within if other.spec.qos == qos.name else other.spec.qos in qos.preempt
        partition = self.partitions.get(other.partition)
        return bool(
            self.settings.preempt_type and partition and partition.priority_tier < entry.partition.priority_tier
        )

    def preempt_mode(self, entry, victim):
        """How the job may preempt a running one now, if it may."""
        if not (victim.active and self.outranks(entry, victim)):
            return ""
        if self.settings.preempt_type == "qos":
            modes = self.qos[victim.spec.qos].preempt_mode or self.settings.preempt_mode
        else:
            modes = self.partitions[victim.partition].preempt_mode
        if "priority" in self.settings.preempt_mode and victim.priority >= entry.job.priority:
            return ""
        if "suspend" in modes:
            return "suspend" if victim.state is JobState.RUNNING else ""
        if victim.start_time + (self.settings.preempt_exempt_time or 0) > self.now:
            return ""
        return next((mode for mode in ENDING_MODES if mode in modes), "")

    def is_displaced(self, job):
        """Whether another job has, or is to have, some CPU of a suspended job."""
        for allocated in job.placement:
            others = [each.tenants[allocated.node] for each in self.nominations if allocated.node in each.tenants]
            others += [each for each in self.tenants[allocated.node] if each.job is not job]
            claimants = (each for each in others if not each.job.suspend_time or each.job.suspended_by)
            if any(each.cpus & set_bits(allocated.resources.cpus) for each in claimants):
                return True
        return False

    def could_preempt(self, entry, closed):
        """Whether the job would fit once all its possible victims have left, even after the longest grace time."""
        modes = {job.id: "cancel" if self.is_leaving(job) else self.preempt_mode(entry, job) for job in self.holders}
        victims = {job_id: mode for job_id, mode in modes.items() if mode}
        if not any(self.preempt_mode(entry, self.jobs[job_id]) for job_id in victims):
            return False
        if any(map(self.is_leaving, self.holders)):
            without_new_endings = {
                job_id: mode
                for job_id, mode in victims.items()
                if mode == "suspend" or self.is_leaving(self.jobs[job_id])
            }
            if self.fits(entry, self.now, entry.duration, closed, victims=without_new_endings):
                return False  # it may wait for those that are leaving anyway
        if "reclaim_licenses" not in self.settings.preempt_parameters and self.lacks_licenses(entry.job):
            return False
        grace_times = [each.grace_time for each in (*self.partitions.values(), *self.qos.values())]
        grace_times += [job.grace_end_time - self.now for job in self.holders]
        duration = entry.duration + max(grace_times) + self.settings.kill_wait
        return self.fits(entry, self.now, duration, closed, victims=victims)


def gpus_of(job):
    """The GPUs that the job asks for on each node."""
    return sum(each.count for each in job.spec.request.gres_per_node)


def licenses_of(job):
    return sum(each.count for each in job.spec.request.licenses)


def jobs_per_cpu(job, partition):
    """How many jobs of the partition may have one CPU together with this job; 0 if it shares none."""
    if not partition:
        return 0
    mode, _, count = partition.oversubscribe.partition(":")
    asks = job.spec.request.oversubscribe and job.spec.request.exclusive != "NODE"
    return int(count) if mode == "FORCE" or (mode == "YES" and asks) else 0
