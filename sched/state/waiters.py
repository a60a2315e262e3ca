"""The RPCs that stay open until something happens to a job: those of srun, salloc and sbatch --wait."""

from batchyard.sched.model.events import SendReply
from batchyard.sched.model.replies import AnyAnswer
from batchyard.sched.state.effects import Effects


class Waiters:
    """Who waits on which job. The RPCs that wait on a step are in its job's Allocation, and in `job_of_rpc`."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        # The job id of every open RPC, by the RPC's id.
        self.job_of_rpc: dict[int, int] = {}
        # By job id: the RPCs that are told of each change to the job.
        self.attached: dict[int, set[int]] = {}
        # By job id: the RPCs that are answered when the job, or its whole array, has finished.
        self.awaiting_end: dict[int, set[int]] = {}
        # By job id: when a job of srun or salloc is cancelled, unless its command has attached to it by then.
        self.attach_deadlines: dict[int, float] = {}

    def reply(self, rpc_id: int, answer: AnyAnswer, last: bool = True) -> None:
        """Send an answer. The last one closes the RPC."""
        self._effects.append(SendReply(rpc_id, answer, last))
        if last:
            self.job_of_rpc.pop(rpc_id, None)
