"""The limits that bind a job, picked from its QOS and associations by Slurm's order of precedence."""

from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.accounts import Association, Qos
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.tres import JOB_COUNT
from batchyard.sched.policy.fairshare import holders, tres
from batchyard.sched.state.cluster import ClusterState


class LimitKind(Enum):
    SIZE = auto()  # these four are of one job
    LEAST_SIZE = auto()
    NODE_SIZE = auto()
    TIME = auto()
    HELD = auto()  # these three are of all that run, or ran
    TIME_TO_RUN = auto()
    TIME_USED = auto()
    SUBMITTED = auto()
    ACCRUING = auto()


class _Limit(NamedTuple):
    measure: LimitKind
    reason: str  # with who set it, and the TRES
    per: str = ""  # user or account, within a QOS
    overrides: str = ""  # an association's limit of another name


_LIMITS = {
    "GrpJobs": _Limit(LimitKind.HELD, "{0}GrpJobsLimit"),
    "GrpJobsAccrue": _Limit(LimitKind.ACCRUING, ""),
    "GrpSubmitJobs": _Limit(LimitKind.SUBMITTED, "{0}GrpSubmitJobsLimit"),
    "GrpWall": _Limit(LimitKind.TIME_USED, "{0}GrpWallLimit"),
    "GrpTRESMins": _Limit(LimitKind.TIME_USED, "{0}Grp{1}Minutes"),
    "GrpTRES": _Limit(LimitKind.HELD, "{0}Grp{1}"),
    "GrpTRESRunMins": _Limit(LimitKind.TIME_TO_RUN, "{0}Grp{1}RunMinutes"),
    "MaxJobs": _Limit(LimitKind.HELD, "AssocMaxJobsLimit"),
    "MaxJobsAccrue": _Limit(LimitKind.ACCRUING, ""),
    "MaxSubmitJobs": _Limit(LimitKind.SUBMITTED, "AssocMaxSubmitJobLimit"),
    "MaxJobsPerAccount": _Limit(LimitKind.HELD, "MaxJobsPerAccount", "account"),
    "MaxJobsPerUser": _Limit(LimitKind.HELD, "QOSMaxJobsPerUserLimit", "user", "MaxJobs"),
    "MaxJobsAccruePerAccount": _Limit(LimitKind.ACCRUING, "", "account"),
    "MaxJobsAccruePerUser": _Limit(LimitKind.ACCRUING, "", "user", "MaxJobsAccrue"),
    "MaxSubmitJobsPerAccount": _Limit(LimitKind.SUBMITTED, "MaxSubmitJobsPerAccount", "account"),
    "MaxSubmitJobsPerUser": _Limit(LimitKind.SUBMITTED, "QOSMaxSubmitJobPerUserLimit", "user", "MaxSubmitJobs"),
    "MaxWall": _Limit(LimitKind.TIME, "{0}MaxWallDurationPerJobLimit"),
    "MaxTRESMins": _Limit(LimitKind.TIME, "{0}Max{1}MinutesPerJob"),
    "MaxTRES": _Limit(LimitKind.SIZE, "{0}Max{1}PerJob"),
    "MaxTRESPerNode": _Limit(LimitKind.NODE_SIZE, "{0}Max{1}PerNode"),
    "MaxTRESPerAccount": _Limit(LimitKind.HELD, "Max{1}PerAccount", "account"),
    "MaxTRESPerUser": _Limit(LimitKind.HELD, "QOSMax{1}PerUser", "user"),
    "MaxTRESRunMinsPerAccount": _Limit(LimitKind.TIME_TO_RUN, "Max{1}RunMinsPerAccount", "account"),
    "MaxTRESRunMinsPerUser": _Limit(LimitKind.TIME_TO_RUN, "Max{1}RunMinsPerUser", "user"),
    "MinTRES": _Limit(LimitKind.LEAST_SIZE, "QOSMin{1}"),
}
_WORDS = {"cpu": "Cpu", "node": "Node", "billing": "Billing", "energy": "Energy", "gres": "GRES", "license": "License"}
_IRREGULAR = {  # endings of reasons
    **{end: f"{end}Limit" for end in ("GrpCpu", "GrpMem", "GrpNode", "CpuMinutesPerJob", "CpuPerJob", "NodePerJob")},
    **{end: f"{end}Limit" for end in ("MaxCpuPerUser", "MaxNodePerUser")},
    "GrpMemory": "GrpMemLimit",
    "GrpCpuMinutes": "GrpCPUMinutesLimit",
    "GrpCpuRunMinutes": "GrpCPURunMinutesLimit",
    "MinCpu": "MinCpuNotSatisfied",
}
TIME_LIMIT_KINDS = LimitKind.TIME, LimitKind.TIME_TO_RUN, LimitKind.TIME_USED


class TresLimit(NamedTuple):
    measure: LimitKind
    tres: str
    amount: float  # times are in seconds
    reason: str
    meter: str
    holder: Hashable  # whose jobs count together
    name: str  # as sacctmgr spells it


class EffectiveLimits:
    """For the jobs of one user, association and QOS in one partition."""

    def __init__(self, cluster: ClusterState, spec: JobSpec, uid: int, partition: PartitionConf | None) -> None:
        own, both = cluster.assoc_mgr.qos.get(spec.qos), holders.qos_in_order(cluster, spec.qos, partition)
        self.usage_factor = own.usage_factor if own else 1
        self.safe_factor = self.usage_factor if own and "UsageFactorSafe" in own.flags else 1
        self.denies = any("DenyOnLimit" in qos.flags for qos in both)
        thresholds = (qos.usage_threshold for qos in both if "EnforceUsageThreshold" in qos.flags)
        self.threshold = next(filter(None, thresholds), 0)
        counted: set[Hashable] = set()  # a job counts also against a limit that does not bind it
        rules: list[TresLimit] = []
        settled: set[tuple[str, str]] = set()
        for qos in both:
            relative = partition if partition and partition.qos == qos.name else None
            for rule in _of_qos(cluster, qos, {"user": uid, "account": spec.account}, relative):
                counted.add(rule.holder)
                if (rule.name, rule.tres) not in settled and (qos is own or rule.measure is not LimitKind.ACCRUING):
                    settled |= {(rule.name, rule.tres), (_LIMITS[rule.name].overrides, rule.tres)}
                    rules.append(rule)
        line = list(holders.lineage(cluster, spec.association)) if "limits" in cluster.settings.enforce else []
        for rule in _of_associations(line, own.limit_factor if own else None):
            counted.add(rule.holder)
            if (rule.name, rule.tres) not in settled:
                rules.append(rule)
                if rule.name.startswith("Max"):  # the nearest counts, whereas every group above has its say
                    settled.add((rule.name, rule.tres))
        self.holders = frozenset(counted)
        self.submitting = [rule for rule in rules if rule.measure is LimitKind.SUBMITTED]
        self.accruing = [rule for rule in rules if rule.measure is LimitKind.ACCRUING]
        self.running = [rule for rule in rules if rule.measure not in (LimitKind.SUBMITTED, LimitKind.ACCRUING)]


def _of_qos(
    cluster: ClusterState, qos: Qos, scopes: dict[str, int | str], partition: PartitionConf | None
) -> Iterator[TresLimit]:
    totals = None
    if "Relative" in qos.flags:
        totals = tres.totals(cluster, partition)
    for rule in _rules(qos):
        if totals and rule.tres != JOB_COUNT and rule.measure not in TIME_LIMIT_KINDS:
            rule = rule._replace(amount=rule.amount / 100 * totals.get(rule.tres, 0))
        if not (per := _LIMITS[rule.name].per):
            yield rule
        elif scopes[per] != "":
            yield rule._replace(holder=(rule.meter, scopes[per]))


def _of_associations(line: list[Association], factor: float | None) -> Iterator[TresLimit]:
    for association in line:
        for rule in _rules(association):
            if factor and rule.tres != JOB_COUNT:
                rule = rule._replace(amount=rule.amount * factor)
            if rule.name.startswith("Max"):
                yield rule._replace(holder=holders.counter_name(line[0]))
            elif association.parent or rule.measure is not LimitKind.TIME_USED:
                yield rule


def _rules(setter: Association | Qos) -> Iterator[TresLimit]:
    meter, who = holders.counter_name(setter), "QOS" if isinstance(setter, Qos) else "Assoc"
    for name, limit in _LIMITS.items() if setter.limits else ():
        for key, amount in setter.limits.get(name, {}).items():
            seconds = 60 if limit.measure in TIME_LIMIT_KINDS else 1
            reason = _reason(limit.reason, who, key.lower().partition("/")[0])
            yield TresLimit(limit.measure, key.lower(), float(amount) * seconds, reason, meter, meter, name)


def _reason(pattern: str, who: str, kind: str) -> str:
    memory = "Memory" if who == "QOS" else "Mem"
    reason = pattern.format(who, memory if kind == "mem" else _WORDS.get(kind, "Unknown"))
    return next((reason.removesuffix(end) + new for end, new in _IRREGULAR.items() if reason.endswith(end)), reason)
