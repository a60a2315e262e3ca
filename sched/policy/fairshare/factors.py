"""The parts of a job's priority that do not change with time."""

from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.tres import Tres
from batchyard.sched.policy import admission
from batchyard.sched.policy.fairshare import holders, tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.timeline import FOREVER

_CACHED = 50_000


class OfOwner(NamedTuple):
    points: float  # with their weights
    association: float
    qos: float


class OfShape(NamedTuple):
    points: float
    partition: float
    size: float
    tres: Tres


class Scales:
    """Good until the configuration changes."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster, self._settings, directory = cluster, cluster.settings, cluster.assoc_mgr
        self._cluster_totals = tres.totals(cluster)
        self._totals: dict[str, Tres] = {}
        self._highest = {
            "assoc": max((each.priority or 0 for each in directory.associations.values()), default=0),
            "part": max((each.job_factor for each in cluster.node_table.partitions.values()), default=0),
            "qos": max((each.priority for each in directory.qos.values()), default=0),
        }
        self._owners: dict[tuple[int, str], OfOwner] = {}
        self._shapes: dict[tuple[object, ...], OfShape] = {}

    def of_owner(self, spec: JobSpec) -> OfOwner:
        if not (found := self._owners.get((spec.association, spec.qos))):
            line, qos = holders.lineage(self._cluster, spec.association), self._cluster.assoc_mgr.qos.get(spec.qos)
            inherited = next((each.priority for each in line if each.priority is not None), 0)
            own = self._normal("assoc", inherited, self._highest["assoc"])
            service = self._normal("qos", qos.priority if qos else 0, self._highest["qos"])
            points = own * self._settings.weight_association + service * self._settings.weight_qos
            found = self._owners[spec.association, spec.qos] = OfOwner(points, own, service)
        return found

    def of_shape(self, spec: JobSpec, partition: PartitionConf) -> OfShape:
        key = partition.name, spec.request, spec.time_limit, spec.qos
        if not (found := self._shapes.get(key)):
            if len(self._shapes) > _CACHED:
                self._shapes.clear()
            found = self._shapes[key] = self._measure(spec, partition)
        return found

    def _measure(self, spec: JobSpec, partition: PartitionConf) -> OfShape:
        cluster, settings, name = self._cluster, self._settings, partition.name
        wanted = tres.least(cluster, tres.sched_class_in(cluster, spec, partition))
        totals = self._totals.get(name) or self._totals.setdefault(name, tres.totals(cluster, partition))
        parts = {key: self._normal("tres", wanted.get(key, 0), totals.get(key, 0)) for key, _ in settings.weight_tres}
        place = self._normal("part", partition.job_factor, self._highest["part"])
        size = self._size(wanted, admission.time_limit(spec, partition) or FOREVER)
        points = place * settings.weight_partition + size * settings.weight_size
        return OfShape(points + sum(parts[key] * weight for key, weight in settings.weight_tres), place, size, parts)

    def _size(self, wanted: Tres, seconds: int) -> float:
        nodes, cpus = (wanted[name] / (self._cluster_totals[name] or 1) for name in ("node", "cpu"))
        by_time = "small_relative_to_time" in self._settings.priority_flags
        size = min(1, max(nodes, cpus) / (seconds / 60) if by_time else (nodes + cpus) / 2)
        return 1 - size if self._settings.priority_favor_small else size

    def _normal(self, factor: str, value: float, highest: float) -> float:
        flags = self._settings.priority_flags
        return value if "no_normal_all" in flags or f"no_normal_{factor}" in flags else highest and value / highest
