"""The messages between sbcast or srun --bcast and the receiver on each node.

The receiver speaks first. After that it answers each message, and the next is sent only when every node has answered.
"""

from batchyard.conf.records import Record

MAX_BLOCK_SIZE = 8 << 20  # bytes


class BroadcastMessage(Record, frozen=True, tag=True, array_like=True):
    pass


class ReceiverHello(BroadcastMessage, frozen=True, tag="Hello"):
    token: bytes  # proves that the controller has sent it
    node: str


class FileTimes(Record, frozen=True):
    accessed_ns: int
    modified_ns: int


class BeginFile(BroadcastMessage, frozen=True, tag="Begin"):
    path: bytes
    mode: int
    force: bool  # it may replace a file
    times: FileTimes | None
    makes_directory: bool  # its directory is made if it is missing


class FileBlock(BroadcastMessage, frozen=True, tag="Block"):
    data: bytes
    is_compressed: bool


class EndFile(BroadcastMessage, frozen=True, tag="End"):
    pass


class WriteDone(BroadcastMessage, frozen=True, tag="Written"):
    pass


class WriteFailed(BroadcastMessage, frozen=True, tag="Failed"):
    errno: int
    text: str


FromReceiver = ReceiverHello | WriteDone | WriteFailed
ToReceiver = BeginFile | FileBlock | EndFile
