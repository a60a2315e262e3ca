"""Where a need is met from on one kind of node: a counter, whole devices, or parts of devices."""

from math import ceil
from typing import NamedTuple

from batchyard.conf.records import Amount
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.allocator.node_resources import NodeClass
from batchyard.sched.model.bitmaps import Bits, lowest_bits, set_bits
from batchyard.sched.model.resolved_request import GPU, GresRequest, ResolvedRequest
from batchyard.sched.model.resources import GpuFraction, Resources, device_capacity


class Counters(NamedTuple):
    keys: list[str]

    def available(self, free: Resources, _: Amount) -> Amount:
        return sum(free.counters.get(key, 0) for key in self.keys)

    def take(self, free: Resources, amount: Amount) -> Resources:
        taken = {}
        for key in self.keys:
            if part := min(amount, free.counters.get(key, 0)):
                taken[key] = part
                amount -= part
        return Resources(counters=taken)


class Devices(NamedTuple):
    bits: int

    def available(self, free: Resources, _: Amount) -> Amount:
        return (free.devices & self.bits).bit_count()

    def take(self, free: Resources, amount: Amount) -> Resources:
        return Resources(devices=Bits(lowest_bits(free.devices & self.bits, int(amount))))


class Parts(NamedTuple):
    """An amount comes in pieces, and a piece never spans two devices. A device's parts all have one name."""

    name: str
    wholes: dict[int, int]  # by position
    piece: Amount  # 0: the amount is one piece
    apart: bool  # each piece on a device of its own
    one_device: bool  # a node gives these parts of only one device at a time
    only_shared_gpus: bool  # only devices that are shared already
    least_loaded: bool

    def available(self, free: Resources, amount: Amount) -> Amount:
        """Less than `amount` exactly if it does not fit."""
        left, piece = self._left(free).values(), self.piece or amount
        in_pieces = sum(self._pieces(each, piece) for each in left) * piece
        return in_pieces or max(left, default=0)

    def take(self, free: Resources, amount: Amount) -> Resources:
        left, piece, parts = self._left(free), self.piece or amount, []

        def order(position: int) -> tuple[bool, float]:
            room = float(left[position] / self.wholes[position])
            return (False, -room) if self.least_loaded else (bool(free.devices >> position & 1), room)

        for position in sorted(left, key=order):
            if taken := min(amount, self._pieces(left[position], piece) * piece):
                parts.append(GpuFraction(position, self.name, taken, self.wholes[position]))
                amount -= taken
        return Resources(fractions=tuple(sorted(parts)))

    def _pieces(self, left: Amount, piece: Amount) -> int:
        return int(left >= piece if self.apart else left // piece)

    def _left(self, free: Resources) -> dict[int, Amount]:
        shared = [part for part in free.fractions if part.name == self.name]
        left = {part.device: part.amount for part in shared if part.device in self.wholes}
        if self.only_shared_gpus or (self.one_device and shared):
            return left
        return left | {position: whole for position, whole in self.wholes.items() if free.devices >> position & 1}


Source = Counters | Devices | Parts


def source_of(need: GresRequest, demand: ResolvedRequest, machine: NodeClass) -> Source:
    if need.kind not in machine.device_bits:
        return Counters(machine.counter_keys.get(need.kind, []))
    devices, bits, rules = machine.hardware.devices, machine.device_bits[need.kind], demand.rules
    if (least := demand.request.gpu_memory) and need.name in (GPU, *SHARED_GRES):
        most = rules.max_gpu_memory or 2**63
        bits = sum(1 << position for position in set_bits(bits) if least <= devices[position].memory <= most)
    if not need.fractional:
        return Devices(bits)
    wholes = {position: device_capacity(devices[position], need.name) for position in set_bits(bits)}
    if rules.min_gpu_share and need.name in (GPU, *SHARED_GRES):
        wholes = {at: whole for at, whole in wholes.items() if need.fraction_size >= rules.min_gpu_share * whole}
    if need.name not in SHARED_GRES:
        return Parts(need.name, wholes, need.unit, False, False, rules.only_shared_gpus, False)
    one_device = machine.flagged(need.name, "one_sharing")
    one_device |= need.name == "mps" and not machine.flagged(need.name, "all_sharing")
    piece = (need.per_task or 1) if rules.spanning_shards and not one_device else 0
    if piece and rules.min_gpu_share and wholes:  # what spans several GPUs must be large enough on each
        sizes = range(ceil(rules.min_gpu_share * max(wholes.values())), max(wholes.values()) + 1)
        piece = next((size for size in sizes if size % piece == 0 and need.fraction_size % size == 0), 0)
    apart = bool(piece and need.per_task) and demand.one_task_per_gpu
    return Parts(need.name, wholes, piece, apart, one_device, rules.only_shared_gpus, rules.least_loaded_shards)
