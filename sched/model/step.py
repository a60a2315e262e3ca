"""Steps: everything that runs on a node for a job, including its script and its prolog and epilog."""

from msgspec import Struct

from batchyard.conf.records import Record
from batchyard.sched.model.job import SUCCESS, Exit, JobState
from batchyard.sched.model.resources import Count, Placement, Request
from batchyard.sched.model.usage import Usage

BATCH, PROLOG, EPILOG, INTERACTIVE = -1, -2, -3, -4
SPECIAL_STEPS = {BATCH: "batch", PROLOG: "prolog", EPILOG: "epilog", INTERACTIVE: "interactive"}
HOOKS = (PROLOG, EPILOG)
OUT_OF_MEMORY = Exit(0, 125)  # as in Slurm; a shell sees 253


def worst(*exits: Exit) -> Exit:
    return max(exits, key=lambda exit: (exit == OUT_OF_MEMORY, exit.status))


def step_label(step: int) -> str:
    return SPECIAL_STEPS.get(step) or str(step)


class StepKey(Record, frozen=True):
    """Names one launch on a node, for ever."""

    job: int
    run: int
    step: int


class StepSpec(Record, frozen=True):
    name: str = ""
    request: Request = Request()
    exact: bool = False  # only the CPUs asked for, and not all of the job's on its nodes
    overlap: bool = False
    external: bool = False  # sees the whole allocation and holds none of it
    inherit_gres: bool = True  # takes the job's generic resources where it names none
    relative: Count = 0
    distribution: str = "block"  # or cyclic, plane, arbitrary
    plane_size: Count = 1
    pack: bool | None = None  # None leaves it to CR_Pack_Nodes
    time_limit: Count = 0
    no_kill: bool = False
    ends_job: bool = False  # the job was made for it, so both end in one commit
    tres_bind: str = ""
    stdin: bytes = b""
    stdout: bytes = b""
    stderr: bytes = b""
    work_dir: bytes = b""  # where those three are, unless they are absolute
    submit_line: bytes = b""
    srun_host: str = ""
    srun_pid: int = 0
    parent: int | None = None  # the step that this srun runs in
    interactive: bool = False  # is to salloc's shell what the batch step is to a script


class Step(Struct, omit_defaults=True, gc=False):
    job: int
    run: int
    id: int
    spec: StepSpec
    placement: Placement
    start_time: float
    token: bytes = b""
    payload: tuple[bytes, ...] = ()
    ranks: tuple[tuple[int, ...], ...] = ()  # the tasks on each node
    holds: bool = False  # whether other steps are kept from its resources
    state: JobState = JobState.RUNNING
    unfinished: tuple[str, ...] = ()  # the nodes that have not reported its end
    stopping: JobState | None = None  # the state that it is being ended with
    end_time: float = 0
    exit: Exit = SUCCESS
    failure: str = ""
    usage: Usage = {}

    @property
    def key(self) -> StepKey:
        return StepKey(self.job, self.run, self.id)

    @property
    def nodes(self) -> list[str]:
        return [share.node for share in self.placement]

    @property
    def ntasks(self) -> int:
        return sum(share.tasks for share in self.placement)


class Result(Record, frozen=True):
    """How a step ended on one node."""

    key: StepKey
    exit: Exit = SUCCESS  # OUT_OF_MEMORY if any of its processes was killed for that
    timed_out: bool = False
    lost: bool = False  # its supervisor vanished, or the node could not start it
    failure: str = ""
    usage: Usage = {}
    node_fault: str = ""  # why the node should take no more work
