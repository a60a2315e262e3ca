"""The associations and QOS of this cluster, and which of them each job has."""

from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.accounts import (
    ROOT,
    AdminLevel,
    AnyEntry,
    Association,
    EditAccounts,
    EditReport,
    ListAccounts,
    Qos,
)
from batchyard.sched.model.events import LogEvent, RpcReceived, StoredState
from batchyard.sched.model.job import Identity, Job, JobSpec
from batchyard.sched.model.replies import Refused
from batchyard.sched.policy.accounts import charging, editing, listing
from batchyard.sched.policy.accounts.draft import AccountingTransaction
from batchyard.sched.policy.accounts.registry import AccountingDatabase
from batchyard.sched.policy.base import Handlers, Policy
from batchyard.sched.state.cluster import ClusterState

_TOKENS_KEPT = 64


class AssocManager(Policy):
    """After every change it calls `ClusterState.review_all`, and so every policy's `configure`."""

    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        entries = [entry for entry in stored.entries if isinstance(entry, AnyEntry)]
        self.database = AccountingDatabase(entries)
        self.in_use = bool(entries)  # until sacctmgr changes something, nothing is stored and any name goes
        self.qos: dict[str, Qos] = self.database.qos  # by name; JobSpec.qos may be one
        self.on_reconfigure()

    def on_reconfigure(self) -> None:
        registry, self.cluster_name = self.database, self.cluster.settings.cluster_name.lower()
        if self.cluster_name not in registry.clusters() and (first := registry.associations.get("1")):
            for each in registry.subtrees([first]):  # ClusterName has changed
                registry.put(replace(each, cluster=self.cluster_name))
        self.root = registry.found(self.cluster_name)
        for entry, gone in registry.commit():
            if self.in_use:
                self.cluster.effects.save_entry(entry, gone)
        own = sorted(registry.subtrees([self.root]), key=lambda each: each.id)
        self.associations = {each.id: each for each in own}  # of this cluster; JobSpec.association is one, or 0
        self._inherited: dict[int, Association] = {}

    def review_job(self, job: Job) -> None:
        if self.in_use:
            self._renew(job, first_use=False)

    def handlers(self) -> Handlers:
        return {
            EditAccounts: self._edit,
            ListAccounts: lambda event, call: listing.list_accounts(self.cluster, self.database, event.caller, call),
        }

    def level(self, caller: Identity) -> AdminLevel:
        if caller.uid in self.cluster.auth.superusers:
            return AdminLevel.ADMINISTRATOR
        user = self.database.users.get(caller.name)
        return user.level if user and user.name != ROOT else AdminLevel.NONE

    def coordinates(self, caller: Identity, account: str) -> bool:
        return self.database.coordinates(caller.name, self.database.find(self.cluster_name, account))

    def lineage(self, account: str) -> list[str]:
        """The account, and then those above it."""
        return [each.account for each in self.database.lineage(self.database.find(self.cluster_name, account))] or [
            account
        ]

    def inherited(self, association: Association) -> Association:
        if association.id not in self._inherited:
            self._inherited[association.id] = self.database.inherited(association)
        return self._inherited[association.id]

    def find(self, owner: Identity, account: str, partitions: Iterable[str]) -> Association | None:
        """With no account, the user's default. One for a partition comes before the one for any."""
        registry, user = self.database, owner.name
        if not user or not (account := account.lower() or registry.default_account(user, self.cluster_name)):
            return None
        found = (registry.find(self.cluster_name, account, user, name.lower()) for name in (*partitions, ""))
        return next(filter(None, found), None)

    def may_reserve(self, job: Job) -> bool:
        """Whether backfill keeps a place for it: by the flag NoReserve, and MinPrioThreshold."""
        if not self.in_use:
            return True
        qos, association = self.qos.get(job.spec.qos), self.associations.get(job.spec.association)
        if qos and "NoReserve" in qos.flags:
            return False
        limits = (each.limits for each in (qos, association and self.inherited(association)) if each)
        return job.priority >= next((each["MinPrioThreshold"][""] for each in limits if "MinPrioThreshold" in each), 0)

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        return charging.admit(self, spec, owner, job)

    def pending_reason(self, job: Job, partition: PartitionConf) -> str:
        return charging.hindrance(self, job, partition)

    def _edit(self, event: RpcReceived, call: EditAccounts) -> EditReport:
        registry, cluster = self.database, self.cluster
        if call.token in registry.serials.tokens:
            return EditReport([" Done already"])
        draft = AccountingTransaction(registry, self.cluster_name, event.caller.name, self.level(event.caller))
        try:
            for edit in call.edits:
                editing.carry_out(draft, edit)
            for job in map(cluster.jobs.__getitem__, cluster.allocations) if draft.deleted else ():
                if job.active and job.spec.association in draft.deleted:
                    raise Refused("Job(s) active, cancel job(s) before remove", f"job {job.id} is running")
            if draft.lines and not call.rehearse:
                self._commit(draft, call, event.caller)
        finally:
            registry.roll_back()
        return EditReport(draft.lines, listing.absent_tres(cluster, call))

    def _commit(self, draft: AccountingTransaction, call: EditAccounts, caller: Identity) -> None:
        registry, cluster = self.database, self.cluster
        tokens = (*registry.serials.tokens, *filter(None, [call.token[:32]]))[-_TOKENS_KEPT:]
        registry.put(replace(registry.serials, tokens=tokens))
        changes = registry.commit()
        for entry, gone in changes if self.in_use else [(entry, False) for entry in registry.entries()]:
            cluster.effects.save_entry(entry, gone)
        first_use, self.in_use = not self.in_use, True
        what = ", ".join(dict.fromkeys(f"{edit.verb} {edit.entity}" for edit in call.edits))
        cluster.effects.append(LogEvent(f"sacctmgr {what}, by {caller.name}"))
        if not first_use and all(editing.is_own_default(draft, edit) for edit in call.edits):
            self.on_reconfigure()  # it concerns no job, and any user could otherwise keep a long queue under review
            return
        cluster.review_all()
        for target, value in draft.resets:
            if target in self.associations or target in self.qos:
                cluster.usage.reset(target, value)
        if first_use:  # in this very commit, since no later review could tell that the job came before it
            for job in cluster.jobs.values():
                self._renew(job, first_use=True)

    def _renew(self, job: Job, first_use: bool) -> None:
        if not job.finished and (spec := charging.renewed(self, job, first_use)) != job.spec:
            job.spec = spec
            self.cluster.job_changed(job)
