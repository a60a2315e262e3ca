"""Whether there are enough licenses for a request."""

from batchyard.conf.records import Amount, Gres
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.state.cluster import ClusterState


def select_licenses(request: ResourceRequest, free: dict[str, Amount]) -> tuple[Gres, ...] | None:
    """Return the licenses that the request would get from `free`, or None if those are not enough."""
    requested = requested_licenses(request)
    available = tuple(item for item in requested if item.count <= free.get(item.name, 0))
    if request.any_license:  # a|b: the first that is available
        return available[:1] or None
    return available if available == requested else None


def reject_reason(cluster: ClusterState, request: ResourceRequest) -> str:
    """Return why the cluster's licenses could never meet the request, if they could not."""
    totals = cluster.licenses.total.counters
    for item in requested_licenses(request):
        if item.name not in totals:
            return f"there is no licence {item.name} (this cluster has {', '.join(totals) or 'none'})"
        if item.count > totals[item.name]:
            total = format_amount(totals[item.name])
            return f"it needs {format_amount(item.count)} of {item.name}, but there are {total}"
    return ""
