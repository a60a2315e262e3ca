"""The answer to sshare."""

from collections import defaultdict

from batchyard.sched.model.fairshare import AssocShares, ShareList
from batchyard.sched.model.job import Identity
from batchyard.sched.model.tres import Tres
from batchyard.sched.policy.fairshare import tree, tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.timeline import FOREVER


def shares(cluster: ClusterState, caller: Identity) -> Work[ShareList]:
    to_run = yield from _to_run(cluster)
    root, standings = tree.grow(cluster), []
    hidden, branches = cluster.auth.hides("usage", caller), list(root.walk())
    own = {branch.association.account for branch, _ in branches if branch.association.user == caller.name}
    for branch, depth in branches:
        yield
        each, meter = branch.association, cluster.usage.meters.get(branch.name)
        if hidden and not (each.user == caller.name if each.user else each.account in own):
            continue
        parent = cluster.assoc_mgr.associations.get(each.parent)
        standings.append(
            AssocShares(
                each.id,
                each.account,
                each.user,
                each.partition,
                parent.account if parent else "root" * bool(depth),
                depth,
                each.shares,
                branch.norm_shares,
                branch.usage,
                branch.usage / (root.usage or 1),
                branch.effective_usage,
                branch.factor,
                branch.level,
                meter.read_all(cluster.now) if meter else {},
                {name: float(minutes) for name, minutes in each.limits.get("GrpTRESMins", {}).items()},
                dict(to_run[branch.name]),
            )
        )
    return ShareList(standings, list(tres.totals(cluster)), tree.is_classic(cluster.settings.priority_flags))


def _to_run(cluster: ClusterState) -> Work[dict[str, Tres]]:
    totals: dict[str, Tres] = defaultdict(lambda: defaultdict(float))
    for job_id in list(cluster.usage.running):
        yield
        if not (charge := cluster.usage.running.get(job_id)):
            continue
        job = cluster.jobs[job_id]
        left = max(0, (job.time_limit_end or job.start_time + FOREVER) - cluster.now)
        for meter in charge.meters:
            for name, rate in charge.rates.items():
                totals[meter.name][name] += rate * left
    return totals
