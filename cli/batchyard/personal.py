"""The cluster that starts by itself when there is no configuration: this machine, for this user alone.

Nobody administers it, so it explains itself: it says when it has started, and what became of the jobs that a logout or
a reboot interrupted.

Its accelerators are detected again at every start, and its conf follows whenever any is new. So a first detection that
failed, or that CUDA_VISIBLE_DEVICES narrowed, does not stick. If some have merely gone, the conf stays, and those are
withdrawn with the reason. A conf whose `Gres` was edited by hand is left alone.
"""

import contextlib
import os
import re
import signal
import subprocess
from collections import Counter
from collections.abc import Sequence
from math import inf
from pathlib import Path

from batchyard.cli.batchyard import daemons, logout, processes
from batchyard.cli.batchyard.cluster_directory import ClusterDirectory, ClusterOptions
from batchyard.cli.batchyard.processes import ClusterProcesses
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit.target_cluster import beside_slurm_failure
from batchyard.conf.location import boot_link, find_real_slurm_conf, installed_command, personal_directory
from batchyard.conf.records import Config
from batchyard.sched.model import calls
from batchyard.sched.model.job import Exit, Job, JobState
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import JobErrors, NodesReply

_DETECTED_GRES_FILE = "detected-gres"  # in the cluster directory: the Gres that detection last gave the conf
_AUTODETECT = "AutoDetect=full"
_COUNT_MEMORY = "SelectTypeParameters=CR_CPU_Memory"
_NO_DEFAULT_MEMORY = "# A job that names no memory holds none, unless you set DefMemPerCPU."
_NODE_LINE = re.compile(
    r"^(?P<machine>NodeName=\S+ CPUs=\d+ Boards=.*?)(?: Gres=(?P<gres>\S+))?(?P<address> NodeAddr=127\.0\.0\.1)$", re.M
)
_NODE_SIZE = re.compile(r"^NodeName=\S+ CPUs=(?P<cpus>[1-9]\d*) .*RealMemory=(?P<memory>\d+) ", re.M)
_NODE_REPORT_TIMEOUT = 5  # seconds for the node to report what became of the interrupted jobs
_LOGOUT_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
_LOGOUT_SECONDS = 2  # a job that was killed this shortly before the controller stopped was killed together with it
_MAX_JOBS_REPORTED = 10

GresCounts = Counter[str]  # by name and type, as in {"gpu:t4": 2, "neuron": 4}


def start_personal_cluster(console: Console) -> None:
    """For a command that has a job to submit, and has found no cluster."""
    real_slurm_conf = find_real_slurm_conf()
    directory = ClusterDirectory(personal_directory())
    # Beside a real Slurm it starts only if it was asked for, which one that is half running was.
    if real_slurm_conf and not ClusterProcesses(directory).daemons():
        raise beside_slurm_failure(real_slurm_conf)
    with daemons.locked(directory):
        daemons.await_exiting(directory)
        update_conf(directory, console)
        config = daemons.read_conf_strictly(directory)
        directory.write_env()
        start_daemons(directory, config, console)


# The conf. The caller holds the directory's lock.


def write_conf(directory: ClusterDirectory, options: ClusterOptions) -> None:
    """Describe this machine as it is now."""
    node_line = _detect_node_line()
    gres = _parse_node_line(node_line).get("Gres", "")
    lines = ["ClusterName=personal"]
    gres_types = _format_gres_types(_parse_gres_counts(gres))
    if gres_types != "gpu":
        lines.append(f"GresTypes={gres_types}")
    lines += [
        _COUNT_MEMORY,
        _NO_DEFAULT_MEMORY,
        *options.extra_lines,
        f"{node_line} NodeAddr=127.0.0.1",
    ]
    directory.path.chmod(0o700)
    directory.write_conf(lines, [_AUTODETECT] if gres else [], options, owner_only=True)
    (directory.path / _DETECTED_GRES_FILE).write_text(gres)


def update_conf(directory: ClusterDirectory, console: Console) -> None:
    """Write the conf, or bring it up to date if nothing of the cluster is running."""
    if not directory.conf.exists():
        write_conf(directory, ClusterOptions())
    elif not daemons.running(daemons.read_conf_strictly(directory)) and not any(directory.path.glob("spool/*/job*")):
        _drop_generated_default_memory(directory)
        _add_new_accelerators(directory, console)


def _drop_generated_default_memory(directory: ClusterDirectory) -> None:
    """The first release wrote a DefMemPerCPU, under which jobs wait for memory. One that the user has set stays."""
    files = directory.read_conf_files()
    conf = os.fsdecode(files[directory.conf])
    size = _NODE_SIZE.search(conf)
    if not size:
        return
    equal_part = int(size["memory"]) // int(size["cpus"])
    conf = conf.replace(f"{_COUNT_MEMORY}\nDefMemPerCPU={equal_part}\n", f"{_COUNT_MEMORY}\n{_NO_DEFAULT_MEMORY}\n", 1)
    directory.replace_conf_files(files | {directory.conf: os.fsencode(conf)})


def _add_new_accelerators(directory: ClusterDirectory, console: Console) -> None:
    conf = os.fsdecode(directory.conf.read_bytes())
    node = _NODE_LINE.search(conf)
    if not node or _gres_was_edited(directory, node["gres"] or ""):
        return
    before = _parse_gres_counts(node["gres"] or "")
    detected = _parse_gres_counts(_parse_node_line(_detect_node_line()).get("Gres", ""))
    after = _merge_gres_counts(before, detected)
    if after == before:
        return

    gres = ",".join(f"{name_and_type}:{count}" for name_and_type, count in after.items())
    new_lines = f"{node['machine']} Gres={gres}{node['address']}"
    if _format_gres_types(after) != _format_gres_types(before):
        new_lines = f"GresTypes={_format_gres_types(after)}\n{new_lines}"
    directory.conf.with_name("gres.conf").write_text(f"{_AUTODETECT}\n")
    temporary = directory.conf.with_suffix(".new")
    temporary.write_bytes(os.fsencode(conf[: node.start()] + new_lines + conf[node.end() :]))
    temporary.replace(directory.conf)
    (directory.path / _DETECTED_GRES_FILE).write_text(gres)
    console.info(f"found other accelerators than last time, so your personal cluster now has {gres}")


def _gres_was_edited(directory: ClusterDirectory, gres: str) -> bool:
    """Whether the user has changed gres.conf, or `gres`, which is the Gres of the node's line."""
    gres_conf = directory.conf.with_name("gres.conf")
    if not gres_conf.exists() or gres_conf.read_bytes().strip() not in (b"", _AUTODETECT.encode()):
        return True
    detected_gres = directory.path / _DETECTED_GRES_FILE
    if detected_gres.exists():
        return gres != detected_gres.read_text()
    # Without that record, go by the times of the two files, which were written together.
    return bool(gres) and abs(directory.conf.stat().st_mtime - gres_conf.stat().st_mtime) > 1


def _detect_node_line() -> str:
    """The user sees slurmd's warnings as they come, since a driver may be slow."""
    done = subprocess.run([installed_command("slurmd"), "-C"], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise Failure("this machine's hardware could not be detected")
    return done.stdout.strip()


def _parse_node_line(node_line: str) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in node_line.split())


def _parse_gres_counts(gres: str) -> GresCounts:
    """From such as `gpu:t4:2,neuron:4`."""
    items = (item.rpartition(":") for item in gres.split(",") if item)
    return Counter({name_and_type: int(count) for name_and_type, _, count in items})


def _merge_gres_counts(before: GresCounts, detected: GresCounts) -> GresCounts:
    """For each name, such as gpu: what was detected, unless that is only a part of what there was before."""

    def only(name: str, counts: GresCounts) -> GresCounts:
        return Counter({key: count for key, count in counts.items() if _gres_name(key) == name})

    merged = GresCounts()
    for name in dict.fromkeys(map(_gres_name, (*before, *detected))):
        old = only(name, before)
        new = only(name, detected)
        merged.update(old if new <= old else new)
    return merged


def _gres_name(name_and_type: str) -> str:
    name, _, _ = name_and_type.partition(":")
    return name


def _format_gres_types(counts: GresCounts) -> str:
    """The value of GresTypes that these need."""
    return ",".join(dict.fromkeys(["gpu", *map(_gres_name, counts)]))


# The daemons. The caller holds the directory's lock.


def start_daemons(directory: ClusterDirectory, config: Config, console: Console) -> None:
    """Start whichever are not running. If there were any, tell the user."""
    missing = daemons.missing(config)
    if not missing:
        daemons.await_registration(config, daemons.static_nodes(config))
        return
    _link_to_this_boot()
    scope = logout.choose_daemon_scope()
    interrupted: list[Job] = []
    try:
        if missing != [CONTROLLER] and _may_have_lost_jobs(directory, config):
            interrupted = _find_interrupted_jobs(config, missing, scope.wrapper)
        daemons.start_missing(config, scope.wrapper)
    except Failure:  # a controller without its node would take the next command's job, and never run it
        daemons.stop(config, missing)
        raise
    if scope.warning:
        console.warn(scope.warning)
    if interrupted:
        _report_interrupted_jobs(interrupted, RpcClient(config.path), console)
    _announce_start(directory, config, console)


def _link_to_this_boot() -> None:
    """So that commands go on finding this directory, which is named after the host, if the host's name changes."""
    link = Path(boot_link())
    if link.is_symlink():
        return
    name = os.path.basename(personal_directory())
    with contextlib.suppress(OSError):  # on a file system without links, the name alone must do
        for earlier in link.parent.glob(".boot-*"):
            if os.readlink(earlier) == name:
                earlier.unlink()
        link.symlink_to(name)


def _may_have_lost_jobs(directory: ClusterDirectory, config: Config) -> bool:
    """While a job is running there is a supervisor."""
    has_run_before = os.path.isdir(config.settings.state_save_location)
    return has_run_before and not ClusterProcesses(directory, daemons.spools(config)).supervisors()


def _find_interrupted_jobs(config: Config, missing: list[str], wrapper: Sequence[str]) -> list[Job]:
    """A logout signals all processes, in no set order. So the controller may still have recorded a job's end."""
    last_sign_of_life = inf
    if CONTROLLER in missing:
        with contextlib.suppress(OSError):
            last_sign_of_life = os.path.getmtime(config.settings.controller_log_file)
        daemons.start(config, [CONTROLLER], wrapper)
    client = RpcClient(config.path)
    failed = client.list_jobs(calls.ListJobs(calls.JobFilter(states=("FAILED",)))).jobs
    killed = [job for job in failed if _was_killed_at(job, last_sign_of_life)]
    return killed + _hold_running_jobs(client)


def _was_killed_at(job: Job, time: float) -> bool:
    was_killed = job.exit.status in (Exit(signal=number).status for number in _LOGOUT_SIGNALS)
    return was_killed and job.end_time > time - _LOGOUT_SECONDS


def _hold_running_jobs(client: RpcClient) -> list[Job]:
    """Hold them before the node reports them lost, or they would run again and overwrite their output."""
    jobs = client.list_jobs(calls.ListJobs(calls.JobFilter(states=("RUNNING", "SUSPENDED")))).jobs
    if jobs:
        client.call(calls.ControlJobs(daemons.job_references(jobs), calls.JobAction.USER_HOLD), JobErrors)
    return jobs


def _report_interrupted_jobs(interrupted: list[Job], client: RpcClient, console: Console) -> None:
    query = calls.ListJobs(calls.JobFilter(jobs=daemons.job_references(interrupted)))
    processes.wait_until(lambda: not any(job.holds_nodes for job in client.list_jobs(query).jobs), _NODE_REPORT_TIMEOUT)
    jobs = [job for job in client.list_jobs(query).jobs if job.state is not JobState.COMPLETED]
    for job in jobs[:_MAX_JOBS_REPORTED]:
        name = str(job.id) if job.task_id is None else f"{job.array_id}_{job.task_id}"
        if job.state is JobState.PENDING:
            outcome = f"it is held with its output intact, and `scontrol release {name}` runs it again from the start"
        else:
            outcome = f"it is {job.shown_state}"
        console.warn(
            f"job {name} was running when your personal cluster was killed, as by a logout or a reboot; {outcome}"
        )
    if len(jobs) > _MAX_JOBS_REPORTED:
        console.warn(f"so were {len(jobs) - _MAX_JOBS_REPORTED} more jobs; see `squeue` and `sacct`")


def _announce_start(directory: ClusterDirectory, config: Config, console: Console) -> None:
    """Say what the cluster has, and which of its devices cannot be used."""
    nodes = [node.conf.hardware for node in RpcClient(config.path).call(calls.ListNodes(), NodesReply).nodes]
    cpus = sum(node.cpus for node in nodes)
    memory = sum(node.memory for node in nodes)
    devices = [device for node in nodes for device in node.devices]
    counts = Counter(device.name for device in devices)
    gpus = counts.pop("gpu", 0)
    size = [f"{cpus} CPUs", f"{memory >> 10} GiB", f"{gpus} GPUs"]
    size += [f"{count} {name}" for name, count in counts.items()]
    console.info(f"started your personal cluster ({', '.join(size)}) in {directory.path}; `batchyard down` stops it")
    if gpus:
        console.info("a job sees only the GPUs that it asks for, as with --gpus=1")
    withdrawn: dict[tuple[str, str], list[str]] = {}  # the indexes, by name and fault
    for device in devices:
        if device.fault:
            withdrawn.setdefault((device.name, device.fault), []).append(str(device.index))
    for (name, fault), indexes in withdrawn.items():
        console.warn(f"{name} {','.join(indexes)} cannot be used for now: {fault}")
