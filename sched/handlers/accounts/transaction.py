"""The changes of one sacctmgr RPC, the caller's rights to make them, and the report that the caller gets.

A change is written to the database at once, so that later edits of the same RPC see it, and is often checked only
afterwards. Any check may raise Refused, and the RPC's handler then rolls the whole transaction back.

An administrator may change anything. An operator may change accounts, users and associations. A coordinator may change
what lies beneath their accounts, but may hand out no more than those accounts have.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from batchyard.sched.handlers.accounts.settings import INVALID_ARGUMENT, apply_settings
from batchyard.sched.handlers.accounts.where import Where, valid_names
from batchyard.sched.model.accounts import ROOT, AdminLevel, Association, EditOption, Qos, User
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.state.accounting_database import AccountingDatabase

_MAX_ACCOUNT_DEPTH = 64  # beneath root; every job's limits are checked all the way up


@dataclass
class AccountingTransaction:
    database: AccountingDatabase
    local_cluster: str
    caller: str
    caller_level: AdminLevel
    report_lines: list[str] = field(default_factory=list)  # empty while nothing has changed
    notes: list[str] = field(default_factory=list)  # these come before the report, whether or not it has lines
    # The rest is for the handler to act on when it commits.
    association_usage_resets: list[int] = field(default_factory=list)  # RawUsage=0, by id
    qos_usage_resets: dict[str, float] = field(default_factory=dict)  # RawUsage, by name
    deleted_associations: set[int] = field(default_factory=set)

    def report(self, heading: str, lines: Iterable[str]) -> None:
        """Add a section to the report, unless it has no lines."""
        indented = [f"  {line}" for line in lines]
        if indented:
            self.report_lines += [f" {heading}", *indented]

    def report_modified(self, heading: str, lines: Iterable[str]) -> None:
        """The same, but as in Slurm the heading shows even if nothing was modified."""
        modified = list(lines)
        if not modified:
            self.notes.append(f" {heading}")
        self.report(heading, modified)

    def target_clusters(self, where: Where) -> list[str]:
        """Return the clusters that a command names, or else all."""
        known = self.database.clusters()
        named = valid_names(where, "Cluster")
        if unknown := set(named) - set(known):
            raise Refused(f"Cluster '{min(unknown)}' has not been added yet")
        return named or known

    # The caller's rights

    def require_level(self, level: AdminLevel) -> None:
        if self.caller_level < level:
            raise Refused(ACCESS_DENIED, f"that takes AdminLevel={level.name.capitalize()}")

    def require_coordinator(self, account: Association | None) -> None:
        """The caller is about to change what lies beneath this association, so must coordinate it or be an operator."""
        if self.caller_level == AdminLevel.NONE and not self.database.is_coordinator(self.caller, account):
            raise Refused(ACCESS_DENIED, "that takes an operator, or a coordinator of the account above")

    def _require_within_parent(self, old: Association, new: Association) -> None:
        """A coordinator may not raise a limit, the list of QOSs or the priority above the parent's."""
        parent = self.database.parent(new)
        assert parent
        ceiling = self.database.with_inherited(parent)
        raised = []
        for name, amounts in new.limits.items():
            for tres, amount in amounts.items():
                changed = amount != old.limits.get(name, {}).get(tres)
                if changed and amount > ceiling.limits.get(name, {}).get(tres, inf):
                    raised.append(name)
        allowed_qos = {*ceiling.qos, *self.database.with_inherited(old).qos}
        if not allowed_qos.issuperset(self.database.with_inherited(new).qos):
            raised.append("QOS")
        if new.priority != old.priority and (new.priority or 0) > (ceiling.priority or 0):
            raised.append("Priority")
        if raised:
            rule = "Coordinators can not increase job limits beyond the parent ones"
            raise Refused(ACCESS_DENIED, f"{rule}, here {raised[0]} beyond that of {parent.account}")

    # Associations

    def put_association(self, old: Association, settings: Iterable[EditOption]) -> Association:
        new = apply_settings(old, settings)
        self._check_qos_exist(item.lstrip("+-") for item in new.qos)
        if new.default_qos:
            self._check_qos_exist([new.default_qos], "default qos")
        self.database.put(new)
        if self.caller_level == AdminLevel.NONE:
            self._require_within_parent(old, new)
        return new

    def delete_association(self, association: Association) -> None:
        self.database.delete(association)
        self.deleted_associations.add(association.id)

    def move_account(self, association: Association, parent_name: str) -> Association:
        """Give an account's association another parent."""
        database = self.database
        parent = database.find(association.cluster, parent_name)
        if not parent:
            raise Refused(f"Parent account {parent_name} doesn't exist on cluster {association.cluster}")
        self.require_coordinator(database.parent(association))
        self.require_coordinator(parent)
        if association.user:
            raise Refused(INVALID_ARGUMENT, "a user's association cannot move: add a new one")
        if any(ancestor.id == association.id for ancestor in database.lineage(parent)):
            message = f"Requested parent account {parent_name} is a child of {association.account}"
            raise Refused(message, f"on cluster {association.cluster}, the account would be beneath itself")
        moved = replace(association, parent=parent.id)
        database.put(moved)
        if moved != association:
            for descendant in database.subtrees([moved]):
                self.check_depth(descendant)
        return moved

    def check_depth(self, association: Association) -> None:
        if not association.user and len(list(self.database.lineage(association))) > _MAX_ACCOUNT_DEPTH + 1:
            raise Refused(INVALID_ARGUMENT, f"accounts nest at most {_MAX_ACCOUNT_DEPTH} deep")

    # QOSs

    def put_qos(self, old: Qos, settings: Iterable[EditOption]) -> None:
        new = apply_settings(old, settings)
        self.database.put(new)
        self._check_qos_exist(new.preempt)
        reachable: set[str] = set()
        frontier = set(new.preempt)
        while frontier:
            reachable |= frontier
            frontier = {name for victim in frontier for name in self.database.qos[victim].preempt} - reachable
        if new.name in reachable:
            raise Refused("QOS Preemption loop detected", f"{new.name} would preempt itself")

    def _check_qos_exist(self, names: Iterable[str], what: str = "qos") -> None:
        if unknown := set(names) - self.database.qos.keys():
            raise Refused(f"You gave a bad {what} '{min(unknown)}'. Valid QOS's are {','.join(self.database.qos)}")

    # Users

    def put_user(self, old: User, settings: Iterable[EditOption]) -> None:
        """A user's default WCKey is always among their WCKeys, and their first WCKey becomes the default."""
        new = apply_settings(old, settings)
        if new.level != old.level:
            self.require_level(max(new.level, old.level))
            if new.name == ROOT:
                raise Refused(ACCESS_DENIED, "root is always an administrator")
        default = new.default_wckey
        if default == old.default_wckey and default not in new.wckeys:  # it was taken off the list
            default = ""
        if not default and not old.wckeys and new.wckeys:
            default = new.wckeys[0]
        wckeys = tuple(sorted({*new.wckeys, default} - {""}))
        if wckeys != old.wckeys:
            self.require_level(AdminLevel.OPERATOR)
        self.database.put(replace(new, default_wckey=default, wckeys=wckeys))

    def set_default_account(self, user: str, cluster: str, account: str) -> None:
        associations = self.database.user_associations(user, cluster)
        if all(association.account != account for association in associations):
            message = f"Can't modify because these users aren't associated with new default account '{account}'"
            raise Refused(message, f"U = {user} C = {cluster}")
        for association in associations:
            self.database.put(replace(association, is_default=association.account == account))
