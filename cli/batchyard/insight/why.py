"""`batchyard why`: a job or step in a few plain lines."""

import os
import shlex
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator

import click

from batchyard.cli.batchyard.insight import why_ended
from batchyard.cli.batchyard.insight.wait import named_jobs
from batchyard.cli.common.console import write_lines
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.escaping import printable
from batchyard.conf.values.times import format_elapsed, format_time
from batchyard.sched.model.explanations import Explain, Explanation, Line
from batchyard.sched.model.job import JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, Refused

_MARGIN = 13
_PASTE = "paste"
_GLUE = "\0"  # a blank at which no line is broken
_UNWRAPPED = (_PASTE, why_ended.STDERR)


@click.command("why", short_help="Say why a job waits and what would start it, or why it ended.")
@click.argument("job", metavar="JOB[.STEP]")
def command(job: str) -> None:
    """Say why a job or step waits and what would start it, or why it ended.

    JOB may be a whole array, or tasks of one, as in 7_3.
    """
    ref, *others = named_jobs(job)
    if others:
        raise Failure("name one job, as in 7, 7_3 or 7.0")
    if os.isatty(1):
        os.environ.setdefault("SLURM_TIME_FORMAT", "relative")  # so that most lines fit in 80 columns
    told = _ask(RpcClient(), ref)
    write_lines(_shown(told.headline, [*told.lines, *_advice(told)]))


def _ask(cluster: RpcClient, ref: JobRef) -> Explanation:
    try:
        told = cluster.call(Explain(ref), Explanation)
    except Refused as refused:
        if refused.message != BAD_JOB or refused.detail:
            raise
        return why_ended.explain(cluster, ref)  # it may have left memory
    if not told.headline:
        return why_ended.explain(cluster, ref)
    earlier = why_ended.history(cluster, told.job) if told.job.run and ref.step is None else ()
    return Explanation(told.job, told.headline, (*earlier, *told.lines), told.remedy)


def _advice(told: Explanation) -> Iterator[Line]:
    if not (remedy := told.remedy):
        if told.job.state is JobState.PENDING:
            yield Line("start now", "no change was found that would start it now")
        return
    ways = (("with", shlex.join(remedy.options)), ("without", " or ".join(remedy.dropped)))
    how = ", ".join(f"{word} {options}" for word, options in ways if options)
    lead = "" if remedy.commands else "run it again "
    yield Line("start now" if remedy.starts else "queue it", lead + how or "by this command")
    if remedy.commands:
        yield Line(_PASTE, " && ".join(map(shlex.join, remedy.commands)))


def _when(stamp: float) -> str:
    ahead = stamp - time.time()
    distance = f"in {format_elapsed(ahead)}" if ahead > 0 else f"{format_elapsed(-ahead)} ago"
    return f"{format_time(stamp)} ({distance if abs(ahead) >= 1 else 'now'})"


def _shown(headline: str, lines: Iterable[Line]) -> Iterator[str]:
    """Only a terminal gets styles and wrapped lines."""
    terminal, last = bool(sys.stdout and sys.stdout.isatty()), ""
    width = max(40, shutil.get_terminal_size().columns) - _MARGIN
    yield click.style(printable(headline), bold=True) if terminal else printable(headline)
    for line in lines:
        when = printable(_when(line.time)).replace(" ", _GLUE) if line.time else ""
        text = f"{printable(line.text)} {when}".lstrip() if when else printable(line.text)
        wraps = terminal and line.label not in _UNWRAPPED
        for part in textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False) if wraps else [text]:
            label, last = f"  {line.label * (line.label != last)}".ljust(_MARGIN), line.label
            yield ((click.style(label, dim=True) if terminal else label) + part.replace(_GLUE, " ")).rstrip()
