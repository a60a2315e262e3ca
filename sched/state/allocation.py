"""What the core keeps about the steps of a job that holds nodes. Of all this, only the Step records are stored."""

from dataclasses import dataclass, field
from typing import NamedTuple

from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import NodeBitmap
from batchyard.sched.model.step import Step, StepSpec

FitKey = tuple[object, ...]


def fit_key(spec: StepSpec) -> FitKey:
    """The options that decide whether a step fits."""
    sharing = spec.exact, spec.overlap, spec.external
    return spec.request, sharing, spec.inherit_gres, spec.relative, spec.pack, spec.port_count


class StepRequest(NamedTuple):
    """An srun's request for a step, or for one component of a heterogeneous step."""

    job: int
    spec: StepSpec
    token: bytes  # the same in each retry of the RPC
    payload: tuple[bytes, ...]  # the digests of its program and environment


@dataclass(slots=True)
class StatRequest:
    """An sstat's request for what a job's steps have used, while the nodes answer."""

    steps: dict[int, Step]  # by step id: copies, in which the answers are summed up
    unanswered: set[tuple[int, str]]  # the step id and node name of each answer that is missing


@dataclass(slots=True)
class JobAllocation:
    """The nodes of a job, its steps, and the RPCs that wait on those."""

    nodes: NodeBitmap = 0
    # What the job has on each node, and what its steps hold of that. It is filled in for the first step.
    node_resources: list[NodeResources] = field(default_factory=list)
    # The steps that have not finished, by step id.
    steps: dict[int, Step] = field(default_factory=dict)
    # Finished steps stay here, so that a retried RPC starts none of them again.
    step_of_token: dict[bytes, Step] = field(default_factory=dict)
    # The steps that wait for resources, by RPC id and in order of arrival, each with a request for each component.
    # The leader of a heterogeneous job has those of all its components.
    pending_steps: dict[int, list[StepRequest]] = field(default_factory=dict)
    # Those of `steps` that are PENDING: a queue for each kind of request, by step id. No queue is empty.
    async_queues: dict[FitKey, dict[int, Step]] = field(default_factory=dict)
    # Something has changed that may let a pending step start.
    retry_pending_steps: bool = False
    # The step that each srun is attached to, by RPC id.
    attached_sruns: dict[int, Step] = field(default_factory=dict)
    # The step whose end each sattach or swait waits for, by RPC id. None stands for all the numbered steps.
    step_waiters: dict[int, int | None] = field(default_factory=dict)
    # By RPC id.
    stat_requests: dict[int, StatRequest] = field(default_factory=dict)
