"""The value of --dependency, as in `afterok:12:13_2,singleton` or `after:12+5?afterany:13`."""

import re

from batchyard.conf.records import Record
from batchyard.conf.values.integers import check_range, is_digits, parse_whole_number

DEPENDENCY_TYPES = ("after", "afterany", "afterok", "afternotok", "aftercorr")
_TARGET = re.compile(r"(?P<job>[0-9]+)(?:_(?:(?P<task>[0-9]+)|\*))?(?:\+(?P<minutes>[0-9]+))?")


class Dependency(Record, frozen=True):
    kind: str  # one of DEPENDENCY_TYPES, or singleton
    job: int = 0  # 0 for singleton
    task: int | None = None  # None is the job, or all of the array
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
    items = [item for clause in re.split(r"[,?]", text) for item in _parse_clause(clause.strip())]
    return Dependencies(tuple(dict.fromkeys(items)), any="?" in text)


def _parse_clause(clause: str) -> list[Dependency]:
    if clause.lower() == "singleton":
        return [SINGLETON]
    is_bare_job_id = is_digits(clause[:1])
    full_clause = f"afterany:{clause}" if is_bare_job_id else clause.lower()
    kind, *targets = full_clause.split(":")
    if kind == "afterburstbuffer":
        raise ValueError("afterburstbuffer is not supported: there are no burst buffers")
    if kind not in DEPENDENCY_TYPES:
        raise ValueError(f"{clause!r} is not singleton or KIND:JOB, where KIND is one of {', '.join(DEPENDENCY_TYPES)}")
    if not any(targets):
        raise ValueError(f"{kind} needs a job id")
    return [_parse_target(kind, target) for target in targets]


def _parse_target(kind: str, target: str) -> Dependency:
    match = _TARGET.fullmatch(target)
    if not match or parse_whole_number(match["job"]) == 0:
        raise ValueError(f"{target!r} is not a job id")
    if match["minutes"] and kind != "after":
        raise ValueError(f"only 'after' takes a delay, not {kind!r}")
    task = parse_whole_number(match["task"]) if match["task"] else None
    delay = check_range(parse_whole_number(match["minutes"] or "0") * 60)
    return Dependency(kind, parse_whole_number(match["job"]), task, delay)
