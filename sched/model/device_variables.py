"""The variables that tell a process which of a node's devices it has, for tasks and for salloc's command."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from batchyard.conf import accelerators
from batchyard.conf.records import Device
from batchyard.sched.model.environment import MPS_PERCENTAGE, Variables
from batchyard.sched.model.resources import Part, Resources, ones


def held_parts(node: Sequence[Device], resources: Resources) -> list[Part]:
    """A whole device is a part too here: 1 of 1."""
    whole = [Part(position, node[position].name, 1) for position in ones(resources.devices)]
    return sorted([*whole, *resources.parts], key=lambda part: part.device)


def devices_of(node: Sequence[Device], parts: Iterable[Part]) -> list[Device]:
    return [node[position] for position in sorted({part.device for part in parts})]


def global_id(node: Sequence[Device], position: int) -> int:
    """The number that scontrol shows for a device.

    It is the one that the maker's tool, such as nvidia-smi, shows. Where those repeat on a node, as among MIG slices or
    GPUs of two makers, it is the device's place among those of its name.
    """
    name = node[position].name
    indexes = [device.index for device in node if device.name == name]
    if len(set(indexes)) == len(indexes):
        return node[position].index
    return sum(device.name == name for device in node[:position])


def global_ids(node: Sequence[Device], parts: Iterable[Part], name: str = "gpu") -> str:
    ids = {global_id(node, part.device) for part in parts if node[part.device].name == name}
    return ",".join(map(str, sorted(ids)))


def gpu_fractions(node: Sequence[Device], parts: Iterable[Part]) -> dict[int, float]:
    """How much of each GPU the parts come to, by position, and in the order in which a runtime counts the GPUs."""
    fractions: defaultdict[int, float] = defaultdict(float)
    for part in sorted(parts, key=lambda part: node[part.device].index):
        if node[part.device].name == "gpu":
            fractions[part.device] += float(part.amount / part.whole)
    return {position: round(fraction, 9) for position, fraction in fractions.items()}


def device_variables(node: Sequence[Device], parts: Sequence[Part], denied: Sequence[Device] = ()) -> Variables:
    """For a process that has these parts, and cannot open the `denied` devices."""
    visible = devices_of(node, parts)
    variables = accelerators.visibility_variables(node, visible, denied) | accelerators.hiding_variables(node, visible)
    for name in {device.name for device in visible}.difference(accelerators.DEVICE_NAMES):
        variables[f"BATCHYARD_GRES_{re.sub('[^A-Z0-9]', '_', name.upper())}"] = global_ids(node, parts, name)
    for part in parts:
        if part.name == "mps":
            variables[MPS_PERCENTAGE] = str(max(1, 100 * part.amount // part.whole))
    shares = [f"{fraction:.9f}".rstrip("0").rstrip(".") for fraction in gpu_fractions(node, parts).values()]
    if set(shares) - {"1"}:
        variables["BATCHYARD_GPU_SHARE"] = ",".join(shares if len(set(shares)) > 1 else shares[:1])
    return variables
