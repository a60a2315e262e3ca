"""batchyard scale: what the autoscaler has and wants, and the standing request."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import msgspec

from batchyard.cli.common.console import write_lines
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.escaping import printable
from batchyard.conf.records import Gres
from batchyard.conf.values.gres import parse_gres
from batchyard.conf.values.sizes import format_amount, parse_memory
from batchyard.conf.values.times import format_time
from batchyard.sched.model.elastic import NodeTypeStatus, RequestCapacity, ResourceBundle, ScalingStatus, ShowScaling
from batchyard.sched.model.replies import Done
from batchyard.sched.model.resources import ResourceRequest

_HEADINGS = ("TYPE", "PROVIDER", "RUNNING", "STARTING", "LEAVING", "WANTED", "MIN", "MAX")
_TEXT_COLUMNS = 2  # these come first, and are aligned to the left
_MAX_COUNT = 2**31 - 1


def _parse_with(parse: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    """A click callback that parses an option's value, once that has been made safe to print."""

    def callback(_: click.Context, __: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(printable(text.encode(errors="backslashreplace")))
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


@click.group("scale", invoke_without_command=True, short_help="Show the elastic nodes, or ask for room in advance.")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show each node type's running, starting and wanted nodes, the unmet demand, and the recent decisions."""
    if not context.invoked_subcommand:
        scaling = RpcClient().call(ShowScaling(), ScalingStatus)
        write_lines([_as_json(scaling)] if as_json else map(printable, _report(scaling, with_decisions=True)))
    elif as_json:
        raise click.UsageError(f"--json does not go with {context.invoked_subcommand}")


@command.command()
@click.option(
    "--count", type=click.IntRange(1, _MAX_COUNT), default=1, show_default=True, help="How many times the rest."
)
@click.option("--cpus", type=click.IntRange(1, _MAX_COUNT), help="CPUs, on one node.")
@click.option(
    "--gpus", metavar="[TYPE:]N", callback=_parse_with(lambda text: parse_gres(f"gpu:{text}")), help="GPUs beside them."
)
@click.option("--gres", metavar="LIST", callback=_parse_with(parse_gres), help="Other generic resources.")
@click.option("--mem", metavar="SIZE", callback=_parse_with(parse_memory), help="Memory.")
@click.option("--select", metavar="LABELS", callback=_parse_with(str), help="The labels that the nodes must have.")
@click.option("-p", "--partition", metavar="NAME", callback=_parse_with(str), help="[default: the default partition]")
@click.option("--add", is_flag=True, help="Keep what is requested already.")
def request(
    count: int,
    cpus: int | None,
    gpus: tuple[Gres, ...] | None,
    gres: tuple[Gres, ...] | None,
    mem: int | None,
    select: str | None,
    partition: str | None,
    add: bool,
) -> None:
    """Keep the cluster large enough for this, busy or not, until `batchyard scale release`."""
    per_node = ResourceRequest(
        cpus_per_task=cpus or 0,
        gres_per_node=(*(gpus or ()), *(gres or ())),
        mem_per_node=mem,
        select=(select,) if select else (),
    )
    client = RpcClient()
    client.call(RequestCapacity((ResourceBundle(per_node, count, partition or ""),), add), Done)
    write_lines(map(printable, _report(client.call(ShowScaling(), ScalingStatus), with_decisions=False)))


@command.command()
def release() -> None:
    """Drop the standing request. Its nodes leave once they have been idle for their IdleTime."""
    RpcClient().call(RequestCapacity(), Done)


def _report(scaling: ScalingStatus, with_decisions: bool) -> Iterator[str]:
    if not scaling.types:
        yield "This cluster has no node types: add a NodeType line to its slurm.conf."
        return
    yield from _table(scaling.types)
    if scaling.max_elastic_nodes is not None:
        yield f"At most {scaling.max_elastic_nodes} of all types together."
    sections = {
        "Backing off": [_describe_backoff(node_type) for node_type in scaling.types if node_type.retry_time],
        "Standing request": [_describe_bundle(bundle) for bundle in scaling.standing],
        "Unmet demand": [f"{unmet.what}: {unmet.why}" for unmet in scaling.unmet],
    }
    if with_decisions:
        sections["Recent decisions"] = [f"{format_time(when)}  {text}" for when, text in scaling.decisions]
    for title, lines in sections.items():
        if lines:
            yield ""
            yield f"{title}:"
            yield from (f"  {line}" for line in lines)


def _table(node_types: list[NodeTypeStatus]) -> Iterator[str]:
    rows = [_HEADINGS, *map(_table_row, node_types)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(widths[column]) if column < _TEXT_COLUMNS else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        yield "  ".join(cells)


def _table_row(info: NodeTypeStatus) -> tuple[str, ...]:
    counts = (info.running, info.starting, info.leaving, info.wanted, info.min_nodes, info.max_nodes)
    return (info.name, info.provider, *map(str, counts))


def _describe_backoff(node_type: NodeTypeStatus) -> str:
    seconds = max(0, node_type.retry_time - time.time())
    return f"{node_type.name}, for {seconds:.0f} s more: {node_type.failure}"


def _describe_bundle(bundle: ResourceBundle) -> str:
    request = bundle.request
    words = []
    if request.cpus_per_task:
        words.append(f"{request.cpus_per_task} CPUs")
    for gres in request.gres_per_node:
        words.append(":".join(part for part in (gres.name, gres.type, format_amount(gres.count)) if part))
    if request.mem_per_node is not None and request.mem_per_node > 1:
        words.append(f"{request.mem_per_node} MiB")
    words += request.select
    return f"{bundle.count} x {', '.join(words) or '1 CPU'} in partition {bundle.partition}"


def _as_json(scaling: ScalingStatus) -> str:
    document = {
        "types": [_node_type_as_json(node_type) for node_type in scaling.types],
        "max_elastic_nodes": scaling.max_elastic_nodes,
        "standing_request": [_describe_bundle(bundle) for bundle in scaling.standing],
        "unmet": [{"what": unmet.what, "why": unmet.why} for unmet in scaling.unmet],
        "decisions": [{"time": when, "text": text} for when, text in scaling.decisions],
    }
    return msgspec.json.format(msgspec.json.encode(document)).decode()


def _node_type_as_json(info: NodeTypeStatus) -> dict[str, object]:
    return {
        "name": info.name,
        "provider": info.provider,
        "min_nodes": info.min_nodes,
        "max_nodes": info.max_nodes,
        "running": info.running,
        "starting": info.starting,
        "leaving": info.leaving,
        "wanted": info.wanted,
        "retry_time": info.retry_time,
        "failure": info.failure,
    }
