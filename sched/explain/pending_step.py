"""Why a step waits within its job, and the smallest change that would start it now."""

from collections.abc import Iterator

from batchyard.sched.allocator.failure import FitFailure, describe_failure
from batchyard.sched.explain import relaxations
from batchyard.sched.explain.option_syntax import format_changes
from batchyard.sched.explain.relaxations import RelaxationSearch, SpecChanges
from batchyard.sched.lifecycle import step_creation, step_placement
from batchyard.sched.model.explanation_text import BECAUSE, HELD_BY, START, first_few, format_job_id
from batchyard.sched.model.explanations import Line, Suggestion
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.spec_fields import with_spec_fields
from batchyard.sched.model.step import StepSpec, step_label
from batchyard.sched.policy.admission import check_request
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, finish

_MAX_OFFERED_NODES = 20_000  # over all the trials for one suggestion
_EXACT_COST = 0.1  # --exact takes from a step only what it did not ask for, so it is the cheapest change


def lines(cluster: ClusterState, job: Job, spec: StepSpec) -> Iterator[Line]:
    if job.state is JobState.SUSPENDED:
        yield Line(BECAUSE, "its job is suspended")
        return
    if job.awaiting_prolog:
        yield Line(BECAUSE, "its job is not ready yet")
        return
    step_fit = step_placement.fit_step(cluster, job, spec, idle=spec.overlap or spec.external)
    if isinstance(step_fit.placement, FitFailure):
        where = f"job {format_job_id(job)}"
        yield Line(BECAUSE, describe_failure(step_fit.resolved, step_fit.placement, where, busy=True))
    if not spec.exact:
        yield Line(BECAUSE, "without --exact, a step takes all of the job's CPUs on its nodes")
    yield from first_few(_blocking_steps(cluster, job))
    yield Line(START, "when enough of these have ended")


def _blocking_steps(cluster: ClusterState, job: Job) -> Iterator[Line]:
    steps = cluster.allocations[job.id].steps
    for step_id, held in step_creation.blocking_steps(cluster, job):
        yield Line(HELD_BY, f"step {format_job_id(job)}.{step_label(step_id)} ({steps[step_id].spec.name}): {held}")


def suggestion(cluster: ClusterState, job: Job, spec: StepSpec) -> Suggestion | None:
    if job.state is JobState.SUSPENDED or job.awaiting_prolog:
        return None
    trials = _StepTrials(cluster, job, spec)
    smaller = list(relaxations.request_relaxations(spec.request, spec.request, node_memory=0))
    if not spec.exact:
        smaller.append(relaxations.fixed_change({"exact": True}, _EXACT_COST))
    found = finish(RelaxationSearch(smaller, trials.fits).run())
    if not found:  # --overlap is the last resort, since the other steps may need what they hold
        overlap = relaxations.fixed_change({"overlap": True})
        found = finish(RelaxationSearch([overlap], trials.fits).run())
    if not (found and found.changes):
        return None
    formatted = format_changes(found.changes, with_spec_fields(spec, found.changes).request)
    return Suggestion(formatted.options, formatted.dropped_options)


class _StepTrials:
    """Tries changes to one step. The trials are bounded in number, and once they are used up all fail."""

    def __init__(self, cluster: ClusterState, job: Job, spec: StepSpec) -> None:
        self._cluster = cluster
        self._job = job
        self._spec = spec
        self._trials_left = _MAX_OFFERED_NODES // len(job.placement)
        self._must_stay_consistent = relaxations.is_consistent(spec.request)

    def fits(self, changes: SpecChanges) -> Work[bool]:
        yield
        if self._trials_left == 0:
            return False
        self._trials_left -= 1
        spec = with_spec_fields(self._spec, changes)
        try:
            check_request(self._cluster, spec)
        except Refused:
            return False
        if self._must_stay_consistent and not relaxations.is_consistent(spec.request):
            return False
        step_fit = step_placement.fit_step(self._cluster, self._job, spec, idle=spec.overlap)
        return not isinstance(step_fit.placement, FitFailure)
