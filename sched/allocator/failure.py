"""Why a request does not fit: as a record with its numbers, and in plain words."""

from batchyard.conf.records import Amount, Record
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.sizes import format_amount, format_memory
from batchyard.sched.model.resolved_request import GresKind, ResolvedRequest

# What can be short. Each is also the noun that a message uses.
CPUS = "CPUs"
MEMORY = "MiB of memory"
TMP_DISK = "MiB of temporary disk"
SOCKETS = "sockets"
CORES_PER_SOCKET = "cores per socket"
THREADS_PER_CORE = "threads per core"
TASKS = "tasks"
NODES = "nodes"
FEATURES = "features"
CPUS_NEAR_GPUS = "CPUs near its GPUs"
FEATURE_COUNT = "nodes with the features that it counts"

CPU_LAYOUT = (SOCKETS, CORES_PER_SOCKET, THREADS_PER_CORE)


class Shortage(Record, frozen=True):
    what: str  # one of the above, or a GRES such as "gpu:a100"
    need: Amount = 0
    have: Amount = 0
    gres: bool = False  # `what` is a GRES


def gres_shortage(kind: GresKind, need: Amount, have: Amount) -> Shortage:
    return Shortage(":".join(filter(None, kind)), need, have, gres=True)


class FitFailure(Record, frozen=True):
    shortage: Shortage
    nodes: int = 0  # how many nodes together fall short; 0 if the shortage is that of the best single node
    node: str = ""  # a node that was asked for by name and falls short
    ruled_out: dict[str, int] = {}  # how many nodes each kind of shortage ruled out


def counted(count: int, noun: str) -> str:
    """Such as "1 node" or "2 nodes"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def describe_failure(resolved: ResolvedRequest, failure: FitFailure, where: str, busy: bool = False) -> str:
    """`where` names what was offered, such as "partition main". `busy` says that only its free resources were."""
    request = resolved.request
    shortage = failure.shortage
    need = format_amount(shortage.need)
    have = format_amount(shortage.have)
    free = " free" if busy else ""
    now = " now" if busy else ""

    if shortage.what == FEATURES:
        return f"{failure.node or f'every node of {where}'} lacks the features {request.constraint}"
    if shortage.what == FEATURE_COUNT:
        return f"{request.constraint} needs {need} nodes of one kind, but {where} has {have} that it could use{now}"
    if shortage.what == NODES:
        in_a_row = " in a row" if request.contiguous else ""
        text = (
            f"it needs {counted(int(shortage.need), 'node')}{in_a_row}, but {where} has {have} that it could use{now}"
        )
        causes = ", ".join(f"{count} short of {what}" for what, count in failure.ruled_out.items())
        return f"{text} ({causes})" if causes else text

    what = shortage.what
    if shortage.gres and request.gpu_memory:
        what += f" with {format_memory(request.gpu_memory)} of memory"
    if shortage.what in SHARED_GRES and not resolved.rules.spanning_shards:
        what += " of one GPU"
    if failure.node:
        return f"it needs {need} {what} on {failure.node}, but {where} has {have}{free} there"
    if not failure.nodes:
        best = f"more than {have}" if shortage.have else "any"
        return f"it needs {need} {what} on one node, but no node of {where} has {best}{free}"
    if what == TASKS and request.cpus_per_task > 1:
        what += f" of {request.cpus_per_task} CPUs"
    return f"it needs {need} {what}, but {where} has room for {have} on {counted(failure.nodes, 'node')}{now}"
