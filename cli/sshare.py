"""sshare: each association's shares, set against its use."""

import os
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
from batchyard.sched.model.fairshare import AssocShares, ListShares, ShareList
from batchyard.sched.model.tres import Tres

COMMAND = Command(
    "sshare",
    "Usage: sshare [OPTIONS]",
    (
        Option("accounts", "A", "NAMES", "only these accounts", parse_list, accumulates=True),
        Option("all", "a", help="show every user, and not only you"),
        Option("long", "l", help="show more fields"),
        Option("partition", "m", help="show each association's partition"),
        Option("users", "u", "USERS", "show these users", parse_list, accumulates=True),
        Option("Users", "U", help="show only users, and no accounts"),
        *(option for option in REPORT_OPTIONS if option.name != "noconvert"),
        *(option for option in query.query_options("SSHARE") if option.name not in ("federation", "local")),
        *help_options("h"),
    ),
)
_ALWAYS = ("cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")


class Row(NamedTuple):
    own: AssocShares
    cluster: str
    tres: list[str]
    classic: bool
    indent: int

    def minutes(self, seconds: Tres) -> str:
        return ",".join(f"{name}={int(seconds.get(name, 0) / 60)}" for name in self.tres)


def _ratio(name: str, get: Callable[[Row], float | None], width: int) -> Field[Row]:
    return Field(name, name, get, unset="", show="{:f}".format, width=width)


def _plain(name: str, get: Callable[[Row], object], width: int) -> Field[Row]:
    return Field(name, name, get, unset="", width=width)


def _raw_shares(row: Row) -> int | str | None:
    return None if not row.own.depth else "parent" if row.own.shares is None else row.own.shares


def _allowed(row: Row) -> str:
    return ",".join(f"{name}={minutes:.0f}" for name, minutes in row.own.minutes_allowed.items())


FIELDS: FieldTable[Row] = FieldTable(
    _plain("Account", lambda row: " " * row.indent + row.own.account, -20),
    _plain("Cluster", lambda row: row.cluster, 10),
    _ratio("EffectvUsage", lambda row: row.own.effective_usage, 13),
    _ratio("FairShare", lambda row: row.own.factor if row.own.user or row.classic else None, 10),
    _plain("GrpTRESMins", _allowed, 30),
    _plain("GrpTRESRaw", lambda row: row.minutes(row.own.seconds), 30),
    _plain("ID", lambda row: row.own.id, 6),
    _ratio("LevelFS", lambda row: None if row.classic or _raw_shares(row) in (None, "parent") else row.own.level, 10),
    _ratio("NormShares", lambda row: row.own.norm_shares if row.own.depth or row.classic else 0, 11),
    _ratio("NormUsage", lambda row: row.own.norm_usage if row.own.depth else None, 11),
    _plain("Partition", lambda row: row.own.partition, 12),
    _plain("RawShares", _raw_shares, 10),
    _plain("RawUsage", lambda row: int(row.own.usage), 11),
    _plain("TRESRunMins", lambda row: row.minutes(row.own.seconds_to_run), 30),
    _plain("User", lambda row: row.own.user, 10),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    query.refuse_operands(operands)
    if "helpformat" in values:
        write_lines(helpformat_lines(FIELDS))
        return 0
    context = CommandContext(values)
    settings, shares = context.configuration.settings, context.rpc.call(ListShares(), ShareList)
    named = [user_name(int(word)) if word.isdecimal() and len(word) < 10 else word for word in values.get("users", ())]
    users = [] if "all" in values or "-1" in named else named or [user_name(os.getuid())]
    accounts = [name.lower() for name in values.get("accounts", ())]
    tres = list(dict.fromkeys((*_ALWAYS, *settings.tracked_tres, *shares.tres)))
    rows, above = list[Row](), list[bool]()  # whether each account on the way down is shown
    for each in shares.associations:
        shown = each.user in (users or [each.user]) if each.user else "Users" not in values
        above[each.depth :] = [shown and each.account in (accounts or [each.account])]
        if above[-1]:
            rows.append(Row(each, settings.cluster_name, tres, shares.classic, sum(above) - 1))
    if "json" in values:
        total = sum(row.own.shares or 0 for row in rows if row.own.depth)
        body = {"shares": {"shares": list(map(_dump, rows)), "total_shares": total}}
        write_lines(context.json_lines(["sshare", *argv], body))
        return 0
    report = ReportLayout(values.get("format") or _default_format(values, shares.classic), FIELDS, values)
    for what, names in {"Users": users, "Accounts": accounts}.items() if values.get("verbose") else ():
        write_lines([f"{what} requested:", *(f"\t: {printable(name)}" for name in names or ["all"])])
    write_lines([f"CLUSTER: {context.cluster_name}"] * bool(values.get("clusters") and not values.get("noheader")))
    write_lines(report.lines(rows))
    return 0


def _default_format(values: OptionValues, classic: bool) -> list[str]:
    long = "long" in values
    names = ["Account", "User", *["Partition"] * ("partition" in values), "RawShares", "NormShares", "RawUsage"]
    names += [*["NormUsage"] * long, "EffectvUsage", "FairShare"]
    return names + [*["LevelFS"] * (not classic), "GrpTRESMins", "TRESRunMins"] * long


def _real(value: float) -> document.JsonObject:
    return {"set": value < inf, "infinite": value == inf, "number": value if value < inf else 0}


def _dump(row: Row) -> document.JsonObject:
    own, allowed = row.own, row.own.minutes_allowed
    return {
        "id": own.id,
        "cluster": row.cluster,
        "name": own.user or own.account,
        "parent": own.parent,
        "partition": own.partition,
        "shares_normalized": _real(own.norm_shares),
        "shares": document.optional_number(own.shares),
        "tres": {
            "run_seconds": [
                {"name": n, "value": document.optional_number(own.seconds_to_run.get(n, 0))} for n in row.tres
            ],
            "group_minutes": [
                {
                    "name": n,
                    "value": document.optional_number(allowed[n]) if n in allowed else document.limit_number(None),
                }
                for n in row.tres
            ],
            "usage": [{"name": name, "value": own.seconds.get(name, 0)} for name in row.tres],
        },
        "effective_usage": _real(own.effective_usage),
        "usage_normalized": _real(own.norm_usage),
        "usage": int(own.usage),
        "fairshare": {"factor": _real(own.factor), "level": _real(own.level)},
        "type": ["USER" if own.user else "ASSOCIATION"],
    }
