"""What a job's topology options come to: --switches, --exclusive=topo, and the functions in its lists of nodes.

The choice of switches and of blocks is in allocator/switches.py and allocator/blocks.py.
"""

from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.conf.values.integers import integer_parameter
from batchyard.conf.values.topology import expand_hostlist_functions
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.replies import NOT_AVAILABLE, Refused
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.topology import BAD_TOPOLOGY
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass

_DEFAULT_MAX_SWITCH_WAIT = 300  # seconds


class SwitchesInForce(NamedTuple):
    request: ResourceRequest  # to queue the job with
    until: float | None  # when the job stops holding out, if it still does


def switch_wait(cluster: ClusterState, spec: JobSpec) -> int:
    """The seconds that the job asks to wait, within max_switch_wait."""
    max_wait = integer_parameter(cluster.settings.scheduler_parameters, "max_switch_wait", _DEFAULT_MAX_SWITCH_WAIT)
    return max_wait if spec.switch_wait is None else min(spec.switch_wait, max_wait)


def with_switches_in_force(cluster: ClusterState, job: Job, request: ResourceRequest) -> SwitchesInForce:
    """The request loses its --switches when the wait is over, and where there is no tree."""
    if not request.switches:
        return SwitchesInForce(request, None)
    until = (job.eligible_time or cluster.now) + switch_wait(cluster, job.spec)
    has_tree = any(cluster.node_table.topology_of(name).tree for name in job.spec.partitions)
    if has_tree and cluster.now < until:
        return SwitchesInForce(request, until)
    return SwitchesInForce(replace(request, switches=0), None)


def is_exclusive_topo(partition: PartitionConf | None, request: ResourceRequest) -> bool:
    """Whether the job shares its leaf switches or base blocks with no other job. In a flat topology, its nodes."""
    return request.exclusive == "TOPO" or bool(partition and partition.exclusive == "TOPO")


def with_hostlist_functions_expanded(cluster: ClusterState, request: ResourceRequest) -> ResourceRequest:
    """Replaces `block{b1}` and the like in --nodelist and --exclude by the nodes that they stand for now."""
    if not (request.nodelist or request.exclude):
        return request
    topologies = cluster.node_table.topology_confs
    nodelist = tuple(expand_hostlist_functions(topologies, request.nodelist))
    return replace(request, nodelist=nodelist, exclude=tuple(expand_hostlist_functions(topologies, request.exclude)))


def no_fit_refusal(sched_class: SchedClass, where: str) -> Refused:
    """For a job that would fit the idle nodes of `where` if it could have any of them."""
    if sched_class.topology.tree:
        return Refused(BAD_TOPOLOGY, f"no switch has enough of {where}")
    segment_size = sched_class.resolved.request.segment_size
    nodes = f"its segments of {segment_size} nodes" if segment_size else "its nodes"
    return Refused(NOT_AVAILABLE, f"{nodes} cannot lie within the blocks of {where}")
