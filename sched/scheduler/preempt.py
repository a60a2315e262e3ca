"""Preempts a job's victims, and keeps what they give up for that job until it starts.

Victims that are cancelled or requeued take time to leave. Meanwhile the preemptor has a nomination: the very resources
that it will get. The nomination is in the job's record, so it outlives a restart. Every Outlook counts it as taken, so
no other job starts or resumes in its way, whatever that job's priority, and limits count the nominee as running.

Victims that are to be suspended run on until the others have left, and stop in the event in which the preemptor starts.

A nomination is withdrawn only if the job leaves the queue, or could no longer start on the nominated nodes.

One victim may make room for several jobs. Those that need no victims of their own are nominated too, so that the jobs
behind them can preempt at the same time. Their nominations end when the room is free, and they start in their turn.
"""

import signal

from msgspec.structs import replace

from batchyard.sched.lifecycle import arrays, job_transitions, limit_enforcement, step_transitions
from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.job import Job, JobState, Nomination
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy.preemption import SUSPEND
from batchyard.sched.scheduler import earliest_start, victims
from batchyard.sched.scheduler.job_start import start
from batchyard.sched.scheduler.victims import Choice
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, SortKey
from batchyard.sched.state.timeline import LICENSES, BackfillReservation

_MAX_NOMINEES = 100  # every try at a start looks at them all


def may_nominate(cluster: ClusterState, choice: Choice) -> bool:
    """A nomination without victims changes nothing else, so one that has not held must not be made again at once."""
    rules = cluster.preemption
    if len(rules.nominees) >= _MAX_NOMINEES:
        return False
    return choice.evicts or (bool(rules.nominees) and rules.refuted_at != cluster.timeline.changes)


def nominate(cluster: ClusterState, job: Job, job_class: JobClass, choice: Choice) -> None:
    """Gives notice to the victims that must leave."""
    rank = job_class.members[job.id]
    if job.pending_tasks:  # the next task may then choose its own victims
        job = arrays.split_task(cluster, job, job.pending_tasks[0][0])
    for victim, mode in choice.victims.items():
        if mode != SUSPEND:
            _give_notice(cluster, cluster.jobs[victim], mode, job)
    job.nomination = Nomination(
        job_class.sched_class.partition, job_class.sched_class.reservation, *choice.grant, choice.evicts
    )
    cluster.job_changed(job)
    _keep(cluster, job, rank, job_class)
    settle(cluster)


def start_preemptor(cluster: ClusterState, job: Job, rank: SortKey, job_class: JobClass, choice: Choice) -> None:
    """For a choice that holds at once, and so has only victims to suspend."""
    for victim in map(cluster.jobs.__getitem__, choice.victims):
        victim.suspended_by = job.id
        victim.preempt_time = cluster.now
        job_transitions.suspend(cluster, victim)
    start(cluster, job, rank, job_class, choice.grant)


def follow_up(cluster: ClusterState) -> bool:
    """Starts each nominee whose victims have left. Says whether it has come to them all."""
    nominated, unconfirmed = cluster.timeline.nominations, cluster.preemption.unconfirmed
    for job_id in sorted(cluster.preemption.nominees):
        _restore(cluster, cluster.jobs[job_id])
        if not is_settled(cluster):
            return False
    for job_id in sorted(nominated):
        plan = nominated.get(job_id)
        if plan and (job_id in unconfirmed or plan.nodes & cluster.node_table.freed or LICENSES in plan.by_node):
            _review(cluster, cluster.jobs[job_id], plan)
            if not is_settled(cluster) or (cluster.time_slice.spent and job_id not in nominated):
                return False
    return True


def _restore(cluster: ClusterState, job: Job) -> None:
    """Brings the timeline into line with the job's record, as after a restart or an update."""
    job_class = _nominated_lane(cluster, job)
    plan = cluster.timeline.nominations.get(job.id)
    if not job_class or not (plan or _exists(cluster, job)):
        _withdraw(cluster, job)
    elif not plan or plan.job_class is not job_class:
        _keep(cluster, job, job_class.members[job.id], job_class)
        cluster.preemption.unconfirmed.add(job.id)


def _nominated_lane(cluster: ClusterState, job: Job) -> JobClass | None:
    if not job.nomination:
        return None
    wanted = job.nomination.partition, job.nomination.reservation
    lanes = cluster.queue.classes_of.get(job.id, ())
    return next(
        (
            job_class
            for job_class in lanes
            if (job_class.sched_class.partition, job_class.sched_class.reservation) == wanted
        ),
        None,
    )


def _exists(cluster: ClusterState, job: Job) -> bool:
    """Whether the conf still has the nominated nodes and devices."""
    assert job.nomination
    for share in job.nomination.placement:
        if not (node := cluster.node_table.nodes.get(share.node)):
            return False
        if any(part.device >= len(node.conf.hardware.devices) for part in share.resources.fractions):
            return False
    return True


def _review(cluster: ClusterState, job: Job, plan: BackfillReservation) -> None:
    assert job.nomination
    if plan.nodes & ~cluster.node_table.usable and not cluster.timeline.recovery.over:
        cluster.preemption.unconfirmed.add(job.id)
        return
    cluster.preemption.unconfirmed.discard(job.id)
    job_class = plan.job_class
    if job.id not in job_class.members:  # the start of another nominee has changed its place
        cluster.preemption.unconfirmed.add(job.id)
        return
    choice = victims.confirm(cluster, job, job_class, plan.nodes & cluster.node_table.usable)
    others = list(cluster.timeline.nominations.values())
    if not choice or limit_enforcement.block_on_limit(cluster, job, job_class.sched_class, choice.grant, others):
        cluster.preemption.refuted_at = cluster.timeline.changes
        _withdraw(cluster, job)
    elif choice.at_once and not job.nomination.has_victims:  # nothing was given up for it, so it starts in its turn
        if choice.victims:  # the pass may choose others, and must then not nominate it again
            cluster.preemption.refuted_at = cluster.timeline.changes
        _withdraw(cluster, job)
    elif choice.at_once:
        start_preemptor(cluster, job, job_class.members[job.id], job_class, choice)
        cluster.statistics.period(cluster.now).started += 1
    else:
        nomination = replace(job.nomination, placement=choice.grant.placement, licenses=choice.grant.licenses)
        if nomination != job.nomination:
            job.nomination = nomination
            cluster.mark_dirty(job)
        _keep(cluster, job, plan.sort_key, job_class)


def _keep(cluster: ClusterState, job: Job, rank: SortKey, job_class: JobClass) -> None:
    """Puts the job's nomination on the timeline. It is planned to start when the last job in its way has left."""
    assert job.nomination
    grant = Selection(job.nomination.placement, job.nomination.licenses)
    holders = [other for share in grant.placement for other in cluster.node_table.nodes[share.node].resources.holders]
    if grant.licenses:
        holders += cluster.licenses.holders
    ends = (cluster.timeline.end_of[other] for other in holders if other in cluster.preemption.leaving)
    ready = max(ends, default=cluster.now)
    plan = earliest_start.plan_over(cluster, job, rank, job_class, ready, ready + job_class.key.duration, grant)
    cluster.node_table.freed |= cluster.timeline.nominate(plan)


def _withdraw(cluster: ClusterState, job: Job) -> None:
    job.nomination = None
    cluster.job_changed(job)
    settle(cluster)


def _give_notice(cluster: ClusterState, victim: Job, mode: str, job: Job) -> None:
    grace, warning = cluster.preemption.grace(victim), victim.spec.warning
    victim.preempt_time, victim.grace_end_time, victim.preempt_mode = cluster.now, cluster.now + grace, mode
    cluster.job_changed(victim, f"is preempted by job {job.id}")
    if warning and "send_user_signal" in cluster.settings.preempt_parameters and "signal" not in victim.warnings_sent:
        victim.warnings_sent += ("signal",)
        step_transitions.signal_job(
            cluster, victim, warning.signal, SignalScope.BATCH if warning.batch_only else SignalScope.STEPS
        )
    elif grace and victim.state is JobState.RUNNING:
        for number in (signal.SIGCONT, signal.SIGTERM):
            step_transitions.signal_job(cluster, victim, number, SignalScope.STEPS)
    if not grace:
        job_transitions.preempt(cluster, victim)
