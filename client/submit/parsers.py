"""The values of job options that need more than one of the common parsers."""

import os
import re
import time
from typing import Any

from batchyard.client import values
from batchyard.conf.records import Gres
from batchyard.conf.values import ranges
from batchyard.conf.values.binding import parse_cpu_binding, parse_tres_binding
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.conf.values.gres import parse_gres, parse_licenses
from batchyard.conf.values.labels import parse_selector
from batchyard.conf.values.signals import parse_signal
from batchyard.conf.values.sizes import parse_count, parse_memory
from batchyard.conf.values.times import parse_duration, parse_seconds, parse_time
from batchyard.sched.model.job import TOP_PRIORITY, WarningSignal

RecordFields = dict[str, Any]  # of JobSpec, Request, StepSpec and Program; an option may set several

LIMITS = ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "rss", "stack")
_ALL_MAIL = ("BEGIN", "END", "FAIL", "INVALID_DEPEND", "REQUEUE", "STAGE_OUT")
_MAIL = (*_ALL_MAIL, "TIME_LIMIT", "TIME_LIMIT_90", "TIME_LIMIT_80", "TIME_LIMIT_50", "ARRAY_TASKS")
_HINTS: dict[str, RecordFields] = {
    "compute_bound": {"threads_per_core": 1},
    "memory_bound": {"threads_per_core": 1, "ntasks_per_socket": 1},
    "multithread": {"threads_per_core": 0},
    "nomultithread": {"threads_per_core": 1},
}
# There are no MCS labels or segments to share by, so those two get the next stricter kind.
_EXCLUSIVE: dict[str, RecordFields] = {
    "": {"exclusive": "NODE", "exact": True},
    "exclusive": {"exclusive": "NODE", "exact": True},
    "allocation": {"exclusive": "NODE"},
    "topo": {"exclusive": "NODE"},
    "user": {"exclusive": "USER"},
    "mcs": {"exclusive": "USER"},
}
_OPPOSITE_FLAGS = (("enforce-binding", "disable-binding"), ("one-task-per-sharing", "multiple-tasks-per-sharing"))
_LARGEST = 2**31 - 1

count = values.at_least(0)
positive = values.at_least(1)


def _bounded(number: int, largest: int = _LARGEST) -> int:
    if number > largest:
        raise ValueError(f"the largest allowed is {largest}")
    return number


def memory(text: str) -> int:
    return _bounded(parse_memory(text), 2**48)


def duration(text: str) -> int:
    return _bounded(parse_duration(text) or 0)


def point_in_time(text: str) -> float:
    return parse_time(text, time.time())


def switch(text: str) -> bool:
    return count(text) > 0 if text.isdecimal() else values.parse_boolean(text)


def requeue(text: str) -> bool:
    """Every requeue is expedited here. SBATCH_REQUEUE may hold a yes or a no."""
    return text.lower() in ("", "expedite") or switch(text)


def priority(text: str) -> int:
    return TOP_PRIORITY if text.upper() == "TOP" else count(text)


def dependency(text: str) -> RecordFields:
    return {"dependencies": parse_dependencies(text), "dependency_text": text}


def node_count(text: str) -> RecordFields:
    if "," in text or ":" in text:
        sizes = ranges.parse_ranges(text)
        if ranges.count(sizes) > 4096 or not sizes[0][0]:
            raise ValueError("a list of sizes holds at most 4096, each at least 1")
        return {
            "min_nodes": sizes[0][0],
            "max_nodes": _bounded(sizes[-1][1]),
            "node_counts": tuple(ranges.members(sizes)),
        }
    least, dash, most = text.partition("-")
    low = _bounded(parse_count(least)) if least or not dash else 1
    high = _bounded(parse_count(most)) if most else 0 if dash else low
    if not low or 0 < high < low:
        raise ValueError(f"'{text}' is not a count from 1, or a range from fewer to more")
    return {"min_nodes": low, "max_nodes": high, "node_counts": ()}


def node_file(path: str) -> tuple[str, ...]:
    if not (nodes := values.read_node_file(path)):
        raise ValueError(f"{path} lists no nodes")
    return nodes


def gpus(text: str) -> tuple[Gres, ...]:
    return parse_gres(text, "gpu")


def gres(text: str) -> RecordFields:
    if text == "help":
        raise ValueError("write NAME[:TYPE][:COUNT], as in gpu:2; `sinfo -o %G` lists what the nodes have")
    items = parse_gres(text) or (Gres("gpu", count=0),)  # "none" must still count as having been said
    return {"gres_per_node": items, "gres_text": values.parse_text(text)}


def tres_per_task(text: str) -> RecordFields:
    fields: RecordFields = {"tres_per_task": values.parse_text(text)}
    for item in values.parse_list(text):
        if cpus := re.fullmatch("cpu[=:](.*)", item):
            fields["cpus_per_task"] = positive(cpus[1])
        elif item.startswith(("gres/", "gres:")):
            fields["gres_per_task"] = fields.get("gres_per_task", ()) + parse_gres(item)
        elif item.startswith("license/"):
            fields["licenses_per_task"] = fields.get("licenses_per_task", ()) + parse_licenses(item.partition("/")[2])
        else:
            raise ValueError(f"'{item}' is not cpu=COUNT, gres/NAME[:TYPE]=COUNT or license/NAME=COUNT")
    return fields


def gres_flags(text: str) -> tuple[str, ...]:
    flags = tuple(map(values.one_of("allow-task-sharing", *sum(_OPPOSITE_FLAGS, ())), values.parse_list(text)))
    for pair in filter(set(flags).issuperset, _OPPOSITE_FLAGS):
        raise ValueError(f"{' and '.join(pair)} exclude each other")
    return flags


def licenses(text: str) -> RecordFields:
    if "," in text and "|" in text:
        raise ValueError("licences are joined by ',' (all of them) or by '|' (any one), not by both")
    return {"licenses": parse_licenses(values.parse_text(text).replace("|", ",")), "any_license": "|" in text}


def switches(text: str) -> RecordFields:
    number, at, wait = text.partition("@")
    return {"switches": count(number), "switch_wait": _bounded(parse_seconds(wait)) if at else None}


def selector(text: str) -> str:
    parse_selector(text := values.parse_text(text))
    return text.strip()


def fallback(text: str) -> tuple[str]:
    return (selector(text),)


def wait(text: str) -> int:
    """Unlike a time limit, it is not rounded up to a minute."""
    if not (seconds := _bounded(parse_seconds(text))):
        raise ValueError("it must be at least a second")
    return seconds


def tres_bind(text: str) -> str:
    parse_tres_binding(text)
    return text


def gpu_bind(text: str) -> str:
    return tres_bind(f"gres/gpu:{text}")


def cpu_bind(text: str) -> str:
    text = re.sub(r"(?i)\b(rank_ldom|ldoms?)\b", "sockets", text)  # each socket counts as one NUMA domain
    parse_cpu_binding(text)
    return text


def constraint(text: str) -> str:
    if text:
        parse_constraint(values.parse_text(text))
    return values.parse_text(text)


def array(text: str) -> RecordFields:
    tasks, percent, throttle = text.partition("%")
    try:
        return {"array": ranges.parse_ranges(tasks), "array_throttle": count(throttle) if percent else 0}
    except ValueError as error:
        raise ValueError(f"Invalid job array specification: {error}") from None


def warning_signal(text: str) -> WarningSignal:
    flags, _, rest = text.rpartition(":")
    if set(flags.upper()) - {"B", "R"}:
        raise ValueError(f"'{flags}:' is neither B: nor R:")
    name, at, lead = rest.partition("@")
    seconds = _bounded(count(lead), 65535) if at else 60
    return WarningSignal(parse_signal(name), seconds, "B" in flags.upper(), "R" in flags.upper())


def signals(text: str) -> tuple[int, ...]:
    return tuple(map(parse_signal, values.parse_list(text)))


def mail_types(text: str) -> tuple[str, ...]:
    choose = values.one_of("none", "all", *map(str.lower, _MAIL))
    chosen = {choose(word).upper() for word in values.parse_list(text)}
    return () if "NONE" in chosen else tuple(t for t in _MAIL if t in chosen or ("ALL" in chosen and t in _ALL_MAIL))


def exclusive(text: str) -> RecordFields:
    return _EXCLUSIVE[values.one_of(*_EXCLUSIVE)(text)]


def hint(text: str) -> RecordFields:
    return _HINTS[values.one_of(*_HINTS)(text)]


def node_info(text: str) -> RecordFields:
    names, parts = ("sockets_per_node", "cores_per_socket", "threads_per_core"), text.split(":")
    if len(parts) > len(names):
        raise ValueError("it takes SOCKETS[:CORES[:THREADS]]")
    least = (0 if part in ("*", "") else positive(part.partition("-")[0]) for part in parts)  # of a range, as in 2-4
    return dict(zip(names, least, strict=False))


def distribution(text: str) -> RecordFields:
    """Only the first level, over nodes, chooses anything: within a node CPUs are always taken in order."""
    levels, *flags = text.lower().split(",")
    if levels in ("pack", "nopack"):
        levels, flags = "*", [levels]
    first, *others = levels.split(":")
    name, _, size = first.partition("=")
    for level in others:
        values.one_of("*", "block", "cyclic", "fcyclic")(level)
    name = values.one_of("*", "block", "cyclic", "arbitrary", "plane")(name)
    packing = [values.one_of("pack", "nopack")(flag) for flag in flags]
    return {
        "distribution": "block" if name == "*" else name,
        "distribution_text": text,
        "plane_size": positive(size or os.environ.get("SLURM_DIST_PLANESIZE", "")) if name == "plane" else 1,
        "pack": packing[-1] == "pack" if packing else None,
    }


def append(text: str) -> bool:
    return values.one_of("append", "truncate", "a", "t")(text).startswith("a")


def propagate(text: str) -> tuple[str, ...]:
    return tuple(map(values.one_of("all", "none", *LIMITS), values.parse_list(text)))


def mpi(text: str) -> str:
    if text.lower().startswith("pmix"):
        raise ValueError("PMIx is not supported: use pmi2, or start Open MPI with mpirun inside an allocation")
    return values.one_of("none", "pmi2", "list")(text)


def file_or_descriptor(text: str) -> str | int:
    return values.at_least(3)(text) if text.isdecimal() else text


def path(text: str) -> bytes:
    return os.fsencode(text)
