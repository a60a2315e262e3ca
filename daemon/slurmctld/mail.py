"""Sends the mail about a job, by running MailProg in a thread."""

import os
from concurrent.futures import Future
from functools import partial

from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Settings
from batchyard.conf.values.times import format_duration
from batchyard.daemon.common import programs
from batchyard.daemon.common.process import log
from batchyard.daemon.common.threads import ThreadPool
from batchyard.sched.model.environment import hook_variables
from batchyard.sched.model.events import SendMail

_MAX_THREADS = 8
_TIMEOUT = 60  # seconds
_UNSAFE_STARTS = ("-", "|", "/", ".", "+")  # mail programs read such a recipient as an option, a pipe or a file


class Mailer:
    def __init__(self, loop: EventLoop) -> None:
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
        argv = (settings.mail_program, "-s", _subject(mail, detail), recipient)
        self._threads.run(partial(programs.run, argv, environment, _TIMEOUT), partial(_log_failure, job.id))


def _subject(mail: SendMail, detail: str) -> str:
    """One line of printable characters, whatever the job's name holds."""
    job = mail.job
    job_label = f"Array Task Job_id={job.array_id}_{job.task_id} ({job.id})" if job.array_id else f"Job_id={job.id}"
    subject = " ".join(f"Slurm {job_label} Name={job.spec.name} {mail.event}, {detail}".split())
    return "".join(character if character.isprintable() else "?" for character in subject)


def _log_failure(job_id: int, outcome: Future[str]) -> None:
    error = outcome.exception()
    if error:
        log.error("JobId=%d: MailProg: %s", job_id, error)
