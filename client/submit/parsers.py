"""The parsers of the job options' values, beyond the common ones in client/values.py. `scontrol update` shares them.

Each raises ValueError with the cause. Most give the value of one field. An option that sets several fields has a parser
that gives RecordFields. The few that read a file or a variable also take the SubmitContext.
"""

import grp
import os
import pwd
import re
import signal
import time
from itertools import chain
from typing import Any, Literal

from batchyard.client import values
from batchyard.client.errors import Failure
from batchyard.client.submit.context import RESOURCE_LIMITS, SubmitContext
from batchyard.conf.records import Gres
from batchyard.conf.values import ranges
from batchyard.conf.values.binding import parse_cpu_binding, parse_tres_binding
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.conf.values.gres import GPU, parse_gres, parse_licenses
from batchyard.conf.values.labels import parse_selector
from batchyard.conf.values.signals import parse_signal
from batchyard.conf.values.sizes import parse_count, parse_memory
from batchyard.conf.values.times import parse_duration, parse_seconds, parse_time
from batchyard.sched.model.job import MAX_HET_COMPONENTS, TOP_PRIORITY, WarningSignal

# Values by the name of a field of JobSpec, ResourceRequest, StepSpec or Program, or of one that only a command reads.
RecordFields = dict[str, Any]

_MAX_COUNT = 2**31 - 1
_MAX_NICE = 2147483645
_MAX_MEMORY = 2**48  # MiB
_MAX_NODE_COUNTS = 4096  # in a list such as -N2,4,8
_MAX_SIGNAL_LEAD = 65535  # seconds
_DEFAULT_SIGNAL_LEAD = 60

_SAMPLED_KINDS = ("task", "energy", "network", "filesystem")
_MAIL_TYPES_OF_ALL = ("BEGIN", "END", "FAIL", "INVALID_DEPEND", "REQUEUE", "STAGE_OUT")
_MAIL_TYPES = (*_MAIL_TYPES_OF_ALL, "TIME_LIMIT", "TIME_LIMIT_90", "TIME_LIMIT_80", "TIME_LIMIT_50", "ARRAY_TASKS")
_HINTS: dict[str, RecordFields] = {
    "compute_bound": {"threads_per_core": 1},
    "memory_bound": {"threads_per_core": 1, "ntasks_per_socket": 1},
    "multithread": {"threads_per_core": 0},
    "nomultithread": {"threads_per_core": 1},
}
# There are no MCS labels to share by, so `mcs` gets the next stricter kind.
_EXCLUSIVE_MODES: dict[str, RecordFields] = {
    "": {"exclusive": "NODE", "exact": True},
    "exclusive": {"exclusive": "NODE", "exact": True},
    "allocation": {"exclusive": "NODE"},
    "topo": {"exclusive": "TOPO"},
    "oversubscribe": {"oversubscribe": True},
    "user": {"exclusive": "USER", "by_mcs": False},
    "mcs": {"exclusive": "USER", "by_mcs": True},
}
_GPU_FREQ_ITEM = r"verbose|(memory=|graphics=)?(low|medium|high|highm1|[0-9]+)"
_LEVELS_WITHIN_NODE = ("socket_distribution", "core_distribution")
_OPPOSITE_GRES_FLAGS = (("enforce-binding", "disable-binding"), ("one-task-per-sharing", "multiple-tasks-per-sharing"))


def _check_at_most(number: int, maximum: int = _MAX_COUNT) -> int:
    if number > maximum:
        raise ValueError(f"the largest allowed is {maximum}")
    return number


# Numbers, times and paths

count = values.at_least(0)
positive = values.at_least(1)


def memory(text: str) -> int:
    return _check_at_most(parse_memory(text), _MAX_MEMORY)


def duration(text: str) -> int:
    """A time limit in seconds; 0 is unlimited."""
    return _check_at_most(parse_duration(text) or 0)


def seconds(text: str) -> int:
    """Unlike a time limit, a wait is not rounded up to a minute."""
    return _check_at_most(parse_seconds(text))


def wait_seconds(text: str) -> int:
    wait = seconds(text)
    if not wait:
        raise ValueError("it must be at least a second")
    return wait


def point_in_time(text: str) -> float:
    return parse_time(text, time.time())


def number_or_boolean(text: str) -> bool:
    return count(text) > 0 if text.isdecimal() else values.parse_boolean(text)


def path(text: str) -> bytes:
    return os.fsencode(text)


def path_or_descriptor(text: str) -> str | int:
    return values.at_least(3)(text) if text.isdecimal() else text


# Nodes, tasks and CPUs


def node_count(text: str) -> RecordFields:
    """A count, a range with either end left open, or a list of the sizes allowed."""
    if "," in text or ":" in text:
        return _node_count_list(text)
    min_text, dash, max_text = text.partition("-")
    if dash:
        min_nodes = _check_at_most(parse_count(min_text)) if min_text else 1
        max_nodes = _check_at_most(parse_count(max_text)) if max_text else 0
    else:
        min_nodes = max_nodes = _check_at_most(parse_count(text))
    if not min_nodes:
        raise ValueError("a job or step has at least 1 node")
    if 0 < max_nodes < min_nodes:
        raise ValueError(f"Maximum node count {max_nodes} is less than minimum node count {min_nodes}")
    return {"min_nodes": min_nodes, "max_nodes": max_nodes, "node_counts": ()}


def _node_count_list(text: str) -> RecordFields:
    size_ranges = ranges.parse_ranges(text)
    if ranges.count(size_ranges) > _MAX_NODE_COUNTS or ranges.contains(size_ranges, 0):
        raise ValueError(f"a list of sizes holds at most {_MAX_NODE_COUNTS}, each at least 1")
    sizes = tuple(ranges.members(size_ranges))
    return {"min_nodes": sizes[0], "max_nodes": _check_at_most(sizes[-1]), "node_counts": sizes}


def node_list(text: str, context: SubmitContext) -> tuple[str, ...]:
    return values.parse_nodes(text, context.directory)


def node_file(path: str, context: SubmitContext) -> tuple[str, ...]:
    nodes = values.read_node_file(path, context.directory)
    if not nodes:
        raise ValueError(f"{path} lists no nodes")
    return nodes


def constraint(text: str) -> str:
    text = values.parse_text(text)
    parse_constraint(text)
    return text


def selector(text: str) -> str:
    text = values.parse_text(text)
    parse_selector(text)
    return text.strip()


def fallback(text: str) -> tuple[str]:
    """A tuple, so that repeats of the option are joined."""
    return (selector(text),)


def switches(text: str) -> RecordFields:
    number, at, wait = text.partition("@")
    fields = {"switches": count(number)}
    if at:
        fields["switch_wait"] = seconds(wait)
    return fields


def exclusive(text: str) -> RecordFields:
    return _EXCLUSIVE_MODES[values.one_of(*_EXCLUSIVE_MODES)(text)]


def hint(text: str) -> RecordFields:
    name = values.one_of(*_HINTS)(text)
    return _HINTS[name] | {"hint": name}


def extra_node_info(text: str) -> RecordFields:
    names = ("sockets_per_node", "cores_per_socket", "threads_per_core")
    parts = text.split(":")
    if len(parts) > len(names):
        raise ValueError("it takes SOCKETS[:CORES[:THREADS]]")
    fields = {}
    for name, part in zip(names, parts, strict=False):
        minimum, _, _ = part.partition("-")  # of a range, such as 2-4, only the lower end counts
        fields[name] = 0 if part in ("*", "") else positive(minimum)
    return fields


def distribution(text: str, context: SubmitContext) -> RecordFields:
    """NODES[:SOCKETS[:CORES]][,pack]. The later levels say which of a node's CPUs each task is bound to."""
    levels, *flags = text.lower().split(",")
    if levels in ("pack", "nopack"):
        flags = [levels]
        levels = "*"
    over_nodes, *within_node = levels.split(":")
    if len(within_node) > len(_LEVELS_WITHIN_NODE):
        raise ValueError("it has at most three levels")
    parse_level = values.one_of("*", "block", "cyclic", "fcyclic")
    by_level = dict(zip(_LEVELS_WITHIN_NODE, map(parse_level, within_node), strict=False))
    method, _, size = over_nodes.partition("=")
    method = values.one_of("*", "block", "cyclic", "arbitrary", "plane")(method)
    pack = None
    for flag in flags:
        pack = values.one_of("pack", "nopack")(flag) == "pack"
    plane_size = 1
    if method == "plane":
        plane_size = positive(size or context.environ.get("SLURM_DIST_PLANESIZE", ""))
    return {
        "distribution": "block" if method == "*" else method,
        "distribution_text": text,
        "plane_size": plane_size,
        "pack": pack,
        **{field: by_level.get(field, "").strip("*") for field in _LEVELS_WITHIN_NODE},
    }


def cpu_bind(text: str) -> str:
    text = re.sub(r"(?i)\b(rank_ldom|ldoms?)\b", "sockets", text)  # each socket counts as one NUMA domain
    parse_cpu_binding(text)
    return text


# Generic resources and licences


def gpus(text: str) -> tuple[Gres, ...]:
    return parse_gres(text, GPU)


def gres(text: str) -> RecordFields:
    # "none" becomes zero GPUs, because a step that names no generic resources inherits its job's.
    items = parse_gres(text) or (Gres(GPU, count=0),)
    return {"gres_per_node": items, "gres_text": values.parse_text(text)}


def tres_per_task(text: str) -> RecordFields:
    fields: RecordFields = {"tres_per_task": values.parse_text(text)}
    for item in values.parse_list(text):
        if cpus := re.fullmatch("cpu[=:](.*)", item):
            fields["cpus_per_task"] = positive(cpus[1])
        elif item.startswith(("gres/", "gres:")):
            fields["gres_per_task"] = fields.get("gres_per_task", ()) + parse_gres(item)
        elif item.startswith("license/"):
            requested = parse_licenses(item.removeprefix("license/"))
            fields["licenses_per_task"] = fields.get("licenses_per_task", ()) + requested
        else:
            raise ValueError(f"'{item}' is not cpu=COUNT, gres/NAME[:TYPE]=COUNT or license/NAME=COUNT")
    return fields


def gres_flags(text: str) -> tuple[str, ...]:
    parse_flag = values.one_of("allow-task-sharing", *chain(*_OPPOSITE_GRES_FLAGS))
    flags = tuple(map(parse_flag, values.parse_list(text)))
    for flag, opposite in _OPPOSITE_GRES_FLAGS:
        if flag in flags and opposite in flags:
            raise ValueError(f"{flag} and {opposite} exclude each other")
    return flags


def tres_bind(text: str) -> str:
    parse_tres_binding(text)
    return text


def gpu_bind(text: str) -> str:
    try:
        return tres_bind(f"gres/gpu:{text}")
    except ValueError as error:  # scripts match this wording, which is not that of other options
        raise Failure(str(error), f"Invalid --gpu-bind argument: {text}") from None


def gpu_freq(text: str) -> str:
    if not all(re.fullmatch(_GPU_FREQ_ITEM, item, re.I) for item in text.split(",")):
        advice = "write [memory=]low, medium, high, highm1 or a number of MHz"
        raise Failure(f"Invalid --gpu-freq argument: gpu:{text}", advice)
    return f"gpu:{text}"


def licenses(text: str) -> RecordFields:
    if "," in text and "|" in text:
        raise ValueError("licences are joined by ',' (all of them) or by '|' (any one), not by both")
    return {"licenses": parse_licenses(values.parse_text(text).replace("|", ",")), "any_license": "|" in text}


# Queueing, signals and mail


def priority(text: str) -> int:
    return TOP_PRIORITY if text.upper() == "TOP" else count(text)


def nice(text: str) -> int:
    value = values.parse_integer(text)
    if abs(value) > _MAX_NICE:
        raise ValueError(f"out of range (+/- {_MAX_NICE})")
    return value


def dependency(text: str) -> RecordFields:
    return {"dependencies": parse_dependencies(text), "dependency_text": text}


def array(text: str) -> RecordFields:
    tasks, percent, throttle = text.partition("%")
    return {"array": ranges.parse_ranges(tasks), "array_throttle": count(throttle) if percent else 0}


def requeue(text: str) -> bool | Literal["expedite"]:
    """SBATCH_REQUEUE may hold a yes or a no."""
    if text.lower() == "expedite":
        return "expedite"
    return not text or number_or_boolean(text)


def warning_signal(text: str) -> WarningSignal:
    """`[B:][R:]SIGNAL[@SECONDS]`, the value of --signal."""
    flags, _, rest = text.rpartition(":")
    letters = set(flags.upper())
    if letters - {"B", "R"}:
        raise ValueError(f"'{flags}:' is neither B: nor R:")
    name, at, lead = rest.partition("@")
    lead_time = _check_at_most(count(lead), _MAX_SIGNAL_LEAD) if at else _DEFAULT_SIGNAL_LEAD
    number = parse_signal(name)
    if not number:
        raise ValueError("0 is no signal")
    return WarningSignal(number, lead_time, "B" in letters, "R" in letters)


def user(text: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(count(text)) if text.isdecimal() else pwd.getpwnam(text)
    except KeyError:
        raise ValueError(f"there is no user {text}") from None


def group(text: str) -> grp.struct_group:
    try:
        return grp.getgrgid(count(text)) if text.isdecimal() else grp.getgrnam(text)
    except KeyError:
        raise ValueError(f"there is no group {text}") from None


def signals(text: str) -> tuple[int, ...]:
    """The signals for srun to ignore."""
    names = values.parse_list(text)
    for name in names:
        if parse_signal(name) in (signal.SIGKILL, signal.SIGSTOP):
            raise ValueError(f"Signal {name} cannot be ignored")
    return tuple(map(parse_signal, names))


def kill_command_signal(text: str) -> int:
    """0 leaves the choice of signal to salloc."""
    return parse_signal(text) if text else 0


def mail_types(text: str) -> tuple[str, ...]:
    parse_type = values.one_of("none", "all", *map(str.lower, _MAIL_TYPES))
    chosen = {parse_type(word).upper() for word in values.parse_list(text)}
    if "NONE" in chosen:
        return ()
    if "ALL" in chosen:
        chosen.update(_MAIL_TYPES_OF_ALL)
    return tuple(name for name in _MAIL_TYPES if name in chosen)


# Running the tasks


def sample_interval(text: str, context: SubmitContext) -> int | None:
    """The interval that --acctg-freq gives for tasks, as `task=SECONDS` or as a bare number."""
    of_tasks = None
    for item in values.parse_list(text):
        kind, _, interval = item.rpartition("=")
        if values.one_of(*_SAMPLED_KINDS)(kind or "task") == "task":
            of_tasks = count(interval)
        elif count(interval):
            context.warn(f"--acctg-freq={item} has no effect: only tasks are sampled")
    return of_tasks


def open_mode(text: str) -> bool:
    """True for append, and False for truncate."""
    return values.one_of("append", "truncate", "a", "t")(text).startswith("a")


def propagated_limits(text: str) -> tuple[str, ...]:
    return tuple(map(values.one_of("all", "none", *RESOURCE_LIMITS), values.parse_list(text)))


def het_groups(value: str) -> tuple[int, ...]:
    """The offsets of components, as in 0,2-3."""
    offsets = ranges.parse_ranges(value.strip("[]"))
    if ranges.highest(offsets) >= MAX_HET_COMPONENTS:
        raise ValueError(f"a heterogeneous job has at most {MAX_HET_COMPONENTS} components")
    return tuple(ranges.members(offsets))
