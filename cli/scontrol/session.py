"""What all of scontrol's subcommands use: RPCs with Slurm's ways of reporting errors, and lists of job ids."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

from batchyard.cli.common import query
from batchyard.cli.common.interactive import CommandSession
from batchyard.client.errors import Failure
from batchyard.client.values import format_job_ref, parse_job_refs
from batchyard.client.views.job_selection import LIVE_STATES, exact_ref
from batchyard.conf.values.ranges import format_ranges
from batchyard.sched.model.calls import AnyCall, JobFilter, ListJobs
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.replies import ALREADY_DONE, BAD_JOB, JOB_FINISHED, Done, JobErrors, JobsReply


class KeyValue(NamedTuple):
    """One `Key=value` word of a subcommand. The key is as the user wrote it, and may be abbreviated."""

    key: str
    value: str

    @classmethod
    def parse(cls, word: str) -> "KeyValue":
        key, _, value = word.partition("=")
        return cls(key, value)


class CommandRejected(Exception):
    """Ends one subcommand with these lines, which as in Slurm do not start with the program's name."""


class ScontrolSession(CommandSession):
    def reported_as(self, prefix: str) -> AbstractContextManager[None]:
        return query.reported_as(prefix, self.console)

    def list_jobs(self, job_filter: JobFilter, steps: bool = False) -> JobsReply:
        with self.reported_as("slurm_load_jobs error"):
            return self.context().rpc.list_jobs(ListJobs(job_filter, steps))

    def jobs_named(self, name: str, uids: tuple[int, ...] = ()) -> tuple[JobRef, ...]:
        """The jobs of this name that have not ended. There must be some."""
        jobs = self.list_jobs(JobFilter(names=(name,), uids=uids, states=LIVE_STATES)).jobs
        if not jobs:
            owner = f"user ID {','.join(map(str, uids))} and " if uids else ""
            raise Failure(f"No jobs with {owner}name '{name}'")
        return tuple(map(exact_ref, jobs))

    def send(self, rpc: AnyCall, error_prefix: str) -> None:
        """Makes an RPC that has no result."""
        with self.reported_as(error_prefix):
            self.context().rpc.call(rpc, Done)

    def change_jobs(self, *rpcs: AnyCall) -> None:
        """Makes RPCs on jobs, and fails if any job was refused, with a line for each.

        That some tasks of an array have ended already is reported, but is no failure while it has others.
        """
        with self.reported_as("slurm_update error"):
            replies = [self.context().rpc.call(rpc, JobErrors) for rpc in rpcs]
        failures = [failure for reply in replies for failure in reply.failures]
        task_failures = [failure for reply in replies for failure in reply.task_failures]
        reported_arrays = {ref.id for ref, _ in task_failures}
        for ref, refusal in task_failures:
            self.console.say_unprefixed(f"{ref.id}_[{format_ranges(ref.tasks)}]: {refusal.message}")
        for ref, refusal in failures:
            if ref.id not in reported_arrays or refusal.message == BAD_JOB:
                self.console.say_unprefixed(f"{refusal.message} for job {format_job_ref(ref)}")
            if refusal.detail:
                self.console.error(refusal.detail)
        if failures or any(refusal.message not in (ALREADY_DONE, JOB_FINISHED) for _, refusal in task_failures):
            raise Failure


def parse_job_list(words: Iterable[str], allow_steps: bool = False) -> tuple[JobRef, ...]:
    text = " ".join(words)
    message = f"{BAD_JOB} for job {text}"
    try:
        refs = parse_job_refs(text)
    except ValueError:
        raise CommandRejected(message) from None
    if not refs:
        raise CommandRejected(BAD_JOB)
    if not allow_steps and any(ref.step is not None for ref in refs):
        raise CommandRejected(message, "This command acts on whole jobs, and not on steps")
    return refs


def not_updatable(key: str, value: str) -> CommandRejected:
    return CommandRejected(f"Update of this parameter is not supported: {key}={value}", "Request aborted")
