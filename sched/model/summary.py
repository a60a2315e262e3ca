"""A job's summary, which is what `batchyard why` says of it, as the body of a mail or of a `--notify` message.

It quotes the job's logs and may be sent to any URL, so a process with only the user's rights writes and sends it. That
is cli/summarize.py, which reads a SummaryRequest as JSON.
"""

from batchyard.conf.records import Record
from batchyard.sched.model.job import JobRef

IDLE_GPU_SECONDS = 1800  # a job with --notify is reported once it has held a GPU idle for this long


class NotifyTargets(Record, frozen=True):
    """The `notify` blob of a payload, as JSON."""

    urls: tuple[str, ...]
    variables: dict[str, str] = {}  # the submitter's, that name proxies and certificates


class SummaryRequest(Record, frozen=True):
    job: JobRef
    title: str  # what has happened, in one line
    targets: NotifyTargets | None = None  # without any, the summary is only printed
    is_bad_news: bool = False
