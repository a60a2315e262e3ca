"""sbatch as the Python API runs it: any number of jobs in, their ids out."""

import contextlib
import os
import sys
from typing import Annotated

from msgspec import Meta

from batchyard.cli import sbatch
from batchyard.cli.common import allocation
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import new_token
from batchyard.client.submit.directives.script import directives
from batchyard.client.transport.bulk import Order, Receipt
from batchyard.client.transport.codec import MalformedMessage, decoder, encode
from batchyard.client.values import parse_text
from batchyard.client.views.escaping import printable
from batchyard.sched.model.calls import SubmitJob
from batchyard.sched.model.replies import JobSubmitted, Refusal

_NO_JOB = "help", "usage", "version", "wrap"
_HEADER = 64 << 10  # how far into a program to look for #SBATCH lines


class _Collector(Console):
    def __init__(self) -> None:
        super().__init__("sbatch")
        self.warnings: dict[str, None] = {}

    def say(self, line: str, level: str = "") -> None:
        self.warnings[parse_text(printable(line))] = None


def main(console: Console) -> int:
    try:
        orders: list[Order] = decoder(Annotated[list[Order], Meta(min_length=1)])(sys.stdin.buffer.read())
    except MalformedMessage:
        raise Failure("that option is only for batchyard's Python API") from None
    sys.stdout.buffer.write(encode(_submit(orders, console)))
    sys.stdout.buffer.flush()
    return 0


def _submit(orders: list[Order], console: Console) -> Receipt:
    """Nothing is submitted unless all of them can be read."""
    collector, requests, shared = _Collector(), [], dict[bytes, bytes]()
    clusters = {}
    for index, order in enumerate(orders):
        try:
            batch = _read(order, collector)
            added = {os.fsdecode(name): os.fsdecode(value) for name, value in order.environment.items()}
            blobs = tuple(shared.setdefault(blob, blob) for blob in sbatch.payload(batch, added))
        except Failure as failure:
            return Receipt([None] * len(orders), {index: parse_text(": ".join(failure.lines))}, [])
        requests.append((SubmitJob(new_token(), batch.spec), blobs))
        clusters[batch.fields.get("clusters")] = batch.fields
    cluster, *_ = [allocation.cluster_for(fields, console) for fields in clusters.values()]
    jobs, problems = list[int | None](), {}
    for index, answer in enumerate(cluster.call_each(requests)):
        jobs.append(answer.job if isinstance(answer, JobSubmitted) else None)
        if isinstance(answer, Refusal):
            problems[index] = ": ".join(filter(None, (answer.message, answer.detail)))
        elif isinstance(answer, JobSubmitted) and answer.warning:
            collector.warn(answer.warning)
    return Receipt(jobs, problems, list(collector.warnings))


def _read(order: Order, console: Console) -> sbatch.Batch:
    options = list(map(os.fsdecode, order.options))
    given, stray = sbatch.COMMAND.scan(options)
    if stray:
        raise Failure(f"{stray[0]!r} is not one of sbatch's options")
    for name in given.keys() & _NO_JOB:
        raise Failure(f"--{name} cannot be used from Python")
    operands = map(os.fsdecode, (order.name, *order.arguments))
    batch = sbatch.read_batch([*options, "--", *operands], console, order.text)
    if "test-only" in batch.values:
        raise Failure("--test-only cannot be used from Python")
    if batch.values.get("wait"):
        console.warn("--wait has no effect: use Cluster.wait")
    if order.text:
        _warn_of_hidden_directives(order, console)
    return batch


def _warn_of_hidden_directives(order: Order, console: Console) -> None:
    """As in Batch("./job.sh"), which runs that script and does not submit it."""
    words = (order.text or b"").removeprefix(b"#!/bin/sh\n").split(maxsplit=2)[:2]
    for path in filter(os.path.isfile, {order.name, *words}):
        with contextlib.suppress(OSError, Failure), open(path, "rb") as file:
            if next(directives(file.read(_HEADER), "", "#SBATCH"), None):
                name = os.fsdecode(path)
                console.warn(f"the #SBATCH lines of {name} do not count, since it is run: submit Path({name!r})")
