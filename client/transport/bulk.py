"""The messages between the Python API and the sbatch that submits for it, on that one's standard streams."""

from batchyard.conf.records import Record

FLAG = "--for-python"


class Order(Record, frozen=True):
    options: tuple[bytes, ...]
    name: bytes  # the script's file, or what to call its text
    text: bytes | None
    arguments: tuple[bytes, ...]
    environment: dict[bytes, bytes]


class Receipt(Record, frozen=True):
    jobs: list[int | None]  # for each order
    problems: dict[int, str]  # by order
    warnings: list[str]
