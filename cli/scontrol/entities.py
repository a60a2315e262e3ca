"""Fetches and lists each entity of `scontrol show` that the controller has.

The JSON modules are imported only under --json, which keeps the usual start quick.
"""

import os
import pwd
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import TypeVar

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.query import CommandContext
from batchyard.cli.scontrol import local_node, paragraphs, topology
from batchyard.cli.scontrol.session import ScontrolSession
from batchyard.client.errors import Failure
from batchyard.client.values import parse_job_refs
from batchyard.client.views.escaping import printable
from batchyard.client.views.field import NULL
from batchyard.client.views.fields.reservation import reservation_views
from batchyard.client.views.job_selection import JobSelection, JobWithSteps
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.node_states import base_state
from batchyard.client.views.node_view import NodeView
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Amount
from batchyard.conf.values import hostlist
from batchyard.conf.values.sizes import format_amount
from batchyard.conf.values.times import format_time
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.calls import JobFilter, ListJobs, ListLicenses
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.replies import BAD_JOB, LicensesReply, Refused
from batchyard.sched.model.step import Step, step_number

Row = TypeVar("Row")


def _text_listing(
    session: ScontrolSession, noun: str, rows: list[Row], make_lines: Callable[[Row], list[str]]
) -> list[str]:
    if rows:
        return paragraphs.join_paragraphs(map(make_lines, rows), one_line=bool(session.values.get("oneliner")))
    is_quiet = session.console.verbosity < 0
    return [] if is_quiet else [f"No {noun} in the system"]


def _not_found(what: str) -> Failure:
    """As in Slurm, this one error goes to stdout."""
    write_lines([printable(f"{what} not found")])
    return Failure()


def _require_known(noun: str, names: Iterable[str], known: Container[str]) -> None:
    for name in names:
        if name not in known:
            raise _not_found(f"{noun} {name}")


def _load_jobs(context: CommandContext, words: list[str], with_steps: bool) -> list[JobWithSteps]:
    try:
        selection = JobSelection(parse_job_refs(" ".join(words)))
    except ValueError:
        raise Refused(BAD_JOB) from None
    found = selection.with_steps(context.rpc.list_jobs(ListJobs(JobFilter(jobs=selection.whole_jobs), with_steps)))
    if selection.whole_jobs and not found:
        array_ids = tuple(JobRef(ref.id) for ref in selection.whole_jobs if ref.tasks)
        if array_ids and not with_steps and context.rpc.list_jobs(ListJobs(JobFilter(jobs=array_ids))).jobs:
            raise _not_found(f"Job {' '.join(words)}")  # The array is there, but not those tasks.
        raise Refused(BAD_JOB)
    return [each for each in found if words or context.is_visible(each.job)]


def _job_context(session: ScontrolSession) -> CommandContext:
    """The text has the file names expanded. JSON has them both ways, under different keys."""
    return CommandContext({**session.values, "expand-patterns": "json" not in session.values})


def _list_jobs(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_jobs error"):
        context = _job_context(session)
        views = [JobView.of(job, context) for job, _ in _load_jobs(context, words, with_steps=False)]
        if "json" in session.values:
            from batchyard.client.views.data_parser.jobs import dump_jobs

            return context.json_lines(session.argv, dump_jobs(views, context))
        details = bool(session.values.get("details"))
        return _text_listing(session, "jobs", views, lambda view: paragraphs.job_lines(view, details))


def _list_steps(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_get_job_steps error"):
        context = _job_context(session)
        views = []
        for job, steps in _load_jobs(context, words, with_steps=True):
            views += [StepView(step, JobView.of(job, context)) for step in sorted(steps, key=_special_steps_first)]
        if "json" in session.values:
            from batchyard.client.views.data_parser.jobs import dump_steps

            return context.json_lines(session.argv, dump_steps(views, context))
        if words and not views:
            raise _not_found(f"Job step {words[0]}")
        details = bool(session.values.get("details"))
        return _text_listing(session, "job steps", views, lambda view: paragraphs.step_lines(view, details))


def _special_steps_first(step: Step) -> tuple[int, int]:
    return step_number(step.id), step.id


def _is_listed_by_default(node: NodeInfo, context: CommandContext) -> bool:
    if base_state(node) == "FUTURE" and not context.values.get("future"):
        return False
    return not node.partitions or not context.hidden_partitions.issuperset(node.partitions)


def _list_nodes(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_node error"):
        context = session.context()
        known = {node.conf.name: node for node in context.node_listing.nodes}
        names = hostlist.expand(" ".join(words))
        _require_known("Node", names, known)
        names = names or [name for name, node in known.items() if _is_listed_by_default(node, context)]
        views = [NodeView(known[name], context) for name in names]
        if "json" in session.values:
            from batchyard.client.views.data_parser.nodes import dump_nodes

            return context.json_lines(session.argv, dump_nodes(views, context))
        details = bool(session.values.get("details"))
        return _text_listing(session, "nodes", views, lambda view: paragraphs.node_lines(view, details))


def _list_partitions(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_partitions error"):
        context = session.context()
        _require_known("Partition", words, context.partitions)
        names = words or [name for name in context.partitions if name not in context.hidden_partitions]
        partitions = [context.partitions[name] for name in names]
        if "json" in session.values:
            from batchyard.client.views.data_parser.nodes import dump_partitions

            return context.json_lines(session.argv, dump_partitions(partitions, context))
        return _text_listing(session, "partitions", partitions, lambda conf: paragraphs.partition_lines(conf, context))


def _list_reservations(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_reservations error"):
        context = session.context()
        known = {view.record.name: view for view in reservation_views(context)}
        _require_known("Reservation", words, known)
        views = [known[name] for name in words or known]
        if "json" in session.values:
            from batchyard.client.views.data_parser.reservations import dump_reservations

            return context.json_lines(session.argv, dump_reservations(views, context))
        return _text_listing(session, "reservations", views, paragraphs.reservation_lines)


def _license_counts(context: CommandContext, names: list[str]) -> dict[str, dict[str, Amount]]:
    """The figures of these licenses, or of all if none is named."""
    licenses = context.rpc.call(ListLicenses(), LicensesReply).licenses
    reserved = Counter[str]()
    for info in context.reservations:
        if info.active:
            reserved.update(info.record.licenses)
    return {
        name: {"Total": total, "Used": used, "Free": max(0, total - used), "Reserved": reserved[name]}
        for name, total, used in licenses
        if not names or name in names
    }


def _list_licenses(session: ScontrolSession, words: list[str]) -> list[str]:
    with session.reported_as("slurm_load_licenses error"):
        context = session.context()
        licenses = _license_counts(context, words)
    if "json" in session.values:
        dumped = [{"LicenseName": name, **counts, "Remote": False} for name, counts in licenses.items()]
        return context.json_lines(session.argv, {"licenses": dumped})
    if words and not licenses:
        raise _not_found(f"License {words[0]}")
    separator = " " if session.values.get("oneliner") else "\n    "
    lines = []
    for name, counts in licenses.items():
        figures = " ".join(f"{key}={format_amount(count)}" for key, count in counts.items())
        lines.append(f"LicenseName={name}{separator}{figures} Remote=no")
    return lines or ["No licenses configured in Slurm."]


def _refuse_json(session: ScontrolSession, entity: str) -> None:
    if "json" in session.values:
        raise Failure(f"show {entity} has no JSON form")


def _setting_lines(settings: Iterable[tuple[str, str]], keys: Iterable[str] = ()) -> list[str]:
    """The lines of the settings with these keys, or of all if none is given."""
    wanted = {key.lower() for key in keys}
    return [printable(f"{key:<23} = {value}") for key, value in settings if not wanted or key.lower() in wanted]


def _with_uid(user: str) -> str:
    """`root(0)`. A user whom this host does not know is shown without."""
    try:
        return f"{user}({pwd.getpwnam(user).pw_uid})"
    except KeyError:
        return user


def _list_config(session: ScontrolSession, words: list[str]) -> list[str]:
    _refuse_json(session, "config")
    with session.reported_as("slurm_load_ctl_conf error"):
        context = session.context()
        conf = context.configuration
    by_key = dict(conf.shown) | {
        "BOOT_TIME": format_time(conf.boot_time),
        "NEXT_JOB_ID": str(conf.next_job_id),
        "SLURM_CONF": conf.path,
        "SLURM_VERSION": SLURM_VERSION,
    }
    for key, value in by_key.items():
        if key.endswith(("Type", "Plugin", "MpiDefault")) and value.rpartition("/")[2] == "none":
            by_key[key] = NULL  # Slurm loads no plugin for `task/none` and the like.
    for key in by_key.keys() & {"SlurmUser", "SlurmdUser"}:
        by_key[key] = _with_uid(by_key[key])
    settings = [(key, by_key[key]) for key in sorted(by_key, key=str.lower)]
    if words:
        return _setting_lines([*settings, *conf.cgroup_shown], words)
    lines = [f"Configuration data as of {format_time(context.now)}", *_setting_lines(settings)]
    if conf.cgroup_shown:
        lines += ["", "Cgroup Support Configuration:", *_setting_lines(conf.cgroup_shown)]
    return [*lines, "", f"Slurmctld(primary) at {conf.settings.controller_host} is UP"]


def _local_host_names() -> set[str]:
    return {"localhost", os.uname().nodename, short_hostname()}


def _nodes_on_hosts(context: CommandContext, hosts: set[str]) -> list[str]:
    return [node.conf.name for node in context.node_listing.nodes if node.conf.hostname in hosts]


def _list_aliases(session: ScontrolSession, words: list[str]) -> list[str]:
    """The names of the nodes on these hosts, or on this one."""
    _refuse_json(session, "aliases")
    names = _nodes_on_hosts(session.context(), set(words) or _local_host_names())
    return [" ".join(names)] if names else []


def _list_daemons(session: ScontrolSession, _: list[str]) -> list[str]:
    """The daemons that should run on this host."""
    _refuse_json(session, "daemons")
    context = session.context()
    hosts = _local_host_names()
    daemons = []
    if context.configuration.settings.controller_host in hosts:
        daemons.append("slurmctld")
    if _nodes_on_hosts(context, hosts):
        daemons.append("slurmd")
    return [" ".join(daemons)]


def _list_federation(_: ScontrolSession, __: list[str]) -> list[str]:
    """No cluster is in a federation. Scripts ask, and take an empty answer to mean that."""
    return []


# Each takes the session and the words after the entity, and returns the lines to print.
LISTERS: dict[str, Callable[[ScontrolSession, list[str]], list[str]]] = {
    "jobs": _list_jobs,
    "steps": _list_steps,
    "nodes": _list_nodes,
    "partitions": _list_partitions,
    "reservations": _list_reservations,
    "licenses": _list_licenses,
    "config": _list_config,
    "aliases": _list_aliases,
    "slurmd": local_node.slurmd_lines,
    "daemons": _list_daemons,
    "federation": _list_federation,
    "topology": topology.show_topology,
    "topoconf": topology.show_topoconf,
}
