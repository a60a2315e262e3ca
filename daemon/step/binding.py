"""Which of a step's GPUs and CPUs on this node each task gets."""

from collections.abc import Iterable

from batchyard.conf.binding import Binding, parse_cpu_binding, parse_gpu_binding
from batchyard.conf.records import Device
from batchyard.daemon.step.context import Context
from batchyard.sched.model.resources import Request, Share, ones


def gpu_binding(text: str, request: Request) -> Binding:
    """The one that was asked for, or else the one that the request implies."""
    binding = parse_gpu_binding(text)
    per_task = sum(item.count for item in request.gres_per_task if item.name == "gpu")
    if binding.kind or not (per_task or request.ntasks_per_gpu):
        return binding
    return (
        Binding("per_task", (per_task,), binding.verbose)
        if per_task
        else Binding("single", (request.ntasks_per_gpu,), binding.verbose)
    )


def task_gpus(binding: Binding, gpus: list[Device], local_id: int) -> list[Device]:
    value = binding.values[local_id % len(binding.values)] if binding.values else 0
    positions: dict[str, Iterable[int]] = {
        "per_task": range(local_id * value, local_id * value + min(value, len(gpus))),
        "single": [local_id // (value or 1)],
        "map": [value],
        "mask": ones(value),
    }
    if binding.kind not in positions or not gpus:
        return gpus
    return [gpus[position] for position in sorted({position % len(gpus) for position in positions[binding.kind]})]


def task_cpus(context: Context, text: str, share: Share, request: Request, local_id: int) -> set[int] | None:
    """The kernel's numbers of the task's CPUs, or None to leave it unbound."""
    binding, ids, numbers = parse_cpu_binding(text), list(ones(share.resources.cpus)), context.cpu_numbers
    if binding.kind == "none" or not ids or not (binding.kind or "affinity" in context.settings.task_plugins):
        return None
    if binding.values:
        value = binding.values[local_id % len(binding.values)]
        return {value} if binding.kind == "map" else set(ones(value))
    if request.threads_per_core:
        ids = [cpu for cpu in ids if cpu % context.cpus_per_core < request.threads_per_core]
    width = request.cpus_per_task or 1
    if binding.kind or len(ids) == share.tasks * width:
        unit = {"cores": context.cpus_per_core, "sockets": context.cpus_per_socket}.get(binding.kind, 1)
        units = list(dict.fromkeys(cpu // unit for cpu in ids))
        each = -(-width // unit)
        mine = {units[position % len(units)] for position in range(local_id * each, (local_id + 1) * each)}
        ids = [cpu for cpu in ids if cpu // unit in mine]
    return {numbers[cpu % len(numbers)] for cpu in ids}  # a virtual node may have more CPUs than the machine
