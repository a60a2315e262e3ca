"""Jobs and steps as they are shown: the values that text and JSON both derive from the records."""

import posixpath
import signal

from msgspec import Struct
from msgspec.structs import replace

from batchyard.client.values import parse_list
from batchyard.client.views.context import ViewContext, group_name, user_name
from batchyard.client.views.job_selection import state_flag
from batchyard.client.views.resources import gres_name, nonzero_tres, unbilled_tres
from batchyard.conf.records import PartitionConf
from batchyard.conf.values import hostlist, ranges
from batchyard.conf.values.gres import format_gres, format_licenses
from batchyard.sched.model.accounts import preempt_exempt_time, qos_by_precedence
from batchyard.sched.model.container import Container
from batchyard.sched.model.filenames import expand
from batchyard.sched.model.job import Job, JobKind, JobState
from batchyard.sched.model.node_access import exclusive_mode, oversubscribe_mode
from batchyard.sched.model.partition_defaults import PartitionDefaults
from batchyard.sched.model.reasons import EndReason, PendingReason
from batchyard.sched.model.resolved_request import MinimumResources, minimum_resources
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import BATCH_STEP, EXTERN_STEP, Step, step_label
from batchyard.sched.model.tres import TresCounts, placement_tres, requested_licenses, sum_tres

_AFTER_ALL_TASKS = 2**32  # sorts an array's pending record after the tasks that have started
_DEFAULT_OUTPUT_FILES = (b"slurm-%j.out", b"slurm-%A_%a.out")
# scontrol spells these reasons as the records do, and squeue with blanks.
_REASONS_OF_SEVERAL_WORDS = (PendingReason.HELD_AFTER_REQUEUE, PendingReason.HELD_AFTER_PROLOG_FAILURE)


def spell_out(tasks: ranges.Ranges, max_members: int | None = None) -> ranges.Ranges:
    """The same tasks, with each range that has a step replaced by its first `max_members` members."""
    spelt_out = []
    for first, last, step in tasks:
        if step == 1:
            spelt_out.append((first, last, step))
        else:
            spelt_out += [(task, task, 1) for task in range(first, last + 1, step)[:max_members]]
    return tuple(spelt_out)


def _format_tasks(tasks: ranges.Ranges, max_length: int) -> str:
    """As in Slurm, only a whole list of some length is written with a step. A `max_length` of 0 is no limit."""
    first, last, step = tasks[0]
    if len(tasks) == 1 and step > 1 and last - first > 10 and ranges.count(tasks) > 5:
        return f"{first}-{last}:{step}"
    text = ranges.format_ranges(spell_out(tasks, max_length or None))
    if max_length and len(text) >= max_length:
        return text[: max(max_length - 4, 0)] + "..."
    return text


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
    def defaults(self) -> PartitionDefaults:
        """They were recorded for the job's first partition, and so do not hold if it has started in another."""
        spec = self.job.spec
        if self.job.partition and spec.partitions[:1] != (self.job.partition,):
            return PartitionDefaults()
        return spec.partition_defaults

    @property
    def request_with_defaults(self) -> ResourceRequest:
        return self.defaults.applied_to(self.request)

    @property
    def container(self) -> Container | None:
        return self.job.spec.container

    @property
    def state(self) -> str:
        return state_flag(self.job) or self.job.shown_state

    @property
    def reason(self) -> str:
        """The reason in words, as squeue shows it."""
        job = self.job
        if job.reason == EndReason.RAISED_SIGNAL and job.exit.signal in signal.valid_signals():
            return f"{job.reason}:{job.exit.signal}({signal.strsignal(job.exit.signal)})"
        if job.reason in _REASONS_OF_SEVERAL_WORDS:
            return job.reason.replace("_", " ")
        return job.reason

    @property
    def task_list(self) -> str:
        """Its array tasks, with any throttle: `3` or `4-9%2`."""
        if self.task is not None:
            return str(self.task)
        if not self.job.pending_tasks:
            return ""
        text = _format_tasks(self.job.pending_tasks, self.context.display.max_task_list_length)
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
        return self.job.batch_host

    @property
    def minimum(self) -> MinimumResources:
        """What the request comes to at least. The counts of a job that has no allocation are shown from this."""
        return minimum_resources(self.request_with_defaults)

    @property
    def node_count(self) -> int:
        return len(self.job.placement) or max(self.minimum.nodes, self.defaults.min_nodes)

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
        memory = minimum.memory or sum(allocation.resources.memory for allocation in self.job.placement)
        if not memory and self.request_with_defaults.mem_per_node == 0:
            memory = self.memory_of_nodes
        wanted_licenses = requested_licenses(self.request)
        return nonzero_tres(sum_tres(minimum.cpus, memory, minimum.nodes, minimum.gres, wanted_licenses))

    @property
    def memory_of_nodes(self) -> int:
        """All the memory of as many nodes as it asks for."""
        return self.minimum.nodes * self.job.spec.partition_defaults.node_memory

    @property
    def licenses(self) -> str:
        separator = "|" if self.request.any_license else ","
        return format_licenses(requested_licenses(self.request), separator)

    @property
    def _first_partition(self) -> PartitionConf | None:
        name, _, _ = self.partition.partition(",")
        return self.context.partitions_without_nodes.get(name)

    @property
    def exclusive(self) -> str:
        if not self.job.placement:
            return exclusive_mode(self.request, self._first_partition)
        if self.job.exclusive == "NO":  # as it is in every record from before that field
            return self.request.exclusive or "NO"
        return self.job.exclusive

    @property
    def oversubscribe(self) -> str:
        if not self.job.placement:
            return oversubscribe_mode(self.request, self._first_partition)
        return self.job.oversubscribe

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
    def suspended(self) -> float:
        """For how long it has been suspended in all."""
        job = self.job
        if job.state is JobState.SUSPENDED:
            return job.suspended_for + self.context.now - job.suspend_time
        return job.suspended_for

    @property
    def preempt_eligible_time(self) -> float:
        """When its PreemptExemptTime ends; 0 if it has not started, or the cluster preempts nothing."""
        job = self.job
        context = self.context
        if not (job.start_time and context.configuration.settings.preempt_type):
            return 0
        all_qos = qos_by_precedence(context.qos, job.spec.qos, context.partitions_without_nodes.get(job.partition))
        return job.start_time + preempt_exempt_time(all_qos, context.configuration.settings)

    @property
    def system_comment(self) -> str:
        return self.job.system_comment or self.job.failure

    @property
    def eligible_time(self) -> float:
        """When it became eligible, or will if it waits only for its begin time; 0 if that is not known."""
        job = self.job
        return job.eligible_time or (job.not_before if job.reason == PendingReason.BEGIN_TIME else 0)

    @property
    def start_time(self) -> float:
        """When it started or is expected to; 0 if that is not known."""
        job = self.job
        if expected := self.context.expected_starts.get(job.id):
            return expected.start_time
        if job.expected_start:
            return job.expected_start
        if job.state is JobState.PENDING and job.not_before > self.context.now:
            return job.not_before
        return job.start_time or job.end_time  # as in Slurm, a job that never ran began when it ended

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
        return hostlist.compress(expected.nodes if expected else self.job.expected_nodes)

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

    def path(self, pattern: bytes) -> bytes:
        """The job's stdin, stdout or stderr. Its pattern is expanded if the viewer wants that."""
        if self.context.display.expand_patterns:
            return self.expanded_path(pattern)
        if pattern in _DEFAULT_OUTPUT_FILES:  # Slurm shows these without their directory
            return pattern
        return _absolute(self.job.spec.work_dir, pattern)

    def expanded_path(self, pattern: bytes) -> bytes:
        as_task = replace(self.job, task_id=self.task)
        return _absolute(self.job.spec.work_dir, expand(pattern, as_task, BATCH_STEP, self.batch_host))


def _absolute(directory: bytes, path: bytes) -> bytes:
    return posixpath.join(directory, path) if path else b""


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
        """By alphabet. Unlike a job's, they include the memory even if that is 0."""
        if not self.step.placement:
            return {}
        counts = {"mem": 0, **unbilled_tres(placement_tres(self.step.placement))}
        return dict(sorted(counts.items()))

    @property
    def elapsed(self) -> int:
        if not self.step.start_time:
            return 0
        until = self.step.end_time or self.context.now
        return int(max(0, until - self.step.start_time - self.suspended))

    @property
    def suspended(self) -> float:
        """For how much of its time its job has been suspended."""
        if self.step.end_time or not self.step.start_time:
            return self.step.suspended_for
        return self.parent.suspended - self.step.job_suspended_before

    @property
    def has_distribution(self) -> bool:
        return self.step.id not in (BATCH_STEP, EXTERN_STEP)

    @property
    def distribution(self) -> str:
        """With one task on each node, block and cyclic are the same, and Slurm calls its default cyclic."""
        if not self.has_distribution:
            return "Unknown"
        if self.step.spec.distribution == "block" and self.task_count <= self.node_count:
            return "Cyclic"
        return self.step.spec.distribution.title()

    @property
    def _work_dir(self) -> bytes:
        return self.step.spec.work_dir or self.parent.job.spec.work_dir

    def path(self, pattern: bytes) -> bytes:
        """The step's stdin, stdout or stderr. Its pattern is expanded if the viewer wants that."""
        if self.context.display.expand_patterns:
            return self.expanded_path(pattern)
        return _absolute(self._work_dir, pattern)

    def expanded_path(self, pattern: bytes) -> bytes:
        first_node = self.step.nodes[0] if self.step.placement else ""
        return _absolute(self._work_dir, expand(pattern, self.parent.job, self.step.id, first_node))
