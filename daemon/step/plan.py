"""Turns a launch into the tasks to run on this node: the command, environment and CPUs of each."""

import glob
import os
from dataclasses import dataclass, field

from batchyard.client.wire.codec import decoder
from batchyard.client.wire.program import Program, Route
from batchyard.conf.binding import parse_cpu_binding
from batchyard.conf.records import Device
from batchyard.daemon.step import binding
from batchyard.daemon.step.context import MARKER, SCRIPT, Context, entry_name
from batchyard.sched.model import environment
from batchyard.sched.model.environment import GPU_VARIABLES, Variables
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.orders import Launch
from batchyard.sched.model.resources import Share, ones
from batchyard.sched.model.step import BATCH, HOOKS, PROLOG

_decode_program = decoder(Program)
_RUN_EACH = 'for program do "$program" || exit; done'


@dataclass(slots=True)
class Task:
    rank: int
    argv: list[bytes]
    environment: Variables
    cpus: set[int] | None = None
    remarks: list[str] = field(default_factory=list)  # for its stderr, from a verbose binding


class Plan:
    def __init__(self, context: Context, launch: Launch) -> None:
        self.context, self.job, self.step = context, launch.job, launch.step
        self.folder = os.path.join(context.spool, entry_name(self.step.key))
        self.node_id = self.step.nodes.index(context.node)
        self.share = self.step.placement[self.node_id]
        self.devices = self._devices(self.share)
        self.user: Identity | None = None  # None runs as the daemon
        self.script = b""
        if self.step.id in HOOKS:
            self.program, self.tasks = Program(work_dir=b"/"), [self._hook()]
            return
        self.user, self.program = self.job.owner, _decode_program(launch.blobs[0])
        shared = environment.unpack(launch.blobs[1])
        for name in (*GPU_VARIABLES.values(), "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"):
            shared.pop(name, None)
        shared |= self._node_variables()
        if self.step.id == BATCH:
            self.script, self.tasks = launch.blobs[2], [self._batch(shared)]
        else:
            shared |= environment.step_variables(self.step, self.program.keep_counts)
            self.tasks = [self._task(shared, *pair) for pair in enumerate(self.step.ranks[self.node_id])]

    @property
    def gpus(self) -> list[Device]:
        return [device for device in self.devices if device.name == "gpu"]

    @property
    def routes(self) -> tuple[Route, Route, Route]:
        if self.step.id != BATCH:
            return self.program.stdin, self.program.stdout, self.program.stderr
        spec = self.job.spec
        return Route(path=spec.stdin), Route(path=spec.stdout), Route(path=spec.stderr or spec.stdout)

    @property
    def work_dir(self) -> bytes:
        return self.program.work_dir or self.job.spec.work_dir

    def _devices(self, share: Share) -> list[Device]:
        known = self.context.devices
        if share.resources.devices >> len(known):
            raise OSError(f"{self.context.node} has fewer devices in its configuration than the controller has for it")
        return [known[position] for position in ones(share.resources.devices)]

    def _common_variables(self) -> Variables:
        context = self.context
        return {
            "SLURM_CONF": context.conf,
            "BATCHYARD_CONF": context.conf,
            MARKER: self.folder,
            "SLURMD_NODENAME": context.node,
        }

    def _node_variables(self) -> Variables:
        context = self.context
        variables = environment.job_variables(self.job, context.settings.cluster_name) | self._common_variables()
        variables |= {
            "SLURM_NODEID": str(self.node_id),
            "SLURM_CPUS_ON_NODE": str(self.share.cpu_count),
            "SLURM_GTIDS": ",".join(map(str, self.step.ranks[self.node_id])),
            "SLURM_TOPOLOGY_ADDR": context.node,
            "SLURM_TOPOLOGY_ADDR_PATTERN": "node",
        }
        if gpus := self.gpus:
            variables["SLURM_GPUS_ON_NODE"] = str(len(gpus))
            variables["SLURM_JOB_GPUS" if self.step.id == BATCH else "SLURM_STEP_GPUS"] = _indexes(gpus)
        return variables

    def _gpu_variables(self, visible: list[Device], renumbered: bool) -> Variables:
        """Under confinement the driver sees only the step's cards, and counts them from 0."""
        if not visible:
            return {}
        flags = visible[0].flags
        names = [name for flag, name in GPU_VARIABLES.items() if flag in flags] or list(GPU_VARIABLES.values())
        value = _indexes(visible)
        if "env_uuid" in flags and all(gpu.uuid for gpu in visible):
            value = ",".join(gpu.uuid for gpu in visible)
        elif renumbered:
            in_order = sorted(self.gpus, key=lambda gpu: gpu.index)
            value = ",".join(map(str, sorted(map(in_order.index, visible))))
        # Without CUDA_DEVICE_ORDER, CUDA counts the fastest card first, and so not as NVML and gres.conf do.
        return {} if "no_gpu_env" in flags else dict.fromkeys(names, value) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _batch(self, shared: Variables) -> Task:
        variables = shared | environment.allocation_variables(self.job)
        variables |= self._gpu_variables(self.gpus, bool(self.context.confinement))
        variables |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "ENVIRONMENT": "BATCH", "HOSTNAME": self.context.node}
        variables.setdefault("TMPDIR", "/tmp")
        cpus = binding.task_cpus(self.context, "", self.share, self.step.spec.request, 0)
        return Task(0, [os.fsencode(os.path.join(self.folder, SCRIPT)), *self.program.argv], variables, cpus)

    def _task(self, shared: Variables, local_id: int, rank: int) -> Task:
        program, spec = self.program, self.step.spec
        gpu_binding = binding.gpu_binding(spec.tres_bind, spec.request)
        gpus = binding.task_gpus(gpu_binding, self.gpus, local_id)
        variables = shared | self._gpu_variables(gpus, bool(self.context.confinement))
        variables |= {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local_id)}
        if program.pmi:
            variables |= {
                "PMI_RANK": str(rank),
                "PMI_SIZE": str(self.step.ntasks),
                "PMI_JOBID": f"{self.job.id}.{self.step.id}",
            }
        cpus = binding.task_cpus(self.context, program.cpu_bind, self.share, spec.request, local_id)
        task = Task(rank, list(program.argv_by_task[rank] if program.argv_by_task else program.argv), variables, cpus)
        if gpu_binding.verbose:
            task.remarks.append(f"gpu-bind: task {rank} on {self.context.node}: GPUs {_indexes(gpus) or 'none'}")
        verbose = parse_cpu_binding(program.cpu_bind).verbose
        if cpus or program.cpu_bind:
            variables["SLURM_CPU_BIND_VERBOSE"] = "verbose" if verbose else "quiet"
            variables["SLURM_CPU_BIND_TYPE"] = "mask_cpu:" if cpus else "none"
            variables["SLURM_CPU_BIND_LIST"] = f"{sum(1 << cpu for cpu in cpus):#x}" if cpus else ""
        if verbose:
            mask = f"mask {variables['SLURM_CPU_BIND_LIST']} set" if cpus else "not bound"
            task.remarks.append(
                f"cpu-bind={'MASK' if cpus else 'NONE'} - {self.context.node}, task {rank:2} {local_id:2}: {mask}"
            )
        return task

    def _hook(self) -> Task:
        settings, on_node, prolog = self.context.settings, self.context.node != CONTROLLER, self.step.id == PROLOG
        on_nodes, on_controller = (
            (settings.prolog, settings.controller_prolog) if prolog else (settings.epilog, settings.controller_epilog)
        )
        patterns = on_nodes if on_node else on_controller
        # As in Slurm, the matches of a glob run in reverse order.
        programs = [
            path for each in patterns for path in (sorted(glob.glob(each))[::-1] if glob.has_magic(each) else [each])
        ]
        context = f"{self.step.spec.name}_{'slurmd' if on_node else 'slurmctld'}"
        variables = environment.hook_variables(self.job, settings.cluster_name, context) | self._common_variables()
        if self.gpus:
            variables |= self._gpu_variables(self.gpus, False) | {"SLURM_JOB_GPUS": _indexes(self.gpus)}
        return Task(0, [os.fsencode(word) for word in ("/bin/sh", "-c", _RUN_EACH, "sh", *programs)], variables)


def _indexes(gpus: list[Device]) -> str:
    return ",".join(map(str, sorted(gpu.index for gpu in gpus)))
