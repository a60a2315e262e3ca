"""A wait for nodes to be launched or powered up."""

from collections.abc import Iterator

from batchyard.conf.values.times import format_duration
from batchyard.sched.explain.case import Case
from batchyard.sched.explain.words import BECAUSE, NEVER, START, few, hosts
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.node import PowerState
from batchyard.sched.state.autoscaler import LEASE_MARGIN

_COMING = "coming"


def progress(case: Case) -> Iterator[Line]:
    """What the autoscaler is doing about it, if it could do anything."""
    cluster, node_table = case.cluster, case.cluster.node_table
    if not (nodes := case.sched_class.nodes & node_table.autoscaled) or case.hides("nodes"):
        return
    if starting := [
        node.name
        for node in node_table.in_order(nodes & ~node_table.idle_powered_off)
        if node.power is PowerState.STARTING
    ]:
        yield Line(_COMING, f"{hosts(starting)}, launched and not yet registered")
    for kind in (name for name, members in node_table.of_type.items() if members & nodes):
        if (setback := cluster.autoscaler.backoff_of(kind)).until > cluster.now:
            yield Line(_COMING, f"no {kind}, whose launch failed ({setback.cause}), before", setback.until)
    if not starting and (cluster.node_table.launch_headroom <= 0 or not nodes & node_table.idle_powered_off):
        yield Line(
            _COMING, f"no more, by {'MaxNodes' if cluster.node_table.launch_headroom > 0 else 'MaxElasticNodes'}"
        )


def awaited(case: Case) -> Iterator[Line]:
    yield Line(BECAUSE, "it needs nodes that are not up, and are launched on demand")
    yield from progress(case)
    yield Line(START, "when enough of those have registered")


def short_lived(case: Case) -> Iterator[Line]:
    cluster, nodes, limit = case.cluster, case.sched_class.nodes, case.job.time_limit
    wanted = f"may run for {format_duration(limit)}" if limit else "has no time limit"
    yield Line(BECAUSE, f"it {wanted}, and the nodes that could take it would be gone before its end")
    if not case.hides("nodes"):
        kinds = (kind for kind in cluster.config.node_types if cluster.node_table.of_type[kind.name] & nodes)
        lives = (
            (kind.name, kind.launch_template.lifetime - LEASE_MARGIN) for kind in kinds if kind.launch_template.lifetime
        )
        yield from few(Line(BECAUSE, f"{name} takes jobs of up to {format_duration(most)}") for name, most in lives)
    yield NEVER


def powering_up(case: Case) -> Iterator[Line]:
    nodes = case.cluster.node_table.nodes
    yield Line(
        BECAUSE, f"it waits for {hosts(n for n in case.job.nodes if nodes[n].power is not PowerState.ON)} to power up"
    )
