"""The jobs that a user has named, task by task, also after they have left the controller's memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from batchyard.client.following import changes_query, newest_change
from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.values import ranges
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.feed import JobChanges
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, AnyAnswer, Refusal, Refused

JobKey = tuple[int, int | None]  # a job's id and None, or an array's id and a task


def format_job_key(key: JobKey) -> str:
    return str(key[0]) if key[1] is None else f"{key[0]}_{key[1]}"


def job_keys(job: Job) -> Iterator[JobKey]:
    tasks = ranges.members(job.pending_tasks) if job.pending_tasks else [job.task_id]
    return ((job.array_id or job.id, task) for task in tasks)


def has_ended(job: Job) -> bool:
    return job.finished and job.state is not JobState.REQUEUED


def look_up_jobs(cluster: RpcClient, refs: Sequence[JobRef]) -> dict[JobKey, Job]:
    """The latest run of each, in the order named. An array's pending tasks share one record."""
    known: dict[int, dict[JobKey, Job]] = defaultdict(dict)  # by the id that names them
    for job in cluster.jobs(ListJobHistory(tuple({ref.id for ref in refs}), steps=False)).jobs if refs else ():
        if job.id == job.array_id:  # it comes first; a task that is split off during the listing is in no record
            waiting = Job(job.id, job.spec, job.owner, job.submit_time, array_id=job.id, pending_tasks=job.spec.array)
            known[job.id] = dict.fromkeys(job_keys(waiting), waiting)
        for number in {job.id, job.array_id or job.id}:
            known[number].update(dict.fromkeys(job_keys(job), job))
    found: dict[JobKey, Job] = {}
    for ref in refs:
        if not (named := _named(known[ref.id], ref)):
            tasks = f" with the task {ranges.format_ranges(ref.tasks)}" * bool(ref.tasks)
            raise Refused(BAD_JOB, f"there is no job {ref.id}{tasks}")
        found |= named
    return found


def _named(jobs: dict[JobKey, Job], ref: JobRef) -> dict[JobKey, Job]:
    if not ref.tasks:
        return jobs
    if ranges.count(ref.tasks) < len(jobs):
        return {key: jobs[key] for task in ranges.members(ref.tasks) if (key := (ref.id, task)) in jobs}
    return {key: job for key, job in jobs.items() if key[0] == ref.id and ranges.contains(ref.tasks, key[1] or 0)}


class JobWatch:
    """Keeps them up to date. `on_change` gets those whose state or run is new. A refusal is raised from the loop."""

    def __init__(
        self,
        cluster: RpcClient,
        loop: EventLoop,
        refs: Sequence[JobRef],
        on_change: Callable[[list[JobKey]], object] = id,
    ) -> None:
        after = newest_change(cluster)  # first, so that nothing falls between the two
        self.jobs = look_up_jobs(cluster, refs)
        self.unfinished = {key for key, job in self.jobs.items() if not has_ended(job)}
        self.states = Counter(job.shown_state for job in self.jobs.values())
        self._cluster, self._loop, self._on_change = cluster, loop, on_change
        self._ids = {number for number, _ in self.unfinished}
        self._ask(after)

    @property
    def connected(self) -> bool:
        return self._call.connected

    def close(self) -> None:
        self._call.close()

    def _ask(self, after: int) -> None:
        self._call = Subscription(self._cluster, self._loop, changes_query(after, self._ids), self._receive)

    def _receive(self, answer: AnyAnswer) -> None:
        self._call.close()
        if isinstance(answer, Refusal):
            raise Refused(answer.message, answer.detail)
        assert isinstance(answer, JobChanges)
        self._ask(answer.last)
        if changed := list(self._update(change.job for change in answer.changes)):
            self._on_change(changed)

    def _update(self, jobs: Iterable[Job]) -> Iterator[JobKey]:
        for job in {(job.id, job.run): job for job in jobs if (job.array_id or job.id) in self._ids}.values():
            for key in job_keys(job):
                old = self.jobs.get(key)
                if old and (job.run > old.run or (job.run == old.run and job.shown_state != old.shown_state)):
                    self.jobs[key] = job
                    self.states[old.shown_state] -= 1
                    self.states[job.shown_state] += 1
                    (self.unfinished.discard if has_ended(job) else self.unfinished.add)(key)
                    yield key
