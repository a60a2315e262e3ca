"""The table from each kind of RPC to its handler."""

from collections.abc import Callable
from typing import Any

from batchyard.sched import layout
from batchyard.sched.autoscale import dynamic, exclusions, updates
from batchyard.sched.handlers import queries
from batchyard.sched.lifecycle import control, step_creation, step_sampling, submission, update
from batchyard.sched.model import calls, elastic
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.replies import AnyAnswer, Done
from batchyard.sched.scheduler import will_run
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

# A handler returns its answer, or the work that leads to it, or None if it has replied itself or will later.
RPC_HANDLERS: dict[type, Callable[[ClusterState, RpcReceived, Any], AnyAnswer | Work[AnyAnswer] | None]] = {
    calls.Ping: lambda *_: Done(),
    calls.SubmitJob: submission.submit,
    calls.WillRun: will_run.estimate,
    calls.ListExpectedStarts: will_run.list_plans,
    calls.AttachToJob: submission.attach,
    calls.WaitForJob: submission.wait,
    calls.CompleteAllocation: submission.release,
    calls.LookUpAllocation: submission.locate,
    calls.CreateStep: step_creation.create_step,
    calls.StatSteps: step_sampling.measure_steps,
    calls.KillJobs: control.kill,
    calls.ControlJobs: control.act,
    calls.NotifyJobs: control.notify,
    calls.UpdateJobs: update.update_jobs,
    calls.UpdateNodes: updates.update_nodes,
    elastic.CreateNodes: dynamic.create,
    elastic.ClaimFutureNode: dynamic.claim,
    elastic.DeleteNodes: dynamic.delete,
    elastic.UpdateExclusions: exclusions.update,
    calls.UpdatePartition: layout.change_partition,
    calls.DeletePartition: layout.delete_partition,
    calls.ListLicenses: queries.list_licenses,
    calls.ReadConfig: queries.read_config,
}
