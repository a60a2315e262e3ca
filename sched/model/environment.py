"""The variables that a job's processes get: SLURM_* for the job and the step, and those that name their devices.

Supervisors use these for tasks, batch scripts, prologs and epilogs, and salloc uses them for its command. A device's
position is its place in the list of its node's devices, which is how the controller refers to it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from batchyard.conf import accelerators
from batchyard.conf.records import Device, Gres
from batchyard.conf.values import hostlist, ranges
from batchyard.conf.values.gres import format_gres, format_licenses
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model import memory_fraction
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.container import Container
from batchyard.sched.model.filenames import DEV_NULL, follows_earlier_output
from batchyard.sched.model.job import Exit, Job, JobKind
from batchyard.sched.model.mpi_variables import without_mpi_variables
from batchyard.sched.model.resources import GpuFraction, ResourceRequest, Resources
from batchyard.sched.model.sluid import sluid
from batchyard.sched.model.step import BATCH_STEP, INTERACTIVE_STEP, Step, step_number

Variables = dict[str, str]

MPS_PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"

# Variables whose names begin like this say which devices a step or task has. No launch inherits them.
_DEVICE_PREFIXES = (
    *accelerators.VARIABLES,
    "SLURM_STEP_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_SHARDS_ON_NODE",
    "BATCHYARD_GPU_SHARE",
    "BATCHYARD_GRES_",
)
# Variables whose names begin like this were set by a job or one of its steps.
_JOB_PREFIXES = (
    "SLURM_ACCTG_FREQ",
    "SLURM_ARRAY_",
    "SLURM_CONTAINER",
    "SLURM_CPU",
    "SLURM_DIST",
    "SLURM_EXPORT_ENV",
    "SLURM_GPU",
    "SLURM_GTIDS",
    "SLURM_HET_SIZE",
    "SLURM_HINT",
    "SLURM_JOB",
    "SLURM_LABELIO",
    "SLURM_LAUNCH_",
    "SLURM_LOCALID",
    "SLURM_MEM_",
    "SLURM_NETWORK",
    "SLURM_NNODES",
    "SLURM_NODE",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_OOM_KILL_STEP",
    "SLURM_OPEN_MODE",
    "SLURM_OVERCOMMIT",
    "SLURM_PACK_SIZE",
    "SLURM_PRIO_PROCESS",
    "SLURM_PROCID",
    "SLURM_RESTART_COUNT",
    "SLURM_SRUN_",
    "SLURM_STEP",
    "SLURM_SUBMIT_",
    "SLURM_TASK_PID",
    "SLURM_TASKS_",
    "SLURM_THREADS_",
    "SLURM_TOPOLOGY_",
    "SLURM_TRES_",
    "SLURM_UMASK",
    "SLURMD_NODENAME",
    "SRUN_DEBUG",
    MPS_PERCENTAGE,
    *_DEVICE_PREFIXES,
)
_NUMERIC_STEP_IDS = {BATCH_STEP: -5, INTERACTIVE_STEP: -6}  # as in Slurm
_YEAR = 365 * 86400  # seconds; a job without a time limit is said to end this long after its start


def pack(environ: Variables) -> bytes:
    """The form in which an environment is stored and sent: NAME=value, with a NUL after each."""
    return os.fsencode("".join([f"{name}={value}\0" for name, value in environ.items()]))


def unpack(data: bytes) -> Variables:
    entries = (entry.partition("=") for entry in os.fsdecode(data).split("\0"))
    return {name: value for name, equals, value in entries if name and equals}


def without_job_variables(environ: Variables) -> Variables:
    """Leave out what an enclosing job has set, so that a job that is submitted from it starts afresh."""
    if "SLURM_JOB_ID" not in environ:
        return environ
    environ = without_mpi_variables(memory_fraction.undo(environ))
    kept = {name: value for name, value in environ.items() if not name.startswith(_JOB_PREFIXES)}
    kept.pop("ENVIRONMENT", None)
    return kept


def without_device_variables(environ: Variables, job: Job) -> Variables:
    """Leave out the variables that name the devices of some other process."""
    environ = memory_fraction.undo(environ)
    kept = {name: value for name, value in environ.items() if not name.startswith(_DEVICE_PREFIXES)}
    if any(item.name == "mps" for on_node in job.placement for item in on_node.resources.fractions):
        kept.pop(MPS_PERCENTAGE, None)  # in any other job the variable is the user's own
    return kept


def without_matching(environ: Variables, expression: str) -> Variables:
    """Leave out each variable whose NAME=value the regular expression finds. The empty expression finds none."""
    if not expression:
        return environ
    return {name: value for name, value in environ.items() if not re.search(expression, f"{name}={value}")}


# The SLURM_* variables


def numeric_step_id(step: int) -> int:
    """Slurm's number for a step, as an unsigned 32-bit integer."""
    return _NUMERIC_STEP_IDS.get(step, step_number(step)) % (1 << 32)


def step_id_variables(step: int) -> Variables:
    step_id = _NUMERIC_STEP_IDS.get(step, step_number(step))
    return dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), str(step_id))


def job_variables(job: Job, cluster_name: str) -> Variables:
    """Whose job it is, and where and when it runs."""
    spec = job.spec
    nodes = hostlist.compress(job.nodes)
    values: dict[str, object] = {
        "SLURM_CLUSTER_NAME": cluster_name,
        "SLURM_JOB_ID": job.id,
        "SLURM_JOBID": job.id,
        "SLURM_JOB_SLUID": sluid(job),
        "SLURM_JOB_NAME": spec.name,
        "SLURM_JOB_USER": job.owner.name,
        "SLURM_JOB_UID": job.owner.uid,
        "SLURM_JOB_GID": job.owner.gid,
        "SLURM_JOB_GROUP": job.owner.group_names[0] if job.owner.group_names else None,
        "SLURM_JOB_ACCOUNT": spec.account,
        "SLURM_JOB_QOS": spec.qos,
        "SLURM_JOB_RESERVATION": job.reservation,
        "SLURM_JOB_LICENSES": format_licenses(job.licenses),
        "SLURM_JOB_PARTITION": job.partition,
        "SLURM_JOB_EXCLUSIVE": job.exclusive,
        "SLURM_JOB_OVERSUBSCRIBE": job.oversubscribe,
        "SLURM_JOB_SEGMENT_SIZE": spec.request.segment_size or None,
        "SLURM_JOB_NODELIST": nodes,
        "SLURM_NODELIST": nodes,
        "SLURM_JOB_NUM_NODES": len(job.placement),
        "SLURM_JOB_CPUS_PER_NODE": ranges.format_repeats(on_node.usable_cpu_count for on_node in job.placement),
        "SLURM_JOB_START_TIME": int(job.start_time),
        "SLURM_JOB_END_TIME": int(job.time_limit_end or job.start_time + _YEAR),
        "SLURM_RESTART_COUNT": job.run or None,
        "SLURM_SUBMIT_HOST": spec.submit_host,
    }
    if follows_earlier_output(job):  # the steps of a retry or rerun keep the earlier runs' output too
        values["SLURM_OPEN_MODE"] = "a"
    if job.array_id:
        first_task, _, stride = spec.array[0]
        _, last_task, _ = spec.array[-1]
        values |= {
            "SLURM_ARRAY_JOB_ID": job.array_id,
            "SLURM_ARRAY_TASK_ID": job.task_id,
            "SLURM_ARRAY_TASK_COUNT": ranges.count(spec.array),
            "SLURM_ARRAY_TASK_MIN": first_task,
            "SLURM_ARRAY_TASK_MAX": last_task,
            "SLURM_ARRAY_TASK_STEP": stride if len(spec.array) == 1 else 1,
        }
    return _as_variables(values)


def request_variables(request: ResourceRequest) -> Variables:
    """What was asked for. These are also srun's defaults, which is how a step inherits its job's options."""
    return _as_variables(
        {
            "SLURM_CPUS_PER_TASK": request.cpus_per_task or None,
            "SLURM_CPUS_PER_GPU": request.cpus_per_gpu or None,
            "SLURM_GPUS": _format_gpus(request.gres_per_job),
            "SLURM_GPUS_PER_NODE": _format_gpus(request.gres_per_node) if request.by_gpus_per_node else None,
            "SLURM_GPUS_PER_SOCKET": _format_gpus(request.gres_per_socket),
            "SLURM_GPUS_PER_TASK": _format_gpus(request.gres_per_task),
            "SLURM_MEM_PER_NODE": request.mem_per_node,
            "SLURM_MEM_PER_CPU": request.mem_per_cpu,
            "SLURM_MEM_PER_GPU": request.mem_per_gpu,
            "SLURM_NTASKS_PER_NODE": request.ntasks_per_node or None,
            "SLURM_NTASKS_PER_SOCKET": request.ntasks_per_socket or None,
            "SLURM_NTASKS_PER_CORE": request.ntasks_per_core or None,
            "SLURM_NTASKS_PER_GPU": request.ntasks_per_gpu or None,
            "SLURM_THREADS_PER_CORE": request.threads_per_core or None,
            "SLURM_OVERCOMMIT": 1 if request.overcommit else None,
            "SLURM_TRES_PER_TASK": request.tres_per_task or _format_tres_per_task(request),
        }
    )


def allocation_variables(job: Job) -> Variables:
    """The request and the counts of nodes and tasks, for a batch script or salloc's command."""
    request = job.spec.request
    if _exports_ntasks(request):
        tasks_per_node = [on_node.tasks for on_node in job.placement]
        ntasks = sum(tasks_per_node)
    else:  # as many as would fit, which is what mpirun wants to know
        cpus_per_task = request.cpus_per_task or 1
        tasks_per_node = [max(1, on_node.usable_cpu_count // cpus_per_task) for on_node in job.placement]
        ntasks = None
    variables = request_variables(request) | _count_variables(tasks_per_node, ntasks)
    return variables | _container_variables(job.spec.container)


def step_variables(step: Step, keep_counts: bool) -> Variables:
    """With `keep_counts`, as under --preserve-env, the job's counts of nodes and tasks are left as they are."""
    ranks_by_node = step.layout.ranks_by_node
    tasks_per_node = [len(ranks) for ranks in ranks_by_node.values()]
    ntasks = sum(tasks_per_node)
    variables = step_id_variables(step.id) | _as_variables(
        {
            "SLURM_STEP_NODELIST": hostlist.compress(list(ranks_by_node)),
            "SLURM_STEP_NUM_NODES": len(ranks_by_node),
            "SLURM_STEP_NUM_TASKS": ntasks,
            "SLURM_STEP_TASKS_PER_NODE": ranges.format_repeats(tasks_per_node),
        }
    )
    if step.ports:
        variables["SLURM_STEP_RESV_PORTS"] = ranges.format_ids(step.ports)
    if not keep_counts:
        variables |= _count_variables(tasks_per_node, ntasks)
    return variables | _container_variables(step.spec.container)


def distribution_variables(step: Step) -> Variables:
    """For a step that names no distribution. Slurm calls it cyclic if no node has a second task."""
    is_one_per_node = step.ntasks <= len(step.placement)
    return {"SLURM_DISTRIBUTION": "cyclic" if is_one_per_node else "block"}


def hook_variables(job: Job, cluster_name: str, script_context: str) -> Variables:
    """The variables of the administrator's prologs, epilogs and mail program."""
    values: dict[str, object] = {
        "SLURM_SCRIPT_CONTEXT": script_context,
        "SLURM_UID": job.owner.uid,
        "SLURM_JOB_NTASKS": sum(on_node.tasks for on_node in job.placement) or None,
        "SLURM_JOB_COMMENT": job.spec.comment,
        "SLURM_JOB_CONSTRAINTS": job.spec.request.constraint,
        "SLURM_JOB_EXTRA": job.spec.extra,
        "SLURM_JOB_RESTART_COUNT": job.run,
        "SLURM_JOB_WORK_DIR": os.fsdecode(job.spec.work_dir),
        "SLURM_WCKEY": job.spec.wckey,
    }
    if job.spec.kind is JobKind.BATCH:  # the patterns, as the user gave them
        values |= {
            "SLURM_JOB_STDIN": os.fsdecode(job.spec.stdin or DEV_NULL),
            "SLURM_JOB_STDOUT": os.fsdecode(job.spec.stdout),
            "SLURM_JOB_STDERR": os.fsdecode(job.spec.stderr),
        }
    if job.het_id:
        values |= dict.fromkeys(("SLURM_HET_JOB_ID", "SLURM_PACK_JOB_ID"), job.het_id)
        values |= dict.fromkeys(("SLURM_HET_JOB_OFFSET", "SLURM_PACK_JOB_OFFSET"), job.het_offset)
    if job.end_time:
        values |= {
            "SLURM_JOB_EXIT_CODE": _wait_status(job.exit),
            "SLURM_JOB_EXIT_CODE2": job.exit,
            "SLURM_JOB_DERIVED_EC": _wait_status(job.derived_exit),
            "SLURM_JOB_END_TIME": int(job.end_time),
        }
    return job_variables(job, cluster_name) | _as_variables(values)


def resource_limit_variables(soft_limits: Mapping[str, int]) -> Variables:
    """The submitter's limits, for task prologs and epilogs. No limit is the largest 64-bit number, as in C."""
    return {f"SLURM_RLIMIT_{name.upper()}": str(soft % (1 << 64)) for name, soft in soft_limits.items()}


def _as_variables(values: dict[str, object]) -> Variables:
    """A variable whose value is None or empty stays unset."""
    return {name: str(value) for name, value in values.items() if value is not None and value != ""}


def _container_variables(container: Container | None) -> Variables:
    if not container:
        return {}
    return _as_variables({"SLURM_CONTAINER": os.fsdecode(container.bundle), "SLURM_CONTAINER_ID": container.id})


def _count_variables(tasks_per_node: list[int], ntasks: int | None) -> Variables:
    return _as_variables(
        {
            "SLURM_NNODES": len(tasks_per_node),
            "SLURM_NTASKS": ntasks,
            "SLURM_NPROCS": ntasks,
            "SLURM_TASKS_PER_NODE": ranges.format_repeats(tasks_per_node),
        }
    )


def _exports_ntasks(request: ResourceRequest) -> bool:
    return bool(
        request.ntasks or request.layout or request.ntasks_per_node or request.ntasks_per_gpu or request.gres_per_task
    )


def _format_gpus(gres: tuple[Gres, ...]) -> str:
    """The GPUs among `gres`, each as [type:]count."""
    return ",".join(f"{item.type}:{format_amount(item.count)}".lstrip(":") for item in gres if item.name == "gpu")


def _format_tres_per_task(request: ResourceRequest) -> str:
    items = []
    if request.cpus_per_task:
        items.append(f"cpu={request.cpus_per_task}")
    if request.gres_per_task:
        items.append(format_gres(request.gres_per_task, "="))
    return ",".join(items)


def _wait_status(exit: Exit) -> int:
    """The exit as wait(2) encodes it."""
    return exit.code << 8 | exit.signal


# The variables that name devices


def device_variables(
    node_devices: Sequence[Device], gres: Sequence[GpuFraction], denied: Sequence[Device] = ()
) -> Variables:
    """CUDA_VISIBLE_DEVICES and its like, for a process that holds `gres` and cannot open the `denied` devices."""
    visible = devices_of(node_devices, gres)
    variables = accelerators.visibility_variables(node_devices, visible, denied)
    variables |= accelerators.hiding_variables(node_devices, visible)
    for name in {device.name for device in visible}.difference(accelerators.DEVICE_NAMES):
        suffix = re.sub("[^A-Z0-9]", "_", name.upper())
        variables[f"BATCHYARD_GRES_{suffix}"] = global_ids(node_devices, gres, name)
    for item in gres:
        if item.name == "mps":
            variables[MPS_PERCENTAGE] = str(max(1, 100 * item.amount // item.whole))
    fractions = [memory_fraction.format_fraction(each) for each in gpu_fractions(node_devices, gres).values()]
    if any(fraction != "1" for fraction in fractions):
        all_equal = len(set(fractions)) == 1
        variables["BATCHYARD_GPU_SHARE"] = fractions[0] if all_equal else ",".join(fractions)
    return variables


def held_gres(node_devices: Sequence[Device], resources: Resources) -> list[GpuFraction]:
    """The devices among `resources`, by position. A whole device is listed as the fraction 1 of 1."""
    whole = [GpuFraction(position, node_devices[position].name, 1) for position in set_bits(resources.devices)]
    return sorted([*whole, *resources.fractions], key=lambda item: item.device)


def devices_of(node_devices: Sequence[Device], gres: Iterable[GpuFraction]) -> list[Device]:
    positions = {item.device for item in gres}
    return [node_devices[position] for position in sorted(positions)]


def global_id(node_devices: Sequence[Device], position: int) -> int:
    """The number that scontrol shows for a device.

    It is the one that the vendor's tool, such as nvidia-smi, shows. Where those repeat on a node, as among MIG slices
    or GPUs of two vendors, it is the device's place among those of its name.
    """
    name = node_devices[position].name
    indexes = [device.index for device in node_devices if device.name == name]
    if len(set(indexes)) == len(indexes):
        return node_devices[position].index
    return sum(1 for device in node_devices[:position] if device.name == name)


def global_ids(node_devices: Sequence[Device], gres: Iterable[GpuFraction], name: str = "gpu") -> str:
    """The global ids of those devices among `gres` that have this name, as in SLURM_JOB_GPUS."""
    ids = {global_id(node_devices, item.device) for item in gres if node_devices[item.device].name == name}
    return ",".join(map(str, sorted(ids)))


def gpu_fractions(node_devices: Sequence[Device], gres: Iterable[GpuFraction]) -> dict[int, float]:
    """How much of each GPU `gres` comes to, by position, and in the order in which CUDA or ROCm counts the GPUs."""
    fractions: defaultdict[int, float] = defaultdict(float)
    for item in sorted(gres, key=lambda item: node_devices[item.device].index):
        if node_devices[item.device].name == "gpu":
            fractions[item.device] += float(item.amount / item.whole)
    return {position: round(fraction, 9) for position, fraction in fractions.items()}
