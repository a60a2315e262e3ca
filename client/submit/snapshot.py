"""--snapshot: takes the snapshot for a batch job, and turns the job's paths to the copy. client/snapshot/ has the rest.

A job's working directory stays the live one in its JobSpec, so its output files go where they would without the option.
The node starts the script in the copy's counterpart of that directory.

A job that is submitted from inside a copy belongs to that snapshot, with or without the option. It would otherwise run
in the copy without holding its lock.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.client.errors import Failure
from batchyard.client.snapshot import lifetime
from batchyard.client.snapshot.capture import capture
from batchyard.client.snapshot.frozen_copy import FrozenCopy
from batchyard.client.snapshot.git import Git, NoWorkTree
from batchyard.client.snapshot.job_files import show_new_entries
from batchyard.client.snapshot.selection import LOG_SUFFIXES
from batchyard.client.snapshot.store import SnapshotStore
from batchyard.client.submit.batch import BatchJob
from batchyard.client.submit.context import SubmitContext
from batchyard.sched.model.environment import Variables
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.snapshot import COPY_PATH, Snapshot, is_within, live_path

# These name the user's own places, even if those are in the work tree.
_LIVE_VARIABLES = ("HOME", "OLDPWD", "SLURM_CONF", "BATCHYARD_CONF", "TMPDIR")
_PATH_IN_VARIABLE = re.compile(r"(?:^|(?<=:))/[^:]*")
_PATH_IN_ARGUMENT = re.compile(r"(?:^|(?<==))/.*", re.DOTALL)
_PATH_IN_SCRIPT = re.compile(r"""(?<![^\s"'=:(<])(?P<home>~|\$HOME|\$\{HOME\})?(?P<path>/[^\s"';:|&()<>\0]*)""")
_STARTUP_DIRECTORY = re.compile(r"batchyard-\d+/copies/[0-9a-f]+/python$")  # of any copy
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_TAKES_LINKS_AS_FILES = re.compile(
    r"(?<![\w./-])(?P<command>find(?![ \t]+-[LH])|tar|du|cp(?=[ \t]+-[a-z]*[arR]))[ \t](?P<arguments>[^\n;|&()<>`\0]*)"
)
_MAX_CHECKED_PATHS = 1000  # in one script
_MAX_CHECKED_ARGUMENTS = 20  # of one command
_PLACEHOLDER = re.compile(rb"(%\d*[AabJjNnrSstux])")
_NUMBER_PLACEHOLDERS = (b"A", b"a", b"b", b"J", b"j", b"n", b"r", b"t")


class JobInNewSnapshot(NamedTuple):
    spec: JobSpec
    arguments: list[str]
    variables: Variables


class SnapshotTaker:
    """Gives jobs their snapshots. The jobs of one taker share one snapshot of each work tree."""

    def __init__(self, context: SubmitContext) -> None:
        self._context = context
        self._git = Git(context.environ)
        self._work_trees: dict[bytes, bytes] = {}  # by a directory in them
        self._copies: dict[bytes, FrozenCopy] = {}  # by work tree

    def freeze(self, job: BatchJob) -> BatchJob:
        """For a job that `needs_snapshot`."""
        spec = replace(job.spec, work_dir=live_path(job.spec.work_dir))
        with _as_failure():
            if copy := self._inherited_copy(job.spec.work_dir):
                show_new_entries(copy, self._git)  # the submitting job may have just made the directory
            elif "snapshot" in job.values:
                copy = self._copy_for(spec)
            else:
                return job._replace(spec=spec)
        if not job.values.get("quiet"):
            commands = _COMMENT_LINE.sub("", os.fsdecode(job.script))
            self._warn_of_live_paths(commands, copy)
            self._warn_of_unfollowed_links(commands, spec.work_dir, copy)
        return job._replace(
            spec=replace(spec, snapshot=copy.snapshot),
            arguments=[_adapt_argument(argument, copy) for argument in job.arguments],
            adapt_variables=partial(_adapt_variables, copy=copy),
        )

    def retake(self, spec: JobSpec, arguments: list[str], variables: Variables) -> JobInNewSnapshot:
        """Give a job that is to run again a snapshot of its work tree as that is now, in place of any that it had."""
        with _as_failure():
            work_dir = _real_live_path(spec.work_dir)
            try:
                work_tree = self._work_tree_of(work_dir)
            except NoWorkTree:
                if not spec.snapshot:
                    raise
                work_tree = self._work_tree_of(spec.snapshot.work_tree)  # which the job was submitted from
            copy = self._capture(spec, work_dir, work_tree)
        return JobInNewSnapshot(
            spec=replace(spec, snapshot=copy.snapshot),
            arguments=[_adapt_argument(argument, copy) for argument in arguments],
            variables=_adapt_variables(variables, copy),
        )

    def _inherited_copy(self, directory: bytes) -> FrozenCopy | None:
        """The copy that the directory is in; but not for a user who has only followed a link to a job's output."""
        match = COPY_PATH.match(directory)
        if not match:
            return None
        store = SnapshotStore(match["store"])
        copy = FrozenCopy(store.snapshot(match["name"], store.read_manifest(match["name"])))
        is_among_frozen_files = copy.relative(live_path(directory)) in copy.frozen_directories
        return copy if is_among_frozen_files or "SLURM_JOB_ID" in self._context.environ else None

    def _copy_for(self, spec: JobSpec) -> FrozenCopy:
        """Of the work tree that the job runs in, or else of the one that it is submitted from."""
        work_dir = _real_live_path(spec.work_dir)
        submit_dir = os.fsencode(self._context.absolute_path("."))
        enclosing = self._inherited_copy(submit_dir)
        if enclosing and is_within(work_dir, enclosing.snapshot.work_tree):
            return enclosing
        try:
            work_tree = self._work_tree_of(work_dir)
        except NoWorkTree:
            if enclosing:
                return enclosing
            work_tree = self._work_tree_of(_real_live_path(submit_dir))
        return self._capture(spec, work_dir, work_tree)

    def _capture(self, spec: JobSpec, work_dir: bytes, work_tree: bytes) -> FrozenCopy:
        store = SnapshotStore.create(work_tree, self._git)
        store.add_log_patterns(set(_log_patterns(spec, work_dir, work_tree)))
        if work_tree not in self._copies:
            copy = FrozenCopy(capture(self._git, work_tree, store))
            lifetime.ensure_copy(copy, self._git)
            lifetime.remove_idle_copies(store, work_tree)
            self._copies[work_tree] = copy
        return self._copies[work_tree]

    def _work_tree_of(self, directory: bytes) -> bytes:
        # An earlier job may be going to make the directory, or may have it in its copy.
        while not os.path.isdir(directory) or os.path.realpath(directory) != directory:
            directory = os.path.dirname(directory)
        if directory not in self._work_trees:
            self._work_trees[directory] = self._git.work_tree_of(directory)
        return self._work_trees[directory]

    def _warn_of_live_paths(self, commands: str, copy: FrozenCopy) -> None:
        """The text of a script is never rewritten, since only its interpreter knows what a word in it means."""
        for match in islice(_PATH_IN_SCRIPT.finditer(commands), _MAX_CHECKED_PATHS):
            home = self._context.environ.get("HOME", "") if match["home"] else ""
            path = home + match["path"]
            if _frozen_path(path, copy) != path:
                self._context.warn(
                    f"the script names {match[0]}, which is not frozen: use a relative path, or $SLURM_SUBMIT_DIR"
                )
                return

    def _warn_of_unfollowed_links(self, commands: str, work_dir: bytes, copy: FrozenCopy) -> None:
        for match in islice(_TAKES_LINKS_AS_FILES.finditer(commands), _MAX_CHECKED_PATHS):
            for word in match["arguments"].split()[:_MAX_CHECKED_ARGUMENTS]:
                name = word.strip("\"'").removesuffix("/")
                path = os.path.normpath(os.path.join(work_dir, os.fsencode(name)))
                if not name.endswith(".") and not os.path.isabs(name) and _is_linked_directory(path, copy):
                    problem = f"the job reaches {name} through a link, which {match['command']} may not follow"
                    self._context.warn(f"{problem}: to mean what is in it, write {name}/.")
                    return


def _is_linked_directory(live: bytes, copy: FrozenCopy) -> bool:
    path = copy.relative(live)
    is_among_frozen_files = os.path.dirname(path) in copy.frozen_directories
    return is_among_frozen_files and path not in copy.frozen_directories and os.path.isdir(live)


def restore_copy(snapshot: Snapshot) -> None:
    """Make sure that the snapshot's copy exists, for a job that is to run again. Raises Failure if it cannot."""
    if not os.path.exists(snapshot.manifest):
        raise Failure(f"the job's snapshot is gone: there is no {os.fsdecode(snapshot.manifest)}")
    with _as_failure():
        lifetime.ensure_copy(FrozenCopy(snapshot), Git({}))


def adapt_environment(variables: Variables, snapshot: Snapshot) -> Variables:
    """The variables for a job of this snapshot. Adapting them twice changes nothing more."""
    with _as_failure():
        return _adapt_variables(variables, FrozenCopy(snapshot))


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        subject = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        raise Failure(f"--snapshot: {subject}{error.strerror}") from None


def _real_live_path(path: bytes) -> bytes:
    """Resolving a live path may lead into a copy, if a running job has made the directory."""
    return live_path(os.path.realpath(live_path(path)))


# From live paths to frozen ones


def _frozen_path(path: str, copy: FrozenCopy) -> str:
    """The copy's counterpart of an absolute path, if that is a frozen file or has any. Otherwise the live path."""
    live = live_path(os.fsencode(path))  # it may be in an older copy
    relative = copy.relative(os.path.realpath(live))
    is_frozen = relative in copy.files or relative in copy.frozen_directories
    result = os.fsdecode(copy.in_copy(relative) if is_frozen else live)
    return os.path.join(result, "") if path.endswith("/") else result


def _adapt_argument(argument: str, copy: FrozenCopy) -> str:
    return _PATH_IN_ARGUMENT.sub(lambda match: _frozen_path(match[0], copy), argument)


def _adapt_variables(variables: Variables, copy: FrozenCopy) -> Variables:
    adapted = dict(variables)
    for name, value in variables.items():
        if name not in _LIVE_VARIABLES:
            adapted[name] = _PATH_IN_VARIABLE.sub(lambda match: _frozen_path(match[0], copy), value)
    if submit_dir := variables.get("SLURM_SUBMIT_DIR"):  # scripts go there, so it is turned even if it is ignored
        real_path = _real_live_path(os.fsencode(submit_dir))
        if is_within(real_path, copy.snapshot.work_tree):
            adapted["SLURM_SUBMIT_DIR"] = os.fsdecode(copy.snapshot.path_in_copy(real_path))
    python_path = adapted["PYTHONPATH"].split(":") if adapted.get("PYTHONPATH") else []
    users_path = [entry for entry in python_path if not _STARTUP_DIRECTORY.search(entry)]
    adapted["PYTHONPATH"] = ":".join([os.fsdecode(copy.python_directory), *users_path])
    return adapted


def _log_patterns(spec: JobSpec, work_dir: bytes, work_tree: bytes) -> Iterator[bytes]:
    """Regular expressions for the paths, relative to the work tree, of the job's output and error files."""
    for pattern in (spec.stdout, spec.stderr):
        path = os.path.normpath(os.path.join(work_dir, pattern))
        if not pattern or not is_within(path, work_tree) or path.endswith(LOG_SUFFIXES):
            continue
        parts = _PLACEHOLDER.split(os.path.relpath(path, work_tree))
        yield b"".join(_part_as_expression(part, spec) for part in parts)


def _part_as_expression(part: bytes, spec: JobSpec) -> bytes:
    if not _PLACEHOLDER.fullmatch(part):
        return re.escape(part)
    if part.endswith(b"x"):
        return re.escape(spec.name.encode())
    return rb"\d+" if part.endswith(_NUMBER_PLACEHOLDERS) else rb"[\w-]+"
