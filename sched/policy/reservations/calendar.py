"""The reservations, and the nodes that each has."""

from batchyard.sched.policy.base import Policy


class Calendar(Policy):
    pass
