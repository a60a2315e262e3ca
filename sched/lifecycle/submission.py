"""New jobs, and the commands that stay with them."""

from msgspec.structs import replace

from batchyard.sched.lifecycle import arrays, dependency_rules, transitions
from batchyard.sched.lifecycle.advance import ended, job_update
from batchyard.sched.model.calls import Attach, Locate, Release, Submit, Wait
from batchyard.sched.model.events import Called, Keep
from batchyard.sched.model.job import Job, JobRef, JobState, Kind
from batchyard.sched.model.replies import Accepted, Done, Ended, JobUpdate
from batchyard.sched.policy.admission import selectors
from batchyard.sched.policy.admission.admission import admit
from batchyard.sched.state.cluster import ClusterState

ATTACH_GRACE = 120  # seconds for an srun or salloc to find its job again
FIRST_ATTACH_GRACE = 15  # it attaches at once, unless it was killed


def submit(world: ClusterState, event: Called, call: Submit) -> Accepted:
    caller = event.caller
    if (earlier := world.tokens.get(call.token)) and world.jobs[earlier].owner.uid == caller.uid:
        return Accepted(earlier)
    if call.spec.nice < 0 or call.spec.priority or call.spec.site_factor or call.spec.admin_comment:
        world.require_admin(caller)
    arrays.require_room(world, 1)
    held = call.spec.hold or call.spec.priority == 0
    spec = admit(world, call.spec, caller, held)
    waiting_for = spec.dependencies
    if waiting_for.items:
        dependency_rules.check(world, spec)
        waiting_for = dependency_rules.at_first(world, waiting_for)
    job = Job(world.new_job_id(), spec, caller, world.now, call.token, event.payload)
    job.held, job.waiting_for, job.not_before = "user" if held else "", waiting_for, spec.begin
    if spec.array:
        job.array_id, job.pending_tasks = job.id, spec.array
    if spec.kind is Kind.ATTACHED:
        world.abandoned[job.id] = world.now + FIRST_ATTACH_GRACE
    world.add(job)
    world.counts.submitted(job)
    world.effects.append(Keep(job.id, event.payload))
    world.touch(job, f"submitted by {caller.name}")
    return Accepted(job.id, "" if held else selectors.warning(world, spec))


def attach(world: ClusterState, event: Called, call: Attach) -> None:
    job = _own_job(world, event, JobRef(call.job))
    world.reply(event.ticket, job_update(world, job), last=job.finished)
    if not job.finished:
        world.abandoned.pop(job.id, None)
        world.attached.setdefault(job.id, set()).add(event.ticket)
        world.tickets[event.ticket] = job.id


def wait(world: ClusterState, event: Called, call: Wait) -> Ended | None:
    job = arrays.find_one(world, JobRef(call.job))
    world.require_visible(event.caller, job)
    if not (answer := ended(world, job)):
        world.awaited.setdefault(job.id, set()).add(event.ticket)
        world.tickets[event.ticket] = job.id
    return answer


def locate(world: ClusterState, event: Called, call: Locate) -> JobUpdate:
    job = _own_job(world, event, call.job)
    update = job_update(world, job)
    if not call.host_id:
        return update
    for name in job.nodes:
        node = world.fleet.nodes.get(name)
        if node and node.facts.host_id == call.host_id:
            return replace(update, local_node=name, local_devices=node.status.devices or node.conf.hardware.devices)
    return update


def release(world: ClusterState, event: Called, call: Release) -> Done:
    job = _own_job(world, event, JobRef(call.job))
    if job.state is JobState.PENDING:
        transitions.cancel(world, job, event.caller.uid)
    else:
        transitions.end_with(world, job, call.exit)
    return Done()


def hang_up(world: ClusterState, ticket: int, job: Job, gone: bool) -> None:
    world.awaited.get(job.id, set()).discard(ticket)
    if ticket not in world.attached.get(job.id, ()):
        return
    world.attached[job.id].remove(ticket)
    if not world.attached[job.id] and job.spec.kind is Kind.ATTACHED:
        world.abandoned[job.id] = world.now + (0 if gone else ATTACH_GRACE)
        world.revisit(job.id)


def _own_job(world: ClusterState, event: Called, ref: JobRef) -> Job:
    job = arrays.find_one(world, ref)
    world.require_owner(event.caller, job)
    return job
