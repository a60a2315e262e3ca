"""Slurm's number and name for each of our calls that is like one of its messages, as sdiag lists them."""

from typing import get_args

from batchyard.sched.model import calls, fairshare, reservations, statistics
from batchyard.sched.model.job import JobKind

Name = tuple[int, str]

_FIRST_OWN = 60000  # far from Slurm's numbers
_ALLOCATE = 4001, "RESOURCE_ALLOCATION"
_UPDATE_JOB, _SUSPEND, _REQUEUE = (3001, "UPDATE_JOB"), (5014, "SUSPEND"), (5023, "JOB_REQUEUE")
_REQUESTS: dict[object, Name] = {
    calls.Reconfigure: (1003, "RECONFIGURE"),
    calls.Ping: (1008, "PING"),
    calls.ListLicenses: (1021, "LICENSE_INFO"),
    calls.ReadConfig: (2001, "BUILD_INFO"),
    calls.ListJobs: (2003, "JOB_INFO"),
    calls.ListNodes: (2007, "NODE_INFO"),
    fairshare.ListShares: (2022, "SHARE_INFO"),
    reservations.ListReservations: (2024, "RESERVATION_INFO"),
    statistics.ReadStatistics: (2035, "STATS_INFO"),
    statistics.ResetStatistics: (2035, "STATS_INFO"),
    calls.ReadPayload: (2051, "BATCH_SCRIPT"),
    calls.UpdateJobs: _UPDATE_JOB,
    calls.UpdateNodes: (3002, "UPDATE_NODE"),
    calls.DeletePartition: (3004, "DELETE_PARTITION"),
    calls.UpdatePartition: (3005, "UPDATE_PARTITION"),
    reservations.CreateReservation: (3006, "CREATE_RESERVATION"),
    reservations.DeleteReservation: (3008, "DELETE_RESERVATION"),
    reservations.UpdateReservation: (3009, "UPDATE_RESERVATION"),
    calls.WillRun: (4012, "JOB_WILL_RUN"),
    calls.NotifyJobs: (4022, "JOB_NOTIFY"),
    calls.LookUpAllocation: (4027, "HET_JOB_ALLOC_INFO"),
    calls.CreateStep: (5001, "JOB_STEP_CREATE"),
    calls.CompleteAllocation: (5017, "COMPLETE_JOB_ALLOCATION"),
    calls.KillJobs: (5032, "KILL_JOB"),
    JobKind.ATTACHED: _ALLOCATE,
    JobKind.DETACHED: _ALLOCATE,
    JobKind.BATCH: (4003, "SUBMIT_BATCH_JOB"),
    calls.JobAction.HOLD: _UPDATE_JOB,
    calls.JobAction.USER_HOLD: _UPDATE_JOB,
    calls.JobAction.RELEASE: _UPDATE_JOB,
    calls.JobAction.SUSPEND: _SUSPEND,
    calls.JobAction.RESUME: _SUSPEND,
    calls.JobAction.REQUEUE: _REQUEUE,
    calls.JobAction.REQUEUE_HOLD: _REQUEUE,
    calls.JobAction.TOP: (5038, "TOP_JOB"),
}
_NAMES = {
    kind: (number, f"BATCHYARD{''.join('_' * c.isupper() + c.upper() for c in kind.__struct_config__.tag)}")
    for number, kind in enumerate(get_args(calls.AnyCall), _FIRST_OWN)
} | {kind: (number, f"REQUEST_{name}") for kind, (number, name) in _REQUESTS.items()}


def name_of(call: object) -> Name:
    variant = (
        call.spec.kind
        if isinstance(call, calls.SubmitJob)
        else call.action
        if isinstance(call, calls.ControlJobs)
        else None
    )
    return _NAMES.get(variant) or _NAMES[type(call)]
