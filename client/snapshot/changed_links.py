"""Does to a live entry what a job has done to the copy's link to it.

A job that runs `mv outputs old` moves only the link, and one that saves a checkpoint by renaming replaces it. Left at
that, the job's later writes to the name would mix with, or overwrite, what it believes it has put away.

Method. A link that the copy has on record and no longer has in its place was changed by a job. Each such live entry is
first set aside under a free name, which untangles chains such as `mv b c; mv a b`. If the link is found elsewhere, the
entry then takes its place. Otherwise the entry stays aside.

Invariant: no data is deleted, since a link that seems removed may have gone where the search does not reach.
"""

import contextlib
import os
from collections import deque
from itertools import islice

from batchyard.client.snapshot.frozen_copy import FrozenCopy, is_above_work_tree
from batchyard.client.snapshot.job_files import claim_beside, new_entries, rename_over_link

_MAX_SEARCHED_ENTRIES = 20_000


def changed_links(copy: FrozenCopy) -> set[bytes]:
    return {path for path in copy.recorded_links() if not copy.is_live_link(path)}


def follow_changed_links(copy: FrozenCopy, label: str) -> list[str]:
    """Returns what the user should be told. The caller holds the store's lock. Jobs may be running in the copy."""
    changed = changed_links(copy)
    # A job that removes a frozen directory means the copy's code, and not the live files that lie among it.
    paths = [path for path in sorted(changed) if copy.is_real_directory(os.path.dirname(path))]
    paths = [path for path in paths if os.path.lexists(copy.in_work_tree(path))]
    moved_to = _find_moved_links(copy, paths) if paths else {}

    notices = []
    set_aside = {}  # the new absolute path of each live entry
    for path in paths:
        live = copy.in_work_tree(path)
        try:
            if os.path.islink(live) and path not in moved_to:  # such as `latest`, which has no data of its own
                os.unlink(live)
            else:
                set_aside[path] = _set_aside(live, label)
        except OSError as error:
            notices.append(f"{os.fsdecode(path)} stays as it is, since it cannot be moved: {error.strerror}")
    copy.forget_links(changed)

    for path, link in moved_to.items():
        if path in set_aside and _replace_link(link, set_aside[path]):
            del set_aside[path]
    copy.store.add_outputs(set(map(copy.relative, set_aside.values())))
    for path, location in set_aside.items():
        notices.append(f"a job replaced or removed {os.fsdecode(path)}: the old one is {os.fsdecode(location)}")
    return notices


def _set_aside(live: bytes, label: str) -> bytes:
    claimed = claim_beside(live, b"before-" + label.encode())
    try:
        rename_over_link(live, claimed)
    except OSError:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(claimed)
        raise
    return claimed


def _replace_link(link: bytes, entry: bytes) -> bool:
    """Returns False if the entry stays where it is, as on another file system. The link then leads there."""
    if not os.path.islink(link):  # the job has changed it again
        return False
    try:
        rename_over_link(entry, link)
    except OSError:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(link)
        with contextlib.suppress(OSError):
            os.symlink(entry, link)
        return False
    return True


def _find_moved_links(copy: FrozenCopy, paths: list[bytes]) -> dict[bytes, bytes]:
    """The absolute path that each of these links has now, where a breadth-first search finds one. Parents come first.

    The search starts from the jobs' new entries and from the live directories, and follows no other link.
    """
    sought = {copy.link_target(path): path for path in paths}
    live_paths = [path for path in copy.recorded_links() if not is_above_work_tree(path) and copy.is_live_link(path)]
    unvisited = deque(copy.in_copy(path) for path in new_entries(copy))
    unvisited += [copy.in_copy(path) + b"/." for path in sorted(live_paths)]
    found = {}
    entries_left = _MAX_SEARCHED_ENTRIES
    while unvisited and sought:
        location = unvisited.popleft()
        with contextlib.suppress(OSError):  # it is no directory, or a job has removed it
            if os.path.islink(location):
                path = sought.pop(os.readlink(location), None)
                if path is None:
                    continue
                found[path] = location
            with os.scandir(location) as listing:
                entries = list(islice(listing, entries_left))
            entries_left -= len(entries)
            unvisited += [entry.path for entry in entries if not entry.is_file(follow_symlinks=False)]
    return found
