"""Trackable resources (TRES): what resources add up to, and what that is billed as.

Every TRES field that a command shows, and every amount that the controller limits or charges, begins with `sum_tres`.
Commands show its result as it is, as Slurm does: shards and MPS shares are TRES of their own. The controller converts
it with `to_accounting_tres`, which also counts them as the fraction of a GPU that they are.
"""

from collections.abc import Collection, Iterable
from operator import attrgetter

from batchyard.conf.records import Amount, Gres
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import GresAllocation, Placement, ResourceRequest

# Exact amounts by TRES name, such as "cpu" or "gres/gpu:a100", spelt as in the conf. Memory is in MiB.
TresCounts = dict[str, Amount]

# The same for arithmetic on limits and usage: names are in lower case, and amounts are floats.
Tres = dict[str, float]

# A job's `Tres` has 1 under this name, so that MaxJobs and GrpWall are limits on a TRES like any other.
JOB_COUNT = ""

BUILT_IN_TRES = ("cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")  # in the order of their ids

_BY_NAME_AND_TYPE = attrgetter("name", "type")


def sum_tres(
    cpus: int, memory: int, nodes: int, gres: Iterable[Gres | GresAllocation] = (), licenses: Iterable[Gres] = ()
) -> TresCounts:
    """Add up resources, in the order in which they are shown. Amounts of zero are included.

    Billing is the number of CPUs, as it is without TRESBillingWeights.
    """
    counts: TresCounts = {"cpu": cpus, "mem": memory, "node": nodes, "billing": cpus}
    if gres:
        add_gres(counts, sorted(gres, key=_BY_NAME_AND_TYPE))
    if licenses:
        add_licenses(counts, licenses)
    return counts


def add_gres(counts: TresCounts, gres: Iterable[Gres | GresAllocation]) -> None:
    """A GRES that has a type counts under its bare name too."""
    for item in gres:
        name = f"gres/{item.name}"
        counts[name] = counts.get(name, 0) + item.count
        if item.type:
            name = f"{name}:{item.type}"
            counts[name] = counts.get(name, 0) + item.count


def add_licenses(counts: TresCounts, licenses: Iterable[Gres]) -> None:
    for item in licenses:
        name = f"license/{item.name}"
        counts[name] = counts.get(name, 0) + item.count


def requested_licenses(request: ResourceRequest) -> tuple[Gres, ...]:
    """Return the licenses of a request, with those that it wants for each task multiplied out."""
    if not request.licenses_per_task:
        return request.licenses
    counts = {item.name: item.count for item in request.licenses}
    tasks = minimum_resources(request).tasks
    for item in request.licenses_per_task:
        counts[item.name] = counts.get(item.name, 0) + item.count * tasks
    return tuple(Gres(name, count=count) for name, count in counts.items())


def placement_tres(placement: Placement, licenses: Iterable[Gres] = ()) -> TresCounts:
    """Add up what a job or a step holds on all its nodes."""
    cpus = 0
    memory = 0
    gres: list[GresAllocation] = []
    for allocation in placement:
        cpus += allocation.resources.cpus.bit_count()
        memory += allocation.resources.memory
        gres += allocation.gres
    return sum_tres(cpus, memory, len(placement), gres, licenses)


def to_accounting_tres(counts: TresCounts, placement: Placement = ()) -> Tres:
    """Convert counts to the form that limits, usage and billing weights apply to.

    If the counts are those of `placement`, its shards and MPS shares are added to gres/gpu as fractions. A job could
    otherwise occupy GPUs without being billed for them or limited in them.
    """
    tres: Tres = {}
    for name, count in counts.items():
        name = name.lower()
        tres[name] = tres.get(name, 0) + float(count)
    for allocation in placement:
        for item in allocation.gres:
            if item.name in SHARED_GRES:
                for name in gpu_tres_names(item.type):
                    tres[name] = tres.get(name, 0) + item.gpus
    return tres


def gpu_tres_names(gpu_type: str) -> tuple[str, ...]:
    """Return the names under which a GPU of this type counts."""
    if gpu_type:
        return "gres/gpu", f"gres/gpu:{gpu_type.lower()}"
    return ("gres/gpu",)


def weighted_billing(tres: Tres, weights: Iterable[tuple[str, float]], priority_flags: Collection[str]) -> float:
    """Return the billing TRES under a partition's TRESBillingWeights.

    It is the weighted sum. Under MAX_TRES, only the largest term among a node's resources counts; MAX_TRES_GRES takes
    that maximum without the GRES. The result keeps its fraction, which commands truncate when they show it.
    """
    maximized: tuple[str, ...] = ()
    if "max_tres_gres" in priority_flags:
        maximized = ("cpu", "mem", "node")
    elif "max_tres" in priority_flags:
        maximized = ("cpu", "mem", "node", "gres/")
    terms = {name: weight * tres.get(name, 0) for name, weight in weights}
    largest = max((term for name, term in terms.items() if name.startswith(maximized)), default=0)
    rest = sum(term for name, term in terms.items() if not name.startswith(maximized))
    return max(0, largest + rest)
