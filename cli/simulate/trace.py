"""Workloads: the Standard Workload Format, and the output of `sacct -P`."""

import gzip
import io
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from itertools import chain

from msgspec.structs import replace

from batchyard.client.errors import Failure
from batchyard.conf.records import Record
from batchyard.conf.values.gres import parse_gres
from batchyard.conf.values.sizes import parse_count, parse_memory
from batchyard.conf.values.times import parse_seconds
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.resources import ResourceRequest

_LONGEST_LINE = 1 << 16
_LARGEST = 2**31 - 1
_SWF_FIELDS = 18
_SACCT_HINT = "make it with sacct -aXP -o JobID,User,Account,QOS,Partition,Submit,Elapsed,Timelimit,ReqTRES"


class Entry(Record, frozen=True):
    submit: float
    run_time: float
    user: str
    spec: JobSpec


def read_trace(path: str) -> list[Entry]:
    """In order of submission. Steps, and jobs that never ran, are left out."""
    entries: list[Entry] = []
    try:
        with io.TextIOWrapper(*_opened(path), errors="replace") as file:
            lines = enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1)
            content = ((number, text) for number, line in lines if (text := line.strip()) and text[0] not in ";#")
            for number, entry in _entries(path, content):
                try:
                    entries += filter(None, [entry()])
                except (ValueError, OverflowError) as error:
                    raise Failure(f"{path}:{number}: {error}") from None
    except (OSError, EOFError) as error:
        raise Failure(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not entries:
        raise Failure(f"{path} has no job that ran")
    return sorted(entries, key=lambda entry: entry.submit)


def _opened(path: str) -> tuple["io.BufferedReader | gzip.GzipFile", str]:
    file = gzip.GzipFile(path) if path.endswith(".gz") else open(path, "rb")  # noqa: SIM115
    return file, "utf-16" if file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def _entries(path: str, lines: Iterator[tuple[int, str]]) -> Iterable[tuple[int, Callable[[], Entry | None]]]:
    if not (first := next(lines, None)):
        return ()
    if "|" not in first[1]:
        return ((number, partial(_swf, line)) for number, line in chain([first], lines))
    names = [name.strip().lower() for name in first[1].split("|")]
    for wanted in (("submit",), ("elapsed", "elapsedraw"), ("reqtres", "alloctres", "ncpus", "alloccpus", "reqcpus")):
        if not set(wanted) & set(names):
            raise Failure(f"{path}:{first[0]}: the heading has no {wanted[0]} column; {_SACCT_HINT}")
    return ((number, partial(_sacct, names, line)) for number, line in lines)


def _swf(line: str) -> Entry | None:
    """-1 is unknown. Memory is in KB for each processor."""
    words = line.split()
    if len(words) < _SWF_FIELDS or not all(re.fullmatch(r"-?\d{1,12}(\.\d*)?", word) for word in words[:_SWF_FIELDS]):
        raise ValueError(f"a line of the Standard Workload Format has {_SWF_FIELDS} numbers; or else {_SACCT_HINT}")
    _, submit, _, run_time, given, _, _, asked, limit, memory, _, user, group = map(float, words[:13])
    if run_time <= 0 or (cpus := int(asked if asked > 0 else given)) <= 0:
        return None
    request = ResourceRequest(ntasks=_bounded(cpus), mem_per_cpu=-(-int(memory) // 1024) if memory > 0 else None)
    spec = JobSpec(
        request=request, time_limit=_bounded(limit) if limit > 0 else None, account=f"group{group:.0f}" * (group > 0)
    )
    return Entry(submit, run_time, f"user{user:.0f}" if user >= 0 else "unknown", spec)


def _sacct(names: list[str], line: str) -> Entry | None:
    if len(values := line.split("|")) != len(names):
        raise ValueError(f"it has {len(values)} fields, and the heading has {len(names)}")
    row = dict(zip(names, map(str.strip, values), strict=True))
    if "." in row.get("jobid", row.get("jobidraw", "")):
        return None
    if not (run_time := int(row["elapsedraw"]) if "elapsedraw" in row else parse_seconds(row["elapsed"])):
        return None
    limit = row.get("timelimit") or row.get("timelimitraw") or "Partition_Limit"
    limits = {"unlimited": 0, "partition_limit": None}
    spec = JobSpec(
        request=_request(row),
        partitions=tuple(filter(None, row.get("partition", "").split(","))),
        time_limit=limits[limit.lower()] if limit.lower() in limits else _bounded(parse_seconds(limit)),
        account=row.get("account", ""),
        qos=row.get("qos", ""),
    )
    submit = row["submit"]
    moment = float(submit) if submit.isdecimal() else datetime.fromisoformat(submit).timestamp()
    return Entry(moment, run_time, row.get("user") or "unknown", spec)


def _request(row: dict[str, str]) -> ResourceRequest:
    """Accounting keeps only totals, so they are divided evenly among the nodes."""
    tres = dict(item.partition("=")[::2] for item in (row.get("reqtres") or row.get("alloctres", "")).split(","))
    cpus = parse_count(tres.get("cpu") or row.get("reqcpus") or row.get("ncpus") or row.get("alloccpus") or "1")
    nodes = _bounded(parse_count(tres.get("node") or row.get("reqnodes") or row.get("nnodes") or "1")) or 1
    gres = [item for name, count in tres.items() if name.startswith("gres/") for item in parse_gres(f"{name}={count}")]
    typed = {item.name for item in gres if item.type}
    totals = [item for item in gres if item.count and (item.type or item.name not in typed)]
    whole, _, unit = re.sub(r"\.\d+(?=[KMGT])", lambda m: f"{m[0]} ", tres.get("mem", "")).partition(" ")
    memory = round(float(whole) * parse_memory(f"1{unit}")) if unit else parse_memory(whole or "0")
    return ResourceRequest(
        nodes,
        nodes,
        cpus_per_task=_bounded(-(-cpus // nodes)),
        mem_per_node=_bounded(memory // nodes) or None,
        gres_per_node=tuple(replace(each, count=-(-each.count // nodes)) if nodes > 1 else each for each in totals),
    )


def _bounded(number: float) -> int:
    if number > _LARGEST:
        raise ValueError(f"{number:.0f} is more than {_LARGEST}")
    return int(number)
