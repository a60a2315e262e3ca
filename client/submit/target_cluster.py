"""The checks on the cluster that is to take a job, which come before the job is sent."""

from collections.abc import Sequence

from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.local_rpc import Unreachable, is_slurmd_listening
from batchyard.sched.model import calls
from batchyard.sched.model.replies import ConfigReply, Done


def is_controller_running(conf: str) -> bool:
    try:
        RpcClient(conf, retry_seconds=0).call(calls.Ping(), Done)
    except Unreachable:
        return False
    return True


def is_personal_cluster_running(conf: str) -> bool:
    """Both daemons must be: a controller without its node would take a job, and never run it."""
    return is_controller_running(conf) and is_slurmd_listening(conf)


def beside_slurm_failure(slurm_conf: str) -> Failure:
    """On a cluster's login host, a job that is meant for the cluster must not run on the spot, outside all limits."""
    return Failure(
        f"this host has {slurm_conf}, so no personal cluster starts by itself:"
        f" set SLURM_CONF={slurm_conf} to use that cluster, or run `batchyard up` to start your own"
    )


def check_cluster_name(client: RpcClient, names: Sequence[str]) -> None:
    """If --clusters gives names, they must include this cluster's."""
    if not names or "all" in names:
        return
    cluster_name = client.call(calls.ReadConfig(), ConfigReply).settings.cluster_name
    if cluster_name not in map(str.lower, names):
        raise Failure(f"--clusters: this is the cluster {cluster_name}, and there is no federation")
