"""Answers the calls that ask why."""

from batchyard.sched.policy.base import Policy


class Explainer(Policy):
    pass
