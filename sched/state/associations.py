"""The associations and QOSs of this cluster, as scheduling reads them. Slurm calls this its association manager."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.accounts import ROOT, AdminLevel, AnyEntry, Association, Qos, qos_by_precedence
from batchyard.sched.model.job import Identity
from batchyard.sched.state.accounting_database import AccountingDatabase
from batchyard.sched.state.effects import Effects

_FIRST_ROOT = "1"  # the key of the root association of the cluster that made the database


class AssocManager:
    """A view of the accounting database, which `refresh` brings up to date after each change."""

    cluster_name: str  # in lower case
    root: Association
    associations: dict[int, Association]  # by id, in order; `JobSpec.association` is one of them, or 0
    _with_inherited: dict[int, Association]  # a cache, by id

    def __init__(self, stored: Iterable[object], cluster_name: str, superusers: frozenset[int], effects: Effects):
        entries = [entry for entry in stored if isinstance(entry, AnyEntry)]
        self.database = AccountingDatabase(entries)
        self.qos: dict[str, Qos] = self.database.qos  # by name; `JobSpec.qos` may be one of them
        # Until sacctmgr changes something, nothing is stored, and a job may name any account or QOS.
        self.in_use = bool(entries)
        self._superusers = superusers
        self.refresh(cluster_name, effects)

    def refresh(self, cluster_name: str, effects: Effects) -> None:
        """Follow a change of the database or of ClusterName."""
        database = self.database
        self.cluster_name = cluster_name.lower()
        first_root = database.associations.get(_FIRST_ROOT)
        if first_root and self.cluster_name not in database.clusters():  # ClusterName has changed
            for association in database.subtrees([first_root]):
                database.put(replace(association, cluster=self.cluster_name))
        self.root = database.ensure_cluster(self.cluster_name)
        changes = database.commit()
        if self.in_use:
            for change in changes:
                effects.save_entry(change.entry, change.deleted)
        in_order = sorted(database.subtrees([self.root]), key=lambda association: association.id)
        self.associations = {association.id: association for association in in_order}
        self._with_inherited = {}

    def level(self, caller: Identity) -> AdminLevel:
        """Return the caller's AdminLevel. Being called root gives none: that goes by the uid."""
        if caller.uid in self._superusers:
            return AdminLevel.ADMINISTRATOR
        user = self.database.users.get(caller.name)
        return user.level if user and user.name != ROOT else AdminLevel.NONE

    def coordinates(self, caller: Identity, account: str) -> bool:
        return self.database.is_coordinator(caller.name, self.database.find(self.cluster_name, account))

    def find(self, owner: Identity, account: str, partitions: Iterable[str]) -> Association | None:
        """Find the user's association with an account, or with their default account if none is given.

        An association for one of the partitions comes before the one for any partition.
        """
        if not owner.name:
            return None
        account = account.lower() or self.database.default_account(owner.name, self.cluster_name)
        if not account:
            return None
        for partition in (*partitions, ""):
            if association := self.database.find(self.cluster_name, account, owner.name, partition.lower()):
                return association
        return None

    def with_inherited(self, association: Association) -> Association:
        if association.id not in self._with_inherited:
            self._with_inherited[association.id] = self.database.with_inherited(association)
        return self._with_inherited[association.id]

    def lineage(self, association_id: int) -> Iterator[Association]:
        """Yield an association and then its ancestors, up to the root. An unknown id yields nothing."""
        while association := self.associations.get(association_id):
            yield association
            association_id = association.parent

    def account_lineage(self, account: str) -> list[str]:
        """Return the name of an account, and then those of the accounts above it."""
        association = self.database.find(self.cluster_name, account)
        if not association:
            return [account]
        return [ancestor.account for ancestor in self.database.lineage(association)]

    def associations_and_qos(self) -> list[Association | Qos]:
        return [*self.associations.values(), *self.qos.values()]

    def qos_by_precedence(self, job_qos: str, partition: PartitionConf | None) -> list[Qos]:
        return qos_by_precedence(self.qos, job_qos, partition)
