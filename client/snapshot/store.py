"""A user's store of snapshots for one work tree. It lies inside the work tree, so every node that has one has both.

    blobs/DIGEST      the content of a file, kept once however many snapshots have it
    manifests/NAME    the list of a snapshot's files; the jobs that run in its copy hold a shared lock on this file
    copies/NAME/      the copy that is built from that manifest (frozen_copy.py)
    outputs           the paths in the work tree that jobs have created, which later snapshots do not freeze
    digests           the digest of each file at the last submission, so that an unchanged file is not read again
    lock              held by whoever changes any of these

Blobs and manifests never change, and are never removed. Every file appears whole or not at all.
"""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from typing import TypeVar

from batchyard.client.errors import Failure
from batchyard.client.snapshot.git import Git
from batchyard.client.transport.codec import MalformedMessage, decoder, encode
from batchyard.conf.digest import digest
from batchyard.conf.records import Record
from batchyard.sched.model.snapshot import Snapshot, mirrored_top

R = TypeVar("R", bound=Record)

MIRROR_DIRECTORY = b"files"  # in copies/NAME/; it stands for `mirrored_top` of the work tree

_EXCLUDE_LINE = b"/.batchyard-*/"
_LOCK_TIMEOUT = 120  # seconds
_LOCK_POLL_INTERVAL = 0.01  # seconds


class FrozenFile(Record, frozen=True):
    path: bytes  # relative to the work tree
    digest: str = ""  # of a regular file's content
    link_target: bytes = b""  # of a symbolic link
    is_executable: bool = False
    size: int = 0
    mtime: int = 0  # in whole seconds, which every file system keeps, and before any job could write to the file


class Manifest(Record, frozen=True):
    work_tree: bytes
    commit: str
    has_changes: bool
    git_directory: bytes  # the one with the repository's objects and refs
    files: tuple[FrozenFile, ...]


class Outputs(Record, frozen=True):
    """What jobs have written. All are relative to the work tree."""

    paths: frozenset[bytes] = frozenset()  # of files, and of directories with all that is in them
    log_patterns: frozenset[bytes] = frozenset()  # regular expressions for the files of --output and --error


def content_digest(content: bytes) -> str:
    return digest(content, 20).hex()


class SnapshotStore:
    def __init__(self, directory: bytes) -> None:
        self.directory = directory

    @classmethod
    def create(cls, work_tree: bytes, git: Git) -> "SnapshotStore":
        """The store of this process's user, which is made if there is none.

        Inside .git it is safe from `git clean`, and from tools that search the work tree. The git directory of a linked
        work tree or of a submodule is elsewhere, perhaps on a file system that the nodes lack.
        """
        git_directory = os.path.join(work_tree, b".git")
        is_ordinary = stat.S_ISDIR(os.lstat(git_directory).st_mode)
        name = b".git/batchyard-%d" if is_ordinary else b".batchyard-%d"
        store = cls(os.path.join(work_tree, name % os.geteuid()))
        with contextlib.suppress(FileExistsError):
            os.mkdir(store.directory, 0o700)
        status = os.lstat(store.directory)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise Failure(f"--snapshot: {os.fsdecode(store.directory)} is not a directory of yours")
        if not os.path.exists(store.path(b"copies")):
            with store.locked():
                if not is_ordinary:
                    store._hide_from_git(git.common_directory(work_tree))
                for name in (b"blobs", b"manifests", b"copies"):
                    os.makedirs(store.path(name), exist_ok=True)
        return store

    def _hide_from_git(self, git_directory: bytes) -> None:
        """With HEAD, objects and refs, the store looks like a repository, which `git clean -fdx` leaves alone."""
        os.makedirs(os.path.join(git_directory, b"info"), exist_ok=True)
        with open(os.path.join(git_directory, b"info/exclude"), "a+b") as excluded:
            excluded.seek(0)
            if _EXCLUDE_LINE not in excluded.read().splitlines():
                excluded.write(b"\n" + _EXCLUDE_LINE + b"\n")
        for name in (b".git/objects", b".git/refs"):
            os.makedirs(self.path(name), exist_ok=True)
        self.write(b".git/HEAD", b"ref: refs/heads/none\n")

    @classmethod
    def of(cls, snapshot: Snapshot) -> "SnapshotStore":
        return cls(os.path.dirname(os.path.dirname(snapshot.manifest)))

    def path(self, *names: bytes) -> bytes:
        return os.path.join(self.directory, *names)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Whoever holds this lock never waits for a manifest's, so the two cannot deadlock."""
        with open(self.path(b"lock"), "ab") as file:
            deadline = time.monotonic() + _LOCK_TIMEOUT
            while not try_exclusive_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise Failure(f"another process has held {os.fsdecode(file.name)} for {_LOCK_TIMEOUT} s")
                time.sleep(_LOCK_POLL_INTERVAL)
            yield

    def write(self, name: bytes, content: bytes) -> None:
        """The caller holds the lock."""
        unfinished = self.path(b"unfinished")
        with open(unfinished, "wb") as file:
            file.write(content)
        os.rename(unfinished, self.path(name))

    def read_hints(self, name: bytes, kind: type[R]) -> R:
        """For a record that may be lost without harm, and is then empty."""
        try:
            with open(self.path(name), "rb") as file:
                record: R = decoder(kind)(file.read())
                return record
        except (FileNotFoundError, MalformedMessage):
            return kind()

    def has_blob(self, blob_digest: str) -> bool:
        return os.path.exists(self.path(b"blobs", blob_digest.encode()))

    def add_blob(self, content: bytes) -> str:
        """Returns its digest. The caller holds the lock."""
        blob_digest = content_digest(content)
        if not self.has_blob(blob_digest):
            self.write(b"blobs/" + blob_digest.encode(), content)
        return blob_digest

    def read_blob(self, frozen: FrozenFile) -> bytes:
        with open(self.path(b"blobs", frozen.digest.encode()), "rb") as file:
            content = file.read()
        if content_digest(content) != frozen.digest:
            raise Failure(f"the snapshot's {os.fsdecode(frozen.path)} is damaged: remove {os.fsdecode(file.name)}")
        return content

    def read_manifest(self, name: bytes) -> Manifest:
        with open(self.path(b"manifests", name), "rb") as file:
            try:
                manifest: Manifest = decoder(Manifest)(file.read())
            except MalformedMessage:
                raise Failure(f"the snapshot's list of files is damaged: remove {os.fsdecode(file.name)}") from None
        return manifest

    def snapshot(self, name: bytes, manifest: Manifest) -> Snapshot:
        below_top = os.path.relpath(manifest.work_tree, mirrored_top(manifest.work_tree))
        return Snapshot(
            commit=manifest.commit,
            has_changes=manifest.has_changes,
            directory=os.path.normpath(self.path(b"copies", name, MIRROR_DIRECTORY, below_top)),
            work_tree=manifest.work_tree,
            manifest=self.path(b"manifests", name),
        )

    def seconds_idle(self, name: bytes) -> float:
        """Since this manifest's copy was last used."""
        return time.time() - os.path.getmtime(self.path(b"copies", name, b"used"))

    def outputs(self) -> Outputs:
        return self.read_hints(b"outputs", Outputs)

    def write_outputs(self, outputs: Outputs) -> None:
        """The caller holds the lock."""
        self.write(b"outputs", encode(outputs))

    def add_outputs(self, paths: set[bytes]) -> None:
        """The caller holds the lock."""
        outputs = self.outputs()
        if not paths <= outputs.paths:
            self.write_outputs(Outputs(outputs.paths | paths, outputs.log_patterns))

    def add_log_patterns(self, patterns: set[bytes]) -> None:
        if patterns and not patterns <= self.outputs().log_patterns:
            with self.locked():
                outputs = self.outputs()
                self.write_outputs(Outputs(outputs.paths, outputs.log_patterns | patterns))


def try_exclusive_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise Failure(f"--snapshot needs locks (flock) on the work tree's file system: {error.strerror}") from None
    return True
