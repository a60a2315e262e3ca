"""Starts the daemons of a cluster folder."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence

import psutil

from batchyard.cli.batchyard import processes
from batchyard.cli.batchyard.cluster_directory import ClusterDirectory
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.conf.files.load import load, load_strictly
from batchyard.conf.files.problems import ConfError
from batchyard.conf.location import installed_command, personal_directory
from batchyard.conf.records import Config
from batchyard.sched.model import calls
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import NodesReply

_UNFIT_FILE_SYSTEM = "use a folder on a local disk"  # how a daemon's complaint about its file system ends


@contextlib.contextmanager
def locked(folder: ClusterDirectory, timeout: float = -1) -> Iterator[None]:
    """Of two commands that race to start a cluster, the second waits here and then finds it running."""
    from batchyard.client import locking  # filelock is slow to import, and most of `batchyard` needs none

    folder.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = locking.acquire(str(folder.path / "lock"), timeout)
    except locking.LockBusy:
        raise Failure(f"another command is starting or stopping the cluster in {folder.path}") from None
    except OSError as error:
        raise Failure(_with_remedy(f"{error.filename or folder.path}: {error.strerror}", str(folder.conf))) from None
    try:
        yield
    finally:
        lock.release()


def _with_remedy(complaint: str, conf: str) -> str:
    """Only a variable can move the personal cluster's folder."""
    personal = os.path.realpath(conf) == os.path.realpath(ClusterDirectory(personal_directory()).conf)
    if personal and complaint.endswith(_UNFIT_FILE_SYSTEM):
        return f"{complaint}, by setting XDG_STATE_HOME"
    return complaint


def read(folder: ClusterDirectory) -> Config:
    """As its daemons will, to which a protection that would be lost is an error."""
    try:
        return load_strictly(str(folder.conf)).config
    except ConfError as error:
        raise Failure(*str(error).splitlines()) from None


def read_conf(path: str) -> Config:
    try:
        return load(path).config
    except ConfError as error:
        raise Failure(*str(error).splitlines()) from None


def running(config: Config) -> dict[str, psutil.Process]:
    """The daemons of this conf, by node."""
    pid_files = {node.name: node.path(config.settings.node_pid_file) for node in config.nodes}
    pid_files[CONTROLLER] = config.settings.controller_pid_file
    recorded = {}
    for name, path in pid_files.items():
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            recorded[int(file.read())] = name
    found = {}
    for daemon in processes.daemons():
        if daemon.conf != config.path:
            continue
        if daemon.process.pid in recorded:
            found[daemon.node or recorded[daemon.process.pid]] = daemon.process
        elif _is_mine(daemon.process) and (daemon.node or daemon.program == "slurmctld"):  # anyone can look like one
            found[daemon.node or CONTROLLER] = daemon.process
    return found


def _is_mine(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.uids().real == os.getuid()
    return False


def missing(config: Config) -> list[str]:
    """The controller and the nodes whose daemons should be running, and are not."""
    alive = running(config)
    return [name for name in (CONTROLLER, *fixed_nodes(config)) if name not in alive]


def start(config: Config, wrapper: Sequence[str] = ()) -> bool:
    """Starts whichever daemons are not running, and says whether there were any."""
    absent = missing(config)
    launch(config, absent, wrapper)
    await_registration(config, fixed_nodes(config))
    return bool(absent)


def await_registration(config: Config, nodes: list[str]) -> None:
    cluster = RpcClient(config.path)

    def registered() -> bool:
        known = cluster.call(calls.ListNodes(), NodesReply).nodes
        return all(n.facts.start_time and "NOT_RESPONDING" not in n.state for n in known if n.conf.name in nodes)

    if not processes.wait_until(registered):
        logs = os.path.dirname(config.settings.node_log_file)
        raise Failure(f"the nodes did not register within {processes.PATIENCE} s; see {logs}")


def launch(config: Config, names: list[str], wrapper: Sequence[str] = ()) -> None:
    """All of these daemons, or none. `wrapper` is a command that executes the rest of its arguments."""
    starting = []
    for name in names:
        program = [installed_command("slurmctld")] if name == CONTROLLER else [installed_command("slurmd"), "-N", name]
        starting.append(
            subprocess.Popen(
                [*wrapper, *program, "-f", config.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
            )
        )
    complaints = [(process.communicate()[1], process.returncode) for process in starting]
    if failed := [text for text, status in complaints if status]:
        processes.end([process for name, process in running(config).items() if name in names])
        last_line = os.fsdecode(failed[0]).strip().rpartition("\n")[2]
        raise Failure(_with_remedy(last_line, config.path) or "a daemon did not start; see its log")


def fixed_nodes(config: Config) -> list[str]:
    return [node.name for node in config.nodes if node.state not in ("CLOUD", "FUTURE")]


def spools(config: Config) -> set[str]:
    """The nodes', and the one for the controller's prologs."""
    of_nodes = {node.path(config.settings.spool_dir) for node in config.nodes}
    return of_nodes | {os.path.join(config.settings.state_save_location, "hooks")}


def reference(job: Job) -> JobRef:
    """To this job alone. An array's last task has the id of the whole array."""
    return JobRef(job.id) if job.task_id is None else JobRef(job.array_id, ((job.task_id, job.task_id, 1),))
