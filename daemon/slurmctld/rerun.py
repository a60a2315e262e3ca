"""Gives a job's owner what is left of its payload, from which `batchyard rerun` makes the next."""

from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.rpc.pending import PendingRpcs
from batchyard.daemon.slurmctld.store.protocol import Store
from batchyard.sched.model.job import Identity
from batchyard.sched.model.payload import Payload
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_JOB, Refused
from batchyard.sched.model.rerun import ReadSubmission, StoredSubmission


class SubmissionReader:
    def __init__(self, engine: Engine, store: Store, rpcs: PendingRpcs) -> None:
        self._engine = engine
        self._store = store
        self._rpcs = rpcs

    def read_submission(self, rpc_id: int, caller: Identity, rpc: ReadSubmission) -> None:
        job = self._store.latest_run(rpc.job)
        if not job:
            raise Refused(BAD_JOB)
        self._engine.cluster.auth.require_visible(caller, job)
        if caller.uid != job.owner.uid:
            raise Refused(ACCESS_DENIED, f"job {job.id} belongs to {job.owner.name}")
        # Another job may keep an equal blob in the store. That is chance, and so it does not count.
        stored = self._store.digests_of(job.array_id or job.id)
        digests = Payload.of(job.payload)
        blobs = [self._store.read_blob(digest) if digest in stored else None for digest in digests]
        self._rpcs.reply(rpc_id, StoredSubmission(*blobs))
