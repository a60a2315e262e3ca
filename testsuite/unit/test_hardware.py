"""Finding a machine's accelerators and limits. NVML is a stand-in, behind the real binding."""

import os

import pytest
from stand_in import GPU_IS_LOST, LIBRARY_NOT_FOUND, NO_PERMISSION, REPORTED_MEMORY, SWITCH, VERSION_MISMATCH, Machine

import atf
from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.conf import accelerators
from batchyard.conf.records import Config, Device, Hardware, NodeConf
from batchyard.daemon.common.process import FatalError
from batchyard.daemon.slurmd import hardware
from batchyard.daemon.slurmd.detection import history, probe_client, sysfs, system
from batchyard.daemon.slurmd.detection.detected import GPU_READINGS
from batchyard.sched.model.telemetry import GpuLoad, GpuReading

V100, A100 = "Tesla V100-SXM2-16GB", "NVIDIA A100-SXM4-40GB"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in accelerators.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    machine = Machine(tmp_path, monkeypatch)
    for cpu in range(8):  # two sockets of two cores, with the second threads last
        machine.write(f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id", cpu // 2 % 2)
        machine.write(f"sys/devices/system/cpu/cpu{cpu}/topology/core_id", cpu % 2)
    return machine


def node(*devices, autodetect="nvml"):
    devices = tuple(Device("gpu", each, at) if isinstance(each, str) else each for at, each in enumerate(devices))
    shape = Hardware(cpus=8, sockets=2, cores_per_socket=2, threads_per_core=2, devices=devices)
    return NodeConf("n", "n", "n", hardware=shape, autodetect=autodetect)


def files(machine, device):
    return [file.removeprefix(f"{machine.root}/dev/") for file in device.files]


def offered(devices):
    """What a job that took all that is not withdrawn would be told."""
    return accelerators.visibility_variables(devices, [each for each in devices if not each.fault], [])


def test_nvml_describes_each_gpu(machine):
    machine.nvidia(V100, "GPU-a", minor=2, cpus=0b00110011, links=[2, 2, 3])
    machine.nvidia(V100, "GPU-b", minor=0, cpus=0b11001100, links=[1, 1])
    machine.nvidia("Tesla T4", "GPU-c", minor=1, cpus=0xFF, links=[1])
    devices = hardware.detect_devices(node("T4", "v100", ""))
    assert [(d.type, d.index, d.model, d.memory, d.uuid, files(machine, d), d.cores, d.links) for d in devices] == [
        ("T4", 2, "tesla_t4", 16384, "GPU-c", ["nvidia1"], (), (-1, 1, 0)),
        ("v100", 0, "tesla_v100-sxm2-16gb", 16384, "GPU-a", ["nvidia2"], (0, 1), (1, -1, 2)),
        ("", 1, "tesla_v100-sxm2-16gb", 16384, "GPU-b", ["nvidia0"], (2, 3), (0, 2, -1)),
    ]
    assert offered(devices[:1]) == {"CUDA_VISIBLE_DEVICES": "2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert " Cores=0-1 Links=1,-1,2 Flags=nvidia_gpu_env " in hardware.gres_line(devices[1])


def test_readings_wait_their_turn_and_hold_only_what_nvml_tells(machine):
    machine.nvidia(V100, "GPU-a", minor=0, busy=30, used=5, processes=[1, 30, 5])  # in a container
    machine.slice_up(machine.nvidia(A100, "GPU-b", minor=1), 1, A100, {"MIG-x": "3g.20gb"})
    machine.tell(machine.nvidia(V100, "GPU-c", minor=2), error=GPU_IS_LOST)
    loop, answers = EventLoop(), []
    probe = probe_client.ProbeClient(loop)
    for query in ("nvml", GPU_READINGS):
        probe.ask([query], answers.append)
    probe.stop_if_idle()
    loop.run(until=lambda: len(answers) == 2)
    probe.stop_if_idle()
    assert answers[0]["nvml"].devices
    readings = answers[1][GPU_READINGS].readings
    assert readings == {
        "GPU-a": GpuReading(GpuLoad(30, 5), compute={1: 5}),
        "MIG-x": GpuReading(GpuLoad(None, 0)),
    }


def test_gpus_on_a_switch_are_all_linked(machine):
    for minor in range(2):
        machine.nvidia(A100, f"GPU-{minor}", minor, links=[SWITCH] * 12)
    assert [device.links for device in hardware.detect_devices(node("", ""))] == [(-1, 12), (12, -1)]


@pytest.mark.parametrize("autodetect", ["nvml", "nvidia"])
def test_the_driver_s_files_serve_without_nvml(machine, autodetect):
    machine.nvidia(V100, "GPU-a", minor=3)
    machine.nvidia(V100, "GPU-of-another-container", minor=1)
    machine.nvidia("Tesla T4", "GPU-????????-????", minor=0)
    (machine.root / "dev/nvidia1").unlink()
    machine.write("sys/bus/pci/devices/0000:01:00.0/local_cpulist", "2-3,6-7\n")
    if autodetect == "nvml":
        machine.tell(0, init=LIBRARY_NOT_FOUND)
    devices = hardware.detect_devices(node("", "", "", autodetect=autodetect))
    assert [(d.index, d.model, d.uuid, files(machine, d), d.cores, d.fault) for d in devices] == [
        (0, "tesla_v100-sxm2-16gb", "GPU-a", ["nvidia3"], (2, 3), ""),
        (1, "tesla_t4", "", ["nvidia0"], (), ""),
        (2, "", "", [], (), "detection found no such gpu"),
    ]


def test_a_forbidden_gpu_is_not_counted_and_a_lost_one_leaves_only_uuids(machine):
    first, second = machine.nvidia(V100, "GPU-a", 0), machine.nvidia(V100, "GPU-b", 1)
    machine.tell(first, error=NO_PERMISSION)
    machine.tell(second, minor=None)
    devices = hardware.detect_devices(node(""))
    assert (files(machine, devices[0]), offered(devices)["CUDA_VISIBLE_DEVICES"]) == (["nvidia1"], "0")
    machine.tell(first, error=GPU_IS_LOST)
    assert offered(hardware.detect_devices(node("")))["CUDA_VISIBLE_DEVICES"] == "GPU-b"


def test_gres_conf_picks_gpus_and_goes_before_detection(machine):
    for minor, name in enumerate([A100, "NVIDIA A10", A100]):
        machine.nvidia(name, f"GPU-{minor}", minor, cpus=0b11)
    stated = Device("gpu", files=(f"{machine.root}/dev/nvidia2",), cores=(3,), flags=("opencl_env",))
    absent = Device("gpu", files=("/dev/nvidia7",))
    devices = hardware.detect_devices(node("a10", stated, absent))
    assert [(d.uuid, d.cores, d.fault) for d in devices] == [
        ("GPU-1", (0, 1), ""),
        ("GPU-2", (3,), ""),
        ("", (), "detection found no such gpu at /dev/nvidia7"),
    ]
    assert offered(devices[1:]) == {"GPU_DEVICE_ORDINAL": "2"}


def test_mig_slices_take_the_place_of_their_gpu(machine):
    sliced = machine.nvidia(A100, "GPU-a", minor=1)
    machine.nvidia(A100, "GPU-b", minor=0)
    machine.slice_up(sliced, 1, A100, {"MIG-x": "3g.20gb", "MIG-y": "1g.5gb"})
    devices = hardware.detect_devices(node("a100", "1g.5gb", "nvidia_a100_3g.20gb"))
    assert [(d.uuid, d.model, d.memory, files(machine, d)) for d in devices] == [
        ("GPU-b", "nvidia_a100-sxm4-40gb", 40960, ["nvidia0"]),
        ("MIG-y", "nvidia_a100-sxm4-40gb_1g.5gb", 5120, ["nvidia1", *(f"nvidia-caps/nvidia-cap2{n}" for n in "01")]),
        ("MIG-x", "nvidia_a100-sxm4-40gb_3g.20gb", 20480, ["nvidia1", *(f"nvidia-caps/nvidia-cap1{n}" for n in "01")]),
    ]
    assert offered(devices)["CUDA_VISIBLE_DEVICES"] == "MIG-y,MIG-x,GPU-b"


def test_only_what_the_daemon_s_own_variable_names_is_offered(machine, monkeypatch):
    for minor, uuid in enumerate(["GPU-aa1", "GPU-aa2", "GPU-bb3"]):
        machine.nvidia(V100, uuid, minor)
    gpus = history.merge_scan({}, probe_client.scan(["nvml"]))
    for value, expected in {
        "2,1": "1,2",
        "GPU-bb3, GPU-aa1": "GPU-aa1,GPU-bb3",
        "GPU-b,0": "GPU-aa1,GPU-bb3",
        "GPU-gone,GPU-b": "GPU-bb3",
        "GPU-aa": None,
        "1,7,0": "1",
        "1,-1,0": "1",
        "": None,
        "NoDevFiles": None,
    }.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert (
            offered(hardware.match_devices(node("", "", ""), gpus).devices).get("CUDA_VISIBLE_DEVICES") == expected
        ), value


@pytest.mark.parametrize(
    ("value", "expected"), [("uuid1,uuid2", "uuid1,uuid2"), ("4,5,6,7", "4,5,6"), ("2", "2"), ("", None)]
)
def test_the_variable_counts_without_detection_too(machine, monkeypatch, value, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert offered(hardware.detect_devices(node("", "", "", autodetect="off"))).get("CUDA_VISIBLE_DEVICES") == expected


def test_the_variable_takes_no_gpu_from_a_virtual_cluster(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as in any job without a GPU
    stand_in = Device("gpu", files=(machine.write("gpu0"),))
    assert hardware.detect_devices(node(stand_in, autodetect="off")) == (stand_in,)


def test_an_index_keeps_its_gpu_when_an_earlier_one_vanishes(machine, monkeypatch):
    gpus = [machine.nvidia(V100, f"GPU-{minor}", minor) for minor in range(3)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    _, known = hardware.match_devices(node(""), history.merge_scan({}, probe_client.scan(["nvml"])))
    machine.plug(gpus[1:])
    devices, _ = hardware.match_devices(node(""), history.merge_scan(known, probe_client.scan(["nvml"])))
    assert offered(devices)["CUDA_VISIBLE_DEVICES"] == "GPU-1"


def test_a_driver_that_hangs_fails_only_its_own_gpus(machine, monkeypatch):
    machine.nvidia(V100, "GPU-a", 0)
    machine.neuron(0)
    known = history.merge_scan({}, probe_client.scan(["nvml", "nrt"]))
    machine.tell(0, hang="")
    loop, answers, timers = EventLoop(), {}, []
    monkeypatch.setattr(loop, "after", lambda _, callback: timers.append(callback) or Timer(callback))
    probe_client.ProbeClient(loop).ask(["nvml", "nrt"], answers.update)
    atf.wait_for_file(machine.root / "nvml/0/hung", fatal=True)
    loop.turn()
    timers[0]()  # the query times out
    assert [gpu.device.fault for gpus in history.merge_scan(known, answers).values() for gpu in gpus] == [
        *("the driver does not answer", "", "")
    ]


def test_amd_s_gpus_are_read_from_sysfs(machine):
    machine.amd("AMD Instinct MI210", unique=0xBEEF, linked=[2])
    machine.write(f"{machine.amd('', linked=[1])}/ras/umc_err_count", "ue: 2\nce: 9\n")
    devices = hardware.detect_devices(node("mi210", "gfx90a", autodetect="rsmi"))
    assert [(d.model, d.memory, d.uuid, files(machine, d), d.links, d.fault) for d in devices] == [
        ("amd_instinct_mi210_gfx90a", 65536, "GPU-000000000000beef", ["dri/renderD128"], (-1, 1), ""),
        ("amd_gfx90a", 65536, "", ["dri/renderD129"], (1, -1), "2 uncorrectable memory errors"),
    ]


def test_the_node_line_lists_every_kind_but_a_processor_s_own_graphics(machine, monkeypatch):
    machine.amd("", gib=1)
    machine.intel("0000:00:02.0", 140)
    assert hardware.node_line().endswith(" Gres=gpu:amd_gfx90a:1")
    machine.intel("0000:29:00.0", 141)
    machine.neuron(0, cores=8)
    machine.tpu(0, vfio=True)
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "1-7")
    line = hardware.node_line()
    assert " CPUs=8 Boards=1 SocketsPerBoard=2 CoresPerSocket=2 ThreadsPerCore=2 " in line
    assert line.endswith(" Gres=gpu:intel_0bd5:1,neuron:inferentia2:3,tpu:v5e:1")


def test_a_processor_s_graphics_are_left_out_whatever_memory_they_are_given(machine):
    machine.amd("", gib=8, target=110003)
    assert hardware.node_line().endswith(" Gres=gpu:amd_gfx1103:1")
    machine.nvidia("Tesla T4", "GPU-a", 0)
    assert hardware.node_line().endswith(" Gres=gpu:tesla_t4:1")
    assert hardware.detect_devices(node("", autodetect="full"))[0].uuid == "GPU-a"


def test_a_gpu_whose_file_cannot_be_opened_is_not_offered(machine, monkeypatch):
    machine.amd("AMD Instinct MI210")
    machine.intel("0000:29:00.0", 141)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open anything
    assert sysfs.detect_amd() == sysfs.detect_intel() == []


def test_the_kernel_tells_who_computes_on_amd_s_gpus(machine):
    machine.amd("AMD Instinct MI210", unique=0xA)
    machine.amd("AMD Instinct MI210", unique=0xB)
    machine.write("sys/class/kfd/kfd/proc/77/vram_1001", 0)
    machine.write("sys/class/kfd/kfd/proc/77/vram_1002", 4096)
    assert [reading.compute for reading in sysfs.amd_readings().values()] == [{}, {77: 4096}]


def test_a_tpu_with_two_pci_functions_is_one_chip(machine):
    for number in range(2):
        machine.tpu7x(number)
    assert [files(machine, gpu.device) for gpu in sysfs.detect_tpu()] == [["vfio/0", "vfio/1"], ["vfio/2", "vfio/3"]]


def test_a_gpu_has_the_memory_that_it_is_sold_with(machine):
    for minor, name in enumerate(REPORTED_MEMORY):
        machine.nvidia(name, f"GPU-{minor}", minor)
    devices = hardware.detect_devices(node(*[""] * len(REPORTED_MEMORY)))
    assert [device.memory / 1024 for device in devices] == [16, 16, 24, 48, 40, 24, 80, 141]


def test_a_gpu_whose_name_is_junk_is_still_found(machine):
    gpu = machine.nvidia(V100, "GPU-a", 0)
    (machine.root / f"nvml/{gpu}/name").write_bytes(b"\xf8\x95\xa0")
    assert [(each.uuid, each.fault) for each in hardware.detect_devices(node(""))] == [("GPU-a", "")]


def test_faulty_memory_rows_withdraw_a_gpu(machine):
    for minor, remap in enumerate(([0, 0], [1, 0], [0, 1])):
        machine.nvidia(A100, f"GPU-{minor}", minor, remap=remap)
    faults = [device.fault for device in hardware.detect_devices(node("", "", ""))]
    assert not faults[0] and "needs a reset" in faults[1] and "must be replaced" in faults[2]


def test_a_probe_that_is_running_notices_an_upgraded_driver(machine):
    machine.nvidia(V100, "GPU-a", 0)
    loop, faults = EventLoop(), []
    probe = probe_client.ProbeClient(loop)
    for count, status in enumerate((None, None, VERSION_MISMATCH), 1):
        machine.tell(0, init=status)
        probe.ask(["nvml"], lambda scan: faults.append(scan["nvml"].devices[0].device.fault))
        loop.run(until=lambda count=count: len(faults) == count)
    probe.stop_if_idle()
    assert faults[:2] == ["", ""] and "differ in version" in faults[2]
    assert "differ in version" in hardware.detect_devices(node(""))[0].fault


def test_a_device_file_names_its_gpu_without_autodetect(machine):
    for uuid, minor in (("GPU-a", 0), ("GPU-b", 2), ("GPU-c", 1)):
        machine.nvidia(V100, uuid, minor)
    listed = [Device("gpu", "fast", at, (f"{machine.root}/dev/nvidia{at + 1}",)) for at in range(3)]
    devices = hardware.detect_devices(node(*listed, autodetect="off"))
    assert [(each.index, each.uuid) for each in devices[:2]] == [(2, "GPU-c"), (1, "GPU-b")]
    assert devices[2].fault == f"its device file {machine.root}/dev/nvidia3 does not exist"


def test_a_gpu_keeps_its_position_in_another_slot(machine):
    gpus = [machine.nvidia(V100, f"GPU-{minor}", minor) for minor in range(2)]
    known = hardware.match_devices(node("", ""), history.merge_scan({}, probe_client.scan(["nvml"]))).known
    machine.tell(gpus[0], bus=gpus[1])
    machine.tell(gpus[1], bus=gpus[0])
    machine.plug(gpus[::-1])
    devices = hardware.match_devices(node("", ""), history.merge_scan(known, probe_client.scan(["nvml"]))).devices
    assert [(each.uuid, each.index) for each in devices] == [("GPU-0", 1), ("GPU-1", 0)]


def test_each_vendor_counts_its_own_gpus(machine):
    vendors = ("amd_gpu_env", "nvidia_gpu_env", "nvidia_gpu_env")
    devices = [Device("gpu", index=index, flags=(flag,)) for index, flag in enumerate(vendors)]
    assert [device.index for device in hardware.detect_devices(node(*devices, autodetect="off"))] == [0, 0, 1]


def test_fake_gpus_conf_stands_in_for_detection(machine):
    config = Config(path=f"{machine.root}/slurm.conf")
    machine.write("fake_gpus.conf", "(null)|8|0-1|-1,2|/dev/a|GPU-a|amd_gpu_env\nk80|8|(null)|2,-1|/dev/b\n")
    devices = hardware.detect_devices(node("k80", Device("gpu", files=("/dev/a",)), autodetect="off"), config)
    assert [(d.files, d.uuid, d.cores, d.links, d.flags) for d in devices] == [
        (("/dev/b",), "", (), (-1, 2), ()),
        (("/dev/a",), "GPU-a", (0, 1), (2, -1), ("amd_gpu_env",)),
    ]
    machine.write("fake_gpus.conf", "k80|8")
    with pytest.raises(FatalError, match=r"'k80\|8' is not TYPE"):
        hardware.detect_devices(node(""), config)


V1_CPU, V1_MEMORY = "cpu,cpuacct/app/cpu.cfs", "memory/app/memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("version", "settings", "cpus", "memory"),
    [
        ("v2", {"app/cpu.max": "max 100000", "app/memory.max": "max"}, 8, None),
        ("v2", {"app/cpu.max": "600000 100000", "cpu.max": "250000 100000", "memory.max": 64 << 20}, 2, 64),
        ("v2", {"app/cpu.max": "6400000 100000"}, 8, None),
        ("v1", {f"{V1_CPU}_quota_us": -1, f"{V1_CPU}_period_us": 100000, V1_MEMORY: 2**63 - 4096}, 8, None),
        ("v1", {f"{V1_CPU}_quota_us": 30000, f"{V1_CPU}_period_us": 100000, V1_MEMORY: 96 << 20}, 1, 96),
    ],
)
def test_a_container_s_limits_count(machine, version, settings, cpus, memory):
    unlimited = system.available_memory()
    machine.cgroups(version, "app", settings)
    assert (system.available_cpus(), system.available_memory()) == (cpus, memory or unlimited)
