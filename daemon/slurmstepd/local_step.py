"""Turns a launch into the tasks to run on this node: the command, environment and CPUs of each."""

import glob
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from batchyard.client.transport.codec import decoder
from batchyard.client.transport.program import Program, StreamRoute
from batchyard.conf import accelerators
from batchyard.conf.records import Device
from batchyard.conf.values.binding import parse_cpu_binding, parse_tres_binding
from batchyard.daemon.slurmstepd import binding
from batchyard.daemon.slurmstepd.context import MARKER, SCRIPT, NodeContext, step_directory_name
from batchyard.sched.model import environment, memory_fraction
from batchyard.sched.model.environment import Variables, device_variables, devices_of, global_ids, gpu_fractions
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.node_commands import LaunchStep
from batchyard.sched.model.resources import GpuFraction, NodeAllocation
from batchyard.sched.model.step import BATCH, HOOKS, INTERACTIVE, PROLOG

_decode_program = decoder(Program)
_RUN_EACH = 'for program do "$program" || exit; done'


@dataclass(slots=True)
class Task:
    rank: int
    argv: list[bytes]
    environment: Variables
    cpus: set[int] | None = None
    remarks: list[str] = field(default_factory=list)  # for its stderr, from a verbose binding


class LocalStep:
    def __init__(self, context: NodeContext, launch: LaunchStep) -> None:
        self.context, self.job, self.step = context, launch.job, launch.step
        self.folder = os.path.join(context.spool, step_directory_name(self.step.key))
        self.node_id = self.step.nodes.index(context.node)
        self.share = self.step.placement[self.node_id]
        self._held = binding.held(context, self.share)
        self.devices = devices_of(context.devices, self._held)
        self.user: Identity | None = None  # None runs as the daemon
        self.script = b""
        self._handed_out: dict[int, float] = {}  # the sum of the tasks' shares of each GPU, by position
        if self.step.id in HOOKS:
            self.program, self.tasks = Program(work_dir=b"/"), [self._hook()]
            return
        self.user, self.program = self.job.owner, _decode_program(launch.blobs[0])
        shared = environment.without_device_variables(environment.unpack(launch.blobs[1]), self.job)
        shared |= self._node_variables()
        if self.step.id == BATCH:
            self.script, self.tasks = launch.blobs[2], [self._batch(shared)]
        else:
            shared |= environment.step_variables(self.step, self.program.keep_counts)
            shared |= self._srun_variables()
            ranks = self.step.ranks[self.node_id]
            seats = binding.seats(context, self.share, self.step.spec, self.program.cpu_bind, len(ranks))
            self._handed_out = gpu_fractions(context.devices, (part for seat in seats for part in seat.parts))
            self.tasks = [self._task(shared, local_id, rank, seats[local_id]) for local_id, rank in enumerate(ranks)]

    @property
    def routes(self) -> tuple[StreamRoute, StreamRoute, StreamRoute]:
        if self.step.id != BATCH:
            return self.program.stdin, self.program.stdout, self.program.stderr
        spec = self.job.spec
        return StreamRoute(path=spec.stdin), StreamRoute(path=spec.stdout), StreamRoute(path=spec.stderr or spec.stdout)

    @property
    def job_share(self) -> NodeAllocation:
        """What the whole job holds on this node."""
        return next((share for share in self.job.placement if share.node == self.context.node), self.share)

    @property
    def work_dir(self) -> bytes:
        return self.program.work_dir or self.job.spec.work_dir

    @cached_property
    def _denied(self) -> list[Device]:
        """What confinement hides from a runtime. The others' indexes already leave out a card that has gone."""
        if not (self.context.confinement and self.user):
            return []
        reachable = {path for device in self.devices for path in device.files}
        present = (each for each in self.context.devices if not each.fault or all(map(os.path.exists, each.files)))
        return [device for device in present if not reachable.issuperset(device.files)]

    def _common_variables(self) -> Variables:
        context = self.context
        return {
            "SLURM_CONF": context.conf,
            "BATCHYARD_CONF": context.conf,
            MARKER: self.folder,
            "SLURMD_NODENAME": context.node,
        }

    def _srun_variables(self) -> Variables:
        """srun may know its own host only by the controller's name, and these variables hold an address."""
        tunnel = self.program.srun.tunnel if self.program.srun else None
        if not tunnel:
            return {}
        try:
            address = socket.gethostbyname(tunnel.address)
        except OSError:  # it is an IPv6 address, or the tunnel will fail and say why
            return {}
        return dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), address)

    def _node_variables(self) -> Variables:
        context = self.context
        variables = environment.job_variables(self.job, context.settings.cluster_name) | self._common_variables()
        variables |= {
            "SLURM_NODEID": str(self.node_id),
            "SLURM_CPUS_ON_NODE": str(self.share.cpu_count),
            "SLURM_GTIDS": ",".join(map(str, self.step.ranks[self.node_id])),
            "SLURM_TOPOLOGY_ADDR": ".".join((*context.switches, context.node)),
            "SLURM_TOPOLOGY_ADDR_PATTERN": "switch." * len(context.switches) + "node",
        }
        if context.host_aliases:
            variables["HOSTALIASES"] = context.host_aliases
        if gpus := sum(device.name == "gpu" for device in self.devices):
            variables["SLURM_GPUS_ON_NODE"] = str(gpus)
            name = "SLURM_JOB_GPUS" if self.step.id in (BATCH, INTERACTIVE) else "SLURM_STEP_GPUS"
            variables[name] = global_ids(context.devices, self._held)
        if shards := sum(part.amount for part in self._held if part.name == "shard"):
            variables["SLURM_SHARDS_ON_NODE"] = str(shards)
        return variables

    def _with_devices(self, variables: Variables, parts: list[GpuFraction]) -> Variables:
        node = self.context.devices
        fraction = memory_fraction.allocator_fraction(node, self._memory_shares(parts))
        return memory_fraction.apply(variables | device_variables(node, parts, self._denied), fraction)

    def _memory_shares(self, parts: list[GpuFraction]) -> dict[int, float]:
        """A task's part of each GPU's memory, by position. Tasks that all see one share of a GPU divide it."""
        held = gpu_fractions(self.context.devices, self._held)
        shares = gpu_fractions(self.context.devices, parts)
        for position in shares:
            handed_out = self._handed_out.get(position, 0)
            if held[position] < 1 and held[position] < handed_out:
                shares[position] *= held[position] / handed_out
        return shares

    def _batch(self, shared: Variables) -> Task:
        variables = self._with_devices(shared | environment.allocation_variables(self.job), self._held)
        variables |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "ENVIRONMENT": "BATCH", "HOSTNAME": self.context.node}
        variables.setdefault("TMPDIR", "/tmp")
        cpus = binding.seats(self.context, self.share, self.step.spec, "", 1)[0].cpus
        return Task(0, [os.fsencode(os.path.join(self.folder, SCRIPT)), *self.program.argv], variables, cpus)

    def _task(self, shared: Variables, local_id: int, rank: int, seat: binding.TaskBinding) -> Task:
        program, cpus = self.program, seat.cpus
        variables = self._with_devices(shared, seat.parts)
        variables |= {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local_id)}
        if program.pmi:
            variables |= {
                "PMI_RANK": str(rank),
                "PMI_SIZE": str(self.step.ntasks),
                "PMI_JOBID": f"{self.job.id}.{self.step.id}",
            }
        task = Task(rank, list(program.argv_by_task[rank] if program.argv_by_task else program.argv), variables, cpus)
        task.remarks += self._device_remarks(rank, seat.parts)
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

    def _device_remarks(self, rank: int, parts: list[GpuFraction]) -> Iterator[str]:
        who = f"task {rank} on {self.context.node}"
        for name, asked in parse_tres_binding(self.step.spec.tres_bind).items():
            if asked.verbose:
                mine = [part for part in parts if part.name == name]
                kind = self.context.devices[mine[0].device].name if mine else name
                ids = global_ids(self.context.devices, mine, kind)
                yield f"{name}-bind: {who}: {'GPUs' if kind == 'gpu' else kind} {ids or 'none'}"
        if misfit := accelerators.unusable_reason(self.context.devices, devices_of(self.context.devices, parts)):
            yield f"slurmstepd: warning: {who} has {misfit}"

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
        if self._held:  # a hook is the administrator's, so a job without devices hides none from it
            variables |= device_variables(self.context.devices, self._held)
        if gpus := global_ids(self.context.devices, self._held):
            variables["SLURM_JOB_GPUS"] = gpus
        return Task(0, [os.fsencode(word) for word in ("/bin/sh", "-c", _RUN_EACH, "sh", *programs)], variables)
