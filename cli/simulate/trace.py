"""Reads a workload: a file in the Standard Workload Format, or the output of `sacct -P`."""

import gzip
import io
import math
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import ROUND_CEILING, Decimal
from functools import partial

from msgspec.structs import replace

from batchyard.client.errors import Failure
from batchyard.conf.records import Amount, Gres, Record
from batchyard.conf.values.gres import GPU, parse_gres
from batchyard.conf.values.integers import divide_rounding_up
from batchyard.conf.values.sizes import DECIMALS, parse_count, parse_memory
from batchyard.conf.values.times import parse_seconds
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.resources import ResourceRequest

_MAX_LINE_LENGTH = 1 << 16
_MAX_NUMBER = 2**31 - 1
_SMALLEST_FRACTION = Decimal(10) ** -DECIMALS
_SWF_FIELD_COUNT = 18
_SACCT_HINT = "make it with sacct -aXP -o JobID,User,Account,QOS,Partition,Submit,Elapsed,Timelimit,ReqTRES"
_REQUIRED_SACCT_COLUMNS = (  # one of each group
    ("submit",),
    ("elapsed", "elapsedraw"),
    ("reqtres", "alloctres", "ncpus", "alloccpus", "reqcpus"),
)


class TraceJob(Record, frozen=True):
    submit_time: float
    run_time: float
    user: str
    spec: JobSpec


def read_trace(path: str) -> list[TraceJob]:
    """Return the jobs in the order of their submission. Steps, and jobs that never ran, are left out."""
    jobs = []
    parse_line: Callable[[str], TraceJob | None] | None = None  # the first line decides the format
    for number, line in _content_lines(path):
        try:
            if not parse_line and "|" in line:
                parse_line = partial(_parse_sacct_line, _parse_sacct_heading(line))
                continue
            parse_line = parse_line or _parse_swf_line
            if job := parse_line(line):
                jobs.append(job)
        except (ValueError, OverflowError) as error:
            raise Failure(f"{path}:{number}: {error}") from None
    if not jobs:
        raise Failure(f"{path} has no job that ran")
    return sorted(jobs, key=lambda job: job.submit_time)


def _content_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is neither blank nor a comment, with its number. The file may be gzipped, or UTF-16."""
    try:
        with gzip.GzipFile(path) if path.endswith(".gz") else open(path, "rb") as binary:
            encoding = "utf-16" if binary.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            file = io.TextIOWrapper(binary, encoding, errors="replace")
            for number, line in enumerate(iter(partial(file.readline, _MAX_LINE_LENGTH), ""), start=1):
                line = line.strip()
                if line and not line.startswith((";", "#")):
                    yield number, line
    except (OSError, EOFError) as error:
        raise Failure(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _parse_swf_line(line: str) -> TraceJob | None:
    """In the Standard Workload Format, -1 means unknown, and memory is in KB for each processor."""
    words = line.split()[:_SWF_FIELD_COUNT]
    if len(words) < _SWF_FIELD_COUNT or not all(re.fullmatch(r"-?\d{1,12}(\.\d*)?", word) for word in words):
        raise ValueError(
            f"a line of the Standard Workload Format has {_SWF_FIELD_COUNT} numbers; or else {_SACCT_HINT}"
        )
    _, submit_time, _, run_time, allocated, _, _, requested, time_limit, memory, _, user, group, *_ = map(float, words)
    cpus = int(requested if requested > 0 else allocated)
    if run_time <= 0 or cpus <= 0:
        return None
    mem_per_cpu = (int(memory) + 1023) // 1024 if memory > 0 else None
    spec = JobSpec(
        request=ResourceRequest(ntasks=_check_range(cpus), mem_per_cpu=mem_per_cpu),
        time_limit=_check_range(time_limit) if time_limit > 0 else None,
        account=f"group{group:.0f}" if group > 0 else "",
    )
    return TraceJob(submit_time, run_time, f"user{user:.0f}" if user >= 0 else "unknown", spec)


def _parse_sacct_heading(line: str) -> list[str]:
    columns = [name.strip().lower() for name in line.split("|")]
    for alternatives in _REQUIRED_SACCT_COLUMNS:
        if set(alternatives).isdisjoint(columns):
            raise ValueError(f"the heading has no {alternatives[0]} column; {_SACCT_HINT}")
    return columns


def _parse_sacct_line(columns: list[str], line: str) -> TraceJob | None:
    values = line.split("|")
    if len(values) != len(columns):
        raise ValueError(f"it has {len(values)} fields, and the heading has {len(columns)}")
    row = dict(zip(columns, map(str.strip, values), strict=True))
    if "." in row.get("jobid", row.get("jobidraw", "")):  # it is a step
        return None
    run_time = int(row["elapsedraw"]) if "elapsedraw" in row else parse_seconds(row["elapsed"])
    if not run_time:
        return None
    spec = JobSpec(
        request=_sacct_request(row),
        partitions=tuple(name for name in row.get("partition", "").split(",") if name),
        time_limit=_sacct_time_limit(row.get("timelimit") or row.get("timelimitraw", "")),
        account=row.get("account", ""),
        qos=row.get("qos", ""),
    )
    submit = row["submit"]
    submit_time = float(submit) if submit.isdecimal() else datetime.fromisoformat(submit).timestamp()
    return TraceJob(submit_time, run_time, row.get("user") or "unknown", spec)


def _sacct_time_limit(text: str) -> int | None:
    if text.lower() in ("", "partition_limit"):
        return None
    return 0 if text.lower() == "unlimited" else _check_range(parse_seconds(text))


def _sacct_request(row: dict[str, str]) -> ResourceRequest:
    """Accounting keeps only totals, so they are divided evenly among the nodes."""
    tres = {}
    for item in (row.get("reqtres") or row.get("alloctres", "")).split(","):
        name, _, amount = item.partition("=")
        tres[name] = amount
    cpus = parse_count(tres.get("cpu") or row.get("reqcpus") or row.get("ncpus") or row.get("alloccpus") or "1")
    nodes = _check_range(parse_count(tres.get("node") or row.get("reqnodes") or row.get("nnodes") or "1")) or 1
    gres = [replace(item, count=_count_per_node(item, nodes)) for item in _sacct_gres(tres)]
    memory = _sacct_memory(tres.get("mem") or "0")
    return ResourceRequest(
        min_nodes=nodes,
        max_nodes=nodes,
        cpus_per_task=_check_range(divide_rounding_up(cpus, nodes)),
        mem_per_node=_check_range(memory // nodes) or None,
        gres_per_node=tuple(gres),
    )


def _sacct_gres(tres: dict[str, str]) -> list[Gres]:
    """sacct lists a GRES that has a type under its bare name too, which must not be counted again."""
    gres = [item for name, count in tres.items() if name.startswith("gres/") for item in parse_gres(f"{name}={count}")]
    have_types = {item.name for item in gres if item.type}
    return [item for item in gres if item.count and (item.type or item.name not in have_types)]


def _sacct_memory(text: str) -> int:
    """sacct prints sizes with fractions, such as 1.50G, which options do not take."""
    if match := re.fullmatch(r"(.*\.\d+)([KMGT].*)", text):
        number, unit = match.groups()
        return round(float(number) * parse_memory(f"1{unit}"))
    return parse_memory(text)


def _count_per_node(total: Gres, nodes: int) -> Amount:
    """Rounded up, to an amount that a job may ask for on a node."""
    if isinstance(total.count, int):
        return divide_rounding_up(total.count, nodes)
    count = (total.count / nodes).quantize(_SMALLEST_FRACTION, ROUND_CEILING)
    # A share never spans two GPUs, so three halves on one node take two GPUs.
    is_several_gpus = total.name == GPU and count > 1
    return math.ceil(count) if is_several_gpus else count.normalize()


def _check_range(number: float) -> int:
    if number > _MAX_NUMBER:
        raise ValueError(f"{number:.0f} is more than {_MAX_NUMBER}")
    return int(number)
