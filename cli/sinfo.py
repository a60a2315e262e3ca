"""sinfo: partitions, and the state of their nodes."""

from collections.abc import Callable, Iterator

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.cli.common.layouts import parse_sort_order
from batchyard.cli.common.query import CommandContext
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import nodes, words
from batchyard.client.views.field import Field, FieldTable, SortField, sort_rows
from batchyard.client.views.fields.node_group import APPROXIMATE, NODE_GROUP_FIELDS, TOTALS, NodeGroup
from batchyard.client.views.fields.reservation import RESERVATION_FIELDS
from batchyard.client.views.states import node_states
from batchyard.conf.records import PartitionConf
from batchyard.conf.values import hostlist
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.reservations import ReservationInfo

# By the option that chooses it: the format, the format with --long, and the order. {P} and {N} fit the longest name.
_STYLES = {
    "summarize": ("%{P}P %.5a %.10l %.16F %N", "", "#P"),
    "Node": ("%{N}N %.6D %.{P}P %6t", "%{N}N %.6D %.{P}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E", "N"),
    "list-reasons": ("%20E %9u %19H %N", "%20E %12U %19H %6t %N", "E"),
    "": ("%{P}P %.5a %.10l %.6D %.6t %N", "%{P}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N", "#P,-t"),
}
_NARROWEST = 9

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
        Option("nodes", "n", "NODES", "only these nodes", nodes),
        Option("partition", "p", "NAMES", "only these partitions", words, variables=("SINFO_PARTITION",)),
        Option("reservation", "T", help="list the reservations instead"),
        Option("responding", "r", help="only nodes that respond"),
        Option("sort", "S", "FIELDS", "sort by these letters of --format; -LETTER descends", variables=("SINFO_SORT",)),
        Option("states", "t", "STATES", "only nodes in any of A,B or all of A+B; ~A is not A", node_states),
        Option("summarize", "s", help="print one line for each partition"),
        *query.LISTING_OPTIONS,
        *query.query_options("SINFO"),
        *help_options(),
    ),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    query.refuse_operands(operands)

    def listing() -> list[str]:
        if "reservation" in values:
            with query.reported_as("slurm_load_reservations", console):
                return _reservations(CommandContext(values), argv)
        with query.reported_as("slurm_load_partitions", console):
            context = CommandContext(values)
            console.info(f"the controller sent {len(context.node_listing.nodes)} nodes", 1)
            return lines(context, argv)

    return query.print_repeatedly(values, listing)


def lines(context: CommandContext, argv: list[str]) -> list[str]:
    values, chosen = context.values, list(_chosen(context))
    if "json" in values:
        from batchyard.client.views.data_parser import nodes

        groups = _grouped(chosen, list(NODE_GROUP_FIELDS), values)
        return context.json_lines(["sinfo", *argv], nodes.groups(groups, context))
    short, long, order = next(style for name, style in _STYLES.items() if name in values or not name)
    widths = {
        "P": max([_NARROWEST, *(len(group.partition.name) + group.partition.default for group in chosen)]),
        "N": max([_NARROWEST, *(len(node.conf.name) for group in chosen for node in group.nodes)]),
    }
    layout = query.chosen_layout(
        values, NODE_GROUP_FIELDS, (long if long and "long" in values else short).format(**widths)
    )
    groups = sort_rows(_grouped(chosen, layout.fields, values), _order(values.get("sort", order), context))
    return query.header_lines(context, layout) + layout.lines(groups)


def _reservations(context: CommandContext, argv: list[str]) -> list[str]:

    if "json" in context.values:
        from batchyard.client.views.data_parser.reservations import reservations as dump

        return context.json_lines(["sinfo", *argv], dump(context.reservations, context))
    return _reservation_table(context.reservations, context)


def _node_tests(values: OptionValues) -> Iterator[Callable[[NodeInfo], bool]]:
    if "states" in values:
        yield values["states"]
    elif not values.get("future"):
        yield lambda node: node.state[0] != "FUTURE"
    if "list-reasons" in values:
        yield node_states("down,drain,fail")
    if "dead" in values:
        yield node_states("no_respond")
    if "responding" in values:
        yield node_states("~no_respond")
    if names := set(values.get("nodes", ())):
        yield lambda node: node.conf.name in names


def _chosen(context: CommandContext) -> Iterator[NodeGroup]:
    """Each partition that is asked for, with its nodes that pass the filters."""
    tests, named = list(_node_tests(context.values)), context.values.get("partition")
    passing = [node for node in context.node_listing.nodes if all(test(node) for test in tests)]
    passing.sort(key=lambda node: hostlist.sort_key(node.conf.name))
    for name, partition in context.partitions.items():
        if name in named if named else name not in context.hidden_partitions:
            yield NodeGroup(partition, [node for node in passing if name in node.partitions])


def _grouped(chosen: list[NodeGroup], fields: list[Field[NodeGroup]], values: OptionValues) -> list[NodeGroup]:
    if "Node" in values:
        return [NodeGroup(group.partition, [node]) for group in chosen for node in group.nodes]
    loose = TOTALS if values.get("exact") else TOTALS + APPROXIMATE
    telling = [field for field in fields if field.name not in loose]
    lines: dict[tuple[str, ...], tuple[PartitionConf, dict[str, NodeInfo]]] = {}
    for group in chosen:
        # A partition without nodes still has a line, if its name is shown.
        named = any(field.name.startswith("Partition") for field in fields)
        for members in [[node] for node in group.nodes] or [[]] * named:
            key = tuple(field.text(NodeGroup(group.partition, members)) for field in telling)
            lines.setdefault(key, (group.partition, {}))[1].update((node.conf.name, node) for node in members)
    return [
        NodeGroup(partition, [members[name] for name in sorted(members, key=hostlist.sort_key)])
        for partition, members in lines.values()
    ]


def _order(text: str, context: CommandContext) -> list[SortField[NodeGroup]]:
    """`#P` is the order of the partitions in the configuration."""
    names = list(context.partitions)
    table: FieldTable[NodeGroup] = FieldTable(
        *NODE_GROUP_FIELDS, Field("#", "", lambda group: names.index(group.partition.name), "#")
    )
    return parse_sort_order(text.replace("#P", "#").replace("#R", "#"), table)


def _reservation_table(listed: list[ReservationInfo], context: CommandContext) -> list[str]:
    if not listed:
        return ["No reservations in the system"]
    rows = [
        [field.heading for field in RESERVATION_FIELDS],
        *([field.text(info) for field in RESERVATION_FIELDS] for info in listed),
    ]
    line = f"{{:<{max(len(row[0]) for row in rows)}}}  {{:>8}}  {{:>19}}  {{:>19}}  {{:>11}}  {{}}"
    return [line.format(*row) for row in rows[bool(context.values.get("noheader")) :]]
