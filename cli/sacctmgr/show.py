"""`sacctmgr list` and `show`."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import CommandSession
from batchyard.cli.common.layouts import ReportLayout
from batchyard.cli.sacctmgr import fields, json_output, rows
from batchyard.cli.sacctmgr.rows import Book, Row, Where
from batchyard.cli.sacctmgr.syntax import clauses, full_name, spelt, term
from batchyard.client.errors import Failure
from batchyard.client.views.escaping import printable
from batchyard.client.views.field import FieldTable
from batchyard.conf.values.times import format_time
from batchyard.sched.handlers.accounts.where import CONDITION_KEYS, condition_keys
from batchyard.sched.model.accounts import Association, EditEntity


class Listing(NamedTuple):
    rows: Callable[[Book, Where], list[Row]]
    table: FieldTable[Row]
    subject: str  # the key of a bare name
    conditions: Collection[str]
    switches: Collection[str]
    format: str  # `A=x,y` are fields that the switch A adds, and `!A=x,y` those that it takes away


_INHERITANCE = ("WOLimits", "WOPInfo", "WOPLimits", "WithRawQOSLevel")
_OWNERS = ("WithAssociations", "WithCoordinators", "OnlyDefaults", "WithSubAccounts", *_INHERITANCE)
_OLD_LIMITS = "MaxJobs,MaxNodes,MaxCPUs,MaxSubmit,MaxWall,MaxCPUMins,QOS,DefaultQOS"
LISTINGS = {
    "accounts": Listing(
        rows.accounts,
        fields.ACCOUNTS,
        "Account",
        CONDITION_KEYS[EditEntity.ACCOUNT],
        _OWNERS,
        "Account,Description,Organization WithAssociations=Cluster,ParentName,User,Share,Priority,GrpJobs,GrpNodes,"
        f"GrpCPUs,GrpMem,GrpSubmit,GrpWall,GrpCPUMins,{_OLD_LIMITS} WithCoordinators=Coordinators",
    ),
    "associations": Listing(
        rows.associations,
        fields.ASSOCIATIONS,
        "ID",
        condition_keys(Association),
        ("OnlyDefaults", "Tree", "WithSubAccounts", *_INHERITANCE),
        "Cluster,Account,User,Partition !WOLimits=Share,Priority,GrpJobs,GrpTRES,GrpSubmit,GrpWall,GrpTRESMins,MaxJobs,"
        "MaxTRES,MaxTRESPerNode,MaxSubmit,MaxWall,MaxTRESMins,QOS,DefaultQOS,GrpTRESRunMins",
    ),
    "clusters": Listing(
        rows.clusters,
        fields.CLUSTERS,
        "Cluster",
        CONDITION_KEYS[EditEntity.CLUSTER],
        ("WOLimits",),
        "Cluster,ControlHost,ControlPort,RPC !WOLimits=Share,GrpJobs,GrpTRES,GrpSubmit,MaxJobs,MaxTRES,MaxSubmit,"
        "MaxWall,QOS,DefaultQOS",
    ),
    "qos": Listing(
        rows.qos,
        fields.QOS,
        "Name",
        CONDITION_KEYS[EditEntity.QOS],
        (),
        "Name,Priority,GraceTime,Preempt,PreemptExemptTime,PreemptMode,Flags,UsageThreshold,UsageFactor,GrpTRES,"
        "GrpTRESMins,GrpTRESRunMins,GrpJobs,GrpSubmit,GrpWall,MaxTRES,MaxTRESPerNode,MaxTRESMins,MaxWall,MaxTRESPU,"
        "MaxJobsPU,MaxSubmitPU,MaxTRESPA,MaxTRESRunMinsPA,MaxTRESRunMinsPU,MaxJobsPA,MaxSubmitPA,MinTRES",
    ),
    "tres": Listing(rows.tres, fields.TRES, "Type", ("Type", "Name", "ID"), (), "Type,Name,ID"),
    "users": Listing(
        rows.users,
        fields.USERS,
        "User",
        CONDITION_KEYS[EditEntity.USER],
        _OWNERS,
        "User,DefaultAccount TrackWCKey=DefaultWCKey AdminLevel WithCoordinators=Coordinators "
        f"WithAssociations=Cluster,Account,Partition,Share,Priority,{_OLD_LIMITS}",
    ),
    "wckeys": Listing(
        rows.wckeys, fields.WCKEYS, "WCKey", ("WCKey", "Cluster", "User", "ID"), (), "WCKey,Cluster,User"
    ),
}
_CONFIG = ("Accounting", "AuthType", "ClusterName", "MessageTimeout", "PrivateData", "SLURM_", "SlurmUser", "TrackWC")


def show(session: CommandSession, entity: str, words: Sequence[str]) -> None:
    listing, given, values = LISTINGS[entity], clauses(words, listing=True), session.values
    if given.settings:
        raise Failure(f"Unknown condition: set {given.settings[0]}")
    for switch in sorted(given.switches - set(listing.switches)):
        why = "what is deleted is gone at once" if switch == "WithDeleted" else f"it does not apply to {entity}"
        session.console.warn(f"{switch} has no effect: {why}")
    switches = given.switches & set(listing.switches) | ({"WithAssociations"} if values.get("associations") else set())
    where = [term(word, listing.conditions, listing.subject, "Unknown condition") for word in given.where]
    book = Book(session.context(), switches)
    found = listing.rows(book, where)
    if "json" in values:
        write_lines(book.context.json_lines(session.argv, json_output.body(entity, found)))
        return
    if any(row.user and row.user.wckeys for row in found):
        switches.add("TrackWCKey")
    columns = [_column(word, listing, "Tree" in switches) for word in given.format or _default(listing, switches)]
    write_lines(ReportLayout(columns, listing.table, values).lines(found))


def _default(listing: Listing, switches: Collection[str]) -> list[str]:
    groups = (group.rpartition("=") for group in listing.format.split())
    wanted = (names for switch, _, names in groups if not switch or (switch.lstrip("!") in switches) != ("!" in switch))
    return ",".join(wanted).split(",")


def _column(word: str, listing: Listing, tree: bool) -> str:
    given, percent, width = word.partition("%")
    name = full_name(given, [field.name for field in listing.table]) or (spelt(given, ["Names"]) and listing.subject)
    if not name:
        raise Failure(f"Unknown field '{given}'")
    return "Account%-20" if tree and name == "Account" and not width else f"{name}{percent}{width}"


def show_config(session: CommandSession, words: Sequence[str]) -> None:
    if words or "json" in session.values:
        raise Failure("show configuration takes no conditions, and has no JSON")
    context = session.context()
    pairs = [(key, value) for key, value in context.configuration.shown if key.startswith(_CONFIG)]
    lines = (printable(f"{key:<22} = {value}") for key, value in pairs)
    write_lines([f"Configuration data as of {format_time(context.now)}", *lines])
