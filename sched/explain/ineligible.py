"""The lines for a job that may not enter the queue: for a cause of its own, or because no partition takes it."""

from collections.abc import Iterator

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import Dependency
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.allocator.failure import FitFailure, describe_failure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.explain.context import ExplanationContext
from batchyard.sched.lifecycle import arrays, dependency_rules, eligibility
from batchyard.sched.lifecycle.job_transitions import REQUEUES_WITHOUT_BACKOFF
from batchyard.sched.model.explanation_text import BECAUSE, NEVER_STARTS, START, first_few, format_job_id
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.policy import licenses, partitions
from batchyard.sched.policy.sched_classes import idle_nodes
from batchyard.sched.state.dependencies import DependencyStatus

# What the parent job must do, for each type of dependency.
_DEPENDENCY_VERBS = {
    "after": "start",
    "afterany": "end",
    "afterok": "succeed",
    "afternotok": "fail",
    "aftercorr": "succeed",
}


# Holds and times


def admin_hold(context: ExplanationContext) -> Iterator[Line]:
    requeues = context.job.requeues
    if requeues > context.cluster.settings.max_batch_requeue:
        yield Line(BECAUSE, f"it has been requeued {requeues} times, and only an administrator can release it")
    else:
        yield Line(BECAUSE, "an administrator holds it, and only one can release it")


def launch_failure(context: ExplanationContext) -> Iterator[Line]:
    yield Line(BECAUSE, f"it was held when it could not be launched. {context.job.failure}".strip())


def begin_time(context: ExplanationContext) -> Iterator[Line]:
    job = context.job
    if job.not_before == job.spec.begin:
        text = "it is not to begin before"
    elif job.retries:
        text = f"its last run failed, so retry {job.retries} waits until"
    elif job.quick_failures <= REQUEUES_WITHOUT_BACKOFF:
        text = "its node was powered down by force, so it rests until"
    else:
        text = f"its last {job.quick_failures} runs were all very short, so it rests until"
    yield Line(BECAUSE, text, job.not_before)


def other_components(context: ExplanationContext) -> Iterator[Line]:
    start = Line(START, "when all of them can")
    for other in context.cluster.components_of(context.job):
        if other.state is JobState.CANCELLED:
            yield Line(BECAUSE, f"its component {format_job_id(other)} was cancelled")
            start = NEVER_STARTS
        elif other.state is not JobState.PENDING:
            yield Line(BECAUSE, f"its component {format_job_id(other)} is still being requeued")
        elif other.reason != PendingReason.WAITING_FOR_COMPONENT:
            yield Line(BECAUSE, f"its component {format_job_id(other)} waits: {other.reason}")
    yield start


def batch_sched_delay(context: ExplanationContext) -> Iterator[Line]:
    context.reason_end_time = eligibility.deferred_until(context.cluster, context.job)
    yield Line(BECAUSE, "batch_sched_delay keeps a new batch job out of the queue until", context.reason_end_time)


# Dependencies


def unmet_dependencies(context: ExplanationContext) -> Iterator[Line]:
    unmet = context.job.unmet_dependencies
    if unmet.any and len(unmet.items) > 1:
        yield Line(BECAUSE, "it needs any one of these:")
    yield from first_few(_dependency_line(context, item) for item in unmet.items)


def _dependency_line(context: ExplanationContext, item: Dependency) -> Line:
    """Says what the dependency needs of its parent, and how that is doing if the caller may know."""
    if item.kind == "singleton":
        return _singleton_line(context)
    cluster = context.cluster
    task = _parent_task(context, item)
    is_whole_array = task is None and item.job in cluster.arrays
    text = f"it needs {_describe_parent(item, task, is_whole_array)} to {_DEPENDENCY_VERBS[item.kind]}"
    if item.delay:
        text += f", and {format_elapsed(item.delay)} more"

    parent = cluster.jobs.get(item.job) if task is None else arrays.record_of_task(cluster, item.job, task)
    if not parent:  # it has been purged
        if cluster.dependencies.item_status(context.job, item) is DependencyStatus.FAILED:
            text += ", but that succeeded" if item.kind == "afternotok" else ", but that did not"
        return Line(BECAUSE, text)
    if not context.can_see(parent):
        return Line(BECAUSE, text)
    if is_whole_array and parent.array_failed:
        return Line(BECAUSE, f"{text}; some have failed")
    if is_whole_array:
        return Line(BECAUSE, f"{text}; {len(cluster.arrays[item.job].running)} are running")
    if parent.finished:
        return Line(BECAUSE, f"{text}; that ended as {parent.state}")
    if parent.time_limit_end:
        return Line(BECAUSE, f"{text}; that is running, at the latest until", parent.time_limit_end)
    return Line(BECAUSE, f"{text}; that is {parent.shown_state.lower()}")


def _singleton_line(context: ExplanationContext) -> Line:
    cluster = context.cluster
    job = context.job
    same_name = cluster.jobs_by_name.get((job.owner.uid, job.spec.name), ())
    first = next((cluster.jobs[job_id] for job_id in same_name if job_id != job.id), job)
    text = f"it runs only when no other job of its name does, and {context.describe_job(first)} comes first"
    return Line(BECAUSE, text)


def _parent_task(context: ExplanationContext, item: Dependency) -> int | None:
    """The task of an array that the dependency is on. None means a plain job, or a whole array."""
    job = context.job
    if item.kind != "aftercorr":
        task = item.task
    elif job.pending_tasks:  # the dependencies of all the tasks of one record have the same status
        task = next(ranges.members(job.pending_tasks))
    else:
        task = job.task_id
    return dependency_rules.named_task(context.cluster, Dependency(item.kind, item.job, task))


def _describe_parent(item: Dependency, task: int | None, is_whole_array: bool) -> str:
    if is_whole_array:
        return f"a task of array {item.job}" if item.kind == "afternotok" else f"every task of array {item.job}"
    return f"job {item.job}" if task is None else f"job {item.job}_{task}"


# Partitions, accounts and QOSs


def partition_state(context: ExplanationContext) -> Iterator[Line]:
    yield Line(BECAUSE, f"{context.partition_label} is {context.partition.state}, and starts no jobs")
    yield Line(START, "when an administrator brings it up")


def partition_violation(context: ExplanationContext) -> Iterator[Line]:
    if not context.partition_exists:
        yield Line(BECAUSE, f"{context.partition_label} no longer exists")
        return
    cluster = context.cluster
    partition = context.partition
    spec = context.job.spec
    violation = (
        partitions.access_violation(cluster, partition, spec, context.job.owner)
        or partitions.limit_violation(cluster, partition, spec)
        or partitions.fit_violation(cluster, partition, spec.request, partitions.waived_limits(cluster, spec))
    )
    if violation and not context.hides("partitions"):
        yield Line(BECAUSE, violation.detail)
    else:
        yield Line(BECAUSE, f"{context.partition_label} does not allow it")


def invalid_account(context: ExplanationContext) -> Iterator[Line]:
    user = context.job.owner.name
    account = context.job.spec.account
    yield Line(BECAUSE, f"{user} has no association with the account '{account}' in {context.partition_label}")


def invalid_qos(context: ExplanationContext) -> Iterator[Line]:
    qos = context.job.spec.qos
    if qos in context.cluster.assoc_mgr.qos:
        yield Line(BECAUSE, f"{context.job.owner.name} may no longer use the QOS {qos}")
    else:
        yield Line(BECAUSE, f"the QOS {qos} is gone")


def qos_not_allowed(context: ExplanationContext) -> Iterator[Line]:
    yield Line(BECAUSE, f"{context.partition_label} does not take jobs of the QOS {context.job.spec.qos}")


# Requests that even an idle cluster cannot meet


def invalid_licenses(context: ExplanationContext) -> Iterator[Line]:
    yield Line(BECAUSE, licenses.reject_reason(context.cluster, context.job.spec.request))


def no_matching_nodes(context: ExplanationContext) -> Iterator[Line]:
    selectors = " or ".join(f"'{selector}'" for selector in context.job.spec.request.select)
    yield Line(BECAUSE, f"no nodes of {context.partition_label} that match {selectors} could run it")


def bad_constraints(context: ExplanationContext) -> Iterator[Line]:
    cluster = context.cluster
    sched_class = context.sched_class
    nodes = cluster.node_table.partition_nodes[context.partition_name]
    result = fit(sched_class.resolved, idle_nodes(cluster, nodes, sched_class.required))
    if isinstance(result, FitFailure):
        yield Line(BECAUSE, describe_failure(sched_class.resolved, result, context.partition_label))
    else:
        yield Line(BECAUSE, f"no set of nodes of {context.partition_label} meets all that it asks for")
