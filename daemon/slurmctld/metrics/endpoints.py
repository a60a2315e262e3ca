"""What each path answers."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from batchyard.conf.files.settings import metrics_refusal
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.fault_barrier import FaultBarrier
from batchyard.daemon.slurmctld.http import HttpRequest, HttpResponse, Respond, text_response
from batchyard.daemon.slurmctld.metrics import pages
from batchyard.daemon.slurmctld.rpc.streaming import CoalescedQuery, ReplyStreamer
from batchyard.sched.model.statistics import Statistics
from batchyard.sched.state.slicing import Work

_OPENMETRICS_TYPE = "application/openmetrics-text"
_HEALTH_PROBES = ("/healthz", "/livez", "/readyz")


class MetricsEndpoints:
    def __init__(
        self,
        engine: Engine,
        barrier: FaultBarrier,
        streamer: ReplyStreamer,
        gather_statistics: Callable[[], Work[Statistics]],
    ) -> None:
        self._engine = engine
        self._barrier = barrier
        renderers: dict[str, Callable[[], Work[bytes]]] = {
            "/metrics/jobs": lambda: pages.jobs_page(engine.core),
            "/metrics/jobs-users-accts": lambda: pages.users_and_accounts_page(engine.core),
            "/metrics/nodes": lambda: pages.nodes_page(engine.core),
            "/metrics/partitions": lambda: pages.partitions_page(engine.core),
            "/metrics/scheduler": lambda: pages.scheduler_page(gather_statistics),
        }
        self._pages = {path: CoalescedQuery(streamer, "metrics", render) for path, render in renderers.items()}

    def handle_request(self, request: HttpRequest, respond: Respond) -> None:
        path = request.path.rstrip("/")
        if path == "/readyz" and self._barrier.halted:
            respond(text_response(HTTPStatus.SERVICE_UNAVAILABLE, "the controller is recovering from a fault"))
        elif path in _HEALTH_PROBES:
            respond(text_response(HTTPStatus.OK, "ok"))
        elif path == "":
            respond(text_response(HTTPStatus.OK, *_HEALTH_PROBES, *self._pages))
        elif path == "/metrics":
            respond(text_response(HTTPStatus.OK, *self._pages))
        elif path not in self._pages:
            respond(text_response(HTTPStatus.NOT_FOUND, "there is no such endpoint; / lists them"))
        elif reason := metrics_refusal(self._engine.config.settings):
            respond(text_response(HTTPStatus.FORBIDDEN, f"no metrics are served: {reason}"))
        else:
            accepts_openmetrics = _OPENMETRICS_TYPE.encode() in request.head
            self._pages[path].request(partial(_send_page, respond, accepts_openmetrics))


def _send_page(respond: Respond, as_openmetrics: bool, page: bytes | None) -> None:
    if not page:
        respond(text_response(HTTPStatus.INTERNAL_SERVER_ERROR, "the controller's log says why"))
        return
    content_type = f"{_OPENMETRICS_TYPE}; version=1.0.0" if as_openmetrics else "text/plain; version=0.0.4"
    respond(HttpResponse(HTTPStatus.OK, page, f"{content_type}; charset=utf-8"))
