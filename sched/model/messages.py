"""The base classes of the tagged records that cross the wire or reach the store.

Each subclass states its tag, so that renaming a class changes no format. A field that is renamed keeps its encoded name
with `field(name=...)`. testsuite/unit/formats/ holds both to what was released.
"""

from batchyard.conf.records import Record


class Rpc(Record, frozen=True, tag=True):
    """Its docstring names the replies; any call may get a Refusal."""


class Query(Rpc, frozen=True, tag="Query"):
    """A call that changes nothing, and is answered at once."""


class Answer(Record, frozen=True, tag=True):
    pass


class StoredEntry(Record, frozen=True, tag=True):
    """Something that a policy keeps in the store."""

    @property
    def key(self) -> str:
        """Unique among those of its class."""
        raise NotImplementedError
