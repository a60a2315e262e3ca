"""Hides device files in a mount namespace. Without root this prevents accidents, but is no security boundary."""

import contextlib
import os
import sys
from collections.abc import Iterable

from batchyard.daemon.slurmstepd import linux

_NODEV, _REMOUNT, _BIND = 4, 32, 4096
_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOSUID | os.ST_NOEXEC  # a user namespace may not clear these
_SYSCTLS = "/proc/sys"
# The settings that keep an ordinary user from a usable user namespace: each one's value then, and what lifts it.
_RESTRICTIONS = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "give {python} an AppArmor profile with `userns,`"),
    "kernel.unprivileged_userns_clone": ("0", "set it to 1"),
    "user.max_user_namespaces": ("0", "raise it"),
}


def user_namespace_restriction() -> str:
    """Why this user may not be able to make one. The kernel's own error does not name the setting."""
    if os.getuid() == 0:
        return ""
    for name, (restrictive, remedy) in _RESTRICTIONS.items():
        with contextlib.suppress(OSError), open(os.path.join(_SYSCTLS, *name.split("."))) as file:
            if file.read().strip() == restrictive:
                remedy = remedy.format(python=os.path.realpath(sys.executable))
                return f"{name}={restrictive} restricts user namespaces, and root can {remedy}"
    return ""


def is_device(path: str) -> bool:
    return bool(os.stat(path).st_rdev)


def mask(denied: Iterable[str]) -> None:
    """For this process and all that it starts."""
    linux.unshare_mounts()
    for path in denied:
        # A device cannot be opened through a nodev mount, even by root. A stand-in file is made a device first.
        linux.bind_mount(path if is_device(path) else os.devnull, path)
        linux.mount(None, path, _REMOUNT | _BIND | _NODEV | os.statvfs(path).f_flag & _KEPT_FLAGS)
