"""Asks the controller for a step, tells the user why it waits, and follows it to its end."""

from collections.abc import Callable
from functools import partial

from batchyard.cli.common.console import Console
from batchyard.cli.submission import TERMINATING_SIGNALS, immediate_exit_status, immediate_timeout
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.transport.loop import EventLoop, do_nothing
from batchyard.sched.model.calls import CreateStep, KillJobs, StepComponent
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.replies import BUSY, AnyAnswer, Refusal, StepUpdate, StepWaiting
from batchyard.sched.model.step import Step, step_label

_EXPLAIN_AFTER = 5  # seconds of waiting
_MAX_STEPS_NAMED = 3  # in the explanation


class StepSubscription:
    """A CreateStep call for each component. It stays open while that runs, and the controller cancels it if it closes.

    The first call creates all the components, and the others are made once it has.
    """

    def __init__(
        self,
        client: RpcClient,
        loop: EventLoop,
        console: Console,
        components: list[StepComponent],
        payload: tuple[bytes, ...],
    ) -> None:
        first, *later = components
        self._steps: dict[int, Step] = {}  # the controller's latest record of each component, by its offset
        self.on_update: Callable[[Step], object] | None = None
        self._loop = loop
        self._console = console
        self._client = client
        self._components = components
        self._job_id = first.job
        self._parent_step = first.spec.parent
        self._immediate: int | None = None  # the value of that option
        self._failure: Failure | None = None  # why the wait has ended without a step
        self._has_waited = False
        self._blocking_steps: dict[int, str] = {}  # what each of them holds, in words
        call = CreateStep(first.token, first.job, first.spec, tuple(later))
        self._calls = [Subscription(client, loop, call, partial(self._on_answer, 0), payload)]

    @property
    def steps(self) -> list[Step]:
        """The controller's latest record of each component, once the step has been created."""
        return [self._steps[offset] for offset in range(len(self._components))]

    @property
    def is_finished(self) -> bool:
        """Whether the controller has sent its last answers, which say that the step has ended."""
        return all(call.done for call in self._calls)

    @property
    def is_connected(self) -> bool:
        return any(call.connected for call in self._calls)

    def wait_until_created(self, immediate: int | None) -> list[Step]:
        self._immediate = immediate
        for number in TERMINATING_SIGNALS:
            self._loop.on_signal(number, self._on_terminating_signal)
        self._wait_for_records(1)
        for offset, later in enumerate(self._components[1:], start=1):
            call = CreateStep(later.token, later.job, later.spec, must_exist=True)
            self._calls.append(Subscription(self._client, self._loop, call, partial(self._on_answer, offset)))
        self._wait_for_records(len(self._components))
        if self._has_waited:
            self._console.info(f"Step created for StepId={self._job_id}.{step_label(self._steps[0].id)}")
        return self.steps

    def cancel_own_job(self) -> None:
        """Cancel the job, if it was made for this step. This does not wait for the answer."""
        if self._steps[0].spec.ends_job:
            Subscription(self._client, self._loop, KillJobs((JobRef(self._job_id),)), do_nothing)

    def _wait_for_records(self, count: int) -> None:
        self._loop.run(until=lambda: len(self._steps) == count or self._failure)
        if len(self._steps) < count:
            assert self._failure
            for call in self._calls:
                call.close()
            raise self._failure

    def _on_answer(self, offset: int, answer: AnyAnswer) -> None:
        if isinstance(answer, Refusal):
            self._failure = self._creation_failure(answer.message, answer.detail)
        elif isinstance(answer, StepUpdate):
            self._steps[offset] = answer.step
            if self.on_update:
                self.on_update(answer.step)
        elif isinstance(answer, StepWaiting):
            if answer.retried:
                self._console.info(f"Step completed in JobId={self._job_id}, retrying", verbosity=1)
            elif not self._has_waited:
                self._begin_waiting()
            self._has_waited = True
            self._blocking_steps = dict(answer.blocking_steps)

    def _begin_waiting(self) -> None:
        if self._immediate:
            timeout = immediate_timeout(self._immediate)
            self._loop.after(timeout, self._on_immediate_timeout)
            if not timeout:
                return
        self._console.info(f"Job {self._job_id} step creation temporarily disabled, retrying ({BUSY})")
        self._loop.after(_EXPLAIN_AFTER, self._explain_wait)

    def _explain_wait(self) -> None:
        if self._steps or not self._blocking_steps:
            return
        parent = self._parent_step
        if parent is not None and parent in self._blocking_steps:
            self._console.info(
                f"its own parent, step {self._job_id}.{parent}, holds {self._blocking_steps[parent]}:"
                " add --overlap to share it, or this step will wait for ever"
            )
            return
        causes = [f"step {self._job_id}.{step_label(step)} holds {held}" for step, held in self._blocking_steps.items()]
        if len(causes) > _MAX_STEPS_NAMED:
            causes = [*causes[:_MAX_STEPS_NAMED], "and there are more"]
        self._console.info(f"waiting, because {'; '.join(causes)}")

    def _on_terminating_signal(self) -> None:
        self._failure = Failure(f"Cancelled pending step for job {self._job_id}")

    def _on_immediate_timeout(self) -> None:
        if not self._steps:
            self._failure = self._creation_failure(BUSY, status=immediate_exit_status())

    def _creation_failure(self, message: str, detail: str = "", status: int = 1) -> Failure:
        return Failure(f"Unable to create step for job {self._job_id}: {message}", detail, status=status)
