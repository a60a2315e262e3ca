"""A step's part on this node: its tasks, and the command, environment, devices and CPUs of each.

All of it is worked out from the controller's LaunchStep before anything runs, and this module changes nothing on the
machine. A batch script, a prolog and an epilog are each a step with one task.

A task's environment is built in layers, of which a later one wins: the user's variables, the job's, the node's, the
step's, those that name the task's devices, and the task's own.
"""

import glob
import os
import resource
import socket
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.client.transport.codec import decoder
from batchyard.client.transport.program import Program
from batchyard.conf import accelerators
from batchyard.conf.records import Device
from batchyard.conf.values.binding import parse_cpu_binding, parse_tres_binding
from batchyard.daemon.slurmstepd.binding import TaskBinding, bind_tasks, describe_gres_binding
from batchyard.daemon.slurmstepd.context import SCRIPT_FILE, STEP_VARIABLE, NodeContext
from batchyard.daemon.slurmstepd.exec import ExecSpec, ResourceLimit, TaskFds
from batchyard.sched.model import environment, memory_fraction
from batchyard.sched.model.container import Container
from batchyard.sched.model.environment import Variables, devices_of, global_ids, gpu_fractions
from batchyard.sched.model.het_environment import het_variables
from batchyard.sched.model.job import Identity, Job
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.node_commands import LaunchStep
from batchyard.sched.model.payload import Payload
from batchyard.sched.model.resources import GpuFraction, NodeAllocation
from batchyard.sched.model.step import BATCH_STEP, EXTERN_STEP, HOOKS, INTERACTIVE_STEP, PROLOG_STEP, step_number
from batchyard.sched.model.topology import TopologyAddress

_decode_program = decoder(Program)
_RUN_EACH_ARGUMENT = 'for program do "$program" || exit; done'
_RLIMITS = {name.removeprefix("RLIMIT_").lower(): n for name, n in vars(resource).items() if name.startswith("RLIMIT_")}


class Task(NamedTuple):
    rank: int
    argv: list[bytes]
    environment: Variables
    cpus: set[int] | None = None  # the kernel's numbers, or None to leave the task unbound
    notices: Sequence[str] = ()  # lines for its stderr, such as those of a verbose binding


class LocalStep:
    """Raises OSError, ValueError, LookupError or MalformedMessage for a launch that makes no sense on this node."""

    def __init__(self, context: NodeContext, launch: LaunchStep) -> None:
        self.context = context
        self.job = launch.job
        self.step = launch.step
        self._topology_address = launch.topology_addresses.get(context.node, TopologyAddress())
        self.is_batch = self.step.id == BATCH_STEP
        self.is_hook = self.step.id in HOOKS  # the administrator's prolog or epilog
        self.is_extern = self.step.id == EXTERN_STEP
        self.directory = context.step_directory(self.step.key)
        self.node_id = self.step.nodes.index(context.node)
        self.layout = self.step.layout  # of all its components, if the step is heterogeneous
        self.allocation = self.step.placement[self.node_id]  # what the step holds on this node
        if self.allocation.resources.touched_devices.bit_length() > len(context.devices):
            raise OSError(f"{context.node} has fewer devices in its configuration than the controller has for it")
        self._gres = environment.held_gres(context.devices, self.allocation.resources)
        self.devices = devices_of(context.devices, self._gres)
        self.user: Identity | None = None if self.is_hook else self.job.owner  # None is the daemon's own
        self.script = b""  # of a batch job
        self.submitted_environment: Variables = {}  # the first layer of each task's

        if self.is_hook:
            self.program = Program(work_dir=b"/")
            self.tasks = [self._hook_task()]
        elif self.is_extern:
            self.program = Program(work_dir=b"/")
            self.tasks = []
        elif self.is_batch:
            payload = Payload.of(launch.blobs)
            self.script = payload.script
            self.program = _decode_program(payload.program)
            self.submitted_environment = self._unpack_submitted(payload)
            self.tasks = [self._batch_task(self._node_environment(), launch.het_components)]
        else:
            payload = Payload.of(launch.blobs)
            self.program = _decode_program(payload.program)
            self.submitted_environment = self._unpack_submitted(payload)
            self.tasks = self._srun_tasks(self._node_environment())

    @property
    def job_allocation(self) -> NodeAllocation:
        """What the whole job holds on this node."""
        return next((each for each in self.job.placement if each.node == self.context.node), self.allocation)

    @property
    def work_dir(self) -> bytes:
        return self.program.work_dir or self.job.spec.work_dir

    @property
    def sample_interval(self) -> int:
        """The seconds between two samples of the step's use; 0 is never. --acctg-freq goes before the conf."""
        for interval in (self.program.sample_interval, self.job.spec.sample_interval):
            if interval is not None:
                return interval
        return self.context.settings.sample_interval

    @property
    def oom_kill_step(self) -> bool:
        """Whether the whole step is killed when one of its processes runs out of memory."""
        if self.program.oom_kill_step is not None:
            return self.program.oom_kill_step
        return "oomkillstep" in self.context.settings.task_plugin_parameters and not self.is_hook

    @property
    def script_path(self) -> str:
        return os.path.join(self.directory, SCRIPT_FILE)

    @property
    def task_epilogs(self) -> list[bytes]:
        """The programs that run after each task: the user's, and then the administrator's."""
        if self.is_hook:
            return []
        return [path for path in (self.program.task_epilog, os.fsencode(self.context.settings.task_epilog)) if path]

    def denied_device_files(self) -> list[str]:
        """Under ConstrainDevices, the files of the devices that the step does not hold."""
        if not self.context.device_confinement:
            return []
        all_files = {path for device in self.context.devices for path in device.files}
        held_files = {path for device in self.devices for path in device.files}
        return sorted(path for path in all_files - held_files if os.path.exists(path))

    # What is executed

    def exec_spec(self, task: Task, fds: TaskFds) -> ExecSpec:
        prologs = self._task_prologs()
        return ExecSpec(
            argv=task.argv,
            environment=task.environment,
            fds=fds,
            user=self.user,
            work_dir=self.work_dir,
            requires_work_dir=self.is_batch,
            search_path=self.program.search_path,
            resource_limits=self._resource_limits,
            cpus=task.cpus,
            controlling_terminal=self.program.terminal is not None,
            login_environment=self.program.login_environment,
            commands_directory=self.context.commands_directory,
            notices=task.notices,
            prologs=prologs,
            prolog_variables=environment.resource_limit_variables(self.program.limits) if prologs else {},
            script_interpreter=_interpreter_of(self.script) if self.is_batch else None,
        )

    def epilog_spec(self, task: Task, epilog: bytes, fds: TaskFds) -> ExecSpec:
        """A task epilog has its task's environment, but is not bound to its CPUs, and has no prolog."""
        variables = task.environment | environment.resource_limit_variables(self.program.limits)
        variables["SLURM_SCRIPT_CONTEXT"] = "epilog_task"
        return replace(self.exec_spec(Task(task.rank, [epilog], variables), fds), prologs=())

    def service_spec(self, task: Task, fds: TaskFds) -> ExecSpec:
        """For a process of a runtime. It runs as the job's user, but takes nothing from the job's Program."""
        return ExecSpec(
            argv=task.argv,
            environment=task.environment,
            fds=fds,
            user=self.user,
            work_dir=b"/",
            requires_work_dir=True,
            search_path=b"",
            resource_limits=(),
            cpus=None,
            controlling_terminal=False,
            login_environment=False,
            commands_directory="",
            notices=(),
            prologs=(),
            script_interpreter=None,
        )

    def _task_prologs(self) -> list[bytes]:
        """The programs that run before each task: the administrator's, and then the user's."""
        if self.is_hook:
            return []
        return [path for path in (os.fsencode(self.context.settings.task_prolog), self.program.task_prolog) if path]

    @cached_property
    def _resource_limits(self) -> list[ResourceLimit]:
        """The submitter's soft limits that are propagated and differ from the supervisor's, within its hard limits."""
        limits = []
        for name, soft in self.program.limits.items():
            if name not in _RLIMITS or not self._propagates_limit(name):
                continue
            own_soft, hard = resource.getrlimit(_RLIMITS[name])
            if soft != own_soft:
                is_allowed = hard < 0 or 0 <= soft <= hard  # a negative limit is no limit
                limits.append(ResourceLimit(_RLIMITS[name], soft if is_allowed else hard, hard))
        return limits

    def _propagates_limit(self, name: str) -> bool:
        """--propagate goes before PropagateResourceLimitsExcept, and that before PropagateResourceLimits."""
        settings = self.context.settings
        if not self.program.propagate and settings.propagate_limits_except:
            return name not in settings.propagate_limits_except
        names = self.program.propagate or settings.propagate_limits
        return "all" in names or name in names

    # The tasks of an srun

    def _srun_tasks(self, node_environment: Variables) -> list[Task]:
        step_environment = node_environment | environment.step_variables(self.step, self.program.keep_counts)
        step_environment |= self.program.job_variables | self._srun_address_variables()
        if self.step.is_numbered:  # the steps of an interactive shell must inherit no distribution from it
            step_environment = environment.distribution_variables(self.step) | step_environment
        if name := self.submitted_environment.get("SLURM_JOB_NAME"):  # from srun's --job-name, or the script's export
            step_environment["SLURM_JOB_NAME"] = name
        if self.program.label:
            step_environment["SLURM_LABELIO"] = "1"
        ranks = self.step.ranks[self.node_id]
        bindings = bind_tasks(self.context, self.allocation, self.step.spec, self.program.cpu_bind, len(ranks))
        assigned = gpu_fractions(self.context.devices, (item for binding in bindings for item in binding.gres))
        tasks = []
        for local_id, (rank, binding) in enumerate(zip(ranks, bindings, strict=True)):
            variables = self._with_device_variables(step_environment, binding.gres, assigned)
            tasks.append(self._srun_task(rank, local_id, binding, variables))
        return tasks

    def _srun_task(self, rank: int, local_id: int, binding: TaskBinding, variables: Variables) -> Task:
        program = self.program
        variables["SLURM_PROCID"] = str(rank)
        variables["SLURM_LOCALID"] = str(local_id)
        if "SLURM_STEP_GPUS" in variables:  # as in Slurm, it names only the GPUs that the task is bound to
            variables["SLURM_STEP_GPUS"] = global_ids(self.context.devices, binding.gres)
        if program.pmi:
            variables["PMI_RANK"] = str(rank)
            variables["PMI_SIZE"] = str(self.layout.ntasks)
            variables["PMI_JOBID"] = f"{self.job.het_id or self.job.id}.{step_number(self.step.id)}"

        notices = list(self._device_notices(rank, binding.gres))
        verbose = parse_cpu_binding(program.cpu_bind).verbose
        mask = hex(sum(1 << cpu for cpu in binding.cpus)) if binding.cpus else ""
        if mask or program.cpu_bind:
            variables["SLURM_CPU_BIND_VERBOSE"] = "verbose" if verbose else "quiet"
            variables["SLURM_CPU_BIND_TYPE"] = "mask_cpu:" if mask else "none"
            variables["SLURM_CPU_BIND_LIST"] = mask
        if verbose:
            who = f"{self.context.node}, task {rank:2} {local_id:2}"
            notices.append(f"cpu-bind=MASK - {who}: mask {mask} set" if mask else f"cpu-bind=NONE - {who}: not bound")

        argv = program.argv_by_task[rank] if program.argv_by_task else program.argv
        return Task(rank, list(argv), variables, binding.cpus, notices)

    def _srun_address_variables(self) -> Variables:
        """srun may know its own host only by the controller's name, and these variables hold an address."""
        tunnel = self.program.srun.tunnel if self.program.srun else None
        if not tunnel:
            return {}
        try:
            address = socket.gethostbyname(tunnel.address)
        except OSError:  # it is an IPv6 address, or the tunnel will fail and say why
            return {}
        return {"SLURM_LAUNCH_NODE_IPADDR": address, "SLURM_SRUN_COMM_HOST": address}

    def _device_notices(self, rank: int, gres: list[GpuFraction]) -> Iterator[str]:
        """What a verbose --tres-bind reports, and a warning if one process cannot use these devices together."""
        node_devices = self.context.devices
        who = f"task {rank} on {self.context.node}"
        for name, binding in parse_tres_binding(self.step.spec.tres_bind).items():
            if binding.verbose:
                yield describe_gres_binding(self.context, name, gres, self._gres)
        if reason := accelerators.unusable_reason(node_devices, devices_of(node_devices, gres)):
            yield f"slurmstepd: warning: {who} has {reason}"

    # The one task of a batch script, a prolog or an epilog

    def _batch_task(self, node_environment: Variables, het_components: Sequence[Job]) -> Task:
        variables = node_environment | environment.allocation_variables(self.job)
        variables["SLURM_CPUS_ON_NODE"] = str(self.allocation.usable_cpu_count)
        variables |= environment.step_id_variables(BATCH_STEP)
        variables |= het_variables(het_components, self.context.settings.cluster_name)
        variables = self._with_device_variables(variables, self._gres, assigned={})
        variables |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "ENVIRONMENT": "BATCH", "HOSTNAME": self.context.node}
        variables.setdefault("TMPDIR", "/tmp")
        [binding] = bind_tasks(self.context, self.allocation, self.step.spec, cpu_bind="", ntasks=1)
        return Task(0, [os.fsencode(self.script_path), *self.program.argv], variables, binding.cpus)

    def _hook_task(self) -> Task:
        context = self.context
        daemon = "slurmctld" if context.node == CONTROLLER else "slurmd"
        script_context = f"{self.step.spec.name}_{daemon}"
        variables = environment.hook_variables(self.job, context.settings.cluster_name, script_context)
        variables |= self._cluster_variables()
        if self._gres:  # a hook is the administrator's, so a job without devices hides none from it
            variables |= environment.device_variables(context.devices, self._gres)
        if gpus := global_ids(context.devices, self._gres):
            variables["SLURM_JOB_GPUS"] = gpus
        argv = ["/bin/sh", "-c", _RUN_EACH_ARGUMENT, "sh", *self._hook_programs()]
        return Task(0, [os.fsencode(word) for word in argv], variables)

    def _hook_programs(self) -> Iterator[str]:
        settings = self.context.settings
        if self.context.node == CONTROLLER:
            patterns = settings.controller_prolog if self.step.id == PROLOG_STEP else settings.controller_epilog
        else:
            patterns = settings.prolog if self.step.id == PROLOG_STEP else settings.epilog
        for pattern in patterns:
            if glob.has_magic(pattern):
                yield from sorted(glob.glob(pattern), reverse=True)  # as in Slurm
            else:
                yield pattern

    # The layers of a task's environment

    def _unpack_submitted(self, payload: Payload) -> Variables:
        return environment.without_device_variables(environment.unpack(payload.environment), self.job)

    def _node_environment(self) -> Variables:
        """The user's variables, the job's and the node's."""
        context = self.context
        variables = self.submitted_environment | environment.job_variables(self.job, context.settings.cluster_name)
        variables |= self._cluster_variables()
        distinct_nodes = list(dict.fromkeys(self.layout.nodes))
        variables |= {
            "SLURM_NODEID": str(distinct_nodes.index(context.node)),
            "SLURM_CPUS_ON_NODE": str(self.allocation.cpu_count),
            "SLURM_OOM_KILL_STEP": "1" if self.oom_kill_step else "0",
            "SLURM_GTIDS": ",".join(map(str, self.step.ranks[self.node_id])),
            **self._topology_address.variables(context.node),
        }
        if context.host_aliases:
            variables["HOSTALIASES"] = context.host_aliases
        if gpus := [device for device in self.devices if device.name == "gpu"]:
            variables["SLURM_GPUS_ON_NODE"] = str(len(gpus))
            name = "SLURM_JOB_GPUS" if self.step.id in (BATCH_STEP, INTERACTIVE_STEP) else "SLURM_STEP_GPUS"
            variables[name] = global_ids(context.devices, self._gres)
        if shards := sum(item.amount for item in self._gres if item.name == "shard"):
            variables["SLURM_SHARDS_ON_NODE"] = str(shards)
        return variables

    def _cluster_variables(self) -> Variables:
        """These lead a job's commands to the cluster, and tell the cluster which processes are its own."""
        variables = {"SLURM_CONF": self.context.conf, "BATCHYARD_CONF": self.context.conf}
        variables[STEP_VARIABLE] = self.directory
        if self.context.node != CONTROLLER:
            variables["SLURMD_NODENAME"] = self.context.node
        return variables

    def _with_device_variables(
        self, variables: Variables, gres: list[GpuFraction], assigned: dict[int, float]
    ) -> Variables:
        """A copy with CUDA_VISIBLE_DEVICES and its like, for a task that has `gres`.

        `assigned` is the sum of all the tasks' fractions of each GPU, by position.
        """
        node_devices = self.context.devices
        variables = variables | environment.device_variables(node_devices, gres, self._denied_devices)
        cap = memory_fraction.allocator_fraction(node_devices, self._memory_fractions(gres, assigned))
        return memory_fraction.apply(variables, cap)

    def _memory_fractions(self, gres: list[GpuFraction], assigned: dict[int, float]) -> dict[int, float]:
        """A task's part of each GPU's memory, by position. Tasks that all see one fraction of a GPU divide it."""
        held = gpu_fractions(self.context.devices, self._gres)
        fractions = gpu_fractions(self.context.devices, gres)
        for position in fractions:
            total = assigned.get(position, 0)
            if held[position] < 1 and held[position] < total:
                fractions[position] *= held[position] / total
        return fractions

    @cached_property
    def _denied_devices(self) -> list[Device]:
        """The devices that confinement hides from CUDA and its like, which then skip them when they count."""
        if not self.context.device_confinement:
            return []
        held_files = {path for device in self.devices for path in device.files}
        denied = []
        for device in self.context.devices:
            # The indexes of the other devices already leave out one that has gone.
            has_gone = device.fault and not all(map(os.path.exists, device.files))
            if not has_gone and not held_files.issuperset(device.files):
                denied.append(device)
        return denied


def container_of(launch: LaunchStep) -> Container | None:
    """A batch script runs in its job's container, and the administrator's prolog and epilog in none."""
    return launch.job.spec.container if launch.step.id == BATCH_STEP else launch.step.spec.container


def _interpreter_of(script: bytes) -> bytes:
    """What follows the #! of the first line."""
    first_line, _, _ = script.partition(b"\n")
    return first_line[2:].strip()
