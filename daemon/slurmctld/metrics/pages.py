"""The text of each metrics endpoint. A page is made in many short steps, so a scrape holds up nothing else."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from batchyard.daemon.slurmctld.metrics.exposition import Gauge, GaugeGroup, render
from batchyard.daemon.slurmctld.metrics.job_gauges import JOB_GAUGES, JOB_SIZE_GAUGES, count_jobs
from batchyard.daemon.slurmctld.metrics.node_gauges import (
    NODE_GAUGES,
    NODE_STATE_GAUGES,
    PARTITION_GAUGES,
    NodeTotals,
    all_nodes,
    node_amounts,
)
from batchyard.daemon.slurmctld.metrics.scheduler_gauges import SCHEDULER_GAUGES
from batchyard.sched.core import Core
from batchyard.sched.model.job import Job
from batchyard.sched.model.statistics import Statistics
from batchyard.sched.state.slicing import Work

_PARTITION_COUNT: Gauge[int] = Gauge("slurm_partitions", "Partitions", int)


def jobs_page(core: Core) -> Work[bytes]:
    totals = yield from count_jobs(core.cluster, lambda _: ("all",))
    return (yield from render(GaugeGroup(JOB_GAUGES).add(totals["all"])))


def users_and_accounts_page(core: Core) -> Work[bytes]:
    groups = {
        "user": GaugeGroup(JOB_GAUGES, scope="user", label="username"),
        "account": GaugeGroup(JOB_GAUGES, scope="account", label="account"),
    }
    totals_by_owner = yield from count_jobs(core.cluster, _user_and_account_of)
    for (scope, name), totals in totals_by_owner.items():
        groups[scope].add(totals, name)
        yield
    return (yield from render(*groups.values()))


def _user_and_account_of(job: Job) -> list[tuple[str, str]]:
    owners = [("user", job.owner.name or str(job.owner.uid))]
    if job.spec.account:
        owners.append(("account", job.spec.account))
    return owners


def nodes_page(core: Core) -> Work[bytes]:
    per_node = GaugeGroup(NODE_GAUGES, label="node")
    totals = NodeTotals()
    for node in all_nodes(core):
        amounts = node_amounts(node)
        per_node.add(amounts, node.conf.name)
        totals.add(node, amounts)
        yield
    return (yield from render(GaugeGroup(NODE_STATE_GAUGES).add(totals), per_node))


def partitions_page(core: Core) -> Work[bytes]:
    node_totals: dict[str, NodeTotals] = defaultdict(NodeTotals)
    for node in all_nodes(core):
        amounts = node_amounts(node)
        for name in node.partitions:
            node_totals[name].add(node, amounts)
        yield
    job_totals = yield from count_jobs(core.cluster, _partitions_of)
    job_group = GaugeGroup(JOB_GAUGES + JOB_SIZE_GAUGES, scope="partition", label="partition")
    node_group = GaugeGroup(NODE_STATE_GAUGES + PARTITION_GAUGES, scope="partition", label="partition")
    names = list(core.cluster.node_table.partitions)
    for name in names:
        job_group.add(job_totals[name], name)
        node_group.add(node_totals[name], name)
        yield
    return (yield from render(GaugeGroup([_PARTITION_COUNT]).add(len(names)), job_group, node_group))


def _partitions_of(job: Job) -> Sequence[str]:
    """A job that has not started counts in each partition that it asks for."""
    return [job.partition] if job.partition else job.spec.partitions


def scheduler_page(gather_statistics: Callable[[], Work[Statistics]]) -> Work[bytes]:
    statistics = yield from gather_statistics()
    return (yield from render(GaugeGroup(SCHEDULER_GAUGES).add(statistics)))
