"""The words of a command: keys under any of their spellings, names, and switches such as WithAssoc."""

import pwd
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from batchyard.client.errors import Failure
from batchyard.client.values import parse_text
from batchyard.sched.handlers.accounts.settings import QOS_LIMITS, split_list
from batchyard.sched.model.accounts import EditOption

_PER = {"PerUser": "PU", "PerAccount": "PA"}
# Other spellings. Of several full names, the first that the command takes counts.
ALIASES: dict[str, tuple[str, ...]] = {
    "Acct": ("Account",),
    "Accounts": ("Account",),
    "Clusters": ("Cluster",),
    "Users": ("User",),
    "Partitions": ("Partition",),
    "Parents": ("Parent",),
    "IDs": ("ID",),
    "Descriptions": ("Description",),
    "Organizations": ("Organization",),
    "Shares": ("Fairshare",),
    "QosLevel": ("QOS", "Name"),
    "DefQOS": ("DefaultQOS",),
    "MaxJobs": ("MaxJobsPerUser",),
    "MaxJobsAccrue": ("MaxJobsAccruePerUser",),
    "MaxSubmitJobs": ("MaxSubmitJobsPerUser",),
    "MaxTRESPN": ("MaxTRESPerNode",),
    "MaxWallDurationPerJob": ("MaxWall",),
    "MaxCPUs": ("MaxCPUsPerJob",),
    "MaxNodes": ("MaxNodesPerJob",),
    **{f"{name}{end}": (name,) for name in ("MaxTRES", "MaxTRESMins", "MinTRES") for end in ("PerJob", "PJ")},
    **{name.replace(long, short): (name,) for name in QOS_LIMITS for long, short in _PER.items() if long in name},
    **{f"MaxSubmit{end}": (f"MaxSubmitJobs{long}",) for long, short in _PER.items() for end in (long, short)},
}
# Keys from before there were TRES: the limit, and the resource.
LEGACY = {
    "GrpCPUs": ("GrpTRES", "cpu"),
    "GrpCPUMins": ("GrpTRESMins", "cpu"),
    "GrpCPURunMins": ("GrpTRESRunMins", "cpu"),
    "GrpMemory": ("GrpTRES", "mem"),
    "GrpNodes": ("GrpTRES", "node"),
    "MaxCPUsPerJob": ("MaxTRES", "cpu"),
    "MaxCPUMinsPerJob": ("MaxTRESMins", "cpu"),
    "MaxNodesPerJob": ("MaxTRES", "node"),
    "MinCPUsPerJob": ("MinTRES", "cpu"),
    **{
        f"Max{what}{end}": ("MaxTRESPerUser", tres)
        for what, tres in (("CPUs", "cpu"), ("Nodes", "node"))
        for end in ("PerUser", "PU")
    },
}
_REFUSED = {
    **dict.fromkeys(("Federation", "FedState", "Features", "WithFed"), "there are no federations"),
    **dict.fromkeys(("Classification", "RPC"), "another cluster is only a name here"),
}
_SWITCHES = (
    *("Where", "Set", "OnlyDefaults", "Tree", "WithAssociations", "WithCoordinators", "WithDeleted", "WithFed"),
    *("WithRawQOSLevel", "WithSubAccounts", "WOLimits", "WOPInfo", "WOPLimits"),
)


def spelt(word: str, names: Iterable[str]) -> str | None:
    """The name that a word spells in any case, or else the first that it begins."""
    begun = [name for name in names if word and name.lower().startswith(word.lower())]
    return next((name for name in begun if len(name) == len(word)), begun[0] if begun else None)


def full_name(word: str, known: Collection[str]) -> str | None:
    meanings = {name: name for name in known}
    for alias, names in ALIASES.items():
        if fitting := [name for name in names if name in known]:
            meanings.setdefault(alias, fitting[0])
    # A few letters stand for the commonest key, and more for the nearest.
    return meanings.get(spelt(word, sorted(meanings, key=len) if len(word) > 3 else meanings) or "")


def unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def _login(name: str) -> str:
    """In lower case like any other name, unless this host knows it as it is spelt."""
    try:
        return name if name == name.lower() else pwd.getpwnam(name).pw_name
    except (KeyError, ValueError):
        return name.lower()


def term(word: str, known: Collection[str], subject: str, problem: str = "Unknown option") -> EditOption:
    """`subject` is the key that Name= stands for, and a word without a key."""
    match = re.fullmatch(r"(\w+)([+-]?)=(.*)", word, re.S)
    given, sign, value = match.groups() if match else ("Name", "", word)
    legacy = [name for name, (limit, _) in LEGACY.items() if limit in known]
    key = full_name(given, [*["Names"] * (subject in known), *known, *legacy])
    if not key:
        if refused := spelt(given, _REFUSED):
            raise Failure(f"{refused} is not supported: {_REFUSED[refused]}")
        raise Failure(f"{problem}: {word}")
    key, value = subject if key == "Names" else key, unquoted(value)
    if key in LEGACY:
        return EditOption(LEGACY[key][0], f"{LEGACY[key][1]}{sign}={value}")
    return EditOption(key, ",".join(map(_login, split_list(value))) if key in ("User", "NewName") else value, sign)


@dataclass
class Clauses:
    where: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    switches: set[str] = field(default_factory=set)
    format: list[str] = field(default_factory=list)


def clauses(words: Iterable[str], listing: bool = False) -> Clauses:
    """Only a listing has a format, and switches."""
    found = Clauses()
    current = found.where
    for word in map(parse_text, words):
        key, equals, value = word.partition("=")
        switch = spelt(word, _SWITCHES) if len(word) > 4 or word.lower() in ("set", "tree", "wopi", "wopl") else None
        if switch in ("Where", "Set"):
            current = found.where if switch == "Where" else found.settings
        elif listing and switch in _REFUSED:
            raise Failure(f"{switch} is not supported: {_REFUSED[switch]}")
        elif listing and switch:
            found.switches.add(switch)
        elif listing and equals and spelt(key, ["Format"]):
            found.format += split_list(value)
        elif word:
            current.append(word)
    return found
