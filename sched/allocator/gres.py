"""Where a GresRequest is met from on one kind of node: counters, whole devices, or fractions of devices.

Each of the three sources says how much is `available` among some free resources, and can `take` an amount that is.
Fractions of a GPU, shards and MPS are all fractions. Amounts are int or Decimal, so that they add up exactly.
"""

from math import ceil, inf
from typing import NamedTuple

from batchyard.conf.records import Amount
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.sched.allocator.node_resources import NodeClass
from batchyard.sched.model.bitmaps import Bits, lowest_bits, set_bits
from batchyard.sched.model.resolved_request import GresRequest, ResolvedRequest
from batchyard.sched.model.resources import GpuFraction, Resources, device_capacity


class CounterSource(NamedTuple):
    keys: list[str]  # in `Resources.counters`

    def available(self, free: Resources, _: Amount) -> Amount:
        return sum(free.counters.get(key, 0) for key in self.keys)

    def take(self, free: Resources, amount: Amount) -> Resources:
        taken = {}
        for key in self.keys:
            if count := min(amount, free.counters.get(key, 0)):
                taken[key] = count
                amount -= count
        return Resources(counters=taken)


class DeviceSource(NamedTuple):
    devices: int  # those that suit the request

    def available(self, free: Resources, _: Amount) -> Amount:
        return (free.devices & self.devices).bit_count()

    def take(self, free: Resources, amount: Amount) -> Resources:
        return Resources(devices=Bits(lowest_bits(free.devices & self.devices, int(amount))))


class FractionSource(NamedTuple):
    """An amount comes in chunks, and a chunk never spans two devices. The fractions of one device all have one name."""

    name: str
    capacities: dict[int, int]  # of the devices that suit the request, by position
    chunk: Amount  # 0: the whole amount is one chunk
    only_shared_gpus: bool  # only the devices that are held in fractions already
    one_chunk_per_device: bool = False
    one_device_per_node: bool = False  # the node hands out fractions of only one device at a time
    least_loaded: bool = False

    def available(self, free: Resources, amount: Amount) -> Amount:
        """The result is less than `amount` exactly if that does not fit."""
        free_amounts = self._free_amounts(free).values()
        chunk = self.chunk or amount
        in_chunks = sum(self._chunks_in(each, chunk) for each in free_amounts) * chunk
        return in_chunks or max(free_amounts, default=0)

    def take(self, free: Resources, amount: Amount) -> Resources:
        """Fills the fullest shared device first, so that whole devices stay whole; or else the least loaded."""
        free_amounts = self._free_amounts(free)
        chunk = self.chunk or amount

        def preference(position: int) -> tuple[bool, float]:
            free_fraction = float(free_amounts[position] / self.capacities[position])
            if self.least_loaded:
                return False, -free_fraction
            is_whole = bool(free.devices >> position & 1)
            return is_whole, free_fraction

        fractions = []
        for position in sorted(free_amounts, key=preference):
            if taken := min(amount, self._chunks_in(free_amounts[position], chunk) * chunk):
                fractions.append(GpuFraction(position, self.name, taken, self.capacities[position]))
                amount -= taken
        return Resources(fractions=tuple(sorted(fractions)))

    def _chunks_in(self, free_amount: Amount, chunk: Amount) -> int:
        if self.one_chunk_per_device:
            return 1 if free_amount >= chunk else 0
        return int(free_amount // chunk)

    def _free_amounts(self, free: Resources) -> dict[int, Amount]:
        """By position, for the devices that may be used."""
        shared = [fraction for fraction in free.fractions if fraction.name == self.name]
        amounts = {fraction.device: fraction.amount for fraction in shared if fraction.device in self.capacities}
        if self.only_shared_gpus or (self.one_device_per_node and shared):
            return amounts
        return amounts | {
            position: whole for position, whole in self.capacities.items() if free.devices >> position & 1
        }


GresSource = CounterSource | DeviceSource | FractionSource


def gres_source(gres: GresRequest, resolved: ResolvedRequest, node_class: NodeClass) -> GresSource:
    if gres.kind not in node_class.device_bits:
        return CounterSource(node_class.counter_keys.get(gres.kind, []))
    rules = resolved.rules
    devices = node_class.hardware.devices
    is_gpu = gres.name == GPU or gres.name in SHARED_GRES
    suitable = node_class.device_bits[gres.kind]
    if is_gpu and (min_memory := resolved.request.gpu_memory):
        max_memory = rules.max_gpu_memory or inf
        suitable = sum(1 << each for each in set_bits(suitable) if min_memory <= devices[each].memory <= max_memory)
    if not gres.fractional:
        return DeviceSource(suitable)

    capacities = {position: device_capacity(devices[position], gres.name) for position in set_bits(suitable)}
    if is_gpu and rules.min_gpu_share:
        capacities = {
            position: capacity
            for position, capacity in capacities.items()
            if gres.fraction_size >= rules.min_gpu_share * capacity
        }
    if gres.name in SHARED_GRES:
        return _shared_gres_source(gres, resolved, node_class, capacities)
    return FractionSource(gres.name, capacities, gres.unit, rules.only_shared_gpus)


def _shared_gres_source(
    gres: GresRequest, resolved: ResolvedRequest, node_class: NodeClass, capacities: dict[int, int]
) -> FractionSource:
    """The source of shards or MPS, which follows gres.conf's flags one_sharing and all_sharing."""
    rules = resolved.rules
    one_device_by_default = gres.name == "mps" and not node_class.has_flag(gres.name, "all_sharing")
    one_device = one_device_by_default or node_class.has_flag(gres.name, "one_sharing")
    chunk: Amount = 0
    if rules.spanning_shards and not one_device:
        chunk = gres.per_task or 1
        if rules.min_gpu_share and capacities:  # what spans several GPUs must be large enough on each
            largest = max(capacities.values())
            sizes = range(ceil(rules.min_gpu_share * largest), largest + 1)
            chunk = next((size for size in sizes if size % chunk == 0 and gres.fraction_size % size == 0), 0)
    return FractionSource(
        gres.name,
        capacities,
        chunk,
        rules.only_shared_gpus,
        one_chunk_per_device=bool(chunk and gres.per_task) and resolved.one_task_per_gpu,
        one_device_per_node=one_device,
        least_loaded=rules.least_loaded_shards,
    )
