"""Who may preempt whom, and how. These are only verdicts: scheduler/preempt.py carries preemption out.

A job's preemption class is its partition or its QOS, as PreemptType says.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum

from batchyard.sched.model.accounts import preempt_exempt_time
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import NodeAllocation, Placement, Resources
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass

_TIERS = 1 << 16  # more than any PriorityTier
_MODE_MODIFIERS = frozenset(
    {"within", "priority", "cluster"}
)  # the words of a PreemptMode that are not themselves modes
_MAX_DIGITS = 20


class PreemptMode(StrEnum):
    """What happens to a victim. Where the configuration names several, the first of these applies."""

    SUSPEND = "suspend"
    REQUEUE = "requeue"
    CANCEL = "cancel"


def _is_by_qos(cluster: ClusterState) -> bool:
    return cluster.settings.preempt_type == "qos"


def preemption_class(cluster: ClusterState, job: Job) -> str:
    return job.spec.qos if _is_by_qos(cluster) else job.partition


# The order of the queue.


def qos_levels(cluster: ClusterState) -> dict[str, int]:
    """Under preempt/qos, a level for each QOS that is above those of all that it may preempt."""
    all_qos = cluster.assoc_mgr.qos if _is_by_qos(cluster) else {}
    levels = dict.fromkeys(all_qos, 0)
    for _ in all_qos:  # enough rounds for the longest chain, and a bound where they preempt each other in a circle
        levels = {
            name: max((levels.get(other, -1) + 1 for other in qos.preempt if other != name), default=0)
            for name, qos in all_qos.items()
        }
    return levels


def precedence_of(cluster: ClusterState, job: Job, sched_class: SchedClass) -> int:
    """Higher comes first, whatever the priority: a QOS before those that it may preempt, and then by tier."""
    return cluster.preemption.qos_levels.get(job.spec.qos, 0) * _TIERS + sched_class.tier


# Victims.


def preemptable_classes(cluster: ClusterState, job: Job, sched_class: SchedClass) -> dict[str, int]:
    """The preemption classes whose jobs this one may preempt, each with its priority: the tier, or that of the QOS."""
    if not cluster.settings.preempt_type:
        return {}
    if not _is_by_qos(cluster):
        partitions = cluster.node_table.partitions
        return {name: each.priority_tier for name, each in partitions.items() if each.priority_tier < sched_class.tier}
    all_qos = cluster.assoc_mgr.qos
    qos = all_qos.get(job.spec.qos)
    if not qos:
        return {}
    names = list(qos.preempt)
    if "within" in qos.preempt_mode or "within" in cluster.settings.preempt_mode:
        names.append(qos.name)
    return {name: all_qos[name].priority for name in names if name in all_qos}


def preempt_mode(cluster: ClusterState, victim: Job, preemptor: Job) -> PreemptMode | None:
    """How a job of a preemptable class is preempted, if it may be. `exempt_until` says from when."""
    configured = _configured_modes(cluster, victim)
    if "priority" in configured and victim.priority >= preemptor.priority:
        return None
    if _is_protected_within_qos(cluster, victim, preemptor) or _has_exempt_priority(cluster, victim):
        return None
    for mode in PreemptMode:
        if mode in configured:
            return PreemptMode.CANCEL if mode is PreemptMode.REQUEUE and not victim.spec.requeue else mode
    return None


def _configured_modes(cluster: ClusterState, victim: Job) -> set[str]:
    """The words of PreemptMode for the victim's class. PRIORITY counts wherever it is set."""
    for_cluster = set(cluster.settings.preempt_mode)
    if _is_by_qos(cluster):
        qos = cluster.assoc_mgr.qos.get(victim.spec.qos)
        own = set(qos.preempt_mode if qos else ())
        if own <= _MODE_MODIFIERS:
            return own | for_cluster
    else:
        partition = cluster.node_table.partitions.get(victim.partition)
        for_partition = partition.preempt_mode if partition else ()
        if for_partition is None:
            return for_cluster
        own = set(for_partition)
    return own | (for_cluster & {"priority"})


def _is_protected_within_qos(cluster: ClusterState, victim: Job, preemptor: Job) -> bool:
    """Under WITHIN, only a higher priority preempts a job of the same QOS."""
    return _is_by_qos(cluster) and victim.spec.qos == preemptor.spec.qos and victim.priority >= preemptor.priority


def _has_exempt_priority(cluster: ClusterState, victim: Job) -> bool:
    for parameter in cluster.settings.preempt_parameters:
        if parameter.startswith("min_exempt_priority="):
            value = parameter.removeprefix("min_exempt_priority=")
            return value.isdecimal() and victim.priority >= int(value[:_MAX_DIGITS])
    return False


def exempt_until(cluster: ClusterState, victim: Job) -> float:
    """Until this time PreemptExemptTime keeps the job from being cancelled or requeued. It may be suspended before."""
    partition = cluster.node_table.partitions.get(victim.partition)
    all_qos = cluster.assoc_mgr.qos_by_precedence(victim.spec.qos, partition)
    return victim.start_time + preempt_exempt_time(all_qos, cluster.settings)


def grace_time(cluster: ClusterState, victim: Job) -> int:
    classes = cluster.assoc_mgr.qos if _is_by_qos(cluster) else cluster.node_table.partitions
    own = classes.get(preemption_class(cluster, victim))
    return own.grace_time if own else 0


# The CPUs of suspended victims.


def cpus_kept_from(
    cluster: ClusterState, job: Job, sched_class: SchedClass, node_name: str, holders: Iterable[int]
) -> list[Resources]:
    """The CPUs of a suspended victim stay its own, except against the jobs that may preempt it."""
    victims = [cluster.jobs[job_id] for job_id in holders if job_id in cluster.preemption.suspended_victims]
    if not victims:
        return []
    preemptable = preemptable_classes(cluster, job, sched_class)
    kept = []
    for victim in victims:
        if preemption_class(cluster, victim) not in preemptable or _is_protected_within_qos(cluster, victim, job):
            kept += [Resources(each.resources.cpus) for each in victim.placement if each.node == node_name]
    return kept


def suspension_order(job: Job) -> tuple[float, int]:
    """Sorts the job that has been suspended longest first."""
    return job.suspend_time, job.id


def may_resume(cluster: ClusterState, victim: Job) -> bool:
    """Whether the CPUs of a suspended victim are its own again."""
    return not any(_are_cpus_taken(cluster, victim, allocation) for allocation in victim.placement)


def _are_cpus_taken(cluster: ClusterState, victim: Job, allocation: NodeAllocation) -> bool:
    """Whether another job has, or is to have, some of the CPUs of a suspended victim on one node."""
    cpus = allocation.resources.cpus
    for nominee_id in cluster.preemption.nominees:
        nomination = cluster.jobs[nominee_id].nomination
        if nomination and _cpus_on(allocation.node, nomination.placement) & cpus:
            return True
    node = cluster.node_table.nodes.get(allocation.node)
    holders: Mapping[int, Resources] = node.resources.holders if node else {}
    for other_id, held in holders.items():
        if other_id == victim.id:
            continue
        other = cluster.jobs[other_id]
        started_since = other.start_time >= victim.suspend_time
        if other_id in cluster.preemption.suspended_victims:
            # A preemptor that was suspended in its turn resumes first.
            resumes_first = started_since and suspension_order(other) > suspension_order(victim)
            if resumes_first and _cpus_on(allocation.node, other.placement) & cpus:
                return True
        elif held.cpus & cpus:
            # An older job of the victim's own class only oversubscribes the CPUs, as it did before.
            is_same_class = preemption_class(cluster, other) == preemption_class(cluster, victim)
            if started_since or not is_same_class:
                return True
    return False


def _cpus_on(node_name: str, placement: Placement) -> int:
    return next((allocation.resources.cpus for allocation in placement if allocation.node == node_name), 0)
