"""The sample sites load to what real Slurm shows for them. The samples are not part of the project."""

import json
from collections import Counter
from pathlib import Path

import pytest

from batchyard.conf.files.load import load
from batchyard.conf.values.hostlist import compress
from batchyard.conf.values.ranges import format_ids

SAMPLES = Path(__file__).resolve().parents[4] / "shared/samples/conf"
WARNINGS = {"cloud": "in no block of topology", "dgx-pod": "no ssh login is adopted"}

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample sites are not here")


def node_fields(node):
    hardware = node.hardware
    return {
        "CPUTot": str(hardware.cpus),
        "Sockets": str(hardware.sockets),
        "CoresPerSocket": str(hardware.cores_per_socket),
        "ThreadsPerCore": str(hardware.threads_per_core),
        "RealMemory": str(hardware.memory),
        "MemSpecLimit": str(hardware.reserved_memory),
        "TmpDisk": str(hardware.tmp_disk),
        "AvailableFeatures": ",".join(hardware.features),
        "Gres": node.gres,
        "Weight": str(node.weight),
        "State": {"CLOUD": "IDLE+CLOUD+POWERED_DOWN"}.get(node.state, node.state),
        "Reason": node.reason,
    }


def gpu_fields(node):
    gpus = [device for device in node.hardware.devices if device.name == "gpu"]
    return {
        "count": len(gpus),
        "types": dict(Counter(gpu.type for gpu in gpus if gpu.type)),
        "cores": [format_ids(gpu.cores) for gpu in gpus],
        "files": [file for gpu in gpus for file in gpu.files],
        "shards": [gpu.shards for gpu in gpus],
        "mps": [gpu.mps for gpu in gpus],
    }


def partition_fields(partition, nodes):
    cpus = sum(nodes[name].hardware.cpus for name in partition.nodes)
    return dict(partition.shown, TotalNodes=str(len(partition.nodes)), TotalCPUs=str(cpus))


def narrowed(actual, expected):
    if not isinstance(expected, dict) or not expected:
        return actual
    return {key: narrowed(actual[key], value) for key, value in expected.items()}


@pytest.mark.parametrize("site", ["cloud", "dgx-pod", "legacy-17", "untidy", "workstation"])
def test_site(site):
    expected = json.loads((SAMPLES / site / "expected.json").read_text())
    config, warnings, _ = load(str(SAMPLES / site / "slurm.conf"))
    for refused in expected.pop("refused_by_slurm_26_05", []):
        assert any(refused in warning.message for warning in warnings)
    if site in WARNINGS:
        assert warnings
        assert all(WARNINGS[site] in warning.message for warning in warnings)
    else:
        assert site == "legacy-17" or not warnings
    nodes = {node.name: node for node in config.nodes}
    actual = {
        "node_count": len(config.nodes),
        "partition_count": len(config.partitions),
        "config": dict(config.shown),
        "nodes": {name: node_fields(node) for name, node in nodes.items()},
        "gpus": {name: gpu_fields(node) for name, node in nodes.items()},
        "partitions": {partition.name: partition_fields(partition, nodes) for partition in config.partitions},
        "topology": {unit.name: compress(unit.nodes) for unit in config.topologies[0].units},
        "cgroup": {
            "ConstrainCores": config.cgroup.constrain_cores,
            "ConstrainDevices": config.cgroup.constrain_devices,
            "ConstrainSwapSpace": config.cgroup.constrain_swap_space,
            "AllowedRAMSpace": config.cgroup.allowed_ram_space,
            "MaxRAMPercent": config.cgroup.max_ram_percent,
        },
    }
    assert narrowed(actual, expected) == expected
