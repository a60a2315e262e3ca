"""A change in the making: who asks, what they may do, and what they will be told."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from batchyard.sched.model.accounts import ROOT, AdminLevel, Association, EditOption, Qos, User
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.policy.accounts.attributes import INVALID, applied, checked_name
from batchyard.sched.policy.accounts.registry import AccountingDatabase
from batchyard.sched.policy.accounts.selection import names

BAD_QOS = "Invalid qos specification"
_MOST_DEPTH = 64  # of accounts beneath root; every job's limits are checked all the way up


@dataclass
class AccountingTransaction:
    registry: AccountingDatabase
    cluster: str  # this one
    caller: str
    level: AdminLevel
    lines: list[str] = field(default_factory=list)
    resets: list[tuple[int | str, float]] = field(default_factory=list)  # RawUsage, by association or QOS
    deleted: set[int] = field(default_factory=set)  # associations

    def report(self, heading: str, lines: Iterable[str]) -> None:
        if indented := [f"  {line}" for line in lines]:
            self.lines += [f" {heading}", *indented]

    def require(self, level: AdminLevel) -> None:
        if self.level < level:
            raise Refused(ACCESS_DENIED, f"that takes AdminLevel={level.name.capitalize()}")

    def require_charge(self, account: Association | None) -> None:
        """Of what lies beneath this association."""
        if not self.level and not self.registry.coordinates(self.caller, account):
            raise Refused(ACCESS_DENIED, "that takes an operator, or a coordinator of the account above")

    def set_association(self, old: Association, settings: Iterable[EditOption]) -> Association:
        new = applied(old, settings)
        self._require_qos([item.lstrip("+-") for item in (*new.qos, new.default_qos) if item])
        self.registry.put(new)
        if not self.level:
            self._require_within_parent(old, new)
        return new

    def set_qos(self, old: Qos, settings: Iterable[EditOption]) -> None:
        self.registry.put(new := applied(old, settings))
        self._require_qos(new.preempt)
        seen, victims = set[str](), set(new.preempt)
        while victims:
            seen |= victims
            victims = {name for victim in victims for name in self.registry.qos[victim].preempt} - seen
        if new.name in seen:
            raise Refused("QOS Preemption loop detected", f"{new.name} would preempt itself")

    def set_user(self, old: User, settings: Iterable[EditOption]) -> None:
        new = applied(old, settings)
        if new.level != old.level:
            self.require(max(new.level, old.level))
            if new.name == ROOT:
                raise Refused(ACCESS_DENIED, "root is always an administrator")
        default = new.default_wckey
        if default == old.default_wckey and default not in new.wckeys:
            default = ""
        if not old.wckeys and new.wckeys:
            default = default or new.wckeys[0]
        new = replace(new, default_wckey=default, wckeys=tuple(sorted({*new.wckeys, default} - {""})))
        if new.wckeys != old.wckeys:
            self.require(AdminLevel.OPERATOR)
        self.registry.put(new)

    def make_default(self, user: str, cluster: str, account: str) -> None:
        own = self.registry.of_user(user, cluster)
        if all(each.account != account for each in own):
            raise Refused(INVALID, f"user {user} is not in the account '{account}' on cluster {cluster}")
        for each in own:
            self.registry.put(replace(each, is_default=each.account == account))

    def account(self, cluster: str, name: str) -> Association:
        if not (found := self.registry.find(cluster, name)):
            raise Refused(f"Account '{name}' doesn't exist on cluster {cluster}")
        return found

    def require_shallow(self, association: Association) -> None:
        if not association.user and len(list(self.registry.lineage(association))) > _MOST_DEPTH + 1:
            raise Refused(INVALID, f"accounts nest at most {_MOST_DEPTH} deep")

    def _require_qos(self, wanted: Iterable[str]) -> None:
        if unknown := set(wanted) - self.registry.qos.keys():
            raise Refused(BAD_QOS, f"there is no QOS '{min(unknown)}' (there is {', '.join(self.registry.qos)})")

    def _require_within_parent(self, old: Association, new: Association) -> None:
        """A coordinator hands out no more than the account has."""
        parent = self.registry.parent(new)
        assert parent
        above, before = self.registry.inherited(parent), self.registry.inherited(old)
        raised = [
            name
            for name, limit in new.limits.items()
            for tres, amount in limit.items()
            if amount > above.limits.get(name, {}).get(tres, inf) and amount != old.limits.get(name, {}).get(tres)
        ]
        if set(self.registry.inherited(new).qos) - {*above.qos, *before.qos}:
            raised.append("QOS")
        if new.priority != old.priority and (new.priority or 0) > (above.priority or 0):
            raised.append("Priority")
        if raised:
            raise Refused(ACCESS_DENIED, f"a coordinator cannot raise {raised[0]} above that of {parent.account}")


def new_names(terms: Iterable[EditOption], key: str, what: str = "") -> list[str]:
    """With `what`, at least one must be given."""
    try:
        found = [checked_name(name) for name in names(terms, key) if name]
    except ValueError as error:
        raise Refused(INVALID, str(error)) from None
    if what and not found:
        raise Refused(f"Need name of {what}")
    return found


def one_name(terms: Iterable[EditOption], key: str) -> str:
    if len(found := new_names(terms, key)) > 1 or (not found and names(terms, key)):
        raise Refused(INVALID, f"{key} takes one name")
    return found[0] if found else ""


def label(association: Association) -> str:
    parts = zip(
        "CAUP", (association.cluster, association.account, association.user, association.partition), strict=True
    )
    return " ".join(f"{letter} = {name:<10}" for letter, name in parts if name).rstrip()
