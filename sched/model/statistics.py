"""The figures of sdiag and of the metrics endpoints."""

from batchyard.sched.model.messages import Answer, Query


class ReadStatistics(Query, frozen=True):
    """-> Statistics."""


class Statistics(Answer, frozen=True):
    pass


AnyCall = ReadStatistics
AnyAnswer = Statistics
