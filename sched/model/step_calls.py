"""The RPCs of sattach and swait. Each docstring names the replies after an arrow."""

from batchyard.sched.model.job import JobRef
from batchyard.sched.model.messages import Rpc


class AttachToStep(Rpc, frozen=True, tag="AttachToStep"):
    """Have the supervisors of a running step connect to an sattach. -> Done."""

    step: JobRef
    address: bytes  # an encoded SrunAddress, which the controller passes on unread


class WaitForSteps(Rpc, frozen=True, tag="WaitForSteps"):
    """Wait until a job has no numbered step that is running or pending, or none with this id. -> Done.

    The step of an srun that still waits for resources has no number yet, and so does not count.
    """

    job: int
    step: int | None = None


AnyCall = AttachToStep | WaitForSteps
