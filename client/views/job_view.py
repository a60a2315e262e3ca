"""Jobs and steps as they are shown: the values that text and JSON both derive from the records."""

import posixpath

from msgspec import Struct
from msgspec.structs import replace

from batchyard.client.values import parse_list
from batchyard.client.views.context import ViewContext, group_name, user_name
from batchyard.client.views.resources import gres_name, nonzero_tres, unbilled_tres
from batchyard.conf.values import hostlist, ranges
from batchyard.conf.values.gres import format_gres, format_licenses
from batchyard.sched.model.container import Container
from batchyard.sched.model.filenames import expand
from batchyard.sched.model.job import Job, JobKind, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.resolved_request import MinimumResources, minimum_resources
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import BATCH_STEP, Step, step_label
from batchyard.sched.model.tres import TresCounts, placement_tres, requested_licenses, sum_tres

_AFTER_ALL_TASKS = 2**32  # sorts an array's pending record after the tasks that have started


class JobView(Struct, gc=False):
    """One line of a listing of jobs. A record has several lines if it is listed by task or by partition."""

    job: Job
    context: ViewContext
    partition: str  # the one that it runs in, or all that it may yet run in
    task: int | None  # the job's own array task id, or one of its pending tasks

    @classmethod
    def of(cls, job: Job, context: ViewContext) -> "JobView":
        partition = job.partition or ",".join(job.spec.partitions)
        return cls(job, context, partition, job.task_id)

    def split_by_task(self) -> list["JobView"]:
        """A view of each pending task of an array, or this view alone for any other record."""
        if not self.job.pending_tasks:
            return [self]
        tasks = ranges.members(self.job.pending_tasks)
        return [JobView(self.job, self.context, self.partition, task) for task in tasks]

    @property
    def request(self) -> ResourceRequest:
        return self.job.spec.request

    @property
    def container(self) -> Container | None:
        return self.job.spec.container

    @property
    def task_list(self) -> str:
        """Its array tasks, with any throttle: `3` or `4-9%2`."""
        if self.task is not None:
            return str(self.task)
        if not self.job.pending_tasks:
            return ""
        text = ranges.format_ranges(self.job.pending_tasks)
        max_length = self.context.display.max_task_list_length
        if max_length and len(text) >= max_length:
            text = text[: max(max_length - 4, 0)] + "..."
        throttle = self.job.spec.array_throttle
        return f"{text}%{throttle}" if throttle else text

    @property
    def label(self) -> str:
        """The id as users write it: `7`, `7_3`, `7_[4-9%2]` or `7+1`."""
        if self.job.het_id:
            return f"{self.job.het_id}+{self.job.het_offset}"
        if self.task is not None:
            return f"{self.job.array_id}_{self.task}"
        if self.job.pending_tasks:
            return f"{self.job.array_id}_[{self.task_list}]"
        return str(self.job.id)

    @property
    def id_order(self) -> tuple[int, int]:
        """Sorts by id, with an array's tasks together."""
        task = _AFTER_ALL_TASKS if self.task is None else self.task
        return self.job.array_id or self.job.id, task

    @property
    def scheduler(self) -> str:
        """The scheduling pass that started it, if it has started."""
        if not self.job.placement:
            return ""
        return "Backfill" if self.job.backfilled else "Main"

    @property
    def user(self) -> str:
        return self.job.owner.name or user_name(self.job.owner.uid)

    @property
    def group(self) -> str:
        primary_group = next(iter(self.job.owner.group_names), "")
        return primary_group or group_name(self.job.owner.gid)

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
    def minimum(self) -> MinimumResources:
        """What the request comes to at least. The counts of a job that has no allocation are shown from this."""
        return minimum_resources(self.request)

    @property
    def node_count(self) -> int:
        return len(self.job.placement) or self.minimum.nodes

    @property
    def cpu_count(self) -> int:
        return sum(allocation.cpu_count for allocation in self.job.placement) or self.minimum.cpus

    @property
    def task_count(self) -> int:
        if self.request.ntasks:
            return self.request.ntasks
        return sum(allocation.tasks for allocation in self.job.placement) or self.minimum.tasks

    @property
    def min_cpus_per_node(self) -> int:
        request = self.request
        return max(request.min_cpus, (request.cpus_per_task or 1) * (request.ntasks_per_node or 1))

    @property
    def allocated_tres(self) -> TresCounts:
        counts = nonzero_tres(placement_tres(self.job.placement, self.job.licenses))
        if self.job.billing is not None:
            counts["billing"] = int(self.job.billing)
        return counts

    @property
    def requested_tres(self) -> TresCounts:
        minimum = self.minimum
        # Memory that was left to the defaults is known only once it is allocated.
        memory = minimum.memory or sum(allocation.resources.memory for allocation in self.job.placement)
        wanted_licenses = requested_licenses(self.request)
        return nonzero_tres(sum_tres(minimum.cpus, memory, minimum.nodes, minimum.gres, wanted_licenses))

    @property
    def licenses(self) -> str:
        separator = "|" if self.request.any_license else ","
        return format_licenses(requested_licenses(self.request), separator)

    @property
    def exclusive(self) -> str:
        if self.request.exclusive:
            return self.request.exclusive
        partition = self.context.partitions_without_nodes.get(self.partition)
        return partition.exclusive if partition else "NO"

    @property
    def dependency(self) -> str:
        """What it still waits for: `afterok:7_3(unfulfilled),after:8+10(unfulfilled)`."""
        unmet = self.job.unmet_dependencies
        status = "failed" if self.job.reason == PendingReason.DEPENDENCY_NEVER_SATISFIED else "unfulfilled"
        texts = []
        for item in unmet.items:
            text = item.kind
            if item.job:
                text += f":{item.job}"
            if item.task is not None:
                text += f"_{item.task}"
            if item.delay:
                text += f"+{item.delay // 60}"
            texts.append(f"{text}({status})")
        separator = "?" if unmet.any else ","
        return separator.join(texts)

    @property
    def elapsed(self) -> int:
        return int(self.job.elapsed(self.context.now))

    @property
    def start_time(self) -> float:
        """When it started or is expected to; 0 if that is not known."""
        job = self.job
        if expected := self.context.expected_starts.get(job.id):
            return expected.start_time
        if job.state is JobState.PENDING and job.not_before > self.context.now:
            return job.not_before
        return job.start_time

    @property
    def end_time(self) -> float:
        """When it ended or is expected to; 0 if that is not known."""
        job = self.job
        if job.end_time:
            return job.end_time
        start = self.start_time
        return start + job.suspended_for + job.time_limit if start and job.time_limit else 0

    @property
    def expected_nodes(self) -> str:
        expected = self.context.expected_starts.get(self.job.id)
        return hostlist.compress(expected.nodes) if expected else ""

    @property
    def gres_per_node(self) -> str:
        """The value of --gres. A count is left out where the user left it out."""
        as_written = parse_list(self.job.spec.gres_text.replace("gres/", ""))
        return ",".join(
            f"gres/{gres_name(item)}" if gres_name(item) in as_written else format_gres([item])
            for item in self.request.gres_per_node
            if item.count
        )

    @property
    def seconds_before_suspend(self) -> int:
        return self.elapsed if self.job.state is JobState.SUSPENDED else 0

    def path(self, pattern: bytes, step_id: int = BATCH_STEP) -> bytes:
        """The stdin, stdout or stderr of the job or of a step. Its pattern is expanded if the viewer wants that."""
        if self.context.display.expand_patterns:
            return self.expanded_path(pattern, step_id)
        return self._absolute(pattern)

    def expanded_path(self, pattern: bytes, step_id: int = BATCH_STEP) -> bytes:
        as_task = replace(self.job, task_id=self.task)
        return self._absolute(expand(pattern, as_task, step_id, self.batch_host))

    def _absolute(self, path: bytes) -> bytes:
        return posixpath.join(self.job.spec.work_dir, path) if path else b""


class StepView(Struct, gc=False):
    step: Step
    parent: JobView

    @property
    def context(self) -> ViewContext:
        return self.parent.context

    @property
    def request(self) -> ResourceRequest:
        return self.step.spec.request

    @property
    def container(self) -> Container | None:
        return self.parent.container if self.is_batch else self.step.spec.container

    @property
    def is_batch(self) -> bool:
        return self.step.id == BATCH_STEP

    @property
    def label(self) -> str:
        return f"{self.parent.label}.{step_label(self.step.id)}"

    @property
    def name(self) -> str:
        return "batch" if self.is_batch else self.step.spec.name

    @property
    def state(self) -> str:
        """A step's record stays RUNNING while its job is suspended."""
        if self.step.state is JobState.RUNNING and self.parent.job.state is JobState.SUSPENDED:
            return JobState.SUSPENDED.value
        return self.step.state.value

    @property
    def node_list(self) -> str:
        return hostlist.compress(self.step.nodes)

    @property
    def node_count(self) -> int:
        return len(self.step.placement)

    @property
    def cpu_count(self) -> int:
        return sum(allocation.cpu_count for allocation in self.step.placement)

    @property
    def task_count(self) -> int:
        return 1 if self.is_batch else self.step.ntasks

    @property
    def allocated_tres(self) -> TresCounts:
        return unbilled_tres(placement_tres(self.step.placement))

    @property
    def elapsed(self) -> int:
        until = self.step.end_time or self.context.now
        return int(max(0, until - self.step.start_time))

    @property
    def distribution(self) -> str:
        return "Unknown" if self.is_batch else self.step.spec.distribution.title()

    def path(self, pattern: bytes) -> bytes:
        return self.parent.path(pattern, self.step.id)
