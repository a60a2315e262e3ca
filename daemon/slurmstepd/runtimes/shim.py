"""The shim: a program that runs one step's container on one node, as the job's user.

1. An engine starts the container. Its first process is a shell that prints its pid and then waits.
2. A pause process (pause.py) joins that shell, and settles the user's id and the working directory.
3. The shim answers the supervisor, and waits for SIGTERM.
4. It kills all that it has started, and removes the container's files. SIGTERM leads here from any earlier stage too.

The shim is a subreaper, so an engine's daemons, such as Podman's conmon, stay beneath it. It mounts nothing in its own
namespace, so removing a directory can never reach through a mount.
"""

import contextlib
import os
import pwd
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from batchyard.client.transport.codec import decoder
from batchyard.daemon.slurmstepd import linux, process_tree
from batchyard.daemon.slurmstepd.context import describe_error
from batchyard.daemon.slurmstepd.runtimes import pause
from batchyard.daemon.slurmstepd.runtimes.apptainer import Apptainer
from batchyard.daemon.slurmstepd.runtimes.engine import ContainerEngine, EngineCommands
from batchyard.daemon.slurmstepd.runtimes.oci import OciRuntime
from batchyard.daemon.slurmstepd.runtimes.podman import Podman
from batchyard.daemon.slurmstepd.runtimes.shim_messages import ContainerReady, ShimRequest
from batchyard.daemon.slurmstepd.runtimes.storage import ContainerStorage
from batchyard.sched.model import environment
from batchyard.sched.model.container import APPTAINER, ENGINES, PODMAN
from batchyard.sched.model.environment import Variables

_IMAGE_ENGINES = {APPTAINER: Apptainer, PODMAN: Podman}
_KILL_INTERVAL = 0.01  # seconds


def _engine_environment(request: ShimRequest) -> Variables:
    """The job's variables, which may name a proxy or a file of credentials. Under --export=NONE they lack HOME."""
    variables = environment.unpack(request.environment)
    variables["PATH"] = os.pathsep.join(filter(None, (variables.get("PATH"), os.fsdecode(request.daemon_path))))
    with contextlib.suppress(KeyError):  # the user has no name on this node
        variables.setdefault("HOME", pwd.getpwuid(os.getuid()).pw_dir)
    return variables


def _choose_engine(request: ShimRequest, storage: ContainerStorage, commands: EngineCommands) -> ContainerEngine:
    container = request.container
    if container.bundle and request.oci:
        return OciRuntime(request, request.oci, commands)
    wanted = container.engine or storage.engine_of_named(container.name)
    candidates = [name for name in ENGINES if name == wanted or not wanted]
    for name in candidates:
        if shutil.which(name, path=commands.environment["PATH"]):
            return _IMAGE_ENGINES[name](request, storage, commands)
    raise OSError(f"there is no {' or '.join(candidates)} in the job's PATH or in slurmd's")


def _run_container(request: ShimRequest, engine: ContainerEngine) -> NoReturn:
    started = engine.start()
    script_fd = os.open(request.script, os.O_RDONLY) if request.script else None
    pid = pause.start(started, request.work_dir)
    # Through the pause process's descriptor, the script needs no mount point, which a read-only bundle may lack.
    script = b"" if script_fd is None else f"/proc/{pid}/fd/{script_fd}".encode()
    print(flush=True)
    print(msgspec.json.encode(ContainerReady(pid, environment.pack(started.environment), script)).decode(), flush=True)
    linux.close_standard_streams()
    while True:
        signal.pause()


def _kill_descendants() -> None:
    while process_tree.kill_children():
        time.sleep(_KILL_INTERVAL)
        process_tree.reap_zombies()


def _on_sigterm(_number: int, _frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(1)


def main() -> None:
    signal.signal(signal.SIGTERM, _on_sigterm)
    os.umask(0o022)  # an image's files must not depend on the job that first fetched it
    linux.become_subreaper()
    request: ShimRequest = decoder(ShimRequest)(sys.stdin.buffer.read())
    try:
        if request.snapshot:
            from batchyard.daemon.slurmstepd.runtimes.in_snapshot import enter_snapshot  # few jobs need its imports

            request = enter_snapshot(request, request.snapshot)
        with contextlib.ExitStack() as stack:  # which unwinds from the last of these to the first
            storage = stack.enter_context(ContainerStorage(Path(os.fsdecode(request.directory))))
            stack.callback(_kill_descendants)
            engine = _choose_engine(request, storage, EngineCommands(_engine_environment(request), storage.scratch))
            stack.callback(engine.stop)
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)
            _run_container(request, engine)
    except OSError as error:
        sys.exit(describe_error(error).replace("\n", " "))


if __name__ == "__main__":
    main()
