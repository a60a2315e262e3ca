"""A running step, as srun sees it: output, input, signals and the ends of its tasks.

srun hears from two sides. Each node's supervisor sends its tasks' output and exits, and the controller says when the
step is being stopped and when it has ended. Either may be first, and either may go away. Normally srun returns only
when the controller has ended the step, so that the next step finds the resources free, and every supervisor has
closed its connection, so that no output is lost.

Writing output blocks, which is how a slow reader holds the tasks back. The event loop does not turn meanwhile, so a
signal that comes during a write is handled at once, inside Python's signal handler.
"""

import os
import signal
import time
from functools import partial

from batchyard.cli.common.console import Console
from batchyard.cli.srun import mpi
from batchyard.cli.srun.step_subscription import StepSubscription
from batchyard.cli.srun.streams import LocalStreams, window_size
from batchyard.cli.srun.supervisors import InputForwarder, SupervisorConnections
from batchyard.cli.srun.task_states import TaskStates, describe_failure, describe_tasks
from batchyard.client.options import OptionValues
from batchyard.client.transport import step_io
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Settings
from batchyard.sched.model.job import Exit, JobState
from batchyard.sched.model.step import FORWARDED_SIGNALS, Step, step_label, step_number, worst_exit

_TERMINATING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SILENCE_TIMEOUT = 2  # seconds to go on listening to a silent node, once the controller says that the step has ended
_SECOND_INTERRUPT_SECONDS = 1  # a second Ctrl-C within this time aborts the step
_SILENT = -2  # a verbosity below that of --quiet, at which even the tasks' failures are not reported


class RunningStep:
    """Nodes are numbered by their position in the step's layout, and tasks by their rank."""

    def __init__(
        self,
        loop: EventLoop,
        console: Console,
        values: OptionValues,
        settings: Settings,
        subscription: StepSubscription,
        supervisors: SupervisorConnections,
        streams: list[LocalStreams],
    ) -> None:
        """`streams` has those of each component. The first has the input and the terminal."""
        steps = subscription.steps
        layout = steps[0].layout
        step_id = f"{steps[0].job}.{step_label(step_number(steps[0].id))}"
        self._loop = loop
        self._console = console
        self._values = values
        self._settings = settings
        self._subscription = subscription
        self._supervisors = supervisors
        self._streams = streams[0]
        self._all_streams = streams
        self._streams_of_node = [own for own, step in zip(streams, steps, strict=True) for _ in step.placement]
        self._layout = layout
        self._name = f"StepId={step_id}"
        self._node_of_rank = {rank: node for node, ranks in enumerate(layout.ranks) for rank in ranks}
        self._input = InputForwarder(streams[0], supervisors, len(layout.nodes))
        mpi_type = values.get("mpi", settings.mpi_default)
        self._pmi = mpi.process_manager(mpi_type, step_id, layout, self._send_pmi, self._on_mpi_abort)

        self._tasks = TaskStates(self._node_of_rank)
        self._last_reported_exit: Exit | None = None
        self._is_terminating = False  # srun has told the supervisors to end the tasks
        self._is_aborted = False  # the step is being stopped, and the user has been told
        self._is_abandoned = False  # the user has insisted with Ctrl-C, so srun waits no longer
        self._output_failed = False  # some output was lost, so the step counts as failed
        self._is_writing = False
        self._pending_signals: list[int] = []  # received, and not handled yet
        self._last_interrupt_time = 0.0
        self._last_message_time = 0.0  # from the controller or any supervisor

    def run(self, forwards_input: bool) -> Exit:
        self._input.is_enabled = forwards_input
        self._subscription.on_update = self._on_step_update
        for step in self._subscription.steps:
            self._on_step_update(step)
        self._install_signal_handlers()
        self._supervisors.start(self._on_supervisor_message, on_close=self._input.acknowledge)
        self._loop.run(until=self._is_over)
        self._streams.restore_terminal()

        steps = self._subscription.steps
        for step in steps:
            if self._tasks.running and step.failure:
                self._console.error(f"Task launch or run for {self._name} failed: {step.failure}")
        if self._pmi.abort_status:  # the other ranks were only killed for that
            return Exit(self._pmi.abort_status % 256 or 1)
        # The step may fail though no task did: for memory, or for a full disk.
        exit = worst_exit(self._tasks.worst_exit, *(step.exit for step in steps))
        if self._tasks.running or self._output_failed:
            return worst_exit(exit, Exit(1))
        return exit

    def _is_over(self) -> bool:
        supervisors = self._supervisors
        if self._subscription.is_finished:
            return not supervisors.channels or time.monotonic() > self._last_message_time + _SILENCE_TIMEOUT
        if self._is_abandoned:
            return True
        all_nodes_done = len(supervisors.ever_connected) == len(self._layout.nodes) and not supervisors.channels
        return all_nodes_done and not self._subscription.is_connected  # the controller is away, so do not wait for it

    # From the controller

    def _on_step_update(self, step: Step) -> None:
        self._last_message_time = time.monotonic()
        self._loop.after(_SILENCE_TIMEOUT + 0.1, self._wake_for_silence_timeout)
        is_being_stopped = step.stop_cause and step.stop_cause is not JobState.FAILED
        if is_being_stopped:
            self._announce_abort()
        if step.het_layout and step.stop_cause in (JobState.FAILED, JobState.NODE_FAIL) and not self._is_terminating:
            self._terminate()  # the other components' tasks would wait for these for ever

    def _announce_abort(self) -> None:
        if self._tasks.running and not self._is_aborted:
            self._is_aborted = True
            seconds = self._settings.kill_wait + 2
            self._console.info(f"Job step aborted: Waiting up to {seconds} seconds for job step to finish.")

    def _wake_for_silence_timeout(self) -> None:
        """Keep the loop turning once the step has ended, so that `_is_over` notices the timeout."""
        if self._subscription.is_finished:
            self._loop.after(0.5, self._wake_for_silence_timeout)

    # From the supervisors

    def _on_supervisor_message(self, node: int, message: step_io.ToSrun) -> None:
        match message:
            case step_io.TaskOutput(rank, step_io.PMI, data):
                self._pmi.receive(rank, data)
            case step_io.TaskOutput(_, stream, data):
                self._write_output(self._streams_of_node[node], stream, data)
            case step_io.SupervisorHello():
                self._supervisors.send(node, step_io.TerminateTasks() if self._is_terminating else step_io.StartTasks())
                self._input.read_if_ready()
                started = f"Node {self._layout.nodes[node]}, {len(self._layout.ranks[node])} tasks started"
                self._console.info(started, verbosity=1)
            case step_io.InputConsumed():
                self._input.acknowledge(node)
            case step_io.TasksEnded(ranks, exit):
                self._on_tasks_ended(node, ranks, exit)
                self._pmi.on_ranks_ended(ranks)
            case step_io.SupervisorNotice(text):
                self._console.say_unprefixed(f"slurmstepd: error: {text}")
        self._last_message_time = time.monotonic()

    def _write_output(self, streams: LocalStreams, stream: int, data: bytes) -> None:
        try:
            self._is_writing = True
            self._handle_pending_signals()
            streams.write(stream, data)
        except BrokenPipeError:
            if stream == step_io.STDOUT and not self._is_terminating:  # as in `srun ... | head`
                self._console.verbosity = _SILENT
                self._signal_tasks(signal.SIGPIPE)
                self._terminate()
        except OSError as error:
            if not self._output_failed:
                self._output_failed = True
                self._console.error(f"cannot write the step's output: {error.strerror}")
        finally:
            self._is_writing = False

    def _on_tasks_ended(self, node: int, ranks: tuple[int, ...], exit: Exit) -> None:
        are_first_to_end = not self._tasks.any_has_ended
        self._tasks.on_end(ranks, exit)
        if not self._tasks.running:
            self._streams.restore_terminal()

        count = f"{len(ranks)} tasks" if len(ranks) > 1 else "1 task"
        wait_status = exit.signal or exit.code << 8
        self._console.info(
            f"Received task exit notification for {count} of {self._name} (status={wait_status:#06x}).", verbosity=1
        )
        tasks = f"{self._layout.nodes[node]}: {describe_tasks(ranks)}"
        if not exit.status:
            self._console.info(f"{tasks}: Completed", verbosity=1)
        elif self._console.verbosity > _SILENT and not self._repeats_last_failure(exit):
            self._console.error(f"{tasks}: {describe_failure(exit)}")
            self._last_reported_exit = exit

        wait_seconds = self._values.get("wait", self._settings.wait_time)
        if exit.status and self._failure_ends_step(ranks) and not self._is_terminating:
            self._console.info(f"Terminating {self._name}")
            self._terminate(task_failed=True)
        elif are_first_to_end and wait_seconds:
            self._loop.after(wait_seconds, partial(self._on_wait_timeout, wait_seconds))

    def _repeats_last_failure(self, exit: Exit) -> bool:
        """Whether the user has asked to hear only once of successive failures that are alike."""
        is_asked_for = os.environ.get("SLURM_SRUN_REDUCE_TASK_EXIT_MSG", "0") not in ("", "0")
        return is_asked_for and exit == self._last_reported_exit

    def _failure_ends_step(self, ranks: tuple[int, ...]) -> bool:
        if self._values.get("kill-on-bad-exit", self._settings.kill_on_bad_exit):
            return True
        return any(map(self._pmi.is_initialized, ranks))  # an MPI program cannot go on without one of its ranks

    def _on_wait_timeout(self, seconds: int) -> None:
        if self._tasks.running:
            self._console.info(f"First task exited {seconds}s ago")
            self._show_task_states()
            self._console.info(f"Terminating {self._name}")
            self._announce_abort()
            self._kill()

    def _on_mpi_abort(self, reason: str) -> None:
        if self._is_terminating or self._is_aborted:
            return
        self._console.error(reason)
        self._loop.after(0.1, self._terminate)  # the task first gets the chance to exit with its own code

    # To the supervisors

    def _terminate(self, task_failed: bool = False) -> None:
        self._is_terminating = True
        self._supervisors.broadcast(step_io.TerminateTasks(task_failed))

    def _kill(self) -> None:
        self._is_terminating = True
        self._signal_tasks(signal.SIGKILL)

    def _signal_tasks(self, number: int) -> None:
        self._supervisors.broadcast(step_io.SignalTasks(number))

    def _send_pmi(self, rank: int, data: bytes) -> None:
        self._supervisors.send(self._node_of_rank[rank], step_io.TaskInput(data, step_io.PMI, rank))

    def _send_window_size(self) -> None:
        rows, columns = window_size(self._values["pty"])
        self._supervisors.broadcast(step_io.ResizeTerminal(rows, columns))

    # Signals to srun

    def _install_signal_handlers(self) -> None:
        for number in (*FORWARDED_SIGNALS, *_TERMINATING_SIGNALS, signal.SIGINT):
            self._loop.on_signal(number, self._handle_pending_signals)  # by itself, this only wakes the loop
            if number not in self._values.get("ignore-signals", ()):
                signal.signal(number, self._record_signal)
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)
        if "pty" in self._values:
            self._loop.on_signal(signal.SIGWINCH, self._send_window_size)

    def _record_signal(self, number: int, _frame: object) -> None:
        """Python's signal handler. It leaves the signal to the loop, unless a write keeps the loop from turning."""
        self._pending_signals.append(number)
        if not self._is_writing:
            return
        if self._is_terminating and number not in FORWARDED_SIGNALS:
            for streams in self._all_streams:
                streams.discard_stalled_output()
        self._handle_pending_signals()

    def _handle_pending_signals(self) -> None:
        while self._pending_signals:
            number = self._pending_signals.pop(0)
            if number == signal.SIGINT:
                self._on_interrupt()
            elif number in _TERMINATING_SIGNALS:
                self._on_terminating_signal(number)
            else:
                self._signal_tasks(number)

    def _on_terminating_signal(self, number: int) -> None:
        """Only a first SIGTERM leaves the tasks time to end by themselves."""
        was_terminating = self._is_terminating
        if was_terminating or number != signal.SIGTERM:
            self._signal_tasks(signal.SIGKILL)
        self._terminate()  # before the message, whose reader may be stalled too
        if not was_terminating and not self._is_aborted:
            self._console.info("forcing job termination")
            self._announce_abort()

    def _on_interrupt(self) -> None:
        """As in Slurm, one Ctrl-C shows the tasks' states, a quick second one aborts the step, and a third kills it."""
        now = time.monotonic()
        is_repeat = now - self._last_interrupt_time < _SECOND_INTERRUPT_SECONDS
        self._last_interrupt_time = now
        if self._is_terminating:
            self._signal_tasks(signal.SIGKILL)
            self._is_abandoned = True
        elif "quit-on-interrupt" in self._values:
            self._kill()
            self._abort()
        elif self._values.get("disable-status"):
            self._forward_interrupt()
        elif is_repeat:
            self._forward_interrupt()
            self._abort()
        else:
            self._console.info("interrupt (one more within 1 sec to abort)")
            self._show_task_states()

    def _abort(self) -> None:
        self._subscription.cancel_own_job()  # or it would count as failed
        self._terminate()
        self._console.info("forcing job termination")
        self._announce_abort()

    def _forward_interrupt(self) -> None:
        self._console.info(f"sending Ctrl-C to {self._name}")
        self._signal_tasks(signal.SIGINT)

    def _show_task_states(self) -> None:
        for line in self._tasks.describe():
            self._console.info(f"{self._name} {line}")
