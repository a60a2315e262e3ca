"""What rules each node out, what is scarce, and who has it."""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from operator import or_

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.conf.values.gres import GPU, SHARED_GRES, format_licenses
from batchyard.conf.values.sizes import format_amount, format_memory
from batchyard.sched.allocator import failure
from batchyard.sched.allocator.failure import FitFailure, Shortage, counted, describe_failure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.explain.case import Case
from batchyard.sched.explain.words import BECAUSE, BEHIND, NODES, START, few, hosts
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.policy.sched_classes import idle_nodes
from batchyard.sched.state.node import Node
from batchyard.sched.state.slicing import finish
from batchyard.sched.state.timeline import LICENSES

_SEARCHED = 64  # nodes whose jobs are looked at
_NOUNS = {failure.MEMORY: "memory", failure.TASKS: "room for tasks"}
_GUARDED = "kept to one user"


def _noun(shortage: Shortage) -> str:
    return _NOUNS.get(shortage.what, shortage.what)


def _sift(case: Case) -> tuple[Counter[str], int]:
    """Rules nodes out by all but what other jobs hold; each counts under the first condition. The rest are left."""
    node_table, demand = case.cluster.node_table, case.sched_class.resolved
    named = node_table.bitmap_of(demand.allowed) or (
        case.sched_class.required if len(demand.required) == demand.max_nodes else -1
    )
    conditions = [("excluded", node_table.bitmap_of(demand.excluded)), ("not in its list", ~named)]
    if demand.request.select:
        conditions.append(
            ("without its labels", ~reduce(or_, map(node_table.matching_selector, demand.request.select)))
        )
    for machine, bits in node_table.node_classes.items():
        if not demand.tasks_by_node and (lack := NodeFit(demand, NodeResources("", 0, machine)).shortage):
            conditions.append(
                ("without its features" if lack.what == failure.FEATURES else f"without enough {_noun(lack)}", bits)
            )
    conditions += [
        ("outside its reservation" if case.sched_class.reservation else "unsuitable", ~case.sched_class.nodes),
        ("down or drained", ~node_table.in_service),
        ("not responding", ~node_table.usable),
        ("reserved", ~case.outlook.access.nodes),
    ]
    ruled_out, left = Counter[str](), node_table.partition_nodes[case.partition_name]
    for condition, bits in conditions:
        ruled_out[condition] += (left & bits).bit_count()
        left &= ~bits
    return ruled_out, left


def _census(case: Case, ruled_out: Counter[str]) -> Iterator[Line]:
    if not case.hides("nodes"):
        counts = ", ".join(f"{count} {condition}" for condition, count in ruled_out.items() if count)
        yield Line(NODES, f"{ruled_out.total()} in {case.where}" + f": {counts}" * bool(counts))


def census(case: Case) -> Iterator[Line]:
    ruled_out, left = _sift(case)
    ruled_out["suitable"] = left.bit_count()
    yield from _census(case, ruled_out)


def misfit(case: Case) -> Iterator[Line]:
    """Against the partition when idle."""
    cluster, sched_class = case.cluster, case.sched_class
    found = fit(
        sched_class.resolved,
        idle_nodes(cluster, cluster.node_table.partition_nodes[case.partition_name], sched_class.required),
    )
    vague = f"no set of nodes of {case.where} meets all that it asks for"
    yield Line(
        BECAUSE, describe_failure(sched_class.resolved, found, case.where) if isinstance(found, FitFailure) else vague
    )


def shortage(case: Case) -> Iterator[Line]:
    """Against what is free. If that is enough, it is the jobs before it that it waits for."""
    demand, node_table = case.sched_class.resolved, case.cluster.node_table
    (ruled_out, left), roomy, short = (
        _sift(case),
        list[NodeResources](),
        dict[str, list[tuple[Node, NodeResources, Shortage]]](),
    )
    for node in node_table.in_order(left, case.sched_class.required):
        if lack := NodeFit(demand, pool := case.outlook.resources_of(node)).shortage:
            guarded = (node.exclusive_user_jobs or demand.request.exclusive == "USER") and not pool.free.memory
            short.setdefault(_GUARDED if guarded else f"short of free {_noun(lack)}", []).append((node, pool, lack))
        else:
            roomy.append(pool)
    ruled_out.update({condition: len(nodes) for condition, nodes in short.items()})
    # Of the nodes that fall short, the allocator need see again only those that it would speak of.
    telling = [pool for nodes in short.values() for node, pool, _ in nodes if node.name in demand.required]
    telling += [max(nodes, key=lambda each: each[2].have)[1] for nodes in short.values()]
    if isinstance(found := fit(demand, roomy + telling), FitFailure):
        yield Line(BECAUSE, _shortfall(case, found, len(short)))
        scarce = found.shortage
        if scarce.what == failure.NODES and short:
            scarce = max(short.values(), key=len)[0][2]
        yield from _greed(case, scarce)
        lacking = (node for nodes in short.values() for node, _, lack in nodes if lack.what == scarce.what)
        others = (node_table.nodes[pool.name] for pool in roomy if found.nodes and found.shortage.what != failure.NODES)
        yield from few(_holders(case, scarce, [*islice(lacking, _SEARCHED), *islice(others, _SEARCHED)]))
    elif case.reason == "Priority":
        yield Line(BECAUSE, "there is room for it, but that is kept for jobs that come before it")
    else:
        yield Line(BECAUSE, "the nodes with room do not lie together as it asks, or have only just come free")
    ruled_out["with room for only a part" if isinstance(found, FitFailure) else "with room"] = len(roomy)
    yield from few(_kept_for_preemptors(case))
    if not case.hides("nodes"):
        yield from withdrawn(case, {need.name for need in demand.gres})
    yield from ahead(case)
    yield from _census(case, ruled_out)


def withdrawn(case: Case, names: set[str] | None = None) -> Iterator[Line]:
    """The devices of its nodes that are out of service: all of them, or those that serve these generic resources."""
    node_table = case.cluster.node_table
    if names and not names.isdisjoint(SHARED_GRES):
        names = names | {GPU}
    lacking = sum(bits for machine, bits in node_table.node_classes.items() if machine.healthy != machine.total)
    nodes = node_table.in_order(case.sched_class.nodes & lacking)
    faulty = ((node, each) for node in nodes for each in node.conf.hardware.devices if each.fault)
    yield from few(
        Line(BECAUSE, f"{each.name} {each.index} of {node.name} is withdrawn: {each.fault}")
        for node, each in faulty
        if names is None or each.name in names
    )


def _kept_for_preemptors(case: Case) -> Iterator[Line]:
    cluster = case.cluster
    for plan in cluster.timeline.nominations.values():
        if nodes := plan.nodes & case.sched_class.nodes:
            where = (
                "some nodes" if case.hides("nodes") else hosts(node.name for node in cluster.node_table.in_order(nodes))
            )
            yield Line(BECAUSE, f"room on {where} is kept for {case.name(cluster.jobs[plan.job])}, which preempts")


def victims(case: Case) -> Iterator[Line]:
    """For a job with a nomination."""
    cluster, nomination = case.cluster, case.job.nomination
    assert nomination
    nodes = [
        cluster.node_table.nodes[share.node] for share in nomination.placement if share.node in cluster.node_table.nodes
    ]
    yield Line(BECAUSE, "its resources are kept for it, and it starts when the jobs that have them have left")
    holders = {job: None for node in nodes[:_SEARCHED] for job in node.resources.holders}
    leaving = (job for job in map(cluster.jobs.__getitem__, holders) if job.grace_end_time or job.completing)
    yield from few(case.holder(job, "leaving") for job in leaving)


def _shortfall(case: Case, found: FitFailure, kinds: int) -> str:
    """Where no node has room, the allocator speaks only of the nearest one, and of the least part that a node takes."""
    if case.hides("nodes"):
        return "what it needs is not free"
    if not (found.nodes or found.node or found.shortage.what == failure.NODES):
        if kinds > 1:
            return f"no node of {case.where} has all that it needs free at once"
        if not found.shortage.have:
            return f"{case.where} has no {_noun(found.shortage)} free that it could use"
    return describe_failure(case.sched_class.resolved, replace(found, ruled_out={}), case.where, busy=True)


def _greed(case: Case, scarce: Shortage) -> Iterator[Line]:
    """Where it needs more than its numbers say."""
    asked, taken = case.job.spec.request, case.sched_class.resolved.request
    if taken.exclusive:
        yield Line(BECAUSE, "it shares its nodes with no other " + ("user" if taken.exclusive == "USER" else "job"))
    elif scarce.what == failure.MEMORY and taken.mem_per_node == 0:
        how = "--mem=0" if asked.mem_per_node == 0 else "it names no memory, and so"
        yield Line(BECAUSE, f"{how} asks for all that a node has")


def _holders(case: Case, scarce: Shortage, nodes: list[Node]) -> Iterator[Line]:
    """First those where it is to run, and then those that end first."""
    cluster, plan = case.cluster, case.forecast[0]
    planned = list(islice(cluster.node_table.in_order(plan.nodes), _SEARCHED)) if plan else []
    on: dict[int, set[str]] = {}
    for node in planned + nodes:
        for holder in node.resources.holders:
            on.setdefault(holder, set()).add(node.name)
    there, hidden = {node.name for node in planned}, False
    for other in sorted(on, key=lambda job: (there.isdisjoint(on[job]), cluster.timeline.end_of[job], job)):
        job = cluster.jobs[other]
        shares = [share for share in job.placement if share.node in on[other]]
        if (what := _held(scarce, shares, bool(case.sched_class.resolved.request.exclusive))) and (
            case.sees(job) or not hidden
        ):
            hidden |= not case.sees(job)
            yield case.holder(job, f"{what} on {hosts(share.node for share in shares)}")


def _held(scarce: Shortage, shares: list[NodeAllocation], anything: bool) -> str:
    if scarce.what == failure.MEMORY and (memory := sum(share.resources.memory for share in shares)):
        return f"{format_memory(memory)} of memory"
    name, amounts = scarce.what.partition(":")[0], dict[str, Amount]()
    for each in (each for share in shares for each in share.gres):
        if each.name == name or (each.gpus and name in (GPU, *SHARED_GRES)):
            amounts[each.name] = amounts.get(each.name, 0) + each.count
    if amounts or (scarce.gres and not anything):
        return ", ".join(f"{format_amount(count)} {name}" for name, count in amounts.items())
    return counted(sum(share.cpu_count for share in shares), "CPU")


def ahead(case: Case) -> Iterator[Line]:
    count, first, _ = finish(case.look_ahead())[0]
    if job := next(filter(None, (case.cluster.jobs.get(place.job_id) for place in first)), None):
        priority = f" (priority {job.priority} against {case.job.priority})" * _outranks(case, job)
        yield Line(BEHIND, case.name(job) + priority + f", and {count - 1} more" * (count > 1))


def _outranks(case: Case, other: Job) -> bool:
    """Under priority/basic the numbers only say which came first."""
    return case.sees(other) and bool(other.multifactor_priority) and other.priority > case.job.priority


def licence_shortage(case: Case) -> Iterator[Line]:
    cluster, ledger, wanted = case.cluster, case.cluster.licenses, requested_licenses(case.job.spec.request)
    withheld, free = case.outlook.access.withheld.get(LICENSES), ledger.free
    scarce = set[str]()
    for item in wanted:
        reserved = withheld.counters.get(item.name, 0) if withheld else 0
        if item.count > (left := max(0, free.get(item.name, 0) - reserved)):
            scarce.add(item.name)
            need, have, total = map(format_amount, (item.count, left, ledger.total.counters[item.name]))
            kept = f", since {format_amount(reserved)} are reserved" * bool(reserved)
            yield Line(BECAUSE, f"it needs {need} of the licence {item.name}, but {have} of {total} are free{kept}")
    jobs = (cluster.jobs[job] for job in sorted(ledger.holders, key=cluster.timeline.end_of.__getitem__))
    held = ((job, [item for item in job.licenses if item.name in scarce]) for job in jobs)
    yield from few(case.holder(job, format_licenses(items)) for job, items in held if items)
    yield from ahead(case)


def start(case: Case) -> Iterator[Line]:
    plan, rough = case.forecast
    if not plan and rough:
        yield Line(START, "not worked out for so large a job: see `squeue --start`")
    elif not plan:
        yield Line(START, "unknown, since the nodes that it needs are not to be had")
    elif case.is_far(plan.start):
        yield Line(START, "unknown, since jobs in its way have no time limit")
    else:
        where = hosts(name for name in plan.by_node if name != LICENSES)
        yield Line(
            START, "if jobs use all their time, " + ("some time after" if rough else f"on {where} at"), plan.start
        )
