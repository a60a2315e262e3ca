"""The base classes of the tagged records that cross the wire or reach the store.

Each subclass states its tag, so that renaming a class changes no format. A field that is renamed keeps its encoded name
with `field(name=...)`. testsuite/unit/formats/ holds both to what was released.
"""

from batchyard.conf.records import Record


class Rpc(Record, frozen=True, tag=True):
    """A request from a command. The docstring of each names its answers, and any may get a Refusal."""


class Query(Rpc, frozen=True, tag="Query"):
    """An RPC that changes nothing, and is answered at once."""


class Answer(Record, frozen=True, tag=True):
    """What the controller sends back for an RPC."""


class StoredEntry(Record, frozen=True, tag=True):
    """A record in the store that is not a job, a step or a node, such as an association or a reservation."""

    @property
    def key(self) -> str:
        """Unique among those of its class."""
        raise NotImplementedError
