"""Fair share: the tree of associations, with each one's shares set against its use."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from math import inf, log

from batchyard.sched.model.accounts import Association
from batchyard.sched.policy.fairshare import holders
from batchyard.sched.state.cluster import ClusterState


@dataclass(slots=True, eq=False)
class Branch:
    association: Association  # made up, with no id, for a user who has none
    name: str  # of its meter
    usage: float
    children: list["Branch"] = field(default_factory=list)
    norm_shares: float = 1
    effective_usage: float = 1
    level: float = inf
    factor: float = 0

    def walk(self) -> Iterator[tuple["Branch", int]]:
        """It and all beneath it, each with its depth."""
        stack = [(self, 0)]
        while stack:
            yield (top := stack.pop())
            stack += [(child, top[1] + 1) for child in reversed(top[0].children)]

    def members(self) -> list["Branch"]:
        """Those that compete for its shares. An account with Fairshare=parent gives way to its children."""
        found, stack = [], list(self.children)
        while stack:
            if (each := stack.pop()).association.shares is None and not each.association.user:
                stack += each.children
            else:
                found.append(each)
        return found


def is_classic(flags: tuple[str, ...]) -> bool:
    return "no_fair_tree" in flags or "depth_oblivious" in flags


def grow(cluster: ClusterState) -> Branch:
    """The root, with every figure worked out."""
    root, flags = _assemble(cluster), cluster.settings.priority_flags
    if is_classic(flags):
        _classic(root, "depth_oblivious" in flags, cluster.settings.dampening_factor)
    else:
        _fair_tree(root)
    return root


def _assemble(cluster: ClusterState) -> Branch:
    meters = cluster.usage.meters

    def branch(association: Association, name: str) -> Branch:
        return Branch(association, name, meters[name].read("billing", cluster.now) if name in meters else 0)

    by_id = {each.id: branch(each, holders.counter_name(each)) for each in cluster.assoc_mgr.associations.values()}
    root = next((each for each in by_id.values() if each.name == holders.ROOT), None)
    root = root or branch(Association(0, "", "root"), holders.ROOT)
    for each in by_id.values():
        if each is not root:
            by_id.get(each.association.parent, root).children.append(each)
    for name in meters:
        if name.startswith(holders.USER):
            root.children.append(branch(Association(0, "", "root", name.removeprefix(holders.USER)), name))
    for each in (root, *by_id.values()):
        each.children.sort(key=lambda child: (not (a := child.association).user, a.user or a.account, a.partition))
    return root


def _parts(members: list[Branch]) -> Iterator[tuple[Branch, float, float]]:
    """Each with its part of their shares, and of their use."""
    shares, usage = sum(each.association.shares or 0 for each in members), sum(each.usage for each in members)
    for each in members:
        yield each, (each.association.shares or 0) / (shares or 1), each.usage / (usage or 1)


def _fair_tree(root: Branch) -> None:
    """Ranks the users, so that all of an account that is owed more come before all of one that is owed less."""
    users = 0
    for branch, _ in root.walk():
        users += bool(branch.association.user)
        for each, share, used in _parts(branch.members()) if branch.association.shares is not None else ():
            follows = each.association.shares is None
            each.norm_shares, each.effective_usage = branch.norm_shares if follows else share, used
            each.level = inf if follows or (share and not used) else share and share / used
    rank, tied, stack = users, list[Branch](), _levels([root])
    while stack:
        level = stack.pop()
        tied += [each for each in level if each.association.user]
        # Accounts that tie are merged, and a user who ties with them stands with their first.
        if below := _levels([each for each in level if not each.association.user]):
            stack += below
            continue
        for each in tied:
            each.factor = rank / users
        rank, tied = rank - len(tied), []


def _levels(accounts: list[Branch]) -> list[list[Branch]]:
    """Their members, with equals together and the most deserving last."""

    def level(branch: Branch) -> float:
        return float(f"{branch.level:.9g}")  # rounding errors break no tie

    members = sorted((each for account in accounts for each in account.members()), key=level)
    return [list(equals) for _, equals in groupby(members, level)]


def _classic(root: Branch, oblivious: bool, dampening: int) -> None:
    for branch, _ in root.walk():
        if branch is not root and branch.association.shares is None:
            continue
        for each in branch.children:  # those with Fairshare=parent keep these
            for heir, _ in each.walk() if each.association.shares is None else ():
                heir.norm_shares, heir.effective_usage = branch.norm_shares, branch.effective_usage
        for each, share, used in _parts(branch.members()):
            if each.association.shares is None:
                continue
            each.norm_shares, own = branch.norm_shares * share, each.usage / (root.usage or 1)
            if branch is root:
                each.effective_usage = own
            elif oblivious:
                each.effective_usage = each.norm_shares * _oblivious_ratio(branch, share and used / share)
            else:
                each.effective_usage = own + (branch.effective_usage - own) * share
    for each, _ in root.walk():
        each.factor = each.norm_shares and 2 ** (-each.effective_usage / each.norm_shares / dampening)


def _oblivious_ratio(parent: Branch, local: float) -> float:
    """Of use to shares. Where it and its parent are off target in opposite ways, the parent weighs more."""
    above = parent.norm_shares and parent.effective_usage / parent.norm_shares
    if not (above and local):
        return 0
    power = 1 / (1 + (5 * log(above)) ** 2) if log(above) * log(local) <= 0 else 1
    return float(above * local**power)
