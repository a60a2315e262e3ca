"""`sacctmgr dump` and `load`: a cluster's QOSs and associations as a file, in Slurm's format.

Each line is `TITLE - 'NAME':KEY=VALUE:KEY=VALUE...`, and a Parent line says which account the next lines are beneath.
"""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.interactive import CommandSession, match_abbreviation
from batchyard.cli.sacctmgr.edits import commit, parse_edit
from batchyard.cli.sacctmgr.rows import SacctmgrView
from batchyard.cli.sacctmgr.syntax import unquote
from batchyard.client.errors import Failure
from batchyard.client.values import parse_text
from batchyard.client.views.escaping import printable
from batchyard.conf.values.sizes import format_amount
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.accounts import (
    PARENT_SHARES,
    ROOT,
    Account,
    AccountingEdit,
    AdminLevel,
    Association,
    EditEntity,
    EditOption,
    EditVerb,
    Limits,
    Qos,
)
from batchyard.sched.state.accounting_database import AccountingDatabase

_MAX_FILE_BYTES = 16 << 20
_FILE_COMMENT = "# For `sacctmgr load`. Each Account and User line belongs to the Parent above it."
_TITLES = ("QOS", "Cluster", "Parent", "Account", "User")
_KEYS_IN_FILES = {
    "MaxJobsAccruePerAccount": "MaxJobsAccruePA",
    "MaxJobsAccruePerUser": "MaxJobsAccruePU",
    "MaxJobsPerAccount": "MaxJobsPA",
    "MaxJobsPerUser": "MaxJobsPU",
    "MaxSubmitJobsPerAccount": "MaxSubmitJobsPA",
    "MaxSubmitJobsPerUser": "MaxSubmitJobsPU",
    "MaxTRES": "MaxTRESPerJob",
    "MaxTRESMins": "MaxTRESMinsPerJob",
    "MaxWall": "MaxWallDurationPerJob",
    "MinPrioThreshold": "MinPrioThresh",
    "MinTRES": "MinTRESPerJob",
}
# The limits of an association in the order of Slurm's dumps, so that the two can be compared line by line.
_ASSOCIATION_LIMIT_ORDER = (
    *("GrpTRESMins", "GrpTRESRunMins", "GrpTRES", "GrpJobs", "GrpJobsAccrue", "GrpSubmitJobs", "GrpWall"),
    *("MaxTRESMins", "MaxTRES", "MaxTRESPerNode", "MaxJobs", "MaxJobsAccrue", "MaxSubmitJobs", "MaxWall"),
    "MinPrioThreshold",
)
_CLEANABLE = {"user": EditEntity.USER, "account": EditEntity.ACCOUNT, "qos": EditEntity.QOS}

# One part of a line: its name, or a setting. A colon ends it.
_PART = re.compile(
    r"""(?:
        (['"]).*?\1(?=\s*(?::|\#|$))  # Slurm's dumps do not escape quotes, so one closes only at the end of a part
      | [^:'"\s]
      | \s++(?!\#)                    # blanks, unless a comment follows
      | :(?=[0-9]+(?:[,:\s]|$))       # a colon before the amount of a TRES
    )*""",
    re.VERBOSE,
)
_COLON_BEFORE_GRES_TYPE = re.compile(r"([=,]gres/[\w.+-]+):", re.IGNORECASE)

_Settings = dict[str, object]  # by key; None and the empty string are left out of a line


def _parse_arguments(words: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """Parse KEY=VALUE words. A word without a key is for the first key, except that `clean` needs no value."""
    arguments = {}
    for word in words:
        given_key, equals, value = word.partition("=")
        if equals or word.lower() == "clean":
            key = match_abbreviation(given_key, keys)
        else:
            key = keys[0]
            value = word
        if not key or key in arguments:
            raise Failure(f"Unknown option: {word}")
        arguments[key] = unquote(value)
    return arguments


# Dumping


def dump(session: CommandSession, words: Sequence[str]) -> None:
    arguments = _parse_arguments(words, ("Cluster", "File"))
    view = SacctmgrView(session.context())
    cluster = parse_text(arguments.get("Cluster", "")).lower()
    if not cluster:
        raise Failure("We need a cluster to dump")
    if view.caller_level < AdminLevel.ADMINISTRATOR:
        raise Failure("Your user does not have sufficient privileges to dump files")
    root = view.database.find(cluster, ROOT)
    if not root:
        raise Failure(f"Cluster {cluster} doesn't exist")
    path = arguments.get("File")
    if not path:
        path = f"./{cluster.replace(os.sep, '_')}.cfg"
        write_lines([printable(f" No filename given, using {path}.")])

    all_qos = sorted(view.database.qos.values(), key=lambda qos: qos.id)
    head = [_format_line("QOS", qos.name, _qos_settings(qos)) for qos in all_qos]
    head.append(_format_line("Cluster", root.cluster, _association_settings(root)))
    tree = list(_tree_lines(view.database, root))
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in (_FILE_COMMENT, *head, *tree))
    _echo(session.console, head, tree)


def _echo(console: Console, head: list[str], tree: list[str]) -> None:
    """As in Slurm, the dump goes to stderr too, and its head is one message."""
    if console.verbosity < 0:
        return
    console.say(head[0])
    for line in head[1:]:
        console.say_unprefixed(line)
    for line in tree:
        console.say(line)


def _tree_lines(database: AccountingDatabase, root: Association) -> Iterator[str]:
    """The tree is written breadth first, so that each account is defined before it is a Parent."""
    coordinated_by_user: dict[str, list[str]] = {}
    for name, account in sorted(database.accounts.items()):
        if database.find(root.cluster, name):
            for user in account.coordinators:
                coordinated_by_user.setdefault(user, []).append(name)

    parents = deque([root])
    while parents:
        parent = parents.popleft()
        children = database.children(parent.id)
        if children:
            yield _format_line("Parent", parent.account, {})
        for child in sorted(children, key=lambda each: (not each.user, each.account, each.user, each.partition)):
            if child.user:
                settings = _user_settings(database, child, coordinated_by_user.get(child.user, []))
                yield _format_line("User", child.user, settings | _association_settings(child))
            else:
                settings = _account_settings(database.accounts[child.account])
                yield _format_line("Account", child.account, settings | _association_settings(child))
                parents.append(child)


def _format_line(title: str, name: str, settings: _Settings) -> str:
    parts = [f"{title} - '{name}'"]
    for key, value in settings.items():
        if value is None or value == "":
            continue
        if isinstance(value, str) and "TRES" not in key:
            value = f'"{value}"' if "'" in value else f"'{value}'"
        parts.append(f"{key}={value}")
    return ":".join(parts)


def _qos_settings(qos: Qos) -> _Settings:
    return {
        "Description": qos.description,
        "Flags": ",".join(qos.flags),
        "GraceTime": qos.grace_time or None,
        **_limit_settings(qos.limits, sorted(qos.limits)),
        "LimitFactor": _format_factor(qos.limit_factor),
        "Preempt": ",".join(qos.preempt),
        "PreemptMode": ",".join(qos.preempt_mode),
        "PreemptExemptTime": None if qos.preempt_exempt_time is None else format_duration(qos.preempt_exempt_time),
        "Priority": qos.priority or None,
        "UsageFactor": None if qos.usage_factor == 1 else _format_factor(qos.usage_factor),
        "UsageThreshold": _format_factor(qos.usage_threshold),
    }


def _format_factor(value: float | None) -> str | None:
    """Write it without an exponent, which `load` would not read."""
    return None if value is None else f"{value:.12f}".rstrip("0").rstrip(".")


def _account_settings(account: Account) -> _Settings:
    return {
        "Description": account.description,
        "Organization": account.organization,
        "Flags": "UsersAreCoords" if account.users_coordinate else None,
    }


def _user_settings(database: AccountingDatabase, association: Association, coordinated: list[str]) -> _Settings:
    user = database.users[association.user]
    return {
        "Partition": association.partition,
        "DefaultAccount": database.default_account(user.name, association.cluster),
        "DefaultWCKey": user.default_wckey,
        "AdminLevel": user.level.name.capitalize() if user.level else None,
        "Coordinator": ",".join(coordinated),
        "WCKeys": ",".join(user.wckeys),
    }


def _association_settings(association: Association) -> _Settings:
    return {
        "DefaultQOS": association.default_qos,
        "Fairshare": PARENT_SHARES if association.shares is None else association.shares,
        **_limit_settings(association.limits, _ASSOCIATION_LIMIT_ORDER),
        "Priority": association.priority,
        "QOS": ",".join(association.qos),
        "Comment": association.comment,
    }


def _limit_settings(limits: Limits, order: Sequence[str]) -> _Settings:
    settings: _Settings = {}
    for name in sorted(limits, key=order.index):
        limit = limits[name]
        key = _KEYS_IN_FILES.get(name, name)
        if "TRES" in name:
            settings[key] = ",".join(f"{tres}={format_amount(amount)}" for tres, amount in sorted(limit.items()))
        else:
            settings[key] = limit[""]
    return settings


# Loading


def load(session: CommandSession, words: Sequence[str]) -> None:
    """Send the whole file as one transaction."""
    arguments = _parse_arguments(words, ("File", "Cluster", "Clean"))
    path = arguments.get("File")
    if not path:
        raise Failure("No filename given, specify one with file=''")
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise Failure(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MiB")

    parser = _DumpParser(parse_text(arguments.get("Cluster", "")))
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            parser.parse_line(line.strip())
        except Failure as failure:
            raise Failure(f"{path}:{number}: {failure.lines[0]}") from None
    if not parser.parent:
        raise Failure(f"{path} has no Cluster line")
    for warning in parser.warnings:
        session.console.warn(warning)
    deletions = _cleaning_edits(parser.cluster, arguments["Clean"]) if "Clean" in arguments else []
    if session.console.verbosity >= 0:
        write_lines([printable(f"For cluster {parser.cluster}")])
    commit(session, [*deletions, *parser.first_edits, *parser.edits, *parser.last_edits])


def _cleaning_edits(cluster: str, value: str) -> list[AccountingEdit]:
    """`clean` deletes the cluster's associations first; `clean=user,qos` also all the users and QOSs."""
    names = set(value.lower().split(",")) - {""}
    if unknown := names - _CLEANABLE.keys():
        raise Failure(f"clean takes account, qos and user, and not {min(unknown)}")
    edits = [AccountingEdit(EditVerb.DELETE, EditEntity.CLUSTER, (EditOption("Cluster", cluster),))]
    edits += [AccountingEdit(EditVerb.DELETE, entity) for name, entity in _CLEANABLE.items() if name in names]
    return edits


class _DumpParser:
    """Turns the lines of a file into edits. A line may name a QOS or an account that a later line defines."""

    def __init__(self, cluster: str) -> None:
        self.cluster = cluster  # empty until the Cluster line, unless the command names one
        self.parent = ""  # the account that lines now belong to; empty before the Cluster line
        self.first_edits: list[AccountingEdit] = []  # these add the QOSs, without settings
        self.edits: list[AccountingEdit] = []
        self.last_edits: list[AccountingEdit] = []  # these set coordinators and default accounts
        self.warnings: list[str] = []

    def parse_line(self, line: str) -> None:
        if not line or line.startswith("#"):
            return
        first_word, dash, rest = line.partition(" - ")
        parts = _split_parts(rest)
        title = next((title for title in _TITLES if title.lower() == first_word.strip().lower()), None)
        if not (title and dash and parts):
            raise Failure(f"write TITLE - 'NAME':KEY=VALUE..., where TITLE is one of {', '.join(_TITLES)}")
        quoted_name, *settings = parts
        name = unquote(quoted_name)
        for setting in settings:
            if "=" not in setting or title == "Parent":
                raise Failure(f"Unknown option: {setting}")
        is_second_cluster = title == "Cluster" and self.parent
        precedes_cluster = title in ("Parent", "Account", "User") and not self.parent
        if is_second_cluster or precedes_cluster:
            raise Failure("a file has one Cluster line, before any Parent, Account or User")

        if title == "QOS":
            self._add_qos(name, settings)
        elif title == "Cluster":
            self._add_cluster(name, settings)
        elif title == "Parent":
            self.parent = name or ROOT
        elif title == "Account":
            self._add_account(name, settings)
        else:
            self._add_user(name, settings)

    def _add_qos(self, name: str, settings: list[str]) -> None:
        # Slurm's dumps give this time in seconds, whereas in a command a bare number is minutes.
        settings = [re.sub(r"(?i)^(PreemptExemptTime)=([0-9]+)$", r"\1=0:\2", setting) for setting in settings]
        edit = parse_edit(EditVerb.LOAD, EditEntity.QOS, [f"Name={name}", *settings])
        self.first_edits.append(replace(edit, verb=EditVerb.ADD, settings=()))
        self.edits.append(edit)

    def _add_cluster(self, name: str, settings: list[str]) -> None:
        self.cluster = self.cluster or name
        self.parent = ROOT
        classification = next((each for each in settings if each.lower().startswith("classification=")), None)
        if classification:
            self.warnings.append(f"{classification} has no effect: it only labels a cluster in reports")
            settings.remove(classification)
        self.edits.append(parse_edit(EditVerb.LOAD, EditEntity.CLUSTER, [f"Name={self.cluster}", *settings]))

    def _add_account(self, name: str, settings: list[str]) -> None:
        where = [f"Name={name}", f"Cluster={self.cluster}", f"Parent={self.parent}"]
        self.edits.append(parse_edit(EditVerb.LOAD, EditEntity.ACCOUNT, where + settings))

    def _add_user(self, name: str, settings: list[str]) -> None:
        where = [f"Name={name}", f"Cluster={self.cluster}"]
        words = [*where, f"Account={self.parent}"]
        for setting in settings:
            key, _, value = setting.partition("=")
            if len(key) > 1 and match_abbreviation(key, ["Coordinators"]):
                coordinator = [f"Name={name}", f"Account={value}"]
                self.last_edits.append(parse_edit(EditVerb.LOAD, EditEntity.COORDINATOR, coordinator))
            elif key.lower().startswith("defaulta"):  # DefaultAccount
                self.last_edits.append(parse_edit(EditVerb.MODIFY, EditEntity.USER, [*where, "set", setting]))
            else:
                words.append(setting)
        self.edits.append(parse_edit(EditVerb.LOAD, EditEntity.USER, words))


def _split_parts(text: str) -> list[str]:
    """Split what follows a line's title into its name and its settings, and drop its comment."""
    text = _COLON_BEFORE_GRES_TYPE.sub("\\1\0", text)  # NUL stands in for that colon while the line is split
    parts = []
    position = 0
    while match := _PART.match(text, position):
        if part := match[0].strip():
            parts.append(part.replace("\0", ":"))
        position = match.end()
        if not text.startswith(":", position):
            break
        position += 1
    leftover = text[position:].lstrip()
    if leftover and not leftover.startswith("#"):
        raise Failure("a quote is not closed")
    return parts
