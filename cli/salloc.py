"""salloc: gets an allocation, and runs a command here for as long as it lasts."""

import contextlib
import os
import pwd
import signal
import subprocess
import termios
from collections.abc import Iterator

from batchyard.cli.common.allocation import Allocation, cluster_for
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit import inheritance
from batchyard.client.submit.job_options import options_of
from batchyard.client.submit.job_spec import check_operands, command_line, fields_of, job_spec, unrivalled
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.channel import host_id
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import installed_command
from batchyard.sched.model import calls, environment, memory_fraction
from batchyard.sched.model.environment import device_variables, global_ids, gpu_fractions, held_gres
from batchyard.sched.model.job import Exit, JobKind, JobRef, JobState
from batchyard.sched.model.replies import JobUpdate, Refused

COMMAND = Command(
    "salloc",
    "Usage: salloc [OPTIONS] [command [args...]]",
    options_of("salloc"),
    operands="[command [args...]]",
    options_first=True,
    epilogue="Without a command, it starts your shell. Use srun there to run on the allocated nodes.",
)
_ORDINARY_ENDS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGQUIT)  # of a session, and so no failure


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    check_operands(operands)
    explicit = fields_of(COMMAND, COMMAND.scan(argv)[0])
    fields = unrivalled(fields_of(COMMAND, COMMAND.from_environment(os.environ)), explicit) | explicit
    kind, name = (JobKind.DETACHED, "no-shell") if "no-shell" in values else (JobKind.ATTACHED, "interactive")
    spec = job_spec(kind, fields, console, name, argv, command=command_line(operands))
    cluster, loop = cluster_for(fields, console), EventLoop()
    allocation = Allocation(cluster, loop, console, spec)
    update = allocation.wait(fields.get("immediate"))
    console.info(f"Granted job allocation {allocation.id}")
    if values.get("bell") and not values.get("no-bell") and os.isatty(1):
        os.write(1, b"\a")
    if kind is JobKind.DETACHED:
        return 0
    exit = Exit(1)
    try:
        environ = _with_local_devices(_environment(fields, update, cluster.conf), cluster, update)
        command = operands or [_shell()]
        if not operands and "use_interactive_step" in update.settings.launch_parameters:
            environ["SHELL"] = _shell()
            command = [
                "/bin/sh",
                "-c",
                f'exec "$0" {update.settings.interactive_step_options}',
                installed_command("srun"),
            ]
        with _terminal_restored():
            child = _start(command, environ, spec.work_dir)
            exit = _supervise(child, allocation, loop, values, console)
    finally:
        console.info(f"Relinquishing job allocation {allocation.id}")
        allocation.release(exit)
    return int(exit.signal not in _ORDINARY_ENDS) if exit.signal else exit.code


def _shell() -> str:
    try:
        return os.environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    except KeyError:  # as in a container, the uid has no passwd entry
        return "/bin/sh"


def _with_local_devices(environ: environment.Variables, cluster: RpcClient, update: JobUpdate) -> environment.Variables:
    """On one of the job's nodes, the command sees the job's devices there and no others."""
    here = host_id()
    if here not in update.hosts:
        return environ
    try:
        located = cluster.call(calls.LookUpAllocation(JobRef(update.job.id), here), JobUpdate)
    except Refused as refused:
        raise Failure(f"Unable to confirm allocation for job {update.job.id}: {refused.message}") from None
    node = located.local_devices
    if not node:
        return environ
    share = next(share for share in located.job.placement if share.node == located.local_node)
    parts = held_gres(node, share.resources)
    environ = environment.without_device_variables(environ, update.job) | device_variables(node, parts)
    if gpus := global_ids(node, parts):
        environ["SLURM_JOB_GPUS"] = gpus
    return memory_fraction.apply(environ, memory_fraction.allocator_fraction(node, gpu_fractions(node, parts)))


def _environment(fields: RecordFields, update: JobUpdate, conf: str) -> environment.Variables:
    environ = environment.without_job_variables(dict(os.environ))
    return (
        environ
        | inheritance.submission_variables(environ, fields)
        | environment.job_variables(update.job, update.settings.cluster_name)
        | environment.allocation_variables(update.job)
        | {"BATCHYARD_CONF": os.path.abspath(conf)}
    )


def _start(command: list[str], environ: environment.Variables, folder: bytes) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=environ, cwd=folder, close_fds=False)
    except OSError as error:
        where = f"{os.fsdecode(folder)}: " if error.filename == folder else ""
        raise Failure(f'Unable to exec command "{command[0]}": {where}{error.strerror}') from None


@contextlib.contextmanager
def _terminal_restored() -> Iterator[None]:
    """A shell that is killed leaves the terminal in its own modes, and with its own group in the foreground."""
    modes = None
    with contextlib.suppress(OSError, termios.error):
        modes = termios.tcgetattr(0) if os.tcgetpgrp(0) == os.getpgrp() else None
    yield
    with contextlib.suppress(OSError, termios.error):
        if modes and _foreground_is_free():
            os.tcsetpgrp(0, os.getpgrp())
            termios.tcsetattr(0, termios.TCSANOW, modes)


def _foreground_is_free() -> bool:
    """Not after Ctrl-Z and bg, when the user's own shell has it."""
    try:
        os.killpg(group := os.tcgetpgrp(0), 0)
    except ProcessLookupError:
        return True
    return group == os.getpgrp()


def _supervise(
    child: "subprocess.Popen[bytes]", allocation: Allocation, loop: EventLoop, values: OptionValues, console: Console
) -> Exit:
    hung_up = False

    def hang_up() -> None:
        nonlocal hung_up
        hung_up = True
        child.send_signal(signal.SIGHUP)

    def revoked(update: JobUpdate) -> None:
        timed_out = update.job.state is JobState.TIMEOUT
        console.info(
            f"Job {allocation.id} has exceeded its time limit and its allocation has been revoked."
            if timed_out
            else f"Job allocation {allocation.id} has been revoked."
        )
        if "kill-command" in values:
            child.send_signal(values["kill-command"] or (signal.SIGHUP if os.isatty(0) else signal.SIGTERM))

    allocation.on_revoke = revoked
    # The terminal sends Ctrl-C and Ctrl-\ to the command itself.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        loop.on_signal(number, list)
    loop.on_signal(signal.SIGTERM, child.terminate)
    loop.on_signal(signal.SIGHUP, hang_up)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a shell keeps the terminal for itself while we print
    loop.run(until=lambda: hung_up or child.poll() is not None)
    return Exit(0, signal.SIGHUP) if hung_up else Exit(max(child.returncode, 0), max(-child.returncode, 0))
