"""Sizes, and lists of trackable resources (TRES)."""

from collections.abc import Iterable

from batchyard.conf.ranges import format_ids
from batchyard.conf.records import Gres, Record
from batchyard.sched.model.resources import Holding, Placement

_UNITS = ("", "K", "M", "G", "T", "P")

Tres = dict[str, int]  # "mem" is in MiB


class Units(Record, frozen=True):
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
        return ",".join(f"{name}={self.size(count) if name == 'mem' else count}" for name, count in counts.items())


def tres(cpus: int, memory: int, nodes: int, gres: Iterable[Gres | Holding], billed: bool = True) -> Tres:
    """What is not zero. A typed resource counts under its name too."""
    counts = {"cpu": cpus, "mem": memory, "node": nodes, "billing": cpus * billed}
    for item in sorted(gres, key=lambda item: (item.name, item.type)):
        for key in dict.fromkeys((f"gres/{item.name}", f"gres/{gres_name(item)}")):
            counts[key] = counts.get(key, 0) + item.count
    return {name: count for name, count in counts.items() if count}


def placement_tres(placement: Placement, billed: bool = True) -> Tres:
    cpus, memory = sum(share.cpu_count for share in placement), sum(share.resources.memory for share in placement)
    return tres(cpus, memory, len(placement), (item for share in placement for item in share.gres), billed)


def gres_name(item: Gres | Holding) -> str:
    return f"{item.name}:{item.type}" if item.type else item.name


def format_holdings(holdings: Iterable[Holding]) -> str:
    """`gpu:a100:2(IDX:0-1)`."""
    return ",".join(
        f"{gres_name(item)}:{item.count}" + (f"(IDX:{format_ids(item.indexes)})" if item.indexes else "")
        for item in holdings
    )
