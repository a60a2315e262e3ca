"""What makes the request of a job or a step wrong, whatever is free."""

from decimal import Decimal

from msgspec.msgpack import encode

from batchyard.conf.accelerators import TPU, TPU_BOUNDS
from batchyard.conf.files.problems import did_you_mean
from batchyard.conf.records import Amount
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.conf.values.integers import MAX_INTEGER
from batchyard.conf.values.labels import parse_selector
from batchyard.conf.values.sizes import DECIMALS, format_amount
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.replies import BAD_GRES, BAD_NODE, BAD_NODE_COUNT, Refused
from batchyard.sched.model.resolved_request import AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import PLACEMENT_TYPES, ResourceRequest
from batchyard.sched.model.step import StepSpec
from batchyard.sched.state.cluster import ClusterState

MAX_SELECTORS, MAX_GRES_ITEMS = 32, 64
MAX_SPEC_BYTES = 512 << 10  # bytes; it stays in memory, and is in every listing
_MOST_NAMES = 12  # to list in a message


def check_request(cluster: ClusterState, spec: JobSpec | StepSpec) -> None:
    node_table, request = cluster.node_table, spec.request
    if len(encode(spec)) > MAX_SPEC_BYTES:
        raise Refused("Message too large", f"the limit for the options of a job or step is {MAX_SPEC_BYTES >> 10} KiB")
    if len(items := (*request.gres, *request.licenses, *request.licenses_per_task)) > MAX_GRES_ITEMS:
        raise Refused(BAD_GRES, f"a job or step names at most {MAX_GRES_ITEMS} generic resources and licences")
    if not all(_is_amount(item.count) for item in items):
        raise Refused(BAD_GRES, f"an amount is from 0 to {MAX_INTEGER}, with at most {DECIMALS} decimals")
    for name in (*request.nodelist, *request.layout, *request.exclude):
        if name not in node_table.nodes:
            raise Refused(BAD_NODE, f"there is no node {name}")
    for expression in filter(None, (request.constraint, request.prefer)):
        try:
            if unknown := parse_constraint(expression).names - node_table.features:
                raise ValueError(f"no node has the feature {min(unknown)}")
        except ValueError as error:
            raise Refused("Invalid feature specification", str(error)) from None
    if request.max_nodes and request.max_nodes < request.min_nodes:
        raise Refused(BAD_NODE_COUNT, f"at least {request.min_nodes} and at most {request.max_nodes} nodes")
    try:
        _check_choice_of_nodes(request)
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None
    if request.gres and (problem := _gres_problem(cluster, request)):
        raise Refused(BAD_GRES, problem)


def _is_amount(amount: Amount) -> bool:
    if isinstance(amount, Decimal) and not (amount.is_finite() and 0 >= int(amount.as_tuple().exponent) >= -DECIMALS):
        return False
    return 0 <= amount <= MAX_INTEGER


def _check_choice_of_nodes(request: ResourceRequest) -> None:
    if len(request.select) > MAX_SELECTORS:
        raise ValueError(f"a job has at most {MAX_SELECTORS} selectors")
    for selector in request.select:
        parse_selector(selector)
    if request.placement and request.placement not in PLACEMENT_TYPES:
        raise ValueError(f"the placement is one of {', '.join(PLACEMENT_TYPES)}")
    if request.placement == "strict-pack" and max(request.min_nodes, len(set(request.layout))) > 1:
        raise ValueError("strict-pack puts all tasks on one node, but more nodes were asked for")
    if request.placement == "strict-spread" and request.ntasks_per_node > 1:
        raise ValueError("strict-spread puts one task on each node, but more were asked for")


def _gres_problem(cluster: ClusterState, request: ResourceRequest) -> str:
    known, names = cluster.node_table.gres_names, {item.name for item in request.gres if item.count}
    if unknown := [name for name in names - known if name not in cluster.config.gres_types]:
        listed = f" (this cluster has {', '.join(sorted(known)) or 'none'})" if len(known) <= _MOST_NAMES else ""
        return f"no node has a generic resource called {min(unknown)}{listed or did_you_mean(min(unknown), known)}"
    if len(rivals := sorted(names & {GPU, *SHARED_GRES})) > 1:
        return f"{' and '.join(rivals)} are ways to ask for the same GPUs: use one of them"
    plain = TPU.name not in names and not any(item.count % 1 for item in request.gres)
    for need in () if plain else ResolvedRequest(request, AllocationRules()).gres:
        amounts = [amount for amount in (need.per_job, need.per_node, need.per_socket, need.per_task) if amount]
        fractions = [amount for amount in amounts if amount % 1]
        if need.name in SHARED_GRES and fractions:
            return f"{need.name} is counted in whole numbers"
        if need.name not in cluster.node_table.device_names:
            continue
        if fractions and max(fractions) > 1:
            return f"{format_amount(max(fractions))} {need.name}: ask for whole ones, or for a part of one"
        if any(amount % need.unit for amount in amounts) or (fractions and request.ntasks_per_gpu):
            return f"the other amounts of {need.name} must be multiples of its share, {format_amount(need.unit)}"
        if need.name == TPU.name and (chips := need.per_task or need.per_node) > 1 and chips not in TPU_BOUNDS:
            return f"a process can use {', '.join(map(str, TPU_BOUNDS))} TPU chips, and not {chips}"
    return ""
