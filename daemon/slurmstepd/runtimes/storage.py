"""One user's container files on one node.

    images/KEY/     An engine's cache for one image. It is removed when no step has used it for two weeks.
    named/NAME/     A named container, which stays until its user removes it.
    scratch/RANDOM/ What one step needs while it runs, such as its changes to the image.

A shim holds a shared lock on each cache and scratch directory that it uses. So one without a lock is not in use, even
if its shim was killed, and the next shim may remove it.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from batchyard.conf.records import Record

ROOTFS = "rootfs"  # in a named container's directory
_METADATA_FILE = "container.json"  # beside it
_MAX_IDLE_SECONDS = 14 * 86400


class NamedContainer(Record, frozen=True):
    """What a named container keeps of its image, apart from the files."""

    engine: str
    environment: dict[str, str] = {}  # those of its variables that the engine does not find in the files
    work_dir: str = ""


class ContainerStorage:
    """A context manager, within which `scratch` exists."""

    def __init__(self, directory: Path) -> None:
        self._images = directory / "images"
        self._named = directory / "named"
        self._scratches = directory / "scratch"
        self._locks = directory / "locks"
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "ContainerStorage":
        for directory in (self._images, self._named, self._scratches, self._locks):
            directory.mkdir(exist_ok=True)
        with self._locked("storage"):
            self.scratch = self._hold(Path(tempfile.mkdtemp(dir=self._scratches)))
            for cache in self._images.iterdir():
                if time.time() - cache.stat().st_mtime > _MAX_IDLE_SECONDS:
                    self._discard_if_unused(cache)
            for scratch in self._scratches.iterdir():
                self._discard_if_unused(scratch)
        return self

    def __exit__(self, *_exception: object) -> None:
        remove_tree(self.scratch)
        self._held.close()

    @contextlib.contextmanager
    def image_cache(self, engine: str, image: str) -> Iterator[Path]:
        """Within the block no other step works on this image, so that it is fetched once."""
        key = f"{engine}-{hashlib.sha256(os.fsencode(image)).hexdigest()[:32]}"
        cache = self._images / key
        with self._locked("storage"):
            cache.mkdir(exist_ok=True)
            self._hold(cache)
            os.utime(cache)
        with self._locked(key):
            yield cache

    def named_directory(self, name: str) -> Path:
        return self._named / name

    def lock_name(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._locked(f"named-{name}")

    def read_named(self, name: str) -> NamedContainer | None:
        try:
            return msgspec.json.decode((self._named / name / _METADATA_FILE).read_bytes(), type=NamedContainer)
        except (FileNotFoundError, ValueError):
            return None

    def engine_of_named(self, name: str) -> str:
        """Empty if there is no such container."""
        named = self.read_named(name) if name else None
        return named.engine if named else ""

    def keep_named(self, name: str, directory: Path, named: NamedContainer) -> None:
        """`directory` has the container's ROOTFS. It appears under the name complete, or not at all."""
        (directory / _METADATA_FILE).write_bytes(msgspec.json.encode(named))
        directory.rename(self._named / name)

    def _hold(self, directory: Path) -> Path:
        self._held.enter_context(_flock(directory, os.O_DIRECTORY, fcntl.LOCK_SH))
        return directory

    def _locked(self, name: str) -> contextlib.AbstractContextManager[None]:
        return _flock(self._locks / name, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX)

    def _discard_if_unused(self, directory: Path) -> None:
        """It is only moved now, and is removed with this step's own files."""
        with contextlib.suppress(OSError), _flock(directory, os.O_DIRECTORY, fcntl.LOCK_EX | fcntl.LOCK_NB):
            directory.rename(self.scratch / f"discarded-{directory.name}")


@contextlib.contextmanager
def _flock(path: Path, flags: int, operation: int) -> Iterator[None]:
    fd = os.open(path, flags, 0o600)
    try:
        fcntl.flock(fd, operation)
        yield
    finally:
        os.close(fd)


def remove_tree(directory: Path) -> None:
    """Images and overlays have directories that even their owner may not write to."""
    for parent, names, _ in os.walk(directory):
        for name in names:
            path = os.path.join(parent, name)
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(directory, ignore_errors=True)
