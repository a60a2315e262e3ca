"""The record of a frozen copy of a git work tree, from which a job of `sbatch --snapshot` runs."""

from batchyard.conf.records import Record


class Snapshot(Record, frozen=True):
    commit: str = ""  # the work tree's HEAD; empty if it had no commit yet
    has_changes: bool = False  # the work tree differed from that commit
    directory: bytes = b""  # of the copy
