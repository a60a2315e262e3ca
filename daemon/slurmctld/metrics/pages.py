"""The text of each metrics endpoint."""

from collections import defaultdict
from collections.abc import Callable

from batchyard.daemon.slurmctld.metrics import jobs, nodes, scheduler
from batchyard.daemon.slurmctld.metrics.gauges import Gauge, Section, render
from batchyard.sched.core import Core
from batchyard.sched.model.job import Job
from batchyard.sched.model.statistics import Statistics
from batchyard.sched.state.slicing import Work

_PARTITIONS: Gauge[int] = Gauge("slurm_partitions", "Partitions", int)


def of_jobs(core: Core) -> Work[bytes]:
    groups = yield from jobs.count_jobs(core.cluster, lambda _: ("",))
    return (yield from render(Section(jobs.GAUGES).add(groups[""])))


def _owners_of(job: Job) -> list[tuple[str, str]]:
    user = "user", job.owner.name or str(job.owner.uid)
    return [user, ("account", job.spec.account)] if job.spec.account else [user]


def of_owners(core: Core) -> Work[bytes]:
    sections = {"user": Section(jobs.GAUGES, "user", "username"), "account": Section(jobs.GAUGES, "account", "account")}
    for (kind, name), group in (yield from jobs.count_jobs(core.cluster, _owners_of)).items():
        sections[kind].add(group, name)
        yield
    return (yield from render(*sections.values()))


def of_nodes(core: Core) -> Work[bytes]:
    each, everyone = Section(nodes.NODE_GAUGES, label="node"), nodes.Nodes()
    for node in nodes.each_node(core):
        each.add(amounts := nodes.amounts(node), node.conf.name)
        everyone.add(node, amounts)
        yield
    return (yield from render(Section(nodes.STATE_GAUGES).add(everyone), each))


def of_partitions(core: Core) -> Work[bytes]:
    members: dict[str, nodes.Nodes] = defaultdict(nodes.Nodes)
    for node in nodes.each_node(core):
        amounts = nodes.amounts(node)
        for name in node.partitions:
            members[name].add(node, amounts)
        yield
    groups = yield from jobs.count_jobs(
        core.cluster, lambda job: [job.partition] if job.partition else job.spec.partitions
    )
    for_jobs = Section(jobs.GAUGES + jobs.SIZE_GAUGES, "partition", "partition")
    for_nodes = Section(nodes.STATE_GAUGES + nodes.PARTITION_GAUGES, "partition", "partition")
    for name in (names := list(core.cluster.node_table.partitions)):
        for_jobs.add(groups[name], name)
        for_nodes.add(members[name], name)
        yield
    return (yield from render(Section([_PARTITIONS]).add(len(names)), for_jobs, for_nodes))


def of_scheduler(gather: Callable[[], Work[Statistics]]) -> Work[bytes]:
    figures = yield from gather()
    return (yield from render(Section(scheduler.GAUGES).add(figures)))
