"""Starts and stops the daemons of a cluster folder."""

import contextlib
import fcntl
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from itertools import pairwise

import psutil

from batchyard.cli.cluster.folder import Folder
from batchyard.cli.console import Failure
from batchyard.client.cluster import Cluster
from batchyard.conf import hostlist
from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError
from batchyard.conf.location import installed
from batchyard.conf.records import Config
from batchyard.sched.model import calls
from batchyard.sched.model.elastic import WindDown
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import Done, Nodes, Outcome, Refused

_PATIENCE, _TERMINATING = 30, 120
_SUPERVISORS, _ACCELERATOR = "batchyard.daemon.step.slurmstepd", "batchyard.cli.warm.server"


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Of two commands that race to start a cluster, the second waits here and then finds it running."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with open(folder.path / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def read(folder: Folder) -> Config:
    return read_conf(str(folder.conf))


def read_conf(path: str) -> Config:
    try:
        return load(path).config
    except ConfError as error:
        raise Failure(*str(error).splitlines()) from None


def running(config: Config) -> dict[str, psutil.Process]:
    """By node. A pid file counts only if its process was started on this conf."""
    pid_files = {node.name: node.path(config.settings.node_pid_file) for node in config.nodes}
    found = {}
    for name, path in {CONTROLLER: config.settings.controller_pid_file, **pid_files}.items():
        with contextlib.suppress(OSError, ValueError, psutil.Error), open(path) as file:
            process = psutil.Process(int(file.read()))
            named = [*process.cmdline(), process.environ().get("SLURM_CONF", "")]
            if config.path in map(os.path.realpath, named):
                found[name] = process
    return found


def start(config: Config) -> bool:
    """Starts whichever daemons are not running, and says whether there were any."""
    nodes, alive = _fixed_nodes(config), running(config)
    missing = [name for name in (CONTROLLER, *nodes) if name not in alive]
    _launch(config, missing)
    cluster = Cluster(config.path)

    def registered() -> bool:
        known = cluster.call(calls.ListNodes(), Nodes).nodes
        return all(n.facts.start_time and "NOT_RESPONDING" not in n.state for n in known if n.conf.name in nodes)

    if not _until(registered):
        raise Failure(
            f"the nodes did not register within {_PATIENCE} s; see {os.path.dirname(config.settings.node_log_file)}"
        )
    return bool(missing)


def _launch(config: Config, missing: list[str]) -> None:
    starting = [
        subprocess.Popen(
            [installed("slurmd"), "-N", name, "-f", config.path]
            if name
            else [installed("slurmctld"), "-f", config.path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd="/",
        )
        for name in missing
    ]
    complaints = [(process.communicate()[1], process.returncode) for process in starting]
    if failed := [text for text, status in complaints if status]:
        _end([process for name, process in running(config).items() if name in missing])
        raise Failure(os.fsdecode(failed[0]).strip().rpartition("\n")[2] or "a daemon did not start; see its log")


def stop(config: Config) -> None:
    """Cancels the running jobs. The pending ones stay in the store, for the next start."""
    if config.node_types and os.path.exists(config.settings.controller_pid_file) and CONTROLLER not in running(config):
        _launch(config, [CONTROLLER])  # it has crashed, and only it knows which machines there are
    cluster, daemons = Cluster(config.path, patience=0), running(config)
    holding = calls.ListJobs(calls.JobFilter(states=("CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING")))
    with contextlib.suppress(Refused):
        for partition in cluster.call(calls.ListNodes(), Nodes).partitions:
            cluster.call(calls.UpdatePartition(partition.name, {"State": "INACTIVE"}), Done)
        jobs = cluster.jobs(holding).jobs
        tasks = (
            JobRef(job.id) if job.task_id is None else JobRef(job.array_id, ((job.task_id, job.task_id, 1),))
            for job in jobs
        )
        cluster.call(calls.Kill(tuple(tasks)), Outcome)
    _end(_supervisors(config))
    with contextlib.suppress(Refused):
        if daemons.keys() >= {CONTROLLER, *_fixed_nodes(config)}:  # so that the ends are in the history
            _until(lambda: not cluster.jobs(holding).jobs, patience=5)
    left = _wind_down(cluster)
    _end(list(running(config).values()))
    _end(_supervisors(config) + _helpers(_ACCELERATOR, {config.path}))
    if left:
        raise Failure(f"{hostlist.compress(left)} could not be terminated; the next start tries again")


def _wind_down(cluster: Cluster) -> list[str]:
    """Has the nodes of every type terminated, and gives those that are left."""

    def left() -> list[str]:
        known = cluster.call(calls.ListNodes(), Nodes).nodes
        return [node.conf.name for node in known if node.conf.type and "POWERED_DOWN" not in node.state]

    try:
        cluster.call(WindDown(), Done)
        return [] if _until(lambda: not left(), patience=_TERMINATING, pause=0.1) else left()
    except Refused:
        return []


def _fixed_nodes(config: Config) -> list[str]:
    return [node.name for node in config.nodes if node.state not in ("CLOUD", "FUTURE")]


def _supervisors(config: Config) -> list[psutil.Process]:
    spools = {node.path(config.settings.spool_dir) for node in config.nodes}
    spools.add(os.path.join(config.settings.state_save_location, "hooks"))
    return _helpers(_SUPERVISORS, spools)


def _helpers(module: str, paths: set[str]) -> list[psutil.Process]:
    """The processes that run this module on one of these paths."""
    commands = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    wanted = {(module, path) for path in paths}
    return [process for process, words in commands if not wanted.isdisjoint(pairwise(words))]


def _end(processes: list[psutil.Process]) -> None:
    def alive(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in filter(alive, processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
                end(process)
        if _until(lambda: not any(map(alive, processes))):
            return
    raise Failure(f"these processes will not end: {' '.join(str(process.pid) for process in filter(alive, processes))}")


def _until(condition: Callable[[], bool], patience: float = _PATIENCE, pause: float = 0.01) -> bool:
    give_up = time.monotonic() + patience
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(pause)
    return True
