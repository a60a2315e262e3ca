"""Parsers for the values that several commands take. Each raises ValueError with the cause."""

import grp
import os
import pwd
import re
from collections.abc import Callable

from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import format_ranges, parse_ranges
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.step import SPECIAL_STEPS, step_label

_JOB = re.compile(r"(\d{1,10})(?:_(\d+|\*|\[[^]]+]))?(?:\.(\d{1,9}|batch))?", re.ASCII)
_LARGEST = 2**31 - 1


def text(value: str) -> str:
    """Text for a record. Bytes that are not UTF-8 are spelt out."""
    return os.fsencode(value).decode(errors="backslashreplace")


def words(value: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text(value).split(",") if word.strip())


def integer(value: str) -> int:
    if not re.fullmatch(r"\s*[-+]?\d{1,10}\s*", value, re.ASCII) or abs(int(value)) > _LARGEST:
        raise ValueError(f"'{value}' is not a whole number up to {_LARGEST}")
    return int(value)


def at_least(lowest: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if (number := integer(value)) < lowest:
            raise ValueError(f"{number} is less than {lowest}")
        return number

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(f"'{value}' is not one of {', '.join(filter(None, choices))}")
        return value.lower()

    return parse


def boolean(value: str) -> bool:
    return one_of("yes", "no", "1", "0", "on", "off", "true", "false")(value) in ("yes", "1", "on", "true")


def node_file(path: str) -> tuple[str, ...]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return _repeated_hosts(" ".join(line.partition("#")[0] for line in file.read(16 << 20).splitlines()))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def nodes(value: str) -> tuple[str, ...]:
    """A host list, or the name of a file if it holds a slash. Repeats are kept, and `a*2` is `a,a`."""
    return node_file(value) if "/" in value else _repeated_hosts(text(value))


def _repeated_hosts(value: str) -> tuple[str, ...]:
    names: list[str] = []
    pieces = re.split(r"\*(\d{1,4})(?=[\s,]|$)", value)
    for hosts, times in zip(pieces[::2], [*pieces[1::2], "1"], strict=True):
        if hosts := hosts.strip(", \t"):
            names += hostlist.expand(hosts)
            names += names[-1:] * (int(times) - 1)
        if len(names) > hostlist.MAX_NAMES:
            raise ValueError(f"a host list holds at most {hostlist.MAX_NAMES} names")
    return tuple(names)


def _account_id(value: str, kind: str, look_up: Callable[[str], int]) -> int:
    try:
        return look_up(value)
    except KeyError:
        if value.isascii() and value.isdecimal() and int(value) < 2**32:
            return int(value)
        raise ValueError(f"Invalid {kind}: {value}") from None


def users(value: str) -> tuple[int, ...]:
    return tuple(_account_id(word, "user", lambda name: pwd.getpwnam(name).pw_uid) for word in words(value))


def groups(value: str) -> tuple[int, ...]:
    return tuple(_account_id(word, "group", lambda name: grp.getgrnam(name).gr_gid) for word in words(value))


def job_ref(value: str) -> JobRef:
    if not (match := _JOB.fullmatch(value.strip())):
        raise ValueError(f"Invalid job id {value}")
    job, tasks, step = match.groups()
    steps = {label: number for number, label in SPECIAL_STEPS.items()}
    return JobRef(
        int(job),
        parse_ranges(tasks.strip("[]").partition("%")[0]) if tasks and tasks != "*" else (),
        None if step is None else steps.get(step) or int(step),
    )


def job_refs(value: str) -> tuple[JobRef, ...]:
    """A list, separated by blanks or by commas outside brackets."""
    return tuple(map(job_ref, re.findall(r"(?:\[[^]]*]|[^,\s])+", value)))


def format_job_ref(ref: JobRef) -> str:
    tasks = format_ranges(ref.tasks)
    array = "" if not tasks else f"_{tasks}" if tasks.isdecimal() else f"_[{tasks}]"
    return f"{ref.id}{array}" + ("" if ref.step is None else f".{step_label(ref.step)}")
