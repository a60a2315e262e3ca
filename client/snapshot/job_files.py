"""Brings what jobs have written in a copy to its usual place in the work tree.

A write through one of the copy's links goes straight to the work tree. This module is for the rest: new entries in the
copy's mirrored directories, and changes to its frozen files. It works in two stages.

1. *Showing.* While any job runs in the copy, nothing there may move, since a job could be about to rename or remove
   it. The work tree gets a link to each new entry instead.
2. *Returning.* When no job runs in the copy, each entry moves to the place of that link. It leaves a link behind,
   since a job outside the copy may have resolved its path. Changed frozen files are put back as the manifest has them.

Nothing is overwritten or deleted. A name is claimed by making a link there, which fails if the name is taken. If it is
taken, the job's file gets a suffix. Either stage may be interrupted anywhere, and is completed by the next.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from itertools import count

from batchyard.client.snapshot.frozen_copy import FrozenCopy, is_above_work_tree, is_link_to, remove_emptied_directory
from batchyard.client.snapshot.git import Git
from batchyard.client.snapshot.selection import PYTHON_CACHE, directories_ignoring_new_files
from batchyard.client.snapshot.store import FrozenFile, content_digest
from batchyard.sched.model.snapshot import live_path


def show_new_entries(copy: FrozenCopy, git: Git) -> None:
    """Jobs may be running in the copy."""
    linked = copy.recorded_links()  # the live entry of such a name has yet to make way (changed_links.py)
    paths = [path for path in new_entries(copy) if path not in linked]
    _make_ignored_directories(copy, git, paths)
    shown: set[bytes] = set()
    for path in paths:
        _show(copy, path, shown)
    if shown:
        with copy.store.locked():
            copy.store.add_outputs(shown)


def _make_ignored_directories(copy: FrozenCopy, git: Git, paths: list[bytes]) -> None:
    """A pattern such as `outputs/` does not match a link, which `git add .` would commit. The links go inside it."""
    unshown = [path for path in paths if not is_above_work_tree(path) and not os.path.lexists(copy.in_work_tree(path))]
    directories = list(filter(copy.is_real_directory, unshown))
    for path in directories_ignoring_new_files(git, copy.snapshot.work_tree, directories):
        with contextlib.suppress(OSError):
            os.mkdir(copy.in_work_tree(path), stat.S_IMODE(os.stat(copy.in_copy(path)).st_mode))


def _show(copy: FrozenCopy, path: bytes, shown: set[bytes]) -> None:
    source = copy.in_copy(path)
    destination = copy.in_work_tree(path)
    with contextlib.suppress(OSError):  # the job has removed it, or else returning it will fail too, and say why
        if _claim(destination, source):
            shown.add(path)
        elif _can_merge(source, destination):
            for child in _children(copy, path):
                _show(copy, child, shown)


class FileReturn:
    """One returning of a copy's files. The caller holds the store's lock, and the manifest's exclusively."""

    def __init__(self, copy: FrozenCopy, label: str) -> None:
        """`label` goes into the names of files that cannot have their own."""
        self.notices: list[str] = []  # for the user
        self.is_complete = True  # the copy no longer has anything that a job wrote
        self._copy = copy
        self._label = label.encode()
        self._outputs: set[bytes] = set()

    def run(self, compare_contents: bool = False) -> None:
        """Without `compare_contents`, a frozen file counts as unchanged if its size and time are."""
        copy = self._copy
        paths = list(new_entries(copy))
        for path in paths:
            with self._noting_failure(path):
                self._return_entry(path)
        copy.record_links(paths)
        for path in copy.store.outputs().paths:  # those in a directory that a job has removed whole
            _unshow_if_removed(copy.in_work_tree(path), copy.in_copy(path))
        real_directories = set(filter(copy.is_real_directory, copy.frozen_directories))
        for file in copy.manifest.files:
            with self._noting_failure(file.path):
                self._restore(file, os.path.dirname(file.path) in real_directories, compare_contents)
        copy.store.add_outputs(self._outputs)
        if self.is_complete:
            copy.drop_added_directories()

    @contextlib.contextmanager
    def _noting_failure(self, path: bytes) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.is_complete = False
            location = os.fsdecode(self._copy.in_copy(path))
            self.notices.append(f"{location} stays there, since it cannot be moved to the work tree: {error.strerror}")

    def _return_entry(self, path: bytes) -> None:
        copy = self._copy
        source = copy.in_copy(path)
        destination = copy.in_work_tree(path)
        if path in copy.frozen_directories:  # a job has put something else in its place
            self._return_beside(path, "the job replaced a frozen directory")
        elif is_link_to(destination, source) or _claim(destination, source):
            self._move(source, destination)
            copy.link(path)
        elif _can_merge(source, destination):
            for child in list(_children(copy, path)):
                self._return_entry(child)
            remove_emptied_directory(source)
            copy.link(path)
        else:
            self._return_beside(path, "the work tree has another of that name")

    def _restore(self, file: FrozenFile, has_directory: bool, compare_contents: bool) -> None:
        location = self._copy.in_copy(file.path)
        if not has_directory:
            # If a link is still in the place of its directory, the file would be written into some other directory.
            directory = os.path.dirname(location)
            if os.path.realpath(directory) != directory:
                return
        if os.path.lexists(location):
            if _has_frozen_status(location, file) and not compare_contents:
                return
            if not _has_frozen_content(location, file):
                self._return_beside(file.path, "the job changed a frozen file")
        self._copy.write_frozen_file(file)

    def _return_beside(self, path: bytes, reason: str) -> None:
        source = self._copy.in_copy(path)
        destination = claim_beside(self._copy.in_work_tree(path), self._label)
        self._move(source, destination)
        self.notices.append(f"{os.fsdecode(path)}: {reason}, so the job's version is {os.fsdecode(destination)}")

    def _move(self, source: bytes, claimed: bytes) -> None:
        """`claimed` is a link of ours in the work tree."""
        self._outputs.add(self._copy.relative(claimed))
        if os.path.islink(source):
            self._retarget(source)
        try:
            rename_over_link(source, claimed)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            if os.path.islink(claimed):
                os.unlink(claimed)
            shutil.move(os.fsdecode(source), os.fsdecode(claimed))

    def _retarget(self, link: bytes) -> None:
        """A link such as `latest`, which a job has made to a path in the copy, must outlast the copy."""
        target = os.readlink(link)
        if live_path(target) != target:
            os.unlink(link)
            os.symlink(live_path(target), link)


def new_entries(copy: FrozenCopy) -> Iterator[bytes]:
    mirrored = copy.mirrored_directories()
    real_directories = set(filter(copy.is_real_directory, mirrored))
    for directory in real_directories:
        for path in _children(copy, directory):
            # Above the work tree, `../project` is another spelling of a mirrored directory.
            usual_path = copy.relative(copy.in_work_tree(path)) if is_above_work_tree(path) else path
            if usual_path not in real_directories and path != b".git":
                yield path


def _children(copy: FrozenCopy, directory: bytes) -> Iterator[bytes]:
    """Without Python's caches, frozen files and links to live ones. It also stops showing what jobs have removed."""
    own_directory = copy.in_copy(directory)
    live_directory = copy.in_work_tree(directory)
    names = set(os.listdir(own_directory))
    with contextlib.suppress(OSError), os.scandir(live_directory) as entries:
        for entry in entries:
            if entry.is_symlink() and entry.name not in names:
                _unshow_if_removed(entry.path, os.path.join(own_directory, entry.name))
    for name in names - {PYTHON_CACHE}:
        path = os.path.join(directory, name)
        if path not in copy.files and not copy.is_live_link(path):
            yield path


def _unshow_if_removed(destination: bytes, source: bytes) -> None:
    if is_link_to(destination, source) and not os.path.lexists(source):
        os.unlink(destination)


def _claim(destination: bytes, source: bytes) -> bool:
    """Make `destination` a link to `source`. Returns False if the name is taken."""
    if os.path.lexists(destination):
        return False
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    try:
        os.symlink(source, destination)
    except FileExistsError:
        return False
    return True


def claim_beside(taken: bytes, suffix: bytes) -> bytes:
    """The first free one of NAME.SUFFIX, NAME.SUFFIX.2 and so on."""
    candidate = taken + b"." + suffix
    numbers = count(2)
    while not _claim(candidate, taken):
        candidate = b"%s.%s.%d" % (taken, suffix, next(numbers))
    return candidate


def rename_over_link(source: bytes, link: bytes) -> None:
    if _is_directory(source):  # which cannot be renamed over a link, but neither over anything that has data
        os.unlink(link)
    os.rename(source, link)


def _can_merge(source: bytes, destination: bytes) -> bool:
    return _is_directory(source) and os.path.isdir(destination) and not os.path.samefile(source, destination)


def _is_directory(path: bytes) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _has_frozen_status(location: bytes, file: FrozenFile) -> bool:
    if file.link_target:
        return is_link_to(location, file.link_target)
    status = os.lstat(location)
    is_executable = bool(status.st_mode & stat.S_IXUSR)
    return (status.st_size, status.st_mtime, is_executable) == (file.size, file.mtime, file.is_executable)


def _has_frozen_content(location: bytes, file: FrozenFile) -> bool:
    if file.link_target:
        return is_link_to(location, file.link_target)
    status = os.lstat(location)
    if not stat.S_ISREG(status.st_mode) or status.st_size != file.size:
        return False
    with open(location, "rb") as stream:
        return content_digest(stream.read()) == file.digest
