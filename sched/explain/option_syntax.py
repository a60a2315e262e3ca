"""A change to a job or step, as the options of sbatch or srun and as the arguments of `scontrol update`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from batchyard.conf.records import Gres
from batchyard.conf.values.gres import GPU, format_gres, format_licenses
from batchyard.conf.values.sizes import format_memory
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.explain.relaxations import SpecChanges
from batchyard.sched.model.resources import ResourceRequest


class ChangesAsOptions(NamedTuple):
    options: tuple[str, ...]  # to give in place of the job's own
    dropped_options: tuple[str, ...]  # to leave out
    update_arguments: tuple[str, ...]  # of `scontrol update`


class _ValueOption(NamedTuple):
    """The syntax of a field that is given a new value."""

    option: str | None  # None if only scontrol can change the field
    update_prefix: str  # all that comes before the value in the argument of `scontrol update`
    format_value: Callable[[Any], str] = str


class _CompositeOption(NamedTuple):
    """The syntax of a field whose option sets other fields too, and so must repeat those."""

    option: str
    update_prefix: str
    format_request: Callable[[ResourceRequest], str]


class _DroppedOption(NamedTuple):
    """The syntax of a field that is only ever reset."""

    option: str
    update_argument: str


class _StepFlag(NamedTuple):
    """The syntax of a field that only a step has. A step cannot be updated."""

    option: str


def _format_gres_list(items: tuple[Gres, ...]) -> str:
    return format_gres(items).replace("gres/", "")


def _format_node_range(request: ResourceRequest) -> str:
    if request.max_nodes > request.min_nodes:
        return f"{request.min_nodes}-{request.max_nodes}"
    return str(request.min_nodes)


def _format_tres_per_task(request: ResourceRequest) -> str:
    parts = []
    if request.tres_per_task and request.cpus_per_task:
        parts.append(f"cpu={request.cpus_per_task}")
    parts.append(format_gres(request.gres_per_task))
    parts += [f"license/{format_licenses([item])}" for item in request.licenses_per_task]
    return ",".join(parts)


def _format_license_list(request: ResourceRequest) -> str:
    return format_licenses(request.licenses, "|" if request.any_license else ",")


# By field, in the order in which the options are shown.
_SYNTAX: dict[str, _ValueOption | _CompositeOption | _DroppedOption | _StepFlag] = {
    "partitions": _ValueOption("--partition", "Partition=", ",".join),
    "account": _ValueOption("--account", "Account="),
    "qos": _ValueOption("--qos", "QOS="),
    "min_nodes": _CompositeOption("--nodes", "NumNodes=", _format_node_range),
    "ntasks": _ValueOption("--ntasks", "NumTasks="),
    "ntasks_per_node": _ValueOption("--ntasks-per-node", "TasksPerNode="),
    "cpus_per_task": _ValueOption("--cpus-per-task", "CPUsPerTask="),
    "cpus_per_gpu": _ValueOption("--cpus-per-gpu", "CpusPerTres=gres/gpu:"),
    "min_cpus": _ValueOption("--mincpus", "MinCPUsNode="),
    "gres_per_job": _ValueOption("--gpus", "TresPerJob=", _format_gres_list),
    "gres_per_node": _ValueOption("--gres", "Gres=", _format_gres_list),
    "gres_per_socket": _ValueOption("--gpus-per-socket", "TresPerSocket=", _format_gres_list),
    "gres_per_task": _CompositeOption("--tres-per-task", "TresPerTask=", _format_tres_per_task),
    "gpu_memory": _ValueOption("--gpu-mem", "GpuMem=", format_memory),
    "mem_per_node": _ValueOption("--mem", "MinMemoryNode=", format_memory),
    "mem_per_cpu": _ValueOption("--mem-per-cpu", "MinMemoryCPU=", format_memory),
    "mem_per_gpu": _ValueOption("--mem-per-gpu", "MemPerTres=gres/gpu:", format_memory),
    "tmp_disk": _ValueOption("--tmp", "MinTmpDiskNode=", format_memory),
    "licenses": _CompositeOption("--licenses", "Licenses=", _format_license_list),
    "time_limit": _ValueOption("--time", "TimeLimit=", format_elapsed),
    "array_throttle": _ValueOption(None, "ArrayTaskThrottle="),
    "begin": _DroppedOption("--begin", "StartTime=now"),
    "dependencies": _DroppedOption("--dependency", "Dependency="),
    "reservation": _DroppedOption("--reservation", "ReservationName="),
    "constraint": _DroppedOption("--constraint", "Features="),
    "nodelist": _DroppedOption("--nodelist", "ReqNodeList="),
    "exclude": _DroppedOption("--exclude", "ExcNodeList="),
    "select": _DroppedOption("--select", "Select="),
    "contiguous": _DroppedOption("--contiguous", "Contiguous=no"),
    "exclusive": _DroppedOption("--exclusive", "Exclusive=NO"),
    "switches": _DroppedOption("--switches", "Switches=0"),
    "exact": _StepFlag("--exact"),
    "overlap": _StepFlag("--overlap"),
}


def format_changes(changes: SpecChanges, request: ResourceRequest) -> ChangesAsOptions:
    """`request` has the changes already."""
    options = []
    dropped_options = []
    update_arguments = []
    for field, syntax in _SYNTAX.items():
        if field not in changes:
            continue
        if isinstance(syntax, _StepFlag):
            options.append(syntax.option)
        elif isinstance(syntax, _DroppedOption):
            dropped_options.append(syntax.option)
            update_arguments.append(syntax.update_argument)
        else:
            if isinstance(syntax, _CompositeOption):
                value = syntax.format_request(request)
            else:
                value = syntax.format_value(changes[field])
            update_arguments.append(syntax.update_prefix + value)
            if syntax.option:
                options.append(_as_gpu_option(field, request) or f"{syntax.option}={value}")
    return ChangesAsOptions(tuple(options), tuple(dropped_options), tuple(update_arguments))


def _as_gpu_option(field: str, request: ResourceRequest) -> str | None:
    """The field as one of the --gpus options, with its value, if that is how the user asked for it."""
    gpu_options = {"gres_per_job": "--gpus", "gres_per_socket": "--gpus-per-socket"}
    if request.by_gpus_per_node:
        gpu_options["gres_per_node"] = "--gpus-per-node"
    if not request.tres_per_task:
        gpu_options["gres_per_task"] = "--gpus-per-task"
    if field not in gpu_options:
        return None
    items = getattr(request, field)
    if any(item.name != GPU for item in items):
        return None
    value = ",".join(text.removeprefix("gpu:") for text in _format_gres_list(items).split(","))
    return f"{gpu_options[field]}={value}"
