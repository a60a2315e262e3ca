"""The index of what pending jobs wait for. None of it is stored: after a restart it is rebuilt from the jobs' records.

A job that a dependency names is called a parent. lifecycle/dependencies.py and lifecycle/aftercorr.py keep the index up
to date, and explain the method.
"""

import heapq
import itertools
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import NamedTuple

from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.conf.values.ranges import Range, Ranges
from batchyard.sched.model.job import Job
from batchyard.sched.model.job_progress import JobProgress, LookUpPurgedJob
from batchyard.sched.state.timers import TimerHeap


class DependencyStatus(Enum):
    """The status of one dependency, or of a job's whole list."""

    MET = auto()  # this is final
    UNMET = auto()
    FAILED = auto()  # it can never be met, unless a parent is requeued
    UNKNOWN = auto()  # for a moment, until the store has answered or a long list has been read


MET = DependencyStatus.MET
UNMET = DependencyStatus.UNMET
FAILED = DependencyStatus.FAILED
UNKNOWN = DependencyStatus.UNKNOWN

_PRECEDENCE_IF_ALL_NEEDED = (FAILED, UNKNOWN, UNMET, MET)
_PRECEDENCE_IF_ONE_NEEDED = (MET, UNKNOWN, UNMET, FAILED)


def combine_statuses(statuses: Collection[DependencyStatus], one_is_enough: bool) -> DependencyStatus:
    """The status of a list whose items have these statuses."""
    for status in _PRECEDENCE_IF_ONE_NEEDED if one_is_enough else _PRECEDENCE_IF_ALL_NEEDED:
        if status in statuses:
            return status
    return MET


class UserAndJobName(NamedTuple):
    """What the jobs of one singleton dependency have in common."""

    uid: int
    name: str

    @staticmethod
    def of(job: Job) -> "UserAndJobName":
        return UserAndJobName(job.owner.uid, job.spec.name)


class DependencyListKey(NamedTuple):
    """Jobs with equal keys wait for the same things."""

    dependencies: Dependencies
    is_array: bool  # an array's aftercorr items are evaluated for each task, and not as part of the list
    singleton_name: UserAndJobName | None = None  # only for a list that has singleton
    submission: int = 0  # likewise: the id of the job, or of its array


class DependencyList:
    """What some jobs wait for, and the status of each item that is not met yet."""

    __slots__ = (
        "_outstanding_cache",
        "_status_counts",
        "aftercorr_parents",
        "delayed",
        "jobs",
        "key",
        "serial",
        "status",
        "stored",
        "unmet",
    )

    def __init__(self, key: DependencyListKey, serial: int) -> None:
        items = key.dependencies.items
        self.key = key
        self.serial = serial  # identifies its timer
        self.jobs: set[int] = set()  # those that share it
        self.unmet = dict.fromkeys(items, UNKNOWN)  # an item leaves when it is met
        self.stored = key.dependencies  # what its jobs' records are to hold
        self.aftercorr_parents = tuple({item.job: None for item in items if self.is_per_task(item)})
        # The `after` items that only wait for their delay to pass.
        self.delayed: dict[Dependency, DependencyParent] | None = None
        # These two leave out the items that are evaluated per task. The status is None if there are no others.
        self._status_counts = Counter(UNKNOWN for item in self.unmet if not self.is_per_task(item))
        self.status = UNKNOWN if self._status_counts else None
        self._outstanding_cache: dict[tuple[int, ...], Dependencies] | None = None

    def is_per_task(self, item: Dependency) -> bool:
        return self.key.is_array and item.kind == "aftercorr"

    def set_status(self, item: Dependency, status: DependencyStatus) -> None:
        self._status_counts[self.unmet[item]] -= 1
        self._status_counts[status] += 1
        if status is MET:
            del self.unmet[item]
            self._outstanding_cache = None
        else:
            self.unmet[item] = status
        present = [each for each, count in self._status_counts.items() if count]
        self.status = combine_statuses(present, self.key.dependencies.any)

    def outstanding(self, met_aftercorr: tuple[int, ...] = ()) -> Dependencies:
        """The unmet items, for a job whose aftercorr on these parents is met. All such jobs get the same object."""
        if self._outstanding_cache is None:
            self._outstanding_cache = {}
        if met_aftercorr not in self._outstanding_cache:
            items = (item for item in self.unmet if item.kind != "aftercorr" or item.job not in met_aftercorr)
            self._outstanding_cache[met_aftercorr] = Dependencies(tuple(items), self.key.dependencies.any)
        return self._outstanding_cache[met_aftercorr]


class DependencyParent:
    """A job, a task or a whole array that some list names."""

    __slots__ = ("dependents", "is_known", "progress", "store_was_asked")

    def __init__(self) -> None:
        # The items that name it, in order. Met ones stay, since a requeue may mean that their jobs must be saved.
        self.dependents: dict[tuple[DependencyList, Dependency], None] = {}
        self.is_known = False  # whether `progress` has been found out
        self.progress: JobProgress | None = None  # None if there is no record of it
        self.store_was_asked = False  # because it has been purged from memory


class SingletonQueue:
    """The unfinished jobs of one user and name. A submission is known by its job id, or by its array's."""

    def __init__(self) -> None:
        self.is_filled = False  # it has all the jobs that were there before it was made
        self.submission_of_job: dict[int, int] = {}
        self.waiting_lists: dict[int, list[DependencyList]] = {}  # by submission
        self._holding_nodes: set[int] = set()  # job ids
        self._heap: list[tuple[int, int]] = []  # submissions and job ids; only the top is sure to be still here

    def add(self, job: Job) -> None:
        """Add the job, or note that it has changed."""
        if job.id not in self.submission_of_job:
            submission = job.array_id or job.id
            self.submission_of_job[job.id] = submission
            heapq.heappush(self._heap, (submission, job.id))
        if job.holds_nodes:
            self._holding_nodes.add(job.id)
        else:
            self._holding_nodes.discard(job.id)

    def remove(self, job_id: int) -> None:
        self.submission_of_job.pop(job_id, None)
        self._holding_nodes.discard(job_id)
        while self._heap:
            _, top_job_id = self._heap[0]
            if top_job_id in self.submission_of_job:
                break
            heapq.heappop(self._heap)
        if len(self._heap) > 2 * len(self.submission_of_job) + 8:
            self._heap = sorted((submission, each) for each, submission in self.submission_of_job.items())

    def releasable_submission(self) -> int | None:
        """The earliest submission, provided that no job holds nodes."""
        if not self.is_filled or not self._heap or self._holding_nodes:
            return None
        submission, _ = self._heap[0]
        return submission


class TaskSpan(NamedTuple):
    """Consecutive task ids of a dependent array, whose counterparts all have the same status."""

    first: int
    last: int
    status: DependencyStatus


class _TaskBlock(NamedTuple):
    """The task ids that give `number` when their lowest `bits` are dropped."""

    bits: int
    number: int


_NO_COUNTERPART = b"\0"
_CODE_OF_STATUS = {MET: b"m", UNMET: b"u", FAILED: b"f"}
_STATUS_OF_BYTE = {ord(code): status for status, code in _CODE_OF_STATUS.items()}
_EQUAL_CODES = re.compile(b"m+|u+|f+")


class AftercorrParent:
    """A job or array that an array names with aftercorr."""

    def __init__(self) -> None:
        self.is_known = False  # all its tasks have been looked up
        self.whole_status = UNMET  # for the dependent tasks that have no counterpart in it
        self.task_codes = bytearray()  # the status that each of its tasks gives, by task id
        self.dependents: dict[int, list[_TaskBlock]] = {}  # the blocks that cover each dependent record, by job id
        self.meta_statuses: dict[int, DependencyStatus] = {}  # of each dependent meta record that has been divided
        self.lookup: LookUpPurgedJob | None = None  # the last one that was sent to the store
        self._dependents_in_block: dict[_TaskBlock, set[int]] = {}
        self._blocks_by_size: Counter[int] = Counter()  # how many entries those have, by the blocks' bits

    def task_status(self, task: int) -> DependencyStatus:
        if task >= len(self.task_codes):
            return self.whole_status
        return _STATUS_OF_BYTE.get(self.task_codes[task], self.whole_status)

    def set_status(self, tasks: Ranges, status: DependencyStatus) -> bool:
        """Record the status that these tasks give. Return whether that changed anything."""
        changed = False
        for first, last, step in tasks:
            if last >= len(self.task_codes):
                self.task_codes += _NO_COUNTERPART * (last + 1 - len(self.task_codes))
            codes = _CODE_OF_STATUS[status] * ((last - first) // step + 1)
            changed = changed or self.task_codes[first : last + 1 : step] != codes
            self.task_codes[first : last + 1 : step] = codes
        return changed

    def spans(self, run: Range, from_task: int) -> Iterator[TaskSpan]:
        """Spans that cover the run from this task on, cut wherever the status changes."""
        first, last, step = run
        tasks = range(first, last + 1, step)
        tasks = tasks[bisect_left(tasks, from_task) :]
        codes = self.task_codes[tasks.start : tasks.stop : step].ljust(len(tasks), _NO_COUNTERPART)
        codes = codes.replace(_NO_COUNTERPART, _CODE_OF_STATUS[self.whole_status])
        for match in _EQUAL_CODES.finditer(codes):
            yield TaskSpan(tasks[match.start()], tasks[match.end() - 1], _STATUS_OF_BYTE[codes[match.start()]])

    def add_dependent(self, job_id: int, tasks: Ranges) -> None:
        """One or two blocks cover the record's tasks, and neither is more than twice their span."""
        first, _, _ = tasks[0]
        _, last, _ = tasks[-1]
        bits = (last - first).bit_length()
        self.dependents[job_id] = [_TaskBlock(bits, number) for number in {first >> bits, last >> bits}]
        for block in self.dependents[job_id]:
            self._dependents_in_block.setdefault(block, set()).add(job_id)
            self._blocks_by_size[bits] += 1

    def remove_dependent(self, job_id: int) -> None:
        self.meta_statuses.pop(job_id, None)
        for block in self.dependents.pop(job_id):
            self._blocks_by_size[block.bits] -= 1
            self._dependents_in_block[block].remove(job_id)
            if not self._dependents_in_block[block]:
                del self._dependents_in_block[block]

    def dependents_near(self, task: int) -> list[int]:
        """The ids of the dependent records that may have this task."""
        blocks = [_TaskBlock(bits, task >> bits) for bits, count in self._blocks_by_size.items() if count]
        return sorted(job_id for block in blocks for job_id in self._dependents_in_block.get(block, ()))


class DependencyIndex:
    """The dependencies of all pending jobs. Its methods change no status."""

    def __init__(self) -> None:
        self.list_of_job: dict[int, DependencyList] = {}
        self.joinable_lists: dict[DependencyListKey, DependencyList] = {}  # those that a new job may share
        self.list_serials = itertools.count()
        self.parents: dict[int, dict[int | None, DependencyParent]] = {}  # by job or array id, and then by task
        self.delay_timers = TimerHeap()  # when the delay of each list's next `after` item ends, by the list's serial
        self.delayed_lists: dict[int, DependencyList] = {}  # the lists that have such a timer, by serial
        self.singleton_queues: dict[UserAndJobName, SingletonQueue] = {}
        self.aftercorr_parents: dict[int, AftercorrParent] = {}  # by job or array id
        self.aftercorr_parents_of_job: dict[int, list[int]] = {}

    def status(self, job: Job) -> DependencyStatus:
        """The status of a pending job's whole list."""
        if not job.unmet_dependencies.items:
            return MET
        dependency_list = self.list_of_job.get(job.id)
        if not dependency_list:
            return UNKNOWN
        statuses = [self.aftercorr_status(job, parent_id) for parent_id in dependency_list.aftercorr_parents]
        if dependency_list.status:
            statuses.append(dependency_list.status)
        return combine_statuses(statuses, job.unmet_dependencies.any)

    def item_status(self, job: Job, item: Dependency) -> DependencyStatus:
        dependency_list = self.list_of_job.get(job.id)
        if not dependency_list:
            return UNKNOWN
        if dependency_list.is_per_task(item):
            return self.aftercorr_status(job, item.job)
        return dependency_list.unmet.get(item, MET)

    def aftercorr_status(self, job: Job, parent_id: int) -> DependencyStatus:
        """For a task or a meta record of an array."""
        if parent_id in job.met_aftercorr:
            return MET
        parent = self.aftercorr_parents.get(parent_id)
        if not (parent and parent.is_known):
            return UNKNOWN
        if job.task_id is None:
            return parent.meta_statuses.get(job.id, UNKNOWN)
        return parent.task_status(job.task_id)

    def outstanding(self, job: Job) -> Dependencies:
        """The job's dependencies that are not met, for display."""
        dependency_list = self.list_of_job.get(job.id)
        return dependency_list.outstanding(job.met_aftercorr) if dependency_list else job.unmet_dependencies
