"""Where a job or step runs, and until when."""

from collections.abc import Iterator

from batchyard.conf.records import Amount
from batchyard.conf.values.sizes import format_amount, format_memory
from batchyard.sched.allocator.failure import counted
from batchyard.sched.explain.case import Case
from batchyard.sched.explain.words import BECAUSE, hosts
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import JobState
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import EPILOG, Step


def _where(placement: Placement, start: float) -> Iterator[Line]:
    amounts: dict[str, Amount] = {}
    for each in (each for share in placement for each in share.gres):
        amounts[each.name] = amounts.get(each.name, 0) + each.count
    parts = [f"{format_amount(count)} {name}" for name, count in amounts.items()]
    parts.append(counted(sum(share.cpu_count for share in placement), "CPU"))
    if memory := sum(share.resources.memory for share in placement):
        parts.append(f"{format_memory(memory)} of memory")
    yield Line("on", f"{hosts(share.node for share in placement)}, with {', '.join(parts)}")
    yield Line("since", "", start)


def job_lines(case: Case) -> Iterator[Line]:
    cluster, job = case.cluster, case.job
    yield from _where(job.placement, job.start_time)
    if job.completing:
        steps = cluster.allocations[job.id].steps
        nodes = hosts({name or "the controller" for step in steps.values() for name in step.unfinished_nodes})
        what = "its epilog has" if EPILOG in steps else "its processes have"
        yield Line(BECAUSE, f"it is {job.state}, but {what} yet to end on {nodes}")
    elif job.state is JobState.SUSPENDED and (other := cluster.jobs.get(job.suspended_by)):
        yield Line(BECAUSE, f"it has made room for {case.name(other)}, and goes on when its CPUs are free")
    elif job.state is JobState.SUSPENDED:
        yield Line(BECAUSE, "it was suspended, and goes on after `scontrol resume`")
    else:
        yield _until(case, cluster.latest_end(job))


def step_lines(case: Case, step: Step) -> Iterator[Line]:
    yield from _where(step.placement, step.start_time)
    own, end = step.spec.time_limit and step.start_time + step.spec.time_limit, case.cluster.latest_end(case.job)
    if step.stop_cause:
        yield Line(BECAUSE, f"it is being ended as {step.stop_cause}")
    else:
        yield Line("until", "its own time limit, at", own) if 0 < own < end else _until(case, end)


def _until(case: Case, end: float) -> Line:
    job = case.job
    if end == job.grace_end_time:
        return Line("until", "it is preempted, at", end)
    if job.reservation and end == case.cluster.reservations.job_end_time(job, case.cluster.settings):
        return Line("until", "its reservation ends, at", end)
    if case.is_far(end) and end != job.time_limit_end:
        return Line("until", "it ends, as the job has no time limit")
    return Line("until", "the job's time limit, at", end)
