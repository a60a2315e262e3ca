"""The system calls that Python's os module lacks."""

import contextlib
import ctypes
import os
import sys
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl

MS_NODEV = 4
MS_REMOUNT = 32
MS_BIND = 4096
_MS_REC = 16384
_MS_SLAVE = 1 << 19
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_CAPABILITY_VERSION_3 = 0x20080522
_BPF_SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}
_BPF_ATTRIBUTES_SIZE = 128
_SYSCTLS = "/proc/sys"


class _RestrictiveSysctl(NamedTuple):
    """A setting that keeps an ordinary user from a usable user namespace."""

    name: str
    value: str
    remedy: str


_RESTRICTIVE_SYSCTLS = (
    _RestrictiveSysctl(
        "kernel.apparmor_restrict_unprivileged_userns", "1", "give {python} an AppArmor profile with `userns,`"
    ),
    _RestrictiveSysctl("kernel.unprivileged_userns_clone", "0", "set it to 1"),
    _RestrictiveSysctl("user.max_user_namespaces", "0", "raise it"),
)


def _checked(result: int, call: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")
    return result


def become_subreaper() -> None:
    """From now on, a descendant whose parent ends becomes a child of this process, and not of init."""
    _checked(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl")


def set_process_name(name: bytes) -> None:
    _prctl(_PR_SET_NAME, name, 0, 0, 0)


def mount(source: str | None, target: str, flags: int) -> None:
    encoded_source = None if source is None else os.fsencode(source)
    _checked(_libc.mount(encoded_source, os.fsencode(target), None, ctypes.c_ulong(flags), None), f"mount {target}")


def bind_mount(source: str, target: str) -> None:
    mount(source, target, MS_BIND)


def unshare_mounts() -> None:
    """Later mounts of this process stay its own. An ordinary user also gets a user namespace, with the same ids."""
    uid = os.getuid()
    gid = os.getgid()
    if uid == 0:
        _checked(_libc.unshare(_CLONE_NEWNS), "unshare")
    else:
        _checked(_libc.unshare(_CLONE_NEWNS | _CLONE_NEWUSER), "unshare")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    mount(None, "/", _MS_REC | _MS_SLAVE)


def user_namespace_restriction() -> str | None:
    """The setting that keeps this user from making a user namespace, if any. The kernel's own error does not say."""
    if os.getuid() == 0:
        return None
    for sysctl in _RESTRICTIVE_SYSCTLS:
        with contextlib.suppress(OSError), open(os.path.join(_SYSCTLS, *sysctl.name.split("."))) as file:
            if file.read().strip() == sysctl.value:
                remedy = sysctl.remedy.format(python=os.path.realpath(sys.executable))
                return f"{sysctl.name}={sysctl.value} restricts user namespaces, and root can {remedy}"
    return None


def setns(fd: int) -> None:
    _checked(_libc.setns(fd, 0), "setns")


def drop_capabilities() -> None:
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    empty_sets = (ctypes.c_uint32 * 6)()
    _checked(_libc.capset(header, empty_sets), "capset")


def bpf(command: int, attributes: bytes) -> int:
    number = _BPF_SYSCALL.get(os.uname().machine, -1)  # the kernel answers -1 with ENOSYS
    buffer = ctypes.create_string_buffer(attributes, _BPF_ATTRIBUTES_SIZE)
    return _checked(_libc.syscall(number, command, buffer, _BPF_ATTRIBUTES_SIZE), "bpf")
