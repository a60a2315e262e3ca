"""`batchyard down`: stops every process of a cluster, or says what is left.

1. The controller closes the partitions, cancels the running jobs, records their ends, and sends their messages.
2. It has its elastic nodes terminated.
3. The daemons, the supervisors and any tasks that are left are ended by signals.

For the first two stages, daemons that have crashed are started once more, if they can be. The third needs no conf, pid
file, store or controller. A stage that fails does not keep the later ones from running; its error is raised at the end.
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
from batchyard.sched.model.statistics import ReadStatistics, Statistics

# In seconds:
_LOCK_TIMEOUT = 45
_RESULTS_TIMEOUT = 5
_MESSAGES_TIMEOUT = 20
_ELASTIC_NODES_TIMEOUT = 120

_MAX_KILL_ROUNDS = 20
_JOBS_HOLDING_NODES = calls.ListJobs(calls.JobFilter(states=("CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING")))
_MAY_DECLARE_NODE_TYPES = re.compile(rb"^\s*(NodeType\s*=|Include\s)", re.IGNORECASE | re.MULTILINE)


def stop_cluster(directory: ClusterDirectory) -> bool:
    """The pending jobs stay for the next start. Returns whether there was a cluster."""
    with contextlib.ExitStack() as stack:
        if directory.conf.exists():
            with contextlib.suppress(Failure):  # a full disk, or a command that hangs while it holds the lock
                stack.enter_context(daemons.locked(directory, _LOCK_TIMEOUT))
        return _ClusterShutdown(directory).run()


class _ClusterShutdown:
    def __init__(self, directory: ClusterDirectory) -> None:
        self._directory = directory
        self._config: Config | None = None  # None if it cannot be read
        with contextlib.suppress(Failure):
            self._config = daemons.read_conf(str(directory.conf))
        self._processes = ClusterProcesses(directory, daemons.spools(self._config) if self._config else ())
        self._errors: list[str] = []

    def run(self) -> bool:
        supervisors = self._processes.supervisors()
        if not set(supervisors).isdisjoint(psutil.Process().parents()):
            raise Failure("this command runs in a job of the cluster, and would be ended before it had finished")
        existed = bool(self._directory.conf.exists() or supervisors or self._processes.daemons())

        client = self._connect_to_controller()
        if client and self._cancel_jobs(client):
            self._terminate(self._processes.supervisors())
            self._await_results(client)
            _await_messages(client)

        self._terminate_elastic_nodes(client)

        # The daemons go first, so that no pending job takes the place of one that is ended.
        self._terminate([daemon.process for daemon in self._processes.daemons()])
        self._terminate(self._processes.supervisors() + self._processes.fork_servers())
        self._terminate(self._processes.store_readers())
        self._terminate_orphan_tasks()

        if self._errors:
            raise Failure(*dict.fromkeys(self._errors))
        return existed

    # The controller and the jobs

    def _connect_to_controller(self) -> RpcClient | None:
        """None if no controller is running, and none is needed or can be started."""
        running = self._processes.daemons()
        for daemon in running:
            with contextlib.suppress(psutil.Error):
                daemon.process.resume()
        for daemon in running:
            if daemon.program == "slurmctld":
                return RpcClient(daemon.conf or str(self._directory.conf), retry_seconds=0)

        if not self._config or not self._owns_conf():
            return None
        if self._nodes_with_steps():
            # These are stopped for now, or they would be given pending jobs before the partitions are closed.
            static_nodes = daemons.static_nodes(self._config)
            self._terminate([daemon.process for daemon in running if daemon.node in static_nodes])
        elif not self._has_crashed_with_node_types():
            return None
        try:
            daemons.start(self._config, [CONTROLLER])
        except Failure:
            return None
        return RpcClient(self._config.path, retry_seconds=0)

    def _owns_conf(self) -> bool:
        """Root must not start daemons on a conf that another user can write."""
        try:
            return self._directory.conf.stat().st_uid == os.getuid()
        except OSError:
            return False

    def _nodes_with_steps(self) -> list[str]:
        """The nodes that `up` would start, and that have steps whose ends the controller has not recorded."""
        if not self._config or not (self._directory.path / "env").exists():
            return []
        static_nodes = daemons.static_nodes(self._config)
        spool_dir = self._config.settings.spool_dir
        return [
            node.name
            for node in self._config.nodes
            if node.name in static_nodes and glob.glob("job*", root_dir=node.path(spool_dir))
        ]

    def _stopped_nodes_with_steps(self) -> list[str]:
        if not self._config:
            return []
        missing = daemons.missing(self._config)
        return [name for name in self._nodes_with_steps() if name in missing]

    def _cancel_jobs(self, client: RpcClient) -> bool:
        """Also closes the partitions, until the next start. Returns whether the controller did both."""
        try:
            for partition in client.call(calls.ListNodes(), NodesReply).partitions:
                client.call(calls.UpdatePartition(partition.name, {"State": "INACTIVE"}), Done)
            jobs = client.list_jobs(_JOBS_HOLDING_NODES).jobs
            self._restart_nodes_with_steps()  # first, so that a job that has ended meanwhile keeps its result
            client.call(calls.KillJobs(daemons.job_references(jobs)), JobErrors)
        except Refused:
            return False
        return True

    def _restart_nodes_with_steps(self) -> None:
        if not self._config or not self._owns_conf():
            return
        if nodes := self._stopped_nodes_with_steps():
            with contextlib.suppress(Failure):
                daemons.start(self._config, nodes)
                daemons.await_registration(self._config, nodes)

    def _await_results(self, client: RpcClient) -> None:
        """So that the ends of the jobs are in the history."""
        if self._stopped_nodes_with_steps():  # they would never report
            return
        with contextlib.suppress(Refused):
            processes.wait_until(lambda: not client.list_jobs(_JOBS_HOLDING_NODES).jobs, _RESULTS_TIMEOUT)

    # Elastic nodes

    def _terminate_elastic_nodes(self, client: RpcClient | None) -> None:
        if not client:
            if self._has_crashed_with_node_types():
                self._note_nodes_left("slurmctld has crashed and cannot start, so elastic nodes may be left")
            return
        try:
            client.call(WindDown(), Done)
            if not processes.wait_until(lambda: not _powered_elastic_nodes(client), _ELASTIC_NODES_TIMEOUT, 0.1):
                self._note_nodes_left(f"{hostlist.compress(_powered_elastic_nodes(client))} could not be terminated")
        except Refused as refused:
            if self._has_node_types():
                self._note_nodes_left(f"elastic nodes may be left ({refused.message})")

    def _note_nodes_left(self, error: str) -> None:
        self._errors.append(f"{error}; the next start tries again")

    def _has_node_types(self) -> bool:
        """For a conf that cannot be parsed, this errs on the side of yes."""
        if self._config:
            return bool(self._config.node_types)
        try:
            return bool(_MAY_DECLARE_NODE_TYPES.search(self._directory.conf.read_bytes()))
        except OSError:
            return False

    def _has_crashed_with_node_types(self) -> bool:
        """A controller that stops by itself removes its pid file."""
        usual_pid_file = self._directory.path / "run/slurmctld.pid"
        pid_file = self._config.settings.controller_pid_file if self._config else usual_pid_file
        return self._has_node_types() and os.path.exists(pid_file)

    # Signals

    def _terminate(self, targets: list[psutil.Process]) -> None:
        with self._deferring_failure():
            processes.terminate(targets)

    def _terminate_orphan_tasks(self) -> None:
        """End the tasks whose supervisors were killed. A task may fork while it is being ended."""
        with self._deferring_failure():
            for _ in range(_MAX_KILL_ROUNDS):
                tasks = [task for task in self._processes.tasks() if task.pid != os.getpid()]
                if not tasks:
                    return
                processes.terminate(tasks)
            raise Failure("the processes of a job keep starting new ones")

    @contextlib.contextmanager
    def _deferring_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self._errors += failure.lines


def _await_messages(client: RpcClient) -> None:
    """The controller does not store the mails and notifications that it has yet to send."""

    def all_are_sent() -> bool:
        return not client.call(ReadStatistics(), Statistics).unsent_messages

    with contextlib.suppress(Refused):
        processes.wait_until(all_are_sent, _MESSAGES_TIMEOUT, 0.05)


def _powered_elastic_nodes(client: RpcClient) -> list[str]:
    nodes = client.call(calls.ListNodes(), NodesReply).nodes
    return [node.conf.name for node in nodes if node.conf.type and "POWERED_DOWN" not in node.state]
