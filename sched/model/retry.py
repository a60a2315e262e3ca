"""What `sbatch --retry` asks for: how often a job runs again, after which ends, and with how much more."""

from enum import StrEnum

from batchyard.conf.records import Record
from batchyard.sched.model.resources import Count

MAX_RETRIES = 100
MAX_GROWTH = 100


class RetryCause(StrEnum):
    """The ends after which a job can be retried, by their names in --retry-on."""

    FAILURE = "failure"
    OUT_OF_MEMORY = "oom"
    TIMEOUT = "timeout"
    NODE_FAILURE = "node"


class RetryPolicy(Record, frozen=True):
    retries: Count  # after the first run
    causes: tuple[RetryCause, ...] = tuple(RetryCause)
    memory_growth: float = 1  # multiplies the memory after a run that ran out of it
    time_growth: float = 1  # multiplies the time limit after a run that reached it
