"""The SLURM_* variables that describe a job and a step."""

import os
import re

from batchyard.conf import accelerators
from batchyard.conf.records import Gres
from batchyard.conf.values import hostlist, ranges
from batchyard.conf.values.gres import format_gres, format_licenses
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model import memory_fraction
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Request
from batchyard.sched.model.step import INTERACTIVE, Step

Variables = dict[str, str]

# What says which devices a step or task has, by how the names begin. No launch inherits these.
OF_DEVICES = (
    *accelerators.VARIABLES,
    *("SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE", "BATCHYARD_GPU_SHARE", "BATCHYARD_GRES_"),
)
MPS_PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
OF_PMI = ("PMI_FD", "PMI_RANK", "PMI_SIZE", "PMI_JOBID")
_INTERACTIVE_STEP_ID = 4294967290  # as in Slurm
_OF_A_JOB = re.compile(
    r"SLURM_(JOB|ARRAY_|STEP|N(ODE|NODES|TASKS|PROCS)|CPU|GPU|MEM_|T(ASK_PID|ASKS_|HREADS_|RES_|OPOLOGY_)|DIST|SRUN_"
    r"|(PROC|LOCAL)ID|GTIDS|LAUNCH_|OVERCOMMIT|OPEN_MODE|EXPORT_ENV|HINT|RESTART_COUNT|SUBMIT_|UMASK|PRIO_PROCESS)"
    r"|SLURMD_NODENAME|SRUN_DEBUG|ENVIRONMENT$|CUDA_MPS_ACTIVE_THREAD_PERCENTAGE|" + "|".join(OF_DEVICES + OF_PMI)
)


def outside_any_job(environ: Variables) -> Variables:
    """Without what an enclosing job put there, so that a job submitted from it starts afresh."""
    if "SLURM_JOB_ID" not in environ:
        return environ
    return {name: value for name, value in memory_fraction.undo(environ).items() if not _OF_A_JOB.match(name)}


def without_devices(environ: Variables, job: Job) -> Variables:
    """Without what says which devices some other process has."""
    kept = {name: value for name, value in memory_fraction.undo(environ).items() if not name.startswith(OF_DEVICES)}
    if any(part.name == "mps" for share in job.placement for part in share.resources.parts):
        kept.pop(MPS_PERCENTAGE, None)  # in any other job it is the user's own
    return kept


def pack(environ: Variables) -> bytes:
    return os.fsencode("".join([f"{name}={value}\0" for name, value in environ.items()]))


def unpack(data: bytes) -> Variables:
    pairs = (entry.partition("=") for entry in os.fsdecode(data).split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def _set(values: dict[str, object]) -> Variables:
    return {f"SLURM_{name}": str(value) for name, value in values.items() if value is not None and value != ""}


def _gpus(items: tuple[Gres, ...]) -> str:
    return ",".join(f"{item.type}:{format_amount(item.count)}".lstrip(":") for item in items if item.name == "gpu")


def request_variables(request: Request) -> Variables:
    """These are also srun's defaults, which is how a step inherits its job's options."""
    per_task = [f"cpu={request.cpus_per_task}"] * bool(request.cpus_per_task)
    per_task += [format_gres(request.gres_per_task, "=")] if request.gres_per_task else []
    return _set(
        {
            "CPUS_PER_TASK": request.cpus_per_task or None,
            "CPUS_PER_GPU": request.cpus_per_gpu or None,
            "GPUS": _gpus(request.gres_per_job),
            "GPUS_PER_NODE": _gpus(request.gres_per_node) if request.by_gpus_per_node else None,
            "GPUS_PER_SOCKET": _gpus(request.gres_per_socket),
            "GPUS_PER_TASK": _gpus(request.gres_per_task),
            "MEM_PER_NODE": request.mem_per_node,
            "MEM_PER_CPU": request.mem_per_cpu,
            "MEM_PER_GPU": request.mem_per_gpu,
            "NTASKS_PER_NODE": request.ntasks_per_node or None,
            "NTASKS_PER_SOCKET": request.ntasks_per_socket or None,
            "NTASKS_PER_CORE": request.ntasks_per_core or None,
            "NTASKS_PER_GPU": request.ntasks_per_gpu or None,
            "THREADS_PER_CORE": request.threads_per_core or None,
            "OVERCOMMIT": int(request.overcommit) or None,
            "TRES_PER_TASK": request.tres_per_task or ",".join(per_task),
        }
    )


def job_variables(job: Job, cluster: str) -> Variables:
    """Who and where the job is."""
    spec, nodes = job.spec, hostlist.compress(job.nodes)
    values: dict[str, object] = {
        "CLUSTER_NAME": cluster,
        "JOB_ID": job.id,
        "JOBID": job.id,
        "JOB_NAME": spec.name,
        "JOB_USER": job.owner.name,
        "JOB_UID": job.owner.uid,
        "JOB_GID": job.owner.gid,
        "JOB_ACCOUNT": spec.account,
        "JOB_QOS": spec.qos,
        "JOB_RESERVATION": job.reservation,
        "JOB_LICENSES": format_licenses(job.licenses),
        "JOB_PARTITION": job.partition,
        "JOB_NODELIST": nodes,
        "NODELIST": nodes,
        "JOB_NUM_NODES": len(job.placement),
        "JOB_NODES": len(job.placement),
        "JOB_CPUS_PER_NODE": ranges.format_repeats(share.cpu_count for share in job.placement),
        "JOB_START_TIME": int(job.start_time),
        "JOB_END_TIME": int(job.time_limit_end or job.start_time + 365 * 86400),
        "RESTART_COUNT": job.run or None,
        "SUBMIT_HOST": spec.submit_host,
    }
    if job.array_id:
        first, last = spec.array[0], spec.array[-1]
        values |= {
            "ARRAY_JOB_ID": job.array_id,
            "ARRAY_TASK_ID": job.task_id,
            "ARRAY_TASK_COUNT": ranges.count(spec.array),
            "ARRAY_TASK_MIN": first[0],
            "ARRAY_TASK_MAX": last[1],
            "ARRAY_TASK_STEP": first[2] if len(spec.array) == 1 else 1,
        }
    return _set(values)


def allocation_variables(job: Job) -> Variables:
    """The shape of a job, for its batch script or salloc's command."""
    request, tasks = job.spec.request, [share.tasks for share in job.placement]
    counted = bool(request.ntasks or request.layout or request.ntasks_per_node or request.ntasks_per_socket)
    counted |= bool(request.ntasks_per_gpu or (request.gres_per_task and request.gres_per_job))
    if not counted:  # as many as would fit, which is what mpirun wants to know
        tasks = [max(1, share.cpu_count // (request.cpus_per_task or 1)) for share in job.placement]
    total = sum(tasks) if counted else None
    return request_variables(request) | _set(
        {"NNODES": len(tasks), "NTASKS": total, "NPROCS": total, "TASKS_PER_NODE": ranges.format_repeats(tasks)}
    )


def step_variables(step: Step, keep_counts: bool) -> Variables:
    per_node = ranges.format_repeats(share.tasks for share in step.placement)
    number = _INTERACTIVE_STEP_ID if step.id == INTERACTIVE else step.id
    counts = {"NNODES": len(step.placement), "NTASKS": step.ntasks, "NPROCS": step.ntasks, "TASKS_PER_NODE": per_node}
    return _set(
        {
            "STEP_ID": number,
            "STEPID": number,
            "STEP_NODELIST": hostlist.compress(step.nodes),
            "STEP_NUM_NODES": len(step.placement),
            "STEP_NUM_TASKS": step.ntasks,
            "STEP_TASKS_PER_NODE": per_node,
            **({} if keep_counts else counts),
        }
    )


def hook_variables(job: Job, cluster: str, context: str) -> Variables:
    """For the administrator's prologs, epilogs and mail program."""
    values: dict[str, object] = {
        "SCRIPT_CONTEXT": context,
        "JOB_GROUP": job.owner.group_names[0] if job.owner.group_names else None,
        "JOB_COMMENT": job.spec.comment,
        "JOB_CONSTRAINTS": job.spec.request.constraint,
        "JOB_EXTRA": job.spec.extra,
        "JOB_RESTART_COUNT": job.run,
        "JOB_WORK_DIR": os.fsdecode(job.spec.work_dir),
        "WCKEY": job.spec.wckey,
    }
    if job.end_time:
        values |= {
            "JOB_EXIT_CODE": job.exit.code << 8 | job.exit.signal,
            "JOB_EXIT_CODE2": job.exit,
            "JOB_DERIVED_EC": job.derived_exit.code << 8 | job.derived_exit.signal,
            "JOB_END_TIME": int(job.end_time),
        }
    return job_variables(job, cluster) | _set(values)
