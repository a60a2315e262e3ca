"""Why a job or step is as it is."""

from batchyard.sched.model.job import JobRef
from batchyard.sched.model.messages import Answer, Query


class Explain(Query, frozen=True):
    """-> Explanation."""

    job: JobRef


class Explanation(Answer, frozen=True):
    pass


AnyCall = Explain
AnyAnswer = Explanation
