"""The RPCs of sshare and sprio."""

from collections import defaultdict

from batchyard.sched.model.accounts import ROOT
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.fairshare import AssocShares, ListPriorityFactors, ListShares, PriorityFactorList, ShareList
from batchyard.sched.model.tres import Tres
from batchyard.sched.policy import fairshare, priority
from batchyard.sched.policy.fairshare import FairshareNode
from batchyard.sched.policy.tres import total_tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.timeline import FOREVER


def list_shares(cluster: ClusterState, event: RpcReceived, _: ListShares) -> Work[ShareList]:
    caller = event.caller
    time_to_run = yield from _time_to_run_by_counter(cluster)
    root = fairshare.calculate_tree(cluster)
    nodes = list(root.walk())
    own_accounts = {node.association.account for node in nodes if node.association.user == caller.name}
    rows = []
    for node in nodes:
        yield
        association = node.association
        is_own_account = not association.user and association.account in own_accounts  # also without an association
        if is_own_account or cluster.auth.can_see_usage(caller, association):
            rows.append(_assoc_shares(cluster, node, root, time_to_run[node.counter]))
    return ShareList(rows, list(total_tres(cluster)), fairshare.is_classic(cluster.settings))


def _assoc_shares(cluster: ClusterState, node: FairshareNode, root: FairshareNode, time_to_run: Tres) -> AssocShares:
    association = node.association
    counter = cluster.usage.counters.get(node.counter)
    if parent := cluster.assoc_mgr.associations.get(association.parent):
        parent_name = parent.account
    else:
        parent_name = "" if node is root else ROOT
    return AssocShares(
        id=association.id,
        account=association.account,
        user=association.user,
        partition=association.partition,
        parent=parent_name,
        depth=node.depth,
        shares=association.shares,
        norm_shares=node.norm_shares,
        usage=node.usage,
        norm_usage=node.usage / (root.usage or 1),
        effective_usage=node.effective_usage,
        factor=node.factor,
        level=node.level,
        seconds=counter.read_all(cluster.now) if counter else {},
        minutes_allowed={name: float(minutes) for name, minutes in association.limits.get("GrpTRESMins", {}).items()},
        seconds_to_run=dict(time_to_run),
    )


def _time_to_run_by_counter(cluster: ClusterState) -> Work[dict[str, Tres]]:
    """Add up the TRES-seconds that the running jobs will use if they reach their time limits."""
    totals: dict[str, Tres] = defaultdict(lambda: defaultdict(float))
    for job_id in list(cluster.usage.charges):
        yield
        charge = cluster.usage.charges.get(job_id)
        if not charge:  # the job has ended meanwhile
            continue
        job = cluster.jobs[job_id]
        seconds_left = max(0, (job.time_limit_end or job.start_time + FOREVER) - cluster.now)
        for counter in charge.counters:
            for name, rate in charge.rates.items():
                totals[counter.name][name] += rate * seconds_left
    return totals


def list_priority_factors(cluster: ClusterState, event: RpcReceived, rpc: ListPriorityFactors) -> PriorityFactorList:
    """Give a line for each eligible job in each of its partitions."""
    is_private = cluster.auth.hides("jobs", event.caller)
    rows = []
    for job_id in rpc.jobs:
        job = cluster.jobs.get(job_id)
        if not job or not priority.is_prioritized(cluster, job) or job.held or not job.eligible_time:
            continue
        if is_private and job.owner.uid != event.caller.uid:
            continue
        for partition in priority.partitions_of(cluster, job):
            rows.append(priority.priority_factors(cluster, job, partition))
    return PriorityFactorList(rows)
