"""Reads the inputs, replays them under a progress bar, and prints the report."""

import gc
import sys

import click
from msgspec import json

from batchyard.cli.common.console import write_lines
from batchyard.cli.simulate import report
from batchyard.cli.simulate.replay import TraceReplay
from batchyard.cli.simulate.trace import read_trace
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError
from batchyard.sched.model.accounts import AccountList, ListAccounts
from batchyard.sched.model.events import StoredState


def simulate(trace: str, conf: str, live_accounts: bool, as_json: bool) -> None:
    try:
        config = load(conf).config
    except ConfError as error:
        raise Failure(*str(error).splitlines()) from None
    stored = StoredState()
    if live_accounts:
        accounts = RpcClient().call(ListAccounts(), AccountList)
        stored = StoredState(entries=[*accounts.associations, *accounts.qos])
    jobs = read_trace(trace)
    gc.freeze()  # or every collection would walk the whole trace
    hidden = not sys.stderr.isatty()
    with click.progressbar(length=len(jobs), label="Jobs", file=sys.stderr, hidden=hidden, update_min_steps=50) as bar:
        result = TraceReplay(config, stored, bar.update).run(jobs)
    summary = report.summarize(result, config)
    write_lines([json.format(json.encode(summary)).decode()] if as_json else report.format_report(summary))
