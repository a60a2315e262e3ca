"""The words of a subcommand: keys under any of their spellings, names, and switches such as WithAssoc."""

import pwd
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.client.errors import Failure
from batchyard.client.values import parse_text
from batchyard.sched.handlers.accounts.settings import QOS_LIMITS, split_list
from batchyard.sched.model.accounts import EditOption

_SHORT_SCOPES = {"PerUser": "PU", "PerAccount": "PA"}

# Other spellings of keys, each with the full names that it may stand for. The first that the command takes counts.
_ALIASES: dict[str, tuple[str, ...]] = {
    "Acct": ("Account",),
    "Accounts": ("Account",),
    "Clusters": ("Cluster",),
    "Users": ("User",),
    "Partitions": ("Partition",),
    "Parents": ("Parent",),
    "IDs": ("ID",),
    "JobIDs": ("JobID",),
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
    "MaxTRESPerJob": ("MaxTRES",),
    "MaxTRESPJ": ("MaxTRES",),
    "MaxTRESMinsPerJob": ("MaxTRESMins",),
    "MaxTRESMinsPJ": ("MaxTRESMins",),
    "MinTRESPerJob": ("MinTRES",),
    "MinTRESPJ": ("MinTRES",),
    # MaxJobsPU for MaxJobsPerUser, and so on.
    **{
        name.replace(scope, short): (name,)
        for name in QOS_LIMITS
        for scope, short in _SHORT_SCOPES.items()
        if scope in name
    },
    "MaxSubmitPerUser": ("MaxSubmitJobsPerUser",),
    "MaxSubmitPU": ("MaxSubmitJobsPerUser",),
    "MaxSubmitPerAccount": ("MaxSubmitJobsPerAccount",),
    "MaxSubmitPA": ("MaxSubmitJobsPerAccount",),
}


class TresLimitAlias(NamedTuple):
    """What a key from before there were TRES stands for."""

    limit: str
    tres: str


LEGACY_KEYS = {
    "GrpCPUs": TresLimitAlias("GrpTRES", "cpu"),
    "GrpCPUMins": TresLimitAlias("GrpTRESMins", "cpu"),
    "GrpCPURunMins": TresLimitAlias("GrpTRESRunMins", "cpu"),
    "GrpMemory": TresLimitAlias("GrpTRES", "mem"),
    "GrpNodes": TresLimitAlias("GrpTRES", "node"),
    "MaxCPUsPerJob": TresLimitAlias("MaxTRES", "cpu"),
    "MaxCPUMinsPerJob": TresLimitAlias("MaxTRESMins", "cpu"),
    "MaxNodesPerJob": TresLimitAlias("MaxTRES", "node"),
    "MinCPUsPerJob": TresLimitAlias("MinTRES", "cpu"),
    "MaxCPUsPerUser": TresLimitAlias("MaxTRESPerUser", "cpu"),
    "MaxCPUsPU": TresLimitAlias("MaxTRESPerUser", "cpu"),
    "MaxNodesPerUser": TresLimitAlias("MaxTRESPerUser", "node"),
    "MaxNodesPU": TresLimitAlias("MaxTRESPerUser", "node"),
}
_UNSUPPORTED = {
    **dict.fromkeys(("Federation", "FedState", "Features"), "there are no federations"),
    **dict.fromkeys(("Classification", "RPC"), "another cluster is only a name here"),
}
_SWITCHES = (
    "Where",
    "Set",
    "OnlyDefaults",
    "Tree",
    "WithAssociations",
    "WithCoordinators",
    "WithDeleted",
    "WithFed",
    "WithRawQOSLevel",
    "WithSubAccounts",
    "WOLimits",
    "WOPInfo",
    "WOPLimits",
)
_SHORT_SWITCHES = ("set", "tree", "wopi", "wopl")  # any other word of up to four letters is taken for a name


@dataclass
class Clauses:
    """The words of a subcommand, sorted by what they are for."""

    where: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    switches: set[str] = field(default_factory=set)  # only in a listing
    format: list[str] = field(default_factory=list)  # likewise


def split_clauses(words: Iterable[str], is_listing: bool = False) -> Clauses:
    """Words are conditions until `set`, and again after `where`."""
    clauses = Clauses()
    current = clauses.where
    for word in map(parse_text, words):
        key, equals, value = word.partition("=")
        may_be_switch = len(word) > 4 or word.lower() in _SHORT_SWITCHES
        switch = match_abbreviation(word, _SWITCHES) if may_be_switch else None
        if switch == "Where":
            current = clauses.where
        elif switch == "Set":
            current = clauses.settings
        elif is_listing and switch:
            clauses.switches.add(switch)
        elif is_listing and equals and match_abbreviation(key, ["Format"]):
            clauses.format += split_list(value)
        elif word:
            current.append(word)
    return clauses


def parse_option(word: str, keys: Collection[str], name_key: str, complaint: str = "Unknown option") -> EditOption:
    """Parse KEY=VALUE, KEY+=VALUE or KEY-=VALUE. Name= and a word without a key both stand for `name_key`."""
    match = re.fullmatch(r"(\w+)([+-]?)=(.*)", word, re.DOTALL)
    given_key, sign, value = match.groups() if match else ("Name", "", word)
    candidates = ["Names"] if name_key in keys else []
    candidates += keys
    candidates += [name for name, legacy in LEGACY_KEYS.items() if legacy.limit in keys]
    key = resolve_key(given_key, candidates)
    if not key:
        if name := match_abbreviation(given_key, _UNSUPPORTED):
            raise unsupported(name, _UNSUPPORTED[name])
        raise Failure(f"{complaint}: {word}")
    if key == "Names":
        key = name_key
    value = unquote(value)
    if legacy := LEGACY_KEYS.get(key):
        return EditOption(legacy.limit, f"{legacy.tres}{sign}={value}")
    if key in ("User", "NewName"):
        value = ",".join(map(_user_name, split_list(value)))
    return EditOption(key, value, sign)


def resolve_key(word: str, keys: Collection[str]) -> str | None:
    """Return the key that a word spells or abbreviates, directly or through an alias."""
    key_by_spelling = {key: key for key in keys}
    for alias, full_names in _ALIASES.items():
        for name in full_names:
            if name in keys:
                key_by_spelling.setdefault(alias, name)
    # A few letters stand for the commonest key, which is listed first. More stand for the shortest that they begin.
    spellings = sorted(key_by_spelling, key=len) if len(word) > 3 else list(key_by_spelling)
    spelling = match_abbreviation(word, spellings)
    return key_by_spelling[spelling] if spelling else None


def unquote(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if is_quoted else value


def _user_name(name: str) -> str:
    """Put a user's name in lower case like any other, unless this host knows the user as it is spelt."""
    if name == name.lower():
        return name
    try:
        return pwd.getpwnam(name).pw_name
    except (KeyError, ValueError):
        return name.lower()
