"""Why a step waits within its job, and what would start it."""

from collections.abc import Iterator

from batchyard.sched.allocator.failure import FitFailure, describe_failure
from batchyard.sched.explain import knobs
from batchyard.sched.explain.knobs import Changes
from batchyard.sched.explain.spelling import spell
from batchyard.sched.explain.words import BECAUSE, HELD_BY, START, few, id_of
from batchyard.sched.lifecycle import step_creation
from batchyard.sched.model.explanations import Line, Remedy
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.spec_fields import with_spec_fields
from batchyard.sched.model.step import StepSpec
from batchyard.sched.policy.admission import check_request
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, finish

_WORK = 20_000  # nodes that are offered, over all trials


def _is_paused(job: Job) -> bool:
    return job.awaiting_prolog or job.state is JobState.SUSPENDED


def waiting_lines(cluster: ClusterState, job: Job, spec: StepSpec) -> Iterator[Line]:
    if _is_paused(job):
        yield Line(BECAUSE, "its job is suspended" if job.state is JobState.SUSPENDED else "its job is not ready yet")
        return
    demand, misfit = step_creation.fit_step(cluster, job, spec, idle=spec.overlap or spec.external)
    if isinstance(misfit, FitFailure):
        yield Line(BECAUSE, describe_failure(demand, misfit, f"job {id_of(job)}", busy=True))
    if not spec.exact:
        yield Line(BECAUSE, "without --exact, a step takes all of the job's CPUs on its nodes")
    steps = cluster.allocations[job.id].steps
    for_each = ((steps[step], held) for step, held in step_creation.blocking_steps(cluster, job))
    yield from few(Line(HELD_BY, f"step {id_of(job)}.{each.id} ({each.spec.name}): {held}") for each, held in for_each)
    yield Line(START, "when enough of these have ended")


def remedy(cluster: ClusterState, job: Job, spec: StepSpec) -> Remedy | None:
    trials, coherent = _WORK // len(job.placement), knobs.coherent(spec.request)

    def works(changes: Changes) -> Work[bool]:
        nonlocal trials
        yield
        trials, changed = trials - 1, with_spec_fields(spec, changes)
        try:
            check_request(cluster, changed)
        except Refused:
            return False
        if trials < 0 or (coherent and not knobs.coherent(changed.request)):
            return False
        return not isinstance(step_creation.fit_step(cluster, job, changed, idle=changed.overlap)[1], FitFailure)

    if _is_paused(job):
        return None
    ways = [*knobs.of_request(spec.request, spec.request, 0), *[knobs.switch({"exact": True}, 0.1)] * (not spec.exact)]
    # Sharing with the other steps is the last resort, since those may need what they hold.
    found = finish(knobs.least(ways, works)) or finish(knobs.least([knobs.switch({"overlap": True})], works))
    return Remedy(*spell(found[1], with_spec_fields(spec, found[1]).request)[:2]) if found and found[1] else None
