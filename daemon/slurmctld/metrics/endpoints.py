"""What each path answers."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

from batchyard.conf.files.global_keys.metrics_keys import metrics_refusal
from batchyard.daemon.slurmctld.diagnostics.chores import Chore
from batchyard.daemon.slurmctld.metrics import pages
from batchyard.daemon.slurmctld.metrics.http import Request, Respond, Response, saying
from batchyard.sched.model.statistics import Statistics
from batchyard.sched.state.slicing import Work

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

_OPENMETRICS = "application/openmetrics-text"
_PROBES = "/healthz", "/livez", "/readyz"


class Endpoints:
    def __init__(self, controller: "Controller", gather: Callable[[], Work[Statistics]]) -> None:
        makers: dict[str, Callable[[], Work[bytes]]] = {
            "jobs": lambda: pages.of_jobs(controller.engine.core),
            "jobs-users-accts": lambda: pages.of_owners(controller.engine.core),
            "nodes": lambda: pages.of_nodes(controller.engine.core),
            "partitions": lambda: pages.of_partitions(controller.engine.core),
            "scheduler": lambda: pages.of_scheduler(gather),
        }
        self._controller = controller
        self._pages = {
            f"/metrics/{name}": Chore(controller.listings, "metrics", maker) for name, maker in makers.items()
        }

    def answer(self, request: Request, respond: Respond) -> None:
        path = request.path.rstrip("/")
        if path == "/readyz" and self._controller.halted:
            respond(saying(HTTPStatus.SERVICE_UNAVAILABLE, "the controller is recovering from a fault"))
        elif path in _PROBES:
            respond(saying(HTTPStatus.OK, "ok"))
        elif path in ("", "/metrics"):
            respond(saying(HTTPStatus.OK, *(() if path else _PROBES), *self._pages))
        elif path not in self._pages:
            respond(saying(HTTPStatus.NOT_FOUND, "there is no such endpoint; / lists them"))
        elif why := metrics_refusal(self._controller.config.settings):
            respond(saying(HTTPStatus.FORBIDDEN, f"no metrics are served: {why}"))
        else:
            self._pages[path].ask(partial(_send_page, respond, _OPENMETRICS.encode() in request.head))


def _send_page(respond: Respond, as_openmetrics: bool, page: bytes | None) -> None:
    kind = f"{_OPENMETRICS}; version=1.0.0" if as_openmetrics else "text/plain; version=0.0.4"
    failure = saying(HTTPStatus.INTERNAL_SERVER_ERROR, "the controller's log says why")
    respond(Response(HTTPStatus.OK, page, f"{kind}; charset=utf-8") if page else failure)
