"""Nodes as they are shown: their resources, and the groups that sinfo makes of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from batchyard.client.views.context import ViewContext, user_name
from batchyard.client.views.node_states import accepts_jobs, is_busy
from batchyard.client.views.resources import format_gres_detail, gres_name, nonzero_tres, unbilled_tres
from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.records import Amount, Gres, Hardware, Labels, PartitionConf
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.labels import ACCELERATOR
from batchyard.sched.model.node import NodeInfo, power_setting
from batchyard.sched.model.resources import GresAllocation, device_capacity
from batchyard.sched.model.tres import TresCounts, sum_tres, to_accounting_tres, weighted_billing


class NodeView(Struct, gc=False):
    """A node, with the values that text and JSON both derive from its record."""

    node: NodeInfo
    context: ViewContext

    @property
    def is_registered(self) -> bool:
        """Whether its slurmd has reported. Until then, what it would report is unknown."""
        return bool(self.node.facts.start_time)

    @property
    def active_features(self) -> tuple[str, ...]:
        return self.node.conf.active_features(self.node.status.active_features)

    @property
    def labels(self) -> Labels:
        """Its configured labels, after the accelerator label that its devices give it unless one is configured."""
        accelerators = [device for device in self.node.conf.hardware.devices if device.name in DEVICE_NAMES]
        kinds = dict.fromkeys(device.type or device.model or device.name for device in accelerators)
        labels = {ACCELERATOR: "|".join(kinds)} if kinds else {}
        labels.update(self.node.conf.labels)
        return tuple(labels.items())

    @property
    def reason_user(self) -> str:
        """Who set its reason, if it has one."""
        status = self.node.status
        return user_name(status.reason_uid) if status.reason else ""

    @property
    def configured_tres(self) -> TresCounts:
        counts = _configured_tres([self.node], node_count=0)  # Slurm gives a node no `node` TRES
        return _with_billing(counts, self._partitions, self.context)

    @property
    def suspend_time(self) -> float:
        return power_setting("suspend_time", self.node.conf, self._partitions, self.context.configuration.settings)

    @property
    def _partitions(self) -> list[PartitionConf]:
        known = self.context.partitions
        return [known[name] for name in self.node.partitions if name in known]

    @property
    def used_tres(self) -> TresCounts:
        node = self.node
        return unbilled_tres(sum_tres(node.used_cpus, node.used_memory, 0, node.used_gres))

    @property
    def used_gres(self) -> str:
        """Every kind of GRES that the node has, in use or not: `gpu:a100:1(IDX:0),nic:0`."""
        hardware = self.node.conf.hardware
        in_use = {gres_name(item): item for item in self.node.used_gres}
        configured = {gres_name(gres): gres for gres in _configured_gres(hardware)}
        device_names = {device.name for device in hardware.devices}
        texts = []
        for name, gres in configured.items():
            if gres.name in SHARED_GRES:
                texts.append(format_gres_detail([self._shares_in_use(gres)]))
            elif name in in_use:
                texts.append(format_gres_detail([in_use[name]]))
            elif gres.name in device_names:
                texts.append(f"{name}:0(IDX:N/A)")
            else:
                texts.append(f"{name}:0")
        return ",".join(texts)

    def _shares_in_use(self, gres: Gres) -> GresAllocation:
        """The shards or MPS shares in use, on each GPU that has any to give."""
        used: dict[int, Amount] = {}
        for item in self.node.used_gres:
            if item.name == gres.name:
                used |= {index: amount for index, amount, _ in item.fractions if amount}
        fractions = []
        for device in self.node.conf.hardware.devices:
            if capacity := device_capacity(device, gres.name):
                fractions.append((device.index, used.get(device.index, 0), capacity))
        return GresAllocation(gres.name, gres.type, sum(used.values()), fractions=tuple(fractions))


def _configured_gres(hardware: Hardware) -> list[Gres]:
    devices = [Gres(device.name, device.type) for device in hardware.devices]
    counters = [Gres(counter.name, counter.type, counter.count) for counter in hardware.counters]
    return devices + counters


def _configured_tres(nodes: Sequence[NodeInfo], node_count: int) -> TresCounts:
    cpus = sum(node.conf.hardware.cpus for node in nodes)
    memory = sum(node.conf.hardware.memory for node in nodes)
    gres = [item for node in nodes for item in _configured_gres(node.conf.hardware)]
    return nonzero_tres(sum_tres(cpus, memory, node_count, gres))


def partition_tres(partition: PartitionConf, context: ViewContext) -> TresCounts:
    members = [node for node in context.node_listing.nodes if partition.name in node.partitions]
    return _with_billing(_configured_tres(members, len(members)), [partition], context)


def _with_billing(counts: TresCounts, partitions: Iterable[PartitionConf], context: ViewContext) -> TresCounts:
    """With the highest billing that the TRESBillingWeights of any of the partitions give."""
    unbilled = to_accounting_tres(unbilled_tres(counts))
    billings = [
        weighted_billing(unbilled, partition.billing_weights, context.configuration.settings.priority_flags)
        for partition in partitions
        if partition.billing_weights
    ]
    return nonzero_tres(counts | {"billing": int(max(billings))}) if billings else counts


class StateCounts(NamedTuple):
    """How many nodes or CPUs are in each state, which sinfo shows as A/I/O/T."""

    allocated: int
    idle: int
    other: int
    total: int


class NodeGroup(Struct):
    """One line of sinfo: the nodes of a partition that look alike in the fields that are shown."""

    partition: PartitionConf
    members: list[NodeView]  # sorted by name

    @property
    def node_counts(self) -> StateCounts:
        allocated = 0
        idle = 0
        for view in self.members:
            if is_busy(view.node):
                allocated += 1
            elif accepts_jobs(view.node):
                idle += 1
        total = len(self.members)
        return StateCounts(allocated, idle, total - allocated - idle, total)

    @property
    def cpu_counts(self) -> StateCounts:
        nodes = [view.node for view in self.members]
        allocated = sum(node.used_cpus for node in nodes)
        idle = sum(node.conf.hardware.cpus - node.used_cpus for node in nodes if accepts_jobs(node))
        total = sum(node.conf.hardware.cpus for node in nodes)
        return StateCounts(allocated, idle, total - allocated - idle, total)
