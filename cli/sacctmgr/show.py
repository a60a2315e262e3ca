"""`sacctmgr list` and `show`."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import CommandSession, match_abbreviation
from batchyard.cli.common.layouts import ReportLayout
from batchyard.cli.sacctmgr import fields, json_output, rows, server
from batchyard.cli.sacctmgr.rows import SacctmgrRow, SacctmgrView
from batchyard.cli.sacctmgr.syntax import parse_option, resolve_key, split_clauses
from batchyard.client.errors import Failure
from batchyard.client.views.field import FieldTable
from batchyard.sched.handlers.accounts.where import CONDITION_KEYS, Where, condition_keys
from batchyard.sched.model.accounts import Association, EditEntity


class _DefaultColumns(NamedTuple):
    """A part of a default format."""

    names: str  # with commas between them
    only_with: str = ""  # a switch that adds them
    unless: str = ""  # a switch that takes them away


class _EntityListing(NamedTuple):
    """How one kind of entity is listed."""

    rows: Callable[[SacctmgrView, Where], list[SacctmgrRow]]
    fields: FieldTable[SacctmgrRow]
    name_key: str  # the key that Name=, and a word without a key, stand for
    conditions: Collection[str]
    switches: Collection[str]
    default_format: list[_DefaultColumns]


_INHERITANCE_SWITCHES = ("WOLimits", "WOPInfo", "WOPLimits", "WithRawQOSLevel")
_ACCOUNT_SWITCHES = ("WithAssociations", "WithCoordinators", "OnlyDefaults", "WithSubAccounts", *_INHERITANCE_SWITCHES)
_LEGACY_LIMITS = "MaxJobs,MaxNodes,MaxCPUs,MaxSubmit,MaxWall,MaxCPUMins,QOS,DefaultQOS"
_HAS_WCKEYS = "TrackWCKey"  # no user gives this switch: it is set where the conf tracks or enforces WCKeys

_LISTINGS = {
    "accounts": _EntityListing(
        rows=rows.account_rows,
        fields=fields.ACCOUNTS,
        name_key="Account",
        conditions=CONDITION_KEYS[EditEntity.ACCOUNT],
        switches=_ACCOUNT_SWITCHES,
        default_format=[
            _DefaultColumns("Account,Description,Organization"),
            _DefaultColumns(
                "Cluster,ParentName,User,Share,Priority,GrpJobs,GrpNodes,GrpCPUs,GrpMem,GrpSubmit,GrpWall,GrpCPUMins,"
                + _LEGACY_LIMITS,
                only_with="WithAssociations",
            ),
            _DefaultColumns("Coordinators", only_with="WithCoordinators"),
        ],
    ),
    "associations": _EntityListing(
        rows=rows.association_rows,
        fields=fields.ASSOCIATIONS,
        name_key="ID",
        conditions=condition_keys(Association),
        switches=("OnlyDefaults", "Tree", "WithSubAccounts", *_INHERITANCE_SWITCHES),
        default_format=[
            _DefaultColumns("Cluster,Account,User,Partition"),
            _DefaultColumns(
                "Share,Priority,GrpJobs,GrpTRES,GrpSubmit,GrpWall,GrpTRESMins,MaxJobs,MaxTRES,MaxTRESPerNode,MaxSubmit,"
                "MaxWall,MaxTRESMins,QOS,DefaultQOS,GrpTRESRunMins",
                unless="WOLimits",
            ),
        ],
    ),
    "clusters": _EntityListing(
        rows=rows.cluster_rows,
        fields=fields.CLUSTERS,
        name_key="Cluster",
        conditions=CONDITION_KEYS[EditEntity.CLUSTER],
        switches=("WOLimits", "WithFed"),
        default_format=[
            _DefaultColumns("Cluster,ControlHost,ControlPort,RPC"),
            _DefaultColumns(
                "Share,GrpJobs,GrpTRES,GrpSubmit,MaxJobs,MaxTRES,MaxSubmit,MaxWall,QOS,DefaultQOS", unless="WOLimits"
            ),
            _DefaultColumns("Federation,ID,Features,FedState", only_with="WithFed"),
        ],
    ),
    "problems": _EntityListing(
        rows=rows.problem_rows,
        fields=fields.PROBLEMS,
        name_key="User",
        conditions=("Account", "Cluster", "User"),
        switches=(),
        default_format=[_DefaultColumns("Cluster,Account,User,Problem")],
    ),
    "qos": _EntityListing(
        rows=rows.qos_rows,
        fields=fields.QOS,
        name_key="Name",
        conditions=CONDITION_KEYS[EditEntity.QOS],
        switches=(),
        default_format=[
            _DefaultColumns(
                "Name,Priority,GraceTime,Preempt,PreemptExemptTime,PreemptMode,Flags,UsageThreshold,UsageFactor,"
                "GrpTRES,GrpTRESMins,GrpTRESRunMins,GrpJobs,GrpSubmit,GrpWall,MaxTRES,MaxTRESPerNode,MaxTRESMins,"
                "MaxWall,MaxTRESPU,MaxJobsPU,MaxSubmitPU,MaxTRESPA,MaxTRESRunMinsPA,MaxTRESRunMinsPU,MaxJobsPA,"
                "MaxSubmitPA,MinTRES"
            )
        ],
    ),
    "tres": _EntityListing(
        rows=rows.tres_rows,
        fields=fields.TRES,
        name_key="Type",
        conditions=("Type", "Name", "ID"),
        switches=(),
        default_format=[_DefaultColumns("Type,Name,ID")],
    ),
    "users": _EntityListing(
        rows=rows.user_rows,
        fields=fields.USERS,
        name_key="User",
        conditions=CONDITION_KEYS[EditEntity.USER],
        switches=_ACCOUNT_SWITCHES,
        default_format=[
            _DefaultColumns("User,DefaultAccount"),
            _DefaultColumns("DefaultWCKey", only_with=_HAS_WCKEYS),
            _DefaultColumns("AdminLevel"),
            _DefaultColumns("Coordinators", only_with="WithCoordinators"),
            _DefaultColumns(f"Cluster,Account,Partition,Share,Priority,{_LEGACY_LIMITS}", only_with="WithAssociations"),
        ],
    ),
    "wckeys": _EntityListing(
        rows=rows.wckey_rows,
        fields=fields.WCKEYS,
        name_key="WCKey",
        conditions=("WCKey", "Cluster", "User", "ID"),
        switches=(),
        default_format=[_DefaultColumns("WCKey,Cluster,User")],
    ),
}


def show_entities(session: CommandSession, entity: str, words: Sequence[str]) -> None:
    listing = _LISTINGS[entity]
    clauses = split_clauses(words, is_listing=True)
    if clauses.settings:
        raise Failure(f"Unknown condition: set {clauses.settings[0]}")
    for switch in sorted(clauses.switches.difference(listing.switches)):
        why = "what is deleted is gone at once" if switch == "WithDeleted" else f"it does not apply to {entity}"
        session.console.warn(f"{switch} has no effect: {why}")
    switches = clauses.switches.intersection(listing.switches)
    if session.values.get("associations"):
        switches.add("WithAssociations")
    where = [parse_option(word, listing.conditions, listing.name_key, "Unknown condition") for word in clauses.where]

    view = SacctmgrView(session.context(), switches)
    listed = listing.rows(view, where)
    if "json" in session.values:
        write_lines(view.context.json_lines(session.argv, json_output.dump_rows(entity, listed)))
        return
    if entity == "users" and server.tracks_wckeys(view.context):
        switches.add(_HAS_WCKEYS)
    format_words = clauses.format or _default_format(listing, switches)
    columns = [_resolve_column(word, listing, is_tree="Tree" in switches) for word in format_words]
    write_lines(ReportLayout(columns, listing.fields, session.values).lines(listed))


def _default_format(listing: _EntityListing, switches: Collection[str]) -> list[str]:
    names = []
    for columns in listing.default_format:
        is_added = not columns.only_with or columns.only_with in switches
        if is_added and columns.unless not in switches:
            names += columns.names.split(",")
    return names


def _resolve_column(word: str, listing: _EntityListing, is_tree: bool) -> str:
    """Spell out the field's name in FIELD[%WIDTH]."""
    given, percent, width = word.partition("%")
    name = resolve_key(given, [field.name for field in listing.fields])
    if not name and match_abbreviation(given, ["Names"]):
        name = listing.name_key
    if not name:
        raise Failure(f"Unknown field '{given}'")
    if is_tree and name == "Account" and not width:
        return "Account%-20"  # aligned left, so that the indentation shows
    return f"{name}{percent}{width}"
