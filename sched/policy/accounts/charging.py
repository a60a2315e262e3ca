"""Which association, QOS and WCKey a job has, and whether it may still use them."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.accounts import NORMAL_QOS, Association
from batchyard.sched.model.job import Identity, Job, JobSpec, JobState
from batchyard.sched.model.replies import Refused
from batchyard.sched.policy.accounts.draft import BAD_QOS

if TYPE_CHECKING:
    from batchyard.sched.policy.accounts.directory import AssocManager

BAD_ACCOUNT = "Invalid account or account/partition combination specified"


def admit(directory: "AssocManager", spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
    """Where nothing is enforced, a name that is not known gives way to the default, or it would evade the limits."""
    if job and _charged_to(spec) == _charged_to(job.spec):
        return replace(spec, association=job.spec.association)
    enforced = "associations" in directory.cluster.settings.enforce
    association = directory.find(owner, spec.account, spec.partitions)
    if not association and enforced:
        wanted = f"with the account '{spec.account}'" if spec.account else "by default"
        raise Refused(BAD_ACCOUNT, f"user {owner.name} has no association {wanted} in {','.join(spec.partitions)}")
    if not association and directory.in_use:
        association = directory.find(owner, "", spec.partitions)
    return replace(
        spec,
        account=association.account if association and (directory.in_use or enforced) else spec.account,
        association=association.id if association else 0,
        qos=_choose_qos(directory, spec, owner, association, strict=bool(job)),
        wckey=_choose_wckey(directory, spec.wckey, owner),
    )


def hindrance(directory: "AssocManager", job: Job, partition: PartitionConf) -> str:
    spec, enforced = job.spec, "associations" in directory.cluster.settings.enforce
    association = directory.associations.get(spec.association)
    if not association and (spec.association or enforced):
        return "InvalidAccount"
    if enforced and len(spec.partitions) > 1 and not directory.find(job.owner, spec.account, [partition.name]):
        return "InvalidAccount"
    if spec.qos and _qos_problem(directory, spec.qos, association):
        return "InvalidQOS"
    return "" if _takes(partition, spec.qos, job.owner) else "QOSNotAllowed"


def renewed(directory: "AssocManager", job: Job, first_use: bool) -> JobSpec:
    """After a change. A waiting job takes up an association that was made after it."""
    spec = job.spec
    if job.state is JobState.PENDING and (found := directory.find(job.owner, spec.account, spec.partitions)):
        spec = replace(spec, association=found.id, account=found.account)
    if first_use and spec.qos not in directory.qos:
        spec = replace(spec, qos=_default_qos(directory, directory.associations.get(spec.association)))
    return spec


def _charged_to(spec: JobSpec) -> tuple[object, ...]:
    return spec.account, spec.qos, spec.wckey, spec.partitions, spec.reservation


def _default_qos(directory: "AssocManager", association: Association | None) -> str:
    whole = directory.inherited(association or directory.root)
    if whole.default_qos and (whole.default_qos in whole.qos or "qos" not in directory.cluster.settings.enforce):
        return whole.default_qos
    return whole.qos[0] if len(whole.qos) == 1 else NORMAL_QOS


def _qos_problem(directory: "AssocManager", name: str, association: Association | None) -> str:
    cluster = directory.cluster
    enforced = "qos" in cluster.settings.enforce
    if not (qos := directory.qos.get(name)):
        return f"there is no QOS '{name}'" if directory.in_use or enforced else ""
    if enforced and association and name not in (allowed := directory.inherited(association).qos):
        return f"in the account {association.account}, {association.user} may use {','.join(allowed) or 'no QOS'}"
    if "Relative" in qos.flags and any(each.qos == name for each in cluster.node_table.partitions.values()):
        return f"the QOS {name} is relative to a partition"
    return ""


def _choose_qos(
    directory: "AssocManager", spec: JobSpec, owner: Identity, association: Association | None, strict: bool
) -> str:
    """Of several, the one of highest priority that a partition takes."""
    cluster, known = directory.cluster, directory.qos
    enforced, names = "qos" in cluster.settings.enforce, [spec.qos] if spec.qos else []
    if names and (directory.in_use or enforced):
        names = [name for name in spec.qos.lower().split(",") if name in known or strict or enforced]
        names.sort(key=lambda name: -known[name].priority if name in known else 0)
    names = names or [_default_qos(directory, association)]
    for name in names:
        if problem := _qos_problem(directory, name, association):
            raise Refused(BAD_QOS, problem)
        if name in known and "RequiresReservation" in known[name].flags and not spec.reservation:
            raise Refused(BAD_QOS, f"the QOS {name} is only for jobs in a reservation")
    enough = all if cluster.settings.enforce_part_limits == "ALL" else any
    for name in names:
        if enough(_takes(cluster.node_table.partitions[each], name, owner) for each in spec.partitions):
            return name
    if cluster.settings.enforce_part_limits != "NO":
        raise Refused(BAD_QOS, f"the QOS {names[0]} is not permitted in {','.join(spec.partitions)}")
    return names[0]


def _takes(partition: PartitionConf, qos: str, owner: Identity) -> bool:
    if partition.allow_qos:
        return not owner.uid or qos.lower() in map(str.lower, partition.allow_qos)
    return not partition.deny_qos or qos.lower() not in map(str.lower, partition.deny_qos)


def _choose_wckey(directory: "AssocManager", wckey: str, owner: Identity) -> str:
    """A star marks one that was not asked for."""
    user = directory.database.users.get(owner.name)
    if not wckey and user and user.default_wckey:
        return f"*{user.default_wckey}"
    own = user.wckeys if user else ()
    if "wckeys" in directory.cluster.settings.enforce and wckey.lower().removeprefix("*") not in own:
        raise Refused("Invalid wckey specification", f"user {owner.name} has {','.join(own) or 'none'}")
    return wckey
