"""Keeps the verdict on every pending job's dependencies up to date.

Method. Jobs that wait for equal lists share one DependencyList, and so do the tasks that are split from an array. Each
job or task that a list names has one Parent, which holds its progress. A change to a job costs one look at its Parent.
Only if the progress differs are the items that name it judged again, and only if the verdict on a list differs are that
list's jobs revisited. Both are left to `settle`, in steps. A parent that has left memory is recalled from the store.
aftercorr.py and singleton.py judge those two kinds.

Invariants.
- A verdict follows from the parents' latest runs, except that an item that was met stays met, as in Slurm.
- Nothing here is stored, and `Job.unmet_dependencies` is not rewritten as each item is met. It keeps the met items that a
  restart would find met again. When one no longer would be, because its parent was requeued, the list's jobs are saved.
- A job never joins a list that remembers what is no longer true.
"""

from collections import Counter
from itertools import count
from math import inf
from typing import NamedTuple

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import SINGLETON, Dependencies, Dependency
from batchyard.sched.lifecycle import dependency_rules as rules
from batchyard.sched.lifecycle.aftercorr import Pairings
from batchyard.sched.lifecycle.dependency_rules import Verdict
from batchyard.sched.lifecycle.singleton import Name, Singletons
from batchyard.sched.model.events import StoredState
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.job_progress import JobProgress, LookUpPurgedJob, PurgedJobInfo
from batchyard.sched.policy.base import Policy
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, batches
from batchyard.sched.state.timers import Timers

_NONE = Dependencies()
_SHORT_LIST = 16  # items, which are read at once
_FEW_TASKS = 100  # of a bundle, which are looked up one by one
_TIMERS_PER_TICK = 1000


class _Key(NamedTuple):
    """Jobs with equal keys wait for the same things."""

    dependencies: Dependencies
    is_array: bool  # then aftercorr is judged for each task, and not as part of the list
    name: Name | None  # these two are only for a list with singleton
    submission: int


class DependencyList:
    """What some jobs wait for, and the verdict on each item that is not met yet."""

    __slots__ = ("_views", "counts", "delayed", "jobs", "key", "paired", "serial", "stored", "unmet", "verdict")

    def __init__(self, key: _Key, serial: int) -> None:
        items = key.dependencies.items
        self.key, self.serial = key, serial
        self.jobs: set[int] = set()
        self.unmet = dict.fromkeys(items, Verdict.UNDECIDED)
        self.paired = tuple({item.job: None for item in items if key.is_array and item.kind == "aftercorr"})
        self.counts = Counter({Verdict.UNDECIDED: sum(map(self.judges, self.unmet))})
        self.verdict = Verdict.UNDECIDED if self.counts.total() else None  # None if it has only aftercorr
        self.stored = key.dependencies  # what its jobs' records are to hold
        self._views: dict[tuple[int, ...], Dependencies] | None = None  # since an item was last met
        self.delayed: dict[Dependency, _Parent] | None = None  # the `after` items that time alone will meet

    def judges(self, item: Dependency) -> bool:
        return not (self.key.is_array and item.kind == "aftercorr")

    def set(self, item: Dependency, verdict: Verdict) -> None:
        self.counts[self.unmet[item]] -= 1
        self.counts[verdict] += 1
        if verdict is Verdict.MET:
            del self.unmet[item]
            self._views = None
        else:
            self.unmet[item] = verdict
        self.verdict = rules.combine(+self.counts, self.key.dependencies.any)

    def outstanding(self, paired: tuple[int, ...] = ()) -> Dependencies:
        """The unmet items, for a job whose aftercorr on these parents is met. All such jobs get the same value."""
        if self._views is None:
            self._views = {}
        if paired not in self._views:
            items = (item for item in self.unmet if item.kind != "aftercorr" or item.job not in paired)
            self._views[paired] = Dependencies(tuple(items), self.key.dependencies.any)
        return self._views[paired]


class _Parent:
    """A job, a task or a whole array that some list names."""

    __slots__ = ("is_known", "is_recalled", "items", "progress")

    def __init__(self) -> None:
        self.items: dict[tuple[DependencyList, Dependency], None] = {}  # met ones too, until their jobs are saved
        self.progress: JobProgress | None = None
        self.is_known = False
        self.is_recalled = False  # the store has been asked


class DependencyTracker(Policy):
    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        self._work = cluster.changed.dependency_work
        self._lists: dict[int, DependencyList] = {}  # by job
        self._joinable: dict[_Key, DependencyList] = {}
        self._parents: dict[int, dict[int | None, _Parent]] = {}  # by job or array, and then by task
        self._pairings = Pairings(cluster)
        self._singletons = Singletons[DependencyList](cluster, self._meet_singleton)
        self._serials = count()
        self._timers = Timers()  # by serial
        self._timed: dict[int, DependencyList] = {}  # likewise

    def verdict(self, job: Job) -> Verdict:
        """This changes nothing."""
        if not job.unmet_dependencies.items:
            return Verdict.MET
        if not (shared := self._lists.get(job.id)):
            return Verdict.UNDECIDED
        verdicts = [self._pairings.verdict(job, parent) for parent in shared.paired]
        if shared.verdict:
            verdicts.append(shared.verdict)
        return rules.combine(verdicts, job.unmet_dependencies.any)

    def item_verdict(self, job: Job, item: Dependency) -> Verdict:
        """On one of a pending job's dependencies."""
        if not (shared := self._lists.get(job.id)):
            return Verdict.UNDECIDED
        return shared.unmet.get(item, Verdict.MET) if shared.judges(item) else self._pairings.verdict(job, item.job)

    def outstanding(self, job: Job) -> Dependencies:
        """The job's dependencies that are not met, for display."""
        shared = self._lists.get(job.id)
        return shared.outstanding(job.met_aftercorr) if shared else job.unmet_dependencies

    def review_pending(self, job: Job) -> Verdict:
        """Brings a pending job's record into line with its list, which it joins first if it is new."""
        if not job.unmet_dependencies.items:
            return Verdict.MET
        shared = self._lists.get(job.id)
        if shared and shared.key.name and shared.key.name != Name.of(job):
            self._leave(job)
        shared = self._lists.get(job.id) or self._join(job)
        if shared.paired:
            self._pairings.review(job, shared.paired)
        verdict = self.verdict(job)
        if verdict is Verdict.MET:
            self.forget(job)
            job.unmet_dependencies, job.met_aftercorr = _NONE, ()
            self.cluster.mark_dirty(job)
        elif job.unmet_dependencies is not shared.stored:
            job.unmet_dependencies = shared.stored
            self.cluster.mark_dirty(job)
        return verdict

    def restart(self, job: Job) -> None:
        """The job's spec has a new list, of which nothing is met yet."""
        self.forget(job)
        job.unmet_dependencies, job.met_aftercorr = rules.at_first(self.cluster, job.spec.dependencies), ()

    def split(self, source: Job, piece: Job) -> None:
        """Some of an array's pending tasks have got a record of their own."""
        if shared := self._lists.get(source.id):
            self._lists[piece.id] = shared
            shared.jobs.add(piece.id)
            self._pairings.split(source, piece)

    def forget(self, job: Job) -> None:
        if not (shared := self._lists.pop(job.id, None)):
            return
        self._pairings.forget(job.id)
        shared.jobs.remove(job.id)
        if not shared.jobs:
            self._close(shared)
            self._timers.set(shared.serial, None)
            self._timed.pop(shared.serial, None)
            self._run(self._unwatch_all(shared), shared)

    def note(self, job: Job) -> None:
        if job.id in self._lists and job.state is not JobState.PENDING:
            self._leave(job)
        if self._singletons.queues:
            self._singletons.note(job)

    def drop_name(self, job: Job) -> None:
        """The job has finished, or may be about to get another name."""
        self._singletons.remove(job)

    def job_changed(self, job: Job) -> None:
        """The job has been advanced as far as it can go, and is still in memory."""
        if self._parents:
            self._refresh(job.id, None)
            if job.array_id in self._parents:
                self._task_changed(job)
        if self._pairings.parents:
            self._pairings.job_changed(job)

    def recalled(self, answer: PurgedJobInfo) -> None:
        question = answer.question
        if question.failures_after:
            self._pairings.recalled(answer)
            return
        parent = self._parents.get(question.job, {}).get(question.task)
        if parent and parent.is_recalled:
            self._set_progress(parent, answer.progress)

    def shift(self, seconds: float) -> None:
        self._work.put(self, self._refresh_all())

    def tick(self) -> None:
        for serial in self._timers.due(self.cluster.now, _TIMERS_PER_TICK):
            self._work.put(("delays", serial), self._judge_delayed(self._timed.pop(serial)))
        self.wake_time = self._timers.first() or inf

    def _join(self, job: Job) -> DependencyList:
        """Both keys are tried, since a search for singleton among a long list would cost each job its length."""
        key = _Key(job.unmet_dependencies, bool(job.array_id), None, 0)
        named_key = key._replace(name=Name.of(job), submission=job.array_id or job.id)
        shared = self._joinable.get(key) or self._joinable.get(named_key)
        is_new = shared is None
        if shared is None:
            key = named_key if SINGLETON in job.unmet_dependencies.items else key
            shared = self._joinable[key] = DependencyList(key, next(self._serials))
        job.unmet_dependencies = shared.stored  # which is equal, and is then in memory only once
        self._lists[job.id] = shared
        shared.jobs.add(job.id)
        if is_new:
            self._run(self._watch_all(shared), shared)
        return shared

    def _leave(self, job: Job) -> None:
        """Its record keeps what is unmet, for when it is requeued or has another name."""
        job.unmet_dependencies = _NONE if self.verdict(job) is Verdict.MET else self.outstanding(job)
        self.cluster.mark_dirty(job)
        self.forget(job)

    def _close(self, shared: DependencyList) -> None:
        if self._joinable.get(shared.key) is shared:
            del self._joinable[shared.key]

    def _run(self, work: Work[None], shared: DependencyList) -> None:
        if len(shared.key.dependencies.items) > _SHORT_LIST:
            self._work.put(object(), work)
            return
        for _ in work:
            pass

    def _watch_all(self, shared: DependencyList) -> Work[None]:
        for items in batches(filter(shared.judges, shared.unmet)):
            if not shared.jobs:
                return
            for item in items:
                self._watch(shared, item)
            yield

    def _watch(self, shared: DependencyList, item: Dependency) -> None:
        cluster = self.cluster
        if shared.key.name and item.kind == "singleton":
            self._set(shared, item, Verdict.UNMET)
            self._singletons.add(shared.key.name, shared.key.submission, shared)
        elif item.job in cluster.jobs or rules.needs_history(item):
            task = rules.named_task(cluster, item)
            by_task = self._parents.setdefault(item.job, {})
            parent = by_task.get(task) or by_task.setdefault(task, _Parent())
            self._refresh(item.job, task)
            parent.items[shared, item] = None
            if parent.is_known:
                self._judge(shared, item, parent)
        else:
            self._set(shared, item, Verdict.MET)

    def _unwatch_all(self, shared: DependencyList) -> Work[None]:
        if shared.key.name:
            self._singletons.discard(shared.key.name, shared.key.submission, shared)
        for items in batches(shared.key.dependencies.items):
            for item in items:
                self._unwatch(shared, item)
            yield

    def _unwatch(self, shared: DependencyList, item: Dependency) -> None:
        by_task = self._parents.get(item.job, {})
        for task in (item.task, None):
            if parent := by_task.get(task):
                parent.items.pop((shared, item), None)
                if not parent.items:
                    del by_task[task]
        if not by_task:
            self._parents.pop(item.job, None)

    def _task_changed(self, job: Job) -> None:
        self._refresh(job.array_id, None)
        if job.task_count <= _FEW_TASKS:
            for task in ranges.members(job.tasks):
                self._refresh(job.array_id, task)
        elif job.finished or job.run:  # a range of tasks was cancelled, or is back in the queue
            if not job.finished:
                self._joinable = {}
            self._work.put(("tasks", job.array_id), self._refresh_tasks(job.array_id))

    def _refresh_tasks(self, array_id: int) -> Work[None]:
        for task in list(self._parents.get(array_id, ())):
            self._refresh(array_id, task)
            yield

    def _refresh_all(self) -> Work[None]:
        for job_id in list(self._parents):
            yield from self._refresh_tasks(job_id)

    def _refresh(self, job_id: int, task: int | None) -> None:
        if job_id not in self._parents or not (parent := self._parents[job_id].get(task)):
            return
        if progress := rules.progress_in_memory(self.cluster, job_id, task):
            parent.is_recalled = False
            self._set_progress(parent, progress)
        elif not parent.is_recalled and not (parent.progress and parent.progress.finished):
            parent.is_recalled = True
            self.cluster.effects.append(LookUpPurgedJob(job_id, task))

    def _set_progress(self, parent: _Parent, progress: JobProgress | None) -> None:
        old = parent.progress
        if parent.is_known and progress == old:
            return
        if old and progress and (old.finished or old.began not in (0, progress.began)):
            self._joinable = {}  # it was requeued, so what some list has seen of it no longer holds for a new job
        parent.progress, parent.is_known = progress, True
        if parent.items:
            self._work.put(parent, self._judge_all(parent))

    def _judge_all(self, parent: _Parent) -> Work[None]:
        for shared, item in list(parent.items):
            self._judge(shared, item, parent)
            yield

    def _judge(self, shared: DependencyList, item: Dependency, parent: _Parent) -> None:
        verdict = rules.judge(item, parent.progress, self.cluster.now)
        if item not in shared.unmet:
            if verdict is not Verdict.MET:
                self._save(shared)
            return
        self._set(shared, item, verdict)
        if verdict is Verdict.UNMET and item.delay and parent.progress and parent.progress.began and shared.jobs:
            self._delay(shared, item, parent, parent.progress.began + item.delay)

    def _delay(self, shared: DependencyList, item: Dependency, parent: _Parent, due: float) -> None:
        if shared.delayed is None:
            shared.delayed = {}
        shared.delayed[item] = parent
        self._timed[shared.serial] = shared
        self._timers.set(shared.serial, min(due, self._timers.get(shared.serial) or inf))
        self.wake_time = min(self.wake_time, due)

    def _judge_delayed(self, shared: DependencyList) -> Work[None]:
        delayed = shared.delayed or {}
        for items in batches(delayed):
            for item in items:
                self._judge(shared, item, delayed.pop(item))
            yield

    def _meet_singleton(self, shared: DependencyList) -> None:
        self._set(shared, SINGLETON, Verdict.MET)
        self._save(shared)

    def _set(self, shared: DependencyList, item: Dependency, verdict: Verdict) -> None:
        before = shared.verdict
        if shared.unmet.get(item, verdict) is not verdict:
            shared.set(item, verdict)
        if shared.verdict is not before:
            self._revisit(shared)

    def _save(self, shared: DependencyList) -> None:
        """A met item would not be found met again, so the jobs' records must go without it."""
        self._close(shared)
        if len(shared.stored.items) > len(shared.unmet) > 0:
            shared.stored = shared.outstanding()
            self._revisit(shared)

    def _revisit(self, shared: DependencyList) -> None:
        if len(shared.jobs) > 1:
            self._work.put(shared, self._revisit_in_order(shared))
            return
        for job_id in shared.jobs:
            self.cluster.recheck(job_id)

    def _revisit_in_order(self, shared: DependencyList) -> Work[None]:
        for job_id in sorted(shared.jobs):
            self.cluster.recheck(job_id)
            yield
