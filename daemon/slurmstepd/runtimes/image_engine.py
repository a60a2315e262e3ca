"""Starts a container from an image, by the rules that hold for both Apptainer and Podman.

An unnamed container is its image under an overlay, which is thrown away with the step. A named container is a copy of
the image's files, which later steps change in place. An engine asks the registry for an image's digest at every step,
so that a tag that has moved is followed, and fetches only what its cache lacks.
"""

import abc
import contextlib
import os
import tarfile
from pathlib import Path
from typing import ClassVar, NamedTuple

from batchyard.daemon.slurmstepd.runtimes import nvidia_driver
from batchyard.daemon.slurmstepd.runtimes.engine import (
    ContainerEngine,
    EngineCommands,
    StartedContainer,
    environment_of,
)
from batchyard.daemon.slurmstepd.runtimes.shim_messages import ShimRequest
from batchyard.daemon.slurmstepd.runtimes.storage import ROOTFS, ContainerStorage, NamedContainer
from batchyard.sched.model import environment
from batchyard.sched.model.container import REGISTRY_SCHEME, ContainerMount
from batchyard.sched.model.environment import Variables

_SQUASHFS_MAGIC = b"hsqs"
_SIF_MAGIC = b"SIF_MAGIC"
_MAGIC_LENGTH = 64  # bytes at a file's start, within which both are
_SHARED_DIRECTORIES = (b"/tmp",)


class ImageSource(NamedTuple):
    """Exactly one of the first three is set."""

    reference: str = ""  # of an OCI image, with the transport by which both engines know it
    directory: str = ""  # a root file system
    file: str = ""  # a SIF or SquashFS file
    is_squashfs: bool = False


class ImageEngine(ContainerEngine, abc.ABC):
    name: ClassVar[str]

    def __init__(self, request: ShimRequest, storage: ContainerStorage, commands: EngineCommands) -> None:
        self._request = request
        self._container = request.container
        self._storage = storage
        self._commands = commands
        self._scratch = storage.scratch

    @abc.abstractmethod
    def _launch_image(self, source: ImageSource, cache: Path, mounts: list[ContainerMount]) -> None:
        """Fetch the image into `cache`, and launch FIRST_COMMAND in an unnamed container."""

    @abc.abstractmethod
    def _image_work_dir(self, cache: Path) -> str:
        """The WORKDIR of the image that has just been launched, if it has one."""

    @abc.abstractmethod
    def _unpack(self, source: ImageSource, cache: Path, rootfs: Path) -> NamedContainer:
        """Fetch an image that is no directory, and copy its files to the new directory `rootfs`."""

    @abc.abstractmethod
    def _launch_named(self, rootfs: Path, mounts: list[ContainerMount]) -> None:
        """Launch FIRST_COMMAND in a named container."""

    def start(self) -> StartedContainer:
        container = self._container
        search_path = self._commands.environment["PATH"]
        driver = nvidia_driver.driver_mounts(search_path) if self._request.has_gpus else []
        mounts = self._mounts(driver)
        if container.name:
            named = self._find_or_create_named(container.name)
            self._launch_named(self._storage.named_directory(container.name) / ROOTFS, mounts)
            pid = self._commands.wait_for_first_process()
            image_work_dir = named.work_dir
            variables = environment_of(pid) | named.environment
        else:
            source = self._owned_by_user(_identify(container.image))
            with self._image_cache(source) as cache:
                self._launch_image(source, cache, mounts)
                pid = self._commands.wait_for_first_process()
                image_work_dir = self._image_work_dir(cache) if source.reference else ""
            variables = environment_of(pid) | enroot_environment(source, Path(f"/proc/{pid}/root"))

        of_job = environment.unpack(self._request.environment)
        variables |= {name: of_job[name] for name in container.job_variables if name in of_job}
        if image_work_dir == "/":  # which engines also report for an image that has none
            image_work_dir = ""
        return StartedContainer(
            pid,
            nvidia_driver.with_driver_paths(variables) if driver else variables,
            work_dir=container.work_dir or os.fsencode(image_work_dir),
            uid=0 if container.remap_root else os.getuid(),
            gid=0 if container.remap_root else os.getgid(),
        )

    def stop(self) -> None:
        """All that these engines make for a step is in its scratch directory."""

    def _owned_by_user(self, source: ImageSource) -> ImageSource:
        """A copy stands in for someone else's directory, since the user's overlay cannot change another's files."""
        if not source.directory:
            return source
        status = os.stat(source.directory)
        if (status.st_uid, status.st_gid) == (os.getuid(), os.getgid()):
            return source
        self._copy_directory(source.directory, self._scratch / ROOTFS)
        return ImageSource(directory=str(self._scratch / ROOTFS))

    def _copy_directory(self, source: str, target: Path) -> None:
        self._commands.run(["cp", "-a", "--reflink=auto", f"{source}/.", str(target)])

    def _image_cache(self, source: ImageSource) -> contextlib.AbstractContextManager[Path]:
        if source.reference:
            return self._storage.image_cache(self.name, source.reference)
        return contextlib.nullcontext(self._scratch)  # there is nothing to fetch, so steps need not take turns

    def _find_or_create_named(self, name: str) -> NamedContainer:
        with self._storage.lock_name(name):
            if named := self._storage.read_named(name):
                if named.engine != self.name:
                    raise OSError(f"the container {name} was made by {named.engine}")
                return named
            if not self._container.image:
                raise OSError(f"there is no container named {name}; --container-image would make it")
            source = _identify(self._container.image)
            directory = self._scratch / "named"
            directory.mkdir()
            if source.directory:
                self._copy_directory(source.directory, directory / ROOTFS)
                named = NamedContainer(self.name)
            else:
                with self._image_cache(source) as cache:
                    named = self._unpack(source, cache, directory / ROOTFS)
            self._storage.keep_named(name, directory, named)
            return named

    def _mounts(self, driver: list[ContainerMount]) -> list[ContainerMount]:
        """Parents come before their children. The user's mount replaces any other that has its target."""
        shared = list(_SHARED_DIRECTORIES)
        if self._container.mount_home:
            shared += self._home_directories()
        for mount in self._container.mounts:
            if not os.path.exists(mount.source):
                raise OSError(f"{os.fsdecode(mount.source)}, which --container-mounts names, does not exist")
        mounts = [*(ContainerMount(path, path) for path in shared), *driver, *self._container.mounts]
        by_target = {mount.target: mount for mount in mounts}
        return [by_target[target] for target in sorted(by_target)]

    def _home_directories(self) -> list[bytes]:
        """The user's one home, or none if there is none on this node."""
        home = self._commands.environment.get("HOME", "")
        is_usable = home.startswith("/") and home.strip("/") and os.path.isdir(home)
        return [os.fsencode(os.path.normpath(home))] if is_usable else []


def format_mount(mount: ContainerMount) -> str:
    """As both engines take it."""
    return f"{os.fsdecode(mount.source)}:{os.fsdecode(mount.target)}:{'ro' if mount.read_only else 'rw'}"


def enroot_environment(source: ImageSource, root: Path) -> Variables:
    """pyxis's users make SquashFS files with enroot, which writes an image's variables to /etc/environment."""
    path = root / "etc/environment"
    if not source.is_squashfs or path.is_symlink() or not path.is_file():
        return {}
    variables = environment.unpack(path.read_bytes().replace(b"\n", b"\0"))
    return {name: value.removeprefix('"').removesuffix('"') for name, value in variables.items() if name.isidentifier()}


def _identify(image: bytes) -> ImageSource:
    text = os.fsdecode(image)
    if image.startswith(REGISTRY_SCHEME):
        return ImageSource(reference=text)
    if os.path.isdir(text):
        return ImageSource(directory=text)
    with open(text, "rb") as file:
        magic = file.read(_MAGIC_LENGTH)
    if magic.startswith(_SQUASHFS_MAGIC):
        return ImageSource(file=text, is_squashfs=True)
    if _SIF_MAGIC in magic:
        return ImageSource(file=text)
    with contextlib.suppress(tarfile.TarError, EOFError), tarfile.open(text) as archive:
        names = {os.path.normpath(name) for name in archive.getnames()}
        if "manifest.json" in names:
            return ImageSource(reference=f"docker-archive:{text}")
        if "index.json" in names:
            return ImageSource(reference=f"oci-archive:{text}")
    raise OSError(f"{text} is not a SIF file, a SquashFS file, or an archive that `docker save` would write")
