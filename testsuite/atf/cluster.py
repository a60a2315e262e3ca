"""The private cluster of the current test module."""

import re
import signal
from pathlib import Path

import psutil

from atf.commands import repeat_until, run_batchyard, run_command, run_command_output

_RECORD_KEYS = ("name", "nodename", "nodetype", "partitionname")  # each begins a line of several fields


class Cluster:
    def __init__(self, root, constrain_devices):
        self.root = root
        self.directory = root / "cluster"
        self.started = False
        self.node_count = 1
        self.hardware = {"CPUs": 1, "RealMemory": 1000}
        self.uses_stand_in_ttys = False
        self.files = {
            "slurm": {
                "ClusterName": "test",
                "SlurmctldHost": "localhost",
                "SlurmctldPort": 0,
                "StateSaveLocation": self.directory / "state",
                "SlurmdSpoolDir": self.directory / "spool/%n",
                "SlurmctldPidFile": self.directory / "run/slurmctld.pid",
                "SlurmdPidFile": self.directory / "run/slurmd-%n.pid",
                "SlurmctldLogFile": self.directory / "log/slurmctld.log",
                "SlurmdLogFile": self.directory / "log/slurmd-%n.log",
                "SelectTypeParameters": "CR_CPU",
                "SlurmdParameters": "config_overrides",
                "PartitionName": {"main": {"Nodes": "ALL", "Default": "YES"}},
            },
            "gres": {},
            "cgroup": {"ConstrainDevices": "yes" if constrain_devices else "no"},
        }

    def write(self):
        (self.directory / "etc").mkdir(parents=True, exist_ok=True)
        nodes = {f"node[1-{self.node_count}]": {"NodeHostname": "localhost", **self.hardware}}
        for source, settings in self.files.items():
            if source == "slurm":
                settings = {"NodeName": nodes} | settings
            text = "".join(f"{line}\n" for line in _conf_lines(settings))
            if self.uses_stand_in_ttys:
                text = text.replace("/dev/tty", f"{self.root}/tty")
            (self.directory / f"etc/{source}.conf").write_text(text)

    def stop(self):
        if self.started:
            run_batchyard("down", "--dir", self.directory)


def _conf_lines(settings):
    for key, value in settings.items():
        if key.lower() in _RECORD_KEYS:
            for name, fields in value.items():
                yield " ".join(f"{field}={text}" for field, text in {key: name, **fields}.items())
        elif value is not None:
            yield f"{key}={value}"


current = None


def require_config_parameter(name, value, source="slurm"):
    """The value of a record such as `Name` or `PartitionName` is a dictionary of names and their keys."""
    current.files[source][name] = value


def require_config_parameter_includes(name, value, source="slurm"):
    present = [item for item in str(current.files[source].get(name, "")).split(",") if item and item != value]
    require_config_parameter(name, ",".join([*present, value]), source)


def set_config_parameter(name, value, source="slurm"):
    """Changes the running cluster. None removes the key."""
    require_config_parameter(name, value, source)
    current.write()
    run_command("scontrol reconfigure", fatal=True)


def require_nodes(count, requirements=()):
    current.node_count = count
    current.hardware |= dict(requirements)


def require_tty(number):
    """Tests use terminals as GPUs. A plain file stands in, since the real ones may be missing or closed to us."""
    current.uses_stand_in_ttys = True
    (current.root / f"tty{number}").touch()


def require_slurm_running():
    current.write()
    current.started = True
    start_daemons()


def start_daemons():
    """Starts the daemons that are not running."""
    run_batchyard("up", "--dir", current.directory)


def get_config_parameter(name, default=None):
    shown = run_command_output("scontrol show config", fatal=True, quiet=True)
    match = re.search(rf"(?im)^{re.escape(name)}\s*= *(.*)$", shown)
    return match[1].strip().lower() if match else default


def daemon_pid(node=None):
    """The pid of a node's slurmd; without a node, of slurmctld."""
    return int(Path(current.directory, "run", f"slurmd-{node}.pid" if node else "slurmctld.pid").read_text())


def kill_daemon(node=None):
    end_process(daemon_pid(node), signal.SIGKILL)


def end_process(pid, signal_number):
    """Returns when it has exited, which is a little after a daemon removes its pid file."""
    process = psutil.Process(pid)
    process.send_signal(signal_number)

    def has_exited():
        try:
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        except psutil.NoSuchProcess:
            return True

    repeat_until(has_exited, fatal=True)
