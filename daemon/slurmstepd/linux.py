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
MPOL_PREFERRED = 1
MPOL_BIND = 2
_MS_REC = 16384
_MS_SLAVE = 1 << 19
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_CAPABILITY_VERSION_3 = 0x20080522
_BPF_SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}
_SET_MEMPOLICY_SYSCALL = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261, "s390x": 270}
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


def mount(source: str | None, target: str, flags: int, file_system: str = "") -> None:
    encoded_source = None if source is None else os.fsencode(source)
    result = _libc.mount(encoded_source, os.fsencode(target), file_system.encode(), ctypes.c_ulong(flags), None)
    _checked(result, f"mount {target}")


def bind_mount(source: str, target: str) -> None:
    mount(source, target, MS_BIND)


def unshare_mounts() -> None:
    """Later mounts of this process stay its own. An ordinary user also gets a user namespace, with the same ids."""
    if os.getuid() == 0:
        _checked(_libc.unshare(_CLONE_NEWNS), "unshare")
        mount(None, "/", _MS_REC | _MS_SLAVE)
    else:
        unshare_user(os.getuid(), os.getgid())


def unshare_user(uid: int, gid: int) -> None:
    """Make a user namespace in which this process has these ids and there are no others, and a mount namespace."""
    files = {"setgroups": "deny", "uid_map": f"{uid} {os.getuid()} 1", "gid_map": f"{gid} {os.getgid()} 1"}
    _checked(_libc.unshare(_CLONE_NEWNS | _CLONE_NEWUSER), "unshare")
    for name, text in files.items():
        with open(f"/proc/self/{name}", "wb") as file:
            file.write(text.encode())
    mount(None, "/", _MS_REC | _MS_SLAVE)


def join_namespaces(pid: int) -> None:
    """Enter that process's user and mount namespaces, and its working directory. No module can be imported then."""
    with contextlib.ExitStack() as stack:

        def open_entry(name: str, flags: int) -> int:
            fd = os.open(f"/proc/{pid}/{name}", flags)
            stack.callback(os.close, fd)
            return fd

        namespaces = [open_entry(f"ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]
        work_dir = open_entry("cwd", os.O_PATH)
        for namespace in namespaces:
            setns(namespace)
        os.fchdir(work_dir)


def close_standard_streams() -> None:
    """/dev/null takes their places, so that no later file gets their numbers."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    os.close(null)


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


def set_memory_policy(mode: int, numa_mask: int) -> None:
    word_bits = 8 * ctypes.sizeof(ctypes.c_ulong)
    words = [(numa_mask >> shift) % (1 << word_bits) for shift in range(0, numa_mask.bit_length(), word_bits)]
    mask = (ctypes.c_ulong * len(words))(*words)
    bit_count = ctypes.c_ulong(len(words) * word_bits + 1)  # the kernel reads one bit fewer than it is told
    number = _SET_MEMPOLICY_SYSCALL.get(os.uname().machine, -1)
    _checked(_libc.syscall(number, mode, mask, bit_count), "set_mempolicy")


def bpf(command: int, attributes: bytes) -> int:
    number = _BPF_SYSCALL.get(os.uname().machine, -1)  # the kernel answers -1 with ENOSYS
    buffer = ctypes.create_string_buffer(attributes, _BPF_ATTRIBUTES_SIZE)
    return _checked(_libc.syscall(number, command, buffer, _BPF_ATTRIBUTES_SIZE), "bpf")
