"""The RPC that lists the topologies, and a node's place in the default one."""

from batchyard.conf.records import Record, TopologyConf
from batchyard.sched.model.messages import Answer, Query

BAD_TOPOLOGY = "Requested topology configuration is not available"


class ListTopologies(Query, frozen=True, tag="ListTopologies"):
    """List the topologies, with every node where it is now. -> TopologyList."""


class TopologyList(Answer, frozen=True, tag="Topologies"):
    topologies: tuple[TopologyConf, ...]


class TopologyAddress(Record, frozen=True):
    """The switches above a node, from the top down, or its block."""

    kind: str = ""  # switch or block
    units: tuple[str, ...] = ()

    def variables(self, node: str) -> dict[str, str]:
        return {
            "SLURM_TOPOLOGY_ADDR": ".".join((*self.units, node)),
            "SLURM_TOPOLOGY_ADDR_PATTERN": f"{self.kind}." * len(self.units) + "node",
        }
