"""Runs a step's tasks in a container.

A step has one container on each node. A shim (shim.py) starts it, as the job's user and within the step's cgroups. The
tasks are still forked by the supervisor, and enter the container's user and mount namespaces just before their exec.
So their streams, signals, exit codes, limits and accounting are those of any other task, whatever the engine.

Invariants:

- Nothing here blocks. The shim does all that is slow, such as fetching an image.
- Nothing that the shim says is trusted: its pid is used only by a task, which has no more rights than the shim.
- Whatever goes wrong with a container is the job's fault, so that no image can drain a node.
"""

import contextlib
import os
import signal
from collections.abc import Callable

from msgspec.structs import replace

from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.containment.devices import MASKS
from batchyard.daemon.slurmstepd.context import NodeContext, describe_error
from batchyard.daemon.slurmstepd.exec import ContainerToJoin, ExecSpec
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.daemon.slurmstepd.runtimes.host import HostRuntime
from batchyard.daemon.slurmstepd.runtimes.shim_messages import ContainerReady, ShimRequest
from batchyard.daemon.slurmstepd.service import StepService
from batchyard.sched.model import environment
from batchyard.sched.model.container import Container
from batchyard.sched.model.environment import Variables

_SHIM = "batchyard.daemon.slurmstepd.runtimes.shim"
_CONTAINERS_DIRECTORY = "containers"  # in the spool, with a directory for each uid
_SCHEDULER_PREFIXES = ("SLURM", "BATCHYARD_", "PMI_", "PMIX_")  # no image may set such a variable
_STOP_TIMEOUT = 60  # seconds for the shim to remove the container's files


def with_device_confinement(context: NodeContext) -> NodeContext:
    """The context of a step in a container, which has only its own devices even without ConstrainDevices."""
    if context.device_confinement or not any(device.files for device in context.devices):
        return context
    return replace(context, device_confinement=MASKS)


class ContainerRuntime(HostRuntime):
    def __init__(self, loop: EventLoop, local: LocalStep, container: Container) -> None:
        super().__init__(local)
        self._loop = loop
        self._container = container
        self._failure: OSError | None = None  # of `prepare`, where the node is not at fault
        self._shim = StepService(loop, local, ContainerReady)
        self._ready: ContainerReady | None = None
        self._is_stopping = False

    def prepare(self) -> None:
        try:
            super().prepare()
        except OSError as error:
            context = self._local.context
            if context.cgroup.constrain_devices or context.device_confinement != MASKS:
                raise
            # The masks were for the container alone, and the node's other jobs need none.
            self._failure = error

    def start(self, on_ready: Callback, on_failure: Callable[[OSError], object]) -> None:
        def fail(reason: str) -> None:
            on_failure(OSError(f"the container cannot be started on {self._local.context.node}: {reason}"))

        def ready(answer: ContainerReady) -> None:
            self._ready = answer
            on_ready()

        try:
            self._check_allowed()
            self.own_pids.add(self._shim.spawn(_SHIM, self._request(), self.wrap_epilog))
        except OSError as error:
            fail(describe_error(error))
            return
        self._shim.await_answer(ready, fail)

    def wrap(self, spec: ExecSpec) -> ExecSpec:
        assert self._ready
        variables = self._without_excluded(spec.environment)
        return replace(
            super().wrap(spec),
            argv=[self._ready.script, *spec.argv[1:]] if self._local.is_batch else spec.argv,
            environment=variables,
            work_dir=spec.work_dir if spec.prologs else b"/",  # only the prologs run outside
            container=ContainerToJoin(self._ready.pid, self._container_variables(variables)),
        )

    def stop(self) -> None:
        if self._is_stopping:
            return
        self._is_stopping = True
        self._shim.close()
        self._signal_shim(signal.SIGTERM)
        self._loop.after(_STOP_TIMEOUT, lambda: self._signal_shim(signal.SIGKILL))

    def clean_up(self) -> None:
        self._shim.close()
        super().clean_up()

    # The shim

    def _check_allowed(self) -> None:
        if self._failure:
            raise self._failure
        if self._local.job.owner.uid == 0:
            raise OSError("containers never run as root; submit the job as an ordinary user")
        if self._container.bundle and not self._local.context.oci:
            raise OSError("--container needs an oci.conf; --container-image does not")

    def _request(self) -> ShimRequest:
        local = self._local
        return ShimRequest(
            container=self._container,
            oci=local.context.oci,
            node=local.context.node,
            step=local.step.key,
            first_task=local.tasks[0].rank,
            user=local.job.owner,
            directory=os.fsencode(self._make_user_directory()),
            environment=environment.pack(local.tasks[0].environment),
            daemon_path=os.fsencode(os.environ.get("PATH", os.defpath)),
            work_dir=local.work_dir,
            script=os.fsencode(local.script_path) if local.is_batch else b"",
            has_gpus=any(device.name == "gpu" for device in local.devices),
            snapshot=local.job.spec.snapshot,
        )

    def _make_user_directory(self) -> str:
        """The supervisor never looks inside it."""
        owner = self._local.job.owner
        parent = os.path.join(self._local.context.spool, _CONTAINERS_DIRECTORY)
        directory = os.path.join(parent, str(owner.uid))
        for path, mode in ((parent, 0o711), (directory, 0o700)):
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, mode)
                os.chmod(path, mode)  # the umask is the job's
        if os.getuid() == 0:
            os.chown(directory, owner.uid, owner.gid, follow_symlinks=False)
        return os.path.realpath(directory)

    def _signal_shim(self, number: int) -> None:
        for pid in self.own_pids:
            process_tree.send_signal(pid, signal.SIGCONT)
            process_tree.send_signal(pid, number)

    # A task's variables

    def _without_excluded(self, variables: Variables) -> Variables:
        oci = self._local.context.oci
        if self._container.bundle and oci:
            return environment.without_matching(variables, oci.env_exclude)
        return variables

    def _container_variables(self, of_task: Variables) -> Variables:
        """Those of the container's own that the task gets.

        As in Slurm, the job's variables beat a bundle's. As in pyxis, an image's beat those that the user submitted.
        What the scheduler has set always holds.
        """
        assert self._ready
        local = self._local
        if self._container.bundle:
            kept = set(of_task)
        else:
            kept = {name for name, value in of_task.items() if local.submitted_environment.get(name) != value}
        own = environment.without_device_variables(environment.unpack(self._ready.environment), local.job)
        return {
            name: value for name, value in own.items() if name not in kept and not name.startswith(_SCHEDULER_PREFIXES)
        }
