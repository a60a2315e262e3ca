"""Follows a cluster on an event loop, without polling, and through the controller's restarts.

`JobWatch` follows the jobs that a user has named, by the change feed. `ClusterMirror` keeps a copy of everything that
is unfinished. The RPCs are in sched/model/feed.py.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain

from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.transport.loop import Callback, EventLoop, do_nothing
from batchyard.conf.records import PartitionConf
from batchyard.conf.values import ranges
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.explanations import Explain, Explanation
from batchyard.sched.model.feed import MAX_NAMED_JOBS, JobChanges, ReadJobChanges, WatchCluster, WatchUpdate
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.replies import BAD_JOB, AnyAnswer, Done, JobsReply, NodesReply, Refusal, Refused

_FIRST_PROBE_INTERVAL = 0.25  # seconds
_MAX_PROBE_INTERVAL = 5

# A job's id and None, or an array's id and a task's. It is a bare tuple because an array may have millions of tasks.
JobKey = tuple[int, int | None]


def format_job_key(key: JobKey) -> str:
    job_id, task_id = key
    return str(job_id) if task_id is None else f"{job_id}_{task_id}"


def job_keys(job: Job) -> Iterator[JobKey]:
    """The job or the tasks that this record stands for."""
    task_ids = ranges.members(job.pending_tasks) if job.pending_tasks else [job.task_id]
    return ((job.array_id or job.id, task_id) for task_id in task_ids)


def has_ended(job: Job) -> bool:
    """Whether this run is finished, and no other follows it."""
    return job.finished and job.state is not JobState.REQUEUED


def has_failed(job: Job) -> bool:
    return has_ended(job) and job.failed


def look_up_jobs(client: RpcClient, refs: Sequence[JobRef]) -> dict[JobKey, Job]:
    """The latest run of each job and task, purged or not, in the order named. Pending tasks share one record."""
    if not refs:
        return {}
    history = client.list_jobs(ListJobHistory(tuple({ref.id for ref in refs}), steps=False))
    by_id: dict[int, dict[JobKey, Job]] = defaultdict(dict)  # a task is under its own id, and under its array's
    for job in history.jobs:
        if job.id == job.array_id:
            # The array's own record comes first. A task that is split off during the listing is in no record, so
            # every task counts as pending until a record says otherwise.
            pending = Job(job.id, job.spec, job.owner, job.submit_time, array_id=job.id, pending_tasks=job.spec.array)
            by_id[job.id] = dict.fromkeys(job_keys(pending), pending)
        for job_id in {job.id, job.array_id or job.id}:
            by_id[job_id].update(dict.fromkeys(job_keys(job), job))
    found: dict[JobKey, Job] = {}
    for ref in refs:
        named = _select_tasks(by_id[ref.id], ref)
        if not named:
            with_task = f" with the task {ranges.format_ranges(ref.tasks)}" if ref.tasks else ""
            raise Refused(BAD_JOB, f"there is no job {ref.id}{with_task}")
        found |= named
    return found


def _select_tasks(jobs: dict[JobKey, Job], ref: JobRef) -> dict[JobKey, Job]:
    """It walks the named tasks or the existing ones, whichever are fewer."""
    if not ref.tasks:
        return jobs
    if ranges.count(ref.tasks) < len(jobs):
        keys = ((ref.id, task_id) for task_id in ranges.members(ref.tasks))
        return {key: jobs[key] for key in keys if key in jobs}
    return {
        (job_id, task_id): job
        for (job_id, task_id), job in jobs.items()
        if job_id == ref.id and ranges.contains(ref.tasks, task_id or 0)
    }


def newest_change(client: RpcClient) -> int:
    """The cursor of the change feed's present end."""
    return client.call(ReadJobChanges(), JobChanges).last


def next_changes(client: RpcClient, after: int, timeout: float | None) -> JobChanges | None:
    """Wait for the next page of the change feed. Returns None if none comes within the timeout."""
    loop = EventLoop()
    answers: list[AnyAnswer | None] = []
    if timeout is not None:
        loop.after(timeout, lambda: answers.append(None))
    with closing(Subscription(client, loop, ReadJobChanges(after), answers.append)):
        loop.run(until=lambda: answers)
    answer = answers[0]
    if isinstance(answer, Refusal):
        raise Refused(answer.message, answer.detail)
    return answer if isinstance(answer, JobChanges) else None


class JobWatch:
    """Keeps the named jobs up to date, task by task.

    `on_change` gets the keys of those whose state or run is new. A refusal is raised from the loop.

    A waiter runs the loop until `is_over`. If jobs are unfinished then, they are all in `never_starting`.
    """

    def __init__(
        self,
        client: RpcClient,
        loop: EventLoop,
        refs: Sequence[JobRef],
        on_change: Callable[[list[JobKey]], object] = do_nothing,
    ) -> None:
        cursor = newest_change(client)  # before the look-up, so that no change falls between the two
        self.jobs = look_up_jobs(client, refs)
        self.unfinished = {key for key, job in self.jobs.items() if not has_ended(job)}
        self.states = Counter(job.shown_state for job in self.jobs.values())
        self._client = client
        self._loop = loop
        self._on_change = on_change
        self._watched_ids = {job_id for job_id, _ in self.unfinished}
        self._subscribe(cursor)
        self._probe = _NeverStartsProbe(client, loop, self._unfinished_if_all_pending)

    @property
    def connected(self) -> bool:
        return self._subscription.connected

    @property
    def never_starting(self) -> dict[JobKey, Job]:
        """Empty until no other job is unfinished. These records have the reasons, which those of `jobs` may lack."""
        return self._probe.verdict

    @property
    def is_over(self) -> bool:
        """Whether every job has finished, or can never start."""
        return not self.unfinished or bool(self.never_starting)

    def close(self) -> None:
        self._subscription.close()
        self._probe.close()

    def _unfinished_if_all_pending(self) -> set[JobKey]:
        return self.unfinished if self.states[JobState.PENDING] == len(self.unfinished) else set()

    def _subscribe(self, cursor: int) -> None:
        """If the jobs are too many to name, it asks for the changes of all jobs."""
        named = tuple(self._watched_ids) if len(self._watched_ids) <= MAX_NAMED_JOBS else ()
        self._subscription = Subscription(self._client, self._loop, ReadJobChanges(cursor, named), self._receive)

    def _receive(self, answer: AnyAnswer) -> None:
        self._subscription.close()
        if isinstance(answer, Refusal):
            raise Refused(answer.message, answer.detail)
        assert isinstance(answer, JobChanges)
        self._subscribe(answer.last)
        changed = self._apply(change.job for change in answer.changes)
        if changed:
            self._probe.restart()
            self._on_change(changed)

    def _apply(self, jobs: Iterable[Job]) -> list[JobKey]:
        """Returns the keys that have changed."""
        # Each change carries its run's present record, so several changes of one run are all the same.
        runs = {(job.id, job.run): job for job in jobs if (job.array_id or job.id) in self._watched_ids}
        changed = []
        for job in runs.values():
            for key in job_keys(job):
                old = self.jobs.get(key)
                if not old or not _supersedes(job, old):
                    continue
                self.jobs[key] = job
                self.states[old.shown_state] -= 1
                self.states[job.shown_state] += 1
                if has_ended(job):
                    self.unfinished.discard(key)
                else:
                    self.unfinished.add(key)
                changed.append(key)
        return changed


def _supersedes(new: Job, old: Job) -> bool:
    if new.run != old.run:
        return new.run > old.run
    return new.shown_state != old.shown_state


class _NeverStartsProbe:
    """Asks the controller, at growing intervals, whether none of some pending jobs can ever start.

    The change feed does not tell, since such a job's state stays PENDING. A round asks about one record after another,
    and ends at the first that may start. The next round begins with that one, so most rounds are one RPC.
    """

    def __init__(self, client: RpcClient, loop: EventLoop, pending_jobs: Callable[[], set[JobKey]]) -> None:
        self.verdict: dict[JobKey, Job] = {}  # all of the jobs, or none
        self._client = client
        self._loop = loop
        self._pending_jobs = pending_jobs
        self._may_start: JobKey | None = None  # the job that ended the last round
        self._unasked: Iterator[JobKey] = iter(())  # in this round
        self._found: dict[JobKey, Job] = {}  # in this round
        self._subscription: Subscription | None = None
        self._interval = _FIRST_PROBE_INTERVAL
        self._timer = loop.after(self._interval, self._begin_round)

    def restart(self) -> None:
        """The jobs have changed."""
        self.close()
        self.verdict = {}
        self._interval = _FIRST_PROBE_INTERVAL
        self._timer = self._loop.after(self._interval, self._begin_round)

    def close(self) -> None:
        self._timer.cancel()
        if self._subscription:
            self._subscription.close()

    def _begin_round(self) -> None:
        pending = self._pending_jobs()
        first = [self._may_start] if self._may_start and self._may_start in pending else []
        self._unasked = chain(first, pending)  # A change of the set restarts the probe.
        self._found = {}
        self._ask_next()

    def _ask_next(self) -> None:
        key = next((key for key in self._unasked if key not in self._found), None)
        if not key:
            pending = self._pending_jobs()
            self.verdict = {key: job for key, job in self._found.items() if key in pending}
            return
        job_id, task = key
        rpc = Explain(JobRef(job_id, () if task is None else ((task, task, 1),)), verdict_only=True)
        self._subscription = Subscription(self._client, self._loop, rpc, partial(self._receive, key))

    def _receive(self, key: JobKey, answer: AnyAnswer) -> None:
        self.close()
        if isinstance(answer, Explanation) and answer.never_starts:
            self._found.update(dict.fromkeys((*job_keys(answer.job), key), answer.job))
            self._ask_next()
        else:
            self._may_start = key
            self._interval = min(2 * self._interval, _MAX_PROBE_INTERVAL)
            self._timer = self._loop.after(self._interval, self._begin_round)


class ClusterMirror:
    """A copy of the unfinished jobs, the nodes and the partitions that the caller may see.

        mirror = ClusterMirror(RpcClient(), loop, on_change=draw, interval=0.5)
        loop.run(until=...)

    `on_change` is called when the first copy is complete, and then after changes, at most once in `interval` seconds.
    Only what has changed is sent, and once however often it did. A refusal is raised from the loop. While the
    controller is away the copy stays as it was, and `connected` is false.

    A change of a pending job's reason or priority, or of a node's load, is not announced. Put the ids of the pending
    jobs that you show into `resend_jobs`, and they are sent with each update.
    """

    def __init__(self, client: RpcClient, loop: EventLoop, on_change: Callback, interval: float = 0.5) -> None:
        self.jobs: dict[int, Job] = {}  # by the record's own id
        self.nodes: dict[str, NodeInfo] = {}  # none if PrivateData hides them
        self.partitions: list[PartitionConf] = []
        self.resend_jobs: list[int] = []
        self._client = client
        self._loop = loop
        self._on_change = on_change
        self._interval = interval
        self._update = WatchUpdate(b"", is_full=True)  # the header of the latest update
        self._parts: list[JobsReply | NodesReply] = []  # of that update; they are applied once all have come
        self._is_closed = False
        self._subscribe()

    @property
    def connected(self) -> bool:
        is_between_updates = self._subscription.done
        return is_between_updates or self._subscription.connected

    def close(self) -> None:
        self._is_closed = True
        self._subscription.close()

    def _subscribe(self) -> None:
        if not self._is_closed:
            rpc = WatchCluster(self._update.resume_token, tuple(self.resend_jobs[:MAX_NAMED_JOBS]))
            self._subscription = Subscription(self._client, self._loop, rpc, self._receive)

    def _receive(self, answer: AnyAnswer) -> None:
        match answer:
            case Refusal():
                raise Refused(answer.message, answer.detail)
            case WatchUpdate():
                self._update = answer
                self._parts = []  # any that are left belong to an update that was cut short
            case JobsReply() | NodesReply():
                self._parts.append(answer)
            case Done():
                self._apply_update()
                self._loop.after(self._interval, self._subscribe)
                self._on_change()

    def _apply_update(self) -> None:
        if self._update.is_full:
            self.jobs = {}
            self.nodes = {}
            self.partitions = []
        for part in self._parts:
            if isinstance(part, NodesReply):
                self.nodes.update((node.conf.name, node) for node in part.nodes)
                self.partitions = part.partitions or self.partitions
            else:
                self._apply_jobs(part.jobs)
        self._parts = []

    def _apply_jobs(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.finished:
                self.jobs.pop(job.id, None)
            else:
                self.jobs[job.id] = job
