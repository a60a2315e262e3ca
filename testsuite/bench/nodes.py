"""Many simulated nodes in one process. They speak the real protocol, and their jobs only let time pass."""

import heapq
import os
import random
import resource
import select
import sys
import time

import zmq

from batchyard.client.transport import curve
from batchyard.client.transport.codec import decoder
from batchyard.conf.files.load import load
from batchyard.daemon.common import link
from batchyard.daemon.common.cluster_key import read_keys
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.node_commands import AckResult, LaunchStep, SetStepState
from batchyard.sched.model.node_reports import Heartbeat, NodeRegistered, StepEnded
from batchyard.sched.model.step import StepResult

HEARTBEAT_INTERVAL = 30  # seconds

decode_message = decoder(link.ToNode)


class SimulatedNode:
    def __init__(self, name, socket, pool):
        self.name = name
        self.socket = socket
        self.session = link.LinkSession(os.urandom(8))
        self.session_opened_at = 0  # 0 until the controller has invited it
        self._pool = pool
        self._running = set()  # the keys of its steps
        self._results = {}  # by key, those that the controller has not acknowledged

    def request_session(self):
        """The controller answers a heartbeat in a session that it does not know with an invitation."""
        self.session = link.LinkSession(os.urandom(8))
        self.session_opened_at = 0
        self._send(Heartbeat(self.name))

    def send_heartbeats(self):
        self._send(Heartbeat(self.name))
        self._pool.after(HEARTBEAT_INTERVAL, self, self.send_heartbeats)

    def receive(self):
        while self.socket.get(zmq.EVENTS) & zmq.POLLIN:
            envelope = link.decode_envelope(self.socket.recv())
            if envelope.session != self.session.id:
                continue
            message = decode_message(envelope.body)
            if isinstance(message, link.SessionInvitation):
                self._open_session(message.invitation)
            elif not self.session.receive_in_order(envelope):
                self.request_session()
            elif isinstance(message, link.TimestampedCommand):
                self._handle(message.command)
            else:
                self._handle(message)

    def _send(self, message):
        self.socket.send(self.session.encode_next(message))

    def _registration(self):
        facts = NodeFacts("boot", start_time=1)
        return NodeRegistered(self.name, facts, tuple(self._running), tuple(self._results.values()))

    def _open_session(self, invitation):
        if self.session_opened_at:
            self._pool.on_session_lost(self)
        self.session = link.LinkSession(os.urandom(8))
        self.session_opened_at = time.monotonic()
        self._send(link.OpenSession(invitation, self._registration()))

    def _handle(self, command):
        if isinstance(command, LaunchStep):
            self._start_step(command.step.key)
        elif isinstance(command, SetStepState) and command.stop:
            self._end_step(command.key)
        elif isinstance(command, AckResult):
            self._results.pop(command.key, None)
        elif isinstance(command, link.ReloadConfig):
            self._send(self._registration())

    def _start_step(self, key):
        if key not in self._running and key not in self._results:
            self._running.add(key)
            self._pool.after(random.uniform(0.1, 1.9) * self._pool.mean_job_seconds, self, lambda: self._end_step(key))

    def _end_step(self, key):
        if key in self._running:
            self._running.remove(key)
            self._results[key] = StepResult(key)
            self._send(StepEnded(self.name, self._results[key]))


class NodePool:
    """The nodes of this process, and their loop."""

    def __init__(self, config, names, mean_job_seconds):
        self.mean_job_seconds = mean_job_seconds
        self._context = zmq.Context()
        self._context.max_sockets = len(names) + 10
        self._poller = select.epoll()
        self._timers = []  # a heap
        self._nodes = {}  # by descriptor
        self._last_restart = 0  # of the controller
        keys = read_keys(config)
        for name in names:
            socket = curve.client_socket(self._context, keys.server, keys.client, keys.client_secret)
            socket.routing_id = name.encode()
            socket.reconnect_ivl = 2000
            socket.connect(link.endpoint(config, listening=False))
            node = SimulatedNode(name, socket, self)
            self._nodes[socket.fileno()] = node
            self._poller.register(socket.fileno(), select.EPOLLIN)
            self.after(0, node, node.request_session)
            self.after(random.uniform(1, HEARTBEAT_INTERVAL), node, node.send_heartbeats)

    def after(self, seconds, node, action):
        tie_breaker = random.random()
        heapq.heappush(self._timers, (time.monotonic() + seconds, tie_breaker, node, action))

    def on_session_lost(self, first):
        """A real node asks for a session as soon as it has reconnected. These learn of a restart from the first."""
        if first.session_opened_at > self._last_restart:
            self._last_restart = time.monotonic()
            for node in self._nodes.values():
                if node is not first:
                    self.after(0, node, node.request_session)

    def run(self):
        while True:
            for fd, _ in self._poller.poll(max(0, self._seconds_to_next_timer())):
                self._nodes[fd].receive()
            while self._seconds_to_next_timer() <= 0:
                *_, node, action = heapq.heappop(self._timers)
                action()
                node.receive()  # sending may have swallowed the descriptor's edge

    def _seconds_to_next_timer(self):
        due_time, *_ = self._timers[0]
        return due_time - time.monotonic()


def main(conf, first, count, mean_job_seconds):
    _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
    config = load(conf).config
    NodePool(config, [node.name for node in config.nodes[first : first + count]], mean_job_seconds).run()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
