"""Where a cluster's configuration and commands are, and the name that its sockets take from the first."""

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
    return os.uname().nodename.partition(".")[0]


def _personal_root() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    return os.path.join(state, "batchyard")


def boot_link() -> str:
    """The link to the personal cluster's folder that stands for this host until it reboots, whatever it is called.

    Containers share their host's boot id, so the network namespace is part of the name.
    """
    with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
        boot = file.read().decode().strip()
    return os.path.join(_personal_root(), f".boot-{boot}-{os.stat('/proc/self/ns/net').st_ino}")


def personal_directory() -> str:
    """The folder of the cluster that starts by itself. A home may be shared between hosts, so each has its own."""
    try:
        name = os.readlink(boot_link())
    except OSError:
        name = short_hostname()
    return os.path.join(_personal_root(), name)


def conf_in(folder: str) -> str:
    return os.path.join(folder, "etc", "slurm.conf")


def named_conf() -> str | None:
    """Jobs get BATCHYARD_CONF too, so that it survives tools that remove every SLURM_* variable."""
    named = os.environ.get("SLURM_CONF") or os.environ.get("BATCHYARD_CONF")
    return named or (SYSTEM_CONF if os.path.exists(SYSTEM_CONF) else None)


def find_real_slurm_conf() -> str | None:
    """The conf of a Slurm cluster that this host belongs to, if there is one."""
    return next(filter(os.path.exists, _SLURM_CONFS), None)


def find_conf() -> str:
    return named_conf() or conf_in(personal_directory())


def installed_command(program: str) -> str:
    """Another program of the installation that this one belongs to."""
    return os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), program)


def socket_name(conf: str) -> str:
    """The start of the abstract socket names of the cluster that this conf file describes."""
    return "batchyard/" + digest(os.fsencode(os.path.realpath(conf)), 12).hex()


def forkserver_address(conf: str, uid: int) -> str:
    """Of the accelerator that this user runs for the cluster."""
    return f"\0{socket_name(conf)}/warm-{uid}"
