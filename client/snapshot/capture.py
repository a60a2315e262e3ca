"""Takes a snapshot: from the files of a work tree, as they are now, to blobs and a manifest in the store.

The files are read as they are on the disk, and not through git, so filters such as LFS and line-ending conversion play
no part. A manifest is named by the digest of the commit and the files' contents. That is how a sweep shares one.
"""

import os
import stat
import time
from collections import Counter

from msgspec.structs import replace

from batchyard.client.errors import Failure
from batchyard.client.snapshot.git import Git
from batchyard.client.snapshot.selection import SelectedFile, select_files
from batchyard.client.snapshot.store import FrozenFile, Manifest, Outputs, SnapshotStore
from batchyard.client.transport.codec import encode
from batchyard.conf.digest import digest
from batchyard.conf.records import Record
from batchyard.sched.model.snapshot import Snapshot, is_within, mirrored_top

MAX_BYTES = 200 << 20
MAX_FILES = 50_000

_NAME_BYTES = 8  # of the digest that names a manifest
_LISTED_WHEN_REFUSED = 5
_HOW_TO_LEAVE_OUT = "to leave a file live, add it to .gitignore, or add `PATH -snapshot` to .gitattributes"
# Seconds. A file that is written twice within this time may have the same timestamps after both writes.
_TIMESTAMP_GRANULARITY = 2


class _FileVersion(Record, frozen=True, array_like=True):
    """Any write to a file changes one of these."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class _KnownDigest(Record, frozen=True, array_like=True):
    version: _FileVersion
    digest: str


class _KnownDigests(Record, frozen=True):
    by_path: dict[bytes, _KnownDigest] = {}


def capture(git: Git, work_tree: bytes, store: SnapshotStore) -> Snapshot:
    """Raises Failure for a work tree that is too large."""
    with store.locked():  # which also keeps jobs from returning files while they are being listed
        _forget_deleted_outputs(store, work_tree)
        commit = git.head(work_tree)
        selected = select_files(git, work_tree, store)
        _check_size(selected)
        files = _store_files(store, work_tree, selected)
        contents = [(file.path, file.digest, file.link_target, file.is_executable) for file in files]
        name = digest(encode((work_tree, commit, contents)), _NAME_BYTES).hex().encode()
        if os.path.exists(store.path(b"manifests", name)):
            return store.snapshot(name, store.read_manifest(name))
        has_changes = not all(file.is_tracked for file in selected) or git.has_tracked_changes(work_tree)
        manifest = Manifest(work_tree, commit, has_changes, git.common_directory(work_tree), files)
        store.write(b"manifests/" + name, encode(manifest))
        return store.snapshot(name, manifest)


def _forget_deleted_outputs(store: SnapshotStore, work_tree: bytes) -> None:
    """The user may later make a file of the same name, and that is to be frozen."""
    outputs = store.outputs()
    existing = frozenset(path for path in outputs.paths if os.path.lexists(os.path.join(work_tree, path)))
    if existing != outputs.paths:
        store.write_outputs(Outputs(existing, outputs.log_patterns))


def _check_size(selected: list[SelectedFile]) -> None:
    total = sum(file.status.st_size for file in selected)
    if total > MAX_BYTES:
        largest = sorted(selected, key=lambda file: file.status.st_size, reverse=True)[:_LISTED_WHEN_REFUSED]
        listing = ", ".join(f"{os.fsdecode(file.path)} ({_format_size(file.status.st_size)})" for file in largest)
        problem = f"the files to freeze take {_format_size(total)}, and the limit is {_format_size(MAX_BYTES)}"
        raise Failure(f"--snapshot: {problem}; the largest are {listing}", _HOW_TO_LEAVE_OUT)
    if len(selected) > MAX_FILES:
        counts = Counter(file.path.partition(b"/")[0] if b"/" in file.path else b"." for file in selected)
        listing = ", ".join(f"{os.fsdecode(top)}/ ({count})" for top, count in counts.most_common(_LISTED_WHEN_REFUSED))
        problem = f"there are {len(selected)} files to freeze, and the limit is {MAX_FILES}"
        raise Failure(f"--snapshot: {problem}; most are in {listing}", _HOW_TO_LEAVE_OUT)


def _format_size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


def _store_files(store: SnapshotStore, work_tree: bytes, selected: list[SelectedFile]) -> tuple[FrozenFile, ...]:
    known = store.read_hints(b"digests", _KnownDigests).by_path
    settled_time = int(time.time()) - _TIMESTAMP_GRANULARITY
    still_known = {}
    files = []
    for path, _, status in selected:
        frozen = FrozenFile(path, mtime=min(int(status.st_mtime), settled_time))
        try:
            if stat.S_ISLNK(status.st_mode):
                files.append(replace(frozen, link_target=_link_target(work_tree, path)))
                continue
            if path in known and known[path].version == _version(status) and store.has_blob(known[path].digest):
                blob_digest = known[path].digest
                size = status.st_size
            else:
                with open(os.path.join(work_tree, path), "rb") as file:
                    content = file.read()
                blob_digest = store.add_blob(content)
                size = len(content)
        except FileNotFoundError:  # an editor's or a job's temporary file
            if os.path.lexists(os.path.join(work_tree, path)):
                raise
            continue
        if status.st_ctime < settled_time:
            still_known[path] = _KnownDigest(_version(status), blob_digest)
        files.append(replace(frozen, digest=blob_digest, size=size, is_executable=bool(status.st_mode & stat.S_IXUSR)))
    if still_known != known:
        store.write(b"digests", encode(_KnownDigests(still_known)))
    return tuple(files)


def _version(status: os.stat_result) -> _FileVersion:
    return _FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _link_target(work_tree: bytes, path: bytes) -> bytes:
    """In the copy, a link into the work tree must lead into the copy, and any other to where it led before."""
    link = os.path.join(work_tree, path)
    target = os.readlink(link)
    destination = os.path.normpath(os.path.join(os.path.dirname(link), target))
    if os.path.isabs(target) and is_within(destination, work_tree):
        return os.path.relpath(destination, os.path.dirname(link))
    if not is_within(destination, mirrored_top(work_tree)):
        return os.path.join(os.path.dirname(link), target)
    return target
