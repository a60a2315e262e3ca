"""The usage that `scontrol show assoc_mgr` sets against each limit.

The controller keeps sums only for the groups of jobs that some limit binds. So this counts all the jobs afresh, in the
same way.
"""

from collections import defaultdict

from batchyard.sched.lifecycle.limit_enforcement import job_usage
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.fairshare import LimitUsage, LimitUsageList, ListLimitUsage, QosUsage
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.model.tres import JOB_COUNT
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import NO_USAGE, GroupUsage
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.usage import UsageCounter, counter_name


class _GroupTotals(GroupUsage):
    def __init__(self) -> None:
        super().__init__()
        self.accruing = 0

    def as_record(self, now: float, counter: UsageCounter | None = None) -> LimitUsage:
        return LimitUsage(
            running=round(self.in_use(JOB_COUNT)),
            accruing=self.accruing,
            submitted=self.submitted,
            in_use={name: self.in_use(name) for name in self.tres},
            seconds_to_run={name: self.time_to_run(name, now) for name in self.tres},
            seconds_used={name: counter.read_for_limit(name, now) for name in counter.read_all(now)} if counter else {},
        )


class _QosTotals:
    def __init__(self) -> None:
        self.total = _GroupTotals()
        self.by_account: dict[str, _GroupTotals] = defaultdict(_GroupTotals)
        self.by_uid: dict[int, _GroupTotals] = defaultdict(_GroupTotals)


def list_limit_usage(cluster: ClusterState, event: RpcReceived, _: ListLimitUsage) -> Work[LimitUsageList]:
    by_association: dict[int, _GroupTotals] = defaultdict(_GroupTotals)
    by_qos: dict[str, _QosTotals] = defaultdict(_QosTotals)
    for job_id in list(cluster.jobs):
        yield
        job = cluster.jobs.get(job_id)
        if not job or job.finished:
            continue
        groups = [by_association[each.id] for each in cluster.assoc_mgr.lineage(job.spec.association)]
        for name in _qos_names(cluster, job):
            groups += [by_qos[name].total, by_qos[name].by_uid[job.owner.uid]]
            if job.spec.account:
                groups.append(by_qos[name].by_account[job.spec.account])
        _count_job(cluster, job, groups)

    associations = {}
    for association in list(cluster.assoc_mgr.associations.values()):
        yield
        if cluster.auth.can_see_usage(event.caller, association):
            counter = cluster.usage.counters.get(counter_name(association))
            associations[association.id] = by_association[association.id].as_record(cluster.now, counter)
    qos = {name: _qos_usage(cluster, event.caller, name, by_qos[name]) for name in cluster.assoc_mgr.qos}
    return LimitUsageList(associations, qos)


def _qos_names(cluster: ClusterState, job: Job) -> set[str]:
    """Return the job's QOS and its partition's. A pending job counts in all its partitions."""
    names = set()
    for partition_name in [job.partition] if job.partition else job.spec.partitions:
        partition = cluster.node_table.partitions.get(partition_name)
        names |= {qos.name for qos in cluster.assoc_mgr.qos_by_precedence(job.spec.qos, partition)}
    return names


def _count_job(cluster: ClusterState, job: Job, groups: list[_GroupTotals]) -> None:
    qos = cluster.assoc_mgr.qos.get(job.spec.qos)
    usage = job_usage(cluster, job, frozenset(), qos.usage_factor if qos else 1, NO_USAGE)
    is_accruing = job.state is JobState.PENDING and job.eligible_time and not job.held and job.accrue_time != 0
    for group in groups:
        group.add(usage)
        if is_accruing:
            group.accruing += job.task_count


def _qos_usage(cluster: ClusterState, caller: Identity, name: str, totals: _QosTotals) -> QosUsage:
    """Under PrivateData=usage, the caller sees only their own part, and that of their accounts."""
    assoc_mgr = cluster.assoc_mgr
    now = cluster.now
    is_private = cluster.auth.hides("usage", caller)
    by_uid = {uid: group.as_record(now) for uid, group in totals.by_uid.items() if uid == caller.uid or not is_private}
    by_account = {}
    for account, group in totals.by_account.items():
        association = assoc_mgr.database.find(assoc_mgr.cluster_name, account)
        if not is_private or (association and cluster.auth.can_see_usage(caller, association)):
            by_account[account] = group.as_record(now)
    counter = cluster.usage.counters.get(counter_name(assoc_mgr.qos[name]))
    return QosUsage(totals.total.as_record(now, counter), by_account, by_uid)
