"""What `batchyard why` has to say about a job, array or step: as records, and as plain text."""

import textwrap
import time
from collections.abc import Iterator
from typing import NamedTuple

from batchyard.client.views.escaping import printable
from batchyard.conf.records import Record
from batchyard.conf.values.times import format_elapsed, format_time
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Exit, Job, JobState

PASTE = "paste"  # the label of a command line to copy
STDERR = "stderr"  # the label of the lines that quote it
LOG = "log"  # the label of a path

_LABEL_WIDTH = 13
_NO_BREAK_SPACE = "\0"  # stands for a blank in a time, at which no line is wrapped
_UNWRAPPED_LABELS = (PASTE, STDERR, LOG)


class FailureGroup(Record, frozen=True):
    """The tasks of an array that failed in the same way. A job that is no array makes one group, with no tasks."""

    cause: str  # the error in their logs, with N for the numbers that vary; or else what their state and exit mean
    state: JobState
    exit: Exit  # of the first task; in the state FAILED, all have the same
    tasks: tuple[int, ...]  # in order
    nodes: tuple[str, ...]  # on which they ran
    log: str = ""  # the path of the first task's log; empty if it has none, or logs were not read


class Report(Record, frozen=True):
    """The texts are raw. `format_report` and `report_rows` escape their control characters."""

    job: Job  # of an array, one of its tasks
    headline: str
    lines: tuple[Line, ...]
    failures: tuple[FailureGroup, ...] = ()  # the largest group first, and the cancelled tasks last


class Row(NamedTuple):
    margin: str  # padded to the same width in all rows; it has a label only in the first of that label's rows
    text: str


def format_report(report: Report, width: int | None = None) -> list[str]:
    """The lines that `batchyard why` prints. They are wrapped if a width is given."""
    rows = report_rows(report, width)
    return [printable(report.headline), *((row.margin + row.text).rstrip() for row in rows)]


def report_rows(report: Report, width: int | None = None) -> Iterator[Row]:
    """What follows the headline, for a caller that styles the margin."""
    last_label = ""
    for line in report.lines:
        for text in _wrap(line, None if line.label in _UNWRAPPED_LABELS else width):
            label = "" if line.label == last_label else line.label
            last_label = line.label
            yield Row(f"  {label}".ljust(_LABEL_WIDTH), text)


def _wrap(line: Line, width: int | None) -> list[str]:
    """The line's text and time, on as many rows as they need."""
    text = printable(line.text)
    if line.time:
        when = printable(_format_time_and_distance(line.time)).replace(" ", _NO_BREAK_SPACE)
        text = f"{text} {when}".lstrip()
    rows = [text]
    if width:
        rows = textwrap.wrap(text, max(40, width) - _LABEL_WIDTH, break_on_hyphens=False, break_long_words=False)
    return [row.replace(_NO_BREAK_SPACE, " ") for row in rows]


def _format_time_and_distance(stamp: float) -> str:
    seconds_ahead = stamp - time.time()
    if abs(seconds_ahead) < 1:
        distance = "now"
    elif seconds_ahead > 0:
        distance = f"in {format_elapsed(seconds_ahead)}"
    else:
        distance = f"{format_elapsed(-seconds_ahead)} ago"
    return f"{format_time(stamp)} ({distance})"
