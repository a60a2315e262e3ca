"""The record of a frozen copy of a git work tree, from which a job of `sbatch --snapshot` runs.

The copy mirrors the work tree together with the directories just above it, so that `../data` means in the copy what it
means in the work tree. client/snapshot/ makes and keeps the copies.
"""

import posixpath
import re

from batchyard.conf.records import Record

MIRRORED_PARENTS = 2  # how many directories above the work tree the copy has too
# The start of any path in a copy. client/snapshot/store.py has the layout.
COPY_PATH = re.compile(
    rb"(?P<store>(?P<work_tree>/.*)/\.(?:git/)?batchyard-\d+)/copies/(?P<name>[0-9a-f]+)/files(?:/|$)", re.DOTALL
)


class Snapshot(Record, frozen=True):
    commit: str = ""  # the work tree's HEAD; empty if it had no commit yet
    has_changes: bool = False  # the work tree differed from that commit
    directory: bytes = b""  # of the copy
    work_tree: bytes = b""  # the real path of the directory that was copied
    manifest: bytes = b""  # the file that lists the copy's files, and from which it can be built again

    def path_in_copy(self, path: bytes) -> bytes:
        """The copy's counterpart of a real path in the work tree or just above it. Any other path stays as it is."""
        path = live_path(path)  # it is in a copy already if a running job has made the directory
        is_above = is_within(self.work_tree, path) and is_within(path, mirrored_top(self.work_tree))
        if not (is_above or is_within(path, self.work_tree)):
            return path
        return posixpath.normpath(posixpath.join(self.directory, posixpath.relpath(path, self.work_tree)))


def live_path(path: bytes) -> bytes:
    """The work tree's counterpart of a path in any copy. Any other path stays as it is."""
    match = COPY_PATH.match(path)
    if not match:
        return path
    return posixpath.normpath(posixpath.join(mirrored_top(match["work_tree"]), path[match.end() :]))


def mirrored_top(work_tree: bytes) -> bytes:
    """The highest directory that a copy of this work tree mirrors."""
    return posixpath.normpath(work_tree + b"/.." * MIRRORED_PARENTS)


def is_within(path: bytes, directory: bytes) -> bool:
    """Both are absolute and normalised. A directory is within itself."""
    return path == directory or path.startswith(posixpath.join(directory, b""))
