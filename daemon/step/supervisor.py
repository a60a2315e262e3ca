"""Runs one launch: takes the node daemon's orders, and leaves the result in the spool."""

import contextlib
import os
import signal
import socket
import sys

from batchyard.client.wire.channel import Channel, serve
from batchyard.client.wire.codec import Malformed, decoder, encode
from batchyard.client.wire.loop import Loop
from batchyard.daemon.step.confinement import MASKS
from batchyard.daemon.step.context import RESULT, Context, entry_name
from batchyard.daemon.step.plan import Plan
from batchyard.daemon.step.run import LAUNCH_FAILURE, Run, describe
from batchyard.sched.model.events import Sampled, StepEnded
from batchyard.sched.model.job import State
from batchyard.sched.model.orders import AnyOrder, Launch, Sample
from batchyard.sched.model.step import Result

_decode_order = decoder(AnyOrder)
_HURRY = 2  # seconds between SIGTERM and SIGKILL when the supervisor itself is told to end


class Supervisor:
    def __init__(self, context: Context, listener: socket.socket) -> None:
        self._context, self._listener, self._loop = context, listener, Loop()
        self._daemon: Channel | None = None
        self._run: Run | None = None
        self._done = False

    def run(self) -> bool:
        """Says whether this process is as it was before, and so can take another launch."""
        self._loop.on_signal(signal.SIGCHLD, lambda: self._run.reap() if self._run else None)
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.on_signal(number, lambda: self._run.stop(State.CANCELLED, _HURRY) if self._run else None)
        serve(self._loop, self._listener, self._accept)
        self._loop.run(until=lambda: self._done)
        self._listener.close()
        if self._daemon:
            self._daemon.close()
        self._loop.close()
        os.umask(0o022)
        return self._context.confinement != MASKS and "zmq" not in sys.modules

    def _accept(self, sock: socket.socket) -> None:
        """The node daemon connects again after each of its restarts."""

        def closed() -> None:
            self._done |= self._run is None  # nothing was started, so it can be launched afresh

        if self._daemon:
            self._daemon.close()
        self._daemon = Channel(self._loop, sock, _decode_order, self._obey, closed)

    def _obey(self, order: AnyOrder) -> None:
        if isinstance(order, Launch):
            self._launch(order)
        elif self._run and isinstance(order, Sample) and self._daemon:
            self._run.tasks.sample()
            self._daemon.send(Sampled(self._context.node, order.key, self._run.tasks.usage()))
        elif self._run:
            self._run.obey(order)

    def _launch(self, launch: Launch) -> None:
        key = launch.step.key
        path = os.path.join(self._context.spool, entry_name(key), RESULT)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

        def finish(result: Result) -> None:
            with contextlib.suppress(OSError):  # with a full disk, the message alone must do
                os.write(fd, encode(result))
            os.close(fd)
            if self._daemon:
                self._daemon.send(StepEnded(self._context.node, result))
            self._done = True

        try:
            self._run = Run(self._loop, Plan(self._context, launch), finish)
        except (OSError, ValueError, LookupError, Malformed) as error:
            finish(Result(key, LAUNCH_FAILURE, failure=describe(error)))
        else:
            self._run.begin(launch.steer)
