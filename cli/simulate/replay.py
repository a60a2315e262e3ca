"""Replays a trace through the real core: a discrete-event simulation of the clock, the users and the nodes.

Time jumps to the earliest of three things: the next submission, the core's `wake_time`, and the end of a running step.
The simulated nodes obey the core's commands at once. A step runs for as long as its job did in the trace, not counting
any time that it is suspended; a job that is requeued starts again from the beginning.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.cli.simulate.trace import TraceJob
from batchyard.conf.records import Config
from batchyard.sched.core import Core
from batchyard.sched.model import calls, events, node_reports
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.node_commands import LaunchStep, SetStepState
from batchyard.sched.model.replies import JobSubmitted, Refusal
from batchyard.sched.model.step import StepKey, StepResult

_EPOCH = 10**9  # the time of the first submission; the core takes a time of 0 for "not yet"
_FIRST_UID = 100_000


@dataclass(slots=True)
class SimulatedJob:
    """What became of one job of the trace."""

    traced: TraceJob
    submit_time: float
    start_time: float = 0  # of its first run; 0 if it never started
    end_time: float = 0
    cpu_seconds: float = 0
    gpu_seconds: float = 0
    state: JobState = JobState.PENDING


@dataclass(slots=True)
class ReplayResult:
    jobs: dict[int, SimulatedJob] = field(default_factory=dict)  # by job id
    refusals: Counter[str] = field(default_factory=Counter)  # by cause
    # The time in which some job waited while more were still to be submitted, and what was used in that time.
    waiting_seconds: float = 0
    waiting_cpu_seconds: float = 0
    waiting_gpu_seconds: float = 0


@dataclass(slots=True)
class _SimulatedStep:
    node: str
    cpus: int
    gpus: float
    seconds_left: float  # as of when it last started, resumed or was suspended
    running_since: float = 0  # 0 while it is suspended
    end_time: float = 0  # likewise


class _ScheduledEnd(NamedTuple):
    """An entry of the heap of ends. It is stale if the step's `end_time` has changed since."""

    time: float
    sequence: int  # it keeps ends of equal time in order
    key: StepKey


def _simulated_config(config: Config) -> Config:
    """Drop what only real nodes could do: prologs and epilogs, power saving, and autoscaling."""
    settings = replace(
        config.settings,
        min_job_age=1,
        max_job_count=2**31,
        prolog=(),
        epilog=(),
        controller_prolog=(),
        controller_epilog=(),
        resume_program="",
        suspend_program="",
    )
    nodes = tuple(replace(node, type="") for node in config.nodes)
    return replace(config, settings=settings, nodes=nodes, node_types=())


class TraceReplay:
    def __init__(self, config: Config, stored: events.StoredState, progress: Callable[[int], object]) -> None:
        """`progress` is called with 1 for each job that is finished or refused."""
        config = _simulated_config(config)
        self._now = float(_EPOCH)
        self._core = Core(config, frozenset({0}), stored, self._now, watch_nodes=False)
        self._progress = progress
        self._result = ReplayResult()
        self._users: dict[str, Identity] = {}
        self._steps: dict[StepKey, _SimulatedStep] = {}
        self._ends: list[_ScheduledEnd] = []  # a heap
        self._sequence = itertools.count()
        self._busy_cpus = 0
        self._busy_gpus = 0.0
        self._more_to_submit = True
        for node in config.nodes:
            self._handle(node_reports.NodeRegistered(node.name, NodeFacts("simulated", start_time=self._now)))

    def run(self, trace: list[TraceJob]) -> ReplayResult:
        """Submit the jobs, and go on until nothing runs and nothing that waits could start."""
        for job in trace:
            submit_time = _EPOCH + job.submit_time - trace[0].submit_time
            while (time := self._next_event_time()) < submit_time:
                self._take_event(time)
            self._advance_clock(submit_time)
            self._submit(job)
        self._more_to_submit = False
        while (time := self._next_event_time()) < inf:
            if not self._steps and time > self._now + 1:  # the core may wake for ever, but will start nothing more
                break
            self._take_event(time)
        return self._result

    # The clock

    def _next_event_time(self) -> float:
        return min(self._core.wake_time, self._ends[0].time if self._ends else inf)

    def _take_event(self, time: float) -> None:
        """Move on to the time of the next event, and end a step or give the core its Tick."""
        self._advance_clock(time)
        if self._ends and self._ends[0].time <= time:
            end = heapq.heappop(self._ends)
            if end.key in self._steps and self._steps[end.key].end_time == end.time:
                self._end_step(end.key)
        else:
            self._handle(events.Tick())

    def _advance_clock(self, time: float) -> None:
        seconds = time - self._now
        if seconds <= 0:
            return
        self._now = time
        if self._more_to_submit and self._core.cluster.queue.classes_of:
            self._result.waiting_seconds += seconds
            self._result.waiting_cpu_seconds += seconds * self._busy_cpus
            self._result.waiting_gpu_seconds += seconds * self._busy_gpus

    # The users

    def _submit(self, job: TraceJob) -> None:
        """A partition that the simulated conf lacks is dropped, so that the job gets the default one."""
        known = self._core.cluster.node_table.partitions
        spec = replace(job.spec, partitions=tuple(name for name in job.spec.partitions if name in known))
        if job.user not in self._users:
            uid = _FIRST_UID + len(self._users)
            self._users[job.user] = Identity(uid, uid, name=job.user)
        effects = self._core.handle(events.RpcReceived(1, self._users[job.user], calls.SubmitJob(b"", spec)), self._now)
        for effect in effects:
            if not isinstance(effect, events.SendReply):
                continue
            if isinstance(effect.answer, JobSubmitted):
                self._result.jobs[effect.answer.job] = SimulatedJob(job, self._now)
            elif isinstance(effect.answer, Refusal):
                self._result.refusals[effect.answer.detail or effect.answer.message] += 1
                self._progress(1)
        self._carry_out(effects)

    # The core's effects

    def _handle(self, event: events.Event) -> None:
        self._carry_out(self._core.handle(event, self._now))

    def _carry_out(self, effects: list[events.Effect]) -> None:
        for effect in effects:
            if type(effect) is events.SendToNode:
                command = effect.command
                if type(command) is LaunchStep:
                    self._launch_step(effect.node, command.job, command.step.key)
                elif type(command) is SetStepState and command.key in self._steps:
                    self._set_step_state(command)
            elif type(effect) is events.SaveJob and effect.job.finished and effect.job.state is not JobState.REQUEUED:
                self._record_end(effect.job)

    def _record_end(self, job: Job) -> None:
        simulated = self._result.jobs[job.id]
        if not simulated.end_time:  # a finished job may be saved more than once
            self._progress(1)
        simulated.end_time = job.end_time
        simulated.state = job.state

    # The nodes

    def _launch_step(self, node: str, job: Job, key: StepKey) -> None:
        simulated = self._result.jobs[job.id]
        simulated.start_time = simulated.start_time or self._now
        cpus = sum(allocation.cpu_count for allocation in job.placement)
        gpus = sum(gres.gpus for allocation in job.placement for gres in allocation.gres)
        step = _SimulatedStep(node, cpus, gpus, simulated.traced.run_time)
        self._steps[key] = step
        self._resume_step(key, step)

    def _set_step_state(self, command: SetStepState) -> None:
        step = self._steps[command.key]
        if command.stop:
            self._schedule_end(command.key, step, self._now)
        elif command.suspended and step.running_since:
            self._suspend_step(command.key, step)
        elif not command.suspended and not step.running_since:
            self._resume_step(command.key, step)

    def _resume_step(self, key: StepKey, step: _SimulatedStep) -> None:
        step.running_since = self._now
        self._busy_cpus += step.cpus
        self._busy_gpus += step.gpus
        self._schedule_end(key, step, self._now + step.seconds_left)

    def _suspend_step(self, key: StepKey, step: _SimulatedStep) -> None:
        """Stop the step from running, and charge its job for the time that it ran."""
        seconds = self._now - step.running_since
        simulated = self._result.jobs[key.job]
        simulated.cpu_seconds += seconds * step.cpus
        simulated.gpu_seconds += seconds * step.gpus
        step.seconds_left -= seconds
        step.running_since = 0
        step.end_time = 0
        self._busy_cpus -= step.cpus
        self._busy_gpus -= step.gpus

    def _schedule_end(self, key: StepKey, step: _SimulatedStep, time: float) -> None:
        step.end_time = time
        heapq.heappush(self._ends, _ScheduledEnd(time, next(self._sequence), key))

    def _end_step(self, key: StepKey) -> None:
        step = self._steps.pop(key)
        if step.running_since:
            self._suspend_step(key, step)
        self._handle(node_reports.StepEnded(step.node, StepResult(key)))
