"""Jobs and steps as they are shown: the facts that text and JSON both derive from the records."""

import posixpath

from msgspec import Struct
from msgspec.structs import replace

from batchyard.client.values import words
from batchyard.client.views.context import ViewContext, group_name, user_name
from batchyard.client.views.resources import gres_name, nonzero_tres, unbilled_tres
from batchyard.conf.values import hostlist, ranges
from batchyard.conf.values.gres import format_gres, format_licenses
from batchyard.sched.model.filenames import expand
from batchyard.sched.model.job import Job, JobKind, JobState
from batchyard.sched.model.resolved_request import MinimumResources, minimum_resources
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import BATCH, Step, step_label
from batchyard.sched.model.tres import TresCounts, placement_tres, sum_tres
from batchyard.sched.policy import licenses

_AFTER_ALL_TASKS = 2**32


class JobView(Struct, gc=False):
    job: Job
    context: ViewContext
    partition: str  # or all that it may still run in
    task: int | None  # the job's own, or one of its pending tasks

    @classmethod
    def of(cls, job: Job, context: ViewContext) -> "JobView":
        return cls(job, context, job.partition or ",".join(job.spec.partitions), job.task_id)

    def tasks(self) -> list["JobView"]:
        """One for each pending task."""
        job, context, partition = self.job, self.context, self.partition
        return [JobView(job, context, partition, task) for task in ranges.members(job.pending_tasks)] or [self]

    @property
    def request(self) -> ResourceRequest:
        return self.job.spec.request

    @property
    def task_list(self) -> str:
        if self.task is not None:
            return str(self.task)
        if not self.job.pending_tasks:
            return ""
        text, throttle = ranges.format_ranges(self.job.pending_tasks), self.job.spec.array_throttle
        room = self.context.display.max_task_list_length
        if 0 < room <= len(text):
            text = text[: max(room - 4, 0)] + "..."
        return f"{text}%{throttle}" if throttle else text

    @property
    def label(self) -> str:
        if self.task is not None:
            return f"{self.job.array_id}_{self.task}"
        return f"{self.job.array_id}_[{self.task_list}]" if self.job.pending_tasks else str(self.job.id)

    @property
    def position(self) -> tuple[int, int]:
        """Sorts by id, with an array's tasks together."""
        return self.job.array_id or self.job.id, _AFTER_ALL_TASKS if self.task is None else self.task

    @property
    def scheduler(self) -> str:
        """The pass that started it."""
        return "" if not self.job.placement else "Backfill" if self.job.backfilled else "Main"

    @property
    def user(self) -> str:
        return self.job.owner.name or user_name(self.job.owner.uid)

    @property
    def group(self) -> str:
        return next(iter(self.job.owner.group_names), "") or group_name(self.job.owner.gid)

    @property
    def is_batch(self) -> bool:
        return self.job.spec.kind is JobKind.BATCH

    @property
    def node_list(self) -> str:
        return hostlist.compress(self.job.nodes)

    @property
    def batch_host(self) -> str:
        return self.job.placement[0].node if self.job.placement else ""

    @property
    def least(self) -> MinimumResources:
        return minimum_resources(self.request)

    @property
    def node_count(self) -> int:
        return len(self.job.placement) or self.least.nodes

    @property
    def cpu_count(self) -> int:
        return sum(share.cpu_count for share in self.job.placement) or self.least.cpus

    @property
    def task_count(self) -> int:
        return self.request.ntasks or sum(share.tasks for share in self.job.placement) or self.least.tasks

    @property
    def cpus_per_node(self) -> int:
        request = self.request
        return max(request.min_cpus, (request.cpus_per_task or 1) * (request.ntasks_per_node or 1))

    @property
    def allocated(self) -> TresCounts:
        return nonzero_tres(placement_tres(self.job.placement, self.job.licenses)) | self._billing

    @property
    def _billing(self) -> TresCounts:
        return {} if self.job.billing is None else {"billing": int(self.job.billing)}

    @property
    def requested(self) -> TresCounts:
        """Memory that was left to the defaults is known only once it is allocated."""
        least = self.least
        memory = least.memory or sum(share.resources.memory for share in self.job.placement)
        return nonzero_tres(
            sum_tres(least.cpus, memory, least.nodes, least.gres, licenses.requested_licenses(self.request))
        )

    @property
    def licenses(self) -> str:
        return format_licenses(licenses.requested_licenses(self.request), "|" if self.request.any_license else ",")

    @property
    def exclusive(self) -> str:
        if self.request.exclusive:
            return self.request.exclusive
        partition = self.context.partitions_without_nodes.get(self.partition)
        return partition.exclusive if partition else "NO"

    @property
    def dependency(self) -> str:
        waiting = self.job.unmet_dependencies
        verdict = "failed" if self.job.reason == "DependencyNeverSatisfied" else "unfulfilled"
        items = (
            item.kind
            + (f":{item.job}" if item.job else "")
            + ("" if item.task is None else f"_{item.task}")
            + (f"+{item.delay // 60}" if item.delay else "")
            for item in waiting.items
        )
        return ("?" if waiting.any else ",").join(f"{item}({verdict})" for item in items)

    @property
    def elapsed(self) -> int:
        return int(self.job.elapsed(self.context.now))

    @property
    def start_time(self) -> float:
        """Actual or expected."""
        job = self.job
        if forecast := self.context.expected_starts.get(job.id):
            return forecast.start_time
        deferred = job.state is JobState.PENDING and job.not_before > self.context.now
        return job.not_before if deferred else job.start_time

    @property
    def end_time(self) -> float:
        """Actual or expected."""
        job, start = self.job, self.start_time
        return job.end_time or (start + job.suspended_for + job.time_limit if start and job.time_limit else 0)

    @property
    def planned_nodes(self) -> str:
        forecast = self.context.expected_starts.get(self.job.id)
        return hostlist.compress(forecast.nodes) if forecast else ""

    @property
    def gres_per_node(self) -> str:
        """A count is left out where the user left it out."""
        spelt = words(self.job.spec.gres_text.replace("gres/", ""))
        items = (item for item in self.request.gres_per_node if item.count)
        return ",".join(
            f"gres/{gres_name(item)}" if gres_name(item) in spelt else format_gres([item]) for item in items
        )

    @property
    def seconds_before_suspend(self) -> int:
        return self.elapsed if self.job.state is JobState.SUSPENDED else 0

    def expanded_path(self, pattern: bytes, step: int = BATCH) -> bytes:
        return self._absolute(expand(pattern, replace(self.job, task_id=self.task), step, self.batch_host))

    def path(self, pattern: bytes, step: int = BATCH) -> bytes:
        """One of the three files of the job or of a step."""
        return self.expanded_path(pattern, step) if self.context.display.expand_patterns else self._absolute(pattern)

    def _absolute(self, path: bytes) -> bytes:
        return path and posixpath.join(self.job.spec.work_dir, path)


class StepView(Struct, gc=False):
    step: Step
    parent: JobView

    @property
    def request(self) -> ResourceRequest:
        return self.step.spec.request

    @property
    def context(self) -> ViewContext:
        return self.parent.context

    @property
    def label(self) -> str:
        return f"{self.parent.label}.{step_label(self.step.id)}"

    @property
    def name(self) -> str:
        return "batch" if self.step.id == BATCH else self.step.spec.name

    @property
    def state(self) -> str:
        paused = self.step.state is JobState.RUNNING and self.parent.job.state is JobState.SUSPENDED
        return (JobState.SUSPENDED if paused else self.step.state).value

    @property
    def node_list(self) -> str:
        return hostlist.compress(self.step.nodes)

    @property
    def node_count(self) -> int:
        return len(self.step.placement)

    @property
    def cpu_count(self) -> int:
        return sum(share.cpu_count for share in self.step.placement)

    @property
    def task_count(self) -> int:
        return 1 if self.step.id == BATCH else self.step.ntasks

    @property
    def allocated(self) -> TresCounts:
        return unbilled_tres(placement_tres(self.step.placement))

    @property
    def elapsed(self) -> int:
        return int(max(0, (self.step.end_time or self.parent.context.now) - self.step.start_time))

    @property
    def distribution(self) -> str:
        return "Unknown" if self.step.id == BATCH else self.step.spec.distribution.title()


def per_resource(request: ResourceRequest) -> dict[str, str]:
    """The parts of a request that are given per something, by their names in squeue."""
    per_task = (f"cpu={request.cpus_per_task}" * bool(request.cpus_per_task), format_gres(request.gres_per_task, "="))
    return {
        "cpus-per-tres": f"gres/gpu:{request.cpus_per_gpu}" if request.cpus_per_gpu else "",
        "mem-per-tres": "" if request.mem_per_gpu is None else f"gres/gpu:{request.mem_per_gpu}",
        "tres-per-job": format_gres(request.gres_per_job),
        "tres-per-node": format_gres(request.gres_per_node),
        "tres-per-socket": format_gres(request.gres_per_socket),
        "tres-per-task": request.tres_per_task or ",".join(filter(None, per_task)),
    }
