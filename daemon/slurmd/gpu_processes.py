"""Finds out which job each compute process on a GPU belongs to, if any."""

import contextlib
from collections.abc import Iterable, Mapping

import psutil

from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.context import NodeContext, step_directory_name
from batchyard.sched.model.step import StepKey
from batchyard.sched.model.telemetry import GpuProcess, GpuReading

_MPS_SERVER = "nvidia-cuda-mps"  # as the kernel shortens it; the server stays on the card with no client


def gpu_processes(
    gpus: Mapping[int, GpuReading], context: NodeContext, steps: Iterable[StepKey]
) -> tuple[GpuProcess, ...]:
    if not any(reading.compute for reading in gpus.values()):
        return ()
    jobs_by_brand = {process_tree.brand_of(f"{context.spool}/{step_directory_name(key)}"): key.job for key in steps}
    found = []
    for position, reading in gpus.items():
        for pid, size in sorted(reading.compute.items()):
            memory = (size or 0) >> 20
            if not reading.same_pids:
                found.append(GpuProcess(position, pid, memory, in_container=True))
                continue
            try:
                process = psutil.Process(pid)
                name, uid = ascii(process.name())[1:-1], process.uids().real
                if not name.startswith(_MPS_SERVER) and process.status() != psutil.STATUS_ZOMBIE:
                    job = _job_of(process, context, jobs_by_brand)
                    found.append(GpuProcess(position, pid, memory, name, uid, job))
            except psutil.Error:
                if psutil.pid_exists(pid):  # under hidepid, other users' processes do not show
                    found.append(GpuProcess(position, pid, memory))
    return tuple(found)


def _job_of(process: psutil.Process, context: NodeContext, jobs_by_brand: Mapping[int, int]) -> int | None:
    """A step's processes have its brand. Those of salloc's command have only the job's variables."""
    with contextlib.suppress(psutil.AccessDenied):
        soft_limit, _ = process.rlimit(psutil.RLIMIT_LOCKS)
        if soft_limit in jobs_by_brand:
            return jobs_by_brand[soft_limit]
    with contextlib.suppress(psutil.AccessDenied):
        environ = process.environ()
        job = environ.get("SLURM_JOB_ID", "")
        if environ.get("BATCHYARD_CONF") == context.conf and job.isdecimal() and len(job) < 11:
            return int(job)
    return None
