"""The multifactor priority of a job, as in Slurm's priority/multifactor:

    priority = site factor - nice
             + PriorityWeightAge * age + PriorityWeightFairshare * fair share         (these change with time)
             + PriorityWeightAssoc * association + PriorityWeightQOS * QOS            (by the job's owner)
             + PriorityWeightPartition * partition + PriorityWeightJobSize * size     (by its request in a partition)
             + the sum of each PriorityWeightTRES * that TRES

Each factor runs from 0 to 1, unless PriorityFlags turn its normalization off. A job has a priority in each of its
partitions. Its record holds the highest, and in each other partition it is queued lower by its deficit there.

Age and fair share are those of the last periodic calculation, also for a job that was submitted since, so that all
priorities compare. Nothing here changes a job: lifecycle/priority_updates.py does that.
"""

from copy import copy

from batchyard.conf.records import PartitionConf, Settings
from batchyard.sched.model.fairshare import MAX_PRIORITY, PriorityFactors
from batchyard.sched.model.job import Job, JobSpec, JobState
from batchyard.sched.model.tres import Tres
from batchyard.sched.policy.fairshare import fairshare_factor
from batchyard.sched.policy.partitions import sched_class_in, time_limit
from batchyard.sched.policy.tres import min_tres, total_tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.priority import FactorCache, OwnerFactors, RequestFactors
from batchyard.sched.state.timeline import FOREVER

Deficits = dict[str, int]  # by partition, how far a job's priority there is below its highest

_TIE_BREAKER_RANGE = 2**40  # more than any job id
_MAX_CACHED_REQUESTS = 50_000


def is_prioritized(cluster: ClusterState, job: Job) -> bool:
    """Whether the job's priority is still being calculated."""
    return job.state is JobState.PENDING or (cluster.priorities.calculate_running and job.active)


def unweighted_priority(cluster: ClusterState, spec: JobSpec) -> int:
    """Return `Job.multifactor_priority` where no factor has a weight. There, 0 stands for priority/basic."""
    if cluster.priorities.basic:
        return 0
    return (spec.site_factor - spec.nice) or 1


def priority_by_partition(cluster: ClusterState, job: Job) -> dict[str, int]:
    """Apply the formula in each of the job's partitions."""
    spec = job.spec
    settings = cluster.settings
    common = spec.site_factor - spec.nice + _owner_factors(cluster, spec).weighted_sum
    if cluster.priorities.time_dependent:
        common += fairshare_factor(cluster, job) * settings.weight_fairshare
        common += _age_factor(cluster, job) * settings.weight_age
    by_partition = {}
    for partition in partitions_of(cluster, job):
        priority = common + _request_factors(cluster, spec, partition).weighted_sum
        by_partition[partition.name] = min(MAX_PRIORITY, int(priority + 1e-6))  # a rounding error must not cost a point
    return by_partition


def highest_priority(cluster: ClusterState, job: Job, by_partition: dict[str, int]) -> int:
    """Return the job's new `multifactor_priority`, which is never 0. Under INCR_ONLY it never falls."""
    highest = max(by_partition.values(), default=1)
    old = job.multifactor_priority
    if cluster.priorities.increase_only and old and highest <= old:
        return old
    return highest or 1


def deficits(job: Job, by_partition: dict[str, int]) -> Deficits:
    """A priority that an administrator has set holds in all the job's partitions."""
    if len(by_partition) < 2 or job.spec.priority:
        return {}
    highest = max(by_partition.values())
    return {name: highest - priority for name, priority in by_partition.items()}


def queue_priority(job: Job, deficit: int) -> int:
    """Return one number that orders jobs by their priority in a partition, and then by their tie breakers."""
    priority, tie_breaker = job.priority_key
    return (priority - deficit) * _TIE_BREAKER_RANGE + tie_breaker


def preview_queue_priority(cluster: ClusterState, job: Job, partition: PartitionConf) -> int:
    """Return the `queue_priority` that the job would have in the partition if its priority were updated now."""
    updated, job_deficits = _preview(cluster, job)
    return queue_priority(updated, job_deficits.get(partition.name, 0))


def priority_factors(cluster: ClusterState, job: Job, partition: PartitionConf) -> PriorityFactors:
    """Return the job's line in sprio."""
    if job.spec.priority or not cluster.priorities.weighted:
        return PriorityFactors(job.id, partition.name, job.priority)
    updated, job_deficits = _preview(cluster, job)
    priority, _ = updated.priority_key
    owner = _owner_factors(cluster, job.spec)
    request = _request_factors(cluster, job.spec, partition)
    time_dependent = cluster.priorities.time_dependent
    return PriorityFactors(
        job.id,
        partition.name,
        priority=max(1, priority - job_deficits.get(partition.name, 0)),
        age=_age_factor(cluster, job) if time_dependent else 0,
        association=owner.association,
        fairshare=fairshare_factor(cluster, job) if time_dependent else 0,
        size=request.size,
        partition_factor=request.partition,
        qos=owner.qos,
        tres=request.tres,
    )


def _preview(cluster: ClusterState, job: Job) -> tuple[Job, Deficits]:
    """Return a copy of the job with its priority updated, and its deficits."""
    updated = copy(job)
    if not cluster.priorities.weighted:
        updated.multifactor_priority = unweighted_priority(cluster, job.spec)
        return updated, {}
    by_partition = priority_by_partition(cluster, job)
    updated.multifactor_priority = highest_priority(cluster, job, by_partition)
    return updated, deficits(job, by_partition)


def partitions_of(cluster: ClusterState, job: Job) -> list[PartitionConf]:
    """Return the partition that the job runs in, or else those that it waits in."""
    known = cluster.node_table.partitions
    names = [job.partition] if job.partition else job.spec.partitions
    return [known[name] for name in names if name in known]


# The factors


def new_factor_cache(cluster: ClusterState) -> FactorCache:
    assoc_mgr = cluster.assoc_mgr
    return FactorCache(
        max_association_priority=max((each.priority or 0 for each in assoc_mgr.associations.values()), default=0),
        max_qos_priority=max((qos.priority for qos in assoc_mgr.qos.values()), default=0),
        max_partition_factor=max((each.job_factor for each in cluster.node_table.partitions.values()), default=0),
        cluster_tres=total_tres(cluster),
    )


def _age_factor(cluster: ClusterState, job: Job) -> float:
    """The time for which the job has accrued age, as a part of PriorityMaxAge."""
    priorities = cluster.priorities
    if priorities.accrue_always:
        since = job.submit_time
    else:
        since = job.eligible_time if job.accrue_time is None else job.accrue_time
    if not since:
        return 0
    age = max(0, priorities.calc_time - since)
    return min(1, age / (cluster.settings.priority_max_age or 1e-9))


def _owner_factors(cluster: ClusterState, spec: JobSpec) -> OwnerFactors:
    cache = cluster.priorities.factors
    factors = cache.by_owner.get((spec.association, spec.qos))
    if factors:
        return factors
    settings = cluster.settings
    lineage = cluster.assoc_mgr.lineage(spec.association)
    association_priority = next((each.priority for each in lineage if each.priority is not None), 0)
    association_factor = _normalize(settings, "assoc", association_priority, cache.max_association_priority)
    qos = cluster.assoc_mgr.qos.get(spec.qos)
    qos_factor = _normalize(settings, "qos", qos.priority if qos else 0, cache.max_qos_priority)
    weighted_sum = association_factor * settings.weight_association + qos_factor * settings.weight_qos
    factors = cache.by_owner[spec.association, spec.qos] = OwnerFactors(weighted_sum, association_factor, qos_factor)
    return factors


def _request_factors(cluster: ClusterState, spec: JobSpec, partition: PartitionConf) -> RequestFactors:
    by_request = cluster.priorities.factors.by_request
    key = partition.name, spec.request, spec.time_limit, spec.qos
    factors = by_request.get(key)
    if not factors:
        if len(by_request) > _MAX_CACHED_REQUESTS:
            by_request.clear()
        factors = by_request[key] = _calculate_request_factors(cluster, spec, partition)
    return factors


def _calculate_request_factors(cluster: ClusterState, spec: JobSpec, partition: PartitionConf) -> RequestFactors:
    settings = cluster.settings
    cache = cluster.priorities.factors
    if partition.name not in cache.partition_tres:
        cache.partition_tres[partition.name] = total_tres(cluster, partition)
    totals = cache.partition_tres[partition.name]
    requested = min_tres(cluster, sched_class_in(cluster, spec, partition))

    tres_factors = {
        name: _normalize(settings, "tres", requested.get(name, 0), totals.get(name, 0))
        for name, _ in settings.weight_tres
    }
    partition_factor = _normalize(settings, "part", partition.job_factor, cache.max_partition_factor)
    size_factor = _size_factor(cluster, requested, time_limit(spec, partition) or FOREVER)
    weighted_sum = partition_factor * settings.weight_partition + size_factor * settings.weight_size
    weighted_sum += sum(tres_factors[name] * weight for name, weight in settings.weight_tres)
    return RequestFactors(weighted_sum, partition_factor, size_factor, tres_factors)


def _size_factor(cluster: ClusterState, requested: Tres, seconds: int) -> float:
    """The job's part of the cluster's nodes and CPUs; under SMALL_RELATIVE_TO_TIME, for each minute that it runs."""
    totals = cluster.priorities.factors.cluster_tres
    node_fraction = requested["node"] / (totals["node"] or 1)
    cpu_fraction = requested["cpu"] / (totals["cpu"] or 1)
    if "small_relative_to_time" in cluster.settings.priority_flags:
        size = min(1, max(node_fraction, cpu_fraction) / (seconds / 60))
    else:
        size = min(1, (node_fraction + cpu_fraction) / 2)
    return 1 - size if cluster.settings.priority_favor_small else size


def _normalize(settings: Settings, factor: str, value: float, maximum: float) -> float:
    """Scale a value to the range from 0 to 1, unless NO_NORMAL_ALL or this factor's own flag is set."""
    if "no_normal_all" in settings.priority_flags or f"no_normal_{factor}" in settings.priority_flags:
        return value
    return value / maximum if maximum else 0
