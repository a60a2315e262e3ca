"""Parsers for the values of options that several commands take. Each raises ValueError with the cause."""

import grp
import os
import pwd
import re
from collections.abc import Callable

from msgspec.structs import replace

from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import Ranges, format_ranges, parse_ranges
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.sluid import SLUID_PATTERN, format_sluid, parse_sluid
from batchyard.sched.model.step import SPECIAL_STEPS, component_step_id, step_label

_JOB_REF = re.compile(
    rf"(?:(?P<sluid>{SLUID_PATTERN})|"
    r"(?P<id>\d{1,10})(?:_(?P<tasks>\d+|\*|\[[^]]+])|\+(?P<het_offset>\d{1,3}))?)"
    r"(?:\.(?:(?P<special_step>batch|interactive|extern)|(?P<step>\d{1,9})(?:\+(?P<step_offset>\d{1,3}))?))?",
    re.ASCII,
)
_SPECIAL_STEP_IDS = {label: step_id for step_id, label in SPECIAL_STEPS.items()}
_MAX_INTEGER = 2**31 - 1
_MAX_NODE_FILE_SIZE = 16 << 20


def parse_text(value: str) -> str:
    """Text that a record can hold. Bytes that are not UTF-8 become escape sequences."""
    return os.fsencode(value).decode(errors="backslashreplace")


def parse_list(value: str) -> tuple[str, ...]:
    """The items of a list with commas, without blanks around them and without empty ones."""
    return tuple(word.strip() for word in parse_text(value).split(",") if word.strip())


def parse_integer(value: str) -> int:
    if not re.fullmatch(r"\s*[-+]?\d{1,10}\s*", value, re.ASCII) or abs(int(value)) > _MAX_INTEGER:
        raise ValueError(f"'{value}' is not a whole number up to {_MAX_INTEGER}")
    return int(value)


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        number = parse_integer(value)
        if number < minimum:
            raise ValueError(f"{number} is less than {minimum}")
        return number

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(f"'{value}' is not one of {', '.join(filter(None, choices))}")
        return value.lower()

    return parse


def parse_boolean(value: str) -> bool:
    word = one_of("yes", "no", "1", "0", "on", "off", "true", "false")(value)
    return word in ("yes", "1", "on", "true")


def parse_nodes(value: str, directory: str = "") -> tuple[str, ...]:
    """A host list, or the name of a file if it holds a slash. Repeats are kept, and `a*2` is `a,a`."""
    if "/" in value:
        return read_node_file(value, directory)
    return _expand_with_repeats(parse_text(value))


def read_node_file(path: str, directory: str = "") -> tuple[str, ...]:
    """The hosts in a file, which may have comments. A relative path starts at the directory, if one is given."""
    try:
        with open(os.path.join(directory, path), encoding="utf-8-sig", errors="replace") as file:
            lines = file.read(_MAX_NODE_FILE_SIZE).splitlines()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return _expand_with_repeats(" ".join(line.partition("#")[0] for line in lines))


def _expand_with_repeats(value: str) -> tuple[str, ...]:
    # Splitting at each `*COUNT` gives host lists and counts in turn. A count applies to the last host before it.
    pieces = re.split(r"\*(\d{1,4})(?=[\s,]|$)", value)
    host_lists = [piece.strip(", \t") for piece in pieces[::2]]
    counts = [*map(int, pieces[1::2]), 1]
    names: list[str] = []
    for hosts, count in zip(host_lists, counts, strict=True):
        if hosts:
            names += hostlist.expand(hosts)
            names += names[-1:] * (count - 1)
        if len(names) > hostlist.MAX_NAMES:
            raise ValueError(f"a host list holds at most {hostlist.MAX_NAMES} names")
    return tuple(names)


def parse_users(value: str) -> tuple[int, ...]:
    """The uids of a list of names or numbers."""
    return tuple(_numeric_id(word, "user", lambda name: pwd.getpwnam(name).pw_uid) for word in parse_list(value))


def parse_groups(value: str) -> tuple[int, ...]:
    """The gids of a list of names or numbers."""
    return tuple(_numeric_id(word, "group", lambda name: grp.getgrnam(name).gr_gid) for word in parse_list(value))


def _numeric_id(word: str, kind: str, look_up: Callable[[str], int]) -> int:
    try:
        return look_up(word)
    except KeyError:
        if word.isascii() and word.isdecimal() and int(word) < 2**32:
            return int(word)
        raise ValueError(f"Invalid {kind}: {word}") from None


def parse_job_ref(value: str) -> JobRef:
    """Reads `7`, `7_3`, `7_*`, `7_[1-3]`, `7+1` or a SLUID, each with an optional `.0`, `.0+1` or `.batch`."""
    match = _JOB_REF.fullmatch(value.strip())
    if not match:
        raise ValueError(f"Invalid job id {value}")
    if match["sluid"]:
        return replace(parse_sluid(match["sluid"]), step=_step_id(match))
    tasks: Ranges = ()
    if match["tasks"] not in (None, "*"):
        without_throttle, _, _ = match["tasks"].strip("[]").partition("%")  # squeue prints `7_[1-9%2]`
        tasks = parse_ranges(without_throttle)
    het_offset = int(match["het_offset"]) if match["het_offset"] else None
    return JobRef(int(match["id"]), tasks, _step_id(match), het_offset)


def _step_id(match: re.Match[str]) -> int | None:
    if match["special_step"]:
        return _SPECIAL_STEP_IDS[match["special_step"]]
    if match["step_offset"]:
        return component_step_id(int(match["step"]), int(match["step_offset"]))
    return int(match["step"]) if match["step"] else None


def parse_job_refs(value: str) -> tuple[JobRef, ...]:
    """Reads a list of those, separated by blanks or by commas outside brackets."""
    return tuple(map(parse_job_ref, re.findall(r"(?:\[[^]]*]|[^,\s])+", value)))


def format_job_ref(ref: JobRef) -> str:
    label = str(ref.id) if ref.run is None else format_sluid(ref.id, ref.run, ref.resizes)
    if ref.het_offset is not None:
        label += f"+{ref.het_offset}"
    if tasks := format_ranges(ref.tasks):
        label += f"_{tasks}" if tasks.isdecimal() else f"_[{tasks}]"
    if ref.step is not None:
        label += f".{step_label(ref.step)}"
    return label
