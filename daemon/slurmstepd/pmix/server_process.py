"""Runs a step's PMIx server on this node, from before its first task starts until its last has ended."""

import signal
from collections.abc import Callable

from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.context import describe_error
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.daemon.slurmstepd.pmix.directory import make_pmix_directory, remove_pmix_directory
from batchyard.daemon.slurmstepd.pmix.handshake import PmixReady, PmixRequest
from batchyard.daemon.slurmstepd.runtimes.base import TaskRuntime
from batchyard.daemon.slurmstepd.service import StepService
from batchyard.daemon.slurmstepd.stdio.streams import StepStdio
from batchyard.sched.model.step import step_number

_SERVER = "batchyard.daemon.slurmstepd.pmix.server"
# Open MPI names its shared memory by host and local rank, and several servers may share a host: those of virtual nodes,
# or of the components of a heterogeneous step. In the server's directory the names cannot clash, and no file is left.
_BACKING_DIRECTORIES = tuple(
    f"OMPI_MCA_{component}_backing_directory" for component in ("btl_sm", "btl_vader", "osc_rdma", "osc_sm")
)


class PmixServerProcess:
    def __init__(self, loop: EventLoop, local: LocalStep, runtime: TaskRuntime, stdio: StepStdio) -> None:
        self._local = local
        self._runtime = runtime
        self._stdio = stdio
        self._service = StepService(loop, local, PmixReady)
        self._directory = ""
        self._pid: int | None = None

    def start(self, on_ready: Callback, on_failure: Callable[[OSError], object]) -> None:
        """Call one of the two later. By `on_ready`, each task's environment leads to the server."""

        def fail(reason: str) -> None:
            on_failure(OSError(f"PMIx cannot be started on {self._local.context.node}: {reason}"))

        def ready(answer: PmixReady) -> None:
            self._add_variables(answer)
            on_ready()

        try:
            self._spawn()
        except OSError as error:
            fail(describe_error(error))
            return
        self._service.await_answer(ready, fail)

    def stop(self) -> None:
        """The server has nothing to save, and `clean_up` removes its files."""
        if self._pid in self._runtime.own_pids:
            process_tree.send_signal(self._pid, signal.SIGKILL)

    def clean_up(self) -> None:
        self._service.close()
        remove_pmix_directory(self._local.directory)

    def _spawn(self) -> None:
        local = self._local
        self._directory = make_pmix_directory(local.directory, local.job.owner)
        request = PmixRequest(
            mpi_type=local.program.pmix,
            namespace=f"slurm.pmix.{local.job.het_id or local.job.id}.{step_number(local.step.id)}",
            layout=local.layout,
            entry=local.layout.first_entry + local.node_id,
            directory=self._directory,
            srun_fd=self._stdio.open_for_pmix_server(),
        )
        settings = {name: value for name, value in local.submitted_environment.items() if name.startswith("PMIX_MCA_")}
        # libpmix looks for more settings in the home, and crashes if it finds no home, as for a user without a name.
        settings["HOME"] = local.submitted_environment.get("HOME") or self._directory
        try:
            self._pid = self._service.spawn(_SERVER, request, self._runtime.wrap_epilog, settings, request.srun_fd)
        finally:
            self._stdio.close_task_ends()
        self._runtime.own_pids.add(self._pid)

    def _add_variables(self, answer: PmixReady) -> None:
        for task in self._local.tasks:
            task.environment.update(answer.variables.get(task.rank, {}))
            task.environment["SLURM_MPI_TYPE"] = self._local.program.pmix
            for name in _BACKING_DIRECTORIES:
                task.environment.setdefault(name, self._directory)
