"""A discrete-event simulator with one seeded source of randomness, and event loops that run in its time."""

import heapq
import itertools
import random
from collections import Counter

from batchyard.client.transport.loop import EventLoop, Timer, do_nothing

EPOCH = 1_800_000_000  # the wall clock when the simulation starts
MAX_EVENTS_PER_RUN = 200_000


class Crash(BaseException):
    """A SIGKILL in the middle of a callback. No handler of the daemon's catches it."""


class Simulator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.faults_enabled = True
        self.counts = Counter()  # of the faults, and of the jobs' final states
        self._events = []  # a heap, by time and then by sequence number
        self._sequence = itertools.count()

    def fault_occurs(self, name, probability):
        occurs = self.faults_enabled and self.random.random() < probability
        self.counts[name] += int(occurs)
        return occurs

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._sequence), action))

    def within(self, seconds, action):
        """After a random delay, which is as likely to be short as long."""
        self.after(seconds * self.random.random() ** 3, action)

    def run(self, seconds):
        end = self.now + seconds
        for _ in range(MAX_EVENTS_PER_RUN):
            if not self._events or self._next_time() > end:
                self.now = end
                return
            self.now, _, action = heapq.heappop(self._events)
            action()
        raise AssertionError("the daemons keep each other busy, and no time passes")

    def _next_time(self):
        time, _, _ = self._events[0]
        return time


class SimulatedLoop(EventLoop):
    """The loop of one run of a daemon. What arrives at the same moment shares a turn, and so a commit."""

    def __init__(self, host):
        super().__init__()
        self.host = host
        self.alive = True
        self.paused_until = 0  # as by SIGSTOP
        self._simulator = host.simulator
        self._posted = []  # the callbacks of the next turn

    def after(self, seconds, callback):
        timer = Timer(callback)

        def run_unless_cancelled():
            if timer.callback:
                timer.callback()

        def post_unless_cancelled():
            if timer.callback:
                self.post(run_unless_cancelled)

        self._simulator.after(seconds, post_unless_cancelled)
        return timer

    def post(self, callback=do_nothing):
        if not self.alive:
            return
        self._posted.append(callback)
        if len(self._posted) == 1:
            self._simulator.after(self._simulator.random.choice((0, 0, 0.02)), self._take_turn)

    def kill(self):
        """Close the daemon's channels, as the end of its process would."""
        self.alive = False
        for callback in list(self._readers.values()):
            channel = getattr(callback, "__self__", None)
            if channel:
                channel.close()

    def _take_turn(self):
        if self._simulator.now < self.paused_until:
            self._simulator.after(self.paused_until - self._simulator.now + 1e-6, self._take_turn)
            return
        posted = self._posted
        self._posted = []
        if not self.alive:
            return
        try:
            self.turn(wait=False)  # for the real sockets between a spool and its supervisors
            for callback in (*posted, *self.before_sleep):
                callback()
        except Crash:
            self.host.crash()
