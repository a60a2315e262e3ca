"""The options of sbatch, salloc and srun. This one table feeds command lines, #SBATCH lines, variables and help."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from batchyard.client import values as v
from batchyard.client.options import Option, help_options
from batchyard.client.submit import parsers as p
from batchyard.conf.values.signals import parse_signal
from batchyard.sched.model.resources import PLACEMENT_TYPES

_PREFIXES = {"sbatch": ("SBATCH_",), "salloc": ("SALLOC_",), "srun": ("SLURM_", "SRUN_", "SLURMD_")}
_EVERYONE_S = ("SLURM_HINT", "SLURM_CLUSTERS")
_LETTERS = {"sbatch": "b", "salloc": "a", "srun": "r"}


@dataclass(frozen=True)
class JobOption(Option):
    """`commands` has b for sbatch, a for salloc and r for srun. A variable's `*` stands for the command's prefix."""

    commands: str = "bar"
    field: str = ""  # that it sets; a parser that gives a dictionary names its own
    to: bool = True  # what a flag sets its field to


def _option(
    spelling: str,
    field: str,
    parse: Callable[[str], Any],
    help: str,
    variables: str = "",
    commands: str = "bar",
    **more: Any,
) -> JobOption:
    """The spelling is as in `N,nodes=count`; a flag has no `=`."""
    letter, _, long = spelling.rpartition(",")
    name, _, value = long.partition("=")
    return JobOption(
        name, letter, value, help, parse, variables=tuple(variables.split()), commands=commands, field=field, **more
    )


def _flag(spelling: str, field: str, help: str, variables: str = "", commands: str = "bar", **more: Any) -> JobOption:
    return _option(spelling, field, str, help, variables, commands, **more)


def _group(spellings: str, commands: str = "bar", **status: str) -> list[JobOption]:
    """Options that do nothing here, for one reason. A `?` makes the value optional, and `$` starts each variable."""
    options = []
    for entry in spellings.split():
        spelling, *variables = entry.split("$")
        bare = "" if spelling.endswith("?") else None
        parse = str if bare is None else lambda text: text or "yes"  # an empty value, as in -L '', asks for nothing
        options.append(
            _option(spelling.rstrip("?"), "", parse, "", " ".join(variables), commands, implicit_value=bare, **status)
        )
    return options


# fmt: off
_SHAPE = (
    _option("N,nodes=N", "", p.node_count, "number of nodes, or a range min-max", "SLURM_JOB_NUM_NODES SLURM_NNODES"),
    _option("n,ntasks=ntasks", "ntasks", p.positive, "number of tasks", "SLURM_NTASKS SLURM_NPROCS"),
    _option("c,cpus-per-task=ncpus", "cpus_per_task", p.positive, "CPUs for each task", "SRUN_CPUS_PER_TASK SLURM_CPUS_PER_TASK"),
    _option("ntasks-per-node=n", "ntasks_per_node", p.count, "tasks on each node; with -n, the most", "SLURM_NTASKS_PER_NODE", aliases=("tasks-per-node",)),
    _option("ntasks-per-socket=n", "ntasks_per_socket", p.count, "tasks for each socket", "SLURM_NTASKS_PER_SOCKET"),
    _option("ntasks-per-core=n", "ntasks_per_core", p.count, "most tasks on one core", "SLURM_NTASKS_PER_CORE"),
    _option("mincpus=n", "min_cpus", p.count, "least CPUs on each node"),
    _option("mem=MB", "mem_per_node", p.memory, "memory on each node; 0 is all of it", "*MEM_PER_NODE"),
    _option("mem-per-cpu=MB", "mem_per_cpu", p.memory, "memory for each CPU", "*MEM_PER_CPU"),
    _option("tmp=MB", "tmp_disk", p.memory, "least temporary disk on each node"),
    _option("sockets-per-node=S", "sockets_per_node", p.count, "only nodes with this many sockets"),
    _option("cores-per-socket=C", "cores_per_socket", p.count, "only nodes with this many cores in a socket"),
    _option("threads-per-core=T", "threads_per_core", p.count, "threads to use in each core", "*THREADS_PER_CORE"),
    _option("B,extra-node-info=S[:C[:T]]", "", p.node_info, "the three options above, in one"),
    _option("hint=type", "", p.hint, "compute_bound, memory_bound, multithread or nomultithread", "*HINT SLURM_HINT"),
    _option("m,distribution=type", "", p.distribution, "block, cyclic, plane=size or arbitrary[,pack]", "SBATCH_DISTRIBUTION SLURM_DISTRIBUTION"),
    _option("exclusive=user", "", p.exclusive, "share no node with other jobs, or with other users; for a step, --exact", "*EXCLUSIVE", implicit_value=""),
    _flag("O,overcommit", "overcommit", "allow more tasks than CPUs", "*OVERCOMMIT"),
)
_GPUS = (
    _option("G,gpus=n", "gres_per_job", p.gpus, "GPUs in all, as [type:]count; 0.5 is half of one", "*GPUS"),
    _option("gpus-per-node=n", "gpus_per_node", p.gpus, "GPUs on each node", "*GPUS_PER_NODE"),
    _option("gpus-per-socket=n", "gres_per_socket", p.gpus, "GPUs for each socket"),
    _option("gpus-per-task=n", "gres_per_task", p.gpus, "GPUs for each task, which sees only its own", "*GPUS_PER_TASK"),
    _option("gres=list", "", p.gres, "generic resources on each node, as name[:type][:count]", "SLURM_STEP_GRES *GRES"),
    _option("tres-per-task=list", "", p.tres_per_task, "resources for each task, as in cpu=4,gres/gpu=1", "*TRES_PER_TASK"),
    _option("cpus-per-gpu=n", "cpus_per_gpu", p.positive, "CPUs for each GPU", "*CPUS_PER_GPU"),
    _option("mem-per-gpu=MB", "mem_per_gpu", p.memory, "memory for each GPU", "*MEM_PER_GPU"),
    _option("ntasks-per-gpu=n", "ntasks_per_gpu", p.positive, "tasks for each GPU", "SLURM_NTASKS_PER_GPU"),
    _option("gpu-bind=type", "tres_bind", p.gpu_bind, "none, closest, per_task:n, single:n, map_gpu:list or mask_gpu:list", "*GPU_BIND"),
    _option("tres-bind=spec", "tres_bind", p.tres_bind, "the same, as gres/gpu:type", "*TRES_BIND"),
    _option("gres-flags=list", "gres_flags", p.gres_flags, "enforce-binding, disable-binding, one-task-per-sharing and others", "*GRES_FLAGS"),
    _option("gpu-mem=MB", "gpu_memory", p.memory, "only GPUs with this much memory, the smallest first", is_extension=True),
    _option("gpu-freq=spec", "tres_freq", lambda text: f"gpu:{v.parse_text(text)}", "", "*GPU_FREQ", no_effect="GPU clocks are left as they are"),
)
_NODES = (
    _option("p,partition=names", "partitions", v.parse_list, "partition, or several to take the first that is free", "*PARTITION"),
    _option("w,nodelist=hosts", "nodelist", v.parse_nodes, "nodes to include, or a file of them"),
    _option("F,nodefile=file", "nodelist", p.node_file, "a file of nodes to include"),
    _option("x,exclude=hosts", "exclude", v.parse_nodes, "nodes to stay off"),
    _option("C,constraint=list", "constraint", p.constraint, "features that the nodes must have", "*CONSTRAINT"),
    _option("prefer=list", "prefer", p.constraint, "features to try for first"),
    _option("select=selector", "selector", p.selector, "labels that the nodes must have, as in 'region=in(a,b) market=!spot'", is_extension=True),
    _option("fallback=selector", "fallbacks", p.fallback, "the next selector to try; may be repeated", accumulates=True, is_extension=True),
    _option("fallback-after=time", "fallback_after", p.wait, "also try the next one after waiting this long", is_extension=True),
    _option("placement=type", "placement", v.one_of(*PLACEMENT_TYPES), "pack, spread, strict-pack or strict-spread", is_extension=True),
    _option("switches=count[@time]", "", p.switches, "most leaf switches, and how long to wait for that", "*REQ_SWITCH"),
    _option("reservation=names", "reservation", v.parse_text, "run within this reservation", "*RESERVATION"),
    _flag("contiguous", "contiguous", "take nodes that follow one another"),
    _flag("spread-job", "spread", "spread the tasks over as many nodes as possible", "*SPREAD_JOB"),
    _flag("use-min-nodes", "use_min_nodes", "prefer the fewest nodes of a range", "*USE_MIN_NODES"),
    _option("k,no-kill=off", "no_kill", v.parse_boolean, "go on when one of the nodes fails", "*NO_KILL", implicit_value="on"),
)
_JOB = (
    _option("J,job-name=name", "name", v.parse_text, "name of the job", "SBATCH_JOB_NAME SLURM_JOB_NAME"),
    _option("t,time=time", "time_limit", p.duration, "time limit, as minutes or [days-]hours:minutes:seconds", "*TIMELIMIT"),
    _option("time-min=time", "time_min", p.duration, "least time limit to accept"),
    _option("b,begin=time", "begin", p.point_in_time, "do not start before this"),
    _option("deadline=time", "deadline", p.point_in_time, "give up if the job cannot end before this"),
    _option("d,dependency=list", "", p.dependency, "wait for other jobs, as in afterok:12", "SLURM_DEPENDENCY"),
    _flag("H,hold", "hold", "submit it held"),
    _option("nice=value", "nice", v.parse_integer, "lower the priority by this much (100)", implicit_value="100"),
    _option("priority=value", "priority", p.priority, "set the priority (administrators)"),
    _option("signal=[B:]sig[@time]", "warning", p.warning_signal, "send a signal this many seconds before the time limit", "*SIGNAL"),
    _option("mail-type=list", "mail_types", p.mail_types, "events to mail about: BEGIN, END, FAIL, ALL and others"),
    _option("mail-user=address", "mail_user", v.parse_text, "who gets the mail"),
    _option("A,account=name", "account", v.parse_text, "account to charge", "*ACCOUNT"),
    _option("q,qos=qos", "qos", v.parse_text, "quality of service", "*QOS"),
    _option("L,licenses=list", "", p.licenses, "licences, as name[:count] joined by , (all) or | (any)"),
    _option("wckey=key", "wckey", v.parse_text, "workload key to record the job under", "*WCKEY"),
    _option("comment=text", "comment", v.parse_text, "any text"),
    _option("extra=text", "extra", v.parse_text, "any further text"),
    _option("D,chdir=folder", "work_dir", p.path, "working folder", "SLURM_REMOTE_CWD SLURM_WORKING_DIR"),
    _option("M,clusters=names", "clusters", v.parse_list, "this cluster's name, or all", "*CLUSTERS SLURM_CLUSTERS", aliases=("cluster",)),
    _flag("s,oversubscribe", "oversubscribe", "share CPUs with other jobs, where the partition allows it"),
    _flag("Q,quiet", "", "print errors only"),
    _flag("v,verbose", "", "say more; repeat for more still", "*DEBUG", accumulates=True),
    _flag("test-only", "", "say when the job could start, and submit nothing", commands="br"),
    _option("I,immediate=secs", "immediate", p.count, "give up unless it starts within this time", "*IMMEDIATE", "ar", implicit_value="1"),
)
_STREAMS = (
    _option("i,input=in", "stdin", p.path, "file for standard input", "SBATCH_INPUT SRUN_INPUT SLURM_STDINMODE", "br"),
    _option("o,output=out", "stdout", p.path, "file for standard output, with patterns such as %j", "SBATCH_OUTPUT SRUN_OUTPUT SLURM_STDOUTMODE", "br"),
    _option("e,error=err", "stderr", p.path, "file for standard error", "SBATCH_ERROR SRUN_ERROR SLURM_STDERRMODE", "br"),
    _option("open-mode=mode", "append", p.append, "append or truncate", "*OPEN_MODE", "br"),
    _option("export=names", "export", str, "variables to pass on: ALL, NONE, NIL or a list", "SBATCH_EXPORT SRUN_EXPORT_ENV SLURM_EXPORT_ENV", "br"),
    _option("propagate=limits", "propagate", p.propagate, "resource limits to pass on", commands="br", implicit_value="all"),
)
_SBATCH = (
    _option("a,array=indexes", "", p.array, "run as an array, as in 0-15:4%2", "*ARRAY_INX", "b"),
    _option("wrap=command", "", str, "run this shell command, and no script", commands="b"),
    _flag("W,wait", "", "wait for the job, and exit with its status", "*WAIT", "b"),
    _flag("parsable", "", "print only the job's id", commands="b"),
    _option("requeue=expedite", "requeue", p.requeue, "allow the job to be requeued", "*REQUEUE", "b", implicit_value=""),
    _flag("no-requeue", "requeue", "never requeue the job", "*NO_REQUEUE", "b", to=False),
    _option("kill-on-invalid-dep=yes|no", "kill_on_invalid_dependency", v.parse_boolean, "cancel it if a dependency can never be met", commands="b"),
    _option("export-file=file", "", p.file_or_descriptor, "file or descriptor with the environment, separated by NULs", commands="b"),
    _option("get-user-env=mode", "", str, "start from a login environment", "*GET_USER_ENV", "b", implicit_value=""),
    _flag("ignore-pbs", "", "ignore #PBS and #BSUB lines", "*IGNORE_PBS", "b"),
    _option("wait-all-nodes=0|1", "", v.parse_boolean, "as if 1: a job starts only when all its nodes are ready", "*WAIT_ALL_NODES", "ba"),
)
_SALLOC = (
    _option("K,kill-command=signal", "", lambda text: parse_signal(text) if text else 0, "signal the command when the allocation is revoked", "*KILL_CMD", "a", implicit_value=""),
    _flag("no-shell", "", "exit once the nodes are allocated, and run nothing", commands="a"),
    _flag("bell", "", "ring the terminal's bell when the allocation is granted", "*BELL", "a"),
    _flag("no-bell", "", "never ring it", "*NO_BELL", "a"),
)
_SRUN = (
    _option("jobid=id", "", v.parse_job_ref, "run in this job's allocation", "SLURM_JOB_ID SLURM_JOBID", "r"),
    _flag("exact", "exact", "take only the CPUs asked for, so that other steps can run", "*EXACT", "r"),
    _flag("overlap", "overlap", "share resources with other steps", "*OVERLAP", "r"),
    _flag("external-launcher", "external", "see the whole allocation, and hold none of it", commands="r"),
    _flag("interactive", "interactive", "for InteractiveStepOptions: one task on the job's first node, which holds nothing", commands="r"),
    _option("r,relative=n", "relative", p.count, "start from this node of the job", commands="r"),
    _flag("l,label", "label", "put the task's number before each line", "*LABELIO", "r"),
    _flag("u,unbuffered", "unbuffered", "pass output on at once", "*UNBUFFEREDIO", "r"),
    _option("pty=fd", "", p.count, "run task 0 in a terminal", commands="r", implicit_value="0"),
    _flag("multi-prog", "", "the operand is a file of programs, by task", commands="r"),
    _flag("debugger-test", "", "list each task's program, and launch nothing", commands="r"),
    _option("mpi=type", "mpi", p.mpi, "pmi2, none or list; by default pmi2 only for a command linked to MPICH", "*MPI_TYPE", "r"),
    _option("cpu-bind=type", "cpu_bind", p.cpu_bind, "[verbose,]none, threads, cores, sockets, map_cpu:list or mask_cpu:list", "*CPU_BIND", "r", aliases=("cpu_bind",)),
    _option("K,kill-on-bad-exit=0|1", "kill_on_bad_exit", p.switch, "end the step when any task fails", "*KILL_BAD_EXIT", "r", implicit_value="1"),
    _option("W,wait=secs", "wait", p.count, "end the step this long after its first task ends", "*WAIT", "r"),
    _flag("E,preserve-env", "keep_counts", "leave SLURM_NNODES and SLURM_NTASKS as they are", commands="r"),
    _flag("X,disable-status", "", "pass Ctrl-C on to the tasks", "*DISABLE_STATUS", "r"),
    _flag("quit-on-interrupt", "", "end the step at the first Ctrl-C", commands="r"),
    _option("ignore-signals=list", "", p.signals, "signals not to pass on", commands="r"),
    _option("prolog=program", "", str, "run this here before the step", "*PROLOG", "r"),
    _option("epilog=program", "", str, "run this here after the step", "*EPILOG", "r"),
    _option("task-prolog=program", "task_prolog", p.path, "run this before each task", "*TASK_PROLOG", "r"),
    _option("task-epilog=program", "task_epilog", p.path, "run this after each task", "*TASK_EPILOG", "r"),
)
# fmt: on
_INERT = (
    *_group("acctg-freq=spec$*ACCTG_FREQ", no_effect="use is sampled as JobAcctGatherFrequency says"),
    *_group("profile=type$*PROFILE", no_effect="only totals and peaks of use are kept"),
    *_group("cpu-freq=spec$SLURM_CPU_FREQ_REQ", no_effect="CPU clocks are left as they are"),
    *_group("mem-bind=type$*MEM_BIND", no_effect="memory is not matched to CPUs"),
    *_group(
        "mem-update=spec oom-kill-step=0|1?$SLURM_OOMKILLSTEP",
        no_effect="limits are fixed at a step's start, and the kernel kills one process",
    ),
    *_group("consolidate-segments spread-segments", no_effect="there are no blocks or segments"),
    *_group("segment=size$*SEGMENT_SIZE$SRUN_SEGMENT_SIZE", no_effect="there are no blocks or segments"),
    *_group("network=type$*NETWORK stepmgr", no_effect="there is nothing here for it to choose"),
    *_group("delay-boot=minutes$*DELAY_BOOT", no_effect="nodes are not rebooted"),
    *_group("S,core-spec=n$*CORE_SPEC thread-spec=n$*THREAD_SPEC", no_effect="no cores are set aside"),
    *_group("T,threads=n$*THREADS treewidth=n msg-timeout=secs", "r", no_effect="launches need no tuning"),
    *_group("slurmd-debug=level$SLURMD_DEBUG", "r", no_effect="nodes report only errors"),
    *_group("compress=type?$*COMPRESS send-libs=yes|no?$*SEND_LIBS", "r", no_effect="files are not broadcast"),
    *_group("bcast-exclude=paths$*BCAST_EXCLUDE", "r", no_effect="files are not broadcast"),
)
_NO_CONTAINERS = "run the container's own command instead"
_REFUSED = (
    *_group("bb=spec$*BURST_BUFFER bbf=file", refused="there are no burst buffers"),
    *_group("cluster-constraint=list", refused="there is no federation"),
    *_group("container=path$SBATCH_CONTAINER$SALLOC_CONTAINER$SRUN_CONTAINER", refused=_NO_CONTAINERS),
    *_group("container-id=id container-type=type", refused=_NO_CONTAINERS),
    *_group("resources=list", refused="use --licenses"),
    *_group("mcs-label=label", refused="there are no MCS labels"),
    *_group("resv-ports=count?$SLURM_RESV_PORTS", refused="ports are not reserved"),
    *_group("reboot", refused="nodes are not rebooted"),
    *_group("x11=nodes?", "ar", refused="X11 is not forwarded"),
    *_group("uid=user gid=group", "b", refused="submit as that user, for example with sudo -u"),
    *_group("batch=list$*BATCH", "b", refused="the script always runs on the job's first node"),
    *_group("het-group=list", "r", refused="there are no heterogeneous jobs"),
    *_group("bcast=path?$*BCAST", "r", refused="files are not broadcast"),
    *_group("async parsable", "r", refused="put srun in the background instead"),
    *_group("wait-for-children", "r", refused="a task ends with its first process"),
    *_group("Z,no-allocate", "r", refused="every step needs an allocation"),
)
JOB_OPTIONS = _SHAPE + _GPUS + _NODES + _JOB + _STREAMS + _SBATCH + _SALLOC + _SRUN + _INERT + _REFUSED


def options_of(command: str) -> tuple[Option, ...]:
    prefixes = _PREFIXES[command]

    def own(option: JobOption) -> JobOption:
        names = (name.replace("*", prefixes[0]) for name in option.variables)
        return replace(option, variables=tuple(n for n in names if n.startswith(prefixes) or n in _EVERYONE_S))

    return (*(own(option) for option in JOB_OPTIONS if _LETTERS[command] in option.commands), *help_options("h"))
