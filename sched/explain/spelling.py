"""A change as the options of a command, and as the keys of `scontrol update`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from batchyard.conf.records import Gres
from batchyard.conf.values.gres import GPU, format_gres, format_licenses
from batchyard.conf.values.sizes import format_memory
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.explain.knobs import Changes
from batchyard.sched.model.resources import ResourceRequest


class _Spelling(NamedTuple):
    option: str
    key: str = ""  # with whatever comes before the value
    text: Callable[[Any], str] | None = str  # None if the option is only ever left out


def _gres(items: tuple[Gres, ...]) -> str:
    return format_gres(items).replace("gres/", "")


def _per_task(request: ResourceRequest) -> str:
    cpus = [f"cpu={request.cpus_per_task}"] * bool(request.tres_per_task and request.cpus_per_task)
    licenses = (f"license/{format_licenses([item])}" for item in request.licenses_per_task)
    return ",".join((*cpus, format_gres(request.gres_per_task), *licenses))


_FIELDS = {
    "partitions": _Spelling("--partition", "Partition=", ",".join),
    "account": _Spelling("--account", "Account="),
    "qos": _Spelling("--qos", "QOS="),
    "min_nodes": _Spelling("--nodes", "NumNodes="),
    "ntasks": _Spelling("--ntasks", "NumTasks="),
    "ntasks_per_node": _Spelling("--ntasks-per-node", "TasksPerNode="),
    "cpus_per_task": _Spelling("--cpus-per-task", "CPUsPerTask="),
    "cpus_per_gpu": _Spelling("--cpus-per-gpu", "CpusPerTres=gres/gpu:"),
    "min_cpus": _Spelling("--mincpus", "MinCPUsNode="),
    "gres_per_job": _Spelling("--gpus", "TresPerJob=", _gres),
    "gres_per_node": _Spelling("--gres", "Gres=", _gres),
    "gres_per_socket": _Spelling("--gpus-per-socket", "TresPerSocket=", _gres),
    "gres_per_task": _Spelling("--tres-per-task", "TresPerTask="),
    "gpu_memory": _Spelling("--gpu-mem", "GpuMem=", format_memory),
    "mem_per_node": _Spelling("--mem", "MinMemoryNode=", format_memory),
    "mem_per_cpu": _Spelling("--mem-per-cpu", "MinMemoryCPU=", format_memory),
    "mem_per_gpu": _Spelling("--mem-per-gpu", "MemPerTres=gres/gpu:", format_memory),
    "tmp_disk": _Spelling("--tmp", "MinTmpDiskNode=", format_memory),
    "licenses": _Spelling("--licenses", "Licenses="),
    "time_limit": _Spelling("--time", "TimeLimit=", format_elapsed),
    "array_throttle": _Spelling("", "ArrayTaskThrottle="),
    "begin": _Spelling("--begin", "StartTime=now", None),
    "dependencies": _Spelling("--dependency", "Dependency=", None),
    "reservation": _Spelling("--reservation", "ReservationName=", None),
    "constraint": _Spelling("--constraint", "Features=", None),
    "nodelist": _Spelling("--nodelist", "ReqNodeList=", None),
    "exclude": _Spelling("--exclude", "ExcNodeList=", None),
    "select": _Spelling("--select", "Select=", None),
    "contiguous": _Spelling("--contiguous", "Contiguous=no", None),
    "exclusive": _Spelling("--exclusive", "Exclusive=NO", None),
    "switches": _Spelling("--switches", "Switches=0", None),
    "exact": _Spelling("--exact", text=lambda _: ""),  # these two are a step's
    "overlap": _Spelling("--overlap", text=lambda _: ""),
}
# These stand for several fields, and must repeat those that stay.
_WHOLE: dict[str, Callable[[ResourceRequest], str]] = {
    "min_nodes": lambda asked: str(asked.min_nodes) + f"-{asked.max_nodes}" * (asked.max_nodes > asked.min_nodes),
    "licenses": lambda asked: format_licenses(asked.licenses, "|" if asked.any_license else ","),
    "gres_per_task": _per_task,
}


class Spelt(NamedTuple):
    options: tuple[str, ...]
    dropped: tuple[str, ...]
    settings: tuple[str, ...]


def spell(changes: Changes, request: ResourceRequest) -> Spelt:
    """`request` has the changes already."""
    options, dropped, settings = [], [], []
    for name in filter(changes.__contains__, _FIELDS):
        option, key, text = _FIELDS[name]
        value = _WHOLE[name](request) if name in _WHOLE else text(changes[name]) if text else ""
        settings.append(key + value)
        if for_gpus := _gpu_option(name, request):
            option, value = for_gpus, ",".join(each.removeprefix("gpu:") for each in _gres(changes[name]).split(","))
        if not text:
            dropped.append(option)
        elif option:
            options.append(f"{option}={value}" if value else option)
    return Spelt(tuple(options), tuple(dropped), tuple(settings))


def _gpu_option(name: str, request: ResourceRequest) -> str:
    """The one that names only GPUs, if that is how they were asked for."""
    option = {
        "gres_per_job": "--gpus",
        "gres_per_node": "--gpus-per-node" * request.by_gpus_per_node,
        "gres_per_socket": "--gpus-per-socket",
        "gres_per_task": "--gpus-per-task" * (not request.tres_per_task),
    }.get(name)
    return option if option and all(item.name == GPU for item in getattr(request, name)) else ""
