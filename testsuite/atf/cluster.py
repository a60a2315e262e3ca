"""The private cluster of the current test module."""

import os
import re
import signal
from pathlib import Path

import psutil

from atf.commands import repeat_until, run_command, run_command_output

RECORDS = ("name", "nodename", "nodetype", "partitionname")


class Cluster:
    def __init__(self, root, constrain):
        self.root, self.folder, self.started = root, root / "cluster", False
        self.node_count, self.hardware, self.stand_ins = 1, {"CPUs": 1, "RealMemory": 1000}, False
        self.files = {
            "slurm": {
                "ClusterName": "test",
                "SlurmctldHost": "localhost",
                "SlurmctldPort": 0,
                "StateSaveLocation": self.folder / "state",
                "SlurmdSpoolDir": self.folder / "spool/%n",
                "SlurmctldPidFile": self.folder / "run/slurmctld.pid",
                "SlurmdPidFile": self.folder / "run/slurmd-%n.pid",
                "SlurmctldLogFile": self.folder / "log/slurmctld.log",
                "SlurmdLogFile": self.folder / "log/slurmd-%n.log",
                "SelectTypeParameters": "CR_CPU",
                "SlurmdParameters": "config_overrides",
                "PartitionName": {"main": {"Nodes": "ALL", "Default": "YES"}},
            },
            "gres": {},
            "cgroup": {"ConstrainDevices": "yes" if constrain else "no"},
        }

    def write(self):
        (self.folder / "etc").mkdir(parents=True, exist_ok=True)
        nodes = {f"node[1-{self.node_count}]": {"NodeHostname": "localhost", **self.hardware}}
        for source, settings in self.files.items():
            lines = []
            for key, value in (({"NodeName": nodes} if source == "slurm" else {}) | settings).items():
                if key.lower() in RECORDS:
                    lines += [
                        " ".join(f"{k}={v}" for k, v in {key: name, **more}.items()) for name, more in value.items()
                    ]
                elif value is not None:
                    lines.append(f"{key}={value}")
            text = "".join(f"{line}\n" for line in lines)
            if self.stand_ins:
                text = text.replace("/dev/tty", f"{self.root}/tty")
            (self.folder / f"etc/{source}.conf").write_text(text)

    def stop(self):
        if self.started:
            run_command(f"batchyard down --dir {self.folder}", fatal=True)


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
    current.stand_ins = True
    (current.root / f"tty{number}").touch()


def require_slurm_running():
    current.write()
    current.started = True
    start_daemons()


def start_daemons():
    """Those that are not running."""
    run_command(f"batchyard up --dir {current.folder}", fatal=True)


def get_config_parameter(name, default=None):
    shown = run_command_output("scontrol show config", fatal=True, quiet=True)
    match = re.search(rf"(?im)^{re.escape(name)}\s*= *(.*)$", shown)
    return match[1].strip().lower() if match else default


def daemon_pid(node=None):
    """Of a node's daemon, or else of the controller."""
    return int(Path(current.folder, "run", f"slurmd-{node}.pid" if node else "slurmctld.pid").read_text())


def kill_daemon(node=None):
    process = psutil.Process(daemon_pid(node))
    os.kill(process.pid, signal.SIGKILL)

    def gone():
        try:
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        except psutil.NoSuchProcess:
            return True

    repeat_until(gone, fatal=True)
