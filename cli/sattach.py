"""sattach: shares the input and output of a running step.

sattach listens as srun does, and the controller tells the step's supervisors to connect to it. Each sends its latest
output, and then whatever follows. A signal to sattach ends only sattach, and the step runs on.
"""

import signal
from collections.abc import Iterator

from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.srun.streams import LocalStreams, RawTerminalConsole
from batchyard.cli.srun.supervisors import InputForwarder, SupervisorConnections
from batchyard.cli.srun.task_states import TaskStates, describe_failure, describe_tasks
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.transport import step_io
from batchyard.client.transport.codec import encode
from batchyard.client.transport.loop import EventLoop
from batchyard.client.values import at_least, parse_job_ref
from batchyard.client.views.job_selection import JobSelection, exact_ref
from batchyard.conf.values import hostlist
from batchyard.sched.model.calls import JobFilter, ListJobs, LookUpAllocation
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.replies import BAD_JOB, Done, JobUpdate, Refused
from batchyard.sched.model.step import BATCH_STEP, EXTERN_STEP, Step, StepPhase
from batchyard.sched.model.step_calls import AttachToStep, WaitForSteps

_USAGE = "Usage: sattach [options] <jobid.stepid>"
_FILTERS = {step_io.STDIN: "input-filter", step_io.STDOUT: "output-filter", step_io.STDERR: "error-filter"}
_DETACHING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CONNECT_TIMEOUT = 30  # seconds for the supervisors to answer
_SILENCE_TIMEOUT = 2  # seconds to go on listening to a silent node, once the controller says that the step has ended

COMMAND = Command(
    "sattach",
    _USAGE,
    (
        Option("input-filter", metavar="taskid", help="send standard input only to this task", parse=at_least(0)),
        Option("output-filter", metavar="taskid", help="show only this task's standard output", parse=at_least(0)),
        Option("error-filter", metavar="taskid", help="show only this task's standard error", parse=at_least(0)),
        Option("label", "l", help="put the task's number before each line"),
        Option("layout", help="show where the tasks run, and do not attach"),
        Option("pty", help="share the terminal of a step that was started with --pty"),
        Option("quiet", "Q", help="print errors only"),
        Option("verbose", "v", help="say more", accumulates=True),
        Option("usage", "u", help="show a brief usage message"),
        *(option for option in help_options("h") if option.name != "usage"),
    ),
)


def main(argv: list[str], console: Console) -> int:
    if "usage" in COMMAND.scan(argv).values:
        write_lines([_USAGE])
        return 0
    values, operands = COMMAND.parse(argv, console)
    ref = _parse_step(operands)
    if "pty" in values and values.keys() & _FILTERS.values():
        raise Failure("don't specify both --pty and I/O filtering")
    for name, value in (("step", operands[0]), *sorted(values.items())):
        console.info(f"{name:15}: {value}", verbosity=2)

    client = RpcClient()
    steps = _find_steps(client, ref)
    if "layout" in values:
        write_lines(_layout_lines(steps))
        return 0
    _check_filters(values, steps)
    try:
        return _Attachment(client, steps, values, console).run()
    except Refused as refused:
        raise Failure(f"Unable to attach to step {operands[0]}: {refused.message}", refused.detail) from None


def _parse_step(operands: list[str]) -> JobRef:
    if len(operands) != 1:
        raise Failure("too many parameters" if operands else "no step is named", _USAGE)
    try:
        ref = parse_job_ref(operands[0])
    except ValueError:
        ref = None
    if not ref or ref.step is None:
        raise Failure("Failed to parse stepid from command line options", _USAGE)
    if ref.step in (BATCH_STEP, EXTERN_STEP):
        raise Failure("Cannot be used with extern or batch steps")
    return ref


def _find_steps(client: RpcClient, ref: JobRef) -> list[Step]:
    """The running step, or its components. The bare id of an array names the one task that has that id."""
    listing = client.list_jobs(ListJobs(JobFilter(jobs=(ref,)), steps=True))
    found = JobSelection([ref]).with_steps(listing)
    if ref.is_bare:
        found = [each for each in found if ref.id in (each.job.id, each.job.het_id)]
    found = [each for each in found if any(step.phase is not StepPhase.PENDING for step in each.steps)]
    if not found:
        raise Failure(f"Could not get job step info: {BAD_JOB}")
    if ref.tasks and len(found) > 1:
        raise Failure("sattach attaches to one step, so name one task of the array")
    return [step for each in found for step in each.steps]


def _layout_lines(steps: list[Step]) -> Iterator[str]:
    nodes = [node for step in steps for node in step.nodes]
    ranks_of_nodes = [ranks for step in steps for ranks in step.ranks]
    yield "Job step layout:"
    yield f"\t{sum(map(len, ranks_of_nodes))} tasks, {len(nodes)} nodes ({hostlist.compress(nodes)})"
    yield ""
    for index, (node, ranks) in enumerate(zip(nodes, ranks_of_nodes, strict=True)):
        yield f"\tNode {index} ({node}), {len(ranks)} task(s): " + "".join(f"{rank} " for rank in ranks)


def _check_filters(values: OptionValues, steps: list[Step]) -> None:
    for name in values.keys() & _FILTERS.values():
        if not any(values[name] in ranks for step in steps for ranks in step.ranks):
            raise Failure(f"--{name}: the step has no task {values[name]}")


class _Attachment:
    """Nodes are numbered by their position in the step's layout, and tasks by their rank."""

    def __init__(self, client: RpcClient, steps: list[Step], values: OptionValues, console: Console) -> None:
        self._client = client
        self._steps = steps
        self._values = values
        self._layout = steps[0].layout
        self._loop = EventLoop()
        self._streams = LocalStreams(self._loop, {}, terminal=step_io.STDIN if "pty" in values else None)
        self._console = RawTerminalConsole(console, self._streams)
        self._labellers: dict[tuple[int, int], step_io.LineLabeller] = {}  # by rank and stream

        # The nodes on which the step has already ended will not connect.
        self._nodes = {
            step.layout.first_entry + step.nodes.index(node) for step in steps for node in step.unfinished_nodes
        }
        self._tasks = TaskStates(rank for node in self._nodes for rank in self._layout.ranks[node])

        update = client.call(LookUpAllocation(JobRef(steps[0].job)), JobUpdate)
        self._jobs = {job.id: job for job in update.components}
        self._supervisors = SupervisorConnections(self._loop, update.settings, update.hosts)
        self._input = InputForwarder(self._streams, self._supervisors, len(self._nodes), values.get("input-filter"))
        self._has_waited_enough = False  # for the nodes that have not connected

    def run(self) -> int:
        """Returns the status of the task that ended worst."""
        address = encode(self._supervisors.srun_address)
        for step in self._steps:
            self._client.call(AttachToStep(exact_ref(self._jobs[step.job], step.id), address), Done)
        last_step = self._steps[-1]
        Subscription(self._client, self._loop, WaitForSteps(last_step.job, last_step.id), self._on_step_end)
        self._loop.after(_CONNECT_TIMEOUT, self._stop_waiting_for_nodes)
        for number in _DETACHING_SIGNALS:
            signal.signal(number, self._detach)
        self._input.is_enabled = True
        self._supervisors.start(self._on_message, on_close=self._input.acknowledge)
        try:
            self._streams.make_terminal_raw()
            self._loop.run(until=self._is_over)
        finally:
            self._streams.restore_terminal()
        if self._tasks.running:
            raise Failure(
                f"lost sight of {describe_tasks(self._tasks.running)}: "
                "their node did not answer, or their output came faster than it was read"
            )
        return self._tasks.worst_exit.status

    def _is_over(self) -> bool:
        have_all_connected = self._supervisors.ever_connected >= self._nodes
        return not self._supervisors.channels and (have_all_connected or self._has_waited_enough)

    def _on_step_end(self, _answer: object) -> None:
        self._loop.after(_SILENCE_TIMEOUT, self._stop_waiting_for_nodes)

    def _stop_waiting_for_nodes(self) -> None:
        self._has_waited_enough = True
        if silent := self._nodes - self._supervisors.ever_connected:
            self._console.error(f"no answer from {hostlist.compress([self._layout.nodes[node] for node in silent])}")
            self._nodes -= silent
            self._input.give_up_nodes(len(silent))

    def _detach(self, number: int, _frame: object) -> None:
        """Python's signal handler, so that it also ends a write that is blocked."""
        self._streams.restore_terminal()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _on_message(self, node: int, message: step_io.ToSrun) -> None:
        match message:
            case step_io.TaskOutput(rank, stream, data) if self._values.get(_FILTERS[stream], rank) == rank:
                self._streams.write(stream, self._labelled(rank, stream, data))
            case step_io.SupervisorHello():
                self._console.info(f"attached to {self._layout.nodes[node]}", verbosity=1)
                self._input.read_if_ready()
            case step_io.InputConsumed():
                self._input.acknowledge(node)
            case step_io.TasksEnded(ranks, exit):
                self._tasks.on_end(ranks, exit)
                if exit.status:
                    tasks = f"{self._layout.nodes[node]}: {describe_tasks(ranks)}"
                    self._console.error(f"{tasks}: {describe_failure(exit)}")
            case step_io.SupervisorNotice(text):
                self._console.say_unprefixed(f"slurmstepd: error: {text}")

    def _labelled(self, rank: int, stream: int, data: bytes) -> bytes:
        if "label" not in self._values:
            return data
        if (rank, stream) not in self._labellers:
            self._labellers[rank, stream] = step_io.LineLabeller(rank, self._layout.ntasks)
        return self._labellers[rank, stream].label(data)
