"""What each path answers."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

from batchyard.conf.files.metrics_keys import metrics_refusal
from batchyard.daemon.controller.chores import Chore, Work
from batchyard.daemon.controller.metrics import jobs, nodes, scheduler
from batchyard.daemon.controller.metrics.http import Request, Respond, Response, saying
from batchyard.daemon.controller.metrics.page import Gauge, Section, render
from batchyard.sched.core import Core
from batchyard.sched.model.job import Job
from batchyard.sched.model.statistics import Statistics

if TYPE_CHECKING:
    from batchyard.daemon.controller.shell import Controller

_OPENMETRICS = "application/openmetrics-text"
_PROBES = "/healthz", "/livez", "/readyz"
_PARTITIONS: Gauge[int] = Gauge("slurm_partitions", "Partitions", int)


def _jobs(core: Core) -> Work[bytes]:
    groups = yield from jobs.count_jobs(core.world, lambda _: ("",))
    return (yield from render(Section(jobs.GAUGES).add(groups[""])))


def _owners_of(job: Job) -> list[tuple[str, str]]:
    user = "user", job.owner.name or str(job.owner.uid)
    return [user, ("account", job.spec.account)] if job.spec.account else [user]


def _users_and_accounts(core: Core) -> Work[bytes]:
    sections = {"user": Section(jobs.GAUGES, "user", "username"), "account": Section(jobs.GAUGES, "account", "account")}
    for (kind, name), group in (yield from jobs.count_jobs(core.world, _owners_of)).items():
        sections[kind].add(group, name)
        yield
    return (yield from render(*sections.values()))


def _nodes(core: Core) -> Work[bytes]:
    each, everyone = Section(nodes.NODE_GAUGES, label="node"), nodes.Nodes()
    for node in nodes.each_node(core):
        each.add(amounts := nodes.amounts(node), node.conf.name)
        everyone.add(node, amounts)
        yield
    return (yield from render(Section(nodes.STATE_GAUGES).add(everyone), each))


def _partitions(core: Core) -> Work[bytes]:
    members: dict[str, nodes.Nodes] = defaultdict(nodes.Nodes)
    for node in nodes.each_node(core):
        amounts = nodes.amounts(node)
        for name in node.partitions:
            members[name].add(node, amounts)
        yield
    groups = yield from jobs.count_jobs(
        core.world, lambda job: [job.partition] if job.partition else job.spec.partitions
    )
    of_jobs = Section(jobs.GAUGES + jobs.SIZE_GAUGES, "partition", "partition")
    of_nodes = Section(nodes.STATE_GAUGES + nodes.PARTITION_GAUGES, "partition", "partition")
    for name in (names := list(core.world.fleet.partitions)):
        of_jobs.add(groups[name], name)
        of_nodes.add(members[name], name)
        yield
    return (yield from render(Section([_PARTITIONS]).add(len(names)), of_jobs, of_nodes))


def _scheduler(gather: Callable[[], Work[Statistics]]) -> Work[bytes]:
    figures = yield from gather()
    return (yield from render(Section(scheduler.GAUGES).add(figures)))


class Endpoints:
    def __init__(self, controller: "Controller", gather: Callable[[], Work[Statistics]]) -> None:
        pages: dict[str, Callable[[], Work[bytes]]] = {
            "jobs": lambda: _jobs(controller.engine.core),
            "jobs-users-accts": lambda: _users_and_accounts(controller.engine.core),
            "nodes": lambda: _nodes(controller.engine.core),
            "partitions": lambda: _partitions(controller.engine.core),
            "scheduler": lambda: _scheduler(gather),
        }
        self._controller = controller
        self._pages = {f"/metrics/{name}": Chore(controller.loop, page) for name, page in pages.items()}

    def answer(self, request: Request, respond: Respond) -> None:
        path = request.path.rstrip("/")
        if path in _PROBES:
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
