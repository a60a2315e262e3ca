"""A node's launches: a folder for each, which stays until the controller has committed its result.

The folder holds the socket on which the supervisor listens, so a restarted daemon finds its supervisors again.

A launch may fail for the node's own reasons before anything of the step has run. Its folder is then removed and the
node registers again, upon which the controller repeats the launch. Only when that keeps failing is the step reported
lost, with a fault that drains the node. So a passing fault costs no job, and a lasting one does not eat the queue.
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

from msgspec.structs import replace

from batchyard.client.transport.channel import Channel, connect, listen
from batchyard.client.transport.codec import MalformedMessage, decoder, encode
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd import systemd_scope
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.containment.confinement import StepConfinement
from batchyard.daemon.slurmstepd.context import (
    CONTROL,
    HOOK_OUTPUT,
    RESULT_FILE,
    NodeContext,
    not_started,
    parse_step_directory_name,
    spool_failure,
    step_directory_name,
)
from batchyard.daemon.slurmstepd.run import describe
from batchyard.sched.model.events import AnyNodeReport, NodeRegistered, StepEnded, StepUsageSampled
from batchyard.sched.model.job import Exit
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.node_commands import AckResult, AnyStepCommand, LaunchStep
from batchyard.sched.model.step import HOOKS, StepKey, StepResult, step_label
from batchyard.sched.model.telemetry import GpuReadings

_decode_result, _decode_report = decoder(StepResult), decoder(StepUsageSampled | StepEnded)
_RETRY_PAUSES = 0, 1, 2  # seconds before each repetition of a launch that failed


class Spool:
    def __init__(
        self, loop: EventLoop, context: NodeContext, report: Callable[[AnyNodeReport], object], register: Callback
    ) -> None:
        self._loop, self._context, self._report, self._register = loop, context, report, register
        self._running: dict[StepKey, Channel | None] = {}  # None: being swept, or waiting to be launched again
        self._ended: dict[StepKey, StepResult] = {}
        self._failed_launches: dict[StepKey, int] = {}
        self._spawner: socket.socket | None = None
        self._spawner_log: object = None  # the stream that was its stderr
        self._retired_spawners: list[subprocess.Popen[bytes]] = []
        os.makedirs(context.spool, exist_ok=True)
        self._folder = os.open(context.spool, os.O_PATH)
        for key in filter(None, map(parse_step_directory_name, os.listdir(context.spool))):
            try:
                self._attach(key, connect(self._control(key)))
            except OSError:
                self._running[key] = None
                loop.after(0, partial(self._supervisor_gone, key))

    @property
    def running(self) -> tuple[StepKey, ...]:
        return tuple(self._running)

    def registration(self, facts: NodeFacts) -> NodeRegistered:
        return NodeRegistered(self._context.node, facts, self.running, tuple(self._ended.values()))

    def configure(self, context: NodeContext) -> None:
        """For later launches. The spool itself cannot move."""
        if context != self._context and context.spool == self._context.spool:
            self._context, warm = context, self._spawner is not None
            self._close_spawner()
            if warm:
                with contextlib.suppress(OSError):  # the next launch tries again, and reports it
                    self.warm_up()

    def obey(self, order: AnyStepCommand | GpuReadings) -> None:
        if isinstance(order, LaunchStep):
            self._launch(order)
        elif isinstance(order, AckResult):
            if self._ended.pop(order.key, None):
                self._remove(order.key)
        elif channel := self._running.get(order.key):
            channel.send(order)

    def warm_up(self) -> socket.socket:
        """Starts the process that forks supervisors. It is a fresh interpreter, so it holds no key and no thread."""
        streams = [getattr(handler, "stream", None) for handler in log.root.handlers]
        log_stream = next(filter(None, reversed(streams)), subprocess.DEVNULL)
        if log_stream is not self._spawner_log:  # the log has been rotated
            self._close_spawner()
        if self._spawner:
            return self._spawner
        systemd_scope.restore(self._context)
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as on_failure, theirs:
            on_failure.callback(ours.close)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "batchyard.daemon.slurmstepd.slurmstepd", self._context.spool],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=log_stream,
                env=os.environ | {"BATCHYARD_CONF": self._context.conf},  # by which `batchyard down` knows it
                cwd="/",
                start_new_session=True,
            )
            on_failure.pop_all()
        self._retired_spawners = [each for each in self._retired_spawners if each.poll() is None] + [process]
        self._spawner, self._spawner_log = ours, log_stream
        data = encode(self._context)
        ours.sendall(len(data).to_bytes(4, "big") + data)
        return ours

    def _close_spawner(self) -> None:
        if self._spawner:
            self._spawner.close()
            self._spawner = None

    def _path(self, key: StepKey, *names: str) -> str:
        return os.path.join(self._context.spool, step_directory_name(key), *names)

    def _control(self, key: StepKey) -> str:
        return (
            f"/proc/self/fd/{self._folder}/{step_directory_name(key)}/{CONTROL}"  # a socket's path holds only 107 bytes
        )

    def _launch(self, order: LaunchStep) -> None:
        key = order.step.key
        if key in self._running or key in self._ended:
            return
        try:
            os.mkdir(self._path(key), 0o700)
            listener = listen(self._control(key))
        except OSError as error:
            self._launch_failed(spool_failure(key, error))
            return
        try:
            with listener:
                os.chmod(self._control(key), 0o600)
                sock = connect(self._control(key))
                self._hand_over(listener)
        except OSError as error:
            self._launch_failed(not_started(key, f"slurmstepd cannot be started: {describe(error)}"))
        else:
            self._attach(key, sock).send(order)

    def _hand_over(self, listener: socket.socket) -> None:
        try:
            socket.send_fds(self.warm_up(), [b"."], [listener.fileno()])
        except OSError:  # it was killed
            self._close_spawner()
            socket.send_fds(self.warm_up(), [b"."], [listener.fileno()])

    def _attach(self, key: StepKey, sock: socket.socket) -> Channel:
        def receive(report: StepUsageSampled | StepEnded) -> None:
            if isinstance(report, StepEnded):
                channel.close()
                self._supervisor_reported(report.result)
            else:
                self._report(report)

        channel = self._running[key] = Channel(
            self._loop, sock, _decode_report, receive, lambda: self._supervisor_gone(key)
        )
        return channel

    def _supervisor_gone(self, key: StepKey) -> None:
        """A supervisor creates its result file before it runs anything, and fills it when all has ended."""
        self._running[key] = None
        with contextlib.suppress(OSError):  # slurmstepd keeps the socket open until it has killed what was left
            self._attach(key, connect(self._control(key)))
            return
        try:
            with open(self._path(key, RESULT_FILE), "rb") as file:
                result = _decode_result(file.read())
        except FileNotFoundError:
            self._launch_failed(not_started(key, "slurmstepd ended before it had started the step; see slurmd's log"))
        except (OSError, MalformedMessage):
            self._sweep(key)
        else:
            self._supervisor_reported(result)

    def _supervisor_reported(self, result: StepResult) -> None:
        """A supervisor calls its own step lost only if nothing of it has run."""
        if result.lost:
            self._launch_failed(result)
        else:
            self._finish(result)

    def _launch_failed(self, result: StepResult) -> None:
        key = result.key
        earlier = self._failed_launches.get(key, 0)
        if earlier == len(_RETRY_PAUSES):
            self._finish(replace(result, node_fault=result.failure))
            return
        log.warning("step %s will be launched again: %r", step_directory_name(key), result.failure)
        self._failed_launches[key] = earlier + 1
        self._running[key] = None
        self._loop.after(_RETRY_PAUSES[earlier], partial(self._ask_for_launch, key))

    def _ask_for_launch(self, key: StepKey) -> None:
        del self._running[key]
        self._remove(key)
        self._register()

    def _sweep(self, key: StepKey) -> None:
        """Kills what is left if slurmstepd was lost as well. The step's resources are handed on only after that."""
        confinement = StepConfinement(self._context, key)
        left = confinement.members() | process_tree.processes_of_step(self._path(key))
        if [pid for pid in left if process_tree.send(pid, signal.SIGKILL)]:
            self._loop.after(0.05, lambda: self._sweep(key))
            return
        confinement.remove()
        self._finish(StepResult(key, Exit(1), lost=True, failure=f"its supervisor on {self._context.node} was lost"))

    def _finish(self, result: StepResult) -> None:
        self._running.pop(result.key, None)
        self._failed_launches.pop(result.key, None)
        self._ended[result.key] = result
        if result.failure:
            log.error(
                "step %s: %r", step_directory_name(result.key), result.failure
            )  # quoted, as it may name a user's file
        if result.key.step in HOOKS:
            self._log_hook_output(result.key)
        self._report(StepEnded(self._context.node, result))

    def _log_hook_output(self, key: StepKey) -> None:
        """It stays out of the job's record, since the job's owner may not be meant to read it."""
        with contextlib.suppress(OSError), open(self._path(key, HOOK_OUTPUT), errors="backslashreplace") as file:
            for line in file.read().splitlines():
                log.error("JobId=%d: its failed %s wrote: %r", key.job, step_label(key.step), line)

    def _remove(self, key: StepKey) -> None:
        shutil.rmtree(self._path(key), ignore_errors=True)
