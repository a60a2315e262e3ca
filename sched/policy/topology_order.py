"""The order in which a step takes its job's nodes, and gives them its ranks. It follows the partition's topology.

Under a tree or blocks, the nodes of one leaf switch or base block come together, so neighbouring ranks are near each
other whatever the nodes' names. A flat topology of topology.yaml has its dynamic nodes last, in the order of their
creation, unless it has alpha_step_rank. Otherwise the order is that of the names. Lists of nodes are always by name.
"""

from batchyard.sched.allocator.distribution import assign_ranks
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import StepSpec
from batchyard.sched.state.cluster import ClusterState


def in_step_order(cluster: ClusterState, job: Job, nodes: list[NodeResources]) -> list[NodeResources]:
    """Each step of the job begins one leaf further on, so that steps of a few nodes do not all crowd the first."""
    positions = _positions(cluster, job, [node.name for node in nodes])
    if not positions:
        return nodes
    first = 0.0
    if cluster.node_table.topology_of(job.partition).steers_placement:
        leaves = sorted(set(positions.values()))
        first = leaves[job.next_step_id % len(leaves)]
    return sorted(nodes, key=lambda node: (positions[node.name] < first, positions[node.name]))


def ranks_in_topology_order(
    cluster: ClusterState, job: Job, spec: StepSpec, placement: Placement
) -> tuple[tuple[int, ...], ...]:
    """For each node of the placement, the ranks of its tasks. As in Slurm, only the block distribution is reordered."""
    positions = _positions(cluster, job, [allocated.node for allocated in placement])
    if not positions or spec.distribution not in ("", "block"):
        return assign_ranks(spec, placement)
    reordered = tuple(sorted(placement, key=lambda allocated: positions[allocated.node]))
    ranks = dict(zip((allocated.node for allocated in reordered), assign_ranks(spec, reordered), strict=True))
    return tuple(ranks[allocated.node] for allocated in placement)


def _positions(cluster: ClusterState, job: Job, names: list[str]) -> dict[str, float]:
    """What to sort the nodes by. It is empty where they stay in the order of their names."""
    node_table = cluster.node_table
    topology = node_table.topology_of(job.partition)
    if topology.steers_placement:
        if "cr_no_dist_topo_block" in cluster.settings.select_parameters:
            return {}
        return {name: topology.leaf_of_node.get(name, len(topology.leaves)) for name in names}
    if topology.conf.alpha_step_rank:
        return {}
    return {name: node_table.nodes[name].status.creation_time for name in names}
