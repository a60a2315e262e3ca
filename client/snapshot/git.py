"""The questions that snapshots put to git. None of them changes the user's index, refs or objects."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from batchyard.client.errors import Failure

# git sets these for its hooks. They would point every command at one repository, whatever its directory.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_PREFIX")
_WITHOUT_OPTED_OUT = ":(exclude,attr:-snapshot)"
_UNTRACKED_TAG = b"?"


class NoWorkTree(Failure):
    """The directory is not in a git work tree."""


class ListedFile(NamedTuple):
    path: bytes  # relative to the work tree
    is_tracked: bool


class Git:
    """Every method raises Failure."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = {name: value for name, value in environ.items() if name not in _REPOSITORY_VARIABLES}
        self._environ["GIT_OPTIONAL_LOCKS"] = "0"  # or `git status` would rewrite the index
        self._environ["LC_ALL"] = "C"  # for the messages that are matched

    def work_tree_of(self, directory: bytes) -> bytes:
        """The real path of the top of the work tree."""
        return self._run(directory, "rev-parse", "--show-toplevel").removesuffix(b"\n")

    def head(self, work_tree: bytes) -> str:
        """Empty if there is no commit yet."""
        return self._run(work_tree, "rev-parse", "--revs-only", "HEAD").decode().strip()

    def common_directory(self, work_tree: bytes) -> bytes:
        """Where the repository keeps its objects, refs and configuration."""
        return os.path.join(work_tree, self._run(work_tree, "rev-parse", "--git-common-dir").removesuffix(b"\n"))

    def has_tracked_changes(self, work_tree: bytes) -> bool:
        return bool(self._run(work_tree, "status", "--porcelain", "--untracked-files=no"))

    def unignored_files(self, work_tree: bytes) -> Iterator[ListedFile]:
        """Without those that have the attribute `-snapshot`. A submodule or a nested repository is one entry."""
        listing = self._run(work_tree, "ls-files", "-z", "-t", "-co", "--exclude-standard", "--", _WITHOUT_OPTED_OUT)
        for entry in listing.split(b"\0")[:-1]:
            tag, _, path = entry.partition(b" ")
            yield ListedFile(path.removesuffix(b"/"), is_tracked=tag != _UNTRACKED_TAG)

    def ignored_paths(self, work_tree: bytes) -> list[bytes]:
        """An ignored directory is one entry."""
        listing = self._run(work_tree, "ls-files", "-z", "-o", "--ignored", "--exclude-standard", "--directory")
        return [path.removesuffix(b"/") for path in listing.split(b"\0")[:-1]]

    def ignores_new_files(self, work_tree: bytes, directories: list[bytes]) -> set[bytes]:
        """Those of the directories in which a new file would be ignored, whatever its name."""
        probes = {b"./" + directory + b"/a new file": directory for directory in directories}
        ignored = self._run(work_tree, "check-ignore", "--no-index", "-z", "--stdin", stdin=b"\0".join(probes))
        return {probes[probe] for probe in ignored.split(b"\0")[:-1]}

    def fill_index(self, copy: bytes) -> None:
        """Give a copy, which has a HEAD of its own, the index of that commit."""
        self._run(copy, "read-tree", "--no-sparse-checkout", "HEAD")

    def _run(self, directory: bytes, *arguments: str, stdin: bytes = b"") -> bytes:
        command: list[str | bytes] = ["git", "-C", directory, *arguments]
        try:
            done = subprocess.run(command, env=self._environ, input=stdin, capture_output=True)
        except OSError as error:
            raise Failure(f"--snapshot cannot run git: {error.strerror}") from None
        found_nothing = done.returncode == 1 and not done.stderr  # as check-ignore says it
        if done.returncode == 0 or found_nothing:
            return done.stdout
        problem, _, _ = os.fsdecode(done.stderr).partition("\n")
        if "not a git repository" in problem or "must be run in a work tree" in problem:
            raise NoWorkTree(f"--snapshot needs a git work tree, and {os.fsdecode(directory)} is not in one")
        raise Failure(f"--snapshot: git {arguments[0]}: {problem.removeprefix('fatal: ')}")
