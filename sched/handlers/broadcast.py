"""The RPC that lets sbcast or srun --bcast write files on nodes."""

from batchyard.sched.lifecycle.lookup import find_job
from batchyard.sched.model.broadcast import ReceiveBroadcast, StartBroadcast
from batchyard.sched.model.events import RpcReceived, SendToNode
from batchyard.sched.model.job import Identity, JobRef, JobState
from batchyard.sched.model.replies import (
    ACCESS_DENIED,
    ALREADY_DONE,
    BAD_ARGUMENT,
    BAD_NODE,
    JOB_PENDING,
    Done,
    Refused,
)
from batchyard.sched.state.cluster import ClusterState

_MAX_ADDRESS_BYTES = 1024


def start_broadcast(cluster: ClusterState, event: RpcReceived, rpc: StartBroadcast) -> Done:
    if len(rpc.address) > _MAX_ADDRESS_BYTES:
        raise Refused(BAD_ARGUMENT, "that is not the address of a command")
    nodes = list(dict.fromkeys(rpc.nodes))
    user = _writing_user(cluster, event.caller, rpc.job, nodes)
    for name in nodes:
        node = cluster.node_table.nodes.get(name)
        if not node:
            raise Refused(BAD_NODE, f"there is no node {name}")
        if not node.responding:
            raise Refused(f"REQUEST_FILE_BCAST({name}): the node is not responding")
    command = ReceiveBroadcast(user, event.caller.uid, rpc.address)
    cluster.effects.extend(SendToNode(name, command) for name in nodes)
    return Done()


def _writing_user(cluster: ClusterState, caller: Identity, job_id: int | None, nodes: list[str]) -> Identity:
    """Whose files they will be. Raises Refused unless the caller may write as that user on those nodes."""
    if job_id is None:
        if caller.uid not in cluster.auth.superusers:
            raise Refused(ACCESS_DENIED, "only root and SlurmUser may use --no-allocation")
        return caller
    job = find_job(cluster, JobRef(job_id))
    cluster.auth.require_owner(caller, job)
    if not job.active:
        raise Refused(JOB_PENDING if job.state is JobState.PENDING else ALREADY_DONE)
    held = {name for component in cluster.components_of(job) if component.active for name in component.nodes}
    if outside := set(nodes) - held:
        raise Refused(BAD_NODE, f"{min(outside)} is not among the nodes of job {job.id}")
    return job.owner
