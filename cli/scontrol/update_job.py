"""`scontrol update` of jobs and steps."""

import math
import os
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from batchyard.cli.common import query
from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol.resize_scripts import write_resize_scripts
from batchyard.cli.scontrol.session import (
    CommandRejected,
    KeyValue,
    ScontrolSession,
    not_updatable,
    parse_job_list,
)
from batchyard.client.errors import Failure
from batchyard.client.submit import parsers
from batchyard.client.values import (
    one_of,
    parse_boolean,
    parse_integer,
    parse_list,
    parse_nodes,
    parse_text,
    parse_users,
)
from batchyard.client.views.job_selection import JobSelection, exact_ref
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.conf.values.gres import parse_gres
from batchyard.sched.model.calls import JobFilter, UpdateJobs
from batchyard.sched.model.filenames import DEV_NULL
from batchyard.sched.model.job import Job, JobRef, JobSpec
from batchyard.sched.model.replies import BAD_JOB
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import ResourceRequest

# New values by field of JobSpec or ResourceRequest. Five other names stand for what is no field:
#   cpus       the new number of CPUs, from which a minimum for each node is worked out for each job
#   end        the new end time, from which a time limit is worked out for each job
#   extend_by  the seconds to add to the time limit
#   reset_age  the job's age is to count from now
#   uids       narrows a choice of jobs by name
Changes = dict[str, Any]
KeyParser = Callable[[str], Changes]

_CLEAR_MEMORY = dict.fromkeys(("mem_per_node", "mem_per_cpu", "mem_per_gpu"))  # The three exclude each other.
_MAX_TIME_LIMIT = 2**31 - 1
_END_TIME_SLACK = 60  # seconds by which an end time may have passed, as `now` has by the time that it is used
_EXCLUSIVE = {"no": "", "node": "NODE", "user": "USER", "topo": "TOPO"}


def _sets(field: str, parse: Callable[[str], Any] = parse_text, also: Changes | None = None) -> KeyParser:
    """The parser of a key that sets one field, and perhaps resets others."""
    return lambda value: {**(also or {}), field: parse(value)}


def _parse_directory(value: str) -> bytes:
    if not value:
        raise ValueError("it is empty")
    return os.fsencode(os.path.abspath(value))


def _amount_per_gpu(value: str) -> str:
    match = re.fullmatch("(?:gres[/:])?gpu[:=](.+)", value)
    if not match:
        raise ValueError("write gres/gpu:AMOUNT")
    return match[1]


def _parse_cpu_count(value: str) -> int:
    """Of `MIN-MAX` only the minimum counts, since no job is given more CPUs than it needs."""
    min_text, dash, max_text = value.partition("-")
    count = parsers.positive(min_text)
    if dash and parsers.positive(max_text) < count:
        raise ValueError("the maximum is below the minimum")
    return count


def _parse_time_limit(value: str) -> Changes:
    """A sign makes it relative."""
    if value.startswith(("+", "-")):
        return _parse_relative_time_limit(value[0], value[1:])
    return {"time_limit": parsers.duration(value)}


def _parse_relative_time_limit(sign: str, value: str) -> Changes:
    seconds = parsers.duration(value)
    return {"extend_by": -seconds if sign == "-" else seconds}


# Where an abbreviation fits several keys, the first counts.
_KEYS: dict[str, KeyParser] = {
    "Account": _sets("account"),
    "AdminComment": _sets("admin_comment"),
    "ArrayTaskThrottle": _sets("array_throttle", parsers.count),
    "Comment": _sets("comment"),
    "Contiguous": _sets("contiguous", parse_boolean),
    "CPUsPerTask": _sets("cpus_per_task", parsers.count),
    "Deadline": _sets("deadline", parsers.point_in_time),
    "Dependency": _sets("dependencies", parse_dependencies),
    "EligibleTime": _sets("begin", parsers.point_in_time),
    "EndTime": _sets("end", parsers.point_in_time),
    "ExcNodeList": _sets("exclude", parse_nodes),
    "Extra": _sets("extra"),
    "Features": _sets("constraint", parsers.constraint),
    "Gres": parsers.gres,
    "JobName": _sets("name"),
    "Licenses": parsers.licenses,
    "MailType": _sets("mail_types", parsers.mail_types),
    "MailUser": _sets("mail_user"),
    "MinCPUsNode": _sets("min_cpus", parsers.count),
    "MinMemoryNode": _sets("mem_per_node", parsers.memory, _CLEAR_MEMORY),
    "MinMemoryCPU": _sets("mem_per_cpu", parsers.memory, _CLEAR_MEMORY),
    "MinTmpDiskNode": _sets("tmp_disk", parsers.memory),
    "Name": _sets("name"),
    "Nice": _sets("nice", lambda value: parse_integer(value or "100")),
    "NodeList": _sets("nodelist", parse_nodes),
    "NumCPUs": _sets("cpus", _parse_cpu_count),
    "NumNodes": parsers.node_count,
    "NumTasks": _sets("ntasks", parsers.count),
    "OverSubscribe": _sets("oversubscribe", parse_boolean),
    "Partition": _sets("partitions", parse_list),
    "Prefer": _sets("prefer", parsers.constraint),
    "Priority": _sets("priority", parsers.count),
    "QOS": _sets("qos"),
    "ReqCores": _sets("cores_per_socket", parsers.count),
    "ReqNodeList": _sets("nodelist", parse_nodes),
    "ReqNodes": parsers.node_count,
    "ReqProcs": _sets("ntasks", parsers.count),
    "ReqSockets": _sets("sockets_per_node", parsers.count),
    "ReqThreads": _sets("threads_per_core", parsers.count),
    "Requeue": _sets("requeue", parse_boolean),
    "ReservationName": _sets("reservation"),
    "StartTime": _sets("begin", parsers.point_in_time),
    "StdErr": _sets("stderr", os.fsencode),
    "StdIn": _sets("stdin", lambda value: os.fsencode(value) or DEV_NULL),
    "StdOut": _sets("stdout", os.fsencode),
    "Switches": parsers.switches,
    "TasksPerNode": _sets("ntasks_per_node", parsers.count),
    "TimeLimit": _parse_time_limit,
    "TimeMin": _sets("time_min", parsers.duration),
    "TresBind": _sets("tres_bind", parsers.tres_bind),
    "UserID": _sets("uids", parse_users),
    "wait-for-switch": _sets("switch_wait", parsers.count),
    "WCKey": _sets("wckey"),
    "WorkDir": _sets("work_dir", _parse_directory),
    "ResetAccrueTime": lambda _: {"reset_age": True},
    "Shared": _sets("oversubscribe", parse_boolean),
    "SiteFactor": _sets("site_factor", parse_integer),
    "Select": _sets("select", lambda value: (parsers.selector(value),) if value.strip() else ()),
    # These are as `scontrol show job` spells them.
    "CpusPerTres": _sets("cpus_per_gpu", lambda value: parsers.positive(_amount_per_gpu(value)), {"cpus_per_task": 0}),
    "Exclusive": _sets("exclusive", lambda value: _EXCLUSIVE[one_of(*_EXCLUSIVE)(value)]),
    "GpuMem": _sets("gpu_memory", parsers.memory),
    "MemPerTres": _sets("mem_per_gpu", lambda value: parsers.memory(_amount_per_gpu(value)), _CLEAR_MEMORY),
    "TresPerJob": _sets("gres_per_job", parse_gres),
    "TresPerNode": parsers.gres,
    "TresPerSocket": _sets("gres_per_socket", parse_gres),
    "TresPerTask": lambda value: {"gres_per_task": (), "licenses_per_task": ()} | parsers.tres_per_task(value),
}
REFUSED_KEYS = {
    "BurstBuffer": query.NO_BURST_BUFFERS,
    "Clusters": query.NO_FEDERATION,
    "ClusterFeatures": query.NO_FEDERATION,
    **dict.fromkeys(("CoreSpec", "ThreadSpec"), "no cores are set aside for the system"),
    **dict.fromkeys(("DelayBoot", "Reboot"), "nodes are not rebooted"),
    "MCSLabel": "there are no MCS labels",
}


def parse_changes(pairs: Iterable[tuple[str, str]]) -> Changes:
    changes: Changes = {}
    for key, value in pairs:
        sign = key[-1] if key.endswith(("+", "-")) else ""  # as in `TimeLimit+=10`
        name = match_abbreviation(key.rstrip("+-"), [*_KEYS, *REFUSED_KEYS])
        if name in REFUSED_KEYS:
            raise unsupported(name, REFUSED_KEYS[name])
        if name is None or (sign and name != "TimeLimit"):
            raise not_updatable(key, value)
        try:
            changes |= _parse_relative_time_limit(sign, value) if sign else _KEYS[name](value)
        except ValueError as error:
            raise Failure(f"Invalid {name} value: {error}") from None
    return changes


def _request_fields(changes: Changes) -> Changes:
    return {name: value for name, value in changes.items() if name in ResourceRequest.__struct_fields__}


def update_jobs_rpc(targets: tuple[JobRef, ...], changes: Changes) -> UpdateJobs:
    request_fields = _request_fields(changes)
    spec_fields = {name: value for name, value in changes.items() if name in JobSpec.__struct_fields__}
    return UpdateJobs(
        targets,
        (*request_fields, *spec_fields),
        JobSpec(request=ResourceRequest(**request_fields), **spec_fields),
        changes.get("extend_by", 0),
        "reset_age" in changes,
    )


def update_jobs_by_id(session: ScontrolSession, ids: str, pairs: list[KeyValue]) -> None:
    changes = parse_changes(pairs)
    changes.pop("uids", None)
    if not changes:
        raise CommandRejected("No changes specified")
    _apply_changes(session, parse_job_list([ids]), changes, ids)


def update_jobs_by_name(session: ScontrolSession, name: str, pairs: list[KeyValue]) -> None:
    changes = parse_changes(pairs)
    changes.pop("name", None)  # The name chooses the jobs, so it cannot change as well.
    uids = changes.pop("uids", ())
    if not changes:
        raise CommandRejected("No changes specified")
    _apply_changes(session, session.jobs_named(parse_text(name), uids), changes, name)


def _apply_changes(session: ScontrolSession, targets: tuple[JobRef, ...], changes: Changes, as_given: str) -> None:
    if "end" in changes or "cpus" in changes:
        jobs = session.list_jobs(JobFilter(jobs=targets)).jobs
        if not jobs:
            raise CommandRejected(f"{BAD_JOB} for job {as_given}")
        jobs = JobSelection(targets).jobs(jobs)
        session.change_jobs(*(update_jobs_rpc((exact_ref(job),), _changes_for(job, changes)) for job in jobs))
    else:
        session.change_jobs(update_jobs_rpc(targets, changes))
    if ("min_nodes" in changes or "nodelist" in changes) and "SLURM_JOB_ID" in os.environ:
        for job in session.list_jobs(JobFilter(jobs=targets)).jobs:
            if job.active:
                write_resize_scripts(job)


def _changes_for(job: Job, changes: Changes) -> Changes:
    """With the fields that `end` and `cpus` come to for this job."""
    own = dict(changes)
    if "end" in changes:
        own["time_limit"] = _time_limit_ending_at(job, changes["end"])
    if "cpus" in changes and "min_cpus" not in changes:
        own["min_cpus"] = _min_cpus_per_node(job, changes)
    return own


def _time_limit_ending_at(job: Job, end_time: float) -> int:
    if not job.start_time:
        raise CommandRejected(f"Job is not running for job {job.id}")
    if end_time < time.time() - _END_TIME_SLACK:
        raise CommandRejected(f"Invalid time specified for job {job.id}")
    seconds = round(end_time - job.start_time - job.suspended_for)
    return min(max(1, seconds), _MAX_TIME_LIMIT)


def _min_cpus_per_node(job: Job, changes: Changes) -> int:
    """What each node must have for the job to get its new number of CPUs; 0 if its tasks need that many anyway."""
    request = replace(job.spec.request, **_request_fields(changes), min_cpus=0)
    minimum = minimum_resources(request)
    return math.ceil(changes["cpus"] / minimum.nodes) if changes["cpus"] > minimum.cpus else 0


def update_steps(session: ScontrolSession, ids: str, pairs: list[KeyValue]) -> None:
    """Only the time limit of a numbered step can change."""
    for key, value in pairs:
        if not match_abbreviation(key.rstrip("+-"), ["TimeLimit"]):
            raise not_updatable(key, value)
    if not pairs:
        raise CommandRejected("No changes specified")
    selection = JobSelection(parse_job_list([ids], allow_steps=True))
    found = selection.with_steps(session.list_jobs(JobFilter(jobs=selection.whole_jobs), steps=True))
    targets = tuple(exact_ref(job, step.id) for job, steps in found for step in steps if step.is_numbered)
    if not targets:
        raise CommandRejected(f"slurm_update error: {BAD_JOB}")
    session.change_jobs(update_jobs_rpc(targets, parse_changes(pairs)))
