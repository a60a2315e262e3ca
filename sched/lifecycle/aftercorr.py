"""The aftercorr dependency of an array: each task waits for the parent's task of the same id to succeed.

A task for which the parent has no counterpart waits for the whole parent, as with afterok.

Method. The parent's tasks are one byte each, so the verdicts on a run of tasks are one slice. The dependent's pending
tasks stay in one record, a bundle, for as long as they all have the same verdict. When a task of the parent ends, the
task that waited for it is split off; when a range changes, the bundle is divided by verdict. The waiting records are
indexed by the span of their tasks, so an end costs nothing for the records that wait for other tasks.

Invariants.
- A bundle's verdict changes only when it is divided, so one task's parent can never release the others.
- A verdict of MET is final, and is stored in `Job.paired`.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import Dependency
from batchyard.conf.values.ranges import Ranges, Run
from batchyard.sched.lifecycle import arrays
from batchyard.sched.lifecycle import dependency_rules as rules
from batchyard.sched.lifecycle.dependency_rules import Verdict
from batchyard.sched.model.job import Job
from batchyard.sched.model.job_progress import FIRST_PAGE, JobProgress, LookUpPurgedJob, PurgedJobInfo, progress_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_AFTERCORR = Dependency("aftercorr")
_NO_COUNTERPART = b"\0"
_CODES = {Verdict.MET: b"m", Verdict.UNMET: b"u", Verdict.NEVER: b"n"}
_VERDICTS = {code[0]: verdict for verdict, code in _CODES.items()}
_STRETCH = re.compile(b"m+|u+|n+")
_STRETCHES_PER_STEP = 1000


class _Block(NamedTuple):
    """The task ids that give this number when their lowest bits are dropped."""

    bits: int
    number: int


class _Parent:
    """A job or array that aftercorr names."""

    def __init__(self) -> None:
        self.is_known = False  # until then, some of its tasks have not been looked up
        self.whole = Verdict.UNMET  # for the tasks without a counterpart
        self.codes = bytearray()  # by task id
        self.dependents: dict[int, list[_Block]] = {}  # by record
        self.bundles: dict[int, Verdict] = {}  # by record, once it has been divided
        self.question: LookUpPurgedJob | None = None  # that the store has yet to answer
        self._by_block: dict[_Block, set[int]] = {}
        self._block_sizes: Counter[int] = Counter()

    def verdict(self, task: int) -> Verdict:
        return _VERDICTS.get(self.codes[task], self.whole) if task < len(self.codes) else self.whole

    def set(self, tasks: Ranges, verdict: Verdict) -> bool:
        """Says whether that changed anything."""
        code, codes, changed = _CODES[verdict], self.codes, False
        if tasks and tasks[-1][1] >= len(codes):
            codes += bytes(tasks[-1][1] + 1 - len(codes))
        for first, last, step in tasks:
            new = code * ((last - first) // step + 1)
            changed = changed or codes[first : last + 1 : step] != new
            codes[first : last + 1 : step] = new
        return changed

    def stretches(self, run: Run, start: int) -> Iterator[tuple[Run, Verdict]]:
        """Spans of task ids that cover the run from `start` on, cut wherever the verdict changes."""
        first, last, step = run
        tasks = range(first, last + 1, step)
        tasks = tasks[bisect_left(tasks, start) :]
        codes = self.codes[tasks.start : tasks.stop : step].ljust(len(tasks), _NO_COUNTERPART)
        for match in _STRETCH.finditer(codes.replace(_NO_COUNTERPART, _CODES[self.whole])):
            yield (tasks[match.start()], tasks[match.end() - 1], 1), _VERDICTS[match[0][0]]

    def add(self, job_id: int, tasks: Ranges) -> None:
        """One or two blocks cover the record's tasks, and neither is more than twice their span."""
        first, last = tasks[0][0], tasks[-1][1]
        bits = (last - first).bit_length()
        self.dependents[job_id] = [_Block(bits, number) for number in {first >> bits, last >> bits}]
        for block in self.dependents[job_id]:
            self._by_block.setdefault(block, set()).add(job_id)
            self._block_sizes[bits] += 1

    def remove(self, job_id: int) -> None:
        self.bundles.pop(job_id, None)
        for block in self.dependents.pop(job_id):
            self._block_sizes[block.bits] -= 1
            self._by_block[block].remove(job_id)
            if not self._by_block[block]:
                del self._by_block[block]

    def near(self, task: int) -> list[int]:
        """The dependent records that may have this task."""
        blocks = (_Block(bits, task >> bits) for bits in +self._block_sizes)
        return sorted(job_id for block in blocks for job_id in self._by_block.get(block, ()))


class Pairings:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster, self._work = cluster, cluster.changed.dependency_work
        self.parents: dict[int, _Parent] = {}
        self._parents_of: dict[int, list[int]] = {}  # by dependent record

    def verdict(self, job: Job, parent_id: int) -> Verdict:
        if parent_id in job.met_aftercorr:
            return Verdict.MET
        parent = self.parents.get(parent_id)
        if not (parent and parent.is_known):
            return Verdict.UNDECIDED
        return parent.bundles.get(job.id, Verdict.UNDECIDED) if job.task_id is None else parent.verdict(job.task_id)

    def review(self, job: Job, parent_ids: tuple[int, ...]) -> None:
        """Signs a pending record up if it is new, and notes the parents that it no longer waits for."""
        if job.id not in self._parents_of:
            self._add(job, [parent_id for parent_id in parent_ids if parent_id not in job.met_aftercorr])
        for parent_id in self._parents_of[job.id]:
            if parent_id not in job.met_aftercorr and self.verdict(job, parent_id) is Verdict.MET:
                job.met_aftercorr += (parent_id,)
                self._cluster.mark_dirty(job)

    def split(self, source: Job, piece: Job) -> None:
        """The piece's tasks have the source's verdicts until it is divided in its own right."""
        if piece is source or source.id not in self._parents_of:
            return
        self._add(piece, list(self._parents_of[source.id]))
        for parent in (self.parents[parent_id] for parent_id in self._parents_of[source.id]):
            if piece.pending_tasks and source.id in parent.bundles:
                parent.bundles[piece.id] = parent.bundles[source.id]

    def forget(self, job_id: int) -> None:
        for parent_id in self._parents_of.pop(job_id, ()):
            self.parents[parent_id].remove(job_id)
            if not self.parents[parent_id].dependents:
                del self.parents[parent_id]

    def job_changed(self, job: Job) -> None:
        for parent_id in {job.id, job.array_id}:
            if not (parent := self.parents.get(parent_id)):
                continue
            whole = self._verdict_on(rules.progress_in_memory(self._cluster, parent_id, None))
            changed = parent_id == job.array_id and parent.set(job.tasks, self._verdict_on(progress_of(job)))
            if whole is not parent.whole or (changed and job.task_id is None):
                parent.whole = whole
                self._work.put(parent, self._divide_all(parent))
            elif changed and job.task_id is not None:
                self._work.put((parent, "task", job.task_id), self._pair_task(parent, job.task_id))

    def recalled(self, answer: PurgedJobInfo) -> None:
        parent_id = answer.question.job
        parent = self.parents.get(parent_id)
        if not parent or parent.question != answer.question:
            return
        if parent_id not in self._cluster.jobs:
            parent.whole = self._verdict_on(answer.progress)
            if not parent.codes:
                parent.set(answer.tasks, Verdict.MET)
        for tasks in answer.failures:
            parent.set(tasks, Verdict.NEVER)
        if answer.next_page:
            self._ask(parent, LookUpPurgedJob(parent_id, failures_after=answer.next_page))
        else:
            parent.is_known = True
            self._work.put(parent, self._divide_all(parent))

    def _add(self, job: Job, parent_ids: list[int]) -> None:
        self._parents_of[job.id] = parent_ids
        for parent_id in parent_ids:
            if not (parent := self.parents.get(parent_id)):
                parent = self.parents[parent_id] = _Parent()
                self._work.put((parent, "look up"), self._look_up(parent_id, parent))
            parent.add(job.id, job.tasks)
            if parent.is_known and job.pending_tasks:
                self._work.put((parent, "record", job.id), self._divide(parent, job.id))

    def _look_up(self, parent_id: int, parent: _Parent) -> Work[None]:
        """A task is taken to have succeeded, until its record or the store's list of failures says otherwise.

        The records that are split off or change meanwhile come through `job_changed`.
        """
        cluster = self._cluster
        parent.codes.clear()
        if head := cluster.jobs.get(parent_id):
            parent.whole = self._verdict_on(rules.progress_in_memory(cluster, parent_id, None))
        if head and (array := cluster.arrays.get(parent_id)):
            parent.set(head.spec.array, Verdict.MET)
            for job_id in list(array.members):
                yield
                if job := cluster.jobs.get(job_id):
                    parent.set(job.tasks, self._verdict_on(progress_of(job)))
        head = cluster.jobs.get(parent_id)
        if head and (head.id != head.array_id or head.array_purged_exit is None):
            parent.is_known = True
            yield from self._divide_all(parent)
        else:
            self._ask(parent, LookUpPurgedJob(parent_id, failures_after=FIRST_PAGE))

    def _ask(self, parent: _Parent, question: LookUpPurgedJob) -> None:
        parent.question = question
        self._cluster.effects.append(question)

    def _verdict_on(self, progress: JobProgress | None) -> Verdict:
        return rules.judge(_AFTERCORR, progress, self._cluster.now)

    def _pair_task(self, parent: _Parent, task: int) -> Work[None]:
        cluster = self._cluster
        for job_id in parent.near(task) if parent.is_known else ():
            job = cluster.jobs[job_id] if job_id in parent.dependents else None
            if job and job.task_id == task:
                cluster.recheck(job_id)
            elif job and ranges.contains(job.pending_tasks, task) and self._differs(parent, job, task):
                arrays.split_task(cluster, job, task)
            yield

    def _differs(self, parent: _Parent, bundle: Job, task: int) -> bool:
        return parent.bundles.get(bundle.id) not in (Verdict.MET, parent.verdict(task))

    def _divide_all(self, parent: _Parent) -> Work[None]:
        for job_id in sorted(parent.dependents) if parent.is_known else ():
            yield from self._divide(parent, job_id)

    def _divide(self, parent: _Parent, job_id: int) -> Work[None]:
        """Moves the tasks that differ from the record's verdict to other records, some runs in each step."""
        cluster, next_task = self._cluster, 0
        while job_id in parent.dependents:
            bundle, verdict = cluster.jobs[job_id], parent.bundles.get(job_id, Verdict.UNMET)
            stretches = [] if verdict is Verdict.MET else _next_stretches(parent, bundle.pending_tasks, next_task)
            if not stretches:
                if parent.bundles.get(job_id) is not verdict or not bundle.pending_tasks:
                    parent.bundles[job_id] = verdict
                    cluster.recheck(job_id)
                break
            for other in _CODES:
                if other is not verdict and (spans := tuple(span for span, each in stretches if each is other)):
                    piece = arrays.split_tasks(cluster, bundle, spans)
                    parent.bundles[piece.id] = other
                    cluster.recheck(piece.id)
            (_, last_task, _), _ = stretches[-1]
            next_task = last_task + 1
            yield
        yield


def _next_stretches(parent: _Parent, tasks: Ranges, next_task: int) -> list[tuple[Run, Verdict]]:
    """A step's worth of them, from this task on."""
    runs = tasks[bisect_left(tasks, next_task, key=itemgetter(1)) :][:_STRETCHES_PER_STEP]
    stretches = (stretch for run in runs for stretch in parent.stretches(run, next_task))
    return list(islice(stretches, _STRETCHES_PER_STEP))
