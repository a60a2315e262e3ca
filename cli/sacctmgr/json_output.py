"""Listings as JSON, in the shapes of Slurm's data parser."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from batchyard.cli.sacctmgr.fields import RPC_VERSION
from batchyard.cli.sacctmgr.rows import SacctmgrRow, SacctmgrView
from batchyard.client.errors import Failure
from batchyard.client.views.data_parser.document import JsonObject
from batchyard.conf.values import hostlist
from batchyard.sched.model.accounts import PARENT_SHARES, Association, Limits
from batchyard.sched.model.tres import TresCounts

# Where each limit goes, as the keys of nested objects.
_ASSOCIATION_PATHS = {
    "GrpJobs": "max.jobs.per.count",
    "GrpJobsAccrue": "max.jobs.per.accruing",
    "GrpSubmitJobs": "max.jobs.per.submitted",
    "MaxWall": "max.jobs.per.wall_clock",
    "MaxJobs": "max.jobs.active",
    "MaxJobsAccrue": "max.jobs.accruing",
    "MaxSubmitJobs": "max.jobs.total",
    "GrpTRES": "max.tres.total",
    "GrpTRESMins": "max.tres.group.minutes",
    "GrpTRESRunMins": "max.tres.group.active",
    "MaxTRESMins": "max.tres.minutes.per.job",
    "MaxTRESRunMins": "max.tres.minutes.total",  # never set, as in Slurm
    "MaxTRES": "max.tres.per.job",
    "MaxTRESPerNode": "max.tres.per.node",
    "GrpWall": "max.per.account.wall_clock",
    "MinPrioThreshold": "min.priority_threshold",
}
_QOS_PATHS = {
    "GrpJobs": "max.active_jobs.count",
    "GrpJobsAccrue": "max.active_jobs.accruing",
    "GrpSubmitJobs": "max.jobs.count",
    "GrpTRES": "max.tres.total",
    "GrpTRESMins": "max.tres.minutes.total",
    "GrpTRESRunMins": "max.tres.minutes.per.qos",
    "GrpWall": "max.wall_clock.per.qos",
    "MaxWall": "max.wall_clock.per.job",
    "MaxTRES": "max.tres.per.job",
    "MaxTRESMins": "max.tres.minutes.per.job",
    "MaxTRESPerNode": "max.tres.per.node",
    "MinPrioThreshold": "min.priority_threshold",
    "MinTRES": "min.tres.per.job",
    "MaxJobsPerUser": "max.jobs.active_jobs.per.user",
    "MaxJobsPerAccount": "max.jobs.active_jobs.per.account",
    "MaxSubmitJobsPerUser": "max.jobs.per.user",
    "MaxSubmitJobsPerAccount": "max.jobs.per.account",
    "MaxJobsAccruePerUser": "max.accruing.per.user",
    "MaxJobsAccruePerAccount": "max.accruing.per.account",
    "MaxTRESPerUser": "max.tres.per.user",
    "MaxTRESPerAccount": "max.tres.per.account",
    "MaxTRESRunMinsPerUser": "max.tres.minutes.per.user",
    "MaxTRESRunMinsPerAccount": "max.tres.minutes.per.account",
}
_QOS_FLAGS = {
    "DenyOnLimit": "DENY_LIMIT",
    "EnforceUsageThreshold": "ENFORCE_USAGE_THRESHOLD",
    "NoDecay": "NO_DECAY",
    "NoReserve": "NO_RESERVE",
    "OverPartQOS": "OVERRIDE_PARTITION_QOS",
    "PartitionMaxNodes": "PARTITION_MAXIMUM_NODE",
    "PartitionMinNodes": "PARTITION_MINIMUM_NODE",
    "PartitionTimeLimit": "PARTITION_TIME_LIMIT",
    "Relative": "RELATIVE",
    "RequiresReservation": "REQUIRED_RESERVATION",
    "UsageFactorSafe": "USAGE_FACTOR_SAFE",
}


def dump_rows(entity: str, rows: list[SacctmgrRow]) -> JsonObject:
    """An account or a user is one object, however many rows its associations take."""
    if entity not in _DUMPERS:
        raise Failure(f"There is no JSON for {entity}")
    objects = []
    for _, group in groupby(rows, lambda row: row.account or row.user or id(row)):
        same_entity = list(group)
        associations = [row.association for row in same_entity if row.association]
        objects.append(_DUMPERS[entity](same_entity[0], associations))
    return {"TRES" if entity == "tres" else entity: objects}


def _number_or_unlimited(value: Any) -> JsonObject:
    """Slurm's form for a number that may be unset. Unlike `optional_number`, it keeps a fraction."""
    if value is None:
        return {"set": False, "infinite": True, "number": 0}
    return {"set": True, "infinite": False, "number": value}


def _dump_tres(view: SacctmgrView, counts: TresCounts) -> list[JsonObject]:
    dumped = []
    for tres, count in counts.items():
        tres_type, _, name = tres.partition("/")
        dumped.append({"type": tres_type, "name": name, "id": view.tres_ids.get(tres, 0), "count": count})
    return dumped


def _dump_limits(view: SacctmgrView, limits: Limits, paths: dict[str, str]) -> JsonObject:
    dumped: JsonObject = {}
    for name, path in paths.items():
        *outer_keys, last_key = path.split(".")
        inner = dumped
        for key in outer_keys:
            inner = inner.setdefault(key, {})
        limit = limits.get(name, {})
        inner[last_key] = _dump_tres(view, limit) if "TRES" in name else _number_or_unlimited(limit.get(""))
    return dumped


def _dump_association_key(association: Association) -> JsonObject:
    return {
        "account": association.account,
        "cluster": association.cluster,
        "partition": association.partition,
        "user": association.user,
        "id": association.id,
    }


def _dump_association(row: SacctmgrRow, associations: list[Association]) -> JsonObject:
    (association,) = associations
    return {
        **_dump_association_key(association),
        **_dump_limits(row.view, association.limits, _ASSOCIATION_PATHS),
        "accounting": [],
        "comment": association.comment,
        "default": {"qos": association.default_qos},
        "flags": [],
        "is_default": association.is_default,
        "lineage": row.view.lineage_text(association),
        "parent_account": row.view.parent_name(association),
        "priority": _number_or_unlimited(association.priority),
        "qos": association.qos,
        "shares_raw": PARENT_SHARES if association.shares is None else association.shares,
    }


def _dump_account(row: SacctmgrRow, associations: list[Association]) -> JsonObject:
    account = row.account
    assert account
    coordinators = row.view.coordinators_of(account.name) if "WithCoordinators" in row.view.switches else []
    return {
        "name": account.name,
        "description": account.description,
        "organization": account.organization,
        "associations": list(map(_dump_association_key, associations)),
        "coordinators": [{"name": name, "direct": name in account.coordinators} for name in coordinators],
        "flags": ["UsersAreCoords"] if account.users_coordinate else [],
    }


def _dump_user(row: SacctmgrRow, associations: list[Association]) -> JsonObject:
    user = row.user
    assert user
    view = row.view
    direct = {account.name for account in view.database.accounts.values() if user.name in account.coordinators}
    coordinated = view.accounts_coordinated_by(user.name) if "WithCoordinators" in view.switches else []
    default_account = view.default_account(user.name)
    return {
        "name": user.name,
        "old_name": "",
        "administrator_level": [user.level.name.capitalize()],
        "associations": list(map(_dump_association_key, associations)),
        "coordinators": [{"name": name, "direct": name in direct} for name in coordinated],
        "default": {
            "account": default_account,
            "qos": _default_qos_id(view, user.name, default_account),
            "wckey": user.default_wckey,
        },
        "flags": ["NONE"],
        "wckeys": [_dump_wckey_values(values) for values in view.wckeys_by_user.get(user.name, ())],
    }


def _default_qos_id(view: SacctmgrView, user: str, account: str) -> int:
    """Return 0 if the user has no default QOS in the account."""
    association = view.database.find(view.local_cluster, account, user)
    qos = view.database.qos.get(view.as_shown(association).default_qos) if association else None
    return qos.id if qos else 0


def _dump_cluster(row: SacctmgrRow, associations: list[Association]) -> JsonObject:
    """Of a cluster other than the local one, nothing but the name and the associations are known."""
    (root,) = associations
    view = row.view
    dumped = {
        "name": root.cluster,
        "controller": {"host": "", "port": 0},
        "associations": {"root": _dump_association_key(root)},
        "flags": [],
        "nodes": "",
        "rpc_version": 0,
        "tres": [],
    }
    if root.cluster != view.local_cluster:
        return dumped
    settings = view.context.configuration.settings
    return dumped | {
        "controller": {"host": settings.controller_address, "port": settings.controller_port},
        "nodes": hostlist.compress(list(view.context.nodes)),
        "rpc_version": RPC_VERSION,
        "tres": _dump_tres(view, view.cluster_tres()),
    }


def _dump_qos(row: SacctmgrRow, _: list[Association]) -> JsonObject:
    qos = row.qos
    assert qos
    limits = _dump_limits(row.view, qos.limits, _QOS_PATHS)
    return {
        "name": qos.name,
        "id": qos.id,
        "description": qos.description,
        "flags": [_QOS_FLAGS[flag] for flag in qos.flags],
        "limits": limits | {"grace_time": qos.grace_time, "factor": _number_or_unlimited(qos.limit_factor)},
        "preempt": {
            "list": qos.preempt,
            "mode": [mode.upper() for mode in qos.preempt_mode] or ["DISABLED"],
            "exempt_time": _number_or_unlimited(qos.preempt_exempt_time),
        },
        "priority": _number_or_unlimited(qos.priority),
        "usage_factor": _number_or_unlimited(float(qos.usage_factor)),
        "usage_threshold": _number_or_unlimited(qos.usage_threshold),
    }


def _dump_tres_row(row: SacctmgrRow, _: list[Association]) -> JsonObject:
    assert row.values
    return {"type": row.values["Type"], "name": row.values["Name"], "id": int(row.values["ID"]), "count": 0}


def _dump_wckey(row: SacctmgrRow, _: list[Association]) -> JsonObject:
    assert row.values
    return _dump_wckey_values(row.values)


def _dump_wckey_values(values: dict[str, str]) -> JsonObject:
    return {
        "name": values["WCKey"],
        "cluster": values["Cluster"],
        "user": values["User"],
        "id": int(values["ID"]),
        "accounting": [],
        "flags": [],
    }


# Each takes an entity's first row, and the associations of all its rows.
_DUMPERS: dict[str, Callable[[SacctmgrRow, list[Association]], JsonObject]] = {
    "accounts": _dump_account,
    "associations": _dump_association,
    "clusters": _dump_cluster,
    "qos": _dump_qos,
    "tres": _dump_tres_row,
    "users": _dump_user,
    "wckeys": _dump_wckey,
}
