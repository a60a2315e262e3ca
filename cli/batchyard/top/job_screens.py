"""The screens about one job: the end of its output, and what `batchyard why` says of it.

Both read in a thread, since a file system or the controller may be slow.
"""

import asyncio
import os
from typing import NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer, Log, Static

from batchyard.cli.batchyard.insight.drawing import join_texts, safe_text
from batchyard.cli.batchyard.top.snapshot import ClusterSnapshot
from batchyard.cli.batchyard.top.tables import job_summary
from batchyard.cli.batchyard.top.views import warning_text
from batchyard.client.errors import Failure
from batchyard.client.insight.output_files import output_paths, read_last_lines
from batchyard.client.insight.report import Report, report_rows
from batchyard.client.insight.why import explain
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import exact_ref
from batchyard.client.views.job_view import JobView
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import Job, JobKind, JobRef
from batchyard.sched.model.replies import Refused

_LOG_INTERVAL = 0.5  # seconds between looks at the files; no kernel tells of what another host writes
_MAX_LOG_LINES = 1000
_MAX_LOG_FILES = 16  # an srun may write one for each task
_SIDE_COLUMNS = 3  # the padding and the scroll bar


def describe_error(error: Refused | Failure) -> str:
    parts = error.lines if isinstance(error, Failure) else (error.message, error.detail)
    return printable(": ".join(filter(None, parts)))


class JobScreen(Screen[None]):
    """A line about the job, which follows its changes, above what a subclass shows."""

    BINDINGS = [Binding("escape,q", "app.pop_screen", "back", key_display="esc")]

    def __init__(self, client: RpcClient, view: JobView) -> None:
        super().__init__()
        self.selected_job = view
        self._client = client
        self._title = Static(job_summary(view), id="job")

    def show(self, snapshot: ClusterSnapshot, warning: str) -> None:
        was_finished = self.selected_job.job.finished
        self.selected_job = snapshot.find_job(self.selected_job.job.id) or self.selected_job
        texts = [warning_text(warning)] if warning else []
        self._title.update(join_texts([*texts, job_summary(self.selected_job)]))
        if self.selected_job.job.finished != was_finished:  # Other keys apply now.
            self.refresh_bindings()


class WhyScreen(JobScreen):
    BINDINGS = [Binding("a", "toggle_array", "task/array")]

    def __init__(self, client: RpcClient, view: JobView) -> None:
        super().__init__(client, view)
        self._of_whole_array = False
        self._explained: tuple[object, ...] | None = None  # all that the text on the screen depends on
        self._text = Static(safe_text("asking the controller", "dim"), id="why")

    def compose(self) -> ComposeResult:
        yield self._title
        yield VerticalScroll(self._text)
        yield Footer()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "toggle_array" or bool(self.selected_job.job.array_id)

    def action_toggle_array(self) -> None:
        self._of_whole_array = not self._of_whole_array
        self._explain_if_changed()

    def on_resize(self) -> None:
        self._explain_if_changed()

    def show(self, snapshot: ClusterSnapshot, warning: str) -> None:
        super().show(snapshot, warning)
        if not warning:
            self._explain_if_changed()

    def _explain_if_changed(self) -> None:
        job = self.selected_job.job
        width = self.app.size.width - _SIDE_COLUMNS
        subject = (job.run, job.shown_state, job.reason, self._of_whole_array, width)
        if subject != self._explained:
            self._explained = subject
            ref = JobRef(job.array_id) if self._of_whole_array else exact_ref(job)
            self.run_worker(self._explain(ref, width), exclusive=True)

    async def _explain(self, ref: JobRef, width: int) -> None:
        try:
            report = await asyncio.to_thread(explain, self._client, ref)
        except (Refused, Failure) as error:
            self._explained = None
            self._text.update(Text(describe_error(error), "red"))
        else:
            self._text.update(_styled_report(report, width))


def _styled_report(report: Report, width: int) -> Text:
    rows = (Text.assemble((row.margin, "dim"), row.text) for row in report_rows(report, width))
    return Text("\n").join([Text(printable(report.headline), "bold"), *rows])


class _Output(NamedTuple):
    source: str  # the file that the lines are from, or why there are none
    lines: list[str]


class LogScreen(JobScreen):
    """It follows the output while it is scrolled to the end, and stands still while the user reads further up."""

    BINDINGS = [Binding("e", "toggle_stderr", "stdout/stderr")]

    def __init__(self, client: RpcClient, view: JobView) -> None:
        super().__init__(client, view)
        self._of_stderr = False
        self._output: _Output | None = None
        self._lines = Log()

    def compose(self) -> ComposeResult:
        yield self._title
        yield self._lines
        yield Footer()

    def on_mount(self) -> None:
        self.run_worker(self._follow(), exclusive=True)

    def action_toggle_stderr(self) -> None:
        self._of_stderr = not self._of_stderr
        self._output = None
        self.run_worker(self._follow(), exclusive=True)

    async def _follow(self) -> None:
        while True:
            output = await asyncio.to_thread(_read_output, self._client, self.selected_job.job, self._of_stderr)
            if output != self._output and (not self._output or self._lines.is_vertical_scroll_end):
                self._output = output
                self._lines.border_title = safe_text(f"{'stderr' if self._of_stderr else 'stdout'}: {output.source}")
                self._lines.clear()
                self._lines.write_lines(output.lines)
                self._lines.scroll_end(animate=False, x_axis=False)
            await asyncio.sleep(_LOG_INTERVAL)


def _read_output(client: RpcClient, job: Job, of_stderr: bool) -> _Output:
    if not job.start_time:
        return _Output("none", ["The job never started." if job.finished else "The job has not started yet."])
    try:
        paths = _find_paths(client, job, of_stderr)
    except Refused as refused:
        return _Output("unknown", [describe_error(refused)])
    if not paths:
        return _Output("no file", ["It is thrown away, or goes to the terminal of the job's srun."])
    if len(paths) == 1:
        return _Output(os.fsdecode(paths[0]), _last_lines(paths[0], _MAX_LOG_LINES) or ["The file is empty."])
    shown = paths[:_MAX_LOG_FILES]
    lines = []
    for path in shown:
        lines += [f"==> {printable(path)} <==", *_last_lines(path, _MAX_LOG_LINES // len(shown))]
    return _Output(f"{len(shown)} of {len(paths)} files", lines)


def _find_paths(client: RpcClient, job: Job, of_stderr: bool) -> list[bytes]:
    if job.spec.kind is JobKind.BATCH:
        return output_paths(job, stderr=of_stderr)
    steps = client.list_jobs(ListJobHistory((job.id,))).steps
    return list(dict.fromkeys(path for step in steps for path in output_paths(job, step, of_stderr)))


def _last_lines(path: bytes, count: int) -> list[str]:
    try:
        return [printable(line) for line in read_last_lines(path, count)]
    except OSError as error:
        return [f"The file cannot be read here: {error.strerror}."]
