"""Who may use a reservation. Each of its lists must admit the job."""

from collections.abc import Iterable

from batchyard.sched.model.job import Identity, JobSpec
from batchyard.sched.model.reservations import Names, Reservation
from batchyard.sched.state.cluster import ClusterState


def _admits(listed: Names, names: Iterable[str]) -> bool:
    if not listed:
        return True
    if listed[0].startswith("-"):
        return not any(f"-{name}" in listed for name in names)
    return any(name in listed for name in names)


def _admits_person(record: Reservation, user: Identity) -> bool:
    return _admits(record.users, (user.name,)) and _admits(record.groups, user.group_names)


def may_run(cluster: ClusterState, record: Reservation, spec: JobSpec, owner: Identity, partition: str) -> bool:
    return "TIME_FLOAT" not in record.flags and (
        owner.uid in cluster.auth.superusers
        or (
            _admits_person(record, owner)
            and (not record.accounts or _admits(record.accounts, cluster.assoc_mgr.lineage(spec.account.lower())))
            and _admits(record.qos, (spec.qos.lower(),))
            and _admits(record.partitions, (partition,))
        )
    )


def may_use(cluster: ClusterState, record: Reservation, user: Identity) -> bool:
    """With some job. Where no accounts are kept, a user may name any."""
    known = cluster.assoc_mgr.associations.values() if record.accounts else ()
    accounts = (cluster.assoc_mgr.lineage(each.account) for each in known if each.user == user.name)
    by_account = not (known and cluster.assoc_mgr.in_use) or any(_admits(record.accounts, each) for each in accounts)
    return cluster.auth.is_operator(user) or (_admits_person(record, user) and by_account)


def may_see(cluster: ClusterState, record: Reservation, user: Identity) -> bool:
    return not cluster.auth.hides("reservations", user) or may_use(cluster, record, user)
