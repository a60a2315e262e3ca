"""sbatch --batch, which names the features of the node that is to run the job's script."""

from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.resources import Placement
from batchyard.sched.state.cluster import ClusterState

_BAD_BATCH_FEATURES = "Job --batch option is invalid or not a subset of --constraint"


def check_batch_features(spec: JobSpec) -> None:
    """The job must ask for each of those features, or none of its nodes might have it."""
    if not spec.batch_features:
        return
    try:
        wanted = parse_constraint(spec.batch_features).names
    except ValueError as error:
        raise Refused(_BAD_BATCH_FEATURES, str(error)) from None
    if missing := wanted - parse_constraint(spec.request.constraint).names:
        raise Refused(_BAD_BATCH_FEATURES, f"--constraint does not name {min(missing)}")


def choose_batch_host(cluster: ClusterState, spec: JobSpec, placement: Placement) -> str:
    """The first of the job's nodes that has the features. The empty name leaves the script on the first node."""
    if not spec.batch_features:
        return ""
    constraint = parse_constraint(spec.batch_features)
    nodes = (cluster.node_table.nodes[allocated.node] for allocated in placement)
    return next((node.name for node in nodes if constraint.matches(node.conf.hardware.features)), "")
