"""`scontrol update` of jobs and steps."""

import os
import time
from collections.abc import Callable
from typing import Any

from batchyard.cli.console import Failure
from batchyard.cli.control.session import Pairs, Rejected, Session, abbreviated, job_list, not_updatable, unsupported
from batchyard.cli.query import shared
from batchyard.cli.query.selection import Selection, exact_ref
from batchyard.cli.query.states import LIVE
from batchyard.cli.values import at_least, boolean, integer, nodes, one_of, text, users, words
from batchyard.conf.dependency import parse_dependencies
from batchyard.conf.gres import parse_gres
from batchyard.conf.sizes import parse_memory
from batchyard.conf.times import parse_duration, parse_time
from batchyard.sched.model.calls import JobFilter, UpdateJobs
from batchyard.sched.model.filenames import NULL
from batchyard.sched.model.job import Job, JobRef, JobSpec
from batchyard.sched.model.replies import BAD_JOB, JOB_PENDING
from batchyard.sched.model.resources import Request

Changes = dict[str, Any]  # by field of JobSpec or Request
Setter = Callable[[str], Changes]

_COUNT = at_least(0)
_MAIL_ALL = ("invalid_depend", "begin", "end", "fail", "requeue", "stage_out")
_MAIL_MORE = ("time_limit", "time_limit_90", "time_limit_80", "time_limit_50", "array_tasks")
_NO_MEMORY = dict.fromkeys(("mem_per_node", "mem_per_cpu", "mem_per_gpu"))


def _sets(field: str, parse: Callable[[str], Any] = text, also: Changes | None = None) -> Setter:
    return lambda value: {**(also or {}), field: parse(value)}


def _duration(value: str) -> int:
    return _COUNT(str(parse_duration(value) or 0))


def _moment(value: str) -> float:
    return parse_time(value, time.time())


def _memory(value: str) -> int:
    return _COUNT(str(parse_memory(value)))


def _node_range(value: str) -> Changes:
    least, dash, most = value.partition("-")
    low = at_least(1)(least)
    return {"min_nodes": low, "max_nodes": at_least(low)(most if dash else least), "node_counts": ()}


def _mail_types(value: str) -> tuple[str, ...]:
    kinds = (one_of("all", "none", *_MAIL_ALL, *_MAIL_MORE)(word) for word in words(value))
    return tuple(each.upper() for kind in kinds for each in {"all": _MAIL_ALL, "none": ()}.get(kind, [kind]))


def _folder(value: str) -> bytes:
    return os.fsencode(os.path.abspath(value))


# Where an abbreviation fits several keys, the first counts.
_KEYS: dict[str, Setter] = {
    "Account": _sets("account"),
    "AdminComment": _sets("admin_comment"),
    "ArrayTaskThrottle": _sets("array_throttle", _COUNT),
    "Comment": _sets("comment"),
    "Contiguous": _sets("contiguous", boolean),
    "CPUsPerTask": _sets("cpus_per_task", _COUNT),
    "Deadline": _sets("deadline", _moment),
    "Dependency": _sets("dependencies", parse_dependencies),
    "EligibleTime": _sets("begin", _moment),
    "EndTime": _sets("end", _moment),
    "ExcNodeList": _sets("exclude", nodes),
    "Extra": _sets("extra"),
    "Features": _sets("constraint"),
    "Gres": _sets("gres_per_node", parse_gres, {"gres_text": ""}),
    "JobName": _sets("name"),
    "MailType": _sets("mail_types", _mail_types),
    "MailUser": _sets("mail_user"),
    "MinCPUsNode": _sets("min_cpus", _COUNT),
    "MinMemoryNode": _sets("mem_per_node", _memory, _NO_MEMORY),
    "MinMemoryCPU": _sets("mem_per_cpu", _memory, _NO_MEMORY),
    "MinTmpDiskNode": _sets("tmp_disk", _memory),
    "Name": _sets("name"),
    "Nice": _sets("nice", lambda value: integer(value or "100")),
    "NumNodes": _node_range,
    "NumTasks": _sets("ntasks", _COUNT),
    "OverSubscribe": _sets("oversubscribe", boolean),
    "Partition": _sets("partitions", words),
    "Prefer": _sets("prefer"),
    "Priority": _sets("priority", _COUNT),
    "QOS": _sets("qos"),
    "ReqCores": _sets("cores_per_socket", _COUNT),
    "ReqNodeList": _sets("nodelist", nodes),
    "ReqNodes": _node_range,
    "ReqProcs": _sets("ntasks", _COUNT),
    "ReqSockets": _sets("sockets_per_node", _COUNT),
    "ReqThreads": _sets("threads_per_core", _COUNT),
    "Requeue": _sets("requeue", boolean),
    "StartTime": _sets("begin", _moment),
    "StdErr": _sets("stderr", os.fsencode),
    "StdIn": _sets("stdin", lambda value: os.fsencode(value) or NULL),
    "StdOut": _sets("stdout", os.fsencode),
    "TasksPerNode": _sets("ntasks_per_node", _COUNT),
    "TimeLimit": _sets("time_limit", _duration),
    "TimeMin": _sets("time_min", _duration),
    "UserID": _sets("uids", users),
    "WCKey": _sets("wckey"),
    "WorkDir": _sets("work_dir", _folder),
}
_REFUSED = {
    "BurstBuffer": shared.NO_BURST_BUFFERS,
    "Clusters": shared.NO_FEDERATION,
    "ClusterFeatures": shared.NO_FEDERATION,
    "Licenses": shared.NO_LICENSES,
    "NodeList": "a running job cannot be resized",
    "NumCPUs": "set NumTasks or CPUsPerTask",
    "ReservationName": shared.NO_RESERVATIONS,
    **dict.fromkeys(("CoreSpec", "ThreadSpec"), "no cores are set aside for the system"),
    **dict.fromkeys(("DelayBoot", "Reboot"), "nodes are not rebooted"),
    **dict.fromkeys(("ResetAccrueTime", "SiteFactor"), "priority depends on the order of submission and on Nice"),
    **dict.fromkeys(("Switches", "wait-for-switch"), "jobs are not placed by switch"),
    "MCSLabel": "there are no MCS labels",
}


def parse_changes(pairs: Pairs) -> Changes:
    """Besides fields, `end`, `extend_by` and `uids` may be set."""
    changes: Changes = {}
    for key, value in pairs:
        name = abbreviated(key.rstrip("+-"), [*_KEYS, *_REFUSED])
        if name in _REFUSED:
            raise unsupported(name, _REFUSED[name])
        if name is None or (key[-1] in "+-" and name != "TimeLimit"):
            raise not_updatable(key, value)
        signed = key[-1] + value if key[-1] in "+-" else value
        try:
            if name == "TimeLimit" and signed.startswith(("+", "-")) and (signed != "-1" or signed != value):
                changes["extend_by"] = _duration(signed[1:]) * (-1 if signed[0] == "-" else 1)
            else:
                changes |= _KEYS[name](value)
        except ValueError as error:
            raise Failure(f"Invalid {name} value: {error}") from None
    return changes


def _call(targets: tuple[JobRef, ...], changes: Changes) -> UpdateJobs:
    shape = {name: value for name, value in changes.items() if name in Request.__struct_fields__}
    others = {name: value for name, value in changes.items() if name in JobSpec.__struct_fields__}
    return UpdateJobs(
        targets, (*shape, *others), JobSpec(request=Request(**shape), **others), changes.get("extend_by", 0)
    )


def named_jobs(session: Session, name: str, uids: tuple[int, ...] = ()) -> tuple[JobRef, ...]:
    found = session.listing(JobFilter(names=(name,), uids=uids, states=LIVE)).jobs
    if not found:
        raise Rejected(f'Job name "{name}" not found')
    return tuple(map(exact_ref, found))


def _limit_until(job: Job, end: float) -> int:
    if not job.start_time:
        raise Rejected(f"{JOB_PENDING} for job {job.id}")
    return min(max(1, round(end - job.start_time - job.suspended_for)), 2**31 - 1)


def update_jobs(session: Session, ids: str | None, pairs: Pairs) -> None:
    """Without ids, the name chooses the jobs."""
    changes = parse_changes(pairs)
    uids = changes.pop("uids", ())
    name = changes.pop("name") if ids is None else ""
    if not changes:
        raise Rejected("No changes specified")
    targets = named_jobs(session, name, uids) if ids is None else job_list([ids])
    if "end" not in changes:
        return session.act(_call(targets, changes))
    jobs = session.listing(JobFilter(jobs=targets)).jobs
    if not jobs:
        raise Rejected(f"{BAD_JOB} for job {ids}")
    session.act(
        *(_call((exact_ref(job),), changes | {"time_limit": _limit_until(job, changes["end"])}) for job in jobs)
    )


def update_steps(session: Session, ids: str, pairs: Pairs) -> None:
    if others := [pair for pair in pairs if not abbreviated(pair[0].rstrip("+-"), ["TimeLimit"])]:
        raise not_updatable(*others[0])
    if not pairs:
        raise Rejected("No changes specified")
    selection = Selection(job_list([ids]))
    found = selection.with_steps(session.listing(JobFilter(jobs=selection.whole_jobs), steps=True))
    targets = tuple(exact_ref(job, step.id) for job, steps in found for step in steps if step.id >= 0)
    if not targets:
        raise Rejected(f"{BAD_JOB} for job {ids}")
    session.act(_call(targets, parse_changes(pairs)))
