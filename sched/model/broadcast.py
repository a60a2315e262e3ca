"""The messages that start a broadcast of files, for sbcast and srun --bcast, and the names of those files.

The controller only says who may write where. The files go straight from the command to a receiver on each node.
"""

from batchyard.conf.records import Record
from batchyard.sched.model.job import Identity
from batchyard.sched.model.messages import Rpc
from batchyard.sched.model.step import StepKey, step_label


class StartBroadcast(Rpc, frozen=True, tag="StartBroadcast"):
    """Have each node start a receiver, which connects to the command. -> Done."""

    job: int | None  # None is for --no-allocation, which takes any nodes
    nodes: tuple[str, ...]
    address: bytes  # the command's SrunAddress, encoded


class ReceiveBroadcast(Record, frozen=True, tag="ReceiveBroadcast"):
    """Start a receiver. It is for the daemon, and not for a step."""

    user: Identity  # who writes the files
    sender_uid: int  # the receiver takes files from no other user
    address: bytes


def executable_path(bcast_path: bytes, step: StepKey, node: str) -> bytes:
    """Where srun --bcast puts the executable. A `bcast_path` that ends in a slash is a directory."""
    if not bcast_path.endswith(b"/"):
        return bcast_path
    return bcast_path + f"slurm_bcast_{step.job}.{step_label(step.step)}_{node}".encode()


def libraries_directory(executable: bytes) -> bytes:
    return executable + b"_libs"
