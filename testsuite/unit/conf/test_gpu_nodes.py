"""The keys of a node's line that go with its GPUs, and the Gres of a dynamic node."""

import pytest

from batchyard.conf.files.load import load, load_cloud_node_line, load_dynamic_node
from batchyard.sched.model.restricted_cores import restricted_cores

DETECTED = "NodeName=host CPUs=2 RealMemory=100 Gres=gpu:a100:2"


def config_of(directory, node_keys="", gres_conf=""):
    lines = ["ClusterName=test", "SlurmctldHost=localhost", "GresTypes=gpu,disk", f"NodeName=a {node_keys}"]
    (directory / "slurm.conf").write_text("\n".join(lines))
    (directory / "gres.conf").write_text(gres_conf)
    return load(str(directory / "slurm.conf")).config


def test_each_gpu_restricts_the_first_cores_near_it(tmp_path):
    keys = "Sockets=2 CoresPerSocket=6 Gres=gpu:3 RestrictedCoresPerGPU=2 CpuBind=ldom"
    gres_conf = "Name=gpu File=/dev/gpu[0-1] Cores=0-5\nName=gpu File=/dev/gpu2 Cores=6-11"
    [node] = config_of(tmp_path, keys, gres_conf).nodes
    assert restricted_cores(node.hardware) == {0: [0, 1], 1: [2, 3], 2: [6, 7]}
    assert node.cpu_bind == "sockets"


@pytest.mark.parametrize(
    ("stated", "gres_conf", "expected"),
    [
        ("", "", "gpu:a100:2"),
        ("Gres=disk:5", "", "gpu:a100:2,disk:5"),
        ("Gres=gpu:1", "", "gpu:1"),
        ("Gres=disk:5", "AutoDetect=off", "disk:5"),
    ],
)
def test_a_dynamic_node_gets_the_detected_resources_that_it_does_not_state(tmp_path, stated, gres_conf, expected):
    assert load_dynamic_node(config_of(tmp_path, gres_conf=gres_conf), "b", DETECTED, stated).gres == expected


def test_a_cloud_node_may_state_keys_that_do_not_count(tmp_path):
    config = config_of(tmp_path)
    assert load_cloud_node_line(config, "feature=f1 CPUs=4") == (None, ["feature", "CPUs"])
    with pytest.raises(ValueError, match="nowhere"):
        load_cloud_node_line(config, "feature=f1 topology=nowhere:s1")
