"""Counts what the core does."""

from batchyard.sched.policy.base import Policy


class Counts(Policy):
    pass
