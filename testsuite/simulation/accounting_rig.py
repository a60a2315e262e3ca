"""The rig with accounts: sacctmgr's commands, some users, and jobs that are submitted by their fields."""

from msgspec.structs import replace
from simulation.rig import Rig

from batchyard.cli.sacctmgr.edits import parse_edit
from batchyard.conf.records import Gres
from batchyard.sched.model import calls
from batchyard.sched.model.accounts import EditAccounts, EditEntity, EditReport, EditVerb
from batchyard.sched.model.fairshare import ListShares
from batchyard.sched.model.job import Identity, JobRef, JobSpec
from batchyard.sched.model.replies import JobSubmitted
from batchyard.sched.model.resources import ResourceRequest

ANN, BOB, CAT, DAN = (Identity(2000 + n, 2000, name=name) for n, name in enumerate(("ann", "bob", "cat", "dan")))


def gpu(count, name="gpu"):
    return (Gres(name, "", count),)


class AccountingRig(Rig):
    def __init__(self, *commands, partition=None, **settings):
        super().__init__(**{"node_timeout": 0} | settings)
        if partition:
            self.config = replace(self.config, partitions=(replace(self.config.partitions[0], **partition),))
        self.manage(*commands)
        self.reconfigure()

    def manage(self, *commands):
        """Each command is a line of sacctmgr."""
        for verb, entity, *words in map(str.split, commands):
            (answer,) = self.call(EditAccounts((parse_edit(EditVerb(verb), EditEntity(entity), words),)))
            assert isinstance(answer, EditReport), answer

    def job(self, owner=ANN, **fields):
        """The job, or the reason why it was refused."""
        request_fields = {name: fields.pop(name) for name in ResourceRequest.__struct_fields__ if name in fields}
        (answer,) = self.call(
            calls.SubmitJob(self.token(), JobSpec(request=ResourceRequest(**request_fields), **fields)), owner
        )
        return self.cluster.jobs[answer.job] if isinstance(answer, JobSubmitted) else answer.detail

    def act(self, action, job):
        assert not self.call(calls.ControlJobs((JobRef(job.id),), action))[0].failures

    def reason(self, job):
        (listing,) = self.core.list_jobs(ANN, calls.ListJobs(calls.JobFilter(jobs=(JobRef(job.id),))))
        return next(each.reason for each in listing.jobs if each.id == job.id)

    def shares(self):
        return {each.user or f"[{each.account}]": each for each in self.call(ListShares())[0].associations}

    def use(self, owner, seconds, **fields):
        """Runs a job for so long, to give its owner some usage."""
        job = self.job(owner, **fields)
        self.wait(seconds)
        self.finish(job.id)
