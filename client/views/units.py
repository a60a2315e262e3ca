"""Sizes, and lists of trackable resources (TRES)."""

from collections.abc import Iterable

from batchyard.conf.records import Amount, Gres, Record
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model.resources import GresAllocation, Placement

_UNITS = ("", "K", "M", "G", "T", "P")

Tres = dict[str, Amount]  # "mem" is in MiB


class SizeFormat(Record, frozen=True):
    convert: bool = True
    fixed: str = ""  # from --units

    def size(self, amount: float, unit: str = "M") -> str:
        """Unless told otherwise, in the largest unit that loses no more than a half to the fraction."""
        if not amount:
            return "0"
        power = _UNITS.index(unit)
        if self.fixed:
            amount, power = amount * 1024.0 ** (power - _UNITS.index(self.fixed)), _UNITS.index(self.fixed)
        elif self.convert:
            while amount >= 1024 and amount % 512 == 0 and power + 1 < len(_UNITS):
                amount, power = amount / 1024, power + 1
        return f"{amount:.{0 if amount == int(amount) else 2}f}{_UNITS[power]}"

    def tres(self, counts: Tres) -> str:
        shown = ((name, self.size(int(n)) if name == "mem" else format_amount(n)) for name, n in counts.items())
        return ",".join(map("=".join, shown))


def tres(cpus: int, memory: int, nodes: int, gres: Iterable[Gres | GresAllocation], billed: bool = True) -> Tres:
    """What is not zero. A typed resource counts under its name too."""
    counts: Tres = {"cpu": cpus, "mem": memory, "node": nodes, "billing": cpus * billed}
    for item in sorted(gres, key=lambda item: (item.name, item.type)):
        for key in dict.fromkeys((f"gres/{item.name}", f"gres/{gres_name(item)}")):
            counts[key] = counts.get(key, 0) + item.count
    return {name: count for name, count in counts.items() if count}


def placement_tres(placement: Placement, billed: bool = True) -> Tres:
    cpus, memory = sum(share.cpu_count for share in placement), sum(share.resources.memory for share in placement)
    return tres(cpus, memory, len(placement), (item for share in placement for item in share.gres), billed)


def gres_name(item: Gres | GresAllocation) -> str:
    return f"{item.name}:{item.type}" if item.type else item.name


def license_tres(licenses: Iterable[Gres]) -> Tres:
    return {f"license/{item.name}": item.count for item in licenses}


def format_holdings(holdings: Iterable[GresAllocation]) -> str:
    """`gpu:a100:2(IDX:0-1)`, `gpu:0.5(IDX:1)` or `shard:3(0/4,3/4)`."""

    def where(item: GresAllocation) -> str:
        if item.name in SHARED_GRES:
            return f"({','.join(f'{held}/{whole}' for _, held, whole in item.fractions)})"
        return f"(IDX:{format_ids(item.indexes)})" if item.indexes else ""

    return ",".join(f"{gres_name(item)}:{format_amount(item.count)}{where(item)}" for item in holdings)


def format_devices(holdings: Iterable[GresAllocation]) -> str:
    """The very devices, with the part that is held of any that is shared: `gpu0,gpu1=0.5,gpu2=3/4`."""
    words = []
    for item in holdings:
        name = "gpu" if item.name in SHARED_GRES else item.name
        for index, held, whole in item.fractions or ((index, 1, 1) for index in item.indexes):
            part = f"={held}/{whole}" if item.name in SHARED_GRES else f"={format_amount(held)}" * (held != whole)
            words += [(name, index, part)] * bool(held)
    return ",".join(f"{name}{index}{part}" for name, index, part in sorted(words))


def placement_devices(placement: Placement) -> str:
    """`node1:gpu0,gpu1+node2:gpu3=0.5`."""
    return "+".join(f"{share.node}:{held}" for share in placement if (held := format_devices(share.gres)))
