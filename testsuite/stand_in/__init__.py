"""A machine with accelerators, in a directory: the drivers' files, and an NVML library that the real binding loads."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

SWITCH = 0xFF
NO_PERMISSION = 4
DRIVER_NOT_LOADED = 9
LIBRARY_NOT_FOUND = 12
GPU_IS_LOST = 15
VERSION_MISMATCH = 18
REPORTED_MEMORY = {  # MiB, as real GPUs report it
    "Tesla T4": 15360,
    "Tesla V100-SXM2-16GB": 16160,
    "NVIDIA A10": 23028,
    "NVIDIA L40S": 46068,
    "NVIDIA A100-SXM4-40GB": 40960,
    "NVIDIA GeForce RTX 4090": 24564,
    "NVIDIA H100 80GB HBM3": 81559,
    "NVIDIA H200": 143771,
}
_SLICE_MEMORY = {"1g.5gb": 4864, "3g.20gb": 19968}


@functools.cache
def _library():
    if not shutil.which("cc"):
        pytest.skip("the stand-in NVML library needs a C compiler")
    directory = tempfile.TemporaryDirectory(prefix="nvml-")
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", f"{directory.name}/libnvidia-ml.so.1", source], check=True)
    return directory


class Machine:
    """Processes that are started from now on take this machine for the one that they run on."""

    def __init__(self, root, monkeypatch):
        self.root = Path(root)
        self._patch = monkeypatch
        self._last_handle = 0
        self.gpus = []
        monkeypatch.setenv("BATCHYARD_SYSROOT", str(root))

    def write(self, name, content=""):
        """Writes the file atomically, since a daemon may be reading it."""
        path = self.root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.root / "temporary"
        temporary.write_text(str(content))
        temporary.replace(path)
        return str(path)

    def tell(self, handle, **facts):
        """Sets what NVML answers about a handle. None takes a fact away."""
        for fact, value in facts.items():
            path = self.write(f"nvml/{handle}/{fact}", " ".join(map(str, value)) if isinstance(value, list) else value)
            if value is None:
                Path(path).unlink()

    def leave_container(self):
        """Only outside a container are NVML's pids of any use."""
        link = self.root / "proc/self/ns/pid"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to("pid:[4026531836]")

    def plug(self, gpus):
        """Sets the handles of the GPUs that NVML lists, in order."""
        self.gpus = gpus
        self.tell(0, cards=gpus)

    def nvidia(self, name, uuid, minor, **facts):
        """Adds a GPU. Gives its handle, which is also its PCI bus."""
        self._patch.setenv("LD_LIBRARY_PATH", _library().name)
        handle = self._new_handle()
        self.write(f"dev/nvidia{minor}")
        self.write(
            f"proc/driver/nvidia/gpus/0000:{handle:02x}:00.0/information",
            f"Model: \t\t {name}\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n",
        )
        memory = REPORTED_MEMORY[name] << 20
        self.tell(handle, name=name, uuid=uuid, minor=minor, bus=handle, memory=memory, errors=0, **facts)
        self.plug([*self.gpus, handle])
        return handle

    def slice_up(self, gpu, minor, name, profiles):
        """Divides a GPU into MIG instances. `profiles` has the profile of each, by UUID."""
        handles = [self._new_handle() for _ in profiles]
        minors = ["config 1"]
        for instance, (handle, (uuid, profile)) in enumerate(zip(handles, profiles.items(), strict=True), 1):
            memory = _SLICE_MEMORY[profile] << 20
            self.tell(handle, name=f"{name} MIG {profile}", uuid=uuid, memory=memory, instance=[instance, 0])
            minors += [f"gpu{minor}/gi{instance}/access {instance}0", f"gpu{minor}/gi{instance}/ci0/access {instance}1"]
        for line in minors:
            self.write(f"dev/nvidia-caps/nvidia-cap{line.split()[1]}")
        self.write("proc/driver/nvidia-caps/mig-minors", "\n".join(minors))
        self.tell(gpu, slices=handles)

    def amd(self, name, gib=64, unique=0, linked=(), target=90010):
        """Adds a GPU. Gives its directory in sysfs."""
        nodes = "sys/class/kfd/kfd/topology/nodes"
        self.write(f"{nodes}/0/properties", "cpu_cores_count 8\nsimd_count 0\ndrm_render_minor 0\n")
        node = len(list((self.root / nodes).iterdir()))
        facts = f"simd_count 440\ngfx_target_version {target}\ndrm_render_minor {127 + node}\nunique_id {unique}\n"
        self.write(f"{nodes}/{node}/properties", facts)
        self.write(f"{nodes}/{node}/gpu_id", 1000 + node)
        for link, (kind, end) in enumerate([(2, 0), *((11, other) for other in linked)]):
            self.write(f"{nodes}/{node}/io_links/{link}/properties", f"type {kind}\nnode_to {end}\n")
        directory = f"sys/class/drm/renderD{127 + node}/device"
        self.write(f"{directory}/product_name", name)
        self.write(f"{directory}/mem_info_vram_total", gib << 30)
        self.write(f"dev/dri/renderD{127 + node}")
        return directory

    def intel(self, address, minor):
        self._pci(address, "0x8086", "0x0bd5", f"drm/renderD{minor}/dev")
        self.write(f"dev/dri/renderD{minor}")

    def neuron(self, number, cores=2):
        directory = f"sys/devices/virtual/neuron_device/neuron{number}"
        self.write(f"{directory}/core_count", cores)
        self.write(f"{directory}/info/architecture/device_name", "Inferentia2\n")
        self.write(f"dev/neuron{number}")

    def tpu(self, number, vfio=False):
        address = f"0000:00:{number + 4:02x}.0"
        if vfio:
            self._pci(address, "0x1ae0", "0x0063", "class")
            (self.root / "sys/bus/pci/devices" / address / "iommu_group").symlink_to(f"../iommu_groups/{number}")
        else:
            self._pci(address, "0x1ae0", "0x005e", f"accel/accel{number}/dev")
        self.write(f"dev/vfio/{number}" if vfio else f"dev/accel{number}")

    def tpu7x(self, number):
        for function in range(2):
            address = f"0000:00:{number + 4:02x}.{function}"
            group = 2 * number + function
            self._pci(address, "0x1ae0", "0x0076", "class")
            (self.root / "sys/bus/pci/devices" / address / "iommu_group").symlink_to(f"../iommu_groups/{group}")
            self.write(f"dev/vfio/{group}")

    def cgroups(self, version, own, files):
        """Mounted as in a container with no cgroup namespace of its own: /pod is at the top."""
        kinds = {"v1": {"cpu,cpuacct": "cgroup", "memory": "cgroup"}, "v2": {"": "cgroup2"}}[version]
        self.write("proc/self/cgroup", "".join(f"0:{name}:/pod/{own}\n" for name in kinds))
        mounts = (f"1 0 0:1 /pod /sys/fs/cgroup/{name} rw - {kind} cgroup rw,{name}\n" for name, kind in kinds.items())
        self.write("proc/self/mountinfo", "".join(mounts))
        for name, content in files.items():
            self.write(f"sys/fs/cgroup/{name}", content)

    def _pci(self, address, vendor, device, empty_file):
        for name, content in (("vendor", vendor), ("device", device), (empty_file, "")):
            self.write(f"sys/bus/pci/devices/{address}/{name}", f"{content}\n")

    def _new_handle(self):
        self._last_handle += 1
        return self._last_handle
