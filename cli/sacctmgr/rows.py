"""The rows of each listing, from all that the controller lets the caller see."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from msgspec.structs import replace

from batchyard.cli.common.query import CommandContext
from batchyard.conf.records import Amount
from batchyard.sched.handlers.accounts import where as selection
from batchyard.sched.model.accounts import ROOT, Account, AccountList, Association, EditOption, ListAccounts, Qos, User
from batchyard.sched.model.tres import BUILT_IN_TRES
from batchyard.sched.state.accounting_database import AccountingDatabase

Where = Sequence[EditOption]


class Book:
    def __init__(self, context: CommandContext, switches: Collection[str] = ()) -> None:
        self.context, self.switches = context, switches
        answer = context.rpc.call(ListAccounts(everything=True), AccountList)
        self.registry = AccountingDatabase([*answer.associations, *answer.qos, *answer.accounts, *answer.users])
        self.level = answer.level
        others = enumerate(answer.tres[len(BUILT_IN_TRES) :], start=1001)
        self.tres_ids = {name: number for number, name in (*enumerate(BUILT_IN_TRES, start=1), *others)}

    @cached_property
    def name(self) -> str:
        return self.context.cluster_name.lower()

    def shown(self, association: Association) -> Association:
        alone = "WOPLimits" in self.switches or "WOPInfo" in self.switches
        whole = association if alone else self.registry.with_inherited(association)
        if "WithRawQOSLevel" not in self.switches or alone:
            return whole
        raw: tuple[str, ...] = ()
        for each in self.registry.lineage(association):
            raw = each.qos + raw
            if any(item[0] not in "+-" for item in each.qos):
                break
        return replace(whole, qos=raw)

    def parent_name(self, association: Association) -> str:
        parent = self.registry.parent(association)
        return parent.account if parent and not association.user and "WOPInfo" not in self.switches else ""

    def path(self, association: Association) -> list[str]:
        """The accounts from beneath root down to its own."""
        above = [each.account for each in self.registry.lineage(association)]
        return [name for name in dict.fromkeys(reversed(above)) if name != ROOT]

    def lineage(self, association: Association) -> str:
        parts = [*self.path(association), association.user and f"0-{association.user}", association.partition]
        return "/" + "".join(f"{part}/" for part in parts if part)

    def default_account(self, user: str) -> str:
        return self.registry.default_account(user, self.name) or self.registry.default_account(user, "")

    @cached_property
    def _coordination(self) -> list[tuple[str, str]]:
        """Each user, with each account that they coordinate."""
        registry, pairs = self.registry, set[tuple[str, str]]()
        for own in registry.account_associations():
            if account := registry.accounts.get(own.account):
                members = (each.user for each in registry.children(own.id) if account.users_coordinate and each.user)
                if people := {*account.coordinators, *members}:
                    pairs.update(product(people, {each.account for each in registry.subtrees([own])}))
        return sorted(pairs)

    def coordinated(self, user: str) -> list[str]:
        return [account for name, account in self._coordination if name == user]

    def coordinators(self, account: str) -> list[str]:
        return [user for user, name in self._coordination if name == account]

    def totals(self) -> dict[str, Amount]:
        counts = Counter[str]()
        for node in self.context.nodes.values():
            hardware = node.conf.hardware
            counts.update(cpu=hardware.cpus, billing=hardware.cpus, mem=hardware.memory, node=1)
            counts.update(f"gres/{device.name}" for device in hardware.devices)
        return dict(counts)


@dataclass(frozen=True)
class Row:
    book: Book
    association: Association | None = None
    account: Account | None = None
    user: User | None = None
    qos: Qos | None = None
    item: dict[str, str] | None = None  # a TRES or a WCKey
    depth: int = 0  # in a tree


def _chosen(book: Book, among: Iterable[Association], where: Where) -> list[Association]:
    """In the order of the tree, where an account's users come before its sub-accounts."""
    registry = book.registry
    if "WithSubAccounts" in book.switches and (tops := [term for term in where if term.key == "Account"]):
        beneath = {
            each.id
            for each in registry.subtrees(
                selection.select_associations(registry, registry.account_associations(), tops)
            )
        }
        among, where = [each for each in among if each.id in beneath], [term for term in where if term not in tops]
    chosen = selection.select_associations(registry, among, where)
    chosen = [each for each in chosen if each.is_default or "OnlyDefaults" not in book.switches]
    return sorted(chosen, key=lambda each: (each.cluster, book.path(each), each.user, each.partition))


def associations(book: Book, where: Where) -> list[Row]:
    chosen = _chosen(book, book.registry.associations.values(), where)
    listed = {each.id for each in chosen if "Tree" in book.switches}
    depths = [sum(above.id in listed for above in book.registry.lineage(each)) for each in chosen]
    return [Row(book, book.shown(each), depth=max(0, depth - 1)) for each, depth in zip(chosen, depths, strict=True)]


def clusters(book: Book, where: Where) -> list[Row]:
    return [Row(book, root) for root in _chosen(book, book.registry.children(0), where)]


def _with_associations(book: Book, where: Where, kind: type, names: list[str]) -> list[tuple[str, Association | None]]:
    """Under WithAssoc, conditions choose among each one's associations; otherwise they choose those that have one."""
    own: dict[str, list[Association]] = {name: [] for name in names}
    for each in _chosen(book, book.registry.associations.values(), where):
        own.get(each.user if kind is User else each.account, []).append(each)
    if "WithAssociations" in book.switches:
        return [(name, each and book.shown(each)) for name in names for each in own[name] or (None,)]
    return [(name, None) for name in names if own[name] or not selection.filters_associations(where, kind)]


def accounts(book: Book, where: Where) -> list[Row]:
    pairs = _with_associations(
        book, where, Account, [each.name for each in selection.select_accounts(book.registry, where)]
    )
    return [Row(book, each, account=book.registry.accounts[name]) for name, each in pairs]


def users(book: Book, where: Where) -> list[Row]:
    pairs = _with_associations(book, where, User, [each.name for each in selection.select_users(book.registry, where)])
    return [Row(book, each, user=book.registry.users[name]) for name, each in pairs]


def qos(book: Book, where: Where) -> list[Row]:
    return [Row(book, qos=each) for each in selection.select_qos(book.registry, where)]


def _items(book: Book, items: Iterable[dict[str, str]], where: Where) -> list[Row]:
    wanted = {term.key: selection.names_under(where, term.key) for term in where}
    return [Row(book, item=item) for item in items if all(item[key] in names for key, names in wanted.items())]


def tres(book: Book, where: Where) -> list[Row]:
    parts = ((name.partition("/"), number) for name, number in book.tres_ids.items())
    return _items(book, ({"Type": kind, "Name": name, "ID": str(number)} for (kind, _, name), number in parts), where)


def wckeys(book: Book, where: Where) -> list[Row]:
    """A user's keys hold on every cluster."""
    owned = [(key, user.name) for user in selection.select_users(book.registry, ()) for key in user.wckeys]
    every = enumerate(product(book.registry.clusters(), owned), start=1)
    items = ({"WCKey": key, "Cluster": cluster, "User": user, "ID": str(n)} for n, (cluster, (key, user)) in every)
    return _items(book, items, where)
