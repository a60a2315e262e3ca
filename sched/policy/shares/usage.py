"""What each association and QOS holds, and has used."""

from batchyard.sched.policy.base import Policy


class Ledger(Policy):
    pass
