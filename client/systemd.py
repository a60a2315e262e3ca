"""What systemd says about this host, and the command that runs a program in a scope unit of its own."""

import os
import subprocess

_TIMEOUT = 10  # seconds


def manages_this_process() -> bool:
    """False inside a job too: a cluster that a job has started must stay within that job's cgroup."""
    return os.path.isdir("/run/systemd/system") and "SLURM_JOB_ID" not in os.environ


def query(*command: str) -> str | None:
    """The output of one of systemd's programs, or None if it fails."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).strip()


def logind_setting(name: str) -> str:
    """The value in force of a key of logind.conf. Empty where there is no logind."""
    return query("loginctl", "show-session", "--value", f"--property={name}") or ""


def scope_command(description: str, *options: str) -> list[str]:
    """Delegation leaves the scope's cgroups to us, and keeps systemd from stopping it when a job is OOM-killed."""
    properties = ["--property=Delegate=yes", "--property=TasksMax=infinity"]
    return ["systemd-run", "--scope", "--quiet", "--collect", f"--description={description}", *properties, *options]
