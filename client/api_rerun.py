"""The Python API's rerun: reads its keywords as those of a Batch, so that they mean what they do there."""

import os
from collections.abc import Sequence

from batchyard.client.api_records import Batch
from batchyard.client.api_submit import sbatch_arguments, start_personal_cluster
from batchyard.client.errors import Failure
from batchyard.client.options import Warn
from batchyard.client.process_context import process_context
from batchyard.client.rerun import RerunResult, rerun
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit.batch import SBATCH_OPTIONS
from batchyard.client.submit.target_cluster import is_personal_cluster_running
from batchyard.sched.model.job import JobRef


def rerun_jobs(
    client: RpcClient, conf: str | None, refs: Sequence[JobRef], failed_only: bool, changes: Batch, warn: Warn
) -> RerunResult:
    """With no conf, the cluster is the personal one, which is started if it is stopped."""
    if not refs:
        return RerunResult([], [], [])
    context = process_context(["batchyard", "rerun"], warn, os.getpid())
    options, stray_words = SBATCH_OPTIONS.scan(sbatch_arguments(changes).options, context)
    if stray_words or "help" in options:
        raise Failure(f"{stray_words[0] if stray_words else '--help'!r} is not one of a rerun's options")
    if "quiet" in options:
        context = context.without_warnings()
    if not conf and os.path.exists(client.conf) and not is_personal_cluster_running(client.conf):
        start_personal_cluster(client.conf, dict(context.environ))
    return rerun(client, refs, context, failed_only, options)
