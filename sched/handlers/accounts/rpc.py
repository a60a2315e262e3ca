"""The two RPCs of sacctmgr: EditAccounts and ListAccounts."""

from msgspec.structs import replace

from batchyard.sched.handlers.accounts import commands
from batchyard.sched.handlers.accounts.report import describe_changes
from batchyard.sched.handlers.accounts.settings import limited_tres_names
from batchyard.sched.handlers.accounts.transaction import AccountingTransaction
from batchyard.sched.lifecycle import association_updates, usage_accounting
from batchyard.sched.model.accounts import AccountList, Association, EditAccounts, EditReport, EditVerb, ListAccounts
from batchyard.sched.model.events import LogEvent, RpcReceived
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.tres import BUILT_IN_TRES
from batchyard.sched.state.cluster import ClusterState

_TOKENS_KEPT = 64
_MAX_TOKEN_BYTES = 32


def edit_accounts(cluster: ClusterState, event: RpcReceived, rpc: EditAccounts) -> EditReport:
    """Make all the edits or none. A dry run makes them too, for the report, and then rolls them back."""
    assoc_mgr = cluster.assoc_mgr
    database = assoc_mgr.database
    if rpc.token in database.id_counters.tokens:
        return EditReport([" Done already"])
    txn = AccountingTransaction(database, assoc_mgr.cluster_name, event.caller.name, assoc_mgr.level(event.caller))
    try:
        for edit in rpc.edits:
            commands.apply_edit(txn, edit)
        if txn.deleted_associations:
            _require_no_active_jobs(cluster, txn.deleted_associations)
        if any(edit.verb is EditVerb.LOAD for edit in rpc.edits):  # a file repeats much that is there already
            txn.notes = []
            txn.report_lines = describe_changes(database)
        if txn.report_lines and not rpc.dry_run:
            _commit(cluster, txn, rpc)
    finally:
        database.roll_back()  # after a commit there is nothing to undo
    return EditReport(txn.report_lines, _unknown_tres_warnings(cluster, rpc), txn.notes)


def _require_no_active_jobs(cluster: ClusterState, associations: set[int]) -> None:
    for job_id in cluster.allocations:
        job = cluster.jobs[job_id]
        if job.active and job.spec.association in associations:
            raise Refused("Job(s) active, cancel job(s) before remove", f"JobID = {job.id} is running")


def _commit(cluster: ClusterState, txn: AccountingTransaction, rpc: EditAccounts) -> None:
    """Store the changes, and have every job reviewed under them."""
    assoc_mgr = cluster.assoc_mgr
    first_use = not assoc_mgr.in_use
    _store(cluster, rpc.token)
    summary = ", ".join(dict.fromkeys(f"{edit.verb} {edit.entity}" for edit in rpc.edits))
    cluster.effects.append(LogEvent(f"sacctmgr {summary}, by {txn.caller}"))
    if not first_use and all(commands.sets_own_defaults(edit, txn.caller) for edit in rpc.edits):
        # The change concerns no job. Any user may make it, and could otherwise keep a long queue under review.
        assoc_mgr.refresh(cluster.settings.cluster_name, cluster.effects)
        return
    cluster.review_all()
    for association_id in txn.association_usage_resets:
        if association_id in assoc_mgr.associations:
            usage_accounting.reset_association_usage(cluster, assoc_mgr.associations[association_id])
    for name, raw_usage in txn.qos_usage_resets.items():
        if name in assoc_mgr.qos:
            usage_accounting.set_qos_usage(cluster, name, raw_usage)
    if first_use:  # this must be in the same commit, since no later review could tell that a job came before it
        for job in cluster.jobs.values():
            association_updates.refresh_job(cluster, job, first_use=True)


def _store(cluster: ClusterState, token: bytes) -> None:
    """Commit the database, with the RPC's token. The first commit also stores what the cluster started with."""
    assoc_mgr = cluster.assoc_mgr
    database = assoc_mgr.database
    tokens = database.id_counters.tokens
    if token:
        tokens = (*tokens, token[:_MAX_TOKEN_BYTES])
    database.put(replace(database.id_counters, tokens=tokens[-_TOKENS_KEPT:]))
    changes = database.commit()
    if assoc_mgr.in_use:
        for change in changes:
            cluster.effects.save_entry(change.entry, change.deleted)
    else:
        for entry in database.entries():
            cluster.effects.save_entry(entry)
    assoc_mgr.in_use = True


def _unknown_tres_warnings(cluster: ClusterState, rpc: EditAccounts) -> list[str]:
    """A limit may be set before its hardware arrives, but more likely the name is misspelt."""
    limits = [option.value for edit in rpc.edits for option in edit.settings if "TRES" in option.key]
    named = {name for text in limits for name in limited_tres_names(text)}
    if not named:
        return []
    return [f"this cluster has no {name}" for name in sorted(named.difference(_known_tres(cluster)))]


def list_accounts(cluster: ClusterState, event: RpcReceived, rpc: ListAccounts) -> AccountList:
    """Send the records that PrivateData lets the caller see. sacctmgr chooses among them."""
    caller = event.caller
    assoc_mgr = cluster.assoc_mgr
    database = assoc_mgr.database
    hides_accounts = cluster.auth.hides("accounts", caller)
    hides_users = cluster.auth.hides("users", caller)

    def is_visible(association: Association) -> bool:
        is_root = not association.parent
        return is_root or association.user == caller.name or database.is_coordinator(caller.name, association)

    qos = sorted(database.qos.values(), key=lambda each: each.id)
    if rpc.only_qos:
        return AccountList([], qos)

    associations = list(database.associations.values() if rpc.everything else assoc_mgr.associations.values())
    if hides_accounts or hides_users:  # what they inherit must come with them, since their parents may be hidden
        associations = [database.with_inherited(each) for each in associations if is_visible(each)]
    if not rpc.everything:
        return AccountList(associations, qos)

    accounts = list(database.accounts.values())
    if hides_accounts:
        candidates = database.account_associations()
        coordinated = {each.account for each in candidates if database.is_coordinator(caller.name, each)}
        accounts = [account for account in accounts if account.name in coordinated]
    users = [user for user in database.users.values() if not hides_users or user.name == caller.name]
    return AccountList(associations, qos, accounts, users, _known_tres(cluster), assoc_mgr.level(caller))


def _known_tres(cluster: ClusterState) -> list[str]:
    """Return the name of every TRES that the cluster has, whether or not AccountingStorageTRES names it."""
    names = {f"gres/{name}" for name in cluster.config.gres_types}
    for hardware in {node.conf.hardware for node in cluster.node_table.by_index}:
        kinds = {(device.name, device.type) for device in hardware.devices}
        kinds |= {(counter.name, counter.type) for counter in hardware.counters}
        for name, gres_type in kinds:
            names.add(f"gres/{name}")
            if gres_type:
                names.add(f"gres/{name}:{gres_type}")
    names |= {f"license/{item.name}" for item in cluster.settings.licenses}
    return list(dict.fromkeys((*BUILT_IN_TRES, *cluster.settings.tracked_tres, *sorted(map(str.lower, names)))))
