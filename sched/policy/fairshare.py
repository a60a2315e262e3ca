"""The fair-share factor: a number from 0 to 1 that sets each association's shares against its past usage.

The tree is that of the associations. Users who have no association hang beneath the root, with one share each, so fair
share works without sacctmgr. Usage is the decayed billing of state/usage.py. An account with Fairshare=parent takes no
part: its children compete directly with its siblings. PriorityFlags choose one of three algorithms.

Fair Tree (the default). Among siblings, each has a level fair share (sshare's LevelFS):

    level = (its part of the siblings' shares) / (its part of the siblings' usage)

The tree is walked depth first, visiting siblings from the highest level down, and users are ranked in the order in
which they are reached. A user's factor is that rank over the number of users. The invariant is that if one account has
a higher level than its sibling, all its users rank above all the sibling's. Users that tie get the same rank. Accounts
that tie have their children merged into one list, and a user who ties with an account ranks with its first user.

Classic (NO_FAIR_TREE). The factor is 2 ** (-effective usage / normalized shares / FairShareDampeningFactor). The
effective usage of an association is its own, moved towards its parent's by its part of the siblings' shares.

DEPTH_OBLIVIOUS is classic with another effective usage, which does not flatten the differences in a deep tree.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from math import inf, log
from typing import NamedTuple

from batchyard.conf.records import Settings
from batchyard.sched.model.accounts import ROOT, Association
from batchyard.sched.model.job import Job
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.priority import calc_period
from batchyard.sched.state.usage import ROOT_COUNTER, USER_PREFIX, counter_name, job_counter_name


@dataclass(slots=True, eq=False)
class FairshareNode:
    """An association in the tree, with the figures that sshare shows."""

    association: Association  # for a user who has none it is made up, with the id 0
    counter: str  # the name of its usage counter
    usage: float  # billing-seconds, its descendants' included
    depth: int = 0
    children: list["FairshareNode"] = field(default_factory=list)
    norm_shares: float = 1
    effective_usage: float = 1
    level: float = inf  # under Fair Tree
    factor: float = 0

    @property
    def is_user(self) -> bool:
        return bool(self.association.user)

    @property
    def uses_parent_shares(self) -> bool:
        """Whether it has Fairshare=parent."""
        return self.association.shares is None

    def walk(self) -> Iterator["FairshareNode"]:
        """Yield this node and its descendants, each before its children."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.children)

    def competitors(self) -> list["FairshareNode"]:
        """Return those that compete for its shares. An account with Fairshare=parent gives way to its children."""
        found = []
        stack = list(self.children)
        while stack:
            node = stack.pop()
            if node.uses_parent_shares and not node.is_user:
                stack += node.children
            else:
                found.append(node)
        return found


class _SiblingFractions(NamedTuple):
    """A node's part of what it and its siblings have together."""

    node: FairshareNode
    shares: float
    usage: float


def fairshare_factor(cluster: ClusterState, job: Job) -> float:
    """Return the job's factor as of the last calculation. A newcomer has used nothing, and gets the highest."""
    priorities = cluster.priorities
    is_stale = cluster.now - priorities.calc_time > calc_period(cluster.settings)
    if is_stale and priorities.wake_time == inf:  # no periodic calculation is coming
        refresh_factors(cluster)
    name = job_counter_name(job)
    factor = priorities.fairshare_factors.get(name)
    if factor is None:
        if not job.spec.association:
            cluster.usage.counter(name)  # a counter gives the user a place in the next tree
        factor = priorities.fairshare_factors[name] = 1
    return factor


def refresh_factors(cluster: ClusterState) -> None:
    """Calculate every association's factor, and keep them until the next calculation."""
    cluster.priorities.calc_time = cluster.now
    cluster.priorities.fairshare_factors = {node.counter: node.factor for node in calculate_tree(cluster).walk()}


def is_classic(settings: Settings) -> bool:
    return "no_fair_tree" in settings.priority_flags or "depth_oblivious" in settings.priority_flags


def calculate_tree(cluster: ClusterState) -> FairshareNode:
    """Return the root of the tree, with every figure as of now."""
    settings = cluster.settings
    root = _build_tree(cluster)
    if is_classic(settings):
        _apply_classic(root, "depth_oblivious" in settings.priority_flags, settings.dampening_factor)
    else:
        _set_levels(root)
        _rank_users(root)
    return root


def _build_tree(cluster: ClusterState) -> FairshareNode:
    counters = cluster.usage.counters

    def make_node(association: Association, counter: str) -> FairshareNode:
        usage = counters[counter].read("billing", cluster.now) if counter in counters else 0
        return FairshareNode(association, counter, usage)

    by_id = {each.id: make_node(each, counter_name(each)) for each in cluster.assoc_mgr.associations.values()}
    root = by_id[cluster.assoc_mgr.root.id]
    assert root.counter == ROOT_COUNTER
    for node in by_id.values():
        if node is not root:
            by_id[node.association.parent].children.append(node)
    for name in counters:
        if name.startswith(USER_PREFIX):
            root.children.append(make_node(Association(0, "", ROOT, name.removeprefix(USER_PREFIX)), name))
    for node in root.walk():
        node.children.sort(key=_listing_order)
        for child in node.children:
            child.depth = node.depth + 1
    return root


def _listing_order(node: FairshareNode) -> tuple[bool, str, str]:
    """Users come before accounts, and each by name."""
    association = node.association
    return not association.user, association.user or association.account, association.partition


def _sibling_fractions(parent: FairshareNode) -> Iterator[_SiblingFractions]:
    siblings = parent.competitors()
    total_shares = sum(node.association.shares or 0 for node in siblings) or 1
    total_usage = sum(node.usage for node in siblings) or 1
    for node in siblings:
        yield _SiblingFractions(node, (node.association.shares or 0) / total_shares, node.usage / total_usage)


# Fair Tree


def _set_levels(root: FairshareNode) -> None:
    for parent in root.walk():
        if parent.uses_parent_shares or not parent.children:
            continue
        for node, shares, usage in _sibling_fractions(parent):
            node.effective_usage = usage
            if node.uses_parent_shares:  # such a user ranks first in the account
                node.norm_shares = parent.norm_shares
                node.level = inf
                continue
            node.norm_shares = shares
            if not shares:
                node.level = 0
            else:
                node.level = shares / usage if usage else inf


def _rank_users(root: FairshareNode) -> None:
    user_count = sum(1 for node in root.walk() if node.is_user)
    rank = user_count
    tied_users: list[FairshareNode] = []  # they wait for the first user of the accounts that they tie with
    stack = _ties_by_level([root])
    while stack:
        tie = stack.pop()
        tied_users += [node for node in tie if node.is_user]
        beneath = _ties_by_level([node for node in tie if not node.is_user])
        if beneath:
            stack += beneath
            continue
        for user in tied_users:
            user.factor = rank / user_count
        rank -= len(tied_users)
        tied_users = []


def _ties_by_level(accounts: list[FairshareNode]) -> list[list[FairshareNode]]:
    """Merge the accounts' children, and group those of equal level. The highest level comes last."""

    def rounded_level(node: FairshareNode) -> float:
        return float(f"{node.level:.9g}")  # so that rounding errors break no tie

    children = sorted((node for account in accounts for node in account.competitors()), key=rounded_level)
    return [list(tie) for _, tie in groupby(children, rounded_level)]


# Classic, and depth-oblivious


def _apply_classic(root: FairshareNode, depth_oblivious: bool, dampening: int) -> None:
    for parent in root.walk():
        if parent.uses_parent_shares and parent is not root:
            continue
        for child in parent.children:
            if child.uses_parent_shares:
                # The next loop overwrites these for the descendants that have shares of their own.
                for node in child.walk():
                    node.norm_shares = parent.norm_shares
                    node.effective_usage = parent.effective_usage
        for node, shares, usage in _sibling_fractions(parent):
            if node.uses_parent_shares:
                continue
            node.norm_shares = parent.norm_shares * shares
            norm_usage = node.usage / (root.usage or 1)
            if parent is root:
                node.effective_usage = norm_usage
            elif depth_oblivious:
                node.effective_usage = node.norm_shares * _depth_oblivious_ratio(parent, shares, usage)
            else:
                node.effective_usage = norm_usage + (parent.effective_usage - norm_usage) * shares
    for node in root.walk():
        node.factor = 2 ** (-node.effective_usage / node.norm_shares / dampening) if node.norm_shares else 0


def _depth_oblivious_ratio(parent: FairshareNode, shares: float, usage: float) -> float:
    """Return the effective ratio of usage to shares, for a child that has these parts of its siblings' totals.

    It is the parent's ratio times the child's local ratio. Where the two are off target in opposite directions, the
    local one counts for less, and the further the parent is off target, the less.
    """
    if not (parent.norm_shares and parent.effective_usage and shares and usage):
        return 0
    parent_ratio = parent.effective_usage / parent.norm_shares
    local_ratio = usage / shares
    exponent = 1.0
    if log(parent_ratio) * log(local_ratio) <= 0:
        exponent = 1 / (1 + (5 * log(parent_ratio)) ** 2)
    return float(parent_ratio * local_ratio**exponent)
