"""sshare: each association's shares, set against its usage."""

import os
import sys
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import REPORT_OPTIONS, ReportLayout, helpformat_lines
from batchyard.cli.common.query import CommandContext
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import parse_list
from batchyard.client.views.context import user_name
from batchyard.client.views.data_parser import document
from batchyard.client.views.escaping import printable
from batchyard.client.views.field import Field, FieldTable
from batchyard.conf.records import Settings
from batchyard.sched.model.accounts import PARENT_SHARES
from batchyard.sched.model.fairshare import AssocShares, ListShares, ShareList
from batchyard.sched.model.tres import BUILT_IN_TRES, Tres

COMMAND = Command(
    "sshare",
    "Usage: sshare [OPTIONS]\n\nValid OPTIONs are:",
    (
        Option("accounts", "A", "NAMES", "only these accounts", parse_list, accumulates=True),
        Option("all", "a", help="show every user, and not only you"),
        Option("long", "l", help="show more fields"),
        Option("partition", "m", help="show each association's partition"),
        Option("users", "u", "USERS", "show these users", parse_list, accumulates=True),
        Option("Users", "U", help="show only users, and no accounts"),
        Option("noheader", "nh", help="print no heading"),
        *(option for option in REPORT_OPTIONS if option.name not in ("noconvert", "noheader")),
        *(option for option in query.query_options("SSHARE") if option.name not in ("federation", "local", "verbose")),
        Option("verbose", "v", help="display more information", accumulates=True),
        *help_options(),
    ),
)


class SshareRow(NamedTuple):
    assoc: AssocShares
    cluster: str
    tres_names: list[str]  # those that the TRES fields list
    classic: bool  # the algorithm is not Fair Tree
    indent: int  # the number of accounts above it that are shown

    @property
    def is_root(self) -> bool:
        return self.assoc.depth == 0

    def format_minutes(self, seconds: Tres) -> str:
        return ",".join(f"{name}={int(seconds.get(name, 0) / 60)}" for name in self.tres_names)


def _field(name: str, get: Callable[[SshareRow], object], width: int) -> Field[SshareRow]:
    return Field(name, name, get, unset="", width=width)


def _ratio_field(name: str, get: Callable[[SshareRow], float | None], width: int) -> Field[SshareRow]:
    return Field(name, name, get, unset="", show="{:f}".format, width=width)


def _raw_shares(row: SshareRow) -> int | str | None:
    if row.is_root:
        return None
    return "parent" if row.assoc.shares is None else row.assoc.shares


def _level(row: SshareRow) -> float | None:
    """Only Fair Tree has levels, and only for those that have shares of their own."""
    return None if row.classic or row.is_root or row.assoc.shares is None else row.assoc.level


def _group_minutes_limit(row: SshareRow) -> str:
    return ",".join(f"{name}={minutes:.0f}" for name, minutes in row.assoc.minutes_allowed.items())


FIELDS: FieldTable[SshareRow] = FieldTable(
    _field("Account", lambda row: " " * row.indent + row.assoc.account, -20),
    _field("Cluster", lambda row: row.cluster, 10),
    _ratio_field("EffectvUsage", lambda row: row.assoc.effective_usage, 13),
    _ratio_field("FairShare", lambda row: row.assoc.factor if row.assoc.user or row.classic else None, 10),
    _field("GrpTRESMins", _group_minutes_limit, 30),
    _field("GrpTRESRaw", lambda row: row.format_minutes(row.assoc.seconds), 30),
    _field("ID", lambda row: row.assoc.id, 6),
    _ratio_field("LevelFS", _level, 10),
    _ratio_field("NormShares", lambda row: 0 if row.is_root and not row.classic else row.assoc.norm_shares, 11),
    _ratio_field("NormUsage", lambda row: None if row.is_root else row.assoc.norm_usage, 11),
    _field("Partition", lambda row: row.assoc.partition, 12),
    _field("RawShares", _raw_shares, 10),
    _field("RawUsage", lambda row: int(row.assoc.usage), 11),
    _field("TRESRunMins", lambda row: row.format_minutes(row.assoc.seconds_to_run), 30),
    _field("User", lambda row: row.assoc.user, 10),
)


def main(argv: list[str], console: Console) -> int:
    # As in Slurm, --usage gives the whole help.
    values, operands = query.parse(COMMAND, ["--help" if word == "--usage" else word for word in argv], console)
    query.refuse_operands(operands)
    if "helpformat" in values:
        write_lines(helpformat_lines(FIELDS))
        return 0
    context = CommandContext(values)
    settings = context.configuration.settings
    shares = context.rpc.call(ListShares(), ShareList)
    users = _wanted_users(values)
    accounts = [name.lower() for name in values.get("accounts", ())]
    rows = _select_rows(shares, settings, users, accounts, only_users="Users" in values)
    if "json" in values:
        total_shares = sum(row.assoc.shares or 0 for row in rows if not row.is_root)
        body = {"shares": {"shares": list(map(_dump_row, rows)), "total_shares": total_shares}}
        write_lines(context.json_lines(["sshare", *argv], body))
        return 0
    layout = ReportLayout(values.get("format") or _default_format(values, shares.classic), FIELDS, values)
    if values.get("verbose"):
        for line in _requested_lines("Users", users) + _requested_lines("Accounts", accounts):
            print(line, file=sys.stderr)
    if values.get("clusters") and not values.get("noheader"):
        write_lines([f"CLUSTER: {context.cluster_name}"])
    write_lines(layout.lines(rows))
    return 0


def _wanted_users(values: OptionValues) -> list[str]:
    """Return the names of the users to show; none stands for all. --users also takes uids, and -1 for all."""
    words = values.get("users", ())
    names = [user_name(int(word)) if word.isdecimal() and len(word) < 10 else word for word in words]
    if "all" in values or "-1" in names:
        return []
    return names or [user_name(os.getuid())]


def _select_rows(
    shares: ShareList, settings: Settings, users: list[str], accounts: list[str], only_users: bool
) -> list[SshareRow]:
    tres_names = list(dict.fromkeys((*BUILT_IN_TRES, *settings.tracked_tres, *shares.tres)))
    lower_users = {name.lower() for name in users}
    rows = []
    shown_by_depth: list[bool] = []  # whether each association on the way down to the current one is shown
    for assoc in shares.associations:
        is_wanted_user = not users or assoc.user.lower() in lower_users
        is_shown = is_wanted_user if assoc.user else not only_users
        if accounts and assoc.account not in accounts:
            is_shown = False
        del shown_by_depth[assoc.depth :]
        if is_shown:
            rows.append(SshareRow(assoc, settings.cluster_name, tres_names, shares.classic, shown_by_depth.count(True)))
        shown_by_depth.append(is_shown)
    return rows


def _requested_lines(what: str, names: list[str]) -> list[str]:
    return [f"{what} requested:", *(f"\t: {printable(name)}" for name in names or ["all"])]


def _default_format(values: OptionValues, classic: bool) -> list[str]:
    long = "long" in values
    is_shown = {
        "Account": True,
        "User": True,
        "Partition": "partition" in values,
        "RawShares": True,
        "NormShares": True,
        "RawUsage": True,
        "NormUsage": long,
        "EffectvUsage": True,
        "FairShare": True,
        "LevelFS": long and not classic,
        "GrpTRESMins": long,
        "TRESRunMins": long,
    }
    return [name for name, shown in is_shown.items() if shown]


def _dump_float(value: float) -> document.JsonObject:
    """Slurm's form for a number that may be infinite."""
    return {"set": value < inf, "infinite": value == inf, "number": value if value < inf else 0}


def _dump_row(row: SshareRow) -> document.JsonObject:
    assoc = row.assoc
    run_seconds = []
    group_minutes = []
    usage = []
    for name in row.tres_names:
        minutes = assoc.minutes_allowed.get(name)
        limit = document.limit_number(None) if minutes is None else document.optional_number(minutes)
        run_seconds.append({"name": name, "value": document.optional_number(assoc.seconds_to_run.get(name, 0))})
        group_minutes.append({"name": name, "value": limit})
        usage.append({"name": name, "value": float(assoc.seconds.get(name, 0))})
    return {
        "id": assoc.id,
        "cluster": row.cluster,
        "name": assoc.user or assoc.account,
        "parent": assoc.parent,
        "partition": assoc.partition,
        "shares_normalized": _dump_float(assoc.norm_shares),
        "shares": document.optional_number(PARENT_SHARES if assoc.shares is None else assoc.shares),
        "tres": {"run_seconds": run_seconds, "group_minutes": group_minutes, "usage": usage},
        "effective_usage": _dump_float(assoc.effective_usage),
        "usage_normalized": _dump_float(assoc.norm_usage),
        "usage": int(assoc.usage),
        "fairshare": {"factor": _dump_float(assoc.factor), "level": _dump_float(assoc.level)},
        "type": ["USER" if assoc.user else "ASSOCIATION"],
    }
