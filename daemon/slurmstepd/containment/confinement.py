"""Keeps one step within what it holds. In each hierarchy a job has a cgroup, and each of its steps one inside that."""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator

from batchyard.daemon.slurmstepd.containment import cgroups, devices, limits, masks
from batchyard.daemon.slurmstepd.containment.cgroups import CPUSET, DEVICES, MEMORY, V2
from batchyard.daemon.slurmstepd.context import CgroupHierarchy, NodeContext
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.step import StepKey, step_label

MASKS = "masks"
_LOCK = "cgroups.lock"


class StepConfinement:
    def __init__(self, context: NodeContext, key: StepKey) -> None:
        self.folders: list[str] = []  # the cgroups that each task must join, once they are made
        self._context, self._key = context, key

    def make(self, job: Resources, step: Resources, denied: list[str]) -> None:
        """A step that was given no CPUs or no memory of its own may use its job's."""
        context = self._context
        if denied and context.confinement == MASKS:
            masks.mask(denied)
        if not context.hierarchies:
            return
        step = Resources(step.cpus or job.cpus, step.memory or job.memory)
        with self._locked():
            for hierarchy in context.hierarchies:
                folder = self._folder(hierarchy)
                self._make_for_job(hierarchy, os.path.dirname(folder), job)
                cgroups.remove(folder)
                os.mkdir(folder)
                self.folders.append(folder)
                self._limit(hierarchy, folder, step)
                if denied and DEVICES in hierarchy.controllers:
                    devices.deny(hierarchy.version, folder, denied)

    def oom_kills(self) -> int:
        for hierarchy in self._context.hierarchies:
            if MEMORY in hierarchy.controllers:
                with contextlib.suppress(OSError):
                    words = cgroups.read(self._folder(hierarchy), limits.OOM_FILE[hierarchy.version]).split()
                    return int(dict(zip(words[::2], words[1::2], strict=False)).get("oom_kill", 0))
        return 0

    def members(self) -> set[int]:
        return {pid for hierarchy in self._context.hierarchies for pid in cgroups.members(self._folder(hierarchy))}

    def remove(self) -> None:
        """The job's cgroup goes with its last step."""
        for hierarchy in self._context.hierarchies:
            cgroups.remove(folder := self._folder(hierarchy))
            with contextlib.suppress(OSError), self._locked():
                os.rmdir(os.path.dirname(folder))

    def _folder(self, hierarchy: CgroupHierarchy) -> str:
        key, node = self._key, zlib.crc32(os.fsencode(self._context.spool))  # several nodes may share a host
        return f"{hierarchy.folder}/batchyard-{node:08x}-job{key.job}.{key.run}/step_{step_label(key.step)}"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Against the supervisors of the job's other steps, which make and remove the same cgroup."""
        fd = os.open(os.path.join(self._context.spool, _LOCK), os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(fd)

    def _make_for_job(self, hierarchy: CgroupHierarchy, folder: str, held: Resources) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(folder)  # if it holds no step, it may have been left half made
        if os.path.exists(folder):
            return
        os.mkdir(folder)
        self._limit(hierarchy, folder, held)
        if hierarchy.version == V2:
            for controller in {CPUSET, MEMORY}.intersection(hierarchy.controllers):
                cgroups.hand_down(folder, controller)

    def _limit(self, hierarchy: CgroupHierarchy, folder: str, held: Resources) -> None:
        context, files = self._context, dict[str, object]()
        if CPUSET in hierarchy.controllers:
            numbers = context.cpu_numbers  # a virtual node may have more CPUs than the machine
            cpus = {numbers[cpu % len(numbers)] for cpu in set_bits(held.cpus)} or set(numbers)
            files["cpuset.cpus"] = ",".join(map(str, sorted(cpus)))
            if hierarchy.version != V2:  # where a new cpuset has no memory nodes, and so can hold no process
                files["cpuset.mems"] = cgroups.read(os.path.dirname(folder), "cpuset.mems")
        if MEMORY in hierarchy.controllers:
            allocated = held.memory if limits.counts_memory(context.settings) else 0
            files |= limits.memory_files(hierarchy.version, context.cgroup, allocated, context.memory)
            if not context.counts_swap:
                files.pop(limits.SWAP_FILE[hierarchy.version], None)
        for name, value in files.items():
            cgroups.write(folder, name, value)
