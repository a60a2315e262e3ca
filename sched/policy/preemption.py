"""Who may preempt whom, and how. A job's class is its partition or its QOS, as PreemptType says."""

from math import inf

from batchyard.sched.lifecycle import job_transitions
from batchyard.sched.model.events import StoredState
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.resources import NodeAllocation, Placement, Resources
from batchyard.sched.policy.base import Policy
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import FIRST_IN_QUEUE

CANCEL, REQUEUE, SUSPEND = "cancel", "requeue", "suspend"
_TIERS = 1 << 16


def precedence_of(cluster: ClusterState, job: Job, sched_class: SchedClass) -> int:
    """Higher comes first, whatever the priority: a QOS before those that it may preempt, and then by tier."""
    levels = cluster.preemption.levels
    return levels.get(job.spec.qos, 0) * _TIERS + sched_class.tier if levels else sched_class.tier


class Preemption(Policy):
    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        self.levels: dict[str, int] = {}
        self.running: dict[str, dict[int, int]] = {}  # by class, the priority of each job
        self.leaving: dict[int, float] = {}  # when the grace of each ends
        self.suspended_victims: set[int] = set()  # which it has suspended
        self.nominees: set[int] = set()  # the jobs that have a nomination
        self.unconfirmed: set[int] = set()  # those of them that may no longer fit where they are nominated
        self.refuted_at = -1  # in the timeline's changes; when a nomination last proved not to hold
        self._suspended: set[int] = set()  # by anyone
        self._by_qos, self._retry = False, inf

    def on_reconfigure(self) -> None:
        cluster = self.cluster
        self._by_qos, self.running = cluster.settings.preempt_type == "qos", {}
        known = cluster.assoc_mgr.qos if self._by_qos else {}
        self.levels = dict.fromkeys(known, 0)
        for _ in known:  # rounds enough for the longest chain, which also ends any loop
            self.levels = {
                name: max((self.levels.get(other, -1) + 1 for other in qos.preempt if other != name), default=0)
                for name, qos in known.items()
            }
        cluster.timeline.nominations.clear()  # the next pass restores them from the records
        for job in cluster.allocations:
            self.on_job_changed(cluster.jobs[job])

    def on_job_changed(self, job: Job) -> None:
        if job.nomination or job.id in self.nominees:
            self._note_nominee(job)
        if job.suspend_time or job.id in self._suspended:
            self._note_suspension(job)
        if not (self.cluster.settings.preempt_type or job.preempt_time) or not job.start_time:
            return
        members = self.running.setdefault(self.class_of(job), {})
        if job.active:
            if job.priority < members.get(job.id, 0):  # it may have become a victim
                self.cluster.queue.changed = True
            members[job.id] = job.priority
        elif job.id in members:
            del members[job.id]
            self.cluster.queue.changed = True  # a preemptor need no longer preempt it, and may now count on its place
            nominated = self.cluster.timeline.nominations.values()
            self.unconfirmed.update(plan.job for plan in nominated if not plan.by_node.keys().isdisjoint(job.nodes))
        (
            self.suspended_victims.add
            if job.suspended_by and job.state is JobState.SUSPENDED
            else self.suspended_victims.discard
        )(job.id)
        if job.grace_end_time and job.active:
            self.leaving[job.id] = job.grace_end_time
        else:
            self.leaving.pop(job.id, None)
        self.wake_time = min([self._retry, *self.leaving.values()])

    def _note_nominee(self, job: Job) -> None:
        cluster = self.cluster
        if job.nomination and job.state is JobState.PENDING:
            self.nominees.add(job.id)
            return
        job.nomination = None
        self.nominees.discard(job.id)
        self.unconfirmed.discard(job.id)
        if plan := cluster.timeline.nominations.pop(job.id, None):
            cluster.node_table.freed |= plan.nodes
            cluster.timeline.drop_behind(FIRST_IN_QUEUE, list(plan.by_node), 0, inf)
            if not job.active and (cluster.limits.active or job.spec.array_throttle):  # it has counted as running
                cluster.queue.unblock()

    def _note_suspension(self, job: Job) -> None:
        """Plans take no account of a suspended job's CPUs, and those may be kept for it until it goes on or ends."""
        if job.state is JobState.SUSPENDED:
            self._suspended.add(job.id)
        elif job.id in self._suspended:
            self._suspended.remove(job.id)
            self.cluster.timeline.drop_behind(FIRST_IN_QUEUE, job.nodes, 0, inf)
            self.cluster.node_table.freed |= self.cluster.node_table.bitmap_of(job.nodes)

    def tick(self) -> None:
        cluster = self.cluster
        if self._retry <= cluster.now:
            self._retry, cluster.queue.changed = inf, True
        for job in [cluster.jobs[job] for job in self.leaving]:
            if job.grace_end_time <= cluster.now:
                job_transitions.preempt(cluster, job)
            self.on_job_changed(job)
        self.wake_time = min([self._retry, *self.leaving.values()])

    def classes_below(self, job: Job, sched_class: SchedClass) -> dict[str, int]:
        """Those that it may preempt, each with its standing."""
        cluster, partitions = self.cluster, self.cluster.node_table.partitions
        if not cluster.settings.preempt_type:
            return {}
        if not self._by_qos:
            return {
                name: each.priority_tier for name, each in partitions.items() if each.priority_tier < sched_class.tier
            }
        known = cluster.assoc_mgr.qos
        if not (qos := known.get(job.spec.qos)):
            return {}
        within = [qos.name] * ("within" in (*qos.preempt_mode, *cluster.settings.preempt_mode))
        return {name: known[name].priority for name in (*qos.preempt, *within) if name in known}

    def class_of(self, job: Job) -> str:
        return job.spec.qos if self._by_qos else job.partition

    def mode(self, victim: Job, job: Job) -> str:
        """How the job may now preempt one of a class below it; empty if it may not."""
        cluster, settings = self.cluster, self.cluster.settings
        qos, partition = cluster.assoc_mgr.qos.get(victim.spec.qos), cluster.node_table.partitions.get(victim.partition)
        own = (qos.preempt_mode if qos else ()) if self._by_qos else partition.preempt_mode if partition else ()
        inherits = own is None or (self._by_qos and not set(own) - {"within", "priority", "cluster"})
        modes = settings.preempt_mode if own is None or inherits else own
        by_priority = "priority" in (*(own or ()), *settings.preempt_mode)
        if (by_priority and victim.priority >= job.priority) or self._outranks_within(victim, job):
            return ""
        exempt = next((each for each in settings.preempt_parameters if each.startswith("min_exempt_priority=")), "")
        if (limit := exempt.partition("=")[2]).isdecimal() and victim.priority >= int(limit[:20]):
            return ""
        mode = next((each for each in (SUSPEND, REQUEUE, CANCEL) if each in modes), "")
        least = qos.preempt_exempt_time if qos and qos.preempt_exempt_time is not None else settings.preempt_exempt_time
        if mode in (CANCEL, REQUEUE) and (ready := victim.start_time + (least or 0)) > cluster.now:
            self._retry = min(self._retry, ready)
            self.wake_time = min(self.wake_time, ready)
            return ""
        return CANCEL if mode == REQUEUE and not victim.spec.requeue else mode

    def grace(self, victim: Job) -> int:
        known = self.cluster.assoc_mgr.qos if self._by_qos else self.cluster.node_table.partitions
        return source.grace_time if (source := known.get(self.class_of(victim))) else 0

    def kept_from(self, job: Job, sched_class: SchedClass, node: str, holders: dict[int, Resources]) -> list[Resources]:
        """The CPUs of a job that was suspended stay its own, but for the jobs that may preempt it."""
        asleep = [self.cluster.jobs[each] for each in holders if each in self.suspended_victims]
        below = self.classes_below(job, sched_class) if asleep else {}
        safe = (each for each in asleep if self.class_of(each) not in below or self._outranks_within(each, job))
        theirs = (share for each in safe for share in each.placement)
        return [Resources(share.resources.cpus) for share in theirs if share.node == node]

    def _outranks_within(self, victim: Job, job: Job) -> bool:
        """Under WITHIN, only a higher priority preempts a job of the same QOS."""
        return self._by_qos and victim.spec.qos == job.spec.qos and victim.priority >= job.priority

    def resume(self) -> None:
        """Each job that it suspended goes on once its CPUs are its own again, the longest asleep first."""
        for job in sorted((self.cluster.jobs[each] for each in self.suspended_victims), key=_time_asleep):
            if not any(self._is_taken(job, share) for share in job.placement):
                job_transitions.resume(self.cluster, job)

    def _is_taken(self, job: Job, share: NodeAllocation) -> bool:
        """Whether another job has, or is to have, some of the CPUs of a suspended job's share."""
        cluster, cpus = self.cluster, share.resources.cpus
        for nominee in map(cluster.jobs.__getitem__, self.nominees):
            if nominee.nomination and _cpus_on(share.node, nominee.nomination.placement) & cpus:
                return True
        holders = node.resources.holders if (node := cluster.node_table.nodes.get(share.node)) else {}
        for other in (cluster.jobs[each] for each in holders if each != job.id):
            came_since = other.start_time >= job.suspend_time
            if other.id in self.suspended_victims:  # a preemptor that was suspended in its turn goes on first
                if (
                    came_since
                    and _time_asleep(other) > _time_asleep(job)
                    and _cpus_on(share.node, other.placement) & cpus
                ):
                    return True
            # An older job of its own class only oversubscribes them, as it did before.
            elif holders[other.id].cpus & cpus and (came_since or self.class_of(other) != self.class_of(job)):
                return True
        return False


def _time_asleep(job: Job) -> tuple[float, int]:
    """The longest asleep comes first."""
    return job.suspend_time, job.id


def _cpus_on(node: str, placement: Placement) -> int:
    return next((share.resources.cpus for share in placement if share.node == node), 0)
