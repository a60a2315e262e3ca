"""Runs tasks directly on the node, kept within their CPUs, memory and devices as cgroup.conf says."""

from collections.abc import Callable

from msgspec.structs import replace

from batchyard.client.transport.loop import Callback
from batchyard.daemon.slurmstepd.containment.confinement import StepConfinement
from batchyard.daemon.slurmstepd.exec import ExecSpec
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.daemon.slurmstepd.runtimes.base import TaskRuntime


class HostRuntime(TaskRuntime):
    def __init__(self, local: LocalStep) -> None:
        self.own_pids: set[int] = set()
        self._local = local
        self._confinement = StepConfinement(local.context, local.step.key)

    def prepare(self) -> None:
        local = self._local
        if not local.is_hook:  # the administrator's programs are not confined
            self._confinement.create(
                job=local.job_allocation.resources,
                step=local.allocation.resources,
                denied_files=local.denied_device_files(),
            )

    def start(self, on_ready: Callback, on_failure: Callable[[OSError], object]) -> None:
        on_ready()

    def wrap(self, spec: ExecSpec) -> ExecSpec:
        return replace(spec, cgroups=self._confinement.cgroups)

    def wrap_epilog(self, spec: ExecSpec) -> ExecSpec:
        return replace(spec, cgroups=self._confinement.cgroups)

    def stop(self) -> None:
        """There is no process to end."""

    def oom_kills(self) -> int:
        return self._confinement.oom_kills()

    def clean_up(self) -> None:
        self._confinement.remove()
