"""The order in which a node's tasks take its CPUs: the second and third levels of srun's --distribution.

A unit is what a task is bound to: a thread, a core or a socket. The third level orders the units of each socket across
its cores, and the second level then orders those across the sockets. Both choose among the same three methods:

    block     all of one socket (or core), and then all of the next
    cyclic    one task's worth from each in turn, so that a task's units stay together
    fcyclic   one unit from each in turn
"""

from itertools import chain, groupby, zip_longest

from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.sched.model.step import StepSpec

Unit = list[int]  # Slurm's ids of its CPUs


def in_distribution_order(context: NodeContext, spec: StepSpec, units: list[Unit], units_per_task: int) -> list[Unit]:
    """`units` come in ascending order."""
    over_sockets = spec.socket_distribution or "cyclic"
    over_cores = spec.core_distribution or over_sockets
    sockets = [
        _merge(_grouped(socket, context.cpus_per_core), over_cores, units_per_task)
        for socket in _grouped(units, context.cpus_per_socket)
    ]
    return _merge(sockets, over_sockets, units_per_task)


def _grouped(units: list[Unit], cpus_per_group: int) -> list[list[Unit]]:
    """The units of each core, or of each socket."""
    return [list(group) for _, group in groupby(units, key=lambda unit: unit[0] // cpus_per_group)]


def _merge(groups: list[list[Unit]], method: str, units_per_task: int) -> list[Unit]:
    if method == "block":
        return list(chain(*groups))
    size = units_per_task if method == "cyclic" else 1
    pieces_by_group = ([group[start : start + size] for start in range(0, len(group), size)] for group in groups)
    pieces = [piece for turn in zip_longest(*pieces_by_group) for piece in turn if piece]
    pieces.sort(key=lambda piece: len(piece) < size)  # remainders go last, or every later task would straddle two
    return list(chain(*pieces))
