"""Which limits bind a job, by Slurm's order of precedence.

For each limit and TRES, the first of these that sets it wins:

    1. the partition's QOS
    2. the job's QOS (which comes first under OverPartQOS)
    3. the job's association, and then each of its ancestors up to the root

There is one exception: unless a QOS sets it, a Grp limit binds at every level of the associations, since each level is
a different group of jobs. The limits of associations count only under AccountingStorageEnforce=limits.
"""

from collections.abc import Iterator
from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.accounts import Association, Qos
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.tres import JOB_COUNT
from batchyard.sched.policy.tres import total_tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import TIME_LIMIT_KINDS, EffectiveLimits, GroupKey, LimitKind, TresLimit
from batchyard.sched.state.usage import counter_name


class _LimitDefinition(NamedTuple):
    kind: LimitKind
    reason: str  # a pattern, in which {who} is Assoc or QOS
    per: str = ""  # "user" or "account", for a limit that binds each of those within a QOS
    overrides: str = ""  # an association's limit that has another name


# In the order in which they are checked.
_LIMITS = {
    "GrpJobs": _LimitDefinition(LimitKind.IN_USE, "{who}GrpJobsLimit"),
    "GrpJobsAccrue": _LimitDefinition(LimitKind.ACCRUING, ""),
    "GrpSubmitJobs": _LimitDefinition(LimitKind.SUBMITTED, "{who}GrpSubmitJobsLimit"),
    "GrpWall": _LimitDefinition(LimitKind.TIME_USED, "{who}GrpWallLimit"),
    "GrpTRESMins": _LimitDefinition(LimitKind.TIME_USED, "{who}Grp{tres}Minutes"),
    "GrpTRES": _LimitDefinition(LimitKind.IN_USE, "{who}Grp{tres}"),
    "GrpTRESRunMins": _LimitDefinition(LimitKind.TIME_TO_RUN, "{who}Grp{tres}RunMinutes"),
    "MaxJobs": _LimitDefinition(LimitKind.IN_USE, "AssocMaxJobsLimit"),
    "MaxJobsAccrue": _LimitDefinition(LimitKind.ACCRUING, ""),
    "MaxSubmitJobs": _LimitDefinition(LimitKind.SUBMITTED, "AssocMaxSubmitJobLimit"),
    "MaxJobsPerAccount": _LimitDefinition(LimitKind.IN_USE, "MaxJobsPerAccount", "account"),
    "MaxJobsPerUser": _LimitDefinition(LimitKind.IN_USE, "QOSMaxJobsPerUserLimit", "user", "MaxJobs"),
    "MaxJobsAccruePerAccount": _LimitDefinition(LimitKind.ACCRUING, "", "account"),
    "MaxJobsAccruePerUser": _LimitDefinition(LimitKind.ACCRUING, "", "user", "MaxJobsAccrue"),
    "MaxSubmitJobsPerAccount": _LimitDefinition(LimitKind.SUBMITTED, "MaxSubmitJobsPerAccount", "account"),
    "MaxSubmitJobsPerUser": _LimitDefinition(
        LimitKind.SUBMITTED, "QOSMaxSubmitJobPerUserLimit", "user", "MaxSubmitJobs"
    ),
    "MaxWall": _LimitDefinition(LimitKind.TIME_PER_JOB, "{who}MaxWallDurationPerJobLimit"),
    "MaxTRESMins": _LimitDefinition(LimitKind.TIME_PER_JOB, "{who}Max{tres}MinutesPerJob"),
    "MaxTRES": _LimitDefinition(LimitKind.MAX_PER_JOB, "{who}Max{tres}PerJob"),
    "MaxTRESPerNode": _LimitDefinition(LimitKind.MAX_PER_NODE, "{who}Max{tres}PerNode"),
    "MaxTRESPerAccount": _LimitDefinition(LimitKind.IN_USE, "Max{tres}PerAccount", "account"),
    "MaxTRESPerUser": _LimitDefinition(LimitKind.IN_USE, "QOSMax{tres}PerUser", "user"),
    "MaxTRESRunMinsPerAccount": _LimitDefinition(LimitKind.TIME_TO_RUN, "Max{tres}RunMinsPerAccount", "account"),
    "MaxTRESRunMinsPerUser": _LimitDefinition(LimitKind.TIME_TO_RUN, "Max{tres}RunMinsPerUser", "user"),
    "MinTRES": _LimitDefinition(LimitKind.MIN_PER_JOB, "QOSMin{tres}"),
}

# How a reason spells each type of TRES.
_TRES_IN_REASONS = {
    "cpu": "Cpu",
    "mem": "Mem",
    "node": "Node",
    "billing": "Billing",
    "energy": "Energy",
    "gres": "GRES",
    "license": "License",
}
# Where Slurm's reasons depart from the patterns: the regular ending, and Slurm's.
_IRREGULAR_ENDINGS = {
    "GrpCpu": "GrpCpuLimit",
    "GrpMem": "GrpMemLimit",
    "GrpMemory": "GrpMemLimit",
    "GrpNode": "GrpNodeLimit",
    "GrpCpuMinutes": "GrpCPUMinutesLimit",
    "GrpCpuRunMinutes": "GrpCPURunMinutesLimit",
    "CpuMinutesPerJob": "CpuMinutesPerJobLimit",
    "CpuPerJob": "CpuPerJobLimit",
    "NodePerJob": "NodePerJobLimit",
    "MaxCpuPerUser": "MaxCpuPerUserLimit",
    "MaxNodePerUser": "MaxNodePerUserLimit",
    "MinCpu": "MinCpuNotSatisfied",
}


def effective_limits(
    cluster: ClusterState, spec: JobSpec, uid: int, partition: PartitionConf | None
) -> EffectiveLimits:
    """Return the limits that bind a job of this user in this partition."""
    key = uid, spec.association, spec.account, spec.qos, partition.name if partition else None
    cache = cluster.limits.cache.effective_limits
    limits = cache.get(key)
    if not limits:
        limits = cache[key] = _resolve(cluster, spec, uid, partition)
    return limits


def _resolve(cluster: ClusterState, spec: JobSpec, uid: int, partition: PartitionConf | None) -> EffectiveLimits:
    job_qos = cluster.assoc_mgr.qos.get(spec.qos)
    all_qos = cluster.assoc_mgr.qos_by_precedence(spec.qos, partition)
    binding: list[TresLimit] = []
    groups: set[GroupKey] = set()
    overridden: set[tuple[str, str]] = set()  # by the limit's name and TRES

    for qos in all_qos:
        for limit in _qos_limits(cluster, qos, uid, spec.account, partition):
            groups.add(limit.group)
            # A job accrues age for all its partitions at once, so a partition's QOS cannot limit that.
            applies = qos is job_qos or limit.kind is not LimitKind.ACCRUING
            if applies and (limit.name, limit.tres) not in overridden:
                binding.append(limit)
                overridden.add((limit.name, limit.tres))
                overridden.add((_LIMITS[limit.name].overrides, limit.tres))

    if "limits" in cluster.settings.enforce:
        lineage = list(cluster.assoc_mgr.lineage(spec.association))
        for limit in _association_limits(lineage, job_qos.limit_factor if job_qos else None):
            groups.add(limit.group)
            if (limit.name, limit.tres) not in overridden:
                binding.append(limit)
                if not limit.name.startswith("Grp"):
                    overridden.add((limit.name, limit.tres))

    usage_factor = job_qos.usage_factor if job_qos else 1
    thresholds = [qos.usage_threshold for qos in all_qos if "EnforceUsageThreshold" in qos.flags]
    return EffectiveLimits(
        on_submit=[limit for limit in binding if limit.kind is LimitKind.SUBMITTED],
        on_accrue=[limit for limit in binding if limit.kind is LimitKind.ACCRUING],
        on_start=[limit for limit in binding if limit.kind not in (LimitKind.SUBMITTED, LimitKind.ACCRUING)],
        groups=frozenset(groups),
        usage_factor=usage_factor,
        safe_usage_factor=usage_factor if job_qos and "UsageFactorSafe" in job_qos.flags else 1,
        deny_on_limit=any("DenyOnLimit" in qos.flags for qos in all_qos),
        usage_threshold=next((threshold for threshold in thresholds if threshold), 0),
    )


def _qos_limits(
    cluster: ClusterState, qos: Qos, uid: int, account: str, partition: PartitionConf | None
) -> Iterator[TresLimit]:
    """Under the flag Relative, amounts of TRES are percentages: of the QOS's partition, or else of the cluster."""
    totals = None
    if "Relative" in qos.flags:
        totals = total_tres(cluster, partition if partition and partition.qos == qos.name else None)
    for limit in _own_limits(qos):
        if totals and limit.tres != JOB_COUNT and limit.kind not in TIME_LIMIT_KINDS:
            limit = limit._replace(amount=limit.amount / 100 * totals.get(limit.tres, 0))
        per = _LIMITS[limit.name].per
        if not per:
            yield limit
        elif per == "user":
            yield limit._replace(group=(limit.counter, uid))
        elif account:
            yield limit._replace(group=(limit.counter, account))


def _association_limits(lineage: list[Association], limit_factor: float | None) -> Iterator[TresLimit]:
    """Yield the limits of an association and its ancestors, with the TRES scaled by the QOS's LimitFactor."""
    for association in lineage:
        for limit in _own_limits(association):
            if limit_factor and limit.tres != JOB_COUNT:
                limit = limit._replace(amount=limit.amount * limit_factor)
            if not limit.name.startswith("Grp"):  # it is inherited, and so binds the job's own association alone
                yield limit._replace(group=counter_name(lineage[0]))
            elif association.parent or limit.kind is not LimitKind.TIME_USED:  # the root's past usage is not limited
                yield limit


def _own_limits(record: Association | Qos) -> Iterator[TresLimit]:
    if not record.limits:
        return
    counter = counter_name(record)
    who = "QOS" if isinstance(record, Qos) else "Assoc"
    for name, definition in _LIMITS.items():
        for tres_name, stored_amount in record.limits.get(name, {}).items():
            tres_name = tres_name.lower()
            amount = float(stored_amount)
            if definition.kind in TIME_LIMIT_KINDS:
                amount *= 60  # sacctmgr keeps minutes
            reason = _compose_reason(definition.reason, who, tres_name)
            yield TresLimit(definition.kind, tres_name, amount, reason, counter=counter, group=counter, name=name)


def _compose_reason(pattern: str, who: str, tres_name: str) -> str:
    """Spell a limit's pending reason as Slurm does, such as AssocGrpCpuLimit or QOSMaxMemoryPerJob."""
    tres = _TRES_IN_REASONS.get(tres_name.partition("/")[0], "Unknown")
    if tres == "Mem" and who == "QOS":
        tres = "Memory"
    reason = pattern.format(who=who, tres=tres)
    for regular, irregular in _IRREGULAR_ENDINGS.items():
        if reason.endswith(regular):
            return reason.removesuffix(regular) + irregular
    return reason
