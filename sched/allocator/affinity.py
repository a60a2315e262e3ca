"""Chooses devices that are near free CPUs and well linked to each other, and CPUs that are near the devices.

A domain is the CPUs of one or more sockets, with the devices that gres.conf's Cores or detection puts there.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import combinations, islice
from operator import or_
from typing import NamedTuple

from batchyard.conf.records import Amount
from batchyard.sched.allocator.distribution import distribute
from batchyard.sched.allocator.failure import NEAR_CPUS, Shortage
from batchyard.sched.allocator.footprint import FootprintTable
from batchyard.sched.allocator.gres import Devices, Parts, Source
from batchyard.sched.allocator.node_resources import NodeClass
from batchyard.sched.model.bitmaps import Bits, lowest_bits, set_bits
from batchyard.sched.model.resolved_request import GresRequest, ResolvedRequest
from batchyard.sched.model.resources import Resources

_MOST_TRIES = 128  # sets of domains of each size; that is all of them for up to nine domains


class Domain(NamedTuple):
    cpus: int  # the free ones
    devices: int


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


class GresAffinity:
    """CPUs are counted in the units of the price list: `free` is a bit set of them, and `wanted` a number."""

    def __init__(
        self, demand: ResolvedRequest, machine: NodeClass, prices: FootprintTable, free: int, wanted: int
    ) -> None:
        self._machine, self._prices, self._free = machine, prices, free
        self._wanted, self._strict = wanted * prices.near, demand.only_near_cpus and prices.near

    def take(self, need: GresRequest, source: Source, amount: Amount, free: Resources) -> Resources | Shortage:
        if isinstance(source, Devices):
            return self._whole(need, free.devices & source.bits, int(amount))
        if isinstance(source, Parts) and self._strict:
            domains = self._domains(_union(1 << position for position in source.wholes))
            close = _union(domain.devices for domain in domains if domain.cpus.bit_count() >= self._wanted)
            source = source._replace(wholes={at: whole for at, whole in source.wholes.items() if close >> at & 1})
            if source.available(free, amount) < amount:
                return self._too_far(domains, 1)
        return source.take(free, amount)

    def cpus(self, taken: Resources, free_devices: int, widest: int) -> int:
        """As many as are near, evenly over the devices' domains. Under enforce-binding each gives at least one."""
        devices = _union((taken.devices, *(1 << part.device for part in taken.fractions)))
        domains = self._domains(devices)
        if widest > devices.bit_count():
            wider = _narrowest(self._domains(free_devices), widest, self._wanted)
            domains = next((list(each) for each in wider if not devices & ~_union(d for _, d in each)), domains)
        count, sets, chosen = max(self._wanted, len(domains) * self._strict), [each.cpus for each in domains], 0
        for cpus, quota in zip(
            sets, distribute(count, [0] * len(sets), [s.bit_count() for s in sets], True), strict=True
        ):
            chosen |= lowest_bits(cpus & ~chosen, quota)
        return chosen | lowest_bits(_union(sets) & ~chosen, count - chosen.bit_count())

    def _domains(self, devices: int) -> list[Domain]:
        """A device that names no cores is near every CPU."""
        known = self._machine.domains if self._prices.near else {}
        domains = [Domain(cpus & self._free, members & devices) for cpus, members in known.items()]
        domains.append(Domain(self._free, devices & ~_union(known.values())))
        return [domain for domain in domains if domain.devices]

    def _whole(self, need: GresRequest, candidates: int, count: int) -> Resources | Shortage:
        domains, each = self._domains(candidates), int(need.per_socket) * self._prices.near
        choices = _narrowest(domains, count, self._wanted, each)
        if not choices and not self._strict:
            choices = _narrowest(domains, count, 0, each)
        if choices:
            ranked = (_best_linked(self._machine, chosen, count) for chosen in choices)
            return Resources(devices=Bits(max(ranked, key=lambda result: result[0])[1]))
        if each and (sockets := sum(domain.devices.bit_count() >= each for domain in domains)) < count // each:
            return Shortage(f"sockets with {each} {need.name}", count // each, sockets)
        return (
            self._too_far(domains, count) if self._strict else Resources(devices=Bits(lowest_bits(candidates, count)))
        )

    def _too_far(self, domains: list[Domain], devices: int) -> Shortage:
        nearest = sum(sorted(domain.cpus.bit_count() for domain in domains)[-devices:])
        wanted = max(self._wanted, nearest + 1)  # where there are enough, some GPU has none of them near it
        return Shortage(NEAR_CPUS, wanted * self._prices.width, nearest * self._prices.width)


def _narrowest(domains: list[Domain], count: int, cpus: int, each: int = 0) -> list[tuple[Domain, ...]]:
    """The smallest sets of domains that have so many devices and CPUs, and `each` devices in every one."""
    usable = [domain for domain in domains if domain.devices.bit_count() >= each and (domain.cpus or not cpus)]
    for size in [count // each] if each else range(1, min(count, len(usable)) + 1):
        if enough := [
            chosen
            for chosen in islice(combinations(usable, size), _MOST_TRIES)
            if sum(domain.devices.bit_count() for domain in chosen) >= count
            and _union(domain.cpus for domain in chosen).bit_count() >= cpus
        ]:
            return enough
    return []


def _best_linked(machine: NodeClass, domains: tuple[Domain, ...], count: int) -> tuple[int, int]:
    """How many links the devices have among them, and the devices: as many from each domain as from the others."""
    groups = [devices for _, devices in domains]
    quotas = distribute(count, [0] * len(groups), [group.bit_count() for group in groups], evenly=True)
    if not machine.linked or count < 2:
        return 0, sum(map(lowest_bits, groups, quotas))
    devices = machine.hardware.devices

    def links(position: int, others: int) -> int:
        row = devices[position].links
        return sum(row[devices[other].index] for other in set_bits(others) if devices[other].index < len(row))

    def grown(seed: int) -> tuple[int, int]:
        chosen, total = 1 << seed, 0
        for _ in range(count - 1):
            short = sum(g for g, quota in zip(groups, quotas, strict=True) if (g & chosen).bit_count() < quota)
            best = max(set_bits(short & ~chosen), key=lambda position: links(position, chosen))
            chosen, total = chosen | 1 << best, total + links(best, chosen)
        return total, chosen

    return max(map(grown, set_bits(groups[0])), key=lambda result: result[0])
