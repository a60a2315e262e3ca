"""Makes the Report on a job, array or step. The controller explains a job until it has ended, and then its history."""

import shlex
from collections.abc import Iterator

from batchyard.client.insight import ended_job
from batchyard.client.insight.report import PASTE, Report
from batchyard.client.rpc_client import RpcClient
from batchyard.sched.model.explanations import Explain, Explanation, Line
from batchyard.sched.model.job import JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, Refused


def explain(rpc: RpcClient, ref: JobRef, read_logs: bool = True) -> Report:
    """Raises Refused. Logs are read with this process's rights, so a daemon must turn `read_logs` off."""
    explanation = _ask_controller(rpc, ref)
    if not explanation:
        ended = ended_job.explain_from_history(rpc, ref, read_logs)
        return Report(ended.job, ended.headline, ended.lines)
    lines = [*explanation.lines, *_suggestion_lines(explanation)]
    if explanation.job.run and ref.step is None:  # The job was requeued, and its log says why.
        lines[:0] = ended_job.history_lines(rpc, explanation.job)
    return Report(explanation.job, explanation.headline, tuple(lines))


def _ask_controller(rpc: RpcClient, ref: JobRef) -> Explanation | None:
    """None if the job or step has ended, or is not in the controller's memory."""
    try:
        explanation = rpc.call(Explain(ref), Explanation)
    except Refused as refused:
        if refused.message != BAD_JOB or refused.detail:
            raise
        return None
    return explanation if explanation.headline else None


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
        yield Line(PASTE, " && ".join(map(shlex.join, suggestion.commands)))
    else:
        yield Line(label, f"run it again {how}")
