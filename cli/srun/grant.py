"""Asks the controller for a step, says why it waits, and follows it to its end."""

from collections.abc import Callable

from batchyard.cli.common.allocation import ENDING_SIGNALS, immediate_status
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient, Subscription, new_token
from batchyard.client.transport.loop import EventLoop
from batchyard.sched.model.calls import CreateStep
from batchyard.sched.model.replies import BUSY, AnyAnswer, Refusal, StepUpdate, StepWaiting
from batchyard.sched.model.step import Step, StepSpec, step_label

_EXPLAIN_AFTER = 5  # seconds


class Grant:
    def __init__(
        self, cluster: RpcClient, loop: EventLoop, console: Console, job: int, spec: StepSpec, blobs: tuple[bytes, ...]
    ) -> None:
        self.step: Step | None = None
        self.on_update: Callable[[Step], object] = id
        self._loop, self._console, self._job, self._parent = loop, console, job, spec.parent
        self._failure: Failure | None = None
        self._holders: tuple[tuple[int, str], ...] | None = None  # once it has had to wait
        self._immediate: int | None = None
        self.subscription = Subscription(cluster, loop, CreateStep(new_token(), job, spec), self._receive, blobs)

    def wait(self, immediate: int | None) -> Step:
        self._immediate = immediate
        for number in ENDING_SIGNALS:
            self._loop.on_signal(number, lambda: self._give_up(Failure(f"Cancelled pending step for job {self._job}")))
        self._loop.run(until=lambda: self.step or self._failure)
        if not self.step:
            assert self._failure
            self.subscription.close()
            raise self._failure
        if self._holders is not None:
            self._console.info(f"Step created for StepId={self._job}.{step_label(self.step.id)}")
        return self.step

    def _give_up(self, failure: Failure) -> None:
        self._failure = failure

    def _refusal(self, message: str, detail: str = "", status: int = 1) -> Failure:
        return Failure(f"Unable to create step for job {self._job}: {message}", detail, status=status)

    def _receive(self, answer: AnyAnswer) -> None:
        if isinstance(answer, Refusal):
            self._failure = self._refusal(answer.message, answer.detail)
        elif isinstance(answer, StepUpdate):
            self.step = answer.step
            self.on_update(answer.step)
        elif isinstance(answer, StepWaiting):
            if answer.retried:
                self._console.info(f"Step completed in JobId={self._job}, retrying", verbosity=1)
            elif self._holders is None:
                self._begin_waiting()
            self._holders = answer.blocking_steps

    def _begin_waiting(self) -> None:
        if self._immediate:
            busy = self._refusal(BUSY, status=immediate_status())
            self._loop.after(self._immediate if self._immediate > 1 else 0, lambda: self._give_up(busy))
        if self._immediate != 1:
            self._console.info(f"Job {self._job} step creation temporarily disabled, retrying ({BUSY})")
            self._loop.after(_EXPLAIN_AFTER, self._explain)

    def _explain(self) -> None:
        holders = dict(self._holders or ())
        if self.step or not holders:
            return
        if self._parent is not None and self._parent in holders:
            advice = "add --overlap to share it, or this step will wait for ever"
            self._console.info(
                f"its own parent, step {self._job}.{self._parent}, holds {holders[self._parent]}: {advice}"
            )
        else:
            named = [f"step {self._job}.{step} holds {held}" for step, held in holders.items()]
            self._console.info(f"waiting, because {'; '.join(named[:3])}" + "; and there are more" * (len(named) > 3))
