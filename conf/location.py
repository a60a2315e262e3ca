"""Where a cluster's configuration and commands are, and the names of its sockets.

The launcher imports this module, so it imports next to nothing.
"""

import os
import sys

from batchyard.conf.digest import digest

SYSTEM_CONF = "/etc/batchyard/slurm.conf"
# Where Slurm's packages, its own build and its configless mode keep the conf.
_SLURM_CONFS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)


def short_hostname() -> str:
    name, _, _domain = os.uname().nodename.partition(".")
    return name


def _personal_root() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    return os.path.join(state, "batchyard")


def boot_link() -> str:
    """A link to the personal cluster's directory, by which this host finds it until it reboots, even under a new name.

    Containers share their host's boot id, so the network namespace is part of the name.
    """
    with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
        boot = file.read().decode().strip()
    return os.path.join(_personal_root(), f".boot-{boot}-{os.stat('/proc/self/ns/net').st_ino}")


def personal_directory() -> str:
    """The directory of the cluster that starts by itself. A home may be shared between hosts, so each has its own."""
    try:
        name = os.readlink(boot_link())
    except OSError:
        name = short_hostname()
    return os.path.join(_personal_root(), name)


def conf_in(directory: str) -> str:
    """The conf of a cluster that keeps everything in one directory."""
    return os.path.join(directory, "etc", "slurm.conf")


def named_conf() -> str | None:
    """The conf that the environment names, or else the system's, if there is one.

    Jobs get BATCHYARD_CONF too, so that the name survives tools that remove every SLURM_* variable.
    """
    named = os.environ.get("SLURM_CONF") or os.environ.get("BATCHYARD_CONF")
    return named or (SYSTEM_CONF if os.path.exists(SYSTEM_CONF) else None)


def find_real_slurm_conf() -> str | None:
    """The conf of a Slurm cluster that this host belongs to, if there is one."""
    return next(filter(os.path.exists, _SLURM_CONFS), None)


def find_conf() -> str:
    """The conf that commands use. It need not exist."""
    return named_conf() or conf_in(personal_directory())


def installed_command(program: str) -> str:
    """Another program of the installation that this one belongs to."""
    return os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), program)


def socket_name(conf: str) -> str:
    """The start of the abstract socket names of the cluster that this conf file describes."""
    return "batchyard/" + digest(os.fsencode(os.path.realpath(conf)), 12).hex()


def forkserver_address(conf: str, uid: int) -> str:
    """The socket of the fork server that this user runs for the cluster."""
    return f"\0{socket_name(conf)}/warm-{uid}"
