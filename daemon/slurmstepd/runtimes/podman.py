"""Runs an image with rootless Podman.

Podman's own way to become rootless does not suit a job. It needs subordinate ids, and it leaves a process that holds
one mount namespace for all the user's later containers, and so one job's view of the GPUs. So each command gets a user
namespace of its own, in which the user is root and there is no other id. All of an image's files belong to that user.

Each step has a store of its own, with the image's cache as a read-only addition. The user's usual store is never used.
"""

import contextlib
import json
import os
import pwd
from pathlib import Path
from typing import Any

from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.runtimes.engine import (
    FIRST_COMMAND,
    EngineCommands,
    StartedContainer,
    has_hybrid_cgroups,
    hide_hybrid_cgroups,
)
from batchyard.daemon.slurmstepd.runtimes.image_engine import ImageEngine, ImageSource, format_mount
from batchyard.daemon.slurmstepd.runtimes.shim_messages import ShimRequest
from batchyard.daemon.slurmstepd.runtimes.storage import ContainerStorage, NamedContainer, remove_tree
from batchyard.sched.model.container import PODMAN, ContainerMount

# Locks in files go with the store. Podman's usual ones are shared with the user's own containers, and would leak.
_CONTAINERS_CONF = """\
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
[network]
network_config_dir = {networks}
"""
_RUN_OPTIONS = (
    "--interactive",
    "--pull=never",
    "--cgroups=no-conmon",
    "--cgroupns=host",
    "--ipc=host",
    "--network=host",
    "--pid=host",
    "--uts=host",
    "--user=0:0",
    "--image-volume=ignore",
    "--log-driver=none",
    "--no-healthcheck",
    "--no-hosts",
    "--privileged",  # within the user's own rights: /proc and /sys are left as the node has them
    "--volume=/dev:/dev",
    "--volume=/etc/hosts:/etc/hosts:ro",
)
_COPY_IMAGE = 'target=$1; shift; files=$("$@") && cp -a --reflink=auto "$files/." "$target"'


class Podman(ImageEngine):
    name = PODMAN

    def __init__(self, request: ShimRequest, storage: ContainerStorage, commands: EngineCommands) -> None:
        super().__init__(request, storage, commands)
        self._image_config: dict[str, Any] = {}
        conf = self._scratch / "containers.conf"
        conf.write_text(_CONTAINERS_CONF.format(networks=json.dumps(str(self._scratch), ensure_ascii=False)))
        commands.environment.pop("DBUS_SESSION_BUS_ADDRESS", None)  # through which it could leave the step's cgroup
        commands.environment |= {
            "CONTAINERS_CONF": str(conf),
            "TMPDIR": str(self._scratch),
            # By these Podman knows that it is rootless, and already in its user namespace.
            "_CONTAINERS_USERNS_CONFIGURED": "done",
            "_CONTAINERS_ROOTLESS_UID": str(os.getuid()),
            "_CONTAINERS_ROOTLESS_GID": str(os.getgid()),
        }

    def start(self) -> StartedContainer:
        started = super().start()
        if self._container.writable:  # Podman gives / the mode 0555, which only root can ignore
            os.chmod(f"/proc/{started.pid}/root", 0o755)
        return started

    def _launch_image(self, source: ImageSource, cache: Path, mounts: list[ContainerMount]) -> None:
        if source.directory:
            self._launch([], ["--rootfs", f"{source.directory}:O"], mounts)
        else:
            image_id = self._pull(source, cache)
            self._launch([f"--storage-opt=overlay.imagestore={cache / 'store'}"], [image_id], mounts)

    def _image_work_dir(self, cache: Path) -> str:
        return self._image_config.get("WorkingDir") or ""

    def _unpack(self, source: ImageSource, cache: Path, rootfs: Path) -> NamedContainer:
        image_id = self._pull(source, cache)
        mount = [*self._podman(cache), "image", "mount", image_id]
        self._commands.run(["/bin/sh", "-c", _COPY_IMAGE, "sh", str(rootfs), *mount])
        variables = dict(entry.split("=", 1) for entry in self._image_config.get("Env") or () if "=" in entry)
        return NamedContainer(self.name, variables, self._image_work_dir(cache))

    def _launch_named(self, rootfs: Path, mounts: list[ContainerMount]) -> None:
        self._launch([], ["--rootfs", str(rootfs)], mounts)

    def _podman(self, directory: Path) -> list[str]:
        """The start of a command that works on the store in `directory`. No other command may be using that store."""
        run_directory = directory / "run"
        remove_tree(run_directory)  # it describes the mounts of a namespace that has gone
        run_directory.mkdir(0o700)
        self._commands.environment["XDG_RUNTIME_DIR"] = str(run_directory)
        self._commands.before_exec = _become_root_of_namespace
        store = directory / "store"
        return [PODMAN, f"--root={store}", "--storage-driver=overlay", "--storage-opt=overlay.ignore_chown_errors=true"]

    def _pull(self, source: ImageSource, cache: Path) -> str:
        """Returns the image's id."""
        if source.file:
            raise OSError(f"Podman cannot run {source.file}: SIF and SquashFS files need Apptainer")
        podman = self._podman(cache)
        *_, image_id = self._commands.run([*podman, "pull", "--quiet", source.reference]).split("\n")
        config = self._commands.run([*podman, "image", "inspect", "--format={{json .Config}}", image_id])
        self._image_config = json.loads(config) or {}
        return image_id

    def _launch(self, store_options: list[str], root: list[str], mounts: list[ContainerMount]) -> None:
        """`root` ends with the image or the root file system."""
        program, *arguments = FIRST_COMMAND
        argv = [*self._podman(self._scratch), *store_options, "run", *_RUN_OPTIONS, f"--entrypoint={program}"]
        argv += [f"--volume={format_mount(mount)}" for mount in mounts]
        if not self._container.writable:
            argv.append("--read-only")
        with contextlib.suppress(KeyError):  # a user without a name gets none inside either
            argv.append(f"--hostuser={pwd.getpwuid(os.getuid()).pw_name}")
        self._commands.launch([*argv, *root, *arguments])


def _become_root_of_namespace() -> None:
    linux.unshare_user(0, 0)
    if has_hybrid_cgroups():
        hide_hybrid_cgroups()
