"""The lines of `scontrol show` for each entity. Every function takes the session and the words after the entity."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.query import CommandContext
from batchyard.cli.scontrol import paragraphs as blocks
from batchyard.cli.scontrol.key_value_layout import paragraphs
from batchyard.cli.scontrol.session import ScontrolSession
from batchyard.client.errors import Failure
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import JobSelection, parse_job_ids
from batchyard.client.views.job_view import JobView, StepView
from batchyard.conf.location import short_hostname
from batchyard.conf.values import hostlist
from batchyard.conf.values.sizes import format_amount
from batchyard.conf.values.times import format_time
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.calls import JobFilter, ListJobs, ListLicenses
from batchyard.sched.model.job import Job
from batchyard.sched.model.replies import BAD_JOB, LicensesReply, Refused
from batchyard.sched.model.step import Step


def _answer(
    session: ScontrolSession,
    context: CommandContext,
    kind: str,
    rows: list[Any],
    describe: Callable[[Any, CommandContext], list[str]],
) -> list[str]:
    if "json" in session.values:
        from batchyard.client.views.data_parser import jobs as queue
        from batchyard.client.views.data_parser import nodes, reservations

        dumps: dict[str, Callable[[Any, CommandContext], dict[str, Any]]] = {
            "jobs": queue.jobs,
            "job steps": queue.steps,
            "nodes": nodes.nodes,
            "partitions": nodes.partitions,
            "reservations": reservations.reservations,
        }
        return context.json_lines(session.argv, dumps[kind](rows, context))
    if not rows:
        return [f"No {kind} in the system"] * (session.console.verbosity >= 0)
    return paragraphs((describe(row, context) for row in rows), bool(session.values.get("oneliner")))


def _not_found(what: str) -> Failure:
    write_lines([printable(f"{what} not found")])
    return Failure()


def _load(context: CommandContext, words: list[str], steps: bool) -> list[tuple[Job, list[Step]]]:
    try:
        selection = JobSelection(parse_job_ids(" ".join(words)))
    except ValueError:
        raise Refused(BAD_JOB) from None
    found = selection.with_steps(context.rpc.jobs(ListJobs(JobFilter(jobs=selection.whole_jobs), steps)))
    if selection.whole_jobs and not found:
        raise Refused(BAD_JOB)
    return [item for item in found if words or context.is_visible(item[0])]


def jobs(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_jobs error"):
        context = CommandContext({**session.values, "expand-patterns": "json" not in session.values})
        views = [JobView.of(job, context) for job, _ in _load(context, words, steps=False)]
        return _answer(session, context, "jobs", views, blocks.job)


def steps(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_get_job_steps error"):
        context = session.context()
        found = _load(context, words, steps=True)
        views = [StepView(step, JobView.of(job, context)) for job, steps in found for step in steps]
        if words and not views and "json" not in session.values:
            raise _not_found(f"Job step {words[0]}")
        return _answer(session, context, "job steps", views, blocks.step)


def nodes(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_node error"):
        context = session.context()
        known = {node.conf.name: node for node in context.node_listing.nodes}
        names = hostlist.expand(" ".join(words))
        if missing := [name for name in names if name not in known]:
            raise _not_found(f"Node {missing[0]}")
        listed = [known[name] for name in names] or [
            node
            for node in known.values()
            if (node.state[0] != "FUTURE" or session.values.get("future"))
            and not (node.partitions and context.hidden_partitions.issuperset(node.partitions))
        ]
        return _answer(session, context, "nodes", listed, blocks.node)


def partitions(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_partitions error"):
        context = session.context()
        if missing := [name for name in words if name not in context.partitions]:
            raise _not_found(f"Partition {missing[0]}")
        names = words or [name for name in context.partitions if name not in context.hidden_partitions]
        return _answer(session, context, "partitions", [context.partitions[name] for name in names], blocks.partition)


def reservations(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_reservations error"):
        context = session.context()
        known = {info.record.name: info for info in context.reservations}
        if missing := [name for name in words if name not in known]:
            raise _not_found(f"Reservation {missing[0]}")
        return _answer(session, context, "reservations", [known[name] for name in words or known], blocks.reservation)


def licenses(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_licenses error"):
        context = session.context()
        found = [
            each for each in context.rpc.call(ListLicenses(), LicensesReply).licenses if not words or each[0] in words
        ]
        reserved = sum((Counter(info.record.licenses) for info in context.reservations if info.active), Counter[str]())
    counts = {
        name: {"Total": total, "Used": used, "Free": max(0, total - used), "Reserved": reserved[name]}
        for name, total, used in found
    }
    if "json" in session.values:
        dumped = [{"LicenseName": name, **each, "Remote": False} for name, each in counts.items()]
        return context.json_lines(session.argv, {"licenses": dumped})
    if words and not found:
        raise _not_found(f"License {words[0]}")
    joint = " " if session.values.get("oneliner") else "\n    "
    shown = {name: " ".join(f"{key}={format_amount(n)}" for key, n in each.items()) for name, each in counts.items()}
    lines = [f"LicenseName={name}{joint}{text} Remote=no" for name, text in shown.items()]
    return lines or ["No licenses configured in Slurm."]


def _text_only(session: ScontrolSession, entity: str) -> None:
    if "json" in session.values:
        raise Failure(f"show {entity} has no JSON form")


def _settings(items: Iterable[tuple[str, str]], wanted: list[str]) -> list[str]:
    names = [name.lower() for name in wanted]
    return [printable(f"{key:<23} = {value}") for key, value in items if not names or key.lower() in names]


def config(session: ScontrolSession, words: list[str]) -> list[str]:
    _text_only(session, "config")
    with session.reported_as("slurm_load_ctl_conf error"):
        context = session.context()
        conf = context.configuration
    derived = {
        "BOOT_TIME": format_time(conf.boot_time),
        "NEXT_JOB_ID": str(conf.next_job_id),
        "SLURM_CONF": conf.path,
        "SLURM_VERSION": SLURM_VERSION,
    }
    lines = _settings(sorted((dict(conf.shown) | derived).items(), key=lambda item: item[0].lower()), words)
    if words:
        return lines + _settings(conf.cgroup_shown, words)
    cgroup = ["", "Cgroup Support Configuration:", *_settings(conf.cgroup_shown, [])] if conf.cgroup_shown else []
    status = f"Slurmctld(primary) at {conf.settings.controller_host} is UP"
    return [f"Configuration data as of {format_time(context.now)}", *lines, *cgroup, "", status]


def _local_hosts() -> set[str]:
    return {"localhost", os.uname().nodename, short_hostname()}


def _nodes_on(context: CommandContext, hosts: set[str]) -> list[str]:
    return [node.conf.name for node in context.node_listing.nodes if node.conf.hostname in hosts]


def aliases(session: ScontrolSession, words: list[str]) -> list[str]:
    _text_only(session, "aliases")
    return list(filter(None, [" ".join(_nodes_on(session.context(), set(words) or _local_hosts()))]))


def daemons(session: ScontrolSession, words: list[str]) -> list[str]:
    _text_only(session, "daemons")
    context, here = session.context(), _local_hosts()
    wanted = {"slurmctld": context.configuration.settings.controller_host in here, "slurmd": _nodes_on(context, here)}
    return [" ".join(name for name, needed in wanted.items() if needed)]


def topology(session: ScontrolSession, words: list[str]) -> list[str]:
    """Words choose a unit by name (`s1`, `switch=s1`), or the units above some nodes (`node=n[1-2]`)."""
    from batchyard.conf.files.load import load
    from batchyard.conf.files.problems import ConfError

    _text_only(session, "topology")
    try:
        units = load(session.context().rpc.conf).config.topology
    except ConfError as error:
        raise Failure(*str(error).splitlines()) from None
    if not units:
        raise Failure("No topology information available")
    children = {unit.name: unit.children for unit in units}
    for key, _, value in (word.rpartition("=") for word in words):
        below = set(hostlist.expand(value))
        units = tuple(unit for unit in units if (key != "node" and unit.name == value) or below <= set(unit.nodes))
    if not units:
        raise Failure(f"Topology information contains no unit or node named {' '.join(words)}")
    return [blocks.topology_unit(unit, children) for unit in units]
