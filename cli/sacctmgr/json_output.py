"""Listings as JSON, in the shapes of Slurm's data parser."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from batchyard.cli.sacctmgr.fields import RPC_VERSION
from batchyard.cli.sacctmgr.rows import Book, Row
from batchyard.client.views.data_parser.document import JsonObject, optional_number
from batchyard.conf.records import Amount
from batchyard.conf.values import hostlist
from batchyard.sched.model.accounts import PARENT_SHARES, Association, Limits

_UNLIMITED = {"set": False, "infinite": True, "number": 0}
# Where each limit goes.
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
    "MaxTRES": "max.tres.per.job",
    "MaxTRESPerNode": "max.tres.per.node",
    "GrpWall": "max.per.account.wall_clock",
    "MinPrioThreshold": "min.priority_threshold",
}
_PER_OWNER = {
    "MaxJobs": "max.jobs.active_jobs",
    "MaxSubmitJobs": "max.jobs",
    "MaxJobsAccrue": "max.accruing",
    "MaxTRES": "max.tres",
    "MaxTRESRunMins": "max.tres.minutes",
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
    **{f"{name}Per{who}": f"{at}.per.{who.lower()}" for name, at in _PER_OWNER.items() for who in ("User", "Account")},
}
_FLAGS = {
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


def _optional(value: Any) -> JsonObject:
    return _UNLIMITED if value is None else optional_number(value) | {"number": value}


def _tres(book: Book, counts: dict[str, Amount]) -> list[JsonObject]:
    parts = ((name.partition("/"), book.tres_ids.get(name, 0), count) for name, count in counts.items())
    return [{"type": kind, "name": name, "id": number, "count": count} for (kind, _, name), number, count in parts]


def _limits(book: Book, limits: Limits, paths: dict[str, str]) -> JsonObject:
    whole: JsonObject = {}
    for name, path in paths.items():
        *folders, last = path.split(".")
        place, limit = whole, limits.get(name, {})
        for folder in folders:
            place = place.setdefault(folder, {})
        place[last] = _tres(book, limit) if "TRES" in name else _optional(limit.get(""))
    return whole


def _short(it: Association) -> JsonObject:
    return {"account": it.account, "cluster": it.cluster, "partition": it.partition, "user": it.user, "id": it.id}


def _association(book: Book, it: Association) -> JsonObject:
    return {
        **_short(it),
        **_limits(book, it.limits, _ASSOCIATION_PATHS),
        "comment": it.comment,
        "default": {"qos": it.default_qos},
        "flags": [],
        "is_default": it.is_default,
        "lineage": book.lineage(it),
        "parent_account": book.parent_name(it),
        "priority": _optional(it.priority),
        "qos": it.qos,
        "shares_raw": PARENT_SHARES if it.shares is None else it.shares,
    }


def _account(row: Row, associations: list[Association]) -> JsonObject:
    it = row.account
    assert it
    people = row.book.coordinators(it.name)
    return {
        "name": it.name,
        "description": it.description,
        "organization": it.organization,
        "associations": list(map(_short, associations)),
        "coordinators": [{"name": name, "direct": name in it.coordinators} for name in people],
        "flags": ["UsersAreCoords"] * it.users_coordinate,
    }


def _user(row: Row, associations: list[Association]) -> JsonObject:
    it = row.user
    assert it
    book = row.book
    direct = {account.name for account in book.registry.accounts.values() if it.name in account.coordinators}
    return {
        "name": it.name,
        "administrator_level": [it.level.name.capitalize()],
        "associations": list(map(_short, associations)),
        "coordinators": [{"name": name, "direct": name in direct} for name in book.coordinated(it.name)],
        "default": {"account": book.default_account(it.name), "wckey": it.default_wckey},
        "flags": [],
        "wckeys": [{"name": key, "user": it.name, "cluster": book.name} for key in it.wckeys],
    }


def _cluster(row: Row, associations: list[Association]) -> JsonObject:
    (root,), book = associations, row.book
    here, settings = root.cluster == book.name, book.context.configuration.settings
    return {
        "name": root.cluster,
        "controller": {"host": settings.controller_address * here, "port": settings.controller_port * here},
        "associations": {"root": _short(root)},
        "flags": [],
        "nodes": hostlist.compress(list(book.context.nodes)) * here,
        "rpc_version": RPC_VERSION * here,
        "tres": _tres(book, book.totals()) * here,
    }


def _qos(row: Row, _: list[Association]) -> JsonObject:
    it = row.qos
    assert it
    limits = _limits(row.book, it.limits, _QOS_PATHS)
    return {
        "name": it.name,
        "id": it.id,
        "description": it.description,
        "flags": [_FLAGS[flag] for flag in it.flags],
        "limits": limits | {"grace_time": it.grace_time, "factor": _optional(it.limit_factor)},
        "preempt": {
            "list": it.preempt,
            "mode": [mode.upper() for mode in it.preempt_mode] or ["DISABLED"],
            "exempt_time": _optional(it.preempt_exempt_time),
        },
        "priority": _optional(it.priority),
        "usage_factor": _optional(it.usage_factor),
        "usage_threshold": _optional(it.usage_threshold),
    }


def _item(row: Row, _: list[Association]) -> JsonObject:
    it = row.item
    assert it
    return {"name" if key == "WCKey" else key.lower(): value for key, value in it.items()} | {"id": int(it["ID"])}


_SHAPES: dict[str, Callable[[Row, list[Association]], JsonObject]] = {
    "accounts": _account,
    "associations": lambda row, associations: _association(row.book, associations[0]),
    "clusters": _cluster,
    "qos": _qos,
    "tres": _item,
    "users": _user,
    "wckeys": _item,
}


def body(entity: str, rows: list[Row]) -> JsonObject:
    """An account or a user is one object, however many rows its associations take."""
    groups = (list(group) for _, group in groupby(rows, lambda row: row.account or row.user or id(row)))
    made = [_SHAPES[entity](group[0], [row.association for row in group if row.association]) for group in groups]
    return {"TRES" if entity == "tres" else entity: made}
