"""The allocator's entry point: chooses nodes for a request, and divides its tasks and GRES among them.

Method:
1. The nodes are read in the caller's order of preference. Each that can take the request's minimum for one node is a
   candidate, with a capacity: the most tasks and GRES that it could take.
2. Reading stops as soon as the candidates could supply the request together. If that took more nodes than the request
   aims for, a few more are read, and the fewest that suffice are chosen. --contiguous has a search of its own.
3. The tasks, and then each divisible GRES, are dealt out among the chosen nodes within their capacities.

Invariants: nothing is changed, and a placement uses only what is free. A job that fits on the first node costs a look
at one node, however large the cluster is.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from operator import add, sub

from msgspec import Struct
from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.sched.allocator.distribution import distribute
from batchyard.sched.allocator.failure import FEATURE_COUNT, NODES, TASKS, FitFailure, Shortage, gres_shortage
from batchyard.sched.allocator.node_fit import NodeCapacity, NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import Placement

_LOOKAHEAD = 32  # more nodes to look at for a tighter fit, once the request could be met by spreading it

OnFull = Callable[[NodeResources], object]  # is told of each node that cannot take any part of the request


class _Candidate(Struct):
    node: NodeResources
    node_fit: NodeFit
    capacity: NodeCapacity

    @property
    def max_tasks(self) -> int:
        tasks, *_gres = self.capacity
        return int(tasks)


def fit(
    resolved: ResolvedRequest, nodes: Iterable[NodeResources], on_full: OnFull | None = None
) -> Placement | FitFailure:
    """`nodes` come in order of preference, with those that the request names first."""
    shortages: dict[str, Shortage] = {}  # of the nodes that were read and are no candidates

    def read_candidates() -> Iterator[_Candidate]:
        last: _Candidate | None = None
        for node in nodes:
            if not resolved.allows_node(node.name):
                continue
            if last and (copied := last.node_fit.copy_to(node)):
                yield _Candidate(node, copied, last.capacity)
                continue
            node_fit = NodeFit(resolved, node)
            if node_fit.shortage:
                shortages[node.name] = node_fit.shortage
                if on_full:
                    on_full(node)
            else:
                last = _Candidate(node, node_fit, node_fit.capacity())
                yield last

    choose = _choose_contiguous_nodes if resolved.request.contiguous else _choose_nodes
    chosen = choose(resolved, read_candidates())
    result = chosen if isinstance(chosen, FitFailure) else _divide_request(resolved, chosen)
    return _with_node_shortages(resolved, result, shortages) if isinstance(result, FitFailure) else result


def _with_node_shortages(resolved: ResolvedRequest, failure: FitFailure, shortages: dict[str, Shortage]) -> FitFailure:
    """Too few nodes is best explained by what the other nodes lacked."""
    ruled_out = Counter(shortage.what for shortage in shortages.values())
    if failure.shortage.what == NODES and shortages:
        for name, shortage in shortages.items():
            if name in resolved.required:
                return FitFailure(shortage, node=name, ruled_out=ruled_out)
        if not failure.nodes:
            nearest = max(shortages.values(), key=lambda each: float(each.have) / float(each.need or 1))
            return FitFailure(nearest, ruled_out=ruled_out)
    return FitFailure(failure.shortage, failure.nodes, ruled_out=ruled_out)


# Choosing the nodes.


def _choose_nodes(resolved: ResolvedRequest, candidates: Iterator[_Candidate]) -> list[_Candidate] | FitFailure:
    if resolved.feature_counts or resolved.request.placement == "pack":
        return _choose_fewest(resolved, list(candidates))
    seen: list[_Candidate] = []
    missing = list(resolved.totals)
    for candidate in candidates:
        seen.append(candidate)
        missing = list(map(sub, missing, candidate.capacity))
        if len(seen) >= resolved.target_nodes and max(missing) <= 0:
            if len(seen) == resolved.target_nodes and not (resolved.required or resolved.request.node_counts):
                return seen
            break
    if len(seen) > resolved.target_nodes:
        seen += islice(candidates, _LOOKAHEAD)
    chosen = _choose_fewest(resolved, seen)
    if isinstance(chosen, FitFailure) and (unseen := list(candidates)):
        return _choose_fewest(resolved, seen + unseen)
    return chosen


def _choose_fewest(resolved: ResolvedRequest, candidates: list[_Candidate]) -> list[_Candidate] | FitFailure:
    """For each node count in turn, tries the preferred candidates and then the largest, after the required ones."""
    with_features = _nodes_for_feature_counts(resolved, candidates)
    if isinstance(with_features, FitFailure):
        return with_features
    required_names = resolved.required | with_features
    required = [each for each in candidates if each.node.name in required_names]
    possible = min(len(required), resolved.max_nodes)
    if len(required_names) > possible:
        return FitFailure(Shortage(NODES, len(required_names), possible), possible)

    preferred_first = [each for each in candidates if each.node.name not in required_names]
    largest_first = preferred_first
    if len(candidates) > resolved.target_nodes:
        largest_first = sorted(preferred_first, key=lambda each: _coverage(resolved, each.capacity), reverse=True)

    # No set of nodes can suffice with fewer than the largest ones need. The last count is tried for its failure.
    node_counts = _node_counts_to_try(resolved, len(candidates))
    needed = _count_until_sufficient(resolved, required + largest_first)
    lower_bound = max(len(required), min(needed, max(node_counts, default=0)))
    failure = FitFailure(Shortage(NODES, resolved.min_nodes, len(candidates)), len(candidates))
    for count in node_counts:
        if count < lower_bound:
            continue
        for others in (preferred_first, largest_first):
            chosen = (required + others)[:count]
            shortfall = _capacity_failure(resolved, chosen)
            if not shortfall:
                return chosen
            failure = shortfall
    return failure


def _coverage(resolved: ResolvedRequest, capacity: NodeCapacity) -> tuple[float, float]:
    """How much of the request one node could supply: the fraction that it is worst at, and the sum of the fractions."""
    pairs = zip(capacity, resolved.totals, strict=True)
    fractions = [min(1, float(have) / float(need)) for have, need in pairs if need]
    return (min(fractions), sum(fractions)) if fractions else (1, 1)


def _count_until_sufficient(resolved: ResolvedRequest, candidates: list[_Candidate]) -> int:
    """How many of the candidates, in their order, supply the request; all of them if they do not."""
    missing = list(resolved.totals)
    for count, candidate in enumerate(candidates, start=1):
        missing = list(map(sub, missing, candidate.capacity))
        if max(missing) <= 0:
            return count
    return len(candidates)


def _node_counts_to_try(resolved: ResolvedRequest, available: int) -> Sequence[int]:
    """First the target, or as near to it as there are nodes; and then more."""
    maximum = min(resolved.max_nodes, available)
    if resolved.request.node_counts:
        counts = sorted(resolved.request.node_counts, reverse=resolved.target_nodes > resolved.min_nodes)
        return [count for count in counts if resolved.min_nodes <= count <= maximum]
    first = max(resolved.min_nodes, min(resolved.target_nodes, maximum))
    return range(first, maximum + 1)


def _capacity_failure(resolved: ResolvedRequest, chosen: list[_Candidate]) -> FitFailure | None:
    """What these nodes lack together."""
    tasks, *amounts = (sum(column) for column in zip(*(each.capacity for each in chosen), strict=True))
    for gres, amount in zip(resolved.gres, amounts, strict=True):
        if amount < gres.per_job:
            return FitFailure(gres_shortage(gres.kind, gres.per_job, amount), len(chosen))
    if tasks < resolved.tasks:
        return FitFailure(Shortage(TASKS, resolved.tasks, tasks), len(chosen))
    return None


class _FeatureCount(Struct):
    count: int  # of nodes that must have the feature
    nodes: list[str]  # the candidates that have it


def _nodes_for_feature_counts(resolved: ResolvedRequest, candidates: list[_Candidate]) -> set[str] | FitFailure:
    """For a constraint like [a*2&b*1]. The scarcest feature chooses first, among the nodes that others want least."""
    chosen: set[str] = set()
    if not resolved.feature_counts:
        return chosen
    features = []
    for feature, count in resolved.feature_counts:
        names = [each.node.name for each in candidates if feature.matches(each.node.node_class.hardware.features)]
        features.append(_FeatureCount(count, names))
    wanted_by = Counter(name for each in features for name in each.nodes)
    for each in sorted(features, key=lambda each: len(each.nodes) - each.count):
        left = [name for name in each.nodes if name not in chosen]
        if len(left) < each.count:
            return FitFailure(Shortage(FEATURE_COUNT, each.count, len(left)), len(candidates) or 1)
        left.sort(key=lambda name: (name not in resolved.required, wanted_by[name]))
        chosen.update(left[: each.count])
    return chosen


# Choosing contiguous nodes. A run is a longest row of consecutive candidates, and a span is any row within a run.


def _choose_contiguous_nodes(
    resolved: ResolvedRequest, candidates: Iterator[_Candidate]
) -> list[_Candidate] | FitFailure:
    """In the first run that has any, the first span of the best size that supplies the request."""
    failure = FitFailure(Shortage(NODES, resolved.min_nodes))
    for run in _consecutive_runs(candidates):
        sizes = _node_counts_to_try(resolved, len(run))
        if not sizes:
            continue
        min_lengths = _min_span_lengths(resolved, run)
        shortest = min(min_lengths, default=len(run) + 1)
        for size in sizes:
            if size < shortest:
                continue
            for start, min_length in enumerate(min_lengths):
                if min_length <= size <= len(run) - start and not _span_failure(resolved, run[start : start + size]):
                    return run[start : start + size]
        if span := _last_span_with_required_nodes(resolved, run, sizes[-1]):
            failure = _span_failure(resolved, span) or failure
    return failure


def _consecutive_runs(candidates: Iterable[_Candidate]) -> list[list[_Candidate]]:
    runs: list[list[_Candidate]] = []
    previous_index = None
    for candidate in sorted(candidates, key=lambda each: each.node.index):
        if candidate.node.index - 1 != previous_index:
            runs.append([])
        runs[-1].append(candidate)
        previous_index = candidate.node.index
    return runs


def _min_span_lengths(resolved: ResolvedRequest, run: list[_Candidate]) -> list[int]:
    """From each start, the length of the shortest span that has enough in all. It ends at the last start that has one.

    This is a sliding window over what each node supplies: its capacity, required nodes, and each counted feature.
    """
    missing: list[Amount] = [*resolved.totals, len(resolved.required), *(count for _, count in resolved.feature_counts)]
    supplies = []
    for candidate in run:
        features = candidate.node.node_class.hardware.features
        feature_counts = (int(feature.matches(features)) for feature, _ in resolved.feature_counts)
        supplies.append((*candidate.capacity, int(candidate.node.name in resolved.required), *feature_counts))
    lengths: list[int] = []
    end = 0
    for start, supply in enumerate(supplies):
        while end == start or max(missing) > 0:
            if end == len(supplies):
                return lengths
            missing = list(map(sub, missing, supplies[end]))
            end += 1
        lengths.append(end - start)
        missing = list(map(add, missing, supply))
    return lengths


def _last_span_with_required_nodes(resolved: ResolvedRequest, run: list[_Candidate], size: int) -> list[_Candidate]:
    """The result is empty if no span of this size has them all."""
    positions = [position for position, each in enumerate(run) if each.node.name in resolved.required]
    start = min([len(run) - size, *positions])
    has_all = len(positions) == len(resolved.required) and all(position < start + size for position in positions)
    return run[start : start + size] if has_all else []


def _span_failure(resolved: ResolvedRequest, span: list[_Candidate]) -> FitFailure | None:
    with_features = _nodes_for_feature_counts(resolved, span)
    return with_features if isinstance(with_features, FitFailure) else _capacity_failure(resolved, span)


# Dividing the request among the chosen nodes.


def _divide_request(resolved: ResolvedRequest, chosen: list[_Candidate]) -> Placement | FitFailure:
    if resolved.nothing_to_divide and len(chosen) == 1:  # most jobs
        return (chosen[0].node_fit.allocation(),)
    chosen = sorted(chosen, key=lambda each: each.node.index)
    node_fits = [each.node_fit for each in chosen]
    if not resolved.nothing_to_divide:
        _divide_tasks(resolved, chosen)
        for index, gres in enumerate(resolved.gres):
            if gres.divisible and (failure := _divide_gres(resolved, node_fits, index)):
                return failure
    allocations = [node_fits[0].allocation()]
    for previous, node_fit in pairwise(node_fits):
        if node_fit.takes_the_same(previous):
            allocations.append(replace(allocations[-1], node=node_fit.node.name))
        else:
            allocations.append(node_fit.allocation())
    return tuple(allocations)


def _divide_tasks(resolved: ResolvedRequest, chosen: list[_Candidate]) -> None:
    request = resolved.request
    evenly = not resolved.rules.pack or request.overcommit or request.spread or bool(request.cpus_per_gpu)
    minimums = [each.node_fit.tasks for each in chosen]
    maximums = [each.max_tasks for each in chosen]
    if resolved.tasks:  # the last group of tasks may be a short one
        minimums[-1] -= max(0, sum(minimums) - resolved.tasks)
    if not evenly and resolved.task_group_size == 1:
        # The tasks first fill the CPUs that each node gets anyway, such as the second thread of a core.
        for_no_more_cpus = [each.node_fit.footprint.cpus // (request.cpus_per_task or 1) for each in chosen]
        minimums = distribute(resolved.tasks, minimums, list(map(min, maximums, for_no_more_cpus)), evenly=False)
    counts = distribute(resolved.tasks, minimums, maximums, evenly, resolved.task_group_size)
    for candidate, tasks in zip(chosen, counts, strict=True):
        candidate.node_fit.tasks = tasks


def _divide_gres(resolved: ResolvedRequest, node_fits: list[NodeFit], index: int) -> FitFailure | None:
    """Divides the GRES at this index among nodes that have their tasks."""
    gres = resolved.gres[index]
    total = int(gres.per_job)
    minimums = [int(node_fit.footprint.gres_amounts[index]) for node_fit in node_fits]
    maximums = [node_fits[0].max_gres_amount(index)]
    for previous, node_fit in pairwise(node_fits):
        maximums.append(maximums[-1] if node_fit.takes_the_same(previous) else node_fit.max_gres_amount(index))
    if sum(maximums) < total:  # two GRES compete for the CPUs or memory that go with a GPU
        return FitFailure(gres_shortage(gres.kind, total, sum(maximums)), len(node_fits))
    above_minimums = total - sum(minimums)
    if above_minimums < 0 and resolved.enforces_binding:
        return FitFailure(gres_shortage(gres.kind, sum(minimums), total), len(node_fits))

    amounts = distribute(total, minimums, maximums, evenly=False)
    for node_fit, amount, minimum, maximum in zip(node_fits, amounts, minimums, maximums, strict=True):
        node_fit.gres_minimums = node_fit.gres_minimums_with(index, amount)
        if resolved.enforces_binding:  # as in Slurm, which chooses each node's sockets before it divides the GPUs
            node_fit.bound_gpus = min(maximum, minimum + above_minimums)
    return None
