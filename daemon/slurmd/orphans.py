"""Ends the tasks that this node ran from another spool: one that was deleted, or an earlier SlurmdSpoolDir.

The node knows nothing of them, so the controller will requeue their jobs and hand their resources on.
"""

import contextlib
import os

import psutil

from batchyard.daemon.common.process import log
from batchyard.daemon.slurmstepd.context import MARKER, NodeContext

_TIMEOUT = 10  # seconds


def end_orphan_tasks(context: NodeContext, spool_is_new: bool) -> None:
    """A task's supervisor then kills whatever else the step has started."""
    spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    orphans: list[psutil.Process] = []
    jobs: dict[str, str] = {}
    for process in psutil.process_iter(["environ"]):
        environ = process.info["environ"] or {}
        ours = (environ.get("BATCHYARD_CONF"), environ.get("SLURMD_NODENAME")) == (context.conf, context.node)
        if not ours or MARKER not in environ or process.pid in spared:
            continue
        spool = os.path.dirname(environ[MARKER])
        if spool_is_new or os.path.realpath(spool) != os.path.realpath(context.spool):
            orphans.append(process)
            jobs[environ.get("SLURM_JOB_ID", "")] = spool
            with contextlib.suppress(psutil.Error):
                process.kill()
    for job, spool in jobs.items():
        log.warning("killed job %r, since its spool %r was deleted or is no longer SlurmdSpoolDir", job, spool)
    psutil.wait_procs(orphans, timeout=_TIMEOUT)
