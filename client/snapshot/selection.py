"""Which files of a work tree a snapshot freezes. All others stay live: the job reaches them through links.

The frozen files are those that git does not ignore, in submodules too, less those that are plainly not the job's code:

- Untracked logs, and untracked files that earlier jobs have written. They would give each job of a sweep its own copy.
  A script is frozen wherever it lies, since running the wrong code is worse than making one more copy.
- Untracked virtual environments, clusters' directories and Python's caches.
- A README or .gitkeep that only holds a directory's place. A directory such as data/ then takes one link, and not one
  for each of its files.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from batchyard.client.errors import Failure
from batchyard.client.snapshot.git import Git, ListedFile
from batchyard.client.snapshot.store import SnapshotStore
from batchyard.sched.model.snapshot import is_within

PYTHON_CACHE = b"__pycache__"
LOG_SUFFIXES = (b".out", b".err", b".log")

_SCRIPT_SUFFIXES = (b".py", b".sh", b".bash", b".sbatch", b".slurm", b".R", b".jl")
_NOT_CODE_MARKS = (b"pyvenv.cfg", b"conda-meta", b"etc/batchyard.key")  # in the top of an environment or a cluster
_MAX_AWAITING_ENTRIES = 5000
_PLACEHOLDER = re.compile(rb"\.gitignore|\.gitkeep|\.keep|README(\.\w+)?")


class SelectedFile(NamedTuple):
    path: bytes  # relative to the work tree
    is_tracked: bool
    status: os.stat_result  # of a link, its own


def select_files(git: Git, work_tree: bytes, store: SnapshotStore) -> list[SelectedFile]:
    """The regular files and symbolic links to freeze, by path."""
    files = {file.path: file for file in _Selector(git, work_tree, store).files_of(b"")}
    # git still lists the files of a tracked directory that has since been replaced by a link.
    replaced = parent_directories(files) & files.keys()
    paths = [path for path in files if not (replaced and replaced.intersection(parents(path)))]
    code_directories = parent_directories(path for path in paths if not _PLACEHOLDER.fullmatch(os.path.basename(path)))
    return [files[path] for path in sorted(paths) if os.path.dirname(path) in code_directories]


def directories_awaiting_output(git: Git, work_tree: bytes, store: SnapshotStore, paths: list[bytes]) -> list[bytes]:
    """Those of the paths that are small directories with nothing of the user's, and where a new file is not ignored."""
    selector = _Selector(git, work_tree, store)
    directories = list(filter(selector.has_only_output, paths))
    ignored = directories_ignoring_new_files(git, work_tree, directories)
    return [directory for directory in directories if directory not in ignored]


def directories_ignoring_new_files(git: Git, work_tree: bytes, directories: list[bytes]) -> set[bytes]:
    try:
        return git.ignores_new_files(work_tree, directories) if directories else set()
    except Failure:  # the node has no git
        return set()


def is_script(path: bytes) -> bool:
    return path.endswith(_SCRIPT_SUFFIXES)


def parents(path: bytes) -> Iterator[bytes]:
    """The directories above a relative path, from the nearest up to the empty path."""
    while path:
        path, _, _ = path.rpartition(b"/")
        yield path


def parent_directories(paths: Iterable[bytes]) -> set[bytes]:
    """All the directories above these relative paths. The empty path, which is the work tree, is always one."""
    directories = {b""}
    for path in paths:
        for parent in parents(path):
            if parent in directories:
                break
            directories.add(parent)
    return directories


class _Selector:
    def __init__(self, git: Git, work_tree: bytes, store: SnapshotStore) -> None:
        self._git = git
        self._work_tree = work_tree
        self._store = store
        outputs = store.outputs()
        self._output_paths = outputs.paths
        self._log_pattern = re.compile(b"|".join(outputs.log_patterns))

    def files_of(self, repository: bytes) -> Iterator[SelectedFile]:
        """`repository` is the work tree's own, as the empty path, or one that is nested in it."""
        listed = [
            ListedFile(os.path.join(repository, file.path), file.is_tracked)
            for file in self._git.unignored_files(self._absolute(repository))
        ]
        untracked_directories = parent_directories(file.path for file in listed if not file.is_tracked) - {b""}
        never_code = set(filter(self._is_never_code, untracked_directories))
        for path, is_tracked in listed:
            if not is_tracked and (not never_code.isdisjoint(parents(path)) or self._is_output(path)):
                continue
            try:
                status = os.lstat(self._absolute(path))
            except (FileNotFoundError, NotADirectoryError):  # deleted, or outside a sparse checkout
                continue
            if stat.S_ISDIR(status.st_mode):
                if os.path.exists(self._absolute(path + b"/.git")) and not self._is_never_code(path):
                    yield from self.files_of(path)
            elif stat.S_ISLNK(status.st_mode):
                # A link into the store shows what a running job writes.
                if not is_within(os.readlink(self._absolute(path)), self._store.directory):
                    yield SelectedFile(path, is_tracked, status)
            elif stat.S_ISREG(status.st_mode):
                is_program = status.st_mode & stat.S_IXUSR  # such as a.out
                if is_tracked or is_program or not path.endswith(LOG_SUFFIXES):
                    yield SelectedFile(path, is_tracked, status)

    def has_only_output(self, path: bytes) -> bool:
        """False for a directory that is itself an output, since all that comes into it is known to be one too."""
        if os.path.islink(self._absolute(path)) or not os.path.isdir(self._absolute(path)) or self._is_output(path):
            return False
        unread = [path]
        entries = 0
        while unread:
            directory = unread.pop()
            try:
                with os.scandir(self._absolute(directory)) as listing:
                    children = list(islice(listing, _MAX_AWAITING_ENTRIES))
            except OSError:
                return False
            entries += len(children)
            if entries >= _MAX_AWAITING_ENTRIES:
                return False
            for child in children:
                child_path = os.path.join(directory, child.name)
                if self._is_output(child_path) or child_path.endswith(LOG_SUFFIXES):
                    continue
                if child.is_dir(follow_symlinks=False):
                    unread.append(child_path)
                elif not _PLACEHOLDER.fullmatch(child.name):
                    return False
        return True

    def _is_never_code(self, directory: bytes) -> bool:
        name = os.path.basename(directory)
        if name == PYTHON_CACHE or name.startswith(b".batchyard-"):
            return True
        return any(os.path.exists(self._absolute(directory + b"/" + mark)) for mark in _NOT_CODE_MARKS)

    def _is_output(self, path: bytes) -> bool:
        if is_script(path):
            return False
        return not self._output_paths.isdisjoint((path, *parents(path))) or bool(self._log_pattern.fullmatch(path))

    def _absolute(self, path: bytes) -> bytes:
        return self._work_tree + b"/" + path
