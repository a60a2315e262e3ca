"""What the core does about how GPUs are really used, going by the compute processes that a node finds on them.

A process is in order if it belongs to a job that holds its GPU. Any other is outside use, which is noted in the node's
status. The scheduler then takes that GPU last. A personal cluster does not own its machine, so there the GPU is
withdrawn instead, and jobs wait for it.

A share of a GPU is not enforced by the card. So a job that holds more memory than its share is ended, but only while
another job has a share of the same card.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from batchyard.conf.values.sizes import format_memory
from batchyard.sched.availability import set_status
from batchyard.sched.lifecycle import job_transitions
from batchyard.sched.model.events import LogEvent, SendToNode
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import is_personal
from batchyard.sched.model.node_commands import NotifyStep
from batchyard.sched.model.resources import GpuFraction
from batchyard.sched.model.telemetry import GpuProcess
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

_CONTEXT_MEMORY = 1024  # MiB beyond its share, for the CUDA context, which a framework's own limit does not count


def note_processes(cluster: ClusterState, node: Node, processes: Sequence[GpuProcess]) -> None:
    outside: dict[int, list[str]] = defaultdict(list)  # by position
    memory: dict[int, Counter[int]] = defaultdict(Counter)  # by job, and then by position
    for process in processes:
        job = _job_of(node, process)
        if job is not None and node.resources.holders[job].touched_devices >> process.device & 1:
            memory[job][process.device] += process.memory
        elif not _may_be_a_job_s(node, process):
            outside[process.device].append(_name(process, job))
    node.outside_processes = {position: _first_of(names) for position, names in outside.items()}
    note_outside_use(cluster, node)
    for job, held in memory.items():
        for part in node.resources.holders[job].fractions:
            _check_share(cluster, node, cluster.jobs[job], part, held[part.device])


def _job_of(node: Node, process: GpuProcess) -> int | None:
    """A process can claim any job, so the claim counts only for its own user's."""
    return process.job if process.job in node.job_uids and node.job_uids[process.job] == process.uid else None


def _may_be_a_job_s(node: Node, process: GpuProcess) -> bool:
    """In a container nothing tells whose a process is. It is outside use if it was there while no job had the GPU."""
    is_held = bool(node.held_devices >> process.device & 1)
    return process.in_container and is_held and process.device not in node.outside_processes


def _name(process: GpuProcess, job: int | None) -> str:
    if not process.name:
        return f"process {process.pid}" + (" of the host" if process.in_container else "")
    owner = f"uid {process.uid}" if job is None else f"job {job}, which does not hold it"
    return f"process {process.pid} ({process.name}) of {owner}"


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def note_outside_use(cluster: ClusterState, node: Node) -> None:
    before, users = node.status.outside_use, node.outside_processes | node.locked_gpus
    if users == before:
        return
    for position, device in enumerate(node.conf.hardware.devices):
        if (position in users) != (position in before):
            news = f"is in use by {users[position]}" if position in users else "is no longer in use"
            cluster.effects.append(LogEvent(f"outside the cluster, {device.name} {device.index} of {node.name} {news}"))
    set_status(cluster, node, replace(node.status, outside_use=users))
    cluster.node_table_stale |= is_personal(cluster.settings)


def _check_share(cluster: ClusterState, node: Node, job: Job, part: GpuFraction, used: int) -> None:
    device = node.conf.hardware.devices[part.device]
    allowed = int(device.memory * part.amount / part.whole)
    others = (held for holder, held in node.resources.holders.items() if holder != job.id)
    has_other_tenants = any(held.touched_devices >> part.device & 1 for held in others)
    if not (job.active and device.memory and has_other_tenants and used > allowed + _CONTEXT_MEMORY):
        return
    job.failure = (
        f"job {job.id} held {format_memory(used)} of GPU {device.index} on {node.name}, which it shares with another"
        f" job, but its share is {format_memory(allowed)}: ask for a larger one"
    )
    cluster.effects.append(LogEvent(job.failure, job.id, cluster.now))
    if steps := [key for key in node.steps if key.job == job.id]:
        cluster.effects.append(SendToNode(node.name, NotifyStep(min(steps, key=lambda key: key.step), job.failure)))
    job_transitions.end_out_of_memory(cluster, job)
