"""A node's launches: a folder for each, which stays until the controller has committed its result.

The folder holds the socket on which the supervisor listens, so a restarted daemon finds its supervisors again.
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

from batchyard.client.wire.channel import Channel, connect, listen
from batchyard.client.wire.codec import Malformed, decoder, encode
from batchyard.client.wire.loop import Callback, Loop
from batchyard.daemon.process import log
from batchyard.daemon.step import family
from batchyard.daemon.step.containment.confinement import Confinement
from batchyard.daemon.step.context import CONTROL, RESULT, Context, entry_key, entry_name, spool_failure
from batchyard.sched.model.events import AnyReport, Registered, Sampled, StepEnded
from batchyard.sched.model.job import Exit
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.orders import AnyOrder, Forget, Launch
from batchyard.sched.model.step import Result, StepKey
from batchyard.sched.model.telemetry import Readings

_decode_result, _decode_report = decoder(Result), decoder(Sampled | StepEnded)


class Spool:
    def __init__(self, loop: Loop, context: Context, report: Callable[[AnyReport], object], register: Callback) -> None:
        self._loop, self._context, self._report, self._register = loop, context, report, register
        self._running: dict[StepKey, Channel | None] = {}  # None while the tasks of a lost supervisor are killed
        self._ended: dict[StepKey, Result] = {}
        self._relaunched: set[StepKey] = set()
        self._spawner: socket.socket | None = None
        self._retired_spawners: list[subprocess.Popen[bytes]] = []
        os.makedirs(context.spool, exist_ok=True)
        self._folder = os.open(context.spool, os.O_PATH)
        for key in filter(None, map(entry_key, os.listdir(context.spool))):
            try:
                self._attach(key, connect(self._control(key)))
            except OSError:
                self._running[key] = None
                loop.after(0, partial(self._supervisor_gone, key))

    @property
    def running(self) -> tuple[StepKey, ...]:
        return tuple(self._running)

    def registration(self, facts: NodeFacts) -> Registered:
        return Registered(self._context.node, facts, self.running, tuple(self._ended.values()))

    def configure(self, context: Context) -> None:
        """For later launches. The spool itself cannot move."""
        if context != self._context and context.spool == self._context.spool:
            self._context, warm = context, self._spawner is not None
            self._close_spawner()
            if warm:
                self.warm_up()

    def obey(self, order: AnyOrder | Readings) -> None:
        if isinstance(order, Launch):
            self._launch(order)
        elif isinstance(order, Forget):
            if self._ended.pop(order.key, None):
                self._remove(order.key)
        elif channel := self._running.get(order.key):
            channel.send(order)

    def warm_up(self) -> socket.socket:
        """Starts the process that forks supervisors. It is a fresh interpreter, so it holds no key and no thread."""
        if not self._spawner:
            self._spawner, theirs = socket.socketpair()
            argv = [sys.executable, "-P", "-m", "batchyard.daemon.step.slurmstepd", self._context.spool]
            log_streams = [getattr(handler, "stream", None) for handler in log.root.handlers]
            errors = next(filter(None, reversed(log_streams)), subprocess.DEVNULL)
            with theirs:
                process = subprocess.Popen(
                    argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    cwd="/",
                    start_new_session=True,
                )
            self._retired_spawners = [each for each in self._retired_spawners if each.poll() is None] + [process]
            data = encode(self._context)
            self._spawner.sendall(len(data).to_bytes(4, "big") + data)
        return self._spawner

    def _close_spawner(self) -> None:
        if self._spawner:
            self._spawner.close()
            self._spawner = None

    def _path(self, key: StepKey, *names: str) -> str:
        return os.path.join(self._context.spool, entry_name(key), *names)

    def _control(self, key: StepKey) -> str:
        return f"/proc/self/fd/{self._folder}/{entry_name(key)}/{CONTROL}"  # a socket's path holds only 107 bytes

    def _launch(self, order: Launch) -> None:
        key = order.step.key
        if key in self._running or key in self._ended:
            return
        try:
            os.mkdir(self._path(key), 0o700)
            with listen(self._control(key)) as listener:
                os.chmod(self._control(key), 0o600)
                sock = connect(self._control(key))
                self._hand_over(listener)
        except OSError as error:
            self._finish(spool_failure(self._context, key, error))
        else:
            self._attach(key, sock).send(order)

    def _hand_over(self, listener: socket.socket) -> None:
        try:
            socket.send_fds(self.warm_up(), [b"."], [listener.fileno()])
        except OSError:  # it was killed
            self._close_spawner()
            socket.send_fds(self.warm_up(), [b"."], [listener.fileno()])

    def _attach(self, key: StepKey, sock: socket.socket) -> Channel:
        def receive(report: Sampled | StepEnded) -> None:
            if isinstance(report, StepEnded):
                channel.close()
                self._finish(report.result)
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
            with open(self._path(key, RESULT), "rb") as file:
                self._finish(_decode_result(file.read()))
        except FileNotFoundError:
            if key in self._relaunched:
                self._sweep(key)
                return
            self._relaunched.add(key)
            del self._running[key]
            self._remove(key)
            self._register()
        except (OSError, Malformed):
            self._sweep(key)

    def _sweep(self, key: StepKey) -> None:
        """Kills what is left if slurmstepd was lost as well. The step's resources are handed on only after that."""
        confinement = Confinement(self._context, key)
        left = confinement.members() | family.marked(self._path(key))
        if [pid for pid in left if family.send(pid, signal.SIGKILL)]:
            self._loop.after(0.05, lambda: self._sweep(key))
            return
        confinement.remove()
        self._finish(Result(key, Exit(1), lost=True, failure=f"its supervisor on {self._context.node} was lost"))

    def _finish(self, result: Result) -> None:
        self._running.pop(result.key, None)
        self._relaunched.discard(result.key)
        self._ended[result.key] = result
        if result.failure:
            log.error("step %s: %r", entry_name(result.key), result.failure)  # quoted, as it may name a user's file
        self._report(StepEnded(self._context.node, result))

    def _remove(self, key: StepKey) -> None:
        shutil.rmtree(self._path(key), ignore_errors=True)
