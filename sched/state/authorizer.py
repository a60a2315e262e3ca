"""Who may do and see what: AdminLevel, coordinators, a job's owner and PrivateData."""

from batchyard.conf.records import Settings
from batchyard.sched.model.accounts import AdminLevel, Association
from batchyard.sched.model.job import Identity, Job
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_JOB, Refused
from batchyard.sched.state.associations import AssocManager


class Authorizer:
    """A method that begins with `require` raises Refused unless the caller has the right."""

    def __init__(self, superusers: frozenset[int], settings: Settings, assoc_mgr: AssocManager) -> None:
        self.superusers = superusers  # the uids of root and SlurmUser, who have the highest AdminLevel
        self.settings = settings  # for PrivateData
        self._assoc_mgr = assoc_mgr  # for AdminLevels and coordinators

    def is_operator(self, caller: Identity) -> bool:
        """Whether the caller's AdminLevel is Operator or higher."""
        return self._assoc_mgr.level(caller) >= AdminLevel.OPERATOR

    def require_operator(self, caller: Identity) -> None:
        self._require_level(caller, AdminLevel.OPERATOR)

    def require_administrator(self, caller: Identity) -> None:
        self._require_level(caller, AdminLevel.ADMINISTRATOR)

    def _require_level(self, caller: Identity, level: AdminLevel) -> None:
        if self._assoc_mgr.level(caller) < level:
            raise Refused(ACCESS_DENIED, f"only root, SlurmUser and {level.name.lower()}s may do that")

    def can_manage(self, caller: Identity, job: Job) -> bool:
        """Whether the caller is an operator, or a coordinator of the job's account."""
        return self.is_operator(caller) or self._assoc_mgr.coordinates(caller, job.spec.account)

    def require_manager(self, caller: Identity, job: Job) -> None:
        """The caller must own the job, or be able to manage it."""
        if caller.uid != job.owner.uid and not self.can_manage(caller, job):
            self.require_owner(caller, job)

    def require_owner(self, caller: Identity, job: Job) -> None:
        """The caller is about to act as the job's user. Superusers may, but no AdminLevel allows it."""
        if caller.uid != job.owner.uid and caller.uid not in self.superusers:
            owner = "another user" if self.hides("jobs", caller) else job.owner.name
            raise Refused(ACCESS_DENIED, f"job {job.id} belongs to {owner}")

    def hides(self, data: str, caller: Identity) -> bool:
        """Whether PrivateData hides this kind of data, such as "jobs" or "nodes", from the caller."""
        return data in self.settings.private_data and not self.is_operator(caller)

    def can_see_usage(self, caller: Identity, association: Association) -> bool:
        """PrivateData=usage leaves the caller their own associations, their accounts', and all that they coordinate."""
        if not self.hides("usage", caller):
            return True
        database = self._assoc_mgr.database
        if database.is_coordinator(caller.name, association):
            return True
        if association.user:
            return association.user == caller.name
        own_associations = database.user_associations(caller.name, association.cluster)
        return any(own.account == association.account for own in own_associations)

    def can_see(self, caller: Identity, job: Job) -> bool:
        return caller.uid == job.owner.uid or not self.hides("jobs", caller) or self.can_manage(caller, job)

    def require_visible(self, caller: Identity, job: Job) -> None:
        """A hidden job is refused just like one that does not exist."""
        if not self.can_see(caller, job):
            raise Refused(BAD_JOB)
