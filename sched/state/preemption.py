"""The indexes that preemption keeps. scheduler/preempt.py keeps them up to date with the jobs' records.

A job's preemption class is its partition or its QOS, as PreemptType says.
"""

from math import inf


class PreemptionState:
    def __init__(self) -> None:
        self.qos_levels: dict[str, int] = {}  # under preempt/qos, each QOS is above all those that it may preempt
        self.running: dict[str, dict[int, int]] = {}  # by preemption class: the priority of each job that has started
        self.retry_time = inf  # when PreemptExemptTime ends for a job that would otherwise have been a victim

        # Victims.
        self.leaving: dict[int, float] = {}  # those to be cancelled or requeued, each with the end of its grace time
        self.suspended_victims: set[int] = set()

        # Preemptors.
        self.nominees: set[int] = set()  # the jobs that have a nomination
        self.unconfirmed: set[int] = set()  # those of them that may no longer fit where they are nominated
        self.last_failed_nomination = -1  # `Timeline.changes` when a nomination last proved not to hold
