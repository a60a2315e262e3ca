"""A host with a real systemd, logind and D-Bus: PID 1 of namespaces of its own, beneath this process's cgroup.

It sees the machine's files read-only. Of the machine's units it has only those named here, so it cleans no /tmp and
sets no sysctl.
"""

import contextlib
import glob
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import atf
from batchyard.daemon.slurmstepd.containment import cgroups

USERS = {"alice": 61301, "bob": 61302, "carol": 61303}
_SYSTEMD = "/lib/systemd/systemd"
_PROGRAMS = ("unshare", "nsenter", "setpriv", "runuser", "dbus-daemon", "systemd-run", "loginctl", "ip")
_BOOT = r"""
set -e
directory=$1
mount --bind "$directory" "$directory"
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/etc /run/work /run/units /run/dev
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work overlay /etc
for name in null zero urandom random full tty; do touch /run/dev/$name; mount --bind /dev/$name /run/dev/$name; done
mkdir -m 1777 /run/dev/shm /run/tmp
ln -s /proc/self/fd /run/dev/fd
mount --rbind /run/dev /dev
mount -t tmpfs tmpfs /dev/shm
(cd /lib/systemd/system
 cp -r dbus.socket dbus.service systemd-logind.service user@.service user-runtime-dir@.service user.slice /run/units)
for target in sysinit basic sockets shutdown; do echo '[Unit]' >/run/units/$target.target; done
printf '[Unit]\nWants=dbus.service systemd-logind.service\n' >/run/units/multi-user.target
mkdir /run/units/service.d
printf '[Service]\nStandardOutput=append:%s/journal\nLogNamespace=\n' "$directory" >/run/units/service.d/00-log.conf
mount --bind /run/units /lib/systemd/system
for empty in /etc/systemd /etc/slurm /etc/batchyard /lib/systemd/*-generators /var/lib /var/log; do
    [ ! -d $empty ] || mount -t tmpfs -o mode=755 tmpfs $empty
done
mkdir /etc/systemd/system /etc/systemd/logind.conf.d
printf '[Login]\nRemoveIPC=yes\nKillUserProcesses=no\nUserStopDelaySec=0\n' >/etc/systemd/logind.conf
printf 'auth sufficient pam_rootok.so\naccount required pam_permit.so\nsession required pam_systemd.so\n' |
    tee /etc/pam.d/systemd-user | sed '$s/$/ class=user/' >/etc/pam.d/runuser-l  # as sshd's, though it has no terminal
cat "$directory/passwd" >>/etc/passwd
rm -f /etc/machine-id /etc/hostname
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
echo head >/proc/sys/kernel/hostname
echo '127.0.0.1 localhost head' >/etc/hosts
ip link set lo up
mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --bind -o ro /proc/sys /proc/sys
mount -o remount,bind,ro /
exec env -i container=test setpriv --bounding-set=-sys_module,-sys_time,-sys_boot,-sys_rawio \
    /lib/systemd/systemd --unit=multi-user.target --log-target=null
"""


def _skip_unless_available():
    if os.getuid() != 0:
        pytest.skip("needs root")
    if missing := [program for program in (_SYSTEMD, *_PROGRAMS) if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if not glob.glob("/lib*/**/security/pam_systemd.so") + glob.glob("/lib*/security/pam_systemd.so"):
        pytest.skip("needs pam_systemd")
    if not os.path.exists("/usr/lib/systemd/user/dbus.socket"):
        pytest.skip("needs a D-Bus for each user (dbus-user-session)")
    atf.require_other_users()


class Host:
    def __init__(self, directory, pid):
        self.directory = directory
        self._enter = f"nsenter -t {pid} -a"

    def control(self, line, **options):
        """Runs a line from outside every unit, as for systemctl."""
        return atf.run_command(f"{self._enter} sh -c {shlex.quote(line)}", **{"fatal": True} | options)

    def run(self, line, **options):
        """Runs a line as root, in a service that ends with the line."""
        return self._in_service("sh", "-c", self._with_commands(line), **options)

    def login(self, user, line, **options):
        """Runs a line in a login session, which is logged out of when the line ends."""
        return self._in_service("runuser", "-l", user, "-c", self._with_commands(line), **options)

    def _with_commands(self, line):
        """Wraps a line so that it finds the commands. It goes by a file, since systemd would expand its variables."""
        script = Path.cwd() / f"line-{os.urandom(4).hex()}"
        script.write_text(f"cd {Path.cwd()}; export TMPDIR=/run/tmp PATH={Path(sys.executable).parent}:$PATH\n{line}\n")
        script.chmod(0o644)
        print(f"{script.name}: {line}")
        return f". {script}"

    def _in_service(self, *words, **options):
        return self.control(f"systemd-run --quiet --wait --pipe --collect {shlex.join(words)}", **options)


@contextlib.contextmanager
def booted(directory):
    """Gives a running Host, which may write only to this directory."""
    _skip_unless_available()
    try:
        cgroup = Path(cgroups.parent_for_jobs(cgroups.V2, ""), f"test-systemd-{os.getpid()}")
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"needs a cgroup v2 of its own: {error}")
    for user, uid in USERS.items():
        (directory / user).mkdir()
        os.chown(directory / user, uid, uid)
    passwd_lines = (f"{user}:x:{uid}:{uid}::{directory / user}:/bin/sh\n" for user, uid in USERS.items())
    (directory / "passwd").write_text("".join(passwd_lines))
    # Only PID 1 may be in the cgroup, or systemd could not hand its controllers down.
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount", "--mount-proc", "--net", "--ipc", "--uts"]
    line = f'echo 0 >{cgroup}/cgroup.procs && exec unshare --cgroup sh -c "$0" boot {directory}'
    with open(directory / "boot", "w") as log:
        starter = subprocess.Popen(
            [*unshare, "sh", "-c", line, _BOOT],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield _await_boot(directory, starter, cgroup)
    finally:
        starter.kill()
        starter.wait()
        atf.repeat_until(lambda: "populated 0" in cgroups.read(cgroup, "cgroup.events"), fatal=True)
        cgroups.remove(cgroup)


def _await_boot(directory, starter, cgroup):
    def systemd_pids():
        return [child.pid for child in psutil.Process(starter.pid).children() if child.name() == "systemd"]

    atf.repeat_until(lambda: starter.poll() is not None or systemd_pids(), fatal=True)
    if starter.poll() is not None:
        pytest.skip(f"systemd cannot be given namespaces here: {(directory / 'boot').read_text().strip()}")
    host = Host(directory, systemd_pids()[0])

    def logind_is_up():
        return not host.control("systemctl is-active systemd-logind", fatal=False, quiet=True)["exit_code"]

    atf.repeat_until(logind_is_up, fatal=True)
    return host
