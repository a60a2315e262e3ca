"""The subcommands about slurmdbd itself. The controller does its work here, and so answers for it."""

import time
from collections.abc import Sequence

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import CommandSession
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.views.escaping import printable
from batchyard.conf.values.times import format_time
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.calls import Ping
from batchyard.sched.model.replies import Done

# `show configuration` first prints the keys of slurm.conf that begin with these.
_CONFIG_PREFIXES = (
    "Accounting",
    "AuthType",
    "ClusterName",
    "MessageTimeout",
    "PrivateData",
    "SLURM_",
    "SlurmUser",
)
_HISTORY_KINDS = ("Event", "Job", "Resv", "Step", "Suspend", "TXN", "Usage")


def ping(session: CommandSession) -> None:
    context = session.context()
    host = context.configuration.settings.controller_host
    began = time.monotonic()
    context.rpc.call(Ping(), Done)
    microseconds = round((time.monotonic() - began) * 1e6)
    if "json" not in session.values:
        write_lines([f"slurmdbd(primary) at {host} is UP"])
        return
    answer = {"hostname": host, "responding": True, "latency": microseconds, "primary": True, "status": "No error"}
    write_lines(context.json_lines(session.argv, {"pings": [answer]}))


def show_config(session: CommandSession, words: Sequence[str]) -> None:
    if words:
        raise Failure("show configuration takes no conditions")
    context = session.context()
    server_conf = _server_conf(context)
    if "json" in session.values:
        write_lines(context.json_lines(session.argv, {"slurmdbd_conf": server_conf}))
        return
    lines = [f"Configuration data as of {format_time(context.now)}"]
    lines += [
        _config_line(key, value) for key, value in context.configuration.shown if key.startswith(_CONFIG_PREFIXES)
    ]
    lines += ["", "SlurmDBD configuration:"]
    lines += [_config_line(key, value) for key, value in sorted(server_conf.items())]
    write_lines(lines)


def _config_line(key: str, value: object) -> str:
    return printable(f"{key:<22} = {value}")


def _server_conf(context: CommandContext) -> dict[str, object]:
    """Return what slurmdbd.conf would say of the controller."""
    settings = context.configuration.settings
    return {
        "AllowNoDefAcct": "no",
        "BOOT_TIME": format_time(context.configuration.boot_time),
        "DbdAddr": settings.controller_address,
        "DbdHost": settings.controller_host,
        "DbdPort": settings.controller_port,
        **{f"Purge{kind}After": "NONE" for kind in _HISTORY_KINDS},
        "SLURMDBD_VERSION": SLURM_VERSION,
        "StorageLoc": settings.state_save_location,
        "TrackWCKey": "yes" if tracks_wckeys(context) else "no",
    }


def tracks_wckeys(context: CommandContext) -> bool:
    """WCKeys are always recorded. This says whether the site uses them, and so whether listings show them."""
    configuration = context.configuration
    is_set = dict(configuration.shown).get("TrackWCKey", "").lower() in ("1", "yes", "true")
    return is_set or "wckeys" in configuration.settings.enforce


def show_runaway_jobs(session: CommandSession, _: Sequence[str]) -> None:
    """The queue and the history are one store, so the history never has a running job that the queue lacks."""
    write_lines([printable(f"Runaway Jobs: No runaway jobs found on cluster {session.context().cluster_name}")])
