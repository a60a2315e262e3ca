"""The cluster that starts by itself when there is no configuration: this machine, for this user alone.

Its accelerators are detected again at every start, and its conf follows whenever any is new. So a first detection that
failed, or that CUDA_VISIBLE_DEVICES narrowed, does not stick. If some have merely gone, the conf stays, and those are
withdrawn with the reason. A conf whose `Gres` was edited by hand is left alone.
"""

import os
import re
import subprocess
from collections import Counter

from batchyard.cli.batchyard import autostart, daemons
from batchyard.cli.batchyard.cluster_directory import ClusterDirectory
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.conf.location import installed_command, personal_directory
from batchyard.conf.records import Config
from batchyard.sched.model.calls import ListNodes
from batchyard.sched.model.replies import NodesReply

_DETECTED = "detected-gres"  # in the folder: the Gres that detection last gave the conf
_AUTODETECT = "AutoDetect=full"
_NODE_LINE = re.compile(
    r"^(?P<machine>NodeName=\S+ CPUs=\d+ Boards=.*?)(?: Gres=(?P<gres>\S+))?(?P<address> NodeAddr=127\.0\.0\.1)$", re.M
)


def _detect() -> str:
    """This machine's node line. The user sees slurmd's warnings as they come, since a driver may be slow."""
    done = subprocess.run([installed_command("slurmd"), "-C"], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise Failure("this machine's hardware could not be detected")
    return done.stdout.strip()


def _facts(node_line: str) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in node_line.split())


def _offers(gres: str) -> Counter[str]:
    """`gpu:t4:2,neuron:4` as counts, by all that precedes the count."""
    pairs = (offer.rpartition(":") for offer in gres.split(",") if offer)
    return Counter({kind: int(count) for kind, _, count in pairs})


def _merged(before: Counter[str], found: Counter[str]) -> Counter[str]:
    """For each name, such as gpu: what was found, unless that is only a part of what there was before."""
    merged = Counter[str]()
    for name in dict.fromkeys(kind.partition(":")[0] for kind in (*before, *found)):
        old, new = (Counter({k: n for k, n in each.items() if k.partition(":")[0] == name}) for each in (before, found))
        merged.update(old if new <= old else new)
    return merged


def _gres_types(offers: Counter[str]) -> str:
    return ",".join(dict.fromkeys(["gpu", *(kind.partition(":")[0] for kind in offers)]))


def describe_machine(
    folder: ClusterDirectory, port: int = 0, constrain: bool = False, extra: tuple[str, ...] = ()
) -> None:
    line = _detect()
    facts = _facts(line)
    gres = facts.get("Gres", "")
    types = _gres_types(_offers(gres))
    lines = [
        "ClusterName=personal",
        *([] if types == "gpu" else [f"GresTypes={types}"]),
        "SelectTypeParameters=CR_CPU_Memory",
        f"DefMemPerCPU={int(facts['RealMemory']) // int(facts['CPUs'])}",
        *extra,
        f"{line} NodeAddr=127.0.0.1",
    ]
    folder.path.chmod(0o700)
    folder.write(lines, [_AUTODETECT] if gres else [], port, constrain, private=True)
    (folder.path / _DETECTED).write_text(gres)


def prepare_personal(folder: ClusterDirectory, console: Console) -> None:
    """Writes the conf or brings it up to date. The caller holds the folder's lock."""
    if not folder.conf.exists():
        describe_machine(folder)
    elif not daemons.running(daemons.read(folder)) and not any(folder.path.glob("spool/*/job*")):
        _add_new_accelerators(folder, console)


def _add_new_accelerators(folder: ClusterDirectory, console: Console) -> None:
    conf, record = os.fsdecode(folder.conf.read_bytes()), folder.path / _DETECTED
    gres_conf = folder.conf.with_name("gres.conf")
    node = _NODE_LINE.search(conf)
    if not node or not gres_conf.exists() or gres_conf.read_bytes().strip() not in (b"", _AUTODETECT.encode()):
        return
    listed = node["gres"] or ""
    if record.exists():
        was_edited = listed != record.read_text()
    else:  # both files were written together
        was_edited = bool(listed) and abs(folder.conf.stat().st_mtime - gres_conf.stat().st_mtime) > 1
    if was_edited:
        return
    before = _offers(listed)
    offers = _merged(before, _offers(_facts(_detect()).get("Gres", "")))
    if offers == before:
        return
    gres = ",".join(f"{kind}:{count}" for kind, count in offers.items())
    line = f"{node['machine']} Gres={gres}{node['address']}"
    if _gres_types(offers) != _gres_types(before):
        line = f"GresTypes={_gres_types(offers)}\n{line}"
    gres_conf.write_text(f"{_AUTODETECT}\n")
    fresh = folder.conf.with_suffix(".new")
    fresh.write_bytes(os.fsencode(conf[: node.start()] + line + conf[node.end() :]))
    fresh.replace(folder.conf)
    record.write_text(gres)
    console.info(f"found other accelerators than last time, so your personal cluster now has {gres}")


def announce(folder: ClusterDirectory, config: Config, console: Console) -> None:
    """Says what the personal cluster has, now that it has started."""
    hardware = [node.conf.hardware for node in RpcClient(config.path).call(ListNodes(), NodesReply).nodes]
    devices = [device for each in hardware for device in each.devices]
    counts = Counter(device.name for device in devices)
    cpus, memory = sum(each.cpus for each in hardware), sum(each.memory for each in hardware)
    gpus = counts.pop("gpu", 0)
    size = [f"{cpus} CPUs", f"{memory >> 10} GiB", f"{gpus} GPUs", *(f"{n} {name}" for name, n in counts.items())]
    console.info(f"started your personal cluster ({', '.join(size)}) in {folder.path}; `batchyard down` stops it")
    if gpus:
        console.info("a job sees only the GPUs that it asks for, as with --gpus=1")
    withdrawn: dict[tuple[str, str], list[str]] = {}
    for device in devices:
        if device.fault:
            withdrawn.setdefault((device.name, device.fault), []).append(str(device.index))
    for (name, fault), indexes in withdrawn.items():
        console.warn(f"{name} {','.join(indexes)} cannot be used for now: {fault}")


def start_personal_cluster(console: Console) -> None:
    autostart.refuse_beside_slurm()
    folder = ClusterDirectory(personal_directory())
    with daemons.locked(folder):
        prepare_personal(folder, console)
        config = daemons.read(folder)
        folder.write_env()
        if autostart.start(config, console):
            announce(folder, config, console)
