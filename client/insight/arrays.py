"""Explains the tasks of an array that have ended: the causes of their failures, and what the others used."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from batchyard.client.insight.failures import GroupedFailures, group_failures, step_out_of_memory
from batchyard.client.insight.job_facts import notification_lines, snapshot_lines
from batchyard.client.insight.repair import rerun_lines
from batchyard.client.insight.report import LOG, FailureGroup, Report
from batchyard.client.insight.resource_use import measure
from batchyard.client.insight.suspects import SuspectHardware, find_suspects, nodes_to_exclude
from batchyard.client.insight.use_lines import array_use_lines
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import format_job_ref
from batchyard.client.views.job_selection import JobWithSteps
from batchyard.client.watch import has_ended
from batchyard.sched.model.explanation_text import count_tasks, format_hosts, format_tasks, truncate_list
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job, JobRef, JobState

_MAX_GROUPS = 10  # that are shown
_STATES_DUE_TO_LIMITS = (JobState.OUT_OF_MEMORY, JobState.TIMEOUT)


def explain_array(rpc: RpcClient, ref: JobRef, runs: Sequence[JobWithSteps], read_logs: bool) -> Report:
    jobs = [run.job for run in runs]
    groups = group_failures(runs, read_logs)
    suspects = find_suspects(jobs, groups)
    lines = list(_failure_lines(ref.id, groups, suspects))

    is_over = all(map(has_ended, jobs))
    hit_a_limit = any(run.job.state in _STATES_DUE_TO_LIMITS or step_out_of_memory(run) for run in runs)
    uses = [measure(run, run.job.end_time) for run in runs if run.job.state is JobState.COMPLETED]
    lines += array_use_lines(uses, may_ask_for_less=is_over and not hit_a_limit)
    lines += snapshot_lines(jobs[0])
    lines += _retry_lines(jobs)
    lines += notification_lines(rpc, jobs[0].array_id)
    lines += rerun_lines(rpc, ref, groups, nodes_to_exclude(jobs, suspects))

    title = f"Array {truncate_list(format_job_ref(ref))} ({jobs[0].spec.name})"
    headline = f"{title} {'has ended' if is_over else 'has not ended'}: {_count_states(jobs)}"
    example = groups[0].failures[0].run.job if groups else jobs[0]
    return Report(example, headline, tuple(lines), tuple(group.summary for group in groups))


def _count_states(jobs: list[Job]) -> str:
    counts = Counter[str]()
    for job in jobs:
        counts[job.shown_state] += job.task_count
    return ", ".join(f"{count} {state}" for state, count in counts.most_common())


def _failure_lines(
    array_id: int, groups: Sequence[GroupedFailures], suspects: Sequence[SuspectHardware]
) -> Iterator[Line]:
    suspect_lines = {suspect.group: Line("suspect", _describe_suspect(suspect)) for suspect in suspects}
    for index, group in enumerate(groups[:_MAX_GROUPS]):
        yield from _group_lines(f"cause {index + 1}", array_id, group)
        if index in suspect_lines:
            yield suspect_lines.pop(index)
    if rest := groups[_MAX_GROUPS:]:
        tasks = [task for group in rest for task in group.summary.tasks]
        yield Line("others", f"{count_tasks(len(tasks))} with other causes: {format_tasks(array_id, tasks)}")
    yield from suspect_lines.values()


def _group_lines(label: str, array_id: int, group: GroupedFailures) -> Iterator[Line]:
    summary = group.summary
    yield Line(label, f"{count_tasks(len(summary.tasks))}: {summary.cause}")
    where = f" on {format_hosts(summary.nodes)}" if summary.nodes else ""
    first = group.failures[0]
    end = summary.state if first.run.job.failure else _describe_end(summary)  # A failed launch has no real exit.
    yield Line(label, f"{end}{where}: {format_tasks(array_id, summary.tasks)}")
    if first.log and not first.run.job.failure:
        yield Line(LOG, f"{os.fsdecode(first.log)} {first.log_problem}".rstrip())


def _describe_end(summary: FailureGroup) -> str:
    if summary.state is not JobState.FAILED:
        return summary.state
    if summary.exit.signal:
        return f"FAILED by signal {summary.exit.signal}"
    return f"FAILED with exit code {summary.exit.code}"


def _describe_suspect(suspect: SuspectHardware) -> str:
    failed = "failed" if suspect.group is None else "failed in this way"
    return (
        f"{suspect.place}: {suspect.failures} of the {suspect.tasks} tasks that ran there {failed}, "
        f"and {suspect.failures_elsewhere or 'none'} of the {suspect.tasks_elsewhere} elsewhere"
    )


def _retry_lines(jobs: list[Job]) -> Iterator[Line]:
    policy = jobs[0].spec.retry
    retried = [job for job in jobs if job.retries]
    if policy and retried:
        completed = sum(job.state is JobState.COMPLETED for job in retried)
        text = f"{count_tasks(len(retried))} used some of {policy.retries}, and {completed} of those completed"
        yield Line("retries", text)
