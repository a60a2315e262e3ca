"""Runs MailProg."""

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

_AT_ONCE = 8
_TIMEOUT = 60


class Mailer:
    def __init__(self, loop: EventLoop) -> None:
        self._threads = ThreadPool(loop, _AT_ONCE)

    def send(self, mail: SendMail, settings: Settings, now: float) -> None:
        job = mail.job
        recipient = job.spec.mail_user or job.owner.name
        if "@" not in recipient and settings.mail_domain:
            recipient += f"@{settings.mail_domain}"
        if recipient.startswith(("-", "|", "/", ".", "+")):  # mail programs read these as options, pipes or files
            log.error("JobId=%d: will not mail to %r", job.id, recipient)
            return
        variables = {"SLURM_JOB_MAIL_TYPE": mail.event, "SLURM_JOB_STATE": job.state.value}
        if mail.event == "Began":
            detail = variables["SLURM_JOB_QUEUED_TIME"] = format_duration(job.start_time - job.submit_time)
            detail = f"Queued time {detail}"
        else:
            detail = variables["SLURM_JOB_RUN_TIME"] = format_duration(job.elapsed(now))
            detail = f"Run time {detail}" + f", {job.state}, ExitCode {job.exit.code}" * job.finished
        who = f"Array Task Job_id={job.array_id}_{job.task_id} ({job.id})" if job.array_id else f"Job_id={job.id}"
        subject = " ".join(f"Slurm {who} Name={job.spec.name} {mail.event}, {detail}".split())
        subject = "".join(character if character.isprintable() else "?" for character in subject)
        environment = {"PATH": os.defpath} | hook_variables(job, settings.cluster_name, "") | variables
        words = settings.mail_program, "-s", subject, recipient
        self._threads.run(partial(programs.run, words, environment, _TIMEOUT), partial(_sent, job.id))


def _sent(job: int, outcome: Future[str]) -> None:
    if error := outcome.exception():
        log.error("JobId=%d: MailProg: %s", job, error)
