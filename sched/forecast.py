"""When a job could start, if the running jobs use all their time. Other pending jobs are not counted."""

from collections.abc import Iterator

from batchyard.sched.allocator.machine import Pool
from batchyard.sched.jobs.admission import admit
from batchyard.sched.jobs.arrays import find_one
from batchyard.sched.jobs.shapes import place, shape_of
from batchyard.sched.model.calls import Estimate
from batchyard.sched.model.events import Called
from batchyard.sched.model.job import JobSpec, State
from batchyard.sched.model.replies import NOT_AVAILABLE, Forecast, Refused
from batchyard.sched.queue import Attempt
from batchyard.sched.world import World

_YEAR = 365 * 86400  # stands for the end of a job that has no time limit


def estimate(world: World, event: Called, call: Estimate) -> Forecast:
    if call.job:
        job = find_one(world, call.job)
        world.require_visible(event.caller, job)
        if job.state is not State.PENDING:
            raise Refused("Job is no longer pending execution")
        job_id, spec, earliest = job.id, job.spec, job.not_before
    else:
        spec = admit(world, call.spec, event.caller, held=False)
        job_id, earliest = world.last_job_id + 1, spec.begin
    known = (name for name in spec.partitions if name in world.fleet.partitions)
    forecasts = [each for name in known if (each := _forecast(world, job_id, spec, name, max(earliest, world.now)))]
    if not forecasts:
        raise Refused(NOT_AVAILABLE, "the nodes that it needs are down or drained, or lack its labels")
    return min(forecasts, key=lambda forecast: forecast.start_time)


def _forecast(world: World, job_id: int, spec: JobSpec, partition: str, time: float) -> Forecast | None:
    shape = shape_of(world, partition, spec.request)
    nodes = world.fleet.in_order(shape.nodes & world.fleet.usable, shape.required)
    pools = {node.name: node.pool.copy() for node in nodes}
    holders = {world.jobs[holder].id for pool in pools.values() for holder in pool.holders}
    jobs = [world.jobs[holder] for holder in holders]
    ends = sorted(((job.end_time or job.limit_time or job.start_time + _YEAR, job.id) for job in jobs), reverse=True)
    batch = max(1, len(ends) // 16)  # bounds the number of fits on a large cluster

    def offered(attempt: Attempt) -> Iterator[Pool]:
        return (pool for pool in pools.values() if attempt.nodes >> pool.index & 1)

    while not (placement := place(shape, offered)):
        if not ends:
            return None
        for _ in range(min(batch, len(ends))):
            end, holder = ends.pop()
            time = max(time, end)
            for name in pools.keys() & world.jobs[holder].nodes:
                pools[name].release(holder)
    cpus = sum(share.cpu_count for share in placement)
    return Forecast(job_id, time, cpus, tuple(share.node for share in placement), partition)
