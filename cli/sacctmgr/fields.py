"""The columns of sacctmgr's listings."""

from collections.abc import Callable, Iterable
from typing import Any

from batchyard.cli.sacctmgr.rows import Book, Row
from batchyard.cli.sacctmgr.syntax import LEGACY
from batchyard.client.views.field import Field, FieldTable
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.records import Amount
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import format_duration
from batchyard.sched.handlers.accounts.settings import ASSOCIATION_LIMITS, QOS_FLAGS, QOS_LIMITS

RPC_VERSION = 11520  # Slurm 26.05's
_LIMIT_HEADINGS = {"SubmitJobs": "Submit", "PerUser": "PU", "PerAccount": "PA", "PrioThreshold": "PrioThres"}
_LEGACY_HEADINGS = {"PerJob": "", "PerUser": "PU", "Memory": "Mem"}


def _field(name: str, heading: str, width: int, part: str, get: Callable[[Any, Book], Any]) -> Field[Row]:
    """It is blank in a row that lacks the part."""
    return Field(name, heading, lambda row: (it := getattr(row, part)) and get(it, row.book), unset="", width=width)


def _shortened(name: str, replacements: dict[str, str]) -> str:
    for long, short in replacements.items():
        name = name.replace(long, short)
    return name


def _tres(counts: dict[str, Amount]) -> str:
    return SizeFormat().tres(dict(sorted(counts.items())))


def _limit(name: str, part: str) -> Field[Row]:
    def get(record: Any, _: Book) -> Any:
        if not (limit := record.limits.get(name)):
            return None
        return _tres(limit) if "TRES" in name else format_duration(limit[""] * 60) if "Wall" in name else limit[""]

    heading = _shortened(name, _LIMIT_HEADINGS)
    width = 11 if "Wall" in name else max(13, len(heading)) if "TRES" in name else len(heading)
    return _field(name, heading, 13 if name == "GrpTRESRunMins" else width, part, get)


def _legacy(name: str, part: str) -> Field[Row]:
    (limit, tres), heading = LEGACY[name], _shortened(name, _LEGACY_HEADINGS)
    width = max(len(heading), 11 if "Mins" in name else 7 if tres == "mem" else 8)
    return _field(name, heading, width, part, lambda record, _: record.limits.get(limit, {}).get(tres))


def _limits(names: Iterable[str], part: str) -> list[Field[Row]]:
    old = [_legacy(name, part) for name, (limit, _) in LEGACY.items() if limit in names]
    return [*(_limit(name, part) for name in names), *old]


def _decimal(value: float | None) -> str | None:
    return None if value is None else f"{value:f}"


def _account_name(row: Row) -> str:
    return " " * row.depth + (row.account.name if row.account else row.association.account if row.association else "")


def _coordination(row: Row) -> str:
    book = row.book
    if "WithCoordinators" not in book.switches:
        return ""
    return ",".join(book.coordinated(row.user.name) if row.user else book.coordinators(_account_name(row).strip()))


def _flags(row: Row) -> str:
    account = row.book.registry.accounts.get(_account_name(row).strip())
    return "UsersAreCoords" if account and account.users_coordinate else ""


def _local(name: str, heading: str, width: int, get: Callable[[Book], Any]) -> Field[Row]:
    """Of other clusters nothing is known."""
    return _field(name, heading, width, "association", lambda it, book: get(book) if it.cluster == book.name else None)


def _qos_ids(names: Iterable[str], book: Book) -> str:
    return ",".join(map(str, sorted(book.registry.qos[name].id for name in names if name in book.registry.qos)))


_ASSOCIATION = (
    _field("Cluster", "Cluster", 10, "association", lambda it, _: it.cluster),
    Field("Account", "Account", _account_name, unset="", width=10),
    Field("User", "User", lambda r: r.user.name if r.user else r.association and r.association.user, "", "", width=10),
    _field("Partition", "Partition", 10, "association", lambda it, _: it.partition),
    _field("Fairshare", "Share", 9, "association", lambda it, _: "parent" if it.shares is None else it.shares),
    _field("Priority", "Priority", 10, "association", lambda it, _: it.priority),
    _field("QOS", "QOS", 20, "association", lambda it, _: ",".join(it.qos)),
    _field("QosRaw", "QOS_RAW", 10, "association", lambda it, book: _qos_ids(it.qos, book)),
    _field("DefaultQOS", "Def QOS", 9, "association", lambda it, _: it.default_qos),
    _field("ID", "ID", 6, "association", lambda it, _: it.id),
    _field("ParentName", "ParentName", 10, "association", lambda it, book: book.parent_name(it)),
    _field("ParentID", "ParentID", 8, "association", lambda it, book: it.parent * ("WOPInfo" not in book.switches)),
    _field("Lineage", "Lineage", -20, "association", lambda it, book: book.lineage(it)),
    Field("Flags", "Flags", _flags, unset="", width=20),
    *_limits(ASSOCIATION_LIMITS, "association"),
)
_COORDINATORS = Field("Coordinators", "Coord Accounts", _coordination, unset="", width=20)
# It comes after Coordinators in a table, so that `Co` stands for that.
_COMMENT = _field("Comment", "Comment", 20, "association", lambda it, _: it.comment)

ASSOCIATIONS = FieldTable[Row](*_ASSOCIATION, _COMMENT)
ACCOUNTS = FieldTable[Row](
    *_ASSOCIATION,
    _COORDINATORS,
    _COMMENT,
    _field("Description", "Descr", 20, "account", lambda it, _: it.description),
    _field("Organization", "Org", 20, "account", lambda it, _: it.organization),
)
USERS = FieldTable[Row](
    _field("AdminLevel", "Admin", 9, "user", lambda it, _: it.level.name.capitalize()),
    _field("DefaultAccount", "Def Acct", 10, "user", lambda it, book: book.default_account(it.name)),
    _field("DefaultWCKey", "Def WCKey", 10, "user", lambda it, _: it.default_wckey),
    *_ASSOCIATION,
    _COORDINATORS,
    _COMMENT,
)
CLUSTERS = FieldTable[Row](
    *_ASSOCIATION,
    _local("ControlHost", "ControlHost", 15, lambda book: book.context.configuration.settings.controller_address),
    _local("ControlPort", "ControlPort", 12, lambda book: book.context.configuration.settings.controller_port),
    _local("RPC", "RPC", 5, lambda _: RPC_VERSION),
    _local("NodeCount", "NodeCount", 9, lambda book: len(book.context.nodes)),
    _local("NodeNames", "NodeNames", 20, lambda book: hostlist.compress(list(book.context.nodes))),
    _local("TRES", "TRES", 20, lambda book: _tres(book.totals())),
)
QOS = FieldTable[Row](
    _field("Name", "Name", 10, "qos", lambda it, _: it.name),
    _field("ID", "ID", 6, "qos", lambda it, _: it.id),
    _field("Description", "Descr", 20, "qos", lambda it, _: it.description),
    _field("Priority", "Priority", 10, "qos", lambda it, _: it.priority),
    _field("GraceTime", "GraceTime", 10, "qos", lambda it, _: format_duration(it.grace_time)),
    _field("Preempt", "Preempt", 10, "qos", lambda it, _: ",".join(it.preempt)),
    _field("PreemptMode", "PreemptMode", 11, "qos", lambda it, _: ",".join(it.preempt_mode) or "cluster"),
    _field(
        "PreemptExemptTime",
        "PreemptExemptTime",
        19,
        "qos",
        lambda it, _: None if it.preempt_exempt_time is None else format_duration(it.preempt_exempt_time),
    ),
    _field("Flags", "Flags", 40, "qos", lambda it, _: ",".join(sorted(it.flags, key=QOS_FLAGS.index))),
    _field("UsageFactor", "UsageFactor", 11, "qos", lambda it, _: _decimal(it.usage_factor)),
    _field("UsageThreshold", "UsageThres", 10, "qos", lambda it, _: _decimal(it.usage_threshold)),
    _field("LimitFactor", "LimitFactor", 11, "qos", lambda it, _: _decimal(it.limit_factor)),
    *_limits(QOS_LIMITS, "qos"),
)
TRES = FieldTable[Row](
    _field("Type", "Type", 8, "item", lambda it, _: it["Type"]),
    _field("Name", "Name", 15, "item", lambda it, _: it["Name"]),
    _field("ID", "ID", 6, "item", lambda it, _: it["ID"]),
)
WCKEYS = FieldTable[Row](
    _field("WCKey", "WCKey", 10, "item", lambda it, _: it["WCKey"]),
    _field("Cluster", "Cluster", 10, "item", lambda it, _: it["Cluster"]),
    _field("User", "User", 10, "item", lambda it, _: it["User"]),
    _field("ID", "ID", 6, "item", lambda it, _: it["ID"]),
)
