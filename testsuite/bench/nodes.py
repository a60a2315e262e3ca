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
from batchyard.sched.model.events import Heartbeat, NodeRegistered, StepEnded
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.node_commands import AckResult, LaunchStep, SetStepState
from batchyard.sched.model.step import StepResult

decode_body = decoder(link.ToNode)
BEAT = 30


class Node:
    def __init__(self, name, socket, later, lifetime, on_unknown):
        self.name, self.socket, self.later, self.lifetime, self.on_unknown = name, socket, later, lifetime, on_unknown
        self.session, self.running, self.ended, self.joined = link.LinkSession(os.urandom(8)), set(), {}, 0

    def send(self, message):
        self.socket.send(self.session.encode_next(message))

    def ask_to_join(self):
        self.session, self.joined = link.LinkSession(os.urandom(8)), 0
        self.send(Heartbeat(self.name))

    def registration(self):
        return NodeRegistered(
            self.name, NodeFacts("boot", start_time=1), tuple(self.running), tuple(self.ended.values())
        )

    def beat(self):
        self.send(Heartbeat(self.name))
        self.later(BEAT, self, self.beat)

    def end(self, key):
        if key in self.running:
            self.running.remove(key)
            self.ended[key] = StepResult(key)
            self.send(StepEnded(self.name, self.ended[key]))

    def receive(self):
        while self.socket.get(zmq.EVENTS) & zmq.POLLIN:
            envelope = link.decode_envelope(self.socket.recv())
            if envelope.session != self.session.name:
                continue
            message = decode_body(envelope.body)
            if isinstance(message, link.SessionInvitation):
                if self.joined:
                    self.on_unknown(self)
                self.session, self.joined = link.LinkSession(os.urandom(8)), time.monotonic()
                self.send(link.OpenSession(message.invitation, self.registration()))
            elif not self.session.receive_in_order(envelope):
                self.ask_to_join()
            else:
                self.obey(message.order if isinstance(message, link.TimestampedCommand) else message)

    def obey(self, order):
        if isinstance(order, LaunchStep) and (key := order.step.key) not in self.running and key not in self.ended:
            self.running.add(key)
            self.later(random.uniform(0.1, 1.9) * self.lifetime, self, lambda: self.end(key))
        elif isinstance(order, SetStepState) and order.stop:
            self.end(order.key)
        elif isinstance(order, AckResult):
            self.ended.pop(order.key, None)
        elif isinstance(order, link.ReloadConfig):
            self.send(self.registration())


def main(conf, first, count, lifetime):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    config, context, poller, timers, by_fd = load(conf).config, zmq.Context(), select.epoll(), [], {}
    context.max_sockets, keys = count + 10, read_keys(config)

    def later(seconds, node, action):
        heapq.heappush(timers, (time.monotonic() + seconds, random.random(), node, action))

    def unknown(first):
        """A real node asks to join as soon as it has reconnected. These learn of a restart from the first of them."""
        nonlocal restarted
        if first.joined > restarted:
            restarted = time.monotonic()
            for node in by_fd.values():
                if node is not first:
                    later(0, node, node.ask_to_join)

    restarted = 0
    for conf_node in config.nodes[first : first + count]:
        socket = curve.client_socket(context, keys.server, keys.client, keys.client_secret)
        socket.routing_id, socket.reconnect_ivl = conf_node.name.encode(), 2000
        socket.connect(link.endpoint(config, listening=False))
        node = by_fd[socket.fileno()] = Node(conf_node.name, socket, later, lifetime, unknown)
        poller.register(socket.fileno(), select.EPOLLIN)
        later(0, node, node.ask_to_join)
        later(random.uniform(1, BEAT), node, node.beat)
    while True:
        for fd, _ in poller.poll(max(0, timers[0][0] - time.monotonic())):
            by_fd[fd].receive()
        while timers[0][0] <= time.monotonic():
            *_, node, action = heapq.heappop(timers)
            action()
            node.receive()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
