"""Stands in for the clock, the users and the nodes round the real core."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from batchyard.cli.simulate.trace import Entry
from batchyard.conf.records import Config
from batchyard.sched.core import Core
from batchyard.sched.model import calls, events
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.node_commands import LaunchStep, SetStepState
from batchyard.sched.model.replies import JobSubmitted, Refusal
from batchyard.sched.model.step import StepKey, StepResult

_EPOCH = 10**9  # the core takes a time of 0 for "not yet"
_FIRST_UID = 100_000


@dataclass(slots=True)
class Fate:
    """Of one job."""

    entry: Entry
    submit: float
    start: float = 0  # of its first run
    end: float = 0
    cpu_seconds: float = 0
    gpu_seconds: float = 0
    state: JobState = JobState.PENDING


@dataclass(slots=True)
class _Run:
    node: str
    cpus: int
    gpus: float
    left: float  # of its work, when it last started or resumed
    since: float  # 0 while it is suspended
    due: float = 0


@dataclass(slots=True)
class Outcome:
    fates: dict[int, Fate] = field(default_factory=dict)
    refusals: Counter[str] = field(default_factory=Counter)
    waiting_seconds: float = 0  # in which some job waited while more were still to come, and what was used in them
    waiting_cpu_seconds: float = 0
    waiting_gpu_seconds: float = 0


class Replay:
    def __init__(self, config: Config, stored: events.StoredState, users: dict[str, Identity]) -> None:
        hooks = dict.fromkeys(("prolog", "epilog", "controller_prolog", "controller_epilog"), ())
        always_on = dict.fromkeys(("resume_program", "suspend_program"), "")
        settings = replace(config.settings, min_job_age=1, max_job_count=2**31, **hooks, **always_on)
        config = replace(config, nodes=tuple(replace(node, type="") for node in config.nodes), node_types=())
        self.now, self.outcome, self._users = float(_EPOCH), Outcome(), users
        self.core = Core(replace(config, settings=settings), frozenset({0}), stored, self.now, watch_nodes=False)
        self._runs: dict[StepKey, _Run] = {}
        self._due: list[tuple[float, int, StepKey]] = []
        self._order, self._cpus, self._gpus, self._arriving = itertools.count(), 0, 0.0, True
        for node in config.nodes:
            self._handle(events.NodeRegistered(node.name, NodeFacts("simulated", start_time=self.now)))

    def run(self, entries: list[Entry], progress: Callable[[int], object]) -> Outcome:
        """Until nothing runs, and nothing that waits could start."""
        self._progress = progress
        for entry in entries:
            self._run_until(_EPOCH + entry.submit - entries[0].submit)
            self._submit(entry)
        self._arriving = False
        self._run_until(inf)
        return self.outcome

    def _run_until(self, time: float) -> None:
        while (moment := min(self.core.wake_time, self._due[0][0] if self._due else inf)) < time:
            if time == inf and not self._runs and moment > self.now + 1:
                return
            self._advance(moment)
            if self._due and self._due[0][0] <= moment:
                due, _, key = heapq.heappop(self._due)
                if key in self._runs and self._runs[key].due == due:
                    self._end(key)
            else:
                self._handle(events.Tick())
        if time < inf:
            self._advance(time)

    def _advance(self, time: float) -> None:
        if (seconds := time - self.now) > 0:
            self.now, outcome = time, self.outcome
            if self._arriving and self.core.cluster.queue.classes_of:
                outcome.waiting_seconds += seconds
                outcome.waiting_cpu_seconds += seconds * self._cpus
                outcome.waiting_gpu_seconds += seconds * self._gpus

    def _submit(self, entry: Entry) -> None:
        spec, known = entry.spec, self.core.cluster.node_table.partitions
        spec = replace(spec, partitions=tuple(name for name in spec.partitions if name in known))
        uid = _FIRST_UID + len(self._users)
        owner = self._users.get(entry.user) or self._users.setdefault(entry.user, Identity(uid, uid, name=entry.user))
        effects = self.core.handle(events.RpcReceived(1, owner, calls.SubmitJob(b"", spec)), self.now)
        for answer in (effect.answer for effect in effects if isinstance(effect, events.SendReply)):
            if isinstance(answer, JobSubmitted):
                self.outcome.fates[answer.job] = Fate(entry, self.now)
            elif isinstance(answer, Refusal):
                self.outcome.refusals[answer.detail or answer.message] += 1
                self._progress(1)
        self._carry_out(effects)

    def _handle(self, event: events.Event) -> None:
        self._carry_out(self.core.handle(event, self.now))

    def _carry_out(self, effects: list[events.Effect]) -> None:
        for effect in effects:
            if type(effect) is events.SendToNode:
                if type(order := effect.command) is LaunchStep:
                    self._launch(effect.node, order.job, order.step.key)
                elif type(order) is SetStepState and order.key in self._runs:
                    self._steer(order)
            elif type(effect) is events.SaveJob and effect.job.finished and effect.job.state is not JobState.REQUEUED:
                fate = self.outcome.fates[effect.job.id]
                self._progress(not fate.end)
                fate.end, fate.state = effect.job.end_time, effect.job.state

    def _launch(self, node: str, job: Job, key: StepKey) -> None:
        fate = self.outcome.fates[job.id]
        fate.start = fate.start or self.now
        gpus = sum(each.gpus for share in job.placement for each in share.gres)
        run = self._runs[key] = _Run(
            node, sum(share.cpu_count for share in job.placement), gpus, fate.entry.run_time, 0
        )
        self._resume(key, run)

    def _steer(self, steer: SetStepState) -> None:
        run = self._runs[steer.key]
        if steer.stop:
            self._end_at(steer.key, run, self.now)
        elif steer.suspended and run.since:
            self._pause(steer.key, run)
        elif not steer.suspended and not run.since:
            self._resume(steer.key, run)

    def _resume(self, key: StepKey, run: _Run) -> None:
        run.since, self._cpus, self._gpus = self.now, self._cpus + run.cpus, self._gpus + run.gpus
        self._end_at(key, run, self.now + run.left)

    def _pause(self, key: StepKey, run: _Run) -> None:
        fate, seconds = self.outcome.fates[key.job], self.now - run.since
        fate.cpu_seconds += seconds * run.cpus
        fate.gpu_seconds += seconds * run.gpus
        run.left, run.since, run.due = run.left - seconds, 0, 0
        self._cpus, self._gpus = self._cpus - run.cpus, self._gpus - run.gpus

    def _end_at(self, key: StepKey, run: _Run, time: float) -> None:
        run.due = time
        heapq.heappush(self._due, (time, next(self._order), key))

    def _end(self, key: StepKey) -> None:
        if (run := self._runs.pop(key)).since:
            self._pause(key, run)
        self._handle(events.StepEnded(run.node, StepResult(key)))
