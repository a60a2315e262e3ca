"""The copy of one snapshot: its frozen files, and its links to the live ones.

    copies/NAME/files/      mirrors the work tree and the directories just above it
    copies/NAME/git/        the copy's own HEAD and index, so that git in a job names the snapshot's commit
    copies/NAME/python/     first in a job's PYTHONPATH (python_startup.py)
    copies/NAME/mirrored    the mirrored directories that have no frozen file
    copies/NAME/links       the links to live files, on record so that a job's changes to them show (changed_links.py)
    copies/NAME/used        is touched at each use

A *mirrored directory* is a real directory of the copy that stands for a live one. Each of its entries is a frozen
file, a mirrored directory, a link to the live entry of the same name, or something that a job has written
(job_files.py). These directories are mirrored:

- Those that have frozen files.
- Those that jobs were started in, so that `..` from there leads to frozen files.
- Those that wait for output and are not ignored, such as an empty results/. What came there through a link would look
  like the user's own work, and the next snapshot would freeze it.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

from batchyard.client.errors import Failure
from batchyard.client.snapshot.git import Git
from batchyard.client.snapshot.selection import (
    PYTHON_CACHE,
    directories_awaiting_output,
    is_script,
    parent_directories,
    parents,
    select_files,
)
from batchyard.client.snapshot.store import MIRROR_DIRECTORY, FrozenFile, Manifest, SnapshotStore
from batchyard.sched.model.snapshot import Snapshot, is_within, mirrored_top

_PYTHON_STARTUP = os.path.join(os.path.dirname(__file__), "python_startup.py")
_MAX_LINKS_ABOVE = 2000  # in a directory above the work tree, which may be /home or /tmp
_NEVER_LINKED = {PYTHON_CACHE, b".git"}  # both describe the live code
_OWN_ENTRIES = (MIRROR_DIRECTORY, b"git", b"python", b"mirrored", b"links", b"used")


class FrozenCopy:
    """The paths that its methods take and give are relative to the work tree, unless they say otherwise."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.store = SnapshotStore.of(snapshot)
        self._name = os.path.basename(snapshot.manifest)
        self._home = self.store.path(b"copies", self._name)
        self.python_directory = os.path.join(self._home, b"python")

    @cached_property
    def manifest(self) -> Manifest:
        return self.store.read_manifest(self._name)

    @cached_property
    def files(self) -> dict[bytes, FrozenFile]:
        return {file.path: file for file in self.manifest.files}

    @cached_property
    def frozen_directories(self) -> set[bytes]:
        return parent_directories(self.files)

    def in_copy(self, path: bytes) -> bytes:
        """The absolute path."""
        return os.path.normpath(os.path.join(self.snapshot.directory, path))

    def in_work_tree(self, path: bytes) -> bytes:
        """The absolute path."""
        return os.path.normpath(os.path.join(self.snapshot.work_tree, path))

    def relative(self, live_path: bytes) -> bytes:
        """The inverse of `in_work_tree`."""
        return b"" if live_path == self.snapshot.work_tree else os.path.relpath(live_path, self.snapshot.work_tree)

    def mirrored_directories(self) -> set[bytes]:
        """It includes any that a job has since removed or replaced."""
        work_tree = self.snapshot.work_tree
        depth = work_tree.count(b"/") - mirrored_top(work_tree).rstrip(b"/").count(b"/")
        above = {b"/".join([b".."] * level) for level in range(1, depth + 1)}
        return self.frozen_directories | above | self._added_directories()

    def _added_directories(self) -> set[bytes]:
        return self._read_paths(b"mirrored") - self.frozen_directories

    def _read_paths(self, name: bytes) -> set[bytes]:
        with open(os.path.join(self._home, name), "rb") as file:
            return set(file.read().split(b"\0")[:-1])

    def _write_paths(self, name: bytes, paths: Iterable[bytes]) -> None:
        """The caller holds the store's lock."""
        self.store.write(os.path.join(b"copies", self._name, name), b"".join(path + b"\0" for path in paths))

    def is_real_directory(self, path: bytes) -> bool:
        """Whether the copy has it, and no link leads there."""
        location = self.in_copy(path)
        return os.path.isdir(location) and os.path.realpath(location) == location

    # Its use

    def seconds_idle(self) -> float:
        return self.store.seconds_idle(self._name)

    def mark_used(self) -> None:
        os.utime(os.path.join(self._home, b"used"))

    # Building and removing

    def exists(self) -> bool:
        return os.path.exists(os.path.join(self._home, b"used"))

    def build(self, git: Git) -> None:
        """Make it if it is missing. The caller holds the store's lock. `used` comes last, and marks it as whole."""
        if self.exists():
            return
        os.makedirs(self.snapshot.directory, exist_ok=True)
        for file in self.manifest.files:
            self.write_frozen_file(file)
        self._write_git_directory(git)
        os.makedirs(self.python_directory, exist_ok=True)
        shutil.copyfile(_PYTHON_STARTUP, os.path.join(self.python_directory, b"sitecustomize.py"))
        _write(os.path.join(self.python_directory, b"roots"), self.snapshot.work_tree + b"\0" + self.snapshot.directory)
        self._write_paths(b"mirrored", ())
        self._write_paths(b"links", ())
        _write(os.path.join(self._home, b"used"), b"")

    def write_frozen_file(self, file: FrozenFile) -> None:
        location = self.in_copy(file.path)
        os.makedirs(os.path.dirname(location), exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # left by a build that was interrupted
            os.unlink(location)
        if file.link_target:
            os.symlink(file.link_target, location)
        else:
            _write(location, self.store.read_blob(file), 0o777 if file.is_executable else 0o666)
            os.utime(location, (file.mtime, file.mtime))

    def _write_git_directory(self, git: Git) -> None:
        """It has the form of a linked work tree's, but the repository is not told of it."""
        directory = os.path.join(self._home, b"git")
        os.makedirs(directory, exist_ok=True)
        _write(os.path.join(directory, b"HEAD"), f"{self.manifest.commit or 'ref: refs/heads/none'}\n".encode())
        _write(os.path.join(directory, b"commondir"), self.manifest.git_directory + b"\n")
        _write(self.in_copy(b".git"), b"gitdir: " + directory + b"\n")
        with contextlib.suppress(Failure):  # the node has no git, or there is no such commit; only git needs the index
            git.fill_index(self.snapshot.directory)

    def remove(self) -> None:
        """The caller holds both locks, and has moved the jobs' files out."""
        os.unlink(os.path.join(self._home, b"used"))
        for name in _OWN_ENTRIES:
            path = os.path.join(self._home, name)
            if os.path.isdir(path):
                shutil.rmtree(path)
            elif os.path.exists(path):
                os.unlink(path)
        with contextlib.suppress(OSError):  # a job has written above the mirror, and that stays
            os.rmdir(self._home)

    # The links to live files

    def mirror_work_dir(self, work_dir: bytes) -> None:
        """Give a job's working directory, which is an absolute live path, a real directory in the copy."""
        if not is_within(work_dir, self.snapshot.work_tree) or not os.path.isdir(work_dir):
            return
        path = self.relative(work_dir)
        if not self.is_real_directory(path):
            self._add_directories(reversed([path, *parents(path)]))

    def _add_directories(self, directories: Iterable[bytes]) -> None:
        with self.store.locked():
            for directory in directories:
                if self.is_real_directory(directory):
                    continue
                with open(os.path.join(self._home, b"mirrored"), "ab") as file:
                    file.write(directory + b"\0")
                if self.is_live_link(directory):
                    self._unlink({directory})
                os.makedirs(self.in_copy(directory), exist_ok=True)

    def drop_added_directories(self) -> None:
        """The caller holds both locks, and has moved the jobs' files out. The next job adds those that it needs."""
        dropped = set(filter(self.is_real_directory, self._added_directories()))
        self.forget_links({path for path in self.recorded_links() if os.path.dirname(path) in dropped})
        for directory in sorted(dropped, reverse=True):
            remove_emptied_directory(self.in_copy(directory))
            self.link(directory)
        self._write_paths(b"mirrored", ())

    def link_target(self, path: bytes) -> bytes:
        """The `/./` tells the copy's own links, wherever a job moves them, from any that a user or a job has made."""
        directory, name = os.path.split(self.in_work_tree(path))
        return directory + b"/./" + name

    def is_live_link(self, path: bytes) -> bool:
        return is_link_to(self.in_copy(path), self.link_target(path))

    def link(self, path: bytes) -> None:
        """Until the link is on record, `update_links` treats its name as free."""
        with contextlib.suppress(FileExistsError):  # a job has been quicker
            os.symlink(self.link_target(path), self.in_copy(path))

    def recorded_links(self) -> set[bytes]:
        return self._read_paths(b"links")

    def record_links(self, paths: Iterable[bytes]) -> None:
        """The caller holds the store's lock."""
        if links := set(filter(self.is_live_link, paths)):
            self._write_paths(b"links", self.recorded_links() | links)

    def forget_links(self, paths: set[bytes]) -> None:
        """The caller holds the store's lock."""
        if paths:
            self._write_paths(b"links", self.recorded_links() - paths)

    def _unlink(self, paths: set[bytes]) -> None:
        """The record goes first, or a crash would leave what looks like a job's removal. The caller holds the lock."""
        links = set(filter(self.is_live_link, paths))
        self.forget_links(links)
        for path in links:
            os.unlink(self.in_copy(path))

    def update_links(self, git: Git) -> None:
        """Link the live entries that have appeared, and unlink those that have gone. Jobs may be running."""
        done: set[bytes] = set()
        while directories := self.mirrored_directories() - done:  # a round may add some, and so may another job
            self._update_links_in(filter(self.is_real_directory, directories), git)
            done |= directories

    def _update_links_in(self, directories: Iterable[bytes], git: Git) -> None:
        taken = self.recorded_links().union(self.files, self.frozen_directories)  # even if a job has removed them
        unlinked: list[bytes] = []
        gone: set[bytes] = set()
        for directory in directories:
            live = {os.path.join(directory, name) for name in self._live_names(directory) if name not in _NEVER_LINKED}
            own = {os.path.join(directory, name) for name in os.listdir(self.in_copy(directory))}
            unlinked += filter(self._can_link, live - taken)
            gone.update(filter(self._is_dangling_link, own - live))

        hidden = self._newer_code(git, [path for path in unlinked if os.path.dirname(path) in self.frozen_directories])
        visible = set(unlinked) - hidden
        inside = [path for path in visible if not is_above_work_tree(path)]
        if awaiting := directories_awaiting_output(git, self.snapshot.work_tree, self.store, inside):
            self._add_directories(awaiting)

        unwanted = gone.union(filter(self.is_live_link, hidden))
        if not (visible or unwanted):
            return
        with self.store.locked():
            self._unlink(unwanted)
            # Another job may have linked some meanwhile, and have moved them too.
            wanted = list(filter(self._can_link, visible - self.recorded_links()))
            for path in wanted:
                self.link(path)
            self.record_links(wanted)

    def _can_link(self, path: bytes) -> bool:
        is_free = self.is_live_link(path) or not os.path.lexists(self.in_copy(path))
        return is_free and os.path.lexists(self.in_work_tree(path)) and not self._leads_into_copy(path)

    def _is_dangling_link(self, path: bytes) -> bool:
        return path not in self.files and self.is_live_link(path) and not os.path.lexists(self.in_work_tree(path))

    def _leads_into_copy(self, path: bytes) -> bool:
        location = self.in_work_tree(path)
        return location == self.store.directory or is_link_to(location, self.in_copy(path))

    def _live_names(self, directory: bytes) -> Iterator[bytes]:
        limit = _MAX_LINKS_ABOVE if is_above_work_tree(directory) else None
        unlistable = (FileNotFoundError, NotADirectoryError, PermissionError)
        with contextlib.suppress(*unlistable), os.scandir(self.in_work_tree(directory)) as entries:
            yield from (entry.name for entry in islice(entries, limit))

    def _newer_code(self, git: Git, paths: list[bytes]) -> set[bytes]:
        """Those that a snapshot would freeze now. They have come since this one, so the job must not see them."""
        paths = [path for path in paths if not is_above_work_tree(path)]
        if not paths:
            return set()
        work_tree = self.snapshot.work_tree
        try:
            files = {file.path for file in select_files(git, work_tree, self.store)}
            directories = parent_directories(files).intersection(paths)
            if directories:  # one that also has ignored files must be reachable, for their sake
                directories -= parent_directories(git.ignored_paths(work_tree))
        except Failure:  # the node has no git
            return set(filter(is_script, paths))
        return files.intersection(paths) | directories


def is_above_work_tree(path: bytes) -> bool:
    return path == b".." or path.startswith(b"../")


def is_link_to(link: bytes, target: bytes) -> bool:
    try:
        return os.readlink(link) == target
    except OSError:
        return False


def remove_emptied_directory(directory: bytes) -> None:
    """What is left in it is Python's cache, and links to live files."""
    for name in os.listdir(directory):
        path = os.path.join(directory, name)
        if os.path.islink(path):
            os.unlink(path)
        elif name == PYTHON_CACHE:
            shutil.rmtree(path)
    os.rmdir(directory)


def _write(path: bytes, content: bytes, mode: int = 0o666) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
