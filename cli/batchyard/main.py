"""The batchyard command: what Slurm has no command for."""

import contextlib
import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import click
import psutil

from batchyard.cli.batchyard import autostart, daemons, initial_conf, shutdown
from batchyard.cli.batchyard import completion as shell_completion
from batchyard.cli.batchyard import units as systemd
from batchyard.cli.batchyard.cluster_directory import DAEMONS, ClusterDirectory, VirtualNodes
from batchyard.cli.batchyard.personal import announce, describe_machine, prepare_personal
from batchyard.cli.batchyard.processes import ClusterProcesses
from batchyard.cli.common.console import Console, write_lines
from batchyard.client.errors import Failure
from batchyard.client.views.escaping import printable
from batchyard.conf.location import SYSTEM_CONF, conf_in, find_conf, named_conf, personal_directory

_folder_option = click.option(
    "--dir", "path", metavar="DIR", help="The cluster's folder.  [default: your personal cluster's]"
)
_store_option = click.option(
    "--dir", "path", metavar="DIR", help="The cluster's folder.  [default: the cluster that commands use]"
)


# These modules each have a `command`. They are imported on demand, since rich alone takes longer than `up` may.
_ELSEWHERE: dict[str, str] = {
    name: f"batchyard.cli.batchyard.insight.{name}" for name in ("logs", "top", "usage", "wait", "why")
}
_ELSEWHERE["check"] = "batchyard.cli.batchyard.check"
_ELSEWHERE["scale"] = "batchyard.cli.batchyard.scale"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *filter(lambda name: find_spec(_ELSEWHERE[name]), _ELSEWHERE)])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(_ELSEWHERE[cmd_name]).command if cmd_name in _ELSEWHERE else self.commands.get(cmd_name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(None, "-V", "--version", package_name="batchyard", message="batchyard %(version)s")
def batchyard() -> None:
    """Watch jobs and set clusters up. Jobs go through Slurm's commands: sbatch, srun, squeue and the rest."""


@batchyard.command(short_help="Start a personal or virtual cluster.")
@_folder_option
@click.option("--nodes", type=click.IntRange(1, 256), metavar="N", help="Virtual nodes: node1 and so on.  [default: 1]")
@click.option("--cpus", type=click.IntRange(1, 4096), metavar="N", help="CPUs of each node.  [default: this machine's]")
@click.option("--gpus", type=click.IntRange(0, 256), metavar="N", help="Stand-in GPUs of each node.  [default: 0]")
@click.option(
    "--memory", type=click.IntRange(1, 2**31), metavar="MB", help="Memory of each node.  [default: this machine's]"
)
@click.option("--constrain-devices", is_flag=True, help="Put the GPUs that a step does not hold out of its reach.")
@click.option(
    "--port", type=click.IntRange(1, 65535), metavar="N", help="Link the daemons over this loopback TCP port."
)
@click.option("--conf", "extra", metavar="LINE", multiple=True, help="One more line of slurm.conf; repeatable.")
@click.pass_obj
def up(
    console: Console,
    /,
    path: str | None,
    constrain_devices: bool,
    port: int | None,
    extra: tuple[str, ...],
    **shape: int | None,
) -> None:
    """Start a cluster on this machine, and print the line that points a shell at it.

    With no options it is your personal cluster, on this machine's real hardware. A folder that already holds a
    cluster starts again as it was, unless options describe it anew; then none of its earlier options are kept.
    """
    folder = ClusterDirectory(path or personal_directory())
    personal = folder.path == Path(personal_directory()).resolve()
    virtual = any(value is not None for value in shape.values())
    if os.getuid() == 0:
        os.umask(0o022)  # root's cluster serves every user, whose commands read its conf
    with daemons.locked(folder):
        if virtual or constrain_devices or port or extra or not folder.conf.exists():
            _require_stopped(folder)
            earlier = folder.described()
            if virtual or path:
                cpus, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total >> 20
                nodes = VirtualNodes(
                    shape["nodes"] or 1, shape["cpus"] or cpus, shape["gpus"] or 0, shape["memory"] or memory
                )
                folder.write_virtual(nodes, port or 0, constrain_devices, list(extra))
            else:
                describe_machine(folder, port or 0, constrain_devices, extra)
            for kept in folder.keep_replaced(earlier):
                console.warn(f"these options describe the cluster anew; what it had is in {kept}")
            if virtual and not path:
                console.warn(f"your personal cluster has virtual nodes until you delete {folder.conf}")
        elif personal:
            prepare_personal(folder, console)
        line, config = folder.write_env(), daemons.read(folder)
        if not personal:
            daemons.start(config)
        elif autostart.start(config, console):
            announce(folder, config, console)
    write_lines([line])


def _require_stopped(folder: ClusterDirectory) -> None:
    if ClusterProcesses(folder).daemons():
        raise Failure(
            f"a cluster is running in {folder.path}: stop it first, with `batchyard down --dir {folder.path}`"
        )


@batchyard.command()
@_folder_option
@click.pass_obj
def down(console: Console, path: str | None) -> None:
    """Stop a cluster. Running jobs are cancelled; pending ones wait for its next start."""
    folder = ClusterDirectory(path or personal_directory())
    if not shutdown.stop(folder) and path:
        raise Failure(f"{folder.path} holds no cluster")
    with contextlib.suppress(FileNotFoundError):  # a relative SLURM_CONF, in a working folder that has been deleted
        used = Path(find_conf()).resolve().parent.parent
        if not path and used != folder.path and (used / "env").exists():
            console.info(f"this stops only your personal cluster; for the one that commands use, add --dir {used}")


@batchyard.command(short_help="Write the first conf files of a cluster of several machines.")
@click.option("--dir", "path", metavar="DIR", default=os.path.dirname(SYSTEM_CONF), show_default=True)
@click.option("--name", default="cluster", show_default=True, help="The cluster's name.")
@click.pass_obj
def init(console: Console, path: str, name: str) -> None:
    """Write the first conf files and the key of a cluster of several machines, with this one as its head.

    No file is ever overwritten.
    """
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise Failure("a cluster's name has up to 40 lower-case letters, digits, - and _")
    write_lines(map(printable, initial_conf.write_starter(Path(path).absolute(), name)))
    if closed := initial_conf.closed_folder():
        console.warn(f"other users cannot enter {closed}, so they cannot run this installation: use one under /opt")


@batchyard.command(short_help="Print or install the daemons' systemd units.")
@click.argument("names", metavar="DAEMON...", nargs=-1, required=True, type=click.Choice(DAEMONS))
@click.option("--install", is_flag=True, help=f"Write them to {systemd.FOLDER}.")
@click.option("--dir", "path", metavar="DIR", help="Write them to this folder.")
def units(names: tuple[str, ...], install: bool, path: str | None) -> None:
    """Print the systemd units of slurmctld, slurmd or sackd, for this installation and the conf that commands use."""
    conf = os.path.abspath(named_conf() or SYSTEM_CONF)
    if not (install or path):
        write_lines(f"# {name}.service\n{systemd.unit(name, conf)}" for name in names)
        return
    written = [f"wrote {systemd.install(name, conf, Path(path or systemd.FOLDER))}" for name in names]
    write_lines([*map(printable, written), f"next: systemctl daemon-reload; systemctl enable --now {' '.join(names)}"])


@batchyard.command()
@_store_option
@click.argument("file")
def backup(path: str | None, file: str) -> None:
    """Copy the store of jobs and their history to FILE. Run it on the controller's host; the cluster may be busy."""
    _copy_store("backup", path, file)


@batchyard.command()
@_store_option
@click.argument("file")
def restore(path: str | None, file: str) -> None:
    """Put a backup in the store's place, while slurmctld is stopped.

    The old store is kept. Unfinished jobs are held, since they may have run already, and job ids skip ahead.
    """
    _copy_store("restore", path, file)


def _copy_store(verb: str, path: str | None, file: str) -> None:
    settings = daemons.read_conf(conf_in(path) if path else find_conf()).settings
    program = [sys.executable, "-P", "-m", "batchyard.daemon.slurmctld.store.sqlite.backup"]
    arguments = [verb, settings.state_save_location, file, settings.slurm_user]
    done = subprocess.run([*program, *arguments], stderr=subprocess.PIPE)
    if done.returncode:
        raise Failure(os.fsdecode(done.stderr).strip() or f"the {verb} was interrupted")


@batchyard.command(short_help="Try policies on a recorded workload.")
@click.argument("trace")
@click.argument("conf", required=False)
@click.option("--accounts", is_flag=True, help="Take the accounts and QOS of the running cluster that commands use.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def simulate(trace: str, conf: str | None, accounts: bool, as_json: bool) -> None:
    """Replay a workload under the nodes and policies of CONF, and report how it fared.

    TRACE is in the Standard Workload Format, or is the output of `sacct -P`. CONF is by default the one that commands
    use. Nothing is run, and no cluster is changed.
    """
    from batchyard.cli.simulate.command import simulate

    simulate(trace, conf or find_conf(), accounts, as_json)


@batchyard.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script that completes commands and their options."""
    context = click.get_current_context()
    write_lines(shell_completion.script(shell, batchyard.list_commands(context)))


def main(argv: list[str], console: Console) -> int:
    """Not click's own main, which would make a closed pipe look like a job that failed."""
    try:
        with batchyard.make_context("batchyard", argv or ["--help"], obj=console) as context:
            return batchyard.invoke(context) or 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        raise Failure(error.format_message()) from None
    except KeyboardInterrupt:
        console.say_unprefixed("")  # ends the line of ^C
        raise
