"""The queries that the core cannot answer in one event: they take many turns of the loop, or need the store."""

from collections.abc import Callable

from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.rpc.pending import PendingRpcs
from batchyard.daemon.slurmctld.rpc.streaming import ReplyStreamer
from batchyard.daemon.slurmctld.store.protocol import Store
from batchyard.sched.model import calls
from batchyard.sched.model.feed import JobLog, ReadJobLog
from batchyard.sched.model.job import Identity, Job
from batchyard.sched.model.payload import Payload
from batchyard.sched.model.replies import BAD_JOB, PayloadReply, Refused


def payload_reply(job: Job, read_blob: Callable[[bytes], bytes]) -> PayloadReply:
    """The job of an srun or salloc has no payload."""
    digests = Payload.of(job.payload)
    script = read_blob(digests.script) if digests.script else b""
    environment = read_blob(digests.environment) if digests.environment else b""
    return PayloadReply(script, environment)


class QueryHandlers:
    def __init__(self, engine: Engine, store: Store, rpcs: PendingRpcs, streamer: ReplyStreamer) -> None:
        self._engine = engine
        self._store = store
        self._rpcs = rpcs
        self._streamer = streamer

    def list_jobs(self, rpc_id: int, caller: Identity, rpc: calls.ListJobs) -> None:
        self._streamer.stream(rpc_id, rpc, self._engine.core.list_jobs(caller, rpc))

    def list_nodes(self, rpc_id: int, caller: Identity, rpc: calls.ListNodes) -> None:
        self._streamer.stream(rpc_id, rpc, self._engine.core.list_nodes(caller, rpc))

    def list_job_history(self, rpc_id: int, caller: Identity, rpc: calls.ListJobHistory) -> None:
        pages = self._store.read_history(self._engine.core.restrict_history(caller, rpc))
        if self._store.reads_history_in_threads:
            self._streamer.stream_from_thread(rpc_id, rpc, pages)
        else:
            self._streamer.stream(rpc_id, rpc, pages)

    def read_payload(self, rpc_id: int, caller: Identity, rpc: calls.ReadPayload) -> None:
        job = self._engine.core.find_job_to_read(caller, rpc.job)
        self._rpcs.reply(rpc_id, payload_reply(job, self._engine.read_blob))

    def read_job_events(self, rpc_id: int, caller: Identity, rpc: ReadJobLog) -> None:
        job = self._store.latest_run(rpc.job)
        if not job or not self._engine.cluster.auth.can_see(caller, job):
            raise Refused(BAD_JOB)
        self._rpcs.reply(rpc_id, JobLog(self._store.read_job_events(job)))
