"""Chooses devices that are near free CPUs and well linked to each other, and then CPUs that are near those devices.

An affinity domain is the CPUs of one or more sockets, with the devices that gres.conf's Cores or detection puts there.
Devices come from the fewest domains that have enough devices and enough free CPUs, and evenly from each. Among such
choices, the one with the most links wins. If there is none, CPUs may be far from the devices, unless the request has
--gres-flags=enforce-binding.

CPUs are counted in the units of the FootprintTable.
"""

from collections.abc import Sequence
from itertools import combinations, islice
from typing import NamedTuple

from batchyard.conf.records import Amount
from batchyard.sched.allocator.distribution import distribute
from batchyard.sched.allocator.failure import CPUS_NEAR_GPUS, Shortage
from batchyard.sched.allocator.footprint import FootprintTable
from batchyard.sched.allocator.gres import DeviceSource, FractionSource, GresSource
from batchyard.sched.allocator.node_resources import NodeClass
from batchyard.sched.model.bitmaps import Bits, lowest_bits, set_bits, union
from batchyard.sched.model.resolved_request import GresRequest, ResolvedRequest
from batchyard.sched.model.resources import Resources

_MAX_COMBINATIONS = 128  # of domains, for each size; that is all of them for up to nine domains


class _AffinityDomain(NamedTuple):
    free_units: int
    devices: int


class _LinkedDevices(NamedTuple):
    devices: int
    links: int  # how many they have among them


class GresAffinity:
    """The choice for one footprint on one node."""

    def __init__(
        self, resolved: ResolvedRequest, node_class: NodeClass, table: FootprintTable, free_units: int, unit_count: int
    ) -> None:
        self._node_class = node_class
        self._table = table
        self._free_units = free_units
        self._near_count = unit_count if table.binds_cpus else 0  # how many units should be near the devices
        self._enforced = resolved.enforces_binding and table.binds_cpus

    def take_gres(self, gres: GresRequest, source: GresSource, amount: Amount, free: Resources) -> Resources | Shortage:
        if isinstance(source, DeviceSource):
            return self._take_devices(gres, free.devices & source.devices, int(amount))
        if isinstance(source, FractionSource) and self._enforced:
            domains = self._domains_of(union(1 << position for position in source.capacities))
            near = union(each.devices for each in domains if each.free_units.bit_count() >= self._near_count)
            capacities = {position: whole for position, whole in source.capacities.items() if near >> position & 1}
            source = source._replace(capacities=capacities)
            if source.available(free, amount) < amount:
                return self._cpu_shortage(domains, device_count=1)
        return source.take(free, amount)

    def choose_units(self, taken: Resources, free_devices: int, bound_gpus: int, permitted: int) -> int:
        """As many of the permitted units as are near the taken devices, evenly from their domains.

        Under enforce-binding each domain gives at least one. If `bound_gpus` is more than the devices that are taken,
        the units come from the domains that so many GPUs would need.
        """
        devices = taken.touched_devices
        domains: Sequence[_AffinityDomain] = self._domains_of(devices)
        if bound_gpus > devices.bit_count():
            for wider in _smallest_domain_sets(self._domains_of(free_devices), bound_gpus, self._near_count):
                if not devices & ~union(domain.devices for domain in wider):
                    domains = wider
                    break
        count = max(self._near_count, len(domains)) if self._enforced else self._near_count
        near_units = [domain.free_units & permitted for domain in domains]
        chosen = 0
        for units, quota in zip(near_units, _even_quotas(count, near_units), strict=True):
            chosen |= self._table.lowest_units(units & ~chosen, quota)
        # Where domains overlap, their quotas may come to too few.
        return chosen | lowest_bits(union(near_units) & ~chosen, count - chosen.bit_count())

    def _domains_of(self, devices: int) -> list[_AffinityDomain]:
        """A device that names no cores is near every CPU."""
        known = self._node_class.affinity_domains if self._table.binds_cpus else {}
        domains = [_AffinityDomain(cpus & self._free_units, members & devices) for cpus, members in known.items()]
        domains.append(_AffinityDomain(self._free_units, devices & ~union(known.values())))
        return [domain for domain in domains if domain.devices]

    def _take_devices(self, gres: GresRequest, candidates: int, count: int) -> Resources | Shortage:
        domains = self._domains_of(candidates)
        per_socket = int(gres.per_socket) if self._table.binds_cpus else 0
        domain_sets = _smallest_domain_sets(domains, count, self._near_count, per_socket)
        if not domain_sets and not self._enforced:
            domain_sets = _smallest_domain_sets(domains, count, 0, per_socket)
        if domain_sets:
            favour_last = not self._enforced  # which domain gives an odd device, as in Slurm
            choices = (_best_linked_devices(self._node_class, each, count, favour_last) for each in domain_sets)
            return Resources(devices=Bits(max(choices, key=lambda choice: choice.links).devices))
        if per_socket:
            sockets = [domain for domain in domains if domain.devices.bit_count() >= per_socket]
            if len(sockets) < count // per_socket:
                return Shortage(f"sockets with {per_socket} {gres.name}", count // per_socket, len(sockets))
        if self._enforced:
            return self._cpu_shortage(domains, count)
        return Resources(devices=Bits(lowest_bits(candidates, count)))

    def _cpu_shortage(self, domains: list[_AffinityDomain], device_count: int) -> Shortage:
        have = sum(sorted(domain.free_units.bit_count() for domain in domains)[-device_count:])
        need = max(self._near_count, have + 1)  # where there are enough in all, some GPU has none of them near it
        return Shortage(CPUS_NEAR_GPUS, need * self._table.cpus_per_unit, have * self._table.cpus_per_unit)


def _even_quotas(total: int, bitmaps: list[int]) -> list[int]:
    """How many members to take from each bitmap."""
    return distribute(total, [0] * len(bitmaps), [bits.bit_count() for bits in bitmaps], evenly=True)


def _smallest_domain_sets(
    domains: list[_AffinityDomain], device_count: int, unit_count: int, per_socket: int = 0
) -> list[tuple[_AffinityDomain, ...]]:
    """The smallest sets of domains that have so many devices and units, and `per_socket` devices in every domain."""
    usable = [
        each for each in domains if each.devices.bit_count() >= per_socket and (each.free_units or not unit_count)
    ]
    sizes = [device_count // per_socket] if per_socket else range(1, min(device_count, len(usable)) + 1)
    for size in sizes:
        sufficient = [
            chosen
            for chosen in islice(combinations(usable, size), _MAX_COMBINATIONS)
            if sum(domain.devices.bit_count() for domain in chosen) >= device_count
            and union(domain.free_units for domain in chosen).bit_count() >= unit_count
        ]
        if sufficient:
            return sufficient
    return []


def _best_linked_devices(
    node_class: NodeClass, domains: tuple[_AffinityDomain, ...], count: int, favour_last: bool
) -> _LinkedDevices:
    """Takes devices evenly from the domains. Greedy: from each first device, it adds the best linked one at a time."""
    groups = [domain.devices for domain in domains]
    quotas = _even_quotas(count, groups[::-1])[::-1] if favour_last else _even_quotas(count, groups)
    if not node_class.has_links or count < 2:
        return _LinkedDevices(sum(map(lowest_bits, groups, quotas)), links=0)
    devices = node_class.hardware.devices

    def links_between(position: int, others: int) -> int:
        links = devices[position].links
        return sum(links[devices[other].index] for other in set_bits(others) if devices[other].index < len(links))

    def grow_from(first: int) -> _LinkedDevices:
        chosen = 1 << first
        links = 0
        for _ in range(count - 1):
            pairs = zip(groups, quotas, strict=True)
            below_quota = sum(group for group, quota in pairs if (group & chosen).bit_count() < quota)
            best = max(set_bits(below_quota & ~chosen), key=lambda position: links_between(position, chosen))
            links += links_between(best, chosen)
            chosen |= 1 << best
        return _LinkedDevices(chosen, links)

    return max(map(grow_from, set_bits(groups[0])), key=lambda choice: choice.links)
