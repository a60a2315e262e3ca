"""Runs finished jobs again under their ids, and revives the jobs that depended on them. `batchyard rerun` is this.

Method. The history says which runs have finished. Those of one array with the same options form a group, which gets a
new spec and payload (submit/resubmission.py) and is sent in RPCs of bounded size. Parents go before their dependents.

A dependent that was cancelled because its dependency could never be met is rerun too, if that can be met now
(rerun_dependents.py). A job that somebody cancelled stays so, unless it is named. A pending dependent is given its list
anew, since the core keeps an item met once an earlier run has met it.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rerun_dependents import BlockedJob, by_submission, find_dependents
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.resubmission import NO_CHANGES, RerunOptions, Resubmission, read_changes, resubmit
from batchyard.client.submit.script import normalize_script
from batchyard.client.values import format_job_ref
from batchyard.client.views.job_selection import JobSelection, exact_ref
from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import Dependencies
from batchyard.sched.model.calls import ListJobHistory, UpdateJobs
from batchyard.sched.model.job import Job, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import BAD_JOB, Done, JobErrors, Refused
from batchyard.sched.model.rerun import MAX_RUNS_PER_RPC, EndedRun, ReadSubmission, RerunJobs, StoredSubmission

_COMPLETING_TIMEOUT = 60  # seconds of waiting for a job that has ended to give back its nodes
_COMPLETING_POLL = 0.2  # seconds
_MAX_SHOWN_CHARACTERS = 200  # of a list of ids


class RerunResult(NamedTuple):
    """Each JobRef is a job, or the tasks of one array."""

    rerun: list[JobRef]
    revived: list[JobRef]  # dependents that had been cancelled
    waiting: list[JobRef]  # dependents that are pending, and now wait for the new runs

    def lines(self) -> list[str]:
        if not self.rerun:
            return ["Nothing has failed, so nothing was rerun"]
        lines = [f"Rerunning {_describe(ref)}" for ref in self.rerun]
        lines += [f"Revived {_describe(ref)}, whose dependency had failed" for ref in self.revived]
        lines += [f"Waiting for the rerun: {_describe(ref)}" for ref in self.waiting]
        return lines


class _Group(NamedTuple):
    """Runs that share a spec and a payload."""

    jobs: list[Job]
    resubmission: Resubmission


class _GroupKey(NamedTuple):
    submission: int
    spec: JobSpec
    payload: tuple[bytes, ...]


def rerun(
    client: RpcClient,
    refs: Sequence[JobRef],
    context: SubmitContext,
    failed_only: bool = False,
    options: OptionValues | None = None,
) -> RerunResult:
    """`options` are sbatch's, and change only the jobs that are named. Raises Failure or Refused."""
    changes = read_changes(options or {}, context)
    chosen = _choose_runs(client, refs, failed_only, context)
    if not chosen:
        return RerunResult([], [], [])
    groups = _group(client, chosen, changes, context)
    dependents = find_dependents(
        client, [replace(job, spec=group.resubmission.spec) for group in groups for job in group.jobs]
    )
    revived: list[Job] = []
    for jobs in by_submission(dependents.to_revive).values():
        try:
            groups += _group(client, jobs, NO_CHANGES, context)
        except Failure as failure:
            context.warn(f"a dependent is not revived: {failure.lines[0]}")
        else:
            revived += jobs
    _warn_of_differences(groups, context)
    _send(client, _parents_first(groups))
    _renew_dependencies(client, dependents.waiting)
    _warn_of_blocked(dependents.blocked, context)
    return RerunResult(_refs_of(chosen), _refs_of(revived), _refs_of(dependents.waiting))


# Which runs


def _choose_runs(client: RpcClient, refs: Sequence[JobRef], failed_only: bool, context: SubmitContext) -> list[Job]:
    """An array's unfinished tasks are left as they are. A name that stands for no finished job is a mistake."""
    if any(ref.step is not None for ref in refs):
        raise Failure("rerun takes jobs, and not steps")
    history = _read_history(client, refs)
    for ref in refs:
        named = JobSelection([ref]).jobs(history.get(ref.id, ()))
        if not named:
            raise Refused(BAD_JOB, f"there is no job {format_job_ref(ref)} that you can see")
        if named[0].spec.kind is not JobKind.BATCH:
            raise Failure(f"job {ref.id} was made by srun or salloc, and only a batch job can be rerun")
        unfinished = [job for job in named if not job.finished]
        if len(unfinished) == len(named):
            raise Failure(f"job {format_job_ref(ref)} has not finished: it is {unfinished[0].shown_state}")
        if unfinished and not failed_only:
            count = sum(job.task_count for job in unfinished)
            context.warn(f"job {ref.id} has tasks that have not finished, which are left as they are: {count}")
    records = {job.id: job for jobs in history.values() for job in jobs}
    selected = JobSelection(refs).jobs(records.values())
    return [job for job in selected if (job.failed if failed_only else job.finished)]


def _read_history(client: RpcClient, refs: Sequence[JobRef]) -> dict[int, list[Job]]:
    """The latest runs, by each id that names them. A job that was just cancelled is given time to finish."""
    deadline = time.monotonic() + _COMPLETING_TIMEOUT
    while True:
        jobs = client.list_jobs(ListJobHistory(tuple({ref.id for ref in refs}), steps=False)).jobs
        is_any_completing = any(job.completing for job in JobSelection(refs).jobs(jobs))
        if not is_any_completing or time.monotonic() > deadline:
            return {job.id: [job] for job in jobs} | by_submission(jobs)
        time.sleep(_COMPLETING_POLL)


# With what


def _group(client: RpcClient, jobs: list[Job], changes: RerunOptions, context: SubmitContext) -> list[_Group]:
    """Tasks that had failed go last. Until then their array counts as failed, so no dependent starts too early."""
    alike: dict[_GroupKey, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.failed):
        alike.setdefault(_GroupKey(job.array_id or job.id, job.spec, job.payload), []).append(job)
    groups = []
    for members in alike.values():
        first = members[0]
        stored = client.call(ReadSubmission(first.id), StoredSubmission)
        try:
            groups.append(_Group(members, resubmit(first.spec, stored, changes, context)))
        except Failure as failure:
            raise Failure(f"job {first.array_id or first.id}: {': '.join(failure.lines)}") from None
    return groups


def _warn_of_differences(groups: list[_Group], context: SubmitContext) -> None:
    """Say where a new run will not be what its user may take it to be."""
    if ids := _list_ids(group for group in groups if group.resubmission.has_callers_environment):
        context.warn(f"the environment of {ids} was deleted after MinJobAge, so your present one is used")
    if ids := _list_ids(group for group in groups if group.resubmission.has_lost_its_urls):
        context.warn(f"the --notify of {ids} was deleted after MinJobAge, so no message will be sent")
    if ids := _list_ids(group for group in groups if group.resubmission.has_old_snapshot):
        context.warn(f"the old snapshot of {ids} is used; add --snapshot to run the code as it is now")
    if ids := _list_ids(group for group in groups if _has_script_changed(group)):
        context.warn(f"the script's file of {ids} has changed; what runs is the script as it was submitted")


def _has_script_changed(group: _Group) -> bool:
    path = group.resubmission.script_path
    script = group.resubmission.payload.script
    if not path:
        return False
    with contextlib.suppress(OSError, Failure), open(path, "rb") as file:
        return normalize_script(file.read(2 * len(script) + 4), "", warn=lambda text: None) != script
    return False


def _parents_first(groups: list[_Group]) -> list[_Group]:
    """A dependent that went first would find its dependency failed, or met by the old run."""
    groups_of: dict[int, list[_Group]] = {}
    submission_of: dict[int, int] = {}  # by the id of a record or an array
    for group in groups:
        submission = group.jobs[0].array_id or group.jobs[0].id
        groups_of.setdefault(submission, []).append(group)
        submission_of |= dict.fromkeys([submission, *(job.id for job in group.jobs)], submission)
    order = TopologicalSorter[int]()
    for submission, its_groups in sorted(groups_of.items()):
        items = [item for group in its_groups for item in group.resubmission.spec.dependencies.items]
        order.add(submission, *(submission_of[item.job] for item in items if item.job in submission_of))
    try:
        return [group for submission in order.static_order() for group in groups_of[submission]]
    except CycleError:
        raise Refused("Circular job dependency") from None


def _send(client: RpcClient, groups: list[_Group]) -> None:
    done: list[Job] = []
    for group in groups:
        for jobs in _batches(group.jobs):
            runs = tuple(EndedRun(job.id, job.run, job.tasks) for job in jobs)
            try:
                client.call(RerunJobs(runs, group.resubmission.spec), Done, group.resubmission.payload.blobs)
            except Refused as refused:
                problem = f"job {jobs[0].array_id or jobs[0].id} cannot be rerun: {refused.message}"
                partial = f"what is rerun all the same: {_format_refs(_refs_of(done))}" if done else ""
                raise Failure(problem, refused.detail, partial) from None
            done += jobs


def _renew_dependencies(client: RpcClient, waiting: list[Job]) -> None:
    """The controller passes over the jobs and tasks that are no longer pending."""
    by_list: dict[Dependencies, list[Job]] = {}
    for job in waiting:
        by_list.setdefault(job.spec.dependencies, []).append(job)
    for dependencies, jobs in by_list.items():
        targets = tuple(dict.fromkeys(_target_of_update(client, job) for job in jobs))
        client.call(UpdateJobs(targets, ("dependencies",), JobSpec(dependencies=dependencies)), JobErrors)


def _target_of_update(client: RpcClient, job: Job) -> JobRef:
    """Naming tasks would give each a record of its own. A bare id does not, but a head's names its whole array."""
    if job.id != job.array_id:
        return JobRef(job.id)
    records = client.list_jobs(ListJobHistory((job.array_id,), steps=False)).jobs
    lists = {record.spec.dependencies for record in records if record.state is JobState.PENDING}
    return JobRef(job.array_id) if lists == {job.spec.dependencies} else exact_ref(job)


def _batches(jobs: list[Job]) -> Iterator[list[Job]]:
    for start in range(0, len(jobs), MAX_RUNS_PER_RPC):
        yield jobs[start : start + MAX_RUNS_PER_RPC]


# Saying what was done


def _warn_of_blocked(blocked: list[BlockedJob], context: SubmitContext) -> None:
    by_id: dict[int, list[BlockedJob]] = {}
    for entry in blocked:
        by_id.setdefault(entry.job.array_id or entry.job.id, []).append(entry)
    for entries in by_id.values():
        jobs = _format_refs(_refs_of(entry.job for entry in entries))
        blockers = _format_refs(list(dict.fromkeys(entry.by for entry in entries)))
        context.warn(f"job {jobs} still cannot start: its dependency on {blockers} cannot be met")


def _refs_of(jobs: Iterable[Job]) -> list[JobRef]:
    refs = []
    for submission, members in sorted(by_submission(jobs).items()):
        if len(members) == 1:
            refs.append(exact_ref(members[0]))
        else:
            tasks = ",".join(ranges.format_ranges(job.tasks) for job in members)
            refs.append(JobRef(submission, ranges.parse_ranges(tasks)))
    return refs


def _describe(ref: JobRef) -> str:
    count = ranges.count(ref.tasks)
    return f"{count} tasks, {_format_refs([ref])}" if count > 1 else f"job {format_job_ref(ref)}"


def _list_ids(groups: Iterable[_Group]) -> str:
    """Such as `jobs 7, 8`; empty if there is no group."""
    refs = [JobRef(submission) for submission in sorted(by_submission(group.jobs[0] for group in groups))]
    if not refs:
        return ""
    return f"{'jobs' if len(refs) > 1 else 'job'} {_format_refs(refs)}"


def _format_refs(refs: list[JobRef]) -> str:
    text = ", ".join(map(format_job_ref, refs))
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."
