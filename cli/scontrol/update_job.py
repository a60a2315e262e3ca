"""`scontrol update` of jobs and steps."""

import os
import re
from collections.abc import Callable
from typing import Any

from batchyard.cli.common import query
from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol.session import (
    CommandRejected,
    Pairs,
    ScontrolSession,
    job_list,
    not_updatable,
)
from batchyard.client.errors import Failure
from batchyard.client.submit import parsers
from batchyard.client.values import boolean, integer, nodes, one_of, text, users, words
from batchyard.client.views.job_selection import JobSelection, exact_ref
from batchyard.client.views.states import LIVE
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.conf.values.gres import parse_gres
from batchyard.sched.model.calls import JobFilter, UpdateJobs
from batchyard.sched.model.filenames import DEV_NULL
from batchyard.sched.model.job import Job, JobRef, JobSpec
from batchyard.sched.model.replies import BAD_JOB, JOB_PENDING
from batchyard.sched.model.resources import ResourceRequest

Changes = dict[str, Any]  # by field of JobSpec or Request
Setter = Callable[[str], Changes]

_NO_MEMORY = dict.fromkeys(("mem_per_node", "mem_per_cpu", "mem_per_gpu"))
_EXCLUSIVE = {"no": "", "node": "NODE", "user": "USER"}


def _sets(field: str, parse: Callable[[str], Any] = text, also: Changes | None = None) -> Setter:
    return lambda value: {**(also or {}), field: parse(value)}


def _folder(value: str) -> bytes:
    if not value:
        raise ValueError("it is empty")
    return os.fsencode(os.path.abspath(value))


def _for_each_gpu(value: str) -> str:
    if not (match := re.fullmatch("(?:gres[/:])?gpu[:=](.+)", value)):
        raise ValueError("write gres/gpu:AMOUNT")
    return match[1]


# Where an abbreviation fits several keys, the first counts.
_KEYS: dict[str, Setter] = {
    "Account": _sets("account"),
    "AdminComment": _sets("admin_comment"),
    "ArrayTaskThrottle": _sets("array_throttle", parsers.count),
    "Comment": _sets("comment"),
    "Contiguous": _sets("contiguous", boolean),
    "CPUsPerTask": _sets("cpus_per_task", parsers.count),
    "Deadline": _sets("deadline", parsers.point_in_time),
    "Dependency": _sets("dependencies", parse_dependencies),
    "EligibleTime": _sets("begin", parsers.point_in_time),
    "EndTime": _sets("end", parsers.point_in_time),
    "ExcNodeList": _sets("exclude", nodes),
    "Extra": _sets("extra"),
    "Features": _sets("constraint", parsers.constraint),
    "Gres": parsers.gres,
    "JobName": _sets("name"),
    "Licenses": parsers.licenses,
    "MailType": _sets("mail_types", parsers.mail_types),
    "MailUser": _sets("mail_user"),
    "MinCPUsNode": _sets("min_cpus", parsers.count),
    "MinMemoryNode": _sets("mem_per_node", parsers.memory, _NO_MEMORY),
    "MinMemoryCPU": _sets("mem_per_cpu", parsers.memory, _NO_MEMORY),
    "MinTmpDiskNode": _sets("tmp_disk", parsers.memory),
    "Name": _sets("name"),
    "Nice": _sets("nice", lambda value: integer(value or "100")),
    "NumNodes": parsers.node_count,
    "NumTasks": _sets("ntasks", parsers.count),
    "OverSubscribe": _sets("oversubscribe", boolean),
    "Partition": _sets("partitions", words),
    "Prefer": _sets("prefer", parsers.constraint),
    "Priority": _sets("priority", parsers.count),
    "QOS": _sets("qos"),
    "ReqCores": _sets("cores_per_socket", parsers.count),
    "ReqNodeList": _sets("nodelist", nodes),
    "ReqNodes": parsers.node_count,
    "ReqProcs": _sets("ntasks", parsers.count),
    "ReqSockets": _sets("sockets_per_node", parsers.count),
    "ReqThreads": _sets("threads_per_core", parsers.count),
    "Requeue": _sets("requeue", boolean),
    "ReservationName": _sets("reservation"),
    "StartTime": _sets("begin", parsers.point_in_time),
    "StdErr": _sets("stderr", os.fsencode),
    "StdIn": _sets("stdin", lambda value: os.fsencode(value) or DEV_NULL),
    "StdOut": _sets("stdout", os.fsencode),
    "Switches": parsers.switches,
    "TasksPerNode": _sets("ntasks_per_node", parsers.count),
    "TimeLimit": _sets("time_limit", parsers.duration),
    "TimeMin": _sets("time_min", parsers.duration),
    "TresBind": _sets("tres_bind", parsers.tres_bind),
    "UserID": _sets("uids", users),
    "wait-for-switch": _sets("switch_wait", parsers.count),
    "WCKey": _sets("wckey"),
    "WorkDir": _sets("work_dir", _folder),
    "ResetAccrueTime": lambda _: {"reset_age": True},
    "SiteFactor": _sets("site_factor", integer),
    "Select": _sets("select", lambda value: (parsers.selector(value),) if value.strip() else ()),
    # These are as `scontrol show job` spells them.
    "CpusPerTres": _sets("cpus_per_gpu", lambda value: parsers.positive(_for_each_gpu(value)), {"cpus_per_task": 0}),
    "Exclusive": _sets("exclusive", lambda value: _EXCLUSIVE[one_of(*_EXCLUSIVE)(value)]),
    "GpuMem": _sets("gpu_memory", parsers.memory),
    "MemPerTres": _sets("mem_per_gpu", lambda value: parsers.memory(_for_each_gpu(value)), _NO_MEMORY),
    "TresPerJob": _sets("gres_per_job", parse_gres),
    "TresPerSocket": _sets("gres_per_socket", parse_gres),
    "TresPerTask": lambda value: {"gres_per_task": (), "licenses_per_task": ()} | parsers.tres_per_task(value),
}
REFUSED = {
    "BurstBuffer": query.NO_BURST_BUFFERS,
    "Clusters": query.NO_FEDERATION,
    "ClusterFeatures": query.NO_FEDERATION,
    "NodeList": "a running job cannot be resized",
    "NumCPUs": "set NumTasks or CPUsPerTask",
    **dict.fromkeys(("CoreSpec", "ThreadSpec"), "no cores are set aside for the system"),
    **dict.fromkeys(("DelayBoot", "Reboot"), "nodes are not rebooted"),
    "MCSLabel": "there are no MCS labels",
}


def parse_changes(pairs: Pairs) -> Changes:
    """Besides fields, `end`, `extend_by`, `reset_age` and `uids` may be set."""
    changes: Changes = {}
    for key, value in pairs:
        name = match_abbreviation(key.rstrip("+-"), [*_KEYS, *REFUSED])
        if name in REFUSED:
            raise unsupported(name, REFUSED[name])
        if name is None or (key[-1] in "+-" and name != "TimeLimit"):
            raise not_updatable(key, value)
        signed = key[-1] + value if key[-1] in "+-" else value
        try:
            if name == "TimeLimit" and signed.startswith(("+", "-")) and (signed != "-1" or signed != value):
                changes["extend_by"] = parsers.duration(signed[1:]) * (-1 if signed[0] == "-" else 1)
            else:
                changes |= _KEYS[name](value)
        except ValueError as error:
            raise Failure(f"Invalid {name} value: {error}") from None
    return changes


def update_jobs_call(targets: tuple[JobRef, ...], changes: Changes) -> UpdateJobs:
    shape = {name: value for name, value in changes.items() if name in ResourceRequest.__struct_fields__}
    others = {name: value for name, value in changes.items() if name in JobSpec.__struct_fields__}
    return UpdateJobs(
        targets,
        (*shape, *others),
        JobSpec(request=ResourceRequest(**shape), **others),
        changes.get("extend_by", 0),
        "reset_age" in changes,
    )


def named_jobs(session: ScontrolSession, name: str, uids: tuple[int, ...] = ()) -> tuple[JobRef, ...]:
    found = session.listing(JobFilter(names=(name,), uids=uids, states=LIVE)).jobs
    if not found:
        raise CommandRejected(f'Job name "{name}" not found')
    return tuple(map(exact_ref, found))


def _limit_until(job: Job, end: float) -> int:
    if not job.start_time:
        raise CommandRejected(f"{JOB_PENDING} for job {job.id}")
    return min(max(1, round(end - job.start_time - job.suspended_for)), 2**31 - 1)


def update_jobs(session: ScontrolSession, ids: str | None, pairs: Pairs) -> None:
    """Without ids, the name chooses the jobs."""
    changes = parse_changes(pairs)
    uids = changes.pop("uids", ())
    name = changes.pop("name") if ids is None else ""
    if not changes:
        raise CommandRejected("No changes specified")
    targets = named_jobs(session, name, uids) if ids is None else job_list([ids])
    if "end" not in changes:
        return session.act(update_jobs_call(targets, changes))
    jobs = session.listing(JobFilter(jobs=targets)).jobs
    if not jobs:
        raise CommandRejected(f"{BAD_JOB} for job {ids}")
    session.act(
        *(
            update_jobs_call((exact_ref(job),), changes | {"time_limit": _limit_until(job, changes["end"])})
            for job in jobs
        )
    )


def update_steps(session: ScontrolSession, ids: str, pairs: Pairs) -> None:
    if others := [pair for pair in pairs if not match_abbreviation(pair[0].rstrip("+-"), ["TimeLimit"])]:
        raise not_updatable(*others[0])
    if not pairs:
        raise CommandRejected("No changes specified")
    selection = JobSelection(job_list([ids], steps=True))
    found = selection.with_steps(session.listing(JobFilter(jobs=selection.whole_jobs), steps=True))
    targets = tuple(exact_ref(job, step.id) for job, steps in found for step in steps if step.id >= 0)
    if not targets:
        raise CommandRejected(f"{BAD_JOB} for job {ids}")
    session.act(update_jobs_call(targets, parse_changes(pairs)))
