"""batchyard scale: what the autoscaler has and wants, and the standing request."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import msgspec

from batchyard.cli.common.console import write_lines
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.escaping import printable
from batchyard.conf.values.gres import parse_gres
from batchyard.conf.values.sizes import format_amount, parse_memory
from batchyard.conf.values.times import format_time
from batchyard.sched.model.elastic import RequestCapacity, ResourceBundle, ScalingStatus, ShowScaling
from batchyard.sched.model.replies import Done
from batchyard.sched.model.resources import ResourceRequest

_COLUMNS = {
    "TYPE": "name",
    "PROVIDER": "provider",
    "RUNNING": "running",
    "STARTING": "starting",
    "LEAVING": "leaving",
    "WANTED": "wanted",
    "MIN": "min_nodes",
    "MAX": "max_nodes",
}
_MOST = 2**31 - 1


def _parsed(parse: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, str | None], Any]:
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
        write_lines([_as_json(scaling)] if as_json else map(printable, _lines(scaling)))
    elif as_json:
        raise click.UsageError(f"--json does not go with {context.invoked_subcommand}")


@command.command()
@click.option("--count", type=click.IntRange(1, _MOST), default=1, show_default=True, help="How many times the rest.")
@click.option("--cpus", type=click.IntRange(1, _MOST), help="CPUs, on one node.")
@click.option(
    "--gpus", metavar="[TYPE:]N", callback=_parsed(lambda text: parse_gres(f"gpu:{text}")), help="GPUs beside them."
)
@click.option("--gres", metavar="LIST", callback=_parsed(parse_gres), help="Other generic resources.")
@click.option("--mem", metavar="SIZE", callback=_parsed(parse_memory), help="Memory.")
@click.option("--select", metavar="LABELS", callback=_parsed(str), help="The labels that the nodes must have.")
@click.option("-p", "--partition", metavar="NAME", callback=_parsed(str), help="[default: the default partition]")
@click.option("--add", is_flag=True, help="Keep what is requested already.")
def request(count: int, partition: str | None, add: bool, **asked: Any) -> None:
    """Keep the cluster large enough for this, busy or not, until `batchyard scale release`."""
    each = ResourceRequest(
        cpus_per_task=asked["cpus"] or 0,
        gres_per_node=(*(asked["gpus"] or ()), *(asked["gres"] or ())),
        mem_per_node=asked["mem"],
        select=(asked["select"],) if asked["select"] else (),
    )
    cluster = RpcClient()
    cluster.call(RequestCapacity((ResourceBundle(each, count, partition or ""),), add), Done)
    write_lines(map(printable, _lines(cluster.call(ShowScaling(), ScalingStatus), decisions=False)))


@command.command()
def release() -> None:
    """Drop the standing request. Its nodes leave once they have been idle for their IdleTime."""
    RpcClient().call(RequestCapacity(), Done)


def _describe(bundle: ResourceBundle) -> str:
    request = bundle.request
    words = [f"{request.cpus_per_task} CPUs"] * bool(request.cpus_per_task)
    words += [":".join(filter(None, (it.name, it.type, format_amount(it.count)))) for it in request.gres_per_node]
    words += [f"{request.mem_per_node} MiB"] * ((request.mem_per_node or 0) > 1)
    return f"{bundle.count} x {', '.join([*words, *request.select]) or '1 CPU'} in partition {bundle.partition}"


def _lines(scaling: ScalingStatus, decisions: bool = True) -> Iterator[str]:
    if not scaling.types:
        yield "This cluster has no node types: add a NodeType line to its slurm.conf."
        return
    rows = [list(_COLUMNS), *([str(getattr(kind, field)) for field in _COLUMNS.values()] for kind in scaling.types)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(f"{cell:{'<' if at < 2 else '>'}{widths[at]}}" for at, cell in enumerate(row))
    if scaling.max_elastic_nodes is not None:
        yield f"At most {scaling.max_elastic_nodes} of all types together."
    sections = {
        "Backing off": [
            f"{kind.name}, for {max(0, kind.retry_time - time.time()):.0f} s more: {kind.failure}"
            for kind in scaling.types
            if kind.retry_time
        ],
        "Standing request": list(map(_describe, scaling.standing)),
        "Unmet demand": [f"{each.what}: {each.why}" for each in scaling.unmet],
        "Recent decisions": [f"{format_time(when)}  {text}" for when, text in scaling.decisions if decisions],
    }
    for title, lines in sections.items():
        yield from ["", f"{title}:", *(f"  {line}" for line in lines)] if lines else ()


def _as_json(scaling: ScalingStatus) -> str:
    document = {
        "types": list(map(msgspec.structs.asdict, scaling.types)),
        "max_elastic_nodes": scaling.max_elastic_nodes,
        "standing_request": list(map(_describe, scaling.standing)),
        "unmet": scaling.unmet,
        "decisions": [{"time": when, "text": text} for when, text in scaling.decisions],
    }
    return msgspec.json.format(msgspec.json.encode(document)).decode()
