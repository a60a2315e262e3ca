"""All that sacctmgr keeps, indexed, with what each association inherits. Changes can be taken back."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from batchyard.sched.model.accounts import (
    NORMAL_QOS,
    ROOT,
    Account,
    AdminLevel,
    AnyEntry,
    Association,
    IdCounters,
    Qos,
    User,
)

Place = tuple[str, str, str, str]  # cluster, account, user and partition


def place_of(association: Association) -> Place:
    return association.cluster, association.account, association.user, association.partition


class AccountingDatabase:
    def __init__(self, entries: Iterable[AnyEntry]) -> None:
        self.associations: dict[str, Association] = {}  # these five are by `Entry.key`
        self.accounts: dict[str, Account] = {}
        self.users: dict[str, User] = {}
        self.qos: dict[str, Qos] = {}
        self._serials: dict[str, IdCounters] = {}
        self._tables: dict[type, dict[str, Any]] = {
            Association: self.associations,
            Account: self.accounts,
            User: self.users,
            Qos: self.qos,
            IdCounters: self._serials,
        }
        self._places: dict[Place, Association] = {}
        self._children: dict[int, dict[int, Association]] = {}
        self._of_user: dict[str, dict[int, Association]] = {}
        self._journal: dict[tuple[type, str], AnyEntry | None] = {}  # each as it was before its first change
        for entry in entries:
            self._file(type(entry), entry.key, entry)

    def entries(self) -> list[AnyEntry]:
        return [entry for table in self._tables.values() for entry in table.values()]

    def put(self, entry: AnyEntry) -> None:
        self._journal.setdefault((type(entry), entry.key), self._file(type(entry), entry.key, entry))

    def drop(self, entry: AnyEntry) -> None:
        self._journal.setdefault((type(entry), entry.key), self._file(type(entry), entry.key, None))

    def commit(self) -> list[tuple[AnyEntry, bool]]:
        """What has changed since the last commit, and whether each is gone."""
        pairs = [(old, self._tables[kind].get(key)) for (kind, key), old in self._journal.items()]
        self._journal.clear()
        return [(entry, not new) for old, new in pairs if old != new and (entry := new or old)]

    def roll_back(self) -> None:
        for kind, key in self._journal:  # first, since one association may have taken another's place
            self._file(kind, key, None)
        for (kind, key), old in self._journal.items():
            self._file(kind, key, old)
        self._journal.clear()

    def _file(self, kind: type, key: str, new: AnyEntry | None) -> AnyEntry | None:
        old: AnyEntry | None = self._tables[kind].pop(key, None)
        if isinstance(old, Association):
            del self._places[place_of(old)], self._children[old.parent][old.id], self._of_user[old.user][old.id]
        if new:
            self._tables[kind][key] = new
        if isinstance(new, Association):
            self._places[place_of(new)] = new
            self._children.setdefault(new.parent, {})[new.id] = self._of_user.setdefault(new.user, {})[new.id] = new
        return old

    @property
    def serials(self) -> IdCounters:
        return self._serials.get("") or IdCounters(
            max((each.id for each in self.associations.values()), default=0),
            max((each.id for each in self.qos.values()), default=0),
        )

    def new_id(self, kind: str) -> int:
        number: int = getattr(self.serials, kind) + 1
        self.put(replace(self.serials, **{kind: number}))
        return number

    def found(self, cluster: str) -> Association:
        """Makes what every cluster starts with, as far as it is missing, and gives its root."""
        if ROOT not in self.accounts:
            self.put(Account(ROOT, "default root account", ROOT))
        if ROOT not in self.users:
            self.put(User(ROOT, AdminLevel.ADMINISTRATOR))
        if NORMAL_QOS not in self.qos:
            self.put(Qos(self.new_id("qos"), NORMAL_QOS, description="Normal QOS default"))
        if not (root := self.find(cluster, ROOT)):
            self.put(root := Association(self.new_id("association"), cluster, ROOT, qos=(NORMAL_QOS,)))
        if not self.of_user(ROOT, cluster):
            self.put(Association(self.new_id("association"), cluster, ROOT, ROOT, parent=root.id, is_default=True))
        return root

    def find(self, cluster: str, account: str, user: str = "", partition: str = "") -> Association | None:
        return self._places.get((cluster, account, user, partition))

    def parent(self, association: Association) -> Association | None:
        return self.associations.get(str(association.parent))

    def children(self, parent: int) -> list[Association]:
        return list(self._children.get(parent, {}).values())

    def clusters(self) -> list[str]:
        return sorted(root.cluster for root in self.children(0))

    def of_user(self, user: str, cluster: str = "") -> list[Association]:
        """With no user, those of the accounts themselves."""
        return [each for each in self._of_user.get(user, {}).values() if cluster in ("", each.cluster)]

    def default_account(self, user: str, cluster: str) -> str:
        return next((each.account for each in self.of_user(user, cluster) if each.is_default), "")

    def lineage(self, association: Association | None) -> Iterator[Association]:
        """Itself, and then those above it."""
        while association:
            yield association
            association = self.parent(association)

    def subtrees(self, tops: Iterable[Association]) -> list[Association]:
        found, stack = dict[int, Association](), list(tops)
        while stack:
            if (each := stack.pop()).id not in found:
                found[each.id] = each
                stack += self.children(each.id)
        return sorted(found.values(), key=place_of)

    def inherited(self, association: Association) -> Association:
        """With all that it takes from above. Grp limits bind those beneath together, so they are not handed down."""
        whole = replace(association, limits={}, qos=(), default_qos="", priority=None)
        for each in reversed(list(self.lineage(association))):
            passed = {name: value for name, value in each.limits.items() if each is association or name[:3] != "Grp"}
            whole = replace(
                whole,
                limits=whole.limits | {name: whole.limits.get(name, {}) | value for name, value in passed.items()},
                qos=amended(whole.qos, each.qos),
                default_qos=each.default_qos or whole.default_qos,
                priority=whole.priority if each.priority is None else each.priority,
            )
        return whole

    def coordinates(self, user: str, association: Association | None) -> bool:
        """Whether the user is a coordinator of its account, or of one above."""
        for each in self.lineage(association):
            if not each.user and (account := self.accounts.get(each.account)):
                if user in account.coordinators:
                    return True
                if account.users_coordinate and any(own.parent == each.id for own in self.of_user(user)):
                    return True
        return False


def amended(names: tuple[str, ...], items: tuple[str, ...]) -> tuple[str, ...]:
    """Plain items replace the names; "+name" and "-name" then change them."""
    result = {item for item in items if item[0] not in "+-"} or set(names)
    result |= {item[1:] for item in items if item[0] == "+"}
    return tuple(sorted(result - {item[1:] for item in items if item[0] == "-"}))
