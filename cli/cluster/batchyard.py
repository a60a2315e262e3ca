"""The batchyard command: what Slurm has no command for."""

import os

import click
import psutil

from batchyard.cli.cluster import completion as shell_completion
from batchyard.cli.cluster import daemons
from batchyard.cli.cluster.folder import Folder, VirtualNodes
from batchyard.cli.cluster.personal import describe_machine
from batchyard.cli.console import Console, Failure, printable, write_lines
from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError
from batchyard.conf.location import find_conf, personal_folder

_folder_option = click.option(
    "--dir", "path", metavar="DIR", help="The cluster's folder.  [default: your personal cluster's]"
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(None, "-V", "--version", package_name="batchyard", message="batchyard %(version)s")
def batchyard() -> None:
    """Starts, stops and checks clusters. Jobs go through Slurm's commands: sbatch, srun, squeue and the rest."""


@batchyard.command()
@_folder_option
@click.option("--nodes", type=click.IntRange(1, 256), help="Virtual nodes, named node1 and so on.  [default: 1]")
@click.option("--cpus", type=click.IntRange(1, 4096), help="CPUs of each node.  [default: this machine's]")
@click.option("--gpus", type=click.IntRange(0, 256), help="Stand-in GPUs of each node.  [default: 0]")
@click.option(
    "--memory", type=click.IntRange(1, 2**31), metavar="MB", help="Memory of each node.  [default: this machine's]"
)
@click.option("--constrain-devices", is_flag=True, help="Put the GPUs that a step does not hold out of its reach.")
@click.option("--port", type=click.IntRange(1, 65535), help="Link the daemons over this loopback TCP port.")
@click.option("--conf", "extra", metavar="LINE", multiple=True, help="One more line of slurm.conf; repeatable.")
def up(
    path: str | None, constrain_devices: bool, port: int | None, extra: tuple[str, ...], **shape: int | None
) -> None:
    """Start a cluster on this machine, and print the line that points a shell at it.

    With no options it is your personal cluster, on this machine's real hardware. A folder that already holds a
    cluster starts again as it was, unless options describe it anew.
    """
    folder = Folder(path or personal_folder())
    virtual = any(value is not None for value in shape.values())
    with daemons.locked(folder):
        if virtual or constrain_devices or port or extra or not folder.conf.exists():
            _require_stopped(folder)
            if virtual or path:
                cpus, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total >> 20
                nodes = VirtualNodes(
                    shape["nodes"] or 1, shape["cpus"] or cpus, shape["gpus"] or 0, shape["memory"] or memory
                )
                folder.write_virtual(nodes, port or 0, constrain_devices, list(extra))
            else:
                describe_machine(folder, port or 0, constrain_devices, extra)
        line = folder.write_env()
        daemons.start(daemons.read(folder))
    write_lines([line])


def _require_stopped(folder: Folder) -> None:
    try:
        busy = folder.conf.exists() and daemons.running(daemons.read(folder))
    except Failure:  # a broken conf, which is about to be replaced
        return
    if busy:
        raise Failure(
            f"a cluster is running in {folder.path}: stop it first, with `batchyard down --dir {folder.path}`"
        )


@batchyard.command()
@_folder_option
def down(path: str | None) -> None:
    """Stop a cluster. Running jobs are cancelled; pending ones wait for its next start."""
    folder = Folder(path or personal_folder())
    if folder.conf.exists():
        with daemons.locked(folder):
            daemons.stop(daemons.read(folder))
    elif path:
        raise Failure(f"{folder.path} holds no cluster")


@batchyard.command()
@click.argument("conf", required=False)
def check(conf: str | None) -> int:
    """Report every problem of a configuration, and the keys that have no effect here."""
    path = conf or find_conf()
    try:
        loaded = load(os.path.join(path, "slurm.conf") if os.path.isdir(path) else path)
    except ConfError as error:
        write_lines(printable(str(problem)) for problem in error.problems)
        return 1
    config = loaded.config
    summary = f"{config.path} is usable: {len(config.nodes)} nodes, {len(config.partitions)} partitions"
    write_lines(printable(str(line)) for line in (*loaded.warnings, *loaded.inert, summary))
    return 0


@batchyard.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script that completes the options of Slurm's commands."""
    write_lines(shell_completion.script(shell))


def main(argv: list[str], console: Console) -> int:
    try:
        return batchyard.main(argv or ["--help"], "batchyard", standalone_mode=False) or 0
    except click.ClickException as error:
        raise Failure(error.format_message()) from None
    except click.Abort:
        return 130
