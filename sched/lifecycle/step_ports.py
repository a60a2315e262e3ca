"""Reserves ports for steps, from the range of MpiParams=ports.

A step has the same ports on all its nodes. They are in its record and nowhere else, so what is free follows from the
steps that each node runs.

Invariant: no two steps on a node have a port in common, whichever jobs they belong to.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from batchyard.sched.model.replies import Refused
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import Step, StepSpec
from batchyard.sched.state.cluster import ClusterState

_TOO_MANY_PORTS = "Requires more ports than can be reserved"


def required_count(cluster: ClusterState, spec: StepSpec, placement: Placement) -> int:
    """By default, one for each task of the fullest node and one more. Raise Refused if there can never be so many."""
    port_range = cluster.settings.mpi_ports
    if not port_range:
        if spec.port_count:
            raise Refused(_TOO_MANY_PORTS, "slurm.conf has no MpiParams=ports")
        return 0
    count = max(allocated.tasks for allocated in placement) + 1 if spec.port_count is None else spec.port_count
    first, last = port_range
    if count > last - first + 1:
        raise Refused(_TOO_MANY_PORTS, f"the step needs {count}, and MpiParams=ports={first}-{last}")
    return count


def reserve(cluster: ClusterState, step: Step, starting_with: Iterable[Step] = ()) -> bool:
    """Put ports into a new record, and return whether enough were free. `starting_with` are its earlier components."""
    count = required_count(cluster, step.spec, step.placement)
    if not count or not cluster.settings.mpi_ports:
        return True
    taken = {port for other in (*starting_with, *_steps_on_nodes(cluster, step)) for port in other.ports}
    first, last = cluster.settings.mpi_ports
    free = (port for port in range(first, last + 1) if port not in taken)
    step.ports = tuple(islice(free, count))
    return len(step.ports) == count


def _steps_on_nodes(cluster: ClusterState, step: Step) -> Iterator[Step]:
    keys = {key for name in step.nodes for key in cluster.node_table.nodes[name].steps}
    return (cluster.allocations[key.job].steps[key.step] for key in keys)


def on_release(cluster: ClusterState, step: Step) -> None:
    """The step has finished, and a step of any job on its nodes may be waiting for its ports."""
    nodes = cluster.node_table.nodes
    for job_id in sorted({job_id for name in step.nodes if name in nodes for job_id in nodes[name].job_uids}):
        cluster.allocations[job_id].retry_pending_steps = True
        cluster.recheck(job_id)
