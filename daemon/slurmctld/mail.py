"""Sends the mail about a job, by running MailProg in a thread. The body of a mail about its end is its summary."""

import os
from concurrent.futures import Future
from functools import partial

from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Settings
from batchyard.daemon.common import programs
from batchyard.daemon.common.process import log
from batchyard.daemon.common.threads import ThreadPool
from batchyard.daemon.slurmctld.summaries import Summaries, SummaryResult
from batchyard.sched.model.environment import hook_variables
from batchyard.sched.model.events import SendMail
from batchyard.sched.model.mail import mail_subject, mail_variables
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
        variables = mail_variables(job, mail.event, mail.outcome, now)
        environment = {"PATH": os.defpath} | hook_variables(job, settings.cluster_name, "") | variables
        subject = mail_subject(job, mail.event, mail.outcome, now)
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
