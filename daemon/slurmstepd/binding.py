"""Chooses which of a step's GPUs, other devices and CPUs on this node each task gets.

The controller has decided what the step holds here. This module divides that among the tasks, by --gpus-per-task,
--ntasks-per-gpu, --tres-bind and --cpu-bind, so that a task's devices are near its CPUs where that is possible:

1. Give the tasks their CPUs, in the order of --distribution (cpu_order.py).
2. Give each task the devices that are near its CPUs.
3. Give the CPUs out again, each task preferring those near its devices.

No task gets a device that the step does not hold. A device goes to more tasks than was asked only if there are too few.
CPUs are known by Slurm's ids here, until the result, which has the kernel's numbers.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.conf.values.binding import Binding, parse_cpu_binding, parse_tres_binding
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.daemon.slurmstepd.cpu_order import Unit, in_distribution_order
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.environment import global_id, held_gres
from batchyard.sched.model.resources import GpuFraction, NodeAllocation, ResourceRequest
from batchyard.sched.model.step import StepSpec

Affinity = frozenset[int]  # the cores that a task or a device is near; an empty set is near everything


class TaskBinding(NamedTuple):
    gres: list[GpuFraction]  # its devices, whole or in part
    cpus: set[int] | None  # the kernel's numbers, or None to leave the task unbound


def bind_tasks(
    context: NodeContext, allocation: NodeAllocation, spec: StepSpec, cpu_bind: str, ntasks: int
) -> list[TaskBinding]:
    """The binding of each of the step's tasks on this node, by local id."""
    cpu_binding = parse_cpu_binding(cpu_bind)
    if cpu_binding.values:
        return _bind_to_listed_cpus(context, allocation, spec, cpu_binding, ntasks)

    cpus_by_task = _assign_cpus(context, cpu_binding, allocation, spec, [Affinity()] * ntasks)
    all_cpus = list(set_bits(allocation.resources.cpus))  # a task that is not bound may run on any of them
    gres_by_task = _assign_gres(context, allocation, spec, [cpus or all_cpus for cpus in cpus_by_task])
    near_devices = [_cores_near(context, gres) for gres in gres_by_task]
    if any(near_devices):
        cpus_by_task = _assign_cpus(context, cpu_binding, allocation, spec, near_devices)
    return _with_kernel_numbers(context, gres_by_task, cpus_by_task)


def describe_gres_binding(
    context: NodeContext, name: str, of_task: list[GpuFraction], of_step: list[GpuFraction]
) -> str:
    """Slurm's line for a verbose --tres-bind. A local number is the one by which the task knows the device."""
    usable = sorted({global_id(context.devices, item.device) for item in of_task if item.name == name})
    held = sorted({global_id(context.devices, item.device) for item in of_step if item.name == name})
    local = [held.index(number) for number in usable] if context.device_confinement else usable
    fields = {
        "usable_gres": f"0x{sum(1 << number for number in usable):X}",
        "bit_alloc": f"0x{sum(1 << number for number in held):X}",
        "local_inx": 0,
        "global_list": ",".join(map(str, usable)),
        "local_list": ",".join(map(str, local)),
    }
    return f"{name}-bind: " + "; ".join(f"{key}={value}" for key, value in fields.items())


def _with_kernel_numbers(
    context: NodeContext, gres_by_task: list[list[GpuFraction]], cpus_by_task: list[list[int]]
) -> list[TaskBinding]:
    return [
        TaskBinding(gres, {context.kernel_cpu(cpu) for cpu in cpus} or None)
        for gres, cpus in zip(gres_by_task, cpus_by_task, strict=True)
    ]


def _bind_to_listed_cpus(
    context: NodeContext, allocation: NodeAllocation, spec: StepSpec, cpu_binding: Binding, ntasks: int
) -> list[TaskBinding]:
    """A map or mask fixes each task's CPUs, by the kernel's numbers or by socket. Only its devices are chosen."""
    listed = _listed_for_each_task(cpu_binding, ntasks)
    if cpu_binding.counts_sockets:
        held = list(set_bits(allocation.resources.cpus))
        # A task whose sockets have none of the step's CPUs gets them all, so that no list reaches another step's.
        on_sockets = [[cpu for cpu in held if cpu // context.cpus_per_socket in sockets] or held for sockets in listed]
        gres_by_task = _assign_gres(context, allocation, spec, on_sockets)
        return _with_kernel_numbers(context, gres_by_task, on_sockets)
    cpus_by_task = [
        [context.cpu_numbers.index(number) for number in numbers if number in context.cpu_numbers] for numbers in listed
    ]
    gres_by_task = _assign_gres(context, allocation, spec, cpus_by_task)
    return [TaskBinding(gres, set(numbers)) for gres, numbers in zip(gres_by_task, listed, strict=True)]


def _assign_cpus(
    context: NodeContext, binding: Binding, allocation: NodeAllocation, spec: StepSpec, task_affinities: list[Affinity]
) -> list[list[int]]:
    """The CPUs of each task; none for a task that is not bound."""
    request = spec.request
    ntasks = len(task_affinities)
    has_plugin = "affinity" in context.settings.task_plugins
    kind = binding.kind or (_implied_cpu_binding(spec) if has_plugin else "none")
    if kind == "none":
        return [[]] * ntasks
    threads_per_core = request.threads_per_core or context.cpus_per_core
    usable = [cpu for cpu in set_bits(allocation.resources.cpus) if cpu % context.cpus_per_core < threads_per_core]
    cpus_per_task = request.cpus_per_task or (max(1, len(usable) // ntasks) if request.cpus_per_gpu else 1)

    if kind:
        units = _units_of(context, usable, kind)
        units_per_task = math.ceil(cpus_per_task / max(map(len, units), default=1))
    else:  # automatic binding, to the kind of unit of which the step has exactly as many as its tasks need
        candidates = (_units_of(context, usable, each) for each in ("threads", "cores", "sockets"))
        units = next((each for each in candidates if len(each) == allocation.tasks * cpus_per_task), [])
        units_per_task = cpus_per_task
        if not units:
            return [usable] * ntasks
    units = in_distribution_order(context, spec, units, units_per_task)
    chosen = _distribute([_cores_of(context, unit) for unit in units], task_affinities, units_per_task)
    return [[cpu for index in indexes for cpu in units[index]] for indexes in chosen]


def _implied_cpu_binding(spec: StepSpec) -> str:
    """The kind of binding for a step without --cpu-bind. Empty leaves it to automatic binding."""
    request = spec.request
    if request.ntasks_per_core == 1:
        return "cores"
    if request.ntasks_per_core or request.threads_per_core:
        return "threads"
    return "sockets" if request.ntasks_per_socket else spec.default_cpu_bind


def _units_of(context: NodeContext, cpus: list[int], kind: str) -> list[Unit]:
    """These CPUs, by thread, core or socket."""
    cpus_per_unit = {"cores": context.cpus_per_core, "sockets": context.cpus_per_socket}.get(kind, 1)
    return [list(unit) for _, unit in groupby(cpus, key=lambda cpu: cpu // cpus_per_unit)]


def _assign_gres(
    context: NodeContext, allocation: NodeAllocation, spec: StepSpec, cpus_by_task: list[list[int]]
) -> list[list[GpuFraction]]:
    """The devices of each task. Each name of GRES, such as gpu, is divided on its own."""
    held = held_gres(context.devices, allocation.resources)
    bindings = parse_tres_binding(spec.tres_bind)
    gres_by_task: list[list[GpuFraction]] = [[] for _ in cpus_by_task]
    if not held:
        return gres_by_task
    task_affinities = [_cores_of(context, cpus) for cpus in cpus_by_task]
    for name in dict.fromkeys(item.name for item in held):
        of_name = [item for item in held if item.name == name]
        divided = _divide_gres(context, of_name, bindings.get(name, Binding()), spec.request, task_affinities)
        for gres, more in zip(gres_by_task, divided, strict=True):
            gres.extend(more)
    return gres_by_task


def _divide_gres(
    context: NodeContext,
    gres: list[GpuFraction],
    binding: Binding,
    request: ResourceRequest,
    task_affinities: list[Affinity],
) -> list[list[GpuFraction]]:
    """Divide the GRES of one name. An explicit binding goes before the one that the request implies."""
    name = gres[0].name
    ntasks = len(task_affinities)
    if binding.kind:
        if name in SHARED_GRES and binding.values:
            return _split_into_amounts(gres, binding.values, ntasks)
    else:
        per_task = [item.count for item in request.gres_per_task if item.name == name]  # as by --gpus-per-task
        is_fractional = any(amount % 1 for amount in per_task)
        if per_task and (name in SHARED_GRES or is_fractional):
            return _split_into_amounts(gres, per_task, ntasks)
        if any(per_task):
            binding = Binding("per_task", (int(sum(per_task)),))
        elif name == "gpu" and request.ntasks_per_gpu:
            binding = Binding("single", (request.ntasks_per_gpu,))
    chosen = _choose_devices(context, gres, binding, task_affinities)
    return [[gres[index] for index in sorted(set(indexes))] for indexes in chosen]


def _choose_devices(
    context: NodeContext, gres: list[GpuFraction], binding: Binding, task_affinities: list[Affinity]
) -> Sequence[Sequence[int]]:
    """For each task, the indexes into `gres` of the devices that it gets."""
    device_affinities = [Affinity(context.devices[item.device].cores) for item in gres]
    everything = range(len(gres))
    match binding.kind, binding.values:
        case "closest", _:
            return [
                [index for index in everything if _is_near(device_affinities[index], task)] or everything
                for task in task_affinities
            ]
        case "per_task", (devices_per_task,):
            return _distribute(device_affinities, task_affinities, items_per_task=devices_per_task)
        case "single", (tasks_per_device,):
            return _distribute(device_affinities, task_affinities, items_per_task=1, tasks_per_item=tasks_per_device)
        case "map" | "mask", (_, *_):
            listed = _listed_for_each_task(binding, len(task_affinities))
            ids = [global_id(context.devices, item.device) for item in gres]
            if not context.device_confinement and all(set(numbers) <= set(ids) for numbers in listed):
                return [[ids.index(number) for number in numbers] for numbers in listed]
            # The numbers count within the step, so that no list reaches the device of another.
            return [[number % len(gres) for number in numbers] for numbers in listed]
    return [everything] * len(task_affinities)


def _split_into_amounts(gres: list[GpuFraction], amounts: Sequence[Amount], ntasks: int) -> list[list[GpuFraction]]:
    """Give every task each of `amounts`, from the first GPU that has it left. Only shards may come from several."""
    may_span_gpus = gres[0].name == "shard"
    remaining = [item.amount for item in gres]
    gres_by_task: list[list[GpuFraction]] = [[] for _ in range(ntasks)]
    for of_task in gres_by_task:
        for needed in sorted(amounts, reverse=True):
            available = sum(remaining) if may_span_gpus else max(remaining)
            if available < needed:  # the step is overcommitted, so all is given out once more
                remaining = [item.amount for item in gres]
            with_enough = [index for index, amount in enumerate(remaining) if amount >= needed]
            sources = with_enough[:1] if with_enough else range(len(gres))
            for index in sources:
                if taken := min(needed, remaining[index]):
                    of_task.append(replace(gres[index], amount=taken))
                    remaining[index] -= taken
                    needed -= taken
    return gres_by_task


def _distribute(
    item_affinities: list[Affinity], task_affinities: list[Affinity], items_per_task: int, tasks_per_item: int = 1
) -> list[list[int]]:
    """For each task, the indexes of the items that it gets. The items are devices, or units of CPUs.

    Every task takes the free items that are near it, before any task takes one that is far. A task that is still short
    then takes the least used items, and among those the near ones first.
    """
    uses = [0] * len(item_affinities)
    chosen: list[list[int]] = [[] for _ in task_affinities]

    for indexes, task in zip(chosen, task_affinities, strict=True):
        for index, item in enumerate(item_affinities):
            if len(indexes) == items_per_task:
                break
            if uses[index] < tasks_per_item and _is_near(item, task):
                indexes.append(index)
                uses[index] += 1

    for indexes, task in zip(chosen, task_affinities, strict=True):
        if missing := items_per_task - len(indexes):
            others = [index for index in range(len(item_affinities)) if index not in indexes]
            others.sort(key=lambda index: (uses[index] // tasks_per_item, not _is_near(item_affinities[index], task)))
            for index in others[:missing]:
                indexes.append(index)
                uses[index] += 1
    return chosen


def _listed_for_each_task(binding: Binding, ntasks: int) -> list[list[int]]:
    """The numbers that a map or a mask gives each task. The list starts again if there are more tasks."""
    values = [binding.values[task % len(binding.values)] for task in range(ntasks)]
    if binding.kind == "map":
        return [[value] for value in values]
    return [list(set_bits(mask)) for mask in values]


def _cores_of(context: NodeContext, cpus: list[int]) -> Affinity:
    return Affinity(cpu // context.cpus_per_core for cpu in cpus)


def _cores_near(context: NodeContext, gres: list[GpuFraction]) -> Affinity:
    return Affinity(core for item in gres for core in context.devices[item.device].cores)


def _is_near(one: Affinity, other: Affinity) -> bool:
    return not one or not other or not one.isdisjoint(other)
