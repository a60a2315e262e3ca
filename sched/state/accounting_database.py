"""The records that sacctmgr keeps: what slurmdbd's database holds in Slurm, for every cluster that it knows.

Associations form one tree for each cluster. Its root is the association of the account root, its inner nodes are those
of accounts, and its leaves are those of users. Records are immutable, so a change puts a new one in place of the old.
An undo log holds each record as it was at the last commit, so that a refused command can be rolled back.

sacctmgr builds its own copy from the records that the controller sends it, and lists from that.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchyard.sched.model.accounts import (
    NORMAL_QOS,
    ROOT,
    Account,
    AdminLevel,
    AnyEntry,
    Association,
    IdCounters,
    Limits,
    Qos,
    User,
)

AssocKey = tuple[str, str, str, str]  # cluster, account, user and partition


def assoc_key(association: Association) -> AssocKey:
    """Return the names that identify an association."""
    return association.cluster, association.account, association.user, association.partition


class RecordChange(NamedTuple):
    entry: AnyEntry
    deleted: bool


class UncommittedChange(NamedTuple):
    old: AnyEntry | None  # None if it is new
    new: AnyEntry | None  # None if it is deleted


class AccountingDatabase:
    def __init__(self, entries: Iterable[AnyEntry]) -> None:
        # Each table is by `StoredEntry.key`, which for an association is its id as text.
        self.associations: dict[str, Association] = {}
        self.accounts: dict[str, Account] = {}
        self.users: dict[str, User] = {}
        self.qos: dict[str, Qos] = {}
        self._id_counters: dict[str, IdCounters] = {}  # it has at most one row
        self._tables: dict[type, dict[str, Any]] = {
            Association: self.associations,
            Account: self.accounts,
            User: self.users,
            Qos: self.qos,
            IdCounters: self._id_counters,
        }
        # The indexes of the associations. The inner dictionaries are by id.
        self._by_key: dict[AssocKey, Association] = {}
        self._by_parent: dict[int, dict[int, Association]] = {}
        self._by_user: dict[str, dict[int, Association]] = {}
        # Each changed record as it was at the last commit; None if it did not exist.
        self._undo_log: dict[tuple[type, str], AnyEntry | None] = {}
        for entry in entries:
            self._write(type(entry), entry.key, entry)

    # Changes

    def put(self, entry: AnyEntry) -> None:
        old = self._write(type(entry), entry.key, entry)
        self._undo_log.setdefault((type(entry), entry.key), old)

    def delete(self, entry: AnyEntry) -> None:
        old = self._write(type(entry), entry.key, None)
        self._undo_log.setdefault((type(entry), entry.key), old)

    def uncommitted(self) -> list[UncommittedChange]:
        """Return the records that differ from what they were at the last commit."""
        touched = (UncommittedChange(old, self._tables[kind].get(key)) for (kind, key), old in self._undo_log.items())
        return [change for change in touched if change.old != change.new]

    def commit(self) -> list[RecordChange]:
        """Make the changes since the last commit final, and return them for the store."""
        changes = []
        for old, new in self.uncommitted():
            if new:
                changes.append(RecordChange(new, deleted=False))
            elif old:
                changes.append(RecordChange(old, deleted=True))
        self._undo_log.clear()
        return changes

    def roll_back(self) -> None:
        # All are removed before any is restored, since one association may have taken another's names.
        for kind, key in self._undo_log:
            self._write(kind, key, None)
        for (kind, key), old in self._undo_log.items():
            self._write(kind, key, old)
        self._undo_log.clear()

    def _write(self, kind: type, key: str, new: AnyEntry | None) -> AnyEntry | None:
        """Replace or remove a row, keep the indexes in step, and return the old row."""
        old: AnyEntry | None = self._tables[kind].pop(key, None)
        if isinstance(old, Association):
            del self._by_key[assoc_key(old)]
            del self._by_parent[old.parent][old.id]
            del self._by_user[old.user][old.id]
        if new:
            self._tables[kind][key] = new
        if isinstance(new, Association):
            self._by_key[assoc_key(new)] = new
            self._by_parent.setdefault(new.parent, {})[new.id] = new
            self._by_user.setdefault(new.user, {})[new.id] = new
        return old

    @property
    def id_counters(self) -> IdCounters:
        return self._id_counters.get("") or IdCounters(
            association=max((association.id for association in self.associations.values()), default=0),
            qos=max((qos.id for qos in self.qos.values()), default=0),
        )

    def new_association_id(self) -> int:
        counters = self.id_counters
        self.put(replace(counters, association=counters.association + 1))
        return counters.association + 1

    def new_qos_id(self) -> int:
        counters = self.id_counters
        self.put(replace(counters, qos=counters.qos + 1))
        return counters.qos + 1

    def ensure_cluster(self, cluster: str) -> Association:
        """Add the records that every cluster starts with, where they are missing. Return its root association."""
        if ROOT not in self.accounts:
            self.put(Account(ROOT, "default root account", ROOT))
        if ROOT not in self.users:
            self.put(User(ROOT, AdminLevel.ADMINISTRATOR))
        if NORMAL_QOS not in self.qos:
            self.put(Qos(self.new_qos_id(), NORMAL_QOS, description="Normal QOS default"))
        root = self.find(cluster, ROOT)
        if not root:
            root = Association(self.new_association_id(), cluster, ROOT, qos=(NORMAL_QOS,))
            self.put(root)
        if not self.user_associations(ROOT, cluster):
            self.put(Association(self.new_association_id(), cluster, ROOT, ROOT, parent=root.id, is_default=True))
        return root

    # Look-ups

    def entries(self) -> list[AnyEntry]:
        return [entry for table in self._tables.values() for entry in table.values()]

    def find(self, cluster: str, account: str, user: str = "", partition: str = "") -> Association | None:
        return self._by_key.get((cluster, account, user, partition))

    def parent(self, association: Association) -> Association | None:
        return self.associations.get(str(association.parent))

    def children(self, parent_id: int) -> list[Association]:
        return list(self._by_parent.get(parent_id, {}).values())

    def root_associations(self) -> list[Association]:
        """Return the root of each cluster's tree."""
        return self.children(0)

    def clusters(self) -> list[str]:
        return sorted(root.cluster for root in self.root_associations())

    def user_associations(self, user: str, cluster: str = "") -> list[Association]:
        """Return the user's associations on one cluster, or else on all."""
        associations = self._by_user.get(user, {}).values()
        return [association for association in associations if cluster in ("", association.cluster)]

    def account_associations(self) -> list[Association]:
        """Return the associations that have no user: those of the accounts themselves."""
        return self.user_associations("")

    def default_account(self, user: str, cluster: str) -> str:
        for association in self.user_associations(user, cluster):
            if association.is_default:
                return association.account
        return ""

    def lineage(self, association: Association | None) -> Iterator[Association]:
        """Yield the association and then its ancestors, up to the root."""
        while association:
            yield association
            association = self.parent(association)

    def subtrees(self, tops: Iterable[Association]) -> list[Association]:
        """Return these associations and all their descendants, in the order of their names."""
        found: dict[int, Association] = {}
        stack = list(tops)
        while stack:
            association = stack.pop()
            if association.id not in found:
                found[association.id] = association
                stack += self.children(association.id)
        return sorted(found.values(), key=assoc_key)

    def with_inherited(self, association: Association) -> Association:
        """Return the association with the limits, QOSs and priority that it takes from its ancestors.

        A Grp limit binds the descendants together, so none of them inherits it.
        """
        limits: Limits = {}
        qos: tuple[str, ...] = ()
        default_qos = ""
        priority = None
        for source in reversed(list(self.lineage(association))):
            for name, amounts in source.limits.items():
                if source is association or not name.startswith("Grp"):
                    limits[name] = limits.get(name, {}) | amounts
            qos = apply_list_changes(qos, source.qos)
            default_qos = source.default_qos or default_qos
            if source.priority is not None:
                priority = source.priority
        return replace(association, limits=limits, qos=qos, default_qos=default_qos, priority=priority)

    def is_coordinator(self, user: str, association: Association | None) -> bool:
        """Whether the user coordinates the association's account, or an account above it."""
        for ancestor in self.lineage(association):
            account = None if ancestor.user else self.accounts.get(ancestor.account)
            if not account:
                continue
            if user in account.coordinators:
                return True
            if account.users_coordinate and any(own.parent == ancestor.id for own in self.user_associations(user)):
                return True
        return False


def is_list_change(item: str) -> bool:
    """Whether an item of a list is "+name" or "-name", and not a plain name."""
    return item[0] in "+-"


def apply_list_changes(names: tuple[str, ...], items: tuple[str, ...]) -> tuple[str, ...]:
    """Plain items replace the names; "+name" and "-name" then add to the result and remove from it."""
    plain = {item for item in items if not is_list_change(item)}
    added = {item[1:] for item in items if item.startswith("+")}
    removed = {item[1:] for item in items if item.startswith("-")}
    return tuple(sorted(((plain or set(names)) | added) - removed))
