"""Resources as text: sizes, lists of trackable resources (TRES), and the generic resources (GRES) that are held."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from batchyard.conf.records import Gres, Record
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model.resources import GresAllocation, Placement
from batchyard.sched.model.tres import TresCounts

_UNITS = ("", "K", "M", "G", "T", "P")  # by their power of 1024


class SizeFormat(Record, frozen=True):
    convert: bool = True  # whether a size may be shown in a larger unit than it was recorded in
    fixed_unit: str = ""  # the unit of every size, from --units

    def size(self, amount: float, unit: str = "M") -> str:
        """Unless the unit is fixed, it is the largest in which the size is a whole number or ends in .5."""
        if not amount:
            return "0"
        power = _UNITS.index(unit)
        if self.fixed_unit:
            fixed_power = _UNITS.index(self.fixed_unit)
            amount *= 1024.0 ** (power - fixed_power)
            power = fixed_power
        elif self.convert:
            while amount >= 1024 and amount % 512 == 0 and power + 1 < len(_UNITS):
                amount /= 1024
                power += 1
        decimals = 0 if amount == int(amount) else 2
        return f"{amount:.{decimals}f}{_UNITS[power]}"

    def tres(self, counts: TresCounts) -> str:
        """For example, `cpu=4,mem=2G,gres/gpu=1`."""
        return ",".join(
            f"{name}={self.size(int(count)) if name == 'mem' else format_amount(count)}"
            for name, count in counts.items()
        )


def nonzero_tres(counts: TresCounts) -> TresCounts:
    """Slurm lists only the TRES of which there is some. A license is in a sum only if the job named it."""
    return {name: count for name, count in counts.items() if count or name.startswith("license/")}


def unbilled_tres(counts: TresCounts) -> TresCounts:
    """The same without `billing`, which Slurm leaves out for steps, reservations and what is in use on a node."""
    return {name: count for name, count in counts.items() if count and name != "billing"}


def gres_name(item: Gres | GresAllocation) -> str:
    return f"{item.name}:{item.type}" if item.type else item.name


def format_gres_detail(holdings: Iterable[GresAllocation]) -> str:
    """Slurm's form, with the devices in brackets: `gpu:a100:2(IDX:0-1)`, `gpu:0.5(IDX:1)` or `shard:3(0/4,3/4)`."""
    return ",".join(f"{gres_name(item)}:{format_amount(item.count)}{_device_detail(item)}" for item in holdings)


def _device_detail(item: GresAllocation) -> str:
    if item.name in SHARED_GRES:
        shares = ",".join(f"{held}/{whole}" for _, held, whole in item.fractions)
        return f"({shares})"
    if item.indexes:
        return f"(IDX:{format_ids(item.indexes)})"
    return ""


class _HeldDevice(NamedTuple):
    name: str
    device_index: int
    suffix: str  # says which part of the device is held; empty if all of it is


def _held_devices(item: GresAllocation) -> Iterator[_HeldDevice]:
    if item.name in SHARED_GRES:
        # Shards and MPS shares are listed for every GPU of the node, also for those of which none is held.
        for index, held, whole in item.fractions:
            if held:
                yield _HeldDevice("gpu", index, f"={held}/{whole}")
    elif item.fractions:
        for index, held, whole in item.fractions:
            if held:
                yield _HeldDevice(item.name, index, "" if held == whole else f"={format_amount(held)}")
    else:
        for index in item.indexes:
            yield _HeldDevice(item.name, index, "")


def format_devices(holdings: Iterable[GresAllocation]) -> str:
    """Each device, with the part that is held of any that is shared: `gpu0,gpu1=0.5,gpu2=3/4`."""
    devices = sorted(device for item in holdings for device in _held_devices(item))
    return ",".join(f"{name}{index}{suffix}" for name, index, suffix in devices)


def format_devices_by_node(placement: Placement) -> str:
    """For example, `node1:gpu0,gpu1+node2:gpu3=0.5`."""
    nodes = []
    for allocation in placement:
        if devices := format_devices(allocation.gres):
            nodes.append(f"{allocation.node}:{devices}")
    return "+".join(nodes)
