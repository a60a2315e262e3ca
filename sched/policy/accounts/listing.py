"""What a caller is shown of the registry."""

from batchyard.sched.model.accounts import AccountList, Association, EditAccounts, ListAccounts
from batchyard.sched.model.job import Identity
from batchyard.sched.policy.accounts.registry import AccountingDatabase
from batchyard.sched.policy.accounts.tres import BUILT_IN, names_in
from batchyard.sched.state.cluster import ClusterState


def list_accounts(
    cluster: ClusterState, registry: AccountingDatabase, caller: Identity, call: ListAccounts
) -> AccountList:
    hides_accounts, hides_users = cluster.auth.hides("accounts", caller), cluster.auth.hides("users", caller)
    associations = list((registry.associations if call.everything else cluster.assoc_mgr.associations).values())
    accounts, users = list(registry.accounts.values()), list(registry.users.values())

    def visible(each: Association) -> bool:
        hidden = hides_users or (hides_accounts and bool(each.user or each.parent))
        return not hidden or each.user == caller.name or not each.parent or registry.coordinates(caller.name, each)

    if hides_accounts or hides_users:  # what they inherit must come with them, since their parents may not
        associations = [registry.inherited(each) for each in associations if visible(each)]
    qos = sorted(registry.qos.values(), key=lambda each: each.id)
    if not call.everything:
        return AccountList(associations, qos)
    if hides_accounts:
        coordinated = {each.account for each in registry.of_user("") if registry.coordinates(caller.name, each)}
        accounts = [each for each in accounts if each.name in coordinated]
    if hides_users:
        users = [each for each in users if each.name == caller.name]
    return AccountList(associations, qos, accounts, users, known_tres(cluster), cluster.assoc_mgr.level(caller))


def known_tres(cluster: ClusterState) -> list[str]:
    """All that the cluster has, whether or not AccountingStorageTRES names it."""
    names = {f"gres/{name}" for name in cluster.config.gres_types}
    for hardware in {node.conf.hardware for node in cluster.node_table.by_index}:
        kinds = [(each.name, each.type) for each in hardware.devices]
        for name, kind in kinds + [(each.name, each.type) for each in hardware.counters]:
            names |= {f"gres/{name}", f"gres/{name}:{kind}".rstrip(":")}
    names |= {f"license/{each.name}" for each in cluster.settings.licenses}
    return list(dict.fromkeys((*BUILT_IN, *cluster.settings.tracked_tres, *sorted(map(str.lower, names)))))


def absent_tres(cluster: ClusterState, call: EditAccounts) -> list[str]:
    """A limit may come before the hardware, but more likely the name is misspelt."""
    limits = (term.value.lower() for edit in call.edits for term in edit.settings if "TRES" in term.key)
    named = {name for text in limits for name in names_in(text)}
    return [f"this cluster has no {name}" for name in sorted(named and named - set(known_tres(cluster)))]
