"""The payload of a batch job or a step: the parts of its submission that the core stores, and never reads."""

from typing import NamedTuple


class Payload(NamedTuple):
    """The blobs, in the order in which they are sent and stored. The core has their digests, in the same order."""

    program: bytes = b""  # an encoded Program
    environment: bytes = b""  # packed variables
    script: bytes = b""  # only a batch job has one
    notify: bytes = b""  # the encoded NotifyTargets of a job that has --notify

    @classmethod
    def of(cls, blobs: tuple[bytes, ...]) -> "Payload":
        """A client may have sent more blobs than these, or fewer."""
        return cls(*blobs[: len(cls._fields)])

    @property
    def blobs(self) -> tuple[bytes, ...]:
        """What is sent. Most jobs have no URLs, and so need no row in the store for them."""
        return tuple(self) if self.notify else (self.program, self.environment, self.script)


def split_by_component(blobs: tuple[bytes, ...], count: int) -> list[tuple[bytes, ...]]:
    """The payload of each component of a step. All have equally many blobs."""
    size = len(blobs) // count
    return [blobs[offset * size : (offset + 1) * size] for offset in range(count)]


def kept_in_history(digests: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """What a rerun needs after the job has been purged. The environment and the URLs are secret, and so go."""
    payload = Payload.of(digests)
    return (payload.program, payload.script) if payload.script else ()


def for_launch(digests: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """What a node needs to run a job's script."""
    return digests[: Payload._fields.index("notify")]
