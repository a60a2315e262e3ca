"""What the records of one listing share. The controller is asked only for what gets used."""

import grp
import os
import pwd
import time
from functools import cache, cached_property

from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.units import SizeFormat
from batchyard.conf.records import PartitionConf
from batchyard.sched.model.calls import ListNodes, ReadConfig
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.replies import ACCESS_DENIED, ConfigReply, ExpectedStart, NodesReply, Refused


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@cache
def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


class ViewContext:
    def __init__(self, values: OptionValues, cluster: RpcClient | None = None) -> None:
        self.values, self.cluster, self.now = values, cluster or RpcClient(), time.time()
        self.units = SizeFormat(not values.get("noconvert"), values.get("units", "").upper())
        self.forecasts: dict[int, ExpectedStart] = {}
        if other := [name for name in values.get("clusters", ()) if name.lower() not in ("all", self.name.lower())]:
            raise Failure(f"No cluster '{other[0]}' known by database: the only one is {self.name}")

    @cached_property
    def configuration(self) -> ConfigReply:
        return self.cluster.call(ReadConfig(), ConfigReply)

    @cached_property
    def inventory(self) -> NodesReply:
        return self.cluster.call(ListNodes(), NodesReply)

    @property
    def name(self) -> str:
        return self.configuration.settings.cluster_name

    @cached_property
    def nodes(self) -> dict[str, NodeInfo]:
        """None where PrivateData hides them."""
        try:
            return {node.conf.name: node for node in self.inventory.nodes}
        except Refused as refused:
            if refused.message != ACCESS_DENIED:
                raise
            return {}

    @cached_property
    def partitions(self) -> dict[str, PartitionConf]:
        return {partition.name: partition for partition in self.inventory.partitions}

    @cached_property
    def rules(self) -> dict[str, PartitionConf]:
        """The partitions without their nodes, which costs little."""
        return {each.name: each for each in self.cluster.call(ListNodes(partitions_only=True), NodesReply).partitions}

    @cached_property
    def hidden(self) -> set[str]:
        """The partitions that this user sees only by asking for them."""
        if os.getuid() == 0 or (self.values.get("all") and not self.values.get("hide")):
            return set()
        partitions = self.rules.values()
        closed = {partition.name for partition in partitions if partition.allow_groups}
        groups = set(map(group_name, (os.getgid(), *os.getgroups()))) if closed else set()
        return {
            partition.name
            for partition in partitions
            if partition.hidden or (partition.name in closed and groups.isdisjoint(partition.allow_groups))
        }

    def visible(self, job: Job) -> bool:
        return not self.hidden or not self.hidden.issuperset([job.partition] if job.partition else job.spec.partitions)
