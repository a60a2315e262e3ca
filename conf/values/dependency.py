"""The value of `--dependency`."""

import re

from batchyard.conf.records import Record
from batchyard.conf.values.integers import check_range, is_digits, parse_whole_number

DEPENDENCY_TYPES = ("after", "afterany", "afterok", "afternotok", "aftercorr")
_TARGET = re.compile(r"([0-9]+)(?:_(?:([0-9]+)|\*))?(?:\+([0-9]+))?")


class Dependency(Record, frozen=True):
    kind: str
    job: int = 0  # 0 for singleton
    task: int | None = None  # None: the job, or all of the array
    delay: int = 0  # seconds


SINGLETON = Dependency("singleton")


class Dependencies(Record, frozen=True, cache_hash=True):
    items: tuple[Dependency, ...] = ()
    any: bool = False  # one satisfied item is enough


def parse_dependencies(text: str) -> Dependencies:
    if text.strip() in ("", "0"):
        return Dependencies()
    if "," in text and "?" in text:
        raise ValueError("dependencies are joined by ',' (all of them) or by '?' (any one), not by both")
    items = (item for clause in re.split(r"[,?]", text) for item in _parse_clause(clause.strip()))
    return Dependencies(tuple(dict.fromkeys(items)), "?" in text)


def _parse_clause(clause: str) -> list[Dependency]:
    if clause.lower() == "singleton":
        return [SINGLETON]
    kind, *targets = (f"afterany:{clause}" if is_digits(clause[:1]) else clause.lower()).split(":")
    if kind == "afterburstbuffer":
        raise ValueError("afterburstbuffer is not supported: there are no burst buffers")
    if kind not in DEPENDENCY_TYPES:
        raise ValueError(f"{clause!r} is not singleton or KIND:JOB, where KIND is one of {', '.join(DEPENDENCY_TYPES)}")
    if not any(targets):
        raise ValueError(f"{kind} needs a job id")
    return [_parse_target(kind, target) for target in targets]


def _parse_target(kind: str, target: str) -> Dependency:
    match = _TARGET.fullmatch(target)
    if not match or parse_whole_number(match[1]) == 0:
        raise ValueError(f"{target!r} is not a job id")
    job, task, minutes = match.groups()
    if minutes and kind != "after":
        raise ValueError(f"only 'after' takes a delay, not {kind!r}")
    return Dependency(
        kind,
        parse_whole_number(job),
        parse_whole_number(task) if task else None,
        check_range(parse_whole_number(minutes or "0") * 60),
    )
