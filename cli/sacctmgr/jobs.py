"""`sacctmgr modify job`: finds the jobs in the history, and has the controller change their records."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import CommandSession
from batchyard.cli.common.query import CommandContext
from batchyard.cli.sacctmgr import edits
from batchyard.cli.sacctmgr.syntax import parse_option, split_clauses
from batchyard.client.errors import Failure
from batchyard.client.submit.parsers import point_in_time
from batchyard.client.values import at_least, parse_job_refs, parse_users
from batchyard.client.views.job_selection import JobSelection
from batchyard.conf.values.times import format_time
from batchyard.sched.handlers.accounts.settings import split_list, update_tres_amounts
from batchyard.sched.model.accounts import MAX_JOBS_PER_MODIFY, JobRecordChanges, ModifyJobRecords
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import Exit, Job, JobRef
from batchyard.sched.model.replies import Done


class _Key(NamedTuple):
    field: str  # of _JobConditions or JobRecordChanges
    parse: Callable[[str], Any]  # raises ValueError


class _JobConditions(NamedTuple):
    refs: tuple[JobRef, ...] = ()
    clusters: tuple[str, ...] = ()
    uids: tuple[int, ...] = ()
    wckeys: tuple[str, ...] = ()
    started_since: float = 0
    ended_before: float = 0

    def admit(self, job: Job) -> bool:
        """Apply the conditions that the history's query does not."""
        if self.wckeys and job.spec.wckey.lower().removeprefix("*") not in self.wckeys:
            return False
        if self.ended_before and not 0 < job.end_time < self.ended_before:
            return False
        return job.start_time >= self.started_since


def _parse_names(value: str) -> tuple[str, ...]:
    return tuple(split_list(value.lower()))


def _parse_wait_status(value: str) -> Exit:
    """As in Slurm, it is a status of wait(2): the exit code times 256, plus the signal."""
    status = at_least(0)(value)
    if status > 0xFFFF:
        raise ValueError("write the exit code times 256, plus the signal")
    return Exit(os.WEXITSTATUS(status), os.WTERMSIG(status))


def _parse_tres(value: str) -> dict[str, Any]:
    if "=-1" in value or "+=" in value or "-=" in value:
        raise ValueError("give each TRES its amount")
    return update_tres_amounts({}, value, "")


_CONDITIONS = {
    "JobID": _Key("refs", parse_job_refs),
    "Cluster": _Key("clusters", _parse_names),
    "User": _Key("uids", parse_users),
    "WCKeys": _Key("wckeys", _parse_names),
    "StartTime": _Key("started_since", point_in_time),
    "EndTime": _Key("ended_before", point_in_time),
}
_SETTINGS = {
    "AdminComment": _Key("admin_comment", str),
    "Comment": _Key("comment", str),
    "DerivedExitCode": _Key("derived_exit", _parse_wait_status),
    "DerivedExitString": _Key("comment", str),
    "Extra": _Key("extra", str),
    "NewWCKey": _Key("wckey", str),
    "SystemComment": _Key("system_comment", str),
    "TRES": _Key("tres", _parse_tres),
}


def modify_jobs(session: CommandSession, words: Sequence[str]) -> None:
    clauses = split_clauses(words)
    conditions = _JobConditions(**_parse_fields(clauses.where, _CONDITIONS, "JobID", "Unknown condition"))
    settings = _parse_fields(clauses.settings, _SETTINGS, "", "Unknown option")
    if not settings:
        raise Failure("You didn't give me anything to set")
    if not any(conditions._replace(clusters=())):
        raise Failure("No conditions given: name the jobs by JobID, User, WCKey, StartTime or EndTime")
    edits.require_writable(session)

    context = session.context()
    submit_times = {job.id: job.submit_time for job in _matching_jobs(context, conditions)}
    if not submit_times:
        write_lines([" Modified jobs...", "  Nothing modified"])
        raise Failure
    report = [" Modified jobs..."]
    report += [f"  {job_id} submitted at {format_time(time)}" for job_id, time in submit_times.items()]
    is_immediate = session.values.get("immediate")
    if not is_immediate and not edits.confirm(report):
        return
    job_ids = tuple(submit_times)
    for start in range(0, len(job_ids), MAX_JOBS_PER_MODIFY):
        batch = job_ids[start : start + MAX_JOBS_PER_MODIFY]
        context.rpc.call(ModifyJobRecords(batch, JobRecordChanges(**settings)), Done)
    if is_immediate and session.console.verbosity >= 0:
        write_lines(report)


def _parse_fields(words: list[str], keys: dict[str, _Key], name_key: str, complaint: str) -> dict[str, Any]:
    """The lists of a repeated key add up."""
    fields: dict[str, Any] = {}
    for word in words:
        option = parse_option(word, keys, name_key, complaint)
        if option.sign:
            raise Failure(f"Invalid operator '{option.sign}=' in {word}")
        key = keys[option.key]
        try:
            value = key.parse(option.value)
        except ValueError as error:
            raise Failure(f"Invalid value for {option.key} ({option.value}): {error}") from None
        if value == ():  # as from an unset variable; without the condition, other jobs would match
            raise Failure(f"{option.key} needs a value")
        fields[key.field] = fields.get(key.field, ()) + value if isinstance(value, tuple) else value
    return fields


def _matching_jobs(context: CommandContext, conditions: _JobConditions) -> Iterator[Job]:
    if conditions.clusters and context.cluster_name.lower() not in conditions.clusters:
        return
    selection = JobSelection(conditions.refs)
    job_ids = tuple(ref.id for ref in conditions.refs)
    query = ListJobHistory(jobs=job_ids, uids=conditions.uids, since=conditions.started_since, steps=False)
    for page in context.rpc.history_pages(query):
        records = {job.id: job for job in page.jobs}
        for job in selection.jobs(page.jobs):
            is_whole_record = job.tasks == records[job.id].tasks  # a task that waits has no record of its own yet
            if is_whole_record and conditions.admit(job):
                yield job
