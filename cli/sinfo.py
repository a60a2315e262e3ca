"""sinfo: partitions, and the state of their nodes."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import parse_sort_order
from batchyard.cli.common.query import CommandContext
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import parse_list, parse_nodes
from batchyard.client.views.escaping import printable
from batchyard.client.views.field import Field, FieldTable, SortField, sort_rows
from batchyard.client.views.fields.node import APPROXIMATE_FIELDS, NODE_GROUP_FIELDS, TOTAL_FIELDS, starred_name
from batchyard.client.views.node_states import base_state, parse_node_state_filter
from batchyard.client.views.node_view import NodeGroup, NodeView
from batchyard.conf.values import hostlist
from batchyard.sched.model.node import NodeInfo


class _ListingStyle(NamedTuple):
    """In the formats, {P} and {N} stand for widths that fit the longest name of a partition and of a node."""

    format: str
    long_format: str  # with --long
    sort: str


_DEFAULT_SORT = "#P,-t"
_SUMMARY_FORMAT = "%{P}P %.5a %.10l %.16F %N"
# If several of these options are given, the first here counts.
_STYLES_BY_OPTION = {
    "summarize": _ListingStyle(_SUMMARY_FORMAT, _SUMMARY_FORMAT, "#P"),
    "Node": _ListingStyle("%{N}N %.6D %.{P}P %6t", "%{N}N %.6D %.{P}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E", "N"),
    "list-reasons": _ListingStyle("%20E %9u %19H %N", "%20E %12U %19H %6t %N", _DEFAULT_SORT),
}
_DEFAULT_STYLE = _ListingStyle(
    "%{P}P %.5a %.10l %.6D %.6t %N", "%{P}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N", _DEFAULT_SORT
)
_MIN_NAME_WIDTH = 9
# Nodes share an entry of the JSON if they agree in these fields. It has the others as lists, ranges or totals.
_JSON_GROUP_FIELDS = (
    *("PartitionName", "StateComplete", "AllocMem", "Comment", "Extra", "Features", "features_act", "Gres", "GresUsed"),
    *("Reason", "Reservation", "TimeStamp", "User", *APPROXIMATE_FIELDS),
)

COMMAND = Command(
    "sinfo",
    "Usage: sinfo [OPTIONS]",
    (
        Option("all", "a", help="include hidden partitions", variables=("SINFO_ALL",)),
        Option("dead", "d", help="only nodes that do not respond"),
        Option("exact", "e", help="put nodes on one line only if all its values are equal"),
        Option("Format", "O", "FIELDS", "the fields, each NAME[:[.][WIDTH][SUFFIX]]"),
        Option("format", "o", "FORMAT", "the fields, each %[.][WIDTH]LETTER", variables=("SINFO_FORMAT",)),
        Option("future", "F", help="include FUTURE nodes", variables=("SINFO_FUTURE", "SCONTROL_FUTURE")),
        Option("list-reasons", "R", help="say why nodes are down, drained or failing"),
        Option("Node", "N", help="print a line for each node and partition"),
        Option("nodes", "n", "NODES", "only these nodes", parse_nodes),
        Option("partition", "p", "NAMES", "only these partitions", parse_list, variables=("SINFO_PARTITION",)),
        Option("reservation", "T", help="list the reservations instead"),
        Option("responding", "r", help="only nodes that respond"),
        Option("sort", "S", "FIELDS", "sort by these letters of --format; -LETTER descends", variables=("SINFO_SORT",)),
        Option("states", "t", "STATES", "only nodes in any of A,B or all of A+B; ~A is not A", parse_node_state_filter),
        Option("summarize", "s", help="print one line for each partition"),
        *query.LISTING_OPTIONS,
        *query.query_options("SINFO"),
        *help_options(),
    ),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    query.refuse_operands(operands)
    if console.verbosity > 0:
        write_lines(_option_lines(values, console.verbosity))

    def listing() -> list[str]:
        if "reservation" in values:
            with query.reported_as("slurm_load_reservations", console):
                return _list_reservations(CommandContext(values), argv)
        with query.reported_as("slurm_load_partitions", console):
            context = CommandContext(values)
            console.info(f"the controller sent {len(context.node_listing.nodes)} nodes", 1)
            return _list_nodes(context, argv)

    return query.print_repeatedly(values, listing)


def _option_lines(values: OptionValues, verbosity: int) -> list[str]:
    """What --verbose prints first."""

    def flag(option: str) -> str:
        return "true" if option in values else "false"

    shown = {
        "dead": flag("dead"),
        "exact": int("exact" in values),
        "format": values.get("format") or values.get("Format") or "(null)",
        "iterate": values.get("iterate", 0),
        "long": flag("long"),
        "no_header": flag("noheader"),
        "node_format": flag("Node"),
        "nodes": hostlist.compress(values.get("nodes", ())) or "n/a",
        "partition": ",".join(values.get("partition", ())) or "n/a",
        "responding": flag("responding"),
        "states": values["states"].text if "states" in values else "(null)",
        "sort": values.get("sort", "(null)"),
        "summarize": flag("summarize"),
        "verbose": verbosity,
    }
    rule = "-" * 29
    return [rule, *(printable(f"{name:<11} = {value}") for name, value in shown.items()), rule, ""]


def _list_nodes(context: CommandContext, argv: list[str]) -> list[str]:
    values = context.values
    partitions = _selected_partitions(context)
    if "json" in values:
        from batchyard.client.views.data_parser.nodes import dump_node_groups

        groups = _group_into_lines(partitions, [NODE_GROUP_FIELDS[name] for name in _JSON_GROUP_FIELDS], values)
        groups = sort_rows(groups, _sort_order("N" if "Node" in values else _DEFAULT_SORT, context))
        return context.json_lines(["sinfo", *argv], dump_node_groups(groups, context))
    style = next((style for option, style in _STYLES_BY_OPTION.items() if option in values), _DEFAULT_STYLE)
    default_format = style.long_format if "long" in values else style.format
    partition_width = _name_width(starred_name(group.partition) for group in partitions)
    node_width = _name_width(view.node.conf.name for group in partitions for view in group.members)
    layout = query.chosen_layout(values, NODE_GROUP_FIELDS, default_format.format(P=partition_width, N=node_width))
    groups = _group_into_lines(partitions, layout.fields, values)
    groups = sort_rows(groups, _sort_order(values.get("sort", style.sort), context))
    return query.header_lines(context, layout) + layout.lines(groups)


def _name_width(names: Iterable[str]) -> int:
    return max([_MIN_NAME_WIDTH, *map(len, names)])


def _node_filters(values: OptionValues) -> Iterator[Callable[[NodeInfo], bool]]:
    states = values.get("states")
    if states:
        yield states.matches
    if not (values.get("future") or (states and states.asks_for("FUTURE"))):
        yield lambda node: base_state(node) != "FUTURE"
    if "list-reasons" in values:
        yield parse_node_state_filter("down,drain,fail").matches
    if "dead" in values:
        yield parse_node_state_filter("no_respond").matches
    if "responding" in values:
        yield parse_node_state_filter("~no_respond").matches
    if names := set(values.get("nodes", ())):
        yield lambda node: node.conf.name in names


def _selected_partitions(context: CommandContext) -> list[NodeGroup]:
    """A group for each partition that is asked for, with its nodes that pass the filters."""
    filters = list(_node_filters(context.values))
    nodes = [node for node in context.node_listing.nodes if all(passes(node) for passes in filters)]
    nodes.sort(key=lambda node: hostlist.sort_key(node.conf.name))
    views = [NodeView(node, context) for node in nodes]
    named = context.values.get("partition")
    groups = []
    for name, partition in context.partitions.items():
        is_shown = name in named if named else name not in context.hidden_partitions
        if is_shown:
            groups.append(NodeGroup(partition, [view for view in views if name in view.node.partitions]))
    return groups


def _group_into_lines(
    partitions: list[NodeGroup], fields: list[Field[NodeGroup]], values: OptionValues
) -> list[NodeGroup]:
    """Puts nodes on one line if they have the same text in all the fields that tell nodes apart."""
    if "Node" in values:
        return [NodeGroup(group.partition, [view]) for group in partitions for view in group.members]
    ignored = TOTAL_FIELDS if values.get("exact") else TOTAL_FIELDS + APPROXIMATE_FIELDS
    key_fields = [field for field in fields if field.name not in ignored]
    shows_partition = any(field.name.startswith("Partition") for field in fields)
    lines: dict[tuple[str, ...], NodeGroup] = {}
    for group in partitions:
        singles = [NodeGroup(group.partition, [view]) for view in group.members]
        if not singles and shows_partition:  # A partition without nodes still has a line.
            singles = [NodeGroup(group.partition, [])]
        for single in singles:
            key = tuple(field.text(single) for field in key_fields)
            if key in lines:
                lines[key].members += single.members
            else:
                lines[key] = single
    for line in lines.values():
        # A line may span partitions, and would then have a node once for each partition that it is in.
        by_name = {view.node.conf.name: view for view in line.members}
        line.members = [by_name[name] for name in sorted(by_name, key=hostlist.sort_key)]
    return list(lines.values())


def _sort_order(text: str, context: CommandContext) -> list[SortField[NodeGroup]]:
    """Besides the fields' letters, sinfo has `#P` and `#R` for the order of the partitions in the configuration."""
    names = list(context.partitions)
    conf_order: Field[NodeGroup] = Field("#", "", lambda group: names.index(group.partition.name), "#")
    table = FieldTable(*NODE_GROUP_FIELDS, conf_order)
    return parse_sort_order(text.replace("#P", "#").replace("#R", "#"), table)


def _list_reservations(context: CommandContext, argv: list[str]) -> list[str]:
    from batchyard.client.views.fields.reservation import RESERVATION_FIELDS, reservation_views

    views = reservation_views(context)
    if "json" in context.values:
        from batchyard.client.views.data_parser.reservations import dump_reservations

        return context.json_lines(["sinfo", *argv], dump_reservations(views, context))
    if not views:
        return ["No reservations in the system"]
    heading = [field.heading for field in RESERVATION_FIELDS]
    rows = [[field.text(view) for field in RESERVATION_FIELDS] for view in views]
    name_width = max(len(name) for name, *_ in [heading, *rows])
    if not context.values.get("noheader"):
        rows.insert(0, heading)
    return [
        f"{name:<{name_width}}  {state:>8}  {start:>19}  {end:>19}  {duration:>11}  {node_list}"
        for name, state, start, end, duration, node_list in rows
    ]
