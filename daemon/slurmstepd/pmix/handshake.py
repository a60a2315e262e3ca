"""What a supervisor and its PMIx server tell each other: the request and the answer of a StepService (service.py)."""

from batchyard.conf.records import Record
from batchyard.sched.model.step import StepLayout


class PmixRequest(Record, frozen=True):
    mpi_type: str  # "pmix", or "pmix_vN"
    namespace: str
    layout: StepLayout
    entry: int  # of the layout, whose ranks this server has
    directory: str
    srun_fd: int


class PmixReady(Record, frozen=True):
    variables: dict[int, dict[str, str]]  # for each task, by rank
