"""A misfit in plain words, with its numbers."""

from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.sizes import format_amount, format_memory
from batchyard.sched.allocator.demand import Demand
from batchyard.sched.allocator.fit import Misfit
from batchyard.sched.allocator.price import FEATURES, NODES, QUOTA, TASKS


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def explain(demand: Demand, misfit: Misfit, where: str, busy: bool = False) -> str:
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
