"""The columns of sacctmgr's listings. Within a table, an abbreviation stands for the first field that it begins."""

from collections.abc import Callable, Collection
from typing import Any

from batchyard.cli.sacctmgr.rows import SacctmgrRow, SacctmgrView
from batchyard.cli.sacctmgr.syntax import LEGACY_KEYS
from batchyard.client.views.field import Field, FieldTable
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import format_duration
from batchyard.sched.handlers.accounts.settings import ASSOCIATION_LIMITS, QOS_FLAGS, QOS_LIMITS
from batchyard.sched.model.accounts import Association, Qos
from batchyard.sched.model.tres import TresCounts

RPC_VERSION = 11520  # Slurm 26.05's

# How a limit's name is shortened in its heading.
_LIMIT_HEADINGS = {"SubmitJobs": "Submit", "PerUser": "PU", "PerAccount": "PA", "PrioThreshold": "PrioThres"}
_LEGACY_HEADINGS = {"PerJob": "", "PerUser": "PU", "Memory": "Mem"}


def _row_field(name: str, heading: str, width: int, get: Callable[[SacctmgrRow], Any]) -> Field[SacctmgrRow]:
    return Field(name, heading, get, unset="", width=width)


def _record_field(
    name: str, heading: str, width: int, record_name: str, get: Callable[[Any, SacctmgrView], Any]
) -> Field[SacctmgrRow]:
    """A field of one of the row's records, such as its "association". It is blank in a row that lacks that record."""

    def get_from_row(row: SacctmgrRow) -> Any:
        record = getattr(row, record_name)
        return get(record, row.view) if record else None

    return _row_field(name, heading, width, get_from_row)


def _association_field(
    name: str, heading: str, width: int, get: Callable[[Association, SacctmgrView], Any]
) -> Field[SacctmgrRow]:
    return _record_field(name, heading, width, "association", get)


def _qos_field(name: str, heading: str, width: int, get: Callable[[Qos], Any]) -> Field[SacctmgrRow]:
    return _record_field(name, heading, width, "qos", lambda qos, _: get(qos))


def _local_cluster_field(
    name: str, width: int, get: Callable[[SacctmgrView], Any], elsewhere: object = None
) -> Field[SacctmgrRow]:
    """Any other cluster, of which nothing but the name is known, has the value `elsewhere`."""
    return _association_field(
        name, name, width, lambda root, view: get(view) if root.cluster == view.local_cluster else elsewhere
    )


def _constant_field(name: str, heading: str, width: int, value: object = None) -> Field[SacctmgrRow]:
    return _row_field(name, heading, width, lambda _: value)


def _value_field(name: str, width: int) -> Field[SacctmgrRow]:
    return _record_field(name, name, width, "values", lambda values, _: values[name])


def _limit_fields(names: Collection[str], record_name: str) -> list[Field[SacctmgrRow]]:
    fields = [_limit_field(name, record_name) for name in names]
    fields += [_legacy_field(name, record_name) for name, legacy in LEGACY_KEYS.items() if legacy.limit in names]
    return fields


def _limit_field(name: str, record_name: str) -> Field[SacctmgrRow]:
    def get(record: Association | Qos, _: SacctmgrView) -> Any:
        limit = record.limits.get(name)
        if not limit:
            return None
        if "TRES" in name:
            return _format_tres(limit)
        return format_duration(int(limit[""]) * 60) if "Wall" in name else limit[""]

    heading = _shorten(name, _LIMIT_HEADINGS)
    if "Wall" in name:
        width = 11
    elif name == "GrpTRESRunMins":  # Slurm cuts this heading short
        width = 13
    elif "RunMinsPer" in name:
        width = 22
    elif "TRES" in name:
        width = max(13, len(heading))
    else:
        width = len(heading)
    return _record_field(name, heading, width, record_name, get)


def _legacy_field(name: str, record_name: str) -> Field[SacctmgrRow]:
    """A field such as GrpCPUs, which shows one TRES of a limit."""
    legacy = LEGACY_KEYS[name]
    heading = _shorten(name, _LEGACY_HEADINGS)
    if "Mins" in name:
        min_width = 11
    elif legacy.tres == "mem":
        min_width = 7
    else:
        min_width = 8

    def get(record: Association | Qos, _: SacctmgrView) -> Any:
        return record.limits.get(legacy.limit, {}).get(legacy.tres)

    return _record_field(name, heading, max(len(heading), min_width), record_name, get)


def _shorten(name: str, replacements: dict[str, str]) -> str:
    for long, short in replacements.items():
        name = name.replace(long, short)
    return name


def _format_tres(counts: TresCounts) -> str:
    return SizeFormat().tres(dict(sorted(counts.items())))


def _format_factor(value: float | None) -> str | None:
    return None if value is None else f"{value:f}"


def _format_seconds(seconds: int | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


def _account_name(row: SacctmgrRow) -> str:
    if row.account:
        return row.account.name
    return row.association.account if row.association else ""


def _user_name(row: SacctmgrRow) -> str:
    if row.user:
        return row.user.name
    return row.association.user if row.association else ""


def _coordinators(row: SacctmgrRow) -> str:
    """For a user, the accounts that they coordinate; for an account, its coordinators."""
    view = row.view
    if "WithCoordinators" not in view.switches:
        return ""
    if row.user:
        return ",".join(view.accounts_coordinated_by(row.user.name))
    return ",".join(view.coordinators_of(_account_name(row)))


def _account_flags(row: SacctmgrRow) -> str:
    account = None if _user_name(row) else row.view.database.accounts.get(_account_name(row))
    return "UsersAreCoords" if account and account.users_coordinate else "None"


def _qos_ids(association: Association, view: SacctmgrView) -> str:
    known = view.database.qos
    return ",".join(map(str, sorted(known[name].id for name in association.qos if name in known)))


_ASSOCIATION_FIELDS = (
    _association_field("Cluster", "Cluster", 10, lambda assoc, _: assoc.cluster),
    _row_field("Account", "Account", 10, lambda row: " " * row.depth + _account_name(row)),
    _row_field("User", "User", 10, _user_name),
    _association_field("Partition", "Partition", 10, lambda assoc, _: assoc.partition),
    _association_field("Fairshare", "Share", 9, lambda assoc, _: "parent" if assoc.shares is None else assoc.shares),
    _association_field("Priority", "Priority", 10, lambda assoc, _: assoc.priority),
    _association_field("QOS", "QOS", 20, lambda assoc, _: ",".join(assoc.qos)),
    _association_field("QosRaw", "QOS_RAW", 10, _qos_ids),
    _association_field("DefaultQOS", "Def QOS", 9, lambda assoc, _: assoc.default_qos),
    _association_field("ID", "ID", 6, lambda assoc, _: assoc.id),
    _association_field("ParentName", "ParentName", 10, lambda assoc, view: view.parent_name(assoc)),
    _association_field(
        "ParentID", "ParentID", 8, lambda assoc, view: 0 if "WOPInfo" in view.switches else assoc.parent
    ),
    _association_field("Lineage", "Lineage", -20, lambda assoc, view: view.lineage_text(assoc)),
    _row_field("Flags", "Flags", 20, _account_flags),
    *_limit_fields(ASSOCIATION_LIMITS, "association"),
)
_COORDINATORS = _row_field("Coordinators", "Coord Accounts", 20, _coordinators)
# Comment comes after Coordinators in a table, so that `Co` stands for Coordinators.
_COMMENT = _association_field("Comment", "Comment", 20, lambda assoc, _: assoc.comment)

ASSOCIATIONS = FieldTable[SacctmgrRow](*_ASSOCIATION_FIELDS, _COMMENT)
ACCOUNTS = FieldTable[SacctmgrRow](
    *_ASSOCIATION_FIELDS,
    _COORDINATORS,
    _COMMENT,
    _record_field("Description", "Descr", 20, "account", lambda account, _: account.description),
    _record_field("Organization", "Org", 20, "account", lambda account, _: account.organization),
)
USERS = FieldTable[SacctmgrRow](
    _record_field("AdminLevel", "Admin", 9, "user", lambda user, _: user.level.name.capitalize()),
    _record_field("DefaultAccount", "Def Acct", 10, "user", lambda user, view: view.default_account(user.name)),
    _record_field("DefaultWCKey", "Def WCKey", 10, "user", lambda user, _: user.default_wckey),
    *_ASSOCIATION_FIELDS,
    _COORDINATORS,
    _COMMENT,
)
CLUSTERS = FieldTable[SacctmgrRow](
    *(field for field in _ASSOCIATION_FIELDS if field.name != "ID"),
    _local_cluster_field("ControlHost", 15, lambda view: view.context.configuration.settings.controller_address),
    _local_cluster_field("ControlPort", 12, lambda view: view.context.configuration.settings.controller_port, 0),
    _local_cluster_field("RPC", 5, lambda _: RPC_VERSION, 0),
    _local_cluster_field("NodeCount", 9, lambda view: len(view.context.nodes), 0),
    _local_cluster_field("NodeNames", 20, lambda view: hostlist.compress(list(view.context.nodes))),
    _local_cluster_field("TRES", 20, lambda view: _format_tres(view.cluster_tres())),
    # No cluster is classified, or in a federation.
    _constant_field("Classification", "Class", 9),
    _constant_field("Features", "Features", 20),
    _constant_field("Federation", "Federation", 10),
    _constant_field("FedState", "FedState", 12, "NA"),
    _constant_field("FedStateRaw", "FedStateRaw", 11, 0),
    _constant_field("ID", "ID", 6, 0),
)
QOS = FieldTable[SacctmgrRow](
    _qos_field("Name", "Name", 10, lambda qos: qos.name),
    _qos_field("ID", "ID", 6, lambda qos: qos.id),
    _qos_field("Description", "Descr", 20, lambda qos: qos.description),
    _qos_field("Priority", "Priority", 10, lambda qos: qos.priority),
    _qos_field("GraceTime", "GraceTime", 10, lambda qos: format_duration(qos.grace_time)),
    _qos_field("Preempt", "Preempt", 10, lambda qos: ",".join(qos.preempt)),
    _qos_field("PreemptMode", "PreemptMode", 11, lambda qos: ",".join(qos.preempt_mode) or "cluster"),
    _qos_field("PreemptExemptTime", "PreemptExemptTime", 19, lambda qos: _format_seconds(qos.preempt_exempt_time)),
    _qos_field("Flags", "Flags", 40, lambda qos: ",".join(sorted(qos.flags, key=QOS_FLAGS.index))),
    _qos_field("UsageFactor", "UsageFactor", 11, lambda qos: _format_factor(qos.usage_factor)),
    _qos_field("UsageThreshold", "UsageThres", 10, lambda qos: _format_factor(qos.usage_threshold)),
    _qos_field("LimitFactor", "LimitFactor", 11, lambda qos: _format_factor(qos.limit_factor)),
    *_limit_fields(QOS_LIMITS, "qos"),
    # The old names of two limits for each user keep their own headings.
    _qos_field("MaxJobs", "MaxJobs", 7, lambda qos: qos.limits.get("MaxJobsPerUser", {}).get("")),
    _qos_field("MaxSubmitJobs", "MaxSubmit", 9, lambda qos: qos.limits.get("MaxSubmitJobsPerUser", {}).get("")),
)
PROBLEMS = FieldTable[SacctmgrRow](
    _value_field("Cluster", 10), _value_field("Account", 10), _value_field("User", 10), _value_field("Problem", 40)
)
TRES = FieldTable[SacctmgrRow](_value_field("Type", 8), _value_field("Name", 15), _value_field("ID", 6))
WCKEYS = FieldTable[SacctmgrRow](
    _value_field("WCKey", 10), _value_field("Cluster", 10), _value_field("User", 10), _value_field("ID", 6)
)
