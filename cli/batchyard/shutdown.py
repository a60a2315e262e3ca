"""`batchyard down`: stops every process of a cluster, or says what is left.

The controller cancels the running jobs and has its elastic nodes terminated. For that, daemons that have crashed are
started once more, if they can be. The processes are then ended by signals, which need no conf, pid file, store or
controller. A stage that fails does not keep the later ones from running; its complaint is raised at the end.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterator

import psutil

from batchyard.cli.batchyard import daemons, processes
from batchyard.cli.batchyard.cluster_directory import ClusterDirectory
from batchyard.cli.batchyard.processes import ClusterProcesses
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.conf.records import Config
from batchyard.conf.values import hostlist
from batchyard.sched.model import calls
from batchyard.sched.model.elastic import WindDown
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import Done, JobErrors, NodesReply, Refused

_LOCK_TIMEOUT, _RESULTS_TIMEOUT, _TERMINATION_TIMEOUT = 45, 5, 120  # seconds
_MAX_SWEEPS = 20
_HOLDING_NODES = calls.ListJobs(calls.JobFilter(states=("CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING")))
_MAY_DECLARE_NODE_TYPES = re.compile(rb"^\s*(NodeType\s*=|Include\s)", re.IGNORECASE | re.MULTILINE)


def stop(folder: ClusterDirectory) -> bool:
    """Cancels the running jobs; the pending ones stay for the next start. Says whether there was a cluster."""
    with contextlib.ExitStack() as stack:
        if folder.conf.exists():
            with contextlib.suppress(Failure):  # a full disk, or a command that hangs while it holds the lock
                stack.enter_context(daemons.locked(folder, _LOCK_TIMEOUT))
        return _Shutdown(folder).run()


class _Shutdown:
    def __init__(self, folder: ClusterDirectory) -> None:
        self._folder = folder
        self._config: Config | None = None
        with contextlib.suppress(Failure):
            self._config = daemons.read_conf(str(folder.conf))
        self._found = ClusterProcesses(folder, daemons.spools(self._config) if self._config else ())
        self._complaints: list[str] = []

    def run(self) -> bool:
        found = self._found
        supervisors = found.supervisors()
        if not set(supervisors).isdisjoint(psutil.Process().parents()):
            raise Failure("this command runs in a job of the cluster, and would be ended before it had finished")
        existed = bool(self._folder.conf.exists() or supervisors or found.daemons())
        cluster = self._controller()
        if cluster and self._cancel_jobs(cluster):
            self._end(found.supervisors())
            self._await_results(cluster)
        self._terminate_elastic_nodes(cluster)
        # The daemons go first, so that no pending job takes the place of one that is ended.
        self._end([daemon.process for daemon in found.daemons()])
        self._end(found.supervisors() + found.accelerators())
        self._end_orphaned_tasks()
        if self._complaints:
            raise Failure(*dict.fromkeys(self._complaints))
        return existed

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self._complaints += failure.lines

    def _end(self, found: list[psutil.Process]) -> None:
        with self._noting_failure():
            processes.end(found)

    def _end_orphaned_tasks(self) -> None:
        """Those whose supervisors were killed. A task may fork while it is being ended."""
        with self._noting_failure():
            for _ in range(_MAX_SWEEPS):
                if not (tasks := [task for task in self._found.tasks() if task.pid != os.getpid()]):
                    return
                processes.end(tasks)
            raise Failure("the processes of a job keep starting new ones")

    def _controller(self) -> RpcClient | None:
        """The way to the controller, if one is running."""
        found = self._found.daemons()
        for daemon in found:
            with contextlib.suppress(psutil.Error):
                daemon.process.resume()
        for daemon in found:
            if daemon.program == "slurmctld":
                return RpcClient(daemon.conf or str(self._folder.conf), retry_seconds=0)
        busy = self._nodes_with_launches()
        if not (self._config and self._is_mine() and (busy or self._has_crashed_with_node_types())):
            return None
        if busy:  # or the nodes would be given pending jobs before the partitions are closed
            fixed = daemons.fixed_nodes(self._config)
            self._end([daemon.process for daemon in found if daemon.node in fixed])
        try:
            daemons.launch(self._config, [CONTROLLER])
        except Failure:
            return None
        return RpcClient(self._config.path, retry_seconds=0)

    def _is_mine(self) -> bool:
        """Root must not start daemons on a conf that another user can write."""
        with contextlib.suppress(OSError):
            return self._folder.conf.stat().st_uid == os.getuid()
        return False

    def _nodes_with_launches(self) -> list[str]:
        """Those that `up` would start, and that have steps whose ends the controller has not recorded."""
        if not (self._config and (self._folder.path / "env").exists()):
            return []
        fixed, spool = daemons.fixed_nodes(self._config), self._config.settings.spool_dir
        nodes = (node for node in self._config.nodes if node.name in fixed)
        return [node.name for node in nodes if glob.glob("job*", root_dir=node.path(spool))]

    def _cancel_jobs(self, cluster: RpcClient) -> bool:
        """Also closes the partitions, until the next start. Says whether the controller did both."""
        try:
            for partition in cluster.call(calls.ListNodes(), NodesReply).partitions:
                cluster.call(calls.UpdatePartition(partition.name, {"State": "INACTIVE"}), Done)
            jobs = cluster.list_jobs(_HOLDING_NODES).jobs
            self._revive_nodes()  # first, so that a job that has ended meanwhile keeps its result
            cluster.call(calls.KillJobs(tuple(map(daemons.reference, jobs))), JobErrors)
        except Refused:
            return False
        return True

    def _revive_nodes(self) -> None:
        if not (self._config and self._is_mine()):
            return
        absent = daemons.missing(self._config)
        if nodes := [name for name in self._nodes_with_launches() if name in absent]:
            with contextlib.suppress(Failure):
                daemons.launch(self._config, nodes)
                daemons.await_registration(self._config, nodes)

    def _has_node_types(self) -> bool:
        if self._config:
            return bool(self._config.node_types)
        with contextlib.suppress(OSError):
            return bool(_MAY_DECLARE_NODE_TYPES.search(self._folder.conf.read_bytes()))
        return False

    def _has_crashed_with_node_types(self) -> bool:
        """A controller that stops by itself removes its pid file."""
        usual = self._folder.path / "run/slurmctld.pid"
        pid_file = self._config.settings.controller_pid_file if self._config else usual
        return self._has_node_types() and os.path.exists(pid_file)

    def _await_results(self, cluster: RpcClient) -> None:
        """So that the ends of the jobs are in the history. A node without a daemon would never report."""
        if self._config and set(daemons.missing(self._config)).intersection(self._nodes_with_launches()):
            return
        with contextlib.suppress(Refused):
            processes.wait_until(lambda: not cluster.list_jobs(_HOLDING_NODES).jobs, _RESULTS_TIMEOUT)

    def _terminate_elastic_nodes(self, cluster: RpcClient | None) -> None:
        again = "the next start tries again"
        if not cluster:
            if self._has_crashed_with_node_types():
                self._complaints.append(
                    f"slurmctld has crashed and cannot start, so elastic nodes may be left; {again}"
                )
            return
        try:
            cluster.call(WindDown(), Done)
            if not processes.wait_until(lambda: not _elastic_nodes(cluster), _TERMINATION_TIMEOUT, pause=0.1):
                self._complaints.append(
                    f"{hostlist.compress(_elastic_nodes(cluster))} could not be terminated; {again}"
                )
        except Refused as refused:
            if self._has_node_types():
                self._complaints.append(f"elastic nodes may be left ({refused.message}); {again}")


def _elastic_nodes(cluster: RpcClient) -> list[str]:
    """Those that have a machine."""
    known = cluster.call(calls.ListNodes(), NodesReply).nodes
    return [node.conf.name for node in known if node.conf.type and "POWERED_DOWN" not in node.state]
