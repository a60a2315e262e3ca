"""Finding a machine's GPUs."""

from batchyard.conf.records import Device, Hardware, NodeConf
from batchyard.daemon.node import hardware
from batchyard.daemon.node.hardware import gpus_from_driver


def test_gpus_are_read_from_the_driver_s_files_in_bus_order(tmp_path):
    for bus, model, minor in (("0000:81:00.0", "Tesla T4", 0), ("0000:01:00.0", "NVIDIA A100-SXM4-80GB", 3)):
        (tmp_path / bus).mkdir()
        (tmp_path / bus / "information").write_text(
            f"Model: \t\t {model}\nGPU UUID: \t GPU-{minor}\nDevice Minor: \t {minor}\n"
        )
    gpus = gpus_from_driver(f"{tmp_path}/*/information")
    assert [(gpu.index, gpu.type, gpu.files, gpu.uuid) for gpu in gpus] == [
        (0, "nvidia_a100-sxm4-80gb", ("/dev/nvidia3",), "GPU-3"),
        (1, "tesla_t4", ("/dev/nvidia0",), "GPU-0"),
    ]


def test_a_configured_gpu_takes_a_detected_card_of_its_type(monkeypatch):
    cards = [Device("gpu", "tesla_t4", 0, ("/dev/nvidia1",)), Device("gpu", "nvidia_a100", 1, ("/dev/nvidia0",))]
    monkeypatch.setattr(hardware, "detect_gpus", lambda: cards)
    wanted = Hardware(devices=(Device("gpu", "A100", 0), Device("gpu", "t4", 1)))
    devices = hardware.devices_of(NodeConf("n", "n", "n", hardware=wanted, autodetect="nvml"))
    assert [(each.type, each.index, each.files) for each in devices] == [
        ("A100", 1, ("/dev/nvidia0",)),
        ("t4", 0, ("/dev/nvidia1",)),
    ]
    assert hardware.node_line().endswith(" Gres=gpu:tesla_t4:1,gpu:nvidia_a100:1")
