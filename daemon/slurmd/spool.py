"""A node's steps: a directory for each, which stays from its launch until the controller has committed its result.

The directory holds the socket on which the step's supervisor listens, so a restarted slurmd finds its supervisors
again. When a supervisor goes without reporting, its result file says what has happened:

    no file         Nothing has run, so the launch has failed.
    a result        The step has ended.
    anything else   The supervisor was lost. The step's processes are killed, and only then is the step reported lost.

A launch may fail for the node's own reasons before anything of the step has run. Its directory is then removed and the
node registers again, upon which the controller repeats the launch. Only when that keeps failing is the step reported
lost, with a fault that drains the node. So a passing fault costs no job, and a lasting one does not eat the queue.

The controller has a spool too, for PrologSlurmctld and EpilogSlurmctld.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import IO

import psutil
from msgspec.structs import replace

from batchyard.client.transport.channel import Channel, connect, listen
from batchyard.client.transport.codec import MalformedMessage, decoder, encode
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd import systemd_scope
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.containment.confinement import StepConfinement
from batchyard.daemon.slurmstepd.context import (
    CONTROL_SOCKET,
    HOOK_OUTPUT_FILE,
    RESULT_FILE,
    STEP_VARIABLE,
    NodeContext,
    describe_error,
    node_failure,
    parse_step_directory_name,
    spool_failure,
    step_directory_name,
)
from batchyard.daemon.slurmstepd.pmix.directory import remove_pmix_directory
from batchyard.sched.model.job import Exit
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.node_commands import AckResult, AnyStepCommand, LaunchStep
from batchyard.sched.model.node_reports import AnyNodeReport, NodeRegistered, StepEnded, StepUsageSampled
from batchyard.sched.model.step import HOOKS, StepKey, StepResult, step_label
from batchyard.sched.model.telemetry import GpuReadings

_decode_result = decoder(StepResult)
_decode_report = decoder(StepUsageSampled | StepEnded)

# In seconds:
_RETRY_DELAYS = (0, 1, 2)  # before each repetition of a launch that failed
_KILL_INTERVAL = 0.05  # between the rounds that kill what a lost supervisor has left
_ORPHAN_TIMEOUT = 10  # for the tasks of another spool to go, once they have been killed


class Spool:
    """`report` sends a message to the controller, and `register` makes the node register again."""

    def __init__(
        self, loop: EventLoop, context: NodeContext, report: Callable[[AnyNodeReport], object], register: Callback
    ) -> None:
        self._loop = loop
        self._context = context
        self._report = report
        self._register = register
        # The channel to each step's supervisor. It is None while what that one has left is being killed, and while a
        # failed launch waits to be repeated.
        self._running: dict[StepKey, Channel | None] = {}
        self._ended: dict[StepKey, StepResult] = {}  # until the controller acknowledges them
        self._failed_launches: dict[StepKey, int] = {}
        self._slurmstepd = _SlurmstepdProcess()
        os.makedirs(context.spool, exist_ok=True)
        self._spool_fd = os.open(context.spool, os.O_PATH)
        for name in os.listdir(context.spool):
            if key := parse_step_directory_name(name):
                self._recover(key)

    @property
    def running(self) -> tuple[StepKey, ...]:
        return tuple(self._running)

    def registration(self, facts: NodeFacts) -> NodeRegistered:
        return NodeRegistered(self._context.node, facts, self.running, tuple(self._ended.values()))

    def switch_context(self, context: NodeContext) -> None:
        """Later launches get the new context, from a new slurmstepd. The spool itself cannot move."""
        if context == self._context or context.spool != self._context.spool:
            return
        self._context = context
        if self._slurmstepd.is_connected:
            self._slurmstepd.disconnect()
            with contextlib.suppress(OSError):  # the next launch tries again, and reports it
                self.start_slurmstepd()

    def start_slurmstepd(self) -> socket.socket:
        """Start it, unless it is running, and return the socket that takes launches to it."""
        return self._slurmstepd.connect(self._context)

    def handle(self, command: AnyStepCommand | GpuReadings) -> None:
        if isinstance(command, LaunchStep):
            self._launch(command)
        elif isinstance(command, AckResult):
            if self._ended.pop(command.key, None):
                self._remove_directory(command.key)
        elif supervisor := self._running.get(command.key):
            supervisor.send(command)

    # Launching

    def _launch(self, launch: LaunchStep) -> None:
        key = launch.step.key
        if key in self._running or key in self._ended:  # the controller may repeat a launch
            return
        address = self._supervisor_address(key)
        try:
            os.mkdir(self._context.step_directory(key), 0o700)
            listener = listen(address)
        except OSError as error:
            self._on_launch_failure(spool_failure(key, error))
            return
        try:
            with listener:
                os.chmod(address, 0o600)
                sock = connect(address)
                self._pass_to_slurmstepd(listener)
        except OSError as error:
            self._on_launch_failure(node_failure(key, f"slurmstepd cannot be started: {describe_error(error)}"))
            return
        self._attach(key, sock).send(launch)

    def _pass_to_slurmstepd(self, listener: socket.socket) -> None:
        try:
            socket.send_fds(self.start_slurmstepd(), [b"."], [listener.fileno()])
        except OSError:  # it was killed
            self._slurmstepd.disconnect()
            socket.send_fds(self.start_slurmstepd(), [b"."], [listener.fileno()])

    def _on_launch_failure(self, result: StepResult) -> None:
        key = result.key
        earlier_failures = self._failed_launches.get(key, 0)
        if earlier_failures == len(_RETRY_DELAYS):
            self._finish(replace(result, node_fault=result.failure))
            return
        log.warning("step %s will be launched again: %r", step_directory_name(key), result.failure)
        self._failed_launches[key] = earlier_failures + 1
        self._running[key] = None
        self._loop.after(_RETRY_DELAYS[earlier_failures], partial(self._ask_for_relaunch, key))

    def _ask_for_relaunch(self, key: StepKey) -> None:
        """The controller launches again whatever a registration lacks."""
        del self._running[key]
        self._remove_directory(key)
        self._register()

    # Following a supervisor

    def _supervisor_address(self, key: StepKey) -> str:
        """It leads through a descriptor of the spool, because a socket's path holds only 107 bytes."""
        return f"/proc/self/fd/{self._spool_fd}/{step_directory_name(key)}/{CONTROL_SOCKET}"

    def _recover(self, key: StepKey) -> None:
        """Take over a step that an earlier slurmd launched."""
        try:
            self._attach(key, connect(self._supervisor_address(key)))
        except OSError:
            self._running[key] = None
            self._loop.after(0, partial(self._on_supervisor_gone, key))

    def _attach(self, key: StepKey, sock: socket.socket) -> Channel:
        def on_report(report: StepUsageSampled | StepEnded) -> None:
            if isinstance(report, StepEnded):
                channel.close()
                self._on_result(report.result)
            else:
                self._report(report)

        channel = Channel(self._loop, sock, _decode_report, on_report, partial(self._on_supervisor_gone, key))
        self._running[key] = channel
        return channel

    def _on_supervisor_gone(self, key: StepKey) -> None:
        self._running[key] = None
        with contextlib.suppress(OSError):  # slurmstepd keeps the socket open until it has killed what was left
            self._attach(key, connect(self._supervisor_address(key)))
            return
        try:
            with open(os.path.join(self._context.step_directory(key), RESULT_FILE), "rb") as file:
                result = _decode_result(file.read())
        except FileNotFoundError:
            cause = "slurmstepd ended before it had started the step; see slurmd's log"
            self._on_launch_failure(node_failure(key, cause))
        except (OSError, MalformedMessage):
            self._kill_lost_step(key)
        else:
            self._on_result(result)

    def _kill_lost_step(self, key: StepKey) -> None:
        """Some of its processes may be left if slurmstepd was lost as well."""
        confinement = StepConfinement(self._context, key)
        pids = confinement.members() | process_tree.processes_of_step(self._context.step_directory(key))
        signalled = [pid for pid in pids if process_tree.send_signal(pid, signal.SIGKILL)]
        if signalled:
            self._loop.after(_KILL_INTERVAL, partial(self._kill_lost_step, key))
            return
        confinement.remove()
        remove_pmix_directory(self._context.step_directory(key))
        self._finish(StepResult(key, Exit(1), lost=True, failure=f"its supervisor on {self._context.node} was lost"))

    # Ending

    def _on_result(self, result: StepResult) -> None:
        """A supervisor calls its own step lost only if nothing of it has run."""
        if result.lost:
            self._on_launch_failure(result)
        else:
            self._finish(result)

    def _finish(self, result: StepResult) -> None:
        key = result.key
        self._running.pop(key, None)
        self._failed_launches.pop(key, None)
        self._ended[key] = result
        if result.failure:
            log.error("step %s: %r", step_directory_name(key), result.failure)  # quoted, as it may name a user's file
        if key.step in HOOKS:
            self._log_hook_output(key)
        self._report(StepEnded(self._context.node, result))

    def _log_hook_output(self, key: StepKey) -> None:
        """The output stays out of the job's record, since the job's owner may not be meant to read it."""
        path = os.path.join(self._context.step_directory(key), HOOK_OUTPUT_FILE)
        with contextlib.suppress(OSError), open(path, errors="backslashreplace") as file:
            for line in file.read().splitlines():
                log.error("JobId=%d: its failed %s wrote: %r", key.job, step_label(key.step), line)

    def _remove_directory(self, key: StepKey) -> None:
        shutil.rmtree(self._context.step_directory(key), ignore_errors=True)


class _SlurmstepdProcess:
    """The slurmstepd that takes new launches. It is a fresh interpreter, so it holds no key and no thread.

    One that has been disconnected goes on until its steps have ended.
    """

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._log_stream: IO[str] | None = None  # its stderr
        self._unreaped: list[subprocess.Popen[bytes]] = []  # the present one, and earlier ones

    @property
    def is_connected(self) -> bool:
        return self._socket is not None

    def connect(self, context: NodeContext) -> socket.socket:
        """Raises OSError."""
        log_stream = _current_log_stream()
        if log_stream is not self._log_stream:  # the log has been rotated
            self.disconnect()
        if self._socket:
            return self._socket
        systemd_scope.restore(context)
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as on_failure, theirs:
            on_failure.callback(ours.close)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "batchyard.daemon.slurmstepd.slurmstepd", context.spool],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=log_stream or subprocess.DEVNULL,
                env=os.environ | {"BATCHYARD_CONF": context.conf},  # by which `batchyard down` knows it
                cwd="/",
                start_new_session=True,
            )
            on_failure.pop_all()
        self._unreaped = [earlier for earlier in self._unreaped if earlier.poll() is None]
        self._unreaped.append(process)
        self._socket = ours
        self._log_stream = log_stream
        data = encode(context)
        ours.sendall(len(data).to_bytes(4, "big") + data)
        return ours

    def disconnect(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None


def _current_log_stream() -> IO[str] | None:
    for handler in reversed(log.root.handlers):
        stream: IO[str] | None = getattr(handler, "stream", None)
        if stream:
            return stream
    return None


def end_orphan_tasks(context: NodeContext, spool_is_new: bool) -> None:
    """Kill the tasks that this node ran from another spool: one that was deleted, or an earlier SlurmdSpoolDir.

    The node knows nothing of them, so the controller will requeue their jobs and hand their resources on. A task's
    supervisor kills whatever else its step has started.
    """
    spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    orphans: list[psutil.Process] = []
    spool_by_job: dict[str, str] = {}
    for process in psutil.process_iter(["environ"]):
        environ = process.info["environ"] or {}
        is_ours = environ.get("BATCHYARD_CONF") == context.conf and environ.get("SLURMD_NODENAME") == context.node
        if not is_ours or STEP_VARIABLE not in environ or process.pid in spared:
            continue
        spool = os.path.dirname(environ[STEP_VARIABLE])
        if spool_is_new or os.path.realpath(spool) != os.path.realpath(context.spool):
            orphans.append(process)
            spool_by_job[environ.get("SLURM_JOB_ID", "")] = spool
            with contextlib.suppress(psutil.Error):
                process.kill()
    for job, spool in spool_by_job.items():
        log.warning("killed job %r, since its spool %r was deleted or is no longer SlurmdSpoolDir", job, spool)
    psutil.wait_procs(orphans, timeout=_ORPHAN_TIMEOUT)
