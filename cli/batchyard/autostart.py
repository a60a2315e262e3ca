"""What starting the personal cluster adds to starting any other. Nobody administers it, so it must explain itself."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from batchyard.cli.batchyard import daemons, logout, processes
from batchyard.cli.batchyard.cluster_directory import ClusterDirectory
from batchyard.cli.batchyard.processes import ClusterProcesses
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit.target_cluster import beside_slurm_failure
from batchyard.conf.location import boot_link, find_real_slurm_conf, personal_directory
from batchyard.conf.records import Config
from batchyard.sched.model import calls
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import JobErrors

_SETTLE_TIMEOUT = 5  # seconds for the node to report what became of the interrupted jobs
_MAX_REPORTED = 10  # jobs


def refuse_beside_slurm() -> None:
    """On a cluster's login host, a job that is meant for the cluster must not run on the spot, outside all limits."""
    conf = find_real_slurm_conf()
    if (
        conf and not ClusterProcesses(ClusterDirectory(personal_directory())).daemons()
    ):  # one that is half running was asked for
        raise beside_slurm_failure(conf)


def start(config: Config, console: Console) -> bool:
    """Starts whichever daemons are not running, and says whether there were any. Call it under the folder's lock."""
    absent = daemons.missing(config)
    if not absent:
        return daemons.start(config)
    folder = ClusterDirectory(personal_directory())
    _link_to_this_boot()
    placement = logout.placement()
    interrupted: list[Job] = []
    try:
        if absent != [CONTROLLER] and _may_have_lost_jobs(folder, config):
            interrupted = _hold_running_jobs(config, absent, placement.wrapper)
        daemons.start(config, placement.wrapper)
    except Failure:  # a controller without its node would take the next command's job, and never run it
        processes.end([process for name, process in daemons.running(config).items() if name in absent])
        raise
    if placement.warning:
        console.warn(placement.warning)
    if interrupted:
        _report(interrupted, RpcClient(config.path), console)
    return True


def _link_to_this_boot() -> None:
    """So that commands go on finding this folder if the host's name changes."""
    link, name = Path(boot_link()), os.path.basename(personal_directory())
    if link.is_symlink():
        return
    with contextlib.suppress(OSError):  # on a file system without links, the name alone must do
        for earlier in link.parent.glob(".boot-*"):
            if os.readlink(earlier) == name:
                earlier.unlink()
        link.symlink_to(name)


def _may_have_lost_jobs(folder: ClusterDirectory, config: Config) -> bool:
    """While a job is running there is a supervisor."""
    has_run_before = os.path.isdir(config.settings.state_save_location)
    return has_run_before and not ClusterProcesses(folder, daemons.spools(config)).supervisors()


def _hold_running_jobs(config: Config, absent: list[str], wrapper: Sequence[str]) -> list[Job]:
    """Before the node reports them lost. They are then requeued, and a new run would overwrite their output."""
    if CONTROLLER in absent:
        daemons.launch(config, [CONTROLLER], wrapper)
    cluster = RpcClient(config.path)
    jobs = cluster.list_jobs(calls.ListJobs(calls.JobFilter(states=("RUNNING", "SUSPENDED")))).jobs
    if jobs:
        cluster.call(calls.ControlJobs(tuple(map(daemons.reference, jobs)), calls.JobAction.USER_HOLD), JobErrors)
    return jobs


def _report(interrupted: list[Job], cluster: RpcClient, console: Console) -> None:
    listing = calls.ListJobs(calls.JobFilter(jobs=tuple(map(daemons.reference, interrupted))))
    processes.wait_until(lambda: not any(job.holds_nodes for job in cluster.list_jobs(listing).jobs), _SETTLE_TIMEOUT)
    jobs = [job for job in cluster.list_jobs(listing).jobs if job.state is not JobState.COMPLETED]
    for job in jobs[:_MAX_REPORTED]:
        name = str(job.id) if job.task_id is None else f"{job.array_id}_{job.task_id}"
        if job.state is JobState.PENDING:
            fate = f"it is held with its output intact, and `scontrol release {name}` runs it again from the start"
        else:
            fate = f"it is {job.shown_state}"
        console.warn(
            f"job {name} was running when your personal cluster was killed, as by a logout or a reboot; {fate}"
        )
    if len(jobs) > _MAX_REPORTED:
        console.warn(f"so were {len(jobs) - _MAX_REPORTED} more jobs; see `squeue` and `sacct`")
