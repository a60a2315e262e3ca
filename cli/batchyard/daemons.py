"""Starts the daemons of a cluster directory. A daemon is named by its node, and slurmctld by CONTROLLER."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence

import psutil

from batchyard.cli.batchyard import processes
from batchyard.cli.batchyard.cluster_directory import ClusterDirectory
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.local_rpc import is_personal_conf, serving_daemons
from batchyard.conf.files.load import load, load_strictly
from batchyard.conf.files.problems import ConfError
from batchyard.conf.location import installed_command
from batchyard.conf.records import Config
from batchyard.sched.model import calls
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import NodesReply

_UNFIT_FILE_SYSTEM = "use a directory on a local disk"  # how a daemon's error about its file system ends
_EXIT_TIMEOUT = 10  # seconds, after which a daemon that neither answers nor exits counts as running


@contextlib.contextmanager
def locked(directory: ClusterDirectory, timeout: float = -1) -> Iterator[None]:
    """Of two commands that race to start a cluster, the second waits here and then finds it running.

    A negative timeout waits for ever.
    """
    from batchyard.client import locking  # filelock is slow to import, and most of `batchyard` needs none

    directory.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = locking.acquire(str(directory.path / "lock"), timeout)
    except locking.LockBusy:
        raise Failure(f"another command is starting or stopping the cluster in {directory.path}") from None
    except OSError as error:
        message = f"{error.filename or directory.path}: {error.strerror}"
        raise Failure(_with_hint_to_move(message, str(directory.conf))) from None
    try:
        yield
    finally:
        lock.release()


def _with_hint_to_move(message: str, conf: str) -> str:
    """Only a variable can move the personal cluster's directory, so an error that asks for a move must name it."""
    if is_personal_conf(conf) and message.endswith(_UNFIT_FILE_SYSTEM):
        return f"{message}, by setting XDG_STATE_HOME"
    return message


def read_conf_strictly(directory: ClusterDirectory) -> Config:
    """Read it as its daemons will, to which a protection that would be lost is an error."""
    try:
        return load_strictly(str(directory.conf)).config
    except ConfError as error:
        raise Failure(*str(error).splitlines()) from None


def read_conf(path: str) -> Config:
    try:
        return load(path).config
    except ConfError as error:
        raise Failure(*str(error).splitlines()) from None


def static_nodes(config: Config) -> list[str]:
    """The nodes that `batchyard up` starts."""
    return [node.name for node in config.nodes if node.state not in ("CLOUD", "FUTURE")]


def spools(config: Config) -> set[str]:
    """The nodes' spools, and the one for the controller's prologs."""
    of_nodes = {node.path(config.settings.spool_dir) for node in config.nodes}
    return of_nodes | {os.path.join(config.settings.state_save_location, "hooks")}


def running(config: Config) -> dict[str, psutil.Process]:
    """The daemons of this conf, by name.

    Anyone can make a process look like one, so it counts only if a pid file names it, or if it is this user's.
    """
    pid_files = {node.name: node.path(config.settings.node_pid_file) for node in config.nodes}
    pid_files[CONTROLLER] = config.settings.controller_pid_file
    name_by_pid = {}
    for name, path in pid_files.items():
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            name_by_pid[int(file.read())] = name
    found = {}
    for daemon in processes.all_daemons():
        if daemon.conf != config.path:
            continue
        if daemon.process.pid in name_by_pid:
            found[daemon.node or name_by_pid[daemon.process.pid]] = daemon.process
        elif _is_own_process(daemon.process) and (daemon.node or daemon.program == "slurmctld"):
            found[daemon.node or CONTROLLER] = daemon.process
    return found


def _is_own_process(process: psutil.Process) -> bool:
    try:
        return process.uids().real == os.getuid()
    except psutil.Error:
        return False


def await_exiting(directory: ClusterDirectory) -> None:
    """Wait until every daemon that is left is serving. One that has just been told to stop looks like any other."""
    cluster = processes.ClusterProcesses(directory)

    def all_are_serving() -> bool:
        found = cluster.daemons()
        confs = {daemon.conf for daemon in found}
        serving = {pid for conf in confs for pid in serving_daemons(conf, _EXIT_TIMEOUT)}
        return all(daemon.process.pid in serving for daemon in found)

    processes.wait_until(all_are_serving, _EXIT_TIMEOUT)


def missing(config: Config) -> list[str]:
    """The daemons that should be running, and are not."""
    alive = running(config)
    return [name for name in (CONTROLLER, *static_nodes(config)) if name not in alive]


def start_missing(config: Config, wrapper: Sequence[str] = ()) -> None:
    """Start whichever daemons are not running, and wait until every node has registered."""
    start(config, missing(config), wrapper)
    await_registration(config, static_nodes(config))


def start(config: Config, names: list[str], wrapper: Sequence[str] = ()) -> None:
    """Start all of these daemons, or none. `wrapper` is a command that executes the rest of its arguments."""
    starting = [_spawn_daemon(config, name, wrapper) for name in names]
    errors = []
    for process in starting:  # each returns once its daemon has detached
        _, stderr = process.communicate()
        if process.returncode:
            errors.append(os.fsdecode(stderr))
    if errors:
        stop(config, names)
        _, _, last_line = errors[0].strip().rpartition("\n")
        raise Failure(_with_hint_to_move(last_line, config.path) or "a daemon did not start; see its log")


def _spawn_daemon(config: Config, name: str, wrapper: Sequence[str]) -> subprocess.Popen[bytes]:
    program = [installed_command("slurmctld")] if name == CONTROLLER else [installed_command("slurmd"), "-N", name]
    return subprocess.Popen(
        [*wrapper, *program, "-f", config.path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
    )


def stop(config: Config, names: list[str]) -> None:
    processes.terminate([process for name, process in running(config).items() if name in names])


def await_registration(config: Config, names: list[str]) -> None:
    client = RpcClient(config.path)

    def all_have_registered() -> bool:
        nodes = [node for node in client.call(calls.ListNodes(), NodesReply).nodes if node.conf.name in names]
        return all(node.facts.start_time and "NOT_RESPONDING" not in node.state for node in nodes)

    if not processes.wait_until(all_have_registered):
        logs = os.path.dirname(config.settings.node_log_file)
        raise Failure(f"the nodes did not register within {processes.WAIT_TIMEOUT} s; see {logs}")


def job_references(jobs: Sequence[Job]) -> tuple[JobRef, ...]:
    """References to just these jobs. An array's last task has the id of the whole array, so tasks go by index."""
    references = []
    for job in jobs:
        if job.task_id is None:
            references.append(JobRef(job.id))
        else:
            references.append(JobRef(job.array_id, ((job.task_id, job.task_id, 1),)))
    return tuple(references)
