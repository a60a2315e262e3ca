"""Who is looking, when, and with which display options: all that a view knows besides its own record."""

import grp
import pwd
from functools import cache, cached_property
from typing import Protocol, TypeVar

from batchyard.client.views.resources import SizeFormat
from batchyard.conf.records import PartitionConf, Record
from batchyard.conf.values.times import format_time_in_style
from batchyard.sched.model.accounts import AccountList, ListAccounts, Qos
from batchyard.sched.model.calls import AnyCall, ListNodes, ReadConfig
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.replies import ACCESS_DENIED, Answer, ConfigReply, ExpectedStart, NodesReply, Refused
from batchyard.sched.model.reservations import ListReservations, ReservationInfo, ReservationList

AnswerType = TypeVar("AnswerType", bound=Answer)


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@cache
def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


class Viewer(Record, frozen=True):
    """The user for whom the records are shown."""

    uid: int
    gid: int
    supplementary_gids: tuple[int, ...] = ()


class DisplayOptions(Record, frozen=True):
    """How the viewer wants the records shown. The comments name the commands' option or variable for each."""

    sizes: SizeFormat = SizeFormat()  # --noconvert and --units
    time_format: str = ""  # SLURM_TIME_FORMAT
    max_task_list_length: int = 64  # SLURM_BITSTR_LEN; 0 is no limit
    expand_patterns: bool = False  # --expand-patterns: fill in %j and the like in file names
    show_hidden: bool = False  # --all: include the partitions that are hidden or closed to the viewer


class RecordSource(Protocol):
    """Answers queries on the viewer's behalf. An RpcClient is one."""

    def call(self, call: AnyCall, expected: type[AnswerType], /) -> AnswerType: ...


class ViewContext:
    """What the views of one listing have in common.

    Some fields need records besides their own, such as the cluster's name or a partition's settings. Each of those is
    fetched on first use and then kept, so a listing pays only for the fields that it shows.
    """

    def __init__(self, source: RecordSource, viewer: Viewer, now: float, display: DisplayOptions) -> None:
        self._source = source
        self.viewer = viewer
        self.now = now
        self.display = display
        # When and where pending jobs are expected to start, by job id. Only squeue fills this in.
        self.expected_starts: dict[int, ExpectedStart] = {}

    def format_time(self, stamp: float) -> str:
        return format_time_in_style(stamp, self.display.time_format, self.now)

    @cached_property
    def configuration(self) -> ConfigReply:
        return self._source.call(ReadConfig(), ConfigReply)

    @property
    def cluster_name(self) -> str:
        return self.configuration.settings.cluster_name

    @cached_property
    def node_listing(self) -> NodesReply:
        """All nodes and partitions. Raises Refused if PrivateData hides the nodes."""
        return self._source.call(ListNodes(), NodesReply)

    @cached_property
    def nodes(self) -> dict[str, NodeInfo]:
        """The nodes by name. It is empty if PrivateData hides them."""
        try:
            return {node.conf.name: node for node in self.node_listing.nodes}
        except Refused as refused:
            if refused.message != ACCESS_DENIED:
                raise
            return {}

    @cached_property
    def partitions(self) -> dict[str, PartitionConf]:
        return {partition.name: partition for partition in self.node_listing.partitions}

    @cached_property
    def partitions_without_nodes(self) -> dict[str, PartitionConf]:
        """The partitions' settings alone, which are much cheaper to fetch on a large cluster."""
        listing = self._source.call(ListNodes(partitions_only=True), NodesReply)
        return {partition.name: partition for partition in listing.partitions}

    @cached_property
    def qos(self) -> dict[str, Qos]:
        return {qos.name: qos for qos in self._source.call(ListAccounts(only_qos=True), AccountList).qos}

    @cached_property
    def reservations(self) -> list[ReservationInfo]:
        return self._source.call(ListReservations(), ReservationList).reservations

    @cached_property
    def hidden_partitions(self) -> set[str]:
        """The partitions that the viewer sees only by naming them: those marked Hidden, or closed by AllowGroups."""
        if self.viewer.uid == 0 or self.display.show_hidden:
            return set()
        return {
            partition.name
            for partition in self.partitions_without_nodes.values()
            if partition.hidden or (partition.allow_groups and self._viewer_groups.isdisjoint(partition.allow_groups))
        }

    @cached_property
    def _viewer_groups(self) -> set[str]:
        return {group_name(gid) for gid in (self.viewer.gid, *self.viewer.supplementary_gids)}

    def is_visible(self, job: Job) -> bool:
        """A job is hidden if all the partitions that it may run in are."""
        if not self.hidden_partitions:
            return True
        partitions = [job.partition] if job.partition else job.spec.partitions
        return not self.hidden_partitions.issuperset(partitions)
