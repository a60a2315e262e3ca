"""When a job would start, if every job uses all its time: backfill's plans, continued further down the queue."""

from batchyard.sched.jobs.admitting.admission import admit
from batchyard.sched.jobs.arrays import find_one
from batchyard.sched.model.calls import Estimate, ListPlans
from batchyard.sched.model.events import Called
from batchyard.sched.model.job import Job, State
from batchyard.sched.model.replies import NOT_AVAILABLE, Forecast, Forecasts, Refused
from batchyard.sched.scheduling import backfill, planning
from batchyard.sched.scheduling.outlook import Outlook
from batchyard.sched.scheduling.rehearsal import places_of, rehearsal
from batchyard.sched.scheduling.timeline import LICENSES, Plan
from batchyard.sched.world import World

_WORK = 100_000  # jobs that are planned, times nodes


def estimate(world: World, event: Called, call: Estimate) -> Forecast:
    if call.job:
        job = find_one(world, call.job)
        world.require_visible(event.caller, job)
        if job.state is not State.PENDING:
            raise Refused("Job is no longer pending execution")
    else:
        spec = admit(world, call.spec, event.caller, held=False)
        job = Job(world.last_job_id + 1, spec, event.caller, world.now, not_before=spec.begin, eligible_time=world.now)
    plans = _plans(world)
    if not (plan := next((each for each in plans if each.job == job.id), None) or _afresh(world, job, plans)):
        raise Refused(NOT_AVAILABLE, "the nodes that it needs are down, drained or reserved, or lack its labels")
    return _forecast(plan)


def list_plans(world: World, event: Called, _: ListPlans) -> Forecasts:
    hidden = world.hides("jobs", event.caller)
    mine = (plan for plan in _plans(world) if not hidden or world.jobs[plan.job].owner.uid == event.caller.uid)
    return Forecasts(list(map(_forecast, mine)))


def _forecast(plan: Plan) -> Forecast:
    shares = {name: held for name, held in plan.shares.items() if name != LICENSES}
    cpus = sum(held.cpus.bit_count() for held in shares.values())
    return Forecast(plan.job, plan.start, cpus, tuple(shares), plan.lane.shape.partition)


def _afresh(world: World, job: Job, plans: list[Plan]) -> Plan | None:
    found = []
    with rehearsal(world):
        places = places_of(world, job, [name for name in job.spec.partitions if name in world.fleet.partitions])
    for rank, lane in places:
        key, before = lane.key, [each for each in plans if each.rank < rank]
        found.append(planning.plan(world, job, rank, lane, before, job.not_before))
        if launchable := world.fleet.elastic & world.fleet.in_service & world.scaler.lasting(key.duration):
            start = max(world.now + 1, job.not_before)  # how long a launch takes is not known
            outlook = Outlook(world, job, key.shape, start, start + key.duration, before)
            grant = outlook.grant(launchable | world.fleet.usable)
            found.append(grant and planning.plan_of(world, job, rank, lane, outlook, grant))
    return min(filter(None, found), key=lambda plan: plan.start, default=None)


def _plans(world: World) -> list[Plan]:
    backfill.drop_outdated(world)
    most = max(1, min(world.settings.backfill_tries, _WORK // max(1, len(world.fleet.nodes))))
    turns = [(rank, lane) for _, _, lane in backfill.in_turn(world)[:most] for rank in lane.first(most)]
    plans: dict[int, Plan] = {}
    for rank, lane in sorted(turns, key=lambda turn: turn[0])[:most]:
        if rank[-1] not in plans:
            kept = world.timeline.plans.get(rank[-1])
            if plan := kept or planning.plan(world, world.jobs[rank[-1]], rank, lane, list(plans.values())):
                plans[plan.job] = plan
    return list(plans.values())
