"""Makes room for a job by evicting or suspending others."""

from batchyard.sched.policy.preemption.rules import precedence

__all__ = ["precedence"]
