"""Keeps a fault from stopping the controller: it goes back to the stored state, as a restart would.

An exception in the core may leave memory in any state, but the disk holds only whole batches, and nothing uncommitted
has been acknowledged. So the barrier *halts* the engine, drops every RPC and node session, and loads the core again.
The commands repeat their RPCs and the nodes register again, by the same path as after a restart.

While faults follow each other, the wait before each reload grows. If a node's report caused the fault, that node is
ignored for a while instead, so that it costs the cluster one node.

If a commit fails, as on a full disk, the core is reloaded at once but stays halted. It answers queries from what is on
disk until the next attempt.
"""

from collections.abc import Callable

from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.gpu_locks import GpuLocks, GpuTaken
from batchyard.daemon.slurmctld.store.protocol import StoreError
from batchyard.sched.model.events import Event
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import Refusal

_BACKOFF_SECONDS = (1, 2, 4)  # before the reload, by how many faults have come in a row
_QUARANTINE_SECONDS = 60


class FaultBarrier:
    def __init__(
        self,
        loop: EventLoop,
        engine: Engine,
        gpu_locks: GpuLocks,
        on_commit_failure: Callable[[Refusal], object],
        disconnect_all: Callback,
        on_resume: Callback,
    ) -> None:
        self.halted = False  # the core takes no events until it has been loaded again
        self.store_failure: Refusal | None = None  # if that is why it is halted; the core then shows what is on disk
        self._loop = loop
        self._engine = engine
        self._gpu_locks = gpu_locks
        self._on_commit_failure = on_commit_failure
        self._disconnect_all = disconnect_all
        self._on_resume = on_resume
        self._repeated_faults = 0  # in a row, each soon after the resumption from the last
        self._resume_time = 0.0
        self._quarantined_hosts: set[str] = set()

    @property
    def can_answer_queries(self) -> bool:
        return not self.halted or self.store_failure is not None

    def ignores(self, host: str) -> bool:
        return self.halted or host in self._quarantined_hosts

    def handle(self, event: Event, host: str = CONTROLLER) -> None:
        """`Engine.handle`, for an event that came from this host."""
        if self.ignores(host):
            return
        try:
            self._gpu_locks.report_foreign_locks()
            self._engine.handle(event)
        except Exception:
            if host == CONTROLLER:
                log.exception("an event has failed")
                self.halt(back_off=True)
            else:
                log.exception("a report from %s has failed", host)
                self._quarantined_hosts.add(host)
                self._loop.after(_QUARANTINE_SECONDS, lambda: self._quarantined_hosts.discard(host))
                self.halt(back_off=False)

    def flush(self) -> None:
        """`Engine.flush`, unless the engine is halted."""
        if self.halted:
            return
        try:
            self._gpu_locks.report_foreign_locks()
            self._engine.flush()
        except GpuTaken:
            log.info("another personal cluster has just taken a GPU, so the last decisions are made again")
            self.halt(back_off=False)
        except StoreError as error:
            log.error("%s", error)
            refusal = Refusal("Unable to save the controller's state", str(error))
            self._on_commit_failure(refusal)
            self.halt(back_off=True)
            self.store_failure = refusal if self._reload() else None
        except Exception:
            log.exception("a batch of events has failed")
            self.halt(back_off=True)

    def halt(self, back_off: bool) -> None:
        """Stop the engine, and reload it in the next turn or after the backoff."""
        if self.halted:
            return
        self.halted = True
        if abs(self._engine.clock.now() - self._resume_time) < max(_BACKOFF_SECONDS):
            self._repeated_faults += 1
        else:
            self._repeated_faults = 0
        backoff = _BACKOFF_SECONDS[min(self._repeated_faults, len(_BACKOFF_SECONDS) - 1)]
        self._loop.after(backoff if back_off else 0, self._resume)

    def _resume(self) -> None:
        is_loaded = self._reload()
        self.halted = False
        self.store_failure = None
        self._resume_time = self._engine.clock.now()
        if is_loaded:
            self._on_resume()
        else:
            self.halt(back_off=True)

    def _reload(self) -> bool:
        """Returns whether the stored state could be loaded."""
        self._disconnect_all()
        try:
            self._engine.load()
        except Exception:
            log.exception("cannot load the stored state")
            return False
        return True
