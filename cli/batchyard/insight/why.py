"""`batchyard why`: a job or step in a few plain lines."""

import os
import shlex
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator

import click
from msgspec.structs import replace

from batchyard.cli.batchyard.insight import why_ended
from batchyard.cli.batchyard.insight.wait import parse_job_argument
from batchyard.cli.common.console import write_lines
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.escaping import printable
from batchyard.conf.values.times import format_elapsed, format_time
from batchyard.sched.model.explanations import Explain, Explanation, Line
from batchyard.sched.model.job import JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, Refused

_LABEL_WIDTH = 13
_PASTE = "paste"  # the label of a command line to copy
_NO_BREAK_SPACE = "\0"  # stands for a blank in a time, at which no line is wrapped
_UNWRAPPED_LABELS = (_PASTE, why_ended.STDERR)


@click.command("why", short_help="Say why a job waits and what would start it, or why it ended.")
@click.argument("job", metavar="JOB[.STEP]")
def command(job: str) -> None:
    """Say why a job or step waits and what would start it, or why it ended.

    JOB may be a whole array, or tasks of one, as in 7_3.
    """
    ref, *others = parse_job_argument(job)
    if others:
        raise Failure("name one job, as in 7, 7_3 or 7.0")
    if os.isatty(1):
        os.environ.setdefault("SLURM_TIME_FORMAT", "relative")  # so that most lines fit in 80 columns
    explanation = _explain(RpcClient(), ref)
    write_lines(_format_lines(explanation.headline, [*explanation.lines, *_suggestion_lines(explanation)]))


def _explain(rpc: RpcClient, ref: JobRef) -> Explanation:
    """The controller explains a job until it has ended. From then on its history does."""
    try:
        explanation = rpc.call(Explain(ref), Explanation)
    except Refused as refused:
        if refused.message != BAD_JOB or refused.detail:
            raise
        return why_ended.explain_from_history(rpc, ref)  # The job may have left the controller's memory.
    if not explanation.headline:
        return why_ended.explain_from_history(rpc, ref)
    if explanation.job.run and ref.step is None:  # The job was requeued, and its log says why.
        return replace(explanation, lines=(*why_ended.history_lines(rpc, explanation.job), *explanation.lines))
    return explanation


def _suggestion_lines(explanation: Explanation) -> Iterator[Line]:
    suggestion = explanation.suggestion
    if not suggestion:
        if explanation.job.state is JobState.PENDING:
            yield Line("start now", "no change was found that would start it now")
        return
    changes = []
    if suggestion.options:
        changes.append(f"with {shlex.join(suggestion.options)}")
    if suggestion.dropped:
        changes.append(f"without {' or '.join(suggestion.dropped)}")
    how = ", ".join(changes)
    label = "start now" if suggestion.starts else "queue it"
    if suggestion.commands:
        yield Line(label, how or "by this command")
        yield Line(_PASTE, " && ".join(map(shlex.join, suggestion.commands)))
    else:
        yield Line(label, f"run it again {how}")


def _format_time_and_distance(stamp: float) -> str:
    seconds_ahead = stamp - time.time()
    if abs(seconds_ahead) < 1:
        distance = "now"
    elif seconds_ahead > 0:
        distance = f"in {format_elapsed(seconds_ahead)}"
    else:
        distance = f"{format_elapsed(-seconds_ahead)} ago"
    return f"{format_time(stamp)} ({distance})"


def _text_rows(line: Line, wrap: bool) -> list[str]:
    """The line's text and time, on as many rows as they need."""
    text = printable(line.text)
    if line.time:
        when = printable(_format_time_and_distance(line.time)).replace(" ", _NO_BREAK_SPACE)
        text = f"{text} {when}".lstrip()
    rows = [text]
    if wrap:
        width = max(40, shutil.get_terminal_size().columns) - _LABEL_WIDTH
        rows = textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
    return [row.replace(_NO_BREAK_SPACE, " ") for row in rows]


def _format_lines(headline: str, lines: Iterable[Line]) -> Iterator[str]:
    """A label is shown only on the first of its rows. Only a terminal gets styles and wrapped lines."""
    is_terminal = bool(sys.stdout and sys.stdout.isatty())
    yield click.style(printable(headline), bold=True) if is_terminal else printable(headline)
    last_label = ""
    for line in lines:
        for row in _text_rows(line, wrap=is_terminal and line.label not in _UNWRAPPED_LABELS):
            label = "" if line.label == last_label else line.label
            last_label = line.label
            margin = f"  {label}".ljust(_LABEL_WIDTH)
            if is_terminal:
                margin = click.style(margin, dim=True)
            yield (margin + row).rstrip()
