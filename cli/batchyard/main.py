"""The batchyard command: what Slurm has no command for."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import click
import psutil

from batchyard.cli.batchyard import daemons, initial_conf, personal, shutdown
from batchyard.cli.batchyard.cluster_directory import DAEMONS, ClusterDirectory, ClusterOptions, VirtualNodes
from batchyard.cli.batchyard.completion import completion_script
from batchyard.cli.batchyard.processes import ClusterProcesses
from batchyard.cli.batchyard.units import SYSTEM_UNITS, install_unit, unit_text
from batchyard.cli.common.console import Console, write_lines
from batchyard.client.errors import Failure
from batchyard.client.views.escaping import printable
from batchyard.conf.location import SYSTEM_CONF, conf_in, find_conf, named_conf, personal_directory

_cluster_dir_option = click.option(
    "--dir", "path", metavar="DIR", help="The cluster's directory.  [default: your personal cluster's]"
)
_store_dir_option = click.option(
    "--dir", "path", metavar="DIR", help="The cluster's directory.  [default: the cluster that commands use]"
)


# These modules each have a `command`. They are imported on demand, since rich alone takes longer than `up` may.
_LAZY_SUBCOMMANDS = {
    "check": "batchyard.cli.batchyard.check",
    "logs": "batchyard.cli.batchyard.insight.logs",
    "rerun": "batchyard.cli.batchyard.rerun",
    "scale": "batchyard.cli.batchyard.scale",
    "top": "batchyard.cli.batchyard.top.command",
    "usage": "batchyard.cli.batchyard.insight.usage",
    "wait": "batchyard.cli.batchyard.insight.wait",
    "why": "batchyard.cli.batchyard.insight.why",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *_LAZY_SUBCOMMANDS])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _LAZY_SUBCOMMANDS:
            return self.commands.get(cmd_name)
        command: click.Command = import_module(_LAZY_SUBCOMMANDS[cmd_name]).command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(None, "-V", "--version", package_name="batchyard", message="batchyard %(version)s")
def batchyard() -> None:
    """Watch jobs and set clusters up. Jobs go through Slurm's commands: sbatch, srun, squeue and the rest."""


@batchyard.command(short_help="Start a personal or virtual cluster.")
@_cluster_dir_option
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
@click.option("--conf", "extra_lines", metavar="LINE", multiple=True, help="One more line of slurm.conf; repeatable.")
@click.pass_obj
def up(
    console: Console,
    /,
    path: str | None,
    nodes: int | None,
    cpus: int | None,
    gpus: int | None,
    memory: int | None,
    constrain_devices: bool,
    port: int | None,
    extra_lines: tuple[str, ...],
) -> None:
    """Start a cluster on this machine, and print the line that points a shell at it.

    With no options it is your personal cluster, on this machine's real hardware. A directory that already holds a
    cluster starts again as it was. --conf, --port and --constrain-devices change it, and keep its other settings.
    --nodes, --cpus, --gpus and --memory describe it anew; then none of its earlier settings are kept.
    """
    directory = ClusterDirectory(path or personal_directory())
    is_personal = directory.path == Path(personal_directory()).resolve()
    options = ClusterOptions(port or 0, constrain_devices, extra_lines)
    asks_for_virtual_nodes = any(value is not None for value in (nodes, cpus, gpus, memory))
    if os.getuid() == 0:
        os.umask(0o022)  # root's cluster serves every user, whose commands read its conf
    with daemons.locked(directory):
        daemons.await_exiting(directory)
        if asks_for_virtual_nodes or not directory.conf.exists():
            virtual_nodes = _virtual_nodes(nodes, cpus, gpus, memory) if asks_for_virtual_nodes or path else None
            _write_new_conf(directory, virtual_nodes, options, console)
            if asks_for_virtual_nodes and not path:
                console.warn(f"your personal cluster has virtual nodes until you delete {directory.conf}")
        else:
            if options != ClusterOptions():
                _change_conf(directory, options)
            if is_personal:
                personal.update_conf(directory, console)
        env_line = directory.write_env()
        config = daemons.read_conf_strictly(directory)
        if is_personal:
            personal.start_daemons(directory, config, console)
        else:
            daemons.start_missing(config)
    write_lines([env_line])


def _virtual_nodes(count: int | None, cpus: int | None, gpus: int | None, memory: int | None) -> VirtualNodes:
    return VirtualNodes(
        node_count=count or 1,
        cpus=cpus or len(os.sched_getaffinity(0)),
        gpus=gpus or 0,
        memory=memory or psutil.virtual_memory().total >> 20,
    )


def _write_new_conf(
    directory: ClusterDirectory, virtual_nodes: VirtualNodes | None, options: ClusterOptions, console: Console
) -> None:
    """Without virtual nodes, the cluster's one node is this machine."""
    _require_stopped(directory)
    with _undone_unless_valid(directory) as earlier_files:
        if virtual_nodes:
            directory.write_virtual_conf(virtual_nodes, options)
        else:
            personal.write_conf(directory, options)
    for copy in directory.back_up_replaced(earlier_files):
        console.warn(f"these options describe the cluster anew; what it had is in {copy}")


def _change_conf(directory: ClusterDirectory, options: ClusterOptions) -> None:
    files = directory.conf_files_with(options)
    if files != directory.read_conf_files():
        _require_stopped(directory)
        with _undone_unless_valid(directory):
            directory.replace_conf_files(files)


@contextlib.contextmanager
def _undone_unless_valid(directory: ClusterDirectory) -> Iterator[dict[Path, bytes]]:
    """Yields the conf files as they are. A bad line must not stay, since later options would only be added to it."""
    earlier_files = directory.read_conf_files()
    try:
        yield earlier_files
        daemons.read_conf_strictly(directory)
    except BaseException:
        directory.replace_conf_files(earlier_files)
        raise


def _require_stopped(directory: ClusterDirectory) -> None:
    if ClusterProcesses(directory).daemons():
        raise Failure(
            f"a cluster is running in {directory.path}: stop it first, with `batchyard down --dir {directory.path}`"
        )


@batchyard.command()
@_cluster_dir_option
@click.pass_obj
def down(console: Console, path: str | None) -> None:
    """Stop a cluster. Running jobs are cancelled; pending ones wait for its next start."""
    directory = ClusterDirectory(path or personal_directory())
    if not shutdown.stop_cluster(directory) and path:
        raise Failure(f"{directory.path} holds no cluster")
    with contextlib.suppress(FileNotFoundError):  # a relative SLURM_CONF, in a working directory that has been deleted
        in_use = Path(find_conf()).resolve().parent.parent
        if not path and in_use != directory.path and (in_use / "env").exists():
            console.info(f"this stops only your personal cluster; for the one that commands use, add --dir {in_use}")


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
    write_lines(map(printable, initial_conf.write_initial_conf(Path(path).absolute(), name)))
    if closed := initial_conf.directory_closed_to_others():
        console.warn(f"other users cannot enter {closed}, so they cannot run this installation: use one under /opt")


@batchyard.command(short_help="Print or install the daemons' systemd units.")
@click.argument("names", metavar="DAEMON...", nargs=-1, required=True, type=click.Choice(DAEMONS))
@click.option("--install", is_flag=True, help=f"Write them to {SYSTEM_UNITS}.")
@click.option("--dir", "path", metavar="DIR", help="Write them to this directory.")
def units(names: tuple[str, ...], install: bool, path: str | None) -> None:
    """Print the systemd units of slurmctld, slurmd or sackd, for this installation and the conf that commands use."""
    conf = os.path.abspath(named_conf() or SYSTEM_CONF)
    if not (install or path):
        write_lines(f"# {name}.service\n{unit_text(name, conf)}" for name in names)
        return
    written = [f"wrote {install_unit(name, conf, Path(path or SYSTEM_UNITS))}" for name in names]
    write_lines([*map(printable, written), f"next: systemctl daemon-reload; systemctl enable --now {' '.join(names)}"])


@batchyard.command()
@_store_dir_option
@click.argument("file")
def backup(path: str | None, file: str) -> None:
    """Copy the store of jobs and their history to FILE. Run it on the controller's host; the cluster may be busy."""
    _copy_store("backup", path, file)


@batchyard.command()
@_store_dir_option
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
    write_lines(completion_script(shell, batchyard.list_commands(context)))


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
