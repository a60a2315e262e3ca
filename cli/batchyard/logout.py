"""Where the personal cluster's daemons must run to outlive a logout, under systemd.

A process starts in the cgroup of its parent: a login session's scope, a terminal's unit or some service. systemd kills
it with that unit, whatever it does to detach itself. A scope of the user's own manager is independent of all three,
but that manager stops at the last logout unless the user lingers.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from batchyard.client import systemd

_DESCRIPTION = "Personal batchyard cluster"
_SESSION_SCOPE = re.compile(r"/session-\w+\.scope$", re.MULTILINE)


class DaemonScope(NamedTuple):
    """Where the daemons are started. By default they stay in the cgroup of the command that starts them."""

    wrapper: tuple[str, ...] = ()  # a command that starts a daemon in a scope of its own
    warning: str = ""  # why the cluster will not outlive a logout, if it will not


def choose_daemon_scope() -> DaemonScope:
    if not systemd.manages_this_process():
        return DaemonScope()
    uid = os.getuid()
    lingers = systemd.query("loginctl", "show-user", "--value", "--property=Linger", str(uid)) == "yes"
    outlives_session = _session_keeps_its_processes()
    if outlives_session and not lingers:
        return DaemonScope()
    scope = tuple(systemd.scope_command(_DESCRIPTION))
    if uid != 0:  # cron and su leave the variable unset, or another user's
        scope = ("env", f"XDG_RUNTIME_DIR=/run/user/{uid}", *scope, "--user")
    manager_survives_logout = lingers or uid == 0
    scope_works = systemd.query(*scope, "true") is not None
    if not scope_works:
        if outlives_session:
            return DaemonScope()
        problem = "your personal cluster and its jobs will be killed when this session or service ends"
        if manager_survives_logout:
            return DaemonScope(warning=f"{problem}, because `systemd-run --scope` does not work for you here")
        return DaemonScope(warning=f"{problem}; to keep them, run `loginctl enable-linger` and start the cluster again")
    if manager_survives_logout:
        return DaemonScope(scope)
    problem = "your personal cluster and its jobs will be killed when you log out"
    return DaemonScope(scope, f"{problem}; to keep them, run `loginctl enable-linger`")


def _session_keeps_its_processes() -> bool:
    """Whether this is a login session whose processes logind leaves running, as it does on most distributions."""
    if not _SESSION_SCOPE.search(Path("/proc/self/cgroup").read_text(errors="replace")):
        return False
    return systemd.logind_setting("KillUserProcesses") == "no" and not systemd.logind_setting("KillOnlyUsers")
