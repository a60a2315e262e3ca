"""salloc: gets an allocation, and runs a command here for as long as it lasts."""

import os
import pwd
import signal
import subprocess
import sys
from functools import partial

from batchyard.cli.console import Console, Failure
from batchyard.cli.options import Command, Values
from batchyard.cli.submit import inheritance
from batchyard.cli.submit.allocation import Allocation, cluster_for
from batchyard.cli.submit.spec import fields_of, job_spec, refuse_heterogeneous, unrivalled
from batchyard.cli.submit.table import options_of
from batchyard.client.wire.loop import Loop
from batchyard.sched.model import environment
from batchyard.sched.model.job import Exit, Kind, State
from batchyard.sched.model.replies import JobUpdate

COMMAND = Command(
    "salloc",
    "Usage: salloc [OPTIONS] [command [args...]]",
    options_of("salloc"),
    operands="[command [args...]]",
    options_first=True,
    epilogue="Without a command, it starts your shell. Use srun there to run on the allocated nodes.",
)


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    refuse_heterogeneous(operands)
    explicit = fields_of(COMMAND, COMMAND.scan(argv)[0])
    fields = unrivalled(fields_of(COMMAND, COMMAND.from_environment(os.environ)), explicit) | explicit
    detached = "no-shell" in values
    name = operands[0] if operands else "no-shell" if detached else "interactive"
    spec = job_spec(
        Kind.DETACHED if detached else Kind.ATTACHED,
        fields,
        console,
        name,
        argv,
        command=os.fsencode(" ".join(operands))[:4096],
    )
    cluster, loop = cluster_for(fields, console), Loop()
    allocation = Allocation(cluster, loop, console, spec)
    update = allocation.wait(fields.get("immediate"))
    console.info(f"Granted job allocation {allocation.id}")
    if values.get("bell") and not values.get("no-bell") and sys.stdout.isatty():
        os.write(1, b"\a")
    if detached:
        return 0
    environ = environment.outside_any_job(dict(os.environ))
    environ |= inheritance.submission_variables(environ, fields) | {"BATCHYARD_CONF": os.path.abspath(cluster.conf)}
    environ |= environment.job_variables(update.job, update.settings.cluster_name) | environment.allocation_variables(
        update.job
    )
    command = operands or [os.environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell]
    exit = Exit(1)
    try:
        child = subprocess.Popen(command, env=environ, cwd=spec.work_dir, close_fds=False)
        exit = _supervise(child, allocation, loop, values, console)
    except OSError as error:
        raise Failure(
            f'Unable to exec command "{command[0]}": {os.fsdecode(error.filename)}: {error.strerror}'
        ) from None
    finally:
        console.info(f"Relinquishing job allocation {allocation.id}")
        allocation.release(exit)
    return exit.status


def _supervise(
    child: "subprocess.Popen[bytes]", allocation: Allocation, loop: Loop, values: Values, console: Console
) -> Exit:
    def revoked(update: JobUpdate) -> None:
        timed_out = update.job.state is State.TIMEOUT
        console.info(
            f"Job {allocation.id} has exceeded its time limit and its allocation has been revoked."
            if timed_out
            else f"Job allocation {allocation.id} has been revoked."
        )
        if "kill-command" in values:
            child.send_signal(values["kill-command"] or (signal.SIGHUP if sys.stdin.isatty() else signal.SIGTERM))

    allocation.on_revoke = revoked
    # The terminal sends Ctrl-C and Ctrl-\ to the command itself.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT):
        loop.on_signal(number, list)
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        loop.on_signal(number, partial(child.send_signal, number))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a shell keeps the terminal for itself while we print
    loop.run(until=lambda: child.poll() is not None)
    return Exit(max(child.returncode, 0), max(-child.returncode, 0))
