"""The scheduling rules, written again as naively as possible.

A NaiveRules object is made afresh for each question. It reads only records: the conf, the jobs, the nodes' statuses, the
reservations and the accounts. It shares no code with the scheduler or the allocator, and so it knows only the requests
that the workload makes: the same on each of N nodes, or so many tasks anywhere. It takes the priorities as they are.
"""

from dataclasses import dataclass, field, replace
from math import ceil, floor, inf

from batchyard.sched.model.job import Job, JobState

YEAR = 365 * 86400  # that a job without a time limit counts as lasting
ENDING_MODES = "cancel", "requeue"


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
    """What a pending job is to have: by a backfill reservation (a plan), or by a nomination."""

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
    reservation: object
    sort_key: tuple = ()
    duration: float = 0
    nodes: dict = field(default_factory=dict)  # that could take a part of it when idle, and how many tasks each


class NaiveRules:
    def __init__(self, sim, as_pending=None):
        """`as_pending` is a job that has just started, and is to be seen as it was before."""
        self.now, self.history = sim.now, sim.history
        self.settings = sim.config.settings
        self.jobs = sim.cluster.jobs
        self.partitions = sim.cluster.node_table.partitions
        self.qos = sim.cluster.assoc_mgr.qos
        self.associations = sim.cluster.assoc_mgr.associations
        self.reservations = sim.reservations()
        self.nodes = {name: node.conf for name, node in sim.cluster.node_table.nodes.items()}
        self.usable = {name for name in self.nodes if sim.is_usable(name)}
        self.pending = [job for job in self.jobs.values() if job.state is JobState.PENDING]
        self.holders = [job for job in self.jobs.values() if job.holds_nodes and job is not as_pending]
        self.tenants = {name: [] for name in self.nodes}
        for job in self.holders:
            for allocated in job.placement:
                self.tenants[allocated.node].append(tenant_of(job, job.partition, allocated.node, allocated.resources))
        self.nominations = [self._nomination(job) for job in self.pending if job.nomination]

    def _nomination(self, job):
        partition, placement = job.nomination.partition, job.nomination.placement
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
        if licenses_of(job) > sum(each.count for each in self.settings.licenses):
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
        """With the jobs whose dependencies may be met."""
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
        job, request = entry.job, entry.job.spec.request
        if not (limits := list(self._limits(job))):
            return False
        whole = request.exclusive == "NODE"
        size = max if largest else min
        cpus = (request.ntasks or request.min_nodes) * request.cpus_per_task
        gpus = request.min_nodes * (ceil(gpus_of(job)) if largest else floor(gpus_of(job)))  # a fraction may join a GPU
        if whole:
            cpus = max(cpus, request.min_nodes * size(self._hardware(name).cpus for name in entry.nodes))
        if whole and largest:
            gpus = request.min_nodes * max(len(self._hardware(name).devices) for name in entry.nodes)
        wanted = {"": 1, "cpu": cpus, "gres/gpu": gpus}
        for counts, tres, amount in limits:
            others = [each for name in self.nodes for each in self.tenants[name] if counts(each.job)]
            others += [each for future in future_allocations if counts(future.job) for each in future.tenants.values()]
            others = [each for each in others if each.job is not job]
            used = {
                "": len({each.job.id for each in others}),
                "cpu": sum(len(each.cpus) for each in others),
                "gres/gpu": len({(each.node, gpu) for each in others for gpu in each.gpus}),
            }
            if wanted[tres] and used[tres] + wanted[tres] > amount:
                return True
        return False

    def _limits(self, job):
        """Each is a test for the jobs that count together, a resource, and an amount."""

        def in_qos(other):
            return other.spec.qos == job.spec.qos

        def of_user(other):
            return in_qos(other) and other.owner.uid == job.owner.uid

        def in_account(other):
            return other.spec.account == job.spec.account

        limits = self.qos[job.spec.qos].limits if job.spec.qos in self.qos else {}
        for name, counts in (("GrpTRES", in_qos), ("MaxTRESPerUser", of_user), ("MaxJobsPerUser", of_user)):
            yield from ((counts, tres, amount) for tres, amount in limits.get(name, {}).items())
        for each in self.associations.values() if "limits" in self.settings.enforce else ():
            if each.account == job.spec.account and not each.user and "GrpJobs" in each.limits:
                yield in_account, "", each.limits["GrpJobs"][""]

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
        """Its usable nodes that no reservation of others has in that time."""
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

    def fits(self, entry, start, duration, closed=(), plans=(), gone=None):
        """Beside the running jobs, the nominations and these plans. `gone` has a preemption mode for some jobs."""
        job, end = entry.job, start + duration
        horizon = inf if start <= self.now and duration >= YEAR else end
        plans = [plan for plan in plans if plan.start < horizon and start < plan.end and plan.job is not job]
        nominations = [each for each in self.nominations if each.job is not job]
        times = {start, *(plan.start for plan in plans if plan.start > start)}
        occupancies = [self._occupancy_at(time, plans, [], gone or {}) for time in times]
        if nominations:
            occupancies += [self._occupancy_at(time, plans, nominations, gone or {}) for time in times]
        if wanted := licenses_of(job):
            used = max(sum(map(licenses_of, there)) + sum(each.licenses for each in due) for there, due in occupancies)
            if used + wanted > sum(each.count for each in self.settings.licenses):
                return False
        tasks = {}
        for name in self.unreserved(entry, start, end):
            if name not in closed:
                cotenant_sets = [self._cotenants(name, there, due, gone or {}) for there, due in occupancies]
                tasks[name] = self._task_capacity(
                    entry, name, cotenant_sets, self._cpus_of_suspended_victims(entry, name)
                )
        return self._has_enough_tasks(entry, tasks)

    def _occupancy_at(self, time, plans, nominations, gone):
        """The running jobs and the future allocations that hold something then. Nominees replace the jobs that are leaving."""
        nominations = [each for each in nominations if time < each.end or time <= self.now]
        there = [job for job in self.holders if time <= self.now or self.end_of(job) > time]
        there = [job for job in there if gone.get(job.id) not in ENDING_MODES]
        if nominations:
            there = [job for job in there if not self.is_leaving(job)]
        return there, [plan for plan in plans if plan.start <= time < plan.end] + nominations

    def _cotenants(self, name, there, future_allocations, gone):
        cotenants = [future.tenants[name] for future in future_allocations if name in future.tenants]
        for each in self.tenants[name]:
            if any(job is each.job for job in there):
                stopped = each.job.suspend_time or each.job.id in gone
                cotenants.append(replace(each, cpus=set()) if stopped else each)
        return cotenants

    def _cpus_of_suspended_victims(self, entry, name):
        """The CPUs of a preempted job that is suspended are only for the jobs that may preempt it."""
        victims = (
            each for each in self.tenants[name] if each.job.suspended_by and each.job.state is JobState.SUSPENDED
        )
        return {cpu for each in victims if not self.outranks(entry, each.job) for cpu in each.cpus}

    def _task_capacity(self, entry, name, cotenant_sets, closed_cpus=frozenset()):
        """How many of the job's tasks the node could take beside each of these sets of tenants."""
        job, request, hardware = entry.job, entry.job.spec.request, self._hardware(name)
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
        """A CPU that these others have."""
        for other in users:
            partition = self.partitions.get(other.partition)
            if not jobs_per_cpu(other.job, partition) or partition.priority_tier != entry.partition.priority_tier:
                return False
        return sum(other.partition == entry.partition.name for other in users) < jobs_per_cpu(
            entry.job, entry.partition
        )

    def _has_enough_tasks(self, entry, tasks):
        request = entry.job.spec.request
        if not all(tasks.get(name) for name in request.nodelist):
            return False
        if request.ntasks:
            return sum(tasks.values()) >= request.ntasks
        return sum(count > 0 for count in tasks.values()) >= request.min_nodes

    def earliest_start(self, entry, plans):
        """The first time at which it fits beside these plans, if every job uses all its time."""
        times = {self.end_of(job) for job in self.holders}
        times |= {each.end for each in (*plans, *self.nominations, *self.reservations.values())}
        for time in sorted({self.now, *(max(time, self.now + 0.001) for time in times)}):
            if self.fits(entry, time, entry.duration, plans=plans):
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
        """It leaves time for the longest grace."""
        gone = {job.id: "cancel" if self.is_leaving(job) else self.preempt_mode(entry, job) for job in self.holders}
        gone = {job: mode for job, mode in gone.items() if mode}
        if not any(self.preempt_mode(entry, self.jobs[job]) for job in gone):
            return False
        suspended = {job: mode for job, mode in gone.items() if mode == "suspend" or self.is_leaving(self.jobs[job])}
        if any(map(self.is_leaving, self.holders)) and self.fits(
            entry, self.now, entry.duration, closed, gone=suspended
        ):
            return False  # it may wait for those that are leaving anyway
        graces = [each.grace_time for each in (*self.partitions.values(), *self.qos.values())]
        graces += [job.grace_end_time - self.now for job in self.holders]
        if licenses_of(entry.job) and "reclaim_licenses" not in self.settings.preempt_parameters:
            held = sum(map(licenses_of, self.holders)) + sum(each.licenses for each in self.nominations)
            if held + licenses_of(entry.job) > sum(each.count for each in self.settings.licenses):
                return False
        return self.fits(entry, self.now, entry.duration + max(graces) + self.settings.kill_wait, closed, gone=gone)


def gpus_of(job):
    """On each node."""
    return sum(each.count for each in job.spec.request.gres_per_node)


def licenses_of(job):
    return sum(each.count for each in job.spec.request.licenses)


def jobs_per_cpu(job, partition):
    mode, _, count = partition.oversubscribe.partition(":") if partition else ("NO", "", "")
    asks = job.spec.request.oversubscribe and job.spec.request.exclusive != "NODE"
    return int(count) if mode == "FORCE" or (mode == "YES" and asks) else 0
