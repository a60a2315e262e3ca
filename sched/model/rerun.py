"""The RPCs of `batchyard rerun`, and what the store recalls for them."""

from batchyard.conf.records import Record
from batchyard.conf.values.ranges import Ranges
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.messages import Answer, Query, Rpc

MAX_RUNS_PER_RPC = 100  # each may have to be read from the store, in one turn of the loop


class ReadSubmission(Query, frozen=True, tag="ReadSubmission"):
    """Fetch what is left of the payload of one record, at any age. Only its owner may. -> StoredSubmission."""

    job: int


class StoredSubmission(Answer, frozen=True, tag="StoredSubmission"):
    """The parts of a Payload. None is one that has been deleted."""

    program: bytes | None
    environment: bytes | None
    script: bytes | None
    notify: bytes | None


class EndedRun(Record, frozen=True):
    """Naming the run makes a repeated RPC harmless: once that run has a successor, there is nothing left to do."""

    job: int
    run: int
    tasks: Ranges = ()  # of a record that stands for several tasks: only these


class RerunJobs(Rpc, frozen=True, tag="Rerun"):
    """Queue a finished job, or finished tasks of one array, again with this spec and the RPC's payload. -> Done."""

    runs: tuple[EndedRun, ...]
    spec: JobSpec


class RecalledJobs(Record, frozen=True):
    """The purged records that a RerunJobs or a ModifyJobRecords names, and their array's head."""

    jobs: tuple[Job, ...] = ()
    has_other_failures: bool = False  # some other purged task of that array has failed


AnyCall = ReadSubmission | RerunJobs
AnyAnswer = StoredSubmission
