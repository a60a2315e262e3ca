"""salloc: gets an allocation, and runs a command on this host for as long as it lasts."""

import contextlib
import os
import pwd
import signal
import subprocess
import termios
import time
from collections.abc import Iterator

from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.cli.submission import AttachedJob, command_context, connect_for_submission, set_verbosity
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit.components import split_options, with_propagated_options
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.job_environment import het_option_variables, submission_variables
from batchyard.client.submit.job_options import HELP_HEADINGS, SALLOC, options_of, record_fields
from batchyard.client.submit.job_spec import build_job_spec, check_operands
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.submit.program_paths import find_command
from batchyard.client.transport.channel import host_id
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import installed_command
from batchyard.conf.values import hostlist
from batchyard.sched.model import calls, environment, memory_fraction
from batchyard.sched.model.environment import Variables
from batchyard.sched.model.het_environment import het_variables
from batchyard.sched.model.job import Exit, JobKind, JobRef, JobState
from batchyard.sched.model.replies import JobUpdate, Refused
from batchyard.sched.model.validation import without_overridden

COMMAND = Command(
    "salloc",
    "Usage: salloc [OPTIONS] [command [args...]]",
    options_of(SALLOC),
    operands="[command [args...]]",
    options_first=True,
    headings=HELP_HEADINGS,
    epilogue="Without a command, it starts your shell. Use srun there to run on the allocated nodes.",
)

_BELL_DELAY = 10  # seconds of waiting, after which the user may be looking elsewhere
# An interactive session ordinarily ends by one of these, so salloc does not count them as failures.
_SESSION_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGQUIT)
# These must not end salloc. The terminal sends Ctrl-C and Ctrl-\ to the command itself; SIGCHLD has to wake the loop.
_WAKING_SIGNALS = (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def main(argv: list[str], console: Console) -> int:
    context = command_context(argv, console)
    command_lines = with_propagated_options(split_options(COMMAND, COMMAND.scan(argv, context), context))
    given, operands = command_lines[-1]
    COMMAND.exit_if_help_requested(given)
    from_environment = COMMAND.from_environment(context.environ, context)
    values = from_environment | given
    set_verbosity(values, given, console)
    if console.verbosity > 0:
        from batchyard.cli.defined_options import show_defined_options

        show_defined_options(COMMAND, split_options, context, console)
    check_operands(operands, context)
    if "x11" in values:
        _check_x11(values, context)

    kind = JobKind.DETACHED if "no-shell" in values else JobKind.ATTACHED
    default_name = "no-shell" if "no-shell" in values else "interactive"
    fields_by_component = [_fields(from_environment, line.values, console) for line in command_lines]
    specs = [build_job_spec(kind, each, context, default_name, command=operands) for each in fields_by_component]
    fields = fields_by_component[0]
    work_dir = os.fsdecode(specs[0].work_dir)
    _check_directory(work_dir)

    client = connect_for_submission(fields, console)
    loop = EventLoop()
    job = AttachedJob(client, loop, console, specs)
    submit_time = time.monotonic()
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        loop.on_signal(number, job.give_up)
    update = job.wait_until_running(fields.get("immediate"))
    console.info(f"Granted job allocation {job.id}")
    for component in update.components:
        console.info(f"Nodes {hostlist.compress(component.nodes)} are ready for job")
    has_waited_long = time.monotonic() - submit_time > _BELL_DELAY
    if (values.get("bell") or has_waited_long) and not values.get("no-bell") and os.isatty(1):
        os.write(1, b"\a")
    if kind is JobKind.DETACHED:
        return 0

    exit = Exit(1)
    try:
        environ = _command_environment(fields, context, client, update) | het_option_variables(fields_by_component)
        if "x11" in values:
            environ["SLURM_JOB_X11"] = values["x11"]
        command = _command(operands, update, environ)
        with _terminal_restored():
            child = _start_command(command, environ, work_dir, context)
            exit = _wait_for_command(child, job, loop, values, console)
    finally:
        if not job.has_ended:
            console.info(f"Relinquishing job allocation {job.id}")
        job.release(exit)
    if exit.signal:
        return 0 if exit.signal in _SESSION_ENDING_SIGNALS else 1
    return exit.code


def _check_directory(work_dir: str) -> None:
    """The command runs on this host, so a wrong --chdir can be refused before any wait."""
    try:
        os.stat(os.path.join(work_dir, "."))
    except OSError as error:
        raise Failure(f"chdir({work_dir}): {error.strerror}") from None


def _check_x11(values: OptionValues, context: SubmitContext) -> None:
    if not context.environ.get("DISPLAY"):
        raise Failure("No DISPLAY variable set, cannot setup x11 forwarding.")
    if "no-shell" in values:
        raise Failure("--x11 needs a command, whose sruns forward the display")


def _fields(from_environment: OptionValues, given: OptionValues, console: Console) -> RecordFields:
    COMMAND.check_support(from_environment | given, console.warn)
    explicit = record_fields(COMMAND, given)
    return without_overridden(record_fields(COMMAND, from_environment), explicit) | explicit


def _command_environment(
    fields: RecordFields, context: SubmitContext, client: RpcClient, update: JobUpdate
) -> Variables:
    environ = environment.without_job_variables(dict(context.environ))
    environ |= submission_variables(fields, context)
    environ |= environment.job_variables(update.job, update.settings.cluster_name)
    environ |= environment.allocation_variables(update.job)
    environ |= het_variables(update.het_components, update.settings.cluster_name)
    environ["BATCHYARD_CONF"] = os.path.abspath(client.conf)
    return _with_local_devices(environ, client, update)


def _with_local_devices(environ: Variables, client: RpcClient, update: JobUpdate) -> Variables:
    """On one of the job's nodes, the command sees the job's devices there and no others."""
    this_host = host_id()
    if this_host not in update.hosts:
        return environ
    try:
        local = client.call(calls.LookUpAllocation(JobRef(update.job.id), this_host), JobUpdate)
    except Refused as refused:
        raise Failure(f"Unable to confirm allocation for job {update.job.id}: {refused.message}") from None
    devices = local.local_devices
    if not devices:
        return environ
    allocation = next(allocation for allocation in local.job.placement if allocation.node == local.local_node)
    gres = environment.held_gres(devices, allocation.resources)
    environ = environment.without_device_variables(environ, update.job) | environment.device_variables(devices, gres)
    if gpus := environment.global_ids(devices, gres):
        environ["SLURM_JOB_GPUS"] = gpus
    fraction = memory_fraction.allocator_fraction(devices, environment.gpu_fractions(devices, gres))
    return memory_fraction.apply(environ, fraction)


def _command(operands: list[str], update: JobUpdate, environ: Variables) -> list[str]:
    """As in Slurm, the command of a job with an OCI bundle runs inside that, as the interactive step."""
    container = update.job.spec.container
    if not (container and container.bundle):
        return operands or _default_command(update, environ)
    terminal = ["--pty"] if os.isatty(0) and os.isatty(1) else []
    return [installed_command("srun"), "--interactive", "--preserve-env", *terminal, "--", *(operands or ["/bin/sh"])]


def _default_command(update: JobUpdate, environ: Variables) -> list[str]:
    """The user's shell, here or in an interactive step. For the step, this sets SHELL in `environ`."""
    shell = _user_shell()
    if "use_interactive_step" not in update.settings.launch_parameters:
        return [shell]
    environ["SHELL"] = shell
    return ["/bin/sh", "-c", f'exec "$0" {update.settings.interactive_step_options}', installed_command("srun")]


def _user_shell() -> str:
    try:
        return os.environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    except KeyError:  # the uid has no passwd entry, as in a container
        return "/bin/sh"


def _start_command(
    command: list[str], environ: Variables, work_dir: str, context: SubmitContext
) -> "subprocess.Popen[bytes]":
    executable = find_command(command[0], work_dir, context)
    try:
        return subprocess.Popen(command, executable=executable, env=environ, cwd=work_dir, close_fds=False)
    except OSError as error:
        where = f"{work_dir}: " if error.filename == work_dir else ""
        raise Failure(f'Unable to exec command "{command[0]}": {where}{error.strerror}') from None


def _wait_for_command(
    child: "subprocess.Popen[bytes]", job: AttachedJob, loop: EventLoop, values: OptionValues, console: Console
) -> Exit:
    """Wait until the command ends or salloc's terminal hangs up, and meanwhile pass signals on."""
    hung_up = False

    def on_hang_up() -> None:
        nonlocal hung_up
        hung_up = True
        child.send_signal(signal.SIGHUP)

    def on_revoke(update: JobUpdate) -> None:
        if update.job.state is JobState.TIMEOUT:
            console.info(f"Job {job.id} has exceeded its time limit and its allocation has been revoked.")
        else:
            console.info(f"Job allocation {job.id} has been revoked.")
        if "kill-command" in values:
            default_signal = signal.SIGHUP if os.isatty(0) else signal.SIGTERM
            child.send_signal(values["kill-command"] or default_signal)

    job.on_revoke = on_revoke
    for number in _WAKING_SIGNALS:
        loop.on_signal(number, lambda: None)
    loop.on_signal(signal.SIGTERM, child.terminate)
    loop.on_signal(signal.SIGHUP, on_hang_up)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a shell keeps the terminal for itself while salloc prints
    loop.run(until=lambda: hung_up or child.poll() is not None)
    if hung_up:
        return Exit(0, signal.SIGHUP)
    if child.returncode < 0:
        return Exit(0, -child.returncode)
    return Exit(child.returncode)


@contextlib.contextmanager
def _terminal_restored() -> Iterator[None]:
    """A shell that is killed leaves the terminal in its own modes, and with its own group in the foreground."""
    modes = None
    with contextlib.suppress(OSError, termios.error):
        if os.tcgetpgrp(0) == os.getpgrp():
            modes = termios.tcgetattr(0)
    yield
    with contextlib.suppress(OSError, termios.error):
        if modes and _may_take_foreground():
            os.tcsetpgrp(0, os.getpgrp())
            termios.tcsetattr(0, termios.TCSANOW, modes)


def _may_take_foreground() -> bool:
    """The foreground group must be salloc's own, or gone. After Ctrl-Z and bg, it is the user's own shell."""
    foreground_group = os.tcgetpgrp(0)
    try:
        os.killpg(foreground_group, 0)
    except ProcessLookupError:
        return True
    return foreground_group == os.getpgrp()
