"""The records of a step: anything that runs on a node for a job, including its script, prolog and epilog.

The legal changes of a step's phase are listed in lifecycle/step_transitions.py.
"""

from enum import StrEnum
from signal import SIGALRM, SIGUSR1, SIGUSR2

from msgspec import Struct, field

from batchyard.conf.records import Record
from batchyard.sched.model.container import Container
from batchyard.sched.model.job import SUCCESS, Exit, JobState
from batchyard.sched.model.resources import Count, Placement, ResourceRequest
from batchyard.sched.model.usage import StepProcess, Usage

# The ids of the special steps. Those that srun creates count up from 0.
BATCH_STEP = -1
PROLOG_STEP = -2
EPILOG_STEP = -3
INTERACTIVE_STEP = -4
EXTERN_STEP = -5  # under PrologFlags=Contain: on all the job's nodes for as long as it runs, with no process of its own
SPECIAL_STEPS = {
    BATCH_STEP: "batch",
    PROLOG_STEP: "prolog",
    EPILOG_STEP: "epilog",
    INTERACTIVE_STEP: "interactive",
    EXTERN_STEP: "extern",
}
HOOKS = (PROLOG_STEP, EPILOG_STEP)  # the site's programs, and not the user's

# The components of a heterogeneous step have one number. Within a single job they still need ids of their own, so there
# each adds a multiple of this to the number.
_COMPONENT_STRIDE = 1 << 32

FORWARDED_SIGNALS = (SIGUSR1, SIGUSR2, SIGALRM)  # an srun passes these on to its tasks

OUT_OF_MEMORY = Exit(0, 125)  # as in Slurm; a shell sees 253


def worst_exit(*exits: Exit) -> Exit:
    """Out of memory is worse than any other exit. Otherwise the highest status is the worst."""
    return max(exits, key=lambda exit: (exit == OUT_OF_MEMORY, exit.status))


def component_step_id(number: int, het_offset: int) -> int:
    """The id of one component of a heterogeneous step that runs within a single job."""
    return (het_offset + 1) * _COMPONENT_STRIDE + number


def step_number(step: int) -> int:
    """The id that users know a step by, which all its components have in common."""
    return step if step < _COMPONENT_STRIDE else step % _COMPONENT_STRIDE


def names_step(named: int, step: int) -> bool:
    """Whether an id that a user gave stands for the step. A bare number stands for all its components."""
    return named in (step, step_number(step))


def step_label(step: int) -> str:
    """What follows the dot in `7.0`, `7.0+1` or `7.batch`."""
    if step >= _COMPONENT_STRIDE:
        return f"{step_number(step)}+{step // _COMPONENT_STRIDE - 1}"
    return SPECIAL_STEPS.get(step) or str(step)


class StepPhase(StrEnum):
    """Where a step is in its life. The phase is not stored: it follows from the step's other fields."""

    PENDING = "pending"  # it is asynchronous, and waits for resources
    RUNNING = "running"  # some node has not reported its end
    STOPPING = "stopping"  # as RUNNING, but its nodes have been told to kill it
    FINISHED = "finished"  # every node has reported its end


class StepKey(Record, frozen=True):
    """Identifies a step. No key is ever used twice, even by a job that is requeued."""

    job: int
    run: int
    step: int


class StepSpec(Record, frozen=True):
    """What srun asked for."""

    name: str = ""
    request: ResourceRequest = ResourceRequest()
    exact: bool = False  # only the CPUs asked for, and not all of the job's on its nodes
    overlap: bool = False
    external: bool = False  # sees the whole allocation and holds none of it
    inherit_gres: bool = True  # takes the job's generic resources where it names none
    relative: Count = 0  # how many of the job's first nodes to pass over
    distribution: str = "block"  # or cyclic, plane, arbitrary
    socket_distribution: str = ""  # how a node's CPUs go to its tasks: block, cyclic or fcyclic; empty is cyclic
    core_distribution: str = ""  # the same within a socket; empty follows `socket_distribution`
    default_cpu_bind: str = ""  # from CpuBind or TaskPluginParam; the controller sets it
    plane_size: Count = 1
    pack: bool | None = None  # None leaves it to CR_Pack_Nodes
    time_limit: Count = 0
    no_kill: bool = False
    ends_job: bool = False  # the job was made for this step, so both end in one commit
    tres_bind: str = ""
    tres_freq: str = ""
    stdin: bytes = b""
    stdout: bytes = b""
    stderr: bytes = b""
    work_dir: bytes = b""  # the directory of stdin, stdout and stderr, where those are relative
    submit_line: bytes = b""
    srun_host: str = ""
    srun_pid: int = 0
    parent: int | None = None  # the step that this srun runs in
    interactive: bool = False  # is to salloc's shell what the batch step is to a script
    container: Container | None = None
    port_count: Count | None = None  # --resv-ports; None leaves it to the step's tasks
    asynchronous: bool = False  # its srun leaves as soon as the step is accepted


class StepLayout(Record, frozen=True):
    """Where the tasks of a whole step run. A heterogeneous step lists the nodes of each component in turn.

    Two components may share a node, which is then listed twice. Each entry has a supervisor of its own.
    """

    nodes: tuple[str, ...]
    ranks: tuple[tuple[int, ...], ...]  # the tasks of each entry
    first_entry: int = 0  # where the nodes of the component that has this layout begin

    @property
    def ntasks(self) -> int:
        return sum(map(len, self.ranks))

    @property
    def ranks_by_node(self) -> dict[str, tuple[int, ...]]:
        """With each node once."""
        by_node: dict[str, tuple[int, ...]] = {}
        for node, ranks in zip(self.nodes, self.ranks, strict=True):
            by_node[node] = by_node.get(node, ()) + ranks
        return by_node


class Step(Struct, omit_defaults=True, gc=False):
    """A step that has been given its resources, or an asynchronous one that waits for them."""

    job: int
    run: int  # of the job
    id: int
    spec: StepSpec
    placement: Placement  # its resources on each node
    start_time: float  # 0 unless it has started
    token: bytes = b""  # of the RPC that created it, so that a repeated RPC makes no second step
    payload: tuple[bytes, ...] = ()  # the digests of its program and environment
    ranks: tuple[tuple[int, ...], ...] = ()  # the tasks on each node; a component's count on from the earlier ones'
    het_layout: StepLayout | None = None  # set if it is a component of a heterogeneous step
    ports: tuple[int, ...] = ()  # reserved for it on all its nodes
    holds_resources: bool = field(name="holds", default=False)  # other steps are kept from its resources
    state: JobState = JobState.RUNNING  # only lifecycle/step_transitions.py changes it
    unfinished_nodes: tuple[str, ...] = field(name="unfinished", default=())  # those that have not reported its end
    stop_cause: JobState | None = field(name="stopping", default=None)  # why its nodes were told to kill it
    end_time: float = 0
    job_suspended_before: float = 0  # for how long its job had been suspended in all when the step started
    suspended_for: float = 0  # how much of its own time its job was suspended; set when it finishes
    exit: Exit = SUCCESS  # the worst that a node has reported
    failure: str = ""  # why it could not start, in plain words
    usage: Usage = {}
    processes: tuple[StepProcess, ...] = ()  # only in the copy that answers a StatSteps

    @property
    def phase(self) -> StepPhase:
        if self.state is JobState.PENDING:
            return StepPhase.PENDING
        if self.state is not JobState.RUNNING:
            return StepPhase.FINISHED
        return StepPhase.STOPPING if self.stop_cause else StepPhase.RUNNING

    @property
    def is_numbered(self) -> bool:
        """Whether it is an ordinary step of an srun, and not one of SPECIAL_STEPS."""
        return self.id not in SPECIAL_STEPS

    @property
    def time_limit_end(self) -> float:
        """When the step reaches its own time limit; 0 if it has none."""
        return self.start_time + self.spec.time_limit if self.spec.time_limit else 0

    @property
    def key(self) -> StepKey:
        return StepKey(self.job, self.run, self.id)

    @property
    def nodes(self) -> list[str]:
        return [allocated.node for allocated in self.placement]

    @property
    def layout(self) -> StepLayout:
        return self.het_layout or StepLayout(tuple(self.nodes), self.ranks)

    @property
    def ntasks(self) -> int:
        return sum(allocated.tasks for allocated in self.placement)


class StepResult(Record, frozen=True):
    """How a step ended on one node."""

    key: StepKey
    exit: Exit = SUCCESS  # OUT_OF_MEMORY if any of its processes was killed for that
    timed_out: bool = False
    lost: bool = False  # its supervisor vanished, or the node could not start it
    # Why it could not start or could not write its output, in plain words. For an srun's step, also why it was killed
    # for its memory. Any failure stops the step on its other nodes, and a script's fails its job as a launch failure.
    failure: str = ""
    usage: Usage = {}
    node_fault: str = ""  # why the node should take no more work
