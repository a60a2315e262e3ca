"""What the core does about how GPUs are really used, going by the compute processes that a node finds on them.

A process is in order if it belongs to a job that holds its GPU. Any other is outside use, which is recorded in the
node's status. The scheduler then takes that GPU last. A personal cluster does not own its machine, so there the GPU is
withdrawn instead, and jobs wait for it.

The hardware does not enforce a fraction of a GPU. So a job that uses more memory than its fraction is ended, but only
while another job has a fraction of the same GPU.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from batchyard.conf.values.sizes import format_memory
from batchyard.sched.lifecycle import job_transitions
from batchyard.sched.lifecycle.node_transitions import update_status
from batchyard.sched.model.events import LogEvent, SendToNode
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import is_personal
from batchyard.sched.model.node_commands import NotifyStep
from batchyard.sched.model.resources import GpuFraction
from batchyard.sched.model.telemetry import GpuProcess
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node

_CONTEXT_MEMORY = 1024  # MiB beyond a fraction, for the CUDA context, which a framework's own limit does not count


def check_processes(cluster: ClusterState, node: Node, processes: Sequence[GpuProcess]) -> None:
    outsiders: dict[int, list[str]] = defaultdict(list)  # by the GPU's position
    memory_used: dict[int, Counter[int]] = defaultdict(Counter)  # by job id, and then by the GPU's position
    for process in processes:
        job_id = _job_of_process(node, process)
        if job_id is not None and _job_holds_gpu(node, job_id, process.device):
            memory_used[job_id][process.device] += process.memory
        elif not _may_belong_to_a_job(node, process):
            outsiders[process.device].append(_describe_process(process, job_id))
    node.outside_processes = {position: _summarise(descriptions) for position, descriptions in outsiders.items()}
    record_outside_use(cluster, node)
    for job_id, used in memory_used.items():
        for fraction in node.resources.holders[job_id].fractions:
            _enforce_gpu_memory(cluster, node, cluster.jobs[job_id], fraction, used[fraction.device])


def _job_of_process(node: Node, process: GpuProcess) -> int | None:
    """A process can claim any job, so the claim counts only for a job of the process's own user."""
    if process.job in node.job_uids and node.job_uids[process.job] == process.uid:
        return process.job
    return None


def _job_holds_gpu(node: Node, job_id: int, position: int) -> bool:
    return bool(node.resources.holders[job_id].touched_devices & (1 << position))


def _may_belong_to_a_job(node: Node, process: GpuProcess) -> bool:
    """In a container nothing tells whose a process is. It is outside use if it was there while no job had the GPU."""
    is_held = bool(node.held_devices & (1 << process.device))
    return process.in_container and is_held and process.device not in node.outside_processes


def _describe_process(process: GpuProcess, job_id: int | None) -> str:
    if not process.name:
        return f"process {process.pid} of the host" if process.in_container else f"process {process.pid}"
    owner = f"uid {process.uid}" if job_id is None else f"job {job_id}, which does not hold it"
    return f"process {process.pid} ({process.name}) of {owner}"


def _summarise(descriptions: list[str]) -> str:
    first, *others = descriptions
    return f"{first} and {len(others)} more" if others else first


def record_outside_use(cluster: ClusterState, node: Node) -> None:
    """Store which of the node's GPUs are used by outside processes, or held by other personal clusters."""
    before = node.status.outside_use
    users = node.outside_processes | node.locked_gpus
    if users == before:
        return
    for position, device in enumerate(node.conf.hardware.devices):
        if (position in users) != (position in before):
            change = f"is in use by {users[position]}" if position in users else "is no longer in use"
            gpu = f"{device.name} {device.index} of {node.name}"
            cluster.effects.append(LogEvent(f"outside the cluster, {gpu} {change}"))
    update_status(cluster, node, outside_use=users)
    if is_personal(cluster.settings):
        cluster.node_table_stale = True


def _enforce_gpu_memory(cluster: ClusterState, node: Node, job: Job, fraction: GpuFraction, used: int) -> None:
    device = node.conf.hardware.devices[fraction.device]
    allowed = int(device.memory * fraction.amount / fraction.whole)
    other_jobs = (job_id for job_id in node.resources.holders if job_id != job.id)
    is_shared = any(_job_holds_gpu(node, job_id, fraction.device) for job_id in other_jobs)
    if not (job.active and device.memory and is_shared and used > allowed + _CONTEXT_MEMORY):
        return
    job.failure = (
        f"job {job.id} held {format_memory(used)} of GPU {device.index} on {node.name}, which it shares with another"
        f" job, but its share is {format_memory(allowed)}: ask for a larger one"
    )
    cluster.effects.append(LogEvent(job.failure, job.id, cluster.now))
    if steps := [key for key in node.steps if key.job == job.id]:
        first_step = min(steps, key=lambda key: key.step)
        cluster.effects.append(SendToNode(node.name, NotifyStep(first_step, job.failure)))
    job_transitions.end_out_of_memory(cluster, job)
