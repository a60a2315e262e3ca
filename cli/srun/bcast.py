"""srun --bcast: copies the step's executable to its nodes, once the step has them and before its tasks start."""

import os
import shutil

from msgspec.structs import replace

from batchyard.cli import broadcast
from batchyard.cli.srun.step_records import SrunInvocation
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import Program
from batchyard.conf.records import Settings
from batchyard.sched.model.broadcast import executable_path
from batchyard.sched.model.replies import JobUpdate
from batchyard.sched.model.step import Step


def with_destination(program: Program, invocation: SrunInvocation, settings: Settings) -> Program:
    """The Program whose tasks run the copy."""
    if invocation.multi_prog:
        raise Failure("--bcast copies one executable, so it cannot be used with --multi-prog")
    _find_executable(program)  # so that no step is made for nothing
    path = invocation.values["bcast"] or os.path.join(broadcast.default_directory(settings), b"")
    has_libraries = _options(invocation, settings).send_libs
    return replace(program, bcast_path=os.path.join(program.work_dir, path), bcast_has_libraries=has_libraries)


def send_executable(
    program: Program, invocation: SrunInvocation, step: Step, update: JobUpdate, client: RpcClient, loop: EventLoop
) -> None:
    source = _find_executable(program)
    paths = {node: executable_path(program.bcast_path, step.key, node) for node in step.nodes}
    target = broadcast.BroadcastTarget(step.job, paths, update.hosts)
    try:
        broadcast.broadcast(source, target, _options(invocation, update.settings), update.settings, client, loop)
    except Failure as failure:
        raise Failure(*failure.lines, f"Failed to broadcast '{os.fsdecode(source)}'. Step launch aborted.") from None


def _options(invocation: SrunInvocation, settings: Settings) -> broadcast.BroadcastOptions:
    values = invocation.values
    options = broadcast.options_with_defaults(values, values.get("bcast-exclude"), settings)
    return options._replace(force=True, preserve=True)


def _find_executable(program: Program) -> bytes:
    """On srun's own host: in PATH, and then in srun's working directory."""
    name = program.argv[0]
    found = shutil.which(name, path=os.fsdecode(program.search_path)) or shutil.which(os.path.abspath(name))
    if not found:
        raise Failure(f"Can not execute {os.fsdecode(name)}", level="fatal")
    return found
