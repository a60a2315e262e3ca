"""`sacctmgr dump` and `load`: a cluster's QOS and associations as a file of lines."""

import os
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from batchyard.cli.common.interactive import CommandSession
from batchyard.cli.sacctmgr.edits import commit, parse_edit
from batchyard.cli.sacctmgr.rows import Book
from batchyard.cli.sacctmgr.syntax import spelt, unquoted
from batchyard.client.errors import Failure
from batchyard.client.values import parse_text
from batchyard.conf.values.sizes import format_amount
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.accounts import (
    ROOT,
    AccountingEdit,
    AdminLevel,
    Association,
    EditEntity,
    EditOption,
    EditVerb,
    Limits,
    Qos,
)

_LARGEST_FILE = 16 << 20
_FILE_NAMES = {"MaxTRES": "MaxTRESPerJob", "MaxTRESMins": "MaxTRESMinsPerJob", "MaxWall": "MaxWallDurationPerJob"}
_TITLES = ("QOS", "Cluster", "Parent", "Account", "User")
_CLEANED = {"user": EditEntity.USER, "account": EditEntity.ACCOUNT, "qos": EditEntity.QOS}
# A colon ends a part unless it is quoted, or goes on to the type or the amount of a TRES. Slurm's dumps do not escape
# a quote inside a text, so a quote closes only at the end of a part.
_PART = re.compile(r"""(?:(['"]).*?\1(?=\s*(?::|#|$))|[^:'"\s]|\s++(?!#)|:(?=[0-9]+(?:[,:\s]|$)))*""")
_TYPED = re.compile(r"([=,]gres/[\w.+-]+):", re.I)


def _arguments(words: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """A bare word is for the first key."""
    found = {}
    for word in words:
        given, equals, value = word.partition("=")
        key = spelt(given, keys) if equals or given.lower() == "clean" else keys[0]
        if not key or key in found:
            raise Failure(f"Unknown option: {word}")
        found[key] = unquoted(value if equals or key == "Clean" else word)
    return found


def dump(session: CommandSession, words: Sequence[str]) -> None:
    given, book = _arguments(words, ("Cluster", "File")), Book(session.context())
    if not (cluster := parse_text(given.get("Cluster", "")).lower()):
        raise Failure("We need a cluster to dump")
    if book.level < AdminLevel.ADMINISTRATOR:
        raise Failure("Your user does not have sufficient privileges to dump files")
    if not (root := book.registry.find(cluster, ROOT)):
        raise Failure(f"Cluster {cluster} doesn't exist")
    with open(given.get("File") or f"{cluster.replace(os.sep, '_')}.cfg", "w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in _lines(book, root))


def _line(title: str, name: str, settings: dict[str, object]) -> str:
    def quoted(value: object) -> object:
        return value if not isinstance(value, str) else f'"{value}"' if "'" in value else f"'{value}'"

    given = {key: value for key, value in settings.items() if value not in (None, "")}
    parts = (f"{key}={value if 'TRES' in key else quoted(value)}" for key, value in given.items())
    return ":".join([f"{title} - '{name}'", *parts])


def _limits(limits: Limits) -> dict[str, object]:
    return {
        _FILE_NAMES.get(name, name): limit.get("", ",".join(f"{k}={format_amount(n)}" for k, n in limit.items()))
        for name, limit in sorted(limits.items())
    }


def _qos(qos: Qos) -> dict[str, object]:
    factors = {"UsageFactor": qos.usage_factor, "UsageThreshold": qos.usage_threshold, "LimitFactor": qos.limit_factor}
    return {
        "Description": qos.description,
        "Priority": qos.priority or None,
        "Flags": ",".join(qos.flags),
        "GraceTime": qos.grace_time or None,
        "Preempt": ",".join(qos.preempt),
        "PreemptMode": ",".join(qos.preempt_mode),
        "PreemptExemptTime": None if qos.preempt_exempt_time is None else format_duration(qos.preempt_exempt_time),
        **{key: f"{value:.12f}".rstrip("0").rstrip(".") for key, value in factors.items() if value is not None},
        **_limits(qos.limits),
    }


def _association(it: Association) -> dict[str, object]:
    own = {"DefaultQOS": it.default_qos, "Fairshare": "parent" if it.shares is None else it.shares}
    return own | _limits(it.limits) | {"Priority": it.priority, "QOS": ",".join(it.qos), "Comment": it.comment}


def _lines(book: Book, root: Association) -> Iterator[str]:
    registry = book.registry
    yield "# For `sacctmgr load`. Each Account and User line belongs to the Parent above it."
    yield from (_line("QOS", each.name, _qos(each)) for each in sorted(registry.qos.values(), key=lambda q: q.id))
    yield _line("Cluster", root.cluster, _association(root))
    coordinated: dict[str, list[str]] = {}
    for name, account in sorted(registry.accounts.items()):
        for person in account.coordinators if registry.find(root.cluster, name) else ():
            coordinated.setdefault(person, []).append(name)
    parents = [root]
    for parent in parents:
        children = sorted(registry.children(parent.id), key=lambda it: (not it.user, it.account, it.user, it.partition))
        yield from [_line("Parent", parent.account, {})] * bool(children)
        for each in children:
            if each.user:
                user = registry.users[each.user]
                own: dict[str, object] = {
                    "Partition": each.partition,
                    "DefaultAccount": registry.default_account(user.name, root.cluster),
                    "DefaultWCKey": user.default_wckey,
                    "AdminLevel": user.level.name.capitalize() if user.level else None,
                    "Coordinator": ",".join(coordinated.get(user.name, ())),
                    "WCKeys": ",".join(user.wckeys),
                }
                yield _line("User", user.name, own | _association(each))
            else:
                account = registry.accounts[each.account]
                own = {"Description": account.description, "Organization": account.organization}
                own["Flags"] = "UsersAreCoords" * account.users_coordinate
                yield _line("Account", account.name, own | _association(each))
                parents.append(each)


def load(session: CommandSession, words: Sequence[str]) -> None:
    given = _arguments(words, ("File", "Cluster", "Clean"))
    if not (path := given.get("File")):
        raise Failure("No filename given, specify one with file=''")
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        if len(content := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
            raise Failure(f"{path} is larger than {_LARGEST_FILE >> 20} MiB")
    loader = _Loader(parse_text(given.get("Cluster", "")))
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            loader.read(line.strip())
        except Failure as failure:
            raise Failure(f"{path}:{number}: {failure.lines[0]}") from None
    if not loader.parent:
        raise Failure(f"{path} has no Cluster line")
    for warning in loader.warnings:
        session.console.warn(warning)
    cleaning = []
    if "Clean" in given:
        kinds = set(filter(None, given["Clean"].lower().split(",")))
        if unknown := kinds - _CLEANED.keys():
            raise Failure(f"clean takes account, qos and user, and not {min(unknown)}")
        cleaning = [AccountingEdit(EditVerb.DELETE, EditEntity.CLUSTER, (EditOption("Cluster", loader.cluster),))]
        cleaning += [AccountingEdit(EditVerb.DELETE, entity) for name, entity in _CLEANED.items() if name in kinds]
    commit(session, [*cleaning, *loader.first, *loader.edits, *loader.last])


def _parts(text: str) -> list[str]:
    """The name and the settings of a line, without its comment."""
    text = _TYPED.sub("\\1\0", text)
    parts = []
    position = 0
    while match := _PART.match(text, position):
        if part := match[0].strip():
            parts.append(part.replace("\0", ":"))
        position = match.end()
        if not text.startswith(":", position):
            break
        position += 1
    if text[position:].lstrip()[:1] not in ("", "#"):
        raise Failure("a quote is not closed")
    return parts


class _Loader:
    """A line may name a QOS or an account that comes later, so some edits go first and some last."""

    def __init__(self, cluster: str) -> None:
        self.cluster, self.parent = cluster, ""
        self.first, self.edits, self.last = list[AccountingEdit](), list[AccountingEdit](), list[AccountingEdit]()
        self.warnings: list[str] = []

    def read(self, line: str) -> None:
        if not line or line.startswith("#"):
            return
        word, dash, rest = line.partition(" - ")
        parts = _parts(rest)
        title = next((title for title in _TITLES if title.lower() == word.strip().lower()), None)
        if not (title and dash and parts):
            raise Failure(f"write TITLE - 'NAME':KEY=VALUE..., where TITLE is one of {', '.join(_TITLES)}")
        name, settings = unquoted(parts[0]), parts[1:]
        if bare := [part for part in settings if "=" not in part or title == "Parent"]:
            raise Failure(f"Unknown option: {bare[0]}")
        if title != "QOS" and bool(self.parent) == (title == "Cluster"):
            raise Failure("a file has one Cluster line, before any Parent, Account or User")
        if title == "QOS":
            self.edits.append(edit := parse_edit(EditVerb.LOAD, EditEntity.QOS, [f"Name={name}", *settings]))
            self.first.append(replace(edit, verb=EditVerb.ADD, settings=()))
        elif title == "Cluster":
            self.cluster, self.parent = self.cluster or name, ROOT
            if classification := [part for part in settings if part.lower().startswith("classification=")]:
                self.warnings.append(f"{classification[0]} has no effect: it only labels a cluster in reports")
                settings.remove(classification[0])
            self.edits.append(parse_edit(EditVerb.LOAD, EditEntity.CLUSTER, [f"Name={self.cluster}", *settings]))
        elif title == "Parent":
            self.parent = name or ROOT
        elif title == "Account":
            place = [f"Name={name}", f"Cluster={self.cluster}", f"Parent={self.parent}"]
            self.edits.append(parse_edit(EditVerb.LOAD, EditEntity.ACCOUNT, place + settings))
        else:
            self._user([f"Name={name}", f"Cluster={self.cluster}"], settings)

    def _user(self, place: list[str], settings: list[str]) -> None:
        own = [f"Account={self.parent}"]
        for setting in settings:
            key, _, value = setting.partition("=")
            if len(key) > 1 and spelt(key, ["Coordinators"]):
                self.last.append(parse_edit(EditVerb.LOAD, EditEntity.COORDINATOR, [place[0], f"Account={value}"]))
            elif key.lower().startswith("defaulta"):
                self.last.append(parse_edit(EditVerb.MODIFY, EditEntity.USER, [*place, "set", setting]))
            else:
                own.append(setting)
        self.edits.append(parse_edit(EditVerb.LOAD, EditEntity.USER, place + own))
