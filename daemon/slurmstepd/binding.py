"""Which of a step's devices and CPUs on this node each task gets."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.conf.values.binding import Binding, parse_cpu_binding, parse_tres_binding
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.environment import global_id, held_gres
from batchyard.sched.model.resources import GpuFraction, NodeAllocation, ResourceRequest
from batchyard.sched.model.step import StepSpec

Cores = frozenset[int]  # by Slurm's indexes; none is near everything


class TaskBinding(NamedTuple):
    parts: list[GpuFraction]
    cpus: set[int] | None  # the kernel's numbers, or None to leave the task unbound


def held(context: NodeContext, share: NodeAllocation) -> list[GpuFraction]:
    positions = [*set_bits(share.resources.devices), *(part.device for part in share.resources.fractions)]
    if max(positions, default=-1) >= len(context.devices):
        raise OSError(f"{context.node} has fewer devices in its configuration than the controller has for it")
    return held_gres(context.devices, share.resources)


def seats(context: NodeContext, share: NodeAllocation, spec: StepSpec, cpu_bind: str, tasks: int) -> list[TaskBinding]:
    """Devices go to the tasks whose CPUs are near them, and then tasks move to CPUs near their devices."""
    binding, numbers = parse_cpu_binding(cpu_bind), context.cpu_numbers
    if binding.values:  # these are the kernel's numbers
        listed = _listed(binding, tasks)
        ids = [[numbers.index(number) for number in mine if number in numbers] for mine in listed]
        return list(map(TaskBinding, _hands(context, share, spec, ids), map(set, listed)))
    ids = _cpus(context, binding, share, spec.request, [Cores()] * tasks)
    hands = _hands(context, share, spec, [mine or list(set_bits(share.resources.cpus)) for mine in ids])
    if any(wanted := [Cores(core for part in hand for core in context.devices[part.device].cores) for hand in hands]):
        ids = _cpus(context, binding, share, spec.request, wanted)
    # A virtual node may have more CPUs than the machine.
    return list(map(TaskBinding, hands, ({numbers[cpu % len(numbers)] for cpu in mine} or None for mine in ids)))


def _cpus(
    context: NodeContext, binding: Binding, share: NodeAllocation, request: ResourceRequest, wanted: list[Cores]
) -> list[list[int]]:
    """Slurm's ids of each task's CPUs; none where it is not bound."""
    if binding.kind == "none" or not (binding.kind or "affinity" in context.settings.task_plugins):
        return [[]] * len(wanted)
    threads, width = request.threads_per_core or context.cpus_per_core, request.cpus_per_task or 1
    ids = [cpu for cpu in set_bits(share.resources.cpus) if cpu % context.cpus_per_core < threads]
    if not binding.kind and len(ids) != share.tasks * width:
        return [ids] * len(wanted)
    size = {"cores": context.cpus_per_core, "sockets": context.cpus_per_socket}.get(binding.kind, 1)
    by_unit: dict[int, list[int]] = {}
    for cpu in ids:
        by_unit.setdefault(cpu // size, []).append(cpu)
    units = list(by_unit.values())
    dealt = _deal([_cores(context, unit) for unit in units], wanted, each=-(-width // size))
    return [[cpu for place in hand for cpu in units[place]] for hand in dealt]


def _hands(
    context: NodeContext, share: NodeAllocation, spec: StepSpec, cpus: list[list[int]]
) -> list[list[GpuFraction]]:
    parts, asked = held(context, share), parse_tres_binding(spec.tres_bind)
    hands: list[list[GpuFraction]] = [[] for _ in cpus]
    for name in dict.fromkeys(part.name for part in parts):
        alike, binding = [part for part in parts if part.name == name], asked.get(name, Binding())
        amounts = [] if binding.kind else [item.count for item in spec.request.gres_per_task if item.name == name]
        if name in SHARED_GRES and binding.values:
            dealt = _portions(alike, binding.values, len(cpus))
        elif amounts and (name in SHARED_GRES or any(amount % 1 for amount in amounts)):
            dealt = _portions(alike, amounts, len(cpus))
        else:
            if any(amounts):
                binding = Binding("per_task", (int(sum(amounts)),))
            elif name == "gpu" and spec.request.ntasks_per_gpu and not binding.kind:
                binding = Binding("single", (spec.request.ntasks_per_gpu,))
            places = _places(context, alike, binding, [_cores(context, mine) for mine in cpus])
            dealt = [[alike[place] for place in sorted(set(mine))] for mine in places]
        for hand, more in zip(hands, dealt, strict=True):
            hand += more
    return hands


def _places(
    context: NodeContext, parts: list[GpuFraction], binding: Binding, tasks: list[Cores]
) -> Sequence[Sequence[int]]:
    """Which of these devices each task gets."""
    devices, everything = [Cores(context.devices[part.device].cores) for part in parts], range(len(parts))
    match binding.kind, binding.values:
        case "closest", _:
            return [[place for place in everything if _near(devices[place], task)] or everything for task in tasks]
        case "per_task", (each,):
            return _deal(devices, tasks, each)
        case "single", (sharers,):
            return _deal(devices, tasks, 1, sharers)
        case "map" | "mask", (_, *_):
            listed, ids = _listed(binding, len(tasks)), [global_id(context.devices, part.device) for part in parts]
            if not context.confinement and all(set(mine) <= set(ids) for mine in listed):
                return [list(map(ids.index, mine)) for mine in listed]
            # Counted within the step, so that no list reaches another's device.
            return [[number % len(parts) for number in mine] for mine in listed]
    return [everything] * len(tasks)


def _portions(parts: list[GpuFraction], amounts: Sequence[Amount], tasks: int) -> list[list[GpuFraction]]:
    """Each amount from the first GPU that has it left. Only shards may come from several."""
    left, hands = [part.amount for part in parts], [list[GpuFraction]() for _ in range(tasks)]
    for hand in hands:
        for amount in sorted(amounts, reverse=True):
            if (sum(left) if parts[0].name == "shard" else max(left)) < amount:  # overcommitted
                left = [part.amount for part in parts]
            for place in [place for place, rest in enumerate(left) if rest >= amount][:1] or range(len(parts)):
                if taken := min(amount, left[place]):
                    hand.append(replace(parts[place], amount=taken))
                    left[place], amount = left[place] - taken, amount - taken
    return hands


def _deal(things: list[Cores], tasks: list[Cores], each: int, sharers: int = 1) -> list[list[int]]:
    """In order, the least used first. Every task has what is free near it before any takes what is far."""
    uses, hands = [0] * len(things), [list[int]() for _ in tasks]
    for hand, task in zip(hands, tasks, strict=True):
        free = (place for place, thing in enumerate(things) if uses[place] < sharers and _near(thing, task))
        for _, place in zip(range(each), free, strict=False):
            hand.append(place)
            uses[place] += 1
    for hand, task in zip(hands, tasks, strict=True):
        if lacking := each - len(hand):
            others = [place for place in range(len(things)) if place not in hand]
            for place in sorted(others, key=lambda at: (uses[at] // sharers, not _near(things[at], task)))[:lacking]:
                hand.append(place)
                uses[place] += 1
    return hands


def _listed(binding: Binding, tasks: int) -> list[list[int]]:
    values = (binding.values[task % len(binding.values)] for task in range(tasks))
    return [[value] if binding.kind == "map" else list(set_bits(value)) for value in values]


def _cores(context: NodeContext, cpus: list[int]) -> Cores:
    return Cores(cpu // context.cpus_per_core for cpu in cpus)


def _near(one: Cores, other: Cores) -> bool:
    return not (one and other and one.isdisjoint(other))
