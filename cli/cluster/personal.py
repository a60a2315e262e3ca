"""The cluster that starts by itself when there is no configuration: this machine, for this user alone."""

import subprocess
from collections import Counter

from batchyard.cli.cluster import daemons
from batchyard.cli.cluster.folder import Folder
from batchyard.cli.console import Console
from batchyard.conf.location import installed, personal_folder


def describe_machine(folder: Folder, port: int = 0, constrain: bool = False, extra: tuple[str, ...] = ()) -> None:
    line = subprocess.run([installed("slurmd"), "-C"], capture_output=True, text=True, check=True).stdout.strip()
    facts = dict(pair.split("=", 1) for pair in line.split())
    names = dict.fromkeys(["gpu", *(offer.partition(":")[0] for offer in facts.get("Gres", "gpu").split(","))])
    lines = [
        "ClusterName=personal",
        *[f"GresTypes={','.join(names)}"] * (len(names) > 1),
        "SelectTypeParameters=CR_CPU_Memory",
        f"DefMemPerCPU={int(facts['RealMemory']) // int(facts['CPUs'])}",
        *extra,
        f"{line} NodeAddr=127.0.0.1",
    ]
    folder.path.chmod(0o700)
    folder.write(lines, ["AutoDetect=full"] * ("Gres" in facts), port, constrain, private=True)


def start_personal(console: Console) -> None:
    folder = Folder(personal_folder())
    with daemons.locked(folder):
        if not folder.conf.exists():
            describe_machine(folder)
        config = daemons.read(folder)
        folder.write_env()
        if daemons.start(config):
            hardware = [node.hardware for node in config.nodes]
            cpus, memory = sum(each.cpus for each in hardware), sum(each.memory for each in hardware)
            devices = Counter(device.name for each in hardware for device in each.devices)
            size = f"{cpus} CPUs, {memory >> 10} GiB, {devices.pop('gpu', 0)} GPUs"
            size += "".join(f", {count} {name}" for name, count in devices.items())
            console.info(f"started your personal cluster ({size}) in {folder.path}; `batchyard down` stops it")
