"""Counts the RPCs by type and by user, for sdiag.

An RPC that is like one of Slurm's messages goes by that message's number and name.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, get_args

from batchyard.sched.model import calls, fairshare, reservations, statistics
from batchyard.sched.model.job import Identity, JobKind
from batchyard.sched.model.statistics import RpcTotals

_FIRST_OWN_NUMBER = 60000  # for the RPCs that Slurm does not have; it is far from Slurm's numbers
_ALLOCATE = (4001, "RESOURCE_ALLOCATION")
_UPDATE_JOB = (3001, "UPDATE_JOB")
_SUSPEND = (5014, "SUSPEND")
_REQUEUE = (5023, "JOB_REQUEUE")
# By the class of an RPC; or for SubmitJob by the kind of job, and for ControlJobs by the action.
_SLURM_REQUESTS: dict[object, tuple[int, str]] = {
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


class RpcType(NamedTuple):
    number: int
    name: str


def _make_rpc_types() -> dict[object, RpcType]:
    types: dict[object, RpcType] = {}
    for number, rpc_class in enumerate(get_args(calls.AnyCall), _FIRST_OWN_NUMBER):
        words = re.sub("(?=[A-Z])", "_", rpc_class.__struct_config__.tag).upper()
        types[rpc_class] = RpcType(number, f"BATCHYARD{words}")
    for key, (number, name) in _SLURM_REQUESTS.items():
        types[key] = RpcType(number, f"REQUEST_{name}")
    return types


_RPC_TYPES = _make_rpc_types()


def rpc_type_of(rpc: object) -> RpcType:
    if isinstance(rpc, calls.SubmitJob) and rpc.spec.kind in _RPC_TYPES:
        return _RPC_TYPES[rpc.spec.kind]
    if isinstance(rpc, calls.ControlJobs) and rpc.action in _RPC_TYPES:
        return _RPC_TYPES[rpc.action]
    return _RPC_TYPES[type(rpc)]


@dataclass(slots=True)
class _RpcCounter:
    count: int = 0
    seconds: float = 0


class RpcStatistics:
    def __init__(self) -> None:
        self._by_type: dict[tuple[int, str], _RpcCounter] = defaultdict(_RpcCounter)  # by RpcType
        self._by_user: dict[tuple[int, str], _RpcCounter] = defaultdict(_RpcCounter)  # by uid and name

    def record(self, caller: Identity, rpc: object, seconds: float) -> None:
        """`seconds` is the time of its dispatch, without any later wait or streaming."""
        if isinstance(rpc, calls.Ping) and rpc.from_rate_limit:
            return
        for counter in (self._by_type[rpc_type_of(rpc)], self._by_user[caller.uid, caller.name]):
            counter.count += 1
            counter.seconds += seconds

    def reset(self) -> None:
        self._by_type.clear()
        self._by_user.clear()

    def by_type(self) -> list[RpcTotals]:
        return _as_rows(self._by_type)

    def by_user(self) -> list[RpcTotals]:
        return _as_rows(self._by_user)


def _as_rows(counters: dict[tuple[int, str], _RpcCounter]) -> list[RpcTotals]:
    return [
        RpcTotals(number, name, counter.count, round(counter.seconds * 1e6))
        for (number, name), counter in counters.items()
    ]
