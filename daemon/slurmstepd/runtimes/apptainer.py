"""Runs an image with Apptainer, in a user namespace even where Apptainer is setuid."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from batchyard.daemon.slurmstepd.runtimes.engine import FIRST_COMMAND
from batchyard.daemon.slurmstepd.runtimes.image_engine import ImageEngine, ImageSource, enroot_environment, format_mount
from batchyard.daemon.slurmstepd.runtimes.storage import NamedContainer
from batchyard.sched.model.container import APPTAINER, ContainerMount

_COMMAND = (APPTAINER, "--silent", "--nocolor")
_OCI_LAYOUT = "cache/blob"  # beneath APPTAINER_CACHEDIR


class Apptainer(ImageEngine):
    name = APPTAINER

    def _launch_image(self, source: ImageSource, cache: Path, mounts: list[ContainerMount]) -> None:
        self._use_cache(cache)
        options = []
        if not source.directory and not os.access("/dev/fuse", os.R_OK | os.W_OK):  # an image file cannot be mounted
            options.append("--unsquash")
        if self._container.writable:
            overlay = self._scratch / "overlay"
            overlay.mkdir()
            options += ["--overlay", str(overlay)]
        self._launch(options, source.reference or source.directory or source.file, mounts)

    def _image_work_dir(self, cache: Path) -> str:
        """Apptainer drops it when it converts an image, but its cache has the original, as the last in its index."""
        layout = cache / _OCI_LAYOUT

        def read_blob(descriptor: dict[str, Any]) -> Any:
            return json.loads(Path(layout, "blobs", *descriptor["digest"].split(":")).read_bytes())

        with contextlib.suppress(FileNotFoundError, LookupError):
            index = json.loads((layout / "index.json").read_bytes())
            manifest = read_blob(index["manifests"][-1])
            return str(read_blob(manifest["config"])["config"]["WorkingDir"])
        return ""

    def _unpack(self, source: ImageSource, cache: Path, rootfs: Path) -> NamedContainer:
        self._use_cache(cache)
        self._commands.run([*_COMMAND, "build", "--sandbox", str(rootfs), source.reference or source.file])
        return NamedContainer(self.name, enroot_environment(source, rootfs), self._image_work_dir(cache))

    def _launch_named(self, rootfs: Path, mounts: list[ContainerMount]) -> None:
        self._use_cache(self._scratch)
        for mount in mounts:
            _make_mount_point(rootfs, mount)
        self._launch(["--writable"] if self._container.writable else [], str(rootfs), mounts)

    def _use_cache(self, cache: Path) -> None:
        self._commands.environment |= {"APPTAINER_CACHEDIR": str(cache), "APPTAINER_TMPDIR": str(self._scratch)}

    def _launch(self, options: list[str], image: str, mounts: list[ContainerMount]) -> None:
        argv = [*_COMMAND, "exec", "--userns", "--cleanenv", "--no-eval", "--no-mount=home,cwd,tmp", "--pwd=/"]
        argv += [f"--bind={format_mount(mount)}" for mount in mounts]
        self._commands.launch([*argv, *options, image, *FIRST_COMMAND])


def _make_mount_point(rootfs: Path, mount: ContainerMount) -> None:
    """Apptainer makes none in a writable directory."""
    target = rootfs / os.fsdecode(mount.target).lstrip("/")
    if not target.resolve().is_relative_to(rootfs) or os.path.lexists(target):  # an absolute link leads to the node
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.path.isdir(mount.source):
        target.mkdir(exist_ok=True)
    else:
        target.touch()
