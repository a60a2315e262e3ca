"""Licences: counters that belong to the whole cluster."""

from batchyard.conf.records import Amount, Gres
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model.job import Job
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import ResourceRequest, Resources


def requested_licenses(request: ResourceRequest) -> tuple[Gres, ...]:
    if not request.licenses_per_task:
        return request.licenses
    counts, tasks = {item.name: item.count for item in request.licenses}, minimum_resources(request).tasks
    for item in request.licenses_per_task:
        counts[item.name] = counts.get(item.name, 0) + item.count * tasks
    return tuple(Gres(name, count=count) for name, count in counts.items())


def select_licenses(request: ResourceRequest, free: dict[str, Amount]) -> tuple[Gres, ...] | None:
    """What it would get of these; None if they are not enough."""
    items = requested_licenses(request)
    possible = tuple(item for item in items if item.count <= free.get(item.name, 0))
    return (possible[:1] or None) if request.any_license else possible if possible == items else None


class LicensePool:
    def __init__(self) -> None:
        self.total = Resources()
        self.holders: dict[int, Resources] = {}  # by job

    @property
    def free(self) -> dict[str, Amount]:
        return self.total.without(self.holders.values()).counters

    def note(self, job: Job) -> bool:
        """A job has its licences for as long as it holds nodes. Says whether it has just given them back."""
        if job.licenses and job.holds_nodes:
            self.holders[job.id] = Resources(counters={item.name: item.count for item in job.licenses})
            return False
        return self.holders.pop(job.id, None) is not None

    def problem(self, request: ResourceRequest) -> str:
        """Why the request could never be met, if it could not."""
        totals = self.total.counters
        for item in requested_licenses(request):
            if item.name not in totals:
                return f"there is no licence {item.name} (this cluster has {', '.join(totals) or 'none'})"
            if item.count > (total := totals[item.name]):
                return f"it needs {format_amount(item.count)} of {item.name}, but there are {format_amount(total)}"
        return ""
