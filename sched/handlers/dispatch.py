"""The table from each kind of RPC to its handler."""

from collections.abc import Callable
from typing import Any

from batchyard.sched.explain.explainer import explain
from batchyard.sched.handlers import (
    autoscale,
    broadcast,
    job_control,
    job_update,
    nodes,
    partitions,
    priority,
    queries,
    rerun,
    reservations,
    steps,
    submission,
    topology,
    will_run,
)
from batchyard.sched.handlers.accounts.job_records import modify_job_records
from batchyard.sched.handlers.accounts.limit_usage import list_limit_usage
from batchyard.sched.handlers.accounts.rpc import edit_accounts, list_accounts
from batchyard.sched.model import calls, elastic, step_calls
from batchyard.sched.model.accounts import EditAccounts, ListAccounts, ModifyJobRecords
from batchyard.sched.model.broadcast import StartBroadcast
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.fairshare import ListLimitUsage, ListPriorityFactors, ListShares
from batchyard.sched.model.replies import AnyAnswer, Done
from batchyard.sched.model.rerun import RerunJobs
from batchyard.sched.model.reservations import CreateReservation, DeleteReservation, ListReservations, UpdateReservation
from batchyard.sched.model.topology import ListTopologies
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

# A handler returns its answer, or the work that leads to it, or None if it has replied itself or will later.
RPC_HANDLERS: dict[type, Callable[[ClusterState, RpcReceived, Any], AnyAnswer | Work[AnyAnswer] | None]] = {
    calls.Ping: lambda *_: Done(),
    StartBroadcast: broadcast.start_broadcast,
    calls.SubmitJob: submission.submit_job,
    calls.WillRun: will_run.will_run,
    calls.ListExpectedStarts: will_run.list_expected_starts,
    Explain: explain,
    calls.AttachToJob: submission.attach_to_job,
    calls.WaitForJob: submission.wait_for_job,
    calls.CompleteAllocation: submission.complete_allocation,
    calls.LookUpAllocation: submission.look_up_allocation,
    calls.CreateStep: steps.create_step,
    calls.StatSteps: steps.stat_steps,
    step_calls.AttachToStep: steps.attach_to_step,
    step_calls.WaitForSteps: steps.wait_for_steps,
    calls.KillJobs: job_control.kill_jobs,
    calls.ControlJobs: job_control.control_jobs,
    calls.NotifyJobs: job_control.notify_jobs,
    calls.UpdateJobs: job_update.update_jobs,
    RerunJobs: rerun.rerun_jobs,
    calls.UpdateNodes: nodes.update_nodes,
    elastic.CreateNodes: nodes.create_nodes,
    elastic.ClaimFutureNode: nodes.claim_future_node,
    elastic.DeleteNodes: nodes.delete_nodes,
    elastic.UpdateSuspendExclusions: nodes.update_suspend_exclusions,
    elastic.RequestCapacity: autoscale.request_capacity,
    elastic.ShowScaling: autoscale.show_scaling,
    elastic.WindDown: autoscale.wind_down,
    calls.UpdatePartition: partitions.create_or_update_partition,
    calls.DeletePartition: partitions.delete_partition,
    calls.ListLicenses: queries.list_licenses,
    ListTopologies: topology.list_topologies,
    EditAccounts: edit_accounts,
    ListAccounts: list_accounts,
    ModifyJobRecords: modify_job_records,
    ListLimitUsage: list_limit_usage,
    ListShares: priority.list_shares,
    ListPriorityFactors: priority.list_priority_factors,
    CreateReservation: reservations.create_reservation,
    UpdateReservation: reservations.update_reservation,
    DeleteReservation: reservations.delete_reservation,
    ListReservations: reservations.list_reservations,
    calls.ReadConfig: queries.read_config,
}
