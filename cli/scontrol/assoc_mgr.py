"""`scontrol show assoc_mgr`: the users, associations and QOSs of this cluster, with each limit and its usage.

A limit is shown as `LIMIT(USED)`, with N where none is set.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import match_abbreviation
from batchyard.cli.sacctmgr.rows import SacctmgrView, uid_of
from batchyard.cli.scontrol.session import CommandRejected, KeyValue, ScontrolSession
from batchyard.client.values import parse_list
from batchyard.client.views.context import user_name
from batchyard.client.views.escaping import printable
from batchyard.client.views.field import NULL
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model.accounts import PARENT_SHARES, Association, Limits, Qos, User
from batchyard.sched.model.fairshare import (
    AssocShares,
    LimitUsage,
    LimitUsageList,
    ListLimitUsage,
    ListShares,
    QosUsage,
    ShareList,
)
from batchyard.sched.model.tres import JOB_COUNT, Tres

_UNKNOWN_UID = 2**32 - 2  # as Slurm shows a user whom the host does not know
_INDENT = "    "

Filters = dict[str, set[str]]  # by key of the command, the names that it gives, in lower case


class _Section(NamedTuple):
    flag: str
    heading: str
    plural: str  # for the line that says that there are none
    records: Callable[["_AssocMgrView"], list[list[str]]]  # the lines of each


class _AssocMgrView:
    """Makes the lines of each record that the filters choose."""

    def __init__(self, session: ScontrolSession, filters: Filters) -> None:
        context = session.context()
        self._filters = filters
        self._is_one_line = bool(session.values.get("oneliner"))
        self._accounts = SacctmgrView(context)
        self._usage = context.rpc.call(ListLimitUsage(), LimitUsageList)
        self._shares = {each.id: each for each in context.rpc.call(ListShares(), ShareList).associations}

    def _is_chosen(self, key: str, name: str) -> bool:
        return not self._filters.get(key) or name.lower() in self._filters[key]

    def users(self) -> list[list[str]]:
        users = self._accounts.database.users.values()
        return [[self._user_line(user)] for user in users if self._is_chosen("users", user.name)]

    def _user_line(self, user: User) -> str:
        return (
            f"UserName={_with_uid(user.name)} DefAccount={self._accounts.default_account(user.name) or NULL} "
            f"DefWckey={user.default_wckey or NULL} AdminLevel={user.level.name.capitalize()}"
        )

    def associations(self) -> list[list[str]]:
        """A filter on users leaves the accounts' own associations in."""
        records = []
        for shares in self._shares.values():
            association = self._accounts.database.associations.get(str(shares.id))
            if not association or association.id not in self._usage.associations:  # PrivateData hides it
                continue
            is_of_chosen_user = not association.user or self._is_chosen("users", association.user)
            if is_of_chosen_user and self._is_chosen("accounts", association.account):
                records.append(self._association_lines(self._accounts.as_shown(association), shares))
        return records

    def _association_lines(self, association: Association, shares: AssocShares) -> list[str]:
        limits = association.limits
        usage = self._usage.associations[association.id]
        user = _with_uid(association.user) if association.user else ""
        parent = f"{shares.parent}({association.parent})" if association.parent and not association.user else ""
        raw_shares = PARENT_SHARES if association.shares is None else association.shares
        siblings = self._accounts.database.children(association.parent) if association.parent else [association]
        level_shares = sum(sibling.shares or 0 for sibling in siblings)
        job_counts = {"MaxJobs": usage.running, "MaxJobsAccrue": usage.accruing, "MaxSubmitJobs": usage.submitted}
        max_jobs = [
            f"{name}={_count_limit(limits, name, used) if name in limits else ''}" for name, used in job_counts.items()
        ]
        return [
            f"ClusterName={association.cluster} Account={association.account} UserName={user} "
            f"Partition={association.partition} Priority={association.priority or 0} ID={association.id}",
            f"SharesRaw/Norm/Level/Factor={raw_shares}/{shares.norm_shares:.2f}/{level_shares}/{shares.factor:.2f}",
            f"UsageRaw/Norm/Efctv={shares.usage:.2f}/{shares.norm_usage:.2f}/{shares.effective_usage:.2f}",
            f"ParentAccount={parent} Lineage={self._accounts.lineage_text(association)} "
            f"DefAssoc={'Yes' if association.is_default else 'No'}",
            _group_jobs(limits, usage),
            _group_submit_and_wall(limits, usage),
            *self._group_tres_lines(limits, usage),
            f"{' '.join(max_jobs)} MaxWallPJ={_amounts(limits, 'MaxWall')}",
            *_per_job_lines(limits),
            f"Comment={association.comment or NULL}",
        ]

    def qos(self) -> list[list[str]]:
        chosen = (qos for qos in self._accounts.database.qos.values() if self._is_chosen("qos", qos.name))
        return [self._qos_lines(qos, self._usage.qos.get(qos.name, QosUsage())) for qos in chosen]

    def _qos_lines(self, qos: Qos, usage: QosUsage) -> list[str]:
        limits = qos.limits
        by_user = {f"{user_name(uid)}({uid})": each for uid, each in usage.by_uid.items()}
        return [
            f"QOS={qos.name}({qos.id})",
            f"UsageRaw={usage.total.seconds_used.get('billing', 0):f}",
            f"{_group_jobs(limits, usage.total)} {_group_submit_and_wall(limits, usage.total)}",
            *self._group_tres_lines(limits, usage.total),
            f"MaxWallPJ={_amounts(limits, 'MaxWall')}",
            *_per_job_lines(limits),
            f"MinTRESPJ={_amounts(limits, 'MinTRES')}",
            f"PreemptMode={','.join(qos.preempt_mode).upper() or 'OFF'}",
            f"Priority={qos.priority}",
            *self._scope_lines(limits, "Account", usage.by_account),
            *self._scope_lines(limits, "User", by_user),
        ]

    def _scope_lines(self, limits: Limits, scope: str, usage_by_name: dict[str, LimitUsage]) -> list[str]:
        """Return the lines of a QOS's limits for each Account or each User that has jobs in it."""
        per = f"Per{scope}"
        short = f"P{scope[0]}"
        lines_by_name = {}
        for name, usage in usage_by_name.items():
            lines_by_name[name] = [
                f"MaxJobs{short}={_count_limit(limits, f'MaxJobs{per}', usage.running)} "
                f"MaxJobsAccrue{short}={_count_limit(limits, f'MaxJobsAccrue{per}', usage.accruing)} "
                f"MaxSubmitJobs{short}={_count_limit(limits, f'MaxSubmitJobs{per}', usage.submitted)}",
                f"MaxTRES{short}={self._tres_limit(limits, f'MaxTRES{per}', usage.in_use)}",
                f"MaxTRESRunMins{short}={self._tres_limit(limits, f'MaxTRESRunMins{per}', _minutes_to_run(usage))}",
            ]
        if self._is_one_line:
            groups = "".join(f" {name}={{{' '.join(lines)}}}" for name, lines in lines_by_name.items())
            return [f"{scope} Limits={groups or f'No {scope}s'}"]
        body = []
        for name, lines in lines_by_name.items():
            body += [f"  {name}", *(_INDENT + line for line in lines)]
        return [f"{scope} Limits", *(body or [f"{_INDENT}No {scope}s"])]

    def _group_tres_lines(self, limits: Limits, usage: LimitUsage) -> list[str]:
        minutes_used: Tres = {name: seconds // 60 for name, seconds in usage.seconds_used.items()}
        return [
            f"GrpTRES={self._tres_limit(limits, 'GrpTRES', usage.in_use)}",
            f"GrpTRESMins={self._tres_limit(limits, 'GrpTRESMins', minutes_used)}",
            f"GrpTRESRunMins={self._tres_limit(limits, 'GrpTRESRunMins', _minutes_to_run(usage))}",
        ]

    def _tres_limit(self, limits: Limits, name: str, used: Tres) -> str:
        amounts = limits.get(name, {})
        items = []
        for tres in dict.fromkeys((*self._accounts.tres_ids, *amounts)):
            limit = format_amount(amounts[tres]) if tres in amounts else "N"
            items.append(f"{tres}={limit}({used.get(tres, 0):.15g})")
        return ",".join(items)


def _with_uid(name: str) -> str:
    uid = uid_of(name)
    return f"{name}({_UNKNOWN_UID if uid is None else uid})"


def _minutes_to_run(usage: LimitUsage) -> Tres:
    return {name: math.ceil(round(seconds) / 60) for name, seconds in usage.seconds_to_run.items()}


def _count_limit(limits: Limits, name: str, used: object) -> str:
    return f"{_amounts(limits, name) or 'N'}({used})"


def _amounts(limits: Limits, name: str) -> str:
    """Return a limit without its usage: one number, or an amount for each TRES."""
    amounts = limits.get(name, {})
    if JOB_COUNT in amounts:
        return format_amount(amounts[JOB_COUNT])
    return ",".join(f"{tres}={format_amount(amount)}" for tres, amount in amounts.items())


def _group_jobs(limits: Limits, usage: LimitUsage) -> str:
    running = _count_limit(limits, "GrpJobs", usage.running)
    return f"GrpJobs={running} GrpJobsAccrue={_count_limit(limits, 'GrpJobsAccrue', usage.accruing)}"


def _group_submit_and_wall(limits: Limits, usage: LimitUsage) -> str:
    minutes = usage.seconds_used.get(JOB_COUNT, 0) / 60
    submitted = _count_limit(limits, "GrpSubmitJobs", usage.submitted)
    return f"GrpSubmitJobs={submitted} GrpWall={_count_limit(limits, 'GrpWall', f'{minutes:.2f}')}"


def _per_job_lines(limits: Limits) -> list[str]:
    return [
        f"MaxTRESPJ={_amounts(limits, 'MaxTRES')}",
        f"MaxTRESPN={_amounts(limits, 'MaxTRESPerNode')}",
        f"MaxTRESMinsPJ={_amounts(limits, 'MaxTRESMins')}",
        f"MinPrioThresh={_amounts(limits, 'MinPrioThreshold')}",
    ]


_SECTIONS = (
    _Section("users", "User Records", "users", _AssocMgrView.users),
    _Section("assoc", "Association Records", "associations", _AssocMgrView.associations),
    _Section("qos", "QOS Records", "QOS", _AssocMgrView.qos),
)


def _parse_filters(words: Iterable[str]) -> Filters:
    filters: Filters = {}
    for word in words:
        pair = KeyValue.parse(word)
        key = match_abbreviation(pair.key, ("accounts", "flags", "qos", "users"))
        if not key or "=" not in word:
            raise CommandRejected(f"invalid entity: {word} for keyword:show assoc_mgr")
        filters.setdefault(key, set()).update(parse_list(pair.value.lower()))
    return filters


def _chosen_sections(flags: set[str]) -> list[_Section]:
    """A flag may be shortened, or spelt out as in `associations`."""
    chosen = set()
    for word in flags:
        matching = {each.flag for each in _SECTIONS if each.flag.startswith(word) or word.startswith(each.flag)}
        if not matching:
            raise CommandRejected(f"invalid flag '{word}', valid options are 'Assoc, QOS, and/or Users'")
        chosen |= matching
    return [section for section in _SECTIONS if section.flag in chosen or not flags]


def show_assoc_mgr(session: ScontrolSession, words: list[str]) -> None:
    filters = _parse_filters(words)
    sections = _chosen_sections(filters.get("flags", set()))
    with session.reported_as("slurm_load_assoc_mgr_info error"):
        view = _AssocMgrView(session, filters)
    is_one_line = session.values.get("oneliner")
    lines = ["Current Association Manager state"]
    for section in sections:
        records = section.records(view)
        heading = section.heading if records else f"No {section.plural} currently cached in Slurm."
        lines += [heading] if is_one_line else ["", heading, ""]
        for first, *rest in records:
            lines += [" ".join((first, *rest))] if is_one_line else [first, *(_INDENT + line for line in rest)]
    write_lines(map(printable, lines))
