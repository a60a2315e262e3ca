"""Sends the mail about a job, by running MailProg in a thread. The body of a mail about its end is its summary."""

import os
from concurrent.futures import Future
from functools import partial

from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Settings
from batchyard.conf.values.times import format_duration
from batchyard.daemon.common import programs
from batchyard.daemon.common.process import log
from batchyard.daemon.common.threads import ThreadPool
from batchyard.daemon.slurmctld.summaries import Summaries, SummaryResult
from batchyard.sched.model.environment import hook_variables
from batchyard.sched.model.events import SendMail
from batchyard.sched.model.summary import SummaryRequest

_MAX_THREADS = 8
_TIMEOUT = 60  # seconds
_MAX_QUEUED_SUMMARIES = 100  # of one user; in a flood of mail, the rest goes without
_UNSAFE_STARTS = ("-", "|", "/", ".", "+")  # mail programs read such a recipient as an option, a pipe or a file


class Mailer:
    def __init__(self, loop: EventLoop, summaries: Summaries) -> None:
        self.programs_unfinished = 0  # runs of MailProg that are queued or under way
        self._summaries = summaries
        self._threads = ThreadPool(loop, _MAX_THREADS)

    def send(self, mail: SendMail, settings: Settings, now: float) -> None:
        job = mail.job
        recipient = job.spec.mail_user or job.owner.name
        if "@" not in recipient and settings.mail_domain:
            recipient += f"@{settings.mail_domain}"
        if recipient.startswith(_UNSAFE_STARTS):
            log.error("JobId=%d: will not mail to %r", job.id, recipient)
            return
        variables = {"SLURM_JOB_MAIL_TYPE": mail.event, "SLURM_JOB_STATE": job.state.value}
        if mail.event == "Began":
            queued_time = format_duration(job.start_time - job.submit_time)
            variables["SLURM_JOB_QUEUED_TIME"] = queued_time
            detail = f"Queued time {queued_time}"
        else:
            run_time = format_duration(job.elapsed(now))
            variables["SLURM_JOB_RUN_TIME"] = run_time
            detail = f"Run time {run_time}"
            if job.finished:
                detail += f", {job.state}, ExitCode {job.exit.code}"
        environment = {"PATH": os.defpath} | hook_variables(job, settings.cluster_name, "") | variables
        subject = _subject(mail, detail)
        argv = (settings.mail_program, "-s", subject, recipient)

        def run_mail_program(result: SummaryResult) -> None:
            if result.problem:
                log.error("JobId=%d: the mail has no summary: %s", job.id, result.problem)
            body = f"{result.summary}\n" if result.summary else ""
            self.programs_unfinished += 1
            self._threads.run(partial(programs.run, argv, environment, _TIMEOUT, body), partial(self._on_sent, job.id))

        if mail.about and self._summaries.queue_length(job.owner.uid) < _MAX_QUEUED_SUMMARIES:
            self._summaries.request(job, SummaryRequest(mail.about, subject), run_mail_program)
        else:
            run_mail_program(SummaryResult())

    def _on_sent(self, job_id: int, outcome: Future[str]) -> None:
        self.programs_unfinished -= 1
        if error := outcome.exception():
            log.error("JobId=%d: MailProg: %s", job_id, error)


def _subject(mail: SendMail, detail: str) -> str:
    """One line of printable characters, whatever the job's name holds."""
    job = mail.job
    job_label = f"Array Task Job_id={job.array_id}_{job.task_id} ({job.id})" if job.array_id else f"Job_id={job.id}"
    subject = " ".join(f"Slurm {job_label} Name={job.spec.name} {mail.event}, {detail}".split())
    return "".join(character if character.isprintable() else "?" for character in subject)
