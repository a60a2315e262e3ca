"""The associations and QOS of this cluster, and which of them each job has."""

from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.accounts import (
    NORMAL,
    ROOT,
    AnyEntry,
    Association,
    EditAccounts,
    Edited,
    Level,
    ListAccounts,
    Qos,
)
from batchyard.sched.model.events import Called, Note, Snapshot
from batchyard.sched.model.job import Identity, Job, JobSpec, State
from batchyard.sched.model.replies import Refused
from batchyard.sched.policy.accounts import editing, listing
from batchyard.sched.policy.accounts.draft import BAD_QOS, Draft
from batchyard.sched.policy.accounts.registry import Registry
from batchyard.sched.policy.base import Handlers, Policy
from batchyard.sched.world import World

BAD_ACCOUNT = "Invalid account or account/partition combination specified"
_TOKENS_KEPT = 64


class Directory(Policy):
    """After every change it calls `World.review_all`, and so every policy's `configure`."""

    def __init__(self, world: World, stored: Snapshot) -> None:
        super().__init__(world, stored)
        entries = [entry for entry in stored.entries if isinstance(entry, AnyEntry)]
        self.registry = Registry(entries)
        self.in_use = bool(entries)  # until sacctmgr changes something, nothing is stored and any name goes
        self.qos: dict[str, Qos] = self.registry.qos  # by name; JobSpec.qos may be one
        self.configure()

    def configure(self) -> None:
        registry, self.cluster = self.registry, self.world.settings.cluster_name.lower()
        if self.cluster not in registry.clusters() and (first := registry.associations.get("1")):
            for each in registry.subtrees([first]):  # ClusterName has changed
                registry.put(replace(each, cluster=self.cluster))
        self._root = registry.found(self.cluster)
        for entry, gone in registry.commit():
            if self.in_use:
                self.world.store(entry, gone)
        own = sorted(registry.subtrees([self._root]), key=lambda each: each.id)
        self.associations = {each.id: each for each in own}  # of this cluster; JobSpec.association is one, or 0
        self._inherited: dict[int, Association] = {}

    def handlers(self) -> Handlers:
        return {
            EditAccounts: self._edit,
            ListAccounts: lambda event, call: listing.list_accounts(self.world, self.registry, event.caller, call),
        }

    def level(self, caller: Identity) -> Level:
        if caller.uid in self.world.admins:
            return Level.ADMINISTRATOR
        user = self.registry.users.get(caller.name)
        return user.level if user and user.name != ROOT else Level.NONE

    def coordinates(self, caller: Identity, account: str) -> bool:
        return self.registry.coordinates(caller.name, self.registry.find(self.cluster, account))

    def lineage(self, account: str) -> list[str]:
        """The account, and then those above it."""
        return [each.account for each in self.registry.lineage(self.registry.find(self.cluster, account))] or [account]

    def inherited(self, association: Association) -> Association:
        if association.id not in self._inherited:
            self._inherited[association.id] = self.registry.inherited(association)
        return self._inherited[association.id]

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        if job and _charged_to(spec) == _charged_to(job.spec):
            return replace(spec, association=job.spec.association)
        enforce = self.world.settings.enforce
        association = self._find(owner, spec.account, spec.partitions)
        if not association and "associations" in enforce:
            wanted = f"with the account '{spec.account}'" if spec.account else "by default"
            raise Refused(BAD_ACCOUNT, f"user {owner.name} has no association {wanted} in {','.join(spec.partitions)}")
        if not association and self.in_use:  # or a made-up account would be a way round the user's limits
            association = self._find(owner, "", spec.partitions)
        return replace(
            spec,
            account=association.account if association and (self.in_use or enforce) else spec.account,
            association=association.id if association else 0,
            qos=self._choose_qos(spec, owner, association),
            wckey=self._choose_wckey(spec.wckey, owner),
        )

    def hindrance(self, job: Job, partition: PartitionConf) -> str:
        spec, enforce = job.spec, self.world.settings.enforce
        association = self.associations.get(spec.association)
        if spec.association and not association:
            return "InvalidAccount"
        if "associations" in enforce and not (association and self._find(job.owner, spec.account, [partition.name])):
            return "InvalidAccount"
        if spec.qos and self._qos_problem(spec.qos, association):
            return "InvalidQOS"
        return "" if _takes(partition, spec.qos, job.owner) else "QOSNotAllowed"

    def _find(self, owner: Identity, account: str, partitions: Iterable[str]) -> Association | None:
        """One for a partition comes before the one for any."""
        if not owner.name or not (
            account := account.lower() or self.registry.default_account(owner.name, self.cluster)
        ):
            return None
        found = (self.registry.find(self.cluster, account, owner.name, name.lower()) for name in (*partitions, ""))
        return next(filter(None, found), None)

    def _default_qos(self, association: Association | None) -> str:
        whole = self.inherited(association or self._root)
        if whole.default_qos and (whole.default_qos in whole.qos or "qos" not in self.world.settings.enforce):
            return whole.default_qos
        return whole.qos[0] if len(whole.qos) == 1 else NORMAL

    def _qos_problem(self, name: str, association: Association | None) -> str:
        enforced = "qos" in self.world.settings.enforce
        if name not in self.qos:
            return f"there is no QOS '{name}'" if self.in_use or enforced else ""
        if enforced and association and name not in (allowed := self.inherited(association).qos):
            return f"in the account {association.account}, {association.user} may use {','.join(allowed) or 'no QOS'}"
        if "Relative" in self.qos[name].flags and any(p.qos == name for p in self.world.fleet.partitions.values()):
            return f"the QOS {name} is relative to a partition"
        return ""

    def _choose_qos(self, spec: JobSpec, owner: Identity, association: Association | None) -> str:
        """Of several, the one of highest priority that a partition takes."""
        settings, names = self.world.settings, [spec.qos or self._default_qos(association)]
        if spec.qos and (self.in_use or settings.enforce):
            names = spec.qos.lower().split(",")
        for name in names:
            if problem := self._qos_problem(name, association):
                raise Refused(BAD_QOS, problem)
            if name in self.qos and "RequiresReservation" in self.qos[name].flags and not spec.reservation:
                raise Refused(BAD_QOS, f"the QOS {name} is only for jobs in a reservation")
        names.sort(key=lambda name: -self.qos[name].priority if name in self.qos else 0)
        enough, partitions = all if settings.enforce_part_limits == "ALL" else any, self.world.fleet.partitions
        for name in names:
            if enough(_takes(partitions[each], name, owner) for each in spec.partitions):
                return name
        if settings.enforce_part_limits != "NO":
            raise Refused(BAD_QOS, f"the QOS {names[0]} is not permitted in {','.join(spec.partitions)}")
        return names[0]

    def _choose_wckey(self, wckey: str, owner: Identity) -> str:
        """A star marks one that was not asked for."""
        user = self.registry.users.get(owner.name)
        if not wckey and user and user.default_wckey:
            return f"*{user.default_wckey}"
        if "wckeys" in self.world.settings.enforce and not (user and wckey.lower().removeprefix("*") in user.wckeys):
            keys = ",".join(user.wckeys if user else ()) or "none"
            raise Refused("Invalid wckey specification", f"user {owner.name} has {keys}")
        return wckey

    def _edit(self, event: Called, call: EditAccounts) -> Edited:
        registry, world = self.registry, self.world
        if call.token in registry.serials.tokens:
            return Edited([" Done already"])
        draft = Draft(registry, self.cluster, event.caller.name, self.level(event.caller))
        try:
            for edit in call.edits:
                editing.carry_out(draft, edit)
            for job in map(world.jobs.__getitem__, world.allocations) if draft.deleted else ():
                if job.active and job.spec.association in draft.deleted:
                    raise Refused("Job(s) active, cancel job(s) before remove", f"job {job.id} is running")
            if draft.lines and not call.rehearse:
                self._commit(draft, call, event.caller)
        finally:
            registry.roll_back()
        return Edited(draft.lines, listing.absent_tres(world, call))

    def _commit(self, draft: Draft, call: EditAccounts, caller: Identity) -> None:
        registry, world = self.registry, self.world
        tokens = (*registry.serials.tokens, *filter(None, [call.token[:32]]))[-_TOKENS_KEPT:]
        registry.put(replace(registry.serials, tokens=tokens))
        changes = registry.commit()
        for entry, gone in changes if self.in_use else [(entry, False) for entry in registry.entries()]:
            world.store(entry, gone)
        self.in_use = True
        what = ", ".join(dict.fromkeys(f"{edit.verb} {edit.entity}" for edit in call.edits))
        world.effects.append(Note(f"sacctmgr {what}, by {caller.name}"))
        world.review_all()
        for target, value in draft.resets:
            if target in self.associations or target in self.qos:
                world.ledger.reset(target, value)
        for job in world.jobs.values():
            if job.state is State.PENDING:
                self._rebind(job)

    def _rebind(self, job: Job) -> None:
        """A waiting job takes up an association that was made after it."""
        spec = job.spec
        if association := self._find(job.owner, spec.account, spec.partitions):
            spec = replace(spec, association=association.id, account=association.account)
        if not spec.qos:
            spec = replace(spec, qos=self._default_qos(association))
        if spec != job.spec:
            job.spec = spec
            self.world.touch(job)


def _charged_to(spec: JobSpec) -> tuple[object, ...]:
    return spec.account, spec.qos, spec.wckey, spec.partitions, spec.reservation


def _takes(partition: PartitionConf, qos: str, owner: Identity) -> bool:
    if partition.allow_qos:
        return not owner.uid or qos.lower() in map(str.lower, partition.allow_qos)
    return not partition.deny_qos or qos.lower() not in map(str.lower, partition.deny_qos)
