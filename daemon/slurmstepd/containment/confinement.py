"""Keeps one step within what it holds, as cgroup.conf says.

In each hierarchy a job has a cgroup, and each of its steps has one inside that. Both have limits, so a job's steps
cannot together use more than the job holds. The first step makes the job's cgroup, and the last one removes it. The
cgroups' names follow from the step's key, so that slurmd can find and empty them if a supervisor is lost.
"""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterable, Iterator

from batchyard.conf.records import CgroupConf, Settings
from batchyard.daemon.slurmstepd.containment import cgroups, devices
from batchyard.daemon.slurmstepd.containment.cgroups import CPUSET, DEVICES, MEMORY, V1, V2
from batchyard.daemon.slurmstepd.context import CgroupHierarchy, NodeContext
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.step import StepKey, step_label

_LOCK_FILE = "cgroups.lock"  # in the spool
_SWAP_LIMIT_FILE = {V1: "memory.memsw.limit_in_bytes", V2: "memory.swap.max"}
_OOM_COUNT_FILE = {V1: "memory.oom_control", V2: "memory.events"}
_MEBIBYTE = 1 << 20


class StepConfinement:
    def __init__(self, context: NodeContext, key: StepKey) -> None:
        self.cgroups: list[str] = []  # those that each task must join, once they have been made
        self._context = context
        self._key = key

    def create(self, job: Resources, step: Resources, denied_files: list[str]) -> None:
        """Raises OSError. A step that was given no CPUs or no memory of its own may use its job's."""
        context = self._context
        if denied_files and context.device_confinement == devices.MASKS:
            devices.mask(denied_files)
        if not context.hierarchies:
            return
        step = Resources(cpus=step.cpus or job.cpus, memory=step.memory or job.memory)
        with self._locked():
            for hierarchy in context.hierarchies:
                self._create_job_cgroup(hierarchy, job)
                cgroup = self._step_cgroup(hierarchy)
                cgroups.remove(cgroup)  # an earlier launch of the step may have left it
                os.mkdir(cgroup)
                self.cgroups.append(cgroup)
                self._set_limits(hierarchy, cgroup, step)
                if denied_files and DEVICES in hierarchy.controllers:
                    devices.deny_to_cgroup(hierarchy.version, cgroup, denied_files)

    def oom_kills(self) -> int:
        for hierarchy in self._context.hierarchies:
            if MEMORY in hierarchy.controllers:
                with contextlib.suppress(OSError):
                    text = cgroups.read(self._step_cgroup(hierarchy), _OOM_COUNT_FILE[hierarchy.version])
                    counters = dict(line.split() for line in text.splitlines())
                    return int(counters.get("oom_kill", 0))
        return 0

    def members(self) -> set[int]:
        """The pids in the step's cgroups."""
        return {pid for each in self._context.hierarchies for pid in cgroups.members(self._step_cgroup(each))}

    def remove(self) -> None:
        for hierarchy in self._context.hierarchies:
            cgroups.remove(self._step_cgroup(hierarchy))
            with contextlib.suppress(OSError), self._locked():  # it fails while the job has another step
                os.rmdir(self._job_cgroup(hierarchy))

    def _job_cgroup(self, hierarchy: CgroupHierarchy) -> str:
        node = zlib.crc32(os.fsencode(self._context.spool))  # several nodes may share a host
        return f"{hierarchy.directory}/batchyard-{node:08x}-job{self._key.job}.{self._key.run}"

    def _step_cgroup(self, hierarchy: CgroupHierarchy) -> str:
        return f"{self._job_cgroup(hierarchy)}/step_{step_label(self._key.step)}"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps out the supervisors of the job's other steps, which make and remove the same job's cgroup."""
        fd = os.open(os.path.join(self._context.spool, _LOCK_FILE), os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(fd)

    def _create_job_cgroup(self, hierarchy: CgroupHierarchy, held: Resources) -> None:
        cgroup = self._job_cgroup(hierarchy)
        with contextlib.suppress(OSError):
            os.rmdir(cgroup)  # if it holds no step, it may have been left half made
        if os.path.exists(cgroup):
            return
        os.mkdir(cgroup)
        self._set_limits(hierarchy, cgroup, held)
        enable_controllers(hierarchy, cgroup)

    def _set_limits(self, hierarchy: CgroupHierarchy, cgroup: str, held: Resources) -> None:
        context = self._context
        files: dict[str, object] = {}
        if CPUSET in hierarchy.controllers:
            cpus: Iterable[int] = map(context.kernel_cpu, set_bits(held.cpus)) if held.cpus else context.cpu_numbers
            files["cpuset.cpus"] = ",".join(map(str, sorted(set(cpus))))
            if hierarchy.version == V1:  # a new cpuset has no memory nodes there, and so can hold no process
                files["cpuset.mems"] = cgroups.read(os.path.dirname(cgroup), "cpuset.mems")
        if MEMORY in hierarchy.controllers:
            allocated = held.memory if allocates_memory(context.settings) else 0
            files |= memory_limit_files(hierarchy.version, context.cgroup, allocated, context.memory)
            if not context.counts_swap:
                files.pop(_SWAP_LIMIT_FILE[hierarchy.version], None)
        for name, value in files.items():
            cgroups.write(cgroup, name, value)


def enable_controllers(hierarchy: CgroupHierarchy, cgroup: str) -> None:
    """Let the cgroup's children be limited. That takes nothing in v1, nor for devices, which have a filter in v2."""
    if hierarchy.version == V2:
        for controller in {CPUSET, MEMORY}.intersection(hierarchy.controllers):
            cgroups.enable_for_children(cgroup, controller)


def allocates_memory(settings: Settings) -> bool:
    """Whether SelectTypeParameters makes memory a resource that jobs hold."""
    return any(flag.endswith("memory") for flag in settings.select_parameters)


def memory_limit_files(version: str, conf: CgroupConf, allocated: int, node_memory: int) -> dict[str, int]:
    """The files that limit a cgroup's memory, with their values, in the order in which they must be written.

    `allocated` and `node_memory` are in MiB. A job or step that was allocated no memory gets the upper bounds.
    """

    def limit_in_bytes(percent_of_allocated: float, max_percent_of_node: float) -> int:
        limit = node_memory * max_percent_of_node / 100
        if allocated:
            limit = min(allocated * percent_of_allocated / 100, limit)
        return int(_MEBIBYTE * max(conf.min_ram_space, limit))

    ram_percent = conf.allowed_ram_space if conf.constrain_ram_space else 100
    ram = limit_in_bytes(ram_percent, conf.max_ram_percent)
    ram_and_swap = limit_in_bytes(ram_percent + conf.allowed_swap_space, conf.max_swap_percent)
    if not conf.constrain_ram_space:
        ram = ram_and_swap
    elif conf.constrain_swap_space:
        ram = min(ram, ram_and_swap)
    soft_limit = min(allocated * _MEBIBYTE, ram)

    if version == V2:
        # memory.high is left alone, because a job without swap would crawl above it for ever.
        files = {"memory.max": ram, "memory.low": soft_limit}
        if conf.constrain_swap_space:
            files[_SWAP_LIMIT_FILE[V2]] = ram_and_swap - ram
        return files
    files = {"memory.use_hierarchy": 1, "memory.limit_in_bytes": ram, "memory.soft_limit_in_bytes": soft_limit or ram}
    if conf.constrain_swap_space:
        files[_SWAP_LIMIT_FILE[V1]] = ram_and_swap
        if conf.memory_swappiness is not None:
            files["memory.swappiness"] = conf.memory_swappiness
    return files
