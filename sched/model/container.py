"""The record of the container in which a job's script or a step's tasks run."""

from batchyard.conf.records import Record


class Container(Record, frozen=True):
    image: str = ""
