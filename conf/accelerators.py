"""The kinds of accelerator, and the variables by which each one's runtime learns which devices a task may use.

Three sets of a node's devices matter here: all of them, those that are visible to the task, and those that confinement
denies it. A runtime numbers only the devices that it can open, so a denied device shifts the indexes of later ones.
"""

from collections.abc import Sequence

from batchyard.conf.records import Device, Record


class AcceleratorKind(Record, frozen=True):
    name: str  # of the generic resource
    variable: str  # lists the devices that a process may use
    flag: str = ""  # of gres.conf; it tells the kinds of one name apart
    detectors: tuple[str, ...] = ()  # values of AutoDetect; `full` uses the first
    takes_uuids: bool = False  # its variable may list UUIDs in place of indexes
    ordering_variables: tuple[tuple[str, str], ...] = ()  # these make the runtime number devices as we do
    no_devices: str = ""  # the value of its variable that leaves a process no device


# Level Zero takes an empty list for all devices, and Neuron and TPU define no meaning for one.
_NO_SUCH_DEVICE = "9999"
_HIP_VARIABLE = "HIP_VISIBLE_DEVICES"

NVIDIA = AcceleratorKind(
    name="gpu",
    variable="CUDA_VISIBLE_DEVICES",
    flag="nvidia_gpu_env",
    detectors=("nvml", "nvidia"),
    takes_uuids=True,
    ordering_variables=(("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),),
)
AMD = AcceleratorKind("gpu", "ROCR_VISIBLE_DEVICES", flag="amd_gpu_env", detectors=("rsmi",), takes_uuids=True)
INTEL = AcceleratorKind(
    name="gpu",
    variable="ZE_AFFINITY_MASK",
    flag="intel_gpu_env",
    detectors=("oneapi",),
    ordering_variables=(("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1"), ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE")),
    no_devices=_NO_SUCH_DEVICE,
)
OPENCL = AcceleratorKind("gpu", "GPU_DEVICE_ORDINAL", flag="opencl_env", no_devices="-1")
NEURON = AcceleratorKind("neuron", "NEURON_RT_VISIBLE_CORES", detectors=("nrt",), no_devices=_NO_SUCH_DEVICE)
TPU = AcceleratorKind("tpu", "TPU_VISIBLE_CHIPS", detectors=("tpu",), no_devices=_NO_SUCH_DEVICE)

KINDS = (NVIDIA, AMD, INTEL, OPENCL, NEURON, TPU)
KIND_BY_DETECTOR = {detector: kind for kind in KINDS for detector in kind.detectors}
DEVICE_NAMES = tuple(dict.fromkeys(kind.name for kind in KINDS))  # these have indexes even without a File
VARIABLES = (*(kind.variable for kind in KINDS), _HIP_VARIABLE, "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")
TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}  # by the only numbers of chips that one process can use


def kinds_of(device: Device) -> list[AcceleratorKind]:
    """The kinds that the device's flags name, or else all that it may be."""
    possible = [kind for kind in KINDS if kind.name == device.name]
    flagged = [kind for kind in possible if kind.flag in device.flags]
    return flagged or possible


def visibility_variables(
    node_devices: Sequence[Device], visible: Sequence[Device], denied: Sequence[Device]
) -> dict[str, str]:
    """The variables that name the visible devices to their runtimes."""
    variables: dict[str, str] = {}
    for kind in KINDS:
        listed = _listed_in_variable(kind, visible)
        if not listed:
            continue
        listed.sort(key=lambda device: device.index)
        denied_indexes = [device.index for device in denied if kind in kinds_of(device)]
        on_node = _listed_in_variable(kind, node_devices)
        variables[kind.variable] = ",".join(_runtime_names(kind, listed, on_node, denied_indexes))
        if kind is NVIDIA or kind.flag in listed[0].flags:  # a GPU of no stated make is most often NVIDIA's
            variables.update(kind.ordering_variables)
    if NVIDIA.variable in variables:
        variables |= _hip_variable(visible)
    if TPU.variable in variables:
        chips = _tpu_chip_count(visible)
        if chips in TPU_BOUNDS and chips < _tpu_chip_count(node_devices):
            variables["TPU_CHIPS_PER_HOST_BOUNDS"] = TPU_BOUNDS[chips]
            variables["TPU_HOST_BOUNDS"] = "1,1,1"
    return variables


def _runtime_names(
    kind: AcceleratorKind, listed: list[Device], on_node: list[Device], denied_indexes: list[int]
) -> list[str]:
    """What the runtime calls the listed devices, which are sorted: their UUIDs, or their indexes as it counts them."""
    # A gap in the indexes is a GPU that the conf does not name. Confinement does not deny it, so the renumbering below
    # counts it, but a runtime counts it only if the user may open it. Only UUIDs are safe then.
    has_gaps = not {device.index for device in on_node}.issuperset(range(listed[-1].index))
    wants_uuids = (has_gaps and denied_indexes) or all("env_uuid" in device.flags for device in listed)
    if kind.takes_uuids and wants_uuids and all(device.uuid for device in listed):
        return [device.uuid for device in listed]
    names = []
    for device in listed:
        denied_before = [index for index in denied_indexes if index < device.index]
        names.append(str(device.index - len(denied_before)))
    return names


def hiding_variables(node_devices: Sequence[Device], visible: Sequence[Device]) -> dict[str, str]:
    """For the node's runtimes that have no visible device. With its variable unset, a runtime uses every device."""
    in_use = {kind for device in visible for kind in kinds_of(device)}
    hidden = [kind for kind in KINDS if kind not in in_use and _listed_in_variable(kind, node_devices)]
    variables = {kind.variable: kind.no_devices for kind in hidden}
    if AMD in hidden:
        variables[_HIP_VARIABLE] = ""  # PyTorch counts ROCR's empty list as one GPU, unless HIP has a list too
    elif NVIDIA in hidden:
        variables |= _hip_variable(visible)
    return variables


def unusable_reason(node_devices: Sequence[Device], visible: Sequence[Device]) -> str | None:
    """Why one process cannot use the visible devices together, if it cannot."""
    chips = _tpu_chip_count(visible)
    if not chips or chips in TPU_BOUNDS or chips == _tpu_chip_count(node_devices):
        return None
    return f"{chips} TPU chips, but one process can use only 1, 2, 4 or 8"


def _listed_in_variable(kind: AcceleratorKind, devices: Sequence[Device]) -> list[Device]:
    """Those of the devices that this kind's variable speaks of."""
    return [device for device in devices if kind in kinds_of(device) and "no_gpu_env" not in device.flags]


def _hip_variable(visible: Sequence[Device]) -> dict[str, str]:
    """HIP would take CUDA's variable for an index into what ROCR's leaves, unless it has one of its own."""
    amd_gpus = [device for device in visible if AMD.flag in device.flags]
    return {_HIP_VARIABLE: ",".join(map(str, range(len(amd_gpus))))} if amd_gpus else {}


def _tpu_chip_count(devices: Sequence[Device]) -> int:
    return len([device for device in devices if device.name == TPU.name])
