"""What a supervisor and its shim tell each other: the request and the answer of a StepService (service.py)."""

from batchyard.conf.records import OciConf, Record
from batchyard.sched.model.container import Container
from batchyard.sched.model.job import Identity
from batchyard.sched.model.snapshot import Snapshot
from batchyard.sched.model.step import StepKey


class ShimRequest(Record, frozen=True):
    container: Container
    oci: OciConf | None
    node: str
    step: StepKey
    first_task: int  # the lowest rank on this node
    user: Identity
    directory: bytes  # the user's own, for images and containers
    environment: bytes  # the first task's, packed
    daemon_path: bytes  # slurmd's PATH
    work_dir: bytes  # the step's, on the node
    script: bytes  # the path of the batch script, if the step is one
    has_gpus: bool
    snapshot: Snapshot | None  # the job's


class ContainerReady(Record, frozen=True):
    pid: int  # of the pause process
    environment: bytes  # the variables that the image or bundle sets, packed
    script: bytes  # the path of the batch script in the container
