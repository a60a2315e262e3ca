"""The rows of each listing. The controller sends all that the caller may see, and the conditions are applied here."""

import dataclasses
import pwd
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import count, product

from msgspec.structs import replace

from batchyard.cli.common.query import CommandContext
from batchyard.sched.handlers.accounts.where import (
    Where,
    filters_associations,
    names_under,
    select_accounts,
    select_associations,
    select_qos,
    select_users,
)
from batchyard.sched.model.accounts import ROOT, Account, AccountList, Association, ListAccounts, Qos, User
from batchyard.sched.model.tres import BUILT_IN_TRES, TresCounts
from batchyard.sched.state.accounting_database import AccountingDatabase, is_list_change

_FIRST_OTHER_TRES_ID = 1001  # as in Slurm, for those that are not built in


class SacctmgrView:
    """A copy of the accounting database, and how the switches of one listing have it shown."""

    def __init__(self, context: CommandContext, switches: Collection[str] = ()) -> None:
        answer = context.rpc.call(ListAccounts(everything=True), AccountList)
        self.context = context
        self.switches = switches
        self.database = AccountingDatabase([*answer.associations, *answer.qos, *answer.accounts, *answer.users])
        self.caller_level = answer.level
        self.tres_ids = {name: tres_id for tres_id, name in enumerate(BUILT_IN_TRES, start=1)}
        other_tres = answer.tres[len(BUILT_IN_TRES) :]
        self.tres_ids |= {name: tres_id for tres_id, name in enumerate(other_tres, start=_FIRST_OTHER_TRES_ID)}

    @cached_property
    def local_cluster(self) -> str:
        return self.context.cluster_name.lower()

    def as_shown(self, association: Association) -> Association:
        """Return the association with what it inherits, unless a switch says otherwise."""
        if "WOPLimits" in self.switches or "WOPInfo" in self.switches:
            return association
        inherited = self.database.with_inherited(association)
        if "WithRawQOSLevel" not in self.switches:
            return inherited
        # The nearest whole list of QOSs above it, and each change on the way down.
        raw_qos: tuple[str, ...] = ()
        for ancestor in self.database.lineage(association):
            raw_qos = ancestor.qos + raw_qos
            if not all(map(is_list_change, ancestor.qos)):
                break
        return replace(inherited, qos=tuple(sorted(raw_qos)))

    def parent_name(self, association: Association) -> str:
        parent = self.database.parent(association)
        return parent.account if parent and not association.user and "WOPInfo" not in self.switches else ""

    def account_path(self, association: Association) -> list[str]:
        """Return the accounts from beneath root down to the association's own."""
        upwards = [ancestor.account for ancestor in self.database.lineage(association)]
        return [name for name in dict.fromkeys(reversed(upwards)) if name != ROOT]

    def lineage_text(self, association: Association) -> str:
        """Return the field Lineage, such as /lab/team/0-ada/."""
        parts = self.account_path(association)
        if association.user:
            parts.append(f"0-{association.user}")
        if association.partition:
            parts.append(association.partition)
        return "/" + "".join(f"{part}/" for part in parts)

    def default_account(self, user: str) -> str:
        """Return the user's default account on this cluster, or else on any."""
        return self.database.default_account(user, self.local_cluster) or self.database.default_account(user, "")

    def accounts_coordinated_by(self, user: str) -> list[str]:
        return [account for coordinator, account in self._coordinator_pairs if coordinator == user]

    def coordinators_of(self, account: str) -> list[str]:
        return [user for user, coordinated in self._coordinator_pairs if coordinated == account]

    @cached_property
    def _coordinator_pairs(self) -> list[tuple[str, str]]:
        """Each user, paired with each account that they coordinate, directly or from above."""
        database = self.database
        pairs: set[tuple[str, str]] = set()
        for association in database.account_associations():
            account = database.accounts.get(association.account)
            if not account:  # PrivateData hides it
                continue
            users = set(account.coordinators)
            if account.users_coordinate:
                users |= {child.user for child in database.children(association.id) if child.user}
            if users:
                pairs.update(product(users, {each.account for each in database.subtrees([association])}))
        return sorted(pairs)

    @cached_property
    def wckeys_by_user(self) -> dict[str, list[dict[str, str]]]:
        """The fields of each WCKey. A user's WCKeys hold on this cluster, and wherever else they are."""
        database = self.database
        by_user: dict[str, list[dict[str, str]]] = {}
        ids = count(1)
        for cluster, user in product(database.clusters(), select_users(database, ())):
            if cluster != self.local_cluster and not database.user_associations(user.name, cluster):
                continue
            for wckey in user.wckeys:
                values = {"WCKey": wckey, "Cluster": cluster, "User": user.name, "ID": str(next(ids))}
                by_user.setdefault(user.name, []).append(values)
        return by_user

    def cluster_tres(self) -> TresCounts:
        """Add up the hardware of the local cluster. Devices count without their types."""
        counts = Counter(dict.fromkeys(BUILT_IN_TRES, 0))
        for node in self.context.nodes.values():
            hardware = node.conf.hardware
            counts.update(cpu=hardware.cpus, billing=hardware.cpus, mem=hardware.memory, node=1)
            counts.update(f"gres/{device.name}" for device in hardware.devices)
        return dict(counts)


@dataclasses.dataclass(frozen=True)
class SacctmgrRow:
    """One line of a listing. It has the records that its entity has; under WithAssoc, an association too."""

    view: SacctmgrView
    association: Association | None = None
    account: Account | None = None
    user: User | None = None
    qos: Qos | None = None
    values: dict[str, str] | None = None  # by field, for a TRES, a WCKey or a problem
    depth: int = 0  # under Tree


def association_rows(view: SacctmgrView, where: Where) -> list[SacctmgrRow]:
    chosen = _select_in_tree_order(view, view.database.associations.values(), where)
    if "Tree" not in view.switches:
        return [SacctmgrRow(view, view.as_shown(association)) for association in chosen]
    listed = {association.id for association in chosen}
    rows = []
    for association in chosen:
        _, *ancestors = view.database.lineage(association)
        depth = sum(1 for ancestor in ancestors if ancestor.id in listed)
        rows.append(SacctmgrRow(view, view.as_shown(association), depth=depth))
    return rows


def cluster_rows(view: SacctmgrView, where: Where) -> list[SacctmgrRow]:
    return [SacctmgrRow(view, root) for root in _select_in_tree_order(view, view.database.root_associations(), where)]


def account_rows(view: SacctmgrView, where: Where) -> list[SacctmgrRow]:
    rows = {account.name: SacctmgrRow(view, account=account) for account in select_accounts(view.database, where)}
    return _join_associations(view, where, Account, rows)


def user_rows(view: SacctmgrView, where: Where) -> list[SacctmgrRow]:
    rows = {user.name: SacctmgrRow(view, user=user) for user in select_users(view.database, where)}
    return _join_associations(view, where, User, rows)


def qos_rows(view: SacctmgrView, where: Where) -> list[SacctmgrRow]:
    return [SacctmgrRow(view, qos=qos) for qos in select_qos(view.database, where)]


def tres_rows(view: SacctmgrView, where: Where) -> list[SacctmgrRow]:
    table = []
    for tres, tres_id in view.tres_ids.items():
        tres_type, _, name = tres.partition("/")
        table.append({"Type": tres_type, "Name": name, "ID": str(tres_id)})
    return _matching_rows(view, table, where)


def wckey_rows(view: SacctmgrView, where: Where) -> list[SacctmgrRow]:
    table = [values for of_user in view.wckeys_by_user.values() for values in of_user]
    table.sort(key=lambda values: int(values["ID"]))
    return _matching_rows(view, table, where)


def problem_rows(view: SacctmgrView, where: Where) -> list[SacctmgrRow]:
    """Account= narrows the accounts, and User= the users. Cluster= says where they must have an association."""
    database = view.database
    on_cluster = [condition for condition in where if condition.key == "Cluster"]
    associations = select_associations(database, database.associations.values(), on_cluster)
    accounts_in_use = {association.account for association in associations}
    users_in_use = {association.user for association in associations}

    def row(problem: str, account: str = "", user: str = "") -> SacctmgrRow:
        return SacctmgrRow(view, values={"Cluster": "", "Account": account, "User": user, "Problem": problem})

    rows = []
    for account in select_accounts(database, where):
        if account.name not in accounts_in_use:
            rows.append(row("Account has no Associations", account=account.name))
    for user in select_users(database, where):
        if uid_of(user.name) is None:
            rows.append(row("User does not have a uid", user=user.name))
        elif user.name not in users_in_use:
            rows.append(row("User has no Associations", user=user.name))
    return rows


def uid_of(name: str) -> int | None:
    """Return None for a user whom this host does not know."""
    try:
        return pwd.getpwnam(name).pw_uid
    except KeyError:
        return None


def _select_in_tree_order(view: SacctmgrView, among: Iterable[Association], where: Where) -> list[Association]:
    """Apply the conditions and the switches. An account's users come before its sub-accounts."""
    database = view.database
    on_account = [condition for condition in where if condition.key == "Account"]
    if on_account and "WithSubAccounts" in view.switches:
        named = select_associations(database, database.account_associations(), on_account)
        beneath = {association.id for association in database.subtrees(named)}
        among = [association for association in among if association.id in beneath]
        where = [condition for condition in where if condition.key != "Account"]
    chosen = select_associations(database, among, where)
    if "OnlyDefaults" in view.switches:
        chosen = [association for association in chosen if association.is_default]
    return sorted(chosen, key=lambda each: (each.cluster, view.account_path(each), each.user, each.partition))


def _join_associations(view: SacctmgrView, where: Where, kind: type, rows: dict[str, SacctmgrRow]) -> list[SacctmgrRow]:
    """Apply the conditions on associations to the rows of accounts or users (`kind`), which are given by name.

    Under WithAssoc, each gets a row for every association that matches. Otherwise those are kept that have one.
    """
    associations: dict[str, list[Association]] = {name: [] for name in rows}
    for association in _select_in_tree_order(view, view.database.associations.values(), where):
        name = association.user if kind is User else association.account
        if name in associations:
            associations[name].append(association)
    if "WithAssociations" not in view.switches:
        must_match = filters_associations(where, kind)
        return [row for name, row in rows.items() if associations[name] or not must_match]
    joined = []
    for name, row in rows.items():
        with_each = [dataclasses.replace(row, association=view.as_shown(each)) for each in associations[name]]
        joined += with_each or [row]
    return joined


def _matching_rows(view: SacctmgrView, table: list[dict[str, str]], where: Where) -> list[SacctmgrRow]:
    wanted = {condition.key: names_under(where, condition.key) for condition in where}
    matching = (values for values in table if all(values[key] in names for key, names in wanted.items()))
    return [SacctmgrRow(view, values=values) for values in matching]
