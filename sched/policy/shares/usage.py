"""What each association and QOS holds, and has used."""

from batchyard.sched.policy.base import Policy


class Ledger(Policy):
    def reset(self, holder: int | str, value: float = 0) -> None:
        """sacctmgr's RawUsage, of an association (by id) with all beneath it, or of a QOS (by name)."""
