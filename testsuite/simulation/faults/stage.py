"""Simulated time, and daemons that live and die in it."""

import heapq
import itertools
import random
from collections import Counter

from batchyard.client.transport.loop import EventLoop, Timer

EPOCH = 1_800_000_000


class Crash(BaseException):
    """A SIGKILL in the middle of a callback. No handler of the daemon's catches it."""


class Stage:
    def __init__(self, seed):
        self.random, self.now, self.rough = random.Random(seed), 0.0, True
        self.counts = Counter()  # of the faults and the outcomes
        self._agenda, self._order = [], itertools.count()

    def happens(self, what, odds):
        """Whether a fault strikes now."""
        strikes = self.rough and self.random.random() < odds
        self.counts[what] += strikes
        return strikes

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def within(self, seconds, action):
        """Short delays are as likely as long ones."""
        self.after(seconds * self.random.random() ** 3, action)

    def run(self, seconds):
        end = self.now + seconds
        for _ in range(200_000):
            if not self._agenda or self._agenda[0][0] > end:
                self.now = end
                return
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        raise AssertionError("the daemons keep each other busy, and no time passes")


class Life(EventLoop):
    """The loop of one run of a daemon. What arrives at the same moment shares a turn, and so a commit."""

    def __init__(self, stage, on_crash):
        super().__init__()
        self.stage, self.on_crash, self.alive, self.paused_until = stage, on_crash, True, 0
        self._inbox = []

    def after(self, seconds, callback):
        timer = Timer(callback)
        self.stage.after(seconds, lambda: timer.callback and self.post(lambda: (timer.callback or list)()))
        return timer

    def post(self, callback=list):
        if self.alive:
            self._inbox.append(callback)
            if len(self._inbox) == 1:
                self.stage.after(self.stage.random.choice((0, 0, 0.02)), self._take_turn)

    def end(self):
        self.alive = False
        for callback in list(self._readers.values()):
            if channel := getattr(callback, "__self__", None):
                channel.close()

    def _take_turn(self):
        if self.stage.now < self.paused_until:
            self.stage.after(self.paused_until - self.stage.now + 1e-6, self._take_turn)
            return
        inbox, self._inbox = self._inbox, []
        try:
            if self.alive:
                for callback in (lambda: self.turn(wait=False), *inbox, *self.before_sleep):
                    callback()
        except Crash:
            self.on_crash()
