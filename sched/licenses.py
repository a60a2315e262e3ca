"""Licences: counters that belong to the whole cluster."""

from collections.abc import Collection

from batchyard.conf.records import Amount, Gres
from batchyard.conf.sizes import format_amount
from batchyard.sched.allocator.demand import minimum
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Request


def wanted(request: Request) -> tuple[Gres, ...]:
    if not request.licenses_per_task:
        return request.licenses
    counts, tasks = {item.name: item.count for item in request.licenses}, minimum(request).tasks
    for item in request.licenses_per_task:
        counts[item.name] = counts.get(item.name, 0) + item.count * tasks
    return tuple(Gres(name, count=count) for name, count in counts.items())


class Licenses:
    def __init__(self) -> None:
        self.totals: dict[str, Amount] = {}
        self.used: dict[str, Amount] = {}
        self._held: dict[int, tuple[Gres, ...]] = {}  # by job

    def note(self, job: Job) -> None:
        """A job has its licences for as long as it holds nodes."""
        for item in self._held.pop(job.id, ()):
            self.used[item.name] -= item.count
        if job.licenses and job.holds_nodes:
            self._held[job.id] = job.licenses
            for item in job.licenses:
                self.used[item.name] = self.used.get(item.name, 0) + item.count

    def problem(self, request: Request) -> str:
        """Why the request could never be met, if it could not."""
        for item in wanted(request):
            if item.name not in self.totals:
                return f"there is no licence {item.name} (this cluster has {', '.join(self.totals) or 'none'})"
            if item.count > (total := self.totals[item.name]):
                return f"it needs {format_amount(item.count)} of {item.name}, but there are {format_amount(total)}"
        return ""

    def lacking(self, request: Request) -> set[str]:
        free = {item: self.totals.get(item.name, 0) - self.used.get(item.name, 0) for item in wanted(request)}
        return {item.name for item, count in free.items() if item.count > count}

    def offer(self, request: Request, awaited: Collection[str]) -> tuple[Gres, ...] | None:
        """What it would get now; None if it must wait."""
        if not (request.licenses or request.licenses_per_task):
            return ()
        items, out = wanted(request), self.lacking(request).union(awaited)
        free = tuple(item for item in items if item.name not in out)
        return (free[:1] or None) if request.any_license else free if free == items else None
