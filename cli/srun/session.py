"""A running step, as srun sees it: output, input, signals and the ends of its tasks."""

import signal
import time
from functools import partial

from batchyard.cli.common.console import Console
from batchyard.cli.srun.grant import Grant
from batchyard.cli.srun.local import LocalStreams, window_size
from batchyard.cli.srun.pmi import PmiServer
from batchyard.cli.srun.supervisors import Supervisors
from batchyard.client.options import OptionValues
from batchyard.client.transport import step_io
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.conf.records import Settings
from batchyard.conf.values.ranges import format_ids
from batchyard.sched.model.job import SUCCESS, Exit, JobState
from batchyard.sched.model.step import OUT_OF_MEMORY, Step, step_label, worst_exit

_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_ENDING = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_LAST_WORDS = 2  # seconds to go on listening to a silent node, once the controller says that the step is over


def _tasks(ranks: tuple[int, ...] | set[int]) -> str:
    return f"task{'s' * (len(ranks) > 1)} {format_ids(ranks)}"


def _cause(exit: Exit) -> str | None:
    if exit == OUT_OF_MEMORY:
        return "Out Of Memory"
    return signal.strsignal(exit.signal) if exit.signal else f"Exited with exit code {exit.code}"


class Session:
    def __init__(
        self,
        loop: EventLoop,
        console: Console,
        values: OptionValues,
        settings: Settings,
        grant: Grant,
        supervisors: Supervisors,
        local: LocalStreams,
    ) -> None:
        assert grant.step
        self._loop, self._console, self._values, self._settings = loop, console, values, settings
        self._grant, self._supervisors, self._local, self._step = grant, supervisors, local, grant.step
        self._name = f"StepId={self._step.job}.{step_label(self._step.id)}"
        self._node_of = {rank: node for node, ranks in enumerate(self._step.ranks) for rank in ranks}
        self._running, self._exit = set(self._node_of), SUCCESS
        self._pmi = PmiServer(self._name.partition("=")[2], self._step.ranks, self._send_pmi, self._abort)
        self._reads_input = False
        self._unconsumed: set[int] | None = None  # the nodes that still hold the last input; None while reading
        self._terminating = self._aborted = self._abandoned = self._output_failed = False
        self._last_interrupt = self._last_heard = 0.0
        self._signalled: list[Callback] = []  # the handlers that are due
        self._writing = False

    def run(self, reads_input: bool) -> Exit:
        self._reads_input, self._unconsumed = reads_input, set()
        self._grant.on_update = self._updated
        self._updated(self._step)
        self._handle_signals()
        self._supervisors.start(self._receive, self._consumed)
        self._loop.run(until=self._over)
        self._local.close()
        step = self._grant.step or self._step
        if self._running and step.failure:
            self._console.error(f"Task launch or run for {self._name} failed: {step.failure}")
        if self._running or self._output_failed:
            return worst_exit(self._exit, step.exit, Exit(1))
        return worst_exit(self._exit, step.exit)  # it may fail though no task did: for memory, or for a full disk

    def _over(self) -> bool:
        subscription, supervisors = self._grant.subscription, self._supervisors
        if subscription.done:
            return not supervisors.open or time.monotonic() > self._last_heard + _LAST_WORDS
        # Otherwise wait for the controller, so that the next step finds these resources free.
        all_left = len(supervisors.seen) == len(self._step.placement) and not supervisors.open
        return self._abandoned or (all_left and not subscription.connected)

    def _updated(self, step: Step) -> None:
        self._last_heard = time.monotonic()
        self._loop.after(_LAST_WORDS + 0.1, self._keep_listening)
        if step.stop_cause and step.stop_cause is not JobState.FAILED and not self._aborted and self._running:
            self._aborted = True
            self._console.info(
                f"Job step aborted: Waiting up to {self._settings.kill_wait + 2} seconds for job step to finish."
            )

    def _keep_listening(self) -> None:
        if self._grant.subscription.done:
            self._loop.after(0.5, self._keep_listening)

    def _receive(self, node: int, message: step_io.ToSrun) -> None:
        match message:
            case step_io.TaskOutput(task, step_io.PMI, data):
                self._pmi.receive(task, data)
            case step_io.TaskOutput(_, number, data):
                self._write(number, data)
            case step_io.SupervisorHello():
                self._supervisors.send(node, step_io.TerminateTasks() if self._terminating else step_io.StartTasks())
                self._read_more()
            case step_io.InputConsumed():
                self._consumed(node)
            case step_io.TasksEnded(tasks, exit):
                self._tasks_ended(node, tasks, exit)
            case step_io.SupervisorNotice(text):
                self._console.say_unprefixed(f"slurmstepd: error: {text}")
        self._last_heard = time.monotonic()

    def _write(self, number: int, data: bytes) -> None:
        try:
            self._writing = True
            self._obey_signals()
            self._local.write(number, data)
        except OSError as error:
            if not isinstance(error, BrokenPipeError) and not self._output_failed:
                self._output_failed = True
                self._console.error(f"cannot write the step's output: {error.strerror}")
            if isinstance(error, BrokenPipeError) and number == step_io.STDOUT and not self._terminating:
                self._console.verbosity = -2  # as in `srun ... | head`
                self._deliver(signal.SIGPIPE)
                self._terminate()
        finally:
            self._writing = False

    def _consumed(self, node: int) -> None:
        if self._unconsumed:
            self._unconsumed.discard(node)
            self._read_more()

    def _read_more(self) -> None:
        """One piece at a time, and only once every node can take it."""
        everyone = len(self._supervisors.seen) == len(self._step.placement)
        if self._reads_input and everyone and self._unconsumed == set() and self._supervisors.open:
            self._unconsumed = None
            self._local.read_once(self._send_input)

    def _send_input(self, data: bytes) -> None:
        self._reads_input, self._unconsumed = bool(data), set(self._supervisors.open)
        self._supervisors.broadcast(step_io.TaskInput(data))

    def _send_pmi(self, rank: int, data: bytes) -> None:
        self._supervisors.send(self._node_of[rank], step_io.TaskInput(data, step_io.PMI, rank))

    def _abort(self, rank: int) -> None:
        self._console.error(f"task {rank} aborted the MPI job")
        self._loop.after(0.1, self._terminate)  # it first gets the chance to exit with its own code

    def _tasks_ended(self, node: int, tasks: tuple[int, ...], exit: Exit) -> None:
        first = len(self._running) == len(self._node_of)
        self._running.difference_update(tasks)
        self._exit = worst_exit(self._exit, exit)
        if not self._running:
            self._local.close()
        who = f"{self._step.placement[node].node}: {_tasks(tasks)}"
        if not exit.status:
            self._console.info(f"{who}: Completed", verbosity=1)
        elif self._console.verbosity > -2:
            self._console.error(f"{who}: {_cause(exit)}")
        # An MPI program cannot go on without one of its ranks.
        fatal = self._values.get("kill-on-bad-exit", self._settings.kill_on_bad_exit) or self._pmi.active.keys() & tasks
        if exit.status and fatal and self._running and not self._terminating:
            self._console.info(f"Terminating {self._name}")
            self._terminate()
        elif first and (wait := self._values.get("wait", self._settings.wait_time)):
            self._loop.after(wait, partial(self._waited, wait))

    def _waited(self, seconds: int) -> None:
        if self._running:
            self._console.error(f"First task exited {seconds}s ago")
            self._console.info(f"Terminating {self._name}")
            self._terminate()

    def _terminate(self) -> None:
        self._terminating = True
        self._supervisors.broadcast(step_io.TerminateTasks())

    def _deliver(self, number: int) -> None:
        self._supervisors.broadcast(step_io.SignalTasks(number))

    def _handle_signals(self) -> None:
        handlers = {number: partial(self._deliver, number) for number in _FORWARDED}
        handlers |= dict.fromkeys(_ENDING, partial(self._told_to_end)) | {signal.SIGINT: partial(self._interrupted)}
        for number, handler in handlers.items():
            self._loop.on_signal(number, self._obey_signals)
            if number not in self._values.get("ignore-signals", ()):
                signal.signal(number, partial(self._on_signal, handler))
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)
        if "pty" in self._values:
            fd = self._values["pty"]
            self._loop.on_signal(
                signal.SIGWINCH, lambda: self._supervisors.broadcast(step_io.ResizeTerminal(*window_size(fd)))
            )

    def _on_signal(self, handler: Callback, number: int, _: object) -> None:
        """A stalled reader keeps the loop from turning, so during a write a signal is obeyed at once."""
        self._signalled.append(handler)
        if self._writing and self._terminating and number not in _FORWARDED:
            self._local.drop_stalled_output()
        if self._writing:
            self._obey_signals()

    def _obey_signals(self) -> None:
        while self._signalled:
            self._signalled.pop(0)()

    def _told_to_end(self) -> None:
        again = self._terminating
        self._terminate()  # before the message, which may have a stalled reader too
        if again:
            self._deliver(signal.SIGKILL)
        elif not self._aborted:
            self._console.info("forcing job termination")

    def _interrupted(self) -> None:
        now, previous = time.monotonic(), self._last_interrupt
        self._last_interrupt = now
        if self._terminating:
            self._deliver(signal.SIGKILL)
            self._abandoned = True
        elif "quit-on-interrupt" in self._values:
            self._console.info("forcing job termination")
            self._deliver(signal.SIGKILL)
            self._terminating = True
        elif self._values.get("disable-status") or now - previous < 1:
            self._console.info(f"sending Ctrl-C to {self._name}")
            self._deliver(signal.SIGINT)
            if not self._values.get("disable-status"):
                self._terminating = True
                self._loop.after(0.2, self._terminate)
        else:
            self._console.info("interrupt (one more within 1 sec to abort)")
            for ranks, state in ((self._running, "running"), (self._node_of.keys() - self._running, "exited")):
                if ranks:
                    self._console.info(f"{self._name} {_tasks(ranks)}: {state}")
