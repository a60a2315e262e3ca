"""`batchyard rerun`: reads its arguments as sbatch would, and says what was done. client/rerun.py does it."""

import os

import click

from batchyard.cli.batchyard.personal import start_personal_cluster
from batchyard.cli.common.console import Console, write_lines
from batchyard.client.insight.job_arguments import resolve_jobs
from batchyard.client.options import Option, OptionTable
from batchyard.client.process_context import process_context
from batchyard.client.rerun import rerun
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit.batch import SBATCH_OPTIONS
from batchyard.client.submit.target_cluster import is_personal_cluster_running
from batchyard.conf.location import find_conf, named_conf

_OPTIONS = OptionTable((*SBATCH_OPTIONS.options, Option("failed", is_extension=True)))


class _CommandWithJobOptions(click.Command):
    """Leaves its arguments unread, since click would take sbatch's options apart."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args
        return []


@click.command(
    "rerun",
    cls=_CommandWithJobOptions,
    short_help="Run jobs or their failed tasks again, under the same ids.",
    options_metavar="[JOB...] [--failed] [OPTIONS OF SBATCH]",
    params=[click.Option(["--failed"], is_flag=True, help="Only the jobs and tasks that did not complete.")],
)
@click.pass_context
def command(click_context: click.Context, /, arguments: list[str]) -> None:
    """Run finished jobs again under the same ids, however old they are, and revive the jobs that depended on them.

    JOB is an id, tasks such as 7_[1-3], or a job's name. Without one, it is your last job. Options of sbatch, such as
    --mem=8G or --time=2:00:00, replace those that the job had.
    """
    console: Console = click_context.obj
    context = process_context(["batchyard", "rerun", *arguments], console.warn, os.getpid())
    options, jobs = _OPTIONS.scan(arguments, context)
    if "help" in options:
        write_lines([click_context.get_help()])
        return
    is_quiet = "quiet" in options
    if is_quiet:
        console.verbosity = -1
    failed_only = bool(options.pop("failed", False))
    if named_conf() is None and os.path.exists(find_conf()) and not is_personal_cluster_running(find_conf()):
        start_personal_cluster(console)
    client = RpcClient()
    result = rerun(client, resolve_jobs(client, jobs, os.getuid()), context, failed_only, options)
    if not is_quiet:
        write_lines(result.lines())
