"""What scontrol's commands work with: the options in force, and words that may be abbreviated."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from batchyard.cli.common import query
from batchyard.cli.common.interactive import CommandSession
from batchyard.client.errors import Failure
from batchyard.client.values import format_job_ref
from batchyard.client.views.job_selection import parse_job_ids
from batchyard.sched.model.calls import AnyCall, JobFilter, ListJobs
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.replies import BAD_JOB, Done, JobErrors, JobsReply

Pairs = list[tuple[str, str]]  # the Key=value words of a command


class CommandRejected(Exception):
    """Ends one command with these lines, which as in Slurm do not start with the program's name."""


class ScontrolSession(CommandSession):
    def reported_as(self, prefix: str) -> AbstractContextManager[None]:
        return query.reported_as(prefix, self.console)

    def listing(self, wanted: JobFilter, steps: bool = False) -> JobsReply:
        with self.reported_as("slurm_load_jobs error"):
            return self.context().rpc.jobs(ListJobs(wanted, steps))

    def order(self, call: AnyCall, prefix: str) -> None:
        with self.reported_as(prefix):
            self.context().rpc.call(call, Done)

    def act(self, *calls: AnyCall) -> None:
        """Makes calls on jobs, and reports each job that was refused."""
        with self.reported_as("slurm_update error"):
            failures = [item for call in calls for item in self.context().rpc.call(call, JobErrors).failures]
        for ref, refusal in failures:
            self.console.say_unprefixed(f"{refusal.message} for job {format_job_ref(ref)}")
            if refusal.detail:
                self.console.error(refusal.detail)
        if failures:
            raise Failure


def job_list(words: Iterable[str], steps: bool = False) -> tuple[JobRef, ...]:
    text = " ".join(words)
    try:
        refs = parse_job_ids(text)
    except ValueError as error:
        raise CommandRejected(f"{BAD_JOB} for job {text}", *([str(error)] if "+" in text else [])) from None
    if not refs:
        raise CommandRejected(BAD_JOB)
    if not steps and any(ref.step is not None for ref in refs):
        raise CommandRejected(f"{BAD_JOB} for job {text}", "This command acts on whole jobs, and not on steps")
    return refs


def not_updatable(key: str, value: str) -> CommandRejected:
    return CommandRejected(f"Update of this parameter is not supported: {key}={value}", "Request aborted")
