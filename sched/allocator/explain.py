"""A misfit in plain words, with its numbers."""

from batchyard.sched.allocator.demand import Demand
from batchyard.sched.allocator.fit import Misfit
from batchyard.sched.allocator.price import FEATURES, NODES, TASKS


def _nodes(count: int) -> str:
    return f"{count} node" + "s" * (count != 1)


def explain(demand: Demand, misfit: Misfit, where: str) -> str:
    """`where` names what was offered, such as "partition main"."""
    short, request = misfit.shortage, demand.request
    if short.what == FEATURES:
        return f"{misfit.node or f'every node of {where}'} lacks the features {request.constraint}"
    if short.what == NODES:
        causes = ", ".join(f"{count} short of {what}" for what, count in misfit.ruled_out.items())
        needed = _nodes(short.need) + " in a row" * request.contiguous
        return f"it needs {needed}, but {where} has {short.have} that it could use" + (f" ({causes})" if causes else "")
    if misfit.node:
        return f"it needs {short.need} {short.what} on {misfit.node}, but {where} has {short.have} there"
    if not misfit.nodes:
        return f"it needs {short.need} {short.what} on one node, but no node of {where} has more than {short.have}"
    each = f" of {request.cpus_per_task} CPUs" if short.what == TASKS and request.cpus_per_task > 1 else ""
    offered = f"{where} has room for {short.have} on {_nodes(misfit.nodes)}"
    return f"it needs {short.need} {short.what}{each}, but {offered}"
