"""The options of sbatch, salloc and srun. This one table feeds command lines, #SBATCH lines, variables and help.

To add an option, add a row here, and a field of the same name as the row's to JobSpec, ResourceRequest or StepSpec:
`build_record` fills each record from the fields that it has. docs/internals/development.md lists the other steps.

A row gives, in this order:

    spelling     `N,nodes=count` for -N and --nodes; a flag has no `=`
    field        the field that the option sets. It is empty if the parser gives several fields, or if only the
                 command itself reads the option.
    parser       from the text to the field's value; a flag has none
    help
    variables    the environment variables that give a default. `*` stands for the command's own prefix: SBATCH_,
                 SALLOC_, or SLURM_ for srun. A command reads only the variables with its prefixes.

and then by name, where they apply:

    commands        those that have the option, if not all three do
    job_only        it means nothing to a step, so an srun inside a job warns of it
    is_extension    Slurm lacks the option, so it matches only when spelt in full
    has_opposite    another flag undoes this one, and so does its own variable if that says no
    implicit_value  the value may be left out, and is then this
    accumulates     the option may be repeated, and all its values count
    has_value_help  `help` as its value lists the others
    takes_context   the parser also gets the SubmitContext, such as to read a file
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from string import digits
from typing import Any

from batchyard.client import values
from batchyard.client.options import Option, OptionTable, OptionValues, help_options
from batchyard.client.submit import container, notify, parsers, retry, task_options
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.submit.value_errors import complaint_about
from batchyard.conf.records import LOG_LEVELS
from batchyard.sched.model.container import ENGINES
from batchyard.sched.model.resources import PLACEMENT_TYPES

SBATCH = "sbatch"
SALLOC = "salloc"
SRUN = "srun"
_ALL_COMMANDS = (SBATCH, SALLOC, SRUN)

# The first prefix of each command is the one that `*` stands for.
_VARIABLE_PREFIXES = {SBATCH: ("SBATCH_",), SALLOC: ("SALLOC_",), SRUN: ("SLURM_", "SRUN_", "SLURMD_")}
_PREFIXES_OF_ALL_COMMANDS = ("SLURM_HINT", "SLURM_CLUSTERS", "SLURM_OOMKILLSTEP", "PYXIS_", "BATCHYARD_")


@dataclass(frozen=True)
class JobOption(Option):
    commands: Sequence[str] = _ALL_COMMANDS
    field: str = ""
    flag_value: bool = True  # what a flag sets its field to
    job_only: bool = False
    has_opposite: bool = False


def _option(
    spelling: str, field: str, parse: Callable[..., Any], help: str, variables: str = "", **attributes: Any
) -> JobOption:
    letter, _, long_form = spelling.rpartition(",")
    name, _, metavar = long_form.partition("=")
    attributes["complaint"] = complaint_about(name)
    return JobOption(name, letter, metavar, help, parse, variables=tuple(variables.split()), field=field, **attributes)


def _flag(spelling: str, field: str, help: str, variables: str = "", **attributes: Any) -> JobOption:
    return _option(spelling, field, str, help, variables, **attributes)


def _no_effect(spelling: str, reason: str, variables: str = "", commands: Sequence[str] = _ALL_COMMANDS) -> JobOption:
    return _unimplemented(spelling, variables, commands=commands, no_effect=reason)


def _refused(spelling: str, reason: str, variables: str = "", commands: Sequence[str] = _ALL_COMMANDS) -> JobOption:
    return _unimplemented(spelling, variables, commands=commands, refused=reason)


def _unimplemented(spelling: str, variables: str, **attributes: Any) -> JobOption:
    """An option whose value is never read. The spelling `name[=value]` makes the value optional."""
    if not spelling.endswith("]"):
        return _option(spelling, "", str, "", variables, **attributes)  # an empty value asks for nothing, and passes
    spelling = spelling.replace("[=", "=").removesuffix("]")
    return _option(spelling, "", lambda text: text or "yes", "", variables, implicit_value="", **attributes)


# fmt: off
_TASKS_CPUS_AND_MEMORY = (
    _option("N,nodes=N", "", parsers.node_count, "number of nodes, or a range min-max", "SLURM_JOB_NUM_NODES SLURM_NNODES"),
    _option("n,ntasks=ntasks", "ntasks", parsers.positive, "number of tasks", "SLURM_NTASKS SLURM_NPROCS"),
    _option("c,cpus-per-task=ncpus", "cpus_per_task", parsers.positive, "CPUs for each task", "SRUN_CPUS_PER_TASK SLURM_CPUS_PER_TASK"),
    _option("ntasks-per-node=n", "ntasks_per_node", parsers.count, "tasks on each node; with -n, the most", "SLURM_NTASKS_PER_NODE", aliases=("tasks-per-node",)),
    _option("ntasks-per-socket=n", "ntasks_per_socket", parsers.count, "most tasks on one socket", "SLURM_NTASKS_PER_SOCKET"),
    _option("ntasks-per-core=n", "ntasks_per_core", parsers.count, "most tasks on one core", "SLURM_NTASKS_PER_CORE"),
    _option("mincpus=n", "min_cpus", parsers.count, "least CPUs on each node", job_only=True),
    _option("mem=MB", "mem_per_node", parsers.memory, "memory on each node; 0 is all of it", "*MEM_PER_NODE"),
    _option("mem-bind=type", "mem_bind", task_options.memory_binding, "[verbose,][prefer,]none, local, rank, map_mem:list or mask_mem:list", "*MEM_BIND", aliases=("mem_bind",), takes_context=True, has_value_help=True),
    _option("oom-kill-step=0|1", "oom_kill_step", values.parse_boolean, "kill the whole step when one of its processes runs out of memory", "SLURM_OOMKILLSTEP SLURM_OOM_KILL_STEP", implicit_value="1"),
    _option("mem-per-cpu=MB", "mem_per_cpu", parsers.memory, "memory for each CPU", "*MEM_PER_CPU"),
    _option("tmp=MB", "tmp_disk", parsers.memory, "least temporary disk on each node", job_only=True),
    _option("sockets-per-node=S", "sockets_per_node", parsers.count, "only nodes with this many sockets"),
    _option("cores-per-socket=C", "cores_per_socket", parsers.count, "only nodes with this many cores in a socket"),
    _option("threads-per-core=T", "threads_per_core", parsers.count, "threads to use in each core", "*THREADS_PER_CORE"),
    _option("B,extra-node-info=S[:C[:T]]", "", parsers.extra_node_info, "the three options above, in one"),
    _option("hint=type", "", parsers.hint, "compute_bound, memory_bound, multithread or nomultithread", "*HINT SLURM_HINT", has_value_help=True),
    _option("m,distribution=type", "", parsers.distribution, "over nodes[:sockets[:cores]][,pack], as in block:cyclic; or plane=size, or arbitrary", "SBATCH_DISTRIBUTION SLURM_DISTRIBUTION", takes_context=True),
    _option("exclusive=user", "", parsers.exclusive, "share no node with other jobs, or with other users; for a step, --exact", "*EXCLUSIVE", implicit_value=""),
    _flag("O,overcommit", "overcommit", "allow more tasks than CPUs", "*OVERCOMMIT"),
)
_GPUS = (
    _option("G,gpus=n", "gres_per_job", parsers.gpus, "GPUs in all, as [type:]count; 0.5 is half of one", "*GPUS"),
    _option("gpus-per-node=n", "gpus_per_node", parsers.gpus, "GPUs on each node", "*GPUS_PER_NODE"),
    _option("gpus-per-socket=n", "gres_per_socket", parsers.gpus, "GPUs for each socket"),
    _option("gpus-per-task=n", "gres_per_task", parsers.gpus, "GPUs for each task, which sees only its own", "*GPUS_PER_TASK"),
    _option("gres=list", "", parsers.gres, "generic resources on each node, as name[:type][:count]", "SLURM_STEP_GRES *GRES", has_value_help=True),
    _option("tres-per-task=list", "", parsers.tres_per_task, "resources for each task, as in cpu=4,gres/gpu=1", "*TRES_PER_TASK"),
    _option("cpus-per-gpu=n", "cpus_per_gpu", parsers.positive, "CPUs for each GPU", "*CPUS_PER_GPU"),
    _option("mem-per-gpu=MB", "mem_per_gpu", parsers.memory, "memory for each GPU", "*MEM_PER_GPU"),
    _option("ntasks-per-gpu=n", "ntasks_per_gpu", parsers.positive, "tasks for each GPU", "SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES", aliases=("ntasks-per-tres",)),
    _option("gpu-bind=type", "tres_bind", parsers.gpu_bind, "none, closest, per_task:n, single:n, map_gpu:list or mask_gpu:list", "*GPU_BIND"),
    _option("tres-bind=spec", "tres_bind", parsers.tres_bind, "the same, as gres/gpu:type", "*TRES_BIND"),
    _option("gres-flags=list", "gres_flags", parsers.gres_flags, "enforce-binding, disable-binding, one-task-per-sharing and others", "*GRES_FLAGS"),
    _option("gpu-mem=MB", "gpu_memory", parsers.memory, "only GPUs with this much memory, the smallest first", is_extension=True),
    _option("gpu-freq=spec", "tres_freq", parsers.gpu_freq, "", "*GPU_FREQ", no_effect="GPU clocks are left as they are"),
)
_NODE_CHOICE = (
    _option("p,partition=names", "partitions", values.parse_list, "partition, or several to take the first that is free", "*PARTITION", job_only=True),
    _option("w,nodelist=hosts", "nodelist", parsers.node_list, "nodes to include, or a file of them", takes_context=True),
    _option("F,nodefile=file", "nodelist", parsers.node_file, "a file of nodes to include", takes_context=True),
    _option("x,exclude=hosts", "exclude", parsers.node_list, "nodes to stay off", takes_context=True),
    _option("C,constraint=list", "constraint", parsers.constraint, "features that the nodes must have", "*CONSTRAINT"),
    _option("prefer=list", "prefer", parsers.constraint, "features to try for first", job_only=True),
    _option("select=selector", "selector", parsers.selector, "labels that the nodes must have, as in 'region=in(a,b) market=!spot'", is_extension=True),
    _option("fallback=selector", "fallbacks", parsers.fallback, "the next selector to try; may be repeated", accumulates=True, is_extension=True),
    _option("fallback-after=time", "fallback_after", parsers.wait_seconds, "also try the next one after waiting this long", is_extension=True, job_only=True),
    _option("placement=type", "placement", values.one_of(*PLACEMENT_TYPES), "pack, spread, strict-pack or strict-spread", is_extension=True),
    _option("switches=count[@time]", "", parsers.switches, "most leaf switches, and how long to wait for that", "*REQ_SWITCH"),
    _option("segment=size", "segment_size", parsers.count, "take nodes in segments of this size, each within a block", "*SEGMENT_SIZE SRUN_SEGMENT_SIZE", job_only=True),
    _flag("spread-segments", "spread_segments", "put no two segments in one base block", job_only=True),
    _flag("consolidate-segments", "consolidate_segments", "put all segments in one larger block", job_only=True),
    _option("switch-wait=time", "switch_wait", parsers.seconds, "only how long to wait for that", "*WAIT4SWITCH", is_extension=True, job_only=True),
    _option("reservation=names", "reservation", values.parse_text, "run within this reservation", "*RESERVATION", job_only=True),
    _flag("contiguous", "contiguous", "take nodes that follow one another"),
    _flag("spread-job", "spread", "spread the tasks over as many nodes as possible", "*SPREAD_JOB"),
    _flag("use-min-nodes", "use_min_nodes", "prefer the fewest nodes of a range", "*USE_MIN_NODES"),
    _option("k,no-kill=off", "no_kill", values.parse_boolean, "go on when one of the nodes fails", "*NO_KILL", implicit_value="on"),
)
_QUEUEING = (
    _option("J,job-name=name", "name", values.parse_text, "name of the job", "SBATCH_JOB_NAME SLURM_JOB_NAME"),
    _option("t,time=time", "time_limit", parsers.duration, "time limit, as minutes or [days-]hours:minutes:seconds", "*TIMELIMIT"),
    _option("time-min=time", "time_min", parsers.duration, "least time limit to accept", job_only=True),
    _option("b,begin=time", "begin", parsers.point_in_time, "do not start before this", job_only=True),
    _option("deadline=time", "deadline", parsers.point_in_time, "give up if the job cannot end before this", job_only=True),
    _option("d,dependency=list", "", parsers.dependency, "wait for other jobs, as in afterok:12", "SLURM_DEPENDENCY", job_only=True),
    _flag("H,hold", "hold", "submit it held", job_only=True),
    _option("nice=value", "nice", parsers.nice, "lower the priority by this much (100)", implicit_value="100", job_only=True),
    _option("priority=value", "priority", parsers.priority, "set the priority (administrators)", job_only=True),
    _option("signal=[B:]sig[@time]", "warning", parsers.warning_signal, "send a signal this many seconds before the time limit", "*SIGNAL", job_only=True),
    _option("mail-type=list", "mail_types", parsers.mail_types, "events to mail about: BEGIN, END, FAIL, ALL and others", job_only=True),
    _option("mail-user=address", "mail_user", values.parse_text, "who gets the mail", job_only=True),
    _option("A,account=name", "account", values.parse_text, "account to charge", "*ACCOUNT", job_only=True),
    _option("q,qos=qos", "qos", values.parse_text, "quality of service", "*QOS", job_only=True),
    _option("L,licenses=list", "", parsers.licenses, "licences, as name[:count] joined by , (all) or | (any)", job_only=True),
    _option("wckey=key", "wckey", values.parse_text, "workload key to record the job under", "*WCKEY", job_only=True),
    _option("comment=text", "comment", values.parse_text, "any text", job_only=True),
    _option("network=text", "network", values.parse_text, "recorded, and passed on as SLURM_NETWORK", "*NETWORK"),
    _option("acctg-freq=task=secs", "sample_interval", parsers.sample_interval, "sample the tasks' use this often", "*ACCTG_FREQ", takes_context=True),
    _option("extra=text", "extra", values.parse_text, "any further text", job_only=True),
    _option("D,chdir=directory", "work_dir", parsers.path, "working directory", "SLURM_REMOTE_CWD SLURM_WORKING_DIR"),
    _option("M,clusters=names", "clusters", values.parse_list, "this cluster's name, or all", "*CLUSTERS SLURM_CLUSTERS", aliases=("cluster",)),
    _flag("s,oversubscribe", "oversubscribe", "share CPUs with other jobs, where the partition allows it", job_only=True),
    _flag("stepmgr", "", "allow asynchronous steps, as every job does"),
    _flag("Q,quiet", "", "print errors only"),
    _flag("v,verbose", "", "say more; repeat for more still", "*DEBUG", accumulates=True),
    _flag("test-only", "", "say when the job could start, and submit nothing", commands=[SBATCH, SRUN]),
    _option("I,immediate=secs", "immediate", parsers.count, "give up unless it starts within this time", "*IMMEDIATE", commands=[SALLOC, SRUN], implicit_value="1"),
)
_STREAMS_AND_ENVIRONMENT = (
    _option("i,input=in", "stdin", parsers.path, "file for standard input", "SBATCH_INPUT SRUN_INPUT SLURM_STDINMODE", commands=[SBATCH, SRUN]),
    _option("o,output=out", "stdout", parsers.path, "file for standard output, with patterns such as %j", "SBATCH_OUTPUT SRUN_OUTPUT SLURM_STDOUTMODE", commands=[SBATCH, SRUN]),
    _option("e,error=err", "stderr", parsers.path, "file for standard error", "SBATCH_ERROR SRUN_ERROR SLURM_STDERRMODE", commands=[SBATCH, SRUN]),
    _option("open-mode=mode", "append", parsers.open_mode, "append or truncate", "*OPEN_MODE", commands=[SBATCH, SRUN]),
    _option("export=names", "export", str, "variables to pass on: ALL, NONE, NIL or a list", "SBATCH_EXPORT SRUN_EXPORT_ENV SLURM_EXPORT_ENV", commands=[SBATCH, SRUN]),
    _option("x11=nodes", "", values.one_of("all", "first", "last"), "show windows on your display, from all, the first or the last of the nodes", "SLURM_JOB_X11", commands=[SALLOC, SRUN], implicit_value="all"),
    _option("propagate=limits", "propagate", parsers.propagated_limits, "resource limits to pass on", commands=[SBATCH, SRUN], implicit_value="all"),
)
_CONTAINERS = (
    _option("container=bundle", "container_bundle", container.parse_bundle, "run in this OCI bundle, as oci.conf says", "SBATCH_CONTAINER SALLOC_CONTAINER SRUN_CONTAINER", takes_context=True),
    _option("container-id=id", "container_id", values.parse_text, "a name to record for that container", "SBATCH_CONTAINER_ID SALLOC_CONTAINER_ID SRUN_CONTAINER_ID"),
    _option("container-image=image", "container_image", container.parse_image, "run in this image: [REGISTRY#]IMAGE[:TAG], or a path", "PYXIS_CONTAINER_IMAGE", takes_context=True, is_extension=True),
    _option("container-mounts=list", "container_mounts", container.parse_mounts, "directories and files to mount, as SOURCE[:TARGET[:ro]]", "PYXIS_CONTAINER_MOUNTS", takes_context=True, accumulates=True, is_extension=True),
    _option("container-workdir=path", "container_work_dir", container.parse_work_dir, "working directory in the container", "PYXIS_CONTAINER_WORKDIR", is_extension=True),
    _option("container-env=names", "container_job_variables", container.parse_variable_names, "variables whose value in the job beats the image's", "PYXIS_CONTAINER_ENV", accumulates=True, is_extension=True),
    _option("container-name=name", "container_name", container.parse_name, "keep the container on its node under this name, or use the one kept", "PYXIS_CONTAINER_NAME", is_extension=True),
    _option("container-engine=name", "container_engine", values.one_of(*ENGINES), "apptainer or podman; by default the first that the node has", is_extension=True),
    _flag("container-mount-home", "container_mount_home", "mount your home directory, as by default", "PYXIS_CONTAINER_MOUNT_HOME", has_opposite=True, is_extension=True),
    _flag("no-container-mount-home", "container_mount_home", "do not mount it", flag_value=False, is_extension=True),
    _flag("container-remap-root", "container_remap_root", "appear as root in the container, with no more rights", "PYXIS_CONTAINER_REMAP_ROOT", has_opposite=True, is_extension=True),
    _flag("no-container-remap-root", "container_remap_root", "appear as yourself, as by default", flag_value=False, is_extension=True),
    _flag("container-writable", "container_writable", "allow changes to the container's files, as by default", "PYXIS_CONTAINER_WRITABLE", has_opposite=True, is_extension=True),
    _flag("container-readonly", "container_writable", "allow none", "PYXIS_CONTAINER_READONLY", flag_value=False, has_opposite=True, is_extension=True),
    _flag("no-container-entrypoint", "", "do not run the image's entry point, which is never run", is_extension=True),
)
_FOR_SBATCH = (
    _option("a,array=indexes", "", parsers.array, "run as an array, as in 0-15:4%2", "*ARRAY_INX", commands=[SBATCH]),
    _option("wrap=command", "", str, "run this shell command, and no script", commands=[SBATCH]),
    _flag("W,wait", "", "wait for the job, and exit with its status", "*WAIT", commands=[SBATCH]),
    _flag("parsable", "", "print only the job's id", commands=[SBATCH]),
    _option("requeue=expedite", "requeue", parsers.requeue, "allow the job to be requeued", "*REQUEUE", commands=[SBATCH], implicit_value=""),
    _flag("no-requeue", "requeue", "never requeue the job", "*NO_REQUEUE", commands=[SBATCH], flag_value=False),
    _option("retry=count", "retries", retry.parse_count, "run the job again after a failure, up to this many times", commands=[SBATCH], is_extension=True),
    _option("retry-on=list", "retry_on", retry.parse_causes, "only after these: failure, oom, timeout or node", commands=[SBATCH], is_extension=True),
    _option("retry-grow=list", "retry_grow", retry.parse_growth, "multiply what ran out, as in mem:2,time:1.5", commands=[SBATCH], is_extension=True),
    _flag("snapshot", "", "run from a frozen copy of the git work tree", commands=[SBATCH], is_extension=True),
    _option("notify=URL", "", notify.parse_url, "send a summary to this Apprise URL when the job or array ends; repeatable", "*NOTIFY", commands=[SBATCH], is_extension=True, accumulates=True),
    _option("kill-on-invalid-dep=yes|no", "kill_on_invalid_dependency", values.parse_boolean, "cancel it if a dependency can never be met", commands=[SBATCH]),
    _option("export-file=file", "", parsers.path_or_descriptor, "file or descriptor with the environment, separated by NULs", commands=[SBATCH]),
    _option("get-user-env=mode", "", str, "start from a login environment", "*GET_USER_ENV", commands=[SBATCH], implicit_value=""),
    _option("batch=list", "batch_features", parsers.constraint, "run the script on a node with these of the --constraint's features", "*BATCH", commands=[SBATCH]),
    _option("uid=user", "", parsers.user, "submit as this user (root only)", commands=[SBATCH]),
    _option("gid=group", "", parsers.group, "submit with this group (root only)", commands=[SBATCH]),
    _flag("ignore-pbs", "", "ignore #PBS and #BSUB lines", "*IGNORE_PBS", commands=[SBATCH]),
    _option("wait-all-nodes=0|1", "", values.parse_boolean, "as if 1: a job starts only when all its nodes are ready", "*WAIT_ALL_NODES", commands=[SBATCH, SALLOC]),
)
_FOR_SALLOC = (
    _option("K,kill-command=signal", "", parsers.kill_command_signal, "signal the command when the allocation is revoked", "*KILL_CMD", commands=[SALLOC], implicit_value=""),
    _flag("no-shell", "", "exit once the nodes are allocated, and run nothing", commands=[SALLOC]),
    _flag("bell", "", "ring the terminal's bell when the allocation is granted", "*BELL", commands=[SALLOC]),
    _flag("no-bell", "", "never ring it", "*NO_BELL", commands=[SALLOC]),
)
_FOR_SRUN = (
    _option("jobid=id", "", values.parse_job_ref, "run in this job's allocation", "SLURM_JOB_ID SLURM_JOBID", commands=[SRUN]),
    _option("het-group=list", "", parsers.het_groups, "run in these components of a heterogeneous job, as in 0,2-3", commands=[SRUN], aliases=("pack-group",)),
    _flag("exact", "exact", "take only the CPUs asked for, so that other steps can run", "*EXACT", commands=[SRUN]),
    _flag("overlap", "overlap", "share resources with other steps", "*OVERLAP", commands=[SRUN]),
    _flag("external-launcher", "external", "see the whole allocation, and hold none of it", commands=[SRUN]),
    _flag("interactive", "interactive", "for InteractiveStepOptions: one task on the job's first node, which holds nothing", commands=[SRUN]),
    _option("r,relative=n", "relative", parsers.count, "start from this node of the job", commands=[SRUN]),
    _flag("l,label", "label", "put the task's number before each line", "*LABELIO", commands=[SRUN]),
    _flag("u,unbuffered", "unbuffered", "pass output on at once", "*UNBUFFEREDIO", commands=[SRUN]),
    _option("pty=fd", "", parsers.count, "run task 0 in a terminal", commands=[SRUN], implicit_value="0"),
    _flag("multi-prog", "", "the operand is a file of programs, by task", commands=[SRUN]),
    _flag("debugger-test", "", "list each task's program, and launch nothing", commands=[SRUN]),
    _option("mpi=type", "mpi", task_options.mpi_type, "pmix, pmi2, none or list; by default pmi2 only for a command linked to MPICH", "*MPI_TYPE", commands=[SRUN]),
    _option("bcast=path", "", os.fsencode, "copy the executable to the nodes, to this file or directory/", "*BCAST", commands=[SRUN], implicit_value=""),
    _option("bcast-exclude=dirs", "", task_options.excluded_directories, "send no library from these directories; or NONE", "*BCAST_EXCLUDE", commands=[SRUN]),
    _option("send-libs=yes|no", "", values.parse_boolean, "with --bcast, also copy the shared libraries", "*SEND_LIBS", commands=[SRUN], implicit_value="yes"),
    _option("compress=type", "", task_options.compression, "with --bcast, compress on the way: lz4 or none", "*COMPRESS", commands=[SRUN], implicit_value=""),
    _option("cpu-bind=type", "cpu_bind", parsers.cpu_bind, "[verbose,]none, threads, cores, sockets, ldoms, map_cpu:list, mask_cpu:list, map_ldom:list or mask_ldom:list", "*CPU_BIND", commands=[SRUN], aliases=("cpu_bind",), has_value_help=True),
    _option("K,kill-on-bad-exit=0|1", "kill_on_bad_exit", parsers.number_or_boolean, "end the step when any task fails", "*KILL_BAD_EXIT", commands=[SRUN], implicit_value="1"),
    _option("W,wait=secs", "wait", parsers.count, "end the step this long after its first task ends", "*WAIT", commands=[SRUN]),
    _flag("wait-for-children", "wait_for_children", "a task ends only when all its processes have", commands=[SRUN]),
    _flag("async", "asynchronous", "submit the step and return at once; swait waits for it", commands=[SRUN]),
    _flag("parsable", "", "with --async, print only the step's id", commands=[SRUN]),
    _option("slurmd-debug=level", "slurmd_debug", values.one_of(*LOG_LEVELS, *digits), "show what the nodes do: verbose or debug", "SLURMD_DEBUG", commands=[SRUN]),
    _option("resv-ports=count", "port_count", lambda text: parsers.count(text) if text else None, "ports to reserve on each node, from MpiParams=ports", "SLURM_RESV_PORTS", commands=[SRUN], implicit_value=""),
    _flag("E,preserve-env", "keep_counts", "leave SLURM_NNODES and SLURM_NTASKS as they are", commands=[SRUN]),
    _flag("X,disable-status", "", "pass Ctrl-C on to the tasks", "*DISABLE_STATUS", commands=[SRUN]),
    _flag("quit-on-interrupt", "", "end the step at the first Ctrl-C", commands=[SRUN]),
    _option("ignore-signals=list", "", parsers.signals, "signals not to pass on", commands=[SRUN]),
    _option("prolog=program", "", str, "run this here before the step", "*PROLOG", commands=[SRUN]),
    _option("epilog=program", "", str, "run this here after the step", "*EPILOG", commands=[SRUN]),
    _option("task-prolog=program", "task_prolog", parsers.path, "run this before each task", "*TASK_PROLOG", commands=[SRUN]),
    _option("task-epilog=program", "task_epilog", parsers.path, "run this after each task", "*TASK_EPILOG", commands=[SRUN]),
)
_NO_EFFECT = (
    _no_effect("profile=type", "only totals and peaks of use are kept", "*PROFILE"),
    _no_effect("cpu-freq=spec", "CPU clocks are left as they are", "SLURM_CPU_FREQ_REQ"),
    _no_effect("mem-update=spec", "limits are fixed at a step's start"),
    _no_effect("mcs-label=label", "there are no MCS labels"),
    _no_effect("delay-boot=minutes", "nodes are not rebooted", "*DELAY_BOOT"),
    _no_effect("S,core-spec=n", "no cores are set aside", "*CORE_SPEC"),
    _no_effect("thread-spec=n", "no cores are set aside", "*THREAD_SPEC"),
    _no_effect("T,threads=n", "launches need no tuning", "*THREADS", commands=[SRUN]),
    _no_effect("treewidth=n", "launches need no tuning", commands=[SRUN]),
    _no_effect("msg-timeout=secs", "launches need no tuning", commands=[SRUN]),
)
_REFUSED = (
    _refused("bb=spec", "there are no burst buffers", "*BURST_BUFFER"),
    _refused("bbf=file", "there are no burst buffers"),
    _refused("cluster-constraint=list", "there is no federation"),
    _refused("container-type=type", "use --container or --container-image", "SBATCH_CONTAINER_TYPE SALLOC_CONTAINER_TYPE SRUN_CONTAINER_TYPE"),
    _unimplemented("container-entrypoint", "PYXIS_CONTAINER_ENTRYPOINT", refused="put the entry point before your command", is_extension=True),
    _unimplemented("container-entrypoint-log", "PYXIS_CONTAINER_ENTRYPOINT_LOG", refused="put the entry point before your command", is_extension=True),
    _unimplemented("container-save=path", "PYXIS_CONTAINER_SAVE", refused="--container-name keeps a container on its node", is_extension=True),
    _unimplemented("container-unshare=list", "PYXIS_CONTAINER_UNSHARE", refused="a container shares its node's network, IPC and host name", is_extension=True),
    _refused("resources=list", "use --licenses"),
    _refused("resv-ports[=count]", "only steps reserve ports; give it to srun", commands=[SBATCH, SALLOC]),
    _refused("reboot", "nodes are not rebooted"),
    _refused("Z,no-allocate", "every step needs an allocation", commands=[SRUN]),
)
# fmt: on

_BY_HEADING = {
    "Consumable resources": _TASKS_CPUS_AND_MEMORY,
    "GPU scheduling options": _GPUS,
    "Constraint options": _NODE_CHOICE,
    "Queueing options": _QUEUEING,
    "Streams and environment": _STREAMS_AND_ENVIRONMENT,
    "Container options": _CONTAINERS,
    "Batch options": _FOR_SBATCH,
    "Allocation options": _FOR_SALLOC,
    "Parallel run options": _FOR_SRUN,
}
JOB_OPTIONS = (*chain(*_BY_HEADING.values()), *_NO_EFFECT, *_REFUSED)
HELP_HEADINGS = {option.name: heading for heading, options in _BY_HEADING.items() for option in options}


def options_of(command: str) -> tuple[Option, ...]:
    """The rows that one command has, each with the variables that this command reads."""
    options = [_for_command(option, command) for option in JOB_OPTIONS if command in option.commands]
    return (*options, *help_options("h"))


def _for_command(option: JobOption, command: str) -> JobOption:
    if not option.variables:
        return option
    prefixes = _VARIABLE_PREFIXES[command]
    names = [name.replace("*", prefixes[0]) for name in option.variables]
    own_names = [name for name in names if name.startswith((*prefixes, *_PREFIXES_OF_ALL_COMMANDS))]
    return replace(option, variables=tuple(own_names))


def record_fields(table: OptionTable, option_values: OptionValues) -> RecordFields:
    """The fields that these options set.

    An option for a single field beats one that sets several, whatever their order: --threads-per-core beats --hint.
    """
    fields: RecordFields = {}
    for value in option_values.values():
        if isinstance(value, dict):
            fields |= value
    for name, value in option_values.items():
        option = table.by_name[name]
        if not isinstance(option, JobOption) or not option.field:
            continue
        if not option.is_flag:
            fields[option.field] = value
        elif value:  # a flag's variable can turn it off
            fields[option.field] = option.flag_value
        elif option.has_opposite:
            fields[option.field] = not option.flag_value
    return fields
