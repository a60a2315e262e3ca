"""Which association, QOS and WCKey a job gets, and whether it may still use them.

AccountingStorageEnforce decides what is refused. Where it enforces nothing and sacctmgr has never been used, a job may
name any account and QOS. Once sacctmgr has been used, a name that is not known gives way to the user's default, since
the job would otherwise evade the limits.
"""

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.accounts import BAD_ACCOUNT, BAD_QOS, NORMAL_QOS, Association
from batchyard.sched.model.job import Identity, Job, JobSpec, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import Refused
from batchyard.sched.state.cluster import ClusterState


def admit(cluster: ClusterState, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
    """Return a submission, or an update of `job`, with its association, account, QOS and WCKey; or raise Refused."""
    spec = replace(spec, account=spec.account.lower(), qos=spec.qos.lower())  # as sacctmgr keeps all names
    if job and _accounting_fields(spec) == _accounting_fields(job.spec):
        return replace(spec, association=job.spec.association)
    assoc_mgr = cluster.assoc_mgr
    enforced = "associations" in cluster.settings.enforce
    association = assoc_mgr.find(owner, spec.account, spec.partitions)
    if not association and enforced:
        wanted = f"with the account '{spec.account}'" if spec.account else "by default"
        raise Refused(BAD_ACCOUNT, f"user {owner.name} has no association {wanted} in {','.join(spec.partitions)}")
    if not association and assoc_mgr.in_use:
        association = assoc_mgr.find(owner, "", spec.partitions)
    return replace(
        spec,
        account=association.account if association and (assoc_mgr.in_use or enforced) else spec.account,
        association=association.id if association else 0,
        qos=_choose_qos(cluster, spec, owner, association, is_update=bool(job)),
        wckey=_choose_wckey(cluster, spec.wckey, owner),
    )


def pending_reason(cluster: ClusterState, job: Job, partition: PartitionConf) -> str:
    """Return why the job's association or QOS keeps it out of the partition's queue, if it does."""
    spec = job.spec
    enforced = "associations" in cluster.settings.enforce
    association = cluster.assoc_mgr.associations.get(spec.association)
    if not association and (spec.association or enforced):
        return PendingReason.INVALID_ACCOUNT
    if enforced and len(spec.partitions) > 1 and not cluster.assoc_mgr.find(job.owner, spec.account, [partition.name]):
        return PendingReason.INVALID_ACCOUNT
    if spec.qos and _qos_reject_reason(cluster, spec.qos, association):
        return PendingReason.INVALID_QOS
    if not _partition_allows_qos(partition, spec.qos, job.owner):
        return PendingReason.QOS_NOT_ALLOWED
    return ""


def refreshed_spec(cluster: ClusterState, job: Job, first_use: bool) -> JobSpec:
    """Return the job's spec after a change by sacctmgr. A pending job takes up an association that was added later.

    `first_use` is set for the first change ever. Until then a job could name any QOS, so an unknown one is replaced.
    """
    assoc_mgr = cluster.assoc_mgr
    spec = job.spec
    if job.state is JobState.PENDING and (association := assoc_mgr.find(job.owner, spec.account, spec.partitions)):
        spec = replace(spec, association=association.id, account=association.account)
    if first_use and spec.qos not in assoc_mgr.qos:
        spec = replace(spec, qos=_default_qos(cluster, assoc_mgr.associations.get(spec.association)))
    return spec


def may_reserve(cluster: ClusterState, job: Job) -> bool:
    """Whether backfill may reserve resources for the job, by its QOS's flag NoReserve and by MinPrioThreshold."""
    assoc_mgr = cluster.assoc_mgr
    if not assoc_mgr.in_use:
        return True
    qos = assoc_mgr.qos.get(job.spec.qos)
    if qos and "NoReserve" in qos.flags:
        return False
    threshold = qos.limits.get("MinPrioThreshold") if qos else None
    if not threshold and (association := assoc_mgr.associations.get(job.spec.association)):
        threshold = assoc_mgr.with_inherited(association).limits.get("MinPrioThreshold")
    return job.priority >= (threshold[""] if threshold else 0)


def _accounting_fields(spec: JobSpec) -> tuple[object, ...]:
    """The fields that the choice depends on. An update that changes none of them is not checked again."""
    return spec.account, spec.qos, spec.wckey, spec.partitions, spec.reservation


def _choose_qos(
    cluster: ClusterState, spec: JobSpec, owner: Identity, association: Association | None, is_update: bool
) -> str:
    """Of the QOSs that the job names, choose the one of highest priority that its partitions allow."""
    known = cluster.assoc_mgr.qos
    names = _requested_qos(cluster, spec, is_update) or [_default_qos(cluster, association)]
    for name in names:
        if reason := _qos_reject_reason(cluster, name, association):
            raise Refused(BAD_QOS, reason)
        if name in known and "RequiresReservation" in known[name].flags and not spec.reservation:
            raise Refused(BAD_QOS, f"the QOS {name} is only for jobs in a reservation")
    partitions = cluster.node_table.partitions
    enforce_part_limits = cluster.settings.enforce_part_limits
    for name in names:
        allowed = [_partition_allows_qos(partitions[partition], name, owner) for partition in spec.partitions]
        if all(allowed) if enforce_part_limits == "ALL" else any(allowed):
            return name
    if enforce_part_limits != "NO":
        raise Refused(BAD_QOS, f"the QOS {names[0]} is not permitted in {','.join(spec.partitions)}")
    return names[0]


def _requested_qos(cluster: ClusterState, spec: JobSpec, is_update: bool) -> list[str]:
    """Return the QOSs that the job names, the highest priority first. Unknown ones stay if they are to be refused."""
    if not spec.qos:
        return []
    known = cluster.assoc_mgr.qos
    enforced = "qos" in cluster.settings.enforce
    if not (cluster.assoc_mgr.in_use or enforced):
        return [spec.qos]
    names = [name for name in spec.qos.split(",") if name in known or is_update or enforced]
    return sorted(names, key=lambda name: -known[name].priority if name in known else 0)


def _default_qos(cluster: ClusterState, association: Association | None) -> str:
    inherited = cluster.assoc_mgr.with_inherited(association or cluster.assoc_mgr.root)
    default = inherited.default_qos
    if default and (default in inherited.qos or "qos" not in cluster.settings.enforce):
        return default
    return inherited.qos[0] if len(inherited.qos) == 1 else NORMAL_QOS


def _qos_reject_reason(cluster: ClusterState, name: str, association: Association | None) -> str:
    """Return why a job of this association may not use the QOS, if it may not."""
    assoc_mgr = cluster.assoc_mgr
    enforced = "qos" in cluster.settings.enforce
    qos = assoc_mgr.qos.get(name)
    if not qos:
        return f"there is no QOS '{name}'" if assoc_mgr.in_use or enforced else ""
    if enforced and association:
        allowed = assoc_mgr.with_inherited(association).qos
        if name not in allowed:
            return f"in the account {association.account}, {association.user} may use {','.join(allowed) or 'no QOS'}"
    if "Relative" in qos.flags and any(partition.qos == name for partition in cluster.node_table.partitions.values()):
        return f"the QOS {name} is relative to a partition"
    return ""


def _partition_allows_qos(partition: PartitionConf, qos: str, owner: Identity) -> bool:
    """Apply AllowQos, which does not bind root, or else DenyQos."""
    if partition.allow_qos:
        return owner.uid == 0 or qos.lower() in map(str.lower, partition.allow_qos)
    return not partition.deny_qos or qos.lower() not in map(str.lower, partition.deny_qos)


def _choose_wckey(cluster: ClusterState, wckey: str, owner: Identity) -> str:
    """As in Slurm, a leading star marks a WCKey that the job got by default."""
    user = cluster.assoc_mgr.database.users.get(owner.name)
    if not wckey and user and user.default_wckey:
        return f"*{user.default_wckey}"
    allowed = user.wckeys if user else ()
    if "wckeys" in cluster.settings.enforce and wckey.lower().removeprefix("*") not in allowed:
        raise Refused("Invalid wckey specification", f"user {owner.name} has {','.join(allowed) or 'none'}")
    return wckey
