"""Answers queries from the store of a personal cluster that is stopped, so that its history can still be read.

A command runs this module as a program (client/transport/store_reader.py), with the conf as its argument and a
listening socket as its standard input. It detaches, serves its own user, and exits once it has been idle for a moment.

Method: the queries of the history go to the store. All others go to a core that is loaded from the store, as the
controller's is. That core gets no events, and its effects are dropped, so no job starts and nothing is written.

Invariant: no answer rests on a store that has changed since it was opened. The reader holds no lock, so it never keeps
the cluster from starting. It checks the files before it sends each answer, and exits if they have changed. The command
then repeats its RPC, as it does when a controller goes away.
"""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from batchyard.client.transport.channel import FrameReader, encode_frame, peer_credentials
from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder
from batchyard.client.transport.local_rpc import PERSONAL_CLUSTER_IS_STOPPED, RpcRequest, RpcResponse
from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError
from batchyard.conf.records import Config
from batchyard.daemon.slurmctld.queries import payload_reply
from batchyard.daemon.slurmctld.store.protocol import StoreError
from batchyard.daemon.slurmctld.store.sqlite.offline import OfflineStore
from batchyard.sched.core import Core
from batchyard.sched.handlers.dispatch import RPC_HANDLERS
from batchyard.sched.model import calls, feed
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.explanations import Explain, Explanation, Line, Suggestion
from batchyard.sched.model.job import Identity, JobState
from batchyard.sched.model.messages import Query
from batchyard.sched.model.replies import BAD_JOB, UNREACHABLE, AnyAnswer, Done, Refusal, Refused

_IDLE_SECONDS = 2  # for which it stays, since one command makes several RPCs

_decode_request = decoder(RpcRequest)
_decode_rpc = decoder(calls.AnyCall)


class _StoredCluster:
    """A cluster as its conf and its store describe it. Its owner may see everything."""

    def __init__(self, config: Config) -> None:
        self.store = OfflineStore(config.settings.state_save_location)
        self._config = config
        self._owner = Identity(os.getuid(), os.getgid())
        # Like the controller's, these answer in parts, and then with Done.
        self._listings: dict[type, Callable[[Any], Iterator[AnyAnswer]]] = {
            calls.ListJobHistory: self.store.read_history,
            calls.ListJobs: lambda rpc: self._core.list_jobs(self._owner, rpc),
            calls.ListNodes: lambda rpc: self._core.list_nodes(self._owner, rpc),
        }
        self._handlers: dict[type, Callable[[Any], AnyAnswer]] = {
            calls.ReadPayload: self._read_payload,
            feed.ReadJobLog: self._read_job_events,
            feed.ReadJobChanges: self._read_changes,
            Explain: self._explain,
        }

    def responses(self, rpc: calls.AnyCall) -> Iterator[RpcResponse]:
        if not self.store.exists:
            raise Refused(UNREACHABLE, PERSONAL_CLUSTER_IS_STOPPED)
        with self.store.reading():
            if type(rpc) in self._listings:
                for part in self._listings[type(rpc)](rpc):
                    yield RpcResponse(part, last=False)
                yield RpcResponse(Done())
            else:
                yield RpcResponse(self._handlers.get(type(rpc), self._ask_core)(rpc))

    @cached_property
    def _core(self) -> Core:
        return Core(self._config, frozenset({self._owner.uid}), self.store.load(), time.time(), watch_nodes=False)

    def _ask_core(self, rpc: calls.AnyCall) -> AnyAnswer:
        if not isinstance(rpc, Query) or type(rpc) not in RPC_HANDLERS:
            raise Refused(UNREACHABLE, PERSONAL_CLUSTER_IS_STOPPED)
        work = self._core.answer_query(RpcReceived(0, self._owner, rpc), time.time())
        while True:
            try:
                next(work)
            except StopIteration as end:
                answer: AnyAnswer = end.value
                return answer

    def _read_payload(self, rpc: calls.ReadPayload) -> AnyAnswer:
        return payload_reply(self._core.find_job_to_read(self._owner, rpc.job), self.store.read_blob)

    def _read_job_events(self, rpc: feed.ReadJobLog) -> AnyAnswer:
        job = self.store.latest_run(rpc.job)
        if not job:
            raise Refused(BAD_JOB)
        return feed.JobLog(self.store.read_job_events(job))

    def _read_changes(self, rpc: feed.ReadJobChanges) -> AnyAnswer:
        newest = self.store.newest_change()
        if rpc.after is None:
            return feed.JobChanges([], newest)
        if rpc.after < newest:
            return self.store.read_changes(rpc.after, rpc.jobs)
        if rpc.jobs:
            raise Refused("your personal cluster is not running, so no job can finish; `batchyard up` starts it")
        raise Refused(UNREACHABLE, PERSONAL_CLUSTER_IS_STOPPED)  # the caller goes on by waiting for the controller

    def _explain(self, rpc: Explain) -> AnyAnswer:
        """The core would blame the node, which has not registered."""
        explanation = self._ask_core(rpc)
        assert isinstance(explanation, Explanation)
        if not explanation.headline:  # it has finished
            return explanation
        is_pending = explanation.job.state is JobState.PENDING
        outcome = "no job starts" if is_pending else "this is the job's last known state"
        return Explanation(
            explanation.job,
            explanation.headline,
            (Line("because", f"your personal cluster is not running, so {outcome}"),),
            Suggestion(commands=(("batchyard", "up"),), starts=False) if is_pending else None,
        )


class _Server:
    """Each connection has a thread, since a command may make one RPC while it reads the answer to another."""

    def __init__(self, conf: str) -> None:
        self._conf = conf
        self._conf_modified = os.stat(conf).st_mtime_ns
        self._cluster: _StoredCluster | None = None
        self._lock = threading.Lock()  # of the cluster; no thread holds it while it sends

    def serve_until_idle(self, listener: socket.socket) -> None:
        listener.settimeout(_IDLE_SECONDS)
        while True:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                if threading.active_count() == 1:
                    return
            else:
                threading.Thread(target=self._serve, args=(connection,)).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, EOFError, MalformedMessage):  # the command has gone away
            if peer_credentials(connection).uid != os.geteuid():
                return
            frames = FrameReader(_decode_request)
            while not (requests := frames.receive(connection)):
                pass
            responses = self._responses(requests[0])
            while frame := self._next_frame(responses):
                connection.sendall(frame)

    def _next_frame(self, responses: Iterator[RpcResponse]) -> bytearray | None:
        with self._lock:
            response = next(responses, None)
            if self._is_out_of_date():
                os._exit(0)
            return encode_frame(response) if response else None

    def _is_out_of_date(self) -> bool:
        if self._cluster and self._cluster.store.has_changed:
            return True
        return not os.path.exists(self._conf) or os.stat(self._conf).st_mtime_ns != self._conf_modified

    def _responses(self, request: RpcRequest) -> Iterator[RpcResponse]:
        try:
            if request.protocol != PROTOCOL:
                raise Refused("Incompatible versions of client and server code", "try again in a few seconds")
            if not self._cluster:
                self._cluster = _StoredCluster(load(self._conf).config)
            yield from self._cluster.responses(_decode_rpc(request.body))
        except Refused as refused:
            yield RpcResponse(Refusal(refused.message, refused.detail))
        except (ConfError, StoreError, OSError) as error:
            yield RpcResponse(Refusal(str(error).splitlines()[0]))
        except Exception as error:  # there is no log, so only the command can report it
            yield RpcResponse(Refusal("Unexpected error in the store reader", repr(error)))


def main() -> None:
    server = _Server(sys.argv[1])
    if os.fork() == 0:
        os.setsid()
        server.serve_until_idle(socket.socket(fileno=0))
    os._exit(0)  # at once, since the command waits for the parent


if __name__ == "__main__":
    main()
