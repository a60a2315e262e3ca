"""The slurmctld program."""

import argparse
import gc
import os
import pwd
import time
from collections.abc import Callable

from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Settings
from batchyard.daemon.common import process
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.slurmctld.controller import Controller
from batchyard.daemon.slurmctld.store.protocol import Store, StoreError
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.sched.model.events import PurgeJob, SaveJob, SaveNode, SaveStep, StoreWrite
from batchyard.sched.model.job import JobState
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.step import StepPhase

GC_THRESHOLDS = (2000, 10, 1_000_000)  # a full collection walks every job, so it must be rare


def _become_slurm_user(settings: Settings) -> None:
    """An ordinary user may run a cluster of their own, so the default of root binds nobody."""
    name = settings.slurm_user
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        raise FatalError(f"SlurmUser={name} is not a user of this machine") from None
    if user.pw_uid in (0, os.getuid()):
        return
    if os.getuid() != 0:
        raise FatalError(f"only root or SlurmUser={name} may start this controller")
    if not os.path.isdir(settings.state_save_location):
        os.makedirs(settings.state_save_location)
        os.chown(settings.state_save_location, user.pw_uid, user.pw_gid)
    _create_file_for(user, settings.controller_pid_file, 0o644)
    _create_file_for(user, settings.controller_log_file, 0o600)
    os.initgroups(user.pw_name, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)


def _create_file_for(user: pwd.struct_passwd, path: str, mode: int) -> None:
    """The user may not be able to make it, in a directory such as /var/run."""
    if not path:
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
    os.fchown(fd, user.pw_uid, user.pw_gid)
    os.close(fd)


def _clear_state(store: Store, now: float) -> None:
    """For -c: cancel every unfinished job, and forget the nodes' states. The history and the job ids stay."""
    stored = store.load()
    writes: list[StoreWrite] = []
    for step in stored.steps:
        if step.phase is not StepPhase.FINISHED:
            step.state = JobState.CANCELLED
            step.end_time = now
            step.unfinished_nodes = ()
            writes.append(SaveStep(step))
    unfinished = [job for job in stored.jobs if not job.finished]
    for job in unfinished:
        job.state = JobState.CANCELLED
        job.end_time = now
        job.completing = False
    for job in stored.jobs:
        writes += [SaveJob(job), PurgeJob(job.id)]
    writes += [SaveNode(name, NodeStatus()) for name in stored.nodes]
    store.commit(writes, {})
    for job in unfinished:
        log.warning("JobId=%d is cancelled, since slurmctld was started with -c", job.id)


def _serve(flags: argparse.Namespace, ready: Callable[[], None]) -> None:
    gc.set_threshold(*GC_THRESHOLDS)
    config = process.read_conf(flags.conf)
    settings = config.settings
    _become_slurm_user(settings)
    os.makedirs(settings.state_save_location, exist_ok=True)
    process.lock_until_exit(os.path.join(settings.state_save_location, "slurmctld.lock"))
    process.start_logging(flags, settings.controller_log_file, settings.controller_debug)
    loop = EventLoop()
    process.reopen_log_on_sigusr2(loop, config.path, lambda settings: settings.controller_debug)
    try:
        store = SqliteStore(settings.state_save_location)
        if flags.clear:
            _clear_state(store, time.time())
        controller = Controller(loop, config, store, cleared=flags.clear)
    except StoreError as error:
        raise FatalError(str(error)) from None
    with process.pid_file(settings.controller_pid_file):
        log.info("slurmctld has started, for the cluster %s", settings.cluster_name)
        ready()
        controller.run()
        store.close()
    log.info("slurmctld has stopped")


def main() -> int:
    parser = process.DaemonArgumentParser("slurmctld", "The controller of a batchyard cluster.")
    parser.add_argument("-c", dest="clear", action="store_true", help="kill every job, and forget node states")
    parser.add_argument("-i", action="store_true", help="no effect: a damaged store is never passed over")
    parser.add_argument("-r", action="store_true", help="recover jobs and node states, which is the default")
    flags = parser.parse_args()
    return process.run_daemon("slurmctld", flags, lambda ready: _serve(flags, ready))
