"""Keeps jobs within the limits of their associations and QOS."""

from batchyard.sched.policy.base import Policy


class Enforcement(Policy):
    pass
