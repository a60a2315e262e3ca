"""Decides whether a pending job may compete for nodes, and gives the reason if it may not."""

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.lifecycle import mail, throttle, transitions
from batchyard.sched.lifecycle.dependency_rules import Verdict
from batchyard.sched.model.job import Job, JobState, Kind
from batchyard.sched.model.reservations import DELETED
from batchyard.sched.policy import partitions, topology
from batchyard.sched.policy.admission import admission, selectors
from batchyard.sched.policy.admission.shapes import shape_of
from batchyard.sched.policy.preemption.rules import precedence_of
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import LaneKey, Rank
from batchyard.sched.state.timeline import FOREVER

PROLOG_HOLD = "launch_failed_requeued_held"
NEVER = "DependencyNeverSatisfied"


def review(world: ClusterState, job: Job) -> float | None:
    """Returns the time at which to look again."""
    spec, known = job.spec, world.fleet.partitions
    last_start = spec.deadline and spec.deadline - (spec.time_min or spec.time_limit or 0)
    if last_start and world.now >= last_start:
        transitions.end(world, job, JobState.DEADLINE, "DeadLine")
        return None
    verdict = world.dependencies.review_pending(job)
    if verdict is Verdict.NEVER and not job.held:
        _give_up(world, job)
        if job.finished:
            return None
    reason = _own_obstacle(world, job, verdict)
    if not reason and not job.eligible_time:
        job.eligible_time = world.now
        world.save(job)
    obstacles = {name: obstacle_in(world, job, known.get(name)) for name in spec.partitions}
    if not reason and all(obstacles.values()):
        reason = obstacles[spec.partitions[0]]
    if first := known.get(spec.partitions[0]):
        job.time_limit = admission.time_limit(spec, first)
    fallback_time, deferred = None, deferred_until(world, job)
    reason = reason or "SchedDefer" * (deferred > world.now)
    if reason:
        world.queue.remove(job.id)
    else:
        open_to_it = [name for name, obstacle in obstacles.items() if not obstacle]
        entries, fallback_time = lanes_of(world, job, open_to_it)
        world.queue.place(job.id, entries)
        if job.array_id and spec.array_throttle:
            throttle.note_queued(world, job)
    job.reason = reason or world.queue.reason(job.id)
    times = (
        last_start,
        job.not_before,
        deferred,
        fallback_time,
        topology.in_force(world, job, spec.request)[1],
    )
    return min((time for time in times if time and time > world.now), default=None)


def _give_up(world: ClusterState, job: Job) -> None:
    """Its dependency can never be met. It stays, in case a parent is requeued, unless it is to be killed."""
    if job.reason != NEVER:
        mail.send(world, job, "INVALID_DEPEND", "Invalid dependency")
        world.save(job)  # with its new reason, so that a restart sends no second mail
    kill = job.spec.kill_on_invalid_dependency
    if kill or (kill is None and "kill_invalid_depend" in world.settings.dependency_parameters):
        transitions.cancel(world, job, 0, NEVER)


def lanes_of(world: ClusterState, job: Job, names: list[str]) -> tuple[list[tuple[Rank, LaneKey]], float | None]:
    """Where it stands in each partition, and the time at which that changes."""
    spec, entries = job.spec, []
    waived = partitions.waivers(world, spec)
    request, later = selectors.in_force(world, job, names, waived)
    request, patience = topology.in_force(world, job, request)
    for name in names:
        partition = world.fleet.partitions[name]
        shape, limit = shape_of(world, name, request, waived), admission.time_limit(spec, partition)
        if patience and not shape.fits:  # only a forecast gets here
            shape = shape_of(world, name, replace(request, switches=0), waived)
        duration = limit + min(world.fleet.overrun(name), FOREVER) if limit else FOREVER
        owner: tuple[object, ...] = job.owner, spec.account, spec.qos, spec.reservation, spec.warning
        owner += throttle.lane_owner(job)
        if job.nomination:  # it waits for its victims, so the jobs that are like it must not wait behind it
            owner += (job.id,)
        precedence, priority = precedence_of(world, job, shape), world.priorities.of(job, partition)
        for each in reserving.shapes(world, job, shape):
            rank = -precedence - reserving.PRECEDENCE * bool(each.reservation), -priority, job.id
            entries.append((rank, LaneKey(each, duration, min(spec.time_min or duration, duration), owner)))
    return entries, min(later, patience) if later and patience else later or patience


def deferred_until(world: ClusterState, job: Job) -> float:
    delay = world.settings.batch_delay
    return job.submit_time + delay if delay and job.spec.kind is Kind.BATCH else 0


def _own_obstacle(world: ClusterState, job: Job, verdict: Verdict) -> str:
    if job.held:
        return job.reason if job.reason in (PROLOG_HOLD, DELETED) else f"JobHeld{job.held.capitalize()}"
    if verdict is Verdict.UNDECIDED and job.reason == NEVER:
        return NEVER
    if verdict is not Verdict.MET:
        return NEVER if verdict is Verdict.NEVER else "Dependency"
    if job.not_before > world.now:
        return "BeginTime"
    return ""


def obstacle_in(world: ClusterState, job: Job, partition: PartitionConf | None) -> str:
    if not partition or partitions.denial(world, partition, job.spec, job.owner):
        return partitions.CONFIG
    if partition.state in ("DOWN", "INACTIVE"):
        return f"Partition{partition.state.capitalize()}"
    if breach := partitions.excess(world, partition, job.spec):
        return breach.reason
    for policy in world.policies:
        if hindrance := policy.hindrance(job, partition):
            return hindrance
    if world.licenses.problem(request := job.spec.request):
        return "License request is no longer valid"
    waived = partitions.waivers(world, job.spec)
    if shape_of(world, partition.name, topology.in_force(world, job, request)[0], waived).fits:
        return ""
    if shape_of(world, partition.name, request := replace(request, switches=0), waived).fits:
        return "Resources"  # it holds out for switches that it cannot get, and keeps nobody else waiting
    if shape_of(world, partition.name, request := replace(request, select=()), waived).fits:
        return selectors.UNMATCHED
    breach = partitions.confinement(world, partition, request, waived)
    return breach.reason if breach else "BadConstraints"
