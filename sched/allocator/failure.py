"""A misfit in plain words, with its numbers."""

from batchyard.conf.records import Amount, Record
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.sizes import format_amount, format_memory
from batchyard.sched.allocator.node_resources import GresKind
from batchyard.sched.model.resolved_request import ResolvedRequest

CPUS, MEMORY, TASKS, NODES, FEATURES = "CPUs", "MiB of memory", "tasks", "nodes", "features"
NEAR_CPUS, QUOTA = "CPUs near its GPUs", "nodes with the features that it counts"


class Shortage(Record, frozen=True):
    what: str  # one of the above, another property of a node, or a generic resource such as "gpu:a100"
    need: Amount = 0
    have: Amount = 0
    gres: bool = False


def gres_shortage(kind: GresKind, need: Amount, have: Amount) -> Shortage:
    return Shortage(":".join(filter(None, kind)), need, have, gres=True)


class FitFailure(Record, frozen=True):
    """Why a demand does not fit."""

    shortage: Shortage
    nodes: int = 0  # how many together fall short; 0 if the shortage is that of the best single node
    node: str = ""  # a node that was asked for by name and falls short
    ruled_out: dict[str, int] = {}  # how many nodes each kind of shortage ruled out


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def describe_failure(demand: ResolvedRequest, misfit: FitFailure, where: str, busy: bool = False) -> str:
    """`where` names what was offered, such as "partition main"; `busy` is for what is free there, and not all of it."""
    short, request = misfit.shortage, demand.request
    need, have, what = format_amount(short.need), format_amount(short.have), short.what
    free, now = (" free", " now") if busy else ("", "")
    if short.gres and request.gpu_memory:
        what += f" with {format_memory(request.gpu_memory)} of memory"
    if what == FEATURES:
        return f"{misfit.node or f'every node of {where}'} lacks the features {request.constraint}"
    if what == QUOTA:
        return f"{request.constraint} needs {need} nodes of one kind, but {where} has {have} that it could use{now}"
    if what == NODES:
        causes = ", ".join(f"{count} short of {what}" for what, count in misfit.ruled_out.items())
        needed = counted(int(short.need), "node") + " in a row" * request.contiguous
        return f"it needs {needed}, but {where} has {have} that it could use{now}" + (f" ({causes})" if causes else "")
    if short.what in SHARED_GRES and not demand.rules.spanning_shards:
        what += " of one GPU"
    if misfit.node:
        return f"it needs {need} {what} on {misfit.node}, but {where} has {have}{free} there"
    if not misfit.nodes:
        most = f"more than {have}" if short.have else "any"
        return f"it needs {need} {what} on one node, but no node of {where} has {most}{free}"
    each = f" of {request.cpus_per_task} CPUs" if what == TASKS and request.cpus_per_task > 1 else ""
    return f"it needs {need} {what}{each}, but {where} has room for {have} on {counted(misfit.nodes, 'node')}{now}"
